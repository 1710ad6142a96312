"""Fits a small network that FSDP2 shards over pairs of ranks, with 1-bit gossip between the pairs.

    bfrun -np 4 python examples/train_with_fsdp.py
    bluefog export sharded sharded.safetensors

A second run resumes from the first one's last checkpoint.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import bluefog_lite as bf


def loss_on(model: nn.Module, seed: int) -> torch.Tensor:
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed)).to(bf.device())
    return nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).abs())


def main(shards: int, steps: int) -> None:
    from torch.distributed.fsdp import fully_shard

    bf.init()
    if bf.size() % shards:
        raise SystemExit(f"the number of ranks must be a multiple of {shards}")
    if bf.device().type == "cuda":
        torch.cuda.set_device(bf.device())
    shape, names = (bf.size() // shards, shards), ("replicate", "shard")
    mesh = dist.init_device_mesh(bf.device().type, shape, mesh_dim_names=names)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
    fully_shard(model, mesh=mesh["shard"])
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer = bf.DistributedOptimizer(inner, model, compression="1bit")

    with bf.CheckpointManager("sharded", model, optimizer, background=True) as checkpoints:
        done = (checkpoints.resume() or {"step": 0})["step"]
        for step in range(done + 1, done + steps + 1):
            optimizer.zero_grad()
            loss_on(model, seed=step * bf.size() + bf.rank()).backward()
            optimizer.step()
            if step % 50 == 0:
                checkpoints.save(step)
    with bf.averaged(model), torch.no_grad():
        loss = loss_on(model, seed=0)
    if bf.rank() == 0:
        print(f"The mean model's loss is {loss:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2, help="the ranks that share one replica")
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
