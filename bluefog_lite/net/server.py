"""The one port of a gateway or a hub, which admits holders of the secret and drops all others.

A caller is a *stranger* until it has finished the TLS handshake and said what it wants, or has
shown a relay's ticket. A stranger has a few seconds for that, and only so many are kept at a time.
"""

import asyncio
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from bluefog_lite.net.connection import HANDSHAKE_SECONDS, Connection, start_tls, tune
from bluefog_lite.net.processes import in_background, readable
from bluefog_lite.net.records import Message, ProtocolError
from bluefog_lite.net.relay import TICKET_MARK, Relay

MOST_STRANGERS = 256
FIRST_BYTE_SECONDS = 3.0
_TLS_MARK = b"\x16"  # The first byte of every TLS handshake.

Service = Callable[[Connection, Message], Awaitable[None]]


class Server:
    """Passes each caller to the service that its first message names under "wants"."""

    def __init__(
        self, context: ssl.SSLContext, relay: Relay, services: Mapping[str, Service]
    ) -> None:
        self._context = context
        self._relay = relay
        self._services = {**services, "relay": relay.serve}
        self._silent: dict[asyncio.Task[None], str] = {}  # The host of each, the oldest first.
        self._in_handshake: dict[asyncio.Task[None], str] = {}

    async def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                sock, address = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # The process may be out of descriptors for the moment.
                await asyncio.sleep(0.01)
                continue
            self._make_room()
            self._silent[in_background(self._admit(sock))] = address[0]
            await asyncio.sleep(0)  # A flood of callers must not hold up the job's traffic.

    async def serve(self, sock: socket.socket) -> None:
        """Serve a connection that this process has opened itself, as through a relay."""
        connection = await start_tls(sock, self._context)
        with connection.aborted_on_error():
            await self._dispatch(connection, await connection.receive())

    def _make_room(self) -> None:
        """Drop the oldest stranger of the host that has most. Silent ones go first."""
        if len(self._silent) + len(self._in_handshake) >= MOST_STRANGERS:
            strangers = self._silent if len(self._silent) > 1 else self._in_handshake
            ((busiest, _),) = Counter(strangers.values()).most_common(1)
            oldest = next(task for task, host in strangers.items() if host == busiest)
            del strangers[oldest]
            oldest.cancel()

    async def _admit(self, sock: socket.socket) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            mark = await self._first_byte(sock)
            self._in_handshake[task] = self._silent.pop(task)
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if mark == TICKET_MARK:
                    await self._relay.admit(sock)
                    return
                connection = await start_tls(sock, self._context)
                with connection.aborted_on_error():
                    request = await connection.receive()
        finally:
            self._silent.pop(task, None)
            self._in_handshake.pop(task, None)
        with connection.aborted_on_error():
            await self._dispatch(connection, request)

    async def _first_byte(self, sock: socket.socket) -> bytes:
        """Return it without taking it, or else close the socket. No buffer of TLS exists yet."""
        try:
            async with asyncio.timeout(FIRST_BYTE_SECONDS):
                await readable(sock)
            if (mark := sock.recv(1, socket.MSG_PEEK)) not in (_TLS_MARK, TICKET_MARK):
                raise ProtocolError("it does not speak TLS")
            tune(sock)
        except BaseException:
            sock.close()
            raise
        return mark

    async def _dispatch(self, connection: Connection, request: Message) -> None:
        if (service := self._services.get(str(request.get("wants")))) is None:
            raise ProtocolError("it wants what is not served here")
        await service(connection, request)
