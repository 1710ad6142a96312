"""Checks the user's tensor, or list of tensors, and converts it to bytes and back.

To *stage* tensors is to copy them into one buffer of the pool, at the places that a `Layout` gives.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self, TypeVar

import torch

from bluefog_lite.backends.layout import Layout, Spec, layout_for, type_name
from bluefog_lite.compute.buffer import Buffer, as_tensor, bytes_of, is_plain, on_device
from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.compute.pool import POOLED_ABOVE
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.wire.frames import shorten

# A tensor gives a tensor, and a list gives a list.
Tensors = TypeVar("Tensors", torch.Tensor, Sequence[torch.Tensor])

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Operand:
    """The tensor, or list of tensors, that the user passed to one call.

    Attributes:
        in_place: Whether the result overwrites the tensors.
        is_plain: Whether the memory of `given`, one contiguous CPU tensor, may be used directly.
        is_private: Whether the values are a copy of the library's own, which it may overwrite.
    """

    def __init__(
        self, engine: Engine, given: Any, in_place: bool = False, is_private: bool = False
    ) -> None:
        self.given = given
        self.is_private = is_private
        self.in_place = in_place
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
        if in_place and self.is_plain and (exposed := engine.windows.tensors):
            # A peer's `win_get` must not see the tensor of a window while it is half written.
            memories = [each.untyped_storage().data_ptr() for each in list(exposed.values())]
            self.is_plain = given.untyped_storage().data_ptr() not in memories
        self._engine = engine
        self._kept: Buffer | None = None
        self._values = self.tensors

    @classmethod
    def in_pool(cls, engine: Engine, flat: Buffer, dtype: torch.dtype, is_private: bool) -> Self:
        """Return an operand for flat values that are staged already."""
        operand = cls(engine, as_tensor(flat.view, dtype), is_private=is_private)
        operand._kept, operand.is_plain = flat, False
        return operand

    def keep(self) -> None:
        """Take the values from a copy from now on, so that the user may overwrite the tensors."""
        if not self.is_private and self._kept is None:
            self._kept, self.is_plain = self.staged(), False

    def was_sent_as(self, payload: Buffer) -> None:
        """Let `for_sending` make no other copy, since the fast path has sent this one."""
        self._kept = payload

    def keep_on_device(self) -> None:
        """Like `keep`, but with copies that stay on the tensors' devices."""
        if not self.is_private:
            self._values = [each.detach().clone() for each in self.tensors]
            self.is_private, self.is_plain = True, False

    def values(self) -> list[torch.Tensor]:
        """Return the input values, from the copy that `keep` made if there is one."""
        return self._values if self._kept is None else self.layout.views_of(self._kept.view)

    def require_averageable(self) -> None:
        for dtype, _ in self.layout.segments:
            if dtype not in KERNEL_TYPES:
                raise TypeError(
                    f"cannot average a tensor of {type_name(dtype)}; convert it with .float()"
                )

    def describe_sum(self, average: bool) -> str:
        """Check that the tensors can be averaged or summed, and describe that for the peers."""
        if average:
            self.require_averageable()
        for dtype, _ in self.layout.segments:
            if dtype not in KERNEL_TYPES and dtype not in _INTEGERS:
                raise TypeError(f"cannot sum a tensor of {type_name(dtype)}; convert it first")
        return f"for the {'mean' if average else 'sum'} of"

    def rows(self) -> tuple[list[int], list[Spec], str]:
        """Return what a gather needs: each tensor's number of rows, and the spec of one row.

        The third value describes the rows for the peers. A 0-d tensor counts as one row.
        """
        return _rows_of(self.layout.specs, self.is_list)

    def own_bytes(self) -> Buffer:
        """Return the tensor's own memory. Call this only if `is_plain` is true."""
        return self._engine.pool.buffer_of(self.given)

    def staged(self, layout: Layout | None = None) -> Buffer:
        """Return a copy in the pool, which the user cannot change and same-host peers can read."""
        layout = layout or self.layout
        if self.is_private and self._kept is not None and layout.specs == self.layout.specs:
            return self._kept
        buffer = self._engine.pool.take(layout.nbytes)
        layout.pack(self.values(), buffer, self._engine.mixer)
        return buffer

    def for_sending(self, destinations: Sequence[int], is_stable: bool) -> Buffer:
        """Return the payload to send, which is a copy unless the tensor's own bytes will do.

        `is_stable` promises that nothing changes the tensor until the operation has ended.
        """
        if is_stable and self.is_plain:
            buffer = self.own_bytes()
            if self._engine.can_send_in_place(buffer, destinations):
                return buffer
        return self._kept or self.staged()

    def new_result(self) -> tuple[Buffer, Callable[[], Any]]:
        """Return a buffer for a result like the input, and a function that gives that result."""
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
        """Return the values in a buffer of the pool, in the user's tensors or in new ones."""
        layout = layout or self.layout
        if in_place:
            windows = self._engine.windows
            with windows.paused() if windows.tensors else contextlib.nullcontext():
                layout.unpack(source, self.tensors, self._engine.mixer)
            return self.given
        if not self.is_list and layout.nbytes <= POOLED_ABOVE:  # A copy is cheap, and resizable.
            result = layout.views_of(source.view)[0].to(self.given.dtype, copy=True)
            return on_device(result, self.given.device)
        pairs = zip(layout.tensors_on(source), self.tensors, strict=True)
        results = [on_device(result.to(like.dtype), like.device) for result, like in pairs]
        return results if self.is_list else results[0]


@lru_cache(maxsize=1024)
def _rows_of(given: tuple[Spec, ...], is_list: bool) -> tuple[list[int], list[Spec], str]:
    shapes = [(dtype, shape or (1,)) for dtype, shape in given]
    specs = [(dtype, tuple(shape[1:])) for dtype, shape in shapes]
    texts = (f"{type_name(t)}[{', '.join(['any', *map(str, row)])}]" for t, row in specs)
    text = ("a list of " if is_list else "") + shorten(", ".join(texts))
    return [shape[0] for _, shape in shapes], specs, text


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
