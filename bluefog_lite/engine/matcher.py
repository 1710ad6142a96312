"""Matches the messages that arrive with this rank's operations.

There is no coordinator. Ranks that make the same calls give each operation the same `OpId`, and
every message carries that id. A message is stored if its operation has not started on this rank
yet, and is dropped if the operation has already ended.
"""

import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.operation import DATA, Operation, Owner
from bluefog_lite.engine.task import Task
from bluefog_lite.engine.timeline import Timeline
from bluefog_lite.engine.wire import frames
from bluefog_lite.engine.wire.control import REJECTION, SKIP, ControlChannel, Fields
from bluefog_lite.engine.wire.failure import Failure, PeerPolicy, Rejection, Skip
from bluefog_lite.engine.wire.frames import OpId, OpKey
from bluefog_lite.engine.wire.link import Links, PendingSend
from bluefog_lite.engine.wire.messages import MESSAGE_TYPES, Message
from bluefog_lite.errors import BluefogError, PeerLostError
from bluefog_lite.transport.base import Router
from bluefog_lite.transport.threads import ThreadError

logger = logging.getLogger(__name__)

QUESTION = "question"
_LEFT = "left"

# What is remembered of an operation that has ended: its id, description, destinations and failure.
# It is a plain tuple, which the fast path makes more quickly than a named one.
Record = tuple[tuple[OpKey, int], str, Sequence[int], Failure | None]


class FastCall(Protocol):
    """A small call that the fast path has sent, and that has no `Operation` yet."""

    def receive(self, spin: bool) -> bool: ...
    def to_operation(self) -> Operation: ...


