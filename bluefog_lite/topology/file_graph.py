"""The graph that a file describes, and how its nodes become ranks and its numbers become weights.

Every reader returns a `FileGraph`, so these rules are the same for all formats. A reader's `rule`
is the `weights` argument of `load`.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bluefog_lite.topology.families import MOST_EDGES
from bluefog_lite.topology.schedule import Edge, Round
from bluefog_lite.topology.tables import number, whole
from bluefog_lite.topology.weight_rules import one_way_link, weighted_round

MOST_NODES = 100_000
_ROUNDED_BY = 0.03  # what weights with two decimals may leave of a row's sum
_QUANTITY = re.compile(r"\d[\d.,]*+ ?[a-zµ/]+", re.IGNORECASE)  # such as 5ms or 10 Gbit/s
USE_THE_LINKS = (
    "If the numbers are delays, distances or capacities, use only the links: "
    "topology.load(path, weights='metropolis'), or --weights metropolis. "
    "For one-way links, take 'uniform'"
)


@dataclass
class FileGraph:
    """What a file says, before any weights are filled in."""

    size: int
    senders: NDArray[np.int64]
    receivers: NDArray[np.int64]
    numbers: NDArray[np.float64]
    has_weights: bool  # False if the numbers are only 0 and 1, which mark the links
    labels: Sequence[str] = ()
    row_lines: Sequence[int] = ()  # the line of each rank's row, if the file is a text matrix

    @classmethod
    def from_edges(cls, size: int, edges: Sequence[Edge], labels: Sequence[str] = ()) -> Self:
        has_weights = any(weight not in (0, 1) for _, _, weight in edges)
        return cls(size, *Round(size, edges).arrays(), has_weights, labels)

    @classmethod
    def from_matrix(cls, matrix: NDArray[Any]) -> Self:
        if np.count_nonzero(matrix) > MOST_EDGES:
            raise ValueError(f"it has more than {MOST_EDGES:,} links")
        receivers, senders = np.nonzero(matrix)
        numbers = matrix[receivers, senders].astype(float, copy=False)
        return cls(len(matrix), senders, receivers, numbers, bool((numbers != 1).any()))

    def edges(self) -> list[Edge]:
        columns = self.senders.tolist(), self.receivers.tolist(), self.numbers.tolist()
        return list(zip(*columns, strict=True))

    def both_ways(self, rule: str | None) -> Self:
        """Return this graph with the reverse of each edge added."""
        both = {(u, v): weight for u, v, weight in self.edges()}
        for (u, v), weight in list(both.items()):
            if both.setdefault((v, u), weight) != weight:
                if not replaces_weights(rule):
                    ends = [self.labels[end] if self.labels else end for end in (u, v)]
                    raise ValueError(
                        f"it is undirected, but {ends[0]}→{ends[1]} and {ends[1]}→{ends[0]} "
                        f"differ in weight. {USE_THE_LINKS}"
                    )
                both[u, v] = both[v, u] = 1.0
        return self.from_edges(self.size, [(*link, w) for link, w in both.items()], self.labels)

    def has_own_weights(self) -> bool:
        """Return True if any rank has a weight for itself."""
        return bool(self.numbers[self.senders == self.receivers].any())

    def lack(self) -> NDArray[Any]:
        """Return what each rank's weights lack of summing to 1."""
        return 1 - np.bincount(self.receivers, self.numbers, self.size)

    def leaves_out_own_weights(self) -> bool:
        """Return True if the numbers are weights only after each rank is given the rest of 1."""
        return self.has_weights and not self.has_own_weights() and self.lack().min() > _ROUNDED_BY


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise ValueError(f"it has more than {MOST_NODES:,} nodes")


def sorted_names(names: Iterable[str]) -> list[str]:
    """Compare runs of digits by value, and other runs by length and then as text."""
    # The name itself breaks the tie of a1 and a01, so that all processes find the same order.
    return sorted(names, key=lambda s: ([p.zfill(20) for p in re.split(r"(\d+)", s)], s))


def number_nodes(cells: set[str]) -> tuple[dict[str, int], list[str]]:
    """Return each cell's rank, and each rank's label. The cells 1 and 1.0 are the same node."""
    values = {cell: value for cell in cells if (value := whole(cell)) is not None}
    if len(values) < len(cells):
        names = sorted_names(cells)
        return {name: rank for rank, name in enumerate(names)}, names
    ranks = {value: rank for rank, value in enumerate(sorted(set(values.values())))}
    return {cell: ranks[value] for cell, value in values.items()}, list(map(str, ranks))


def replaces_weights(rule: str | None) -> bool:
    return rule not in (None, "given")


def checked_weight(place: str, given: object) -> float:
    weight = number(str(given))
    if weight is None:
        raise ValueError(f"{place}: {given!r} is not a number" if given else f"{place} is empty")
    if not 0 <= weight < math.inf:
        fault = "negative" if weight < 0 else "not finite"
        raise ValueError(f"{place}: the weight {given} is {fault}")
    return weight


def edge_weight(place: str, given: object, rule: str | None) -> float:
    """Check what a listed edge carries. If a rule replaces it, it need not be a valid weight."""
    try:
        return checked_weight(place, given)
    except ValueError as error:
        text = "" if given is None else str(given)
        if text and number(text) is None and not _QUANTITY.fullmatch(text):
            raise
        if replaces_weights(rule):
            return 1.0
        raise ValueError(f"{error}. {USE_THE_LINKS}") from None


def mixing_round(graph: FileGraph, rule: str | None, is_one_of_many: bool) -> Round:
    """Take the file's weights, complete them, or replace them."""
    size, lack = graph.size, graph.lack()
    if rule == "given" or (rule is None and is_one_of_many and not lack.any()):
        return Round(size, graph.edges())
    if rule is not None or not graph.has_weights:
        links = {(u, v) for u, v, weight in graph.edges() if u != v and weight}
        default = "uniform" if one_way_link(links) else "metropolis"
        return weighted_round(size, links, rule or default)
    column_error = abs(1 - np.bincount(graph.senders, graph.numbers, size)).max()
    has_diagonal, is_rounded = graph.has_own_weights(), abs(lack).max() <= _ROUNDED_BY
    if (
        abs(lack).max() < 1e-12
        or (column_error < 1e-9 and has_diagonal)
        or (column_error <= 1e-6 and not is_rounded)
    ):
        return Round(size, graph.edges())
    is_loop = graph.senders == graph.receivers
    own = np.bincount(graph.receivers[is_loop], graph.numbers[is_loop], size)
    if (own + lack).min() > -1e-12 and (is_rounded or not has_diagonal):
        rests = [(rank, rank, rest) for rank, rest in enumerate(lack.tolist()) if abs(rest) > 1e-12]
        return Round(size, [*graph.edges(), *rests])
    if is_rounded:
        return Round(size, ((u, v, weight / (1 - lack[v])) for u, v, weight in graph.edges()))
    rank = int(abs(lack).argmax())
    node = f"node {graph.labels[rank]}" if graph.labels else f"rank {rank}"
    raise ValueError(
        f"{f'line {graph.row_lines[rank]}' if graph.row_lines else node}: the weights that it "
        f"takes sum to {1 - lack[rank]:g}, not 1. {USE_THE_LINKS}"
    )
