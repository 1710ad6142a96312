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
    """`self_weight·x + pair_weight·(the target's x)`, one half each by default.

    Only the two ranks call it, each naming the other. A rank that names itself is both.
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
    """Starts `pair_gossip`. The tensor may be overwritten at once."""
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
