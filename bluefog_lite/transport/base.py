"""The interface between the engine and the transports that move its bytes.

Besides frames, a transport moves large payloads in one of two ways. Within a host, the receiver
reads the sender's memory in place (`share` and `borrow`). Between hosts, the payload is sent in
pieces straight into the receiver's buffers (`BulkTransport`), and perhaps before the receiver has
asked for it (`PushTransport`).

A transport knows each peer by its endpoint, so that nothing from a rank's earlier process can be
taken for a newcomer's. `Router` translates between ranks and endpoints.

Only `sleep` blocks. The engine calls one method at a time, except that `sleep`, `max_sleep` and
`wake` may run at the same time as the other methods.
"""

import math
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from mmap import mmap
from typing import Any, NamedTuple

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.net.timing import LinkTiming
from bluefog_lite.transport.threads import Doorbell

MAX_HEAD_BYTES = 4 << 10
MAX_BODY_BYTES = 64 << 10
VISIT = 0  # A frame that begins with this goes to `on_visit`, even if its sender has no rank.

TICKET = struct.Struct("<QQQ")  # A shared-memory ticket is a packed `Buffer.extent`.

Arrival = tuple[int, bytes | bytearray | None]  # (peer, frame), or (peer, None) if it disconnected
Callback = Callable[[], None]


class RingPair(NamedTuple):
    """The pair of shared-memory rings between this rank and one peer.

    The engine's fast path, which is written in C, uses the rings without calling the transport.
    """

    outgoing: mmap | None  # None until this rank has sent something.
    doorbell: int  # The descriptor of the socket that wakes the peer.
    incoming: mmap | None  # None until the peer has sent something.
    addresses: dict[bytes, int]  # Where each ticket that was borrowed before is mapped. It changes.
    spin_seconds: float  # How long to busy-wait for a frame before going to sleep.


class Transport(ABC):
    """Sends frames to other ranks and receives frames from them, without blocking.

    Attributes:
        pieces_in_flight: How many pieces of a large payload the engine keeps in flight. Within a
            host the number is small, so that the pieces stay in the cache. Between hosts it is
            raised, so that the network stays busy while the request for the next piece travels.
        notify: The function that a background thread calls when `poll` has work to do. The router
            sets it to the `wake` method of the transport in which the engine sleeps.
        descriptor: A file descriptor that is readable while `poll` has work to do, if there is one.
        name_of: Returns what to call an endpoint in a message for the user. The router sets it.
        routes: How each peer is connected, if the transport has several ways.
        timings: What the transport has measured of each peer's link, if it does that.
        causes: Why peers were lost, in words that complete "rank 3 ...", unless they have died.
    """

    address: Any = None  # What the peers must be told to reach this transport, as JSON.
    pieces_in_flight = 4
    descriptor: int | None = None

    def __init__(self) -> None:
        self.addresses: dict[int, Any] = {}
        self.routes: dict[int, str] = {}
        self.timings: dict[int, LinkTiming] = {}
        self.causes: dict[int, str] = {}
        self.name_of: Callable[[int], str] = "rank {}".format
        self.backlogged: set[int] = set()  # The peers whose frames wait for room in a ring.
        self.notify: Callback = self.wake
        self._doorbell = Doorbell()

    def add_peer(self, peer: int, address: Any) -> None:
        """Take note of a peer's `address`, before the first `send` to it."""
        self.addresses[peer] = address

    def knows(self, peer: int) -> bool:
        return peer in self.addresses

    @abstractmethod
    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        """Queue the frame `head + body`. The caller may overwrite `body` once this returns."""

    def post(self, peer: int, head: bytes, body: memoryview = EMPTY) -> bool:
        """Send a frame only if the peer's next `poll` will find it, and do not wake the peer."""
        return False

    @abstractmethod
    def poll(self) -> list[Arrival]:
        """Advance the transfers, run the callbacks of finished ones, and return what arrived."""

    @abstractmethod
    def close(self) -> None:
        """Free all resources. Call this only when no rank needs any other rank any more."""

    def forget(self, peer: int) -> None:  # noqa: B027
        """Drop everything queued for a lost peer, without waiting for it, as it may be frozen."""

    def release(self, peer: int) -> None:  # noqa: B027
        """Free what is left of a lost peer, once no operation can read its messages any more."""

    def is_busy(self) -> bool:
        """Return whether something is queued that advances only when `poll` is called."""
        return False

    def max_sleep(self, idle: float) -> float:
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

    def also_wake_on(self, descriptor: int) -> None:
        """Let `sleep` end while another transport's `descriptor` is readable."""
        raise TypeError(f"{type(self).__name__} cannot wait for a descriptor")

    def share(self, buffer: Buffer) -> bytes | None:
        """Return a ticket with which a peer can `borrow` the buffer, or None if no peer can."""
        return None

    def borrow(self, peer: int, ticket: memoryview, nbytes: int) -> Buffer:
        """Return the bytes that `peer` shared under `ticket`. They must not be written to."""
        raise TypeError(f"{type(self).__name__} shares no memory")

    def rings(self, peer: int) -> RingPair | None:
        """Return the rings to and from `peer`, or None if this transport does not use rings."""
        return None


