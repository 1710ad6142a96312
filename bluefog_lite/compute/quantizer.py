"""Packs the difference between some tensors and a reference into a few bits for each value.

The values are cut into blocks. Of each block, the value of largest magnitude, its *peak*, is sent
in bfloat16 with its index. Without the peaks, gossip stalls at an error of about 1%. Every other
value is sent as a code of `bits` bits, which stands for (code − 2^(bits − 1) + ½) times the block's
*step*. With 0 bits only the peaks are sent.

A message has four sections, in the byte order of the machine:

1. A checksum of the reference, in 8 bytes.
2. For each block, 4 bytes with the peak in the upper half and its index in the lower half.
3. For each block, 32 * bits bytes of codes. Byte j holds the codes of the values j, j + 32 * bits,
   j + 64 * bits and so on, from its lowest bits up. Vector instructions pack this order quickly.
4. For each block, the step in bfloat16.

There are three implementations: _quantize.c, quantize.cu, and the torch code here. They give the
same bits for finite values, because the two ends of a link must keep identical references.
"""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bluefog_lite.compute.buffer import bytes_of
from bluefog_lite.compute.fixed_point import BLOCK, narrowed, widened
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.scattered import Scattered, finite_part

try:
    from bluefog_lite.compute import _quantize

    NATIVE = True
except ImportError:
    NATIVE = False

HEADER_BYTES = 8
LARGEST_BLOCK = 1 << 16  # An index has 16 bits.
_STEP_OVER_MEAN = {1: 2.0, 2: 1.25}  # With more bits, the codes cover the range up to the peak.
_UPPER_HALF, _MAGNITUDE = -(1 << 16), 0x7FFFFFFF
_BLOCKS_PER_LAUNCH_BLOCK = kernels.THREADS_PER_BLOCK // 32 * 8  # A warp takes 8 blocks.
_JOB = np.dtype(  # The layout of `struct Job` in quantize.cu.
    [
        *((name, "u8") for name in ("table", "reference", "own", "other", "pieces", "length")),
        *(("size", "u8"), ("blocks", "u8"), ("weight", "f8"), ("words", "u8")),
        *((name, "u8") for name in ("scales", "other_scales", "weights", "count")),
    ]
)


