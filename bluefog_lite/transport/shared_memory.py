"""The transport within a host: frames by rings, and large payloads read where they lie.

Each rank listens on a Unix socket in the abstract namespace, so nothing is left in the file
system. A pair connects on first use.
"""

import contextlib
import errno
import math
import mmap
import os
import secrets
import select
import socket
import struct
from collections import defaultdict, deque

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.compute.pool import Mapping, SharedFile, is_freed, map_read_only
from bluefog_lite.errors import BluefogError
from bluefog_lite.transport.base import LONGEST_BODY, LONGEST_HEAD, TICKET, Arrival, Lane, Transport
from bluefog_lite.transport.sockets import Descriptors

try:
    from bluefog_lite.transport import _ring

    HAS_RINGS = True
except ImportError:
    HAS_RINGS = False

_HELLO = struct.Struct("<I")  # the writer's rank
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_FULL, _WAKE_READER = 0, 2


def new_socket() -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.setblocking(False)
    return link


def is_same_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class Writer:
    """The sending end. Raises ConnectionError when it finds the reader gone."""

    def __init__(self, rank: int, address: str, pool_fd: int, use_ring: bool) -> None:
        self.backlog: deque[bytes] = deque()
        self.socket = new_socket()
        self.ring: mmap.mmap | None = None
        fds = [pool_fd, os.memfd_create("bluefog-ring")] if use_ring else [pool_fd]
        try:
            if use_ring:
                os.ftruncate(fds[1], _ring.SIZE)
                self.ring = mmap.mmap(fds[1], _ring.SIZE)
            self.socket.connect(address)
            if not is_same_user(self.socket):
                raise ConnectionRefusedError("another user listens at the peer's address")
            socket.send_fds(self.socket, [_HELLO.pack(rank)], fds, socket.MSG_NOSIGNAL)
        except OSError:
            self.socket.close()
            raise
        finally:
            if use_ring:
                os.close(fds[1])

    def flush(self) -> None:
        while self.backlog and self.push(self.backlog[0], EMPTY):
            self.backlog.popleft()

    def push(self, head: bytes, body: memoryview) -> bool:
        """False if there is no room now."""
        try:
            if self.ring is None:
                self.socket.sendmsg([head, body], [], socket.MSG_NOSIGNAL)
                return True
            outcome = _ring.push(self.ring, head, body)
            if outcome == _WAKE_READER:
                self.socket.send(b"!", socket.MSG_NOSIGNAL)
            return outcome != _FULL
        except BlockingIOError:
            return self.ring is not None  # a socket full of wake-up calls needs no more


class Reader:
    """The receiving end. `peer` is -1 until the writer has said who it is."""

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        self.socket = link
        self.peer = -1
        self.pool_fd = -1
        self.ring: mmap.mmap | None = None
        self.ended = False

    def read(self) -> list[bytes]:
        """Empties the socket, and returns the frames that came by it."""
        frames = []
        try:
            if self.peer < 0:
                self._read_hello()
            longest = 1 if self.ring else LONGEST_HEAD + LONGEST_BODY
            while not self.ended and (frame := self.socket.recv(longest)):
                frames.append(frame)
            self.ended = True
        except BlockingIOError:
            pass
        except ConnectionError:
            self.ended = True
        return [] if self.ring else frames

    def _read_hello(self) -> None:
        hello, fds, flags, _ = socket.recv_fds(self.socket, _HELLO.size, 2)
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files to take a peer's memory; raise `ulimit -n`")
        if len(hello) != _HELLO.size or not fds:
            self.ended = True
            return
        (self.peer,) = _HELLO.unpack(hello)
        self.pool_fd = fds[0]
        os.set_inheritable(self.pool_fd, False)
        if len(fds) > 1:
            self.ring = mmap.mmap(fds[1], _ring.SIZE)
            os.close(fds[1])

    def close(self) -> None:
        self.socket.close()
        if self.pool_fd >= 0:
            os.close(self.pool_fd)
            self.pool_fd = -1


_DESCRIPTORS_TO_CONNECT = 4  # a socket, the pool, the ring, and mmap's copy of that
_PRUNE_BYTES = 512 << 20
_MOST_MAPPINGS = 8192
_SPIN_SLICE = 100e-6  # a spin does not notice `wake`, or a new connection


