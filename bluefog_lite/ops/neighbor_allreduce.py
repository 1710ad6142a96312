"""The weighted average with neighbors."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import IN_ENGINE, OUTSIDE, guarded, this_thread
from bluefog_lite.ops.averaging import NEIGHBOR_ALLREDUCE as _KIND
from bluefog_lite.ops.averaging import average, send_small, start_average
from bluefog_lite.ops.gpu.calls import call_for
from bluefog_lite.ops.operand import Tensors
from bluefog_lite.ops.peers import one_spelling
from bluefog_lite.ops.weights import Mixing, mixing_for
from bluefog_lite.runtime.context import Call

Weights = Mapping[int, float]


class Options(TypedDict, total=False):
    self_weight: float | None
    src_weights: Weights | None
    dst_weights: Weights | Iterable[int] | None
    enable_topo_check: bool
    round: int | None
    neighbor_weights: Weights | None
    send_neighbors: Weights | Iterable[int] | None


def neighbor_allreduce(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Tensors:
    """The weighted average of this rank's tensor and its in-neighbors'.

    The result is `self_weight·x + Σ src_weights[j]·(j's dst weight for this rank)·x_j`. Weights
    are never renormalised. With none given, they are the topology's.

    Args:
        tensor: A floating-point or complex tensor, or a list of them, which travels as one.
        name: Operations with different names may start in different orders on different ranks.
        self_weight: This rank's own weight. It comes together with `src_weights`.
        src_weights: `{rank: weight}`. Without `dst_weights`, any of the in-neighbors.
        dst_weights: `{rank: weight}`, or a list of ranks, to send to in place of the out-neighbors.
            With it, sources and destinations may be any ranks.
        round: Which round of the topology this is. Needed only if the topology changes.
        enable_topo_check: Has no effect: peers are always checked, at no cost.
        neighbor_weights: The older name of `src_weights`.
        send_neighbors: The older name of `dst_weights`.

    Raises:
        MismatchError: A source sent something else, or nothing.
    """
    # The usual small call guards itself, since the decorator would add a twentieth to its time.
    if name is None and not options and (state := this_thread.state).place is OUTSIDE:
        try:
            state.place = IN_ENGINE
            if sent := send_small(tensor):
                return sent.collect()  # type: ignore[return-value]
        finally:
            state.place = OUTSIDE
    return _average(tensor, name, options)


@guarded
def _average(tensor: Tensors, name: str | None, options: Options) -> Tensors:
    with call_for(tensor, name, True) as call:
        # The common call skips straight to what the first one has prepared.
        is_usual = not options and not call.members.epoch
        mixing = (is_usual and call.context.topology.fixed_mixing) or _mixing(call, **options)
        result: Tensors = average(call, _KIND, tensor, mixing, blocking=True)
        return result


def neighbor_allreduce_nonblocking(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Handle[Tensors]:
    """Starts `neighbor_allreduce`. The tensor may be overwritten at once."""
    if name is None and not options and (state := this_thread.state).place is OUTSIDE:
        try:
            state.place = IN_ENGINE
            if sent := send_small(tensor):
                return sent  # type: ignore[return-value]
        finally:
            state.place = OUTSIDE
    return _start(tensor, name, options)


@guarded
def _start(tensor: Tensors, name: str | None, options: Options) -> Handle[Tensors]:
    with call_for(tensor, name, False) as call:
        handle: Handle[Tensors] = average(call, _KIND, tensor, _mixing(call, **options), False)
        return handle


@guarded
def neighbor_allreduce_(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Tensors:
    """`neighbor_allreduce` in place. If it raises, the tensor is as it was."""
    with call_for(tensor, name, True) as call:
        mixing = _mixing(call, **options)
        handle: Handle[Tensors] = start_average(call, _KIND, tensor, mixing, True, in_place=True)
        return handle.collect()


@guarded
def neighbor_allreduce_nonblocking_(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Handle[Tensors]:
    """Starts `neighbor_allreduce_`. Leave the tensor alone until the handle is done."""
    with call_for(tensor, name, False) as call:
        return start_average(call, _KIND, tensor, _mixing(call, **options), False, in_place=True)


def _mixing(
    call: Call,
    self_weight: Any = None,
    src_weights: Any = None,
    dst_weights: Any = None,
    enable_topo_check: bool = True,
    round: int | None = None,
    neighbor_weights: Any = None,
    send_neighbors: Any = None,
    **unknown: Any,
) -> Mixing:
    if unknown:
        raise TypeError(f"{_KIND} got an unexpected keyword argument {next(iter(unknown))!r}")
    if neighbor_weights is not None or send_neighbors is not None:
        src_weights = one_spelling("src_weights", src_weights, "neighbor_weights", neighbor_weights)
        dst_weights = one_spelling("dst_weights", dst_weights, "send_neighbors", send_neighbors)
    topology = call.context.topology.over(call.members.ranks)
    return mixing_for(topology, call.context.rank, round, self_weight, src_weights, dst_weights)
