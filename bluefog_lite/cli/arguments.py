"""Parses the command-line values of `bfrun` and `bluefog`: numbers, `bf.init` flags and hosts."""

import argparse
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from bluefog_lite.net.addresses import Address
from bluefog_lite.runtime.settings import TRANSPORTS, backend_names

BYTE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

_MAX_HOST_FILE_BYTES = 16_000_000
_MAX_HOST_FILE_LINES = 500_000
_MAX_WORDS = 8  # A valid entry has fewer, so a huge line need not be split in full.
# ssh would take a leading dash for an option, and DNS allows no longer names.
_HOST_NAME = r"(?:\w[\w.-]{0,254}@)?\w[\w.-]{0,254}"
_HOST_ENTRY = re.compile(
    rf"(?P<host>{_HOST_NAME})"
    r"(?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>\d{1,9}))?"
    r"(?:\s+max[-_]slots\s*=\s*\d+)?",  # Open MPI's upper limit is accepted and ignored.
    re.ASCII | re.IGNORECASE,
)

Hosts = dict[str, int]  # The number of slots (ranks) of each host, in the order given.


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a port from 0 to 65535, not {text!r}")
    return int(text)


def positive_seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")
    return float(text)


def seconds(text: str) -> float:
    """Parse a finite duration, which may be 0."""
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of seconds, not {text!r}")
    return float(text)


def address(text: str) -> Address:
    """Parse HOST:PORT. The port 0 stands for any that is free."""
    match = re.fullmatch(
        r"(?:tcp://)?(?:\[([\da-f:.]+)\]|([\w.-]{1,255})):(\d{1,5})", text, re.A | re.I
    )
    if match is None or int(match[3]) > 65535:
        example = "HOST:PORT, such as 203.0.113.7:29500 or [2001:db8::7]:29500"
        raise argparse.ArgumentTypeError(f"must be {example}, not {text!r}")
    return match[1] or match[2], int(match[3])


def store_url(text: str) -> str:
    """Take HOST:PORT for tcp://HOST:PORT, as `--listen` does."""
    return f"tcp://{text}" if re.fullmatch(r"[^/]+:\d+", text) else text


def add_init_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that a tool passes on to `bf.init`."""
    group = parser.add_argument_group("finding the job", "these flags are passed to bf.init")
    group.add_argument("--backend", choices=backend_names(), default="auto")
    group.add_argument("--transport", choices=TRANSPORTS, default="auto")
    group.add_argument("--interface", metavar="NIC")
    group.add_argument("--rendezvous", metavar="URL")
    group.add_argument("--rank", type=int)
    group.add_argument("--world-size", type=positive_int)
    group.add_argument("--run-id")


def init_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of `add_init_arguments` as keyword arguments for `bf.init`."""
    names = ("backend", "transport", "interface", "rendezvous", "rank", "world_size", "run_id")
    return {name: getattr(arguments, name) for name in names}


def parse_host_list(text: str) -> Hosts:
    """Parse the value of `-H`, such as "node1:4,node2:4"."""
    return _parse_hosts(("-H", entry) for entry in text.split(","))


def read_host_file(path: str) -> Hosts:
    """Read a file with one host on each line, such as "node1 slots=4". Comments begin with #."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_HOST_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the host file {path}: {error.strerror}") from None
    too_large = f"{path} is no host file: it has more than"
    if len(data) > _MAX_HOST_FILE_BYTES:
        raise ValueError(f"{too_large} {_MAX_HOST_FILE_BYTES // 10**6} MB")
    if max(data.count(b"\n"), data.count(b"\r")) > _MAX_HOST_FILE_LINES:
        raise ValueError(f"{too_large} {_MAX_HOST_FILE_LINES:,} lines")
    # Host names are ASCII, so other bytes either lie in a comment or make their line an error.
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    return _parse_hosts(
        (f"{path}, line {number}", line.replace("\ufeff", "").rstrip("\x1a").partition("#")[0])
        for number, line in enumerate(lines, start=1)
    )


def _parse_hosts(entries: Iterable[tuple[str, str]]) -> Hosts:
    """Parse pairs of a location, for error messages, and the text of one host's entry.

    The slots of a repeated host are added up, because schedulers list a host once for each slot.
    """
    hosts: Hosts = {}
    for location, entry in entries:
        if not (entry := " ".join(entry.split(maxsplit=_MAX_WORDS))):
            continue
        match = _HOST_ENTRY.fullmatch(entry)
        if match is None or not (slots := int(match["slots"] or 1)):
            raise ValueError(
                f"{location}: cannot read {entry[:80]!r}. "
                "Write `host`, `host:N` or `host slots=N`, with N at least 1."
            )
        hosts[match["host"]] = hosts.get(match["host"], 0) + slots
    if not hosts:
        raise ValueError("no host is listed")
    return hosts


def assign_ranks(hosts: Hosts, ranks: int) -> Hosts:
    """Return how many ranks each host runs. Hosts fill in order, and unused hosts are left out."""
    if ranks > sum(hosts.values()):
        raise ValueError(f"-np is {ranks}, but the hosts have only {sum(hosts.values())} slots")
    assigned = {}
    for host, slots in hosts.items():
        if ranks > 0:
            assigned[host] = min(slots, ranks)
        ranks -= slots
    return assigned
