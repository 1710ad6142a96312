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
    """Return a schedule with the same links as a topology, and new weights from a rule.

    The rules are:

    - "uniform": Each rank takes the plain mean of itself and its in-neighbors.
    - "column_stochastic": Each rank splits its value evenly among itself and its out-neighbors,
      as push-sum requires.
    - "metropolis": Each link has the weight 1 / (1 + the larger degree of its two ends).
    - "laplacian": All links have the weight 1 / (1 + the largest degree in the graph).

    With the last two rules, each rank gives the remaining weight to itself, and the mixing matrix
    is doubly stochastic.

    Args:
        graph: A networkx graph, or a schedule, whose rounds are weighted separately.
        rule: The name of the rule.

    Returns:
        A `Schedule` with the new weights.

    Raises:
        ValueError: The rule is unknown, or it is "metropolis" or "laplacian" and a link goes only
            one way.

    Example:
        >>> import networkx as nx
        >>> star = nx.star_graph(3)
        >>> bf.topology.weighted(star, "metropolis")[0].weights(1)
        (0.75, {0: 0.25})
        >>> bf.topology.weighted(star, "uniform")[0].weights(1)
        (0.5, {0: 0.5})
    """
    rounds = graph if isinstance(graph, Schedule) else [Round.from_graph(graph, weighted=False)]
    reweighted = [weighted_round(each.size, links_of(each), rule) for each in rounds]
    return Schedule(reweighted, rule, graph.labels if isinstance(graph, Schedule) else None)


def two_level(within: Graph | Schedule, between: Graph | Schedule) -> Schedule:
    """Combine a topology within machines and a topology between machines.

    The mixing matrix of each round is the Kronecker product W_between ⊗ W_within. Each machine
    holds as many consecutive ranks as ``within`` has nodes. On a graph without weights, each node
    takes the plain mean of itself and its in-neighbors.

    Args:
        within: The graph or schedule for the ranks of one machine.
        between: The graph or schedule for the machines.

    Returns:
        A `Schedule` whose size is the product of the two sizes, and whose period is the least
        common multiple of the two periods.

    Example:
        >>> within = bf.topology.build("full", 2)
        >>> between = bf.topology.build("directed_ring", 3)
        >>> schedule = bf.topology.two_level(within, between)
        >>> schedule.size
        6
        >>> schedule[0].weights(0)
        (0.25, {1: 0.25, 4: 0.25, 5: 0.25})
    """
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
