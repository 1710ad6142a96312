"""Fits a small network with Muon on its hidden matrices and AdamW on the rest, in one exchange.

bfrun -np 4 python examples/train_with_muon.py
"""

import argparse

import torch
from torch import nn

import bluefog_lite as bf


def loss_on(model: nn.Module, seed: int) -> torch.Tensor:
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed)).to(bf.device())
    return nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).abs())


def main(steps: int, lr: float) -> None:
    bf.init()
    body = nn.Sequential(nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    model = nn.Sequential(nn.Linear(8, 32), body, nn.Linear(32, 1)).to(bf.device())

    # Muon suits neither the first and last layers nor biases and norms.
    hidden = [x for x in body.parameters() if x.ndim == 2]
    rest = [x for x in model.parameters() if id(x) not in map(id, hidden)]
    # With this scaling, Muon takes AdamW's learning rate and weight decay.
    muon = torch.optim.Muon(hidden, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(rest, lr, weight_decay=0.01)
    optimizer = bf.DistributedOptimizer([muon, adamw], model, compression="auto")
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_on(model, seed=step * bf.size() + bf.rank()).backward()
        optimizer.step()
        scheduler.step()
    with bf.averaged(model), torch.no_grad():
        loss = loss_on(model, seed=0)
    if bf.rank() == 0:
        print(f"The mean model's loss is {loss:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=0.03)
    main(**vars(parser.parse_args()))
