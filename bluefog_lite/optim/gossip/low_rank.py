"""Compressed gossip on the full graph, in the few directions in which the model is moving.

Most of the change of a weight matrix lies in a few directions, and it is there that disagreement
costs the most loss. With a basis B of r such directions, and the common reference R, a round is::

    qᵢ = Q((xᵢ − R) B)
    m = Q(mean(q))                                  All ranks get the same bits.
    xᵢ ← xᵢ + (m − qᵢ) Bᵀ;  R ← R + m Bᵀ
    B ← an orthonormal basis of m's columns         The next round takes the transposed matrices.

That is a step of power iteration in each round, as in PowerSGD (Vogels et al. 2019). But it acts on
the parameters, so it overlaps the whole pass, and needs only one mean. What lies outside the basis
stays in xᵢ − R, and grows until the basis turns toward it. Ranks can also differ in directions in
which their mean stands still, so a few of B's columns go through all coordinates in turn.

Q has 4 bits and is unbiased, so the ranks' mean is kept up to a tenth of m, which is zero at rest.
Vectors and narrow matrices are not projected. If the ranks' bases ever round differently, their R
come apart slightly, which the next hash of R shows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.compute.fixed_point import BLOCK
from bluefog_lite.compute.projection import Projection, bases_for, in_8_bits, projections_for
from bluefog_lite.compute.quantizer import Quantizer, add_to, difference
from bluefog_lite.compute.rotation import Rotation, row_bytes, words_of, words_of_each
from bluefog_lite.compute.scattered import Scattered, finite_part
from bluefog_lite.optim.gossip.common_reference import CommonMean, CommonReference
from bluefog_lite.optim.gossip.compressors import Quantized
from bluefog_lite.optim.gossip.round import GossipRound, Needs

_BITS = 4
_LARGEST_FRACTION = 0.5

Bases = dict[int, torch.Tensor]  # Those of each stack, by the index of its first tensor.


class LowRank(CommonReference):
    """The codec of "lowrank". A round sends `fraction` of the matrices' values."""

    needs: Needs = "full"

    def __init__(self, fraction: float) -> None:
        if not 0 < fraction <= _LARGEST_FRACTION:
            raise ValueError(
                f"lowrank's fraction must be above 0 and at most {_LARGEST_FRACTION}, "
                f"not {fraction}"
            )
        super().__init__(Quantized(Quantizer(_BITS)))
        self.fraction, self.bits = fraction, fraction * self.bits

    def describe(self) -> str:
        return f"lowrank:{self.fraction}"

    def bytes_for(self, tensors: Sequence[torch.Tensor]) -> float:
        projections, narrow = projections_for(tuple(x.shape for x in tensors), self.fraction, False)
        sizes = [x.rank * (x.rows + x.columns) / 2 for x in projections for _ in x.indices]
        sizes += [tensors[at].numel() for at in narrow]
        return sum(ceil(size / BLOCK) for size in sizes) * row_bytes(_BITS)

    @torch.no_grad()
    def rehearse(self, bucket: Bucket) -> Callable[[], object]:
        """Return a function that does a round's computing, but sends and changes nothing."""
        reference = words_of(bucket, only_finite=True)

        @torch.no_grad()
        def one_round() -> None:
            message = _Coefficients(self.fraction, bucket, reference, 0, {})
            message.apply(message.rows, reference)  # A mean that equals it moves nothing.

        return one_round

    def _is_common(self, bucket: Bucket, round: GossipRound) -> bool:
        return True

    def _new_mean(self, bucket: Bucket, round: GossipRound, state: dict[str, Any]) -> CommonMean:
        return _ProjectedMean(_BITS, self.period, self.shelf, bucket, round, state, self.fraction)


@dataclass
class _ProjectedMean(CommonMean):
    fraction: float

    def _mix(self) -> BucketMix:
        state, bucket, shelf = self.state, self.bucket, self.shelf
        kept, token, bases = state["reference"], state["token"], state.get("bases", {})
        own = _Coefficients(self.fraction, bucket, shelf.fetch(kept, bucket), token, bases)

        def apply(mean: torch.Tensor) -> None:
            reference = shelf.fetch(kept, bucket)
            state["bases"] = own.apply(mean, reference)
            self._end_round(token, reference, kept)

        average = own.rotation.average_without_errors
        return self._exchange(own.rows, token, average, apply, self.round.matrix.hierarchical)


class _Coefficients:
    """This rank's message in one round, which is q in the equations above."""

    def __init__(
        self, fraction: float, bucket: Bucket, reference: torch.Tensor, token: int, bases: Bases
    ) -> None:
        self._bucket, self._tensors, self._token = bucket, list(bucket.tensors), token
        shapes, self.rotation = tuple(x.shape for x in self._tensors), Rotation(token)
        self._projections, self._narrow = projections_for(shapes, fraction, token % 2 == 1)
        self._bases = [_bases_of(each, bases, reference.device) for each in self._projections]
        self._own = self._coefficients(words_of_each(reference, self._tensors))
        self.rows = self.rotation.encode(self._by_tensor(self._own), _BITS)

    def apply(self, mean_rows: torch.Tensor, reference: torch.Tensor) -> Bases:
        """Move the tensors and the reference, and return the bases of the next round."""
        own, means = self._own, list(map(torch.empty_like, self._own))
        self.rotation.decode(self.rows, self._by_tensor(own))
        self.rotation.decode(mean_rows, self._by_tensor(means))
        changes = [finite_part(mean - mine) for mean, mine in zip(means, own, strict=True)]
        means = list(map(finite_part, means))
        self._move(words_of_each(reference, self._tensors), changes, means)
        pairs = zip(self._projections, means, strict=False)
        return {x.indices[0]: bases_for(mean, self._token // 2) for x, mean in pairs}

    def _coefficients(self, words: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return x − R as a stack for each projection, and then as one for each narrow tensor."""
        stacks = []
        for projection, bases in zip(self._projections, self._bases, strict=True):
            stacks.append(bases.new_empty(projection.shape_of_coefficients))
            for at, basis, out in zip(projection.indices, bases, stacks[-1], strict=True):
                projection.project(difference(self._tensors[at], words[at]), basis, out)
        stacks += [difference(self._tensors[at], words[at])[None] for at in self._narrow]
        return list(map(finite_part, stacks))

    def _by_tensor(self, stacks: list[torch.Tensor]) -> Scattered:
        return self._bucket.like([each for stack in stacks for each in stack])

    def _move(
        self, words: list[torch.Tensor], changes: list[torch.Tensor], means: list[torch.Tensor]
    ) -> None:
        """Add the changes to x, and the means to R. Both have the form of `_coefficients`."""
        for number, projection in enumerate(self._projections):
            stacks = self._bases[number], changes[number], in_8_bits(means[number])
            for at, basis, change, mean in zip(projection.indices, *stacks, strict=True):
                projection.add_to(self._tensors[at], change, basis)
                add_to(words[at], projection.expand(mean, basis))
        for number, at in enumerate(self._narrow, len(self._projections)):
            x = self._tensors[at]
            x.add_(changes[number].view(x.shape).to(x.device))
            add_to(words[at], means[number][0])


def _bases_of(projection: Projection, known: Bases, device: torch.device) -> torch.Tensor:
    """Return the bases of a stack. One that has none yet starts from some coordinates."""
    kept = known.get(projection.indices[0])
    if kept is not None and kept.shape == projection.shape_of_bases:
        return kept.to(device, torch.float32)
    count, rank, length = projection.shape_of_bases
    return torch.eye(rank, length, dtype=torch.float32, device=device).repeat(count, 1, 1)
