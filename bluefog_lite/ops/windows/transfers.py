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
    """Starts `win_put`. The tensor is scaled, and may be overwritten, at once."""
    return _send(PUT, tensor, name, self_weight, dst_weights, require_mutex)


@guarded
def win_put(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
) -> bool:
    """This rank's slot at each destination becomes weight·tensor. It has when this returns.

    Args:
        tensor: The window's tensor, or any of its shape and type.
        name: The window.
        self_weight: Afterwards `tensor` is scaled by it, in place.
        dst_weights: `{rank: weight}`, or a list that means 1 each. By default all out-neighbors.
        require_mutex: Whether to wait while the destination holds that slot's mutex.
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
    """Starts `win_accumulate`. The tensor is scaled, and may be overwritten, at once."""
    return _send(ACCUMULATE, tensor, name, self_weight, dst_weights, require_mutex)


@guarded
def win_accumulate(
    tensor: torch.Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights = None,
    require_mutex: bool = False,
) -> bool:
    """As `win_put`, but adds to the slots."""
    return _send(ACCUMULATE, tensor, name, self_weight, dst_weights, require_mutex).collect()


@guarded
def win_get_nonblocking(
    name: str, src_weights: Weights = None, require_mutex: bool = False
) -> Handle[bool]:
    """Starts `win_get`."""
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
    """The local slot of each source becomes weight·(that rank's window tensor).

    By default the sources are all in-neighbors, with the weight 1.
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
