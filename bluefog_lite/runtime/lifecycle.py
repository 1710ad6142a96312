"""`init` and `shutdown`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal

from bluefog_lite.engine.reentry import guarded
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.barrier import meet
from bluefog_lite.runtime.bootstrap import join_process
from bluefog_lite.runtime.context import SETTING_UP, Call, Context, Slot, process_slot, slot
from bluefog_lite.runtime.interrupts import guard_against_interrupts
from bluefog_lite.runtime.leaving import leave, process_hooks
from bluefog_lite.runtime.neighbors import set_topology
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.supervision import report
from bluefog_lite.runtime.timeline import follow_timeline_variable
from bluefog_lite.runtime.topologies import Topology, TopologyLike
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
    backend: Literal["auto", "mpi", "gloo"] = "auto",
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
) -> None:
    """Join the job and set its topology.

    All ranks must call this function before they communicate. It works with any launcher, such as
    ``bfrun``, ``mpiexec`` or ``torchrun``. Without a launcher or a rendezvous, this process is
    rank 0 in a job of one rank.

    Calling `init` again is cheap. A later call sets the topology again, and also the timeout if
    one is given. In a worker process that a rank has spawned, such as a DataLoader worker, `init`
    joins nothing, and `rank` and `size` return the values of the parent process.

    Every keyword-only argument except ``comm`` can also be set by an environment variable, such as
    ``BLUEFOG_BACKEND`` for ``backend``. The argument takes precedence over the variable.

    Args:
        topology_fn: A function that takes the number of ranks and returns a topology, or anything
            that `set_topology` accepts. The default is the exponential graph.
        is_weighted: Whether to use the edge weights of a graph, as in `set_topology`.
        backend: The backend that connects the hosts. "auto" chooses MPI if MPI started the ranks,
            and Gloo otherwise.
        comm: An mpi4py communicator whose processes become the ranks.
        rendezvous: The URL at which ranks without a launcher find each other:
            ``file:///shared/dir``, ``redis://host:port``, or ``tcp://host:port``, which rank 0
            serves.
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
            declared lost. The default is 30.
        min_ranks: With "continue", the job stops when fewer than this many ranks are left. The
            default is 1.

    Raises:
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
    options = Options(*joining, seed, timeout, on_failure, failure_timeout, min_ranks)
    if slot.get() is process_slot and init_in_worker(options, topology_fn, is_weighted):
        return
    context = slot.get().context or join(slot.get(), options)
    is_real = slot.get() is process_slot and context.size > 1
    if is_real and on_failure and (on_failure == "continue") != (context.membership is not None):
        raise ValueError("on_failure is fixed by the first bf.init, until bf.shutdown")
    if not is_real and context.membership is not None:  # a simulated rank has joined already
        context.membership.follow(options)
    guard_against_interrupts()
    follow_timeline_variable(context)
    if options.timeout is not None:
        context.engine.stalls.timeout = float(options.timeout)
    is_first, context.has_called_init = not context.has_called_init, True
    if is_first:
        _agree_on_seed(context, options.seed)
        if slot.get() is process_slot:
            describe_to_workers(context, options)
    if options.seed not in (None, context.seed):
        asked = f"rank {context.rank} asked for the seed {options.seed}"
        when = "" if is_first else ", from the first bf.init"
        warnings.warn(f"{asked}, but the job's is rank 0's: {context.seed}{when}", stacklevel=3)
    given = topology_fn(context.size) if callable(topology_fn) else topology_fn
    if not is_first and given is None:
        wanted = Topology(None, is_weighted, context.size, "ranks")
        if wanted.summary() == context.topology.summary():
            context.topology = wanted  # nothing changes, so the other ranks need not be calling
            return
    if not set_topology(given, is_weighted):
        warnings.warn("bf.init keeps the old topology, as windows exist", stacklevel=3)


def join(mine: Slot, options: Options) -> Context:
    settings.apply_log_level()
    if mine.join is None:
        process_hooks.watch()
    mine.context = context = mine.join() if mine.join else join_process(options)
    context.engine.stalls.timeout = options.timeout or context.engine.stalls.timeout
    context.topology = Topology(None, False, context.size, "ranks")
    follow_timeline_variable(context)
    _agree_on_seed(context, None)
    if context.meeting is not None:  # all have their cards now
        context.meeting.close()
    if mine is process_slot:
        report("joined to continue" if context.membership else "joined")
        if context.job.backend == "mpi":
            process_hooks.leave_before_mpi_ends()
    return context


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
    mine = slot.get()
    context, mine.context = mine.context, None
    if context is None or is_worker(context):
        return
    if mine is process_slot:
        note_shutdown()
    if mine is process_slot and sys.exception() is not None:
        process_hooks.leave_later(context)
    elif mine is process_slot:
        process_hooks.leave(context)
    else:
        leave(context)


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
    return slot.get().context is not None


def _agree_on_seed(context: Context, asked: int | None) -> None:
    with Call(among=SETTING_UP) as call:
        offer = (context.seed if asked is None else asked).to_bytes(8)
        context.seed = int.from_bytes(meet(call, "init", offer))
