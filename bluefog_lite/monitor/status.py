"""Puts the ranks' reports together as the status of their job, and keeps its history."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from bluefog_lite.monitor.board import Board
from bluefog_lite.monitor.report import Event, Report
from bluefog_lite.monitor.verdict import Verdict, judge

READ_EVERY_SECONDS = 0.5
_SILENT_AFTER_SECONDS = 4.0
_MOST_EVENTS, _MOST_POINTS, _MOST_CHARTS = 200, 400, 12
_CHARTED = ("compute_seconds", "wait_share", "samples_per_second", "neighbor_distance")


class Status(Struct):
    """What `bluefog status --json` prints."""

    verdict: Verdict
    ranks: list[Report] = []
    events: list[Event] = []


class Chart(Struct):
    """One figure over time. A point is the time, and the ranks' least, median and greatest value.

    Attributes:
        spacing: The least time between two points. It grows, so that a chart covers the whole run.
    """

    name: str
    is_from_the_script: bool
    points: list[tuple[float, float, float, float]] = []
    spacing: float = 1.0

    def add(self, now: float, values: Sequence[float]) -> None:
        if not self.points or now >= self.points[-1][0] + self.spacing:
            self.points.append((now, min(values), statistics.median(values), max(values)))
        if len(self.points) > _MOST_POINTS:
            self.points, self.spacing = self.points[::2], 2 * self.spacing


class Job:
    """A watcher's knowledge of one job. The hosts' clocks differ, so it goes by its own."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.charts: dict[tuple[str, bool], Chart] = {}
        self._reports: dict[int, Report] = {}
        self._heard_at: dict[int, float] = {}
        self._events: list[Event] = []

    def update(self, reports: Sequence[Report], now: float) -> None:
        events = {*self._events, *(event for each in reports for event in each.events)}
        self._events = sorted(events)[-_MOST_EVENTS:]
        for report in reports:
            self._reports[report.rank], self._heard_at[report.rank] = report, now
        values: dict[tuple[str, bool], list[float]] = {}
        for report in (each for each in self._ranks(now) if each.state == "training"):
            figures = {(name, False): getattr(report, name) for name in _CHARTED}
            for key, value in (figures | {(k, True): v for k, v in report.scalars.items()}).items():
                if value is not None and math.isfinite(value):
                    values.setdefault(key, []).append(value)
        for key, found in values.items():
            if key in self.charts or len(self.charts) < _MOST_CHARTS:
                self.charts.setdefault(key, Chart(*key)).add(now, found)

    def is_silent(self, now: float) -> bool:
        return all(now > heard + _SILENT_AFTER_SECONDS for heard in self._heard_at.values())

    def has_all_ranks(self) -> bool:
        reports = self._reports.values()
        return any(len({*each.absent, *self._reports}) == each.size for each in reports)

    def status(self, now: float) -> Status:
        ranks = self._ranks(now)
        return Status(judge(ranks, self._events), ranks, self._events)

    def _ranks(self, now: float) -> list[Report]:
        """Return a report for each rank that is live or has been, with its present state."""
        members = [each for each in self._reports.values() if each.rank not in each.absent]
        if not members:
            return list(self._reports.values())
        latest = max(members, key=lambda each: (self._heard_at[each.rank], -each.rank))
        absent, ranks = set(latest.absent), []
        for rank in sorted({*range(latest.size)} - absent | self._reports.keys()):
            report = self._reports.get(rank) or Report(
                rank=rank, size=latest.size, host="?", machine=-1, time=0, state="silent"
            )
            state = report.state
            if state != "finished" and now > self._heard_at.get(rank, 0) + _SILENT_AFTER_SECONDS:
                state = "absent" if rank in absent else "silent"
            elif rank in absent and state == "training":
                state = "absent"
            ranks.append(msgspec.structs.replace(report, state=state, events=[], absent=[]))
        return ranks


def watch(board: Board) -> Iterator[tuple[Job, Status]]:
    """Yield the job on a board again and again. When another takes its place, yield that one."""
    job = Job()
    while True:
        try:
            # A hub ends with its last client, so a watcher must not stay connected.
            with contextlib.closing(board.store):
                reports = board.new_reports()
        except ConnectionError as error:
            status = job.status(time.time())
            if not any(each.state == "finished" for each in status.ranks):
                text = f"The store {board.store.place} cannot be reached: {error}."
                status.verdict = Verdict("unknown", text)
        else:
            now = time.time()
            if reports and job.is_silent(now) and job.name not in {each.job for each in reports}:
                job = Job(reports[0].job)
            job.update([each for each in reports if each.job == job.name], now)
            status = job.status(now)
        yield job, status
        time.sleep(READ_EVERY_SECONDS)
