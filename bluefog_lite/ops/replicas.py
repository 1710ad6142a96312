"""An allreduce for a process that drives several devices."""

from collections.abc import Sequence

import torch

from bluefog_lite.compute.mixing import headroom
from bluefog_lite.engine.fusion import layout_for
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.ops.allreduce import allreduce_
from bluefog_lite.ops.host_gather import start_allgather
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.summing import describe_sum, summed_type
from bluefog_lite.runtime.context import Call


@guarded
def allreduce_replicas_(
    tensors: Sequence[torch.Tensor], average: bool = True, name: str | None = None
) -> Sequence[torch.Tensor]:
    """Leaves the mean, or the sum, of all ranks' replicas in each of them.

    Args:
        tensors: One tensor for each local device, all of one shape and type. They are summed on
            the first one's device. Ranks may have different numbers of them.
        average: The mean, or else the sum.
        name: As for `allreduce`.
    """
    with Call(name, among="of replicas") as call:
        if not isinstance(tensors, list | tuple) or not tensors:
            raise TypeError("tensors must be a list with a tensor for each device")
        operand = Operand(call.context.engine, tensors, in_place=True)
        if len(set(specs := operand.layout.specs)) > 1:
            raise ValueError(f"replicas must have one shape and type, not {operand.layout.text}")
        kind = f"allreduce_replicas_ {describe_sum(operand, average)} {layout_for(specs[:1]).text}"
        count = torch.tensor([[call.context.rank, len(tensors)]], device="cpu")
        counts = dict(start_allgather(call, f"{kind}, by counts", count, True).wait().tolist())
    first, *others = (each.detach() for each in tensors)
    scale = headroom(sum(counts.values())) if average else 1
    total = first.to(summed_type(first.dtype)) * scale
    for other in others:
        total.add_(other.to(total.device), alpha=scale)
    allreduce_(total, average=False, name=name)
    if average:
        total /= scale * sum(counts[rank] for rank in call.context.members.ranks)
    operand.overwrite_with([total] * len(tensors))
    return tensors
