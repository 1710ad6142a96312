"""`init` and `shutdown`."""

import math
import numbers
from collections.abc import Callable

from bluefog_lite.engine.stalls import DEFAULT_TIMEOUT
from bluefog_lite.runtime import launchers, settings
from bluefog_lite.runtime.context import process_slot, slot
from bluefog_lite.runtime.joining import join_process
from bluefog_lite.runtime.leaving import leave, process_hooks
from bluefog_lite.runtime.neighbors import set_topology
from bluefog_lite.runtime.topologies import Topology, TopologyLike


def init(
    topology_fn: Callable[[int], TopologyLike] | TopologyLike = None,
    is_weighted: bool = False,
    *,
    timeout: float | None = None,
) -> None:
    """Joins the job. Without a launcher, this process is rank 0 of 1.

    Calling it again is cheap, and sets the topology again.

    Args:
        topology_fn: A function from the number of ranks to a topology, or anything that
            `set_topology` takes. By default the exponential graph.
        is_weighted: As for `set_topology`.
        timeout: Seconds that an operation may wait for a slow rank; 1800 at first.
    """
    if timeout is not None:
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
        if timeout <= 0 or math.isnan(timeout):
            raise ValueError(f"timeout must be positive, not {timeout}")
    mine = slot.get()
    if mine.context is None:
        settings.apply_log_level()
        if mine.join is None:
            process_hooks.watch()
        context = mine.join() if mine.join else join_process(timeout or DEFAULT_TIMEOUT)
        context.topology = Topology(None, False, context.size, "ranks")
        mine.context, is_first = context, True
        if mine is process_slot:
            launchers.report("joined")
    else:
        context, is_first = mine.context, False
    if timeout is not None:
        context.engine.stalls.timeout = float(timeout)
    given = topology_fn(context.size) if callable(topology_fn) else topology_fn
    if not is_first:
        wanted = Topology(given, is_weighted, context.size, "ranks")
        if wanted.summary() == context.topology.summary():
            context.topology = wanted  # nothing changes, so the other ranks need not be calling
            return
    set_topology(given, is_weighted)


def shutdown() -> None:
    """Leaves the job, and returns when all ranks have. It also runs at exit."""
    mine = slot.get()
    context, mine.context = mine.context, None
    if context is not None:
        report = launchers.report if mine is process_slot else lambda event: None
        report("leaving")
        leave(context)
        report("left")


def is_initialized() -> bool:
    """Whether this rank is between `init` and `shutdown`."""
    return slot.get().context is not None
