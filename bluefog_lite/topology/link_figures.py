"""Finds a link's bandwidth and latency among its attributes in a file, and converts their units."""

import math
import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from bluefog_lite.topology.table_cells import is_missing, parse_number

_AMOUNT = re.compile(
    r"<?([-+−]?(?:[\d.,]|[ '’\u202f]\d{3}){1,30}(?:[eE][+-]?\d{1,3})?) ?(\D{0,24})"
)
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # Its mark may be decimal, or for thousands.
_GROUPS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_OTHER_MARK = {".": ",", ",": "."}
_FAILED = re.compile(
    r"-(1|9{3,})([.,]0*)?( ?ms)?|inf(inity)?|∞|#[A-Z/0]+[!?]"
    r"|[a-z ]*(time[d _-]*out|unreach|fail|lost|error|refused|no re(ply|sponse))[a-z ]*",
    re.IGNORECASE,
)
_STATUS = re.compile(r"status|state|result|outcome|error|success(ful)?|ok|reachable")
# These attributes have the name or the unit of one of the two figures, but are something else.
_OTHER = re.compile(
    r"jitter|loss|error|drop|dev\b|std|varia|unit|(?<!trip )time\b|duration|success|fail|retr"
    r"|\b(count|num|seq|size|interval|timeout|timestamp|date|id|status)\b"
)
_AVERAGE = re.compile(r"\b(avg|average|mean|median|med|p ?50)\b")
_EXTREME = re.compile(r"\b(min|max)(imum)?\b|\b(best|worst|peak|last|samples|p ?\d+)\b")
_ROUND_TRIP = re.compile(r"\b(rtt|ping)\d*\b|\b(min|max|avg)rtt\b|round ?trip")
_PING_COUNTER = re.compile(r"\b(sent|snt|rcvd|received|transmitted|attempts|loss|mdev|ttl|icmp)\b")
_PING_TIME = re.compile(r"((ping|response|rtt) )?time [mu]s")
_PER_SECOND = re.compile(r"bps|/s|per.?s", re.IGNORECASE)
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
        plausible: The range in which such numbers must lie.
        judged: Picks the one among them that is judged. Only latencies have huge outliers.
        other_unit: A unit that they may have instead.
    """

    title: str
    names: re.Pattern[str]
    units: dict[str, float]
    usual_unit: str
    plausible: tuple[float, float]
    judged: Callable[..., Any]
    other_unit: str


BANDWIDTH = Quantity(
    "bandwidth",
    re.compile(r"capacit|bandwidth|throughput|goodput|speed|\b(bw|cap|rate|bitrate|tput)\b"),
    {f"{prefix}bit/s": factor for prefix, factor in _PREFIXES.items()}
    | {f"{prefix}byte/s": 8 * factor for prefix, factor in _PREFIXES.items()}
    | {prefix: _PREFIXES[prefix] for prefix in "kmg"},
    "Mbit/s",
    (0, 1e6),
    max,
    "bit/s",
)
LATENCY = Quantity(
    "latency",
    re.compile(rf"delay|latenc|\blat [mun]s\b|{_ROUND_TRIP.pattern}"),
    {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9},
    "ms",
    (1e-3, 2e3),
    statistics.median_high,
    "us",
)


class Link(NamedTuple):
    """One line, cell or edge of a file.

    Attributes:
        place: Says where it is, for messages.
        is_measured: Whether its figures are known to come from probes.
    """

    place: str
    sender: Any
    receiver: Any
    attributes: dict[str, str]
    is_measured: bool = False


class Column(NamedTuple):
    """An attribute that holds a figure. A round trip takes twice the latency."""

    name: str
    is_round_trip: bool = False


@dataclass
class FigureReader:
    """Reads the figures of one file's links.

    Attributes:
        chosen: The attribute that the user has named for a quantity, by the quantity's title.
        units: The unit that the user has given for a quantity, likewise.
        notes: Its keys say what had to be assumed.
        failures: Describes each failed measurement.
    """

    chosen: dict[str, Column]
    units: dict[str, str]
    notes: dict[str, None] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    _decimal_mark: str | None = None

    def __post_init__(self) -> None:
        for quantity in (BANDWIDTH, LATENCY):
            if (unit := self.units.get(quantity.title)) and _words(unit) not in quantity.units:
                examples = f"{quantity.usual_unit!r} or {quantity.other_unit!r}"
                raise ValueError(f"{quantity.title}_unit must be like {examples}, not {unit!r}")

    def columns(self, quantity: Quantity, names: Iterable[str]) -> list[Column]:
        """Return the attributes that may hold a quantity, with the most suitable first."""
        if chosen := self.chosen.get(quantity.title):
            is_round_trip = chosen.is_round_trip or _is_round_trip(chosen.name)
            return [Column(name, is_round_trip) for name in names if is_called(name, chosen.name)]
        taken = [each.name for each in self.chosen.values()]
        free = (name for name in names if not any(is_called(name, each) for each in taken))
        return _likely_columns(quantity.title, tuple(free))

    def read(self, links: list[Link]) -> list[tuple[Link, list[float], list[float]]]:
        """Return each link with its samples of the bandwidth in bit/s, and of the latency in s."""
        names = attribute_names(links)
        figures = set()
        for quantity in (BANDWIDTH, LATENCY):
            columns = self.columns(quantity, names)
            if not columns and (chosen := self.chosen.get(quantity.title)):
                raise ValueError(f"it has no column {chosen.name!r}. Its links have {names}")
            figures |= {link.attributes.get(x.name, "") for x in columns for link in links}
        self._decimal_mark = _decimal_mark_of(figures)
        rates, delays = self._samples(BANDWIDTH, links), self._samples(LATENCY, links)
        return list(zip(links, rates, delays, strict=True))

    def _samples(self, quantity: Quantity, links: list[Link]) -> list[list[float]]:
        guessed: list[tuple[float, str]] = []
        samples = []
        for link in links:
            columns = self._filled_columns(quantity, link)
            samples.append([self._convert(quantity, link, each, guessed) for each in columns])
        if guessed:
            number, shown = quantity.judged(guessed)
            if not quantity.plausible[0] <= number < quantity.plausible[1]:
                raise ValueError(
                    f"{shown} with no unit, which is implausible in {quantity.usual_unit}. "
                    + unit_hint(quantity, quantity.other_unit if number > 1 else "s")
                )
        return samples

    def _filled_columns(self, quantity: Quantity, link: Link) -> list[Column]:
        """Return the best attribute with a measurement, or a series such as rtt1, rtt2, rtt3."""
        values = link.attributes
        columns = [x for x in self.columns(quantity, values) if not is_missing(values[x.name])]
        if not columns:  # A drawing may show the figure as the link's caption.
            captions = (name for name in values if name.lower() in ("label", "linklabel"))
            return [Column(name) for name in captions if has_unit_of(quantity, values[name])][:1]
        first, *others = (each.name for each in columns)
        if others:
            columns = [each for each in columns if _stem(each.name) == _stem(first)]
            if len(columns) == 1 and _preference(first) == _preference(others[0]):
                self.notes[f"Of {first!r} and {others[0]!r}, only the first is used."] = None
        has_failed = any(_says_failure(name, value) for name, value in values.items())
        failed = [x for x in columns if has_failed or _FAILED.fullmatch(values[x.name])]
        self.failures += [_describe(quantity, link, each) for each in failed]
        return [each for each in columns if each not in failed]

    def _convert(
        self, quantity: Quantity, link: Link, column: Column, guessed: list[tuple[float, str]]
    ) -> float:
        """Convert one attribute. Its unit stands in its value, in its name or in another one."""
        name, shown = column.name, _describe(quantity, link, column)
        amount = _AMOUNT.fullmatch(link.attributes[name])
        digits = re.sub(r"[ '’\u202f]", "", amount[1]) if amount else ""
        if _ONE_GROUP.fullmatch(digits) and "," in digits and self._decimal_mark is None:
            whole, decimal = digits.replace(",", ""), digits.replace(",", ".")
            raise ValueError(f"{shown}: write it without a comma, as {whole} or {decimal}")
        mark = _decimal_mark_of([digits]) or self._decimal_mark or "."
        if _GROUPS.fullmatch(digits):
            digits = digits.replace(_OTHER_MARK[mark], "")
        number = parse_number(digits)
        if amount is None or number is None or not 0 <= number < math.inf:
            raise ValueError(f"{shown}, which is no number of at least 0")
        beside = [_words(x) for other, x in link.attributes.items() if "unit" in other.lower()]
        known = [each for each in (*_words(name).split(), *beside) if each in quantity.units]
        in_brackets = [x for x in re.findall(r"[(\[]([^)\]]+)", name) if not _AVERAGE.search(x)]
        given = _words(self.units.get(quantity.title, ""))
        unit = next(filter(None, [_words(amount[2]), given, *known, *in_brackets]), "")
        if not unit:
            unit = quantity.usual_unit.lower()
            self.notes[f"Its {name!r} has no unit, and is read as {quantity.usual_unit}."] = None
            guessed += [(number, shown)] if number else []
        if unit not in quantity.units:
            problem = f"{shown} under {name!r}, whose unit is unknown"
            hint = unit_hint(quantity, quantity.usual_unit)
            raise ValueError(problem if amount[2] else f"{problem}. {hint}")
        return number * quantity.units[unit] / (2 if column.is_round_trip else 1)


def attribute_names(links: list[Link]) -> list[str]:
    return list({name: None for link in links for name in link.attributes})


def unit_hint(quantity: Quantity, unit: str) -> str:
    option = f"{quantity.title}_unit"
    return (
        f"Give the unit, as in '{quantity.title} ({unit})' in the file, "
        f"load_network(path, {option}='{unit}') or --{option.replace('_', '-')} {unit}"
    )


def is_called(header: str, name: str) -> bool:
    """Return whether a user's `name` means a header, whatever its case and its unit in brackets."""
    header, name = header.lower(), name.lower()
    return header == name or header.startswith((f"{name} (", f"{name} ["))


