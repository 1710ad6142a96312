"""`init` and `shutdown`, and the functions that tell what `init` has found.

A *slot* holds the `Runtime` of a rank. A real process uses `process_slot`, and each simulated rank
has a slot of its own, which makes its runtime. A *worker* is a child process, such as a
DataLoader's, which knows its rank but cannot communicate.
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from bluefog_lite.api.topologies import set_topology
from bluefog_lite.engine.reentry import defer_interrupts, guarded
from bluefog_lite.engine.timeline import Timeline
from bluefog_lite.errors import BluefogError
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import SETUP, Call
from bluefog_lite.group.topology import TopologyLike
from bluefog_lite.monitor.advisor import Advisor
from bluefog_lite.monitor.board import Board, Publisher
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.bootstrap import make_runtime
from bluefog_lite.runtime.leaving import leave
from bluefog_lite.runtime.process_hooks import process_hooks
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.state import Runtime, current, process_slot, slot
from bluefog_lite.runtime.supervision import report
from bluefog_lite.runtime.workers import (
    describe_to_workers,
    init_in_worker,
    is_worker,
    note_shutdown,
)


@guarded
def init(
    topology_fn: Callable[[int], TopologyLike] | TopologyLike = None,
    is_weighted: bool = False,
    *,
    backend: Literal["auto", "mpi", "tls", "gloo"] = "auto",
    comm: Any = None,
    rendezvous: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    run_id: str | None = None,
    interface: str | None = None,
    transport: Literal["auto", "tcp", "ibverbs"] = "auto",
    seed: int | None = None,
    timeout: float | None = None,
    on_failure: Literal["stop", "continue"] | None = None,
    failure_timeout: float | None = None,
    min_ranks: int | None = None,
    max_ranks: int | None = None,
    replica_size: int | None = None,
    join: str | None = None,
    secret: str | None = None,
) -> None:
    """Join the job and set its topology.

    All ranks must call this function before they communicate. It works with any launcher, such as
    ``bfrun``, ``mpiexec`` or ``torchrun``. Without a launcher or a rendezvous, this process is
    rank 0 in a job of one rank.

    Calling `init` again is cheap. A later call sets the topology again, and also the timeout if
    one is given. In a worker process that a rank has spawned, such as a DataLoader worker, `init`
    joins nothing, and `rank` and `size` return the values of the parent process. Operations raise
    an error there, except that `barrier` and setting a topology return at once. A child process
    does join as a rank if its rank, world size or rendezvous differs from its parent's, so
    ``torch.multiprocessing.spawn`` can start ranks.

    Every keyword-only argument except ``comm`` can also be set by an environment variable, such as
    ``BLUEFOG_BACKEND`` for ``backend``. The argument takes precedence over the variable.

    Args:
        topology_fn: A function that takes the number of ranks and returns a topology, or anything
            that `set_topology` accepts. The default is the exponential graph.
        is_weighted: Whether to use the edge weights of a graph, as in `set_topology`.
        backend: The backend that connects the hosts. "auto" chooses MPI if MPI started the ranks,
            and otherwise "tls", which encrypts and repairs broken connections. "gloo" does neither,
            and is for trusted clusters.
        comm: An mpi4py communicator whose processes become the ranks.
        rendezvous: The URL at which ranks without a launcher find each other:
            ``file:///shared/dir``, ``redis://host:port``, or ``tcp://host:port``, which rank 0
            serves unless ``bluefog store`` does. With a secret, the host may be a router that
            forwards the port to rank 0.
        rank: The rank of this process, for use with a rendezvous.
        world_size: The number of ranks, for use with a rendezvous.
        run_id: A name that separates jobs that use the same rendezvous at the same time.
        interface: The network interface or RDMA device to use. From a comma-separated list, the
            first one that is up is used.
        transport: The network transport. "auto" chooses InfiniBand or RoCE if a port is active
            and the backend can use it, and TCP otherwise.
        seed: The seed of the job, which `seed` returns. Only the first call on rank 0 sets the
            seed, and rank 0 draws a random one if none is given. A rank that asks for a different
            seed gets a warning.
        timeout: How many seconds joining, or an operation, may wait for a slow rank. The initial
            value is 1800.
        on_failure: What happens when a rank is lost. With "stop", the default, the job ends. With
            "continue", the other ranks go on. The first call fixes this choice until `shutdown`.
        failure_timeout: With "continue", the number of seconds after which a silent rank is
            declared lost. The default is 30. With "stop", it limits how long "tls" tries to
            reconnect. By default that is 30 seconds if the peer refuses, and otherwise `timeout`.
        min_ranks: With "continue", the job stops when fewer than this many ranks are left. The
            default is 1.
        max_ranks: With "continue" and a secret, the number of ranks to reserve. `size` is this
            number, and the ranks from ``world_size`` on are absent until processes join as them.
        replica_size: The number of consecutive ranks that hold one copy of a sharded model, and
            that torch.distributed numbers from 0. They are lost and return only together.
        join: The URL of a running job's rendezvous. This process then joins that job, as ``rank``
            or else as any free rank, and takes the job's own settings for failures.
        secret: A text of at least 16 characters that only this job's processes know. It should be
            random. It authenticates all connections of "tls", and a process needs it to join a
            running job. If none is given, ``bfrun`` makes one, or else the ranks agree on one.

    Raises:
        JoinError: This process cannot join the running job.
        MismatchError: The ranks gave different topologies.
        BluefogError: This process is a worker that was forked from a rank.

    Example:
        >>> def main():
        ...     bf.init(bf.RingGraph)
        ...     return bf.in_neighbor_ranks()
        >>> bf.simulate(main, 4)
        [[1, 3], [0, 2], [1, 3], [0, 2]]
    """
    joining = (backend, comm, rendezvous, rank, world_size, run_id, interface, transport)
    elastic = (max_ranks, replica_size, join, secret)
    options = Options(*joining, seed, timeout, on_failure, failure_timeout, min_ranks, *elastic)
    is_process = slot.get() is process_slot
    if is_process and init_in_worker(options, topology_fn, is_weighted):
        return
    runtime = slot.get().runtime or start_rank(options)
    world, membership = runtime.world, runtime.world.membership
    if is_process and world.size > 1:
        if on_failure and (on_failure == "continue") != (membership is not None):
            raise ValueError("on_failure is fixed by the first bf.init, until bf.shutdown")
    elif membership is not None:  # A simulated rank has joined before its script could ask.
        membership.min_ranks = options.min_ranks or membership.min_ranks
        membership.failure_timeout = options.failure_timeout or membership.failure_timeout
    defer_interrupts()
    _apply_settings(runtime, options)
    is_first, runtime.has_called_init = not runtime.has_called_init, True
    if is_first:
        _agree_on_seed(runtime, None if membership and membership.is_late else options.seed)
        if runtime.publish is not None:
            runtime.publish()
        if is_process:
            describe_to_workers(runtime, options)
            _start_monitoring(runtime, options)
    if options.seed not in (None, runtime.seed):
        asked = f"rank {world.rank} asked for the seed {options.seed}"
        when = "" if is_first else ", from the first bf.init"
        warnings.warn(f"{asked}, but the job's is rank 0's: {runtime.seed}{when}", stacklevel=3)
    given = topology_fn(world.size) if callable(topology_fn) else topology_fn
    if not is_first and given is None:
        default = world.make_topology(None, is_weighted)
        if default.summary() == world.topology.summary():
            world.topology = default  # The weights stay the same, so no other rank has to call.
            return
    if not set_topology(given, is_weighted):
        warnings.warn("bf.init keeps the old topology, as windows exist", stacklevel=3)


def start_rank(options: Options) -> Runtime:
    """Make the runtime of this process or simulated rank, and wait until all ranks have theirs."""
    own_slot = slot.get()
    settings.apply_log_level()
    if own_slot.make_runtime is None:
        process_hooks.watch()
        own_slot.runtime = runtime = make_runtime(options)
    else:
        own_slot.runtime = runtime = own_slot.make_runtime()
    _apply_settings(runtime, options)
    _agree_on_seed(runtime, None)
    runtime.network.after_first_contact()
    if runtime.rendezvous is not None:  # Agreeing was a barrier, so all have a runtime.
        runtime.rendezvous.close()
    if own_slot is process_slot:
        report("initialized to continue" if runtime.world.membership else "initialized")
        if runtime.network.backend == "mpi":
            process_hooks.leave_before_mpi_ends()
    return runtime


def _start_monitoring(runtime: Runtime, options: Options) -> None:
    runtime.engine.control.on_tick.append(runtime.meter.tick)
    Advisor(runtime.meter)
    if url := settings.text("BLUEFOG_STATUS_URL") or runtime.store_url:
        board = Board(url, options.secret)
        runtime.publisher = Publisher(board, str(runtime.seed), runtime.meter.report)


def _apply_settings(runtime: Runtime, options: Options) -> None:
    """Set the timeout, and start the timeline if BLUEFOG_TIMELINE asks for one."""
    engine, own_slot = runtime.engine, slot.get()
    engine.timeout = options.timeout or engine.timeout
    if prefix := settings.text("BLUEFOG_TIMELINE"):
        path = Path(f"{prefix}{engine.rank}.json").absolute()
        if own_slot.timeline is None or own_slot.timeline.path != path or not path.exists():
            try:
                own_slot.timeline = Timeline(path, engine.rank)
            except OSError as error:
                text = f"BLUEFOG_TIMELINE: cannot write {path}: {error.strerror}"
                raise BluefogError(text) from None
        engine.record_to(own_slot.timeline)


def _agree_on_seed(runtime: Runtime, asked: int | None) -> None:
    """Give all ranks the seed of rank 0, which is `asked` if rank 0 passed one."""
    with Call(runtime.world, scope=SETUP) as call:
        offer = (runtime.seed if asked is None else asked).to_bytes(8)
        runtime.seed = int.from_bytes(agree(call, "init", offer))


@guarded
def shutdown() -> None:
    """Leave the job, and wait until all ranks have left.

    This function also runs when the process exits, so most scripts need not call it. It does
    nothing if this rank is not initialized. Afterwards, the ranks can call `init` to join again.

    If an exception is being raised or handled, the call does not wait for the other ranks, because
    that exception may have to end the job.

    Example:
        >>> def main():
        ...     bf.shutdown()
        ...     return bf.is_initialized()
        >>> bf.simulate(main, 2)
        [False, False]
    """
    own_slot = slot.get()
    runtime, own_slot.runtime = own_slot.runtime, None
    if runtime is None or is_worker(runtime):
        return
    if own_slot is not process_slot:
        leave(runtime)
        return
    note_shutdown()
    if sys.exception() is not None:
        process_hooks.leave_later(runtime)
    else:
        process_hooks.leave(runtime)


def is_initialized() -> bool:
    """Return whether this rank has joined a job.

    Returns:
        True between `init` and `shutdown`. A simulated rank is initialized from the start.

    Example:
        >>> def main():
        ...     before = bf.is_initialized()
        ...     bf.shutdown()
        ...     return before, bf.is_initialized()
        >>> bf.simulate(main, 2)
        [(True, False), (True, False)]
    """
    return slot.get().runtime is not None


def is_elastic() -> bool:
    """Return whether this job goes on when a rank is lost, and can take ranks back.

    Returns:
        True if the job has ``on_failure="continue"``.

    Example:
        >>> bf.simulate(bf.is_elastic, 2)
        [False, False]
    """
    return current().world.membership is not None


def joined_late() -> bool:
    """Return whether this process has joined a job that was already running.

    Such a process gets its state from a live rank, so it must not load a checkpoint.

    Returns:
        True if ``bfrun`` has restarted this rank, or if it was started to join a job.

    Example:
        >>> bf.simulate(bf.joined_late, 2)
        [False, False]
    """
    membership = current().world.membership
    return membership is not None and membership.is_late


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
    runtime = current()
    return runtime.gpus.obstacle(runtime.world) is None
