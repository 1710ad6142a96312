"""Merges the ranks' timelines into one file, for https://ui.perfetto.dev."""

import argparse
import json
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, default=Path("merged_timeline.json"))


def run(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    events: list[Event] = []
    owners: dict[int, Path] = {}
    for file in dict.fromkeys(arguments.files):
        if file.resolve() == output.resolve():  # as when a pattern matches the last merge
            if len({event["pid"] for event in _read(file)}) > 1:
                continue
            raise ValueError(f"{output} is one of the files to merge: choose another --output")
        found = _read(file)
        for rank in {event["pid"] for event in found}:
            if owners.setdefault(rank, file) != file:
                raise ValueError(f"both {owners[rank]} and {file} are rank {rank}'s")
        events += found
    start = min((event["ts"] for event in events if "ts" in event), default=0)
    shifted = (event | {"ts": event["ts"] - start} if "ts" in event else event for event in events)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("[\n" + ",\n".join(map(json.dumps, shifted)) + "\n]\n")
    print(f"{len(events)} events of {len(owners)} ranks are in {output}")
    return 0


def _read(file: Path) -> list[Event]:
    """A file that was cut short gives its whole lines."""
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    for candidate in (text, text.rpartition(",\n")[0] + "]"):
        try:
            events = json.loads(candidate)
        except ValueError:
            continue
        if isinstance(events, list) and all(isinstance(e, dict) and "pid" in e for e in events):
            return events
    raise ValueError(f"{file} is not a timeline that BLUEFOG_TIMELINE has written")
