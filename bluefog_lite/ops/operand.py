"""The user's tensor, or list of tensors, on its way to bytes and back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from bluefog_lite.compute.buffer import Buffer, bytes_of, is_plain, on_device
from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.compute.pool import POOLED_ABOVE
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fusion import Layout, layout_for, type_name

# A tensor gives a tensor, and a list gives a list.
Tensors = TypeVar("Tensors", torch.Tensor, Sequence[torch.Tensor])


class Operand:
    def __init__(self, engine: Engine, given: Any, in_place: bool = False) -> None:
        self.given = given
        self.is_list = not isinstance(given, torch.Tensor)
        if self.is_list and not isinstance(given, list | tuple):
            raise TypeError(
                f"tensor must be a tensor or a list of them, not {type(given).__name__}"
            )
        self.tensors: list[torch.Tensor] = list(given) if self.is_list else [given]
        for tensor in self.tensors:
            _check(tensor, in_place)
        self.layout = layout_for(tuple([(tensor.dtype, tensor.shape) for tensor in self.tensors]))
        self.is_plain = not self.is_list and is_plain(given)
        if in_place and self.is_plain and engine.windowed:  # a get must not see it half written
            memories = [
                each.untyped_storage().data_ptr() for each in list(engine.windowed.values())
            ]
            self.is_plain = given.untyped_storage().data_ptr() not in memories
        self._engine = engine
        self._kept: Buffer | None = None

    def keep(self) -> None:
        """From now on the values come from a copy, so that the user may overwrite the tensors."""
        self._kept, self.is_plain = self.staged(), False

    def values(self) -> list[torch.Tensor]:
        return self.tensors if self._kept is None else self.layout.views_of(self._kept.view)

    def require_averageable(self) -> None:
        for dtype, _ in self.layout.segments:
            if dtype not in KERNEL_TYPES:
                raise TypeError(
                    f"cannot average a tensor of {type_name(dtype)}; convert it with .float()"
                )

    def own_bytes(self) -> Buffer:
        """The tensor's own memory. Only if `is_plain`."""
        return self._engine.pool.buffer_of(self.given)

    def staged(self, layout: Layout | None = None) -> Buffer:
        """A copy that only this library writes, and that same-host peers can read."""
        layout = layout or self.layout
        buffer = self._engine.pool.take(layout.nbytes)
        layout.pack(self.values(), buffer, self._engine.mixer)
        return buffer

    def for_sending(self, destinations: Sequence[int], blocking: bool) -> Buffer:
        """The payload: the tensor's own bytes wherever that is safe and as fast, or else a copy."""
        if blocking and self.is_plain:
            buffer = self.own_bytes()
            if self._engine.can_lend(buffer, destinations):
                return buffer
        return self._kept or self.staged()

    def new_result(self) -> tuple[Buffer, Callable[[], Any]]:
        """Room for a result like the input, and a function that returns it once it is filled."""
        pool, layout = self._engine.pool, self.layout
        devices = [tensor.device for tensor in self.tensors]
        if self.is_list:
            buffer = pool.take(layout.nbytes)
            return buffer, lambda: list(map(on_device, layout.tensors_on(buffer), devices))
        result = pool.tensor(self.given.shape, self.given.dtype, layout.nbytes)
        return Buffer(bytes_of(result), result), lambda: on_device(result, devices[0])

    def overwrite_with(self, values: Sequence[torch.Tensor]) -> None:
        for tensor, value in zip(self.tensors, values, strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(value)

    def deliver(self, source: Buffer, in_place: bool, layout: Layout | None = None) -> Any:
        """The values in a buffer from the pool: written over the user's tensors, or as new ones."""
        layout = layout or self.layout
        if in_place:
            with self._engine.lock if self._engine.windowed else contextlib.nullcontext():
                layout.unpack(source, self.tensors, self._engine.mixer)
            return self.given
        if not self.is_list and layout.nbytes <= POOLED_ABOVE:  # in torch's own, resizable memory
            result = layout.views_of(source.view)[0].to(self.given.dtype, copy=True)
            return on_device(result, self.given.device)
        pairs = zip(layout.tensors_on(source), self.tensors, strict=True)
        results = [on_device(result.to(like.dtype), like.device) for result, like in pairs]
        return results if self.is_list else results[0]


def _check(tensor: Any, in_place: bool) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"the list must hold only tensors, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("tensor must be dense: convert a sparse, nested or quantized one first")
    if tensor.is_meta or (not tensor.data_ptr() and tensor.numel()):
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own to send")
    if in_place and not tensor.is_contiguous():
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            if length > 1 and stride == 0:
                raise ValueError("cannot write in place to an expanded tensor; clone it first")
