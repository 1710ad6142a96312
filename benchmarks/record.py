"""The record of `time_to_loss.py`, a file with one line of JSON for each run and its result."""

import fcntl
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("time_to_loss.jsonl")


class Link(NamedTuple):
    megabits: int
    milliseconds: int  # One way.

    def __str__(self) -> str:
        return f"{self.megabits} Mbit/s, {self.milliseconds} ms"


class Run(NamedTuple):
    """One training.

    Attributes:
        setting: The trainer's options that define the method.
        tuned: The rate, and the trainer's options that are searched.
        steps: The length of the learning rate's schedule.
        link: The speed of the links. With one, the steps are padded. None means unlimited.
        window: If this is not 0, stop after a warm-up and at least so many steps in whole periods.
    """

    trainer: str
    setting: dict
    optimizer: str
    tuned: dict
    ranks: int
    steps: int
    seed: int
    link: Link | None = None
    window: int = 0


class Point(NamedTuple):
    """The slowest rank's time, and the mean bytes on a host's interface, since before start-up."""

    step: int
    seconds: float | None
    bytes_sent: float
    loss: float | None


class Result(NamedTuple):
    """What a run gave.

    Attributes:
        points: The curve of a whole run, whose last point includes the final average. A window has
            four points: its start, its end, and before and after the final average.
        setting: The options that were in force at the end.
        in_bfloat16: Whether the processor multiplied in bfloat16, and not in float32.
    """

    points: list[Point]
    setting: dict
    in_bfloat16: bool


class NotRunError(LookupError):
    """The record lacks a run."""


class Record:
    """Several processes may add to one record. With `perform`, it does the runs that it lacks."""

    def __init__(self, file: Path, perform: Callable[[Run], Result] | None = None) -> None:
        self._file, self._perform = file, perform

    def __getitem__(self, run: Run) -> Result:
        for known, result in map(_parse, self._lines()):
            if known == run:
                return result
        if self._perform is None:
            raise NotRunError(run)
        result = self._perform(run)
        with self._file.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps({"run": run._asdict(), **result._asdict()}), file=file)
        return result

    def _lines(self) -> list[str]:
        return self._file.read_text().splitlines() if self._file.exists() else []

    def without_running(self) -> "Record":
        return Record(self._file)

    def forget(self, is_stale: Callable[[Run], bool]) -> None:
        with self._file.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            kept = [line for line in file if not is_stale(_parse(line)[0])]
            file.truncate(0)
            file.writelines(kept)


@functools.cache
def _parse(line: str) -> tuple[Run, Result]:
    entry = json.loads(line)
    run, points = Run(**entry["run"]), [Point(*each) for each in entry["points"]]
    result = Result(points, entry["setting"], entry["in_bfloat16"])
    return run._replace(link=run.link and Link(*run.link)), result
