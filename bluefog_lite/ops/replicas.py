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
    """Overwrite each local replica with the mean or the sum of the replicas of all ranks.

    Use this function when one process drives several devices. All ranks must call this function. It
    blocks until this rank has its result. The local replicas are summed on the device of the first
    one, and then across the ranks. Every replica counts equally in the mean.

    Args:
        tensors: A list or tuple with one tensor for each local device, all of the same shape and
            dtype. Ranks may have different numbers of tensors. Integer tensors can be summed, but
            not averaged.
        average: If True, compute the mean. If False, compute the sum.
        name: An optional name for the operation, as in `allreduce`.

    Returns:
        `tensors`, each of which now holds the result.

    Raises:
        TypeError: `tensors` is not a nonempty list or tuple, or the dtype cannot be averaged or
            summed.
        ValueError: The local replicas differ in shape or dtype.
        MismatchError: The ranks disagree on the shape, the dtype or `average`.

    Example:
        >>> def main():
        ...     values = [1.0, 2.0, 3.0] if bf.rank() == 0 else [10.0]
        ...     replicas = [torch.tensor(value) for value in values]
        ...     bf.allreduce_replicas_(replicas)
        ...     return [replica.item() for replica in replicas]
        >>> bf.simulate(main, 2)
        [[4.0, 4.0, 4.0], [4.0]]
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
