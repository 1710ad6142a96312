"""Logs the verdict on a job of several hosts that spends most of its time waiting.

This needs no store, and a job that does not wait sends nothing. A rank that mostly waits complains
to the first live rank, ever more seldom. That rank then asks all for their reports. It logs a
verdict once it has come to it twice in a row, since a single evaluation can make all others wait.
"""

import logging

import msgspec

from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.monitor.meter import Meter
from bluefog_lite.monitor.report import Report
from bluefog_lite.monitor.verdict import judge

logger = logging.getLogger(__name__)

_COMPLAINT, _QUESTION, _ANSWER = "waiting complaint", "waiting question", "waiting answer"
_FIRST_PAUSE, _LONGEST_PAUSE = 4.0, 600.0


class Advisor:
    """One rank's part in that. All its methods run on the thread that drives the engine."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._engine = meter, meter.world.engine
        self._next_look = self._next_question = 0.0
        self._pause = _FIRST_PAUSE
        self._answers: dict[int, Report] = {}
        self._culprit: object = None
        self._logged: set[object] = set()
        control = self._engine.control
        self._handlers = {_COMPLAINT: self._ask, _QUESTION: self._answer, _ANSWER: self._collect}
        for kind, handler in self._handlers.items():
            control.subscribe(kind, handler)
        control.on_tick.append(self._look)

    def _look(self) -> None:
        meter, now = self._meter, self._engine.clock()
        if now < self._next_look or meter.has_finished or not meter.has_whole_window():
            return
        self._next_look, live = now + _FIRST_PAUSE, meter.live_ranks()
        machines = {meter.world.latest_machines().of_rank[rank] for rank in live}
        if len(machines) > 1 and meter.report().wait_share > 0.5:
            self._next_look, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            self._send(live[0], _COMPLAINT)
        else:
            self._pause = _FIRST_PAUSE

    def _ask(self, peer: int, fields: Fields) -> None:
        if self._engine.clock() >= self._next_question and not self._meter.has_finished:
            self._next_question, self._answers = self._engine.clock() + _FIRST_PAUSE - 1, {}
            for rank in self._meter.live_ranks():
                self._send(rank, _QUESTION)

    def _answer(self, peer: int, fields: Fields) -> None:
        report = msgspec.structs.replace(self._meter.report(), scalars={}, events=[], absent=[])
        self._send(peer, _ANSWER, **msgspec.to_builtins(report))

    def _collect(self, peer: int, fields: Fields) -> None:
        self._answers[peer] = msgspec.convert(fields, Report)
        if self._answers.keys() != set(self._meter.live_ranks()):
            return
        if any(each.state != "training" for each in self._answers.values()):
            return
        verdict = judge(list(self._answers.values()))
        before, self._culprit = self._culprit, (verdict.kind, *verdict.ranks)
        if before == self._culprit and before not in self._logged and verdict.kind != "nothing":
            self._logged.add(before)
            logger.warning("%s", verdict.text)

    def _send(self, rank: int, kind: str, /, **fields: object) -> None:
        if rank == self._engine.rank:
            self._handlers[kind](rank, fields)
        else:
            self._engine.control.send(rank, kind, **fields)
