"""`measure_links`, which times the links between the hosts of a job.

The first rank of each host measures for that host. Hosts meet in pairs, many pairs at once, so the
time depends on the number of rounds and not on the number of pairs. Pairs that cross the same slow
link take bandwidth from each other. So once the sites are known, the links between them are timed
again, with one pair for each site.
"""

import math
import random
import socket
from itertools import combinations, product

import torch

from bluefog_lite.api.averaging import pair_gossip
from bluefog_lite.backends.host.gathering import allgather_json
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.runtime.state import resolve
from bluefog_lite.topology.auto.timing import Timing
from bluefog_lite.topology.named import in_parallel
from bluefog_lite.topology.network import LOCAL_BANDWIDTH, Network, Pair

_SCOPE = "of measure_links"
_ALL_PAIRS_UP_TO = 16  # Hosts. Each doubling beyond this adds `_ROUNDS_PER_DOUBLING`.
_ROUNDS_PER_DOUBLING = 4
_PINGS = 5
_SMALLEST_PROBE, _LARGEST_PROBE = 64 << 10, 16 << 20
_PROBE_GROWTH = 4
_PROBE_SECONDS = 0.1
_PROBE_LATENCIES = 12  # A shorter transfer would mostly time TCP's slow start.
_LEAST_EXTRA_SHARE = 0.6  # Of a probe's time. It keeps noise from making a link seem much faster.

Figures = dict[Pair, tuple[float, float]]  # The bandwidth and the latency of pairs of hosts.


@guarded
def measure_links(group: Group | None = None) -> Network:
    """Measure the bandwidth and the latency between the hosts.

    All ranks must call this function, and all get the same result. It uses the job's own
    connections for CPU tensors, and sends both ways at once, as gossip does.

    Up to 16 hosts, every pair is measured, in about as many rounds as there are hosts. Each
    doubling beyond that adds four rounds of random pairs, and the other pairs are estimated. A
    round takes up to about a second, or longer on links of high latency.

    Returns:
        A `topology.Network`, whose hosts are numbered as by `machine_rank`. Pass it to
        `topology.choose`, or keep it with its method ``save``.

    Raises:
        JoinError: This rank has joined late, and is not yet training with the others.

    Example:
        >>> def main():
        ...     network = bf.measure_links()
        ...     return network.host_of_rank, network.bandwidth.shape
        >>> bf.simulate(main, 4, ranks_per_machine=2)[0]
        ((0, 0, 1, 1), (2, 2))
    """
    group = resolve(group)
    with Call(group, scope=_SCOPE) as call:
        call.require_peers()
        agree(call, "measure_links")
    name_of = dict(allgather_json(group, [group.rank, socket.gethostname()], _SCOPE))
    machines = group.latest_machines()
    numbers = [machines.of_rank[rank] for rank in group.ranks]
    place = {machine: index for index, machine in enumerate(sorted(set(numbers)))}
    host_of_rank = [place[machine] for machine in numbers]
    # The lowest rank of each host speaks for it, which means that it measures.
    speakers = {host_of_rank[rank]: rank for rank in sorted(name_of, reverse=True)}
    names = [name_of.get(speakers.get(host), "absent") for host in range(len(place))]
    if len(set(names)) < len(names):
        names = [f"{name}/{host}" for host, name in enumerate(names)]
    figures = _measure(group, speakers, pairings(sorted(speakers)))
    timing = Timing(Network(names, figures, host_of_rank), _LARGEST_PROBE)
    parents = [list(range(len(names)))]
    for level in timing.levels():
        families = [timing.sites(parent) for parent in parents if len(parent) > 1]
        figures |= _between_sites(group, speakers, families, figures)
        parents = level
    return Network(names, figures, host_of_rank)


