"""The protocol between two ranks: how a payload travels, and how a fast sender is held back.

A small payload is sent inline, as long as the sender has credit. For any other payload only the
header is sent, and the send stays *pending* until the peer has read the payload in place or has
pulled it. A rank that runs ahead therefore waits for its pending sends, and never puts more than
`CREDIT` bytes of payload into the memory of its peer.

A pull costs a round trip, so on a `PushTransport` a large payload follows its header at once, as
far as it fits in a `WINDOW` of bytes. Only the rest is pulled.

The receiver returns credit and window as it consumes messages. A `BulkTransport` moves pieces on a
channel of their own, and other transports move them as frames. The caller must hold the engine's
lock for everything in this file.
"""

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import partial

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.wire import frames
from bluefog_lite.transport.base import (
    MAX_BODY_BYTES,
    BulkTransport,
    Callback,
    NullTransport,
    PushTransport,
    Router,
    Transport,
)

CREDIT = 2 << 20
WINDOW = 32 << 20  # It fills a link of 1 Gbit/s for a round trip of 250 ms.
MESSAGE_COST = 512  # The memory that a stored message takes, apart from its payload.
_CREDIT, _OWED, BYTES_SENT = range(3)  # The indices of `Link.counters`.


@dataclass(slots=True, eq=False)
class PendingSend:
    """A payload that must stay unchanged until the peer no longer needs it.

    Attributes:
        number: Identifies this send in the frames of both ranks.
        after_pull: Receives to post once the peer has pulled it all. See `Link.receive_piece`.
        needs_confirmation: Whether to send a CONFIRM frame when the last piece has left.
    """

    peer: int
    number: int
    payload: Buffer
    on_done: "Callable[[PendingSend], None] | None" = None
    is_wanted: bool = True  # False once the peer has pulled all of it, or has released it.
    after_pull: list[Callback] = field(default_factory=list)
    pieces_in_flight: int = 0
    needs_confirmation: bool = False


