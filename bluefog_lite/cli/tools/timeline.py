"""Merges the ranks' timelines into one file, for https://ui.perfetto.dev.

Each rank writes its own timeline if BLUEFOG_TIMELINE is set.
"""

import argparse
import json
from pathlib import Path
from typing import Any

Event = dict[str, Any]  # In Chrome's trace format: "pid" is the rank, and "ts" is the time.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, default=Path("merged_timeline.json"))


def run(arguments: argparse.Namespace) -> int:
    """Write the events of all files to the output, shifted so that the first is at time 0."""
    output: Path = arguments.output
    events: list[Event] = []
    file_of_rank: dict[int, Path] = {}
    for file in dict.fromkeys(arguments.files):
        if file.resolve() == output.resolve():  # A shell glob may include the last output.
            if len({event["pid"] for event in _read_events(file)}) > 1:
                continue
            raise ValueError(f"{output} is one of the files to merge: choose another --output")
        file_events = _read_events(file)
        for rank in {event["pid"] for event in file_events}:
            if file_of_rank.setdefault(rank, file) != file:
                raise ValueError(f"both {file_of_rank[rank]} and {file} hold rank {rank}")
        events += file_events
    start = min((event["ts"] for event in events if "ts" in event), default=0)
    shifted = (event | {"ts": event["ts"] - start} if "ts" in event else event for event in events)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("[\n" + ",\n".join(map(json.dumps, shifted)) + "\n]\n")
    print(f"{len(events)} events of {len(file_of_rank)} ranks are in {output}")
    return 0


def _read_events(file: Path) -> list[Event]:
    """Return the events of a timeline. If the file was cut short, return its complete lines."""
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    for candidate in (text, text.rpartition(",\n")[0] + "]"):
        try:
            events = json.loads(candidate)
        except ValueError:
            continue
        if isinstance(events, list) and all(isinstance(e, dict) and "pid" in e for e in events):
            return events
    raise ValueError(f"{file} is not a timeline that BLUEFOG_TIMELINE has written")
