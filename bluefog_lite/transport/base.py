"""The contract that every transport keeps.

A transport carries *frames*: short messages that arrive whole and in order for each pair. It
may also have a faster way for large payloads: letting the peer read them in place (`share`), or
a bulk channel (`send_bulk`). No method blocks but `sleep`. The engine makes its calls one at a
time, except that `sleep`, `patience` and `wake` may run beside the others.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from mmap import mmap
from typing import NamedTuple

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.transport.threads import Doorbell

LONGEST_HEAD = 4 << 10
LONGEST_BODY = 64 << 10

TICKET = struct.Struct("<QQQ")  # on a lane: the extent of a Buffer

Arrival = tuple[int, bytes | bytearray | None]  # a peer and its frame, or None if it has gone
Callback = Callable[[], None]


class Lane(NamedTuple):
    """The shared memory between two ranks, for native code that goes past the transport."""

    outgoing: mmap | None
    doorbell: int  # the socket that wakes the reader of `outgoing`
    incoming: mmap | None
    addresses: dict[bytes, int]  # of the tickets that have been borrowed, kept up to date
    spin_seconds: float


class Transport(ABC):
    # How many pieces of a payload to keep on their way. Within a host, few stay in the cache.
    # Between hosts, they must outlast the time that a request spends in the link's queue.
    pieces_under_way = 4

    def __init__(self) -> None:
        self.backlogged: set[int] = set()  # the peers with frames that wait for room in a lane
        self.alarm: Callback = self.wake  # for threads of its own: wakes whoever waits for it
        self._doorbell = Doorbell()

    @abstractmethod
    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        """Queues the frame head + body. The body may be overwritten at once."""

    @abstractmethod
    def poll(self) -> list[Arrival]:
        """Moves things along, calls the callbacks that are due, and returns what has arrived."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything. No rank needs any other by now."""

    def forget(self, peer: int) -> None:  # noqa: B027
        """Drops what is queued for a peer that will never be used again. It may be frozen."""

    def is_busy(self) -> bool:
        """Whether something queued will only move if `poll` is called."""
        return False

    def patience(self, idle: float) -> float:
        """How long a wait may go without polling, when nothing has moved for `idle` seconds."""
        return math.inf

    def sleep(self, seconds: float, idle: float) -> None:
        """Waits until `wake`, for so long at most. May return early, as when a frame arrives."""
        self._doorbell.sleep(seconds)

    def wake(self) -> None:
        """Ends another thread's `sleep`, or its next one."""
        self._doorbell.ring()

    def share(self, buffer: Buffer) -> bytes | None:
        """A ticket with which a peer can `borrow` these bytes, if it can."""
        return None

    def borrow(self, peer: int, ticket: memoryview, nbytes: int) -> Buffer:
        """The bytes that the peer shared, for reading."""
        raise TypeError(f"{type(self).__name__} shares no memory")

    def lane(self, peer: int) -> Lane | None:
        """The rings to and from a peer, as far as they exist yet; None if it has no rings."""
        return None


class Nowhere(Transport):
    """Takes the place of the transport to a peer that has been given up."""

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        pass

    def poll(self) -> list[Arrival]:
        return []

    def close(self) -> None:
        pass


class BulkTransport(Transport):
    """A transport with a channel for large pieces, which are never copied or buffered.

    The n-th piece that a peer sends in a stream lands in the n-th buffer given for that stream,
    which has the same length, and stays with the sender until there is one. `poll` calls back in
    that order. The transport keeps each buffer alive till then.
    """

    @abstractmethod
    def send_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None: ...

    @abstractmethod
    def receive_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None: ...
