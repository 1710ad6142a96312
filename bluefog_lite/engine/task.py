"""How the layers above describe an operation to the engine.

A `Task` is a list of exchanges. An `Exchange` sends payloads to some peers, receives payloads from
others, and passes those to a `Sink`, which mixes them or copies them into place. A neighbor
average is one exchange. A barrier or an allreduce is several.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import BYPASS_CACHE_FROM, Factors, Mixer, with_senders_weights
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.engine.wire.messages import Message

Send = tuple[int, Buffer, float]  # A peer, the payload, and the weight that the peer applies to it.
Segment = tuple[torch.dtype, int]  # The dtype of a run of bytes, and the offset of the run's end.

PIECE_BYTES = 1 << 20
STAGING_BYTES = 32 << 20  # The most buffer space in which one `Mix` receives its inputs.


class Sink(Protocol):
    """Consumes the payloads that an exchange receives. The engine calls it with its lock held."""

    def open(self, messages: list[Message], pool: Pool) -> None:
        """Prepare to read. All headers have arrived, and are in the order of the sources."""

    def drain(self, mixer: Mixer) -> bool:
        """Consume the bytes that have arrived, and return True if there are no more to come."""


@dataclass(slots=True)
class Exchange:
    """One step of a task. It ends when the sink is done and the peers have read all payloads.

    Attributes:
        sink: Where the received payloads go. Without a sink they are dropped.
        rows: A number that travels in the header, such as the length of a gathered tensor.
        prepare: Runs before the step starts, and fills in what depends on earlier steps.
        substitute: The payload and the rows to use for a source that is lost or too late.
    """

    sends: Sequence[Send] = ()
    sources: Sequence[int] = ()
    sink: Sink | None = None
    rows: int = 0
    prepare: Callable[[], None] | None = None
    substitute: tuple[Buffer, int] | None = None


@dataclass(slots=True)
class Deadline:
    """How long the neighbor exchanges of one optimizer wait for a peer that has not begun them."""

    seconds: float
    # A fading count of the exchanges in which a peer has gone on without this rank.
    missed: float = 0.0
    ahead: int = -1  # The last peer that did so.

    def record(self, skipped_by: int | None) -> None:
        if skipped_by is None:
            self.missed *= 0.9
        else:
            self.missed, self.ahead = self.missed + 1, skipped_by


class Retry(NamedTuple):
    """How to restart a collective if a rank is lost before all other ranks have the result."""

    build: Callable[[int], "Task"]  # Returns the task for the live ranks of an epoch.
    ranks: Sequence[int]  # The ranks that take part in this attempt.
    result_at: int  # The step from which this rank has its result, and only waits for the others.


@dataclass(slots=True)
class Task:
    """Exchanges that run in order. A message goes from one step to the same step of its receiver.

    Attributes:
        description: A text such as "allreduce of float32[8]", which must be equal on all ranks.
        finish: Makes the result. It runs on the thread that asks for the result.
        undo: Runs instead of `finish` after a failure.
        sends_user_memory: A payload is a tensor of the user's, which may change once the call ends.
        peers_keep_payloads: The peers may keep reading the payloads, so no step waits for them.
        addressed: The user named the destinations, so one that does not list this rank as a source
            logs a warning.
        is_held: The sink writes nothing until `Handle.resume_until` allows it. An optimizer holds
            its mix in this way during the forward and backward passes.
        is_passive: The peers can finish without this rank polling, so the progress thread sleeps.
        advice: What the error message suggests if a source sends nothing.
        on_end: Runs with the engine's lock held when the task ends, whatever the outcome.
        commits_at: From this step on, a peer's failure does not fail the task. The peer is only
            left out.
        left_out: Receives the failure of each peer that was left out.
        retry: Set for a collective in a job that goes on after a rank is lost.
        deadline: Set for a neighbor exchange that may go on without a late peer.
    """

    description: str
    exchanges: Sequence[Exchange]
    finish: Callable[[], Any] | None = None
    undo: Callable[[], None] | None = None
    sends_user_memory: bool = False
    peers_keep_payloads: bool = False
    addressed: bool = False
    is_held: bool = False
    is_passive: bool = False
    advice: str = ""
    on_end: Callable[[], None] | None = None
    commits_at: int | None = None
    left_out: dict[int, Failure] | None = None
    retry: Retry | None = None
    deadline: Deadline | None = None


class Mix:
    """A sink that computes out = Σ weight · input / divisor, piece by piece as the inputs arrive.

    The inputs are the received payloads, with this rank's own bytes inserted at `position`. A
    payload from the same host is read where it is. One from the network is *fetched* through a
    small buffer, in pieces of 4 KiB to 1 MiB. Their size is a power of two, chosen so that all such
    buffers together fit in about `STAGING_BYTES`.
    """

    def __init__(
        self, out: Buffer, own: Buffer, position: int, factors: Factors, segments: Sequence[Segment]
    ) -> None:
        self.written = 0  # How much of `out` may have changed, even if a mix was interrupted.
        self._mixed = 0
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
            if message.needs_fetch:
                pieces = message.link.transport.pieces_in_flight
                budget = STAGING_BYTES // (pieces * len(messages))
                piece_bytes = min(PIECE_BYTES, 1 << max(budget.bit_length() - 1, 12))
                message.fetch(pool.take(min(message.nbytes, piece_bytes * pieces)), piece_bytes)
        if weighted:
            weights = [message.weight for message in messages]
            self._factors = with_senders_weights(self._factors, self._position, weights)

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
    """A sink that copies each payload to the buffer that `places` returns for it.

    A payload that can be read already is copied at once, and one from the network is received
    straight into its buffer. But the network may go on writing after a failure. If the buffers are
    the user's memory, such a payload is therefore received into the pool, and copied when complete.
    """

    def __init__(
        self, places: Callable[[list[Message]], Sequence[Buffer]], is_user_memory: bool = False
    ) -> None:
        self._places = places
        self._is_user_memory = is_user_memory
        self._pending: list[tuple[Message, Buffer]] = []

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._pending = list(zip(messages, self._places(messages), strict=True))
        for message, place in self._pending:
            if message.needs_fetch:
                staging = pool.take(message.nbytes) if self._is_user_memory else place
                message.fetch(staging, PIECE_BYTES)

    def drain(self, mixer: Mixer) -> bool:
        for message, place in self._pending:
            if not message.needs_fetch or (self._is_user_memory and not message.is_in_transit()):
                mixer.copy(place.view, message.peek())
        self._pending = [each for each in self._pending if each[0].is_in_transit()]
        return not self._pending
