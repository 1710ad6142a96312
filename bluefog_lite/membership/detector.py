"""Listens to other ranks' pulses, and says which are lost.

A rank watches the peers that it talks to, and the next rank, so that each is watched. When one
fails it looks at all, since a cut takes a whole side away. The smaller side then holds back, so
that the larger is the first at the store.
"""

import contextlib
import errno
import selectors
import socket
from collections.abc import Collection, Sequence

from bluefog_lite.membership.membership import CLOSED

_SUSPECT_AFTER_BEATS = 3
_LOOK_AROUND_SECONDS = 0.1
_SMALLER_SIDE_WAITS = 1.0


def beat_for(failure_timeout: float) -> float:
    return min(failure_timeout / 20, 0.5)


class FailureDetector:
    """Its time passes only in `listen`. So a pause of this process never counts against others."""

    def __init__(self, addresses: Sequence[tuple[str, int]], failure_timeout: float) -> None:
        self.closed: set[int] = set()  # other threads add to it
        self._addresses = addresses
        self._timeout = failure_timeout
        self._beat = beat_for(failure_timeout)
        self._selector = selectors.DefaultSelector()
        self._sockets: dict[int, socket.socket] = {}
        self._silence: dict[int, float] = {}
        self._since_closed = 0.0

    def listen(self, usual: Collection[int], others: Collection[int], passed: float) -> None:
        """`others` are all live ranks but this one, and `usual` those to watch in quiet times."""
        for peer in [peer for peer in self._silence if peer not in others]:
            self._hang_up(peer)
            del self._silence[peer]
        self.closed.intersection_update(others)
        for peer in self._sockets:
            self._silence[peer] += passed
        self._read()
        is_fresh_alarm = bool(self.closed) and not self._since_closed
        self._since_closed = self._since_closed + passed if self.closed else 0.0
        for peer, silence in self._silence.items():
            # TCP would retry an old connection ever more slowly, also after a cut has ended.
            if is_fresh_alarm or (silence > passed and silence % (self._timeout / 4) < passed):
                self._hang_up(peer)
        longest = max(self._silence.values(), default=0.0)
        is_alarmed = self.closed or longest > _SUSPECT_AFTER_BEATS * self._beat
        for peer in others if is_alarmed else {*usual, *self._silence}:
            if peer not in self._sockets and peer not in self.closed:
                self._connect(peer)

    def verdicts(self, members: int) -> dict[int, str]:
        """The ranks to declare lost now, with the cause."""
        closed = dict.fromkeys(list(self.closed), CLOSED)
        is_smaller = 2 * len(closed) > members
        if self._since_closed > (_SMALLER_SIDE_WAITS if is_smaller else _LOOK_AROUND_SECONDS):
            return closed
        silent = {peer: each for peer, each in self._silence.items() if each >= self._timeout}
        # Those that were first looked at after the alarm get their whole time too.
        patience = self._timeout + (_SUSPECT_AFTER_BEATS + 2) * self._beat
        patience += max(self._timeout / 2, _SMALLER_SIDE_WAITS) * (2 * len(silent) > members)
        if max(silent.values(), default=0.0) > patience:
            return dict.fromkeys(silent, f"it was silent for {self._timeout:g} s")
        return {}

    def close(self) -> None:
        """Also right in a forked child."""
        for link in list(self._sockets.values()):
            link.close()
        self._selector.close()

    def _connect(self, peer: int) -> None:
        host, port = self._addresses[peer]
        with contextlib.suppress(OSError):  # a lack of descriptors is no fault of the peer's
            link = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
            link.setblocking(False)
            self._silence.setdefault(peer, 0.0)
            self._sockets[peer] = link
            self._selector.register(link, selectors.EVENT_READ, peer)
            if link.connect_ex((host, port)) == errno.ECONNREFUSED:
                self.closed.add(peer)

    def _read(self) -> None:
        for key, _ in self._selector.select(0):
            peer = key.data
            try:
                is_open = bool(self._sockets[peer].recv(1 << 16))
            except ConnectionError:
                is_open = False
            except OSError:  # no route, for now
                self._hang_up(peer)
                continue
            if is_open:
                self._silence[peer] = 0.0
            else:
                self.closed.add(peer)
                self._hang_up(peer)

    def _hang_up(self, peer: int) -> None:
        if link := self._sockets.pop(peer, None):
            self._selector.unregister(link)
            link.close()
