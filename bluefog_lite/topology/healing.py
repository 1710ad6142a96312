"""Adapts a topology to the loss of ranks, for a job that continues after a failure.

The result has the same size as the original. Every rank keeps its number, and a lost rank has only
a self-loop.
"""

from collections.abc import Sequence
from itertools import pairwise

import networkx as nx

from bluefog_lite.topology.analysis import is_symmetric
from bluefog_lite.topology.families import Links, links_of, weighted_round
from bluefog_lite.topology.named import build
from bluefog_lite.topology.schedule import Graph, Round, Schedule


def healed(schedule: Schedule, live: Sequence[int], name: str | None = None) -> Schedule:
    """Return a topology that connects the `live` ranks of `schedule`.

    A topology with a `name`, such as "ring", is rebuilt for the number of surviving ranks. The old
    links are patched instead if there is no name, or if the name does not work for that number.
    They are also patched if rebuilding would lose a fixed, symmetric matrix, which some rules
    require.
    """
    try:
        smaller = None if name is None else build(name, len(live))
    except ValueError:
        smaller = None
    if smaller is None or (_is_fixed_symmetric(schedule) and not _is_fixed_symmetric(smaller)):
        return _patched(schedule, live)
    self_loops = [(rank, rank, 1.0) for rank in set(range(schedule.size)).difference(live)]
    rounds = ([(live[u], live[v], w) for u, v, w in each.edges()] + self_loops for each in smaller)
    return Schedule([Round(schedule.size, edges) for edges in rounds], smaller.name)


def _is_fixed_symmetric(schedule: Schedule) -> bool:
    return len(schedule) == 1 and is_symmetric(schedule)


def _patched(schedule: Schedule, live: Sequence[int]) -> Schedule:
    """Remove the links of the lost ranks, and link their former neighbors with each other.

    The surviving neighbors of each connected set of lost ranks are joined in a chain, in the first
    round. All links of the result go both ways, and have Metropolis weights.
    """
    links, alive = [links_of(each) for each in schedule], set(live)
    union: Graph = nx.empty_graph(schedule.size)
    union.add_edges_from(link for each in links for link in each)
    chains: Links = set()
    for lost in nx.connected_components(union.subgraph(set(union) - alive)):
        chains.update(pairwise(sorted(nx.node_boundary(union, lost))))
    links[0] |= {link for link in chains if not union.has_edge(*link)}
    kept = [{(u, v) for u, v in each if u in alive and v in alive} for each in links]
    both_ways = [each | {(v, u) for u, v in each} for each in kept]
    return Schedule([weighted_round(schedule.size, each, "metropolis") for each in both_ways])
