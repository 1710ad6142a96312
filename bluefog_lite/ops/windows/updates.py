"""Mixes a window's slots into its tensor."""

import torch

from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.compute.mixing import KERNEL_TYPES, factors
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.windows.mutexes import holding
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.peers import checked_weight
from bluefog_lite.ops.windows.named import Named, find
from bluefog_lite.ops.windows.transfers import Weights


@guarded
def win_update(
    name: str,
    self_weight: float | None = None,
    neighbor_weights: Weights = None,
    reset: bool = False,
    clone: bool = False,
    require_mutex: bool = False,
) -> torch.Tensor:
    """Tensor ← self_weight·tensor + Σ weight·slot. It returns the tensor, and waits for nobody.

    Args:
        name: The window.
        self_weight: It comes together with `neighbor_weights`. By default they are the topology's.
        neighbor_weights: `{rank: weight}` for any of the in-neighbors.
        reset: Whether to zero the slots that were used.
        clone: Whether to return a new tensor, and leave the window's and its p alone.
        require_mutex: Whether to wait while senders hold those slots' mutexes.
    """
    named = find(name)
    context, window = named.context, named.window
    if (self_weight is None) != (neighbor_weights is None):
        raise ValueError("self_weight and neighbor_weights must be given together")
    if self_weight is None:
        self_weight, neighbor_weights = context.topology.mean_weights(context.rank)
    own = named.factor(checked_weight("self_weight", self_weight))
    weights = named.weights("neighbor_weights", neighbor_weights, outward=False)
    context.progress.look_in()
    with holding(context.requests, window, weights if require_mutex else (), here=True):
        with context.engine.lock:
            timeline = context.timeline
            start = timeline.now() if timeline else 0
            result = _mix(named, own, weights, clone)
            if timeline is not None:
                row, nbytes = timeline.row_named("windows"), len(weights) * result.nbytes
                facts = {"peers": sorted(weights), "bytes": nbytes}
                timeline.span(row, f"win_update {name!r}", start, timeline.now(), **facts)
            slots = {source: window.slots[source] for source in weights}
            if context.windows_carry_p and not clone:
                window.p = own * window.p + sum(weights[r] * slot.p for r, slot in slots.items())
            for slot in slots.values() if reset else ():
                slot.put(None)
                slot.p = 0.0 if context.windows_carry_p else slot.p
            for slot in window.slots.values():
                slot.version = 0
        return result


@guarded
def win_update_then_collect(name: str, require_mutex: bool = True) -> torch.Tensor:
    """Adds all slots to the tensor, and zeroes them: the receiving half of push-sum."""
    sources = list(find(name).window.slots)
    return win_update(name, 1, sources, reset=True, require_mutex=require_mutex)


def _mix(named: Named, own: float, weights: dict[int, float], clone: bool) -> torch.Tensor:
    engine = named.context.engine
    operand = Operand(engine, named.tensor)
    if (named.tensor.dtype, named.tensor.shape) != (named.window.dtype, named.shape):
        raise ValueError(f"the tensor of the window {named.name!r} has changed its shape or type")
    values = operand.own_bytes() if operand.is_plain else operand.staged()
    out = engine.pool.take(len(values.view)) if clone and operand.is_plain else values
    terms = named.window.terms(weights) | {engine.rank: (values.view, own)}
    inputs, scales = zip(*(terms[rank] for rank in sorted(terms)), strict=True)
    applied = factors(scales) if named.window.dtype in KERNEL_TYPES else (scales, 1.0)
    engine.mixer.mix(out.view, list(inputs), applied, named.window.dtype)
    if operand.is_plain and not clone:
        return mark_changed(named.tensor)
    result: torch.Tensor = operand.deliver(out, in_place=not clone)
    return result
