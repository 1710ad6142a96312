"""The heartbeats of real ranks, as the failure detector sees them.

Each rank's gateway sends the heartbeats, so they go on however busy the rank's Python is, and they
take the same encrypted routes as the data. The gateway also reports those that it receives.
"""

import contextlib
import json
import select
import socket
import time
from collections.abc import Iterable

from bluefog_lite.rendezvous.protocol import PeerInfo
from bluefog_lite.transport.tls import TlsTransport

_PROBE_SECONDS = 5.0
_LONGEST_NEWS = 1 << 20


class Heartbeats:
    """The failure detector's `Connections`.

    A peer counts as closed only if its gateway has said so. A broken connection is mere silence,
    since the gateways replace it.

    Attributes:
        has_met_silence: Whether `any_answers` has last failed for what may be only an outage.
    """

    has_met_silence = False

    def __init__(self, transport: TlsTransport) -> None:
        self.stop = transport.leave
        self._transport = transport
        self._watched: set[int] = set()
        self._gone: set[int] = set()
        self._refused: set[int] = set()
        self._inbox = bytearray(_LONGEST_NEWS)

    def peers(self) -> set[int]:
        return set(self._watched)

    def connect(self, peer: int) -> None:
        self._watched.add(peer)
        self._transport.connect(peer)

    def disconnect(self, peer: int) -> None:
        self._watched.discard(peer)

    def receive(self) -> tuple[set[int], set[int]]:
        heard, closed = self._read_news() & self._watched, self._gone & self._watched
        self._watched -= closed
        return heard - closed, closed

    def any_answers(self, peers: Iterable[PeerInfo]) -> bool:
        """Return whether any of these processes shows life within a few seconds."""
        self._read_news()  # This is from before the question.
        self.has_met_silence = False
        endpoints, deadline = set(), time.monotonic() + _PROBE_SECONDS
        for peer in peers:
            endpoints.add(peer["endpoint"])
            self._transport.add_peer(peer["endpoint"], peer["remote"])
            self._transport.connect(peer["endpoint"])
        poller = select.poll()
        poller.register(self._transport.watcher, select.POLLIN)
        while endpoints - self._gone - self._refused and time.monotonic() < deadline:
            poller.poll(100)
            if self._read_news() & endpoints - self._gone:
                return True
        self.has_met_silence = bool(endpoints - self._gone - self._refused)
        return False

    def _read_news(self) -> set[int]:
        """Return the peers that have been heard since the last call."""
        heard: set[int] = set()
        with contextlib.suppress(OSError):
            while size := self._transport.watcher.recv_into(self._inbox, 0, socket.MSG_DONTWAIT):
                news = json.loads(self._inbox[:size])
                heard.update(news["heard"])
                self._gone, self._refused = set(news["gone"]), set(news["refused"])
        return heard
