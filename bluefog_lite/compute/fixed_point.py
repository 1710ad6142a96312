"""Keeps float32 values in 16 bits each, as whole multiples of a unit that a block shares.

The unit of a block of 256 values is the power of two that gives its largest magnitude 15 bits.
Typical weights keep about five more bits than in bfloat16, whose rounding error would hide the
small updates of a fine-tuning run.

The unit takes no extra memory: its 8 exponent bits replace the lowest bit of the block's first 8
words. The words are therefore padded to a multiple of 8. The kernels for C and CUDA give the same
bits, except that they do not know the words that stand for NaN.
"""

import torch

BLOCK = 256
CHUNK = 1024 * BLOCK  # To convert this many values at a time takes little memory.
_UNIT_BITS = 8
_LARGEST = 32766  # The two words below its negative stand for NaN.


def stored_length(length: int, dtype: torch.dtype) -> int:
    """Return how many items of a dtype hold this number of values."""
    return length + -length % _UNIT_BITS if dtype == torch.int16 else length


def narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return flat float32 values as words if the dtype is int16, and otherwise as they are."""
    if dtype != torch.int16:
        return values
    blocks = _in_blocks(values)
    finite = blocks.nan_to_num(0.0, 0.0, 0.0)
    exponents = ((finite.abs().amax(1, keepdim=True).view(torch.int32) >> 23) - 14).clamp_(min=1)
    finite.mul_(_power_of_two(254 - exponents)).round_().clamp_(-_LARGEST, _LARGEST)
    words = finite.masked_fill_(~blocks.isfinite(), -_LARGEST - 2).short()
    words[:, :_UNIT_BITS] = words[:, :_UNIT_BITS] & -2 | exponents >> _shifts(words) & 1
    return words.view(-1)[: stored_length(len(values), dtype)]


def widened(stored: torch.Tensor, length: int) -> torch.Tensor:
    """Return the first `length` values that a result of `narrowed` stands for."""
    if stored.dtype != torch.int16:
        return stored[:length]
    words = _in_blocks(stored)
    exponents = ((words[:, :_UNIT_BITS] & 1) << _shifts(words)).sum(1, True, dtype=torch.int32)
    values = words.float().mul_(_power_of_two(exponents))
    return values.masked_fill_(words < -_LARGEST, torch.nan).view(-1)[:length]


def is_finite(stored: torch.Tensor) -> bool:
    """Return whether a result of `narrowed` stands for finite values only."""
    if stored.dtype != torch.int16:
        return bool(stored.sum().isfinite())
    return not len(stored) or bool(stored.min() >= -_LARGEST)


def _in_blocks(flat: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _power_of_two(biased_exponents: torch.Tensor) -> torch.Tensor:
    return (biased_exponents << 23).view(torch.float32)


def _shifts(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(_UNIT_BITS, dtype=torch.int32, device=like.device)
