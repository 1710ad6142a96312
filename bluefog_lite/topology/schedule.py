"""`Round` and `Schedule`, the form to which every kind of topology is converted."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:  # networkx's classes are generic only in its type stubs.
    Graph: TypeAlias = nx.Graph[Any]
    DiGraph: TypeAlias = nx.DiGraph[Any]
else:
    Graph, DiGraph = nx.Graph, nx.DiGraph

Edge = tuple[int, int, float]  # The sender, the receiver and the weight.


class WrongSizeError(TypeError, ValueError):
    """A topology has a different number of nodes than the job has ranks.

    It is a TypeError because Bluefog raised one, and a ValueError because most callers expect one.
    """


class Round:
    """The sparse mixing matrix W of one round of gossip.

    With row i of X on rank i, a round computes X ← WX, so ``W[i, j]`` is the weight that rank i
    gives to rank j. The matrix is stored as a list of edges. The edge u→v means that u sends to v,
    and its weight is ``W[v, u]``.

    Args:
        size: The number of ranks, which is an attribute too.
        edges: Tuples of ``(sender, receiver, weight)``. A self-loop holds the weight that a rank
            gives to itself. The weights of repeated edges are added.

    Raises:
        ValueError: An edge names a rank that does not exist, or its weight is not finite.

    Example:
        >>> mixing = bf.topology.Round(2, [(0, 0, 1.0), (0, 1, 0.25), (1, 1, 0.75)])
        >>> mixing.matrix().tolist()
        [[1.0, 0.0], [0.25, 0.75]]
        >>> mixing.weights(1)
        (0.75, {0: 0.25})
    """

    def __init__(self, size: int, edges: Iterable[Edge]) -> None:
        table = np.fromiter(edges, dtype=[("from", np.int64), ("to", np.int64), ("w", np.float64)])
        for end in (table["from"], table["to"]):
            if ((end < 0) | (end >= size)).any():
                raise ValueError(f"an edge has an end outside the ranks 0 to {size - 1}")
        if len(invalid := table[~np.isfinite(table["w"])]):
            sender, receiver, weight = invalid[0]
            raise ValueError(f"the edge {sender}→{receiver} has weight {weight}; it must be finite")
        # Sort the edges by receiver and then by sender, and add up the weights of repeated edges.
        cells, cell_of_edge = np.unique(table["to"] * size + table["from"], return_inverse=True)
        self.size = size
        self._receivers, self._senders = np.divmod(cells, size)
        self._weights = np.bincount(cell_of_edge, table["w"], len(cells))

    @classmethod
    def from_graph(cls, graph: Graph, weighted: bool = True) -> Round:
        """Create a round from a networkx graph.

        Nodes become ranks in sorted order, or in the graph's order if they cannot be sorted.

        Args:
            graph: A graph in which the edge u→v means that u sends to v. An undirected edge goes
                both ways.
            weighted: Whether to use the graph's weights, with 1 for an edge that has none. If
                False, each rank takes the plain mean of itself and its in-neighbors.
        """
        rank = _number_nodes(graph)
        edges = graph.to_directed(as_view=True).edges(data="weight", default=1.0)
        if weighted:
            return cls(len(rank), ((rank[u], rank[v], _as_weight(u, v, w)) for u, v, w in edges))
        sources = [{v} for v in range(len(rank))]
        for u, v, _ in edges:
            sources[rank[v]].add(rank[u])
        return cls(len(rank), ((u, v, 1 / len(us)) for v, us in enumerate(sources) for u in us))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Round:
        """Create a round from the square matrix W, with an edge for each nonzero entry."""
        dense = np.asarray(matrix, dtype=np.float64)
        if dense.ndim != 2 or dense.shape[0] != dense.shape[1]:
            raise ValueError(f"a mixing matrix must be square, but its shape is {dense.shape}")
        rows, columns = np.nonzero(dense)
        return cls(len(dense), zip(columns, rows, dense[rows, columns], strict=True))

    def edges(self) -> Iterator[Edge]:
        """Return an iterator over all ``(sender, receiver, weight)``, including self-loops."""
        columns = self._senders.tolist(), self._receivers.tolist(), self._weights.tolist()
        return zip(*columns, strict=True)

    def arrays(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[Any]]:
        """Return the senders, receivers and weights of the edges as three NumPy arrays.

        The arrays are not copies, and must not be modified.
        """
        return self._senders, self._receivers, self._weights

    def weights(self, rank: int) -> tuple[float, dict[int, float]]:
        """Return the weight that ``rank`` gives to itself, and a dict of those for in-neighbors."""
        row = slice(*np.searchsorted(self._receivers, [rank, rank + 1]))
        sources = dict(zip(self._senders[row].tolist(), self._weights[row].tolist(), strict=True))
        return sources.pop(rank, 0.0), sources

    def destinations(self, rank: int) -> list[int]:
        """Return the other ranks that ``rank`` sends to, in ascending order."""
        senders, receivers = self._by_sender
        column = slice(*np.searchsorted(senders, [rank, rank + 1]))
        return [peer for peer in receivers[column].tolist() if peer != rank]

    def matrix(self) -> NDArray[np.float64]:
        """Return the mixing matrix W as a dense NumPy array."""
        dense = np.zeros((self.size, self.size))
        dense[self._receivers, self._senders] = self._weights
        return dense

    def graph(self) -> DiGraph:
        """Return the round as a new weighted ``networkx.DiGraph``."""
        return weighted_graph(self.size, self.edges())

    def keeps_mean(self) -> bool:
        """Return whether the round preserves the mean, that is, every column of W sums to 1."""
        sums = np.bincount(self._senders, self._weights, self.size)
        return bool(np.allclose(sums, 1.0, rtol=0.0, atol=1e-6))

    @cached_property
    def _by_sender(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The senders and the receivers of the edges, sorted by sender."""
        order = np.argsort(self._senders, kind="stable")
        return self._senders[order], self._receivers[order]


