"""The protocol with one peer: how a payload travels, and how a sender is held back.

A small payload goes inline, while the sender has credit. Any other is *lent*: only its header
goes, and the peer reads it in place or pulls it when it is ready. So a rank that runs ahead
waits for its loans, and puts no more than `CREDIT` bytes of payload into its peer's memory.
"""

import json
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine import frames
from bluefog_lite.transport.base import LONGEST_BODY, BulkTransport, Callback, Nowhere, Transport

CREDIT = 2 << 20
MESSAGE_COST = 512  # what keeping a message takes, beside its payload
_CREDIT, _OWED, BYTES_SENT = range(3)  # in a link's account, in bytes of payload


class PendingSend:
    """A payload that must stay as it is, until the peer has no more use for it."""

    __slots__ = (
        "needs_seal",
        "number",
        "on_return",
        "payload",
        "peer",
        "pieces_under_way",
        "then",
        "wanted",
    )

    def __init__(self, peer: int, number: int, payload: Buffer) -> None:
        self.number = number
        self.peer = peer
        self.payload = payload
        self.on_return: Callable[[PendingSend], None] | None = None
        self.wanted = True
        self.then: list[Callback] = []  # once the peer has pulled or released it
        self.pieces_under_way = 0
        self.needs_seal = False


class Link:
    def __init__(self, peer: int, transport: Transport, loan_numbers: Iterator[int]) -> None:
        self.peer = peer
        self.transport = transport
        self.is_cut = False
        self.account = array("q", [CREDIT, 0, 0])  # an array, as `_fast_path.c` keeps it too
        self.seconds_waited = 0.0
        self._loans: dict[int, PendingSend] = {}
        self._loan_numbers = loan_numbers
        self._awaited_pieces: deque[tuple[Buffer, Callback]] = deque()
        self._awaited_seals: dict[int, Callback] = {}

    def send(
        self,
        envelope: tuple[bytes, bool, int, int, int],
        payload: Buffer,
        weight: float,
        is_revocable: bool = False,
    ) -> PendingSend | None:
        """Sends a message under (label, addressed, step, count, rows). Returns its loan, if any.

        A payload of up to `LONGEST_BODY` bytes may be overwritten at once in either case.
        """
        if self.is_cut:
            return None
        label, addressed, step, count, rows = envelope
        body = payload.view
        nbytes = len(body)
        account = self.account
        account[BYTES_SENT] += nbytes
        kind, loan = frames.INLINE, None
        if nbytes <= LONGEST_BODY and account[_CREDIT] >= nbytes + MESSAGE_COST:
            account[_CREDIT] -= nbytes + MESSAGE_COST
        else:
            if nbytes <= LONGEST_BODY:
                payload = Buffer(memoryview(bytearray(body)))
            ticket = self.transport.share(payload)
            kind = frames.OFFERED if ticket is None else frames.SHARED
            loan = self.lend(payload, next(self._loan_numbers))
            if is_revocable and nbytes > LONGEST_BODY and isinstance(self.transport, BulkTransport):
                kind, loan.needs_seal = frames.REVOCABLE, True
            body = memoryview(frames.LOAN.pack(loan.number) + (ticket or b""))
        header = frames.HEADER.pack(kind, addressed, len(label), step, count, nbytes, rows, weight)
        self.transport.send(self.peer, header + label, body)
        return loan

    def lend(self, payload: Buffer, number: int) -> PendingSend:
        loan = self._loans[number] = PendingSend(self.peer, number, payload)
        return loan

    def cut(self) -> list[PendingSend]:
        """Nothing more is sent. Ends the loans that are open, and returns them."""
        self.is_cut, self.transport = True, Nowhere()
        self._awaited_seals.clear()
        loans = list(self._loans.values())
        for loan in loans:
            loan.wanted, loan.pieces_under_way = False, 0
            self._settle(loan)
        return loans

    def notify(self, notice: dict[str, Any]) -> None:
        text = json.dumps(notice).encode()
        self.transport.send(self.peer, bytes([frames.NOTICE]), memoryview(text))

    def repay(self, nbytes: int) -> None:
        """Gives back the credit of an inline message, in batches."""
        self.account[_OWED] = owed = self.account[_OWED] + nbytes + MESSAGE_COST
        if owed >= CREDIT // 2:
            self.transport.send(self.peer, frames.NUMBER_FRAME.pack(frames.CREDIT, owed))
            self.account[_OWED] = 0

    def release(self, loan: int) -> None:
        self.transport.send(self.peer, frames.NUMBER_FRAME.pack(frames.RELEASE, loan))

    def receive_piece(
        self, loan: int, piece: Buffer, done: Callback, ours: PendingSend | None
    ) -> None:
        """Readies a buffer for the next piece that is pulled. `ours` goes the other way.

        Its sends are posted first. Or else MPI's go-ahead for them would queue behind all the
        peer's data, and the two would take turns on a link that can carry both.
        """
        if not isinstance(self.transport, BulkTransport):
            self._awaited_pieces.append((piece, done))
        elif ours is not None and ours.wanted:
            ours.then.append(partial(self.transport.receive_bulk, self.peer, loan, piece, done))
        else:
            self.transport.receive_bulk(self.peer, loan, piece, done)

    def await_seal(self, loan: int, done: Callback) -> None:
        self._awaited_seals[loan] = done

    def pull(self, loan: int, start: int, stop: int, piece: int) -> None:
        self.transport.send(
            self.peer, frames.PULL_FRAME.pack(frames.PULL, loan, start, stop, piece)
        )

    def handle(self, frame: bytes | bytearray) -> None:
        """Acts on a frame that is neither a message nor a notice."""
        kind = frame[0]
        if kind in frames.NUMBER_KINDS and len(frame) == frames.NUMBER_FRAME.size:
            number = frames.NUMBER_FRAME.unpack(frame)[1]
            if kind == frames.RELEASE:
                self._end_loan(number)
            elif kind == frames.SEAL:
                if done := self._awaited_seals.pop(number, None):
                    done()
            elif number <= CREDIT:
                self.account[_CREDIT] += number
            else:
                raise frames.corrupt(self.peer, frame, "it repays more than can be owed")
        elif kind == frames.PULL and len(frame) == frames.PULL_FRAME.size:
            if not self.is_cut:
                self._serve(frame)
        elif kind == frames.PIECE:
            if not self._awaited_pieces or len(frame) != 1 + len(self._awaited_pieces[0][0].view):
                raise frames.corrupt(self.peer, frame, "no such piece was pulled")
            piece, done = self._awaited_pieces.popleft()
            piece.view[:] = memoryview(frame)[1:]
            done()
        else:
            raise frames.corrupt(self.peer, frame, "no frame has this kind and length")

    def _serve(self, pull: bytes | bytearray) -> None:
        _, number, start, stop, piece_bytes = frames.PULL_FRAME.unpack(pull)
        loan = self._loans.get(number)
        if loan is None or not start <= stop <= len(loan.payload.view) or not piece_bytes:
            raise frames.corrupt(self.peer, pull, "it pulls what has not been lent")
        for at in range(start, stop, piece_bytes):
            piece = loan.payload.part(at, min(at + piece_bytes, stop))
            if isinstance(self.transport, BulkTransport):
                loan.pieces_under_way += 1
                self.transport.send_bulk(self.peer, number, piece, partial(self._piece_sent, loan))
            else:
                self.transport.send(self.peer, bytes([frames.PIECE]), piece.view)
        if stop == len(loan.payload.view):
            self._end_loan(number)

    def _end_loan(self, number: int) -> None:
        loan = self._loans.get(number)  # an interrupted shortcut has recorded none
        if loan is not None:
            loan.wanted = False
            while loan.then:
                loan.then.pop(0)()
            self._settle(loan)

    def _piece_sent(self, loan: PendingSend) -> None:
        loan.pieces_under_way -= 1
        if loan.needs_seal and not loan.pieces_under_way:
            self.transport.send(self.peer, frames.NUMBER_FRAME.pack(frames.SEAL, loan.number))
        self._settle(loan)

    def _settle(self, loan: PendingSend) -> None:
        is_free = not loan.wanted and not loan.pieces_under_way
        if is_free and loan.number in self._loans:
            del self._loans[loan.number]
            if loan.on_return:
                loan.on_return(loan)
