"""What a rank keeps of one window. The engine's lock guards it, so every change is whole."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.engine import Engine
from bluefog_lite.transport.base import Callback


@dataclass(slots=True)
class Slot:
    """It stands for `weight` times `values`, or for zeros.

    So a put copies nothing at its target: on one host the slot is the sender's own staged copy,
    which `release` gives back.
    """

    values: Buffer | None = None
    weight: float = 1.0
    release: Callback | None = None
    is_writable: bool = False
    p: float = 0.0
    version: int = 0

    def put(
        self, values: Buffer | None, weight: float = 1.0, release: Callback | None = None
    ) -> None:
        if self.release is not None:
            self.release()
        self.values, self.weight, self.release, self.is_writable = values, weight, release, False


class Window:
    """`read` returns the rank's own values, in a buffer that nothing will write to."""

    def __init__(
        self,
        number: int,
        dtype: torch.dtype,
        sources: Sequence[int],
        destinations: Sequence[int],
        read: Callable[[], Buffer],
        zero_init: bool,
    ) -> None:
        self.number = number
        self.dtype = dtype
        self.destinations = destinations
        self.read = read
        start = None if zero_init or not sources else read()
        self.slots = {source: Slot(start) for source in sources}
        self.p = 1.0
        self.neighbors = {*sources, *destinations}
        self.users = set(self.neighbors)  # those that have yet to free it
        self.is_freed = False
        self.unread: set[int] = set()  # for a sender that asks to hear when its slots are read
        # Each slot's mutex has two suitors: its sender, and the rank that has the slot.
        self.held_here: Counter[int] = Counter()  # by sender, how often this rank holds it
        self.held_by_senders: set[int] = set()
        self.held_there: Counter[int] = Counter()  # by target, how often this rank holds it
        self.wanted_there: Counter[int] = Counter()  # the same, with the threads that wait for it

    def accumulate(
        self, engine: Engine, source: int, values: Buffer, weight: float, release: Callback
    ) -> None:
        slot = self.slots[source]
        if slot.values is None:
            slot.put(values, weight, release)
            return
        total = slot.values if slot.is_writable else engine.pool.take(len(values.view))
        inputs, weights = [slot.values.view, values.view], (slot.weight, weight)
        engine.mixer.mix(total.view, inputs, (weights, 1.0), self.dtype)
        release()
        slot.put(total)
        slot.is_writable = True

    def terms(self, weights: Mapping[int, float]) -> dict[int, tuple[memoryview, float]]:
        """By source, the bytes and the factor of each of these slots that is not zeros."""
        slots = ((source, self.slots[source]) for source in sorted(weights))
        return {
            source: (slot.values.view, weights[source] * slot.weight)
            for source, slot in slots
            if slot.values is not None
        }
