"""Makes a gateway's connections to other gateways, by the best route that works.

In order of preference, the routes are the peer's own port, a hole in both routers, the hub as a
relay, and a third gateway as a relay. A relayed connection is used at once, and is replaced when a
direct one succeeds.

A connection joins its session with three messages: the caller's card, the answer, and the caller's
first status. The called end changes nothing until the third, so a caller may give up at any time.
"""

import asyncio
import contextlib
import itertools
import random
import socket
import time
from collections.abc import Awaitable, Callable, Iterator

from bluefog_lite.net import records, relay
from bluefog_lite.net.addresses import Address, HubAddress, describe, family_of, show
from bluefog_lite.net.connection import HANDSHAKE_SECONDS, Connection, dial, start_tls
from bluefog_lite.net.credentials import Credentials
from bluefog_lite.net.hub import REGISTRATION_SECONDS
from bluefog_lite.net.peer import Card, Peer, Route
from bluefog_lite.net.processes import in_background
from bluefog_lite.net.records import Message, ProtocolError, Record
from bluefog_lite.net.server import Server

_DIRECT = Route("direct")
_PUNCHED = Route("direct, through a hole in NAT")
_THROUGH_THE_PORT = Route("direct, through the job's port", may_improve=True)
_HEAD_START = 0.3  # The seconds that the peer's own port gets before the hub is asked.
_THIRD_HOST_AFTER, _THIRD_HOSTS = 1.0, 3
_MOST_CALLS_BACK = 256
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_FIRST_IMPROVEMENT, _RAREST_IMPROVEMENT = 2.0, 300.0


def _pauses(first: float, longest: float) -> Iterator[float]:
    """Yield ever longer pauses. They vary, so that two ends do not keep acting at once."""
    for count in itertools.count():
        yield min(first * 2 ** min(count, 30), longest) * random.uniform(0.5, 1)


