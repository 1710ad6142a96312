"""One operation on one rank, from its first send to its result or its error."""

from typing import TYPE_CHECKING, Any

from bluefog_lite.engine import frames
from bluefog_lite.engine.failure import Failure, Rejection
from bluefog_lite.engine.link import PendingSend
from bluefog_lite.engine.messages import Message, StandIn
from bluefog_lite.engine.sinks import PIECE_BYTES
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.transport.base import LONGEST_BODY

if TYPE_CHECKING:
    from bluefog_lite.engine.engine import Engine

# What a rank can be waiting for from a peer: its header, its payload, or the end of a loan.
DATA, TRANSFER, RELEASE = "data", "transfer", "release"


class Operation:
    """A task under way. The engine's lock guards it."""

    step = 0
    done = False
    failure: Failure | None = None
    cause: BaseException | None = None  # an error of this rank's own, raised as it is
    is_abandoned = False  # this rank has given up by itself, so its peers may not know
    is_wanted = False  # someone waits or polls for it
    is_suspended = False  # a rank is lost, and the others have yet to agree on what follows
    stalled_since: float | None = None  # set by the stall monitor, and reset by any progress
    _opened = _drained = False

    def __init__(self, engine: "Engine", identity: frames.Identity, task: Task) -> None:
        self.identity = identity
        self.task = task
        self.loans: set[PendingSend] = set()
        self._engine = engine
        self.messages: dict[tuple[int, int], Message] = {}  # by step and peer

    def title(self) -> str:
        key, count = self.identity
        return " ".join(filter(None, [self.task.description.partition(" ")[0], key, f"#{count}"]))

    def send(self) -> None:
        """Sends the messages of the current step."""
        key, count = self.identity
        exchange = self.task.exchanges[self.step]
        prepare, exchange.prepare = exchange.prepare, None
        if prepare is not None:
            prepare()
        label = frames.make_label(key, self.task.description)
        envelope = (label, self.task.addressed, self.step, count, exchange.rows)
        for peer, payload, weight in exchange.sends:
            link = self._engine.link(peer)
            loan = link.send(envelope, payload, weight, self.task.lends_user_memory)
            if loan is not None and not self.task.gives_away:
                self.adopt(loan)

    def adopt(self, loan: PendingSend) -> None:
        loan.on_return = self._loan_returned
        self.loans.add(loan)
        self._hurry()

    def receive(self, mail: Message | Rejection) -> None:
        if self.failure is not None:
            mail.close()
        elif isinstance(mail, Rejection):
            if not self.is_suspended:  # or else it may be of an attempt that the peer has dropped
                self._refused(mail)
        elif not self._expects(mail.step, mail.peer):
            self._engine.discard(mail)
        elif mail.description != self.task.description:
            mail.close()
            rank = self._engine.rank
            self.fail(Failure.unlike(rank, self.task.description, mail.peer, mail.description))
        else:
            self.messages[mail.step, mail.peer] = mail
            if not mail.is_inline:
                mail.on_arrival = self.touch
                self._hurry()
            self.touch()

    def advance(self) -> None:
        """Goes as far as what has arrived allows."""
        try:
            while not self.done:
                if self.failure is not None:
                    if not (self.loans and self.task.lends_user_memory):
                        self._end()
                    return
                if self.is_suspended or not (self._drained or self._read()) or self.loans:
                    return
                self._next_step()
        except BaseException as error:
            self.abandon(Failure.raised(self._engine.rank, error), error)
            if not isinstance(error, Exception):
                raise

    def advance_if_inline(self) -> None:
        """What was lent may have been revoked, so that must be followed by a poll."""
        if all(message.is_inline for message in self.messages.values()):
            self.advance()

    def waits(self) -> list[tuple[int, str]]:
        """The peers that hold up this step, and what it needs of each."""
        if self.is_suspended:
            return []
        waits = [(loan.peer, RELEASE) for loan in self.loans]
        if self.failure is None and not self._drained:
            for peer in self.task.exchanges[self.step].sources:
                message = self.messages.get((self.step, peer))
                if message is None or message.is_in_transit():
                    waits.append((peer, DATA if message is None else TRANSFER))
        return waits

    def late_peers(self) -> list[int]:
        """A peer that only has yet to read may itself be waiting for the one that is late."""
        waits = self.waits()
        return sorted({peer for peer, need in waits if need != RELEASE} or {p for p, _ in waits})

    def fail(self, failure: Failure) -> None:
        """Stops, and passes the failure to the peers of later steps, and so to every rank.

        If peers are still reading the user's tensor, the operation ends when they have done.
        """
        if self.failure is not None or self.done:
            return
        self.failure = failure
        for message in self.messages.values():
            message.close()
        later = self.task.exchanges[self.step + 1 :]
        for peer in {peer for exchange in later for peer, _, _ in exchange.sends}:
            self._engine.refuse(peer, self.identity, failure)
        self.touch()

    def abandon(self, failure: Failure, cause: BaseException | None = None) -> None:
        """Fails and ends at once. Peers that have yet to read the user's tensor fail too."""
        if self._engine.recovery is not None:
            self._engine.recovery.mind_interrupt()
        if self.done:
            return
        if self.failure is None:
            self.cause, self.is_abandoned = cause, True
            self.fail(failure)
        if self.task.lends_user_memory:
            # Not by `loans`: an interrupt can come between making one and recording it.
            sends = self.task.exchanges[self.step].sends
            for peer in [peer for peer, payload, _ in sends if len(payload.view) > LONGEST_BODY]:
                self._engine.refuse(peer, self.identity, self.failure or failure, revoked=True)
        self._end()

    def restart(self, identity: frames.Identity, task: Task) -> None:
        """Drops this attempt without a word to the peers, who do the same, and readies another."""
        for message in self.messages.values():
            message.close()
        for loan in self.loans:
            loan.on_return = None
        self._engine.retire(self)
        self.identity, self.task, self.step, self.loans, self.messages = (
            identity,
            task,
            0,
            set(),
            {},
        )
        self.is_suspended = self._opened = self._drained = False
        self.stalled_since = None

    def conclude_early(self) -> None:
        """For one that has its result, and no longer needs to wait for the others'."""
        for message in self.messages.values():
            message.close()
        self._end()

    def conclude(self) -> Any:
        """The result of an operation that is done. Call it once."""
        task, self.task = self.task, Task(self.task.description, ())
        if self.failure is None:
            return task.finish() if task.finish else None
        if task.undo:
            task.undo()
        raise self.cause or self.failure.exception(self.title())

    def _expects(self, step: int, peer: int) -> bool:
        exchanges = self.task.exchanges
        return self.step <= step < len(exchanges) and peer in exchanges[step].sources

    def _refused(self, refusal: Rejection) -> None:
        if refusal.peer is None:
            if not self._is_committed(self.step):
                self.fail(refusal.failure)
            return
        for step in range(self.step, len(self.task.exchanges)):
            if self._expects(step, refusal.peer) and (
                refusal.revoked or (step, refusal.peer) not in self.messages
            ):
                if not self._is_committed(step):
                    self.fail(refusal.failure)
                    return
                assert self.task.left_out is not None
                self.task.left_out[refusal.peer] = refusal.failure
                exchange = self.task.exchanges[step]
                exchange.sources = [peer for peer in exchange.sources if peer != refusal.peer]
                self.touch()

    def _is_committed(self, step: int) -> bool:
        return self.task.commits_at is not None and step >= self.task.commits_at

    def _read(self) -> bool:
        exchange = self.task.exchanges[self.step]
        if exchange.stand_in is not None and not self._has_whole_inputs(exchange):
            return False
        messages = []
        for peer in exchange.sources:
            message = self.messages.get((self.step, peer))
            if message is None:
                return False
            messages.append(message)
        if exchange.sink is not None:
            if not self._opened:
                self._opened = True
                for loan in self.loans:
                    if message := self.messages.get((self.step, loan.peer)):
                        message.counterpart = loan
                exchange.sink.open(messages, self._engine.pool)
            if not exchange.sink.drain(self._engine.mixer):
                return False
        self._drained = inline = True
        for message in messages:
            message.close()
            inline = inline and message.is_inline
        if not inline:
            self.touch()  # one more poll shows if a loan was revoked while it was being read
        return inline

    def _has_whole_inputs(self, exchange: Exchange) -> bool:
        """The sink sees nothing before then, so a lost source can be replaced at any moment."""
        assert exchange.stand_in is not None
        is_whole = True
        for peer in exchange.sources:
            message = self.messages.get((self.step, peer))
            if peer in self._engine.written_off and not isinstance(message, StandIn):
                message = self.messages[self.step, peer] = StandIn(peer, *exchange.stand_in)
                self._opened = False
            if message is not None and message.needs_window:
                message.fetch(self._engine.pool.take(message.nbytes), PIECE_BYTES)
                message.needs_window = False
            is_whole = is_whole and message is not None and not message.is_in_transit()
        return is_whole

    def _next_step(self) -> None:
        if self.step + 1 == len(self.task.exchanges):
            self._end()
        else:
            self.step += 1
            self._opened = self._drained = False
            self.stalled_since = None
            self.send()

    def _end(self) -> None:
        self.done = True
        self.messages.clear()
        self._engine.retire(self)
        self.task.exchanges = ()  # frees the staged buffers, though the handle may live on
        if self.task.on_end is not None:
            self.task.on_end()

    def _loan_returned(self, loan: PendingSend) -> None:
        self.loans.discard(loan)
        self.touch()

    def _hurry(self) -> None:
        if not self.task.is_passive:
            self._engine.urgent.add(self)

    def touch(self) -> None:
        self.stalled_since = None
        self._engine.touched[self] = None
