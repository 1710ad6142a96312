"""What one would write by hand in place of this library, as well as we know how.

Every buffer and view is made beforehand, and the mean takes one pass for each neighbor.
"""

import itertools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist


def mean_into(out: torch.Tensor, own: torch.Tensor, others: list[torch.Tensor]) -> None:
    for count, other in enumerate(others, start=2):
        torch.lerp(own if count == 2 else out, other, 1 / count, out=out)


def mpi4py_average(x: torch.Tensor, sources: list[int], targets: list[int]) -> Callable[[], object]:
    inboxes = [torch.empty_like(x) for _ in sources]
    return _mpi4py_round(x, torch.empty_like(x), inboxes, sources, targets)


def mpi4py_chained(x: torch.Tensor, sources: list[int], targets: list[int]) -> Callable[[], object]:
    """Each call averages the last one's result, so what it sends is in no cache of the receiver."""
    buffers, inboxes = [x.clone(), x.clone()], [torch.empty_like(x) for _ in sources]
    turns = itertools.cycle(
        [_mpi4py_round(a, b, inboxes, sources, targets) for a, b in (buffers, buffers[::-1])]
    )
    return lambda: next(turns)()


def _mpi4py_round(
    x: torch.Tensor,
    out: torch.Tensor,
    inboxes: list[torch.Tensor],
    sources: list[int],
    targets: list[int],
) -> Callable[[], object]:
    from mpi4py import MPI

    comm, sent = MPI.COMM_WORLD, x.numpy()
    slots = [(inbox.numpy(), rank) for inbox, rank in zip(inboxes, sources, strict=True)]

    def average() -> torch.Tensor:
        requests = [comm.Irecv(slot, rank) for slot, rank in slots]
        requests += [comm.Isend(sent, rank) for rank in targets]
        MPI.Request.Waitall(requests)
        mean_into(out, x, inboxes)
        return out

    return average


def mpi4py_outstanding(
    tensors: list[torch.Tensor], source: int, target: int, mixes: bool
) -> Callable[[], object]:
    """Starts an exchange of each tensor, and then waits for all."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    inboxes, results = ([torch.empty_like(x) for x in tensors] for _ in range(2))
    views = [(x.numpy(), inbox.numpy()) for x, inbox in zip(tensors, inboxes, strict=True)]

    def average() -> list[torch.Tensor]:
        requests = [comm.Irecv(slot, source) for _, slot in views]
        requests += [comm.Isend(sent, target) for sent, _ in views]
        MPI.Request.Waitall(requests)
        for x, inbox, out in zip(tensors, inboxes, results, strict=True) if mixes else ():
            torch.lerp(x, inbox, 0.5, out=out)
        return results

    return average


def gloo_average(x: torch.Tensor, sources: list[int], targets: list[int]) -> Callable[[], object]:
    out, inboxes = torch.empty_like(x), [torch.empty_like(x) for _ in sources]

    def average() -> torch.Tensor:
        works = [dist.irecv(inbox, rank) for inbox, rank in zip(inboxes, sources, strict=True)]
        works += [dist.isend(x, rank) for rank in targets]
        for work in works:
            work.wait()
        mean_into(out, x, inboxes)
        return out

    return average


def mpi_allreduce(x: torch.Tensor) -> Callable[[], object]:
    """The sum, in place. On zeros, which stay finite however often they are summed."""
    from mpi4py import MPI

    data = torch.zeros_like(x).numpy()
    return lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, data)


def gloo_allreduce(x: torch.Tensor) -> Callable[[], object]:
    data = torch.zeros_like(x)
    return lambda: dist.all_reduce(data)


def start_gloo(folder: str, rank: int, size: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/gloo-store", rank=rank, world_size=size)
