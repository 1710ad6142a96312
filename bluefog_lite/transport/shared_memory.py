"""The transport between the ranks of one host.

Each direction between two ranks has a *ring*, which is a queue of frames in shared memory (see
ring.h), and a Unix socket. Both are made when the direction is first used. The socket passes the
file descriptors of the shared memory, wakes a sleeping reader, and closes when a process dies. If
the C extension for rings was not compiled, the socket carries the frames too.

Large payloads are not copied. The sender's pool is a shared file, and the receiver maps the part of
it that a ticket names.

The sockets are in Linux's abstract namespace, so nothing is left behind in the file system.
"""

import contextlib
import errno
import math
import mmap
import os
import secrets
import select
import socket
from collections import defaultdict

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.compute.pool import Mapping, SharedFile, is_freed
from bluefog_lite.errors import BluefogError
from bluefog_lite.transport.base import (
    TICKET,
    Arrival,
    RingPair,
    Transport,
)
from bluefog_lite.transport.ring_ends import Reader, Writer, is_same_user, new_socket
from bluefog_lite.transport.sockets import DescriptorGuard

try:
    from bluefog_lite.transport import _ring

    HAS_RINGS = True
except ImportError:
    HAS_RINGS = False

_DESCRIPTORS_TO_CONNECT = 4  # The socket, the pool's file, the ring's file, and mmap's copy of it.
_PRUNE_BYTES = 512 << 20  # After mapping this much more, drop the blocks that peers have freed.
_MAX_MAPPINGS = 8192
_MAX_SPIN_SECONDS = 100e-6  # Short, because a spin does not notice `wake` or a new connection.


