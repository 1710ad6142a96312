"""Reads the links of a network from a table: a list with a header, or a matrix with labels.

`table_cells` has split the text into cells, and `link_figures` reads the numbers in them.
"""

import json
from collections.abc import Sequence
from itertools import compress

from bluefog_lite.topology.file_formats import reading_json
from bluefog_lite.topology.link_figures import (
    BANDWIDTH,
    LATENCY,
    FigureReader,
    Link,
    has_unit_of,
    is_called,
    name_in_caption,
    unit_hint,
)
from bluefog_lite.topology.table_cells import (
    Row,
    Table,
    edge_columns,
    end_columns,
    folded,
    is_measurement,
    is_missing,
    labelled_matrix,
    parse_number,
    similar_columns,
)

_HEADER = "'source,target,capacity (Mbit/s),delay (ms)'"
_NO_ENDS = ("", "id", "type", "date", "datetime")
COLUMNS_HINT = (
    "Choose them with load_network(path, source=..., target=..., bandwidth=..., latency=... or "
    "rtt=...), or with --source-column, --target-column, --bandwidth-column, --latency-column or "
    "--rtt-column"
)


def table_of_records(text: str) -> Table | None:
    """Return the table of a JSON list of objects, or of one object on each line. Or else None."""
    text = text.strip()
    is_lines = text.startswith("{") and text.partition("\n")[0].rstrip().endswith("}")
    if is_lines and "\n" in text and '"nodes"' not in text:
        text = f"[{','.join(line for line in text.splitlines() if line.strip())}]"
    if not (text.startswith("[") and text[1:].lstrip().startswith("{")):
        return None
    with reading_json(text):
        records = json.loads(text)
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("a JSON list of links must hold only objects")
    names = list({name: None for record in records for name in record})
    rows = [
        Row(line, [str(record.get(name, "")) for name in names])
        for line, record in enumerate(records, 1)
    ]
    return Table([Row(1, names), *rows], [], set(), [])


def links_of(table: Table, ends: Sequence[str | None], reader: FigureReader) -> list[Link]:
    """Return a link for each row of a list, or for each cell of a matrix.

    `ends` holds the names that the user has given for the columns of the source and the target.
    """
    header, *body = table.rows
    names = header.cells
    matrix = None if any(ends) else labelled_matrix(table.whole)
    # A title above a list of links may name some nodes too.
    if matrix and not (matrix.line < header.line and edge_columns(names, body)):
        titles = [" ".join(row.cells) for row in table.whole if row.line < matrix.line]
        return _matrix_links(matrix.cells, [matrix.corner, *titles, *table.comments], reader)
    columns = _end_columns(header, body, ends, reader)
    others = [name for index, name in enumerate(names) if index not in columns]
    has_figures = any(reader.columns(each, others) for each in (BANDWIDTH, LATENCY))
    if not body:
        raise ValueError(f"it needs a header such as {_HEADER}, and a line for each link")
    if not (columns and (has_figures or reader.chosen)):
        lacking = "a bandwidth or a latency" if columns else "the two ends of a link"
        raise ValueError(
            f"it needs a header such as {_HEADER}, or a matrix with the same names for its rows "
            f"and columns. Line {header.line} has the columns {names}, and it is unclear which "
            f"hold {lacking}. {COLUMNS_HINT}"
        )
    is_measured = any(column.is_round_trip for column in reader.columns(LATENCY, others))
    links = []
    for line, cells in body:
        if len(cells) > len(names):
            raise ValueError(f"line {line} has more cells than the header of line {header.line}")
        cells = cells + [""] * (len(names) - len(cells))
        sender, receiver = (cells[column] for column in columns)
        if not (sender and receiver):
            raise ValueError(f"line {line} does not name both ends of a link")
        attributes = {names[i]: cell for i, cell in enumerate(cells) if i not in columns}
        place = f"line {line}: the link from {sender} to {receiver}"
        links.append(Link(place, sender, receiver, attributes, is_measured))
    _note_similar_names({end for link in links for end in (link.sender, link.receiver)}, reader)
    return links