class NullTransport(Transport):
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


class PushTransport(BulkTransport):
    """A transport whose pieces leave at once, and wait at the receiver until it gives a buffer.

    Its streams are plain bytes, so the buffers need not have the lengths of the pieces. The engine
    must limit how much it sends ahead.
    """

    @abstractmethod
    def discard_bulk(self, peer: int, stream: int, nbytes: int) -> None:
        """Drop the next bytes of a stream, in place of `receive_bulk`."""


class Router:
    """Routes the `local_peers` through `local` and all others through `remote`, and polls both.

    Either transport may be None if no peer needs it. `local_peers` holds endpoints, and may grow.
    """

    def __init__(
        self,
        remote: Transport | None,
        local: Transport | None = None,
        local_peers: Collection[int] = (),
    ) -> None:
        self._remote = remote
        self._local = local
        self._local_peers = local_peers
        self._transports = [transport for transport in (local, remote) if transport is not None]
        self._endpoints: dict[int, int] = {}  # By rank.
        self._ranks: dict[int, int | None] | None = None  # By endpoint, or None once replaced.
        self._held: list[Arrival] = []
        self.on_visit: Callable[[int, bytes | bytearray], None] = lambda endpoint, frame: None
        if remote is not None:
            remote.notify, remote.name_of = self._transports[0].wake, self._name_of
            if local is not None and remote.descriptor is not None:
                local.also_wake_on(remote.descriptor)

    def endpoint(self, rank: int) -> int:
        return self._endpoints.get(rank, rank)

    def route(self, rank: int) -> str:
        """Say how a peer is connected."""
        usual = "shared memory" if self.is_local(rank) else "direct"
        return self.transport(rank).routes.get(self.endpoint(rank), usual)

    def timing(self, rank: int) -> LinkTiming | None:
        return self.transport(rank).timings.get(self.endpoint(rank))

    def cause_of_loss(self, rank: int) -> str:
        return self.transport(rank).causes.get(self.endpoint(rank), "has died")

    def _name_of(self, endpoint: int) -> str:
        rank = endpoint if self._ranks is None else self._ranks.get(endpoint)
        return "a newcomer" if rank is None else f"rank {rank}"

    def assign(self, endpoints: dict[int, int]) -> None:
        """Set the endpoints of some ranks. From now on, `poll` holds back unknown ones' frames."""
        self._ranks = ranks = self._ranks or {}
        for rank, endpoint in endpoints.items():
            if (old := self._endpoints.get(rank, endpoint)) != endpoint:
                self.transport(rank).release(old)
                ranks[old] = None
            self._endpoints[rank], ranks[endpoint] = endpoint, rank

    def transport(self, peer: int) -> Transport:
        transport = self._local if self.is_local(peer) else self._remote
        assert transport is not None
        return transport

    def transport_to(self, endpoint: int) -> Transport | None:
        """Return the transport to a process, or None if that has not been introduced yet."""
        if endpoint in self._local_peers:
            return self._local
        return self._remote if self._remote is not None and self._remote.knows(endpoint) else None

    def is_local(self, peer: int) -> bool:
        """Return whether `peer` is reached through shared memory."""
        return self._endpoints.get(peer, peer) in self._local_peers

    def poll(self) -> list[Arrival]:
        arrivals = []
        for transport in self._transports:
            arrivals += transport.poll()
        if (ranks := self._ranks) is None or not (arrivals or self._held):
            return arrivals
        for endpoint, frame in arrivals:
            if frame is not None and frame[0] == VISIT:
                self.on_visit(endpoint, frame)
        arrivals = self._held + [each for each in arrivals if not each[1] or each[1][0] != VISIT]
        self._held = [each for each in arrivals if each[0] not in ranks]
        return [(rank, frame) for at, frame in arrivals if (rank := ranks.get(at)) is not None]

    def is_busy(self) -> bool:
        for transport in self._transports:  # noqa: SIM110 (`any` with a generator is slower)
            if transport.is_busy():
                return True
        return False

    def local_backlog(self) -> Collection[int]:
        """Return the peers whose frames wait for room in a ring, as a set that stays up to date."""
        return () if self._local is None else self._local.backlogged

    def sleep(self, seconds: float, idle: float) -> None:
        """Block for at most `seconds`, and no longer than any transport can go without a poll.

        A thread can block in only one transport, so it blocks in the first. The remote transport
        wakes the first by its `descriptor` or by calling `notify`, or else limits the sleep with
        its `max_sleep` method.
        """
        for transport in self._transports:
            limit = transport.max_sleep(idle)
            if limit == 0:
                os.sched_yield()
                return
            seconds = min(seconds, limit)
        if self._transports:
            self._transports[0].sleep(seconds, idle)

    def wake(self) -> None:
        if self._transports:
            self._transports[0].wake()

    def close_local(self) -> None:
        """Close the local transport. The network backend owns the remote one, and closes it."""
        if self._local is not None:
            self._local.close()
