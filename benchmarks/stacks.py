"""The cases of `features.py` for the integrations, each beside the same stack on DDP."""

import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import bluefog_lite as bf

STEPS, BATCH = 5, 16

Calls = dict[str, Callable[[], object]]


class Regression(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict:
        return {"loss": (self.network(x) - labels).square().mean()}


def with_transformers(is_ours: bool, model: Regression, data: list, folder: Path) -> Calls:
    import transformers

    from bluefog_lite.integrations.transformers import GossipTrainer

    quiet = {"disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": BATCH}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, ddp_find_unused_parameters=False, **quiet, **sizes
    )
    kind = GossipTrainer if is_ours else transformers.Trainer
    trainer = kind(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    return {f"`train()` of {STEPS} steps": trainer.train, "`evaluate()`": trainer.evaluate}


def with_accelerate(is_ours: bool, model: Regression, data: list, folder: Path) -> Calls:
    from accelerate import Accelerator

    from bluefog_lite.integrations.accelerate import GossipAccelerator

    accelerator = (GossipAccelerator if is_ours else Accelerator)(cpu=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    model, optimizer, loader = accelerator.prepare(
        model, optimizer, DataLoader(data, BATCH, shuffle=True)
    )

    def train() -> None:
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()

    return {f"{STEPS} steps": train, "`save_state`": partial(accelerator.save_state, folder)}


def with_lightning(is_ours: bool, model: Regression, data: list, folder: Path) -> Calls:
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from bluefog_lite.integrations.lightning import GossipStrategy

    class Module(lightning.LightningModule):
        def training_step(self, batch: dict) -> torch.Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)

    module = Module()
    module.model = model

    def fit() -> None:
        on_ddp = {"strategy": "ddp", "devices": bf.size(), "plugins": TorchElasticEnvironment()}
        options = {"strategy": GossipStrategy()} if is_ours else on_ddp
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, **options)
        trainer.fit(module, DataLoader(data, BATCH, shuffle=True))

    return {f"`fit()` of {STEPS} steps": fit}


def cases(name: str, new_network: Callable[[], torch.nn.Sequential], folder: Path) -> Iterator:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = torch.randn(STEPS * BATCH * bf.size(), 2, new_network()[0].in_features)
    data = [{"x": x, "labels": labels} for x, labels in rows]
    for stack in (with_transformers, with_accelerate, with_lightning):
        title = stack.__name__.removeprefix("with_").capitalize()
        ours, peers = (
            stack(is_ours, Regression(new_network()), data, folder / f"{title} {is_ours}")
            for is_ours in (True, False)
        )
        for work in ours:
            yield f"{title}: {work}, {name}", "on DDP", ours[work], peers[work]
