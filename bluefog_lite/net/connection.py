"""One TLS connection on asyncio, which carries messages at first and perhaps a session later."""

import asyncio
import contextlib
import random
import socket
import ssl
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from bluefog_lite.net import records
from bluefog_lite.net.addresses import Address, family_of
from bluefog_lite.net.records import Message, MessageReader, ProtocolError, Record

CONNECT_SECONDS = 4.0
HANDSHAKE_SECONDS = 10.0
_FIRST_MESSAGE_BYTES = 4 << 10
_MOST_UNREAD_MESSAGES = 1024
_SHUTDOWN_SECONDS = 1.0
_UNSENT_BYTES = 256 << 10
_LEAST_ROUND_TRIP = struct.Struct("148xI")  # The field `tcpi_min_rtt` of Linux's `tcp_info`.
_LOCAL_MICROSECONDS = 1000

# Records are handled as soon as they have been decrypted, so all connections can share this.
_buffer = memoryview(bytearray(512 << 10))


class Connection(asyncio.BufferedProtocol):
    """The owner replaces the callbacks to get the records of a session.

    Attributes:
        on_record: Takes each record, whose body is valid only during the call.
        is_writable: False while so much waits to be sent that no more should be added.
    """

    _transport: asyncio.Transport
    _may_use_bbr = True

    def __init__(self) -> None:
        self.on_record: Callable[[Record], None] = self._add_to_message
        self.on_writable: Callable[[], None] = lambda: None
        self.on_closed: Callable[[], None] = lambda: None
        self.is_writable = True
        self.last_arrival = time.monotonic()
        self._error: OSError | None = None
        self._rest = b""  # The start of a record that has not arrived in whole.
        self._reader = MessageReader(_FIRST_MESSAGE_BYTES)
        self._messages: deque[Message] = deque()
        self._has_news = asyncio.Event()

    @property
    def is_closed(self) -> bool:
        return self._error is not None

    def write(self, *data: bytes) -> None:
        if self._error is None:
            self._transport.writelines(data)

    def leave_bbr_on_a_local_network(self) -> None:
        """Use Reno in place of BBR, once the round trip is known to be short.

        There BBR cannot tell the rate of a link that carries bursts in both directions, and leaves
        it idle for a tenth of the time. Over a distance, and with losses, BBR is the better one.
        """
        if self._may_use_bbr and self._error is None:
            sock, level = self._transport.get_extra_info("socket"), socket.IPPROTO_TCP
            with contextlib.suppress(OSError, struct.error, AttributeError):
                self._may_use_bbr = b"bbr" in sock.getsockopt(level, socket.TCP_CONGESTION, 16)
                info = sock.getsockopt(level, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
                if self._may_use_bbr and _LEAST_ROUND_TRIP.unpack(info)[0] < _LOCAL_MICROSECONDS:
                    sock.setsockopt(level, socket.TCP_CONGESTION, b"reno")

    def send(self, message: Message) -> None:
        self.write(records.encode_message(message))

    async def receive(self, seconds: float = HANDSHAKE_SECONDS) -> Message:
        """Return the next message. One that has an "error" is raised."""
        async with asyncio.timeout(seconds):
            while not self._messages:
                if self._error is not None:
                    raise self._error
                self._has_news.clear()
                await self._has_news.wait()
        if "error" in (message := self._messages.popleft()):
            raise ConnectionRefusedError(message["error"])
        return message

    def close(self) -> None:
        """Close once what has been written is sent."""
        if self._error is None:
            self._transport.close()
            self.connection_lost(None)

    def refuse(self, reason: str) -> None:
        self.send({"error": reason})
        self.close()

    def abort(self, error: OSError | None = None) -> None:
        if self._error is None:
            self._transport.abort()
            self.connection_lost(error)

    @contextlib.contextmanager
    def aborted_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _add_to_message(self, record: Record) -> None:
        if (message := self._reader.add(record)) is not None:
            if len(self._messages) == _MOST_UNREAD_MESSAGES or not self.is_writable:
                raise ProtocolError("it does not wait for the answers")
            self._reader.limit = records.MAX_MESSAGE_BYTES
            self._messages.append(message)
            self._has_news.set()

    # asyncio calls the remaining methods.

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(1)  # Whatever waits here would delay urgent records.

    def get_buffer(self, sizehint: int) -> memoryview:
        _buffer[: len(self._rest)] = self._rest
        return _buffer[len(self._rest) :]

    def buffer_updated(self, nbytes: int) -> None:
        self.last_arrival = time.monotonic()
        try:
            whole, self._rest = records.split(_buffer[: len(self._rest) + nbytes])
            for record in whole:
                if self._error is None:
                    self.on_record(record)
        except ProtocolError as error:
            self.abort(error)

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        asyncio.get_running_loop().call_soon(self.on_writable)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._error is None:
            self._error = exc if isinstance(exc, OSError) else ConnectionAbortedError("it hangs up")
            self._has_news.set()
            self.on_closed()


def pauses(first: float = 0.01, longest: float = 1.0) -> Iterator[float]:
    """Yield ever longer pauses between attempts. They vary, so that two ends do not act at once."""
    while True:
        yield first * random.uniform(0.5, 1)
        first = min(2 * first, longest)


def tune(sock: socket.socket) -> None:
    """Send at once, and keep little in the kernel's queue.

    A deep queue would delay urgent records. It would also let a rank begin its next round while the
    last one is still leaving. The two would share the link, and the ranks would fall out of step.
    """
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


async def dial(address: Address, source: Address | None = None) -> socket.socket:
    """Open a TCP connection to a numeric address. Later ones can be made from the same port."""
    sock = socket.socket(family_of(address[0]))
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tune(sock)
        if source is not None:
            sock.bind(source)
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


async def start_tls(sock: socket.socket, context: ssl.SSLContext) -> Connection:
    """Take over a connected socket, as the client or the server according to the context."""
    loop = asyncio.get_running_loop()
    options: dict[str, Any] = {"sock": sock, "ssl": context}
    options["ssl_shutdown_timeout"] = _SHUTDOWN_SECONDS
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        if context.protocol == ssl.PROTOCOL_TLS_SERVER:
            return (await loop.connect_accepted_socket(Connection, **options))[1]
        return (await loop.create_connection(Connection, server_hostname="", **options))[1]


async def read_exactly(sock: socket.socket, nbytes: int) -> bytes:
    """Read from a plain socket, and leave what follows."""
    data = b""
    while len(data) < nbytes:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, nbytes - len(data))):
            raise ConnectionAbortedError("it hangs up")
        data += more
    return data
