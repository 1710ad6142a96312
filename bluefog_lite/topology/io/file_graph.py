"""`FileGraph`, the graph that a topology file describes, and how it becomes a `Round`.

The reader of every format returns a `FileGraph`, so the rules here apply to all formats: how nodes
become ranks, and how the file's numbers become mixing weights.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bluefog_lite.topology.families import MAX_EDGES, one_way_link, weighted_round
from bluefog_lite.topology.io.graph_formats import attribute, label_of
from bluefog_lite.topology.io.source import MAX_NODES, check_limit
from bluefog_lite.topology.io.table_cells import WEIGHT_NAMES, parse_number, parse_whole
from bluefog_lite.topology.schedule import Edge, Graph, Round

_ROUNDING_TOLERANCE = 0.03  # How far from 1 a sum of weights with two decimals may be.
_QUANTITY = re.compile(r"\d[\d.,]*+ ?[a-zµ/]+", re.IGNORECASE)  # Such as 5ms or 10 Gbit/s.
LINKS_HINT = (
    "If the numbers are delays, distances or capacities, use only the links: "
    "topology.load(path, weights='metropolis'), or --weights metropolis. "
    "For one-way links, take 'uniform'"
)


@dataclass
class FileGraph:
    """The graph exactly as a file gives it, before any weights are added or replaced."""

    size: int
    senders: NDArray[np.int64]  # These three arrays have an entry for each edge.
    receivers: NDArray[np.int64]
    numbers: NDArray[np.float64]
    has_weights: bool  # False if all numbers are 0 or 1, which only say whether a link exists.
    labels: Sequence[str] = ()  # The name of each rank's node, if the file has names.
    row_lines: Sequence[int] = ()  # For a text matrix, the line number of each rank's row.

    @classmethod
    def from_edges(cls, size: int, edges: Sequence[Edge], labels: Sequence[str] = ()) -> Self:
        has_weights = any(weight not in (0, 1) for _, _, weight in edges)
        return cls(size, *Round(size, edges).arrays(), has_weights, labels)

    @classmethod
    def from_matrix(cls, matrix: NDArray[Any]) -> Self:
        check_limit(int(np.count_nonzero(matrix)), MAX_EDGES, "links")
        receivers, senders = np.nonzero(matrix)
        numbers = matrix[receivers, senders].astype(float, copy=False)
        return cls(len(matrix), senders, receivers, numbers, bool((numbers != 1).any()))

    def edges(self) -> list[Edge]:
        columns = self.senders.tolist(), self.receivers.tolist(), self.numbers.tolist()
        return list(zip(*columns, strict=True))

    def undirected(self, rule: str | None) -> Self:
        """Return this graph with the reverse of each edge added.

        If both directions are listed with different numbers, `rule` must replace the numbers.
        """
        both = {(u, v): weight for u, v, weight in self.edges()}
        for (u, v), weight in list(both.items()):
            if both.setdefault((v, u), weight) != weight:
                if not replaces_weights(rule):
                    ends = [self.labels[end] if self.labels else end for end in (u, v)]
                    raise ValueError(
                        f"it is undirected, but {ends[0]}→{ends[1]} and {ends[1]}→{ends[0]} "
                        f"differ in weight. {LINKS_HINT}"
                    )
                both[u, v] = both[v, u] = 1.0
        return self.from_edges(self.size, [(*link, w) for link, w in both.items()], self.labels)

    def has_self_weights(self) -> bool:
        return bool(self.numbers[self.senders == self.receivers].any())

    def shortfall(self) -> NDArray[Any]:
        """Return, for each rank, 1 minus the sum of the weights that the rank gives."""
        return 1 - np.bincount(self.receivers, self.numbers, self.size)

    def omits_self_weights(self) -> bool:
        """Return True if there are no self-loops, and every rank's weights sum to less than 1."""
        is_short = self.shortfall().min() > _ROUNDING_TOLERANCE
        return self.has_weights and not self.has_self_weights() and is_short


def from_networkx(graph: Graph, rule: str | None) -> FileGraph:
    """Convert a parsed graph. Nodes become ranks in the natural order of their IDs.

    Only an edge attribute with one of the `WEIGHT_NAMES` counts as a weight.
    """
    if not graph:
        raise ValueError("it has no nodes")
    check_limit(len(graph), MAX_NODES, "nodes")
    nodes, defaults = sorted_names(graph), graph.graph.get("edge_default", {})
    rank = {node: rank for rank, node in enumerate(nodes)}
    given = [
        (u, v, attribute(defaults | data, WEIGHT_NAMES))
        for u, v, data in graph.to_directed(as_view=True).edges.data()
    ]
    is_weighted = any(weight is not None for _, _, weight in given)
    edges = [
        (rank[u], rank[v], edge_weight(f"the weight of {u}→{v}", w, rule) if is_weighted else 1.0)
        for u, v, w in given
    ]
    return FileGraph.from_edges(len(nodes), edges, [label_of(graph, node) for node in nodes])