class SharedMemoryTransport(Transport):
    """Connects this rank to the other ranks of its host.

    The transport starts to listen at once. Call `set_peers` before the first `send`.
    """

    expects_newcomers = False  # Whether to accept frames from peers that have no address yet.
    _is_asleep = False  # Whether a thread is in `sleep`, while another may poll.

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.file = SharedFile()  # For this rank's pool. Every peer gets its descriptor.
        self.address = f"\0bluefog-{secrets.token_hex(12)}"
        self._rank = rank
        self._use_rings = False
        self._spin_seconds = 0.0
        self._descriptors = DescriptorGuard(rank, _DESCRIPTORS_TO_CONNECT)
        self._writers: dict[int, Writer] = {}  # by peer
        self._unsent: dict[int, list[bytes]] = {}  # Frames for peers that have no writer yet.
        self._readers: dict[int, Reader] = {}  # by the descriptor of the socket
        self._incoming_rings: dict[int, mmap.mmap] = {}  # by peer
        self._pool_fds: dict[int, int] = {}  # by peer
        self._mappings: dict[tuple[int, int], Mapping] = {}  # by peer and offset in its pool
        self._bytes_until_pruning = _PRUNE_BYTES
        # By peer, the address of each ticket that starts a block. The C fast path looks them up.
        self._ticket_addresses: defaultdict[int, dict[bytes, int]] = defaultdict(dict)
        self._lost: set[int] = set()
        self._arrivals: list[Arrival] = []
        self._listener = new_socket()
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._sockets = select.epoll()
        self._sockets.register(self._listener, select.EPOLLIN)
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._sleep_poller = select.poll()
        self._wakers: list[int] = []  # The descriptors that end a sleep.
        self.also_wake_on(self._sockets.fileno())
        self.also_wake_on(self._wake_fd)

    def set_peers(self, addresses: dict[int, str], use_rings: bool, spin_seconds: float) -> None:
        """Set the peers on this host. All must agree on `use_rings`, which needs the extension."""
        self.addresses = addresses
        self._use_rings = use_rings
        self._spin_seconds = spin_seconds

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        if peer in self._lost:
            return
        try:
            writer = self._writers.get(peer)
            if writer is None:
                self._unsent.setdefault(peer, []).append(head + body)
                self.backlogged.add(peer)
                self._flush(peer)
            elif writer.backlog or not writer.push(head, body):
                writer.backlog.append(head + body)
                self.backlogged.add(peer)
        except ConnectionError:
            self._report_lost(peer)

    def post(self, peer: int, head: bytes, body: memoryview = EMPTY) -> bool:
        writer = self._writers.get(peer)
        return writer is not None and peer not in self._lost and writer.post(head, body)

    def poll(self) -> list[Arrival]:
        if self._descriptors.short_since is not None:
            self._descriptors.check()
        for peer in list(self.backlogged):
            self._flush(peer)
        if not self._read_rings():  # Read the sockets only when idle, as that is a system call.
            self._read_sockets()
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def rings(self, peer: int) -> RingPair | None:
        if not self._use_rings:
            return None
        writer, incoming = self._writers.get(peer), self._incoming_rings.get(peer)
        outgoing, doorbell = (None, -1) if writer is None else (writer.ring, writer.socket.fileno())
        return RingPair(
            outgoing, doorbell, incoming, self._ticket_addresses[peer], self._spin_seconds
        )

    def share(self, buffer: Buffer) -> bytes | None:
        return None if buffer.extent is None else TICKET.pack(*buffer.extent)

    def borrow(self, peer: int, ticket: memoryview, nbytes: int) -> Buffer:
        """Map a ticket: a block's offset and size in the peer's pool, and where the bytes start."""
        # A ticket of the wrong length is read as an empty block, which fails the checks below.
        offset, size, start = TICKET.unpack(ticket) if len(ticket) == TICKET.size else (0, 0, 1)
        mapping = self._mappings.get((peer, offset))
        if mapping is None:  # Reading past the end of a mapped file would kill the process.
            is_block = offset % mmap.PAGESIZE == 0 and size > 0
            is_block = is_block and offset + size <= os.fstat(self._pool_fds[peer]).st_size
        else:
            is_block = size == mapping.size
        if not is_block or start + nbytes > size:
            raise BluefogError(f"rank {peer} sent a corrupt ticket: it lies outside its memory")
        if mapping is None:
            self._bytes_until_pruning -= size
            if self._bytes_until_pruning < 0 or len(self._mappings) >= _MAX_MAPPINGS:
                self._prune_mappings()
            mapping = Mapping(size, mmap.PROT_READ, mmap.MAP_SHARED, self._pool_fds[peer], offset)
            self._mappings[peer, offset] = mapping
        if start == 0:
            self._ticket_addresses[peer][bytes(ticket)] = mapping.address
        return Buffer(mapping.view[start : start + nbytes], mapping)

    def forget(self, peer: int) -> None:
        self._lost.add(peer)
        self.backlogged.discard(peer)
        self._mappings = {key: each for key, each in self._mappings.items() if key[0] != peer}
        self._ticket_addresses[peer].clear()

    def release(self, peer: int) -> None:
        """Close the peer's sockets and files, which would keep all of its pool in memory."""
        self.forget(peer)
        readers = [each for each in self._readers.values() if each.peer == peer]
        writer = self._writers.pop(peer, None)
        for connection in [each.socket for each in readers] + ([writer.socket] if writer else []):
            with contextlib.suppress(FileNotFoundError):
                self._sockets.unregister(connection)
        for reader in readers:
            self._readers.pop(reader.socket.fileno()).close()
        if writer is not None:
            writer.socket.close()
        for table in (self._incoming_rings, self._pool_fds, self._unsent, self._ticket_addresses):
            table.pop(peer, None)

    def is_busy(self) -> bool:
        return bool(self.backlogged)

    def max_sleep(self, idle: float) -> float:
        """Keep polling while frames are queued, as nothing signals that a ring has room again."""
        return min(idle / 4, 10e-3) if self.backlogged else math.inf

    def sleep(self, seconds: float, idle: float) -> None:
        """Busy-wait on the rings if something happened recently, or else block on the sockets."""
        try:
            self._is_asleep = True
            if not self._arrivals:
                self._sleep(seconds, idle)
        finally:
            self._is_asleep = False

    def _sleep(self, seconds: float, idle: float) -> None:
        rings = tuple(self._incoming_rings.values())
        if rings and idle < self._spin_seconds:
            _ring.spin(rings, min(seconds, _MAX_SPIN_SECONDS))
            return
        # A writer that finds the reader marked as asleep wakes it through the socket.
        has_frame = [_ring.set_asleep(ring, True) for ring in rings]
        if not any(has_frame):
            if seconds >= 1e-3 or max(self._wakers) >= 1024:
                self._sleep_poller.poll(seconds * 1e3)
            else:  # select can wait for under a millisecond, but only on descriptors below 1024.
                select.select(self._wakers, [], [], seconds)
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._wake_fd)
        for ring in rings:
            _ring.set_asleep(ring, False)

    def wake(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

    def also_wake_on(self, descriptor: int) -> None:
        self._wakers.append(descriptor)
        self._sleep_poller.register(descriptor, select.POLLIN)

    def close(self) -> None:
        """Close this process's descriptors. Nothing is sent, so a forked child may call this."""
        for writer in self._writers.values():
            writer.socket.close()
        for reader in self._readers.values():
            reader.close()
        for table in (self._writers, self._readers, self._incoming_rings, self._mappings):
            table.clear()
        self._listener.close()
        self._sockets.close()
        os.close(self._wake_fd)

    def _prune_mappings(self) -> None:
        """Unmap the blocks that peers have freed, whose page tables would otherwise pile up."""
        kept = {
            (peer, offset): mapping
            for (peer, offset), mapping in self._mappings.items()
            if not is_freed(self._pool_fds[peer], offset)
        }
        self._mappings = kept if len(kept) < _MAX_MAPPINGS // 2 else {}
        self._bytes_until_pruning = _PRUNE_BYTES + sum(mapping.size for mapping in kept.values())
        for addresses in self._ticket_addresses.values():
            addresses.clear()

    def _flush(self, peer: int) -> None:
        """Connect to the peer if necessary, and send as many queued frames as there is room for."""
        try:
            if peer not in self._writers and not self._connect(peer):
                return
            writer = self._writers[peer]
            while writer.backlog and writer.push(writer.backlog[0], EMPTY):
                writer.backlog.popleft()
            if not writer.backlog:
                self.backlogged.discard(peer)
        except ConnectionError:
            self._report_lost(peer)

    def _connect(self, peer: int) -> bool:
        """Make the writer for a peer. Return False if that must wait for free descriptors."""
        if not self._descriptors.have_room():
            return False
        try:
            writer = Writer(self._rank, self.addresses[peer], self.file.fd, self._use_rings)
        except OSError as error:
            # ETOOMANYREFS: this user's processes have too many descriptors in transit on sockets.
            if error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
                return False
            raise
        self._writers[peer] = writer
        writer.backlog.extend(self._unsent.pop(peer))
        self._sockets.register(writer.socket, select.EPOLLHUP)
        return True

    def _read_rings(self) -> bool:
        """Move all frames from the rings to the arrivals, and return whether there were any."""
        before = len(self._arrivals)
        for peer, ring in self._incoming_rings.items():
            while (frame := _ring.pop(ring)) is not None:
                self._arrivals.append((peer, frame))
        return len(self._arrivals) > before

    def _read_sockets(self) -> None:
        """Handle the sockets that have a new connection, data, or a closed other end."""
        for fd, _ in self._sockets.poll(0):
            if fd == self._listener.fileno():
                self._accept_connections()
            elif fd in self._readers:
                self._read_socket(self._readers[fd])
            else:
                self._on_writer_disconnected(fd)

    def _on_writer_disconnected(self, fd: int) -> None:
        """Report the peer as lost if it has never connected to this rank and sent its pool's file.

        Otherwise this rank's `Reader` for the peer reports the loss, after the peer's last frames.
        """
        self._sockets.unregister(fd)
        self._accept_connections()
        for peer, writer in self._writers.items():
            if writer.socket.fileno() == fd and peer not in self._pool_fds:
                self._report_lost(peer)

    def _accept_connections(self) -> None:
        """Make a reader for each waiting connection that comes from a process of the same user."""
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while poller.poll(0) and self._descriptors.have_room():
            connection, _ = self._listener.accept()
            if is_same_user(connection):
                self._readers[connection.fileno()] = reader = Reader(connection)
                self._sockets.register(connection, select.EPOLLIN)
                self._read_socket(reader)
            else:
                connection.close()

    def _read_socket(self, reader: Reader) -> None:
        """Take in what a reader's socket holds: the peer's descriptors, frames, or its closing."""
        if reader.peer < 0 and not self._descriptors.have_room():
            return
        frames = reader.read()
        is_peer = reader.peer in self.addresses or (self.expects_newcomers and reader.peer >= 0)
        if is_peer:
            self._arrivals += [(reader.peer, frame) for frame in frames]
            self._pool_fds[reader.peer] = reader.pool_fd
            if reader.ring is not None:
                self._incoming_rings[reader.peer] = reader.ring
                self._read_rings()
        if self._is_asleep:  # Its wake-up byte may have been taken, or it may lack this ring.
            self.wake()
        if reader.ended:
            self._sockets.unregister(reader.socket)
            if is_peer:  # Keep the reader: its last frames may be tickets.
                self._report_lost(reader.peer)
            else:
                self._readers.pop(reader.socket.fileno()).close()

    def _report_lost(self, peer: int) -> None:
        """Add the peer's last frames to the arrivals, and then the report that the peer is gone."""
        self.backlogged.discard(peer)
        if peer not in self._lost:
            self._lost.add(peer)
            self._accept_connections()
            for reader in list(self._readers.values()):
                if reader.peer == peer and not reader.ended:
                    self._read_socket(reader)
            self._read_rings()
            self._arrivals.append((peer, None))
