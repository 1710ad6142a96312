"""Estimates the distance from a rank to its neighbors, from how far mixing moves a few values.

A round moves x by (1 − w)(m − x), where w is the rank's own weight and m is the weighted mean of
its neighbors. So the estimate needs no communication, and costs two tiny copies in each round.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch

from bluefog_lite.compute.gpu import Readback
from bluefog_lite.group.view import View
from bluefog_lite.optim.gossip.round import MixingMatrix

_RUNS, _RUN_LENGTH = 16, 32  # The sample consists of this many runs of consecutive values.
_ROUNDS_KEPT = 4  # In some rounds of a schedule, a rank has no neighbor.


class DistanceMeter:
    """Samples one list of tensors, such as a model or a fragment, before and after each mix."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._ids: list[int] = []
        self._sampled: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._runs: list[torch.Tensor] = []
        self._length = 0
        self._rounds: deque[tuple[Readback, Callable[[], float]]] = deque(maxlen=_ROUNDS_KEPT)

    def measure(
        self,
        tensors: Sequence[torch.Tensor],
        matrix: MixingMatrix,
        round: int,
        view: View,
        finish: Callable[[], None],
    ) -> None:
        """Call `finish`, which mixes the tensors."""
        if (ids := list(map(id, tensors))) != self._ids:
            self._ids = ids
            self._choose_runs(tensors)
        before = self._sample(tensors)
        finish()
        weight = partial(share_of_others, matrix, round, self._rank, view)
        self._rounds.append((Readback(self._sample(tensors).sub_(before)), weight))

    def squared_distance(self) -> float:
        """Return the estimate from the latest round with a neighbor, or 0 before the first.

        A round that a GPU has not finished yet is left out, so that a log never waits for it.
        """
        for change, weight_of_others in reversed(self._rounds):
            if change.is_ready() and (weight := weight_of_others()) > 1e-9 and len(change.get()):
                return float(change.get().abs().double().square().mean()) * self._length / weight**2
        return 0.0

    def _sample(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        if self._addresses != list(map(torch.Tensor.data_ptr, self._sampled)):
            self._choose_runs(tensors)
        return torch.cat(self._runs) if self._runs else torch.empty(0, device="cpu")

    def _choose_runs(self, tensors: Sequence[torch.Tensor]) -> None:
        """Spread the runs evenly over the values on one device. A tiny model is taken whole."""
        self._length = sum(each.numel() for each in tensors)
        usable = [x.detach() for x in tensors if x.numel() and x.device == tensors[0].device]
        starts = list(itertools.accumulate((each.numel() for each in usable), initial=0))
        places = [(index, 0, each.numel()) for index, each in enumerate(usable)]
        if starts[-1] > _RUNS * _RUN_LENGTH:
            offsets = [starts[-1] * (2 * run + 1) // (2 * _RUNS) for run in range(_RUNS)]
            indices = (bisect.bisect(starts, offset) - 1 for offset in offsets)
            places = [
                (i, at - starts[i], _RUN_LENGTH) for i, at in zip(indices, offsets, strict=True)
            ]
        self._runs = [
            usable[i].as_strided(
                [min(length, usable[i].numel() - at)], [1], usable[i].storage_offset() + at
            )
            for i, at, length in places
        ]
        sampled = {usable[index].data_ptr() for index, *_ in places}
        self._sampled = [each for each in tensors if each.data_ptr() in sampled]
        self._addresses = list(map(torch.Tensor.data_ptr, self._sampled))


def share_of_others(matrix: MixingMatrix, round: int, rank: int, view: View) -> float:
    """Return 1 − w, the weight that a rank gives to all other ranks in a round."""
    if matrix.topology is None:
        return 1 - 1 / len(view.ranks)
    node, nodes, sharing = rank, view.ranks, 1
    if matrix.hierarchical:
        node, nodes, sharing = view.machine, view.machine_numbers, len(view.local)
    schedule = matrix.topology.over(nodes).schedule
    return 1 - schedule[round % len(schedule)].weights(node)[0] / sharing


def total_distance(meters: Sequence[DistanceMeter]) -> float:
    return math.sqrt(sum(each.squared_distance() for each in meters))
