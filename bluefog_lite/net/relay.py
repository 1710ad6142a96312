"""Joins two gateways that cannot connect to each other. This module has both sides of that.

1. The caller asks the relay for the other gateway, over TLS, and gets a random *ticket*.
2. The relay passes the ticket to the other gateway, over a connection that it already has.
3. Both open a plain connection to the relay, and show the ticket.
4. The relay tells each from which address the other has come, and then copies bytes between them.

The two gateways run their own TLS through that, so the relay cannot read or change their traffic.
With the addresses they can also try to connect directly, through the holes that step 3 has made in
their routers.
"""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
import ssl
import struct
from collections.abc import Callable
from typing import NamedTuple

from bluefog_lite.net.addresses import Address, plain
from bluefog_lite.net.connection import HANDSHAKE_SECONDS, Connection, dial, read_exactly, start_tls
from bluefog_lite.net.processes import in_background
from bluefog_lite.net.records import Message, ProtocolError

TICKET_MARK = b"T"
_TICKET_BYTES = 32
_INTRODUCTION = struct.Struct("<64pH?")  # The fields of `Introduction`.
_COPY_BYTES = 256 << 10
_IDLE_SECONDS = 30.0  # A session sends something every second.
_PUNCH_SECONDS = 4.0
_PUNCH_PAUSE = 0.05


class Introduction(NamedTuple):
    """The other gateway's address as the relay sees it, and whether either is on its host."""

    host: str
    port: int
    is_on_the_way: bool


class Relay:
    """`pass_on(name, ticket)` sends a ticket to a gateway, or returns False if it cannot."""

    def __init__(self, pass_on: Callable[[str, str], bool]) -> None:
        self._pass_on = pass_on
        self._waiting: dict[bytes, socket.socket | None] = {}  # The first to come, by ticket.

    async def serve(self, connection: Connection, request: Message) -> None:
        ticket = secrets.token_hex(_TICKET_BYTES // 2)
        if self._pass_on(str(request.get("to")), ticket):
            self._waiting[ticket.encode()] = None
            asyncio.get_running_loop().call_later(HANDSHAKE_SECONDS, self._expire, ticket.encode())
            connection.send({"ticket": ticket})
            connection.close()
        else:
            connection.refuse("the peer is not connected there")

    async def admit(self, sock: socket.socket) -> None:
        """Take over a connection that begins with a ticket."""
        try:
            ticket = (await read_exactly(sock, 1 + _TICKET_BYTES))[1:]
            if ticket not in self._waiting:
                raise ProtocolError("it has no valid ticket")
        except BaseException:
            sock.close()
            raise
        if (first := self._waiting.pop(ticket)) is None:
            self._waiting[ticket] = sock
        else:
            in_background(_splice(first, sock))

    def _expire(self, ticket: bytes) -> None:
        if (sock := self._waiting.pop(ticket, None)) is not None:
            sock.close()


async def _splice(a: socket.socket, b: socket.socket) -> None:
    with a, b, contextlib.suppress(ExceptionGroup):
        is_on_the_way = any(each.getpeername()[0] == each.getsockname()[0] for each in (a, b))
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_copy(a, b, is_on_the_way))
            directions.create_task(_copy(b, a, is_on_the_way))


async def _copy(source: socket.socket, target: socket.socket, is_on_the_way: bool) -> None:
    loop, (host, port) = asyncio.get_running_loop(), plain(source.getpeername())
    data = _INTRODUCTION.pack(host.encode(), port, is_on_the_way)
    while data:
        async with asyncio.timeout(_IDLE_SECONDS):
            await loop.sock_sendall(target, data)
            await asyncio.sleep(0)  # Neither call gives way while the socket is ready.
            data = await loop.sock_recv(source, _COPY_BYTES)
    target.shutdown(socket.SHUT_WR)


async def ask_for_ticket(relay: Address, context: ssl.SSLContext, name: str) -> str:
    connection = await start_tls(await dial(relay), context)
    try:
        connection.send({"wants": "relay", "to": name})
        return str((await connection.receive()).get("ticket"))
    finally:
        connection.close()


async def show_ticket(relay: Address, ticket: str) -> tuple[socket.socket, Introduction]:
    """Return a plain connection to the other gateway with this ticket, once that has come too."""
    if len(ticket) != _TICKET_BYTES or not ticket.isascii():
        raise ProtocolError("it does not answer like a relay")
    sock = await dial(relay)
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            await asyncio.get_running_loop().sock_sendall(sock, TICKET_MARK + ticket.encode())
            host, *rest = _INTRODUCTION.unpack(await read_exactly(sock, _INTRODUCTION.size))
        try:
            return sock, Introduction(str(ipaddress.ip_address(host.decode())), *rest)
        except ValueError:
            raise ProtocolError("it does not answer like a relay") from None
    except BaseException:
        sock.close()
        raise


async def punch(source: Address, other: Introduction) -> socket.socket:
    """Connect directly to a gateway that does the same, from the port that was used for the relay.

    Each one's first packet makes its own router let the other's in. That works if the routers keep
    a port's public number for all destinations, as most in homes do.
    """
    async with asyncio.timeout(_PUNCH_SECONDS):
        while True:
            with contextlib.suppress(OSError):
                return await dial((other.host, other.port), source)
            await asyncio.sleep(_PUNCH_PAUSE)
