"""A topology without the ranks that have been lost. They keep their numbers, and have no links."""

from collections.abc import Sequence
from itertools import pairwise

import networkx as nx

from bluefog_lite.topology.analysis import is_symmetric
from bluefog_lite.topology.named import build
from bluefog_lite.topology.schedule import Graph, Round, Schedule
from bluefog_lite.topology.weight_rules import Links, links_of, weighted_round


def healed(schedule: Schedule, live: Sequence[int], name: str | None = None) -> Schedule:
    """Rebuilt from its name if that fits so many ranks, and otherwise reconnected."""
    try:
        smaller = None if name is None else build(name, len(live))
    except ValueError:
        smaller = None
    if smaller is None or (_is_fixed_and_symmetric(schedule) > _is_fixed_and_symmetric(smaller)):
        return _reconnected(schedule, live)
    alone = [(rank, rank, 1.0) for rank in set(range(schedule.size)).difference(live)]
    rounds = ([(live[u], live[v], w) for u, v, w in each.edges()] + alone for each in smaller)
    return Schedule([Round(schedule.size, edges) for edges in rounds], smaller.name)


def _is_fixed_and_symmetric(schedule: Schedule) -> bool:
    return len(schedule) == 1 and is_symmetric(schedule)


def _reconnected(schedule: Schedule, live: Sequence[int]) -> Schedule:
    """The neighbors of each hole get a chain. All links go both ways, with Metropolis weights."""
    links, alive = [links_of(each) for each in schedule], set(live)
    union: Graph = nx.empty_graph(schedule.size)
    union.add_edges_from(link for each in links for link in each)
    chains: Links = set()
    for hole in nx.connected_components(union.subgraph(set(union) - alive)):
        chains.update(pairwise(sorted(nx.node_boundary(union, hole))))
    links[0] |= {link for link in chains if not union.has_edge(*link)}
    kept = [{(u, v) for u, v in each if u in alive and v in alive} for each in links]
    both_ways = [each | {(v, u) for u, v in each} for each in kept]
    return Schedule([weighted_round(schedule.size, each, "metropolis") for each in both_ways])
