"""Splits a text table into rows of cells. `table_graphs` then reads those as a graph.

People and spreadsheets save tables in many ways. `parse_table` guesses the delimiter, and sets
aside comments, titles and empty rows. The other public functions interpret single cells and
headers.
"""

import csv
import math
import re
import sys
import unicodedata
from collections import Counter
from fractions import Fraction
from itertools import islice, pairwise, product
from typing import NamedTuple

# Every pattern here must match in linear time, because a line can be very long.
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)")
_COMMENT = re.compile(r'[" \t]*(%|//|```|#(?!N/A|[A-Z/0]+[!?]))')  # #DIV/0! is a cell.
_TRAILING_COMMENT = re.compile(r'((?<![^\s,;|])"[^"]*+")|\s#.*')  # Group 1 is a quoted cell.
_UNCLOSED_QUOTE = re.compile(r'(?<![^,;\t])"[^"]*+$')
_HAS_CONTENT = re.compile(r'[^\s,;|"\x1a:+=-]')  # Markdown rules a line below the header.
_NETWORKX_WEIGHT = re.compile(r"'weight': *(?:np\.\w+\()?([^,})]*)")
_SENDER = re.compile("source|src|from|send|sender|start|origin|tail|node1")
_RECEIVER = re.compile("target|dst|dest|destination|to|recv|receiver|end|head|node2")
# These are words within a longer header, such as "src_region" or "Remote Host".
_SENDING = re.compile("source|src|from|sender|sending|origin|client|local|probe|prb")
_RECEIVING = re.compile("target|dst|dest(ination)?|to|receiv(er|ing)|server|remote|peer|anchor")
_NODE = re.compile("host|hostname|node|site|region|city|location")
_NO_NODE = re.compile(r"\b(port|iface|interface|date|lat|lon|\w+itude|count|cpu|bytes|packets)\b")
_UNIT = re.compile(r"[(\[]?(in )?([mµμun]?s(ec\w*)?|\w+seconds|km|%|[kmgt]?i?b\w*(ps|/s\w*))[)\]]?")
_MISSING = ("", "-", "--", "–", "—", "*", "?", "x", "n/a", "#n/a", "na", "nan", "none", "null")
_SUMMARIES = ("total", "sum", "average", "avg", "mean", "median")
# Lines whose cells are separated by spaces, although the lines contain commas or tabs too.
_SPACE_DELIMITED = {",": r"\d +\d|^[^,][^, ]*+ [^,]+ \d++,\d+$", "\t": r"\d +\d|\S\t\t+\S"}
WEIGHT_NAMES = ("weight", "weights", "value", "w")
# Headers of quantities that are measured on a link. Such a column is not a mixing weight.
_MEASUREMENT = re.compile(
    "delay|latenc|distance|length|capacit|bandwidth|throughput|speed|cost|metric|timestamp"
    "|(?<![a-z])(rtt|ping|time|[mun]s|dist|len|km|miles|hops|cap|bw|[kmg]?b(ps|its?))(?![a-z])"
)
_INDEX_HEADERS = ("", "id", "index", "key", "label", "no")
MAX_LINES = 500_000
_MAX_LINE_LENGTH = 500_000
_MAX_CELLS = 10_000  # A matrix within the size limit of `load` has at most 4,000 columns.
_MAX_TITLE_ROWS = 20


class Row(NamedTuple):
    """The cells of one row, and the row's line number in the file, counting from 1."""

    line: int
    cells: list[str]


class Table(NamedTuple):
    """The parts of a text table.

    Attributes:
        rows: The header, if any, and the data. Titles and empty rows and margins are left out.
        counts: Up to two lines above the rows, which state the numbers of nodes and of edges.
        comments: The text of each comment line, in lower case.
        whole: All rows as they are in the file, with the titles.
    """

    rows: list[Row]
    counts: list[Row]
    comments: set[str]
    whole: list[Row]


class Matrix(NamedTuple):
    """A matrix whose rows and columns are named after nodes.

    Attributes:
        line: The line number of its header.
        corner: The header's cell above the names of the rows.
        cells: The line number, the row's node, the column's node and the text of each entry.
    """

    line: int
    corner: str
    cells: list[tuple[int, str, str, str]]


def parse_number(cell: str) -> float | None:
    """Return a cell's value, or None for a word. 0,5 and 1/2 and 50% are all numbers."""
    text = cell.lower().replace("−", "-").replace(",", ".").replace(" ", "")
    if _NUMBER.fullmatch(text.removesuffix("%")):
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if match := re.fullmatch(r"([+-]?\d{1,18})/(\d{1,18})", text):
        return float(Fraction(text)) if int(match[2]) else math.nan
    return None


