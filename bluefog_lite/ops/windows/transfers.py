"""Put, accumulate and get."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.windows.requests import ACCUMULATE, GET, PUT
from bluefog_lite.ops.handles import poll, wait
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.peers import checked_weight
from bluefog_lite.ops.windows.named import find

Weights = Mapping[int, float] | Iterable[int] | None


class AllOf(Handle[bool]):
    """The requests of one call."""

    __slots__ = ("_parts",)

    def __init__(self, parts: list[Handle[None]]) -> None:
        self._parts = parts

    def is_done(self) -> bool:
        return all(part.is_done() for part in self._parts)

    def finish(self) -> None:
        for part in self._parts:
            part.finish()

    def collect(self) -> bool:
        self.finish()
        for part in self._parts:
            part.collect()
        return True


@guarded
def win_put_nonblocking(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
) -> Handle[bool]:
    """Start a `win_put` and return a handle to it.

    The destinations make no matching call. The call waits only if 8 earlier requests for this
    window to the same neighbor are still pending. When the call returns, `tensor` has already been
    scaled by `self_weight`, and may be overwritten.

    `neighbor_win_put_nonblocking` is another name for this function.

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
        A `Handle`. Pass it to `wait`, which returns True once all slots have been written.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     bf.win_create(x, "x")
        ...     handle = bf.win_put_nonblocking(x, "x")
        ...     bf.wait(handle)
        ...     bf.barrier()
        ...     return bf.win_update("x").item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """
    return _send(PUT, tensor, name, self_weight, dst_weights, require_mutex)


@guarded
def win_put(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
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
    return _send(PUT, tensor, name, self_weight, dst_weights, require_mutex).collect()


@guarded
def win_accumulate_nonblocking(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
) -> Handle[bool]:
    """Start a `win_accumulate` and return a handle to it.

    The destinations make no matching call. The call waits only if 8 earlier requests for this
    window to the same neighbor are still pending. When the call returns, `tensor` has already been
    scaled by `self_weight`, and may be overwritten.

    `neighbor_win_accumulate_nonblocking` is another name for this function.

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
        A `Handle`. Pass it to `wait`, which returns True once all slots have been written.

    Example:
        >>> def main():
        ...     x = torch.tensor(bf.rank() + 1.0)
        ...     bf.win_create(x, "x", zero_init=True)
        ...     handle = bf.win_accumulate_nonblocking(x, "x")
        ...     bf.wait(handle)
        ...     bf.barrier()
        ...     return bf.win_update_then_collect("x").item()
        >>> bf.simulate(main, 2)
        [3.0, 3.0]
    """
    return _send(ACCUMULATE, tensor, name, self_weight, dst_weights, require_mutex)


@guarded
def win_accumulate(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
) -> bool:
    """Add a tensor to this rank's slot on each destination.

    The destinations make no matching call, and use the values in a later `win_update`. No addition
    is lost, with or without a mutex. The call blocks until all slots have been written. For each
    destination j, it performs::

        this rank's slot on rank j += dst_weights[j] * tensor

    `neighbor_win_accumulate` is another name for this function.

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
        ...     bf.win_create(torch.tensor(0.0), "x", zero_init=True)
        ...     if bf.rank() == 0:
        ...         bf.win_accumulate(torch.tensor(1.0), "x")
        ...         bf.win_accumulate(torch.tensor(2.0), "x")
        ...     bf.barrier()
        ...     return bf.win_update_then_collect("x").item()
        >>> bf.simulate(main, 2)
        [0.0, 3.0]
    """
    return _send(ACCUMULATE, tensor, name, self_weight, dst_weights, require_mutex).collect()


@guarded
def win_get_nonblocking(
    name: str, src_weights: Weights = None, require_mutex: bool = False
) -> Handle[bool]:
    """Start a `win_get` and return a handle to it.

    The sources make no matching call. The call waits only if 8 earlier requests for this window to
    the same neighbor are still pending.

    `neighbor_win_get_nonblocking` is another name for this function.

    Args:
        name: The name of the window.
        src_weights: The in-neighbors to read from, as a dict from rank to weight, or as a list,
            which gives each rank the weight 1. By default, all in-neighbors have the weight 1.
        require_mutex: If True, each read waits while the source holds the mutex of the slot (see
            `win_mutex`).

    Returns:
        A `Handle`. Pass it to `wait`, which returns True once all slots have been written.

    Example:
        >>> def main():
        ...     bf.win_create(torch.tensor(float(bf.rank())), "x")
        ...     handle = bf.win_get_nonblocking("x")
        ...     bf.wait(handle)
        ...     bf.barrier()
        ...     return bf.win_update("x").item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """
    named = find(name)
    context, window, requests = named.context, named.window, named.context.requests
    weights = named.weights("src_weights", src_weights, outward=False)
    p, mutex = 1.0 if context.windows_carry_p else None, bool(require_mutex)
    for peer in weights:
        requests.wait_for_room(window, peer)
    with context.engine.lock:
        parts = [
            requests.start(window, GET, r, weight=w, p=p, mutex=mutex) for r, w in weights.items()
        ]
    context.progress.hand_over()
    return AllOf(parts)


@guarded
def win_get(name: str, src_weights: Weights = None, require_mutex: bool = False) -> bool:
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
    return win_get_nonblocking(name, src_weights, require_mutex).collect()


def _send(
    verb: str, tensor: Any, name: str, self_weight: Any, dst_weights: Any, mutex: bool
) -> Handle[bool]:
    named = find(name)
    context, window, requests = named.context, named.window, named.context.requests
    own = named.factor(1 if self_weight is None else checked_weight("self_weight", self_weight))
    weights = named.weights("dst_weights", dst_weights, outward=True)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a tensor, not {type(tensor).__name__}")
    operand = Operand(context.engine, tensor, in_place=own != 1)
    if (tensor.dtype, tensor.shape) != (window.dtype, named.shape):
        held = Operand(context.engine, named.tensor).layout.text
        raise ValueError(f"the window {name!r} holds {held}, but {verb} got {operand.layout.text}")
    for peer in weights:
        requests.wait_for_room(window, peer)
    with context.engine.lock:  # so that no get sees the tensor half scaled
        p, parts = window.p if context.windows_carry_p else None, []
        if weights:
            payload = operand.staged()
            parts = [
                requests.start(window, verb, r, payload, w, p, bool(mutex))
                for r, w in weights.items()
            ]
        if own != 1:
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().mul_(own)
            window.p *= 1 if p is None else own
    context.progress.hand_over()
    return AllOf(parts)


win_poll, win_wait = poll, wait
neighbor_win_put, neighbor_win_put_nonblocking = win_put, win_put_nonblocking
neighbor_win_get, neighbor_win_get_nonblocking = win_get, win_get_nonblocking
neighbor_win_accumulate = win_accumulate
neighbor_win_accumulate_nonblocking = win_accumulate_nonblocking
