"""Lays several tensors out in one buffer, so that they travel as one message."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import torch

from bluefog_lite.compute.buffer import (
    Buffer,
    as_tensor,
    bytes_of,
    copy_values,
    is_plain,
    mark_changed,
)
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.engine.task import Segment
from bluefog_lite.engine.wire.frames import shorten

ALIGNMENT = 64

Spec = tuple[torch.dtype, tuple[int, ...]]  # The dtype and the shape of a tensor.

_SUMMED_AS = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def summed_type(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of partial sums. Half precision would lose too much over many steps."""
    return _SUMMED_AS.get(dtype, dtype)


class Layout:
    """The place of each tensor in a buffer.

    Tensors of one dtype are adjacent, so that one call of the averaging kernel covers them all.
    Each tensor of a list is padded to a multiple of `ALIGNMENT` bytes. A single tensor is not, so
    that its own memory already has this layout and can be sent or filled without a copy.
    """

    def __init__(self, specs: tuple[Spec, ...]) -> None:
        self.specs = specs
        # The dtypes and shapes, as text that ranks compare to check that their calls match.
        self.text = shorten(", ".join(f"{type_name(t)}{list(shape)}" for t, shape in specs))
        self.spans = [(0, 0)] * len(specs)  # The start and the end of each tensor.
        self.segments: list[Segment] = []  # Each dtype, with the offset at which its tensors end.
        self.nbytes = 0
        for dtype in dict.fromkeys(dtype for dtype, _ in specs):
            for index, (other, shape) in enumerate(specs):
                if other == dtype:
                    stop = self.nbytes + math.prod(shape) * dtype.itemsize
                    self.spans[index] = (self.nbytes, stop)
                    self.nbytes = stop + (-stop % ALIGNMENT if len(specs) > 1 else 0)
            self.segments.append((dtype, self.nbytes))

    @cached_property
    def widened(self) -> "Layout":
        """The layout in which partial sums of these tensors travel."""
        return layout_for(tuple((summed_type(dtype), shape) for dtype, shape in self.specs))

    def pack(self, tensors: Sequence[torch.Tensor], into: Buffer, mixer: Mixer) -> None:
        """Copy the tensors into a buffer, whatever their strides, dtypes and devices."""
        for tensor, (dtype, shape), (start, stop) in self._each(tensors):
            if tensor.dtype == dtype and is_plain(tensor):
                mixer.copy(into.view[start:stop], bytes_of(tensor))
            else:
                copy_values(as_tensor(into.view[start:stop], dtype).view(shape), tensor.detach())

    def unpack(self, source: Buffer, tensors: Sequence[torch.Tensor], mixer: Mixer) -> None:
        """Copy the values from a buffer into existing tensors."""
        for tensor, (dtype, shape), (start, stop) in self._each(tensors):
            if tensor.dtype == dtype and is_plain(tensor):
                mixer.copy(bytes_of(tensor), source.view[start:stop])
                mark_changed(tensor)
            else:
                with torch.inference_mode(tensor.is_inference()):
                    values = as_tensor(source.view[start:stop], dtype).view(shape)
                    copy_values(tensor.detach(), values)

    def tensors_on(self, buffer: Buffer) -> list[torch.Tensor]:
        """Return tensors that use the buffer's memory and keep it alive, to hand to the user.

        Each has a torch storage object of its own, which covers only its own bytes. `resize_` only
        sets the shape: unlike `view`, it does not make the result a view of another tensor.
        """
        holder = buffer.holder()
        return [
            torch.frombuffer(holder, dtype=dtype, count=math.prod(shape), offset=start).resize_(
                shape
            )
            if stop > start
            else torch.empty(shape, dtype=dtype, device="cpu")
            for (dtype, shape), (start, stop) in zip(self.specs, self.spans, strict=True)
        ]

    def views_of(self, view: memoryview) -> list[torch.Tensor]:
        """Return tensors on these bytes for brief use. They do not keep the bytes alive."""
        return [
            as_tensor(view[start:stop], dtype).view(shape)
            for (dtype, shape), (start, stop) in zip(self.specs, self.spans, strict=True)
        ]

    def _each(
        self, tensors: Sequence[torch.Tensor]
    ) -> "zip[tuple[torch.Tensor, Spec, tuple[int, int]]]":
        return zip(tensors, self.specs, self.spans, strict=True)


layout_for = lru_cache(maxsize=1024)(Layout)


def segments_within(segments: Sequence[Segment], start: int, stop: int) -> list[Segment]:
    """Return the segments of the bytes from `start` to `stop`, with offsets from `start`.

    Segments that begin after `stop` are still listed, but are empty.
    """
    return [(dtype, min(end, stop) - start) for dtype, end in segments if end > start]


def even_cuts(nbytes: int, count: int) -> list[int]:
    """Return the bounds of `count` aligned blocks. Some are empty if there are few bytes."""
    units = -(-nbytes // ALIGNMENT)
    return [min(units * index // count * ALIGNMENT, nbytes) for index in range(count + 1)]
