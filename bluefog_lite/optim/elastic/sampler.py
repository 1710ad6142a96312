"""`ElasticSampler`, which shares a dataset among the ranks that are alive."""

import math
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from bluefog_lite.group.group import Group
from bluefog_lite.optim.elastic.admission import training_loop
from bluefog_lite.runtime.state import current, resolve
from bluefog_lite.topology.families import whole_number


class ElasticSampler(Sampler[list[int]]):
    """A batch sampler that shares each epoch among the live ranks, and follows their changes.

    Pass it to a `DataLoader` as ``batch_sampler=``. All ranks go through the same order of the
    samples, and each takes its own batch from the next stretch of it. So all have equally many
    batches in an epoch, whose last stretch is filled up from its beginning. Each pass over the
    loader finishes the current epoch.

    The state counts only the batches that a `DistributedOptimizer` has trained on, and not those
    that the loader has prefetched. It resumes in the middle of an epoch, on any number of ranks. A
    rank that joins late gets it without `register_state`.

    Args:
        data: The dataset, or its length.
        batch_size: The number of samples in each rank's batch.
        shuffle: Whether each epoch has its own random order.
        seed: The seed of those orders. The default is the job's `seed`.
        batches_per_step: How many batches a rank takes for each step, if gradients accumulate.
            An epoch is filled up to whole steps with random batches.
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
        self._group, self._loop = resolve(group), training_loop()
        # A position counts the samples of all epochs. These are the positions at which the
        # stretches of this pass have begun, followed by that of the next stretch.
        self._starts = [0]
        self._forgotten = 0  # How many stretches have been dropped from the front of that list.
        self._steps_before: int | None = None  # This is None until a pass has begun.
        self._end: float = 0  # The position at which that pass ends.
        self._order: tuple[int, Any] = (-1, None)
        if self._loop.is_elastic:
            number = sum(name.startswith("sampler ") for name in self._loop.registered)
            self._loop.register(f"sampler {number + 1}", self)

    @property
    def epoch(self) -> int:
        """The number of epochs that have been finished."""
        return self._untrained()[0] // self._length

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, which is the same on all ranks.

        Returns:
            A dict for `load_state_dict`.
        """
        return {"starts": self._untrained(), "seed": self._seed, "length": self._length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Let the next pass over the loader begin at a saved position.

        Args:
            state: The result of `state_dict`.

        Raises:
            ValueError: If the state is from a dataset of another length.
        """
        if state["length"] != self._length:
            raise ValueError(f"the state is for {state['length']} samples, not {self._length}")
        # A newcomer needs as many batches as the others have already prefetched.
        self._starts = list(state["starts"] if self._loop.is_alone else state["starts"][:1])
        self._seed, self._order = state["seed"], (-1, None)
        self._forgotten, self._steps_before = 0, None

    def __len__(self) -> int:
        if self._is_endless:
            raise TypeError("an endless sampler has no length")
        stretch = self.batch_size * len(self._group.live_view().ranks)
        return math.ceil(self._length / (stretch * self._batches_per_step)) * self._batches_per_step

    def __iter__(self) -> Iterator[list[int]]:
        length, size, rank = self._length, self.batch_size, self._group.rank
        if self._steps_before is not None:  # An earlier pass has ended, or was broken off.
            has_ended = self._starts[-1] == self._end
            self._starts = self._starts[-1:] if has_ended else self._untrained()[:1]
        starts, epoch = self._starts, self._starts[0] // length
        self._forgotten, self._steps_before = 0, self._loop.steps
        self._end = end = math.inf if self._is_endless else (epoch + 1) * length
        for start in starts[:-1]:  # The others have shared these stretches among themselves.
            yield self._random_batch(start)
        while starts[-1] < end:
            live = self._group.live_view().ranks
            first = starts[-1] + size * live.index(rank)
            starts.append(int(min(starts[-1] + size * len(live), end)))
            if self._loop.optimizers and (trained := self._trained()) > 0:
                del starts[:trained]
                self._forgotten += trained
            places = (divmod(each, length) for each in range(first, first + size))
            yield [self._sample(at if self._is_endless else epoch, place) for at, place in places]
        while (drawn := self._forgotten + len(starts) - 1) % self._batches_per_step:
            starts.append(starts[-1])  # The next pass must begin with a step.
            yield self._random_batch(starts[-1] + drawn)

    def _random_batch(self, seed: int) -> list[int]:
        generator = np.random.default_rng([self._seed, seed, self._group.rank])
        return list(map(int, generator.choice(self._length, self.batch_size)))

    def __getstate__(self) -> Any:
        raise TypeError("an ElasticSampler belongs to its rank: copy or save its state_dict()")

    def _sample(self, epoch: int, place: int) -> int:
        if self._shuffles and self._order[0] != epoch:
            self._order = (
                epoch,
                np.random.default_rng([self._seed, epoch]).permutation(self._length),
            )
        return int(self._order[1][place]) if self._shuffles else place

    def _trained(self) -> int:
        """Return how many of the stretches in `_starts` have been trained on."""
        if self._steps_before is None:
            return 0
        steps = self._loop.steps - self._steps_before
        taken = steps * self._batches_per_step - self._forgotten
        return min(taken, len(self._starts) - 1) if self._loop.optimizers else len(self._starts) - 1

    def _untrained(self) -> list[int]:
        return self._starts[self._trained() :]