def parse_whole(cell: str) -> int | None:
    """Return the value of a cell that can be a node's number, and otherwise None."""
    if cell.isdecimal() and len(cell) < 100:
        return int(cell)  # As floats, different long IDs would round to the same node.
    value = parse_number(cell)
    return int(value) if value is not None and value >= 0 and value.is_integer() else None


def is_missing(cell: str) -> bool:
    """Return True for an empty cell, or for what people write in place of one."""
    return cell.lower() in _MISSING


def folded(name: str) -> str:
    """Return the form in which different spellings of a node's name are equal."""
    return unicodedata.normalize("NFKC", name).casefold().strip(".")


def is_measurement(header: str) -> bool:
    """Return True if a column's header names a quantity such as a delay or a bandwidth."""
    return "weight" not in header.lower() and bool(_MEASUREMENT.search(header.lower()))


def split_lines(text: str) -> list[str]:
    """Split a text into lines. Raise ValueError if no topology needs so many or such long ones."""
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise ValueError(f"it has more than {MAX_LINES:,} lines")
    lines = text.replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if len(longest := max(lines, key=len)) > _MAX_LINE_LENGTH:
        raise ValueError(
            f"line {lines.index(longest) + 1} has more than {_MAX_LINE_LENGTH:,} characters. "
            "Put each edge, or each row of a matrix, on a line of its own"
        )
    return lines


def parse_table(text: str, has_header: bool = False) -> Table:
    """Split a text into rows of cells, leading counts and comments.

    With `has_header`, the table must have a header, but its names may be unknown.
    """
    lines: dict[int, str] = {}
    comments: dict[int, str] = {}
    for index, line in enumerate(_join_wrapped_cells(split_lines(text)), 1):
        if _COMMENT.match(line):
            if len(line) < 1000:  # A longer comment is neither a keyword nor a header.
                comments[index] = line.strip('"#%/ \t,;').lower()
        elif line[:4].lower() != "sep=" and _HAS_CONTENT.search(line):  # Excel may write "sep=;".
            line = _TRAILING_COMMENT.sub(r"\1", line) if "#" in line else line
            lines[index] = _with_plain_weight(line) if "{" in line else line
    headers = _comment_headers(comments, max(islice(lines, _MAX_TITLE_ROWS), default=0))
    whole = _split_rows(lines, has_header or bool(headers))
    rows = _without_title(whole, has_header and not headers)
    counts = _pop_counts(rows)
    # A comment above the rows serves as the header, if it fits and the rows have no header.
    above = [each for each in headers if each.line < rows[0].line]
    if above and len(above[-1].cells) == len(rows[0].cells) and not edge_columns(rows[0].cells, []):
        rows.insert(0, above[-1])
    (number, names), *body = rows = _without_margin(rows)
    has_empty_column = bool(body) and not any(row.cells[0] for row in body)
    if has_empty_column and _has_only_words(names) and not edge_columns(names, body):
        is_named = len(names) >= max(len(row.cells) for row in body)
        rows = [Row(number, names[1:] if is_named else names), *_without_margin(body)]
    if has_header or edge_columns(rows[0].cells, rows[1:]):
        rows = _only_links(rows)
    return Table(rows, counts, set(comments.values()), whole)


def edge_columns(header: list[str], body: list[Row]) -> list[int] | None:
    """Return the columns of the sender and the receiver, followed by any that may be the weight.

    The result is None unless `header` is the header of an edge list, such as "source, target, w".
    `body` holds the rows below the header, and may be empty.
    """
    if len(header) > 1000:
        return None
    words = list(map(_plain_word, header))
    measured = [i for i, cell in enumerate(header) if is_measurement(cell)]
    first = next((i for i, word in enumerate(words) if word not in _INDEX_HEADERS), 0)
    if any(map(_SENDER.fullmatch, words)) and any(map(_RECEIVER.fullmatch, words)):
        ends = list(end_columns(header, body)[0])
        if not measured and any(header[ends[0]] in row.cells for row in body):
            return None  # The word is the name of a node, so the row is an edge.
    elif not measured:  # Only beside a measurement do other words make a header.
        return None
    elif (similar := similar_columns(header)) and similar[0][0] == first < min(measured):
        ends = list(similar[0])
    elif _has_only_words(header) and (pairs := end_columns(header, body)):
        ends = list(pairs[0])
    else:
        return None
    others = [i for i in range(len(words)) if i not in ends and i not in measured]
    if weights := [i for i in others if words[i] in WEIGHT_NAMES]:
        return ends + weights
    first_row = body[0].cells if body else []
    numeric = [i for i in others if i < len(first_row) and parse_number(first_row[i]) is not None]
    return ends + [i for i in numeric if words[i] not in _INDEX_HEADERS]


