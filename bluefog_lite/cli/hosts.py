"""Reads the hosts of a job, from `-H` or from a host file."""

import json
import re
from collections.abc import Iterable

_MOST_BYTES = 16_000_000
_MOST_LINES = 500_000
# ssh would take a leading dash for an option, and DNS allows no longer names.
_NAME = r"(?:\w[\w.-]{0,254}@)?\w[\w.-]{0,254}"
_MOST_WORDS = 8  # more than any entry has, so that a huge line is never split in full
_ENTRY = re.compile(
    rf"(?P<host>{_NAME})"
    r"(?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>\d{1,9}))?"
    r"(?:\s+max[-_]slots\s*=\s*\d+)?",  # Open MPI's limit, which `slots` is within
    re.ASCII | re.IGNORECASE,
)

Hosts = dict[str, int]  # slots by host, in the order given


def parse_host_list(text: str) -> Hosts:
    return _parse(("-H", entry) for entry in text.split(","))


def read_host_file(path: str) -> Hosts:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the host file {path}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} is no host file: it has more than {_MOST_BYTES // 10**6} MB")
    if max(data.count(b"\n"), data.count(b"\r")) > _MOST_LINES:
        raise ValueError(f"{path} is no host file: it has more than {_MOST_LINES:,} lines")
    # Host names are ASCII, so other bytes either lie in a comment or make their line an error.
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    return _parse(
        (f"{path}, line {number}", line.replace("\ufeff", "").rstrip("\x1a").partition("#")[0])
        for number, line in enumerate(lines, start=1)
    )


def _parse(entries: Iterable[tuple[str, str]]) -> Hosts:
    """A host that is named again gains slots, as in the lists that schedulers write."""
    hosts: Hosts = {}
    for where, entry in entries:
        if not (entry := " ".join(entry.split(maxsplit=_MOST_WORDS))):
            continue
        match = _ENTRY.fullmatch(entry)
        if match is None or not (slots := int(match["slots"] or 1)):
            raise ValueError(
                f"{where}: cannot read {entry[:80]!r}. "
                "Write `host`, `host:N` or `host slots=N`, with N at least 1."
            )
        hosts[match["host"]] = hosts.get(match["host"], 0) + slots
    if not hosts:
        raise ValueError("no host is listed")
    return hosts


def deal_ranks(hosts: Hosts, ranks: int) -> Hosts:
    """Fills the hosts in order, and leaves out those that are not needed."""
    if ranks > sum(hosts.values()):
        raise ValueError(f"-np is {ranks}, but the hosts have only {sum(hosts.values())} slots")
    dealt = {}
    for host, slots in hosts.items():
        if ranks > 0:
            dealt[host] = min(slots, ranks)
        ranks -= slots
    return dealt
