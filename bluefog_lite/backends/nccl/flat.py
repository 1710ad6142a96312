"""The user's tensors as one flat array of bytes on the GPU, which is what NCCL sends."""

from typing import Any

import torch

from bluefog_lite.backends.layout import Layout
from bluefog_lite.backends.nccl.call import GpuCall
from bluefog_lite.backends.operand import Operand


class GpuBytes:
    """An operand as flat bytes on the GPU. Its copies in and out run on the caller's stream.

    NCCL never writes to the user's tensor, because an abort would leave garbage there.

    Args:
        may_alias: Whether the tensor stays unchanged until the call ends, so that it need not be
            copied. By default, this holds for calls that block or are in place.
        layout: The layout of the bytes, if it is not the operand's own.

    Attributes:
        is_alias: Whether `bytes` is the tensor's own memory, and not a copy.
    """

    def __init__(
        self,
        call: GpuCall,
        operand: Operand,
        may_alias: bool | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.layout = layout = layout or operand.layout
        self._operand, self._gpu = operand, call.queue.gpu
        values, device = operand.values(), self._gpu.device
        is_stable = call.blocking or operand.in_place or operand.is_private
        self.is_alias = (
            (is_stable if may_alias is None else may_alias)
            and not operand.is_list
            and (values[0].device, values[0].dtype) == (device, layout.specs[0][0])
            and values[0].is_contiguous()
            and not (values[0].is_neg() or values[0].is_conj())
        )
        self._is_spare = not self.is_alias or (operand.is_private and not call.may_be_retried)
        if self.is_alias:
            self.bytes = values[0].detach().as_strided([values[0].numel()], [1]).view(torch.uint8)
        else:
            self.bytes = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
            for view, each in zip(views_of(self.bytes, layout), values, strict=True):
                view.copy_(each.detach())

    def output(self) -> torch.Tensor:
        """Return bytes for NCCL to write a result to, which are the input's if those are spare."""
        return self.bytes if self._is_spare else self._gpu.empty(len(self.bytes))

    def deliver(self, result: torch.Tensor) -> Any:
        """Return the values in these bytes, in the user's tensors or in new ones."""
        operand, views = self._operand, views_of(result, self.layout)
        self._gpu.hand_back([result])
        if operand.in_place:
            operand.overwrite_with(views)
            return operand.given
        pairs = zip(views, operand.tensors, strict=True)
        results = [view.to(t.device, t.dtype, copy=operand.is_list) for view, t in pairs]
        return results if operand.is_list else results[0]


def views_of(flat: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
    places = zip(layout.specs, layout.spans, strict=True)
    return [flat[slice(*span)].view(dtype).view(shape) for (dtype, shape), span in places]
