"""`ElasticSampler`, which shares a dataset among the ranks that are alive.

Each rank has its own `Dealer`, and this module tells all of them of the same changes. That takes
two kinds of marks, on which the survivors agree at each view change. One counts the turns that have
been drawn, so a new deal begins after the last batch that any rank has prefetched. The other counts
the turns that a rank has trained on. Each rank passes those on to one peer in each step, so the
survivors know where a lost rank has stopped.
"""

import math
import threading
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from bluefog_lite.arguments import whole_number
from bluefog_lite.elastic.admission import training_loop
from bluefog_lite.elastic.deals import Deal, Dealer
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Group
from bluefog_lite.membership.membership import Membership
from bluefog_lite.replica.requests import Message, ask_as_newcomer, serve
from bluefog_lite.runtime.state import current, resolve

_MOST_PREFETCHED = 64  # Without an optimizer, so many drawn batches may not have been trained on.


class ElasticSampler(Sampler[list[int]]):
    """A batch sampler that shares each epoch among the live ranks, and follows their changes.

    Pass it to a `DataLoader` as ``batch_sampler=``. All ranks go through the same order of the
    samples, and each takes its own batch from the next stretch of it. So all have equally many
    batches in an epoch, whose last stretch is filled up from its beginning. Each pass over the
    loader finishes the current epoch.

    When a rank is lost, the survivors train on the batches that it had drawn and not trained on.
    If a loader has already reached the end of the epoch, those batches begin the next pass.

    The state counts only the batches that a `DistributedOptimizer` has trained on, and not those
    that the loader has prefetched. It resumes in the middle of an epoch, on any number of ranks. A
    rank that joins late gets it without `register_state`.

    Args:
        data: The dataset, or its length.
        batch_size: The number of samples in each rank's batch.
        shuffle: Whether each epoch has its own random order.
        seed: The seed of those orders. The default is the job's `seed`.
        batches_per_step: How many batches a rank takes for each step, if gradients accumulate.
            An epoch is filled up to whole steps.
        endless: Whether one pass over the loader goes through epoch after epoch.
        group: The ranks that share the data, from `new_group`. The default is all ranks.

    Example:
        >>> def main():
        ...     sampler = bf.ElasticSampler(8, batch_size=2, shuffle=False)
        ...     return list(sampler), sampler.epoch
        >>> bf.simulate(main, 2)
        [([[0, 1], [4, 5]], 1), ([[2, 3], [6, 7]], 1)]
    """

    def __init__(
        self,
        data: Sized | int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        batches_per_step: int = 1,
        endless: bool = False,
        group: Group | None = None,
    ) -> None:
        length = len(data) if isinstance(data, Sized) else data
        self._length = whole_number("the number of samples", length, 1)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._batches_per_step = whole_number("batches_per_step", batches_per_step, 1)
        self._seed = current().seed if seed is None else whole_number("seed", seed, 0)
        self._shuffles, self._is_endless = bool(shuffle), bool(endless)
        self._group, self._world, self._loop = resolve(group), current().world, training_loop()
        self._lock = threading.RLock()  # Another thread may prefetch, or answer a newcomer.
        self._order: tuple[int, Any] = (-1, None)
        self._loads = 0  # The turns count from 0 after each load, so their marks need new names.
        self._pass: Deal | None = None  # The deal with which the latest pass has begun.
        self._start_at(epoch=0, start=0, owed=[])
        kind = f"sampler of {self._length} {self._group.id}".rstrip()
        self._loop.samplers_made[kind] += 1
        self._name = f"{kind} no. {self._loop.samplers_made[kind]}"
        self._loop.samplers[self._name] = self
        if self._loop.is_elastic:
            serve(self._group.engine, self._name, self._answer)
            number = sum(name.startswith("sampler ") for name in self._loop.registered)
            self._loop.register(f"sampler {number + 1}", self)

    @property
    def epoch(self) -> int:
        """The number of epochs that have been finished."""
        return int(self.state_dict()["epoch"])

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, which is the same on all ranks.

        Returns:
            A dict for `load_state_dict`.
        """
        announced = max(self._world.live_view().epoch, self._group.live_view().epoch)
        with self._lock:
            self._follow_views()
            epoch, start, owed = self._dealer.untrained(self._trained(), announced)
        position = {"epoch": epoch, "starts": [start], "owed": owed}
        return position | {"seed": self._seed, "length": self._length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Let the next pass over the loader begin at a saved position.

        Args:
            state: The result of `state_dict`.

        Raises:
            ValueError: If the state is from a dataset of another length.
        """
        if state["length"] != self._length:
            raise ValueError(f"the state is for {state['length']} samples, not {self._length}")
        start = state["starts"][0]
        # An endless sampler may have begun an epoch while it still owes samples of the one before.
        epoch = max(state.get("epoch", start // self._length), (start - 1) // self._length)
        with self._lock:
            self._seed, self._order, self._loads = state["seed"], (-1, None), self._loads + 1
            self._start_at(epoch, start, state.get("owed", []))
        if self._loop.is_alone and self._membership is not None:
            self._fetch()

    def __len__(self) -> int:
        if self._is_endless:
            raise TypeError("an endless sampler has no length")
        ranks = len(self._group.live_view().ranks)
        if self._loop.is_alone and (membership := self._group.membership) is not None:
            # A late rank's set-up must size its schedule as the first ranks did.
            ranks = len(set(membership.history.views[0]).intersection(self._group.ranks)) or ranks
        stretch = self.batch_size * ranks
        return math.ceil(self._length / (stretch * self._batches_per_step)) * self._batches_per_step

    def __iter__(self) -> Iterator[list[int]]:
        if self._pass is not None and self._reserve_turn().epoch == self._pass.epoch:
            self._drawn = self._trained()  # The earlier pass was broken off.
        self._first_turn, self._steps_before = self._drawn, self._loop.steps
        self._pass, dealer = self._reserve_turn(), self._dealer
        epoch = self._pass.epoch
        while self._reserve_turn().epoch == epoch:
            with self._lock:
                positions = dealer.batch(self._drawn, self._group.rank)
                self._drawn += 1
            self._share_progress()
            yield [self._sample(*divmod(each, self._length)) for each in positions]
            if self._dealer is not dealer:
                raise RuntimeError(
                    "this pass over the ElasticSampler began before its state was loaded. Begin "
                    "it after load_state_dict, and on a late rank after the optimizer is made."
                )

    def __getstate__(self) -> Any:
        raise TypeError("an ElasticSampler belongs to its rank: copy or save its state_dict()")

    @property
    def _membership(self) -> Membership | None:
        """The job's membership, unless ranks cannot be lost or this one waits to be admitted."""
        membership = self._group.membership
        return membership if membership is not None and membership.is_member else None

    def _start_at(self, epoch: int, start: int, owed: Sequence[int]) -> None:
        # Ranks may have heard of different views by now, so all go through them from the first.
        view = self._group.view if self._membership is None else self._group.view_in(0)
        deal = Deal(0, list(view.ranks), 0, None if self._is_endless else epoch, start, list(owed))
        self._dealer = Dealer(self._length, self.batch_size, self._batches_per_step, deal)
        self._view_number = 0  # The last view that the dealer has been told of.
        self._drawn = self._first_turn = self._steps_before = self._shared = 0
        self._pass = None

    def _sample(self, epoch: int, place: int) -> int:
        if self._shuffles and self._order[0] != epoch:
            self._order = (
                epoch,
                np.random.default_rng([self._seed, epoch]).permutation(self._length),
            )
        return int(self._order[1][place]) if self._shuffles else place

    def _trained(self) -> int:
        """Return the first turn that this rank has not trained on."""
        if not self._loop.optimizers:
            return self._drawn
        steps = self._loop.steps - self._steps_before
        return min(self._first_turn + steps * self._batches_per_step, self._drawn)

    @guarded
    def _reserve_turn(self) -> Deal:
        """Return the deal of the next turn, which no later change of the ranks will alter."""
        if (membership := self._membership) is not None:
            if membership.is_paused():  # This rank has reported its marks, but a thread prefetches.
                self._group.engine.progress.wait_until(lambda: not membership.is_paused())
            membership.recovery.reserve_mark(self._drawn_mark(), self._drawn + 1)
        with self._lock:
            self._follow_views()
            return self._dealer.deal_of(self._drawn)

    def _follow_views(self) -> None:
        """Tell the dealer of the view changes that have ended."""
        membership, dealer = self._membership, self._dealer
        while membership is not None and (ended := self._view_number) < membership.recovery.epoch:
            self._view_number += 1
            ranks = self._group.view_in(self._view_number).ranks
            if dealer.arrivals.keys() != set(ranks):
                last_mark = membership.recovery.last_mark
                trained = {r: last_mark(self._trained_mark(r), ended) for r in dealer.arrivals}
                drawn = last_mark(self._drawn_mark(), ended)
                dealer.change(self._view_number, ranks, drawn, trained)

    @guarded
    def _share_progress(self) -> None:
        """Tell one peer how far the ranks have trained. All hear of it within log n steps."""
        membership, trained, rank = self._membership, self._trained(), self._group.rank
        if not self._loop.optimizers:
            trained -= _MOST_PREFETCHED
        if membership is None or trained <= self._shared or not membership.recovery.is_active():
            return
        with self._lock:
            names = {each: self._trained_mark(each) for each in sorted(self._dealer.arrivals)}
        self._shared, ranks = trained, list(names)
        membership.recovery.marks.advance(names[rank], trained)
        if len(ranks) > 1:
            distance = 2 ** (trained // self._batches_per_step % (len(ranks) - 1).bit_length())
            peer = ranks[(ranks.index(rank) + distance) % len(ranks)]
            membership.recovery.marks.tell(self._group.ranks[peer], list(names.values()))

    def _drawn_mark(self) -> str:
        return f"{self._name}.{self._loads}"

    def _trained_mark(self, rank: int) -> str:
        """Return the name of a rank's mark, which differs from that of its predecessor."""
        return f"{self._drawn_mark()} on {rank}.{self._dealer.arrivals[rank].view_number}"

    def _fetch(self) -> None:
        """Give this newcomer the deals of a member of its group, if the group has any other."""
        if donors := self._loop.donors_in(self._group):
            state = ask_as_newcomer(self._group.engine, donors, self._name, {})
            with self._lock:
                self._dealer.load_state_dict(state["dealer"])
                self._seed, self._loads = state["seed"], state["loads"]
                self._view_number = state["view"]
                self._follow_views()
                self._drawn = self._first_turn = self._dealer.arrivals[self._group.rank].first

    def _answer(self, request: Message) -> Message:
        with self._lock:
            self._follow_views()
            own = {"seed": self._seed, "loads": self._loads, "view": self._view_number}
            return own | {"dealer": self._dealer.state_dict()}
