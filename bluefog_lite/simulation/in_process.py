"""The transport between simulated ranks, and the scheduler that takes them in turns.

Each rank is a thread, but only one runs at a time, until it has to wait. So a run repeats
exactly. Time is virtual: it jumps when every rank waits, and a stall is diagnosed at once.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.transport.base import Arrival, Transport

_STANDSTILL_SECONDS = 10.0  # by then the engine has diagnosed all that it can


class Cancelled(BaseException):
    """Unwinds a simulated rank after another has failed."""


class Scheduler:
    """Only the rank whose turn it is may call this, but for `begin` and `cancel`."""

    def __init__(self, size: int) -> None:
        # A rank calls these as its turn begins and ends. The third is for when all wait in vain.
        self.on_turn: Callable[[int], None] = lambda rank: None
        self.on_pause: Callable[[int], None] = lambda rank: None
        self.on_standstill: Callable[[], None] = lambda: None
        self._now = self._active_at = 0.0
        self._cancelled = False
        self._gates = [threading.Lock() for _ in range(size)]
        self._ready = deque(range(size))
        self._asleep: dict[int, float] = {}  # until when
        for gate in self._gates:
            gate.acquire()

    def now(self) -> float:
        return self._now

    def begin(self, rank: int) -> None:
        """Waits for the rank's turn."""
        self._gates[rank].acquire()
        if self._cancelled:
            raise Cancelled
        self.on_turn(rank)

    def note_activity(self) -> None:
        self._active_at = self._now

    def sleep(self, rank: int, seconds: float) -> None:
        if self._cancelled:
            raise Cancelled
        self._asleep[rank] = self._now + seconds
        self.on_pause(rank)
        self.pass_turn()
        self.begin(rank)

    def wake(self, rank: int) -> None:
        if self._asleep.pop(rank, None) is not None:
            self._ready.append(rank)

    def cancel(self) -> None:
        """Each rank raises `Cancelled` at its next turn."""
        self._cancelled = True

    def pass_turn(self) -> None:
        if not self._ready and self._asleep:
            self._now = max(self._now, min(self._asleep.values()))
            if self._now - self._active_at > _STANDSTILL_SECONDS:
                self.note_activity()
                self.on_standstill()
            for rank in [rank for rank, until in self._asleep.items() if until <= self._now]:
                self.wake(rank)
        if self._ready:
            self._gates[self._ready.popleft()].release()


class Hub:
    """What the transports of one simulated job have in common."""

    def __init__(self, scheduler: Scheduler, size: int) -> None:
        self.scheduler = scheduler
        self.inboxes: list[list[Arrival]] = [[] for _ in range(size)]
        self.shared: weakref.WeakValueDictionary[bytes, Buffer] = weakref.WeakValueDictionary()
        self.is_chatter: Callable[[bytes], bool] = lambda head: False  # waiting ranks send it too
        self.tickets = itertools.count()


class InProcessTransport(Transport):
    def __init__(self, hub: Hub, rank: int, share_memory: bool = True) -> None:
        super().__init__()
        self._hub = hub
        self._rank = rank
        self._share_memory = share_memory

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        self._hub.inboxes[peer].append((self._rank, head + body))
        self._hub.scheduler.wake(peer)
        if not self._hub.is_chatter(head):
            self._hub.scheduler.note_activity()

    def poll(self) -> list[Arrival]:
        inboxes = self._hub.inboxes
        arrivals, inboxes[self._rank] = inboxes[self._rank], []
        return arrivals

    def share(self, buffer: Buffer) -> bytes | None:
        if not self._share_memory:
            return None
        ticket = b"%d" % next(self._hub.tickets)
        self._hub.shared[ticket] = buffer
        return ticket

    def borrow(self, peer: int, ticket: memoryview, nbytes: int) -> Buffer:
        return self._hub.shared[bytes(ticket)]

    def sleep(self, seconds: float, idle: float) -> None:
        if not seconds:  # the rank only polls
            self._hub.scheduler.note_activity()
        if not self._hub.inboxes[self._rank]:
            # Time must pass also for a rank that only polls, or its stall would never show.
            self._hub.scheduler.sleep(self._rank, max(seconds, 1e-3))

    def close(self) -> None:
        self._hub.inboxes[self._rank].clear()
