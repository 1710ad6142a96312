"""Matches arriving messages with this rank's operations.

There is no coordinator. An operation is known by its key and its count under that key, which are
the same on every rank that makes the same calls. A message waits if its operation has not begun
here, and is dropped if that is over.
"""

import itertools
import json
import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict
from typing import Protocol

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine import frames
from bluefog_lite.engine.failure import Failure, Rejection
from bluefog_lite.engine.frames import Identity
from bluefog_lite.engine.link import Link, PendingSend
from bluefog_lite.engine.messages import MESSAGE_TYPES, Message
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.recovery import Recovery
from bluefog_lite.engine.stalls import StallMonitor
from bluefog_lite.engine.task import Task
from bluefog_lite.errors import BluefogError
from bluefog_lite.transport.base import LONGEST_BODY
from bluefog_lite.transport.router import Router
from bluefog_lite.transport.threads import ThreadError

logger = logging.getLogger(__name__)

# What became of an operation: its identity, description, destinations and failure.
Record = tuple[Identity, str, Sequence[int], Failure | None]


class Sent(Protocol):
    def receive(self, spin: bool) -> bool: ...
    def hand_over(self) -> Operation: ...


class Engine:
    """Hold `lock` for every call. `progress.py` has the threads that drive it."""

    def __init__(
        self,
        rank: int,
        size: int,
        router: Router,
        pool: Pool,
        mixer: Mixer,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.rank = rank
        self.size = size
        self.router = router
        self.pool = pool
        self.mixer = mixer
        self.clock = clock
        self.lock = threading.RLock()
        self.counts: dict[str, int] = {}
        self.active: dict[Identity, Operation] = {}
        self.sent: OrderedDict[Identity, Sent] = OrderedDict()  # active, but left to the shortcut
        self.early: dict[Identity, list[Message | Rejection]] = {}
        self.touched: dict[Operation, None] = {}  # those that may be able to advance
        self.urgent: set[Operation] = set()  # those that peers need this rank to keep driving
        self.history: deque[Record] = deque(maxlen=1024)
        self.loan_numbers = itertools.count(1)
        self.has_left = False
        self.error: ThreadError | None = None  # set for good, as messages may have been lost
        self.serve: Callable[[Message], None] | None = None  # starts this rank's side of a request
        self.is_serving = False  # so requests may come at any time
        self.windowed: dict[str, torch.Tensor] = {}  # what peers may read at any time, by name
        self.make_operation: Callable[[Engine, Identity, Task], Operation] = Operation
        self.recovery: Recovery | None = None  # if the job goes on after a rank is lost
        self.written_off: Container[int] = ()  # the ranks that it then does without
        self.stalls = StallMonitor(self)
        self.links: dict[int, Link] = {}
        self._warned_of_discard = False

    def link(self, peer: int) -> Link:
        link = self.links.get(peer)
        if link is None:
            link = self.links[peer] = Link(peer, self.router.transport(peer), self.loan_numbers)
            if peer in self.written_off:
                link.cut()
        return link

    def raise_if_broken(self) -> None:
        if (error := self.error) is not None:
            raise BluefogError(f"rank {self.rank} cannot go on: {error}") from error.__cause__

    def can_lend(self, buffer: Buffer, peers: Sequence[int]) -> bool:
        """Whether these peers can get at the buffer as fast as at a copy in the pool."""
        if buffer.extent is not None or len(buffer.view) <= LONGEST_BODY:
            return True
        return not any(map(self.router.is_local, peers))

    def start(self, key: str, task: Task, lent: Sequence[PendingSend] | None = None) -> Operation:
        """`lent` says that the first messages have been sent already, with these loans."""
        self.counts[key] = count = self.counts.get(key, 0) + 1
        return self.launch(self.make_operation(self, (key, count), task), lent)

    def launch(self, operation: Operation, lent: Sequence[PendingSend] | None = None) -> Operation:
        self.active[operation.identity] = operation
        if len(operation.task.exchanges) > 1:
            self.urgent.add(operation)
        try:
            if lent is None:
                operation.send()
            for loan in lent or ():
                operation.adopt(loan)
        except BaseException as error:
            operation.abandon(Failure.raised(self.rank, error), error)
            raise
        finally:
            for mail in self.early.pop(operation.identity, ()):
                operation.receive(mail)
        self.touched[operation] = None
        if self.stalls.is_alert:
            self.stalls.mind_absent_peers(operation)
        return operation

    def forfeit(self, key: str, failure: Failure | None) -> None:
        """Uses up a count, for a call that will send nothing."""
        self.counts[key] = count = self.counts.get(key, 0) + 1
        self.history.append(((key, count), "", (), failure))
        for mail in self.early.pop((key, count), ()):
            mail.close()

    def step(self) -> bool:
        """Handles what has arrived, without blocking. Returns whether anything moved."""
        while self.sent and next(iter(self.sent.values())).receive(spin=False):
            pass
        arrivals, pulls = self.router.poll(), []
        for peer, frame in arrivals:
            if peer in self.written_off:
                continue
            if frame is None:
                self.stalls.peer_lost(peer)
            elif frame[0] in MESSAGE_TYPES:
                message = MESSAGE_TYPES[frame[0]](self.link(peer), frame)
                self.deliver(message.identity, message)
            elif frame[0] == frames.NOTICE:
                self.stalls.handle(peer, json.loads(frame[1:]))
            elif frame[0] == frames.PULL:
                pulls.append((peer, frame))
            else:
                self.link(peer).handle(frame)
        moved = bool(arrivals or self.touched)
        try:
            if self.touched:
                self.advance()
        finally:
            for peer, frame in pulls:  # last, or our own pulls would queue behind all this data
                self.link(peer).handle(frame)
        return moved

    def advance(self) -> None:
        touched, self.touched = self.touched, {}
        try:
            for operation in touched:
                operation.advance()
        except BaseException:  # an interrupt must not strand the others
            self.touched.update(touched)
            raise

    def deliver(self, identity: Identity, mail: Message | Rejection) -> None:
        operation = self.active.get(identity)
        if operation is None and identity in self.sent:
            operation = self.sent[identity].hand_over()
        if operation is not None:
            operation.receive(mail)
        elif self.has_begun(identity):
            self.discard(mail)
        elif self.serve and identity[0].startswith(frames.ONE_SIDED) and isinstance(mail, Message):
            self.early[identity] = [mail]
            self.serve(mail)
        elif self.has_left and not self.may_yet_begin(identity):
            mail.close()
        else:
            self.early.setdefault(identity, []).append(mail)

    def take_over_the_sent(self) -> None:
        for sent in list(self.sent.values()):
            sent.hand_over()

    def needs_driving(self) -> bool:
        return bool(self.urgent) or self.is_serving or self.router.is_busy()

    def has_begun(self, identity: Identity) -> bool:
        return identity[1] <= self.counts.get(identity[0], 0)

    def may_yet_begin(self, identity: Identity) -> bool:
        """After leaving: only the farewell does, or a new attempt at what has begun."""
        key = frames.first_key(identity[0])
        return key.startswith(frames.FAREWELL) or self.has_begun((key, identity[1]))

    def record_of(self, identity: Identity) -> Record | None:
        return next((record for record in reversed(self.history) if record[0] == identity), None)

    def discard(self, mail: Message | Rejection) -> None:
        """Frees the sender of a message that nothing here wants."""
        mail.close()
        if isinstance(mail, Message) and mail.addressed and not self._warned_of_discard:
            record = self.record_of(mail.identity)
            if record is None or record[3] is None:
                self._warned_of_discard = True
                logger.warning(
                    "rank %d dropped the data of %s from rank %d, which it had not listed as a "
                    "source. Sources here should mirror destinations there.",
                    *(self.rank, mail.description, mail.peer),
                )

    def refuse(
        self, peer: int, identity: Identity, failure: Failure, revoked: bool = False
    ) -> None:
        self.link(peer).notify(
            {"type": "refusal", "of": identity, "failure": asdict(failure), "revoked": revoked}
        )

    def retire(self, operation: Operation) -> None:
        del self.active[operation.identity]
        self.urgent.discard(operation)
        task = operation.task
        destinations = [send[0] for exchange in task.exchanges for send in exchange.sends]
        self.history.append((operation.identity, task.description, destinations, operation.failure))

    def leave(self) -> None:
        """This rank will start nothing more. It still serves what it has started."""
        self.has_left = True
        for identity in [each for each in self.early if not self.may_yet_begin(each)]:
            for mail in self.early.pop(identity):
                mail.close()
        for link in self.links.values():
            link.notify({"type": "left"})
