"""A rank's heartbeat: a byte now and then, to whoever connects."""

import contextlib
import select
import socket

from bluefog_lite.transport.threads import BackgroundThread, ThreadError

try:
    from bluefog_lite.membership import _heartbeat

    NATIVE = True
except ImportError:
    NATIVE = False


class Heartbeat:
    """Where the extension was not compiled, it stops while another thread holds the GIL."""

    def __init__(self, host: str, seconds: float) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self.address = self._listener.getsockname()[:2]
        self._watchers: list[socket.socket] = []
        self._milliseconds = max(1, round(seconds * 1e3))
        # The thread only notes its error: `stop` waits for it while holding the engine's lock.
        self.errors: list[ThreadError] = []
        self._thread = BackgroundThread("heartbeat", self._run, self.errors.append)
        if NATIVE:
            _heartbeat.start(self._listener.fileno(), self._milliseconds)
        else:
            self._thread.start()

    def stop(self, in_child: bool = False) -> None:
        if self._listener.fileno() < 0:
            return
        if not in_child:
            self._listener.shutdown(socket.SHUT_RDWR)
        if NATIVE:
            _heartbeat.finish(not in_child)
        elif not in_child:
            self._thread.join()
        for each in [*self._watchers, self._listener]:
            each.close()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while not any(events & select.POLLHUP for _, events in poller.poll(self._milliseconds)):
            with contextlib.suppress(OSError):
                self._watchers.append(self._listener.accept()[0])
            for watcher in list(self._watchers):
                try:
                    watcher.send(b".", socket.MSG_DONTWAIT)
                except BlockingIOError:
                    pass
                except OSError:
                    self._watchers.remove(watcher)
                    watcher.close()
