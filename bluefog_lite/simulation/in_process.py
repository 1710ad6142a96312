"""The transport between simulated ranks, and the scheduler that lets them take turns.

Each rank is a thread, but only one runs at a time, until it has to wait. A simulation therefore
repeats exactly. Time is virtual: it stands still while a rank runs, and jumps ahead when all ranks
wait, so a long timeout takes little real time.

A newcomer is a new thread, which this file knows by its endpoint, and not by its rank.
"""

import itertools
import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.engine.wire.frames import CONTROL
from bluefog_lite.transport.base import Arrival, Transport

_DEADLOCK_SECONDS = 10.0  # by then the engine has diagnosed every stall that it can


class Cancelled(BaseException):
    """Unwinds the thread of a simulated rank that must not go on, as after another's exception."""


class Scheduler:
    """Decides which rank runs next, and keeps the virtual clock.

    Only the rank whose turn it is may call the methods, except for `wait_for_turn` and `cancel`.

    Attributes:
        on_turn: Called with the rank as its turn begins.
        on_pause: Called with the rank as it goes to sleep.
        on_deadlock: Called when all ranks have slept for long without any activity.
        on_timer: Called while all ranks sleep, in place of their background threads. It gets the
            seconds since its previous call, and returns the seconds until its next.
    """

    def __init__(self, size: int) -> None:
        self.on_turn: Callable[[int], None] = lambda rank: None
        self.on_pause: Callable[[int], None] = lambda rank: None
        self.on_deadlock: Callable[[], None] = lambda: None
        self.on_timer: Callable[[float], float] = lambda elapsed: math.inf
        self._now = self._last_activity = 0.0
        self._timer_due = self._timer_interval = 0.0
        self._cancelled = False
        self._gates: list[threading.Lock] = []  # released to give a rank its turn
        self._ready: deque[int] = deque()
        self._asleep: dict[int, float] = {}  # the time at which each sleeping rank wakes up
        for _ in range(size):
            self.add()

    def add(self) -> int:
        """Queue a new thread for its first turn, and return the number by which it is known."""
        self._gates.append(gate := threading.Lock())
        gate.acquire()
        self._ready.append(len(self._gates) - 1)
        return self._ready[-1]

    def now(self) -> float:
        """Return the virtual time in seconds."""
        return self._now

    def wait_for_turn(self, rank: int) -> None:
        self._gates[rank].acquire()
        if self._cancelled:
            raise Cancelled
        self.on_turn(rank)

    def note_activity(self) -> None:
        """Record that the job is getting somewhere, which postpones `on_deadlock`."""
        self._last_activity = self._now

    def sleep(self, rank: int, seconds: float) -> None:
        """Let other ranks run until this much virtual time has passed, or `wake` is called."""
        if self._cancelled:
            raise Cancelled
        self._asleep[rank] = self._now + seconds
        self.on_pause(rank)
        self.pass_turn()
        self.wait_for_turn(rank)

    def wake(self, rank: int) -> None:
        """Queue the rank for a turn, if it is asleep."""
        if self._asleep.pop(rank, None) is not None:
            self._ready.append(rank)

    def cancel(self) -> None:
        """Make each rank raise `Cancelled` at its next turn."""
        self._cancelled = True

    def pass_turn(self) -> None:
        """Let the next rank run. If all ranks sleep, advance the clock until one wakes up."""
        if not self._ready and self._asleep:
            self._advance_clock(min(self._asleep.values()))
        if self._ready:
            self._gates[self._ready.popleft()].release()

    def _advance_clock(self, until: float) -> None:
        while self._timer_due <= until and not self._cancelled:
            self._now = self._timer_due
            self._timer_interval = self.on_timer(self._timer_interval)
            self._timer_due += self._timer_interval
        self._now = until
        if until - self._last_activity > _DEADLOCK_SECONDS:
            self.note_activity()
            self.on_deadlock()
        for rank in [rank for rank, wake_at in self._asleep.items() if wake_at <= until]:
            self.wake(rank)


class Network:
    """The state that the transports of one simulated job share.

    Attributes:
        inboxes: For each rank, the frames that it has not polled yet.
        shared: The buffers that peers may read in place, by ticket.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.inboxes: defaultdict[int, list[Arrival]] = defaultdict(list)
        self.shared: weakref.WeakValueDictionary[bytes, Buffer] = weakref.WeakValueDictionary()
        self.tickets = itertools.count()


class InProcessTransport(Transport):
    """One simulated rank's end of a `Network`.

    With `share_memory`, peers read large payloads in place, as on one host. Without it, the engine
    streams them in pieces, as between hosts.
    """

    def __init__(self, network: Network, rank: int, share_memory: bool = True) -> None:
        super().__init__()
        self._network = network
        self._scheduler = network.scheduler
        self._rank = rank
        self._share_memory = share_memory

    def knows(self, peer: int) -> bool:
        return True

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        self._network.inboxes[peer].append((self._rank, head + body))
        self._scheduler.wake(peer)
        if head[0] != CONTROL:  # Even deadlocked ranks keep sending control messages.
            self._scheduler.note_activity()

    def poll(self) -> list[Arrival]:
        inboxes = self._network.inboxes
        arrivals, inboxes[self._rank] = inboxes[self._rank], []
        return arrivals

    def share(self, buffer: Buffer) -> bytes | None:
        if not self._share_memory:
            return None
        ticket = b"%d" % next(self._network.tickets)
        self._network.shared[ticket] = buffer
        return ticket

    def borrow(self, peer: int, ticket: memoryview, nbytes: int) -> Buffer:
        return self._network.shared[bytes(ticket)]

    def sleep(self, seconds: float, idle: float) -> None:
        if not seconds:  # a rank that only polls is not blocked
            self._scheduler.note_activity()
        if not self._network.inboxes[self._rank]:
            # Time must also pass for a rank that only polls, or its stall would never be diagnosed.
            self._scheduler.sleep(self._rank, max(seconds, 1e-3))

    def close(self) -> None:
        self._network.inboxes[self._rank].clear()
