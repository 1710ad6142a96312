"""Trains with gossip on Ray Train. It needs the extra [ray], and starts a local Ray if none runs.

python examples/train_on_ray.py --workers 2
"""

import argparse
import tempfile
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device

import bluefog_lite as bf


def train(config: dict) -> None:
    bf.init()  # It finds the workers through the process group that Ray has made.
    layers = torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).to(get_device())  # `prepare_model` would add DDP.
    inner = torch.optim.AdamW(model.parameters(), 0.01)
    optimizer = bf.DistributedOptimizer(inner, model, compression="auto")
    if checkpoint := ray.train.get_checkpoint():  # Ray has started all workers again.
        with checkpoint.as_directory() as folder:
            bf.load_checkpoint(folder, model, optimizer)
    else:
        torch.manual_seed(bf.rank())

    def loss_on(count: int) -> torch.Tensor:
        inputs = torch.randn(count, 16, device=get_device())
        return (model(inputs) - inputs.abs().mean(1, keepdim=True)).square().mean()

    while (step := optimizer.steps_taken + 1) <= config["steps"]:
        optimizer.zero_grad()
        loss_on(32).backward()
        optimizer.step()
        if step % 100 == 0 or step == config["steps"]:  # A report makes all workers wait.
            with bf.averaged(model), torch.no_grad():
                metrics = {"step": step, "loss": loss_on(1000).item()}
            with tempfile.TemporaryDirectory() as folder:  # Ray merges the workers' folders.
                bf.save_checkpoint(folder, model, optimizer)
                ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))
    bf.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--gpus", action="store_true")
    parser.add_argument("--storage", default=Path("ray_results").absolute(), help="of all hosts")
    arguments = parser.parse_args()
    scaling = ray.train.ScalingConfig(num_workers=arguments.workers, use_gpu=arguments.gpus)
    trainer = TorchTrainer(
        train,
        train_loop_config={"steps": arguments.steps},
        scaling_config=scaling,
        run_config=ray.train.RunConfig(
            name="gossip",
            storage_path=str(arguments.storage),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    )
    result = trainer.fit()
    print("After {step} steps, the mean model's loss is {loss:.4f}.".format(**result.metrics))
