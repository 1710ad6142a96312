"""Where this rank is in its job, and the switches that Bluefog's scripts expect to find."""

from collections.abc import Callable
from typing import TypeVar

import torch

from bluefog_lite.runtime.context import current

Callback = TypeVar("Callback", bound=Callable[[list[int]], object])


def size() -> int:
    """Return the number of ranks in the job.

    Returns:
        The world size. It does not change when a rank is lost; see `live_ranks`.

    Example:
        >>> bf.simulate(bf.size, 3)
        [3, 3, 3]
    """
    return current().size


def rank() -> int:
    """Return the rank of this process.

    Returns:
        A number from 0 to ``size() - 1``. It does not change when another rank is lost.

    Example:
        >>> bf.simulate(bf.rank, 3)
        [0, 1, 2]
    """
    return current().rank


def live_ranks() -> list[int]:
    """Return the ranks that have not been lost.

    The list shrinks only with ``on_failure="continue"``, when a rank fails or finishes early. It
    changes inside a call that communicates, and in the same call on all surviving ranks, so a
    script can branch on it. A loop that calls only `live_ranks` never sees a change.

    Returns:
        The surviving ranks, in ascending order.

    Example:
        >>> def main():
        ...     for _ in range(10):
        ...         bf.barrier()
        ...     return bf.live_ranks()
        >>> bf.simulate(main, 3, faults=[bf.Fault("kill", rank=1, after_messages=5)])
        [[0, 2], None, [0, 2]]
    """
    return list(current().members.ranks)


def on_ranks_lost(callback: Callback) -> Callback:
    """Register a function to be called whenever `live_ranks` has changed.

    The callback runs inside a call of this library, on the thread that made the call. It should
    record the loss and leave communication to the training loop. This function can also be used
    as a decorator.

    Args:
        callback: A function that takes the list of newly lost ranks, in ascending order.

    Returns:
        The callback, unchanged.

    Example:
        >>> def main():
        ...     lost = []
        ...     bf.on_ranks_lost(lost.extend)
        ...     for _ in range(10):
        ...         bf.barrier()
        ...     return lost
        >>> bf.simulate(main, 3, faults=[bf.Fault("kill", rank=1, after_messages=5)])
        [[1], None, [1]]
    """
    if not callable(callback):
        raise TypeError(f"callback must be a function, not {type(callback).__name__}")
    current().loss_callbacks.append(callback)
    return callback


def local_size() -> int:
    """Return the number of ranks on this machine.

    Returns:
        The number of ranks on this machine, including this rank. Machines can differ in size.

    Example:
        >>> bf.simulate(bf.local_size, 5, ranks_per_machine=3)
        [3, 3, 3, 2, 2]
    """
    context = current()
    return len(context.machines.ranks_beside(context.rank))


def local_rank() -> int:
    """Return the index of this rank among the ranks on its machine.

    Returns:
        A number from 0 to ``local_size() - 1``.

    Example:
        >>> bf.simulate(bf.local_rank, 6, ranks_per_machine=3)
        [0, 1, 2, 0, 1, 2]
    """
    context = current()
    return context.machines.ranks_beside(context.rank).index(context.rank)


def machine_size() -> int:
    """Return the number of machines in the job.

    A machine is the set of ranks that share a host name and a network namespace. With
    ``BLUEFOG_NODES_PER_MACHINE=k``, each block of k consecutive ranks counts as a machine instead.

    Returns:
        The number of machines.

    Example:
        >>> bf.simulate(bf.machine_size, 6, ranks_per_machine=3)
        [2, 2, 2, 2, 2, 2]
    """
    return len(current().machines.members)


def machine_rank() -> int:
    """Return the index of the machine that this rank runs on.

    Returns:
        A number from 0 to ``machine_size() - 1``. Machines are numbered in the order of their
        lowest ranks.

    Example:
        >>> bf.simulate(bf.machine_rank, 6, ranks_per_machine=3)
        [0, 0, 0, 1, 1, 1]
    """
    context = current()
    return context.machines.of_rank[context.rank]


