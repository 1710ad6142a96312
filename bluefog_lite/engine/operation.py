"""One operation on one rank: the state machine that takes a task to its result or its error.

Each step sends its payloads, and passes those that it receives to its sink. The step ends when the
sink is done and no pending send is left.
"""

from typing import Any, Protocol

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.task import PIECE_BYTES, Exchange, Task
from bluefog_lite.engine.wire.control import SKIP, ControlChannel
from bluefog_lite.engine.wire.failure import Failure, PeerPolicy, Rejection, Skip
from bluefog_lite.engine.wire.frames import OpId, make_label
from bluefog_lite.engine.wire.link import Links, PendingSend
from bluefog_lite.engine.wire.messages import Message, Substitute
from bluefog_lite.errors import MismatchError
from bluefog_lite.transport.base import MAX_BODY_BYTES

# What an operation can be waiting for from a peer: the header of its message, the rest of its
# payload, or the release of this rank's pending send.
DATA, TRANSFER, RELEASE = "data", "transfer", "release"


class Owner(Protocol):
    """What an operation needs from the `Matcher` that runs it."""

    rank: int
    pool: Pool
    mixer: Mixer
    links: Links
    control: ControlChannel
    policy: PeerPolicy
    runnable: dict["Operation", None]
    urgent: set["Operation"]

    def discard(self, message: Message) -> None: ...
    def retire(self, operation: "Operation") -> None: ...


