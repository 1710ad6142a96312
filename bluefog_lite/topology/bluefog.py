"""The topology functions of the original Bluefog, under their original names.

There are three kinds: builders of fixed graphs, queries on a graph, and iterators that give a
rank's peers in each round. A builder returns a weighted `networkx.DiGraph` with self-loops. The
edge u→v means that u sends to v, and its weight is the weight that v gives to u.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bluefog_lite.arguments import whole_number
from bluefog_lite.topology import families
from bluefog_lite.topology.families import powers_below
from bluefog_lite.topology.schedule import DiGraph, Graph, Round, weighted_graph

Peers = Iterator[tuple[list[int], list[int]]]  # For each round, whom to send to and receive from.


def ExponentialTwoGraph(size: int) -> DiGraph:
    """Return the graph in which rank i sends to the ranks i + 1, i + 2, i + 4, and so on.

    The offsets are the powers of two below ``size``, and ranks wrap around modulo ``size``. Each
    rank gives equal weights to itself and its in-neighbors. This is the default topology.

    Args:
        size: The number of ranks.

    Returns:
        A weighted ``networkx.DiGraph`` with self-loops. The edge u→v means that u sends to v.

    Example:
        >>> bf.GetSendWeights(bf.ExponentialTwoGraph(8), 0)
        (0.25, {1: 0.25, 2: 0.25, 4: 0.25})
    """
    return ExponentialGraph(size, base=2)


def ExponentialGraph(size: int, base: int = 2) -> DiGraph:
    """Return the graph in which rank i sends to the ranks i + 1, i + base, i + base², and so on.

    The offsets are the powers of ``base`` below ``size``, and ranks wrap around modulo ``size``.
    Each rank gives equal weights to itself and its in-neighbors.

    Args:
        size: The number of ranks.
        base: The base of the offsets, which is at least 2.

    Returns:
        A weighted ``networkx.DiGraph`` with self-loops. The edge u→v means that u sends to v.

    Example:
        >>> bf.GetSendWeights(bf.ExponentialGraph(12, base=3), 0)
        (0.25, {1: 0.25, 3: 0.25, 9: 0.25})
    """
    size, base = whole_number("size", size, 1), whole_number("base", base, 2)
    return weighted_graph(size, families.exponential(size, base))


def SymmetricExponentialGraph(size: int, base: int = 4) -> DiGraph:
    """Return the graph that links two ranks if their distance on a ring is a power of ``base``.

    The distance is measured the shorter way around the ring, and every link goes both ways. Each
    rank gives equal weights to itself and its neighbors.

    Args:
        size: The number of ranks.
        base: The base of the distances, which is at least 2.

    Returns:
        A weighted ``networkx.DiGraph`` with self-loops.

    Example:
        >>> bf.GetSendWeights(bf.SymmetricExponentialGraph(12), 0)
        (0.2, {1: 0.2, 4: 0.2, 8: 0.2, 11: 0.2})
    """
    size, base = whole_number("size", size, 1), whole_number("base", base, 2)
    distances = powers_below(size // 2 + 1, base)
    return weighted_graph(size, families.circulant(size, distances + [-d for d in distances]))


def RingGraph(size: int, connect_style: int = 0) -> DiGraph:
    """Return a ring in which each rank gives equal weights to itself and its in-neighbors.

    Args:
        size: The number of ranks.
        connect_style: The direction of the links. With 0, rank i sends to both i − 1 and i + 1.
            With 1, it sends only to i − 1, and with 2, only to i + 1.

    Returns:
        A weighted ``networkx.DiGraph`` with self-loops. The edge u→v means that u sends to v.

    Example:
        >>> sorted(bf.RingGraph(5).successors(0))
        [0, 1, 4]
        >>> bf.GetSendWeights(bf.RingGraph(5, connect_style=2), 0)
        (0.5, {1: 0.5})
    """
    size = whole_number("size", size, 1)
    offsets = ([-1, 1], [-1], [1])[whole_number("connect_style", connect_style, 0, 2)]
    return weighted_graph(size, families.circulant(size, offsets))


def MeshGrid2DGraph(size: int, shape: Sequence[int] | None = None) -> DiGraph:
    """Return a two-dimensional grid with Metropolis weights.

    The ranks are numbered row by row, and the grid does not wrap around. Each link goes both ways
    and has the weight 1 / (1 + the larger degree of its two ends). Each rank gives the remaining
    weight to itself. To use these weights, pass ``is_weighted=True`` to `set_topology`.

    Args:
        size: The number of ranks.
        shape: The numbers of rows and columns. By default, the grid is as square as possible.

    Returns:
        A weighted ``networkx.DiGraph`` with self-loops.

    Raises:
        ValueError: ``shape`` is not a pair whose product is ``size``.

    Example:
        >>> bf.GetRecvWeights(bf.MeshGrid2DGraph(9), 0)  # A corner of a 3 × 3 grid.
        (0.5, {1: 0.25, 3: 0.25})
    """
    size = whole_number("size", size, 1)
    if shape is None:
        shape = families.squarest_shape(size)
    sides = [whole_number("shape", side, 1) for side in shape]
    if len(sides) != 2 or sides[0] * sides[1] != size:
        raise ValueError(f"shape must be (rows, columns) with {size} cells, not {tuple(sides)}")
    return weighted_graph(size, families.grid(sides[0], sides[1]))


def StarGraph(size: int, center_rank: int = 0) -> DiGraph:
    """Return the graph that links one central rank with every other rank.

    Each link goes both ways and has the weight 1 / size. Each rank gives the remaining weight to
    itself. Pass ``is_weighted=True`` to `set_topology`, because plain averaging on a star does not
    preserve the mean over the ranks.

    Args:
        size: The number of ranks.
        center_rank: The rank at the center.

    Returns:
        A weighted ``networkx.DiGraph`` with self-loops.

    Example:
        >>> star = bf.StarGraph(4)
        >>> bf.GetRecvWeights(star, 0)
        (0.25, {1: 0.25, 2: 0.25, 3: 0.25})
        >>> bf.GetRecvWeights(star, 1)
        (0.75, {0: 0.25})
    """
    size = whole_number("size", size, 1)
    center = whole_number("center_rank", center_rank, 0, size - 1)
    return weighted_graph(size, families.star(size, center))


def FullyConnectedGraph(size: int) -> DiGraph:
    """Return the graph in which every rank sends to every other rank.

    All weights are 1 / size, so one round of averaging gives the exact mean.

    Args:
        size: The number of ranks.

    Returns:
        A weighted ``networkx.DiGraph`` with self-loops.

    Example:
        >>> bf.GetRecvWeights(bf.FullyConnectedGraph(4), 0)
        (0.25, {1: 0.25, 2: 0.25, 3: 0.25})
    """
    size = whole_number("size", size, 1)
    return weighted_graph(size, families.circulant(size, range(size)))


def GetRecvWeights(topo: Graph, rank: int) -> tuple[float, dict[int, float]]:
    """Return the weights that a rank gives to itself and to its in-neighbors.

    Args:
        topo: A networkx graph whose nodes are the ranks. An edge without a weight has weight 1.
        rank: The receiving rank.

    Returns:
        A pair of the self weight, which is 0 without a self-loop, and a dict that maps each
        in-neighbor to the weight that ``rank`` gives to that neighbor.

    Example:
        >>> bf.GetRecvWeights(bf.ExponentialTwoGraph(8), 0)
        (0.25, {4: 0.25, 6: 0.25, 7: 0.25})
    """
    return _split_self_loop(getattr(topo, "pred", topo.adj), rank)


def GetSendWeights(topo: Graph, rank: int) -> tuple[float, dict[int, float]]:
    """Return the weights that a rank is given by itself and by its out-neighbors.

    Args:
        topo: A networkx graph whose nodes are the ranks. An edge without a weight has weight 1.
        rank: The sending rank.

    Returns:
        A pair of the self weight, which is 0 without a self-loop, and a dict that maps each
        out-neighbor to the weight that this neighbor gives to ``rank``.

    Example:
        >>> bf.GetSendWeights(bf.ExponentialTwoGraph(8), 0)
        (0.25, {1: 0.25, 2: 0.25, 4: 0.25})
    """
    return _split_self_loop(topo.adj, rank)


def IsTopologyEquivalent(topo1: Graph | None, topo2: Graph | None) -> bool:
    """Return whether two graphs have the same weight matrix.

    This is not a test for isomorphism: the same ranks must be linked, with exactly equal weights.

    Args:
        topo1: A networkx graph, or None.
        topo2: The networkx graph to compare with, or None.

    Returns:
        True if the weight matrices are equal. The result is False if either argument is None.

    Example:
        >>> bf.IsTopologyEquivalent(bf.RingGraph(3), bf.FullyConnectedGraph(3))
        True
        >>> bf.IsTopologyEquivalent(bf.StarGraph(4), bf.StarGraph(4, center_rank=1))
        False
    """
    if topo1 is None or topo2 is None or len(topo1) != len(topo2):
        return False
    first, second = ([e for e in Round.from_graph(g).edges() if e[2]] for g in (topo1, topo2))
    return first == second


def IsRegularGraph(topo: Graph) -> bool:
    """Return whether all ranks of a graph have the same degree.

    Args:
        topo: A networkx graph.

    Returns:
        True if the sum of the in-degree and the out-degree is the same at every rank.

    Example:
        >>> bf.IsRegularGraph(bf.RingGraph(4)), bf.IsRegularGraph(bf.StarGraph(4))
        (True, False)
    """
    return len({degree for _, degree in topo.degree}) <= 1


def _split_self_loop(adjacency: Mapping[int, Any], rank: int) -> tuple[float, dict[int, float]]:
    """Return the weight of a rank's self-loop, and the weights of its other edges by peer."""
    edges = adjacency[whole_number("rank", rank, 0, len(adjacency) - 1)]
    weights = {int(peer): float(edges[peer].get("weight", 1.0)) for peer in sorted(edges)}
    return weights.pop(rank, 0.0), weights


