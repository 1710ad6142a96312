"""Setting the topology, and asking about it."""

import gc
import operator

from bluefog_lite.engine.reentry import guarded
from bluefog_lite.runtime.barrier import meet
from bluefog_lite.runtime.context import SETTING_UP, Call, Context, current
from bluefog_lite.runtime.topologies import Topology, TopologyLike
from bluefog_lite.topology import IsTopologyEquivalent, Schedule
from bluefog_lite.topology.schedule import DiGraph


@guarded
def set_topology(topology: TopologyLike = None, is_weighted: bool = False) -> bool:
    """Sets who averages with whom. All ranks call it, with the same topology.

    Args:
        topology: A name (see `topology.names()`), a file, a `Schedule`, or a networkx graph whose
            edge u→v means that u sends to v. By default the exponential graph.
        is_weighted: Whether to use a graph's weights. If not, each rank takes the plain mean of
            itself and its in-neighbors. A name or a schedule always brings its weights.

    Returns:
        True; or False, changing nothing, if it is another graph and windows exist.

    Raises:
        MismatchError: The ranks gave different topologies. The old one stays in force.
    """
    with Call(among=SETTING_UP) as call:
        context = call.context
        new = Topology(topology, is_weighted, context.size, "ranks")
        if _has_windows(context) and not IsTopologyEquivalent(
            new.graph(), context.topology.graph()
        ):
            meet(call, "set_topology while it has windows")
            return False
        _agree(call, "set_topology", new)
    context.topology = new
    return True


def load_topology() -> DiGraph:
    """The graph that was set. For a changing schedule, all its edges with their mean weights."""
    return _in_force(current()).graph()


def load_schedule() -> Schedule:
    """The rounds and weights in force."""
    return _in_force(current()).schedule


def is_topo_weighted() -> bool:
    """Whether the topology's own weights are in force."""
    return _in_force(current()).is_weighted


def in_neighbor_ranks(round: int | None = None) -> list[int]:
    """The ranks that send to this one, ascending: in the given round, or else in any."""
    context = current()
    return _in_force(context).sources(context.rank, checked_round(round))


def out_neighbor_ranks(round: int | None = None) -> list[int]:
    """The ranks that this one sends to, ascending: in the given round, or else in any."""
    context = current()
    return _in_force(context).destinations(context.rank, checked_round(round))


@guarded
def set_machine_topology(topology: TopologyLike = None, is_weighted: bool = False) -> bool:
    """As `set_topology`, for the graph between machines."""
    with Call(among=SETTING_UP) as call:
        context = call.context
        new = Topology(topology, is_weighted, len(context.machines.members), "machines")
        _agree(call, "set_machine_topology", new)
    context.machine_topology = new
    return True


def load_machine_topology() -> DiGraph:
    """As `load_topology`. It is the exponential graph until one is set."""
    return _machines_in_force(current()).graph()


def is_machine_topo_weighted() -> bool:
    """Whether the machine topology's own weights are in force."""
    return _machines_in_force(current()).is_weighted


def in_neighbor_machine_ranks(round: int | None = None) -> list[int]:
    """The machines that send to this one, ascending."""
    context = current()
    machine = context.machines.of_rank[context.rank]
    return _machines_in_force(context).sources(machine, checked_round(round))


def out_neighbor_machine_ranks(round: int | None = None) -> list[int]:
    """The machines that this one sends to, ascending."""
    context = current()
    machine = context.machines.of_rank[context.rank]
    return _machines_in_force(context).destinations(machine, checked_round(round))


def machine_topology(context: Context) -> Topology:
    if context.machine_topology is None:
        context.machine_topology = Topology(None, False, len(context.machines.members), "machines")
    return context.machine_topology


def _in_force(context: Context) -> Topology:
    return context.topology.over(context.members.ranks)


def _machines_in_force(context: Context) -> Topology:
    return machine_topology(context).over(context.members.machine_numbers)


def _has_windows(context: Context) -> bool:
    def an_optimizer_has() -> bool:
        return any(each._holds_the_topology() for each in list(context.optimizers.values()))

    if an_optimizer_has():
        gc.collect()  # or ranks could differ on one that has been dropped
    return bool(context.windows) or an_optimizer_has()


def checked_round(round: int | None) -> int | None:
    try:
        return None if round is None else operator.index(round)
    except TypeError:
        raise TypeError(f"round must be an integer, not {round!r}") from None


def _agree(call: Call, function: str, topology: Topology) -> None:
    context, summary = call.context, topology.summary()
    meet(call, f"{function} with {summary}")
    if context.rank == 0 and summary not in context.topologies_seen:
        context.topologies_seen.add(summary)
        topology.warn_of_flaws(stacklevel=5)
