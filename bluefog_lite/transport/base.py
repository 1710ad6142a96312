"""The interface between the engine and the transports that move its bytes.

Every transport carries *frames*. A frame is a short message, which the sender gives as a head and
a body and the receiver gets as one piece. Frames between two ranks arrive whole and in order.

A transport also offers one of two ways to move a large payload. Within a host, the receiver reads
the sender's memory in place (`share` and `borrow`). Between hosts, the payload is sent in pieces
straight into the receiver's buffers (`BulkTransport`).

Only `sleep` blocks. The engine calls one method at a time, except that `sleep`, `patience` and
`wake` may run at the same time as the other methods.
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

TICKET = struct.Struct("<QQQ")  # A shared-memory ticket is a packed `Buffer.extent`.

Arrival = tuple[int, bytes | bytearray | None]  # (peer, frame), or (peer, None) if it disconnected
Callback = Callable[[], None]


class Lane(NamedTuple):
    """The pair of shared-memory rings between this rank and one peer.

    The engine's fast path, which is written in C, uses the rings without calling the transport.

    Attributes:
        outgoing: The ring to the peer, or None if this rank has not sent anything yet.
        doorbell: The descriptor of the socket that wakes the peer when it sleeps.
        incoming: The ring from the peer, or None if the peer has not sent anything yet.
        addresses: For each ticket of the peer that was borrowed before, the address at which its
            bytes are mapped in this process. The transport keeps this dictionary up to date.
        spin_seconds: How long to busy-wait for a frame before going to sleep.
    """

    outgoing: mmap | None
    doorbell: int
    incoming: mmap | None
    addresses: dict[bytes, int]
    spin_seconds: float


class Transport(ABC):
    """Sends frames to other ranks and receives frames from them, without blocking.

    A subclass must implement `send`, `poll` and `close`. The other methods have defaults.

    Attributes:
        pieces_under_way: How many pieces of a large payload the engine keeps in flight. Within a
            host the number is small, so that the pieces stay in the cache. Between hosts it is
            raised, so that the network stays busy while the request for the next piece travels.
        backlogged: The peers with frames that are waiting for room in a shared-memory ring.
        notify: The function that a background thread calls when `poll` has work to do. The router
            sets it to the `wake` method of the transport in which the engine sleeps.
    """

    pieces_under_way = 4

    def __init__(self) -> None:
        self.backlogged: set[int] = set()
        self.notify: Callback = self.wake
        self._doorbell = Doorbell()

    @abstractmethod
    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        """Queue the frame `head + body`. The caller may overwrite `body` once this returns."""

    @abstractmethod
    def poll(self) -> list[Arrival]:
        """Advance the transfers, run the callbacks of finished ones, and return what arrived."""

    @abstractmethod
    def close(self) -> None:
        """Free all resources. Call this only when no rank needs any other rank any more."""

    def forget(self, peer: int) -> None:  # noqa: B027
        """Drop everything queued for a lost peer, without waiting for it, as it may be frozen."""

    def is_busy(self) -> bool:
        """Return whether something is queued that advances only when `poll` is called."""
        return False

    def patience(self, idle: float) -> float:
        """Return how many seconds the engine may sleep before it must call `poll` again.

        `idle` is the number of seconds for which nothing has happened.
        """
        return math.inf

    def sleep(self, seconds: float, idle: float) -> None:
        """Block for at most `seconds`, until `wake` is called. Returning early is allowed."""
        self._doorbell.sleep(seconds)

    def wake(self) -> None:
        """End the `sleep` of another thread. If no thread sleeps, end the next `sleep` at once."""
        self._doorbell.ring()

    def share(self, buffer: Buffer) -> bytes | None:
        """Return a ticket with which a peer can `borrow` the buffer, or None if no peer can."""
        return None

    def borrow(self, peer: int, ticket: memoryview, nbytes: int) -> Buffer:
        """Return the bytes that `peer` shared under `ticket`. They must not be written to."""
        raise TypeError(f"{type(self).__name__} shares no memory")

    def lane(self, peer: int) -> Lane | None:
        """Return the rings to and from `peer`, or None if this transport does not use rings."""
        return None


class Nowhere(Transport):
    """A transport that discards every frame. It replaces the transport to a lost peer."""

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        pass

    def poll(self) -> list[Arrival]:
        return []

    def close(self) -> None:
        pass


class BulkTransport(Transport):
    """A transport that can also move large pieces without copying or buffering them.

    Pieces travel in numbered streams. The n-th piece that a peer sends in a stream is written to
    the n-th buffer that the receiver gives for that stream, which must have the same length. A
    piece stays with the sender until the receiver has given that buffer.

    `poll` runs the `done` callbacks of a stream in order. The transport keeps each buffer alive
    until its callback has run.
    """

    @abstractmethod
    def send_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        """Start to send `piece`. `done` is called when the piece may be overwritten."""

    @abstractmethod
    def receive_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        """Start to receive into `piece`. `done` is called when the piece has been filled."""
