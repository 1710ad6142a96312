"""The ordered stream of records between two gateways, which outlasts their connections.

Each direction numbers its records, and the sender keeps each until the receiver has acknowledged
it. On a new connection the sender begins again with the first that it still has, and the receiver
skips those that it has had. A session has no socket and no clock.
"""

from collections import deque
from collections.abc import Iterator

from bluefog_lite.net import records
from bluefog_lite.net.records import Bytes, ProtocolError, Record

REPLAY_BYTES = 16 << 20  # No more parts are sent while this much is unacknowledged.
_ACKNOWLEDGE_BYTES = 1 << 20


class Session:
    """One end of a session.

    Attributes:
        received: How many numbered records have arrived.
        acknowledged: How many the other end has had, which is the number of the first kept one.
        is_running: Whether the latest status has said that the other end's rank is not frozen.
    """

    def __init__(self) -> None:
        self.received = 0
        self.is_running = False
        self._urgent: deque[tuple[int, int, bytes]] = deque()
        self._streams: deque[tuple[int, Iterator[Bytes]]] = deque()
        self._kept: deque[bytes] = deque()  # The records that are not acknowledged yet.
        self._kept_bytes = 0
        self.acknowledged = 0
        self._written = 0  # The number of the next record for the present connection.
        self._bytes_since_status = 0

    def send(self, kind: int, body: bytes = b"", stream: int = 0) -> None:
        """Queue a record. It overtakes the parts that wait, so no payload delays it for long."""
        self._urgent.append((kind, stream, body))

    def send_parts(self, stream: int, parts: Iterator[Bytes]) -> None:
        """Queue the next parts of a stream. Each is taken from `parts` only when its turn comes."""
        self._streams.append((stream, parts))

    def drop_parts(self) -> None:
        """Drop the parts that have not been taken yet."""
        self._streams.clear()

    def is_flushed(self) -> bool:
        return not (self._urgent or self._streams or self._kept)

    def is_status_due(self) -> bool:
        return self._bytes_since_status >= _ACKNOWLEDGE_BYTES

    def status(self, is_running: bool, body: bytes = b"") -> bytes:
        """Return the record that acknowledges what has arrived, and that serves as a heartbeat."""
        self._bytes_since_status = 0
        return records.encode(records.STATUS, self.received, is_running, body)

    def next_record(self) -> bytes | None:
        """Return what to write next, or None if there is nothing for now."""
        if self._written == self.acknowledged + len(self._kept) and not self._number_one_more():
            return None
        self._written += 1
        return self._kept[self._written - 1 - self.acknowledged]

    def resume(self, received: int) -> None:
        """Go on with a new connection, whose other end has had this many records."""
        self._acknowledge(received)
        self._written = self.acknowledged

    def accept(self, record: Record) -> bool:
        """Take note of a record that has arrived, and return whether it is to be acted on."""
        if record.kind == records.STATUS:
            self._acknowledge(record.number)
            self.is_running = bool(record.stream)
            return False
        if record.kind < records.STATUS or record.number > self.received:
            raise ProtocolError("it has left out a record of the session")
        if record.number < self.received:
            return False
        self.received += 1
        self._bytes_since_status += records.HEADER.size + len(record.body)
        return True

    def _acknowledge(self, received: int) -> None:
        if received > self.acknowledged + len(self._kept):
            raise ProtocolError("it acknowledges records that were never sent")
        while self.acknowledged < received:
            self._kept_bytes -= len(self._kept.popleft())
            self.acknowledged += 1
        self._written = max(self._written, self.acknowledged)

    def _number_one_more(self) -> bool:
        if self._urgent:
            self._keep(*self._urgent.popleft())
            return True
        while self._streams and self._kept_bytes < REPLAY_BYTES:
            stream, parts = self._streams[0]
            if (part := next(parts, None)) is not None:
                self._keep(records.PART, stream, part)
                return True
            self._streams.popleft()
        return False

    def _keep(self, kind: int, stream: int, body: Bytes) -> None:
        self._kept.append(records.encode(kind, self._written, stream, body))
        self._kept_bytes += len(self._kept[-1])
