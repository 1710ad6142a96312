"""Makes edges of a table: an edge list, or a matrix."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from bluefog_lite.topology.schedule import Edge
from bluefog_lite.topology.tables import Row, named_columns, number

MOST_NODES = 100_000


@dataclass
class Found:
    """What a file says, before any weights are filled in."""

    size: int
    edges: list[Edge]
    has_weights: bool
    is_matrix: bool = False
    places: dict[int, str] = field(default_factory=dict)  # where a rank's row is, for messages


def checked_weight(place: str, given: object) -> float:
    weight = number(str(given))
    if weight is None:
        raise ValueError(f"{place}: {given!r} is not a number" if given else f"{place} is empty")
    if not 0 <= weight < math.inf:
        fault = "negative" if weight < 0 else "not finite"
        raise ValueError(f"{place}: the weight {given} is {fault}")
    return weight


def number_nodes(labels: Iterable[str], are_declared: bool = False) -> dict[str, int]:
    """Numbers may count from 0 or from 1. Names are sorted, with node2 before node10."""
    distinct = set(labels)
    if len(distinct) > MOST_NODES:
        raise ValueError(f"it has more than {MOST_NODES:,} nodes")
    values = {label: value for label in distinct if (value := _whole(label)) is not None}
    if len(values) < len(distinct) or are_declared:
        order = sorted(distinct, key=lambda s: [p.zfill(20) for p in re.split(r"(\d+)", s)])
        return {label: rank for rank, label in enumerate(order)}
    present = set(values.values())
    first = 0 if 0 in present else 1
    if missing := set(range(first, first + len(present))) - present:
        raise ValueError(f"the nodes go up to {max(present)}, but {min(missing)} is in no edge")
    return {label: value - first for label, value in values.items()}


def from_rows(rows: list[Row], kind: str | None) -> Found:
    """Only a table of two or three columns can be either kind."""
    columns = named_columns(rows[0].cells, rows[1:])
    if kind == "edges" or (kind is None and columns):
        return _edge_list(rows, columns)
    width = max(len(row.cells) for row in rows[-3:])
    usual = sorted(len(row.cells) for row in rows)[len(rows) // 2]
    if kind == "matrix" or (min(width, usual) > 3 and len(rows) <= 2 * width):
        return _matrix(rows)
    try:
        matrix = _matrix(rows)
    except ValueError:
        is_squarish = abs(len(rows) - width) <= 1 and len(rows) <= 4
        if is_squarish and any(_is_fraction(cell) for row in rows for cell in row.cells[:2]):
            raise
        return _edge_list(rows, None)
    try:
        edges = _edge_list(rows, None)
    except ValueError:
        return matrix
    sums = [sum(w for _, v, w in matrix.edges if v == rank) for rank in range(matrix.size)]
    cells = {(u, v): weight for u, v, weight in matrix.edges}
    is_regular = all(cells.get((v, u)) == w for (u, v), w in cells.items()) or all(
        u != v for u, v in cells
    )
    is_regular = is_regular and matrix.size == len(rows)
    if matrix.has_weights and not is_regular and any(abs(total - 1) > 0.02 for total in sums):
        return edges
    if not all(cell.isdecimal() for row in rows for cell in row.cells[:2]):
        return matrix
    raise ValueError(
        f"lines {rows[0].line} to {rows[-1].line} can be a matrix or an edge list. "
        "Say which in a first line: '# matrix' or '# edges'"
    )


def _whole(cell: str) -> int | None:
    value = number(cell)
    return int(value) if value is not None and value >= 0 and value.is_integer() else None


def _is_fraction(cell: str) -> bool:
    return number(cell) is not None and _whole(cell) is None


def _edge_list(rows: list[Row], columns: list[int] | None) -> Found:
    width = len(rows[0].cells)
    if columns or _has_a_header(rows):
        rows = rows[1:]
    elif len(rows) > 2 and not set(rows[0].cells[:2]) & {c for r in rows[1:] for c in r.cells[:2]}:
        raise ValueError(
            f"the nodes of line {rows[0].line} are in no other edge. If that is a title or a "
            "header, begin it with #"
        )
    if not rows:
        raise ValueError("it has a header, but no edges")
    if columns is None and width not in (2, 3):
        raise ValueError(
            f"line {rows[0].line} has {width} cells: an edge has 2 or 3, and a matrix is square"
        )
    columns = columns or list(range(width))
    for row in rows:
        if not max(columns) < len(row.cells) <= width:
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells, where others have {width}"
            )
    ends = [(row.line, row.cells[column]) for row in rows for column in columns[:2]]
    numbered = sum(_whole(label) is not None for _, label in ends)
    for line, label in ends:
        if _whole(label) is None and (
            not label or number(label) is not None or 2 * numbered >= len(ends)
        ):
            raise ValueError(f"line {line}: {label!r} is not a node's number")
    rank, seen = (
        number_nodes(label for _, label in ends),
        dict[tuple[int, int], tuple[int, float]](),
    )
    for line, cells in rows:
        link = rank[cells[columns[0]]], rank[cells[columns[1]]]
        weight = checked_weight(f"line {line}", cells[columns[2]]) if columns[2:] else 1.0
        if seen.setdefault(link, (line, weight))[1] != weight:
            raise ValueError(
                f"line {line} repeats the edge of line {seen[link][0]}, with another weight"
            )
    edges = [(*link, weight) for link, (_, weight) in seen.items()]
    return Found(1 + max(rank.values()), edges, len(columns) > 2 and are_weights(edges))


def _has_a_header(rows: list[Row]) -> bool:
    """It has words above numbers."""
    has_words = all(number(cell) is None for cell in rows[0].cells)
    return has_words and len(rows) > 1 and any(number(cell) is not None for cell in rows[1].cells)


def are_weights(edges: list[Edge]) -> bool:
    """Or only marks of links."""
    return any(weight not in (0, 1) for _, _, weight in edges)


def _matrix(rows: list[Row]) -> Found:
    """Row i holds the weights that rank i gives."""
    first = rows[0].cells
    is_count = _counts(first) or _counts(first[1:])
    is_worded = all(number(cell) is None for cell in first[1:] or first)
    is_cornered = number(first[0]) is None and len(rows) == len(first) == len(rows[-1].cells)
    has_header = is_worded or (
        is_count
        and (is_cornered or len(rows) > len(rows[-1].cells) or len(first) < len(rows[-1].cells))
    )
    header, body = (first, rows[1:]) if has_header else ([], rows)
    size, labels = len(body), [row.cells[0] for row in body]
    is_wider = 2 * sum(len(row.cells) == size + 1 for row in body) > size
    skip = int((is_wider and _counts(labels)) or all(number(label) is None for label in labels))
    for row in body:
        if len(row.cells) != size + skip:
            raise ValueError(
                f"line {row.line} has {len(row.cells) - skip} entries, "
                f"but the matrix has {size} rows"
            )
    if not size:
        raise ValueError("it has a header, but no rows")
    senders = list(range(size))
    if skip and sorted(header[-size:]) == sorted(labels) and len(set(labels)) == size:
        senders = [labels.index(label) for label in header[-size:]]
    edges = [
        (sender, receiver, weight)
        for receiver, row in enumerate(body)
        for column, (sender, cell) in enumerate(zip(senders, row.cells[skip:], strict=True))
        if cell != "0"
        and (weight := checked_weight(f"line {row.line}, column {column + skip + 1}", cell))
    ]
    places = {rank: f"line {row.line}" for rank, row in enumerate(body)}
    return Found(size, edges, are_weights(edges), True, places)


def _counts(cells: list[str]) -> bool:
    """Whether they number some nodes, in any order."""
    return any(set(cells) == set(map(str, range(at, at + len(cells)))) for at in (0, 1))
