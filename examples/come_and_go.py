"""Fits a small regression while a rank crashes, and is restarted with a neighbor's state.

bfrun -np 4 --on-failure continue --max-restarts 1 python examples/come_and_go.py
"""

import os
import signal
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

import bluefog_lite as bf


def main() -> None:
    bf.init()
    bf.on_ranks_joined(lambda ranks: print(f"Rank {bf.rank()} sees the ranks {ranks} come back."))
    inputs = torch.randn(4096, 8, generator=torch.manual_seed(0))
    data, model = TensorDataset(inputs, inputs.sum(1, keepdim=True)), torch.nn.Linear(8, 1)
    loader = DataLoader(data, batch_sampler=bf.ElasticSampler(data, 16, endless=True))
    optimizer = bf.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.05), model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps := 300)
    bf.register_state(scheduler=scheduler)
    if bf.joined_late():
        print(f"Rank {bf.rank()} starts again at step {optimizer.steps_taken}.")
    for step, (x, y) in zip(range(optimizer.steps_taken, steps), loader, strict=False):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if (bf.rank(), step) == (1, 20) and not bf.joined_late():
            os.kill(os.getpid(), signal.SIGKILL)
        if len(bf.live_ranks()) < bf.size():  # A real model would take this long by itself.
            time.sleep(0.05)
        if bf.stop_requested():
            break
    with bf.averaged(model), torch.no_grad():
        loss = (model(inputs) - data.tensors[1]).square().mean()
    if bf.rank() == bf.live_ranks()[0]:
        print(f"The mean model's loss is {loss:.4f}, on the ranks {bf.live_ranks()}.")


if __name__ == "__main__":
    main()
