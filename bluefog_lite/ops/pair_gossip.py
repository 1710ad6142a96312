"""The weighted average with one partner. It is counted per pair, so no other rank takes part."""

from typing import Any

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.ops.averaging import average, start_average
from bluefog_lite.ops.gpu.calls import call_for
from bluefog_lite.ops.operand import Tensors
from bluefog_lite.ops.peers import checked_rank, checked_weight
from bluefog_lite.ops.weights import Mixing
from bluefog_lite.runtime.context import Call, current

_KIND = "pair_gossip"


@guarded
def pair_gossip(
    tensor: Tensors,
    target_rank: int,
    self_weight: float | None = None,
    pair_weight: float | None = None,
    name: str | None = None,
) -> Tensors:
    """Return the weighted average of this rank's tensor and the tensor of one other rank.

    Only the two ranks call this function, and each names the other. They need not be neighbors in
    the topology. The call blocks until this rank has its result, which is::

        self_weight * tensor + pair_weight * (the target's tensor)

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors. The shapes and dtypes
            must be the same on both ranks.
        target_rank: The rank to average with. If a rank names itself, both weights apply to its own
            tensor.
        self_weight: The weight of this rank's tensor. Pass both weights or neither. By default,
            both are 0.5.
        pair_weight: The weight of the target's tensor.
        name: An optional name that matches this call with the same call on the target. Calls with
            different names may start in different orders on the two ranks.

    Returns:
        A new tensor with the shape, dtype and device of the input, or a list of such tensors if the
        input is a list.

    Raises:
        TypeError: The tensor is neither floating-point nor complex.
        ValueError: Only one of the weights is given, or `target_rank` does not exist.
        MismatchError: The two ranks disagree on the shape or the dtype.

    Example:
        >>> def main():
        ...     partner = [1, 0, 3, 2][bf.rank()]
        ...     return bf.pair_gossip(torch.tensor(float(bf.rank())), partner).item()
        >>> bf.simulate(main, 4)
        [0.5, 0.5, 2.5, 2.5]
    """
    call, target = _call_with(tensor, target_rank, name, blocking=True)
    with call:
        mixing = _mixing(call.context.rank, target, self_weight, pair_weight)
        result: Tensors = average(call, _KIND, tensor, mixing, blocking=True)
        return result


@guarded
def pair_gossip_nonblocking(
    tensor: Tensors,
    target_rank: int,
    self_weight: float | None = None,
    pair_weight: float | None = None,
    name: str | None = None,
) -> Handle[Tensors]:
    """Start a `pair_gossip` and return a handle to it.

    Only the two ranks start the operation, and each names the other. The call does not wait for the
    result, and the input may be overwritten as soon as the call returns.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors. The shapes and dtypes
            must be the same on both ranks.
        target_rank: The rank to average with.
        self_weight: The weight of this rank's tensor. Pass both weights or neither. By default,
            both are 0.5.
        pair_weight: The weight of the target's tensor.
        name: An optional name for the operation, as in `pair_gossip`.

    Returns:
        A `Handle`. Pass it to `wait` to get the result.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     handle = bf.pair_gossip_nonblocking(x, 1 - bf.rank(), 0.75, 0.25)
        ...     return bf.wait(handle).item()
        >>> bf.simulate(main, 2)
        [0.25, 0.75]
    """
    call, target = _call_with(tensor, target_rank, name, blocking=False)
    with call:
        mixing = _mixing(call.context.rank, target, self_weight, pair_weight)
        return start_average(call, _KIND, tensor, mixing, blocking=False)


def _call_with(tensor: Any, target_rank: Any, name: str | None, blocking: bool) -> tuple[Call, int]:
    context = current()
    target = checked_rank("target_rank", target_rank, context.size)
    return call_for(tensor, name, blocking, f"of ranks {sorted([context.rank, target])}"), target


def _mixing(rank: int, target: int, self_weight: Any, pair_weight: Any) -> Mixing:
    if (self_weight is None) != (pair_weight is None):
        raise ValueError("self_weight and pair_weight must be given together")
    own = 0.5 if self_weight is None else checked_weight("self_weight", self_weight)
    other = 0.5 if pair_weight is None else checked_weight("pair_weight", pair_weight)
    if target == rank:
        return Mixing(rank, own + other, {}, {}, addressed=True)
    return Mixing(rank, own, {target: other}, {target: 1.0}, addressed=True)
