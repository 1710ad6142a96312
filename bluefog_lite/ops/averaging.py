"""Runs one weighted average with peers, by the cheapest way that is safe for its input."""

import copy
from functools import cache, lru_cache
from typing import Any, Literal

import torch

from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.engine import frames
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fast_path import FastPath, HeaderTemplate, Sent, Unfinished
from bluefog_lite.engine.fusion import layout_for
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.sinks import Mix
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.gpu import neighbors
from bluefog_lite.ops.gpu.calls import GpuCall
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.weights import Mixing
from bluefog_lite.runtime.context import Call, slot
from bluefog_lite.transport.base import LONGEST_BODY

NEIGHBOR_ALLREDUCE = "neighbor_allreduce"
_ADVICE = "src_weights here must mirror dst_weights there."
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided  # looking it up in torch is slow


def send_small(tensor: Any) -> Sent | None:
    """The usual small call, which has no name and no options, if it can skip all else."""
    context = slot.get().context
    if context is not None and context.membership is None and context.gpus.queue is None:
        mixing = context.topology.fixed_mixing
        if mixing and (shortcut := mixing.shortcut):
            facts = _facts_of(tensor, "", NEIGHBOR_ALLREDUCE, False)
            if facts and facts.like is not None:
                sent: Sent | None = shortcut.send(facts, tensor.data_ptr())
                return sent
    return None


def average(call: Call, kind: str, tensor: Any, mixing: Mixing, blocking: bool) -> Any:
    """Out of place. Returns the result, or if it is not `blocking`, its handle."""
    shortcut = mixing.shortcut
    if shortcut is None:
        shortcut = mixing.shortcut = _shortcut_for(call, mixing)
    facts = shortcut and type(call) is Call and _facts_of(tensor, call.key, kind, mixing.addressed)
    handle: Handle[Any] | None = None
    if shortcut and facts and facts.like is not None:
        handle = shortcut.send(facts, tensor.data_ptr())
        call.started = handle is not None
    elif shortcut and facts and blocking and tensor.data_ptr():
        with call.context.engine.lock:
            try:
                outcome = shortcut.average(facts, tensor)
                if isinstance(outcome, torch.Tensor):
                    return outcome
                handle = start_average(call, kind, tensor, mixing, blocking=True, sent=outcome)
            except BaseException as error:
                if not call.started:
                    shortcut.revoke(call.key, error)
                raise
    handle = handle or start_average(call, kind, tensor, mixing, blocking)
    return handle.collect() if blocking else handle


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
    if engine.recovery is not None:
        exchange.stand_in = payload, 0
    return task


def _facts_of(tensor: Any, key: str, kind: str, addressed: bool) -> HeaderTemplate | None:
    """None for a tensor that the shortcut does not take."""
    if (
        type(tensor) in _ORDINARY
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
    ):
        return _facts(key, kind, addressed, tensor.dtype, tensor.shape)
    return None


@lru_cache(maxsize=4096)
def _facts(
    key: str, kind: str, addressed: bool, dtype: torch.dtype, shape: torch.Size
) -> HeaderTemplate | None:
    layout = layout_for(((dtype, shape),))
    if dtype not in KERNEL_TYPES or dtype.is_complex or not layout.nbytes:
        return None
    description, nbytes = f"{kind} {layout.text}", layout.nbytes
    label, way = frames.make_label(key, description), frames.SHARED
    like = None
    if nbytes <= LONGEST_BODY:
        one = _one_element(dtype)
        way, like = frames.INLINE, one.view(shape) if shape.numel() == 1 else one.expand(shape)
    head = frames.HEADER.pack(way, addressed, len(label), 0, 0, nbytes, 0, 1.0) + label
    return HeaderTemplate(key, head, nbytes, KERNEL_TYPES[dtype], like, description)


@cache
def _one_element(dtype: torch.dtype) -> torch.Tensor:
    """Shared by all shapes: thousands of small aligned storages would fragment the heap."""
    return torch.empty((), dtype=dtype, device="cpu")


def _shortcut_for(call: Call, mixing: Mixing) -> FastPath | Literal[False]:
    engine, progress, destinations = (
        call.context.engine,
        call.context.progress,
        list(mixing.destinations),
    )
    if any(weight != 1 for weight in mixing.destinations.values()):
        return False
    same = copy.copy(mixing)  # without the shortcut, which would make a cycle

    def task_for(facts: HeaderTemplate, sent: Unfinished) -> Task:
        kind = facts.description.partition(" ")[0]
        return average_task(engine, kind, Operand(engine, facts.like), same, True, False, sent)

    with engine.lock:
        if not FastPath.can_serve(progress, list({*destinations, *mixing.sources})):
            return False
        return FastPath(
            progress, destinations, mixing.sources, mixing.position, mixing.factors, task_for
        )