class Schedule(Sequence[Round]):
    """A topology as a sequence of mixing rounds that repeats forever.

    ``len(schedule)`` is the period, and ``schedule[t]`` is the `Round` t of the first period. A
    fixed graph has period 1. To use a schedule, pass it to `set_topology`, and pass the number of
    the round to each call, as in ``neighbor_allreduce(x, round=t)``.

    Args:
        rounds: The rounds of one period. Each is a weighted networkx graph, a `Round`, or a
            matrix W whose row i holds the weights that rank i gives.
        name: A name to display for the schedule.
        labels: A name for the node of each rank, such as those from a topology file.

    Attributes:
        size: The number of ranks.
        name, labels: The arguments of these names. ``labels`` is None if the nodes have no names.

    Raises:
        ValueError: There are no rounds, the rounds differ in size, or the number of labels is not
            the number of ranks.

    Example:
        >>> first = [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]]  # Ranks 0 and 1 average.
        >>> second = [[1, 0, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]]  # Ranks 1 and 2 average.
        >>> schedule = bf.Schedule([first, second])
        >>> len(schedule), schedule.size
        (2, 3)
        >>> [each.destinations(1) for each in schedule]
        [[0], [2]]
        >>> schedule.keeps_mean(), schedule.is_connected()
        (True, True)
    """

    labels: tuple[str, ...] | None = None

    def __init__(
        self,
        rounds: Iterable[Round | Graph | ArrayLike],
        name: str = "",
        labels: Iterable[str] | None = None,
    ) -> None:
        if isinstance(rounds, nx.Graph):
            raise TypeError("a Schedule takes a list of rounds: write Schedule([graph])")
        self._rounds = tuple(_as_round(each) for each in rounds)
        sizes = sorted({each.size for each in self._rounds})
        if not sizes:
            raise ValueError("a Schedule needs at least one round")
        if len(sizes) > 1:
            raise ValueError(f"the rounds of a Schedule must have one size, but have {sizes}")
        self.size = sizes[0]
        self.name = name
        if labels is not None:
            self.labels = tuple(map(str, labels))
            if len(self.labels) != self.size:
                raise ValueError(f"{self.size} ranks cannot have {len(self.labels)} labels")

    def __len__(self) -> int:
        return len(self._rounds)

    @overload
    def __getitem__(self, index: int) -> Round: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Round]: ...
    def __getitem__(self, index: int | slice) -> Round | Sequence[Round]:
        return self._rounds[index]

    def __repr__(self) -> str:
        return f"Schedule(name={self.name!r}, size={self.size}, period={len(self)})"

    def matrix(self, t: int = 0) -> NDArray[np.float64]:
        """Return the mixing matrix W of round ``t``, modulo the period, as a dense NumPy array."""
        return self[operator.index(t) % len(self)].matrix()

    def graph(self, t: int | None = None) -> DiGraph:
        """Return round ``t``, modulo the period, as a new weighted ``networkx.DiGraph``.

        By default, the graph has the edges of all rounds, with their mean weights over the period.
        """
        if t is not None:
            return self[operator.index(t) % len(self)].graph()
        edges = ((u, v, w / len(self)) for each in self for u, v, w in each.edges())
        return Round(self.size, edges).graph()

    def keeps_mean(self) -> bool:
        """Return whether every round preserves the mean over the ranks."""
        return all(each.keeps_mean() for each in self)

    def is_connected(self) -> bool:
        """Return whether each rank's value reaches every other rank, given enough periods."""
        return self._is_connected

    @cached_property
    def _is_connected(self) -> bool:
        tables = zip(*(each.arrays() for each in self), strict=True)
        senders, receivers, weights = map(np.concatenate, tables)
        graph: DiGraph = nx.empty_graph(self.size, nx.DiGraph)
        links = np.unique((senders * self.size + receivers)[weights != 0])
        graph.add_edges_from(divmod(link, self.size) for link in links.tolist())
        return nx.is_strongly_connected(graph)

    @cached_property
    def _fingerprint(self) -> str:
        # Use single precision, because weights that each rank computes may differ in the last bit.
        digest = hashlib.blake2b(digest_size=6)
        for each in self:
            for part in (each._receivers, each._senders, each._weights.astype(np.float32)):
                digest.update(part.tobytes() + b"|")
        return digest.hexdigest()


