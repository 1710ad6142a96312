"""Reads the cells of a text table, as people and spreadsheets save one."""

import csv
import math
import re
import sys
from collections import Counter
from fractions import Fraction
from itertools import islice, pairwise
from typing import NamedTuple

# No pattern here may take more than linear time: a line can be megabytes long.
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)")
_COMMENT = re.compile(r'[" \t]*(%|//|```|#(?!N/A|[A-Z/0]+[!?]))')  # but #DIV/0! is a cell
_TRAILING_COMMENT = re.compile(r'((?<![^\s,;|])"[^"]*+")|\s#.*')  # unless a cell is quoted
_OPEN_CELL = re.compile(r'(?<![^,;\t])"[^"]*+$')
_CONTENT = re.compile(r'[^\s,;|"\x1a]')
_NETWORKX_WEIGHT = re.compile(r"'weight': *(?:np\.\w+\()?([^,})]*)")
_SENDER = re.compile("source|src|from|send|sender|start|origin|tail|node1")
_RECEIVER = re.compile("target|dst|dest|destination|to|recv|receiver|end|head|node2")
# Lines in which blanks part the cells, though they have this character too.
_SPACED = {",": r"\d +\d|^[^,][^, ]*+ [^,]+ \d++,\d+$", "\t": r"\d +\d|\S\t\t+\S"}
WEIGHT_NAMES = ("weight", "weights", "value", "w")
# Headers of what is measured on a link. Such a column is never a mixing weight.
_MEASUREMENT = re.compile(
    "delay|latenc|distance|length|capacit|bandwidth|throughput|speed|cost|metric|timestamp"
    "|(?<![a-z])(rtt|ping|time|[mun]s|dist|len|km|miles|hops|cap|bw|[kmg]?b(ps|its?))(?![a-z])"
)
_NOT_DATA = ("", "id", "index", "key", "label", "no")
MOST_LINES = 500_000
# A matrix that fits the size limit has at most 4,000 columns.
_LONGEST_LINE = 500_000
_MOST_CELLS = 10_000
_TITLE_ROWS = 20


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    rows: list[Row]  # without the title, and without empty rows and columns
    counts: list[Row]  # lines above the rows with only a number: of the nodes, then of the edges
    comments: set[str]


def number(cell: str) -> float | None:
    """None for a word. Decimal commas, fractions and percentages are numbers."""
    text = cell.lower().replace("−", "-").replace(",", ".").replace(" ", "")
    if _NUMBER.fullmatch(text.removesuffix("%")):
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if match := re.fullmatch(r"([+-]?\d{1,18})/(\d{1,18})", text):
        return float(Fraction(text)) if int(match[2]) else math.nan
    return None


def whole(cell: str) -> int | None:
    """Return the value of a cell that can be a node's number, and otherwise None."""
    if cell.isdecimal() and len(cell) < 100:
        return int(cell)  # as floats, long ids would round to the same node
    value = number(cell)
    return int(value) if value is not None and value >= 0 and value.is_integer() else None


def is_measurement(header: str) -> bool:
    return "weight" not in header.lower() and bool(_MEASUREMENT.search(header.lower()))


def split_lines(text: str) -> list[str]:
    """Split a text, unless it has more or longer lines than a topology can need."""
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise ValueError(f"it has more than {MOST_LINES:,} lines")
    lines = text.replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if len(longest := max(lines, key=len)) > _LONGEST_LINE:
        raise ValueError(
            f"line {lines.index(longest) + 1} has more than {_LONGEST_LINE:,} characters. "
            "Put each edge, or each row of a matrix, on a line of its own"
        )
    return lines


