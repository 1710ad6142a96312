"""Finds out what started this process, and so its rank and the way to meet the others."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import torch.distributed as dist

from bluefog_lite.errors import BluefogError
from bluefog_lite.rendezvous.base import Store
from bluefog_lite.rendezvous.stores import TcpStore, TorchStore, open_store
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.mpi_job import MpiUnusableError, place_in_world, world_size
from bluefog_lite.runtime.settings import Options

# The variables for the rank and the size. One launcher may run inside another: the inner is first.
_TORCHRUN = ("RANK", "WORLD_SIZE")
_MPICH = ("PMI_RANK", "PMI_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")  # a batch script's own process has no step
_KNOWN = (_TORCHRUN, _MPICH, _OPEN_MPI, _SRUN)
# Other launchers give the rank in one of these, but not the size.
_RANK_ONLY = ("PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_RANK")


@dataclass(repr=False)  # the store may have a password
class Launch:
    rank: int
    size: int
    why: str
    has_mpi: bool = False  # MPI can introduce the ranks
    make_store: Callable[[], Store] | None = None  # or this can
    run_id: str = ""
    store_host: str | None = None
    store_url: str | None = None  # the URL of a board that outlives any rank


def find_launch(options: Options) -> Launch:
    if options.comm is not None:
        if not options.comm:
            raise ValueError("comm is MPI.COMM_NULL: this process is not in that communicator")
        return Launch(options.comm.Get_rank(), options.comm.Get_size(), "comm= was given", True)
    if options.rendezvous is not None:
        return _at_rendezvous(options)
    if options.rank is not None or options.world_size is not None:
        raise ValueError("rank and world_size need a rendezvous: give rendezvous= too")
    launch = _from_variables()
    if dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
        store = dist.distributed_c10d._get_default_store()
        return Launch(
            rank,
            size,
            "torch.distributed is initialized",
            has_mpi=launch.has_mpi and (launch.rank, launch.size) == (rank, size),
            make_store=lambda: TorchStore(store, "torch.distributed's store"),
            store_host=launch.store_host,
            store_url=launch.store_url,
        )
    if launch.size == 1:
        return _under_unknown_launcher() or launch
    return launch


def launched_size() -> int:
    """How many processes the launcher has started, whatever part of them joins."""
    if place := next(filter(None, map(_place, (_MPICH, _OPEN_MPI, _TORCHRUN, _SRUN))), None):
        return place[1]
    return world_size() if _ranks_without_size() else 1


def rank_variables() -> dict[str, str]:
    """The variables by which any launcher has told this process its rank and the job's size."""
    names = [*(name for pair in _KNOWN for name in pair), *_RANK_ONLY]
    return {name: value for name in names if (value := settings.text(name))}


def rank_variables_unchanged(earlier: dict[str, str], rank: int, size: int) -> bool:
    """Whether the `rank_variables` are as they were, apart from some set to this rank or size.

    Scripts do set RANK and WORLD_SIZE like that, for other libraries to read.
    """
    now, sizes = rank_variables(), [name for _, name in _KNOWN]
    return now.keys() >= earlier.keys() and all(
        value in (earlier.get(name), str(size if name in sizes else rank))
        for name, value in now.items()
    )


def _ranks_without_size() -> dict[str, int]:
    return {name: int(text) for name in _RANK_ONLY if (text := settings.text(name)).isdecimal()}


def _place(variables: tuple[str, str]) -> tuple[int, int] | None:
    rank, size = (settings.text(variable) for variable in variables)
    is_job = rank.isdecimal() and size.isdecimal() and int(size) > 1  # as a shell may be one of 1
    return (int(rank), int(size)) if is_job else None


def _at_rendezvous(options: Options) -> Launch:
    rank_only = next(iter(_ranks_without_size().values()), None)
    known = next(filter(None, map(_place, _KNOWN)), (rank_only, None))
    rank = known[0] if options.rank is None else options.rank
    size = known[1] if options.world_size is None else options.world_size
    if rank is None or size is None:
        raise ValueError("a rendezvous needs rank= and world_size=, or their BLUEFOG_ variables")
    if rank >= size:
        raise ValueError(f"rank must be from 0 to {size - 1}, not {rank}")
    board = open_store(options.rendezvous, rank == 0 and options.on_failure != "continue")
    host = urlsplit(board.place).hostname
    why = f"the rendezvous {board.place} was given"
    return Launch(
        rank, size, why, make_store=lambda: board, store_host=host, store_url=options.rendezvous
    )


