"""The gateway, which is the process that carries one rank's traffic to and from other hosts.

It obeys the rank's `commands`, keeps a session with each peer, and serves as a relay for others.
It also stands for the rank's life. Its heartbeats say whether the rank is frozen, and when the rank
leaves or dies, it tells all peers and ends.
"""

import asyncio
import contextlib
import json
import os
import socket
import time
import traceback
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

from bluefog_lite.net import commands, payloads, processes, records
from bluefog_lite.net.addresses import HubAddress
from bluefog_lite.net.credentials import Credentials
from bluefog_lite.net.peer import Card, Peer
from bluefog_lite.net.processes import in_background
from bluefog_lite.net.records import Bytes, Message, ProtocolError, Record
from bluefog_lite.net.registration import Registration
from bluefog_lite.net.relay import Relay
from bluefog_lite.net.routes import Routes
from bluefog_lite.net.server import Server
from bluefog_lite.net.timing import LinkTiming

_REGISTERING_SECONDS = 1.0
_POLL_SECONDS = 0.005
_COMMANDS_AT_ONCE = 64
# How long the last records may make no progress: after an orderly end, after a failure, and if the
# peer's port refuses.
_CLOSE_SECONDS, _FAILURE_SECONDS, _REFUSED_SECONDS = 15.0, 2.0, 1.0


