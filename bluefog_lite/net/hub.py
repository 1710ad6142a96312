"""The hub, whose one port serves a job's store and relays between its gateways.

`bluefog store` runs a hub until it is interrupted. Otherwise `bfrun` or rank 0 starts one as a
process of its own, which ends when its starter has let go of it and no rank is connected.
"""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Iterator

from bluefog_lite.net import processes
from bluefog_lite.net.addresses import Address
from bluefog_lite.net.connection import Connection
from bluefog_lite.net.credentials import Credentials
from bluefog_lite.net.memory_store import OPERATIONS, MemoryStore
from bluefog_lite.net.records import Message, ProtocolError
from bluefog_lite.net.registration import REGISTRATION_SECONDS
from bluefog_lite.net.relay import Relay
from bluefog_lite.net.server import Server

_IDLE_STORE_SECONDS = 30.0
_RETURN_SECONDS = 5.0  # A gateway whose connection has broken gets this long to come back.


class Hub:
    """`is_independent` says that no host of a job runs this hub, so it outlives any of them."""

    def __init__(self, credentials: Credentials, is_independent: bool) -> None:
        self._greeting = {"name": secrets.token_hex(8), "is_independent": is_independent}
        self._store = MemoryStore[str]()
        self._registered: dict[str, Connection] = {}
        self._clients = 0
        self._stays_until = 0.0
        services = {"store": self._serve_store, "register": self._register}
        self.server = Server(credentials.server_context(), Relay(self._pass_on), services)

    def is_needed(self) -> bool:
        return self._clients > 0 or time.monotonic() < self._stays_until

    async def _serve_store(self, connection: Connection, request: Message) -> None:
        connection.send(self._greeting)
        with self._client():
            while True:
                call = await connection.receive(_IDLE_STORE_SECONDS)
                if call.get("do") not in OPERATIONS:
                    raise ProtocolError("it asks for what a store cannot do")
                connection.send({"result": getattr(self._store, call["do"])(*call["with"])})

    async def _register(self, connection: Connection, request: Message) -> None:
        self._registered[name := str(request["name"])] = connection
        try:
            with self._client():
                while True:
                    connection.send({})
                    await connection.receive(REGISTRATION_SECONDS)
        except (TimeoutError, ConnectionResetError):
            self._stays_until = time.monotonic() + _RETURN_SECONDS
            raise
        finally:
            if self._registered.get(name) is connection:
                del self._registered[name]

    def _pass_on(self, name: str, ticket: str) -> bool:
        if name in self._registered:
            self._registered[name].send({"ticket": ticket})
        return name in self._registered

    @contextlib.contextmanager
    def _client(self) -> Iterator[None]:
        self._clients += 1
        try:
            yield
        finally:
            self._clients -= 1


class HubProcess:
    """Starts a hub on a listening socket, and closes this process's copy of that socket."""

    def __init__(self, listener: socket.socket, credentials: Credentials) -> None:
        with listener:
            self.address: Address = listener.getsockname()[:2]
            settings, descriptors = {"credentials": credentials}, {"listener": listener.fileno()}
            self.process, self._channel = processes.start(__name__, settings, descriptors)

    def release(self) -> None:
        """Let the hub end as soon as no rank is connected to it."""
        self._channel.close()


async def _run(channel: socket.socket, settings: Message) -> None:
    hub = Hub(Credentials(*settings["credentials"]), is_independent=False)
    processes.in_background(hub.server.run(socket.socket(fileno=settings["listener"])))
    await processes.readable(channel)
    while hub.is_needed():
        await asyncio.sleep(0.02)


def main() -> None:
    processes.run(_run)