def end_columns(header: list[str], body: list[Row]) -> list[tuple[int, int]]:
    """Return the pairs of columns that are named as a sender and a receiver, the likeliest first.

    Of src_cloud, src_region, dst_cloud and dst_region, the pair with more nodes is likelier.
    """
    plain, words = list(map(_plain_word, header)), list(map(_split_words, header))
    usual_senders = [i for i, word in enumerate(plain) if _SENDER.fullmatch(word)]
    usual_receivers = [i for i, word in enumerate(plain) if _RECEIVER.fullmatch(word)]
    if usual_senders and usual_receivers and plain[usual_senders[0]] != "start":
        return [(usual_senders[0], usual_receivers[0])]

    def named(usual: list[int], role: re.Pattern[str]) -> dict[int, str]:
        """Return the columns of one end, each with the rest of its name."""
        found = dict.fromkeys(usual, "")
        for i, each in enumerate(words):
            rest = " ".join(word for word in each if not role.fullmatch(word))
            is_node = not (is_measurement(header[i]) or _NO_NODE.search(rest))
            if is_node and any(map(role.fullmatch, each)):
                found.setdefault(i, rest)
        return found

    senders, receivers = named(usual_senders, _SENDING), named(usual_receivers, _RECEIVING)
    senders = senders or {i: "" for i, word in enumerate(plain) if _NODE.fullmatch(word)}

    def doubt(pair: tuple[int, int]) -> tuple[bool, bool, bool, int]:
        u, v = pair
        nodes = {cell for row in body for cell in row.cells[u : u + 1] + row.cells[v : v + 1]}
        # iperf's "start" and "end" are times. RIPE Atlas has the public address under "from".
        is_time = plain[u] == "start" or plain[v] == "end"
        return is_time, plain[u] != "from", senders[u] != receivers[v], -len(nodes)

    pairs = [(u, v) for u, v in product(list(senders)[:8], list(receivers)[:8]) if u != v]
    return sorted(pairs, key=doubt)


def similar_columns(header: list[str]) -> list[tuple[int, int]]:
    """Return the neighboring columns with names such as u and v, or city1 and city2."""
    words = {i: x for i, x in enumerate(map(_plain_word, header)) if x not in _INDEX_HEADERS}
    return [
        (u, v)
        for u, v in pairwise(words)
        if words[u][:-1] == words[v][:-1] and not words[u].isdecimal()
        if not (is_measurement(header[u]) or is_measurement(header[v]))
    ]


def labelled_matrix(rows: list[Row]) -> Matrix | None:
    """Return the matrix among some rows, if a header names the same nodes as a column does.

    Rows and columns may differ in their order, and either may lack some nodes.
    """
    for index in range(min(len(rows) - 2, _MAX_TITLE_ROWS)):
        if len(rows) > _MAX_CELLS or (index and edge_columns(rows[index - 1].cells, rows[index:])):
            break
        (line, header), *body = _without_margin(rows[index:])
        body = [row for row in body if row.cells[0].lower() not in ("", *_SUMMARIES)]
        labels = {folded(row.cells[0]): row.cells[0] for row in body}
        if any(parse_number(label) and parse_whole(label) is None for label in labels):
            continue  # A fraction is no node.
        if folded(header[0]) in labels and max(len(row.cells) for row in body) > len(header):
            header = ["", *header]  # R writes no cell above the names of the rows.
        corner, *columns = header
        differ = len(columns) == len(labels) and labels.keys().isdisjoint(map(folded, columns))
        if differ and all(map(_is_same_node, columns, labels.values())):
            columns = list(labels.values())
        columns = [labels.get(folded(column), column) for column in columns]
        shared = len(set(columns).intersection(labels.values()))
        is_labelled = shared >= 2 and 2 * shared > min(len(columns), len(body))
        if is_labelled and parse_number(corner) is None and folded(corner) not in labels:
            return Matrix(line, corner, _matrix_cells(columns, body))
    return None


def _matrix_cells(columns: list[str], body: list[Row]) -> list[tuple[int, str, str, str]]:
    cells = []
    for line, (label, *entries) in body:
        if len(entries) > len(columns):
            raise ValueError(f"line {line} has more cells than the header of its matrix")
        if entries or label in columns:  # Otherwise it is a footnote.
            entries += [""] * (len(columns) - len(entries))
            named = zip(columns, entries, strict=True)
            cells += [(line, label, *x) for x in named if x[0].lower() not in ("", *_SUMMARIES)]
    # A column with no numbers and no row of its own holds remarks.
    nodes = {row.cells[0] for row in body} | {v for _, _, v, cell in cells if cell[:1].isdigit()}
    return [each for each in cells if each[2] in nodes]


