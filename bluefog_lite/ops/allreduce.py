"""The mean or the sum over all ranks."""

from typing import Any, Literal, get_args

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.task import Task
from bluefog_lite.ops.algorithms.halving_doubling import doubling, halving
from bluefog_lite.ops.algorithms.ring import ring_allgather, ring_reduce_scatter
from bluefog_lite.ops.everyone import Attempt, start_on_everyone
from bluefog_lite.ops.gpu import collectives
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.reduction import Reduction

Algorithm = Literal["auto", "halving_doubling", "ring", "native"]


@guarded
def allreduce(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Tensors:
    """Return the mean or the sum of a tensor over all ranks.

    All ranks must call this function. It blocks until this rank has its result. The result is
    bitwise identical on all ranks of the reduction.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged.
        average: If True, compute the mean. If False, compute the sum.
        is_hierarchical_local: If True, reduce only over the ranks of this rank's machine.
        name: An optional name that matches this call with the same call on the other ranks. Calls
            with different names may start in different orders on different ranks.
        algorithm: One of "auto", "halving_doubling", "ring" and "native". "auto" chooses by the
            size of the tensor and the placement of the ranks. "native" uses the allreduce of MPI or
            Gloo. Native calls must come in the same order on all ranks, block even in the
            nonblocking variants, and cannot be combined with `is_hierarchical_local`. CUDA tensors
            that are sent by NCCL always use NCCL's allreduce.

    Returns:
        A new tensor with the shape, dtype and device of the input, or a list of such tensors if the
        input is a list.

    Raises:
        TypeError: The dtype cannot be averaged or summed.
        MismatchError: The ranks disagree on the shape, the dtype or the options.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     return bf.allreduce(x).item(), bf.allreduce(x, average=False).item()
        >>> bf.simulate(main, 4)
        [(1.5, 6.0), (1.5, 6.0), (1.5, 6.0), (1.5, 6.0)]
    """
    handle: Handle[Tensors] = _start(tensor, average, is_hierarchical_local, name, algorithm, True)
    return handle.collect()


@guarded
def allreduce_(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Tensors:
    """Overwrite a tensor with its mean or its sum over all ranks.

    This is the in-place variant of `allreduce`. All ranks must call this function. It blocks until
    this rank has its result. If the call raises an error, the tensor is unchanged.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged.
        average: If True, compute the mean. If False, compute the sum.
        is_hierarchical_local: If True, reduce only over the ranks of this rank's machine.
        name: An optional name for the operation, as in `allreduce`.
        algorithm: One of the algorithms listed in `allreduce`.

    Returns:
        `tensor`, which now holds the result.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     bf.allreduce_(x)
        ...     return x.item()
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """
    local = is_hierarchical_local
    handle: Handle[Tensors] = _start(tensor, average, local, name, algorithm, True, in_place=True)
    return handle.collect()


@guarded
def allreduce_nonblocking(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Handle[Tensors]:
    """Start an `allreduce` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result, and the input may be
    overwritten as soon as the call returns.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged.
        average: If True, compute the mean. If False, compute the sum.
        is_hierarchical_local: If True, reduce only over the ranks of this rank's machine.
        name: An optional name for the operation, as in `allreduce`.
        algorithm: One of the algorithms listed in `allreduce`. With "native", this call blocks.

    Returns:
        A `Handle`. Pass it to `wait` to get the result.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     handle = bf.allreduce_nonblocking(x)
        ...     x.zero_()  # This does not affect the result.
        ...     return bf.wait(handle).item()
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """
    return _start(tensor, average, is_hierarchical_local, name, algorithm, False)


@guarded
def allreduce_nonblocking_(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Handle[Tensors]:
    """Start an in-place `allreduce_` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result. Do not read or change
    the tensor until the operation has finished.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged.
        average: If True, compute the mean. If False, compute the sum.
        is_hierarchical_local: If True, reduce only over the ranks of this rank's machine.
        name: An optional name for the operation, as in `allreduce`.
        algorithm: One of the algorithms listed in `allreduce`. With "native", this call blocks.

    Returns:
        A `Handle`. Pass it to `wait` to get `tensor`, which then holds the result.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     handle = bf.allreduce_nonblocking_(x)
        ...     bf.wait(handle)
        ...     return x.item()
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """
    return _start(tensor, average, is_hierarchical_local, name, algorithm, False, in_place=True)


def _start(
    tensor: Any,
    average: bool,
    local: bool,
    name: str | None,
    algorithm: str,
    blocking: bool,
    in_place: bool = False,
) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        context = call.context
        if algorithm not in get_args(Algorithm):
            raise ValueError(f"algorithm must be one of {get_args(Algorithm)}, not {algorithm!r}")
        if algorithm == "native" and local:
            raise ValueError('algorithm="native" is over all ranks: use "auto" within a machine')
        if isinstance(call, GpuCall):
            operand, may_lend = Operand(context.engine, tensor, in_place), blocking or in_place
            return collectives.start_allreduce(
                call, operand, average, bool(local), may_lend, in_place
            )
        how = " within the machine" * local + f" by {algorithm}" * (algorithm != "auto")
        if algorithm == "native" and context.job.has_allreduce:
            only = Attempt(call.members, Operand(context.engine, tensor, in_place), True, in_place)
            return Reduction(context, only, average, local, how).natively(call)

        def build(attempt: Attempt) -> Task:
            reduction = Reduction(context, attempt, average, local, how)
            place = reduction.member, reduction.members
            if algorithm == "ring":
                return reduction.by(ring_reduce_scatter(*place) + ring_allgather(*place))
            if algorithm == "halving_doubling":
                return reduction.by(halving(*place) + doubling(*place))
            return reduction.by_the_fastest()

        return start_on_everyone(call, tensor, build, blocking, in_place, bool(local))
