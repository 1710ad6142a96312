"""Says which samples each rank gets in each turn of an `ElasticSampler`, as ranks come and go.

In a *turn*, each rank takes one batch. A *position* counts the samples of all epochs, in their
shuffled order. A `Deal` hands out a queue of positions to fixed ranks, and the `Dealer` begins a
new deal for each epoch and for each change of the ranks.

Nothing here communicates. Dealers that are told of the same changes give the same answers, however
far ahead each has been asked.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

_FIRST_TURN = attrgetter("first")


@dataclass
class Deal:
    """A queue of positions, which some ranks take in turns. Its owed positions come first.

    Attributes:
        first: The first turn.
        ranks: The ranks that take batches.
        view_number: The number of the view that has these ranks.
        epoch: The epoch that ends with the queue, or None if the queue has no end.
        start: The first position that has never been handed out.
        owed: Earlier positions, which a lost rank had got and not trained on.
        returned: The turn and the position of each that was given back when this deal began.
    """

    first: int
    ranks: list[int]
    view_number: int
    epoch: int | None
    start: int
    owed: list[int] = field(default_factory=list)
    returned: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Arrival:
    """How a rank has come in. The others had already drawn its first turns among themselves.

    Attributes:
        view_number: The number of the first view that has the rank.
        first: The turn that the others were training on.
        batches: The positions for that turn and the following ones, until the rank's first deal.
    """

    view_number: int
    first: int
    batches: list[list[int]]


class Dealer:
    """The deals of one sampler.

    Attributes:
        deals: All deals so far, in the order of their turns.
        arrivals: The arrival of each rank of the last deal.
    """

    def __init__(self, length: int, batch_size: int, batches_per_step: int, deal: Deal) -> None:
        self._length, self._batch_size = length, batch_size
        self._batches_per_step = batches_per_step
        self.deals = [deal]
        self.arrivals = {rank: Arrival(deal.view_number, 0, []) for rank in deal.ranks}
        self._last_change = 0

    def state_dict(self) -> dict[str, Any]:
        arrivals = {rank: vars(each) for rank, each in self.arrivals.items()}
        deals = [vars(each) for each in self.deals]
        return {"deals": deals, "arrivals": arrivals, "last change": self._last_change}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.deals = [Deal(**each) for each in state["deals"]]
        self.arrivals = {rank: Arrival(**each) for rank, each in state["arrivals"].items()}
        self._last_change = state["last change"]

    def deal_of(self, turn: int) -> Deal:
        while turn >= (stop := self._stop(last := self.deals[-1])):
            assert last.epoch is not None
            epoch = last.epoch + 1
            start = epoch * self._length
            self.deals.append(Deal(int(stop), last.ranks, last.view_number, epoch, start))
        return self.deals[bisect_right(self.deals, turn, key=_FIRST_TURN) - 1]

    def batch(self, turn: int, rank: int) -> list[int]:
        """Return a rank's positions. If the queue runs out, the epoch's beginning fills them up."""
        deal, positions = self.deal_of(turn), self._share(turn, rank)
        index = deal.ranks.index(rank) if rank in deal.ranks else 0
        filler = self._offset(deal, turn) + index * self._batch_size - len(deal.owed) + deal.start
        return positions + [
            (deal.epoch or 0) * self._length + (filler + place) % self._length
            for place in range(len(positions), self._batch_size)
        ]

    def change(
        self, view_number: int, ranks: Sequence[int], drawn: int, trained: dict[int, int]
    ) -> None:
        """Begin a deal among other ranks, with the first turn that no survivor has drawn.

        Args:
            view_number: The number of the view that has these ranks.
            ranks: The ranks that are alive now.
            drawn: The most turns that any survivor has drawn.
            trained: For each rank so far, how many turns it is known to have trained on.
        """
        previous = self._last_change
        first = self._last_change = max(drawn, previous)
        # Unless the previous change began with the same turn, the deal of the turn before goes on.
        old = self.deals[-1] if first == previous else self.deal_of(first - 1)
        owed, start = self._rest(old, self._offset(old, first))
        deal = Deal(first, list(ranks), view_number, old.epoch, start, owed)
        for rank in sorted(self.arrivals.keys() - set(ranks)):
            # A rank's last step reaches the others only during its next one.
            since = max(trained[rank] - self._batches_per_step, self.arrivals[rank].first)
            for turn in range(since, first):
                deal.returned += [(turn, position) for position in self._share(turn, rank)]
            del self.arrivals[rank]
        deal.owed = sorted([*owed, *(position for _, position in deal.returned)])
        current = min(max(trained.values(), default=0), first)
        for rank in sorted(set(ranks) - self.arrivals.keys()):
            batches = [self._take_batch(deal, turn) for turn in range(current, first)]
            self.arrivals[rank] = Arrival(view_number, current, batches)
        self.deals.append(deal)

    def untrained(self, turn: int, view_number: int) -> tuple[int, int, list[int]]:
        """Return the epoch, the first fresh position and the owed positions before a turn.

        Of the changes that take effect from that turn on, those after `view_number` are left out,
        because other ranks may not have heard of them.
        """
        begun = max(bisect_left(self.deals, turn, key=_FIRST_TURN), 1)
        known = [each for each in self.deals[begun:] if each.view_number <= view_number]
        deal = [self.deals[begun - 1], *(each for each in known if each.first == turn)][-1]
        owed, start = self._rest(deal, self._offset(deal, turn))
        for later in known:
            if later.first > turn:
                owed += [position for at, position in later.returned if at < turn]
        if deal.epoch is None:
            epoch = min([start, *owed]) // self._length
        else:
            epoch = deal.epoch if turn < self._stop(deal) else deal.epoch + 1
        return epoch, start, sorted(owed)

    def _share(self, turn: int, rank: int) -> list[int]:
        """Return the positions that a rank must train on in a turn, without any filling."""
        arrival = self.arrivals[rank]
        if turn - arrival.first < len(arrival.batches):
            return arrival.batches[turn - arrival.first]
        deal = self.deal_of(turn)
        offset = self._offset(deal, turn) + deal.ranks.index(rank) * self._batch_size
        return self._batch_at(deal, offset)

    def _take_batch(self, deal: Deal, turn: int) -> list[int]:
        """Take a newcomer's batch for an earlier turn from the front of a deal's queue."""
        if self.deal_of(turn).epoch != deal.epoch:
            return []  # The others have drawn all of that epoch.
        positions = self._batch_at(deal, 0)
        deal.owed, deal.start = self._rest(deal, len(positions))
        return positions

    def _batch_at(self, deal: Deal, offset: int) -> list[int]:
        places = range(offset, int(min(offset + self._batch_size, self._size(deal))))
        owed = deal.owed
        return [owed[i] if i < len(owed) else deal.start + i - len(owed) for i in places]

    def _rest(self, deal: Deal, offset: int) -> tuple[list[int], int]:
        """Return the owed positions and the first fresh one, from an offset in the queue on."""
        taken = int(min(offset, self._size(deal)))
        return deal.owed[taken:], deal.start + max(taken - len(deal.owed), 0)

    def _offset(self, deal: Deal, turn: int) -> int:
        return (turn - deal.first) * len(deal.ranks) * self._batch_size

    def _size(self, deal: Deal) -> float:
        end = math.inf if deal.epoch is None else (deal.epoch + 1) * self._length
        return len(deal.owed) + end - deal.start

    def _stop(self, deal: Deal) -> float:
        """Return the turn after a deal's last. An epoch always ends with a whole step."""
        if deal.epoch is None or not deal.ranks:
            return math.inf
        turns = math.ceil(self._size(deal) / (len(deal.ranks) * self._batch_size))
        return math.ceil((deal.first + turns) / self._batches_per_step) * self._batches_per_step
