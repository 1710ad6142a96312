"""Bluefog's endless generators of (send list, receive list), for rounds 0, 1, 2, …"""

import itertools
from collections.abc import Iterator

from bluefog_lite.topology.families import powers_below, whole_number
from bluefog_lite.topology.schedule import Graph

Peers = Iterator[tuple[list[int], list[int]]]


def GetDynamicOnePeerSendRecvRanks(topo: Graph, self_rank: int) -> Peers:
    """Each rank sends to its out-neighbors in turn, the nearest above it first."""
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
    """Machine numbers, at a distance that cycles through the powers of two."""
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
    """One local rank at a time sends to the next machine; the others form a ring without it."""
    machines = _count_machines(world_size, local_size, self_rank, least_local_size=3)
    return _inner_outer(machines, local_size, self_rank, outer=[1], inner=[1])


def GetInnerOuterExpo2DynamicSendRecvRanks(
    world_size: int, local_size: int, self_rank: int
) -> Peers:
    """The same, with both distances cycling through the powers of two."""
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