def GetDynamicOnePeerSendRecvRanks(topo: Graph, self_rank: int) -> Peers:
    """Return an iterator over a rank's peers when each rank sends to one out-neighbor per round.

    Each rank cycles through its out-neighbors, starting with the nearest one above it and wrapping
    around. Depending on the graph, a rank may receive from several ranks in a round, or from none.

    Args:
        topo: A networkx graph whose nodes are the ranks.
        self_rank: The rank whose peers to generate.

    Returns:
        An endless iterator that gives a pair of lists, ``(send_ranks, recv_ranks)``, for each
        round.

    Example:
        >>> peers = bf.GetDynamicOnePeerSendRecvRanks(bf.ExponentialTwoGraph(8), 0)
        >>> [next(peers) for _ in range(4)]
        [([1], [7]), ([2], [6]), ([4], [4]), ([1], [7])]
    """
    size = len(topo)
    me = whole_number("self_rank", self_rank, 0, size - 1)

    def out_neighbors(rank: int) -> list[int]:
        """Return the ranks that `rank` sends to, in the order in which it cycles through them."""
        return sorted(set(topo.adj[rank]) - {rank}, key=lambda peer: (peer - rank) % size)

    own_cycle = out_neighbors(me)
    in_neighbors = sorted(set(getattr(topo, "pred", topo.adj)[me]) - {me})
    cycles = {peer: out_neighbors(peer) for peer in in_neighbors}
    return (
        (
            [own_cycle[t % len(own_cycle)]] if own_cycle else [],
            [peer for peer, cycle in cycles.items() if cycle[t % len(cycle)] == me],
        )
        for t in itertools.count()
    )