class Channel:
    """The gateway's end of the channel to its rank. Sending never waits for the rank."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._backlog: deque[bytes] = deque()

    def send(self, kind: int, peer: int = 0, body: Bytes = b"", token: int = 0) -> None:
        self._backlog.append(commands.HEADER.pack(kind, peer, 0, token, 0, 0) + body)
        if len(self._backlog) == 1 and not self._flush():
            asyncio.get_running_loop().add_writer(self.socket, self._on_writable)

    def _on_writable(self) -> None:
        if self._flush():
            asyncio.get_running_loop().remove_writer(self.socket)

    def _flush(self) -> bool:
        try:
            while self._backlog:
                self.socket.send(self._backlog[0])
                self._backlog.popleft()
        except ConnectionError:  # The rank has gone.
            self._backlog.clear()
        except OSError:  # The socket is full, or the kernel is short of memory.
            return False
        return True


class Gateway:
    """`TlsTransport` makes the settings.

    Attributes:
        patience: The seconds of silence after which a connection is replaced.
        is_running: False while the rank is frozen.
    """

    def __init__(self, channel: socket.socket, settings: Message) -> None:
        self.patience: float = settings["patience"]
        self.is_running = True
        self._settings = settings
        self._channel = Channel(channel)
        self._watcher = socket.socket(fileno=settings["watcher"])
        self._peers: dict[int, Peer] = {}
        self._timings: dict[int, LinkTiming | None] = {}  # What the rank has been told.
        self._has_ended = asyncio.Event()
        credentials, own = Credentials(*settings["credentials"]), Card(*settings["card"])
        self._hub: Registration | None = None
        if settings["hub"]:
            context = credentials.client_context(accepts_open_hub=True)
            self._hub = Registration(own.name, HubAddress(*settings["hub"]), context)
        self._routes = routes = Routes(own, credentials, self._hub, self._peers, self._peer_for)
        self.search, self.improve = routes.search, routes.improve
        services = {"session": routes.serve_session}
        routes.server = Server(credentials.server_context(), Relay(self._pass_on), services)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._on_error)
        in_background(self._routes.server.run(socket.socket(fileno=self._settings["listener"])))
        if self._hub is not None:  # Others may ask the hub for this gateway as soon as it is ready.
            in_background(self._hub.run(self._routes.call_back))
            await asyncio.wait(
                [in_background(self._hub.has_tried.wait())], timeout=_REGISTERING_SECONDS
            )
        self._channel.send(commands.READY)
        loop.add_reader(self._channel.socket, self._read_commands)
        in_background(self._keep_ticking())
        await self._has_ended.wait()
        while not all(peer.is_gone for peer in self._peers.values()):
            await asyncio.sleep(_POLL_SECONDS)

    # The rank

    def _read_commands(self) -> None:
        for _ in range(_COMMANDS_AT_ONCE):
            try:
                message = self._channel.socket.recv(commands.LONGEST)
            except BlockingIOError:
                return
            except ConnectionResetError:  # The rank has closed its end, but its last words follow.
                continue
            if not message or message[0] == commands.CLOSE:
                self._end(is_orderly=bool(message))
                return
            self._obey(*commands.HEADER.unpack_from(message), body=message[commands.HEADER.size :])

    def _obey(self, *fields: int, body: bytes) -> None:
        kind, endpoint, stream, token, offset, nbytes = fields
        if kind == commands.ADD_PEER:
            card = Card(*json.loads(body))
            if endpoint not in self._peers or self._peers[endpoint].card.name != card.name:
                self._peers[endpoint] = Peer(card, self)
            return
        peer = self._peers[endpoint]

        def done() -> None:
            if token:
                self._channel.send(commands.DONE, endpoint, token=token)

        if kind == commands.FORGET:
            peer.is_shut_out = True
            self._say_goodbye(peer, _FAILURE_SECONDS)
            done()
        elif peer.is_gone or peer.has_ended:
            return
        elif kind == commands.FRAME:
            peer.send_frame(body)
        elif kind == commands.SEND and offset == commands.IN_BODY:
            peer.session.send_parts(stream, payloads.single_part(body, done))
        elif kind == commands.SEND:
            parts = payloads.parts_of_file(self._settings["pool"], offset, nbytes, done)
            peer.session.send_parts(stream, parts)
        elif kind == commands.RECEIVE:
            write = partial(self._write, endpoint, token, offset)
            peer.inboxes.add_place(stream, payloads.Place(write, offset, nbytes, done))
        peer.write()

    def _write(self, endpoint: int, token: int, offset: int, position: int, data: Bytes) -> None:
        if offset == commands.IN_BODY:
            self._channel.send(commands.PART, endpoint, data, token)
        elif offset != commands.DISCARD:
            payloads.write_to_file(self._settings["pool"], position, data)

    async def _keep_ticking(self) -> None:
        parent = os.getppid()
        while True:
            await asyncio.sleep(self._settings["tick"])
            if os.getppid() != parent:  # A child of the dead rank may hold the channel open.
                self._end(is_orderly=False)
            self.is_running = not _is_frozen(self._settings["rank"])
            for endpoint, peer in self._peers.items():
                peer.tick()
                if outage := peer.outage():
                    self._channel.send(commands.UNREACHABLE, endpoint, json.dumps(outage).encode())
                if (timing := peer.stopwatch.timing) != self._timings.get(endpoint):
                    self._timings[endpoint] = timing
                    self._channel.send(commands.TIMING, endpoint, json.dumps(timing).encode())
            self._tell_the_watcher()

    def _tell_the_watcher(self) -> None:
        """Tell the rank's failure detector who lives. If nobody reads that, it is dropped."""
        peers = self._peers.items()
        news = {
            "heard": [endpoint for endpoint, peer in peers if peer.was_heard()],
            "gone": [endpoint for endpoint, peer in peers if peer.is_gone],
            "refused": [each for each, peer in peers if (x := peer.outage()) and x.is_refused],
        }
        with contextlib.suppress(OSError):
            self._watcher.send(json.dumps(news).encode(), socket.MSG_DONTWAIT)

    def _on_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Fail the rank, since a gateway that went on after its own error might lose a record.

        Errors within asyncio are ignored. They concern one connection, which is being closed.
        """
        lines = traceback.format_exception(context.get("exception") or OSError())
        if str(Path(__file__).parent) in (text := "".join(lines)):
            self._channel.send(commands.FAILED, body=text.encode()[-records.PART_BYTES :])
            self._end(is_orderly=False)

    def _end(self, is_orderly: bool) -> None:
        """Tell the peers that the rank has gone. After a failure, any of them might be waiting."""
        if self._has_ended.is_set():
            return
        self._has_ended.set()
        asyncio.get_running_loop().remove_reader(self._channel.socket)
        for peer in self._peers.values():
            if is_orderly and not peer.is_needed:
                peer.close()
            is_awaited = is_orderly and not peer.session.is_flushed()
            self._say_goodbye(peer, _CLOSE_SECONDS if is_awaited else _FAILURE_SECONDS)

    def _say_goodbye(self, peer: Peer, seconds: float) -> None:
        if not (peer.is_gone or peer.has_ended):
            peer.end()
            in_background(self._close_once_flushed(peer, seconds))

    async def _close_once_flushed(self, peer: Peer, seconds: float) -> None:
        """Wait until the peer has the last record, for as long as that makes progress."""
        since, before = time.monotonic(), None
        while not peer.is_gone and time.monotonic() < since + seconds:
            outage = peer.outage()
            if outage and outage.is_refused and outage.seconds > _REFUSED_SECONDS:
                break
            if peer.session.acknowledged != before:
                since, before = time.monotonic(), peer.session.acknowledged
            await asyncio.sleep(_POLL_SECONDS)
        peer.close()

    # The peers

    def _peer_for(self, card: Card) -> Peer:
        """A newcomer may call before the rank has heard of it."""
        if card.endpoint not in self._peers:
            self._peers[card.endpoint] = Peer(card, self)
            if self._has_ended.is_set():
                self._peers[card.endpoint].close()
        if self._peers[card.endpoint].card.name != card.name:
            raise ProtocolError("it is not the process that has this endpoint")
        return self._peers[card.endpoint]

    def _pass_on(self, name: str, ticket: str) -> bool:
        peer = next((each for each in self._peers.values() if each.card.name == name), None)
        if peer is None or peer.has_ended:
            return False
        if peer.is_connected():
            peer.session.send(records.TICKET, ticket.encode())
        peer.write()  # This begins to connect, in time for the caller's next attempt.
        return peer.is_connected()

    def on_record(self, peer: Peer, record: Record) -> None:
        if record.kind == records.FRAME:
            self._channel.send(commands.FRAME, peer.card.endpoint, record.body)
        elif record.kind == records.PART:
            peer.inboxes.add_part(record.stream, record.body)
        else:
            address, ticket = (peer.card.host, peer.card.port), str(record.body, "latin-1")
            self._routes.call_back(address, ticket)

    def on_connected(self, peer: Peer) -> None:
        self._channel.send(commands.CONNECTED, peer.card.endpoint, peer.route.text.encode())

    def on_gone(self, peer: Peer) -> None:
        if not self._has_ended.is_set():
            self._tell_the_watcher()
            self._channel.send(commands.GONE, peer.card.endpoint)


def _is_frozen(pid: int) -> bool:
    """Return whether a signal or a debugger has stopped a process. One that is busy still runs."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
    return False


async def _run(channel: socket.socket, settings: Message) -> None:
    await Gateway(channel, settings).run()


def main() -> None:
    processes.run(_run)
