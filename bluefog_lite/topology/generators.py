"""Bluefog's endless generators of (send list, receive list), for rounds 0, 1, 2, …"""

import itertools
from collections.abc import Iterator

from bluefog_lite.topology.families import powers_below, whole_number
from bluefog_lite.topology.schedule import Graph

Peers = Iterator[tuple[list[int], list[int]]]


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

    def turns(rank: int) -> list[int]:
        return sorted(set(topo.adj[rank]) - {rank}, key=lambda peer: (peer - rank) % size)

    mine = turns(me)
    theirs = {peer: turns(peer) for peer in sorted(set(getattr(topo, "pred", topo.adj)[me]) - {me})}
    return (
        (
            [mine[t % len(mine)]] if mine else [],
            [peer for peer, cycle in theirs.items() if cycle[t % len(cycle)] == me],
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
    machines = _count_machines(world_size, local_size, self_rank, least_local_size=1)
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
    machines = _count_machines(world_size, local_size, self_rank, least_local_size=3)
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
    machines = _count_machines(world_size, local_size, self_rank, least_local_size=3)
    outer, inner = powers_below(machines, 2) or [1], powers_below(local_size - 1, 2)
    return _inner_outer(machines, local_size, self_rank, outer, inner)


def _inner_outer(
    machines: int, local_size: int, rank: int, outer: list[int], inner: list[int]
) -> Peers:
    machine, local = divmod(rank, local_size)

    def peer(t: int, direction: int) -> int:
        outside = t % local_size
        if local == outside:
            return (machine + direction * outer[t % len(outer)]) % machines * local_size + local
        distance = inner[t % len(inner)]
        if distance >= direction * (outside - local) % local_size:
            distance += 1
        return machine * local_size + (local + direction * distance) % local_size

    return (([peer(t, +1)], [peer(t, -1)]) for t in itertools.count())


def _count_machines(world_size: int, local_size: int, rank: int, least_local_size: int) -> int:
    world_size = whole_number("world_size", world_size, 1)
    local_size = whole_number("local_size", local_size, least_local_size)
    whole_number("self_rank", rank, 0, world_size - 1)
    if world_size % local_size:
        raise ValueError(f"world_size {world_size} must be a multiple of local_size {local_size}")
    return world_size // local_size
