"""The functions that move values between windows: put, accumulate, get, and update."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from bluefog_lite.api.windows import find_window
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.windows import ACCUMULATE, PUT
from bluefog_lite.group.group import Group
from bluefog_lite.runtime.state import current

Weights = Mapping[int, float] | Iterable[int] | None


@guarded
def win_put(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
    *,
    group: Group | None = None,
) -> bool:
    """Write a tensor to this rank's slot on each destination.

    The destinations make no matching call, and use the values in a later `win_update`. The call
    blocks until all slots have been written. For each destination j, it performs::

        this rank's slot on rank j = dst_weights[j] * tensor

    `neighbor_win_put` is another name for this function.

    Args:
        tensor: The window's tensor, or another tensor of the same shape and dtype.
        name: The name of the window.
        self_weight: If given, `tensor` is multiplied by this weight in place, after its values have
            been copied for sending.
        dst_weights: The out-neighbors to send to, as a dict from rank to weight, or as a list,
            which gives each rank the weight 1. By default, all out-neighbors have the weight 1.
        require_mutex: If True, each write waits while the destination holds the mutex of the slot
            (see `win_mutex`).

    Returns:
        Always True.

    Raises:
        ValueError: There is no window with this name, the tensor has another shape or dtype than
            the window, or a destination is not an out-neighbor.
        TypeError: The window holds integers, and a weight is not a whole number.

    Example:
        >>> def main():
        ...     x = torch.tensor(8.0 if bf.rank() == 0 else 0.0)
        ...     bf.win_create(x, "x", zero_init=True)
        ...     if bf.rank() == 0:
        ...         bf.win_put(x, "x", self_weight=0.75, dst_weights={1: 0.25})
        ...     bf.barrier()
        ...     return bf.win_update_then_collect("x").item()
        >>> bf.simulate(main, 2)
        [6.0, 2.0]
    """
    return _send(PUT, tensor, name, self_weight, dst_weights, require_mutex, group).collect()


@guarded
def win_put_nonblocking(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
    *,
    group: Group | None = None,
) -> Handle[bool]:
    """Start a `win_put`, and return a `Handle` that gives True once all slots have been written.

    This nonblocking variant of `win_put` waits only if 8 earlier requests for this window to the
    same neighbor are still pending. When it returns, `tensor` has already been scaled by
    `self_weight`, and may be overwritten. Its other name is `neighbor_win_put_nonblocking`.
    """
    return _send(PUT, tensor, name, self_weight, dst_weights, require_mutex, group)


@guarded
def win_accumulate(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
    *,
    group: Group | None = None,
) -> bool:
    """Add a tensor to this rank's slot on each destination, and return True.

    This variant of `win_put` is also named `neighbor_win_accumulate`. No addition is lost, with or
    without a mutex. For each destination j, it performs::

        this rank's slot on rank j += dst_weights[j] * tensor
    """
    return _send(ACCUMULATE, tensor, name, self_weight, dst_weights, require_mutex, group).collect()


@guarded
def win_accumulate_nonblocking(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
    *,
    group: Group | None = None,
) -> Handle[bool]:
    """Start a `win_accumulate`, and return a `Handle`.

    This variant of `win_put` adds like `win_accumulate`, and returns when `win_put_nonblocking`
    would. Its other name is `neighbor_win_accumulate_nonblocking`.
    """
    return _send(ACCUMULATE, tensor, name, self_weight, dst_weights, require_mutex, group)


def _send(
    verb: str, tensor: Any, name: str, own: Any, weights: Any, mutex: bool, group: Group | None
) -> Handle[bool]:
    window = find_window(name, group)
    return window.send(verb, tensor, own, weights, mutex, current().windows_carry_p)


@guarded
def win_get(
    name: str,
    src_weights: Weights = None,
    require_mutex: bool = False,
    *,
    group: Group | None = None,
) -> bool:
    """Read the window's tensor of each source into the local slot for that source.

    The sources make no matching call. This rank's tensor does not change until you call
    `win_update`. The call blocks until all slots have been written. For each source j, it
    performs::

        the local slot for rank j = src_weights[j] * (the window's tensor on rank j)

    `neighbor_win_get` is another name for this function.

    Args:
        name: The name of the window.
        src_weights: The in-neighbors to read from, as a dict from rank to weight, or as a list,
            which gives each rank the weight 1. By default, all in-neighbors have the weight 1.
        require_mutex: If True, each read waits while the source holds the mutex of the slot (see
            `win_mutex`).

    Returns:
        Always True.

    Raises:
        ValueError: There is no window with this name, or a source is not an in-neighbor.
        TypeError: The window holds integers, and a weight is not a whole number.

    Example:
        >>> def main():
        ...     bf.win_create(torch.tensor(float(bf.rank())), "x")
        ...     bf.win_get("x")
        ...     bf.barrier()  # Let both ranks read before either changes its tensor.
        ...     return bf.win_update("x").item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """
    return win_get_nonblocking(name, src_weights, require_mutex, group=group).collect()


@guarded
def win_get_nonblocking(
    name: str,
    src_weights: Weights = None,
    require_mutex: bool = False,
    *,
    group: Group | None = None,
) -> Handle[bool]:
    """Start a `win_get`, and return a `Handle` that gives True once all slots have been written.

    This nonblocking variant of `win_get` waits only if 8 earlier requests for this window to the
    same neighbor are still pending. Its other name is `neighbor_win_get_nonblocking`.
    """
    return find_window(name, group).get(src_weights, require_mutex, current().windows_carry_p)


@guarded
def win_update(
    name: str,
    self_weight: float | None = None,
    neighbor_weights: Weights = None,
    reset: bool = False,
    clone: bool = False,
    require_mutex: bool = False,
    *,
    group: Group | None = None,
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
    window, with_p = find_window(name, group), current().windows_carry_p
    if (self_weight is None) != (neighbor_weights is None):
        raise ValueError("self_weight and neighbor_weights must be given together")
    return window.update(self_weight, neighbor_weights, reset, clone, require_mutex, with_p)


@guarded
def win_update_then_collect(
    name: str, require_mutex: bool = True, *, group: Group | None = None
) -> torch.Tensor:
    """Add all slots of a window to its tensor, set the slots to zero, and return the tensor.

    This variant of `win_update`, with all weights 1 and `reset=True`, is the receiving half of
    push-sum. By default, it waits for the mutexes of the slots.
    """
    window, with_p = find_window(name, group), current().windows_carry_p
    return window.update(1, None, reset=True, clone=False, mutex=require_mutex, with_p=with_p)


neighbor_win_put, neighbor_win_put_nonblocking = win_put, win_put_nonblocking
neighbor_win_get, neighbor_win_get_nonblocking = win_get, win_get_nonblocking
neighbor_win_accumulate = win_accumulate
neighbor_win_accumulate_nonblocking = win_accumulate_nonblocking
