"""Turns an algorithm's steps into exchanges on a buffer."""

from bisect import bisect_left
from collections.abc import Sequence

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.fusion import ALIGNMENT, segments_within
from bluefog_lite.engine.sinks import Mix, Place, Segment
from bluefog_lite.engine.task import Exchange
from bluefog_lite.ops.algorithms import Step


def even_cuts(start: int, stop: int, count: int) -> list[int]:
    """The bounds of `count` blocks, aligned for any type. Some are empty if the bytes are few."""
    units = -(-(stop - start) // ALIGNMENT)
    return [min(start + units * index // count * ALIGNMENT, stop) for index in range(count + 1)]


class Blocks:
    """A buffer, with the bytes from cuts[i] to cuts[i + 1] as the block of ranks[i]."""

    def __init__(
        self,
        buffer: Buffer,
        cuts: Sequence[int],
        ranks: Sequence[int],
        rank: int,
        segments: Sequence[Segment] = (),
    ) -> None:
        self.buffer = buffer
        self.cuts = cuts
        self.ranks = ranks
        self.member = ranks.index(rank)
        self.segments = segments

    def bounds(self, blocks: range) -> tuple[int, int]:
        return self.cuts[blocks.start], self.cuts[blocks.stop]

    def exchanges(self, steps: Sequence[Step], divisor: float = 1.0) -> list[Exchange]:
        """`divisor` is applied where a sum becomes complete."""
        return [self.fill(Exchange(), step, divisor) for step in steps]

    def fill(self, exchange: Exchange, step: Step, divisor: float = 1.0) -> Exchange:
        part = self.buffer.part
        exchange.sends = [(self.ranks[to], part(*self.bounds(run)), 1.0) for to, run in step.sends]
        sources = [source for source, _ in step.receives]
        exchange.sources = [self.ranks[source] for source in sources]
        places = [part(*self.bounds(run)) for _, run in step.receives]
        if places and step.adds:
            factors = ((1.0,) * (len(places) + 1), divisor if step.completes else 1.0)
            segments = segments_within(self.segments, *self.bounds(step.receives[0][1]))
            position = bisect_left(sources, self.member)
            exchange.sink = Mix(places[0], places[0], position, factors, segments)
        elif places:
            exchange.sink = Place(lambda messages: places)
        return exchange
