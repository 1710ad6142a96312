"""Where this rank is in its job, and the switches that Bluefog's scripts expect to find."""

from collections.abc import Callable
from typing import TypeVar

import torch

from bluefog_lite.runtime.context import current

Callback = TypeVar("Callback", bound=Callable[[list[int]], object])


def size() -> int:
    """The number of ranks."""
    return current().size


def rank() -> int:
    """This rank, from 0."""
    return current().rank


def live_ranks() -> list[int]:
    """The ranks that have not been lost. It changes in the same call on all survivors."""
    return list(current().members.ranks)


def on_ranks_lost(callback: Callback) -> Callback:
    """Has `callback(lost)` called with the newly lost ranks whenever `live_ranks` has changed.

    It runs inside a call of this library, on the caller's thread. This works as a decorator too.
    """
    if not callable(callback):
        raise TypeError(f"callback must be a function, not {type(callback).__name__}")
    current().loss_callbacks.append(callback)
    return callback


def local_size() -> int:
    """The number of ranks on this machine."""
    context = current()
    return len(context.machines.ranks_beside(context.rank))


def local_rank() -> int:
    """This rank's number among those on its machine."""
    context = current()
    return context.machines.ranks_beside(context.rank).index(context.rank)


def machine_size() -> int:
    """The number of machines."""
    return len(current().machines.members)


def machine_rank() -> int:
    """This machine's number, from 0."""
    context = current()
    return context.machines.of_rank[context.rank]


def is_homogeneous() -> bool:
    """Whether all machines have the same number of ranks."""
    return current().machines.is_homogeneous()


def seed() -> int:
    """The job's seed, which is the same on all ranks."""
    return current().seed


def nccl_built() -> bool:
    """Whether CUDA tensors travel by NCCL, and not through the host. It is alike on all ranks."""
    return current().gpus.obstacle is None


def device() -> torch.device:
    """This rank's GPU among the visible ones, by its place on its host; or else the CPU."""
    return current().gpus.device()


def mpi_threads_supported() -> bool:
    """True: operations may be called from any thread."""
    return True


def unified_mpi_window_model_supported() -> bool:
    """True. Kept for Bluefog's scripts; nothing here uses MPI's windows."""
    return True


def suspend() -> None:
    """Does nothing. Kept for Bluefog's scripts; an idle rank sleeps by itself."""


def resume() -> None:
    """Does nothing, like `suspend`."""


def set_skip_negotiate_stage(value: bool) -> None:
    """Only remembers the value. Kept for Bluefog's scripts; there is no such stage."""
    current().skips_negotiation = bool(value)


def get_skip_negotiate_stage() -> bool:
    """What `set_skip_negotiate_stage` was given."""
    return current().skips_negotiation