@dataclass(frozen=True)
class Quantizer:
    """A message format: 1, 2, 4 or 8 bits in blocks of 256, or 0 bits in blocks of any size.

    A reference is a flat tensor on the device that does the work. It holds finite values in
    float32, in float64, or as the 16-bit words of `fixed_point`.
    """

    bits: int
    block: int = BLOCK

    def message_bytes(self, length: int) -> int:
        """Return the size of the message for this number of values."""
        per_block = 4 + (32 * self.bits + 2 if self.bits else 0)
        return HEADER_BYTES + self._blocks(length) * per_block

    def encode(self, x: Scattered, reference: torch.Tensor) -> tuple[torch.Tensor, bool | None]:
        """Return the message for x − reference, and whether that is finite, if this is known."""
        message = reference.new_empty(self.message_bytes(x.length), dtype=torch.uint8)
        if _runs_in_c(reference):
            flat = x if x.is_native_float32() else x.like([_flat(x, reference)])
            arguments = bytes_of(reference), bytes_of(message), *self._format(reference)
            return message, _quantize.encode(flat.table, *arguments)
        if runs_in_cuda(reference):
            message[:HEADER_BYTES].zero_()  # The kernel adds to the checksum.
            flat = x if is_cuda_float32(x, reference) else x.like([_flat(x, reference)])
            self._launch("encode", flat, reference, message, message)
        else:
            values = widened(reference, x.length)
            words = values.view(torch.int32).bitwise_and(_MAGNITUDE)  # −0 must equal 0.
            checksum = words.sum(dtype=torch.int64).bitwise_and(0xFFFFFFFF)
            sections = checksum[None], *self._pack((_flat(x, reference) - values).float())
            torch.cat([each.reshape(-1).view(torch.uint8) for each in sections], out=message)
        return message, None

    def apply(
        self,
        x: Scattered,
        reference: torch.Tensor,
        own: torch.Tensor,
        other: torch.Tensor,
        weight: float,
    ) -> None:
        """Decode two messages, and do x += weight (other − own); reference += (own + other)/2.

        A change that is not finite is left out.

        The messages must have equal checksums. If `runs_in_cuda`, the kernel compares them itself,
        and changes nothing if they differ, so that the host need not wait for them.
        """
        if _runs_in_c(reference) and x.is_native_float32():
            buffers = bytes_of(reference), bytes_of(own), bytes_of(other)
            _quantize.apply(x.table, *buffers, *self._format(reference), weight)
            x.mark_changed()
            return
        if runs_in_cuda(reference) and is_cuda_float32(x, reference):
            self._launch("apply", x, reference, own, other, weight)
            x.mark_changed()
            return
        change = reference.new_zeros(x.length, dtype=_wide_type(reference))
        if _runs_in_c(reference) or runs_in_cuda(reference):
            self.apply(x.like([change]), reference, own, other, weight)
        else:
            mine, theirs = (self.unpack(each, change) for each in (own, other))
            torch.sub(theirs, mine, out=change).mul_(weight)
            add_to(reference, mine.add_(theirs).mul_(0.5))
        x.add_flat(change, 1.0)

    def _format(self, reference: torch.Tensor) -> tuple[int, int, bool]:
        return self.bits, self.block, reference.dtype == torch.int16

    def _blocks(self, length: int) -> int:
        return -(-length // self.block)

    def _pack(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Return the peaks, the codes and the steps of some float32 values."""
        device, padding = values.device, -len(values) % self.block
        blocks = torch.nn.functional.pad(values, (0, padding)).view(-1, self.block)
        upper = blocks.view(torch.int32) & _UPPER_HALF
        # The first value wins among those that are equal in bfloat16.
        order = 0xFFFF - torch.arange(self.block, dtype=torch.int32, device=device)
        index = 0xFFFF - ((upper & _MAGNITUDE | order).amax(1, keepdim=True) & 0xFFFF)
        peaks = upper.gather(1, index.long())
        if not self.bits:
            return [peaks | index]
        half = 1 << (self.bits - 1)
        if self.bits in _STEP_OVER_MEAN:
            sums = blocks.abs().scatter_(1, index.long(), 0.0)
            while sums.shape[1] > 1:  # The kernels add in this order too.
                sums = torch.add(*sums.chunk(2, 1))
            counts = torch.full_like(sums, BLOCK)
            counts[-1:] -= padding
            steps = sums / counts * _STEP_OVER_MEAN[self.bits]
        else:
            steps = peaks.view(torch.float32).abs() / half
        steps = steps.view(torch.int32) & _UPPER_HALF
        if self.bits == 1:
            codes = blocks >= 0
        else:
            codes = (blocks / steps.view(torch.float32) + half).nan_to_num_(0)
            codes = codes.clamp_(0, 2 * half - 1)
        codes = codes.to(torch.uint8).view(len(blocks), 8 // self.bits, 32 * self.bits)
        packed = (codes << self._shifts(device)).sum(1, dtype=torch.uint8)
        return [peaks | index, packed, (steps >> 16).short()]

    def unpack(self, message: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Return the values that a message stands for, with the length and dtype of `like`."""
        count = self._blocks(len(like))
        sizes = [HEADER_BYTES, 4 * count, 32 * self.bits * count, 2 * count * bool(self.bits)]
        _, peak_bytes, packed, steps = torch.split(message, sizes)
        if self.bits:
            codes = packed.view(count, 1, 32 * self.bits) >> self._shifts(like.device)
            values = (codes & (1 << self.bits) - 1).view(count, BLOCK).float()
            values.sub_(2 ** (self.bits - 1) - 0.5).mul_(steps.view(torch.bfloat16)[:, None])
        else:
            values = like.new_zeros(count, self.block, dtype=torch.float32)
        peaks = peak_bytes.view(torch.int32)[:, None]
        values.scatter_(1, (peaks & 0xFFFF).long(), (peaks & _UPPER_HALF).view(torch.float32))
        return values.view(-1)[: len(like)].to(like.dtype)

    def _shifts(self, device: torch.device) -> torch.Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=device)[:, None]

    def _launch(
        self,
        name: str,
        x: Scattered,
        reference: torch.Tensor,
        own: torch.Tensor,
        other: torch.Tensor,
        weight: float = 0.0,
    ) -> None:
        words = reference if reference.dtype == torch.int16 else 0
        fields = {"own": own, "other": other, "weight": weight, "words": words}
        launch_on_blocks(f"{name}_{self.bits}", x, self.block, reference, **fields)


def launch_on_blocks(
    kernel: str, x: Scattered, size: int, reference: torch.Tensor, **fields: Any
) -> None:
    """Queue a kernel of quantize.cu, for blocks of some size. `fields` are those of its job."""
    table, blocks = x.gpu_table(reference.device), -(-x.length // size)
    if table is None or not blocks:
        return
    fields |= {"table": table.on_device(), "pieces": table.pieces, "reference": reference}
    job = np.zeros(1, _JOB)
    for name, value in (fields | {"length": x.length, "size": size, "blocks": blocks}).items():
        job[name] = value.data_ptr() if isinstance(value, torch.Tensor) else value
    turns = blocks if kernel.startswith("encode") else -(-x.length // BLOCK)
    grid = -(-turns // _BLOCKS_PER_LAUNCH_BLOCK)
    kernels.launch("quantize.cu", kernel, reference.device, grid, job)


def difference(x: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Return x − reference as a new flat tensor, on the reference's device."""
    flat = x.detach().to(reference.device, _wide_type(reference)).reshape(-1).contiguous()
    if not _are_words_for_c(reference):
        return flat - widened(reference, len(flat))
    out = torch.empty_like(flat)
    _quantize.differences(_table_of(flat), bytes_of(reference), bytes_of(out))
    return out


def add_to(reference: torch.Tensor, change: torch.Tensor) -> None:
    """Add the finite part of a flat change to a reference."""
    if _are_words_for_c(reference):
        _quantize.add(_table_of(change := change.float().contiguous()), bytes_of(reference))
        return
    total = finite_part(change).add_(widened(reference, len(change)))
    reference.copy_(narrowed(total.nan_to_num_(), reference.dtype))  # The sum may overflow.


def _are_words_for_c(reference: torch.Tensor) -> bool:
    return _runs_in_c(reference) and reference.dtype == torch.int16 and len(reference) > 0


def _table_of(flat: torch.Tensor) -> "array[int]":
    return array("Q", [flat.data_ptr(), 0, flat.nbytes])


def _wide_type(reference: torch.Tensor) -> torch.dtype:
    return torch.promote_types(reference.dtype, torch.float32)


def _flat(x: Scattered, reference: torch.Tensor) -> torch.Tensor:
    return x.flat_on(reference.device, _wide_type(reference))


def _runs_in_c(reference: torch.Tensor) -> bool:
    return NATIVE and reference.dtype != torch.float64 and reference.is_cpu


def runs_in_cuda(reference: torch.Tensor) -> bool:
    has_kernel = reference.dtype != torch.float64
    return has_kernel and reference.is_cuda and kernels.are_available(reference.device)


def is_cuda_float32(x: Scattered, reference: torch.Tensor) -> bool:
    return x.dtype == torch.float32 and x.gpu_table(reference.device) is not None
