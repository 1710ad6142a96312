"""Keeps the session with one other gateway connected, for as long as both ranks live.

A connection that closes or falls silent says nothing about the peer, so it is replaced. Both ends
may do that at once. To let them keep the same connection, one end numbers all that are made, and
both keep the one with the highest number.
"""

import asyncio
import itertools
import time
from typing import NamedTuple, Protocol

from bluefog_lite.net import records
from bluefog_lite.net.connection import Connection
from bluefog_lite.net.payloads import Inboxes
from bluefog_lite.net.processes import in_background
from bluefog_lite.net.records import Record
from bluefog_lite.net.session import Session
from bluefog_lite.net.timing import Stopwatch

_NEEDLESS_AFTER_SECONDS = 120.0
_RECORDS_IN_A_WRITE = 3
_WRITES_IN_A_ROW = 4  # After so many, the gateway turns to its other work.


class Card(NamedTuple):
    """How to reach a gateway. Its name is random, so that no other job's is taken for it."""

    endpoint: int
    name: str
    host: str
    port: int


class Route(NamedTuple):
    """The way that a connection takes, and whether a better one is worth looking for."""

    text: str
    may_improve: bool = False


class Outage(NamedTuple):
    """How long a peer has been out of reach, and what has been tried.

    `is_refused` says that every route fails at once, as when the gateway no longer runs.
    """

    seconds: float
    is_refused: bool
    attempts: str


class Owner(Protocol):
    """What a peer needs of its gateway."""

    patience: float  # The seconds of silence after which a connection is replaced.
    is_running: bool  # False while the rank is frozen.

    def on_record(self, peer: "Peer", record: Record) -> None: ...
    def on_connected(self, peer: "Peer") -> None: ...
    def on_gone(self, peer: "Peer") -> None: ...
    async def search(self, peer: "Peer") -> None: ...
    async def improve(self, peer: "Peer") -> None: ...


