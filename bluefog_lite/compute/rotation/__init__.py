"""Quantizes after a random rotation, for the means that take two stages.

Each tensor is padded to whole blocks of 256 values, so that a tensor of large values cannot drown
one of small values. A block is multiplied by random signs and by the Hadamard matrix, which makes
its values nearly Gaussian. The rotation is linear, so messages are averaged without undoing it.

A message is a matrix of bytes, with one *row* for each block:

1. A word of 4 bytes. Its upper half is the *step* in bfloat16, which is NaN if any value was not
   finite. Its lower half has a bit for each 16 values, which is 0 if they are all zero. They then
   stay zero, as the unused rows of an embedding must, since Adam makes full steps out of noise.
2. The codes, in the order of `quantizer.py`. Each stands for (code − 2^(bits − 1) + ½) steps.

The step makes the result unbiased, as in EDEN (Vargaftik et al. 2022). With error feedback, which
is whenever there is a reference or a tensor of errors, it gives the least squared error instead.
What is left over is then always smaller than what was given.

A reference is a flat tensor of the same padded blocks, in the 16-bit words of `fixed_point`.

There are three implementations with the same bits: rotate.h, rotate.cu and in_torch.py.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from bluefog_lite.compute.fixed_point import BLOCK, CHUNK, narrowed, stored_length, widened
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.rotation import in_torch
from bluefog_lite.compute.rotation.in_torch import SPACINGS, bits_of
from bluefog_lite.compute.scattered import Scattered, finite_part

try:
    from bluefog_lite.compute.rotation import _rotate

    NATIVE = True
except ImportError:
    NATIVE = False

# The argument of a kernel. It reads the rows `given` and `own`, and writes the rows `out`. The
# other fields are named after the arguments of `Rotation`'s methods. An absent tensor is 0.
_JOB = np.dtype(
    [
        *((name, np.uint64) for name in ("table", "reference", "errors", "given", "own", "out")),
        *((name, np.uint64) for name in ("pieces", "blocks", "first", "count")),
        *((name, np.uint64) for name in ("given_bits", "bits", "seed")),
        *((name, np.float64) for name in ("divisor", "spacing")),
    ]
)


def row_bytes(bits: int) -> int:
    return 4 + 32 * bits


def blocks_in(tensors: Sequence[torch.Tensor]) -> int:
    return _starts(tensors)[-1] // BLOCK


def padded(x: Scattered, flat: torch.Tensor | None = None) -> torch.Tensor:
    """Return x in float32 with one block in each row, or else flat values of the same length."""
    blocks = torch.zeros(blocks_in(x.tensors), BLOCK, dtype=torch.float32, device=_device_of(x))
    flat = x.flat_on(blocks.device, torch.float32) if flat is None else flat
    torch._foreach_copy_(_places(blocks, x), _split(flat, x))
    return blocks


def words_of(x: Scattered, only_finite: bool) -> torch.Tensor:
    """Return x in the form of a reference, without a float32 copy of all of it."""
    words = torch.empty(BLOCK * blocks_in(x.tensors), dtype=torch.int16, device=_device_of(x))
    for tensor, start in zip(x.tensors, _starts(x.tensors), strict=False):
        for index, chunk in enumerate(torch.split(tensor.detach().reshape(-1), CHUNK)):
            values = chunk.to(words.device, torch.float32)
            values = torch.nn.functional.pad(values, (0, -len(values) % BLOCK))
            place = words[start + index * CHUNK :][: len(values)]
            place.copy_(narrowed(finite_part(values) if only_finite else values, torch.int16))
    return words


def words_of_each(reference: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return a view of each tensor's words in a reference."""
    pairs = zip(tensors, _starts(tensors), strict=False)
    return [reference[at : at + stored_length(x.numel(), torch.int16)] for x, at in pairs]


def unpadded(blocks: torch.Tensor, x: Scattered) -> torch.Tensor:
    """Undo `padded`, and return a flat tensor."""
    return torch.cat(_places(blocks, x))