def pairings(members: list[int]) -> list[list[Pair]]:
    """Return rounds of disjoint pairs: all pairs of a few members, or a sample for many."""
    count = len(members)
    if count <= _ALL_PAIRS_UP_TO:
        # In a round-robin tournament, round t pairs the places whose sum is t. With an even
        # count, the place that is left over meets the last one.
        odd = count - 1 + count % 2
        rounds: list[list[Pair]] = [[] for _ in range(odd)]
        for i, j in combinations(range(count), 2):
            rounds[(2 * i if j == odd else i + j) % odd].append((members[i], members[j]))
        return [pairs for pairs in rounds if pairs]
    extra = math.ceil(_ROUNDS_PER_DOUBLING * math.log2(count / _ALL_PAIRS_UP_TO))
    # Consecutive hosts often share a rack, and pairing them also connects all hosts.
    orders, shuffler = [members, members[1:]], random.Random(0)
    orders += [shuffler.sample(members, count) for _ in range(_ALL_PAIRS_UP_TO - 3 + extra)]
    ends = (zip(order[::2], order[1::2], strict=False) for order in orders)
    return [[(min(pair), max(pair)) for pair in pairs] for pairs in ends]


def _between_sites(
    group: Group, speakers: dict[int, int], families: list[list[list[int]]], known: Figures
) -> Figures:
    """Time the links between sibling sites alone, and return the better figures of their pairs."""
    site_of: dict[int, list[int]] = {}  # By the host that speaks for it.
    tournaments = []
    for sites in families:
        present = [[host for host in site if host in speakers] for site in sites]
        if any(len(site) > 1 for site in present):
            site_of |= {site[0]: site for site in present if site}
            tournaments.append(pairings(sorted(site[0] for site in present if site)))
    better = {}
    for (a, b), alone in _measure(group, speakers, in_parallel(tournaments)).items():
        for u, v in product(site_of[a], site_of[b]):
            pair = min(u, v), max(u, v)
            if pair in known or pair == (a, b):
                bandwidth, latency = known.get(pair, alone)
                better[pair] = max(bandwidth, alone[0]), min(latency, alone[1])
    return better


def _measure(group: Group, speakers: dict[int, int], rounds: list[list[Pair]]) -> Figures:
    """Time rounds of pairs of hosts, and return the figures of all pairs on all ranks."""
    own = []
    for pairs in rounds:
        with Call(group, scope=_SCOPE) as call:
            agree(call, "measure_links")  # Rounds that overlap would slow each other.
        for u, v in pairs:
            if group.rank == speakers[v]:
                time_link(group, speakers[u])
            elif group.rank == speakers[u] and (figures := time_link(group, speakers[v])):
                own.append([u, v, *figures])
    tables = allgather_json(group, own, _SCOPE) if rounds else []
    return {(u, v): (rate, delay) for table in tables for u, v, rate, delay in table}


def time_link(group: Group, peer: int) -> tuple[float, float] | None:
    """Return the bits per second and the latency to a peer, or None if that peer has been lost.

    Both ends call this. They send ever larger probes, until one takes long enough to be timed well.
    """
    clock = group.engine.clock

    def mean_with_peer(value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        return pair_gossip(tensor, peer, name=_SCOPE, group=group).item()

    def seconds_for(nbytes: int) -> float:
        tensor = torch.zeros(nbytes // 4, dtype=torch.float32, device="cpu")
        mean_with_peer(0)  # Both ends start together.
        start = clock()
        pair_gossip(tensor, peer, name=_SCOPE, group=group)
        return mean_with_peer(clock() - start)  # Both ends must take the same decisions from it.

    latency = min(seconds_for(4) for _ in range(_PINGS))
    enough = max(_PROBE_SECONDS, _PROBE_LATENCIES * latency)
    previous_size, previous_seconds, size = 0, latency, _SMALLEST_PROBE
    while True:
        seconds, is_largest = seconds_for(size), size >= _LARGEST_PROBE
        if seconds >= enough or is_largest:  # A busy host can only make a link seem slower.
            seconds = min(seconds, seconds_for(size))
        if seconds >= enough or is_largest:
            break
        previous_size, previous_seconds, size = size, seconds, size * _PROBE_GROWTH
    if mean_with_peer(group.rank) == group.rank:  # Its own value stands in for a lost peer's.
        return None
    # The difference of two probes leaves out the handshake, and any burst that a link allows.
    extra_seconds = max(seconds - previous_seconds, _LEAST_EXTRA_SHARE * (seconds - latency))
    if extra_seconds <= 0:
        return LOCAL_BANDWIDTH, latency
    return 8 * (size - previous_size) / extra_seconds, latency