class Operation:
    """A task that has started. The caller must hold the engine's lock, except for `result`."""

    step = 0
    done = False
    failure: Failure | None = None
    cause: BaseException | None = None  # A local exception, which `result` raises unchanged.
    is_aborted = False  # This rank gave up by itself, so its peers may not know of the failure.
    is_awaited = False  # Some thread waits or polls for the result.
    is_suspended = False  # A rank was lost, and the survivors have not agreed on who is left.
    stalled_since: float | None = None  # The stall monitor sets this, and any progress clears it.
    due_at: float | None = None  # When the task's deadline passes. The first wait sets this.
    _is_sink_open = _is_sink_done = False
    _absent: frozenset[int] = frozenset()  # The peers that are left out because one end was late.
    _skipped_by: int | None = None

    def __init__(self, owner: Owner, op_id: OpId, task: Task) -> None:
        self.op_id = op_id
        self.task = task
        self.pending_sends: set[PendingSend] = set()
        self.messages: dict[tuple[int, int], Message] = {}  # By step and peer.
        self._owner = owner

    def title(self) -> str:
        """Return the name of this operation in error messages, such as "allreduce #3"."""
        return f"{self.task.description.partition(' ')[0]} {self.op_id}"

    def send(self) -> None:
        """Send the messages of the current step."""
        task, (key, count) = self.task, self.op_id
        exchange = task.exchanges[self.step]
        prepare, exchange.prepare = exchange.prepare, None
        if prepare is not None:
            prepare()
        label = make_label(key, task.description)
        envelope = (label, task.addressed, self.step, count, exchange.rows)
        for peer, payload, weight in exchange.sends:
            link = self._owner.links[peer]
            pending = link.send(envelope, payload, weight, task.sends_user_memory)
            if pending is not None and not task.peers_keep_payloads:
                self.track(pending)

    def track(self, pending: PendingSend) -> None:
        """Keep the current step from ending before this send has."""
        pending.on_done = self._send_done
        self.pending_sends.add(pending)
        self._mark_urgent()

    def receive(self, message: Message | Rejection) -> None:
        """Take a message or a rejection for this operation, and check it against the task."""
        if self.failure is not None:
            message.close()
        elif isinstance(message, Skip) and self.task.deadline is not None:
            self._skipped_by = message.peer
            self._go_without(message.peer)
        elif isinstance(message, Rejection):
            if not self.is_suspended:  # It could be about an attempt that the peer has dropped.
                self._handle_rejection(message)
        elif not self._expects(message.step, message.peer):
            self._owner.discard(message)
        elif message.description != self.task.description:
            message.close()
            own_call = self._owner.rank, self.task.description
            self.fail(Failure.different_calls(*own_call, message.peer, message.description))
        else:
            self.messages[message.step, message.peer] = message
            if not message.is_inline:
                message.on_arrival = self.wake
                self._mark_urgent()
            self.wake()

    def wake(self) -> None:
        """Have the matcher call `advance`, because something has changed."""
        self.stalled_since = None
        self._owner.runnable[self] = None

    def advance(self) -> None:
        """Run as many steps as the messages that have arrived allow."""
        try:
            while not self.done:
                if self.failure is not None:
                    if not (self.pending_sends and self.task.sends_user_memory):
                        self._end()
                    return
                if self.is_suspended or not (self._is_sink_done or self._read()):
                    return
                if self.pending_sends:
                    return
                self._next_step()
        except BaseException as error:
            self.abort(Failure.raised(self._owner.rank, error), error)
            if not isinstance(error, Exception):
                raise

    def advance_if_inline(self) -> None:
        """Advance without polling, unless a payload is not inline and may have been revoked."""
        if all(message.is_inline for message in self.messages.values()):
            self.advance()

    def waits(self) -> list[tuple[int, str]]:
        """Return the peers that hold up the current step, each with what is needed from it."""
        if self.is_suspended:
            return []
        waits = [(pending.peer, RELEASE) for pending in self.pending_sends]
        if self.failure is None and not self._is_sink_done:
            for peer in self.task.exchanges[self.step].sources:
                message = self.messages.get((self.step, peer))
                if message is None or message.is_in_transit():
                    waits.append((peer, DATA if message is None else TRANSFER))
        return waits

    def late_peers(self) -> list[int]:
        """Return the peers to blame for a wait.

        Late senders come first, since a peer that is slow to read may be waiting for one of them.
        """
        waits = self.waits()
        senders = {peer for peer, need in waits if need != RELEASE}
        return sorted(senders or {peer for peer, _ in waits})

    def skip_late_peers(self, only_if_behind: bool) -> None:
        """Go on without the peers that have not begun this exchange, and tell them to do the same.

        With `only_if_behind`, these are only the peers that have sent nothing since the last skip.
        Otherwise the operation also stops waiting for any peer to read this rank's payload.
        """
        for peer, need in self.waits():
            link = self._owner.links[peer]
            if need == DATA and (link.is_behind or not only_if_behind):
                link.was_skipped = link.is_behind = True
                self._owner.control.send(peer, SKIP, op_id=self.op_id)
                self._go_without(peer)
        if not only_if_behind:
            self.pending_sends.clear()
            self.wake()

    def _go_without(self, peer: int) -> None:
        self._absent |= {peer}
        self.pending_sends = {each for each in self.pending_sends if each.peer != peer}
        if not self._is_sink_done and (message := self.messages.pop((self.step, peer), None)):
            message.close()
        self.wake()

    def fail(self, failure: Failure) -> None:
        """Stop, and reject the later steps, so that the failure reaches every rank.

        If peers are still reading a tensor of the user's, the operation ends when they have done.
        """
        if self.failure is not None or self.done:
            return
        self.failure = failure
        self._close_messages()
        later = self.task.exchanges[self.step + 1 :]
        for peer in {peer for exchange in later for peer, _, _ in exchange.sends}:
            self._owner.control.reject(peer, self.op_id, failure)
        self.wake()

    def abort(self, failure: Failure, cause: BaseException | None = None) -> None:
        """Fail and end at once. Peers that have yet to read the user's tensor fail too."""
        self._owner.policy.on_abort()
        if self.done:
            return
        if self.failure is None:
            self.cause, self.is_aborted = cause, True
            self.fail(failure)
        if self.task.sends_user_memory:
            # An interrupt can keep a send out of `pending_sends`, so go by the task instead.
            for peer, payload, _ in self.task.exchanges[self.step].sends:
                if len(payload.view) > MAX_BODY_BYTES:  # A smaller payload was copied.
                    reason = self.failure or failure
                    self._owner.control.reject(peer, self.op_id, reason, revoked=True)
        self._end()

    def restart(self, op_id: OpId, task: Task) -> None:
        """Replace this attempt with another. The peers are not told, since they do the same."""
        self._close_messages()
        for pending in self.pending_sends:
            pending.on_done = None
        self._owner.retire(self)
        self.op_id, self.task, self.step = op_id, task, 0
        self.pending_sends, self.messages = set(), {}
        self.is_suspended = self._is_sink_open = self._is_sink_done = False
        self.stalled_since = None

    def end_early(self) -> None:
        """End a collective that has its result, without waiting for the rest of its barrier."""
        self._close_messages()
        self._end()

    def result(self) -> Any:
        """Return the result of an operation that is done, or raise its error. Call this once."""
        task, self.task = self.task, Task(self.task.description, ())
        if self.failure is None:
            return task.finish() if task.finish else None
        if task.undo:
            task.undo()
        error = self.cause or self.failure.exception(self.title())
        if isinstance(error, MismatchError) and (hint := self._owner.policy.mismatch_hint):
            error.add_note(hint)
        raise error

    def _expects(self, step: int, peer: int) -> bool:
        exchanges = self.task.exchanges
        is_source = self.step <= step < len(exchanges) and peer in exchanges[step].sources
        return is_source and peer not in self._absent

    def _handle_rejection(self, rejection: Rejection) -> None:
        """Fail if a needed message will not come. From `Task.commits_at` on, go on without it."""
        if rejection.peer is None:
            if not self._is_committed(self.step):
                self.fail(rejection.failure)
            return
        for step in range(self.step, len(self.task.exchanges)):
            if self._expects(step, rejection.peer) and (
                rejection.revoked or (step, rejection.peer) not in self.messages
            ):
                if not self._is_committed(step):
                    self.fail(rejection.failure)
                    return
                assert self.task.left_out is not None
                self.task.left_out[rejection.peer] = rejection.failure
                exchange = self.task.exchanges[step]
                exchange.sources = [peer for peer in exchange.sources if peer != rejection.peer]
                self.wake()

    def _is_committed(self, step: int) -> bool:
        return self.task.commits_at is not None and step >= self.task.commits_at

    def _read(self) -> bool:
        """Pass what has arrived to the sink, and return whether the step may end."""
        exchange, owner = self.task.exchanges[self.step], self._owner
        may_substitute = owner.policy.substitutes_lost_peers or self.task.deadline is not None
        if may_substitute and not self._has_whole_inputs(exchange):
            return False
        messages = []
        for peer in exchange.sources:
            message = self.messages.get((self.step, peer))
            if message is None:
                return False
            messages.append(message)
        if exchange.sink is not None:
            if not self._is_sink_open:
                self._is_sink_open = True
                for pending in self.pending_sends:
                    if message := self.messages.get((self.step, pending.peer)):
                        message.opposite = pending
                exchange.sink.open(messages, owner.pool)
            if not exchange.sink.drain(owner.mixer):
                return False
        self._is_sink_done = True
        all_inline = True
        for message in messages:
            message.close()
            all_inline = all_inline and message.is_inline
        if not all_inline:
            self.wake()  # One more poll shows whether a payload was revoked while it was read.
        return all_inline

    def _has_whole_inputs(self, exchange: Exchange) -> bool:
        """Receive all payloads before the sink sees any, so that a lost source can be replaced."""
        if exchange.substitute is None:
            return True
        is_whole = True
        for peer in exchange.sources:
            message = self.messages.get((self.step, peer))
            is_missing = peer in self._owner.links.excluded or peer in self._absent
            if is_missing and not isinstance(message, Substitute):
                message = self.messages[self.step, peer] = Substitute(peer, *exchange.substitute)
                self._is_sink_open = False
            if message is not None and message.needs_fetch:
                message.fetch(self._owner.pool.take(message.nbytes), PIECE_BYTES)
                message.needs_fetch = False
            is_whole = is_whole and message is not None and not message.is_in_transit()
        return is_whole

    def _next_step(self) -> None:
        if self.step + 1 == len(self.task.exchanges):
            self._end()
        else:
            self.step += 1
            self._is_sink_open = self._is_sink_done = False
            self.stalled_since = None
            self.send()

    def _end(self) -> None:
        self.done = True
        if self.task.deadline is not None:
            self.task.deadline.record(self._skipped_by)
        self.messages.clear()
        self._owner.retire(self)
        self.task.exchanges = ()  # This frees the payloads, even if the handle lives on.
        if self.task.on_end is not None:
            self.task.on_end()

    def _close_messages(self) -> None:
        for message in self.messages.values():
            message.close()

    def _send_done(self, pending: PendingSend) -> None:
        self.pending_sends.discard(pending)
        self.wake()

    def _mark_urgent(self) -> None:
        """Have the background thread keep polling, since peers depend on this operation."""
        if not self.task.is_passive:
            self._owner.urgent.add(self)
