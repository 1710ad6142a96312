"""The default transport between hosts, which is encrypted and repairs its connections.

This is only the rank's side. The connections belong to the rank's gateway, a process of its own
(see `net/`), which reads and writes large payloads in the rank's pool.
"""

import contextlib
import itertools
import json
import logging
import math
import os
import secrets
import select
import socket
import subprocess
from dataclasses import dataclass

from bluefog_lite.compute.buffer import EMPTY, NOTHING, Buffer
from bluefog_lite.compute.pool import SharedFile
from bluefog_lite.errors import BluefogError
from bluefog_lite.net import commands, processes
from bluefog_lite.net.addresses import HubAddress, listen_on
from bluefog_lite.net.credentials import Credentials
from bluefog_lite.net.peer import Card, Outage
from bluefog_lite.net.records import PART_BYTES
from bluefog_lite.net.timing import LinkTiming
from bluefog_lite.transport.base import Arrival, Callback, PushTransport
from bluefog_lite.transport.threads import ThreadError

logger = logging.getLogger(__name__)

_WARN_AFTER_SECONDS = 5.0
_LONGEST_SILENCE = 4.0  # After this long, a connection is taken for broken.
_TICKS_IN_A_SILENCE = 10
_CLOSE_SECONDS = 60.0
_EVENTS_AT_ONCE = 1024


@dataclass(slots=True)
class _Transfer:
    peer: int
    piece: Buffer
    done: Callback
    filled: int = 0