def _from_variables() -> Launch:
    torchrun, srun = _place(_TORCHRUN), _place(_SRUN)
    mpi = _place(_MPICH) or _place(_OPEN_MPI)
    if torchrun and torchrun != mpi and settings.text("MASTER_ADDR"):
        is_served = settings.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
        launch = Launch(*torchrun, "torchrun's variables are set")
        _meet_at_master(launch, "", 29500, is_host=launch.rank == 0 and not is_served)
        # No run_id: each node counts its own restarts, and the roll call ignores earlier runs.
        return launch
    if mpi and (meeting := settings.text("BLUEFOG_MEETING")):  # bfrun has set the rank's variables
        launch = Launch(*mpi, "bfrun has started it without MPI", store_url=meeting)
        launch.make_store, launch.store_host = (
            lambda: open_store(meeting),
            urlsplit(meeting).hostname,
        )
        return launch
    if srun and mpi in (None, srun):
        has_mpi = mpi is not None or "PMIX_RANK" in os.environ
        launch = Launch(*srun, "srun's variables are set", has_mpi)
        launch.run_id = f"{settings.text('SLURM_JOB_ID')}.{settings.text('SLURM_STEP_ID')}"
        job, step = (int(settings.text(f"SLURM_{name}_ID") or 0) for name in ("JOB", "STEP"))
        is_one_node = settings.text("SLURM_STEP_NUM_NODES") == "1"
        host = "127.0.0.1" if is_one_node else first_host(settings.text("SLURM_STEP_NODELIST"))
        _meet_at_master(launch, host, 20000 + (job * 101 + step) % 10000, launch.rank == 0)
        return launch
    if mpi:
        return Launch(*mpi, "an MPI launcher's variables are set", has_mpi=True)
    if torchrun:
        raise BluefogError("RANK and WORLD_SIZE are set, but not MASTER_ADDR: where do ranks meet?")
    return Launch(0, 1, "no launcher has started others")


def _under_unknown_launcher() -> Launch | None:
    """Asks MPI for the size. Returns None if this process is known to be the only rank."""
    ranks = _ranks_without_size()
    if not ranks:
        return None
    # These say that the launcher has a server for MPI to ask. Under srun, Open MPI's own launcher
    # or none, the PMIx server is not that of an unknown launcher.
    namespace = settings.text("PMIX_NAMESPACE")
    has_pmi = "PMI_ID" in ranks and bool(settings.text("PMI_PORT"))
    has_pmix = "PMIX_RANK" in ranks and bool(namespace) and not settings.text(_OPEN_MPI[1])
    has_pmix = has_pmix and not namespace.startswith(("slurm", "singleton"))
    sizes = [settings.text(size) for _, size in _KNOWN]
    may_be_alone = not any(ranks.values()) and ("1" in sizes or namespace.startswith("singleton"))
    if may_be_alone and not has_pmi and not has_pmix:
        return None

    def fits_launcher(library: str) -> bool:
        if "CRAY" in library.upper():
            return "PALS_RANKID" in ranks or "ALPS_APP_PE" in ranks
        return has_pmix if "Open MPI" in library else has_pmi

    found = " and ".join(f"{name}={rank}" for name, rank in ranks.items())
    try:
        rank, size = place_in_world(fits_launcher)
        if size == 1 and any(ranks.values()):
            raise MpiUnusableError("MPI sees no other rank.")
    except MpiUnusableError as error:
        if may_be_alone:
            return None
        raise BluefogError(
            f"bf.init: a launcher has set {found}, but not the number of ranks, and {error}\n"
            "Use that launcher's own MPI (MPI4PY_LIBMPI=/path/to/libmpi.so), or give rendezvous= "
            f"and world_size=. To run this process alone, unset {' and '.join(ranks)}."
        ) from None
    return Launch(rank, size, f"a launcher has set {found}", has_mpi=size > 1)


def _meet_at_master(launch: Launch, host: str, port: int, is_host: bool) -> None:
    launch.store_host = host = settings.text("MASTER_ADDR") or host
    port = settings.integer("MASTER_PORT", least=1) or port
    launch.make_store = lambda: TcpStore(host, port, is_host)


def first_host(nodelist: str) -> str:
    """Of a SLURM node list, such as "gpu[03-05,9],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).partition(",")[0]
