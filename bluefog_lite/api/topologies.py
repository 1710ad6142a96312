"""The functions that set a group's topologies, and that ask about them.

A window has a slot for each in-neighbor, so the graph cannot change while the user or an optimizer
has one.
"""

import gc
from functools import partial

from bluefog_lite.api.automatic import automatic_topology
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import SETUP, Call, Group
from bluefog_lite.group.topology import Topology, TopologyLike, is_automatic
from bluefog_lite.runtime.state import current, resolve
from bluefog_lite.topology import IsTopologyEquivalent, Schedule
from bluefog_lite.topology.schedule import DiGraph


@guarded
def set_topology(
    topology: TopologyLike = None, is_weighted: bool = False, *, group: Group | None = None
) -> bool:
    """Set the topology, which determines the neighbors that each rank averages with.

    All ranks must call this function with the same topology. Rank 0 warns once if the weights do
    not preserve the mean over the ranks, or if the topology is not connected.

    Args:
        topology: A name from `topology.names`, the path of a topology file, a `Schedule`, or a
            networkx graph in which the edge u→v means that u sends to v. The default is the
            exponential graph. With "auto", the ranks call `measure_links`, take the schedule that
            `topology.choose` picks for messages of 10 MB, and print why.
        is_weighted: Whether to use the edge weights of a graph. If False, each rank takes the
            plain mean of itself and its in-neighbors. A name, a file or a schedule always uses
            its own weights.

    Returns:
        True if the topology was set. If windows exist and the new graph differs from the current
        one, nothing changes and the result is False.

    Raises:
        MismatchError: The ranks gave different topologies. The old topology stays in effect.
        ValueError: The name is unknown, or the topology does not have one node for each rank. It
            is also raised for "auto" while windows exist.

    Example:
        >>> def main():
        ...     bf.set_topology("directed_ring")  # Each rank sends to the next one.
        ...     return bf.neighbor_allreduce(torch.tensor(float(bf.rank()))).item()
        >>> bf.simulate(main, 4)
        [1.5, 0.5, 1.5, 2.5]
    """
    return _set(topology, is_weighted, resolve(group), of_machines=False)


def load_topology(group: Group | None = None) -> DiGraph:
    """Return the current topology as a graph.

    This is the graph that was set, or the repaired graph after a rank has been lost. A graph that
    was set without ``is_weighted=True`` may carry weights that are not used; `load_schedule`
    always has the weights that are in effect.

    Returns:
        A ``networkx.DiGraph`` in which the edge u→v means that u sends to v. For a schedule of
        several rounds, the graph has the edges of all rounds, with their mean weights over a
        period.

    Example:
        >>> def main():
        ...     bf.set_topology("directed_ring")
        ...     return sorted(bf.load_topology().edges)
        >>> bf.simulate(main, 3)[0]
        [(0, 0), (0, 1), (1, 1), (1, 2), (2, 0), (2, 2)]
    """
    return _between_ranks(group).graph()


def load_schedule(group: Group | None = None) -> Schedule:
    """Return the current topology as a schedule.

    Returns:
        The `Schedule` with the rounds and weights that are in effect. A fixed graph is a schedule
        of one round.

    Example:
        >>> def main():
        ...     bf.set_topology("one_peer_exponential")
        ...     x = torch.tensor(float(bf.rank()))
        ...     for t in range(len(bf.load_schedule())):
        ...         x = bf.neighbor_allreduce(x, round=t)
        ...     return x.item()
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """
    return _between_ranks(group).schedule


def is_topo_weighted(group: Group | None = None) -> bool:
    """Return whether the topology's own weights are in effect.

    Returns:
        True if the topology was set with ``is_weighted=True``, was given as a name, a file or a
        schedule, or was repaired after a rank was lost. Otherwise False, and each rank takes the
        plain mean of itself and its in-neighbors.

    Example:
        >>> def main():
        ...     before = bf.is_topo_weighted()
        ...     bf.set_topology(bf.StarGraph(bf.size()), is_weighted=True)
        ...     return before, bf.is_topo_weighted()
        >>> bf.simulate(main, 4)[0]
        (False, True)
    """
    return _between_ranks(group).is_weighted


def in_neighbor_ranks(round: int | None = None, *, group: Group | None = None) -> list[int]:
    """Return the ranks that send to this rank in the current topology.

    Args:
        round: The round of the schedule, taken modulo the period. By default, the result has the
            in-neighbors of all rounds.

    Returns:
        The in-neighbors in ascending order, without this rank itself.

    Example:
        >>> def main():
        ...     bf.set_topology("one_peer_exponential")
        ...     return bf.in_neighbor_ranks(round=0), bf.in_neighbor_ranks()
        >>> bf.simulate(main, 8)[0]
        ([7], [4, 6, 7])
    """
    return _between_ranks(group).sources(resolve(group).rank, round)


