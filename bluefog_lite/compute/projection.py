"""Projects matrices on a few directions, with results that are the same on all machines.

A tensor counts as a matrix with its first dimension as rows. A *basis* has a row for each of its
directions, as do the *coefficients* of a matrix. Matrices of one shape are worked on as one stack.
"""

from collections import defaultdict
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

_LARGEST_RANK = 1024  # A sum of this many products of two 8-bit numbers is exact in float32.
_DIRECTIONS_PER_SWEEPING = 8
_NUDGE, _RIDGE = 0.01, 1e-8
_ZERO_IN_A_BASIS = 2.0**-16  # The rounding errors of a column of zeros must round to zero.
_EXPONENT = 0x7F800000


class Projection(NamedTuple):
    """How a round projects the tensors with these indices.

    Attributes:
        is_on_rows: Whether a direction has a value for each row, and not for each column.
    """

    indices: tuple[int, ...]
    rank: int
    rows: int
    columns: int
    is_on_rows: bool

    @property
    def shape_of_bases(self) -> tuple[int, int, int]:
        return len(self.indices), self.rank, self.rows if self.is_on_rows else self.columns

    @property
    def shape_of_coefficients(self) -> tuple[int, int, int]:
        return len(self.indices), self.rank, self.columns if self.is_on_rows else self.rows

    # With `out` or in place, a product ignores the autocast block of a training pass.

    def project(self, flat: torch.Tensor, basis: torch.Tensor, out: torch.Tensor) -> None:
        matrix = flat.view(self.rows, self.columns)
        torch.mm(basis, matrix if self.is_on_rows else matrix.T, out=out)

    def expand(self, coefficients: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
        """Return the flat matrix that has these coefficients."""
        out = basis.new_empty(self.rows, self.columns)
        return torch.mm(*self._factors(coefficients, basis), out=out).view(-1)

    def add_to(self, x: torch.Tensor, coefficients: torch.Tensor, basis: torch.Tensor) -> None:
        if (x.dtype, x.device) == (basis.dtype, basis.device) and x.is_contiguous():
            x.view(self.rows, self.columns).addmm_(*self._factors(coefficients, basis))
        else:
            x.add_(self.expand(coefficients, basis).view(x.shape).to(x.device))

    def _factors(
        self, coefficients: torch.Tensor, basis: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return (basis.T, coefficients) if self.is_on_rows else (coefficients.T, basis)


@lru_cache(maxsize=1024)
def projections_for(
    shapes: tuple[torch.Size, ...], fraction: float, is_odd: bool
) -> tuple[list[Projection], list[int]]:
    """Return the projections of a round, and the indices of the tensors that are too narrow.

    All matrices get the rank with which they have `fraction` as many coefficients as values. Their
    sides alternate, and are chosen so that odd and even rounds have about equally many.
    """
    sides = [(shape[0], prod(shape[1:])) if shape else (1, 1) for shape in shapes]
    matrices = [(m, n) for m, n in sides if min(m, n) > 1]
    values_per_rank = sum(m + n for m, n in matrices) / 2
    rank = round(fraction * sum(m * n for m, n in matrices) / max(values_per_rank, 1))
    rank = min(max(rank, 2), _LARGEST_RANK)
    stacks, narrow = defaultdict(list), []
    surplus = 0  # That of an even round over an odd one.
    for index in sorted(range(len(sides)), key=lambda at: -abs(sides[at][0] - sides[at][1])):
        rows, columns = sides[index]
        if 2 * rank > min(rows, columns):
            narrow.append(index)
            continue
        is_on_rows = surplus * (columns - rows) < 0
        surplus += columns - rows if is_on_rows else rows - columns
        stacks[rows, columns, is_on_rows != is_odd].append(index)
    return [Projection(tuple(indices), rank, *key) for key, indices in stacks.items()], narrow


def bases_for(coefficients: torch.Tensor, turn: int) -> torch.Tensor:
    """Return orthonormal bases for the span of each matrix of a stack, rounded to 8 bits.

    The last few directions are coordinates instead, which sweep through all as `turn` grows.

    Machines round differently, but so little in float64 that the 8 bits almost always agree.
    """
    _, rank, length = coefficients.shape
    sweeping = max(rank // _DIRECTIONS_PER_SWEEPING, 1)
    directions = torch.nn.functional.normalize(coefficients.double(), dim=2, eps=1e-300)
    directions[:, rank - sweeping :] = 0
    # A nudge toward one coordinate makes a direction of a row that is zero, or equal to another.
    nudges = torch.eye(rank, length, dtype=torch.float64, device=directions.device)
    directions.add_(nudges.roll(turn * sweeping % length, 1), alpha=_NUDGE)
    # Unlike Householder's, this QR takes few launches. The ridge keeps it from failing.
    gram = torch.baddbmm(nudges[:, :rank], directions, directions.mT, beta=_RIDGE)
    triangles, _ = torch.linalg.cholesky_ex(gram)
    identity = nudges[:, :rank].expand_as(gram)
    inverses = torch.linalg.solve_triangular(triangles, identity, upper=False)
    return in_8_bits(inverses @ directions, _ZERO_IN_A_BASIS).bfloat16()


def in_8_bits(stack: torch.Tensor, least: float = 2.0**-60) -> torch.Tensor:
    """Round each column to at most 128 times a power of two. None counts as smaller than `least`.

    `Projection.expand` of two such factors is exact, whatever the order of the sums, also in TF32.
    """
    largest = stack.abs().amax(1, keepdim=True).float().clamp_(min=least)
    units = (largest.view(torch.int32) & _EXPONENT).view(torch.float32) / 64
    return (stack / units).round_().mul_(units)