def sorted_names(names: Iterable[str]) -> list[str]:
    """Sort node names in natural order, so that node2 comes before node10.

    Runs of digits are compared by value, and other runs by length and then as text.
    """
    # The name itself breaks the tie of a1 and a01, so that all processes find the same order.
    return sorted(names, key=lambda s: ([p.zfill(20) for p in re.split(r"(\d+)", s)], s))


def number_nodes(cells: set[str]) -> tuple[dict[str, int], list[str]]:
    """Return each cell's rank, and each rank's label. The cells 1 and 1.0 are the same node."""
    values = {cell: value for cell in cells if (value := parse_whole(cell)) is not None}
    if len(values) < len(cells):
        names = sorted_names(cells)
        return {name: rank for rank, name in enumerate(names)}, names
    ranks = {value: rank for rank, value in enumerate(sorted(set(values.values())))}
    return {cell: ranks[value] for cell, value in values.items()}, list(map(str, ranks))


def replaces_weights(rule: str | None) -> bool:
    """Return True if `rule` computes new weights, so that only the file's links matter."""
    return rule not in (None, "given")


def checked_weight(location: str, given: object) -> float:
    """Return `given` as a finite weight of at least 0, or raise an error that names `location`."""
    weight = parse_number(str(given))
    if weight is None:
        problem = f": {given!r} is not a number" if given else " is empty"
        raise ValueError(location + problem)
    if not 0 <= weight < math.inf:
        problem = "negative" if weight < 0 else "not finite"
        raise ValueError(f"{location}: the weight {given} is {problem}")
    return weight


def edge_weight(location: str, given: object, rule: str | None) -> float:
    """Return the weight of a listed edge, as `checked_weight` does.

    If `rule` replaces the weights, a missing value, an invalid number or a quantity such as "5ms"
    is accepted too, and counts as 1. A word is always an error.
    """
    try:
        return checked_weight(location, given)
    except ValueError as error:
        text = "" if given is None else str(given)
        if text and parse_number(text) is None and not _QUANTITY.fullmatch(text):
            raise
        if replaces_weights(rule):
            return 1.0
        raise ValueError(f"{error}. {LINKS_HINT}") from None


def mixing_round(graph: FileGraph, rule: str | None, is_one_of_many: bool) -> Round:
    """Return the round for a file's graph, with weights that are kept, completed or replaced.

    `is_one_of_many` says that the file has several rounds. Numbers that are all 1 can then be real
    weights, as in a round where every rank keeps its value.
    """
    size, shortfall = graph.size, graph.shortfall()
    if rule == "given" or (rule is None and is_one_of_many and not shortfall.any()):
        return Round(size, graph.edges())
    if rule is not None or not graph.has_weights:
        links = {(u, v) for u, v, weight in graph.edges() if u != v and weight}
        default = "uniform" if one_way_link(links) else "metropolis"
        return weighted_round(size, links, rule or default)
    row_error = abs(shortfall).max()
    column_error = abs(1 - np.bincount(graph.senders, graph.numbers, size)).max()
    has_diagonal, is_rounded = graph.has_self_weights(), row_error <= _ROUNDING_TOLERANCE
    # Keep the weights if the rows sum to 1, or if the columns do, as for push-sum.
    columns_fit = column_error <= 1e-6 and not is_rounded
    if row_error < 1e-12 or columns_fit or (column_error < 1e-9 and has_diagonal):
        return Round(size, graph.edges())
    # If the file has rounded its weights or left out the diagonal, the self weights make up for it.
    is_loop = graph.senders == graph.receivers
    self_weights = np.bincount(graph.receivers[is_loop], graph.numbers[is_loop], size)
    if (self_weights + shortfall).min() > -1e-12 and (is_rounded or not has_diagonal):
        loops = [(r, r, rest) for r, rest in enumerate(shortfall.tolist()) if abs(rest) > 1e-12]
        return Round(size, [*graph.edges(), *loops])
    if is_rounded:  # A self weight would become negative, so scale each row instead.
        return Round(size, ((u, v, weight / (1 - shortfall[v])) for u, v, weight in graph.edges()))
    rank = int(abs(shortfall).argmax())
    node = f"node {graph.labels[rank]}" if graph.labels else f"rank {rank}"
    location = f"line {graph.row_lines[rank]}" if graph.row_lines else node
    raise ValueError(
        f"{location}: the weights that it takes sum to {1 - shortfall[rank]:g}, not 1. {LINKS_HINT}"
    )
