"""Builds the schedules among which `choice.choose` picks the fastest.

All of them are symmetric and doubly stochastic, with no negative weights, so that every update rule
can use them. A *plan* is a list of rounds, each a list of weighted links that go both ways.
"""

import math
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any

import networkx as nx
import numpy as np

from bluefog_lite.topology import families
from bluefog_lite.topology.auto.timing import Timing
from bluefog_lite.topology.named import Plan, build, in_parallel
from bluefog_lite.topology.network import Pair
from bluefog_lite.topology.schedule import Edge, Round, Schedule

_CHANGING, _FIXED = ("base2", "base3", "base4"), ("hypercube", "torus", "ring")
_MAX_PERIOD = 256
_GREEDY_PERIOD = 64
_GREEDY_RANKS = 64  # With more ranks, `_greedy_pairs` mixes this many random vectors instead of I.
_GREEDY_LINKS = math.comb(_GREEDY_RANKS, 2)
_NEGLIGIBLE = 1e-9

Between = Callable[[list[int]], Plan]  # Takes the sizes of sites, and plans what they exchange.


def candidates(timing: Timing, error: float, fixed: bool) -> dict[str, Schedule]:
    """Return schedules by name. The first is the one that a user would otherwise have taken."""
    network = timing.network
    size = len(network.host_of_rank)
    found = {name: build(name, size) for name in (_FIXED if fixed else _CHANGING)}
    plans: dict[str, Plan] = {}
    if network.routed and 1 < len(timing.sites()) < size:
        everyone = list(range(len(network.hosts)))
        plans["by site"] = _by_site(timing, everyone, _two_at_a_time)
        if 2 < len(timing.sites()) <= 8:
            plans["by site, all at once"] = _by_site(timing, everyone, _all_at_once)
    if len(network.hosts) > 2 and (size <= _GREEDY_RANKS or not network.routed):
        plans["greedy pairs"] = _greedy_pairs(timing, error)
    for name, plan in plans.items():
        if fixed:
            links = (link[:2] for each in plan for link in each)
            found[f"{name}, fixed"] = Schedule([Round(size, families.metropolis(size, links))])
        elif len(plan) <= _MAX_PERIOD:
            found[name] = Schedule(_as_round(size, links) for links in plan)
    if not network.routed:
        pairs = _links_between_ranks(timing)
        found["all links"] = Schedule([Round(size, families.metropolis(size, pairs))])
    return found


def _as_round(size: int, links: Iterable[Edge]) -> Round:
    # Rounding must not leave a self weight just below 0.
    edges = families.symmetric(size, links)
    return Round(size, ((u, v, max(weight, 0.0)) for u, v, weight in edges))


def _base2(members: list[int]) -> Plan:
    rounds = build("base2", len(members)) if len(members) > 1 else []
    return [[(members[u], members[v], w) for u, v, w in each.edges() if u < v] for each in rounds]


def _by_site(timing: Timing, hosts: list[int], between: Between) -> Plan:
    """Plan to average within each site, before and after each round between the sites.

    Once a site has its mean, any of its ranks can stand for it. If two sites of m ranks each swap
    the values of m/2 ranks, both have the global mean on average. That takes half the transfers of
    averaging in m pairs, and no weights between 0 and 1 can do with fewer.
    """
    ranks_of = timing.network.ranks_by_host()
    if len(hosts) == 1:
        return _base2(ranks_of[hosts[0]])
    sites = timing.sites(hosts)
    members = [[rank for host in site for rank in ranks_of[host]] for site in sites]
    if all(len(each) == 1 for each in members):
        return _base2([rank for (rank,) in members])
    within = [_by_site(timing, site, between) for site in sites]
    plan = in_parallel(within)
    for amounts in between(list(map(len, members))):
        busy = sorted({site for link in amounts for site in link[:2]})
        plan += [_crossings(members, amounts), *in_parallel(within[site] for site in busy)]
    return plan[: _MAX_PERIOD + 1]  # A longer plan is dropped, so it need not grow any further.


def _two_at_a_time(sizes: list[int]) -> Plan:
    """Plan base2 between the sites. It gives the exact mean only if they have equal sizes."""

    def amount(a: int, b: int, weight: float) -> float:
        return min(2 * weight * a * b / (a + b), a, b)

    rounds = _base2(list(range(len(sizes))))
    return [[(a, b, amount(sizes[a], sizes[b], w)) for a, b, w in links] for links in rounds]


