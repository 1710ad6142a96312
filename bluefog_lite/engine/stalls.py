"""Makes stalls explain themselves, at no cost to operations that finish soon.

A rank that has waited for half a second asks the peer about that operation. If the peer will
never send, it refuses, with the reason. A refusal travels behind all that the peer has sent, so
it cannot overtake the data that it denies. If the peer is not there yet it says nothing, and the
question may go on as a probe for a cycle (`deadlocks.py`).
"""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bluefog_lite.engine.deadlocks import DeadlockDetector
from bluefog_lite.engine.failure import UNEVEN_INPUTS, Failure, Rejection
from bluefog_lite.engine.operation import DATA, Operation
from bluefog_lite.errors import PeerLostError, StallError

if TYPE_CHECKING:
    from bluefog_lite.engine.engine import Engine

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 1800.0
CHECK_EVERY = 0.25
WARN_AFTER = 60.0
_ASK_AFTER = 0.5
_ASK_EVERY = 1.0
_LARGEST_SHARE = 0.1  # of a rank's time, or sweeps of many operations would leave none for them
_REVOKE_AFTER = 2.0  # how long a failed call waits for peers that have yet to read its tensor


@dataclass
class _Inquiry:
    asked_at: float = 0.0  # in seconds of waiting, like the next
    probe_at: float = 0.0
    warned: bool = False


