"""The loops of rotate.h in torch, for a device without kernels. Each row is a block."""

import torch

from bluefog_lite.compute.fixed_point import BLOCK
from bluefog_lite.compute.scattered import finite_part

# The distance between two levels over the sum of a block's magnitudes, for each number of bits.
# These give the least squared error for Gaussian values.
SPACINGS = {1: 2.0 / BLOCK, 2: 1.248 / BLOCK, 4: 0.42 / BLOCK, 8: 0.0386 / BLOCK}

_GROUP = 16
_ALL_GROUPS, _NOT_A_NUMBER, _WORD = 0xFFFF, 0x7FC00000, 0xFFFFFFFF
_SMALLEST_UNIT = 2.0**-120


def bits_of(rows: torch.Tensor) -> int:
    return rows.shape[-1] // 32


def encode(values: torch.Tensor, seed: int, has_feedback: bool, out: torch.Tensor) -> None:
    is_used = values.view(len(values), _GROUP, _GROUP).ne(0).any(2) | has_feedback
    rotated = _hadamard(values / BLOCK * _signs(seed, values))
    _write_rows(rotated, is_used, has_feedback, out)


def average(
    given: torch.Tensor, divisor: float, seed: int, errors: torch.Tensor | None, out: torch.Tensor
) -> None:
    values = out.new_zeros(len(out), BLOCK, dtype=torch.float32)
    is_used = out.new_zeros(len(out), _GROUP, dtype=torch.bool)
    if errors is not None:
        signs = _signs(seed, errors)
        values = _hadamard(errors / BLOCK * signs)
    for rows in given:
        levels, steps, uses = _read_rows(rows)
        # A GPU would multiply by the reciprocal of a Python number, which rounds differently.
        values += levels * (steps / torch.full_like(steps, divisor))
        is_used |= uses
    _write_rows(values, is_used, errors is not None, out)
    if errors is not None:
        levels, steps, _ = _read_rows(out)
        errors.copy_(_hadamard(finite_part(values - levels * steps)) * signs)


def decode(rows: torch.Tensor, seed: int) -> torch.Tensor:
    levels, steps, is_used = _read_rows(rows)
    values = _hadamard(levels) * steps * _signs(seed, levels)
    return values.where(is_used.repeat_interleave(_GROUP, 1), 0.0)


def _signs(seed: int, like: torch.Tensor) -> torch.Tensor:
    """Return ±1 for each value. One hash gives the signs of the values l, l + 32 and so on."""
    hashes = (torch.arange(32 * len(like), device=like.device) + seed) & _WORD
    hashes = (hashes ^ hashes >> 16) * 0x21F0AAAD & _WORD
    hashes = (hashes ^ hashes >> 15) * 0x735A2D97 & _WORD
    flags = (hashes >> 24).byte().view(-1, 1, 32) >> (7 - _count_to(8, 1, like))[:, None] & 1
    return 1 - 2 * flags.view(like.shape).float()


def _hadamard(values: torch.Tensor) -> torch.Tensor:
    for _ in range(8):
        even, odd = values[:, 0::2], values[:, 1::2]
        values = torch.cat([even + odd, even - odd], 1)
    return values


def _sum_by_halves(terms: torch.Tensor) -> torch.Tensor:
    while terms.shape[1] > 1:
        terms = torch.add(*terms.chunk(2, 1))
    return terms


def _write_rows(
    values: torch.Tensor, is_used: torch.Tensor, shrinks: bool, out: torch.Tensor
) -> None:
    bits = bits_of(out)
    half, units = 1 << (bits - 1), _sum_by_halves(values.abs()) * SPACINGS[bits]
    scaled = values * units.reciprocal().masked_fill_(units < _SMALLEST_UNIT, 0)
    codes = (scaled + half).nan_to_num_(0).clamp_(0, 2 * half - 1).byte()
    levels = codes.float() - (half - 0.5)
    product = _sum_by_halves(scaled * levels)
    square = _sum_by_halves((levels if shrinks else scaled).square())
    steps = units * (product / square if shrinks else square / product)
    steps.masked_fill_(units < _SMALLEST_UNIT, 0)
    rounded = (steps.view(torch.int32) + 0x8000 & ~_ALL_GROUPS).where(
        steps.isfinite(), _NOT_A_NUMBER
    )
    groups = (is_used.int() << _count_to(_GROUP, 1, out)).sum(1, keepdim=True, dtype=torch.int32)
    out[:, :4] = (rounded | groups).view(torch.uint8)
    shifted = codes.view(len(out), 8 // bits, 32 * bits) << _count_to(8, bits, out)[:, None]
    out[:, 4:] = shifted.sum(1, dtype=torch.uint8)


def _read_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the levels, the step and the groups in use of each row."""
    bits, headers = bits_of(rows), rows[:, :4].contiguous().view(torch.int32)
    codes = rows[:, None, 4:] >> _count_to(8, bits, rows)[:, None] & (1 << bits) - 1
    levels = codes.reshape(len(rows), BLOCK).float() - (2 ** (bits - 1) - 0.5)
    is_used = (headers >> _count_to(_GROUP, 1, rows) & 1).bool()
    return levels, (headers & ~_ALL_GROUPS).view(torch.float32), is_used


def _count_to(stop: int, step: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(0, stop, step, dtype=torch.uint8, device=like.device)