def _end_columns(
    header: Row, body: list[Row], ends: Sequence[str | None], reader: FigureReader
) -> list[int]:
    """Return the columns of the source and the target, or nothing if they are not certain."""
    names = header.cells
    pairs = end_columns(names, body) or similar_columns(names)
    if (usual := edge_columns(names, body)) and pairs[0] != (usual[0], usual[1]):
        pairs = [(usual[0], usual[1])]
    if len(pairs) > 1 and not all(ends):
        source, target = (names[column] for column in pairs[0])
        reader.notes[f"Its nodes are taken from the columns {source!r} and {target!r}."] = None
    if not pairs and _must_begin_with_ends(names, body, reader):
        pairs = [(0, 1)]
    columns: list[int | None] = list(pairs[0]) if pairs else [None, None]
    for index, end in enumerate(ends):
        if end is not None:
            columns[index] = next((i for i, name in enumerate(names) if is_called(name, end)), None)
            if columns[index] is None:
                raise ValueError(f"it has no column {end!r}. Its columns are {names}")
    found = [column for column in columns if column is not None]
    return found if len(set(found)) == 2 else []


def _must_begin_with_ends(names: list[str], body: list[Row], reader: FigureReader) -> bool:
    """Return True if the first two columns could hold nodes, and no other column could."""
    if len(names) < 3 or any(x.lower() in _NO_ENDS or is_measurement(x) for x in names[:2]):
        return False
    is_number = [parse_number(cell) is not None for row in body[:1] for cell in row.cells]
    # If the nodes have names, a column of numbers cannot hold them either.
    numbers = [] if any(is_number[:2]) else list(compress(names, is_number))
    return all(
        name in numbers or reader.columns(BANDWIDTH, [name]) or reader.columns(LATENCY, [name])
        for name in names[2:]
    )


def _matrix_links(
    cells: list[tuple[int, str, str, str]], captions: list[str], reader: FigureReader
) -> list[Link]:
    name = _name_of_entries([cell for *_, cell in cells], captions, reader)
    measured = {frozenset((u, v)) for _, u, v, cell in cells if not is_missing(cell)}
    pairs = {frozenset((u, v)) for _, u, v, _ in cells if u != v}
    # The empty cells of a nearly full matrix were not measured. Those of a sparse one are no links.
    is_sparse = 2 * len(pairs & measured) <= len(pairs)
    return [
        Link(f"line {line}: the link from {u} to {v}", u, v, {name: cell}, is_measured=True)
        for line, u, v, cell in cells
        if not is_sparse or frozenset((u, v)) in measured
    ]


def _name_of_entries(cells: list[str], captions: list[str], reader: FigureReader) -> str:
    """Return what the entries of a matrix are, in the words of a column's header."""
    if reader.chosen:
        return next(iter(reader.chosen.values())).name
    if len(reader.units) > 1:
        raise ValueError("a matrix holds either bandwidths or latencies, so give only one unit")
    quantities = [each for each in (LATENCY, BANDWIDTH) if each.title in reader.units]
    for each in (LATENCY, BANDWIDTH):
        if not quantities and any(has_unit_of(each, cell) for cell in set(cells)):
            quantities = [each]
    for caption in captions:
        names = [name_in_caption(each, caption) for each in quantities or (LATENCY, BANDWIDTH)]
        if len(found := list(filter(None, names))) == 1:
            return found[0]
    if quantities:
        return quantities[0].title
    if all((parse_number(cell) or 0) <= 1 for cell in cells):
        raise ValueError(
            "it is a matrix of numbers up to 1, which may be mixing weights or latencies. "
            + unit_hint(LATENCY, "s")
        )
    reader.notes[
        "Its matrix is read as one-way latencies. To say otherwise, write 'rtt (ms)' or "
        "'bandwidth (Mbit/s)' in its first cell."
    ] = None
    return LATENCY.title


def _note_similar_names(nodes: set[str], reader: FigureReader) -> None:
    seen: dict[str, str] = {}
    for node in sorted(nodes):
        if (other := seen.setdefault(folded(node), node)) != node:
            reader.notes[f"{other!r} and {node!r} are taken for different nodes."] = None