def has_unit_of(quantity: Quantity, cell: str) -> bool:
    """Return whether a cell such as "5 ms" has one of the units of a quantity."""
    amount = _AMOUNT.fullmatch(cell)
    return amount is not None and len(unit := _words(amount[2])) > 1 and unit in quantity.units


def name_in_caption(quantity: Quantity, caption: str) -> str | None:
    """Return a name such as "rtt (ms)" if a title of a table speaks of a quantity."""
    words = _words(caption)
    units = [each for each in words.split() if len(each) > 1 and each in quantity.units]
    units = units if quantity is LATENCY or _PER_SECOND.search(caption) else []
    if not (units or quantity.names.search(words)):
        return None
    name = "rtt" if quantity is LATENCY and _ROUND_TRIP.search(words) else quantity.title
    return f"{name} ({units[0]})" if units else name


@lru_cache(maxsize=4096)  # Every link has the same names.
def _words(text: str) -> str:
    """Return a name or a unit in one spelling: "linkSpeed_MBps" becomes "link speed mbyte/s"."""
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    text = " ".join(re.findall(r"(?:[^\W_]|/)+", text.lower()))
    for pattern, spelling in _LOWER_CASE_SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return text


@lru_cache(maxsize=256)
def _likely_columns(title: str, names: tuple[str, ...]) -> list[Column]:
    """Return the attributes that are called after a quantity, or else only after its unit."""
    quantity = BANDWIDTH if title == BANDWIDTH.title else LATENCY
    usable = [name for name in names if not _OTHER.search(_words(name))]
    found = [name for name in usable if quantity.names.search(_words(name))]
    found = found or [name for name in usable if _is_only_a_unit(quantity, name)]
    is_ping = False
    if quantity is LATENCY and not any(quantity.names.search(_words(name)) for name in found):
        # Ping calls a round trip a "time", and sums them up as "min", "avg" and "max".
        if any(_PING_COUNTER.search(_words(name)) for name in names):
            found = found or [name for name in usable if _AVERAGE.fullmatch(_words(name))]
            is_ping = any(_AVERAGE.search(_words(name)) for name in found)
        if not found and not _likely_columns(BANDWIDTH.title, names):
            found, is_ping = [name for name in names if _PING_TIME.fullmatch(_words(name))], True
    return [
        Column(name, quantity is LATENCY and (is_ping or _is_round_trip(name)))
        for name in sorted(found, key=_preference)
    ]


