"""Both ends of the heartbeats between real ranks.

Each rank listens on a TCP port of its own, and regularly sends one byte to everyone who has
connected (`Heartbeat`). The failure detector of another rank reads those bytes through
`HeartbeatConnections`. The connections carry no data, so a large transfer cannot delay a heartbeat.
"""

import contextlib
import errno
import select
import selectors
import socket
import threading
from collections.abc import Mapping

from bluefog_lite.transport.sockets import family_of, listen_on
from bluefog_lite.transport.threads import BackgroundThread, ThreadError

try:
    from bluefog_lite.membership import _heartbeat

    NATIVE = True
except ImportError:
    NATIVE = False

Addresses = Mapping[int, tuple[str, int]]


class Heartbeat:
    """Sends this rank's heartbeat from a background thread.

    The thread is native (`_heartbeat.c`), so it runs however busy Python is. Without the compiled
    extension a Python thread takes its place, which pauses while another thread holds the GIL.
    """

    def __init__(self, host: str, interval: float) -> None:
        self._listener = listen_on(host)
        self._listener.setblocking(False)
        self.address = self._listener.getsockname()[:2]
        # The Python thread only records its exception, since the caller of `stop` may hold a lock.
        self.errors: list[ThreadError] = []
        self._receivers: list[socket.socket] = []
        self._milliseconds = max(1, round(interval * 1e3))
        self._stop_lock = threading.RLock()
        self._thread = BackgroundThread("heartbeat", self._run, self.errors.append)
        if NATIVE:
            _heartbeat.start(self._listener.fileno(), self._milliseconds)
        else:
            self._thread.start()

    def stop(self, in_child: bool = False) -> None:
        """End the heartbeat and close its connections. Any thread may call this, also repeatedly.

        A forked child only closes its copies of the sockets, and its parent's heartbeat goes on.
        """
        if in_child:
            self._stop_lock = threading.RLock()  # a thread of the parent may have held the lock
        with self._stop_lock:
            if self._listener.fileno() < 0:
                return
            if not in_child:
                self._listener.shutdown(socket.SHUT_RDWR)  # this makes the thread return
            if NATIVE:
                _heartbeat.finish(not in_child)
            elif not in_child:
                self._thread.join()
            for connection in [*self._receivers, self._listener]:
                connection.close()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while not any(events & select.POLLHUP for _, events in poller.poll(self._milliseconds)):
            with contextlib.suppress(OSError):
                self._receivers.append(self._listener.accept()[0])
            for receiver in list(self._receivers):
                try:
                    receiver.send(b".", socket.MSG_DONTWAIT)
                except BlockingIOError:
                    pass
                except OSError:
                    self._receivers.remove(receiver)
                    receiver.close()


def answers(address: tuple[str, int], seconds: float) -> bool:
    """Return whether a heartbeat comes from an address within this time."""
    with contextlib.suppress(OSError), socket.create_connection(address, seconds) as connection:
        return connection.recv(1) == b"."
    return False


class HeartbeatConnections:
    """The failure detector's `Connections` over TCP. `addresses` has each rank's heartbeat port."""

    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses
        self._selector = selectors.DefaultSelector()
        self._sockets: dict[int, socket.socket] = {}
        self._refused: set[int] = set()

    def peers(self) -> set[int]:
        return set(self._sockets)

    def connect(self, peer: int) -> None:
        host, port = self._addresses[peer]
        with contextlib.suppress(OSError):  # this process may be out of file descriptors
            connection = socket.socket(family_of(host))
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ, peer)
            self._sockets[peer] = connection
            if connection.connect_ex((host, port)) == errno.ECONNREFUSED:
                self._refused.add(peer)

    def disconnect(self, peer: int) -> None:
        if connection := self._sockets.pop(peer, None):
            self._selector.unregister(connection)
            connection.close()

    def receive(self) -> tuple[set[int], set[int]]:
        heard: set[int] = set()
        closed, self._refused = self._refused, set()
        for key, _ in self._selector.select(0):
            peer = key.data
            try:
                if self._sockets[peer].recv(1 << 16):
                    heard.add(peer)
                    continue
                closed.add(peer)
            except ConnectionError:
                closed.add(peer)
            except OSError:
                pass  # there is no route to the peer at present, which counts as silence
            self.disconnect(peer)
        return heard, closed

    def close(self) -> None:
        """Close all sockets without unregistering them, as a forked child shares the selector."""
        for connection in list(self._sockets.values()):
            connection.close()
        self._selector.close()