class Link:
    """This rank's end of the protocol with one peer.

    Attributes:
        was_skipped: Whether any operation has gone on without the peer, because it was late.
        is_behind: Whether no late message has come from the peer since the last such operation.
        counters: This rank's credit, the credit that it owes the peer, and the bytes it has sent.
        seconds_waited: How long this rank has been idle while this peer was late.
        share_of_waiting: The same, but with each sleep divided among the peers that were late.
    """

    was_skipped = is_behind = False

    def __init__(self, peer: int, transport: Transport, send_numbers: Iterator[int]) -> None:
        self.peer = self.endpoint = peer
        self.transport = transport
        self.is_closed = False
        self.counters = array("q", [CREDIT, 0, 0])  # An array, since `_fast_path.c` updates it too.
        self.seconds_waited = self.share_of_waiting = 0.0
        self._window = WINDOW
        self._pending: dict[int, PendingSend] = {}
        self._send_numbers = send_numbers
        self._awaited_pieces: deque[tuple[Buffer, Callback]] = deque()
        self._awaited_confirmations: dict[int, Callback] = {}

    def send(
        self,
        envelope: tuple[bytes, bool, int, int, int],
        payload: Buffer,
        weight: float,
        is_revocable: bool = False,
    ) -> PendingSend | None:
        """Send a message, and return its pending send unless the payload went inline.

        `envelope` holds the header's label, addressed flag, step, count and rows. A payload of up
        to `MAX_BODY_BYTES` bytes is always copied, so the caller may overwrite it at once.

        `is_revocable` says that the payload is the user's own tensor, which this rank may have to
        declare invalid if the call is interrupted.
        """
        if self.is_closed:
            return None
        label, addressed, step, count, rows = envelope
        body = payload.view
        nbytes = len(body)
        counters = self.counters
        counters[BYTES_SENT] += nbytes
        kind, pending, pushed = frames.INLINE, None, 0
        is_inline = nbytes <= MAX_BODY_BYTES and counters[_CREDIT] >= nbytes + MESSAGE_COST
        if nbytes <= MAX_BODY_BYTES and not is_inline:
            payload = Buffer(memoryview(bytearray(body)))
        if is_inline:
            counters[_CREDIT] -= nbytes + MESSAGE_COST
        elif isinstance(self.transport, PushTransport):
            pushed = min(nbytes, self._window) if nbytes > MAX_BODY_BYTES else 0
            self._window -= pushed
            kind, pending = frames.PUSHED, self.add_pending(payload, next(self._send_numbers))
            body = memoryview(frames.PUSHED_BODY.pack(pending.number, pushed))
        else:
            ticket = self.transport.share(payload)
            kind = frames.OFFERED if ticket is None else frames.SHARED
            pending = self.add_pending(payload, next(self._send_numbers))
            if (
                is_revocable
                and nbytes > MAX_BODY_BYTES
                and isinstance(self.transport, BulkTransport)
            ):
                kind, pending.needs_confirmation = frames.REVOCABLE, True
            body = memoryview(frames.SEND_NUMBER.pack(pending.number) + (ticket or b""))
        header = frames.HEADER.pack(kind, addressed, len(label), step, count, nbytes, rows, weight)
        self.transport.send(self.endpoint, header + label, body)
        if pending is not None and pushed:
            self._send_range(pending, 0, pushed, pushed)
        return pending

    def post(
        self, label: bytes, count: int, rows: int, payload: Buffer, weight: float
    ) -> PendingSend | bool:
        """Act like `send` through `Transport.post`, but only if the payload needs no pull.

        Returns:
            False if nothing was sent, and True if the payload went inline.
        """
        kind, body, nbytes = frames.INLINE, payload.view, len(payload.view)
        if nbytes > MAX_BODY_BYTES and (ticket := self.transport.share(payload)):
            number = next(self._send_numbers)
            kind, body = frames.SHARED, memoryview(frames.SEND_NUMBER.pack(number) + ticket)
        elif nbytes > MAX_BODY_BYTES or self.counters[_CREDIT] < nbytes + MESSAGE_COST:
            return False
        header = frames.HEADER.pack(kind, False, len(label), 0, count, nbytes, rows, weight)
        if not self.transport.post(self.endpoint, header + label, body):
            return False
        self.counters[BYTES_SENT] += nbytes
        if kind == frames.SHARED:
            return self.add_pending(payload, number)
        self.counters[_CREDIT] -= nbytes + MESSAGE_COST
        return True

    def add_pending(self, payload: Buffer, number: int) -> PendingSend:
        pending = self._pending[number] = PendingSend(self.peer, number, payload)
        return pending

    def close(self) -> list[PendingSend]:
        """Send nothing more to the peer. End the pending sends, and return them."""
        self.is_closed, self.transport = True, NullTransport()
        self._awaited_confirmations.clear()
        unfinished = list(self._pending.values())
        for pending in unfinished:
            pending.is_wanted, pending.pieces_in_flight = False, 0
            self._finish_if_free(pending)
        return unfinished

    def return_credit(self, nbytes: int) -> None:
        """Give back the credit for an inline message that has been consumed, in batches."""
        self.counters[_OWED] = owed = self.counters[_OWED] + nbytes + MESSAGE_COST
        if owed >= CREDIT // 2:
            self._send_number(frames.CREDIT, owed)
            self.counters[_OWED] = 0

    def return_window(self, nbytes: int) -> None:
        """Let the peer push more, since these bytes no longer wait in this rank's transport."""
        self._send_number(frames.WINDOW, nbytes)

    def discard(self, number: int, nbytes: int) -> None:
        """Drop the next bytes that come for one of the peer's pending sends."""
        if isinstance(self.transport, PushTransport):  # A closed link has no such transport.
            self.transport.discard_bulk(self.endpoint, number, nbytes)

    def release(self, number: int, is_awaited: bool = True) -> None:
        """Tell the peer that this rank no longer needs one of the peer's pending sends."""
        frame = frames.NUMBER_FRAME.pack(frames.RELEASE, number)
        if is_awaited or not self.transport.post(self.endpoint, frame):
            self.transport.send(self.endpoint, frame)

    def pull(self, number: int, start: int, stop: int, piece_bytes: int) -> None:
        """Ask the peer for a range of bytes of one of its pending sends."""
        frame = frames.PULL_FRAME.pack(frames.PULL, number, start, stop, piece_bytes)
        self.transport.send(self.endpoint, frame)

    def receive_piece(
        self, number: int, piece: Buffer, done: Callback, opposite: PendingSend | None
    ) -> None:
        """Provide the buffer for the next piece that is pulled.

        `opposite` is what this rank sends to the peer in the same step. The receive is posted only
        after that send. Otherwise MPI's clear-to-send for it would queue behind all of the
        peer's data, and the two ranks would take turns on a link that can carry both directions.
        """
        if not isinstance(self.transport, BulkTransport):
            self._awaited_pieces.append((piece, done))
        elif opposite is not None and opposite.is_wanted:
            receive = partial(self.transport.receive_bulk, self.endpoint, number, piece, done)
            opposite.after_pull.append(receive)
        else:
            self.transport.receive_bulk(self.endpoint, number, piece, done)

    def await_confirmation(self, number: int, done: Callback) -> None:
        """Call `done` when the peer confirms that all of this payload has left its memory."""
        self._awaited_confirmations[number] = done

    def handle(self, frame: bytes | bytearray) -> None:
        """Act on a flow-control frame, which is any frame but a message or a control frame."""
        kind = frame[0]
        if kind in frames.NUMBER_KINDS and len(frame) == frames.NUMBER_FRAME.size:
            number = frames.NUMBER_FRAME.unpack(frame)[1]
            if kind == frames.RELEASE:
                self._no_longer_wanted(number)
            elif kind == frames.CONFIRM:
                if done := self._awaited_confirmations.pop(number, None):
                    done()
            elif kind == frames.WINDOW and self._window + number <= WINDOW:
                self._window += number
            elif kind == frames.CREDIT and number <= CREDIT:
                self.counters[_CREDIT] += number
            else:
                raise frames.corrupt(self.peer, frame, "it repays more than can be owed")
        elif kind == frames.PULL and len(frame) == frames.PULL_FRAME.size:
            if not self.is_closed:
                self._serve_pull(frame)
        elif kind == frames.PIECE:
            if not self._awaited_pieces or len(frame) != 1 + len(self._awaited_pieces[0][0].view):
                raise frames.corrupt(self.peer, frame, "no such piece was pulled")
            piece, done = self._awaited_pieces.popleft()
            piece.view[:] = memoryview(frame)[1:]
            done()
        else:
            raise frames.corrupt(self.peer, frame, "no frame has this kind and length")

    def _send_number(self, kind: int, number: int) -> None:
        self.transport.send(self.endpoint, frames.NUMBER_FRAME.pack(kind, number))

    def _serve_pull(self, frame: bytes | bytearray) -> None:
        _, number, start, stop, piece_bytes = frames.PULL_FRAME.unpack(frame)
        pending = self._pending.get(number)
        if pending is None or not start <= stop <= len(pending.payload.view) or not piece_bytes:
            raise frames.corrupt(self.peer, frame, "it pulls what has not been offered")
        self._send_range(pending, start, stop, piece_bytes)

    def _send_range(self, pending: PendingSend, start: int, stop: int, piece_bytes: int) -> None:
        number = pending.number
        for offset in range(start, stop, piece_bytes):
            piece = pending.payload.part(offset, min(offset + piece_bytes, stop))
            if isinstance(self.transport, BulkTransport):
                pending.pieces_in_flight += 1
                sent = partial(self._piece_sent, pending)
                self.transport.send_bulk(self.endpoint, number, piece, sent)
            else:
                self.transport.send(self.endpoint, bytes([frames.PIECE]), piece.view)
        if stop == len(pending.payload.view):
            self._no_longer_wanted(number)

    def _no_longer_wanted(self, number: int) -> None:
        pending = self._pending.get(number)  # An interrupted fast path has not recorded its send.
        if pending is not None:
            pending.is_wanted = False
            while pending.after_pull:
                pending.after_pull.pop(0)()
            self._finish_if_free(pending)

    def _piece_sent(self, pending: PendingSend) -> None:
        pending.pieces_in_flight -= 1
        if pending.needs_confirmation and not pending.pieces_in_flight:
            self._send_number(frames.CONFIRM, pending.number)
        self._finish_if_free(pending)

    def _finish_if_free(self, pending: PendingSend) -> None:
        """End a pending send once the peer wants no more of it and no piece is in flight."""
        is_free = not pending.is_wanted and not pending.pieces_in_flight
        if is_free and pending.number in self._pending:
            del self._pending[pending.number]
            if pending.on_done:
                pending.on_done(pending)


class Links(dict[int, Link]):
    """The link to each peer, which is created when it is first looked up."""

    def __init__(self, router: Router) -> None:
        self.excluded: Container[int] = ()  # The ranks that the job goes on without.
        self.have_changed = False  # Whether any link has been closed or replaced.
        self.send_numbers = itertools.count(1)
        self._router = router

    def __missing__(self, peer: int) -> Link:
        link = self[peer] = Link(peer, self._router.transport(peer), self.send_numbers)
        link.endpoint = self._router.endpoint(peer)
        if peer in self.excluded:
            link.close()
        return link

    def reopen(self, peer: int) -> None:
        """Replace the link to a lost peer, if there is one, and keep its statistics."""
        if (old := self.pop(peer, None)) is not None:
            new = self[peer]
            new.counters[BYTES_SENT] = old.counters[BYTES_SENT]
            new.seconds_waited, new.share_of_waiting = old.seconds_waited, old.share_of_waiting
