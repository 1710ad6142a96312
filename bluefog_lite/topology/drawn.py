"""Random topologies. Each is drawn from a generator, and drawn again until it is connected.

The EquiTopo family (Song et al. 2022) is made of A_u = I/n + (1 − 1/n)Sᵘ, where Sᵘ shifts by u.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import networkx as nx
import numpy as np
from numpy.random import Generator

from bluefog_lite.topology import families
from bluefog_lite.topology.schedule import Edge, Graph, Round, Schedule

PERIOD = 64  # of the changing ones
_ATTEMPTS = 200


def until_connected(draw: Callable[[], list[Round]]) -> list[Round]:
    for _ in range(_ATTEMPTS):
        if Schedule(rounds := draw()).is_connected():
            return rounds
    raise ValueError(f"none of {_ATTEMPTS} draws was connected: raise the topology's parameter")


def _log(n: int) -> int:
    return max(1, math.ceil(math.log2(n)))


def _shifts(n: int, shifts: list[int], share: float) -> Iterator[Edge]:
    """(1 − share)I + share · the mean of the A_u."""
    moved = share * (1 - 1 / n)
    for rank in range(n):
        yield rank, rank, 1 - moved
        yield from ((rank, (rank + shift) % n, moved / len(shifts)) for shift in shifts)


def equi_static(
    n: int, rng: Generator, bases: float | None, both_ways: bool = False
) -> list[Round]:
    shifts = rng.integers(1, n, int(bases or _log(n))).tolist()
    return [Round(n, _shifts(n, shifts + [-shift for shift in shifts] * both_ways, 1.0))]


def equi_dynamic(n: int, rng: Generator, period: float | None) -> list[Round]:
    return [Round(n, _shifts(n, [u], 0.5)) for u in rng.integers(1, n, int(period or PERIOD))]


def equi_dynamic_undirected(n: int, rng: Generator, period: float | None) -> list[Round]:
    def pairs(shift: int, start: int) -> Iterator[Edge]:
        free = [True] * n
        for rank in [*range(start, n), *range(start)]:
            if free[rank] and free[peer := (rank + shift) % n]:
                free[rank] = free[peer] = False
                yield rank, peer, (1 - 1 / n) / 2

    draws = rng.integers([1, 0], n, (int(period or PERIOD), 2)).tolist()
    return [Round(n, families.symmetric(n, pairs(*draw))) for draw in draws]


def random_matching(n: int, rng: Generator, period: float | None) -> list[Round]:
    orders: Iterator[Any] = (
        rng.permutation(n)[: n - n % 2].reshape(-1, 2) for _ in range(int(period or PERIOD))
    )
    return [Round(n, families.metropolis(n, pairs.tolist())) for pairs in orders]


def random_regular(n: int, rng: Generator, degree: float | None) -> list[Round]:
    if degree is not None and (degree >= n or degree * n % 2):
        raise ValueError(f"no graph of {n} nodes has the degree {degree:g} everywhere")
    return _with_weights(nx.random_regular_graph(int(degree or min(4, n - 1)), n, _seed(rng)))


def erdos_renyi(n: int, rng: Generator, probability: float | None) -> list[Round]:
    probability = min(1.0, probability or 2 * math.log(n) / n)
    return _with_weights(nx.fast_gnp_random_graph(n, probability, _seed(rng)))


def geometric(n: int, rng: Generator, radius: float | None) -> list[Round]:
    from scipy.spatial import KDTree

    radius = radius or math.sqrt(2 * math.log(n) / (np.pi * n))
    return [Round(n, families.metropolis(n, KDTree(rng.random((n, 2))).query_pairs(radius)))]


def _seed(rng: Generator) -> int:
    return int(rng.integers(2**32))


def _with_weights(graph: Graph) -> list[Round]:
    return [Round(len(graph), families.metropolis(len(graph), graph.edges))]
