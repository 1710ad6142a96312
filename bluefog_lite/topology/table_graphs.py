"""Reads a text table, such as a CSV file, as a graph: either an edge list or a matrix.

`table_cells` has split the text into cells. This module decides which of the two kinds the table
is, and whether its edges are directed. If a table is ambiguous, it raises a ValueError that tells
the user how to settle the question. Messages call the file "it", because `load` adds the path.
"""

import re
from collections import Counter
from itertools import product

import numpy as np

from bluefog_lite.topology.file_graph import (
    LINKS_HINT,
    FileGraph,
    check_node_count,
    checked_weight,
    edge_weight,
    number_nodes,
    replaces_weights,
)
from bluefog_lite.topology.table_cells import (
    Matrix,
    Row,
    edge_columns,
    is_measurement,
    is_missing,
    labelled_matrix,
    parse_number,
    parse_table,
    parse_whole,
)

_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")


def read_table(text: str, kind: str | None, rule: str | None, directed: bool | None) -> FileGraph:
    """Return the graph of a text table.

    Args:
        text: The content of the file.
        kind: "edges" if the file's suffix says so, or None to guess. A comment `# matrix` or
            `# edges` in the file overrides it.
        rule: The `weights` argument of `load`.
        directed: The `directed` argument of `load`. If it is None, the file decides.
    """
    rows, counts, comments, whole = parse_table(text)
    kind = next((each for each in ("matrix", "edges") if each in comments), kind)
    nodes = parse_whole(counts[0].cells[0]) if counts else None
    # A table that is too small for the matrix of the stated nodes must be an edge list.
    if kind is None and nodes and min(len(rows), len(rows[-1].cells)) < nodes:
        kind = "edges" if len(rows[-1].cells) <= 3 else None
    try:
        graph = _read_rows(rows, kind, rule)
    except ValueError as error:
        matrix = labelled_matrix(whole) if kind != "edges" else None
        if matrix is None or not any(is_missing(cell) for *_, cell in matrix.cells):
            raise
        if not replaces_weights(rule):
            line, row, column, _ = next(each for each in matrix.cells if is_missing(each[3]))
            problem = f"line {line}: the entry for {row} and {column} is empty"
            raise ValueError(f"{problem}. {LINKS_HINT}") from error
        graph = _links_of_matrix(matrix, rule)
        return graph if directed else graph.undirected(rule)
    if nodes not in (None, graph.size):
        raise ValueError(
            f"line {counts[0].line} says that there are {nodes} nodes, but {graph.size} follow. "
            "List a node that has no links as an edge to itself"
        )
    # One of the rows may be a header.
    if len(counts) > 1 and parse_whole(counts[1].cells[0]) not in (len(rows), len(rows) - 1):
        raise ValueError(
            f"line {counts[1].line} says that there are {counts[1].cells[0]} edges, "
            f"but {len(rows)} lines follow"
        )
    if directed is None and _is_undirected(graph, text.lower(), has_count=bool(counts)):
        return graph.undirected(rule)
    return graph


def _is_undirected(graph: FileGraph, text: str, has_count: bool) -> bool:
    """Return True if the file means each edge to go both ways.

    The word "directed" or "undirected" in `text` decides. Without one, edges are directed, unless
    that leaves nodes unreachable which undirected edges would reach. The user must then choose.
    """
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
    if has_count and not links.multiply(links.T).nnz:  # Files with counts list each link once.
        return True
    if connected_components(links, connection="weak")[0] > 1:
        return False
    raise ValueError(
        "an edge goes from its first node to its second, and so some nodes never reach others. "
        "If the edges go both ways, add a first line '# undirected'; if not, '# directed'. "
        "topology.load(path, directed=False or True), --undirected and --directed do the same"
    )


