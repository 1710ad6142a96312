"""A message that has arrived, and the ways in which its payload is read.

There is one class for each way in which `link.py` sends a payload. All have the same interface, so
a sink need not know which one it has. Pulled pieces arrive in a *staging* buffer. The caller must
hold the engine's lock.
"""

import struct
from functools import partial

from bluefog_lite.compute.buffer import EMPTY, NOTHING, Buffer
from bluefog_lite.engine.wire import frames
from bluefog_lite.engine.wire.link import WINDOW, Link, PendingSend
from bluefog_lite.transport.base import MAX_BODY_BYTES, BulkTransport, Callback


def _do_nothing() -> None:
    pass


class Message:
    """A message whose payload came inline. Read it from the front with `peek` and `advance`.

    `description`, `addressed`, `rows` and `weight` are those of the sender's `Task` and `Exchange`.
    """

    is_inline = True
    needs_fetch = False  # Whether `fetch` must be called before any of the payload arrives.
    opposite: PendingSend | None = None  # What this rank sends to the peer in the same step.
    on_arrival: Callback = staticmethod(_do_nothing)  # Called when more of the payload is here.
    _data = EMPTY
    _consumed = 0
    _open = True

    def __init__(self, link: Link, frame: bytes | bytearray) -> None:
        try:
            _, addressed, size, step, count, nbytes, rows, weight = frames.HEADER.unpack_from(frame)
            end = frames.HEADER.size + size
            key, self.description = frames.read_label(bytes(frame[frames.HEADER.size : end]))
            if not self.is_inline:
                (self._send_number,) = frames.SEND_NUMBER.unpack_from(frame, end)
        except (struct.error, ValueError):
            raise frames.corrupt(link.peer, frame, "its header cannot be read") from None
        if self.is_inline and len(frame) != end + nbytes:
            raise frames.corrupt(link.peer, frame, f"its header promises {nbytes} bytes of payload")
        self.op_id = frames.OpId(key, count)
        self.peer = link.peer
        self.addressed: bool = addressed
        self.step: int = step
        self.nbytes: int = nbytes
        self.rows: int = rows
        self.weight: float = weight
        self.link = link
        self._data = memoryview(frame)[end:]

    def fetch(self, staging: Buffer, piece_bytes: int) -> None:
        """Start to pull the payload into a staging buffer. Call this only if `needs_fetch`."""

    def peek(self) -> memoryview:
        """Return the next bytes of the payload, as many as have arrived."""
        return self._data[self._consumed :] if self._consumed else self._data

    def advance(self, nbytes: int) -> None:
        """Mark this many bytes as consumed."""
        self._consumed += nbytes

    def is_in_transit(self) -> bool:
        """Return whether bytes that have been pulled are still on their way."""
        return False

    def keep(self) -> tuple[Buffer, Callback]:
        """Return the whole payload, and a function to call when it is no longer read."""
        return Buffer(self._data), _do_nothing

    def close(self) -> None:
        """Let the sender go on, whether or not the payload was read."""
        if self._open:
            self._open = False
            self._data = EMPTY
            self.on_arrival = _do_nothing
            self._release_sender()

    def _release_sender(self) -> None:
        self.link.return_credit(self.nbytes)


class Substitute(Message):
    """A local payload that takes the place of the message of a lost or late peer."""

    _open = False
    weight = 1.0

    def __init__(self, peer: int, payload: Buffer, rows: int) -> None:
        self.peer, self.rows, self.nbytes = peer, rows, len(payload.view)
        self._payload, self._data = payload, payload.view  # The buffer keeps its bytes alive.


class SharedMessage(Message):
    """A message whose payload is read in place, in the sender's shared memory."""

    is_inline = False

    def __init__(self, link: Link, frame: bytes | bytearray) -> None:
        super().__init__(link, frame)
        self._ticket = self._data[frames.SEND_NUMBER.size :]
        self._mapped: Buffer | None = None

    def peek(self) -> memoryview:
        if self._mapped is None:
            link = self.link
            self._mapped = link.transport.borrow(link.endpoint, self._ticket, self.nbytes)
            self._data = self._mapped.view
        return super().peek()

    def keep(self) -> tuple[Buffer, Callback]:
        self._open, self.on_arrival = False, _do_nothing  # `close` must not release the sender.
        release = partial(self.link.release, self._send_number, is_awaited=False)
        return Buffer(self.peek(), self._mapped), release

    def _release_sender(self) -> None:
        self._mapped = None
        self.link.release(self._send_number)


