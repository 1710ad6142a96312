"""Explains why an operation is stalled, at no cost to operations that finish soon.

A rank that has waited for half a second asks the late peer about the operation. If the peer will
never send, it answers with a rejection that gives the reason. That travels behind all data that the
peer has sent, so it cannot be a false alarm. If the peer has not reached the operation yet, it does
not answer, and the deadlock detector looks for a cycle of waits.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from bluefog_lite.engine.diagnosis.deadlocks import DeadlockDetector
from bluefog_lite.engine.matcher import QUESTION, Matcher
from bluefog_lite.engine.operation import DATA, Operation
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.engine.wire.failure import UNEVEN_INPUTS, Failure
from bluefog_lite.engine.wire.frames import OpId
from bluefog_lite.errors import PeerLostError, StallError

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 1800.0
CHECK_EVERY = 0.25
WARN_AFTER = 60.0
_ASK_AFTER = 0.5
_ASK_EVERY = 1.0
_LARGEST_TIME_SHARE = 0.1  # With very many operations, sweeps must leave time for the work itself.
_FRONT = 256  # How many of the oldest operations each sweep looks at.
_REVOKE_AFTER = 2.0  # How long a failed call waits for peers that have yet to read its tensor.


@dataclass
class _Inquiry:
    """What has been done about one stall. Times are in seconds since the stall began."""

    asked_at: float = 0.0
    next_probe_at: float = 0.0
    has_warned: bool = False


class StallMonitor:
    """Asks about this rank's stalls and answers peers. The caller must hold the engine's lock."""

    def __init__(self, matcher: Matcher, deadlocks: DeadlockDetector) -> None:
        self.timeout = DEFAULT_TIMEOUT
        self._matcher = matcher
        self._deadlocks = deadlocks
        self._inquiries: WeakKeyDictionary[Operation, _Inquiry] = WeakKeyDictionary()
        self._next_check = self._next_sweep = 0.0
        matcher.control.subscribe(QUESTION, self._answer)

    def check(self, now: float) -> None:
        """Run the periodic work if it is due. This is cheap otherwise, so call it often."""
        if now >= self._next_check:
            self._next_check = now + CHECK_EVERY
            for callback in self._matcher.control.on_tick:
                callback()
            if now >= self._next_sweep:
                start = time.thread_time()
                self._sweep(now)
                self._next_sweep = now + (time.thread_time() - start) / _LARGEST_TIME_SHARE

    def check_soon(self) -> None:
        self._next_check = 0.0

    def _sweep(self, now: float) -> None:
        """Start the stall clock of each active operation, or investigate if it has run too long."""
        operations = list(self._matcher.active.values())
        # A long queue stalls for the same reason as its front, so the rest is left until awaited.
        awaited = (each for each in operations[_FRONT:] if each.is_awaited or each.failure)
        for operation in [*operations[:_FRONT], *awaited]:
            if operation.stalled_since is None:
                operation.stalled_since = now
                self._inquiries.pop(operation, None)
            elif now - operation.stalled_since >= min(_ASK_AFTER, self.timeout):
                self._investigate(operation, now - operation.stalled_since)

    def _investigate(self, operation: Operation, waited: float) -> None:
        """Abort, warn, ask the late peers or probe, according to the seconds waited."""
        if operation.failure is not None:
            if waited >= _REVOKE_AFTER:
                operation.abort(operation.failure)
            return
        matcher, late = self._matcher, operation.late_peers()
        names = f"rank {late[0]}" if len(late) == 1 else f"ranks {late}"
        summary = f"rank {matcher.rank} has waited {waited:.0f} s for {names}"
        if waited >= self.timeout and operation.is_awaited:
            text = f"{summary}. If that is only slow, raise bf.init(timeout={self.timeout:g})."
            operation.abort(Failure(StallError.__name__, text, tuple(late)))
            return
        inquiry = self._inquiries.setdefault(operation, _Inquiry())
        if waited >= WARN_AFTER and operation.is_awaited and not inquiry.has_warned:
            inquiry.has_warned = True
            logger.warning("%s: %s, and gives up at %g s", operation.title(), summary, self.timeout)
        # Questions about an operation that nobody waits for become less and less frequent.
        pause = _ASK_EVERY if operation.is_awaited else min(inquiry.asked_at, _ASK_EVERY * 5)
        if not inquiry.asked_at or waited >= inquiry.asked_at + pause:
            inquiry.asked_at = waited
            for peer, need in operation.waits():
                if need == DATA:
                    matcher.ask(peer, operation)
            if operation.is_awaited and waited >= inquiry.next_probe_at:
                inquiry.next_probe_at = waited + min(waited, 30.0)  # A probe may visit every rank.
                self._deadlocks.probe(operation)
            if matcher.dead:
                matcher.check_missing_peers(operation)

    def _answer(self, asker: int, question: Fields) -> None:
        """Answer a peer's question with a rejection, or stay silent if its data may still come."""
        op_id = OpId.from_json(question["op_id"])
        if self._matcher.has_started(op_id):
            failure = self._why_nothing_was_sent(asker, op_id, question)
        else:
            failure = self._why_it_will_never_start(asker, op_id)
        if failure is not None:
            self._matcher.control.reject(asker, op_id, failure)

    def _why_it_will_never_start(self, asker: int, op_id: OpId) -> Failure | None:
        """Return None if this rank may still start the operation."""
        matcher = self._matcher
        if failure := matcher.policy.earlier_failure(op_id):
            return failure
        if not matcher.has_left or matcher.may_start_after_leaving(op_id):
            return None
        if matcher.policy.handle_request_after_leaving():
            return None
        text = (
            f"rank {asker} needs rank {matcher.rank}, which has left after "
            f"{matcher.counts.get(op_id.key, 0)} such calls. Does rank {asker} make more "
            f"calls than its peers, as with an extra batch? {UNEVEN_INPUTS}"
        )
        return Failure(PeerLostError.__name__, text, (matcher.rank,))

    def _why_nothing_was_sent(self, asker: int, op_id: OpId, question: Fields) -> Failure | None:
        """Return None if the message for the asker is on its way, or is still to be sent."""
        matcher, rank = self._matcher, self._matcher.rank
        destinations: Sequence[int] | None = None
        description, failure = question["description"], None
        if operation := matcher.active.get(op_id):
            description, failure = operation.task.description, operation.failure
            step = question["step"]  # A task that differs from the asker's may lack this step.
            exchanges = operation.task.exchanges[step : step + 1]
            destinations = [send[0] for exchange in exchanges for send in exchange.sends]
        elif record := matcher.record_of(op_id):
            _, description, destinations, failure = record
        if not description:  # The call failed before it had a task.
            return failure
        if description != question["description"]:
            return Failure.different_calls(asker, question["description"], rank, description)
        if destinations and asker in destinations:
            return failure
        if destinations is None:
            what_it_did = "did not send to it"
        else:
            what_it_did = f"sent only to {sorted(set(destinations))}"
        return Failure.mismatch(
            f"rank {asker} expects data from rank {rank}, but rank {rank} {what_it_did}. "
            f"{question['advice']}".rstrip()
        )