def GetExp2DynamicSendRecvMachineRanks(
    world_size: int, local_size: int, self_rank: int, local_rank: int
) -> Peers:
    """Return an iterator over a machine's peers in the one-peer exponential graph of machines.

    In each round, machine m sends to machine m + d and receives from machine m − d, modulo the
    number of machines. The distance d cycles through the powers of two below that number.

    Args:
        world_size: The number of ranks, which is a multiple of ``local_size``.
        local_size: The number of consecutive ranks on each machine.
        self_rank: A rank on the machine whose peers to generate.
        local_rank: The index of that rank on its machine. It does not affect the result.

    Returns:
        An endless iterator that gives a pair of lists, ``(send_machines, recv_machines)``, for
        each round. The lists hold machine ranks, and are empty if there is only one machine.

    Example:
        >>> peers = bf.GetExp2DynamicSendRecvMachineRanks(
        ...     world_size=8, local_size=2, self_rank=0, local_rank=0
        ... )
        >>> [next(peers) for _ in range(3)]
        [([1], [3]), ([2], [2]), ([1], [3])]
    """
    machines = _count_machines(world_size, local_size, self_rank, min_local_size=1)
    whole_number("local_rank", local_rank, 0, local_size - 1)
    machine = self_rank // local_size
    if machines == 1:
        return (([], []) for _ in itertools.count())
    return (
        ([(machine + distance) % machines], [(machine - distance) % machines])
        for distance in itertools.cycle(powers_below(machines, 2))
    )


