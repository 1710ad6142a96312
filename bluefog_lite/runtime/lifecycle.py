"""`init` and `shutdown`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal

from bluefog_lite.engine.reentry import guarded
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.barrier import meet
from bluefog_lite.runtime.context import SETTING_UP, Call, Context, Slot, process_slot, slot
from bluefog_lite.runtime.interrupts import guard_against_interrupts
from bluefog_lite.runtime.joining import join_process
from bluefog_lite.runtime.leaving import leave, process_hooks
from bluefog_lite.runtime.neighbors import set_topology
from bluefog_lite.runtime.options import Options
from bluefog_lite.runtime.reporting import report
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
    """Joins the job, whatever has started it. Without a launcher, this process is rank 0 of 1.

    Calling it again is cheap. It sets the topology again, and the timeout if that is given.
    In a rank's worker process, such as a DataLoader's, it joins nothing, and `rank()` and `size()`
    are those of the parent.
    Each keyword but `comm` has a variable too: BLUEFOG_BACKEND, and so on.

    Args:
        topology_fn: A function from the number of ranks to a topology, or anything that
            `set_topology` takes. By default the exponential graph.
        is_weighted: As for `set_topology`.
        backend: What connects the hosts. By default MPI if it has started the ranks, else gloo.
        comm: An mpi4py communicator, whose processes become the ranks.
        rendezvous: Where ranks without a launcher meet: file:///shared/dir, redis://host:port or
            tcp://host:port, which rank 0 serves.
        rank: This process's rank, for a rendezvous.
        world_size: The number of ranks, for a rendezvous.
        run_id: Keeps apart the jobs that use one rendezvous at the same time.
        interface: A network interface or an RDMA device; of a comma list, the first that is up.
        transport: By default InfiniBand or RoCE where a port is active and the backend can use it.
        seed: The job's seed. Rank 0's first call counts, and if it gives none it draws one.
        timeout: Seconds that joining, or an operation, may wait for a slow rank; 1800 at first.
        on_failure: "stop", the default, or "continue": the others go on when a rank is lost.
        failure_timeout: With "continue", a rank that is silent for so many seconds is lost; 30.
        min_ranks: With "continue", the job stops when fewer ranks are left; 1.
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
    """Leaves the job, and returns when all ranks have. It also runs at exit.

    While an exception is under way it does not wait, as that may have to end the job.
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
    """Whether this rank is between `init` and `shutdown`."""
    return slot.get().context is not None


def _agree_on_seed(context: Context, asked: int | None) -> None:
    with Call(among=SETTING_UP) as call:
        offer = (context.seed if asked is None else asked).to_bytes(8)
        context.seed = int.from_bytes(meet(call, "init", offer))