def as_schedule(given: object) -> Schedule:
    """Convert a schedule, a networkx graph or a matrix to a `Schedule`.

    A graph's weights must sum to 1 at every receiver or at every sender. If a graph has no weights,
    each rank takes the plain mean of itself and its in-neighbors.
    """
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


def fingerprint(schedule: Schedule) -> str:
    """Return a short hash of the edges and weights, with which ranks compare their schedules."""
    return schedule._fingerprint


def weighted_graph(size: int, edges: Iterable[Edge]) -> DiGraph:
    """Return a networkx graph with the nodes 0 to `size` − 1 and these weighted edges."""
    graph: DiGraph = nx.DiGraph()
    graph.add_nodes_from(range(size))
    graph.add_weighted_edges_from(edges)
    return graph


def _as_round(source: Round | Graph | ArrayLike) -> Round:
    if isinstance(source, Round):
        return source
    return Round.from_graph(source) if isinstance(source, nx.Graph) else Round.from_matrix(source)


def _number_nodes(graph: Graph) -> dict[Any, int]:
    """Return each node's rank: in sorted order, or in the graph's order if nodes do not sort."""
    try:
        nodes = sorted(graph)
    except TypeError:
        nodes = list(graph)
    return {node: rank for rank, node in enumerate(nodes)}


def _as_weight(sender: object, receiver: object, weight: Any) -> float:
    try:
        return float(weight)
    except (TypeError, ValueError):
        raise TypeError(
            f"the edge {sender}→{receiver} has weight {weight!r}; it must be a number"
        ) from None
