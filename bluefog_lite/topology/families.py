"""The edges and weights of the fixed graphs, each in time linear in its edges."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from bluefog_lite.topology.schedule import Edge

MOST_EDGES = 20_000_000


def whole_number(argument: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int within the bounds, or an error that names the argument."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}") from None
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{argument} must be {bounds}, not {number}")
    return number


def powers_below(limit: int, base: int) -> list[int]:
    powers, power = [], 1
    while power < limit:
        powers.append(power)
        power *= base
    return powers


def circulant(size: int, offsets: Iterable[int]) -> Iterator[Edge]:
    """Each rank sends to rank + offset, and takes the plain mean of itself and what it gets."""
    distinct = sorted({0, *(offset % size for offset in offsets)})
    if size * len(distinct) > MOST_EDGES:
        raise ValueError(f"{size:,} ranks of the degree {len(distinct) - 1:,} have too many links")
    for rank in range(size):
        for offset in distinct:
            yield rank, (rank + offset) % size, 1 / len(distinct)


def exponential(size: int, base: int = 2) -> Iterator[Edge]:
    return circulant(size, powers_below(size, base))


def symmetric(size: int, links: Iterable[Edge]) -> Iterator[Edge]:
    """Each link both ways, and what remains of 1 on the self loop."""
    shares: list[list[float]] = [[] for _ in range(size)]
    for u, v, weight in links:
        yield from ((u, v, weight), (v, u, weight))
        shares[u].append(weight)
        shares[v].append(weight)
    for rank, given in enumerate(shares):
        yield rank, rank, 1 - math.fsum(given)


def metropolis(size: int, pairs: Iterable[tuple[int, int]]) -> Iterator[Edge]:
    """The weight 1 / (1 + the larger degree) on each link of an undirected graph."""
    links = dict.fromkeys((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])
    degree = Counter(rank for link in links for rank in link)
    return symmetric(size, ((u, v, 1 / (1 + max(degree[u], degree[v]))) for u, v in links))


def squarest_shape(size: int) -> tuple[int, int]:
    rows = max(rows for rows in range(1, math.isqrt(size) + 1) if size % rows == 0)
    return rows, size // rows


def grid(rows: int, columns: int, wrap: bool = False) -> Iterator[Edge]:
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
    return metropolis(size, ((center, rank) for rank in range(size)))


def hypercube(size: int) -> Iterator[Edge]:
    """Links the ranks that differ in one bit. Corners beyond `size` are left out."""
    bits = powers_below(size, 2)
    return metropolis(size, ((u, u ^ bit) for u in range(size) for bit in bits if u & bit))
