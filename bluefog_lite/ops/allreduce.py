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
    """The mean over all ranks, or the sum. Every rank gets the same bits.

    Args:
        tensor: A tensor or a list of them. Integers can be summed, but not averaged.
        average: The mean, or else the sum.
        is_hierarchical_local: Over the ranks of this machine only.
        name: Operations with different names may start in different orders on different ranks.
        algorithm: "native" is MPI's or gloo's own. Such calls must come in one order on all ranks,
            and block even in the nonblocking twins. On GPUs it is always NCCL's own.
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
    """`allreduce` in place. If it raises, the tensor is as it was."""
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
    """Starts `allreduce`. The tensor may be overwritten at once."""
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
    """Starts `allreduce_`. Leave the tensor alone until the handle is done."""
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
