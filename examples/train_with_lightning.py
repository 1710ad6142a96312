"""Fits a small network with Lightning and 1-bit gossip.

    bfrun -np 2 python examples/train_with_lightning.py

It needs the extra [lightning]. The two lines that differ from a DDP script are marked.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    import lightning

    from bluefog_lite.integrations.lightning import GossipStrategy  # changed

    class Regression(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))

        def training_step(self, batch):
            return nn.functional.mse_loss(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    torch.manual_seed(0)
    inputs = torch.randn(2048, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).abs())
    strategy = GossipStrategy(compression="1bit")  # changed
    trainer = lightning.Trainer(strategy=strategy, max_epochs=4, log_every_n_steps=16)
    trainer.fit(Regression(), DataLoader(data, 32, shuffle=True), DataLoader(data, 256))
    trainer.print(f"The mean model's loss is {trainer.callback_metrics['loss']:.3f}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