class TlsTransport(PushTransport):
    """Starts a gateway, which listens on `host`.

    Args:
        hub: The address of the job's relay, if it has one.
        file: That of the rank's pool. Without it, all payloads are copied through the channel.
        failure_timeout: A broken connection is replaced well within this time.

    Attributes:
        watcher: The socket on which the gateway reports the heartbeats of peers.
        connections: How many connections have been made, including those that replace others.
        refusal_limit: The seconds for which a peer's port may refuse before it counts as dead.
        silence_limit: The same for a peer that does not answer at all. Both limits are infinite
            where a failure detector decides.
    """

    def __init__(
        self,
        endpoint: int,
        host: str,
        credentials: Credentials,
        hub: HubAddress | None = None,
        file: SharedFile | None = None,
        failure_timeout: float = math.inf,
    ) -> None:
        super().__init__()
        self.connections = 0
        self.refusal_limit = self.silence_limit = math.inf
        self._endpoint = endpoint
        self._transfers: dict[int, _Transfer] = {}  # By token.
        self._tokens = itertools.count(1)
        self._in_use: set[int] = set()  # The engine is told only of the loss of these peers.
        self._gone: set[int] = set()
        self._warned: set[int] = set()
        self._arrivals: list[Arrival] = []
        self._has_left = False
        self.watcher, for_watcher = processes.channel_pair()
        with for_watcher, listen_on(host) as listener:
            self.address = Card(endpoint, secrets.token_hex(16), *listener.getsockname()[:2])
            patience = min(_LONGEST_SILENCE, failure_timeout / 4)
            settings = {"card": self.address, "credentials": credentials, "hub": hub}
            times = {"patience": max(patience, 1.0), "tick": patience / _TICKS_IN_A_SILENCE}
            files = {"listener": listener.fileno(), "watcher": for_watcher.fileno()}
            files |= {"pool": file.fd} if file else {}
            self._process, self._channel = processes.start(
                "bluefog_lite.net.gateway", {"rank": os.getpid(), **settings, **times}, files
            )
        for each in (self._channel, self.watcher):
            each.setblocking(True)  # The script may have set a default timeout.
        if self._channel.recv(commands.LONGEST)[:1] != bytes([commands.READY]):
            raise BluefogError("bf.init: the process that connects this rank has failed to start")
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._events = select.epoll()
        self._events.register(self._channel, select.EPOLLIN)
        self.descriptor = self._events.fileno()
        self._sleep_poller = select.poll()
        for number in (self.descriptor, self._wake_fd):
            self._sleep_poller.register(number, select.POLLIN)

    def add_peer(self, peer: int, address: Card) -> None:
        super().add_peer(peer, address)
        if peer != self._endpoint:
            self._command(commands.ADD_PEER, peer, json.dumps(address).encode())

    def connect(self, peer: int) -> None:
        """Begin to receive a peer's heartbeats. Any thread may call this."""
        self._command(commands.CONNECT, peer)

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        if peer not in self._in_use:
            self._in_use.add(peer)
            if peer in self._gone:
                self._arrivals.append((peer, None))
        self._command(commands.FRAME, peer, head, body)

    def send_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        token, view = self._track(peer, piece, done), piece.view
        if piece.extent is not None:
            self._command(commands.SEND, peer, fields=(stream, token, _offset(piece), len(view)))
            return
        for start in range(0, len(view), PART_BYTES):
            is_last = start + PART_BYTES >= len(view)
            fields = stream, token if is_last else 0, commands.IN_BODY, 0
            self._command(commands.SEND, peer, view[start : start + PART_BYTES], fields=fields)

    def receive_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        fields = stream, self._track(peer, piece, done), _offset(piece), len(piece.view)
        self._command(commands.RECEIVE, peer, fields=fields)

    def discard_bulk(self, peer: int, stream: int, nbytes: int) -> None:
        self._command(commands.RECEIVE, peer, fields=(stream, 0, commands.DISCARD, nbytes))

    def forget(self, peer: int) -> None:
        def free_buffers() -> None:
            for token in [key for key, each in self._transfers.items() if each.peer == peer]:
                del self._transfers[token]

        self._gone.add(peer)
        if peer in self.addresses and peer != self._endpoint:
            token = self._track(peer, NOTHING, free_buffers)
            self._command(commands.FORGET, peer, fields=(0, token, 0, 0))

    def poll(self) -> list[Arrival]:
        for _ in range(0 if self._has_left else _EVENTS_AT_ONCE):
            try:
                message = self._channel.recv(commands.LONGEST, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionResetError:  # The gateway has ended, but its last words follow.
                continue
            self._handle(message)
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def max_sleep(self, idle: float) -> float:
        return 0.0 if self._arrivals else math.inf

    def sleep(self, seconds: float, idle: float) -> None:
        self._sleep_poller.poll(seconds * 1e3)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wake_fd)

    def wake(self) -> None:
        if not self._events.closed:
            os.eventfd_write(self._wake_fd, 1)

    def leave(self) -> None:
        """Have the gateway tell all peers that this rank has failed. Any thread may call this."""
        if not self._has_left:
            self._has_left = True
            self._events.unregister(self._channel)
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Wait until the peers have what was sent to them, and the gateway has ended."""
        self._command(commands.CLOSE, 0)
        self.leave()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        self.close_descriptors()

    def close_descriptors(self) -> None:
        """Nothing is sent, so a forked child may call this."""
        self._has_left = True
        if not self._events.closed:
            for each in (self._events, self._channel, self.watcher):
                each.close()
            os.close(self._wake_fd)

    def _track(self, peer: int, piece: Buffer, done: Callback) -> int:
        self._transfers[token := next(self._tokens)] = _Transfer(peer, piece, done)
        return token

    def _command(
        self,
        kind: int,
        peer: int,
        *body: bytes | memoryview,
        fields: tuple[int, int, int, int] = (0, 0, 0, 0),
    ) -> None:
        """This may block, but only briefly, since the gateway never stops reading."""
        if not self._has_left:
            with contextlib.suppress(ConnectionError):  # `poll` reports the gateway's end.
                header = commands.HEADER.pack(kind, peer, *fields)
                self._channel.sendmsg([header, *body], [], socket.MSG_NOSIGNAL)

    def _handle(self, message: bytes) -> None:
        body = message[commands.HEADER.size :]
        if not message or message[0] == commands.FAILED:
            if self._has_left:
                return
            self.leave()
            cause = BluefogError(body.decode(errors="replace") or "it has been killed")
            raise ThreadError("gateway process", cause)
        kind, peer, _, token, _, _ = commands.HEADER.unpack_from(message)
        if kind == commands.FRAME:
            self._in_use.add(peer)
            self._arrivals.append((peer, body))
        elif kind == commands.DONE and (transfer := self._transfers.pop(token, None)):
            transfer.done()
        elif kind == commands.PART and (transfer := self._transfers.get(token)):
            start, transfer.filled = transfer.filled, transfer.filled + len(body)
            transfer.piece.view[start : transfer.filled] = body
        elif kind == commands.GONE:
            self._report_loss(peer)
        elif kind == commands.CONNECTED:
            self._on_connected(peer, body.decode())
        elif kind == commands.TIMING:
            self.timings[peer] = LinkTiming(*json.loads(body))
        elif kind == commands.UNREACHABLE and peer in self._in_use - self._gone:
            self._on_outage(peer, Outage(*json.loads(body)))

    def _on_connected(self, peer: int, route: str) -> None:
        level = logging.DEBUG if self.routes.get(peer, "direct") == route else logging.INFO
        self.routes[peer], self.connections = route, self.connections + 1
        level = logging.WARNING if peer in self._warned else level
        self._warned.discard(peer)
        logger.log(level, "%s is connected to %s: %s", *self._names(peer), route)

    def _on_outage(self, peer: int, outage: Outage) -> None:
        tried = f"for {outage.seconds:.0f} s ({outage.attempts})"
        limit = min(self.silence_limit, self.refusal_limit if outage.is_refused else math.inf)
        if outage.seconds > limit:
            self.causes[peer] = f"has been out of reach {tried}"
            self._report_loss(peer)
        elif outage.seconds > _WARN_AFTER_SECONDS and peer not in self._warned:
            self._warned.add(peer)
            logger.warning("%s has not reached %s %s, and keeps trying", *self._names(peer), tried)

    def _names(self, peer: int) -> tuple[str, str]:
        return self.name_of(self._endpoint), self.name_of(peer)

    def _report_loss(self, peer: int) -> None:
        if peer in self._in_use and peer not in self._gone:
            self._arrivals.append((peer, None))
        self._gone.add(peer)


def _offset(piece: Buffer) -> int:
    return commands.IN_BODY if piece.extent is None else piece.extent[0] + piece.extent[2]
