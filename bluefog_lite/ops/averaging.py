"""Runs one weighted average with peers, by the cheapest way that is safe for its input."""

from functools import lru_cache
from typing import Any, Literal

import torch

from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.frames import make_label
from bluefog_lite.engine.fusion import layout_for
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.shortcut import Facts, Shortcut, Unfinished
from bluefog_lite.engine.sinks import Mix
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.gpu import neighbors
from bluefog_lite.ops.gpu.calls import GpuCall
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.weights import Mixing
from bluefog_lite.runtime.context import Call

_ADVICE = "src_weights here must mirror dst_weights there."
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def average(call: Call, kind: str, tensor: Any, mixing: Mixing) -> Any:
    """Blocking, and out of place."""
    shortcut = mixing.shortcut
    if shortcut is None:
        shortcut = mixing.shortcut = _shortcut_for(call, mixing)
    if (
        shortcut is not False
        and type(tensor) in _ORDINARY
        and type(call) is Call
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.data_ptr()
        and (facts := _facts(call.key, kind, tensor.dtype, tensor.shape))
    ):
        with call.context.engine.lock:
            try:
                outcome = shortcut.average(call.key, facts, tensor)
                if type(outcome) is torch.Tensor:
                    return outcome
                assert not isinstance(outcome, torch.Tensor)
                handle = start_average(call, kind, tensor, mixing, blocking=True, sent=outcome)
            except BaseException as error:
                if not call.started:
                    shortcut.revoke(call.key, error)
                raise
        return handle.wait()
    return start_average(call, kind, tensor, mixing, blocking=True).wait()


def start_average(
    call: Call,
    kind: str,
    tensor: Any,
    mixing: Mixing,
    blocking: bool,
    in_place: bool = False,
    sent: Unfinished | None = None,
) -> Handle[Any]:
    engine = call.context.engine
    operand = Operand(engine, tensor, in_place)
    operand.require_averageable()
    if isinstance(call, GpuCall):
        return neighbors.start_average(call, kind, operand, mixing, blocking or in_place, in_place)
    task = average_task(engine, kind, operand, mixing, blocking, in_place, sent)
    return call.start(task, blocking, None if sent is None else sent.loans)


def average_task(
    engine: Engine,
    kind: str,
    operand: Operand,
    mixing: Mixing,
    blocking: bool,
    in_place: bool,
    sent: Unfinished | None = None,
) -> Task:
    tensor = operand.given
    if sent is None:
        payload = operand.for_sending(list(mixing.destinations), blocking and not in_place)
    else:
        payload = sent.payload
    exchange = Exchange([(peer, payload, weight) for peer, weight in mixing.destinations.items()])
    task = Task(
        f"{kind} {operand.layout.text}",
        [exchange],
        lends_user_memory=payload.owner is tensor,
        addressed=mixing.addressed,
        advice=_ADVICE,
    )
    if sent is not None and sent.result is not None:
        task.finish = lambda: sent.result
        return task

    mix: Mix
    if not in_place:
        out, task.finish = operand.new_result()
    elif operand.is_plain:
        out = operand.own_bytes()
        task.finish = lambda: mark_changed(tensor)
        task.undo = lambda: engine.mixer.copy(out.view[: mix.written], payload.view[: mix.written])
    else:
        out = engine.pool.take(operand.layout.nbytes)
        task.finish = lambda: operand.deliver(out, in_place=True)
    exchange.sources = mixing.sources
    exchange.sink = mix = Mix(
        out, payload, mixing.position, mixing.factors, operand.layout.segments
    )
    if engine.survival is not None:
        exchange.stand_in = payload, 0
    return task


@lru_cache(maxsize=4096)
def _facts(key: str, kind: str, dtype: torch.dtype, shape: torch.Size) -> Facts | None:
    """None for a tensor that the shortcut does not take."""
    layout = layout_for(((dtype, shape),))
    if dtype not in KERNEL_TYPES or dtype.is_complex or not layout.nbytes:
        return None
    description = f"{kind} {layout.text}"
    return Facts(description, make_label(key, description), layout.nbytes, KERNEL_TYPES[dtype])


def _shortcut_for(call: Call, mixing: Mixing) -> Shortcut | Literal[False]:
    engine, destinations = call.context.engine, list(mixing.destinations)
    if any(weight != 1 for weight in mixing.destinations.values()):
        return False
    with engine.lock:
        if not Shortcut.can_serve(engine, list({*destinations, *mixing.sources})):
            return False
        return Shortcut(
            engine, destinations, mixing.sources, mixing.position, mixing.factors, mixing.addressed
        )
