"""A gateway's standing connection to its hub, over which the hub passes it the tickets of a relay.

A gateway behind NAT cannot be called, so it must keep this connection open.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Callable

from bluefog_lite.net.addresses import Address, HubAddress, family_of
from bluefog_lite.net.connection import HANDSHAKE_SECONDS, Connection, dial, pauses, start_tls

REGISTRATION_SECONDS = 4.0  # A gateway and its hub give each other up after this much silence.


class Registration:
    """Registers a gateway under its name.

    Attributes:
        address: The hub's present address.
        has_tried: Set once the first attempt has succeeded or failed.
    """

    def __init__(self, name: str, hub: HubAddress, context: ssl.SSLContext) -> None:
        self.address: Address = hub.host, hub.port
        self.context = context
        self.has_tried = asyncio.Event()
        self._name, self._hub_name = name, hub.name or hub.host

    async def run(self, on_ticket: Callable[[Address, str], None]) -> None:
        """Stay registered, and call `on_ticket` with the hub's address and each ticket."""
        while True:
            connection = await self._connect()
            connection.send({"wants": "register", "name": self._name})
            with contextlib.suppress(OSError):
                while time.monotonic() < connection.last_arrival + REGISTRATION_SECONDS:
                    await self._take_tickets(connection, on_ticket, REGISTRATION_SECONDS / 4)
                    connection.send({})  # The hub answers this, which also keeps NAT open.
            connection.abort()
            await asyncio.sleep(next(pauses()))

    async def _connect(self) -> Connection:
        waits = pauses()
        while True:
            with contextlib.suppress(OSError):
                return await start_tls(await dial(self.address), self.context)
            self.has_tried.set()
            await asyncio.sleep(next(waits))
            with contextlib.suppress(OSError):
                await self._look_up_the_hub()

    async def _look_up_the_hub(self) -> None:
        """Follow the hub's name to a new address, as dynamic DNS gives to a home."""
        (host, port), loop = self.address, asyncio.get_running_loop()
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            found = await loop.getaddrinfo(
                self._hub_name, port, family=family_of(host), type=socket.SOCK_STREAM
            )
        if host not in (hosts := [str(each[4][0]) for each in found]):
            self.address = hosts[0], port

    async def _take_tickets(
        self, connection: Connection, on_ticket: Callable[[Address, str], None], seconds: float
    ) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    message = await connection.receive()
                    self.has_tried.set()
                    if "ticket" in message:
                        on_ticket(self.address, str(message["ticket"]))
