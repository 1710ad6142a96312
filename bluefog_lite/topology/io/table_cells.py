"""Says what the cells of a table mean: which are numbers, and which headers name a link's ends."""

import math
import re
import unicodedata
from fractions import Fraction
from itertools import pairwise, product
from typing import NamedTuple

# Every pattern here must match in linear time, because a cell can be very long.
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)")
_SENDER = re.compile("source|src|from|send|sender|start|origin|tail|node1")
_RECEIVER = re.compile("target|dst|dest|destination|to|recv|receiver|end|head|node2")
# These are words within a longer header, such as "src_region" or "Remote Host".
_SENDING = re.compile("source|src|from|sender|sending|origin|client|local|probe|prb")
_RECEIVING = re.compile("target|dst|dest(ination)?|to|receiv(er|ing)|server|remote|peer|anchor")
_NODE = re.compile("host|hostname|node|site|region|city|location")
_NO_NODE = re.compile(r"\b(port|iface|interface|date|lat|lon|\w+itude|count|cpu|bytes|packets)\b")
_MISSING = ("", "-", "--", "–", "—", "*", "?", "x", "n/a", "#n/a", "na", "nan", "none", "null")
WEIGHT_NAMES = ("weight", "weights", "value", "w")
# Headers of quantities that are measured on a link. Such a column is not a mixing weight.
_MEASUREMENT = re.compile(
    "delay|latenc|distance|length|capacit|bandwidth|throughput|speed|cost|metric|timestamp"
    "|(?<![a-z])(rtt|ping|time|[mun]s|dist|len|km|miles|hops|cap|bw|[kmg]?b(ps|its?))(?![a-z])"
)
_INDEX_HEADERS = ("", "id", "index", "key", "label", "no")


class Row(NamedTuple):
    line: int  # Counts from 1.
    cells: list[str]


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


def is_same_node(first: str, second: str) -> bool:
    """Return True if one name is a part of the other, as in eu-west-1 and Ireland (eu-west-1)."""
    shorter, longer = sorted(map(set, map(_split_words, (first, second))), key=len)
    return bool(shorter) and shorter <= longer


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
    elif has_only_words(header) and (pairs := end_columns(header, body)):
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


def has_only_words(cells: list[str]) -> bool:
    return not any(cell[:1].isdigit() for cell in cells)


def _plain_word(header: str) -> str:
    """Reduce a header such as "Source_Node_ID" to "source"."""
    return re.sub(r"[\W_]|(?<=..)(node_?id|rank|node|id)$", "", header.lower())


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
