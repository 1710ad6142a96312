"""The mean or the sum over all ranks, of which each rank keeps one part."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch

from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fusion import ALIGNMENT, layout_for
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.algorithms.halving_doubling import halving
from bluefog_lite.ops.blocks import Blocks
from bluefog_lite.ops.everyone import Attempt, start_on_everyone
from bluefog_lite.ops.gpu import collectives
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.summing import describe_sum, scale_for_mean, widened


@guarded
def reduce_scatter(tensor: Tensors, average: bool = True, name: str | None = None) -> Tensors:
    """Return this rank's part of the mean or the sum of a tensor over all ranks.

    All ranks must call this function. It blocks until this rank has its result. It sends half as
    much data as `allreduce`, and computes the equivalent of::

        allreduce(tensor, average).tensor_split(size())[rank()]

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged. Dimension 0 is split, and its size need not be
            a multiple of the number of ranks.
        average: If True, compute the mean. If False, compute the sum.
        name: An optional name that matches this call with the same call on the other ranks. Calls
            with different names may start in different orders on different ranks.

    Returns:
        A new tensor with this rank's rows of the result, or a list of such tensors if the input is
        a list.

    Raises:
        TypeError: The dtype cannot be averaged or summed.
        ValueError: A tensor is 0-d, so it cannot be split.
        MismatchError: The ranks disagree on the shape, the dtype or `average`.

    Example:
        >>> def main():
        ...     return bf.reduce_scatter(torch.arange(4.0) + bf.rank()).tolist()
        >>> bf.simulate(main, 2)
        [[0.5, 1.5], [2.5, 3.5]]
    """
    handle: Handle[Tensors] = _start(tensor, average, name, blocking=True)
    return handle.collect()


@guarded
def reduce_scatter_nonblocking(
    tensor: Tensors, average: bool = True, name: str | None = None
) -> Handle[Tensors]:
    """Start a `reduce_scatter` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result, and the input may be
    overwritten as soon as the call returns.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged.
        average: If True, compute the mean. If False, compute the sum.
        name: An optional name for the operation, as in `reduce_scatter`.

    Returns:
        A `Handle`. Pass it to `wait` to get this rank's part of the result.

    Example:
        >>> def main():
        ...     handle = bf.reduce_scatter_nonblocking(torch.tensor([1, 2, 3]), average=False)
        ...     return bf.wait(handle).tolist()
        >>> bf.simulate(main, 2)
        [[2, 4], [6]]
    """
    return _start(tensor, average, name, blocking=False)


def _start(tensor: Any, average: bool, name: str | None, blocking: bool) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        engine = call.context.engine
        operand = Operand(engine, tensor)
        description = f"reduce_scatter {describe_sum(operand, average)} {operand.layout.text}"
        if any(each.dim() == 0 for each in operand.tensors):
            raise ValueError("reduce_scatter splits dimension 0, which a 0-d tensor does not have")
        if isinstance(call, GpuCall):
            return collectives.start_reduce_scatter(call, description, operand, average)
        return start_on_everyone(
            call, tensor, partial(_task, engine, description, average), blocking
        )


def _task(engine: Engine, description: str, average: bool, attempt: Attempt) -> Task:
    operand, ranks = attempt.operand, attempt.members.ranks
    place, size = ranks.index(engine.rank), len(ranks)
    splits = [each.detach().tensor_split(size) for each in operand.values()]
    parts = [[split[owner] for split in splits] for owner in range(size)]
    layouts = [layout_for(widened([(t.dtype, t.shape) for t in part])) for part in parts]
    cuts = list(
        accumulate((-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in layouts), initial=0)
    )
    work, segments = engine.pool.take(cuts[-1]), []
    for owner, layout in enumerate(layouts):
        layout.pack(parts[owner], work.part(cuts[owner], cuts[owner + 1]), engine.mixer)
        stops = [cuts[owner] + stop for _, stop in layout.segments[:-1]] + [cuts[owner + 1]]
        segments += [(t, stop) for (t, _), stop in zip(layout.segments, stops, strict=False)]
    divisor = scale_for_mean(work, segments, size, engine.mixer) if average else 1
    blocks = Blocks(work, cuts, ranks, engine.rank, segments)
    pairs = zip(parts[place], operand.tensors, strict=True)
    results = [torch.empty(t.shape, dtype=t.dtype, device=like.device) for t, like in pairs]

    def finish() -> Any:
        layouts[place].unpack(work.part(cuts[place], cuts[place + 1]), results, engine.mixer)
        return results if operand.is_list else results[0]

    exchanges = blocks.exchanges(halving(place, size), divisor) or [Exchange()]
    return Task(description, exchanges, finish)