@dataclass(frozen=True)
class Rotation:
    """One choice of the random signs, which must be the same on all ranks."""

    seed: int

    def encode(
        self, x: Scattered, bits: int, reference: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the rows for x, or for the finite part of x − reference."""
        device, blocks = _device_of(x), blocks_in(x.tensors)
        out = torch.empty(blocks, row_bytes(bits), dtype=torch.uint8, device=device)
        if _has_kernels(out):
            is_direct = _is_direct(x, out)
            tensors = x.tensors if is_direct else _split(x.flat_on(device, torch.float32), x)
            self._run("encode", out, tensors, out=out, reference=reference)
        else:
            values = padded(x)
            if reference is not None:
                values = finite_part(values - padded(x, _values_of(reference, x)))
            in_torch.encode(values, self._counter(0), reference is not None, out)
        return out

    def average(
        self,
        given: torch.Tensor,
        out: torch.Tensor,
        divisor: float,
        first: int,
        errors: torch.Tensor | None = None,
    ) -> None:
        """Write the rows for the sum of some messages over a divisor.

        Args:
            given: The same rows of `count` messages, stacked. `out` may have other bits.
            first: The number of the first of those rows within its message.
            errors: Blocks to add to the result. They are replaced by what quantizing it drops.
        """
        if _has_kernels(out):
            numbers = {"count": len(given), "given_bits": bits_of(given), "divisor": divisor}
            self._run(
                "average", out, [], given=given, out=out, errors=errors, first=first, **numbers
            )
        else:
            in_torch.average(given, divisor, self._counter(first), errors, out)

    def average_without_errors(
        self, given: torch.Tensor, out: torch.Tensor, divisor: float, first: int, call: int
    ) -> None:
        """Call `average` with the arguments that a two-stage mean gives."""
        self.average(given, out, divisor, first)

    def decode(self, rows: torch.Tensor, x: Scattered) -> None:
        """Overwrite x with the values that the rows stand for."""
        if not _has_kernels(rows):
            x.assign_flat(unpadded(in_torch.decode(rows, self._counter(0)), x))
        elif _is_direct(x, rows):
            self._run("decode", rows, x.tensors, given=rows)
            x.mark_changed()
        else:
            flat = rows.new_empty(x.length, dtype=torch.float32)
            self._run("decode", rows, _split(flat, x), given=rows)
            x.assign_flat(flat)

    def apply(
        self, mean: torch.Tensor, own: torch.Tensor, x: Scattered, reference: torch.Tensor
    ) -> None:
        """Decode two messages, and do x += mean − own; reference += mean, where that is finite."""
        if not _has_kernels(mean):
            common, mine = (in_torch.decode(rows, self._counter(0)) for rows in (mean, own))
            x.add_flat(unpadded(common - mine, x), 1.0)
            total = _values_of(reference, x) + finite_part(unpadded(common, x))
            reference.copy_(narrowed(padded(x, total.nan_to_num_()).view(-1), torch.int16))
        elif _is_direct(x, mean):
            self._run("decode", mean, x.tensors, given=mean, own=own, reference=reference)
            x.mark_changed()
        else:
            change = reference.new_zeros(x.length, dtype=torch.float32)
            self._run("decode", mean, _split(change, x), given=mean, own=own, reference=reference)
            x.add_flat(change, 1.0)

    def _counter(self, block: int) -> int:
        """Return the number that is hashed for the first signs of a block."""
        return (self.seed * 0x9E3779B9 + 32 * block) % 2**32

    def _run(
        self,
        name: str,
        rows: torch.Tensor,
        tensors: Sequence[torch.Tensor],
        **fields: torch.Tensor | float | None,
    ) -> None:
        """Run a kernel for each of some rows. `tensors` are contiguous and in float32."""
        job, placed = np.zeros(1, _JOB), list(zip(tensors, _starts(tensors), strict=False))
        job["blocks"], job["seed"] = len(rows), self._counter(0)
        job["bits"], job["spacing"] = bits_of(rows), SPACINGS[bits_of(rows)]
        for field, value in fields.items():
            job[field] = value.data_ptr() if isinstance(value, torch.Tensor) else value or 0
        if NATIVE and rows.is_cpu:
            pieces = array("Q", [n for x, at in placed for n in (x.data_ptr(), at, x.numel())])
            job["table"], job["pieces"] = pieces.buffer_info()[0], len(placed)
            getattr(_rotate, name)(job.tobytes())
            return
        if (table := kernels.Table(rows.device, placed)).pieces:
            uploaded = table.on_device()
            job["table"], job["pieces"] = uploaded.data_ptr(), table.pieces
        grid = -(-len(rows) // (kernels.THREADS_PER_BLOCK // 32 * 4))  # A warp takes 4 blocks.
        kernels.launch("rotate.cu", name, rows.device, grid, job)


def _starts(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return where each tensor starts once all are padded, and where the last one ends."""
    return list(accumulate((-(-x.numel() // BLOCK) * BLOCK for x in tensors), initial=0))


def _places(blocks: torch.Tensor, x: Scattered) -> list[torch.Tensor]:
    """Return a flat view of each tensor's values among the padded blocks."""
    flat, pairs = blocks.view(-1), zip(x.tensors, _starts(x.tensors), strict=False)
    return [flat[start : start + tensor.numel()] for tensor, start in pairs]


def _values_of(reference: torch.Tensor, x: Scattered) -> torch.Tensor:
    return unpadded(widened(reference, len(reference)), x)


def _split(flat: torch.Tensor, x: Scattered) -> list[torch.Tensor]:
    return list(torch.split(flat, [each.numel() for each in x.tensors]))


def _device_of(x: Scattered) -> torch.device:
    return x.gpu or x.tensors[0].device


def _has_kernels(rows: torch.Tensor) -> bool:
    return (NATIVE and rows.is_cpu) or (rows.is_cuda and kernels.are_available(rows.device))


def _is_direct(x: Scattered, rows: torch.Tensor) -> bool:
    """Return whether a kernel for these rows can use the tensors where they are."""
    if NATIVE and rows.is_cpu:
        return x.is_native_float32()
    return x.dtype == torch.float32 and x.gpu_table(rows.device) is not None
