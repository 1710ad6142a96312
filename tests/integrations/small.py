"""A small regression in each stack, which runs under gossip and under the stack's own DDP."""

import copy

import torch
from torch.utils.data import DataLoader

import bluefog_lite as bf

STEPS = 4  # Of an epoch.
DDP = None  # In place of the options of gossip.


def network(width=4):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
    return torch.nn.Sequential(*layers)


def batches(equal):
    """Return this rank's batches. If all ranks have the same, gossip must give DDP's result."""
    generator = torch.Generator().manual_seed(0 if equal else 1 + bf.rank())
    return list(torch.randn(STEPS, 5, 3, generator=generator))


def loss_of(model, batch):
    return (model(batch) - batch.sum(-1, keepdim=True).abs()).square().mean()


def flat(tensors):
    tensors = tensors.parameters() if isinstance(tensors, torch.nn.Module) else tensors
    tensors = tensors.values() if isinstance(tensors, dict) else tensors
    return torch.cat([each.detach().flatten() for each in tensors])


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.5)


class Ema:
    """A moving average of a model's weights, which trades places with them."""

    def __init__(self, model):
        self.parameters = list(model.parameters())
        self.shadow = [each.detach().clone() for each in self.parameters]

    def update(self):
        for shadow, parameter in zip(self.shadow, self.parameters, strict=True):
            shadow.lerp_(parameter.detach(), 0.3)

    def swap(self):
        for shadow, parameter in zip(self.shadow, self.parameters, strict=True):
            held = parameter.data.clone()
            parameter.data.copy_(shadow)
            shadow.copy_(held)

    def swap_memory(self):
        for index, parameter in enumerate(self.parameters):
            parameter.data, self.shadow[index] = self.shadow[index], parameter.data

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = copy.deepcopy(state["shadow"])


def lightning_module(optimizer=sgd, width=4, package=None, **hooks):
    """Return a module with these hooks, which records the weights that it trains and evaluates."""
    if package is None:
        import lightning.pytorch as package

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network(width)
            self.ema, self.trained, self.evaluated = Ema(self), [], []

        def training_step(self, batch):
            self.trained.append(flat(self))
            return loss_of(self.network, batch)

        def validation_step(self, batch):
            self.evaluated.append(flat(self))

        test_step = predict_step = validation_step

        def on_train_batch_end(self, *_):
            self.ema.update()

        def configure_optimizers(self):
            self.inner = optimizer(self.parameters())
            return self.inner

    return type("Module", (Module,), hooks)()


def lightning_strategy(package, gossip):
    from bluefog_lite.integrations.lightning import GossipStrategy

    if gossip is not DDP:
        return {"strategy": GossipStrategy(**gossip)}
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    strategy = package.strategies.DDPStrategy(cluster_environment=TorchElasticEnvironment())
    return {"strategy": strategy, "devices": 2}


def lightning_trainer(gossip, package=None, **options):
    if package is None:
        import lightning.pytorch as package

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 2, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    saving = package.callbacks.Checkpoint
    saves = any(isinstance(each, saving) for each in options.get("callbacks", ()))
    options = quiet | defaults | {"enable_checkpointing": saves} | options
    return package.Trainer(**lightning_strategy(package, gossip), **options)


def loader(equal):
    return DataLoader(batches(equal), batch_size=None)


def fabric(gossip, package=None):
    if package is None:
        import lightning.fabric as package

    made = package.Fabric(**lightning_strategy(package, gossip))
    made.launch()
    return made


def accelerator(gossip, **options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    from bluefog_lite.integrations.accelerate import GossipAccelerator

    AcceleratorState._reset_state()
    if gossip is DDP:
        return Accelerator(cpu=True, **options)
    return GossipAccelerator(gossip=gossip, **options)


def train(stack, model, optimizer, equal, ema=None):
    """Run an epoch under Accelerate or Fabric."""
    for batch in batches(equal):
        optimizer.zero_grad()
        stack.backward(loss_of(model, batch))
        optimizer.step()
        if ema is not None:
            ema.update()


class ForTrainer(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.network, self.trained, self.evaluated = network(width), [], []

    def forward(self, x, labels=None):
        (self.trained if self.training else self.evaluated).append(flat(self))
        return {"loss": loss_of(self.network, x)}


def trainer(folder, gossip, equal, model=None, parts=None, **arguments):
    """Return a `Trainer` that takes two epochs."""
    import transformers
    from accelerate.state import AcceleratorState

    from bluefog_lite.integrations.transformers import GossipTrainer

    AcceleratorState._reset_state()
    defaults = {"max_steps": 2 * STEPS, "learning_rate": 0.05, "per_device_train_batch_size": 2}
    defaults |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    data = [{"x": each, "labels": 0} for each in batches(True)[0]]
    parts = {"train_dataset": data[:4] * STEPS, "eval_dataset": data[:4]} | (parts or {})
    if equal:
        parts["train_dataset"] = data[:1] * 4 * STEPS
    parts |= {} if gossip is DDP else {"gossip": gossip}
    kind = transformers.Trainer if gossip is DDP else GossipTrainer
    arguments = transformers.TrainingArguments(folder, **defaults | arguments)
    made = kind(model or ForTrainer(), arguments, **parts)
    made.remove_callback(transformers.PrinterCallback)
    return made
