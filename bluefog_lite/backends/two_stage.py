"""The route of a mean of compressed messages, which cannot be added up along the way.

A message is a matrix. In the first stage, each rank sends one slice of its rows to each *owner*,
which decodes, averages and encodes them. In the second, each owner sends its result to all. Every
rank gets the same bytes, and sends less than two messages' worth, however many ranks there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from bluefog_lite.group.view import View


class TwoStageMean(NamedTuple):
    """One rank's part of a mean.

    Attributes:
        rows: This rank's message, which must not change.
        width: The length of a row of the result.
        average: Takes a stack of slices, the rows to write, the divisor of the sum, and the number
            of the first row. It runs on any thread, and again if a rank is lost.
        token: If given, a number that all ranks compare. If any differs, they may also have other
            widths, and the result is None on all. It travels with the first stage.
        hierarchical: Whether each machine first takes its own mean, so that only one message's
            worth leaves it in each stage.
    """

    description: str
    rows: torch.Tensor
    width: int
    average: Callable[[torch.Tensor, torch.Tensor, float, int], None]
    token: int | None = None
    hierarchical: bool = False


@dataclass
class Stage:
    """The rows for each peer, the place for each peer's rows, and what to do once they are here."""

    sends: dict[int, torch.Tensor] = field(default_factory=dict)
    receives: dict[int, torch.Tensor] = field(default_factory=dict)
    then: Callable[[], None] | None = None


class Route:
    """One rank's stages, which leave the mean in `result`. `empty` allocates rows by a shape."""

    def __init__(
        self, mean: TwoStageMean, rank: int, view: View, empty: Callable[..., torch.Tensor]
    ) -> None:
        self._mean, self._rank, self._empty = mean, rank, empty
        self.result = result = empty(len(mean.rows), mean.width)
        if not mean.hierarchical:
            self.stages = self._both_stages(mean.rows, view.job_ranks, result, 0)
            return
        owners = view.local[: min(map(len, view.machines))]
        span = _slices(result, owners).get(rank, slice(0, 0))
        of_machine, between = empty(span.stop - span.start, mean.width), [Stage(), Stage()]
        if rank in owners:
            peers = [ranks[owners.index(rank)] for ranks in view.machines]
            between = self._both_stages(of_machine, peers, result[span], span.start)
        divisor = len(view.job_ranks) / len(view.machines)  # A larger machine counts for more.
        first = self._scatter(mean.rows, view.local, owners, of_machine, divisor, 0)
        self.stages = [first, *between, self._gather(result, view.local, owners)]
        if mean.token is not None:  # Every rank must hear from all others.
            nothing = {peer: result[:0] for peer in view.job_ranks if peer != rank}
            self.stages.insert(0, Stage(nothing, nothing))

    def _both_stages(
        self, rows: torch.Tensor, ranks: Sequence[int], out: torch.Tensor, first: int
    ) -> list[Stage]:
        own = out[_slices(out, ranks)[self._rank]]
        scatter = self._scatter(rows, ranks, ranks, own, len(ranks), first)
        return [scatter, self._gather(out, ranks, ranks)]

    def _scatter(
        self,
        rows: torch.Tensor,
        ranks: Sequence[int],
        owners: Sequence[int],
        out: torch.Tensor,
        divisor: float,
        first: int,
    ) -> Stage:
        rank, average, slices = self._rank, self._mean.average, _slices(rows, owners)
        sends = {owner: rows[span] for owner, span in slices.items()}
        if rank not in owners:
            return Stage(sends)
        given = self._empty(len(ranks), len(out), rows.shape[1])
        receives = dict(zip(ranks, given, strict=True))
        own, place = sends.pop(rank), receives.pop(rank)

        def average_the_slice() -> None:
            place.copy_(own)
            average(given, out, divisor, first + slices[rank].start)

        return Stage(self._staggered(sends), receives, average_the_slice)

    def _gather(self, out: torch.Tensor, ranks: Sequence[int], owners: Sequence[int]) -> Stage:
        receives = {owner: out[span] for owner, span in _slices(out, owners).items()}
        if (own := receives.pop(self._rank, None)) is None:
            return Stage({}, receives)
        return Stage(self._staggered({peer: own for peer in ranks if peer != self._rank}), receives)

    def _staggered(self, sends: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Begin with the next rank. If all began with the same one, its link would hold them up."""
        return dict(sorted(sends.items(), key=lambda each: (each[0] < self._rank, each[0])))


def _slices(rows: torch.Tensor, owners: Sequence[int]) -> dict[int, slice]:
    cuts = [len(rows) * index // len(owners) for index in range(len(owners) + 1)]
    return dict(zip(owners, map(slice, cuts, cuts[1:]), strict=True))
