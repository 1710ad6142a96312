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
    """`allreduce(tensor, average).tensor_split(size())[rank()]`, for half the traffic."""
    handle: Handle[Tensors] = _start(tensor, average, name, blocking=True)
    return handle.collect()


@guarded
def reduce_scatter_nonblocking(
    tensor: Tensors, average: bool = True, name: str | None = None
) -> Handle[Tensors]:
    """Starts `reduce_scatter`. The tensor may be overwritten at once."""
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