def GetInnerOuterRingDynamicSendRecvRanks(
    world_size: int, local_size: int, self_rank: int
) -> Peers:
    """Return an iterator over a rank's peers on rings within and between machines.

    In round t, the rank with the local rank ``t % local_size`` sends to the same local rank on the
    next machine. The other ranks of each machine form a directed ring without that rank.

    Args:
        world_size: The number of ranks, which is a multiple of ``local_size``.
        local_size: The number of consecutive ranks on each machine, which is at least 3.
        self_rank: The rank whose peers to generate.

    Returns:
        An endless iterator that gives a pair of lists, ``(send_ranks, recv_ranks)``, for each
        round. Each list holds one rank.

    Example:
        >>> peers = bf.GetInnerOuterRingDynamicSendRecvRanks(12, local_size=4, self_rank=0)
        >>> [next(peers) for _ in range(4)]
        [([4], [8]), ([2], [3]), ([1], [3]), ([1], [2])]
    """
    machines = _count_machines(world_size, local_size, self_rank, min_local_size=3)
    return _inner_outer(machines, local_size, self_rank, outer=[1], inner=[1])


def GetInnerOuterExpo2DynamicSendRecvRanks(
    world_size: int, local_size: int, self_rank: int
) -> Peers:
    """Return an iterator over a rank's peers on exponential graphs within and between machines.

    In round t, the rank with the local rank ``t % local_size`` sends to the same local rank on
    another machine. The other ranks of each machine send to each other, skipping that rank. The
    distance between machines and the distance within a machine both cycle through the powers of
    two.

    Args:
        world_size: The number of ranks, which is a multiple of ``local_size``.
        local_size: The number of consecutive ranks on each machine, which is at least 3.
        self_rank: The rank whose peers to generate.

    Returns:
        An endless iterator that gives a pair of lists, ``(send_ranks, recv_ranks)``, for each
        round. Each list holds one rank.

    Example:
        >>> peers = bf.GetInnerOuterExpo2DynamicSendRecvRanks(16, local_size=4, self_rank=1)
        >>> [next(peers) for _ in range(4)]
        [([2], [3]), ([9], [9]), ([3], [0]), ([0], [2])]
    """
    machines = _count_machines(world_size, local_size, self_rank, min_local_size=3)
    outer, inner = powers_below(machines, 2) or [1], powers_below(local_size - 1, 2)
    return _inner_outer(machines, local_size, self_rank, outer, inner)


def _inner_outer(
    machines: int, local_size: int, rank: int, outer: list[int], inner: list[int]
) -> Peers:
    """Return a rank's peers, given the distances between machines (`outer`) and within one."""
    machine, local = divmod(rank, local_size)

    def peer(t: int, direction: int) -> int:
        outside = t % local_size  # In round t, this local rank talks to another machine.
        if local == outside:
            return (machine + direction * outer[t % len(outer)]) % machines * local_size + local
        distance = inner[t % len(inner)]
        if distance >= direction * (outside - local) % local_size:
            distance += 1  # Skip the rank that talks to another machine.
        return machine * local_size + (local + direction * distance) % local_size

    return (([peer(t, +1)], [peer(t, -1)]) for t in itertools.count())


def _count_machines(world_size: int, local_size: int, rank: int, min_local_size: int) -> int:
    """Check the arguments that the iterators share, and return the number of machines."""
    world_size = whole_number("world_size", world_size, 1)
    local_size = whole_number("local_size", local_size, min_local_size)
    whole_number("self_rank", rank, 0, world_size - 1)
    if world_size % local_size:
        raise ValueError(f"world_size {world_size} must be a multiple of local_size {local_size}")
    return world_size // local_size