def _all_at_once(sizes: list[int]) -> Plan:
    """Plan one round in which every site exchanges with every other, which gives the exact mean."""
    pairs = combinations(range(len(sizes)), 2)
    return [[(a, b, sizes[a] * sizes[b] / sum(sizes)) for a, b in pairs]]


def _crossings(members: list[list[int]], amounts: list[Edge]) -> list[Edge]:
    """Spread the total weight between each two sites over few ranks, with at most 1 for each."""
    given, links = [0.0] * len(members), []
    for a, b, amount in amounts:
        while amount > _NEGLIGIBLE:
            i, j = (int(given[site] + _NEGLIGIBLE) for site in (a, b))
            weight = min(amount, i + 1 - given[a], j + 1 - given[b])
            links.append((members[a][i], members[b][j], weight))
            given[a], given[b], amount = given[a] + weight, given[b] + weight, amount - weight
    return links


def _links_between_ranks(timing: Timing) -> dict[Pair, float]:
    """Return the seconds of one transfer for each pair of ranks that has a link."""
    hosts = timing.network.host_of_rank
    costs = timing.costs[np.ix_(hosts, hosts)]
    pairs = np.argwhere(np.triu(np.isfinite(costs), 1)).tolist()
    return {(u, v): float(costs[u, v]) for u, v in pairs}


def _greedy_pairs(timing: Timing, error: float) -> Plan:
    """Plan each round as the pairs that remove the most disagreement for the time that they take.

    A slow link is used only once the fast ones have little left to remove.
    """
    size, costs = len(timing.network.host_of_rank), _links_between_ranks(timing)
    graph = nx.Graph((u, v, {"weight": cost}) for (u, v), cost in costs.items())
    tree = {(min(link), max(link)) for link in nx.minimum_spanning_tree(graph).edges}
    links = np.array(sorted(tree.union(sorted(costs, key=costs.__getitem__)[:_GREEDY_LINKS])))
    slowness = np.ceil(np.log2([costs[u, v] for u, v in links.tolist()]))
    values = np.eye(size)
    if size > _GREEDY_RANKS:
        values = np.random.default_rng(0).normal(size=(size, _GREEDY_RANKS))
    values -= values.mean(axis=0)
    rounds: list[list[Pair]] = []
    while len(rounds) < _GREEDY_PERIOD and (spread := np.square(values).sum()) > error**2:
        gains = np.square(values[links[:, 0]] - values[links[:, 1]]).sum(axis=1) / 2
        gain_of = dict(zip(map(tuple, links.tolist()), gains.tolist(), strict=True))
        order = np.argsort(-gains, kind="stable")
        order = order[gains[order] > _NEGLIGIBLE * spread]
        options = []
        for limit in np.unique(slowness[order]):
            pairs = _matching(links[order[slowness[order] <= limit]].tolist())
            left = max(1 - sum(map(gain_of.__getitem__, pairs)) / spread, _NEGLIGIBLE)
            seconds = timing.seconds(_as_round(size, ((u, v, 0.5) for u, v in pairs)))
            options.append((math.log(left) / seconds, pairs))
        rounds.append(pairs := min(options)[1])
        left_ends, right_ends = np.array(pairs).T
        values[left_ends] = values[right_ends] = (values[left_ends] + values[right_ends]) / 2
    # A full period may not have come to the slowest links, without which it is not connected.
    parts: Any = nx.utils.UnionFind()
    for u, v in (pair for pairs in rounds for pair in pairs):
        parts.union(u, v)
    missing = [(u, v) for u, v in sorted(tree) if parts[u] != parts[v]]
    while missing:
        rounds.append(pairs := _matching(missing))
        missing = sorted(set(missing).difference(pairs))
    return [[(u, v, 0.5) for u, v in pairs] for pairs in rounds]


def _matching(links: Iterable[Pair]) -> list[Pair]:
    """Return the links that share no rank with an earlier one of the result."""
    pairs, busy = [], set[int]()
    for u, v in links:
        if u not in busy and v not in busy:
            pairs.append((u, v))
            busy |= {u, v}
    return pairs
