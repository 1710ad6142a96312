"""Makes a gateway's connections to other gateways, by the best route that works.

In order of preference, the routes are the peer's own port, a hole in both routers, the hub as a
relay, and a third gateway as a relay. A relayed connection is used at once, and is replaced when a
direct one succeeds.

A connection joins its session with three messages: the caller's card, the answer, and the caller's
first status. The called end changes nothing until the third, so a caller may give up at any time.
"""

import asyncio
import random
import socket
from collections.abc import Awaitable, Callable

from bluefog_lite.net import records, relay
from bluefog_lite.net.addresses import Address, describe, show
from bluefog_lite.net.connection import HANDSHAKE_SECONDS, Connection, dial, pauses, start_tls
from bluefog_lite.net.credentials import Credentials
from bluefog_lite.net.peer import Card, Peer, Route
from bluefog_lite.net.processes import in_background
from bluefog_lite.net.records import Message, ProtocolError, Record
from bluefog_lite.net.registration import Registration
from bluefog_lite.net.server import Server

_DIRECT = Route("direct")
_PUNCHED = Route("direct, through a hole in NAT")
_THROUGH_THE_PORT = Route("direct, through the job's port", may_improve=True)
_HEAD_START = 0.3  # The seconds that the peer's own port gets before the hub is asked.
_THIRD_HOST_AFTER, _THIRD_HOSTS = 1.0, 3
_MOST_CALLS_BACK = 256
_FIRST_IMPROVEMENT, _RAREST_IMPROVEMENT = 2.0, 300.0


class Routes:
    """Connects to peers, and answers their calls.

    Args:
        peer_for: Returns the peer with a card, which may be new. It raises an `OSError` if another
            process has that endpoint.

    Attributes:
        server: The gateway's own, which serves the connections that are made by calling back.
    """

    server: Server

    def __init__(
        self,
        own: Card,
        credentials: Credentials,
        hub: Registration | None,
        peers: dict[int, Peer],
        peer_for: Callable[[Card], Peer],
    ) -> None:
        self._own, self._hub, self._peers, self._peer_for = own, hub, peers, peer_for
        self._calls_back: set[asyncio.Task[None]] = set()
        self._context = credentials.client_context()

    # The calling end

    async def search(self, peer: Peer) -> None:
        """Try all routes again and again, until this is cancelled."""
        routes = [(self._directly, show((peer.card.host, peer.card.port)), 0.0)]
        if self._hub is not None:
            has_needed_it = peer.route.text not in ("", _DIRECT.text)
            place = f"the relay at {show(self._hub.address)}"
            routes.append((self._through_the_hub, place, 0.0 if has_needed_it else _HEAD_START))
        async with asyncio.TaskGroup() as attempts:
            for route, place, delay in routes:
                attempts.create_task(self._keep_trying(peer, route, place, delay))
            attempts.create_task(self._keep_trying_third_hosts(peer))

    async def improve(self, peer: Peer) -> None:
        """Look for a direct route now and then, until this is cancelled."""
        for pause in pauses(_FIRST_IMPROVEMENT, _RAREST_IMPROVEMENT):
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
        for pause in pauses():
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
        address = self._hub.address
        ticket = await relay.ask_for_ticket(address, self._hub.context, peer.card.name)
        sock, other = await relay.show_ticket(address, ticket)
        route, punching = _THROUGH_THE_PORT, None
        if not other.is_on_the_way:
            route = Route(f"relayed by {show(address)}", may_improve=True)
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
        if self._hub and through == self._hub.address and not other.is_on_the_way:
            await self.server.serve(await relay.punch(source, other))
