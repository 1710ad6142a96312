"""Weighted sums of buffers: by the C kernel, or by torch where that was not compiled.

Both add in the order of the inputs, in float32 or wider, and give the same bits.
"""

import math
from collections.abc import Sequence

import torch

from bluefog_lite.compute.buffer import as_tensor

try:
    from bluefog_lite.compute import _kernel

    NATIVE = True
except ImportError:
    NATIVE = False

# The kernel's number for each type. A complex number is two reals.
KERNEL_TYPES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.complex64: 0,
    torch.complex128: 1,
    torch.complex32: 3,
}
_KERNEL_BYTES = 4
BYPASS_CACHE_FROM = 8 << 20  # a result this large would only push its own inputs out of the cache
_SMALL_COPY = 256 << 10
_TORCH_PIECE = 16 << 20  # bounds the temporaries of the torch path

Factors = tuple[tuple[float, ...], float]  # a weight for each input, and a divisor


def headroom(terms: int) -> float:
    """A power of two that keeps a sum of this many terms from overflowing, and rounds nothing."""
    return 0.5 ** (terms - 1).bit_length()


def factors(weights: Sequence[float]) -> Factors:
    """How to apply these weights: a plain mean is summed first and divided once."""
    terms = len(weights)
    if all(math.isclose(weight * terms, 1.0, rel_tol=1e-15) for weight in weights):
        return (headroom(terms),) * terms, headroom(terms) * terms
    return tuple(weights), 1.0


def with_senders_weights(mine: Factors, position: int, theirs: Sequence[float]) -> Factors:
    """Each input's weight times its sender's. The rank's own input is at `position`."""
    if all(weight == 1 for weight in theirs):
        return mine
    sent = [*theirs[:position], 1.0, *theirs[position:]]
    return factors([a * b / mine[1] for a, b in zip(mine[0], sent, strict=True)])


class Mixer:
    """Mixes and copies, on as many threads as torch uses, but on `cores` at most."""

    def __init__(self, cores: int = 1) -> None:
        self._cores = cores

    def mix(
        self,
        out: memoryview,
        inputs: list[memoryview],
        factors: Factors,
        dtype: torch.dtype,
        bypass_cache: bool = False,
    ) -> None:
        """out = Σ weight · input / divisor. `out` may be an input. Integers take whole weights."""
        kernel_type = KERNEL_TYPES.get(dtype)
        if NATIVE and kernel_type is not None:
            threads = self.threads()
            _kernel.mix(out, inputs, factors[0], factors[1], kernel_type, threads, bypass_cache)
            return
        for start in range(0, len(out), _TORCH_PIECE):
            piece = slice(start, start + _TORCH_PIECE)
            mix_with_torch(out[piece], [view[piece] for view in inputs], factors, dtype)

    def copy(self, out: memoryview, source: memoryview) -> None:
        if len(out) < _SMALL_COPY:
            out[:] = source
        elif NATIVE:
            bypass_cache = len(out) >= BYPASS_CACHE_FROM
            _kernel.mix(out, [source], (1.0,), 1.0, _KERNEL_BYTES, self.threads(), bypass_cache)
        else:
            as_tensor(out, torch.uint8).copy_(as_tensor(source, torch.uint8))

    def threads(self) -> int:
        return 1 if self._cores == 1 else min(self._cores, torch.get_num_threads())


def mix_with_torch(
    out: memoryview, inputs: list[memoryview], factors: Factors, dtype: torch.dtype
) -> None:
    weights, divisor = factors
    dtype = dtype.to_real()
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    total = None
    for view, weight in zip(inputs, weights, strict=True):
        term = as_tensor(view, dtype).to(wide, copy=True)
        if weight != 1:
            term *= weight if dtype.is_floating_point else int(weight)
        total = term if total is None else total.add_(term)
    assert total is not None
    as_tensor(out, dtype).copy_(total if divisor == 1 else total.div_(divisor))


_CHOOSE_FROM = 256 << 10
_PERIOD = 256  # peers count alike, so their trials fall together
_TRIAL = 4  # the first two calls only move the buffers into the cache or out of it


class CacheBypassTuner:
    def __init__(self) -> None:
        self._bypass = False
        self._calls = 0
        self._best = [float("inf")] * 2  # seconds a byte: just before the trial, and at its end

    def bypass_cache(self, nbytes: int) -> bool:
        if _CHOOSE_FROM <= nbytes < BYPASS_CACHE_FROM:
            return self._bypass != (self._calls >= _PERIOD - _TRIAL)
        return nbytes >= BYPASS_CACHE_FROM

    def record(self, nbytes: int, seconds: float) -> None:
        if not _CHOOSE_FROM <= nbytes < BYPASS_CACHE_FROM:
            return
        self._calls += 1
        left = _PERIOD - self._calls
        if left < 2 or _TRIAL <= left < _TRIAL + 8:
            self._best[left < 2] = min(self._best[left < 2], seconds / nbytes)
        if left == 0:
            usual, tried = self._best
            self._bypass ^= tried < 0.9 * usual
            self._calls, self._best = 0, [float("inf")] * 2
