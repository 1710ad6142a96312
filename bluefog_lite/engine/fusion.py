"""Lays several tensors out in one buffer, so that they travel as one message."""

import math
from collections.abc import Sequence
from functools import lru_cache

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
from bluefog_lite.engine.frames import shorten
from bluefog_lite.engine.sinks import Segment

ALIGNMENT = 64

Spec = tuple[torch.dtype, tuple[int, ...]]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Layout:
    """Where each tensor lies. Those of one type lie together, and are mixed in one call."""

    def __init__(self, specs: tuple[Spec, ...]) -> None:
        self.specs = specs
        self.text = shorten(", ".join(f"{type_name(t)}{list(shape)}" for t, shape in specs))
        self.spans = [(0, 0)] * len(specs)
        self.segments: list[Segment] = []
        self.nbytes = 0
        for dtype in dict.fromkeys(dtype for dtype, _ in specs):
            for index, (other, shape) in enumerate(specs):
                if other == dtype:
                    stop = self.nbytes + math.prod(shape) * dtype.itemsize
                    self.spans[index] = (self.nbytes, stop)
                    self.nbytes = stop + (-stop % ALIGNMENT if len(specs) > 1 else 0)
            self.segments.append((dtype, self.nbytes))

    def pack(self, tensors: Sequence[torch.Tensor], into: Buffer, mixer: Mixer) -> None:
        """Copies the values in, whatever the tensors' strides, types and devices."""
        for tensor, (dtype, shape), (start, stop) in self._each(tensors):
            if tensor.dtype == dtype and is_plain(tensor):
                mixer.copy(into.view[start:stop], bytes_of(tensor))
            else:
                copy_values(as_tensor(into.view[start:stop], dtype).view(shape), tensor.detach())

    def unpack(self, source: Buffer, tensors: Sequence[torch.Tensor], mixer: Mixer) -> None:
        """Copies the values out, into existing tensors."""
        for tensor, (dtype, shape), (start, stop) in self._each(tensors):
            if tensor.dtype == dtype and is_plain(tensor):
                mixer.copy(bytes_of(tensor), source.view[start:stop])
                mark_changed(tensor)
            else:
                with torch.inference_mode(tensor.is_inference()):
                    values = as_tensor(source.view[start:stop], dtype).view(shape)
                    copy_values(tensor.detach(), values)

    def tensors_on(self, buffer: Buffer) -> list[torch.Tensor]:
        """The tensors that lie in a buffer. Each keeps it alive, but has a storage of its own."""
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
        """The same, valid only while the bytes' owner lives."""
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
    """The segments of these bytes, counted from `start`."""
    return [(dtype, min(end, stop) - start) for dtype, end in segments if end > start]
