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
    """Replace a window's tensor with the weighted sum of that tensor and its slots.

    The other ranks make no matching call. This function uses whatever the slots hold now, and waits
    for no other rank unless `require_mutex` is True. It resets the counts of `get_win_version`, and
    performs::

        tensor = self_weight * tensor + Σ_j neighbor_weights[j] * (the slot for rank j)

    Args:
        name: The name of the window.
        self_weight: The weight of the window's tensor. Pass it together with `neighbor_weights`. By
            default, the weights come from the topology. If the topology changes from round to
            round, its weights are averaged over one period.
        neighbor_weights: Any subset of the in-neighbors, as a dict from rank to weight, or as a
            list, which gives each rank the weight 1.
        reset: If True, set the slots that were used to zero.
        clone: If True, return the result as a new tensor, and leave the window's tensor and its
            push-sum weight p unchanged.
        require_mutex: If True, wait while an in-neighbor holds the mutex of a slot that is used
            (see `win_mutex`).

    Returns:
        The window's tensor, or a new tensor if `clone` is True.

    Raises:
        ValueError: There is no window with this name, only one of the two weight arguments is
            given, or `neighbor_weights` names a rank that is not an in-neighbor.
        TypeError: The window holds integers, and a weight is not a whole number.
        StallError: With `require_mutex`, a mutex was not released before the timeout.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     bf.win_create(x, "x")
        ...     bf.win_put(x, "x")
        ...     bf.barrier()
        ...     bf.win_update("x", self_weight=0.75, neighbor_weights={1 - bf.rank(): 0.25})
        ...     return x.item()
        >>> bf.simulate(main, 2)
        [0.25, 0.75]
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
    """Add all slots of a window to its tensor, and set the slots to zero.

    This is the receiving half of push-sum, and equals `win_update` with all weights 1 and
    `reset=True`. The other ranks make no matching call, and this function waits only for mutexes.

    Args:
        name: The name of the window.
        require_mutex: If True, wait while an in-neighbor holds the mutex of its slot (see
            `win_mutex`).

    Returns:
        The window's tensor, which has been updated in place.

    Raises:
        ValueError: There is no window with this name.
        StallError: With `require_mutex`, a mutex was not released before the timeout.

    Example:
        The second call adds nothing, because the first call has set the slots to zero.

        >>> def main():
        ...     x = torch.tensor(bf.rank() + 1.0)
        ...     bf.win_create(x, "x", zero_init=True)
        ...     bf.win_accumulate(x, "x")
        ...     bf.barrier()
        ...     return [bf.win_update_then_collect("x").item() for _ in range(2)]
        >>> bf.simulate(main, 2)
        [[3.0, 3.0], [3.0, 3.0]]
    """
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
