"""A weighted average with peers."""

from functools import partial
from typing import Any

from bluefog_lite.backends import advice
from bluefog_lite.backends.host import one_step
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Mix, Task
from bluefog_lite.group.group import Call
from bluefog_lite.group.weights import Mixing


def average(
    call: Call, kind: str, tensor: Any, mixing: Mixing, in_place: bool = False
) -> Handle[Any]:
    """Implement `Backend.average`."""
    operand = Operand(call.engine, tensor, in_place)
    operand.require_averageable()
    return run_average(call, kind, operand, mixing)


def run_average(call: Call, kind: str, operand: Operand, mixing: Mixing) -> Handle[Any]:
    description = f"{kind} {operand.layout.text}"
    make_task = partial(average_task, call.engine, description, mixing)
    shape = () if operand.is_list else operand.given.shape
    step = one_step.OneStep(make_task, mixing.peers, description, shape, mixing.addressed)
    return one_step.run(call, operand, step)


def average_task(
    engine: Engine,
    description: str,
    mixing: Mixing,
    operand: Operand,
    is_stable: bool,
    may_overwrite: bool = True,
) -> Task:
    """Return the task of an average. This rank's own payload stands in for a lost source's."""
    tensor, in_place = operand.given, operand.in_place and may_overwrite
    payload = operand.for_sending(list(mixing.destinations), is_stable and not in_place)
    sends = [(peer, payload, weight) for peer, weight in mixing.destinations.items()]
    exchange = Exchange(sends, mixing.sources, substitute=(payload, 0))
    task = Task(description, [exchange], addressed=mixing.addressed, advice=advice.WEIGHTS)
    task.sends_user_memory = payload.owner is tensor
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
    segments = operand.layout.segments
    exchange.sink = mix = Mix(out, payload, mixing.position, mixing.factors, segments)
    return task