def _is_same_node(first: str, second: str) -> bool:
    """Return True if one name is a part of the other, as in eu-west-1 and Ireland (eu-west-1)."""
    shorter, longer = sorted(map(set, map(_split_words, (first, second))), key=len)
    return bool(shorter) and shorter <= longer


def _has_only_words(cells: list[str]) -> bool:
    return not any(cell[:1].isdigit() for cell in cells)


def _plain_word(header: str) -> str:
    """Reduce a header such as "Source_Node_ID" to "source"."""
    return re.sub(r"[\W_]|(?<=..)(node_?id|rank|node|id)$", "", header.lower())


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _without_margin(rows: list[Row]) -> list[Row]:
    indent = min(next(i for i, cell in enumerate(row.cells) if cell) for row in rows)
    return [Row(row.line, row.cells[indent:]) for row in rows] if indent else rows


def _only_links(rows: list[Row]) -> list[Row]:
    """Move a row of units into the header. Drop repeats of the header, and a last row of totals."""
    (line, names), *body = rows
    body = [row for row in body if row.cells != names]
    if len(body) > 1 and not any(map(str.isdigit, "".join(units := body[0].cells))):
        cells = zip(units, body[1].cells, strict=False)
        if any(_UNIT.fullmatch(unit.lower()) and below[:1].isdigit() for unit, below in cells):
            names, body = list(names), body[1:]
            for i, unit in enumerate(units[: len(names)]):
                if _UNIT.fullmatch(unit.lower()):
                    names[i] += f" ({unit.strip('()[]')})"
    last = body[-1].cells if body else []
    if "" in last[:3] and next(filter(None, last)).lower().rstrip(":") in _SUMMARIES:
        body.pop()
    return [Row(line, names), *body]


def _join_wrapped_cells(lines: list[str]) -> list[str]:
    """Join the lines of each quoted cell that has line breaks. Blanks preserve line numbers."""
    unpaired = [index for index, line in enumerate(lines) if '"' in line and line.count('"') % 2]
    for start, end in pairwise(unpaired):
        first = lines[start]
        if end - start < 10 and _UNCLOSED_QUOTE.search(first) and not _COMMENT.match(first):
            lines[start : end + 1] = [" ".join(lines[start : end + 1])] + [""] * (end - start)
    return lines


def _comment_headers(comments: dict[int, str], before: int) -> list[Row]:
    """Return the comments above line `before` that name columns, such as '# from to delay (ms)'."""
    above = [(index, comment) for index, comment in comments.items() if index < before]
    rows = (
        Row(index, re.split(r"[\s,;]+", re.sub(r"\s[(\[]\S*[)\]]", "", comment)))
        for index, comment in above[-200:]
    )
    return [row for row in rows if edge_columns(row.cells, [])]


def _split_rows(lines: dict[int, str], has_header: bool) -> list[Row]:
    """Split each line into cells. `lines` maps line numbers to their text."""
    texts = list(lines.values())
    delimiter = _guess_delimiter(texts)
    if len(texts) > 3 * _MAX_TITLE_ROWS and not has_header:
        _check_shape(texts, delimiter)
    rows = []
    for index, line in lines.items():
        if len(cells := _split_line(line, delimiter)) > _MAX_CELLS:
            raise ValueError(
                f"line {index} has {len(cells):,} cells: an edge has 2 or 3, and a matrix is square"
            )
        if cells:
            rows.append(Row(index, cells))
    if not rows:
        raise ValueError("it has no edges and no matrix")
    return rows


