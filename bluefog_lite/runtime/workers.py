"""Keeps a rank's worker processes, such as a DataLoader's, out of the job.

A worker that `multiprocessing` starts by "spawn" or "forkserver" imports the main script again, and
inherits the launcher's variables. So a `bf.init()` in it would claim its parent's rank. Each rank
therefore describes itself in an environment variable. A worker that finds the description gets a
runtime that knows the parent's place in the job, but cannot communicate.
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

from bluefog_lite.backends.nccl.setup import Gpus
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.engine.wire.link import PendingSend
from bluefog_lite.errors import BluefogError
from bluefog_lite.group.topology import TopologyLike, is_automatic
from bluefog_lite.group.view import Machines
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.discovery.launchers import (
    launched_size,
    rank_variables,
    rank_variables_unchanged,
)
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.state import Runtime, process_slot
from bluefog_lite.transport.base import Router, Transport

_VARIABLE = "_BLUEFOG_PARENT"
# These calls carry no data, and the parent has made them already.
_NEED_NO_PEERS = ("barrier", "set_topology", "set_machine_topology")


class _Parent(NamedTuple):
    """What a worker needs to know of the rank that has started it."""

    rank: int
    size: int
    seed: int
    machines: list[int]  # The machine of each rank.
    gpu_index: int
    gpu_obstacle: str | None  # Why the job cannot communicate on GPUs, if it cannot.
    variables: dict[str, str]  # The launcher's variables for the rank and the size.
    rendezvous: str  # This is a digest, because the URL may hold a password.
    has_left: bool = False

    @classmethod
    def read(cls) -> "_Parent | None":
        text = settings.text(_VARIABLE)
        return cls(*json.loads(zlib.decompress(base64.b64decode(text)))) if text else None

    def write(self) -> None:
        # Compressed, because a variable's length is limited and a job's size is not.
        os.environ[_VARIABLE] = base64.b64encode(zlib.compress(json.dumps(self).encode())).decode()


def describe_to_workers(runtime: Runtime, options: Options) -> None:
    """Record this rank's place in its job, in a variable that child processes inherit."""
    _Parent(
        runtime.engine.rank,
        runtime.engine.size,
        runtime.seed,
        runtime.world.latest_machines().as_list(),
        runtime.gpus.index,
        runtime.gpus.obstacle(runtime.world),
        rank_variables(),
        _rendezvous_digest(options),
    ).write()


def note_shutdown() -> None:
    """Record that this rank has left, so that a child process may take its place in a new job."""
    if parent := _Parent.read():
        parent._replace(has_left=True).write()


def is_worker(runtime: Runtime | None) -> bool:
    return runtime is not None and isinstance(runtime.engine, _WorkerEngine)


def init_in_worker(
    options: Options, topology: Callable[[int], TopologyLike] | TopologyLike, is_weighted: bool
) -> bool:
    """Do the work of `bf.init` if this process is a worker, and return whether it is."""
    runtime = process_slot.runtime
    if process_slot.make_runtime or (runtime is not None and not is_worker(runtime)):
        return False
    parent = _Parent.read()
    if parent is None and get_worker_info() and (options.rendezvous or launched_size() > 1):
        raise BluefogError(
            "bf.init: a DataLoader's worker cannot join the job. "
            "Call bf.init() in the rank's own process, before it starts any other."
        )
    if parent is None or not _works_for(parent, options):
        process_slot.runtime = None
        # Add the variable now. That is not safe once threads of MPI or Gloo read the environment.
        os.environ.setdefault(_VARIABLE, "")
        return False
    process_slot.runtime = runtime = runtime or _runtime_like(parent)
    given = topology(parent.size) if callable(topology) else topology
    if not is_automatic(given):  # A worker has no links to measure.
        runtime.world.topology = runtime.world.make_topology(given, is_weighted)
    return True


def _works_for(parent: _Parent, options: Options) -> bool:
    """Return whether this process is a worker of `parent`, and not a rank in its own right."""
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
        options.rendezvous is None and is_worker(process_slot.runtime)
    )
    return has_same_place and has_same_job and parent.size > 1 and not parent.has_left


def _rendezvous_digest(options: Options) -> str:
    master = settings.text("MASTER_ADDR"), settings.text("MASTER_PORT")
    return hashlib.sha256(repr((options.rendezvous, options.run_id, master)).encode()).hexdigest()


def _runtime_like(parent: _Parent) -> Runtime:
    """Return a runtime that reports the parent's rank and size, and has no connections."""
    router = _NoRouter(parent.rank)
    engine = _WorkerEngine(parent.rank, parent.size, router, Pool(), Mixer(1), threaded=False)
    gpus = Gpus(parent.gpu_index, parent.gpu_obstacle)
    runtime = Runtime(engine, NetworkBackend(), Machines(parent.machines), gpus)
    runtime.seed = parent.seed
    return runtime


class _WorkerEngine(Engine):
    """An engine that refuses every operation that would need a peer."""

    def start(self, key: OpKey, task: Task, sent: Sequence[PendingSend] | None = None) -> Operation:
        if task.description.startswith(_NEED_NO_PEERS):
            task.exchanges = [Exchange()]
        elif self.size > 1:
            raise _cannot_communicate(self.rank)
        return super().start(key, task, sent)

    def fast_path(self, peers: object) -> None:
        """Leave every call to `start`, which knows those that need no peers."""


class _NoRouter(Router):
    """Gives the same error to the calls that look up a peer before they start an operation."""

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
