"""One direction between two processes of a host: a ring in shared memory, and a Unix socket.

The socket hands over the descriptors, wakes a sleeping reader, and closes when a process dies.
Where the ring was not compiled, it carries the frames too.
"""

import mmap
import os
import socket
import struct
from collections import deque

from bluefog_lite.compute.buffer import EMPTY
from bluefog_lite.transport.base import LONGEST_BODY, LONGEST_HEAD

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
