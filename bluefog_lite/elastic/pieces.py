"""Cuts a rank's parameters and moments into pieces, and serves them while the rank trains.

A piece is read whenever a newcomer asks for it, so it may be from the middle of a step. Under
gossip that does no harm, since the replicas differ by more than a step anyway.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from bluefog_lite.compute.gpu import without_waiting
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.quantizer import Quantizer
from bluefog_lite.compute.scattered import Scattered
from bluefog_lite.engine.engine import Engine
from bluefog_lite.replica.inner import InnerOptimizer
from bluefog_lite.replica.sharding import local
from bluefog_lite.replica.values import is_plain

PIECE_VALUES = 1 << 17
PARAMETER = ""  # The key of a parameter itself, beside the keys of its state in the optimizer.

Entry = tuple[int, str, str, int]  # A tensor's position, key, dtype and number of values.
Piece = list[tuple[Entry, int, int]]  # Ranges of tensors with one key and one dtype.


def pieces_of(entries: list[Entry]) -> list[Piece]:
    """Return the pieces, with the parameters last, because they go stale the soonest."""
    pieces: list[Piece] = []
    room = 0
    for entry in sorted(entries, key=lambda each: (each[1] == PARAMETER, each[1:3])):
        start, length = 0, entry[3]
        while start < length:
            if not room or pieces[-1][0][0][1:3] != entry[1:3]:
                pieces.append([])
                room = PIECE_VALUES
            stop = min(start + room, length)
            pieces[-1].append((entry, start, stop))
            room, start = room - (stop - start), stop
    return pieces


def apply_change(values: torch.Tensor, message: torch.Tensor, bits: int) -> None:
    """Bring a piece up to date. The donor and the newcomer get the same bits from this."""
    values.add_(Quantizer(bits).unpack(message, values))


def outline_of(tensor: torch.Tensor, key: str) -> list[Any]:
    """Return what a newcomer needs to know of a tensor that it has fetched earlier."""
    return [list(tensor.shape), 0.0 if key == PARAMETER else _norm(tensor)]


def brought_up_to_date(flat: torch.Tensor, outline: list[Any]) -> torch.Tensor:
    """Give an old moment its present size. Adam's grows with the steps, which are counted anew."""
    shape, norm = outline
    if norm and 0 < (factor := norm / (_norm(flat) or math.inf)) < math.inf:
        flat.mul_(factor)
    return flat.view(shape)


def _norm(tensor: torch.Tensor) -> float:
    parts = torch.split(tensor.detach().flatten(), PIECE_VALUES)  # This needs no wide copy.
    return float(sum(each.float().abs().sum() for each in parts))


@dataclass
class _Visitor:
    """`copies` has each piece of parameters that has been sent, as the visitor now has it."""

    entries: list[Entry]
    heard_at: float
    copies: dict[int, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.pieces = pieces_of(self.entries)


class Donor:
    """Answers the questions of `prefetch.py` about one optimizer."""

    def __init__(self, inner: InnerOptimizer, facts: int, engine: Engine) -> None:
        self._inner, self._facts, self._engine = inner, facts, engine
        self._visitors: dict[int, _Visitor] = {}  # By endpoint.

    def forget_visitors(self, only_silent: bool) -> None:
        limit = self._engine.clock() - (self._engine.timeout if only_silent else -1)
        for endpoint, visitor in self._visitors.copy().items():
            if visitor.heard_at < limit:
                del self._visitors[endpoint]

    def answer(self, endpoint: int, question: dict[str, Any]) -> bytes | memoryview:
        """Return the list of tensors, a piece, or a piece's change since it was last sent."""
        if "facts" in question:
            entries = self._entries() if question["facts"] == self._facts else []
            self._visitors[endpoint] = _Visitor(entries, self._engine.clock())
            return json.dumps(entries).encode()
        visitor, number, bits = self._visitors[endpoint], question["piece"], question["bits"]
        piece, visitor.heard_at = visitor.pieces[number], self._engine.clock()
        whole = self._inner.whole_parameters()
        tensors = [self._state_of(whole[at])[key] for (at, key, *_), *_ in piece]
        with without_waiting(tensors[0]):
            spans = zip(tensors, piece, strict=True)
            values = torch.cat([x.flatten()[start:stop] for x, (_, start, stop) in spans]).cpu()
        if not bits:
            if piece[0][0][1] == PARAMETER:
                visitor.copies[number] = values
            return values.view(torch.uint8).numpy().data
        copy = visitor.copies[number]
        message, _ = Quantizer(bits).encode(Scattered([values], Mixer()), copy.float())
        apply_change(copy, message, bits)
        return message.numpy().data

    def _entries(self) -> list[Entry]:
        """List the parameters that gossip, and the parts of their state that have their shape."""
        whole, gossiping = self._inner.whole_parameters(), self._inner.parameters_by_position()
        return [
            (at, key, str(value.dtype), value.numel())
            for at, x in enumerate(gossiping)
            if x is not None and x.numel() > 1
            for key, value in self._state_of(whole[at]).items()
            if is_plain(value) and value.is_floating_point() and value.shape == x.shape
        ]

    def _state_of(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state = {**self._inner.optimizer.state.get(parameter, {}), PARAMETER: parameter}
        tensors = ((key, x) for key, x in state.items() if isinstance(x, torch.Tensor))
        return {key: local(x).detach() for key, x in tensors if isinstance(key, str)}
