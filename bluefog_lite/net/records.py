"""The records that travel inside a TLS connection, and their parser.

A connection begins with *messages*, which are JSON objects. The first says what the caller wants.
If that is a session, the other kinds of record follow.
"""

import json
import struct
from typing import Any, NamedTuple

HEADER = struct.Struct("<BQQI")  # The kind, the number, the stream and the length of the body.
MAX_BODY_BYTES = 68 << 10  # The engine's longest frame.
PART_BYTES = (64 << 10) - HEADER.size  # With its header, a part fills four records of TLS.
MAX_MESSAGE_BYTES = 16 << 20

TEXT = 1  # A piece of a message, which goes on in the next record.
LAST_TEXT = 2
STATUS = 3  # Its number counts the records received. Its stream is 0 if the rank is frozen.
# A session numbers the remaining kinds.
FRAME = 4  # A frame of the engine. Its stream is the sender's time, in microseconds.
PART = 5  # The next bytes of a stream, which is a large payload.
TICKET = 6  # Asks the receiver to call back with this ticket. See `relay.py`.
END = 7  # The sender's rank has left the job, or has died.

Message = dict[str, Any]
Bytes = bytes | bytearray | memoryview


class ProtocolError(ConnectionError):
    """The other end has sent something that no gateway or hub would."""


class Record(NamedTuple):
    kind: int
    number: int
    stream: int
    body: memoryview


def encode(kind: int, number: int = 0, stream: int = 0, body: Bytes = b"") -> bytes:
    return HEADER.pack(kind, number, stream, len(body)) + body


def split(data: memoryview) -> tuple[list[Record], bytes]:
    """Return the whole records at the start of `data`, as views of it, and a copy of the rest."""
    records, start = [], 0
    while len(data) - start >= HEADER.size:
        kind, number, stream, length = HEADER.unpack_from(data, start)
        if not TEXT <= kind <= END or length > MAX_BODY_BYTES:
            raise ProtocolError(f"it has sent a record of the kind {kind} and the length {length}")
        if (end := start + HEADER.size + length) > len(data):
            break
        records.append(Record(kind, number, stream, data[start + HEADER.size : end]))
        start = end
    return records, bytes(data[start:])


def encode_message(message: Message) -> bytes:
    text = json.dumps(message).encode()
    *first, last = (text[start : start + PART_BYTES] for start in range(0, len(text), PART_BYTES))
    return b"".join([*(encode(TEXT, body=each) for each in first), encode(LAST_TEXT, body=last)])


class MessageReader:
    """Puts messages together from their records."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self.limit = limit
        self._text = bytearray()

    def add(self, record: Record) -> Message | None:
        """Take the next record, and return the message that it completes, if any."""
        if record.kind not in (TEXT, LAST_TEXT):
            raise ProtocolError("it has sent data outside a session")
        if len(self._text) + len(record.body) > self.limit:
            raise ProtocolError(f"it has sent a message of more than {self.limit} bytes")
        self._text += record.body
        if record.kind == TEXT:
            return None
        text, self._text = self._text, bytearray()
        try:
            message = json.loads(text)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise ProtocolError("it has sent a message that is no JSON object")
        return message
