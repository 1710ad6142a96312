"""What happens to this rank's operations when a peer is lost and the job goes on.

A neighbor exchange uses its substitute payload in place of the lost peer's, and finishes.

A collective ends with a barrier, so no rank returns from it before all ranks have the result. When
a rank is lost, each survivor suspends its collectives, starts no new call, and reports how far it
has come. All reports together give the *view change*. Under each key, it names the last call that
any survivor had started. Later calls use the new view. A suspended collective simply ends if all
survivors have its result. Otherwise no rank has returned from it, and all of them retry it.

A newcomer is *admitted* by a view change that happens while all others are paused at
the same place in their scripts. It takes over their counts, so its calls match theirs from then on.

The `membership` package decides who is lost, and carries the reports between the ranks.
"""

import copy
import sys
from collections.abc import Callable, Collection
from typing import Any, Protocol

from bluefog_lite.engine.handle import Result
from bluefog_lite.engine.marks import Marks
from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.task import Retry, Task
from bluefog_lite.engine.wire.failure import Failure, PeerPolicy
from bluefog_lite.engine.wire.frames import ONE_SIDED, REQUEST, SHUTDOWN, OpId, OpKey
from bluefog_lite.engine.wire.link import PendingSend
from bluefog_lite.engine.wire.messages import Message
from bluefog_lite.errors import PeerLostError, StallError

# Both travel through the store as JSON. See `Recovery.report` and `merge_reports`.
Report = dict[str, Any]
ViewChange = dict[str, Any]

_ITERATIONS = OpKey(name="of the training loop")


class Listener(Protocol):
    """What the engine tells the membership layer. It calls these with its lock held."""

    def connection_closed(self, peer: int) -> None:
        """The connection to a peer has closed."""

    def resign(self) -> None:
        """This rank has left, but a peer still needs it."""

    def give_up(self, why: str) -> None:
        """This rank cannot go on."""


