"""Measures one rank for its reports. A step only adds to a few counters here."""

import socket
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from bluefog_lite.compute.gpu import Readback
from bluefog_lite.engine.engine import Traffic
from bluefog_lite.group.group import Group
from bluefog_lite.monitor.report import MOST_EVENTS, MOST_LINKS, Advice, Event, Link, Report, State

_MARK_EVERY_SECONDS = 0.5
_WINDOW_SECONDS, _WINDOW_ROUNDS = 3.0, 4  # A report covers at least this much.
_IDLE_OPTIMIZER_SECONDS = 10.0


class Training(NamedTuple):
    """An optimizer's figures that are too costly to take in every step."""

    gain: float | None = None
    neighbor_distance: float | None = None
    advice: Advice | None = None  # None while the options are still being chosen.


class _Counts(NamedTuple):
    """The totals at the end of a call of `step()`. `updates` includes extra steps."""

    time: float = 0.0
    step: int | None = None
    rounds: int = 0
    updates: int = 0
    samples: float = 0.0


class _Mark(NamedTuple):
    time: float
    counts: _Counts
    traffic: dict[int, Traffic]


class Meter:
    """Keeps the totals of a few moments ago, from which a report takes its rates.

    Of several optimizers, it follows the first that steps, until that one falls idle.

    Attributes:
        checkpoint: The folder of the latest checkpoint.
        has_finished: Whether the rank has begun to shut down.
    """

    def __init__(self, world: Group, uses_nccl: Callable[[], bool]) -> None:
        self.world, self._engine, self._uses_nccl = world, world.engine, uses_nccl
        self.checkpoint: str | None = None
        self.has_finished = False
        self.training = Training()
        self._optimizer: Callable[[], object] = lambda: None
        self._counts, self._described_at = _Counts(), -_MARK_EVERY_SECONDS
        self._marks = deque([_Mark(self._engine.clock(), self._counts, {})])
        self._scalars: dict[str, float] = {}
        self._scalars_on_gpus: dict[str, Readback] = {}
        self._repairs: deque[Event] = deque(maxlen=MOST_EVENTS)

    def count_step(
        self,
        optimizer: object,
        step: int,
        rounds: int,
        samples: float,
        describe: Callable[[], Training],
    ) -> None:
        now, old, followed = self._engine.clock(), self._counts, self._optimizer()
        is_new = optimizer is not followed
        if is_new and followed is not None and now < old.time + _IDLE_OPTIMIZER_SECONDS:
            return
        self._counts = _Counts(now, step, rounds, old.updates + 1, old.samples + samples)
        if is_new or now > self._described_at + _MARK_EVERY_SECONDS:
            self.training, self._described_at = describe(), now
        if is_new or rounds < old.rounds or self.training.advice is None:
            self._optimizer = weakref.ref(optimizer)
            self._marks = deque([self._mark()])  # The start-up says nothing about the steps.

    def set_scalar(self, name: str, value: float | torch.Tensor) -> None:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            self._take_scalars_from_gpus()
            self._scalars_on_gpus.setdefault(name, Readback(value))
        else:
            self._scalars[name] = float(value)

    def scalar_names(self) -> set[str]:
        return {*self._scalars.copy(), *self._scalars_on_gpus.copy()}

    def note_repair(self, text: str) -> None:
        self._repairs.append(Event(time.time(), "repair", self._engine.rank, text))

    def tick(self) -> None:
        """Move the window on. Call this a few times a second."""
        marks, counts, now = self._marks, self._counts, self._engine.clock()
        least_rounds = _WINDOW_ROUNDS if self._optimizer() is not None else 0
        has_new_round = counts.rounds != marks[-1].counts.rounds or not least_rounds
        if has_new_round and now > marks[-1].time + _MARK_EVERY_SECONDS:
            marks.append(self._mark())
        while (
            len(marks) > 1
            and now - marks[1].time >= _WINDOW_SECONDS
            and counts.rounds - marks[1].counts.rounds >= least_rounds
        ):
            marks.popleft()

    def has_whole_window(self) -> bool:
        first = self._marks[0]
        is_long = self._engine.clock() - first.time >= _WINDOW_SECONDS
        return is_long and self._counts.rounds - first.counts.rounds >= _WINDOW_ROUNDS

    def live_ranks(self) -> list[int]:
        membership = self.world.membership
        return list(range(self._engine.size) if membership is None else membership.history.live)

    def report(self) -> Report:
        """Return the rank's figures. Any thread may call this."""
        first, last, engine = self._marks[0], self._mark(), self._engine
        seconds, live = max(last.time - first.time, 1e-9), self.live_ranks()
        links = [
            _link(peer, first.traffic.get(peer), now, seconds) for peer, now in last.traffic.items()
        ]
        links.sort(key=lambda link: (-link.wait_share, -link.bytes_per_second))
        self._take_scalars_from_gpus()
        report = Report(
            rank=engine.rank,
            size=engine.size,
            host=socket.gethostname(),
            machine=self.world.latest_machines().of_rank[engine.rank],
            time=time.time(),
            state=self._state(),
            wait_share=min(1.0, sum(link.wait_share for link in links)),
            step=last.counts.step,
            checkpoint=self.checkpoint,
            scalars=self._scalars.copy(),
            links=links[:MOST_LINKS],
            events=list(self._repairs.copy()),
            absent=sorted(set(range(engine.size)).difference(live)),
            uses_nccl=self._uses_nccl(),
            **self.training._asdict(),
        )
        before, after = first.counts, last.counts
        if before.updates and after.time > before.time:
            updates, span = after.updates - before.updates, after.time - before.time
            span = max(span, last.time - before.time - span / updates)  # A step may be overdue.
            step_seconds = span / updates
            report.wait_seconds = step_seconds * report.wait_share
            report.compute_seconds = step_seconds - report.wait_seconds
            if after.samples:
                report.samples_per_second = (after.samples - before.samples) / span
        if self.world.membership is not None and live[:1] == [engine.rank]:
            changes = self.world.membership.history.changes[-MOST_EVENTS:]
            report.events += [Event(*each) for each in changes]
        return report

    def _mark(self) -> _Mark:
        return _Mark(self._engine.clock(), self._counts, self._engine.traffic())

    def _state(self) -> State:
        if self.has_finished:
            return "finished"
        if self._counts.updates:
            return "training"
        membership = self.world.membership
        return "joining" if membership is not None and membership.is_late else "starting"

    def _take_scalars_from_gpus(self) -> None:
        for name, readback in self._scalars_on_gpus.copy().items():
            if readback.is_ready():
                self._scalars[name] = float(readback.get())
                self._scalars_on_gpus.pop(name, None)


def _link(peer: int, before: Traffic | None, now: Traffic, seconds: float) -> Link:
    before = before or Traffic(now.route)
    rate = (now.bytes_sent - before.bytes_sent) / seconds
    waited = (now.share_of_waiting - before.share_of_waiting) / seconds
    link = Link(peer, now.route, now.bytes_sent, rate, min(waited, 1.0))
    if now.timing is not None:
        # A newcomer's link counts from zero again.
        busy = now.timing.busy_seconds - (before.timing.busy_seconds if before.timing else 0.0)
        link.busy_share = min(max(busy / seconds, 0.0), 1.0)
        link.round_trip_seconds = now.timing.round_trip_seconds
    return link
