"""Fits a small network with Accelerate and 1-bit gossip.

    bfrun -np 2 python examples/train_with_accelerate.py

It needs the extra [accelerate]. The three lines that differ from a DDP script are marked.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    from bluefog_lite.integrations.accelerate import GossipAccelerator  # changed

    accelerator = GossipAccelerator(gossip={"compression": "1bit"})  # changed
    torch.manual_seed(0)
    inputs = torch.randn(2048, 8)
    targets = inputs.sum(1, keepdim=True).abs()
    loader = DataLoader(TensorDataset(inputs, targets), 32, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(4):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
    with accelerator.averaged(), torch.no_grad():  # changed
        loss = nn.functional.mse_loss(model(inputs.to(accelerator.device)).cpu(), targets)
    accelerator.save_model(model, "fitted")
    accelerator.print(f"The mean model's loss is {loss:.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
