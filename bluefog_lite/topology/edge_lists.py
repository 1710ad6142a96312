"""Makes a graph of the rows of an edge list: two nodes, and perhaps a weight."""

import re
from collections import Counter

from bluefog_lite.topology.file_graph import (
    USE_THE_LINKS,
    FileGraph,
    check_node_count,
    edge_weight,
    number_nodes,
    replaces_weights,
)
from bluefog_lite.topology.tables import (
    Row,
    is_measurement,
    number,
    whole,
)

_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")  # among plain numbers, 1,000 may not mean 1


def read_edge_list(rows: list[Row], columns: list[int] | None, rule: str | None) -> FileGraph:
    first, has_header = rows[0], bool(columns) or _has_a_header(rows)
    columns = columns or ([0, 1] if ends_in_measurements(rows) else None)
    body = rows[1:] if has_header else rows
    columns = _checked_columns(first, body, columns, rule)
    uses = Counter(row.cells[column] for row in body for column in columns[:2])
    check_node_count(len(uses))
    _check_nodes(body, columns, uses)
    rank, labels = number_nodes(set(uses))
    seen: dict[tuple[int, int], tuple[int, float]] = {}
    weights: dict[str, float] = {}
    for line, cells in body:
        link = rank[cells[columns[0]]], rank[cells[columns[1]]]
        if (cell := cells[columns[2]] if columns[2:] else "1") not in weights:
            weight = edge_weight(f"line {line}", cell, rule)
            weights[cell] = float(weight != 0) if replaces_weights(rule) else weight
        if seen.setdefault(link, (line, weights[cell]))[1] != weights[cell]:
            raise ValueError(
                f"line {line} repeats the edge of line {seen[link][0]}, with another weight. "
                f"{USE_THE_LINKS}"
            )
    edges = [(*link, weight) for link, (_, weight) in seen.items()]
    graph = FileGraph.from_edges(len(labels), edges, labels)
    if not has_header and len(rows) > 2:
        _check_first_line(rows, uses, graph)
    return graph


def _checked_columns(
    first: Row, body: list[Row], columns: list[int] | None, rule: str | None
) -> list[int]:
    """Return the columns of the sender, the receiver and any weight. Every row must have them."""
    width = len(first.cells)
    if not body:
        raise ValueError("it has a header, but no edges")
    if columns is None and width not in (2, 3):
        raise ValueError(
            f"line {first.line} has {width} cells: an edge has 2 or 3, and a matrix is square"
        )
    columns = columns or list(range(width))
    if rule == "given" and len(columns) == 2:  # the caller says that a measurement is the weight
        measured = [i for i, cell in enumerate(first.cells) if is_measurement(cell)]
        columns = [*columns, *(i for i in measured if i not in columns)]
    if len(columns) > 3:
        if not replaces_weights(rule):
            names = [first.cells[column] for column in columns[2:]]
            raise ValueError(
                f"which of the columns {names} is the weight? Name it 'weight'. {USE_THE_LINKS}"
            )
        columns = columns[:2]
    last = max(columns)
    for row in body:
        if not last < len(row.cells) <= width:
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells, where others have {width}"
            )
    return columns


def _check_nodes(body: list[Row], columns: list[int], uses: Counter[str]) -> None:
    """Nodes are whole numbers or names. A name among mostly numbers is a typing error."""
    names = {cell for cell in uses if whole(cell) is None}
    is_numbered = 2 * sum(uses[name] for name in names) <= uses.total()
    faulty = {name for name in names if is_numbered or not name or number(name) is not None}
    for line, cells in body if faulty else ():
        for column in columns[:2]:
            if cells[column] in faulty:
                raise ValueError(f"line {line}: {cells[column]!r} is not a node's number")
    grouped = set(filter(_THOUSANDS.fullmatch, uses))
    for column in columns[:2] if grouped else ():
        if any(row.cells[column].isdecimal() for row in body):
            for line, cells in (row for row in body if row.cells[column] in grouped):
                raise ValueError(f"line {line}: write {cells[column]!r} without a separator")


def _check_first_line(rows: list[Row], uses: Counter[str], graph: FileGraph) -> None:
    """Refuse a title, or the counts of the nodes and the edges, that would pass for an edge."""
    ends = rows[0].cells[:2]
    own = {cell for cell in ends if uses[cell] == ends.count(cell)}
    if own == set(ends):
        raise ValueError(
            f"the nodes of line {rows[0].line} are in no other edge. If that is a title or a "
            "header, begin it with #"
        )
    counts = [graph.size - len(own), len(rows) - 1]
    if own and has_gaps(graph) and list(map(whole, ends)) == counts:
        raise ValueError(
            f"line {rows[0].line} can be an edge, or the numbers of nodes and edges. If it is "
            "those, begin it with #; if it is an edge, put a header 'source target' above it"
        )


def _has_a_header(rows: list[Row]) -> bool:
    """It has words above numbers."""
    has_words = all(number(cell) is None for cell in rows[0].cells)
    return has_words and len(rows) > 1 and any(number(cell) is not None for cell in rows[1].cells)


def ends_in_measurements(rows: list[Row]) -> bool:
    """Return True for a header such as 'site, peer, delay, capacity'."""
    ends, others = rows[0].cells[:2], rows[0].cells[2:]
    is_measured = bool(others) and all(map(is_measurement, others))
    are_nodes = all(
        end.lower() not in ("", "id", "type") and not is_measurement(end) for end in ends
    )
    return is_measured and are_nodes and _has_a_header(rows)


def has_gaps(graph: FileGraph) -> bool:
    """Return True if the nodes are numbers that do not count up from 0 or 1."""
    if not all(map(str.isdecimal, graph.labels)):
        return False
    first, last = int(graph.labels[0]), int(graph.labels[-1])
    return first > 1 or last - first >= graph.size