def _check_shape(lines: list[str], delimiter: str) -> None:
    """Reject a large table that is neither an edge list nor a matrix, from a sample of lines."""
    sample = lines[_MAX_TITLE_ROWS + 2 :: len(lines) // 10]
    widths = sorted(sum(map(bool, _split_line(line, delimiter))) for line in sample)
    width = widths[len(widths) // 2]
    if width <= 3 or (width <= 2 * len(lines) and len(lines) <= 2 * width + 3 * _MAX_TITLE_ROWS):
        return
    head = (_split_line(line, delimiter)[:1000] for line in lines[: _MAX_TITLE_ROWS + 2])
    if not any(edge_columns(cells, []) or is_measurement("".join(cells[-1:])) for cells in head):
        raise ValueError(
            f"it has {len(lines):,} lines of {width:,} cells: an edge has 2 or 3, and a matrix is "
            "square. With more columns, an edge list needs a header such as 'source,target,delay'"
        )


def _pop_counts(rows: list[Row]) -> list[Row]:
    """Remove and return the leading rows that hold only a number, if wider rows follow them."""
    counts: list[Row] = []
    while len(counts) < 2 and len(cells := [cell for cell in rows[0].cells if cell]) == 1:
        # Above a matrix of one or two nodes, 0 and 1 are the names of columns.
        if (parse_whole(cells[0]) or 0) < (1 if counts else 2) or sum(
            map(bool, rows[-1].cells)
        ) < 2:
            break
        counts.append(Row(rows.pop(0).line, cells))
    return counts


def _with_plain_weight(line: str) -> str:
    """Turn an edge as networkx writes it, such as `0 1 {'weight': 0.5}`, into `0 1 0.5`."""
    ends, _, data = line.partition("{")
    if not data.rstrip().endswith("}"):
        return line
    match = _NETWORKX_WEIGHT.search(data)
    return f"{ends.rstrip()} {match[1] if match else ''}"


def _guess_delimiter(lines: list[str]) -> str:
    """Return the delimiter that at least half of the last 20 lines contain, or else a space.

    The comma is tried last, because beside any other delimiter it is a decimal comma.
    """
    sample = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in lines[-20:]]
    for delimiter in ";\t|,":
        if 2 * sum(delimiter in line for line in sample) >= len(sample):
            spaced = sum(
                bool(re.search(_SPACE_DELIMITED.get(delimiter, "$^"), line)) for line in sample
            )
            is_spaced = 2 * spaced > len(sample) and not _fits_header(lines, sample, delimiter)
            return " " if is_spaced else delimiter
    return " "


def _fits_header(lines: list[str], sample: list[str], delimiter: str) -> bool:
    """Return True if a line of words at the top is a header for the sample, with this delimiter.

    Spaces between digits are then inside the cells, as in "2024-07-03 20:00:41".
    """
    counts = {line.count(delimiter) for line in sample if delimiter in line}
    if delimiter == ",":  # A decimal comma is the only one in its number.
        separates = 2 * sum(bool(re.search(r",[^,\s]*+,|, ", x)) for x in sample) > len(sample)
    else:  # Tabs that only align the columns vary in number.
        separates = len(counts) == 1
    if not separates or (count := max(counts)) < 2:
        return False
    top = pairwise(lines[:_MAX_TITLE_ROWS])
    headers = (_split_line(line, delimiter) for line, below in top if delimiter in below)
    return any(len(cells) >= count and _has_only_words(cells) for cells in headers)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line, without quotes, padding or empty cells at the end."""
    line = line.replace("\t", " ").strip() if delimiter == " " else line
    if '"' not in line:
        cells = list(filter(None, line.split(" "))) if delimiter == " " else line.split(delimiter)
    else:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            cells = [line]
    cells = list(map(sys.intern, map(str.strip, cells)))  # Repeated cells share memory.
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _without_title(rows: list[Row], has_header: bool) -> list[Row]:
    """Return the rows from the header or the data on, without any title above them.

    Whatever is above the header of an edge list is a title. Without such a header, a title is a row
    that begins with a word, and has a different width than the table.
    """
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if len(row.cells) - width in (-1, 0, 1) and edge_columns(row.cells, rows[index + 1 :]):
            below = rows[index + 1].cells if index + 1 < len(rows) else []
            if below != row.cells and _has_only_words(below) and edge_columns(below, rows[index:]):
                continue  # It is a title such as "Delays, from here, to there".
            blanks = [""] * (width - len(row.cells))  # R writes no header above its row names.
            return [Row(row.line, blanks + row.cells), *rows[index + 1 :]]

    def is_title(index: int) -> bool:
        cells = [cell for cell in rows[index].cells if cell]
        has_words = bool(cells) and parse_number(cells[0]) is None and len(rows) > index + 1
        if len(cells) == 1 and width > 1:
            return has_words
        is_shorter_header = len(cells) == width - 1 and len(rows) - index == width
        if not has_words or len(rows[index].cells) == width or is_shorter_header:
            return False
        # If the first word appears again below, it is the name of a node.
        return not any(cells[0] in row.cells[:2] for row in rows[index + 1 :])

    first = next(i for i in range(len(rows)) if i > _MAX_TITLE_ROWS or not is_title(i))
    if has_header and first and not _has_only_words(rows[first].cells):
        # A header is wider than most rows if its last columns are mostly empty.
        widest = max(range(first), key=lambda i: len(rows[i].cells))
        first = widest if len(rows[widest].cells) > width else first
    return rows[first:]
