"""The training runs that a release saves, and that today's code must resume.

`record.py` runs this file with the released code, and the tests run it with today's. The stored
values depend on every number here, so add new runs but do not edit the existing ones.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

import bluefog_lite as bf

RANKS = 4
OTHER_RANKS = 3
# Seven steps end in the middle of a period of two rounds, and between three local steps.
STEPS_BEFORE = 7
STEPS_AFTER = 6
SAMPLES, BATCH_SIZE = 48, 2


def numbers(shape, seed):
    """Return values that look random, and that no version of a random generator can change."""
    places = torch.arange(1, 1 + torch.Size(shape).numel(), dtype=torch.float64)
    return torch.sin(places * (places + seed) * 0.7 + seed).reshape(shape)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3)


def accum_adamw(model):
    return bf.AccumAdamW(model.parameters(), lr=0.02, eps=1e-3)


def sgd_with_a_local_head(model):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "gossip": False}]
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9)


def one_for_each_layer(model):
    return [sgd(model[0]), adamw(model[2])]


def adamw_for_the_head(model):
    model[0].requires_grad_(False)
    return adamw(model[2])


def nesterov(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True)


def outer_adam(parameters):
    return torch.optim.Adam(parameters, lr=0.05, eps=1e-3)


class UsersRule(bf.UpdateRule):
    """A rule of a user's own, which keeps a number and tensors in its state."""

    def step(self, step):
        step.state["count"] = step.state.get("count", 0) + 1
        sums = step.buffers("sums")
        step.adapt([gradient + total for gradient, total in zip(step.gradients, sums, strict=True)])
        for total, pull in zip(sums, step.pull(step.parameters), strict=True):
            total.sub_(pull, alpha=1 / step.state["count"])
        step.mix_(step.parameters)


class UsersCompressor(bf.Compressor):
    """A compressor of a user's own, which sends half of each value."""

    def compress(self, flat):
        return [flat / 2]

    def decompress(self, message, like):
        return message[0].clone()


def distributed(**options):
    return partial(bf.DistributedOptimizer, **options)


def bluefog(name, topology="one_peer_exponential", force_barrier=False, **options):
    def wrap(inner, model):
        bf.set_topology(topology)
        optimizer = getattr(bf, f"Distributed{name}Optimizer")(inner, model, **options)
        if force_barrier:
            optimizer.force_barrier = True
        return optimizer

    return wrap


@dataclass(frozen=True)
class Run:
    wrap: Callable
    inner: Callable = sgd
    dtype: torch.dtype = torch.float32
    width: int = 3
    ranks_per_machine: int | None = None
    is_asynchronous: bool = False
    steps_before: int = STEPS_BEFORE


def outer(topology, make=nesterov):
    return distributed(outer_optimizer=make, topology=topology, local_steps=3)


def unbalanced(algorithm):
    """On this graph the push-sum weights differ from 1, so losing them changes the values."""

    def wrap(inner, model):
        star = bf.topology.weighted(bf.StarGraph(bf.size()), "column_stochastic")
        return bf.DistributedOptimizer(inner, model, algorithm=algorithm, topology=star)

    return wrap


def in_pairs(inner, model):
    group = bf.new_group([bf.rank() % 2, bf.rank() % 2 + 2])
    return bf.DistributedOptimizer(inner, model, group=group, algorithm="gradient_tracking")


def rounding(compression, width=3, **options):
    # In float32, another CPU's last bit could make a value round the other way.
    return Run(distributed(compression=compression, **options), dtype=torch.float64, width=width)


