"""The building blocks of topologies: families of fixed graphs, and rules that give weights.

Most functions here return `(sender, receiver, weight)` edges for a `Round`, including the
self-loops. No dense matrix is built, so the time is linear in the number of edges.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from bluefog_lite.topology.schedule import Edge, Graph, Round, Schedule, as_schedule

MAX_EDGES = 20_000_000

Links = set[tuple[int, int]]  # Pairs of a sender and a receiver, without weights or self-loops.


def powers_below(limit: int, base: int) -> list[int]:
    """Return 1, base, base², and so on, up to but not including `limit`."""
    powers, power = [], 1
    while power < limit:
        powers.append(power)
        power *= base
    return powers


def circulant(size: int, offsets: Iterable[int]) -> Iterator[Edge]:
    """Yield edges from each rank to rank + offset, modulo `size`. All weights are equal."""
    distinct = sorted({0, *(offset % size for offset in offsets)})
    if size * len(distinct) > MAX_EDGES:
        raise ValueError(f"{size:,} ranks of the degree {len(distinct) - 1:,} have too many links")
    for rank in range(size):
        for offset in distinct:
            yield rank, (rank + offset) % size, 1 / len(distinct)


def exponential(size: int, base: int = 2) -> Iterator[Edge]:
    """Return edges from each rank to the ranks 1, base, base², … above it, with equal weights."""
    return circulant(size, powers_below(size, base))


def symmetric(size: int, links: Iterable[Edge]) -> Iterator[Edge]:
    """Yield each link in both directions, and self-loops that make a rank's weights sum to 1."""
    link_weights: list[list[float]] = [[] for _ in range(size)]
    for u, v, weight in links:
        yield from ((u, v, weight), (v, u, weight))
        link_weights[u].append(weight)
        link_weights[v].append(weight)
    for rank, weights in enumerate(link_weights):
        yield rank, rank, 1 - math.fsum(weights)


def metropolis(size: int, pairs: Iterable[tuple[int, int]]) -> Iterator[Edge]:
    """Return symmetric edges with Metropolis weights: 1 / (1 + the larger degree of the ends)."""
    links = dict.fromkeys((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])
    degree = Counter(rank for link in links for rank in link)
    return symmetric(size, ((u, v, 1 / (1 + max(degree[u], degree[v]))) for u, v in links))


def squarest_shape(size: int) -> tuple[int, int]:
    """Return the rows and columns of the grid of `size` cells that is closest to a square."""
    rows = max(rows for rows in range(1, math.isqrt(size) + 1) if size % rows == 0)
    return rows, size // rows


def grid(rows: int, columns: int, wrap: bool = False) -> Iterator[Edge]:
    """Return a grid with Metropolis weights, numbered row by row. With `wrap`, it is a torus."""
    pairs = []
    for row in range(rows):
        for column in range(columns):
            rank = row * columns + column
            if wrap or column + 1 < columns:
                pairs.append((rank, row * columns + (column + 1) % columns))
            if wrap or row + 1 < rows:
                pairs.append((rank, (row + 1) % rows * columns + column))
    return metropolis(rows * columns, pairs)


def star(size: int, center: int = 0) -> Iterator[Edge]:
    """Return links between `center` and every other rank, with Metropolis weights."""
    return metropolis(size, ((center, rank) for rank in range(size)))


def hypercube(size: int) -> Iterator[Edge]:
    """Return links between ranks that differ in one bit. `size` need not be a power of 2."""
    bits = powers_below(size, 2)
    return metropolis(size, ((u, u ^ bit) for u in range(size) for bit in bits if u & bit))


def _uniform(size: int, links: Links) -> Iterator[Edge]:
    """Return edges with which each rank takes the plain mean of itself and its in-neighbors."""
    in_degree = Counter(v for _, v in links)
    self_loops = [(rank, rank) for rank in range(size)]
    return ((u, v, 1 / (1 + in_degree[v])) for u, v in [*links, *self_loops])


def _column_stochastic(size: int, links: Links) -> Iterator[Edge]:
    """Return edges with which each rank splits its value evenly: `_uniform`, transposed."""
    return ((u, v, w) for v, u, w in _uniform(size, {(v, u) for u, v in links}))


def _laplacian(size: int, links: Links) -> Iterator[Edge]:
    """Return symmetric edges in which every link has the weight 1 / (1 + the largest degree)."""
    weight = 1 / (1 + max(Counter(u for u, _ in links).values(), default=0))
    return symmetric(size, ((u, v, weight) for u, v in links if u < v))


_WEIGHT_RULES: dict[str, Callable[[int, Links], Iterable[Edge]]] = {
    "uniform": _uniform,
    "metropolis": metropolis,
    "laplacian": _laplacian,
    "column_stochastic": _column_stochastic,
}


def links_of(round: Round) -> Links:
    """Return the links of a round that have a nonzero weight."""
    return {(u, v) for u, v, weight in round.edges() if u != v and weight}


def one_way_link(links: Links) -> tuple[int, int] | None:
    """Return the first link whose reverse is missing, or None if all links go both ways."""
    return min(((u, v) for u, v in links if (v, u) not in links), default=None)


def weighted_round(size: int, links: Links, rule: str) -> Round:
    """Return a round with these links, and the weights of a rule that `weighted` describes."""
    if rule not in _WEIGHT_RULES:
        raise ValueError(f"the weight rule must be one of {', '.join(_WEIGHT_RULES)}, not {rule!r}")
    if rule in ("metropolis", "laplacian") and (link := one_way_link(links)):
        raise ValueError(
            f"{rule} weights need each link both ways, but {link[0]}→{link[1]} has no way back. "
            "uniform and column_stochastic take any graph."
        )
    return Round(size, _WEIGHT_RULES[rule](size, links))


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
        local, remote = list(inner[t % len(inner)].edges()), outer[t % len(outer)].edges()
        # Local rank u of machine a sends to local rank v of machine b.
        edges = ((a * width + u, b * width + v, x * y) for a, b, x in remote for u, v, y in local)
        return Round(width * outer.size, edges)

    return Schedule(map(product, range(math.lcm(len(inner), len(outer)))), "two_level")