class Matcher:
    """The state of the engine. The caller must hold `lock` for every method.

    Attributes:
        counts: How many operations have started under each key.
        active: The operations that have started and not ended.
        fast_calls: The unfinished calls of the fast path, in the order in which they were sent.
        unexpected: The messages whose operations have not started on this rank yet.
        runnable: The operations that may be able to advance, as an ordered set.
        urgent: The operations that peers need this rank to keep polling for.
        history: The latest operations that have ended, for answering the questions of peers.
        dead: The peers whose connections have closed.
        departed: The peers that have announced that they will start no more operations.
        error: The error of a background thread. It is permanent, as messages may have been lost.
        serve: Starts this rank's side of a window request. It is None while there are no windows.
        make_operation: Constructs operations. A timeline replaces it, in order to trace them.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        router: Router,
        pool: Pool,
        mixer: Mixer,
        clock: Callable[[], float],
    ) -> None:
        self.rank = rank
        self.size = size
        self.router = router
        self.pool = pool
        self.mixer = mixer
        self.clock = clock
        self.lock = threading.RLock()
        self.links = Links(router)
        self.control = ControlChannel(self.links, self.lock)
        self.policy = PeerPolicy()
        self.make_operation: Callable[[Owner, OpId, Task], Operation] = Operation
        self.timeline: Timeline | None = None
        self.counts: dict[OpKey, int] = {}
        self.active: dict[OpId, Operation] = {}
        self.fast_calls: OrderedDict[tuple[OpKey, int], FastCall] = OrderedDict()
        self.unexpected: dict[OpId, list[Message | Rejection]] = {}
        self.runnable: dict[Operation, None] = {}
        self.urgent: set[Operation] = set()
        self.history: deque[Record] = deque(maxlen=1024)
        self.dead: set[int] = set()
        self.departed: set[int] = set()
        self.has_left = False  # Whether this rank has announced that it will start no more.
        self.error: ThreadError | None = None
        self.serve: Callable[[Message], None] | None = None
        self._has_warned_of_discard = False
        self.control.subscribe(REJECTION, self._on_rejection)
        self.control.subscribe(SKIP, self._on_skip)
        self.control.subscribe(_LEFT, self._on_peer_left)

    def next_id(self, key: OpKey) -> OpId:
        """Advance the count under a key, and return the id of the new call."""
        self.counts[key] = count = self.counts.get(key, 0) + 1
        return OpId(key, count)

    def start(self, key: OpKey, task: Task, sent: Sequence[PendingSend] | None = None) -> Operation:
        """Start a task. If the fast path has sent its first messages, `sent` holds those sends."""
        return self.launch(self.make_operation(self, self.next_id(key), task), sent)

    def launch(self, operation: Operation, sent: Sequence[PendingSend] | None = None) -> Operation:
        """Start an operation that already has its id."""
        self.active[operation.op_id] = operation
        if len(operation.task.exchanges) > 1:
            self.urgent.add(operation)
        try:
            if sent is None:
                operation.send()
            for pending in sent or ():
                operation.track(pending)
        except BaseException as error:
            operation.abort(Failure.raised(self.rank, error), error)
            raise
        finally:
            for message in self.unexpected.pop(operation.op_id, ()):
                operation.receive(message)
        self.runnable[operation] = None
        if self.dead or self.departed:
            self.check_missing_peers(operation)
        return operation

    def skip(self, key: OpKey, failure: Failure | None) -> None:
        """Count a call that will send nothing, so that later calls still match."""
        op_id = self.next_id(key)
        self.history.append((op_id, "", (), failure))
        for message in self.unexpected.pop(op_id, ()):
            message.close()

    def refuse_window_request(self, message: Message) -> None:
        """Record a failure in place of the operation. The peer gets that when it asks."""
        error = BluefogError("it has no such window")
        self.skip(message.op_id.key, Failure.raised(self.rank, error))

    def step(self) -> bool:
        """Handle the frames that have arrived, without blocking. Return whether anything moved."""
        while self.fast_calls and next(iter(self.fast_calls.values())).receive(spin=False):
            pass
        arrivals, pulls, links = self.router.poll(), [], self.links
        for peer, frame in arrivals:
            if peer in links.excluded:
                continue
            if frame is None:
                self._on_disconnect(peer)
            elif frame[0] in MESSAGE_TYPES:
                message = MESSAGE_TYPES[frame[0]](links[peer], frame)
                self.deliver(message.op_id, message)
            elif frame[0] == frames.CONTROL:
                self.control.dispatch(peer, frame)
            elif frame[0] == frames.PULL:
                pulls.append((peer, frame))
            else:
                links[peer].handle(frame)
        moved = bool(arrivals or self.runnable)
        try:
            if self.runnable:
                self.advance()
        finally:
            # Pulls are served last, or this rank's own pulls would queue behind all that data.
            for peer, frame in pulls:
                links[peer].handle(frame)
        return moved

    def advance(self) -> None:
        """Let each runnable operation go as far as it can."""
        runnable, self.runnable = self.runnable, {}
        try:
            for operation in runnable:
                operation.advance()
        except BaseException:  # An interrupt in one operation must not strand the others.
            self.runnable.update(runnable)
            raise

    def deliver(self, op_id: OpId, message: Message | Rejection) -> None:
        """Give a message to its operation, store it if it is early, or drop it if it is late.

        A window request has no matching call by the user, so its arrival starts the operation.
        """
        operation = self.active.get(op_id)
        if operation is None and op_id in self.fast_calls:
            operation = self.fast_calls[op_id].to_operation()
        if operation is not None:
            operation.receive(message)
        elif self.has_started(op_id):
            self.discard(message)
        elif op_id.key.name.startswith(frames.ONE_SIDED) and isinstance(message, Message):
            self.unexpected[op_id] = [message]
            if self.serve is None:
                self.refuse_window_request(message)
            else:
                self.serve(message)
        elif self.has_left and not self.may_start_after_leaving(op_id):
            message.close()
        else:
            self.unexpected.setdefault(op_id, []).append(message)

    def discard(self, message: Message | Rejection) -> None:
        """Drop a message that no operation wants, and warn once if the user addressed it here."""
        message.close()
        if isinstance(message, Message) and message.link.was_skipped:
            message.link.is_behind = False  # It is moving, so a wait lets it catch up.
        elif isinstance(message, Message) and message.addressed and not self._has_warned_of_discard:
            record = self.record_of(message.op_id)
            failure = record[-1] if record else None
            if failure is None:  # A failed call raises its own error.
                self._has_warned_of_discard = True
                logger.warning(
                    "rank %d dropped the data of %s from rank %d, which it had not listed as a "
                    "source. Sources here should mirror destinations there.",
                    *(self.rank, message.description, message.peer),
                )

    def retire(self, operation: Operation) -> None:
        """Move an operation from the active ones to the history."""
        del self.active[operation.op_id]
        self.urgent.discard(operation)
        task = operation.task
        destinations = [send[0] for exchange in task.exchanges for send in exchange.sends]
        self.history.append((operation.op_id, task.description, destinations, operation.failure))

    def take_over_fast_calls(self) -> None:
        """Turn each unfinished call of the fast path into an ordinary operation."""
        for call in list(self.fast_calls.values()):
            call.to_operation()

    def needs_driving(self) -> bool:
        """Return whether peers depend on this rank polling, even while its user computes."""
        return bool(self.urgent) or self.serve is not None or self.router.is_busy()

    def has_started(self, op_id: OpId) -> bool:
        return op_id.count <= self.counts.get(op_id.key, 0)

    def may_start_after_leaving(self, op_id: OpId) -> bool:
        """Return whether this is a final barrier, or a retry of an operation that has started."""
        return op_id.key.name.startswith(frames.SHUTDOWN) or self.has_started(op_id.first_attempt())

    def record_of(self, op_id: OpId) -> Record | None:
        """Return the history's record of an operation, or None if it has none any more."""
        return next((record for record in reversed(self.history) if record[0] == op_id), None)

    def raise_if_broken(self) -> None:
        if (error := self.error) is not None:
            raise BluefogError(f"rank {self.rank} cannot go on: {error}") from error.__cause__

    def leave(self) -> None:
        """Tell the peers that this rank will start nothing more. It finishes what it started."""
        self.has_left = True
        for op_id in [each for each in self.unexpected if not self.may_start_after_leaving(each)]:
            for message in self.unexpected.pop(op_id):
                message.close()
        for peer in self.links:
            self.control.send(peer, _LEFT)

    def check_missing_peers(self, operation: Operation) -> None:
        """Abort an operation that waits for a dead peer, and ask each peer that has left."""
        if operation.done:
            return
        for peer, need in operation.waits():
            if peer in self.dead:
                text = (
                    f"rank {self.rank} needs rank {peer}, which {self.router.cause_of_loss(peer)}."
                )
                operation.abort(Failure(PeerLostError.__name__, text, (peer,)))
            elif peer in self.departed and need == DATA:
                self.ask(peer, operation)

    def ask(self, peer: int, operation: Operation) -> None:
        """Ask a peer whether it will still send for an operation. `stalls.py` gives the answer."""
        task = operation.task
        details = {"step": operation.step, "description": task.description, "advice": task.advice}
        self.control.send(peer, QUESTION, op_id=operation.op_id, **details)

    def _on_rejection(self, peer: int, fields: Fields) -> None:
        rejection = Rejection(peer, Failure(**fields["failure"]), fields["revoked"])
        self.deliver(OpId.from_json(fields["op_id"]), rejection)

    def _on_skip(self, peer: int, fields: Fields) -> None:
        op_id = OpId.from_json(fields["op_id"])
        self.drop_unexpected(peer, [op_id])  # The peer's memory must not wait for this rank.
        self.deliver(op_id, Skip(peer))

    def drop_unexpected(self, peer: int, op_ids: Iterable[OpId]) -> None:
        """Drop what a peer has sent for these operations, if they have not started here."""
        for op_id in op_ids:
            messages = self.unexpected.pop(op_id, [])
            if kept := [each for each in messages if each.peer != peer]:
                self.unexpected[op_id] = kept
            for message in messages:
                if message.peer == peer:
                    message.close()

    def _on_peer_left(self, peer: int, fields: Fields) -> None:
        self.departed.add(peer)
        for operation in list(self.active.values()):
            self.check_missing_peers(operation)

    def _on_disconnect(self, peer: int) -> None:
        if self.policy.handle_disconnect(peer):
            return
        self.dead.add(peer)
        for operation in list(self.active.values()):
            self.check_missing_peers(operation)
        for callback in self.control.on_disconnect:
            callback(peer)
