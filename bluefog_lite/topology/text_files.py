"""Makes a graph of a text table, which is either an edge list or a matrix."""

import re

import numpy as np

from bluefog_lite.topology.edge_lists import ends_in_measurements, has_gaps, read_edge_list
from bluefog_lite.topology.file_graph import (
    FileGraph,
    checked_weight,
)
from bluefog_lite.topology.tables import (
    Row,
    named_columns,
    number,
    read_rows,
    whole,
)


def read_table(text: str, kind: str | None, rule: str | None, directed: bool | None) -> FileGraph:
    """Read a table as the `kind` that its suffix suggests, unless a comment says otherwise."""
    rows, counts, comments = read_rows(text)
    kind = next((each for each in ("matrix", "edges") if each in comments), kind)
    nodes = whole(counts[0].cells[0]) if counts else None
    if kind is None and nodes and min(len(rows), len(rows[-1].cells)) < nodes:
        kind = "edges" if len(rows[-1].cells) <= 3 else None
    graph = _from_rows(rows, kind, rule)
    if nodes not in (None, graph.size):
        raise ValueError(
            f"line {counts[0].line} says that there are {nodes} nodes, but {graph.size} follow. "
            "List a node that has no links as an edge to itself"
        )
    if counts[1:] and whole(counts[1].cells[0]) not in (len(rows), len(rows) - 1):  # or a header
        raise ValueError(
            f"line {counts[1].line} says that there are {counts[1].cells[0]} edges, "
            f"but {len(rows)} lines follow"
        )
    if directed is None and _is_undirected(graph, text.lower(), has_count=bool(counts)):
        return graph.both_ways(rule)
    return graph


def _is_undirected(graph: FileGraph, text: str, has_count: bool) -> bool:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    words = set(re.findall(r"(?<![a-z])(?:un)?directed", text)) if "directed" in text else set()
    if len(words) > 1:
        raise ValueError(
            "it says both 'directed' and 'undirected'. Settle it with "
            "topology.load(path, directed=True or False), or --directed or --undirected"
        )
    if words or graph.row_lines:
        return "undirected" in words
    is_link = graph.senders != graph.receivers
    ends = graph.senders[is_link], graph.receivers[is_link]
    links = coo_array((np.ones(len(ends[0])), ends), shape=(graph.size, graph.size)).tocsr()
    if connected_components(links, connection="strong")[0] == 1:
        return False
    if has_count and not links.multiply(links.T).nnz:  # this layout lists each link once
        return True
    if connected_components(links, connection="weak")[0] > 1:
        return False
    raise ValueError(
        "an edge goes from its first node to its second, and so some nodes never reach others. "
        "If the edges go both ways, add a first line '# undirected'; if not, '# directed'. "
        "topology.load(path, directed=False or True), --undirected and --directed do the same"
    )


def _from_rows(rows: list[Row], kind: str | None, rule: str | None) -> FileGraph:
    """Only a table of two or three columns can be either kind."""
    columns = named_columns(rows[0].cells, rows[1:])
    if kind == "edges" or (kind is None and (columns or ends_in_measurements(rows))):
        return read_edge_list(rows, columns, rule)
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
        return read_edge_list(rows, None, rule)
    try:
        edges = read_edge_list(rows, None, None)
    except ValueError:
        return matrix
    return _likelier(rows, matrix, edges, rule)


def _likelier(rows: list[Row], matrix: FileGraph, edges: FileGraph, rule: str | None) -> FileGraph:
    """Choose between the two readings of a tiny table, or ask."""
    cells = {(u, v): weight for u, v, weight in matrix.edges()}
    is_symmetric = all(cells.get((v, u)) == weight for (u, v), weight in cells.items())
    is_regular = is_symmetric or not matrix.has_own_weights()
    is_no_mixing = matrix.has_weights and abs(matrix.lack()).max() > 0.02
    if has_gaps(edges):  # any whole numbers are node ids with gaps, so this reading says little
        is_path = len(rows[-1].cells) == 2 and edges.size > matrix.size and matrix.has_own_weights()
        if rule == "given" or not is_no_mixing or (is_regular and not is_path):
            return matrix
        if rule is None:  # as a matrix, it could only be refused
            return edges
    elif is_no_mixing and not (is_regular and matrix.size == len(rows)):
        return edges
    elif not all(cell.isdecimal() for row in rows for cell in row.cells[:2]):
        return matrix
    raise ValueError(
        f"lines {rows[0].line} to {rows[-1].line} can be a matrix or an edge list. "
        "Say which in a first line: '# matrix' or '# edges'"
    )


def _is_fraction(cell: str) -> bool:
    return number(cell) is not None and whole(cell) is None


def _matrix(rows: list[Row]) -> FileGraph:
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
    senders = np.arange(size)
    if skip and sorted(header[-size:]) == sorted(labels) and len(set(labels)) == size:
        senders = np.array([labels.index(label) for label in header[-size:]])
    matrix, weights = np.zeros((size, size)), dict[str, float]()
    for receiver, row in enumerate(body):
        cells = row.cells[skip:]
        for column, cell in (
            enumerate(cells, skip + 1) if not all(map(weights.__contains__, cells)) else ()
        ):
            if cell not in weights:
                weights[cell] = checked_weight(f"line {row.line}, column {column}", cell)
        matrix[receiver, senders] = list(map(weights.__getitem__, cells))
    graph = FileGraph.from_matrix(matrix)
    graph.row_lines = [row.line for row in body]
    graph.labels = labels if skip else header[-size:] if len(header) >= size else ()
    return graph


def _counts(cells: list[str]) -> bool:
    """Whether they number some nodes, in any order."""
    distinct = set(cells)
    return any(distinct == set(map(str, range(at, at + len(cells)))) for at in (0, 1))
