"""Finds a link's bandwidth and latency among its attributes in a file, and converts their units."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from bluefog_lite.topology.table_cells import parse_number

_AMOUNT = re.compile(r"([-+−]?[\d.,]{1,30}(?:[eE][+-]?\d{1,3})?) ?(\D{0,24})")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2},\d{3}")
_NO_VALUE = ("", "-", "n/a", "na", "nan", "none", "null")
# These attributes have the name or the unit of one of the two figures, but are something else.
_OTHER = re.compile(r"jitter|loss|error|drop|dev\b|std|varia|unit|time\b|duration")
_SPELLINGS = {
    r"(?<![A-Za-z])([kKMGT]i?)?B(?=ps|[/_ ]+(per|s))": r"\1byte",  # Only the case tells B from b.
    r"(?<=[a-z]{2})(?=[A-Z])": " ",
}
_LOWER_CASE_SPELLINGS: dict[str, Any] = {
    r"\b(kilo|mega|giga|tera|milli|nano)(?=bit|byte|sec)": lambda match: match[0][0],
    r"\b(micro|µ|μ)(?=s)": "u",
    r"\b([mun]?)sec(ond)?s?\b": r"\1s",
    r"\b([kmgt]i?)?(bit|byte|b)s?(ps|(/| per | )s)?\b": lambda match: (
        f"{match[1] or ''}{'byte' if match[2] == 'byte' else 'bit'}/s"
    ),
}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class Quantity(NamedTuple):
    """How to recognize the bandwidth or the latency.

    Attributes:
        names: Matches the names under which files give it.
        units: The factor of each unit, to bits per second or to seconds.
        usual_unit: The unit of a number that has none.
    """

    title: str
    names: re.Pattern[str]
    units: dict[str, float]
    usual_unit: str


_BANDWIDTH = Quantity(
    "bandwidth",
    re.compile(r"capacit|bandwidth|throughput|speed|\b(bw|cap|rate|bitrate)\b"),
    {f"{prefix}bit/s": factor for prefix, factor in _PREFIXES.items()}
    | {f"{prefix}byte/s": 8 * factor for prefix, factor in _PREFIXES.items()}
    | {prefix: _PREFIXES[prefix] for prefix in "kmg"},
    "Mbit/s",
)
_LATENCY = Quantity(
    "latency",
    re.compile(r"delay|latenc|\b(rtt|ping)\b"),
    {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9},
    "ms",
)


def is_figure(name: str) -> bool:
    """Return whether a column with this header may hold a bandwidth or a latency."""
    return any(_names_for(each, {name: ""}) for each in (_BANDWIDTH, _LATENCY))


def figures_of(
    attributes: dict[str, Any], assumptions: dict[str, None]
) -> tuple[float | None, float | None]:
    """Return a link's bits per second and its seconds, or None for a figure that it lacks.

    What had to be assumed is added to the keys of `assumptions`. The message of a ValueError
    completes the words "the link has".
    """
    values = {str(name)[:200]: str(value).strip() for name, value in attributes.items()}
    if "LinkSpeedRaw" in values:  # The Internet Topology Zoo gives the speed in several forms.
        values = {name: x for name, x in values.items() if not name.startswith("LinkSpeed")}
        values["speed (bit/s)"] = str(attributes["LinkSpeedRaw"])
    return _find(_BANDWIDTH, values, assumptions), _find(_LATENCY, values, assumptions)


@lru_cache(maxsize=256)  # Every link has the same names.
def _words(text: str) -> str:
    """Return a name or a unit in one spelling: "linkSpeed_MBps" becomes "link speed mbyte/s"."""
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    text = " ".join(re.findall(r"(?:[^\W_]|/)+", text.lower()))
    for pattern, spelling in _LOWER_CASE_SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return text


def _names_for(quantity: Quantity, values: dict[str, str]) -> list[str]:
    """Return the attributes that are called after a quantity, or else only after its unit."""
    words = {name: _words(name) for name in values}
    named = [x for x in values if quantity.names.search(words[x]) and not _OTHER.search(words[x])]
    return named or [x for x in values if len(words[x]) > 1 and words[x] in quantity.units]


def _find(quantity: Quantity, values: dict[str, str], assumptions: dict[str, None]) -> float | None:
    names = [x for x in _names_for(quantity, values) if values[x].lower() not in _NO_VALUE]
    if len(names) > 1:
        assumptions[f"Of {' and '.join(map(repr, names))}, only the first is used."] = None
    if names:
        return _convert(quantity, names[0], values, assumptions)
    for name, value in values.items():  # A drawing may show the figure as the link's caption.
        amount = _AMOUNT.fullmatch(value) if name.lower() in ("label", "linklabel") else None
        if amount and len(unit := _words(amount[2])) > 1 and unit in quantity.units:
            return _convert(quantity, name, values, assumptions)
    return None


def _convert(
    quantity: Quantity, name: str, values: dict[str, str], assumptions: dict[str, None]
) -> float:
    """Convert one attribute. Its unit stands in its value, in its name or in another attribute."""
    amount, shown = _AMOUNT.fullmatch(values[name]), f"the {quantity.title} {values[name]!r}"
    number = parse_number(amount[1]) if amount else None
    if amount is None or number is None or not 0 <= number < math.inf:
        raise ValueError(f"{shown}, which is no number of at least 0")
    if _AMBIGUOUS.fullmatch(amount[1]):
        raise ValueError(f"{shown}: write it without a comma")
    words = _words(name).split()
    beside = [_words(value) for other, value in values.items() if "unit" in other.lower()]
    known = [each for each in (*words, *beside) if each in quantity.units]
    in_brackets = re.findall(r"[(\[]([^)\]]+)", name)
    unit = next(filter(None, [_words(amount[2]), *known, *in_brackets]), "")
    if not unit:
        unit = quantity.usual_unit.lower()
        assumptions[f"Its {name!r} has no unit, and is read as {quantity.usual_unit}."] = None
    if unit not in quantity.units:
        raise ValueError(f"{shown} under {name!r}, whose unit is unknown")
    return number * quantity.units[unit] / (2 if {"rtt", "ping"}.intersection(words) else 1)
