"""Weights for any graph, and the product of two topologies."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import networkx as nx
import numpy as np

from bluefog_lite.topology import families
from bluefog_lite.topology.schedule import Edge, Graph, Round, Schedule

Links = set[tuple[int, int]]  # sender and receiver, without self loops


def _uniform(size: int, links: Links) -> Iterator[Edge]:
    sources = Counter(v for _, v in links)
    return ((u, v, 1 / (1 + sources[v])) for u, v in [*links, *((r, r) for r in range(size))])


def _column_stochastic(size: int, links: Links) -> Iterator[Edge]:
    return ((u, v, w) for v, u, w in _uniform(size, {(v, u) for u, v in links}))


def _laplacian(size: int, links: Links) -> Iterator[Edge]:
    weight = 1 / (1 + max(Counter(u for u, _ in links).values(), default=0))
    return families.symmetric(size, ((u, v, weight) for u, v in links if u < v))


RULES: dict[str, Callable[[int, Links], Iterable[Edge]]] = {
    "uniform": _uniform,
    "metropolis": families.metropolis,
    "laplacian": _laplacian,
    "column_stochastic": _column_stochastic,
}


def links_of(round: Round) -> Links:
    return {(u, v) for u, v, weight in round.edges() if u != v and weight}


def one_way_link(links: Links) -> tuple[int, int] | None:
    return min(((u, v) for u, v in links if (v, u) not in links), default=None)


def weighted_round(size: int, links: Links, rule: str) -> Round:
    if rule not in RULES:
        raise ValueError(f"the weight rule must be one of {', '.join(RULES)}, not {rule!r}")
    if rule in ("metropolis", "laplacian") and (link := one_way_link(links)):
        raise ValueError(
            f"{rule} weights need each link both ways, but {link[0]}→{link[1]} has no way back. "
            "uniform and column_stochastic take any graph."
        )
    return Round(size, RULES[rule](size, links))


def weighted(graph: Graph | Schedule, rule: str = "metropolis") -> Schedule:
    """The same links, with new weights.

    Args:
        graph: A networkx graph, or a schedule, whose rounds are weighted one by one.
        rule: "uniform": each rank takes the plain mean. "column_stochastic": each splits its value
            evenly, as push-sum needs. "metropolis": 1/(1 + the larger degree) on each link.
            "laplacian": 1/(1 + the largest degree) on all. The last two are doubly stochastic.
    """
    rounds = graph if isinstance(graph, Schedule) else [Round.from_graph(graph, weighted=False)]
    reweighted = [weighted_round(each.size, links_of(each), rule) for each in rounds]
    return Schedule(reweighted, rule, graph.labels if isinstance(graph, Schedule) else None)


def two_level(within: Graph | Schedule, between: Graph | Schedule) -> Schedule:
    """W_between ⊗ W_within, for machines that hold runs of as many ranks as `within` has."""
    inner, outer = as_schedule(within), as_schedule(between)
    width = inner.size

    def product(t: int) -> Round:
        near, far = list(inner[t % len(inner)].edges()), outer[t % len(outer)].edges()
        edges = ((a * width + u, b * width + v, x * y) for a, b, x in far for u, v, y in near)
        return Round(width * outer.size, edges)

    return Schedule(map(product, range(math.lcm(len(inner), len(outer)))), "two_level")


def as_schedule(given: object) -> Schedule:
    """A graph brings its weights if it has any, and otherwise each rank takes the plain mean."""
    if isinstance(given, Schedule):
        return given
    if isinstance(given, nx.Graph):
        is_weighted = any(weight != 1 for _, _, weight in given.edges(data="weight", default=1))
        round = Round.from_graph(given, is_weighted)
        *ends, weights = round.arrays()
        if not any(np.allclose(np.bincount(end, weights, round.size), 1) for end in ends):
            raise ValueError("this graph's weights do not sum to 1: give topology.weighted(graph)")
        return Schedule([round])
    if isinstance(given, str):
        raise TypeError(f"make a schedule of the name first: topology.build({given!r}, n)")
    return Schedule([given])  # type: ignore[list-item]