RUNS = {
    "awc": Run(distributed()),
    "atc": Run(distributed(algorithm="atc"), adamw),
    "gradient_allreduce": Run(distributed(algorithm="gradient_allreduce")),
    "async_push_sum": Run(
        distributed(algorithm="async_push_sum", topology="star"), is_asynchronous=True
    ),
    "exact_diffusion": Run(distributed(algorithm="exact_diffusion")),
    "gradient_tracking": Run(distributed(algorithm="gradient_tracking"), adamw),
    "push_sum": Run(unbalanced("push_sum")),
    "push_diging": Run(unbalanced("push_diging")),
    "quasi_global_momentum": Run(distributed(algorithm="quasi_global_momentum")),
    "decentlam": Run(distributed(algorithm="decentlam")),
    "users_rule": Run(distributed(algorithm=UsersRule(), topology="ring")),
    "local_steps": Run(distributed(local_steps=2)),
    "global_average": Run(distributed(topology="ring", global_average_every=3)),
    "hierarchical": Run(distributed(hierarchical=True), ranks_per_machine=2),
    "local_group": Run(distributed(), sgd_with_a_local_head),
    "accum_adamw": Run(distributed(), accum_adamw),
    "bf16": rounding("bf16"),
    "fp16": rounding("fp16", algorithm="atc"),
    # These two models have more than the 256 values that share a scale.
    "int8": rounding("int8", width=43),
    "sign": rounding("sign", width=43),
    "topk": Run(distributed(compression="topk:0.25", local_steps=2)),
    "users_compressor": Run(distributed(compression=UsersCompressor())),
    "outer_full": Run(outer("full")),
    "outer_gossip": Run(
        distributed(outer_optimizer=nesterov, topology="base2", local_steps=2), adamw
    ),
    "outer_adam": Run(outer("hypercube", outer_adam)),
    "outer_before_its_first_round": Run(distributed(outer_optimizer=nesterov, local_steps=9)),
    "outer_bfloat16": Run(outer("full"), dtype=torch.bfloat16),
    "bluefog_awc": Run(bluefog("AdaptWithCombine", num_steps_per_communication=2)),
    "bluefog_atc": Run(bluefog("AdaptThenCombine")),
    "bluefog_gradient_allreduce": Run(bluefog("GradientAllreduce")),
    "bluefog_win_put": Run(bluefog("WinPut", "ring", force_barrier=True)),
    "bluefog_push_sum": Run(bluefog("PushSum", "star"), is_asynchronous=True),
    "several_optimizers": Run(distributed(local_steps=2), one_for_each_layer),
    "groups": Run(in_pairs),
    "1bit": rounding("1bit", width=43),
    "2bit": rounding("2bit", topology="ring"),
    "4bit": rounding("4bit", algorithm="atc"),
    "sparse": rounding("sparse:0.25", local_steps=2),
    "int8_changing": rounding("int8", topology="base2"),
    "1bit_hierarchical": replace(rounding("1bit", hierarchical=True), ranks_per_machine=2),
    # A rank has not met all of its peers yet, so it still keeps the initial values.
    "1bit_in_its_first_period": replace(rounding("1bit"), steps_before=1),
    # Each of the next four is saved with an exchange in flight.
    "delay": Run(distributed(delay=2), adamw),
    "fragments": Run(distributed(algorithm="atc", delay=2, fragments=2, local_steps=4)),
    "1bit_delay": rounding("1bit", delay=2, fragments=2),
    "outer_delay": rounding(None, outer_optimizer=nesterov, local_steps=3, delay=2, fragments=2),
    "outer_4bit": rounding("4bit", outer_optimizer=nesterov, local_steps=2),
    "deadline": Run(distributed(deadline=60, on_nonfinite="repair")),
}
MANAGED = Run(distributed(), adamw_for_the_head)

# These runs are also saved with torch.save, as the state dicts of the model and the wrapper.
STATE_DICTS = ["local_steps", "push_diging", "topk", "outer_gossip", "bluefog_awc", "1bit_delay"]


class Training:
    """One rank's model, its optimizers, and a scheduler for the first of them."""

    def __init__(self, run, seed):
        self.run = run
        layers = nn.Linear(3, run.width), nn.Tanh(), nn.Linear(run.width, 2)
        self.model = nn.Sequential(*layers).to(run.dtype)
        self.model.register_buffer("samples", torch.tensor(0))
        with torch.no_grad():
            for index, parameter in enumerate(self.model.parameters()):
                parameter.copy_(numbers(parameter.shape, seed + index) / run.width)
        made = run.inner(self.model)
        inners = made if isinstance(made, list) else [made]
        self.optimizers = [run.wrap(inner, self.model) for inner in inners]
        self.optimizer = self.optimizers[0]
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)

    def train(self, first, steps):
        for step in range(first, first + steps):
            self.model.zero_grad()
            self.loss(step).backward()
            for optimizer in self.optimizers:
                optimizer.step()
            self.scheduler.step()
            self.model.samples += 1 + bf.rank()

    def loss(self, step):
        inputs = numbers([4, 3], 10 * step + bf.rank()).to(self.run.dtype)
        targets = numbers([4, 2], bf.rank()).to(self.run.dtype)
        loss = (self.model(inputs) - targets).square().mean()
        if not self.run.is_asynchronous:
            return loss
        # Under a linear loss, the mean model does not depend on when the messages arrive.
        slopes = numbers([len(flat(self.model))], 10 * step + bf.rank())
        return 0 * loss + flat(self.model) @ slopes

    def extras(self):
        return {"step": self.run.steps_before, "rank": bf.rank(), "lr": self.scheduler.state_dict()}

    def finish(self, extras):
        """Train on from where the extras say, and return the parameters."""
        self.scheduler.load_state_dict(extras["lr"])
        self.train(extras["step"], STEPS_AFTER)
        if self.run.is_asynchronous:
            with bf.averaged(self.model):
                return flat(self.model).detach()
        return flat(self.model).detach()


def flat(model):
    whole = (x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters())
    return torch.cat([parameter.flatten().double() for parameter in whole])


def draws():
    """Return the next number of each random generator that a checkpoint keeps."""
    return [torch.rand(()).item(), np.random.random(), random.random()]


def resume(run, folder, ranks, inspect=lambda training, extras: None):
    """Load a checkpoint into other weights and generators, train, and return the ranks' values."""

    def main():
        training = Training(run, seed=50)
        extras = bf.load_checkpoint(folder, training.model, training.optimizers)
        inspect(training, extras)
        return training.finish(extras)

    return torch.stack(simulate(run, main, ranks))


def resume_from_state_dicts(run, folder):
    def main():
        training = Training(run, seed=50)
        saved = torch.load(folder / f"rank{bf.rank()}.pt", weights_only=True)
        training.model.load_state_dict(saved["model"])
        training.optimizer.load_state_dict(saved["optimizer"])
        return training.finish(saved["extras"])

    return torch.stack(simulate(run, main, RANKS))


def sampler():
    return bf.ElasticSampler(SAMPLES, BATCH_SIZE, endless=True)


def simulate(run, main, ranks, seed=2, **options):
    return bf.simulate(main, ranks, ranks_per_machine=run.ranks_per_machine, seed=seed, **options)