def is_homogeneous() -> bool:
    """Return whether all machines have the same number of ranks.

    Returns:
        True if `local_size` is the same on all ranks.

    Example:
        >>> bf.simulate(bf.is_homogeneous, 4, ranks_per_machine=2)
        [True, True, True, True]
        >>> bf.simulate(bf.is_homogeneous, 3, ranks_per_machine=2)
        [False, False, False]
    """
    return current().machines.is_homogeneous()


def seed() -> int:
    """Return the seed of the job, which is the same on all ranks.

    Random topologies are drawn from this seed. `init` does not seed the random number generators
    of torch, NumPy or Python with it.

    Returns:
        The seed that rank 0 passed to its first `init` or that was passed to `simulate`, or else
        the seed that was chosen automatically.

    Example:
        >>> bf.simulate(bf.seed, 3, seed=42)
        [42, 42, 42]
    """
    return current().seed


def nccl_built() -> bool:
    """Return whether CUDA tensors are sent with NCCL instead of through host memory.

    NCCL needs CuPy and a separate GPU for each rank. It is not used in a simulation, or with
    ``BLUEFOG_OPS_ON_CPU=1``. NCCL starts at the first operation on a CUDA tensor, and the result
    changes to False if the ranks then find that they cannot use NCCL.

    Returns:
        True if this job uses NCCL for CUDA tensors. The result is the same on all ranks.

    Example:
        >>> bf.simulate(bf.nccl_built, 2)
        [False, False]
    """
    return current().gpus.obstacle is None


def device() -> torch.device:
    """Return the device that this rank should compute on.

    The ranks of a host take the visible GPUs in order, and wrap around if there are more ranks
    than GPUs. This function does not initialize CUDA or change the current device.

    Returns:
        The GPU of this rank, or the CPU if no GPU is visible.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(4, 1).to(bf.device())
        ...     return model.weight.device == bf.device()
        >>> bf.simulate(main, 2)
        [True, True]
    """
    return current().gpus.device()


def mpi_threads_supported() -> bool:
    """Return whether operations may be called from any thread.

    Returns:
        Always True, on every backend.

    Example:
        >>> bf.mpi_threads_supported()
        True
    """
    return True


def unified_mpi_window_model_supported() -> bool:
    """Return True, for compatibility with Bluefog scripts.

    The window operations of this library do not use MPI windows, so they do not depend on MPI's
    memory model.

    Returns:
        Always True.

    Example:
        >>> bf.unified_mpi_window_model_supported()
        True
    """
    return True


def suspend() -> None:
    """Do nothing, for compatibility with Bluefog scripts.

    An idle rank sleeps automatically, so there is nothing to suspend.

    Example:
        >>> def main():
        ...     bf.suspend()  # Operations still work.
        ...     return bf.allreduce(torch.tensor(float(bf.rank()))).item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """


def resume() -> None:
    """Do nothing, for compatibility with Bluefog scripts.

    `suspend` has no effect, so there is nothing to resume.

    Example:
        >>> def main():
        ...     bf.suspend()
        ...     bf.resume()
        ...     return bf.allreduce(torch.tensor(float(bf.rank()))).item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """


def set_skip_negotiate_stage(value: bool) -> None:
    """Store a flag that has no effect, for compatibility with Bluefog scripts.

    This library has no negotiation stage to skip.

    Args:
        value: The value that `get_skip_negotiate_stage` will return on this rank.

    Example:
        >>> def main():
        ...     bf.set_skip_negotiate_stage(True)
        ...     return bf.get_skip_negotiate_stage()
        >>> bf.simulate(main, 2)
        [True, True]
    """
    current().skips_negotiation = bool(value)


def get_skip_negotiate_stage() -> bool:
    """Return the flag that `set_skip_negotiate_stage` stored.

    The flag has no effect, and exists for compatibility with Bluefog scripts.

    Returns:
        The value that was last set on this rank, or False if none was set.

    Example:
        >>> def main():
        ...     before = bf.get_skip_negotiate_stage()
        ...     bf.set_skip_negotiate_stage(True)
        ...     return before, bf.get_skip_negotiate_stage()
        >>> bf.simulate(main, 2)
        [(False, True), (False, True)]
    """
    return current().skips_negotiation
