"""Prints what limits a running job, its ranks, its busiest links and its history."""

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from tabulate import tabulate

from bluefog_lite.cli.arguments import store_url
from bluefog_lite.cli.launch.secret import secret_in
from bluefog_lite.errors import BluefogError, JoinError
from bluefog_lite.monitor.board import Board
from bluefog_lite.monitor.status import Job, Status, watch
from bluefog_lite.runtime.settings import Options, text

_PATIENCE_SECONDS = 5.0
_MOST_LINKS = _MOST_EVENTS = 12


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    purpose = "the job's store, as for bfrun --join; by default BLUEFOG_STATUS_URL"
    default = text("BLUEFOG_STATUS_URL") or None
    count = "?" if default else None
    parser.add_argument(
        "url", type=store_url, nargs=count, default=default, metavar="URL", help=purpose
    )
    purpose = "the job's secret, in place of BLUEFOG_SECRET"
    parser.add_argument("--secret-file", type=Path, metavar="FILE", help=purpose)


def watch_job(arguments: argparse.Namespace) -> Iterator[tuple[Job, Status]]:
    file = arguments.secret_file
    board = Board(arguments.url, Options(secret=file and secret_in(file, may_create=False)).secret)

    def updates() -> Iterator[tuple[Job, Status]]:
        try:
            yield from watch(board)
        except JoinError as error:
            raise BluefogError(str(error).removeprefix("bf.init: ")) from None

    return updates()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print all figures as JSON")


def run(arguments: argparse.Namespace) -> int:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for job, status in watch_job(arguments):  # noqa: B007
        if job.has_all_ranks() or time.monotonic() > deadline:
            break
    if not status.ranks:
        advice = "A job needs the same secret, and --on-failure continue or BLUEFOG_STATUS_URL."
        if "cannot be reached" in status.verdict.text:
            advice = "Perhaps the job has ended, or has not begun."
        raise BluefogError(f"{status.verdict.text} {advice}")
    print(msgspec.json.encode(status).decode() if arguments.json else _as_text(status))
    return 0


def _as_text(status: Status) -> str:
    names = list(dict.fromkeys(name for each in status.ranks for name in each.scalars))
    head = ["Rank", "Host", "State", "Step", "Samples/s", "Compute", "Wait", "Gain", "Distance"]
    ranks = [
        [
            *(each.rank, each.host, each.state, each.step, _short(each.samples_per_second)),
            *(_milliseconds(each.compute_seconds), _milliseconds(each.wait_seconds)),
            *(_short(each.gain), _short(each.neighbor_distance), each.checkpoint),
            *(_short(each.scalars.get(name)) for name in names),
        ]
        for each in status.ranks
    ]
    ends = [(each.rank, x) for each in status.ranks if each.state != "absent" for x in each.links]
    links = [
        [
            *(rank, link.peer, link.route, f"{link.bytes_sent / 1e6:.1f} MB"),
            f"{8e-6 * link.bytes_per_second:.2f} Mbit/s",
            *(_milliseconds(link.round_trip_seconds), f"{link.wait_share:.0%}"),
        ]
        for rank, link in sorted(ends, key=lambda end: -end[1].wait_share)[:_MOST_LINKS]
    ]
    events = [[time.ctime(each.time), each.text] for each in status.events[-_MOST_EVENTS:]]
    parts = [
        _printable(status.verdict.text),
        _table([*head, "Checkpoint", *names], ranks),
        _table(["Rank", "Peer", "Route", "Sent", "Rate", "Round trip", "Waits for it"], links),
        _table(["Time", "Event"], events),
    ]
    return "\n\n".join(filter(None, parts))


def _table(head: list[str], rows: Sequence[list[Any]]) -> str:
    texts = [[_printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    return tabulate(texts, list(map(_printable, head)), disable_numparse=True) if rows else ""


def _printable(text: str) -> str:
    """A host's name or a label must not send commands to the terminal."""
    return "".join(each if each.isprintable() else "?" for each in text)


def _short(value: float | None) -> str | None:
    return None if value is None else f"{float(f'{value:.3g}'):g}"


def _milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{_short(1e3 * seconds)} ms"