class Peer:
    """This gateway's end of a session. It connects only once something needs it.

    Attributes:
        failures: While there is no connection, the latest failure of each kind of route, as a text
            that names the address, and whether it was a refusal.
        has_ended: Whether this end has queued its last record.
        is_gone: Whether the session is over.
        is_shut_out: Whether that is because this rank's job goes on without the peer. The peer gets
            silence then. If it took this rank for dead, it might go on as a job of its own.
    """

    def __init__(self, card: Card, owner: Owner) -> None:
        self.card = card
        self.session = Session()
        self.inboxes = Inboxes()
        self.stopwatch = Stopwatch()
        self.route = Route("")
        self.failures: dict[str, tuple[str, bool]] = {}
        self.numbers = itertools.count(1)
        self.is_needed = self.is_gone = self.has_ended = self.is_shut_out = False
        self._owner = owner
        self._connection: Connection | None = None
        self._number = 0
        self._errand: tuple[object, asyncio.Task[None]] | None = None
        self._lost_at: float | None = None
        self._reported_arrival = 0.0
        self._is_write_planned = False

    def is_connected(self) -> bool:
        connection = self._connection
        if connection is None or connection.is_closed:
            return False
        return time.monotonic() < connection.last_arrival + self._owner.patience

    def adopt(self, connection: Connection, number: int, route: Route, received: int) -> None:
        """Use a new connection, unless a later one is in use. `received` is the other end's."""
        if number < self._number or self.is_gone or connection.is_closed:
            connection.abort()
            return
        self.session.resume(received)
        old, self._connection, self._number, self.route = (
            self._connection,
            connection,
            number,
            route,
        )
        if old is not None:
            old.abort()
        connection.on_record, connection.on_closed = self._on_record, self._review
        connection.on_writable = self.write
        connection.write(self._status())
        self._owner.on_connected(self)
        self.is_needed = True
        self._review()
        self.write()

    def send_frame(self, frame: bytes) -> None:
        self.session.send(records.FRAME, frame, stream=time.monotonic_ns() // 1000)

    def write(self) -> None:
        """Send what the session has queued, as far as the connection takes it."""
        if not self.is_needed:
            self.is_needed = True
            self._review()
        connection = self._connection
        for _ in range(_WRITES_IN_A_ROW):
            if connection is None or connection.is_closed or not connection.is_writable:
                return
            batch = list(
                itertools.islice(iter(self.session.next_record, None), _RECORDS_IN_A_WRITE)
            )
            if batch:
                connection.write(*batch)
            if len(batch) < _RECORDS_IN_A_WRITE:
                return
        if not self._is_write_planned:
            self._is_write_planned = True
            asyncio.get_running_loop().call_soon(self._write_more)

    def tick(self) -> None:
        """Send a heartbeat, and look for another connection if this one has fallen silent."""
        if self._connection is not None and self._connection.is_writable:
            self._connection.write(self._status())
            self._connection.leave_bbr_on_a_local_network()
        outage = self.outage()
        if outage and outage.seconds > _NEEDLESS_AFTER_SECONDS and self.session.is_flushed():
            self.is_needed = False  # The next write begins a new search.
        self._review()

    def was_heard(self) -> bool:
        """Return whether the peer's rank has shown life since the last call.

        Any bytes count, since a heartbeat may wait behind a payload in the buffers of a slow link.
        """
        if self._connection is None or not self.session.is_running:
            return False
        before, self._reported_arrival = self._reported_arrival, self._connection.last_arrival
        return self._reported_arrival > before

    def outage(self) -> Outage | None:
        if self._lost_at is None or not self.failures:
            return None
        texts, are_refused = zip(*self.failures.values(), strict=True)
        return Outage(time.monotonic() - self._lost_at, all(are_refused), "; ".join(texts))

    def end(self) -> None:
        """Stop using the rank's memory, and close once the peer has the frames that are queued."""
        self.has_ended, self.inboxes = True, Inboxes()
        self.session.drop_parts()
        if not self.is_shut_out:
            self.session.send(records.END)
        self.write()

    def close(self) -> None:
        """Give up the session for good, and free its memory."""
        if not self.is_gone:
            self.is_gone, self.session, self.inboxes = True, Session(), Inboxes()
            if self._connection is not None:
                self._connection.close()
            self._review()
            self._owner.on_gone(self)

    def _status(self) -> bytes:
        return self.session.status(self._owner.is_running, self.stopwatch.status(time.monotonic()))

    def _write_more(self) -> None:
        self._is_write_planned = False
        self.write()

    def _on_record(self, record: Record) -> None:
        session, connection = self.session, self._connection
        assert connection is not None
        if record.kind == records.STATUS:
            self.stopwatch.on_status(record.body, connection.last_arrival)
        elif record.kind in (records.FRAME, records.PART):
            sent = record.stream / 1e6 if record.kind == records.FRAME else None
            self.stopwatch.on_data(sent, connection.last_arrival)
        if not session.accept(record):
            if self.has_ended and session.is_flushed():
                self.close()
            else:
                self.write()  # The acknowledgement may have made room.
            return
        if record.kind == records.END or session.is_status_due():
            connection.write(self._status())
        if record.kind == records.END:
            self.close()
        elif not self.has_ended:
            self._owner.on_record(self, record)

    def _review(self) -> None:
        """Start or stop the search for a connection, or that for a better one."""
        wanted = None
        if self.is_gone or not self.is_needed or self.is_connected():
            self._lost_at, self.failures = None, {}
            if self.route.may_improve and not (self.is_gone or self.has_ended):
                wanted = self._owner.improve
        else:
            self._lost_at, wanted = self._lost_at or time.monotonic(), self._owner.search
        if self._errand is not None and self._errand[0] != wanted:
            self._errand[1].cancel()
            self._errand = None
        if self._errand is None and wanted is not None:
            self._errand = wanted, in_background(wanted(self))
