"""Trains until a signal asks it to stop, saves, and resumes there when it is started again.

`train_on_slurm.sh` and `train_on_kubernetes.yaml` run it. To try it elsewhere, send SIGUSR1 to:

    bfrun -np 2 python examples/save_and_resume.py
"""

import argparse
import sys

import torch

import bluefog_lite as bf

UNFINISHED = 75  # The exit code that asks for another run.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--folder", default="checkpoints", help="a folder that all hosts share")
arguments = parser.parse_args()

bf.init()
model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = bf.DistributedOptimizer(torch.optim.AdamW(model.parameters(), 1e-4), model)


def say(text: str) -> None:
    if bf.rank() == bf.live_ranks()[0]:
        print(text, flush=True)


with bf.CheckpointManager(arguments.folder, model, optimizer) as manager:
    if not bf.joined_late():  # A rank that returns to a running job has its state already.
        manager.resume()
        say(f"Starting at step {optimizer.steps_taken}.")
    while optimizer.steps_taken < arguments.steps and not bf.stop_requested():
        seed = optimizer.steps_taken * bf.size() + bf.rank()
        inputs = torch.randn(64, 32, generator=torch.Generator().manual_seed(seed))
        optimizer.zero_grad()
        (model(inputs) - inputs.abs().mean(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    manager.save(optimizer.steps_taken)
say(f"Saved step {optimizer.steps_taken}.")
bf.shutdown()  # Wait for all ranks, so that they exit at about the same time.
sys.exit(UNFINISHED if optimizer.steps_taken < arguments.steps else 0)