class OfferedMessage(Message):
    """A message whose payload is pulled in pieces, through a circular staging buffer.

    A `BulkTransport` holds each piece back until it has a buffer for it, so there a single pull
    asks for the whole payload. Other transports send pieces as frames, which arrive as soon as
    possible, so those are pulled only when there is room for them.
    """

    is_inline = False
    needs_fetch = True
    _staging = NOTHING
    _piece_bytes = 0
    _pulled = 0  # Bytes that the sender has been asked for.
    _posted = 0  # Bytes that have a place in the staging buffer.
    _arrived = 0
    _is_bulk = False

    def fetch(self, staging: Buffer, piece_bytes: int) -> None:
        """Start to pull the payload.

        `piece_bytes` must be a power of two. `staging` must hold either the whole payload or a
        whole number of pieces.
        """
        self._is_bulk = isinstance(self.link.transport, BulkTransport)
        self._staging = staging
        self._piece_bytes = piece_bytes if self._is_bulk else min(piece_bytes, MAX_BODY_BYTES)
        self._request_more()

    def peek(self) -> memoryview:
        if self._arrived == self._consumed:
            return EMPTY
        start = self._consumed % len(self._staging.view)
        return self._staging.view[start : start + self._arrived - self._consumed]

    def advance(self, nbytes: int) -> None:
        self._consumed += nbytes
        self._request_more()

    def is_in_transit(self) -> bool:
        return self._arrived < self._posted

    def keep(self) -> tuple[Buffer, Callback]:
        return self._staging, _do_nothing

    def _request_more(self) -> None:
        """Give each piece that fits a place in the staging buffer, and pull what is now due."""
        room = len(self._staging.view)
        while self._posted < self.nbytes:
            stop = min(self._posted + self._piece_bytes, self.nbytes)
            if stop > self._consumed + room:
                break
            start = self._posted % room
            piece = self._staging.part(start, start + stop - self._posted)
            self.link.receive_piece(self._send_number, piece, self._piece_arrived, self.opposite)
            self._posted = stop
        wanted = self.nbytes if self._is_bulk else self._posted
        if wanted > self._pulled:
            self.link.pull(self._send_number, self._pulled, wanted, self._piece_bytes)
            self._pulled = wanted

    def _piece_arrived(self) -> None:
        self._arrived = min(self._arrived + self._piece_bytes, self.nbytes)
        self.on_arrival()
        if not self._open:
            self._drop_the_rest()

    def _release_sender(self) -> None:
        if self._pulled < self.nbytes or not self.nbytes:  # The last pull releases it by itself.
            self.link.release(self._send_number)
        self._drop_the_rest()

    def _drop_the_rest(self) -> None:
        """Receive and discard the bytes that were already pulled, since a pull cannot be undone."""
        if self._posted < self._pulled:
            self.advance(self._arrived - self._consumed)
        else:
            self._staging, self.opposite = NOTHING, None


class PushedMessage(OfferedMessage):
    """An offered message whose first bytes are on their way already.

    They wait in the transport until `fetch`. Later bytes are pulled only when they have a place.
    """

    def __init__(self, link: Link, frame: bytes | bytearray) -> None:
        super().__init__(link, frame)
        if len(self._data) != frames.PUSHED_BODY.size:
            raise frames.corrupt(link.peer, frame, "its header cannot be read")
        self._pulled = self._window_owed = frames.PUSHED_BODY.unpack(self._data)[1]
        if self._pulled > min(self.nbytes, WINDOW):
            raise frames.corrupt(link.peer, frame, "it pushes more than it may")

    def fetch(self, staging: Buffer, piece_bytes: int) -> None:
        self._staging, self._piece_bytes, self.opposite = staging, piece_bytes, None
        self._request_more()

    def _request_more(self) -> None:
        super()._request_more()
        if self._posted >= self._window_owed:
            self._return_window()

    def _drop_the_rest(self) -> None:
        if self._posted < self._pulled:
            self.link.discard(self._send_number, self._pulled - self._posted)
            self._posted = self._pulled
        self._return_window()
        self._staging = NOTHING

    def _return_window(self) -> None:
        if self._window_owed:
            self.link.return_window(self._window_owed)
            self._window_owed = 0


class RevocableMessage(OfferedMessage):
    """An offered message whose pieces come straight from a tensor of the user's.

    If the sender is interrupted, the user may overwrite that tensor, so the sender revokes the
    message. Pieces on the bulk channel can overtake the revocation. The confirmation cannot, since
    both are frames. The last piece therefore counts only once the confirmation has arrived too.
    """

    _events_missing = 2  # The last piece, and the confirmation.

    def fetch(self, staging: Buffer, piece_bytes: int) -> None:
        self.link.await_confirmation(self._send_number, self._last_piece_or_confirmation_arrived)
        super().fetch(staging, piece_bytes)

    def _piece_arrived(self) -> None:
        if self._arrived + self._piece_bytes < self.nbytes:
            super()._piece_arrived()
        else:
            self._last_piece_or_confirmation_arrived()

    def _last_piece_or_confirmation_arrived(self) -> None:
        self._events_missing -= 1
        if not self._events_missing:
            super()._piece_arrived()


MESSAGE_TYPES = {
    frames.INLINE: Message,
    frames.SHARED: SharedMessage,
    frames.OFFERED: OfferedMessage,
    frames.PUSHED: PushedMessage,
    frames.REVOCABLE: RevocableMessage,
}
