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
Vectors and narrow matrices are not projected.
"""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.compute.quantizer import Quantizer, add_to, difference
from bluefog_lite.compute.rotation import Rotation, words_of_each
from bluefog_lite.compute.scattered import finite_part
from bluefog_lite.optim.gossip.common_reference import CommonMean, CommonReference
from bluefog_lite.optim.gossip.compressors import Quantized
from bluefog_lite.optim.gossip.round import GossipRound, Needs

_BITS = 4
_LARGEST_FRACTION = 0.5
_LARGEST_RANK = 1024  # A sum of this many products of two 8-bit numbers is exact in float32.
_COLUMNS_PER_SWEEPING = 8
_NUDGE = 0.01
_ZERO_IN_A_BASIS = 2.0**-16  # The rounding errors of a column of zeros must round to zero.


class LowRank(CommonReference):
    """The codec of "lowrank". A round sends `fraction` of the matrices' values."""

    needs: Needs = "full"

    def __init__(self, fraction: float, offloads: bool = False) -> None:
        if not 0 < fraction <= _LARGEST_FRACTION:
            raise ValueError(
                f"lowrank's fraction must be above 0 and at most {_LARGEST_FRACTION}, "
                f"not {fraction}"
            )
        super().__init__(Quantized(Quantizer(_BITS)), offloads)
        self.fraction, self.bits = fraction, fraction * self.bits

    def describe(self) -> str:
        return f"lowrank:{self.fraction}"

    def _is_common(self, bucket: Bucket, round: GossipRound) -> bool:
        return True

    def _new_mean(self, *fields: Any) -> CommonMean:
        return _ProjectedMean(self.fraction, *fields)