def out_neighbor_ranks(round: int | None = None, *, group: Group | None = None) -> list[int]:
    """Return the ranks that this rank sends to. This is a variant of `in_neighbor_ranks`."""
    return _between_ranks(group).destinations(resolve(group).rank, round)


@guarded
def set_machine_topology(
    topology: TopologyLike = None, is_weighted: bool = False, *, group: Group | None = None
) -> bool:
    """Set the topology between machines, which `hierarchical_neighbor_allreduce` uses.

    In this variant of `set_topology`, the nodes are machines, numbered as by `machine_rank`.
    Windows do not prevent the change, so the result is always True.

    Example:
        >>> def main():
        ...     bf.set_machine_topology("directed_ring")
        ...     x = torch.tensor(float(bf.machine_rank()))
        ...     return bf.hierarchical_neighbor_allreduce(x).item()
        >>> bf.simulate(main, 6, ranks_per_machine=2)
        [1.0, 1.0, 0.5, 0.5, 1.5, 1.5]
    """
    return _set(topology, is_weighted, resolve(group), of_machines=True)


def load_machine_topology(group: Group | None = None) -> DiGraph:
    """Return the current topology between machines as a graph.

    In this variant of `load_topology`, the nodes are machines. The graph is the exponential one
    until `set_machine_topology` is called.
    """
    return _between_machines(group).graph()


def is_machine_topo_weighted(group: Group | None = None) -> bool:
    """Return whether the machine topology's own weights are in effect.

    This is the variant of `is_topo_weighted` for machines.
    """
    return _between_machines(group).is_weighted


def in_neighbor_machine_ranks(round: int | None = None, *, group: Group | None = None) -> list[int]:
    """Return the machines that send to this machine. This is a variant of `in_neighbor_ranks`."""
    return _between_machines(group).sources(resolve(group).view.machine, round)


def out_neighbor_machine_ranks(
    round: int | None = None, *, group: Group | None = None
) -> list[int]:
    """Return the machines that this machine sends to. This is a variant of `in_neighbor_ranks`."""
    return _between_machines(group).destinations(resolve(group).view.machine, round)


def _between_ranks(group: Group | None) -> Topology:
    """Return the topology that is in effect, which is a repaired one if ranks were lost."""
    group = resolve(group)
    return group.topology.over(group.view.ranks)


def _between_machines(group: Group | None) -> Topology:
    group = resolve(group)
    return group.machine_topology.over(group.view.machine_numbers)


def _set(topology: TopologyLike, is_weighted: bool, group: Group, of_machines: bool) -> bool:
    """Set the topology between a group's ranks or machines, unless windows prevent that."""
    function = "set_machine_topology" if of_machines else "set_topology"
    is_measured = is_automatic(topology)
    group.postponed_topologies.pop(of_machines, None)
    if is_measured and group.membership is not None and not group.membership.is_member:
        # A newcomer must ask the job what it has chosen, and cannot reach the job yet.
        later = partial(guarded(_set), topology, is_weighted, group, of_machines)
        group.postponed_topologies[of_machines] = later
        return True
    has_windows = not of_machines and _has_windows(group)
    if is_measured:
        if has_windows:
            raise ValueError('the topology cannot become "auto" while windows exist')
        topology = automatic_topology(group, function, of_machines=of_machines)
    with Call(group, scope=SETUP) as call:
        new = group.make_topology(topology, is_weighted, of_machines)
        if has_windows and not IsTopologyEquivalent(new.graph(), group.topology.graph()):
            agree(call, "set_topology while it has windows")
            return False
        summary = new.summary()
        agree(call, f"{function} with {summary}")
        if group.rank == 0 and summary not in group.checked_topologies:
            group.checked_topologies.add(summary)
            new.warn_of_flaws(stacklevel=5)
    new.is_measured = is_measured
    if of_machines:
        group.machine_topology = new
    else:
        group.topology = new
    return True


def _has_windows(group: Group) -> bool:
    def an_optimizer_has_one() -> bool:
        optimizers = list(current().optimizers.items())
        return any(owner is group and each.holds_the_topology() for (owner, _), each in optimizers)

    if an_optimizer_has_one():
        gc.collect()  # Otherwise a dropped optimizer could still exist on some ranks only.
    return any(owner is group for owner, _ in current().windows) or an_optimizer_has_one()
