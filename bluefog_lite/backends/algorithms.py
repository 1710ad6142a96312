"""The algorithms of the collectives, as steps on one buffer. They do not depend on the transport.

The participants are numbered from 0, and the buffer is cut into one block for each. An algorithm
takes a participant's `index` and the count of participants, `size`, and returns its steps. All
participants have equally many steps, and a message arrives in the same step in which it was sent.
`Blocks` turns the steps into exchanges for the engine.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from bluefog_lite.backends.layout import segments_within
from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.task import Exchange, Mix, Place, Segment
from bluefog_lite.topology.families import powers_below


@dataclass
class Step:
    """What one participant sends and receives in one step.

    Attributes:
        sends: Each destination, with the range of blocks that it gets.
        receives: Each source in ascending order, with the range of blocks that it sends.
        adds: Whether the received blocks are added to this participant's, instead of replacing
            them. All sources then send the same range.
        completes: Whether the blocks hold the whole sum after this addition.
    """

    sends: list[tuple[int, range]] = field(default_factory=list)
    receives: list[tuple[int, range]] = field(default_factory=list)
    adds: bool = False
    completes: bool = False


def halving(index: int, size: int) -> list[Step]:
    """Return a reduce-scatter by recursive halving, which takes ⌈log₂ size⌉ steps.

    Each step splits a set of participants in two, and each participant sends the blocks of the
    other half to a partner there. If the set is odd, one participant of the smaller half has two
    partners. Participant i ends up with block i, so one range names participants and their blocks.
    """
    steps, own = [], range(size)
    for _ in range((size - 1).bit_length()):
        if len(own) == 1:
            steps.append(Step())
            continue
        lower, upper = own[: len(own) // 2], own[len(own) // 2 :]
        own, other = (lower, upper) if index in lower else (upper, lower)
        place = own.index(index)
        receives = [(partner, own) for partner in other[place :: len(own)]]
        sends = [(other[place % len(other)], other)]
        steps.append(Step(sends, receives, adds=True, completes=len(own) == 1))
    return steps


def doubling(index: int, size: int) -> list[Step]:
    """Return an allgather by recursive doubling, which is `halving` run backwards."""
    return [Step(step.receives, step.sends) for step in reversed(halving(index, size))]


def doubling_sums(index: int, size: int) -> list[Step]:
    """Return an allreduce of ⌈log₂ size⌉ steps, in which ever larger sets swap their whole sums.

    It overwrites what it is sending, so the buffer must be so small that sending copies it, which
    means at most `MAX_BODY_BYTES`.
    """
    whole, steps = range(size), doubling(index, size)
    return [
        Step(
            [(peer, whole) for peer, _ in step.sends],
            [(peer, whole) for peer, _ in step.receives],
            adds=True,
            completes=step is steps[-1],
        )
        for step in steps
    ]


def ring_allreduce(index: int, size: int) -> list[Step]:
    """Return an allreduce of 2(size − 1) steps, in which each participant sends only to the next.

    Each block goes around the ring once to collect its sum, and once more to hand that sum out.
    """

    def one_block(number: int) -> range:
        return range(number % size, number % size + 1)

    return [
        Step(
            [((index + 1) % size, one_block(index - turn))],
            [((index - 1) % size, one_block(index - turn - 1))],
            adds=turn < size,
            completes=turn == size - 1,
        )
        for turn in range(1, 2 * size - 1)
    ]


def tree_broadcast(index: int, size: int, root: int) -> list[Step]:
    """Return a binomial tree: in each step, each holder of the buffer sends it to one more."""
    whole, place, steps = range(size), (index - root) % size, []
    for distance in powers_below(size, 2):
        steps.append(step := Step())
        if place < distance and place + distance < size:
            step.sends.append(((index + distance) % size, whole))
        elif distance <= place < 2 * distance:
            step.receives.append(((index - distance) % size, whole))
    return steps


@dataclass
class Blocks:
    """A buffer in which the bytes from `cuts[i]` to `cuts[i + 1]` are the block of `ranks[i]`.

    `rank` is this rank. `segments` gives the dtypes, and is needed only for steps that add.
    """

    buffer: Buffer
    cuts: Sequence[int]
    ranks: Sequence[int]
    rank: int
    segments: Sequence[Segment] = ()

    def __post_init__(self) -> None:
        self.index = self.ranks.index(self.rank)

    def exchanges(self, steps: Sequence[Step], divisor: float = 1.0) -> list[Exchange]:
        """Return an exchange for each step. A sum is divided by `divisor` when it is complete."""
        return [self.fill(Exchange(), step, divisor) for step in steps]

    def fill(self, exchange: Exchange, step: Step, divisor: float = 1.0) -> Exchange:
        """Make an existing exchange carry out a step.

        Terms are added in the order of the participants, so all ranks get the same bits.
        """
        part, ranks = self.buffer.part, self.ranks
        exchange.sends = [(ranks[to], part(*self._bounds(run)), 1.0) for to, run in step.sends]
        sources = [source for source, _ in step.receives]
        exchange.sources = [ranks[source] for source in sources]
        places = [part(*self._bounds(run)) for _, run in step.receives]
        if places and step.adds:
            factors = ((1.0,) * (len(places) + 1), divisor if step.completes else 1.0)
            segments = segments_within(self.segments, *self._bounds(step.receives[0][1]))
            position = bisect_left(sources, self.index)
            exchange.sink = Mix(places[0], places[0], position, factors, segments)
        elif places:
            exchange.sink = Place(lambda messages: places)
        return exchange

    def _bounds(self, blocks: range) -> tuple[int, int]:
        return self.cuts[blocks.start], self.cuts[blocks.stop]
