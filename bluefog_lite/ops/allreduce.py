"""The mean or the sum over all ranks, and the barrier."""

from collections.abc import Sequence
from typing import Any

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import KERNEL_TYPES, headroom
from bluefog_lite.engine.fusion import ALIGNMENT, Layout, layout_for, type_name
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.sinks import Mix, Place, Sink
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.algorithms import Step
from bluefog_lite.ops.algorithms.halving_doubling import halving_doubling, recursive_doubling
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.runtime.barrier import meet
from bluefog_lite.runtime.context import Call
from bluefog_lite.transport.base import LONGEST_BODY

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def barrier() -> None:
    """Returns when all ranks have called it."""
    with Call() as call:
        meet(call, "barrier")


def allreduce(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
) -> Tensors:
    """The mean over all ranks, or the sum. Every rank gets the same bits.

    Args:
        tensor: A tensor or a list of them. Integers can be summed, but not averaged.
        average: The mean, or else the sum.
        is_hierarchical_local: Over the ranks of this machine only.
        name: Operations with different names may start in different orders on different ranks.
    """
    handle: Handle[Tensors] = _start(tensor, average, is_hierarchical_local, name, blocking=True)
    return handle.wait()


def allreduce_nonblocking(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
) -> Handle[Tensors]:
    """Starts `allreduce`. The tensor may be overwritten at once."""
    return _start(tensor, average, is_hierarchical_local, name, blocking=False)


def _start(
    tensor: Any, average: bool, local: bool, name: str | None, blocking: bool
) -> Handle[Any]:
    with Call(name) as call:
        context, engine = call.context, call.context.engine
        operand = Operand(engine, tensor)
        if average:
            operand.require_averageable()
        for dtype, _ in operand.layout.segments:
            if dtype not in KERNEL_TYPES and dtype not in _INTEGERS:
                raise TypeError(f"cannot sum a tensor of {type_name(dtype)}; convert it first")
        ranks = context.machines.ranks_beside(context.rank) if local else range(context.size)
        wide = layout_for(tuple((_WIDER.get(t, t), shape) for t, shape in operand.layout.specs))
        work = operand.staged(wide)
        scale = headroom(len(ranks)) if average else 1.0
        if scale != 1:
            start = 0
            for dtype, stop in wide.segments:
                part = work.view[start:stop]
                engine.mixer.mix(part, [part], ((scale,), 1.0), dtype)
                start = stop
        algorithm = recursive_doubling if wide.nbytes <= LONGEST_BODY else halving_doubling
        units = -(-wide.nbytes // ALIGNMENT)
        member = ranks.index(context.rank)
        steps = algorithm(member, len(ranks), units) if len(ranks) > 1 else [Step()]
        divisor = scale * len(ranks) if average else 1.0
        exchanges = [_exchange(step, member, ranks, work, wide, divisor) for step in steps]
        devices = [each.device for each in operand.tensors]
        dtypes, is_list = [dtype for dtype, _ in operand.layout.specs], operand.is_list

        def finish() -> Any:
            results = [
                each.to(device, dtype)
                for each, device, dtype in zip(wide.tensors_on(work), devices, dtypes, strict=True)
            ]
            return results if is_list else results[0]

        what = f"the {'mean' if average else 'sum'}{' within the machine' * local}"
        task = Task(f"allreduce for {what} of {operand.layout.text}", exchanges, finish)
        return call.start(task, blocking)


def _exchange(
    step: Step, member: int, ranks: Sequence[int], work: Buffer, layout: Layout, divisor: float
) -> Exchange:
    def bounds(units: range) -> tuple[int, int]:
        return min(units.start * ALIGNMENT, layout.nbytes), min(
            units.stop * ALIGNMENT, layout.nbytes
        )

    into = work.part(*bounds(step.into))
    sink: Sink | None = None
    if step.adds:
        factors = ((1.0,) * (len(step.sources) + 1), divisor if step.completes else 1.0)
        position = sum(source < member for source in step.sources)
        sink = Mix(into, into, position, factors, layout.segments_within(*bounds(step.into)))
    elif step.sources:
        sink = Place(lambda parcels: [into])
    sends = [(ranks[peer], work.part(*bounds(units)), 1.0) for peer, units in step.sends]
    return Exchange(sends, [ranks[source] for source in step.sources], sink)
