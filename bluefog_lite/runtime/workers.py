"""Keeps a rank's worker processes, such as a DataLoader's, out of the job.

A worker that `multiprocessing` starts by "spawn" or "forkserver" imports the main script again, and
inherits the launcher's variables. So a `bf.init()` in it would claim its parent's rank. Each rank
therefore describes itself in an environment variable. A worker that finds the description gets a
context which knows the parent's place in the job, but cannot communicate.
"""

import base64
import hashlib
import json
import multiprocessing
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.utils.data import get_worker_info

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.link import PendingSend
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.errors import BluefogError
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.context import Context, process_slot
from bluefog_lite.runtime.gpus import Gpus
from bluefog_lite.runtime.job import NetworkBackend
from bluefog_lite.runtime.launchers import launched_size, rank_variables, rank_variables_unchanged
from bluefog_lite.runtime.machines import Machines
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.topologies import Topology, TopologyLike
from bluefog_lite.transport.base import Transport
from bluefog_lite.transport.router import Router

_VARIABLE = "_BLUEFOG_PARENT"
# These calls carry no data, and the parent has made them already.
_NEED_NO_PEERS = ("barrier", "set_topology", "set_machine_topology")


class _Parent(NamedTuple):
    """What a worker needs to know of the rank that has started it."""

    rank: int
    size: int
    seed: int
    machines: list[int]  # the machine of each rank
    gpu_place: int
    gpu_obstacle: str | None
    variables: dict[str, str]
    rendezvous: str  # a digest, as the URL may hold a password
    has_left: bool = False

    @classmethod
    def read(cls) -> "_Parent | None":
        text = settings.text(_VARIABLE)
        return cls(*json.loads(zlib.decompress(base64.b64decode(text)))) if text else None

    def write(self) -> None:
        # Compressed, because a variable's length is limited and a job's size is not.
        os.environ[_VARIABLE] = base64.b64encode(zlib.compress(json.dumps(self).encode())).decode()


def describe_to_workers(context: Context, options: Options) -> None:
    """Call it when this process has joined a job."""
    _Parent(
        context.rank,
        context.size,
        context.seed,
        context.machines.of_rank,
        context.gpus.place,
        context.gpus.obstacle,
        rank_variables(),
        _rendezvous_digest(options),
    ).write()


def note_shutdown() -> None:
    """From now on, a child process may take this rank's place in a new job."""
    if parent := _Parent.read():
        parent._replace(has_left=True).write()


def is_worker(context: Context | None) -> bool:
    return context is not None and isinstance(context.engine, _WorkerEngine)


def init_in_worker(
    options: Options, topology: Callable[[int], TopologyLike] | TopologyLike, is_weighted: bool
) -> bool:
    """Does the work of `bf.init` if this process is a worker, and returns whether it is."""
    context = process_slot.context
    if process_slot.join is not None or (context is not None and not is_worker(context)):
        return False
    parent = _Parent.read()
    if parent is None and get_worker_info() and (options.rendezvous or launched_size() > 1):
        raise BluefogError(
            "bf.init: a DataLoader's worker cannot join the job. "
            "Call bf.init() in the rank's own process, before it starts any other."
        )
    if parent is None or not _works_for(parent, options):
        process_slot.context = None
        # To add a variable later, when MPI's or gloo's threads may be reading others, is not safe.
        os.environ.setdefault(_VARIABLE, "")
        return False
    process_slot.context = context = context or _context_like(parent)
    given = topology(context.size) if callable(topology) else topology
    context.topology = Topology(given, is_weighted, context.size, "ranks")
    return True


def _works_for(parent: _Parent, options: Options) -> bool:
    """Whether this process is a worker of `parent`, and not a rank that the user has started."""
    if get_worker_info() is not None:
        return True
    has_same_place = (
        rank_variables_unchanged(parent.variables, parent.rank, parent.size)
        and options.rank in (None, parent.rank)
        and options.world_size in (None, parent.size)
    )
    if multiprocessing.parent_process() is None:
        # A child learns of its parent only after it has imported the main script.
        return has_same_place and any(
            word.startswith("from multiprocessing.") for word in sys.orig_argv
        )
    has_same_job = _rendezvous_digest(options) == parent.rendezvous or (
        options.rendezvous is None and is_worker(process_slot.context)
    )
    return has_same_place and has_same_job and parent.size > 1 and not parent.has_left


def _rendezvous_digest(options: Options) -> str:
    master = settings.text("MASTER_ADDR"), settings.text("MASTER_PORT")
    return hashlib.sha256(repr((options.rendezvous, options.run_id, master)).encode()).hexdigest()


def _context_like(parent: _Parent) -> Context:
    engine = _WorkerEngine(parent.rank, parent.size, _NoRouter(parent.rank), Pool(), Mixer(1))
    gpus = Gpus(parent.gpu_place, parent.gpu_obstacle)
    context = Context(
        NetworkBackend(), engine, Progress(engine, False), Machines(parent.machines), gpus
    )
    context.seed = parent.seed
    return context


class _WorkerEngine(Engine):
    def start(self, key: str, task: Task, lent: Sequence[PendingSend] | None = None) -> Operation:
        if task.description.startswith(_NEED_NO_PEERS):
            task.exchanges = [Exchange()]
        elif self.size > 1:
            raise _cannot_communicate(self.rank)
        return super().start(key, task, lent)


class _NoRouter(Router):
    """For the calls that look up a peer before they start an operation."""

    def __init__(self, rank: int) -> None:
        super().__init__(None)
        self._rank = rank

    def transport(self, peer: int) -> Transport:
        raise _cannot_communicate(self._rank)


def _cannot_communicate(rank: int) -> BluefogError:
    return BluefogError(
        f"this process is a worker of rank {rank}, and cannot communicate. A worker imports the "
        'main script again, so move this call under `if __name__ == "__main__":`.'
    )
