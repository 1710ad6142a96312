"""The ways to train that `time_to_loss.py` compares, each set up as its own manual says.

A trainer is a context manager. It takes the model, the inner optimizer and its own options. All
ranks start with equal weights, so a peer skips its first broadcast if it has an option for that.
"""

import contextlib
import functools
import itertools
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import NamedTuple

import language_model
import torch
import torch.distributed as dist
from language_model import CLIP_NORM, WEIGHT_DECAY, Transformer, schedule
from sparse_loco import SparseLoCo
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import bluefog_lite as bf

Train = Callable[[torch.Tensor], None]
PATIENCE = timedelta(minutes=10)
PACKAGES = {
    "demo": "pytorch_optimizer",
    "decent_dp": "decent_dp.ddp",
    "diloco": "torchft.local_sgd",
}


class Trainer(NamedTuple):
    """A method that is ready to train.

    Attributes:
        train: Trains on one batch.
        setting: Returns the options in force, or None while they are still being chosen.
        finish: Gives all ranks the final model, if they need more than the steps for that.
    """

    train: Train
    setting: Callable[[], dict | None] = dict
    finish: Callable[[], object] | None = None


class Inner(NamedTuple):
    """The inner optimizers and their schedule, which all trainers share."""

    model: Transformer
    name: str
    lr: float
    steps: int
    is_only_timed: bool = False

    def make(self) -> list[Optimizer]:
        return language_model.optimizers(self.model, self.name, self.lr, self.is_only_timed)

    def loop(self, wrapped: torch.nn.Module, optimizers: list[Optimizer]) -> Train:
        schedulers = [schedule(each, self.steps) for each in optimizers]

        def train(batch: torch.Tensor) -> None:
            for each in optimizers:
                each.zero_grad()
            wrapped(batch).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP_NORM)
            for each in [*optimizers, *schedulers]:
                each.step()

        return train


def options_of(setting: dict) -> dict:
    """Return the options of `DistributedOptimizer` for a setting, which has only JSON's types."""
    outer = setting.get("outer_optimizer")
    return setting | {"outer_optimizer": outer and functools.partial(torch.optim.SGD, **outer)}


@contextlib.contextmanager
def alone(model: Transformer, inner: Inner) -> Iterator[Trainer]:
    yield Trainer(inner.loop(model, inner.make()))


@contextlib.contextmanager
def ours(model: Transformer, inner: Inner, **setting) -> Iterator[Trainer]:
    options, optimizers = options_of(setting), inner.make()
    optimizer = bf.DistributedOptimizer(
        optimizers if len(optimizers) > 1 else optimizers[0], model, **options
    )

    def finish() -> None:
        optimizer.state_dict()  # This ends the exchanges in flight.
        total = sum(each.detach().sum(dtype=torch.float64) for each in model.parameters())
        if len(bf.allgather(total[None]).unique()) > 1:
            with bf.averaged(model):
                pass

    is_automatic = setting.get("compression") == "auto"
    yield Trainer(
        inner.loop(model, [optimizer]),
        lambda: choice_of(optimizer) if is_automatic else setting,
        finish,
    )


def choice_of(optimizer: bf.DistributedOptimizer) -> dict | None:
    """Return what "auto" has chosen. The state dict has that too, but ends the exchanges."""
    return optimizer._choice.options if optimizer._choice.is_made else None


@contextlib.contextmanager
def ddp(model: Transformer, inner: Inner) -> Iterator[Trainer]:
    # With a bucket for each block, the allreduce overlaps the backward pass as in a large model.
    wrapped = DistributedDataParallel(
        model, init_sync=False, bucket_cap_mb=3, gradient_as_bucket_view=True
    )
    yield Trainer(inner.loop(wrapped, inner.make()))


