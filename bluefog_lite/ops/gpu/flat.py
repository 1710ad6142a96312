"""The user's tensor, or list of tensors, as bytes on the GPU and back, on the caller's stream."""

from typing import Any

import torch

from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.compute.gpu import VECTOR_BYTES, Gpu
from bluefog_lite.engine.fusion import Layout
from bluefog_lite.ops.operand import Operand


class Flat:
    """`bytes` are the tensor's own if `is_lent`, and otherwise a copy that is ours to overwrite."""

    def __init__(
        self, gpu: Gpu, operand: Operand, may_lend: bool, layout: Layout | None = None
    ) -> None:
        self.layout = layout = layout or operand.layout
        self._operand = operand
        tensor = operand.given
        self.is_lent = (
            may_lend
            and not operand.is_list
            and (tensor.device, tensor.dtype) == (gpu.device, layout.specs[0][0])
            and tensor.is_contiguous()
            and not (tensor.is_neg() or tensor.is_conj() or tensor.data_ptr() % VECTOR_BYTES)
        )
        if self.is_lent:
            self.bytes = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
        else:
            self.bytes = torch.empty(layout.nbytes, dtype=torch.uint8, device=gpu.device)
            for view, each in zip(self._views(self.bytes), operand.tensors, strict=True):
                view.copy_(each.detach())

    def deliver(self, result: torch.Tensor, in_place: bool) -> Any:
        """The values in these bytes: written over the user's tensors, or as new ones."""
        operand = self._operand
        if in_place and result is self.bytes and self.is_lent:
            return mark_changed(operand.given)
        if in_place:
            operand.overwrite_with(self._views(result))
            return operand.given
        pairs = zip(self._views(result), operand.tensors, strict=True)
        results = [view.to(t.device, t.dtype, copy=operand.is_list) for view, t in pairs]
        return results if operand.is_list else results[0]

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        places = zip(self.layout.specs, self.layout.spans, strict=True)
        return [
            flat[start:stop].view(dtype).view(shape) for (dtype, shape), (start, stop) in places
        ]