class _Projection(NamedTuple):
    """How a round projects one tensor, which is seen as a matrix with its first dimension as rows.

    Attributes:
        is_on_rows: Whether a direction of the basis has a value for each row, and not each column.
    """

    rank: int
    rows: int
    columns: int
    is_on_rows: bool

    @property
    def basis_shape(self) -> tuple[int, int]:
        return self.rank, self.rows if self.is_on_rows else self.columns

    def project(self, flat: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
        """Return a row of coefficients for each of the directions, which are the basis's rows."""
        matrix = flat.view(self.rows, self.columns)
        return _product(basis, matrix if self.is_on_rows else matrix.T)

    def expand(self, coefficients: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
        """Undo `project` as far as possible, and return a flat tensor."""
        left, right = (basis, coefficients) if self.is_on_rows else (coefficients, basis)
        return _product(left.T, right).view(-1)


@lru_cache(maxsize=1024)
def _projections(
    shapes: tuple[torch.Size, ...], fraction: float, is_odd: bool
) -> list[_Projection | None]:
    """Give all matrices one rank, and sides that balance the bytes of odd and even rounds."""
    sides = [(shape[0], prod(shape[1:])) if shape else (1, 1) for shape in shapes]
    matrices = [(m, n) for m, n in sides if min(m, n) > 1]
    values_per_rank = sum(m + n for m, n in matrices) / 2
    rank = round(fraction * sum(m * n for m, n in matrices) / max(values_per_rank, 1))
    rank = min(max(rank, 2), _LARGEST_RANK)
    projections: list[_Projection | None] = [None] * len(shapes)
    surplus = 0  # That of an even round over an odd one, for each rank.
    for index in sorted(range(len(sides)), key=lambda at: -abs(sides[at][0] - sides[at][1])):
        rows, columns = sides[index]
        if 2 * rank <= min(rows, columns):
            is_on_rows = surplus * (columns - rows) < 0
            surplus += columns - rows if is_on_rows else rows - columns
            projections[index] = _Projection(rank, rows, columns, is_on_rows != is_odd)
    return projections


class _ProjectedMean(CommonMean):
    def __init__(self, fraction: float, *fields: Any) -> None:
        super().__init__(*fields)
        self._fraction = fraction

    def _mix(self) -> BucketMix:
        bucket, kept, token = self.bucket, self.state["reference"], self.state["token"]
        tensors, rotation = list(bucket.tensors), Rotation(token)
        shapes = tuple(x.shape for x in tensors)
        projections = _projections(shapes, self._fraction, token % 2 == 1)
        reference = self.shelf.fetch(kept, bucket)
        bases, own = self._bases(projections, reference.device), []
        for index, words in enumerate(words_of_each(reference, tensors)):
            values = difference(tensors[index], words)
            if projection := projections[index]:
                values = projection.project(values, bases[index])
            own.append(values.nan_to_num_(0.0, 0.0, 0.0))
        rows = rotation.encode(bucket.like(own), self.bits)

        def average(given: torch.Tensor, out: torch.Tensor, divisor: float, *at: int) -> None:
            rotation.average(given, out, divisor, at[0])

        def apply(mean_rows: torch.Tensor) -> None:
            reference, next_bases = self.shelf.fetch(kept, bucket), {}
            means = list(map(torch.empty_like, own))
            rotation.decode(rows, bucket.like(own))
            rotation.decode(mean_rows, bucket.like(means))
            for index, words in enumerate(words_of_each(reference, tensors)):
                x, mean = tensors[index], finite_part(means[index])
                change = finite_part(mean - own[index])
                if projection := projections[index]:
                    next_bases[index] = _basis_for(mean, token // 2)
                    change = projection.expand(change, bases[index])
                    mean = projection.expand(_in_8_bits(mean), bases[index])
                x.add_(change.view(x.shape).to(x.device))
                add_to(words, mean)
            self.state["bases"] = next_bases
            self._end_round(token, reference, kept)

        return self._exchange(rows, token, average, apply, self.round.matrix.hierarchical)

    def _bases(
        self, projections: list[_Projection | None], device: torch.device
    ) -> dict[int, torch.Tensor]:
        """Return the basis of each matrix. One that has none yet starts from some coordinates."""
        kept, bases = self.state.get("bases", {}), {}
        for index, projection in enumerate(projections):
            if projection is not None:
                basis, shape = kept.get(index), projection.basis_shape
                if basis is None or basis.shape != shape:
                    basis = torch.eye(*shape, dtype=torch.float32, device=device)
                bases[index] = basis.to(device, torch.float32)
        return bases


def _basis_for(coefficients: torch.Tensor, sweeps: int) -> torch.Tensor:
    """Return orthonormal rows that span those of the coefficients, but for the sweeping ones.

    Machines round differently, but so little in float64 that the 8 bits almost always agree. If
    they do not, the ranks' R come apart, which the next hash of R shows.
    """
    rank, length = coefficients.shape
    sweeping = max(rank // _COLUMNS_PER_SWEEPING, 1)
    directions = torch.nn.functional.normalize(coefficients.double(), eps=1e-300)
    directions[rank - sweeping :] = 0
    # A nudge toward one coordinate makes a direction of a row that is zero, or equal to another.
    nudges = torch.eye(rank, length, dtype=torch.float64, device=directions.device)
    directions.add_(nudges.roll(sweeps * sweeping % length, 1), alpha=_NUDGE)
    orthonormal, triangle = torch.linalg.qr(directions.T)
    orthonormal = orthonormal.where(triangle.diagonal() >= 0, -orthonormal)
    return _in_8_bits(orthonormal.T, _ZERO_IN_A_BASIS).bfloat16().contiguous()


def _in_8_bits(rows: torch.Tensor, least: float = 2.0**-60) -> torch.Tensor:
    """Round each column to whole multiples of a power of two, with at most 128 of them.

    The product of two such matrices is exact, whatever the order of the sums, and also in TF32. So
    all ranks keep the same R, though their machines differ. No column counts as below `least`.
    """
    largest = rows.abs().amax(0).float().clamp_(min=least)
    units = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 64
    return (rows / units).round_().mul_(units)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply in float32. With `out`, the autocast block of a training pass has no effect."""
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))