@contextlib.contextmanager
def powersgd(model: Transformer, inner: Inner, rank: int) -> Iterator[Trainer]:
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    # With one bucket, a step makes the fewest round trips.
    wrapped = DistributedDataParallel(model, init_sync=False, bucket_cap_mb=100)
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2, min_compression_rate=1)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield Trainer(inner.loop(wrapped, inner.make()))


@contextlib.contextmanager
def demo(model: Transformer, inner: Inner) -> Iterator[Trainer]:
    """Run DeMo, which is an optimizer itself, and so takes only the rate of the inner one."""
    from pytorch_optimizer import DeMo

    optimizer = DeMo(model.parameters(), inner.lr, weight_decay=WEIGHT_DECAY)
    yield Trainer(inner.loop(model, [optimizer]))


@contextlib.contextmanager
def sparse_loco(
    model: Transformer, inner: Inner, period: int, outer_rate: float
) -> Iterator[Trainer]:
    local_step, steps = inner.loop(model, inner.make()), itertools.count(1)
    outer = SparseLoCo(model.parameters(), outer_rate)

    def train(batch: torch.Tensor) -> None:
        local_step(batch)
        if next(steps) % period == 0:
            outer.step()

    yield Trainer(train, lambda: {"period": period})


@contextlib.contextmanager
def decent_dp(model: Transformer, inner: Inner) -> Iterator[Trainer]:
    from decent_dp.ddp import DecentralizedDataParallel

    optimizers = inner.make()
    steppers = [*optimizers, *(schedule(each, inner.steps) for each in optimizers)]
    # It wants one optimizer for each bucket, and the whole model fits in one bucket.
    as_one = SimpleNamespace(
        step=lambda: [each.step() for each in steppers],
        zero_grad=lambda: [each.zero_grad() for each in optimizers],
    )
    wrapped = DecentralizedDataParallel(
        model, lambda _: as_one, topology="one-peer-exp", grad_clip_norm=CLIP_NORM
    )

    def finish() -> None:
        for work in filter(None, wrapped._comm_ops):
            work.wait()
        dist.all_reduce(torch.nn.utils.parameters_to_vector(model.parameters()).detach())

    # It steps by itself in the backward pass.
    yield Trainer(lambda batch: wrapped(batch).backward(), finish=finish)


@contextlib.contextmanager
def diloco(
    model: Transformer,
    inner: Inner,
    period: int,
    outer: tuple[float, float],
    fragments: int = 1,
    delay: int = 0,
) -> Iterator[Trainer]:
    """Run torchft's DiLoCo, with a replica group for each rank and the lighthouse on rank 0."""
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host, size, addresses = socket.gethostname(), dist.get_world_size(), [None]
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            lighthouse = LighthouseServer(
                f"{host}:0", size, quorum_tick_ms=10, heartbeat_timeout_ms=600_000
            )
            stack.callback(lighthouse.shutdown)
            addresses = [lighthouse.address()]
        dist.broadcast_object_list(addresses)
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(PATIENCE),
            None,
            None,
            size,
            use_async_quorum=False,
            timeout=PATIENCE,
            quorum_timeout=PATIENCE,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=store.port,
            lighthouse_addr=addresses[0],
            replica_id=f"replica{dist.get_rank()}",
            init_sync=False,
        )
        stack.callback(manager.shutdown, wait=False)
        manager.start_quorum()  # This connects the ranks, which is not part of training.
        parts = model.halves() if fragments == 2 else [model]
        optimizers = inner.make()
        with DiLoCo(
            manager,
            parts,
            optimizers[-1],  # DiLoCo acts after this one has stepped.
            [torch.optim.SGD(part.parameters(), *outer, nesterov=outer[1] > 0) for part in parts],
            period,
            use_bucketization=True,
            fragment_sync_delay=delay,
        ):
            yield Trainer(inner.loop(model, optimizers), lambda: {"period": period})
        dist.barrier()


TRAINERS = {
    each.__name__: each
    for each in (alone, ours, ddp, powersgd, demo, sparse_loco, decent_dp, diloco)
}
