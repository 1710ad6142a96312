"""Runs one weighted average with peers, by the cheapest way that is safe for its input."""

from typing import Any

import torch

from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.engine.fusion import is_plain, layout_for, mark_changed
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.shortcut import Shortcut
from bluefog_lite.engine.sinks import Mix
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.weights import Mixing
from bluefog_lite.runtime.context import Call
from bluefog_lite.transport.base import LONGEST_BODY

_ADVICE = "src_weights here must mirror dst_weights there."
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def average(call: Call, kind: str, tensor: Any, mixing: Mixing) -> Any:
    """Blocking, and out of place."""
    shortcut = mixing.shortcut
    if shortcut is None:
        shortcut = mixing.shortcut = _shortcut_for(call, mixing)
    if (
        isinstance(shortcut, Shortcut)
        and type(tensor) in _ORDINARY
        and tensor.layout is torch.strided
        and 0 < tensor.nbytes <= LONGEST_BODY
        and tensor.dtype in KERNEL_TYPES
        and is_plain(tensor)
        and not tensor.is_nested
        and tensor.data_ptr()
    ):
        description = f"{kind} {layout_for(((tensor.dtype, tensor.shape),)).text}"
        with call.context.engine.lock:
            call.started = True
            outcome = shortcut.average(call.key, description, tensor)
            if isinstance(outcome, torch.Tensor):
                return outcome
            call.started = False
            handle = start_average(call, kind, tensor, mixing, blocking=True, already_sent=outcome)
        return handle.wait()
    return start_average(call, kind, tensor, mixing, blocking=True).wait()


def start_average(
    call: Call,
    kind: str,
    tensor: Any,
    mixing: Mixing,
    blocking: bool,
    in_place: bool = False,
    already_sent: bool = False,
) -> Handle[Any]:
    engine = call.context.engine
    operand = Operand(engine, tensor, in_place)
    operand.require_averageable()
    payload, is_users = operand.for_sending(list(mixing.destinations), blocking and not in_place)
    task = Task(
        f"{kind} {operand.layout.text}",
        (),
        lends_user_memory=is_users,
        addressed=mixing.addressed,
        advice=_ADVICE,
    )
    mix: Mix
    if not in_place:
        out, task.finish = operand.new_result()
    elif operand.is_plain:
        out = operand.own_bytes()
        task.finish = lambda: mark_changed(tensor)
        task.undo = lambda: engine.mixer.copy(out.view[: mix.mixed], payload.view[: mix.mixed])
    else:
        out = engine.pool.take(operand.layout.nbytes)
        task.finish = lambda: operand.write_back(out)
    mix = Mix(out, payload, mixing.position, mixing.factors, operand.layout.segments)
    sends = [(peer, payload, weight) for peer, weight in mixing.destinations.items()]
    task.exchanges = [Exchange(sends, mixing.sources, mix)]
    return call.start(task, blocking, already_sent)


def _shortcut_for(call: Call, mixing: Mixing) -> Shortcut | bool:
    engine, destinations = call.context.engine, list(mixing.destinations)
    for peer in [*destinations, *mixing.sources]:
        if not engine.router.transport(peer).can_peek or mixing.destinations.get(peer, 1) != 1:
            return False
    with engine.lock:
        return Shortcut(
            engine, destinations, mixing.sources, mixing.position, mixing.factors, mixing.addressed
        )
