"""What an exchange does with the payloads that it receives."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import BYPASS_CACHE_FROM, Factors, Mixer, with_senders_weights
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.messages import Message

Segment = tuple[torch.dtype, int]  # a run of one type, and the byte at which it stops

PIECE_BYTES = 1 << 20
ALL_WINDOWS_BYTES = 32 << 20


class Sink(Protocol):
    def open(self, messages: list[Message], pool: Pool) -> None:
        """Called once, when every source's header is here, in the order of the sources."""

    def drain(self, mixer: Mixer) -> bool:
        """Takes what has arrived. True when that was all."""


class Mix:
    """out = Σ weight · input / divisor, piece by piece as the inputs arrive.

    The inputs are the messages, with the rank's own bytes inserted at `position`.
    """

    def __init__(
        self, out: Buffer, own: Buffer, position: int, factors: Factors, segments: Sequence[Segment]
    ) -> None:
        self.written = self._mixed = 0  # an interrupt can come between the two
        self._out = out
        self._own = own
        self._position = position
        self._factors = factors
        self._segments = segments
        self._messages: list[Message] = []

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._messages = messages
        weighted = False
        for message in messages:
            weighted = weighted or message.weight != 1
            if message.needs_window:
                pieces = message.link.transport.pieces_under_way
                share = ALL_WINDOWS_BYTES // (pieces * len(messages))
                piece = min(PIECE_BYTES, 1 << max(share.bit_length() - 1, 12))
                message.fetch(pool.take(min(message.nbytes, piece * pieces)), piece)
        if weighted:
            theirs = [message.weight for message in messages]
            self._factors = with_senders_weights(self._factors, self._position, theirs)

    def drain(self, mixer: Mixer) -> bool:
        out = self._out.view
        for dtype, stop in self._segments:
            while self._mixed < stop:
                inputs = [message.peek() for message in self._messages]
                inputs.insert(self._position, self._own.view[self._mixed : stop])
                length = min(map(len, inputs))
                if not length:
                    return False
                self.written = self._mixed + length
                mixer.mix(
                    out[self._mixed : self._mixed + length],
                    [view[:length] for view in inputs],
                    self._factors,
                    dtype,
                    len(out) >= BYPASS_CACHE_FROM and self._out is not self._own,
                )
                self._mixed += length
                for message in self._messages:
                    message.advance(length)
        return True


class Place:
    """Copies each payload to the buffer that `places` chooses for it, once sizes are known.

    The network may go on writing after a failure, so it never writes where `is_users` holds.
    """

    def __init__(
        self, places: Callable[[list[Message]], Sequence[Buffer]], is_users: bool = False
    ) -> None:
        self._places = places
        self._is_users = is_users
        self._pending: list[tuple[Message, Buffer]] = []

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._pending = list(zip(messages, self._places(messages), strict=True))
        for message, place in self._pending:
            if message.needs_window:
                message.fetch(pool.take(message.nbytes) if self._is_users else place, PIECE_BYTES)

    def drain(self, mixer: Mixer) -> bool:
        for message, place in self._pending:
            if not message.needs_window or (self._is_users and not message.is_in_transit()):
                mixer.copy(place.view, message.peek())
        self._pending = [each for each in self._pending if each[0].is_in_transit()]
        return not self._pending
