"""Bluefog's graph builders and queries.

Builders return a weighted `networkx.DiGraph` with self loops. The edge u→v means that u sends
to v, and its weight is what v gives u.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from bluefog_lite.topology import families
from bluefog_lite.topology.families import whole_number
from bluefog_lite.topology.schedule import DiGraph, Graph, Round, weighted_graph


def ExponentialTwoGraph(size: int) -> DiGraph:
    """Each rank sends to those 1, 2, 4, … above it."""
    return ExponentialGraph(size, base=2)


def ExponentialGraph(size: int, base: int = 2) -> DiGraph:
    """Each rank sends to those that are a power of `base` above it."""
    size, base = whole_number("size", size, 1), whole_number("base", base, 2)
    return weighted_graph(size, families.exponential(size, base))


def SymmetricExponentialGraph(size: int, base: int = 4) -> DiGraph:
    """Links the ranks whose distance, the short way round, is a power of `base`."""
    size, base = whole_number("size", size, 1), whole_number("base", base, 2)
    distances = families.powers_below(size // 2 + 1, base)
    return weighted_graph(size, families.circulant(size, distances + [-d for d in distances]))


def RingGraph(size: int, connect_style: int = 0) -> DiGraph:
    """A ring. Style 0 sends both ways, 1 to rank − 1, and 2 to rank + 1."""
    size = whole_number("size", size, 1)
    offsets = ([-1, 1], [-1], [1])[whole_number("connect_style", connect_style, 0, 2)]
    return weighted_graph(size, families.circulant(size, offsets))


def MeshGrid2DGraph(size: int, shape: Sequence[int] | None = None) -> DiGraph:
    """A grid, numbered row by row, with Metropolis weights; as square as can be by default."""
    size = whole_number("size", size, 1)
    if shape is None:
        shape = families.squarest_shape(size)
    sides = [whole_number("shape", side, 1) for side in shape]
    if len(sides) != 2 or sides[0] * sides[1] != size:
        raise ValueError(f"shape must be (rows, columns) with {size} cells, not {tuple(sides)}")
    return weighted_graph(size, families.grid(sides[0], sides[1]))


def StarGraph(size: int, center_rank: int = 0) -> DiGraph:
    """Links each rank with the center, by the weight 1/size."""
    size = whole_number("size", size, 1)
    center = whole_number("center_rank", center_rank, 0, size - 1)
    return weighted_graph(size, families.star(size, center))


def FullyConnectedGraph(size: int) -> DiGraph:
    """Every rank sends to every other."""
    size = whole_number("size", size, 1)
    return weighted_graph(size, families.circulant(size, range(size)))


def GetRecvWeights(topo: Graph, rank: int) -> tuple[float, dict[int, float]]:
    """The self weight of `rank`, and the weight that it gives each in-neighbor."""
    return _split_self_loop(getattr(topo, "pred", topo.adj), rank)


def GetSendWeights(topo: Graph, rank: int) -> tuple[float, dict[int, float]]:
    """The self weight of `rank`, and the weight that each out-neighbor gives it."""
    return _split_self_loop(topo.adj, rank)


def IsTopologyEquivalent(topo1: Graph | None, topo2: Graph | None) -> bool:
    """Whether the two weight matrices are equal. This is not a test for isomorphism."""
    if topo1 is None or topo2 is None or len(topo1) != len(topo2):
        return False
    first, second = ([e for e in Round.from_graph(g).edges() if e[2]] for g in (topo1, topo2))
    return first == second


def IsRegularGraph(topo: Graph) -> bool:
    """Whether in-degree plus out-degree is the same at every rank."""
    return len({degree for _, degree in topo.degree}) <= 1


def _split_self_loop(adjacency: Mapping[int, Any], rank: int) -> tuple[float, dict[int, float]]:
    edges = adjacency[whole_number("rank", rank, 0, len(adjacency) - 1)]
    weights = {int(peer): float(edges[peer].get("weight", 1.0)) for peer in sorted(edges)}
    return weights.pop(rank, 0.0), weights