def read_rows(text: str) -> Table:
    lines: dict[int, str] = {}
    comments: dict[int, str] = {}
    for index, line in enumerate(_with_cells_unwrapped(split_lines(text)), 1):
        if _COMMENT.match(line):
            if len(line) < 1000:  # a longer one is neither a keyword nor a header
                comments[index] = line.strip('"#%/ \t,;').lower()
        elif line[:4].lower() != "sep=" and _CONTENT.search(line):
            line = _TRAILING_COMMENT.sub(r"\1", line) if "#" in line else line
            lines[index] = _with_plain_weight(line) if "{" in line else line
    headers = _comment_headers(comments, max(islice(lines, _TITLE_ROWS), default=0))
    rows = _without_title(_split_cells(lines, has_header=bool(headers)))
    counts = _take_counts(rows)
    for header in [each for each in headers if each.line < rows[0].line][-1:]:
        if len(header.cells) == len(rows[0].cells) and not named_columns(rows[0].cells, []):
            rows.insert(0, header)
    if indent := min(next(i for i, cell in enumerate(row.cells) if cell) for row in rows):
        rows = [Row(row.line, row.cells[indent:]) for row in rows]
    return Table(rows, counts, set(comments.values()))


def named_columns(header: list[str], body: list[Row]) -> list[int] | None:
    """Return the columns of the sender, the receiver and whatever may be the weight.

    The result is None unless `header` is the header of an edge list.
    """
    if len(header) > 1000:
        return None
    words = [re.sub(r"[\W_]|(?<=..)(node_?id|rank|node|id)$", "", cell.lower()) for cell in header]
    found = [
        [i for i, word in enumerate(words) if end.fullmatch(word)] for end in (_SENDER, _RECEIVER)
    ]
    measured = [i for i, cell in enumerate(header) if is_measurement(cell)]
    if all(found):
        ends = [found[0][0], found[1][0]]
        if not measured and any(header[ends[0]] in row.cells for row in body):  # a node's name
            return None
    else:  # above a measurement, any two similar words will do, such as u and v, or city1 and city2
        ends = [i for i, word in enumerate(words) if word not in _NOT_DATA][:2]
        if len(ends) < 2 or not measured or min(measured) <= ends[1]:
            return None
        if words[ends[0]][:-1] != words[ends[1]][:-1] or words[ends[0]].isdecimal():
            return None
    others = [i for i in range(len(words)) if i not in ends and i not in measured]
    numeric = [
        i
        for i in others
        if words[i] not in _NOT_DATA
        and any(number(cell) is not None for row in body[:1] for cell in row.cells[i : i + 1])
    ]
    return [*ends, *([i for i in others if words[i] in WEIGHT_NAMES] or numeric)]


def _with_cells_unwrapped(lines: list[str]) -> list[str]:
    """Join the lines of a quoted cell with line breaks. Blank lines keep the others' numbers."""
    unpaired = [index for index, line in enumerate(lines) if '"' in line and line.count('"') % 2]
    for start, end in pairwise(unpaired):
        if (
            end - start < 10
            and _OPEN_CELL.search(lines[start])
            and not _COMMENT.match(lines[start])
        ):
            lines[start : end + 1] = [" ".join(lines[start : end + 1])] + [""] * (end - start)
    return lines


def _comment_headers(comments: dict[int, str], before: int) -> list[Row]:
    """Return the comments above line `before` that name columns, such as '# from to delay (ms)'."""
    above = [(index, comment) for index, comment in comments.items() if index < before]
    rows = (
        Row(index, re.split(r"[\s,;]+", re.sub(r"\s[(\[]\S*[)\]]", "", comment)))
        for index, comment in above[-200:]
    )
    return [row for row in rows if named_columns(row.cells, [])]


def _split_cells(lines: dict[int, str], has_header: bool) -> list[Row]:
    texts = list(lines.values())
    delimiter = _delimiter(texts)
    if len(texts) > 3 * _TITLE_ROWS and not has_header:
        _check_shape(texts, delimiter)
    rows = []
    for index, line in lines.items():
        if len(cells := _cells(line, delimiter)) > _MOST_CELLS:
            raise ValueError(
                f"line {index} has {len(cells):,} cells: an edge has 2 or 3, and a matrix is square"
            )
        if cells:
            rows.append(Row(index, cells))
    if not rows:
        raise ValueError("it has no edges and no matrix")
    return rows


