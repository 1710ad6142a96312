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
    """Concatenate the tensors of all ranks along dimension 0, in rank order.

    All ranks must call this function. It blocks until this rank has its result.

    Args:
        tensor: A tensor of any dtype, or a list of tensors. The size of dimension 0 may differ
            between ranks, but the other dimensions and the dtype must match. A 0-d tensor counts as
            one row.
        name: An optional name that matches this call with the same call on the other ranks. Calls
            with different names may start in different orders on different ranks.

    Returns:
        A new tensor, which is the same on all ranks. For a list, the result is a list with one
        concatenated tensor for each entry.

    Raises:
        MismatchError: The ranks disagree on the dtype, or on a dimension other than 0.

    Example:
        >>> def main():
        ...     tensor = torch.full((bf.rank() + 1,), bf.rank())
        ...     return bf.allgather(tensor).tolist()
        >>> bf.simulate(main, 2)
        [[0, 1, 1], [0, 1, 1]]
    """
    handle: Handle[Tensors] = _start(tensor, name, blocking=True)
    return handle.collect()


@guarded
def allgather_nonblocking(tensor: Tensors, name: str | None = None) -> Handle[Tensors]:
    """Start an `allgather` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result, and the input may be
    overwritten as soon as the call returns.

    Args:
        tensor: A tensor of any dtype, or a list of tensors. The size of dimension 0 may differ
            between ranks.
        name: An optional name for the operation, as in `allgather`.

    Returns:
        A `Handle`. Pass it to `wait` to get the result.

    Example:
        >>> def main():
        ...     handle = bf.allgather_nonblocking(torch.tensor([bf.rank()]))
        ...     return bf.wait(handle).tolist()
        >>> bf.simulate(main, 3)
        [[0, 1, 2], [0, 1, 2], [0, 1, 2]]
    """
    return _start(tensor, name, blocking=False)


def _start(tensor: Any, name: str | None, blocking: bool) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        if isinstance(call, GpuCall):
            return collectives.start_allgather(call, Operand(call.context.engine, tensor), blocking)
        return start_allgather(call, "allgather", tensor, blocking)
