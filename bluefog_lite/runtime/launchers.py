"""Finds out what started this process, and so its rank and the way to meet the others."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import torch.distributed as dist

from bluefog_lite.errors import BluefogError
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.options import Options
from bluefog_lite.runtime.rendezvous.boards import Board
from bluefog_lite.runtime.rendezvous.torch_boards import StoreBoard, TcpBoard
from bluefog_lite.runtime.rendezvous.urls import open_board

# The variables for the rank and the size. One launcher may run inside another: the inner is first.
_TORCHRUN = ("RANK", "WORLD_SIZE")
_MPICH = ("PMI_RANK", "PMI_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")  # a batch script's own process has no step


@dataclass(repr=False)  # the store may have a password
class Launch:
    rank: int
    size: int
    why: str
    has_mpi: bool = False  # MPI can introduce the ranks
    board: Callable[[], Board] | None = None  # or this can
    run_id: str = ""
    board_host: str | None = None
    store: str | None = None  # the URL of a board that outlives any rank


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
            board=lambda: StoreBoard(store, "torch.distributed's store"),
            board_host=launch.board_host,
            store=launch.store,
        )
    return launch


def launched_size() -> int:
    """How many processes the launcher has started, whatever part of them joins."""
    return next(filter(None, map(_place, (_MPICH, _OPEN_MPI, _TORCHRUN, _SRUN))), (0, 1))[1]


def _place(variables: tuple[str, str]) -> tuple[int, int] | None:
    rank, size = (settings.text(variable) for variable in variables)
    is_job = rank.isdecimal() and size.isdecimal() and int(size) > 1  # as a shell may be one of 1
    return (int(rank), int(size)) if is_job else None


def _at_rendezvous(options: Options) -> Launch:
    known = next(filter(None, map(_place, (_TORCHRUN, _MPICH, _OPEN_MPI, _SRUN))), (None, None))
    rank = known[0] if options.rank is None else options.rank
    size = known[1] if options.world_size is None else options.world_size
    if rank is None or size is None:
        raise ValueError("a rendezvous needs rank= and world_size=, or their BLUEFOG_ variables")
    if rank >= size:
        raise ValueError(f"rank must be from 0 to {size - 1}, not {rank}")
    board = open_board(options.rendezvous, rank == 0 and options.on_failure != "continue")
    host = urlsplit(board.place).hostname
    why = f"the rendezvous {board.place} was given"
    return Launch(rank, size, why, board=lambda: board, board_host=host, store=options.rendezvous)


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
        launch = Launch(*mpi, "bfrun has started it without MPI", store=meeting)
        launch.board, launch.board_host = lambda: open_board(meeting), urlsplit(meeting).hostname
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


def _meet_at_master(launch: Launch, host: str, port: int, is_host: bool) -> None:
    launch.board_host = host = settings.text("MASTER_ADDR") or host
    port = settings.integer("MASTER_PORT", least=1) or port
    launch.board = lambda: TcpBoard(host, port, is_host)


def first_host(nodelist: str) -> str:
    """Of a SLURM node list, such as "gpu[03-05,9],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).partition(",")[0]
