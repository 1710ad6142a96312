"""An arriving message, and the ways in which its payload can be read."""

import struct
from typing import TYPE_CHECKING

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.engine import frames
from bluefog_lite.transport.base import LONGEST_BODY, BulkTransport, Callback

if TYPE_CHECKING:
    from bluefog_lite.engine.link import Link, PendingSend


def _nothing() -> None:
    pass


class Message:
    """A message whose payload came with it. It is read from the front by `peek` and `advance`."""

    is_inline = True
    needs_window = False
    counterpart: "PendingSend | None" = None  # what this rank has lent the sender in the same step
    on_arrival: Callback = staticmethod(_nothing)
    _data = EMPTY
    _consumed = 0
    _open = True

    def __init__(self, link: "Link", frame: bytes | bytearray) -> None:
        try:
            _, addressed, size, step, count, nbytes, rows, weight = frames.HEADER.unpack_from(frame)
            end = frames.HEADER.size + size
            key, self.description = frames.read_label(bytes(frame[frames.HEADER.size : end]))
            if not self.is_inline:
                (self._loan,) = frames.LOAN.unpack_from(frame, end)
        except (struct.error, ValueError):
            raise frames.corrupt(link.peer, frame, "its header cannot be read") from None
        if self.is_inline and len(frame) != end + nbytes:
            raise frames.corrupt(link.peer, frame, f"its header promises {nbytes} bytes of payload")
        self.identity: frames.Identity = (key, count)
        self.peer = link.peer
        self.addressed: bool = addressed  # the sender named this rank, rather than its graph
        self.step: int = step
        self.nbytes: int = nbytes
        self.rows: int = rows
        self.weight: float = weight
        self.link = link
        self._data = memoryview(frame)[end:]

    def fetch(self, window: Buffer, piece: int) -> None:
        """Only if `needs_window`: starts the payload on its way through `window`."""

    def peek(self) -> memoryview:
        """The next bytes, as many as are here."""
        return self._data[self._consumed :] if self._consumed else self._data

    def advance(self, nbytes: int) -> None:
        self._consumed += nbytes

    def is_in_transit(self) -> bool:
        return False

    def keep(self) -> tuple[Buffer, Callback]:
        """The whole payload, once it is here, and what to call when it is no longer read."""
        return Buffer(self._data), _nothing

    def close(self) -> None:
        """Frees the sender, whether or not the payload was read."""
        if self._open:
            self._open = False
            self._data = EMPTY
            self.on_arrival = _nothing
            self._free_sender()

    def _free_sender(self) -> None:
        self.link.repay(self.nbytes)


class StandIn(Message):
    """Takes the place of a lost peer's message."""

    _open = False
    weight = 1.0

    def __init__(self, peer: int, payload: Buffer, rows: int) -> None:
        self.peer, self.rows, self.nbytes = peer, rows, len(payload.view)
        self._payload, self._data = payload, payload.view


class SharedMessage(Message):
    """The payload lies in the sender's memory."""

    is_inline = False

    def __init__(self, link: "Link", frame: bytes | bytearray) -> None:
        super().__init__(link, frame)
        self._ticket = self._data[frames.LOAN.size :]
        self._borrowed: Buffer | None = None

    def peek(self) -> memoryview:
        if self._borrowed is None:
            self._borrowed = self.link.transport.borrow(self.peer, self._ticket, self.nbytes)
            self._data = self._borrowed.view
        return super().peek()

    def keep(self) -> tuple[Buffer, Callback]:
        self._open, self.on_arrival = False, _nothing  # so the sender's memory stays lent
        return Buffer(self.peek(), self._borrowed), self._free_sender

    def _free_sender(self) -> None:
        self._borrowed = None
        self.link.release(self._loan)


class OfferedMessage(Message):
    """The payload comes in pieces, as room for them comes free in a window.

    A bulk channel holds pieces back by itself, so there one pull asks for all. Pieces that travel
    as frames are pulled only when they have room.
    """

    is_inline = False
    needs_window = True
    _window = Buffer(EMPTY)
    _piece = _pulled = _requested = _arrived = 0
    _is_bulk = False

    def fetch(self, window: Buffer, piece: int) -> None:
        """`piece` is a power of two. The window holds the payload, or a whole number of pieces."""
        self._is_bulk = isinstance(self.link.transport, BulkTransport)
        self._window = window
        self._piece = piece if self._is_bulk else min(piece, LONGEST_BODY)
        self._request()

    def peek(self) -> memoryview:
        if self._arrived == self._consumed:
            return EMPTY
        start = self._consumed % len(self._window.view)
        return self._window.view[start : start + self._arrived - self._consumed]

    def advance(self, nbytes: int) -> None:
        self._consumed += nbytes
        self._request()

    def is_in_transit(self) -> bool:
        return self._arrived < self._requested

    def keep(self) -> tuple[Buffer, Callback]:
        return self._window, _nothing

    def _request(self) -> None:
        room = len(self._window.view)
        while self._requested < self.nbytes:
            stop = min(self._requested + self._piece, self.nbytes)
            if stop > self._consumed + room:
                break
            start = self._requested % room
            piece = self._window.part(start, start + stop - self._requested)
            self.link.receive_piece(self._loan, piece, self._piece_arrived, self.counterpart)
            self._requested = stop
        wanted = self.nbytes if self._is_bulk else self._requested
        if wanted > self._pulled:
            self.link.pull(self._loan, self._pulled, wanted, self._piece)
            self._pulled = wanted

    def _piece_arrived(self) -> None:
        self._arrived = min(self._arrived + self._piece, self.nbytes)
        self.on_arrival()
        if not self._open:
            self._drop_the_rest()

    def _free_sender(self) -> None:
        if self._pulled < self.nbytes or not self.nbytes:  # or else the last pull told it
            self.link.release(self._loan)
        self._drop_the_rest()

    def _drop_the_rest(self) -> None:
        """What has been pulled cannot be called back, and must be received."""
        if self._requested < self._pulled:
            self.advance(self._arrived - self._consumed)
        else:
            self._window, self.counterpart = Buffer(EMPTY), None


class RevocableMessage(OfferedMessage):
    """The pieces come from a user's tensor, which may be overwritten after an interrupt.

    The frame that says so can be overtaken by the pieces, but not by the seal, which is a frame
    too. So the last piece counts only together with the seal.
    """

    _missing = 2

    def fetch(self, window: Buffer, piece: int) -> None:
        self.link.await_seal(self._loan, self._last_piece_or_seal_arrived)
        super().fetch(window, piece)

    def _piece_arrived(self) -> None:
        if self._arrived + self._piece < self.nbytes:
            super()._piece_arrived()
        else:
            self._last_piece_or_seal_arrived()

    def _last_piece_or_seal_arrived(self) -> None:
        self._missing -= 1
        if not self._missing:
            super()._piece_arrived()


MESSAGE_TYPES = {
    frames.INLINE: Message,
    frames.SHARED: SharedMessage,
    frames.OFFERED: OfferedMessage,
    frames.REVOCABLE: RevocableMessage,
}
