"""Computes weighted sums of buffers on the CPU.

Every average over neighbors ends in such a sum. The C kernel computes it, or torch does if the
kernel was not compiled or lacks the type. Both add the inputs in the given order, floating-point
values in float32 or wider, so both give exactly the same result.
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

# The values of `enum dtype` in kernel.h. The kernel treats a complex number as two real ones.
KERNEL_TYPES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.complex64: 0,
    torch.complex128: 1,
    torch.complex32: 3,
}
_KERNEL_RAW_BYTES = 4
BYPASS_CACHE_FROM = 8 << 20  # A result this large would only push its inputs out of the cache.
_MIN_TUNED_BYTES = 256 << 10
_SMALL_COPY_BYTES = 256 << 10
_TORCH_PIECE_BYTES = 16 << 20  # This limits the temporary tensors of `mix_with_torch`.

Factors = tuple[tuple[float, ...], float]  # A weight for each input, and a divisor for the sum.


def headroom(terms: int) -> float:
    """Return a factor for each of `terms` values that keeps their sum from overflowing.

    The factor is a power of two, so multiplying by it causes no rounding.
    """
    return 0.5 ** (terms - 1).bit_length()


def factors(weights: Sequence[float]) -> Factors:
    """Return the weights and the divisor with which the kernel should apply `weights`.

    A weight such as 1/3 is not exact in floating point. So if the weights form a plain mean, the
    inputs are summed first, and the sum is divided once.
    """
    terms = len(weights)
    if all(math.isclose(weight * terms, 1.0, rel_tol=1e-15) for weight in weights):
        return (headroom(terms),) * terms, headroom(terms) * terms
    return tuple(weights), 1.0


def with_senders_weights(own: Factors, position: int, senders: Sequence[float]) -> Factors:
    """Return the factors `own`, with each weight multiplied by the weight that its sender chose.

    `senders` has one weight for each received input. This rank's own input has no sender, and
    stands at the index `position` among the inputs.
    """
    if all(weight == 1 for weight in senders):
        return own
    weights, divisor = own
    scales = [*senders[:position], 1.0, *senders[position:]]
    return factors([w * scale / divisor for w, scale in zip(weights, scales, strict=True)])


def minus_identity(row: Factors, position: int) -> list[float]:
    """Turn a rank's row of W, whose diagonal entry is at `position`, into its row of W − I."""
    numerators, divisor = row
    weights = [each / divisor for each in numerators]
    weights[position] -= 1
    return weights


class Mixer:
    """Mixes and copies buffers, on as many threads as torch uses but at most `cores`."""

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
        """Compute `out = sum(weight * input) / divisor`, where `out` may be one of the inputs.

        All buffers are equally long. For an integer dtype the weights must be whole. `bypass_cache`
        writes the result straight to memory, past the CPU's cache.
        """
        kernel_type = KERNEL_TYPES.get(dtype)
        if NATIVE and kernel_type is not None:
            threads = self.threads()
            _kernel.mix(out, inputs, factors[0], factors[1], kernel_type, threads, bypass_cache)
            return
        for start in range(0, len(out), _TORCH_PIECE_BYTES):
            piece = slice(start, start + _TORCH_PIECE_BYTES)
            mix_with_torch(out[piece], [view[piece] for view in inputs], factors, dtype)

    def copy(self, out: memoryview, source: memoryview) -> None:
        """Copy `source` to `out` in the fastest way for their size."""
        if len(out) < _SMALL_COPY_BYTES:
            out[:] = source
        elif NATIVE:
            bypass_cache = len(out) >= BYPASS_CACHE_FROM
            _kernel.mix(out, [source], (1.0,), 1.0, _KERNEL_RAW_BYTES, self.threads(), bypass_cache)
        else:
            as_tensor(out, torch.uint8).copy_(as_tensor(source, torch.uint8))

    def threads(self) -> int:
        """Return how many threads the kernel may use."""
        return 1 if self._cores == 1 else min(self._cores, torch.get_num_threads())


def mix_with_torch(
    out: memoryview, inputs: list[memoryview], factors: Factors, dtype: torch.dtype
) -> None:
    """Do what `Mixer.mix` does, with torch operations instead of the C kernel."""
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


class CacheBypassTuner:
    """Measures whether results that peers read next are best written past the cache.

    If the reader's core shares a cache with the writer's, writing through the cache is about twice
    as fast. Across sockets or chiplets it is about twice as slow, because every cache line must be
    taken back from the other side. The system may move a rank to another core at any time. So each
    period of calls ends with a short trial of the other method, which is adopted if it is at least
    10% faster. Both methods give the same result.

    Only medium sizes are tuned. Small results always use the cache, and large ones never do.
    """

    _PERIOD = 256  # All ranks count the same calls, so their trials coincide.
    _TRIAL = 4  # The first two calls of a trial only warm up, and are not measured.

    def __init__(self) -> None:
        self._bypass = False
        self._calls_left = self._PERIOD
        self._usual_time = self._trial_time = math.inf  # The best seconds per byte of each method.

    def bypass_cache(self, nbytes: int) -> bool:
        """Return whether the next result of this size should be written past the cache."""
        if _MIN_TUNED_BYTES <= nbytes < BYPASS_CACHE_FROM:
            is_trial = self._calls_left <= self._TRIAL
            return not self._bypass if is_trial else self._bypass
        return nbytes >= BYPASS_CACHE_FROM

    def record(self, nbytes: int, seconds: float) -> None:
        """Record how long a call took that followed the advice of `bypass_cache`."""
        if not _MIN_TUNED_BYTES <= nbytes < BYPASS_CACHE_FROM:
            return
        self._calls_left -= 1
        if self._calls_left < 2:
            self._trial_time = min(self._trial_time, seconds / nbytes)
        elif self._TRIAL <= self._calls_left < self._TRIAL + 8:  # The last calls before the trial.
            self._usual_time = min(self._usual_time, seconds / nbytes)
        if self._calls_left == 0:
            if self._trial_time < 0.9 * self._usual_time:
                self._bypass = not self._bypass
            self._calls_left = self._PERIOD
            self._usual_time = self._trial_time = math.inf
