"""The two ends of one direction between two ranks of a host, as `shared_memory.py` describes."""

import contextlib
import mmap
import os
import socket
import struct
from collections import deque

from bluefog_lite.compute.pool import memfd_create
from bluefog_lite.transport.base import (
    MAX_BODY_BYTES,
    MAX_HEAD_BYTES,
)

with contextlib.suppress(ImportError):  # Without it, no writer is told to use a ring.
    from bluefog_lite.transport import _ring

_HELLO = struct.Struct("<I")  # The first message on a socket is the writer's endpoint.
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_RING_FULL, _WAKE_READER = 0, 2  # Results of `_ring.push`.


class Writer:
    """The sending end of one direction. It raises ConnectionError if the reader is gone.

    The constructor connects to the peer's listener. It sends this rank's number, together with the
    descriptors of this rank's pool and of the ring.
    """

    def __init__(self, rank: int, address: str, pool_fd: int, use_ring: bool) -> None:
        self.backlog: deque[bytes] = deque()  # The frames for which there was no room yet.
        self.socket = new_socket()
        self.ring: mmap.mmap | None = None
        fds = [pool_fd, memfd_create("bluefog-ring")] if use_ring else [pool_fd]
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

    def push(self, head: bytes, body: memoryview) -> bool:
        """Send one frame. Return False, having sent nothing, if there is no room for it."""
        try:
            if self.ring is None:
                self.socket.sendmsg([head, body], [], socket.MSG_NOSIGNAL)
                return True
            outcome = _ring.push(self.ring, head, body)
            if outcome == _WAKE_READER:
                self.socket.send(b"!", socket.MSG_NOSIGNAL)
            return outcome != _RING_FULL
        except BlockingIOError:  # With a ring, the socket is only full of earlier wake-up bytes.
            return self.ring is not None

    def post(self, head: bytes, body: memoryview) -> bool:
        """Act like `push`, but only through a ring, and without waking the reader."""
        if self.ring is None or self.backlog:
            return False
        return _ring.push(self.ring, head, body, False) != _RING_FULL


class Reader:
    """The receiving end of one direction. The first message sets `peer`, `pool_fd` and `ring`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.peer = -1
        self.pool_fd = -1
        self.ring: mmap.mmap | None = None
        self.ended = False  # Whether the writer has closed the socket.

    def read(self) -> list[bytes]:
        """Empty the socket and return its frames. With a ring, it holds only wake-up bytes."""
        frames = []
        try:
            if self.peer < 0:
                self._read_hello()
            longest = 1 if self.ring else MAX_HEAD_BYTES + MAX_BODY_BYTES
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


def new_socket() -> socket.socket:
    """Return a nonblocking Unix socket that keeps the boundaries between messages."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.setblocking(False)
    return connection


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the process at the other end runs as the same user as this one."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