class Routes:
    """Connects to peers, and answers their calls.

    Args:
        peer_for: Returns the peer with a card, which may be new. It raises an `OSError` if another
            process has that endpoint.
    """

    server: Server

    def __init__(
        self,
        own: Card,
        credentials: Credentials,
        hub: HubAddress | None,
        peers: dict[int, Peer],
        peer_for: Callable[[Card], Peer],
    ) -> None:
        self._own, self._peers, self._peer_for = own, peers, peer_for
        self._hub: Address | None = None if hub is None else (hub.host, hub.port)
        self._hub_name = hub and hub.name
        self._calls_back: set[asyncio.Task[None]] = set()
        self._context = credentials.client_context()
        self._hub_context = credentials.client_context(accepts_open_hub=True)

    # The calling end

    async def search(self, peer: Peer) -> None:
        """Try all routes again and again, until this is cancelled."""
        routes = [(self._directly, show((peer.card.host, peer.card.port)), 0.0)]
        if self._hub is not None:
            has_needed_it = peer.route.text not in ("", _DIRECT.text)
            place = f"the relay at {show(self._hub)}"
            routes.append((self._through_the_hub, place, 0.0 if has_needed_it else _HEAD_START))
        async with asyncio.TaskGroup() as attempts:
            for route, place, delay in routes:
                attempts.create_task(self._keep_trying(peer, route, place, delay))
            attempts.create_task(self._keep_trying_third_hosts(peer))

    async def improve(self, peer: Peer) -> None:
        """Look for a direct route now and then, until this is cancelled."""
        for pause in _pauses(_FIRST_IMPROVEMENT, _RAREST_IMPROVEMENT):
            await asyncio.sleep(pause)
            attempts = [self._directly(peer)]
            if self._hub is not None and self._own.endpoint < peer.card.endpoint:
                attempts.append(self._through_the_hub(peer))
            await asyncio.gather(*attempts, return_exceptions=True)

    async def _keep_trying(
        self, peer: Peer, route: Callable[[Peer], Awaitable[None]], place: str, delay: float
    ) -> None:
        peer.failures[place] = f"{place}: it has not answered yet", False
        await asyncio.sleep(delay)
        for pause in _pauses(_FIRST_PAUSE, _LONGEST_PAUSE):
            try:
                await route(peer)
            except OSError as error:
                is_refused = isinstance(error, ConnectionRefusedError)
                peer.failures[place] = f"{place}: {describe(error)}", is_refused
            await asyncio.sleep(pause)

    async def _keep_trying_third_hosts(self, peer: Peer) -> None:
        """Begin with the gateways that are known to be in reach, and with those on other hosts."""
        ends = peer.card.host, self._own.host
        while True:
            await asyncio.sleep(_THIRD_HOST_AFTER)
            others = [x for x in self._peers.values() if x is not peer and not x.is_gone]
            random.shuffle(others)
            others.sort(key=lambda each: (each.card.host in ends, each.route != _DIRECT))
            for third in others[:_THIRD_HOSTS]:
                address = third.card.host, third.card.port
                try:
                    ticket = await relay.ask_for_ticket(address, self._context, peer.card.name)
                    sock, _ = await relay.show_ticket(address, ticket)
                    await self._call(peer, sock, Route(f"relayed by {show(address)}", True))
                except OSError as error:  # That says nothing about whether the peer lives.
                    peer.failures[""] = f"the relay at {show(address)}: {describe(error)}", True

    async def _directly(self, peer: Peer) -> None:
        await self._call(peer, await dial((peer.card.host, peer.card.port)), _DIRECT)

    async def _through_the_hub(self, peer: Peer) -> None:
        """Connect through the hub unless a connection exists, and then try to do without it."""
        assert self._hub is not None
        ticket = await relay.ask_for_ticket(self._hub, self._hub_context, peer.card.name)
        sock, other = await relay.show_ticket(self._hub, ticket)
        route, punching = _THROUGH_THE_PORT, None
        if not other.is_on_the_way:
            route = Route(f"relayed by {show(self._hub)}", may_improve=True)
            punching = in_background(relay.punch(sock.getsockname()[:2], other))
        if peer.is_connected():
            sock.close()
        else:
            await self._call(peer, sock, route)
        if punching is not None:  # A connection ends the search, so this needs its own task.
            in_background(self._call_when_punched(peer, punching))

    async def _call_when_punched(self, peer: Peer, punching: Awaitable[socket.socket]) -> None:
        await self._call(peer, await punching, _PUNCHED)

    async def _call(self, peer: Peer, sock: socket.socket, route: Route) -> None:
        connection = await start_tls(sock, self._context)
        with connection.aborted_on_error():
            number = self._next_number(peer)
            request = {"to": peer.card.name, "card": self._own, "route": route, "number": number}
            connection.send({"wants": "session", **request})
            answer = await connection.receive()
            if answer.get("has_ended"):
                peer.close()
            peer.adopt(connection, number or answer["number"], route, answer["received"])

    def _next_number(self, peer: Peer) -> int:
        """Return the number of a new connection, or 0 if it is the other end that numbers them."""
        return next(peer.numbers) if self._own.name < peer.card.name else 0

    # The called end

    async def serve_session(self, connection: Connection, request: Message) -> None:
        if request["to"] != self._own.name:
            return connection.refuse("another process has that port")
        if (peer := self._peer_for(Card(*request["card"]))).is_shut_out:
            return connection.refuse("its job has gone on without this rank")
        number, is_over = request["number"] or self._next_number(peer), peer.is_gone
        connection.send({"number": number, "received": peer.session.received, "has_ended": is_over})
        has_begun = asyncio.Event()

        def begin(status: Record) -> None:
            if status.kind != records.STATUS:
                raise ProtocolError("it has sent data before its status")
            peer.adopt(connection, number, Route(*request["route"]), status.number)
            has_begun.set()

        connection.on_record, connection.on_closed = begin, has_begun.set
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            await has_begun.wait()

    def call_back(self, through: Address, ticket: str) -> None:
        """Answer a peer that has asked a relay for this gateway. If too many do, it asks again."""
        if len(self._calls_back) < _MOST_CALLS_BACK:
            self._calls_back.add(task := in_background(self._call_back(through, ticket)))
            task.add_done_callback(self._calls_back.remove)

    async def _call_back(self, through: Address, ticket: str) -> None:
        sock, other = await relay.show_ticket(through, ticket)
        source = sock.getsockname()[:2]
        in_background(self.server.serve(sock))
        if through == self._hub and not other.is_on_the_way:
            await self.server.serve(await relay.punch(source, other))

    async def stay_registered(self, has_tried: asyncio.Event) -> None:
        """Keep a connection to the hub, over which that can pass tickets to this gateway."""
        assert self._hub is not None
        while True:
            for pause in _pauses(_FIRST_PAUSE, _LONGEST_PAUSE):
                try:
                    connection = await start_tls(await dial(self._hub), self._hub_context)
                    break
                except OSError:
                    has_tried.set()
                    await asyncio.sleep(pause)
                    await self._look_up_the_hub()
            connection.send({"wants": "register", "name": self._own.name})
            with contextlib.suppress(OSError):
                await self._take_tickets(connection, self._hub, has_tried)
            connection.abort()
            await asyncio.sleep(_FIRST_PAUSE)

    async def _look_up_the_hub(self) -> None:
        """Follow the hub's name to a new address, as dynamic DNS gives to a home."""
        assert self._hub is not None
        with contextlib.suppress(OSError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                name, port = self._hub_name or self._hub[0], self._hub[1]
                found = await asyncio.get_running_loop().getaddrinfo(
                    name, port, type=socket.SOCK_STREAM
                )
            if self._hub not in (addresses := [(str(each[4][0]), port) for each in found]):
                same_family = [
                    each for each in addresses if family_of(each[0]) == family_of(self._hub[0])
                ]
                self._hub = (same_family or addresses)[0]

    async def _take_tickets(
        self, connection: Connection, hub: Address, has_tried: asyncio.Event
    ) -> None:
        """Return when the hub has fallen silent. It answers each message, which keeps NAT open."""
        while time.monotonic() < connection.last_arrival + REGISTRATION_SECONDS:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REGISTRATION_SECONDS / 4):
                    while True:
                        message = await connection.receive()
                        has_tried.set()
                        if "ticket" in message:
                            self.call_back(hub, str(message["ticket"]))
            connection.send({})
