"""The contract that every transport keeps.

A transport carries *frames*: short messages that arrive whole and in order for each pair. It
may also have a faster way for large payloads: letting the peer read them in place (`share`), or
a bulk channel (`send_bulk`). No method blocks but `sleep`. The engine makes its calls one at a
time, except that `sleep`, `patience` and `wake` may run beside the others.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from bluefog_lite.compute.buffer import EMPTY, Buffer

LONGEST_HEAD = 4 << 10
LONGEST_BODY = 64 << 10

Arrival = tuple[int, bytes | bytearray | None]  # a peer and its frame, or None if it has gone
Callback = Callable[[], None]


class Transport(ABC):
    can_peek = False  # whether it has `peek` and `skip`

    def __init__(self) -> None:
        self._woken = threading.Event()

    @abstractmethod
    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        """Queues the frame head + body. The body may be overwritten at once."""

    @abstractmethod
    def poll(self) -> list[Arrival]:
        """Moves things along, calls the callbacks that are due, and returns what has arrived."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything. No rank needs any other by now."""

    def is_busy(self) -> bool:
        """Whether something queued will only move if `poll` is called."""
        return False

    def patience(self, idle: float) -> float:
        """How long a wait may go without polling, when nothing has moved for `idle` seconds."""
        return math.inf

    def sleep(self, seconds: float, idle: float) -> None:
        """Waits until `wake`, for so long at most. May return early, as when a frame arrives."""
        self._woken.wait(seconds)
        self._woken.clear()

    def wake(self) -> None:
        """Ends another thread's `sleep`, or its next one."""
        self._woken.set()

    def share(self, buffer: Buffer) -> bytes | None:
        """A ticket with which a peer can `borrow` these bytes, if it can."""
        return None

    def borrow(self, peer: int, ticket: bytes, nbytes: int) -> Buffer:
        """The bytes that the peer shared, for reading."""
        raise TypeError(f"{type(self).__name__} shares no memory")

    def peek(self, peer: int, head: bytes) -> memoryview | None:
        """The body of the peer's next frame, in place, if it soon comes with this `head`."""
        return None

    def skip(self, peer: int) -> None:
        """Drops the frame that `peek` showed."""
        raise TypeError(f"{type(self).__name__} shows no frames in place")


class BulkTransport(Transport):
    """A transport with a channel for large pieces, which are never copied or buffered.

    For each pair, the n-th piece sent lands in the n-th buffer given for receiving, which has the
    same length. `poll` calls back in that order. The transport keeps each buffer alive till then.
    """

    @abstractmethod
    def send_bulk(self, peer: int, piece: Buffer, done: Callback) -> None: ...

    @abstractmethod
    def receive_bulk(self, peer: int, piece: Buffer, done: Callback) -> None: ...
