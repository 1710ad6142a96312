"""All ranks' tensors on all ranks."""

from typing import Any

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.ops.gpu import collectives
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.host_gather import start_allgather
from bluefog_lite.ops.operand import Operand, Tensors


@guarded
def allgather(tensor: Tensors, name: str | None = None) -> Tensors:
    """All ranks' tensors, joined along dimension 0 in rank order. Their lengths may differ."""
    handle: Handle[Tensors] = _start(tensor, name, blocking=True)
    return handle.collect()


@guarded
def allgather_nonblocking(tensor: Tensors, name: str | None = None) -> Handle[Tensors]:
    """Starts `allgather`. The tensor may be overwritten at once."""
    return _start(tensor, name, blocking=False)


def _start(tensor: Any, name: str | None, blocking: bool) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        if isinstance(call, GpuCall):
            return collectives.start_allgather(call, Operand(call.context.engine, tensor), blocking)
        return start_allgather(call, "allgather", tensor, blocking)
