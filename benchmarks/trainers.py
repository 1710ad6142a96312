"""The ways to train that `time_to_loss.py` compares, each set up as its own manual says.

A trainer is a context manager. It takes the model, the length of the run and its own options, and
gives the function that trains on one batch.
"""

import contextlib
import socket
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from language_model import Transformer, schedule

import bluefog_lite as bf

Train = Callable[[torch.Tensor], None]
CLIP_NORM, WEIGHT_DECAY = 1.0, 0.01


def adamw(
    parameters: Iterable[torch.Tensor],
    lr: float,
    accumulate: int = 1,
    beta1: float = 0.9,
    beta2: float = 0.99,
) -> torch.optim.Optimizer:
    options = {"lr": lr, "betas": (beta1, beta2), "weight_decay": WEIGHT_DECAY}
    if accumulate == 1:
        return torch.optim.AdamW(parameters, fused=True, **options)
    return bf.AccumAdamW(parameters, accumulate=accumulate, **options)


def nesterov(lr: float, momentum: float) -> Callable[..., torch.optim.Optimizer]:
    return lambda tensors: torch.optim.SGD(tensors, lr, momentum, nesterov=momentum > 0)


def usual_loop(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> Train:
    scheduler, parameters = schedule(optimizer, steps), list(model.parameters())

    def train(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(batch).backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        scheduler.step()

    return train


@contextlib.contextmanager
def alone(model: Transformer, steps: int, **inner) -> Iterator[Train]:
    yield usual_loop(model, adamw(model.parameters(), **inner), steps)


@contextlib.contextmanager
def gossip(
    model: Transformer,
    steps: int,
    options: dict,
    outer: tuple[float, float] | None = None,
    **inner,
) -> Iterator[Train]:
    optimizer = bf.DistributedOptimizer(
        adamw(model.parameters(), **inner),
        model,
        outer_optimizer=outer and nesterov(*outer),
        **options,
    )
    yield usual_loop(model, optimizer, steps)
    optimizer.state_dict()  # This ends the exchanges in flight, before the next run is timed.


@contextlib.contextmanager
def ddp(model: Transformer, steps: int, **inner) -> Iterator[Train]:
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    yield usual_loop(wrapped, adamw(model.parameters(), **inner), steps)


@contextlib.contextmanager
def powersgd(model: Transformer, steps: int, rank: int, **inner) -> Iterator[Train]:
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    # With one bucket, a step makes the fewest round trips.
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100)
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2, min_compression_rate=1)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield usual_loop(wrapped, adamw(model.parameters(), **inner), steps)


@contextlib.contextmanager
def decent_dp(model: Transformer, steps: int, **inner) -> Iterator[Train]:
    from decent_dp.ddp import DecentralizedDataParallel

    wrapped = DecentralizedDataParallel(
        model,
        lambda named: adamw([parameter for _, parameter in named], **inner),
        lambda optimizer: schedule(optimizer, steps),
        topology="one-peer-exp",
        grad_clip_norm=CLIP_NORM,
    )
    yield lambda batch: wrapped(batch).backward()  # It steps by itself in the backward pass.
    for work in filter(None, wrapped._comm_ops):
        work.wait()


@contextlib.contextmanager
def diloco(
    model: Transformer,
    steps: int,
    sync_every: int,
    outer: tuple[float, float],
    fragments: int = 1,
    delay: int = 0,
    alpha: float = 0.0,
    **inner,
) -> Iterator[Train]:
    """Run torchft's DiLoCo, with a replica group for each rank and the lighthouse on rank 0.

    Its quantization needs Triton and a GPU, and torchft ignores the request on a CPU.
    """
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host, size, addresses = socket.gethostname(), dist.get_world_size(), [None]
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            lighthouse = LighthouseServer(f"{host}:0", size, quorum_tick_ms=10)
            stack.callback(lighthouse.shutdown)
            addresses = [lighthouse.address()]
        dist.broadcast_object_list(addresses)
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(timedelta(seconds=60)),
            None,
            None,
            size,
            use_async_quorum=False,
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
        optimizer = adamw(model.parameters(), **inner)
        with DiLoCo(
            manager,
            parts,
            optimizer,
            [nesterov(*outer)(part.parameters()) for part in parts],
            sync_every,
            use_bucketization=True,
            fragment_sync_delay=delay,
            fragment_update_alpha=alpha,
        ):
            yield usual_loop(model, optimizer, steps)
        dist.barrier()


TRAINERS = {each.__name__: each for each in (alone, gossip, ddp, powersgd, decent_dp, diloco)}
