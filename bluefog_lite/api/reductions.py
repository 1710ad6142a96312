"""The operations that take the mean or the sum over all ranks."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch

from bluefog_lite.api.calls import before_making_equal, begin
from bluefog_lite.backends import host
from bluefog_lite.backends.host.one_step import repeat
from bluefog_lite.backends.layout import layout_for, summed_type
from bluefog_lite.backends.operand import Operand, Tensors
from bluefog_lite.compute.mixing import headroom
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Call, Group
from bluefog_lite.runtime.state import resolve

Algorithm = Literal["auto", "halving_doubling", "ring", "native"]

_ALGORITHMS = get_args(Algorithm)


@guarded
def allreduce(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
    group: Group | None = None,
) -> Tensors:
    """Return the mean or the sum of a tensor over all ranks.

    All ranks must call this function. It blocks until this rank has its result. The result is
    bitwise identical on all ranks of the reduction.

    The algorithm "auto" takes the first of these ways that applies:

    1. With 2 ranks, or up to 64 KiB on up to 8 ranks of one machine, each rank sends to all others.
    2. Up to 64 KiB, the ranks exchange whole sums by recursive doubling.
    3. On one machine, each rank sums one slice through shared memory.
    4. With several ranks on each machine, they do the same, and the machines reduce the slices by
       halving and doubling. This is not done for 16-bit floats.
    5. Otherwise the ranks use halving and doubling. If their number is no power of two, some send
       up to twice as much in a step.

    Partial sums of 16-bit floats travel as float32, which doubles their bytes and their memory. In
    a simulation, in a group and on the backend "tls", "native" means "auto".

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged.
        average: If True, compute the mean. If False, compute the sum.
        is_hierarchical_local: If True, reduce only over the ranks of this rank's machine.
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
    options = average, is_hierarchical_local, name, algorithm, group
    return _allreduce(tensor, *options, blocking=True, in_place=False).collect()


@guarded
def allreduce_(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
    group: Group | None = None,
) -> Tensors:
    """Overwrite a tensor with its mean or its sum over all ranks, and return it.

    If this in-place variant of `allreduce` raises an error, the tensor is unchanged.
    """
    options = average, is_hierarchical_local, name, algorithm, group
    return _allreduce(tensor, *options, blocking=True, in_place=True).collect()


@guarded
def allreduce_nonblocking(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
    group: Group | None = None,
) -> Handle[Tensors]:
    """Start an `allreduce`, and return a `Handle` for its result.

    This nonblocking variant of `allreduce` lets you overwrite the input at once.
    """
    options = average, is_hierarchical_local, name, algorithm, group
    return _allreduce(tensor, *options, blocking=False, in_place=False)


@guarded
def allreduce_nonblocking_(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
    group: Group | None = None,
) -> Handle[Tensors]:
    """Start an `allreduce_`, and return a `Handle` whose result is `tensor`.

    Do not use the tensor until this nonblocking, in-place variant of `allreduce` has finished.
    """
    options = average, is_hierarchical_local, name, algorithm, group
    return _allreduce(tensor, *options, blocking=False, in_place=True)


def _allreduce(
    tensor: Tensors,
    average: bool,
    local: bool,
    name: str | None,
    algorithm: str,
    group: Group | None,
    blocking: bool,
    in_place: bool,
) -> Handle[Tensors]:
    if in_place and not local:
        before_making_equal(group, tensor)
    signature = "allreduce", name, average, local, algorithm, in_place
    if handle := repeat(resolve(group), signature, tensor, blocking):
        return handle
    backend, call = begin(group, tensor, name, blocking, signature=signature)
    with call:
        if algorithm not in _ALGORITHMS:
            raise ValueError(f"algorithm must be one of {_ALGORITHMS}, not {algorithm!r}")
        if algorithm == "native" and local:
            raise ValueError('algorithm="native" is over all ranks: use "auto" within a machine')
        operand = Operand(call.engine, tensor, in_place)
        return backend.allreduce(call, operand, bool(average), bool(local), algorithm)


@guarded
def reduce_scatter(
    tensor: Tensors, average: bool = True, name: str | None = None, *, group: Group | None = None
) -> Tensors:
    """Return this rank's part of the mean or the sum of a tensor over all ranks.

    All ranks must call this function. It blocks until this rank has its result. It sends half as
    much data as `allreduce`, and computes the equivalent of::

        allreduce(tensor, average).tensor_split(size())[rank()]

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks. Integer
            tensors can be summed, but not averaged. Dimension 0 is split, and its size need not be
            a multiple of the number of ranks.
        average: If True, compute the mean. If False, compute the sum.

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
    return _reduce_scatter(tensor, average, name, group, blocking=True).collect()


@guarded
def reduce_scatter_nonblocking(
    tensor: Tensors, average: bool = True, name: str | None = None, *, group: Group | None = None
) -> Handle[Tensors]:
    """Start a `reduce_scatter`, and return a `Handle` for its result.

    This nonblocking variant of `reduce_scatter` lets you overwrite the input at once.
    """
    return _reduce_scatter(tensor, average, name, group, blocking=False)


def _reduce_scatter(
    tensor: Tensors, average: bool, name: str | None, group: Group | None, blocking: bool
) -> Handle[Tensors]:
    signature = "reduce_scatter", name, average
    if handle := repeat(resolve(group), signature, tensor, blocking):
        return handle
    backend, call = begin(group, tensor, name, blocking, signature=signature)
    with call:
        operand = Operand(call.engine, tensor)
        if any(each.dim() == 0 for each in operand.tensors):
            raise ValueError("reduce_scatter splits dimension 0, which a 0-d tensor does not have")
        return backend.reduce_scatter(call, operand, bool(average))


@guarded
def allreduce_replicas_(
    tensors: Sequence[torch.Tensor],
    average: bool = True,
    name: str | None = None,
    *,
    group: Group | None = None,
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
    with Call(group := resolve(group), name, scope="of replicas") as call:
        if not isinstance(tensors, list | tuple) or not tensors:
            raise TypeError("tensors must be a list with a tensor for each device")
        operand = Operand(call.engine, tensors, in_place=True)
        if len(set(specs := operand.layout.specs)) > 1:
            raise ValueError(f"replicas must have one shape and type, not {operand.layout.text}")
        kind = f"allreduce_replicas_ {operand.describe_sum(average)} {layout_for(specs[:1]).text}"
        count = Operand(call.engine, torch.tensor([[group.rank, len(tensors)]], device="cpu"))
        counts = dict(host.allgather(call, count, f"{kind}, by counts").collect().tolist())
    before_making_equal(group, tensors)
    first, *others = (each.detach() for each in tensors)
    scale = headroom(sum(counts.values())) if average else 1
    total = first.to(summed_type(first.dtype)) * scale
    for other in others:
        total.add_(other.to(total.device), alpha=scale)
    allreduce_(total, average=False, name=name, group=group)
    if average:
        total /= scale * sum(counts[rank] for rank in group.view.ranks)
    operand.overwrite_with([total] * len(tensors))
    return tensors
