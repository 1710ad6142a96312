"""Reads the cells of a text table, as people and spreadsheets save one."""

import csv
import math
import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

# No pattern here may take more than linear time: a line can be megabytes long.
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)")
_COMMENT = re.compile(r'[" \t]*(%|//|```|#(?!N/A|[A-Z/0]+[!?]))')  # but #DIV/0! is a cell
_CONTENT = re.compile(r'[^\s,;|"\x1a]')
_NETWORKX_WEIGHT = re.compile(r"'weight': *(?:np\.\w+\()?([^,})]*)")
_SENDER = re.compile("source|src|from|send|sender|start|origin|tail|node1")
_RECEIVER = re.compile("target|dst|dest|destination|to|recv|receiver|end|head|node2")
# Lines in which blanks part the cells, though they have this character too.
_SPACED = {",": r"\d +\d|^[^,][^, ]*+ [^,]+ \d++,\d+$", "\t": r"\d +\d|\S\t\t+\S"}
WEIGHT_NAMES = ("weight", "weights", "value", "w")
MOST_LINES = 500_000


class Row(NamedTuple):
    line: int
    cells: list[str]


def number(cell: str) -> float | None:
    """None for a word. Decimal commas, fractions and percentages are numbers."""
    text = cell.lower().replace("−", "-").replace(",", ".").replace(" ", "")
    if _NUMBER.fullmatch(text.removesuffix("%")):
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if match := re.fullmatch(r"([+-]?\d{1,18})/(\d{1,18})", text):
        return float(Fraction(text)) if int(match[2]) else math.nan
    return None


def read_rows(text: str) -> tuple[list[Row], set[str]]:
    """The table without its title and its empty rows and columns; and the one-word comments."""
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise ValueError(f"it has more than {MOST_LINES:,} lines")
    lines: dict[int, str] = {}
    notes, header = set(), None
    for index, line in enumerate(re.split(r"\r\n|\r|\n", text.replace("\xa0", " ")), 1):
        if _COMMENT.match(line):
            notes.add(note := line.strip('"#%/ \t,;').lower())
            if len(lines) < 20 and named_columns(words := re.split(r"[\s,;]+", note), []):
                header = Row(index, words)
        elif not line.lower().startswith("sep=") and _CONTENT.search(line):
            lines[index] = _with_plain_weight(re.sub(r"\s#.*", "", line))
    delimiter = _delimiter(list(lines.values()))
    rows = [Row(i, cells) for i, line in lines.items() if (cells := _cells(line, delimiter))]
    if not rows:
        raise ValueError("it has no edges and no matrix")
    rows = _without_title(rows)
    is_above = header is not None and header.line < rows[0].line
    if (
        header
        and is_above
        and len(header.cells) == len(rows[0].cells)
        and not named_columns(rows[0].cells, [])
    ):
        rows.insert(0, header)
    indent = min(next((i for i, cell in enumerate(row.cells) if cell), 0) for row in rows)
    return [Row(row.line, row.cells[indent:]) for row in rows], notes


def named_columns(header: list[str], body: list[Row]) -> list[int] | None:
    """If it is the header of an edge list: where the sender, the receiver and any weight are."""
    words = [re.sub(r"[\W_]|(?<=..)(rank|node|id)$", "", cell.lower()) for cell in header]
    ends = [
        [i for i, word in enumerate(words) if end.fullmatch(word)] for end in (_SENDER, _RECEIVER)
    ]
    if not all(ends) or any(header[ends[0][0]] in row.cells for row in body):  # or a node's name
        return None
    others = [i for i, word in enumerate(words) if i not in (ends[0][0], ends[1][0])]
    numeric = [
        i
        for i in others
        if words[i] not in ("", "id", "index", "key", "label", "no")
        and any(number(cell) is not None for row in body[:1] for cell in row.cells[i : i + 1])
    ]
    weights = [i for i in others if words[i] in WEIGHT_NAMES] or numeric
    if len(weights) > 1:
        raise ValueError(f"which of the columns {[header[i] for i in weights]} is the weight?")
    return [ends[0][0], ends[1][0], *weights]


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
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        cells = [line]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _without_title(rows: list[Row]) -> list[Row]:
    """A title begins with a word, and is of another width than the table."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    for index, row in enumerate(rows[:20]):
        if len(row.cells) - width in (-1, 0, 1) and named_columns(row.cells, rows[index + 1 :]):
            blanks = [""] * (width - len(row.cells))  # as over R's row names
            return [Row(row.line, blanks + row.cells), *rows[index + 1 :]]

    def is_title(index: int) -> bool:
        cells = [cell for cell in rows[index].cells if cell]
        has_words = bool(cells) and number(cells[0]) is None and len(rows) > index + 1
        if len(cells) == 1 and width > 1:
            return has_words
        is_shorter_header = len(cells) == width - 1 and len(rows) - index == width
        is_named_edge = cells[0] in {cell for row in rows[index + 1 :] for cell in row.cells[:2]}
        return (
            has_words
            and len(rows[index].cells) != width
            and not (is_shorter_header or is_named_edge)
        )

    first = next(index for index in range(len(rows)) if index > 20 or not is_title(index))
    return rows[first:]