def _read_rows(rows: list[Row], kind: str | None, rule: str | None) -> FileGraph:
    """Read rows as an edge list or as a matrix. If `kind` is None, find out which they are.

    A header or a wide square shape settles the question. Otherwise, both readings are tried.
    """
    columns = edge_columns(rows[0].cells, rows[1:])
    if kind == "edges" or (kind is None and (columns or _has_measurement_header(rows))):
        return _read_edge_list(rows, columns, rule)
    width = max(len(row.cells) for row in rows[-3:])
    median_width = sorted(len(row.cells) for row in rows)[len(rows) // 2]
    if kind == "matrix" or (min(width, median_width) > 3 and len(rows) <= 2 * width):
        return _read_matrix(rows)
    try:
        matrix = _read_matrix(rows)
    except ValueError:
        is_small_square = abs(len(rows) - width) <= 1 and len(rows) <= 4
        if is_small_square and any(_is_fraction(cell) for row in rows for cell in row.cells[:2]):
            raise  # A fraction cannot be a node, so this is a matrix with an error.
        return _read_edge_list(rows, None, rule)
    try:
        edges = _read_edge_list(rows, None, None)
    except ValueError:
        return matrix
    return _choose_reading(rows, matrix, edges, rule)


def _choose_reading(
    rows: list[Row], matrix: FileGraph, edges: FileGraph, rule: str | None
) -> FileGraph:
    """Choose between the two valid readings of a tiny table, or raise an error that asks the user.

    A matrix is plausible if it has only 0 and 1 or its rows sum to 1, or if it looks like a table
    of distances. An edge list is plausible if its nodes are numbered without gaps.
    """
    cells = {(u, v): weight for u, v, weight in matrix.edges()}
    is_symmetric = all(cells.get((v, u)) == weight for (u, v), weight in cells.items())
    is_like_distances = is_symmetric or not matrix.has_self_weights()
    has_bad_sums = matrix.has_weights and abs(matrix.shortfall()).max() > 0.02
    if _has_gaps(edges):
        # Two rows such as "1 2" and "2 5" are symmetric only because they form a path.
        is_path = len(rows[-1].cells) == 2 and edges.size > matrix.size
        is_path = is_path and matrix.has_self_weights()
        if rule == "given" or not has_bad_sums or (is_like_distances and not is_path):
            return matrix
        if rule is None:  # As a matrix, the table would be rejected for its sums.
            return edges
    elif has_bad_sums and not (is_like_distances and matrix.size == len(rows)):
        return edges
    elif not all(cell.isdecimal() for row in rows for cell in row.cells[:2]):
        return matrix
    raise ValueError(
        f"lines {rows[0].line} to {rows[-1].line} can be a matrix or an edge list. "
        "Say which in a first line: '# matrix' or '# edges'"
    )


def _is_fraction(cell: str) -> bool:
    return parse_number(cell) is not None and parse_whole(cell) is None


def _read_matrix(rows: list[Row]) -> FileGraph:
    """Read rows as a square matrix, which may have a header and a first column of labels."""
    header, body = (rows[0].cells, rows[1:]) if _has_matrix_header(rows) else ([], rows)
    size, labels = len(body), [row.cells[0] for row in body]
    is_wider = 2 * sum(len(row.cells) == size + 1 for row in body) > size
    are_words = all(parse_number(label) is None for label in labels)
    label_columns = 1 if are_words or (is_wider and _are_indices(labels)) else 0
    for row in body:
        if (entries := len(row.cells) - label_columns) != size:
            raise ValueError(
                f"line {row.line} has {entries} entries, but the matrix has {size} rows"
            )
    if not size:
        raise ValueError("it has a header, but no rows")
    senders = np.arange(size)
    if label_columns and sorted(header[-size:]) == sorted(labels) and len(set(labels)) == size:
        # The columns may be in a different order than the rows.
        senders = np.array([labels.index(label) for label in header[-size:]])
    matrix = np.zeros((size, size))
    weights: dict[str, float] = {}  # Most cells repeat, so each distinct text is parsed once.
    for receiver, row in enumerate(body):
        cells = row.cells[label_columns:]
        if not all(map(weights.__contains__, cells)):
            for column, cell in enumerate(cells, label_columns + 1):
                if cell not in weights:
                    weights[cell] = checked_weight(f"line {row.line}, column {column}", cell)
        matrix[receiver, senders] = list(map(weights.__getitem__, cells))
    graph = FileGraph.from_matrix(matrix)
    graph.row_lines = [row.line for row in body]
    if label_columns or len(header) >= size:
        graph.labels = labels if label_columns else header[-size:]
    return graph


def _links_of_matrix(matrix: Matrix, rule: str | None) -> FileGraph:
    """Read a matrix of measurements, whose empty cells are no links."""
    rank, labels = number_nodes({node for _, u, v, _ in matrix.cells for node in (u, v)})
    edges = [
        (rank[column], rank[row], 1.0)
        for line, row, column, cell in matrix.cells
        if not is_missing(cell) and edge_weight(f"line {line}", cell, rule)
    ]
    return FileGraph.from_edges(len(labels), edges, labels)


def _has_matrix_header(rows: list[Row]) -> bool:
    """Return True if the first row names the columns: with words, or by numbering them."""
    first, width = rows[0].cells, len(rows[-1].cells)
    if all(parse_number(cell) is None for cell in first[1:] or first):
        return True
    # A row such as "0 1" could also be data, so the shape of the table must point to a header.
    has_corner = parse_number(first[0]) is None and len(rows) == len(first) == width
    is_numbered = _are_indices(first) or _are_indices(first[1:])
    return is_numbered and (has_corner or len(rows) > width or len(first) < width)


def _are_indices(cells: list[str]) -> bool:
    """Return True if the cells are the consecutive numbers from 0 or from 1, in any order."""
    distinct = set(cells)
    return any(distinct == set(map(str, range(i, i + len(cells)))) for i in (0, 1))


def _read_edge_list(rows: list[Row], columns: list[int] | None, rule: str | None) -> FileGraph:
    """Read rows that each hold a sender, a receiver and perhaps a weight.

    `columns` is the result of `edge_columns` for the first row, or None to take the columns in
    order.
    """
    first, has_header = rows[0], bool(columns) or _has_edge_header(rows)
    columns = columns or ([0, 1] if _has_measurement_header(rows) else None)
    body = rows[1:] if has_header else rows
    columns = _checked_columns(first, body, columns, rule)
    uses = Counter(row.cells[column] for row in body for column in columns[:2])
    check_node_count(len(uses))
    _check_nodes(body, columns, uses)
    rank, labels = number_nodes(set(uses))
    seen: dict[tuple[int, int], tuple[int, float]] = {}  # The line and the weight of each link.
    weights: dict[str, float] = {}  # Most cells repeat, so each distinct text is parsed once.
    for line, cells in body:
        link = rank[cells[columns[0]]], rank[cells[columns[1]]]
        cell = cells[columns[2]] if len(columns) > 2 else "1"
        if cell not in weights:
            weight = edge_weight(f"line {line}", cell, rule)
            weights[cell] = float(weight != 0) if replaces_weights(rule) else weight
        if seen.setdefault(link, (line, weights[cell]))[1] != weights[cell]:
            raise ValueError(
                f"line {line} repeats the edge of line {seen[link][0]}, with another weight. "
                f"{LINKS_HINT}"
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
    if rule == "given" and len(columns) == 2:  # Then even a measurement counts as the weight.
        measured = [i for i, cell in enumerate(first.cells) if is_measurement(cell)]
        columns = [*columns, *(i for i in measured if i not in columns)]
    if len(columns) > 3:
        if not replaces_weights(rule):
            names = [first.cells[column] for column in columns[2:]]
            raise ValueError(
                f"which of the columns {names} is the weight? Name it 'weight'. {LINKS_HINT}"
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
    """Reject cells that cannot be nodes. `uses` counts how often each cell appears as a node.

    A node is a whole number or a name, but a name among mostly numbers is taken for a typing error.
    Among plain numbers, "1,000" is rejected too, because it could mean 1 or 1000.
    """
    names = {cell for cell in uses if parse_whole(cell) is None}
    is_numbered = 2 * sum(uses[name] for name in names) <= uses.total()
    invalid = {name for name in names if is_numbered or not name or parse_number(name) is not None}
    if invalid:
        for (line, cells), column in product(body, columns[:2]):
            if cells[column] in invalid:
                raise ValueError(f"line {line}: {cells[column]!r} is not a node's number")
    ambiguous = set(filter(_THOUSANDS.fullmatch, uses))
    for column in columns[:2]:
        if ambiguous and any(row.cells[column].isdecimal() for row in body):
            for line, cells in body:
                if cells[column] in ambiguous:
                    raise ValueError(f"line {line}: write {cells[column]!r} without a separator")


def _check_first_line(rows: list[Row], uses: Counter[str], graph: FileGraph) -> None:
    """Reject a first line that was read as an edge, but may be a title or a pair of counts."""
    ends = rows[0].cells[:2]
    only_here = {cell for cell in ends if uses[cell] == ends.count(cell)}
    if only_here == set(ends):
        raise ValueError(
            f"the nodes of line {rows[0].line} are in no other edge. If that is a title or a "
            "header, begin it with #"
        )
    counts = [graph.size - len(only_here), len(rows) - 1]
    if only_here and _has_gaps(graph) and list(map(parse_whole, ends)) == counts:
        raise ValueError(
            f"line {rows[0].line} can be an edge, or the numbers of nodes and edges. If it is "
            "those, begin it with #; if it is an edge, put a header 'source target' above it"
        )


def _has_edge_header(rows: list[Row]) -> bool:
    """Return True if the first row has only words, and the second row has a number."""
    has_words = all(parse_number(cell) is None for cell in rows[0].cells)
    return (
        has_words
        and len(rows) > 1
        and any(parse_number(cell) is not None for cell in rows[1].cells)
    )


def _has_measurement_header(rows: list[Row]) -> bool:
    """Return True for a header such as 'site, peer, delay, capacity'."""
    ends, others = rows[0].cells[:2], rows[0].cells[2:]
    is_measured = bool(others) and all(map(is_measurement, others))
    are_nodes = all(
        end.lower() not in ("", "id", "type") and not is_measurement(end) for end in ends
    )
    return is_measured and are_nodes and _has_edge_header(rows)


def _has_gaps(graph: FileGraph) -> bool:
    """Return True if the nodes are numbers that do not count up from 0 or 1."""
    if not all(map(str.isdecimal, graph.labels)):
        return False
    first, last = int(graph.labels[0]), int(graph.labels[-1])
    return first > 1 or last - first >= graph.size
