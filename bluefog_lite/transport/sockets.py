"""Helpers for making socket connections, shared by the transports.

Two ranks connect when one first sends to the other, which can be long after `init`. By then the
program may have used up its file descriptors, and a connection that failed halfway would lose
frames. So a transport asks a `DescriptorGuard` before it starts to connect.
"""

import contextlib
import os
import resource
import socket
import time

from bluefog_lite.errors import BluefogError

MAX_WAIT_SECONDS = 2.0
_RESERVED_FOR_USER = 32


class DescriptorGuard:
    """Tells a transport whether the `needed` file descriptors for one connection are free.

    Any thread may call the methods.
    """

    def __init__(self, rank: int, needed: int) -> None:
        self.short_since: float | None = None  # Since when too few descriptors are free.
        self._rank = rank
        self._needed = needed

    def have_room(self, promised: int = 0) -> bool:
        """Return whether a connection may start, raising the soft limit if it is nearly reached.

        `promised` is the number of descriptors that unfinished connections are about to open.
        """
        needed = self._needed + promised
        if not _can_open(needed + _RESERVED_FOR_USER):
            _raise_soft_limit()
            if not _can_open(needed):
                self.short_since = self.short_since or time.monotonic()
                return False
        self.short_since = None
        return True

    def check(self) -> None:
        """Raise an error if a connection has waited too long. The connection keeps waiting."""
        since = self.short_since
        if since is not None and time.monotonic() > since + MAX_WAIT_SECONDS:
            self.short_since = None
            raise self.error()

    def error(self) -> BluefogError:
        return BluefogError(
            f"rank {self._rank} cannot connect to a peer, as it has too many open files. "
            f"Its limit is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}: raise `ulimit -n`."
        )


def _can_open(count: int) -> bool:
    """Return whether `count` more descriptors can be opened.

    This counts unused descriptor numbers. Opening descriptors as a test could make the `open` of
    another thread fail.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    for fd in reversed(range(min(limit, 2**31))):  # The highest numbers are most likely unused.
        try:
            os.get_inheritable(fd)
        except OSError:  # This number is unused.
            count -= 1
            if count == 0:
                return True
    return limit == resource.RLIM_INFINITY


def _raise_soft_limit() -> None:
    """Allow this process 1024 more open files, as far as the hard limit permits."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + 1024 if hard == resource.RLIM_INFINITY else min(soft + 1024, hard)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def receive_exactly(connection: socket.socket, nbytes: int) -> bytes:
    """Read `nbytes` from a blocking socket. Raise ConnectionError if the socket closes first."""
    data = b""
    while len(data) < nbytes:
        if not (more := connection.recv(nbytes - len(data))):
            raise ConnectionError("the peer hung up")
        data += more
    return data