class StallMonitor:
    def __init__(self, engine: "Engine") -> None:
        self.timeout = DEFAULT_TIMEOUT
        self.is_alert = False  # whether a peer has left or died
        self.lost: set[int] = set()
        self.deadlocks = DeadlockDetector(engine)
        self.on_check: list[Callable[[], None]] = []
        self.on_loss: list[Callable[[int], None]] = []
        self.listeners: dict[str, Callable[[int, dict[str, Any]], None]] = {}  # for other notices
        self._engine = engine
        self._departed: set[int] = set()
        self._inquiries: weakref.WeakKeyDictionary[Operation, _Inquiry] = (
            weakref.WeakKeyDictionary()
        )
        self._next_check = self._next_sweep = 0.0

    def check(self, now: float) -> None:
        """Call it often: it looks at the operations only every `CHECK_EVERY` seconds."""
        if now >= self._next_check:
            self._next_check = now + CHECK_EVERY
            for callback in self.on_check:
                callback()
            if now >= self._next_sweep:
                start = time.thread_time()
                self._sweep(now)
                self._next_sweep = now + (time.thread_time() - start) / _LARGEST_SHARE

    def check_soon(self) -> None:
        self._next_check = 0.0

    def peer_lost(self, peer: int) -> None:
        if self._engine.recovery is not None and self._engine.recovery.takes_loss(peer):
            return
        self.lost.add(peer)
        self._peer_absent()
        for callback in self.on_loss:
            callback(peer)

    def handle(self, peer: int, notice: dict[str, Any]) -> None:
        if notice["type"] == "question":
            self._answer(peer, notice)
        elif notice["type"] == "refusal":
            refusal = Rejection(peer, Failure(**notice["failure"]), notice["revoked"])
            self._engine.deliver(tuple(notice["of"]), refusal)
        elif notice["type"] == "left":
            self._departed.add(peer)
            self._peer_absent()
        elif notice["type"] in ("probe", "deadlock"):
            self.deadlocks.handle(notice)
        elif listener := self.listeners.get(notice["type"]):
            listener(peer, notice)

    def _sweep(self, now: float) -> None:
        for operation in list(self._engine.active.values()):
            if operation.stalled_since is None:
                operation.stalled_since = now
                self._inquiries.pop(operation, None)
            elif now - operation.stalled_since >= min(_ASK_AFTER, self.timeout):
                self._look_into(operation, now - operation.stalled_since)

    def _peer_absent(self) -> None:
        self.is_alert = True
        for operation in list(self._engine.active.values()):
            self.mind_absent_peers(operation)

    def mind_absent_peers(self, operation: Operation) -> None:
        for peer, need in [] if operation.done else operation.waits():
            if peer in self.lost:
                text = f"rank {self._engine.rank} needs rank {peer}, which has died."
                operation.abandon(Failure(PeerLostError.__name__, text, (peer,)))
            elif peer in self._departed and need == DATA:
                self._ask(operation, peer)

    def _look_into(self, operation: Operation, waited: float) -> None:
        if operation.failure is not None:
            if waited >= _REVOKE_AFTER:
                operation.abandon(operation.failure)
            return
        waits = operation.waits()
        late = operation.late_peers()
        story = f"rank {self._engine.rank} has waited {waited:.0f} s for {_ranks(late)}"
        if waited >= self.timeout and operation.is_wanted:
            text = f"{story}. If that is only slow, raise bf.init(timeout={self.timeout:g})."
            operation.abandon(Failure(StallError.__name__, text, tuple(late)))
            return
        inquiry = self._inquiries.setdefault(operation, _Inquiry())
        if waited >= WARN_AFTER and operation.is_wanted and not inquiry.warned:
            inquiry.warned = True
            logger.warning("%s: %s, and gives up at %g s", operation.title(), story, self.timeout)
        pause = _ASK_EVERY if operation.is_wanted else min(inquiry.asked_at, _ASK_EVERY * 5)
        if not inquiry.asked_at or waited >= inquiry.asked_at + pause:
            inquiry.asked_at = waited
            for peer, need in waits:
                if need == DATA:
                    self._ask(operation, peer)
            if operation.is_wanted and waited >= inquiry.probe_at:
                inquiry.probe_at = waited + min(waited, 30.0)  # a probe may visit every rank
                self.deadlocks.probe(operation)
            if self.lost:
                self.mind_absent_peers(operation)

    def _ask(self, operation: Operation, peer: int) -> None:
        self._engine.link(peer).notify(
            {
                "type": "question",
                "of": operation.identity,
                "step": operation.step,
                "description": operation.task.description,
                "advice": operation.task.advice,
            }
        )

    def _answer(self, asker: int, question: dict[str, Any]) -> None:
        failure = self._why_not(asker, question)
        if failure is not None:
            self._engine.refuse(asker, tuple(question["of"]), failure)

    def _why_not(self, asker: int, question: dict[str, Any]) -> Failure | None:
        """Why this rank will send the asker no more for an operation; None if it still may."""
        engine, identity = self._engine, tuple(question["of"])
        if not engine.has_begun(identity):
            if engine.recovery and (failure := engine.recovery.earlier_failure(identity)):
                return failure
            if not engine.has_left or engine.may_yet_begin(identity):
                return None
            if engine.recovery is not None:
                engine.recovery.members.resign()
                return None
            text = (
                f"rank {asker} needs rank {engine.rank}, which has left after "
                f"{engine.counts.get(identity[0], 0)} such calls. Does rank {asker} make more "
                f"calls than its peers, as with an extra batch? {UNEVEN_INPUTS}"
            )
            return Failure(PeerLostError.__name__, text, (engine.rank,))
        destinations: Sequence[int] | None = None
        description, failure = question["description"], None
        if operation := engine.active.get(identity):
            description, failure = operation.task.description, operation.failure
            exchanges = operation.task.exchanges[question["step"] :][:1]
            destinations = [send[0] for exchange in exchanges for send in exchange.sends]
        elif record := engine.record_of(identity):
            _, description, destinations, failure = record
        if not description:  # the call failed before it came to be described
            return failure
        if description != question["description"]:
            return Failure.unlike(asker, question["description"], engine.rank, description)
        if destinations and asker in destinations:
            return failure  # or else the message is on its way
        deed = (
            "did not send to it"
            if destinations is None
            else f"sent only to {sorted(set(destinations))}"
        )
        return Failure.mismatch(
            f"rank {asker} expects data from rank {engine.rank}, but rank {engine.rank} {deed}. "
            f"{question['advice']}".rstrip()
        )


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks}"
