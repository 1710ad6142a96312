"""Detects which launcher started this process: bfrun, mpiexec, torchrun, srun, or another."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import torch.distributed as dist

from bluefog_lite.errors import BluefogError
from bluefog_lite.rendezvous.stores import Store, open_store
from bluefog_lite.rendezvous.torch_store import TcpStore, TorchStore
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.discovery import slurm
from bluefog_lite.runtime.mpi import MpiUnusableError, place_in_world, world_size
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.supervision import is_under_bfrun

# The environment variables in which each launcher gives the rank and the world size.
_TORCHRUN = ("RANK", "WORLD_SIZE")
_MPICH = ("PMI_RANK", "PMI_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")  # A batch script itself has no step.
_LAUNCHERS = (_TORCHRUN, _MPICH, _OPEN_MPI, _SRUN)  # Of nested launchers, the inner comes first.
# Other launchers give the rank in one of these variables, but do not give the size.
_RANK_ONLY = ("PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_RANK")


@dataclass(repr=False)  # The store's URL may contain a password.
class Launch:
    """How this process was started, and how it can find the other ranks."""

    rank: int
    size: int
    why: str  # How the launcher was recognized, as a phrase for logs and error messages.
    has_mpi: bool = False  # Whether the ranks can find each other through MPI.
    make_store: Callable[[], Store] | None = None  # Opens the store for the rendezvous.
    run_id: str = ""  # The default for the `run_id` of `init`.
    store_host: str | None = None  # The route to it shows which interface to use.
    store_url: str | None = None  # That of a store that can outlive any rank, if there is one.
    warning: str | None = None  # What to tell the user if the other ranks are unlikely to come.


def find_launch(options: Options) -> Launch:
    """Work out how this process was started.

    In order of precedence, the sources are the `comm=` of `init`, its `rendezvous=`, an initialized
    torch.distributed, and the environment variables of a launcher. Without any, the size is 1.
    """
    if options.comm is not None:
        if not options.comm:
            raise ValueError("comm is MPI.COMM_NULL: this process is not in that communicator")
        return Launch(options.comm.Get_rank(), options.comm.Get_size(), "comm= was given", True)
    if options.rendezvous is not None:
        return _from_rendezvous(options)
    if options.rank is not None or options.world_size is not None:
        raise ValueError("rank and world_size need a rendezvous: give rendezvous= too")
    launch = _from_variables(options.secret)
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
        return _from_unknown_launcher() or launch
    return launch


def launched_size() -> int:
    """Return how many processes the launcher started, even if only some of them call `init`."""
    if found := _rank_and_size(_MPICH, _OPEN_MPI, _TORCHRUN, _SRUN):
        return found[1]
    return world_size() if _ranks_without_size() else 1


def rank_variables() -> dict[str, str]:
    """Return the environment variables in which any launcher has set a rank or a world size."""
    names = [*(name for pair in _LAUNCHERS for name in pair), *_RANK_ONLY]
    return {name: value for name in names if (value := settings.text(name))}


def rank_variables_unchanged(earlier: dict[str, str], rank: int, size: int) -> bool:
    """Return whether `rank_variables()` still describes the same rank as `earlier` did.

    A variable may have been set to this `rank` or `size` in the meantime, because scripts often set
    RANK and WORLD_SIZE for other libraries to read.
    """
    current, size_variables = rank_variables(), [name for _, name in _LAUNCHERS]
    for name, value in current.items():
        if value not in (earlier.get(name), str(size if name in size_variables else rank)):
            return False
    return current.keys() >= earlier.keys()


def _ranks_without_size() -> dict[str, int]:
    return {name: int(text) for name in _RANK_ONLY if (text := settings.text(name)).isdecimal()}


def _rank_and_size(*launchers: tuple[str, str]) -> tuple[int, int] | None:
    """Return the rank and the size from the first of these launchers that has set its variables.

    A size of 1 is ignored, as it may only describe an interactive shell that the launcher started.
    """
    for rank_variable, size_variable in launchers:
        rank, size = settings.text(rank_variable), settings.text(size_variable)
        if rank.isdecimal() and size.isdecimal() and int(size) > 1:
            return int(rank), int(size)
    return None


def _from_rendezvous(options: Options) -> Launch:
    """Return the launch for an explicit rendezvous. A launcher may supply the rank and the size."""
    rank_only = next(iter(_ranks_without_size().values()), None)
    launcher_rank, launcher_size = _rank_and_size(*_LAUNCHERS) or (rank_only, None)
    rank = launcher_rank if options.rank is None else options.rank
    size = launcher_size if options.world_size is None else options.world_size
    if rank is None or size is None:
        raise ValueError("a rendezvous needs rank= and world_size=, or their BLUEFOG_ variables")
    if rank >= size:
        raise ValueError(f"rank must be from 0 to {size - 1}, not {rank}")
    # In such a job `bfrun` serves the store, or has been told that something else does.
    may_serve = rank == 0 and not (options.continues and is_under_bfrun())
    store = open_store(options.rendezvous, may_serve, options.secret)
    host = urlsplit(store.place).hostname
    why = f"the rendezvous {store.place} was given"
    return Launch(
        rank, size, why, make_store=lambda: store, store_host=host, store_url=options.rendezvous
    )


def _from_variables(secret: str | None) -> Launch:
    """Return the launch that the variables of torchrun, bfrun, srun or mpiexec describe."""
    torchrun, srun = _rank_and_size(_TORCHRUN), _rank_and_size(_SRUN)
    mpi = _rank_and_size(_MPICH, _OPEN_MPI)
    if torchrun and torchrun != mpi and settings.text("MASTER_ADDR"):
        is_served = settings.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
        launch = Launch(*torchrun, "torchrun's variables are set")
        _use_master_store(launch, "", 29500, is_host=launch.rank == 0 and not is_served)
        # The restart count differs between nodes, so it cannot serve as a run_id.
        return launch
    if mpi and (url := settings.text("BLUEFOG_STORE_URL")):  # bfrun also sets MPI's variables.
        launch = Launch(*mpi, "bfrun has started it without MPI", store_url=url)
        launch.make_store = lambda: open_store(url, secret=secret)
        launch.store_host = urlsplit(url).hostname
        return launch
    if srun and mpi in (None, srun):
        has_mpi = mpi is not None or "PMIX_RANK" in os.environ
        launch = Launch(*srun, "srun's variables are set", has_mpi)
        launch.run_id = f"{settings.text('SLURM_JOB_ID')}.{settings.text('SLURM_STEP_ID')}"
        job, step = (int(settings.text(f"SLURM_{name}_ID") or 0) for name in ("JOB", "STEP"))
        is_one_node = settings.text("SLURM_STEP_NUM_NODES") == "1"
        host = "127.0.0.1" if is_one_node else settings.text("MASTER_ADDR")
        host = host or slurm.address_of_node(slurm.first_host(settings.text("SLURM_STEP_NODELIST")))
        if slurm.is_in_interactive_shell():
            launch.warning = (
                f"rank {launch.rank} waits for the other ranks of a job of {launch.size}, because "
                f"this shell is one task of `srun -n {launch.size}`. To start them all, use bfrun. "
                "To run alone, unset SLURM_STEP_NUM_TASKS."
            )
        port = 20000 + (job * 101 + step) % 10000  # Steps on one node should not collide.
        _use_master_store(launch, host, port, is_host=launch.rank == 0)
        return launch
    if mpi:
        return Launch(*mpi, "an MPI launcher's variables are set", has_mpi=True)
    if torchrun:
        raise BluefogError("RANK and WORLD_SIZE are set, but not MASTER_ADDR, rank 0's host.")
    return Launch(0, 1, "no launcher has started others")


def _from_unknown_launcher() -> Launch | None:
    """Ask MPI for the size if a launcher has given only the rank.

    Return None if there is no such launcher, or if this process can be taken to be the only rank.
    """
    ranks = _ranks_without_size()
    if not ranks:
        return None
    # MPI can learn the size if the launcher runs a PMI or PMIx server. A PMIx server does not count
    # if it belongs to srun, to Open MPI's own launcher, or to a process that was started alone.
    namespace = settings.text("PMIX_NAMESPACE")
    has_pmi = "PMI_ID" in ranks and bool(settings.text("PMI_PORT"))
    has_pmix = "PMIX_RANK" in ranks and bool(namespace) and not settings.text(_OPEN_MPI[1])
    has_pmix = has_pmix and not namespace.startswith(("slurm", "singleton"))
    sizes = [settings.text(size) for _, size in _LAUNCHERS]
    may_be_alone = not any(ranks.values()) and ("1" in sizes or namespace.startswith("singleton"))
    if may_be_alone and not has_pmi and not has_pmix:
        return None

    def fits_launcher(library: str) -> bool:
        """Return whether the MPI library with this version text can talk to the launcher."""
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


def _use_master_store(launch: Launch, host: str, port: int, is_host: bool) -> None:
    """Let the launch use a TCPStore at MASTER_ADDR and MASTER_PORT, or else at `host:port`."""
    launch.store_host = host = settings.text("MASTER_ADDR") or host
    port = settings.integer("MASTER_PORT", least=1) or port
    launch.make_store = lambda: TcpStore(host, port, is_host)