class Recovery(PeerPolicy):
    """The policy of a job that goes on without lost ranks.

    Any thread may call the methods that this class adds to `PeerPolicy`.

    Attributes:
        is_changing_view: True from when a rank is lost until the survivors agree on the new view.
        is_over: True once all ranks have left, after which a closed connection is no failure.
        error: Why this rank has stopped, if it has.
        marks: The counts on which the ranks agree at each view change, besides those of calls.
    """

    substitutes_lost_peers = True
    can_revoke = False  # An interrupted rank drops out in silence, so that its peers do not fail.

    def __init__(self, matcher: Matcher, progress: Progress, listener: Listener) -> None:
        self.is_changing_view = False
        self.is_over = False
        self.error: PeerLostError | None = None
        self.marks = Marks(matcher)
        self._matcher = matcher
        self._progress = progress
        self._listener = listener
        self._last_counts: list[dict[OpKey, int]] = []  # For each past epoch, its last calls.
        self._reserved: dict[OpKey, int] = {}  # Calls that have an epoch but may not have started.
        self._lost: set[int] = set()
        self._still_read: list[PendingSend] = []  # Peers may read these, so none is reused.
        matcher.links.excluded = self._lost

    def is_active(self) -> bool:
        return self.error is None and not self.is_over

    @property
    def epoch(self) -> int:
        """The latest epoch that new calls can belong to."""
        return len(self._last_counts)

    def has_ended(self, epoch: int) -> bool:
        """Return whether the view change that ends an epoch has begun."""
        with self._matcher.lock:
            return self.is_changing_view or self.epoch > epoch

    def set_members(self, endpoints: dict[int, int]) -> None:
        """Say which process holds each rank of a job that others may join. The rest are absent."""
        matcher = self._matcher
        with matcher.lock:
            self._lost.update(range(matcher.size))
            self._lost.difference_update(endpoints)
            matcher.router.assign(endpoints)

    def count_iteration(self) -> tuple[int, int]:
        """Count a pass through the training loop like a call. Return its epoch and its number."""
        return self.epoch_of_next(_ITERATIONS), self.use_up_count(_ITERATIONS)

    def use_up_count(self, key: OpKey) -> int:
        """Count a call that starts no operation, so that later ones can belong to a later epoch."""
        with self._matcher.lock:
            return self._matcher.next_id(key).count

    def reserve_mark(self, name: str, count: int) -> None:
        """Advance a mark between two view changes, so that the next one knows of it."""
        self._once_view_is_stable(lambda: self.marks.advance(name, count))

    def last_mark(self, name: str, epoch: int) -> int:
        """Return the highest value of a mark that any survivor knew when an epoch ended."""
        return self._last_counts[epoch].get(OpKey(name=name), 0)

    def has_collectives(self) -> bool:
        with self._matcher.lock:
            return bool(self._collectives())

    def is_a_peer_ahead(self) -> bool:
        """Return whether a live peer has begun a call that this rank has not."""
        with self._matcher.lock:
            return any(
                isinstance(message, Message) and not message.link.is_closed
                for op_id, messages in self._matcher.unexpected.items()
                for message in messages
                if not op_id.key.epoch
            )

    def admit(self, change: ViewChange, epoch: int, endpoints: dict[int, int]) -> None:
        """Enter the epoch in which these processes take part. This rank may be one of them."""
        matcher, last_calls = self._matcher, dict(map(OpId.from_json, change["last_calls"]))
        with matcher.lock:
            if not self.is_active():
                return
            self._announce_view_change()
            matcher.advance()  # Earlier calls must replace the lost peers while those are lost.
            if matcher.rank in endpoints:
                matcher.counts.update(last_calls)
            # A newcomer has made no calls in the epochs that it has missed.
            self._last_counts += [{}] * (epoch - 1 - self.epoch) + [last_calls]
            for rank in endpoints:
                matcher.drop_unexpected(rank, list(matcher.unexpected))
            matcher.router.assign(endpoints)
            matcher.departed.difference_update(endpoints)
            self._lost.difference_update(endpoints)
            for rank in endpoints:
                matcher.links.reopen(rank)
            self.wake_waiters()

    def epoch_of_next(self, key: OpKey) -> int:
        """Return the epoch of the next call under a key. It stays, even if a rank is lost."""

        def reserve() -> int:
            count = self._reserved[key] = self._matcher.counts.get(key, 0) + 1
            epoch = len(self._last_counts)
            while epoch and count <= self._last_counts[epoch - 1].get(key, 0):
                epoch -= 1
            return epoch

        return self._once_view_is_stable(reserve)

    def start_collective(self, key: OpKey, build: Callable[[int], Task]) -> Operation:
        """Start `build(epoch)` for the latest epoch.

        If other ranks started this call before the last view change, it joins their retry.
        """

        def start() -> Operation:
            matcher, epoch = self._matcher, len(self._last_counts)
            task, count = build(epoch), matcher.counts.get(key, 0) + 1
            if not epoch or count > self._last_counts[-1].get(key, 0):
                return matcher.start(key, task)
            matcher.skip(key, None)
            matcher.counts[key.in_epoch(epoch)] = count - 1
            return matcher.start(key.in_epoch(epoch), task)

        return self._once_view_is_stable(start)

    def begin_view_change(self, lost: Collection[int]) -> None:
        """Stop all traffic with the lost ranks, suspend the collectives, and hold new calls."""
        matcher = self._matcher
        with matcher.lock:
            if not self.is_active():
                return
            self.is_changing_view = True
            matcher.take_over_fast_calls()
            self._announce_view_change()
            self._lost.update(lost)
            matcher.links.have_changed = True
            for rank in lost:
                matcher.links[rank].close()
                matcher.router.transport(rank).forget(matcher.router.endpoint(rank))
                for callback in matcher.control.on_loss:
                    callback(rank)
            for operation in matcher.active.values():
                operation.is_suspended = operation.task.retry is not None
                operation.wake()
            self.wake_waiters()

    def report(self) -> Report:
        """Return how far this rank has come, with the collectives whose result it has or lacks.

        "started" has the last call under each key. "reserved" has the last call that
        `epoch_of_next` has given an epoch, which may not have started yet.
        """
        with self._matcher.lock:
            started = [
                OpId(key, count)
                for key, count in self._matcher.counts.items()
                if not key.epoch and not key.name.startswith((ONE_SIDED, REQUEST))
            ]
            report: Report = {"started": started + self.marks.as_calls(), "has": [], "lacks": []}
            report["reserved"] = list(self._reserved.items())
            for op_id, operation, retry in self._collectives():
                report["has" if operation.step >= retry.result_at else "lacks"].append(op_id)
            return report

    def finish_view_change(self, change: ViewChange) -> None:
        """End or retry each suspended collective, and let new calls start."""
        matcher = self._matcher
        lacking = {OpId.from_json(op_id): set(ranks) for op_id, ranks in change["lacking"]}
        with matcher.lock:
            if not self.is_active():
                return
            self._last_counts.append(dict(map(OpId.from_json, change["last_calls"])))
            self.is_changing_view, epoch = False, len(self._last_counts)
            for op_id, operation, retry in self._collectives():
                if op_id in lacking and lacking[op_id].isdisjoint(retry.ranks):
                    operation.end_early()
                    continue
                key = op_id.key.in_epoch(epoch)
                matcher.counts[key] = op_id.count
                try:
                    operation.restart(OpId(key, op_id.count), retry.build(epoch))
                    matcher.launch(operation)
                except Exception as error:
                    operation.abort(Failure.raised(matcher.rank, error), error)
            self.wake_waiters()

    def end(self) -> None:
        """Record that some rank has passed the shutdown barrier, so that all ranks have left."""
        with self._matcher.lock:
            if not self.is_active():
                return
            self.is_over, self.is_changing_view = True, False
            for op_id, operation, _ in self._collectives():
                if op_id.key.name == SHUTDOWN:
                    operation.end_early()
            self.wake_waiters()

    def stop(self, error: PeerLostError, on_stop: Callable[[], None]) -> None:
        """Fail all operations, but tell no peer, since the peers must not fail with this rank.

        Only the first call has an effect. It runs `on_stop` before any waiting thread resumes.
        """
        matcher = self._matcher
        with matcher.lock:
            if self.error is not None:
                return
            self.error = error
            matcher.take_over_fast_calls()
            matcher.links.excluded, matcher.links.have_changed = range(matcher.size), True
            operations = list(matcher.active.values())
            for link in matcher.links.values():
                self._still_read += link.close()
            for operation in operations:
                operation.abort(Failure.mismatch(str(error)), copy.copy(error))
            on_stop()
            self.wake_waiters()

    def handle_disconnect(self, peer: int) -> bool:
        if not self.is_over:
            self._listener.connection_closed(peer)
        return not self.is_over

    def handle_request_after_leaving(self) -> bool:
        self._listener.resign()
        return True

    def on_abort(self) -> None:
        """Drop out of the job after Ctrl-C, since the broken call would fail on the peers too."""
        if (error := sys.exception()) is not None and not isinstance(error, Exception):
            self._listener.give_up(f"a call was interrupted by {type(error).__name__}")

    def on_thread_error(self, text: str) -> None:
        self._listener.give_up(text)

    def raise_if_stopped(self) -> None:
        if self.error is not None:
            self._matcher.raise_if_broken()
            raise PeerLostError(str(self.error), self.error.ranks)

    def earlier_failure(self, op_id: OpId) -> Failure | None:
        if op_id.key.epoch:
            for other, _, _, failure in reversed(self._matcher.history):
                if failure is not None and OpId(*other).first_attempt() == op_id.first_attempt():
                    return failure
        return None

    def _once_view_is_stable(self, action: Callable[[], Result]) -> Result:
        """Wait until no view change is in progress, and run `action` before another can begin."""
        matcher, deadline = self._matcher, None
        while True:
            with matcher.lock:
                if self._is_stable():
                    return action()
            timeout = self._progress.stalls.timeout
            deadline = deadline or matcher.clock() + timeout
            if matcher.clock() > deadline:
                raise StallError(f"the survivors have not agreed on the members in {timeout:g} s")
            self._wait_until_stable(deadline)

    def _wait_until_stable(self, deadline: float) -> None:
        self._progress.wait_until(lambda: self._is_stable() or self._matcher.clock() > deadline)

    def _announce_view_change(self) -> None:
        for callback in self._matcher.control.on_view_change:
            callback()

    def _is_stable(self) -> bool:
        self.raise_if_stopped()
        return not self.is_changing_view

    def _collectives(self) -> list[tuple[OpId, Operation, Retry]]:
        """Return the collectives in progress, in the order of the ids of their first attempts."""
        found = [
            (op_id.first_attempt(), operation, operation.task.retry)
            for op_id, operation in self._matcher.active.items()
            if operation.task.retry is not None and operation.failure is None
        ]
        return sorted(found, key=lambda each: each[0])

    def wake_waiters(self) -> None:
        """Have the threads that wait in the engine look at their conditions again."""
        self._matcher.router.wake()
        self._progress.continue_in_background()


def merge_reports(reports: dict[int, Report]) -> ViewChange:
    """Compute the view change from the report of each survivor.

    Returns:
        A dict. "last_calls" has the id of the last call of the old view under each key. "lacking"
        pairs each collective whose result some rank has with the ranks that lack that result.
    """

    def ids(report: Report, field: str) -> list[OpId]:
        return [OpId.from_json(each) for each in report[field]]

    last_calls: dict[OpKey, int] = {}
    for report in reports.values():
        for key, count in ids(report, "started") + ids(report, "reserved"):
            last_calls[key] = max(count, last_calls.get(key, 0))

    finished_somewhere = {op_id for report in reports.values() for op_id in ids(report, "has")}
    lacking: dict[OpId, list[int]] = {op_id: [] for op_id in sorted(finished_somewhere)}
    for rank, report in reports.items():
        started, unfinished = dict(ids(report, "started")), ids(report, "lacks")
        for op_id, ranks in lacking.items():
            if op_id in unfinished or op_id.count > started.get(op_id.key, 0):
                ranks.append(rank)
    return {"last_calls": list(last_calls.items()), "lacking": list(lacking.items())}
