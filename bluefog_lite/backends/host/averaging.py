"""A weighted average with peers. It takes the engine's fast path if it can, or else is a task.

The fast path takes one contiguous CPU tensor, if all peers are on this host. It can hand a
half-done call over to a task, as an `Unfinished`.
"""

import copy
from functools import lru_cache, partial
from typing import Any, Literal

import torch

from bluefog_lite.backends import advice
from bluefog_lite.backends.layout import layout_for
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fast.header import HeaderTemplate, make_template
from bluefog_lite.engine.fast.path import FastPath, Unfinished
from bluefog_lite.engine.handle import Completed, Handle
from bluefog_lite.engine.task import Exchange, Mix, Task
from bluefog_lite.engine.wire import frames
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.weights import Mixing
from bluefog_lite.transport.base import MAX_BODY_BYTES

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided  # Looking this up in torch is slow.
_UNNAMED = frames.OpKey()


def try_bare_average(world: Group, tensor: Any, blocks: bool) -> Handle[Any] | None:
    """Start a `neighbor_allreduce` that has no options, if the fast path can take it.

    This is the most common call. It needs no `Call`, unless something unusual happens.
    """
    mixing = world.topology.fixed_mixing
    if mixing and world.membership is None and (fast_path := mixing.fast_path):
        template = _template_for(tensor, _UNNAMED, "neighbor_allreduce", False)
        if template and template.like is not None:
            address, make_task = tensor.data_ptr(), mixing.make_task
            handle: Handle[Any] | None = fast_path.start_small(template, address, blocks, make_task)
            return handle
        if template and blocks and tensor.data_ptr():
            return _bare_large_average(world, tensor, mixing, template)
    return None


def _bare_large_average(
    world: Group, tensor: torch.Tensor, mixing: Any, template: HeaderTemplate
) -> Handle[Any]:
    """Make the `Call` only if the engine takes over, or if an error must reach the peers."""
    calls: list[Call] = []  # It has at most one item.

    def start_in_engine(sent: "Unfinished | None") -> "Handle[Any]":
        calls.append(Call(world))
        return _start_in_engine(calls[0], "neighbor_allreduce", tensor, mixing, False, sent)

    try:
        outcome = mixing.fast_path.average_large(template, tensor, start_in_engine)
        return calls[0].proceed(outcome) if calls else Completed(outcome)
    except BaseException:
        with calls[0] if calls else Call(world):  # This tells the peers.
            raise


def try_small_sum(
    group: Group,
    key: frames.OpKey,
    tensor: Any,
    mixing: Mixing,
    kind: str,
    in_place: bool,
    blocks: bool,
) -> Handle[Any] | None:
    """Start an allreduce that is one small average on the complete graph, if the fast path can."""
    engine = group.engine
    if mixing.fast_path is None:
        mixing.fast_path = _new_fast_path(engine, mixing)
    if not mixing.fast_path or (in_place and (engine.windows.tensors or not blocks)):
        return None
    template = _template_for(tensor, key, kind, False)
    # With more ranks, larger tensors of half precision take another algorithm.
    if template is None or template.nbytes * (1 if group.size == 2 else 2) > MAX_BODY_BYTES:
        return None
    handle = mixing.fast_path.start_small(template, tensor.data_ptr(), blocks, mixing.make_task)
    if in_place and handle is not None:
        handle.overwrite(tensor)
        mark_changed(tensor)
    return handle


def average(
    call: Call, kind: str, tensor: Any, mixing: Mixing, in_place: bool = False
) -> Handle[Any]:
    """Implement `Backend.average`."""
    start_in_engine = partial(_start_in_engine, call, kind, tensor, mixing, in_place)
    may_be_fast = not in_place or (call.blocking and not call.engine.windows.tensors)
    if mixing.fast_path is None and may_be_fast:
        mixing.fast_path = _new_fast_path(call.engine, mixing)
    fast_path = may_be_fast and mixing.fast_path
    if fast_path and (template := _template_for(tensor, call.key, kind, mixing.addressed)):
        if template.like is not None:
            address = tensor.data_ptr()
            if small := fast_path.start_small(template, address, call.blocking, mixing.make_task):
                call.has_started = True
                if in_place:
                    small.overwrite(tensor)
                    mark_changed(tensor)
                return small
        elif call.blocking and not in_place and tensor.data_ptr():
            outcome = fast_path.average_large(template, tensor, start_in_engine)
            call.has_started = True
            return call.proceed(outcome) if isinstance(outcome, Handle) else Completed(outcome)
    return call.proceed(start_in_engine(None))


def _start_in_engine(
    call: Call, kind: str, tensor: Any, mixing: Mixing, in_place: bool, sent: Unfinished | None
) -> Handle[Any]:
    operand = Operand(call.engine, tensor, in_place)
    operand.require_averageable()
    task = average_task(call.engine, kind, operand, mixing, call.blocking, in_place, sent)
    return call.start(task, None if sent is None else sent.pending_sends)


def average_task(
    engine: Engine,
    kind: str,
    operand: Operand,
    mixing: Mixing,
    blocking: bool,
    in_place: bool,
    sent: Unfinished | None = None,
) -> Task:
    """Return the task of an average. With `sent`, it goes on from where the fast path stopped.

    This rank's own payload stands in for that of a lost source.
    """
    tensor = operand.given
    if sent is None:
        payload = operand.for_sending(list(mixing.destinations), blocking and not in_place)
    else:
        payload = sent.payload
    exchange = Exchange([(peer, payload, weight) for peer, weight in mixing.destinations.items()])
    task = Task(
        f"{kind} {operand.layout.text}",
        [exchange],
        sends_user_memory=payload.owner is tensor,
        addressed=mixing.addressed,
        advice=advice.WEIGHTS,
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
    exchange.sources, exchange.substitute = mixing.sources, (payload, 0)
    segments = operand.layout.segments
    exchange.sink = mix = Mix(out, payload, mixing.position, mixing.factors, segments)
    return task


def _new_fast_path(engine: Engine, mixing: Mixing) -> FastPath | Literal[False]:
    """Return a fast path for a mixing, or False if its peers or send weights rule that out."""
    if any(weight != 1 for weight in mixing.destinations.values()):
        return False
    same = copy.copy(mixing)  # This copy has no fast path, so there is no reference cycle.

    def make_task(template: HeaderTemplate, sent: Unfinished) -> Task:
        operand = Operand(engine, template.like)
        kind = template.description.removesuffix(f" {operand.layout.text}")
        return average_task(engine, kind, operand, same, True, False, sent)

    peers, mixing.make_task = (list(mixing.destinations), mixing.sources), make_task
    return engine.fast_path(*peers, mixing.position, mixing.factors) or False


def _template_for(
    tensor: Any, key: frames.OpKey, kind: str, addressed: bool
) -> HeaderTemplate | None:
    """Return the header template for a call, or None if the fast path cannot take the tensor."""
    if (
        type(tensor) in _ORDINARY
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
    ):
        return _make_template(key, kind, addressed, tensor.dtype, tensor.shape)
    return None


@lru_cache(maxsize=4096)
def _make_template(
    key: frames.OpKey, kind: str, addressed: bool, dtype: torch.dtype, shape: torch.Size
) -> HeaderTemplate | None:
    """Build the template, or return None for an empty tensor or an unsupported dtype."""
    layout = layout_for(((dtype, shape),))
    if dtype not in KERNEL_TYPES or dtype.is_complex or not layout.nbytes:
        return None
    return make_template(key, f"{kind} {layout.text}", addressed, layout.nbytes, dtype, shape)