def _check_shape(lines: list[str], delimiter: str) -> None:
    """Refuse a large table that is neither kind, before millions of its cells are split."""
    sample = lines[_TITLE_ROWS + 2 :: len(lines) // 10]
    widths = sorted(sum(map(bool, _cells(line, delimiter))) for line in sample)
    width = widths[len(widths) // 2]
    if width <= 3 or (width <= 2 * len(lines) and len(lines) <= 2 * width + 3 * _TITLE_ROWS):
        return
    head = (_cells(line, delimiter)[:1000] for line in lines[: _TITLE_ROWS + 2])
    if not any(named_columns(cells, []) or is_measurement("".join(cells[-1:])) for cells in head):
        raise ValueError(
            f"it has {len(lines):,} lines of {width:,} cells: an edge has 2 or 3, and a matrix is "
            "square. With more columns, an edge list needs a header such as 'source,target,delay'"
        )


def _take_counts(rows: list[Row]) -> list[Row]:
    """Remove and return the leading rows that hold only a number, if wider rows follow them."""
    counts: list[Row] = []
    while len(counts) < 2 and len(cells := [cell for cell in rows[0].cells if cell]) == 1:
        # Above a matrix of one or two nodes, 0 and 1 are the names of columns.
        if (whole(cells[0]) or 0) < (1 if counts else 2) or sum(map(bool, rows[-1].cells)) < 2:
            break
        counts.append(Row(rows.pop(0).line, cells))
    return counts


def _with_plain_weight(line: str) -> str:
    """networkx ends an edge's line with a dictionary."""
    ends, _, data = line.partition("{")
    if not data.rstrip().endswith("}"):
        return line
    match = _NETWORKX_WEIGHT.search(data)
    return f"{ends.rstrip()} {match[1] if match else ''}"


def _delimiter(lines: list[str]) -> str:
    """Commas come last, as beside any of the others they are decimal."""
    sample = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in lines[-20:]]
    for delimiter in ";\t|,":
        if 2 * sum(delimiter in line for line in sample) >= len(sample):
            spaced = sum(bool(re.search(_SPACED.get(delimiter, "$^"), line)) for line in sample)
            return " " if 2 * spaced > len(sample) else delimiter
    return " "


def _cells(line: str, delimiter: str) -> list[str]:
    line = line.replace("\t", " ").strip() if delimiter == " " else line
    if '"' not in line:
        cells = list(filter(None, line.split(" "))) if delimiter == " " else line.split(delimiter)
    else:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            cells = [line]
    cells = list(map(sys.intern, map(str.strip, cells)))  # most cells repeat, so this saves memory
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _without_title(rows: list[Row]) -> list[Row]:
    """A title begins with a word, and is of another width than the table."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if len(row.cells) - width in (-1, 0, 1) and named_columns(row.cells, rows[index + 1 :]):
            blanks = [""] * (width - len(row.cells))  # as over R's row names
            return [Row(row.line, blanks + row.cells), *rows[index + 1 :]]

    def is_title(index: int) -> bool:
        cells = [cell for cell in rows[index].cells if cell]
        has_words = bool(cells) and number(cells[0]) is None and len(rows) > index + 1
        if len(cells) == 1 and width > 1:
            return has_words
        is_shorter_header = len(cells) == width - 1 and len(rows) - index == width
        if not has_words or len(rows[index].cells) == width or is_shorter_header:
            return False
        return not any(cells[0] in row.cells[:2] for row in rows[index + 1 :])  # a node's name

    first = next(index for index in range(len(rows)) if index > _TITLE_ROWS or not is_title(index))
    return rows[first:]