class SharedMemoryTransport(Transport):
    """Listens at once. Give it the peers' `address`es by `introduce` before the first send."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.file = SharedFile()
        self.address = f"\0bluefog-{secrets.token_hex(12)}"
        self._rank = rank
        self._addresses: dict[int, str] = {}
        self._use_rings = False
        self._spin_seconds = 0.0
        self._writers: dict[int, Writer] = {}
        self._unconnected: dict[int, list[bytes]] = {}  # frames that wait for a writer
        self._descriptors = Descriptors(rank, _DESCRIPTORS_TO_CONNECT)
        self._readers: dict[int, Reader] = {}  # by descriptor
        self._rings: dict[int, mmap.mmap] = {}  # by peer
        self._pools: dict[int, int] = {}  # descriptors by peer
        self._mappings: dict[tuple[int, int], Mapping] = {}  # by peer and offset
        self._bytes_until_pruning = _PRUNE_BYTES
        self._known: defaultdict[int, dict[bytes, int]] = defaultdict(dict)  # for the lanes
        self._lost: set[int] = set()
        self._arrivals: list[Arrival] = []
        self._listener = new_socket()
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._sockets = select.epoll()
        self._sockets.register(self._listener, select.EPOLLIN)
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._sleeper = select.poll()
        self._sleeper.register(self._sockets, select.POLLIN)
        self._sleeper.register(self._alarm, select.POLLIN)

    def set_peers(self, addresses: dict[int, str], use_rings: bool, spin_seconds: float) -> None:
        self._addresses = addresses
        self._use_rings = use_rings
        self._spin_seconds = spin_seconds

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        try:
            if peer in self._lost:
                return
            writer = self._writers.get(peer)
            if writer is None:
                self._unconnected.setdefault(peer, []).append(head + body)
                self.backlogged.add(peer)
                self._flush(peer)
            elif writer.backlog or not writer.push(head, body):
                writer.backlog.append(head + body)
                self.backlogged.add(peer)
        except ConnectionError:
            self._lose(peer)

    def poll(self) -> list[Arrival]:
        if self._descriptors.short_since is not None:
            self._descriptors.check()
        for peer in list(self.backlogged):
            self._flush(peer)
        if not self._read_rings():
            self._read_sockets()
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def lane(self, peer: int) -> Lane | None:
        if not self._use_rings:
            return None
        writer = self._writers.get(peer)
        outgoing = (None, -1) if writer is None else (writer.ring, writer.socket.fileno())
        return Lane(*outgoing, self._rings.get(peer), self._known[peer], self._spin_seconds)

    def share(self, buffer: Buffer) -> bytes | None:
        return None if buffer.extent is None else TICKET.pack(*buffer.extent)

    def borrow(self, peer: int, ticket: memoryview, nbytes: int) -> Buffer:
        offset, size, start = TICKET.unpack(ticket) if len(ticket) == TICKET.size else (0, 0, 1)
        mapping = self._mappings.get((peer, offset))
        if mapping is None:  # reading past the end of a file would kill the process
            is_block = offset % mmap.PAGESIZE == 0 and size > 0
            is_block = is_block and offset + size <= os.fstat(self._pools[peer]).st_size
        else:
            is_block = size == mapping.size
        if not is_block or start + nbytes > size:
            raise BluefogError(f"rank {peer} sent a corrupt ticket: it lies outside its memory")
        if mapping is None:
            self._bytes_until_pruning -= size
            if self._bytes_until_pruning < 0 or len(self._mappings) >= _MOST_MAPPINGS:
                self._prune()
            mapping = self._mappings[peer, offset] = map_read_only(self._pools[peer], offset, size)
        if start == 0:
            self._known[peer][bytes(ticket)] = mapping.address
        return Buffer(mapping.view[start : start + nbytes], mapping)

    def forget(self, peer: int) -> None:
        self._lost.add(peer)
        self.backlogged.discard(peer)
        self._mappings = {key: each for key, each in self._mappings.items() if key[0] != peer}
        self._known[peer].clear()

    def is_busy(self) -> bool:
        return bool(self.backlogged)

    def patience(self, idle: float) -> float:
        # Nothing tells a writer that a full ring has room again.
        return min(idle / 4, 10e-3) if self.backlogged else math.inf

    def sleep(self, seconds: float, idle: float) -> None:
        if self._arrivals:
            return
        rings = tuple(self._rings.values())
        if rings and idle < self._spin_seconds:
            _ring.spin(rings, min(seconds, _SPIN_SLICE))
            return
        if not any([_ring.arm(ring, True) for ring in rings]):  # noqa: C419 (arms them all)
            if seconds >= 1e-3 or self._alarm >= 1024:
                self._sleeper.poll(seconds * 1e3)
            else:  # only select has a finer clock than milliseconds
                select.select([self._sockets.fileno(), self._alarm], [], [], seconds)
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._alarm)
        for ring in rings:
            _ring.arm(ring, False)

    def wake(self) -> None:
        os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        """Also right in a forked child: it closes descriptors, and tells nobody."""
        for writer in self._writers.values():
            writer.socket.close()
        for reader in self._readers.values():
            reader.close()
        for table in (self._writers, self._readers, self._rings, self._mappings):
            table.clear()
        self._listener.close()
        self._sockets.close()
        os.close(self._alarm)

    def _prune(self) -> None:
        """Unmaps the blocks that peers have freed, whose page tables would otherwise pile up."""
        kept = {
            (peer, offset): mapping
            for (peer, offset), mapping in self._mappings.items()
            if not is_freed(self._pools[peer], offset)
        }
        self._mappings = kept if len(kept) < _MOST_MAPPINGS // 2 else {}
        self._bytes_until_pruning = _PRUNE_BYTES + sum(mapping.size for mapping in kept.values())
        for addresses in self._known.values():
            addresses.clear()

    def _flush(self, peer: int) -> None:
        try:
            if peer not in self._writers and not self._connect(peer):
                return
            self._writers[peer].flush()
            if not self._writers[peer].backlog:
                self.backlogged.discard(peer)
        except ConnectionError:
            self._lose(peer)

    def _connect(self, peer: int) -> bool:
        if not self._descriptors.have_room():
            return False
        try:
            writer = Writer(self._rank, self._addresses[peer], self.file.fd, self._use_rings)
        except OSError as error:
            # The limit also holds for all the descriptors that a user's processes have in flight.
            if error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
                return False
            raise
        self._writers[peer] = writer
        writer.backlog.extend(self._unconnected.pop(peer))
        self._sockets.register(writer.socket, select.EPOLLHUP)
        return True

    def _read_rings(self) -> bool:
        before = len(self._arrivals)
        for peer, ring in self._rings.items():
            while (frame := _ring.pop(ring)) is not None:
                self._arrivals.append((peer, frame))
        return len(self._arrivals) > before

    def _read_sockets(self) -> None:
        for fd, _ in self._sockets.poll(0):
            if fd == self._listener.fileno():
                self._accept()
            elif fd in self._readers:
                self._read(self._readers[fd])
            else:
                self._hung_up(fd)

    def _hung_up(self, fd: int) -> None:
        """A peer that has never sent anything has no reader to tell of its death."""
        self._sockets.unregister(fd)
        self._accept()
        for peer, writer in self._writers.items():
            if writer.socket.fileno() == fd and peer not in self._pools:
                self._lose(peer)

    def _accept(self) -> None:
        callers = select.poll()
        callers.register(self._listener, select.POLLIN)
        while callers.poll(0) and self._descriptors.have_room():
            link, _ = self._listener.accept()
            if is_same_user(link):
                self._readers[link.fileno()] = reader = Reader(link)
                self._sockets.register(link, select.EPOLLIN)
                self._read(reader)
            else:
                link.close()

    def _read(self, reader: Reader) -> None:
        if reader.peer < 0 and not self._descriptors.have_room():
            return
        frames = reader.read()
        if reader.peer in self._addresses:
            self._arrivals += [(reader.peer, frame) for frame in frames]
            self._pools[reader.peer] = reader.pool_fd
            if reader.ring is not None:
                self._rings[reader.peer] = reader.ring
                self._read_rings()
        if reader.ended:
            # The reader stays, as its last frames may still refer to the peer's memory.
            self._sockets.unregister(reader.socket)
            if reader.peer in self._addresses:
                self._lose(reader.peer)
            else:
                self._readers.pop(reader.socket.fileno()).close()

    def _lose(self, peer: int) -> None:
        self.backlogged.discard(peer)
        if peer not in self._lost:
            self._lost.add(peer)
            # Its last frames come first, also when it is a failed send that has found it gone.
            self._accept()
            for reader in list(self._readers.values()):
                if reader.peer == peer and not reader.ended:
                    self._read(reader)
            self._read_rings()
            self._arrivals.append((peer, None))
