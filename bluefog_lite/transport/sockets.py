"""Keeps a transport from running out of file descriptors halfway through making a connection.

A pair connects on first use, which can be long after `init`. A connection that was half made
would lose frames. So it waits until there is room, and a wait that lasts becomes an error.
"""

import contextlib
import os
import resource
import socket
import time

from bluefog_lite.errors import BluefogError

MAX_WAIT_SECONDS = 2.0
_LEFT_TO_THE_USER = 32


class Descriptors:
    """`needed` is how many must be free for a connection to begin. Any thread may call."""

    def __init__(self, rank: int, needed: int) -> None:
        self.short_since: float | None = None
        self._rank = rank
        self._needed = needed

    def have_room(self, promised: int = 0) -> bool:
        """Beside those `promised` to others. Raises the soft limit when it comes near."""
        needed = self._needed + promised
        if _can_open(needed + _LEFT_TO_THE_USER):
            has_room = True
        else:
            _raise_soft_limit()
            has_room = _can_open(needed)
        self.short_since = None if has_room else self.short_since or time.monotonic()
        return has_room

    def check(self) -> None:
        """Raises if a connection has waited too long. It goes on waiting all the same."""
        since = self.short_since
        if since is not None and time.monotonic() > since + MAX_WAIT_SECONDS:
            self.short_since = None
            raise BluefogError(
                f"rank {self._rank} cannot connect to a peer, as it has too many open files. "
                f"Its limit is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}: raise `ulimit -n`."
            )


def _can_open(count: int) -> bool:
    """It only looks, as opening them could make another thread's `open` fail."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    for fd in reversed(range(min(limit, 2**31))):  # the highest are given out last
        try:
            os.get_inheritable(fd)
        except OSError:
            if (count := count - 1) == 0:
                return True
    return limit == resource.RLIM_INFINITY


def _raise_soft_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + 1024 if hard == resource.RLIM_INFINITY else min(soft + 1024, hard)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def receive_exactly(link: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        if not (more := link.recv(nbytes - len(data))):
            raise ConnectionError("the peer hung up")
        data += more
    return data