def _is_only_a_unit(quantity: Quantity, name: str) -> bool:
    """Return True for "avg_ms" or "sent_bits_per_second", but not for "bytes" or "uptime_ms"."""
    words = _EXTREME.sub("", _AVERAGE.sub("", _words(name))).split()
    has_unit = any(len(word) > 1 and word in quantity.units for word in words)
    if quantity is BANDWIDTH and _PER_SECOND.search(name):
        return has_unit
    return has_unit and len(words) == 1 and "byte" not in words[0] and len(name) > 1


def _is_round_trip(name: str) -> bool:
    return bool(_ROUND_TRIP.search(_words(name)))


@lru_cache(maxsize=256)
def _preference(name: str) -> int:
    """Rank an average before a plain name, and that before a minimum or a maximum."""
    words = _words(name).replace("rtt", " ")
    return 0 if _AVERAGE.search(words) else 2 if _EXTREME.search(words) else 1


def _stem(name: str) -> str:
    return name if _preference(name) != 1 else re.sub(r"\d+", "", name)


@lru_cache(maxsize=4096)
def _says_failure(name: str, value: str) -> bool:
    """Return True for an attribute such as a status of "timeout", or a loss of 100%."""
    if "loss" in (words := _words(name)):
        return parse_number(value.removesuffix("%")) == 100
    is_false = words != "error" and value.lower() in ("false", "no")
    is_failure = not value.startswith("-") and bool(_FAILED.fullmatch(value))
    return bool(_STATUS.fullmatch(words)) and (is_false or is_failure)


def _decimal_mark_of(cells: Iterable[str]) -> str | None:
    """Return the point or the comma, if the cells show that it alone marks the decimals."""
    marks = set()
    for amount in filter(None, map(_AMOUNT.fullmatch, cells)):
        found = re.findall(r"[.,]", amount[1])
        if len(found) > 1 and len(set(found)) == 1:
            marks.add(_OTHER_MARK[found[0]])
        elif found and not _ONE_GROUP.fullmatch(amount[1]):
            marks.add(found[-1])
    return marks.pop() if len(marks) == 1 else None


def _describe(quantity: Quantity, link: Link, column: Column) -> str:
    return f"{link.place} has the {quantity.title} {link.attributes[column.name]!r}"
