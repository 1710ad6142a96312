"""Runs a call that is a single exchange, on the engine's fast path if it can, or else as a task.

The fast path takes one contiguous CPU tensor, if all peers are on this host. Each rank decides that
by itself, since both ways send the same messages. A call that could take it leaves a *shortcut* in
its group. A later call with the same signature, dtype and shape then skips all checks and setup.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import Buffer, as_tensor, bytes_of, mark_changed
from bluefog_lite.engine.fast.header import make_template
from bluefog_lite.engine.fast.path import FastPath, Peers, Unfinished
from bluefog_lite.engine.handle import Completed, Handle
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.group.group import Call, Group, Signature
from bluefog_lite.group.topology import Topology

_MOST_KEPT = 4096  # A script may name other neighbors or weights in every call.
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_IMMUTABLE = {str, int, float, bool, type(None), Topology}
_STRIDED = torch.strided  # Looking this up in torch is slow.


class OneStep(NamedTuple):
    """A call of one exchange. `addressed` is as in `Task`, and `rows` as in `Exchange`.

    Attributes:
        make_task: Returns the task for an operand. Its other argument says whether the operand
            stays unchanged until the end. It may be kept, so it must hold no tensor and no group.
        peers: None rules out the fast path.
        shape: That of the result.
        part: The range of each payload's bytes that the result needs, if it does not need all.
        keeps_input: Whether a call in place only returns its tensor, as on the root of a broadcast.
    """

    make_task: Callable[[Operand, bool], Task]
    peers: Peers | None
    description: str
    shape: tuple[int, ...]
    addressed: bool = False
    rows: int = 0
    part: tuple[int, int] | None = None
    keeps_input: bool = False


def run(call: Call, operand: Operand, step: OneStep) -> Handle[Any]:
    """Start a call, and leave a shortcut for it if it has a signature."""
    group, tensor, signature = call.group, operand.given, call.signature
    is_plain = operand.is_plain and type(tensor) in _ORDINARY
    is_simple = is_plain and operand.layout.nbytes and not tensor.is_complex()
    if is_simple and step.peers and not call.deadline and (path := path_for(group, step.peers)):
        shortcut = _Shortcut(call, operand, step, path)
        # In an elastic job, each call must first find out which ranks it covers.
        if signature and group.membership is None and _IMMUTABLE.issuperset(map(type, signature)):
            _keep(group.shortcuts, (signature, tensor.dtype, tensor.shape), shortcut)
        if (handle := shortcut.start(tensor, call.blocking, group, call)) is not None:
            return handle
    return call.run(step.make_task(operand, call.blocking))


def repeat(group: Group, signature: Signature, tensor: Any, blocks: bool) -> Handle[Any] | None:
    """Start a call by the shortcut of an earlier one, or return None."""
    if (
        type(tensor) in _ORDINARY
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
    ):
        try:
            shortcut: _Shortcut | None = group.shortcuts.get(
                (signature, tensor.dtype, tensor.shape)
            )
        except TypeError:  # An argument cannot be hashed. The checks will say what is wrong.
            return None
        return shortcut.start(tensor, blocks, group, None) if shortcut else None
    return None


def path_for(group: Group, peers: Peers) -> FastPath | None:
    if (path := group.fast_paths.get(peers)) is None and peers not in group.fast_paths:
        _keep(group.fast_paths, peers, path := group.engine.fast_path(peers))
    return path


def _keep(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _MOST_KEPT:
        cache.clear()
    cache[key] = value


class _Shortcut:
    """All that the fast path needs for a call, apart from the tensor."""

    def __init__(self, call: Call, operand: Operand, step: OneStep, path: FastPath) -> None:
        self._engine, self._step, self._path = call.engine, step, path
        self._in_place, (self._spec,) = operand.in_place, operand.layout.specs
        message = call.key, step.description, step.addressed, operand.layout.nbytes
        self._template = make_template(*message, self._spec[0], step.shape, step.rows, step.part)

    def start(
        self, tensor: torch.Tensor, blocks: bool, group: Group, call: Call | None
    ) -> Handle[Any] | None:
        """Start the call, or return None if nothing was sent. `call` is None for a repeated one."""
        template, address = self._template, tensor.data_ptr()
        # A peer's `win_get` must not see the tensor of a window while it is half written.
        if self._in_place and (not blocks or self._engine.windows.tensors):
            return None
        if not template.is_small:
            return self._run_large(tensor, group, call) if blocks and address else None
        small = self._path.start_small(template, address, blocks, self._task_for_a_copy)
        if call is not None:
            call.has_started = small is not None
        if small is None or not self._in_place:
            return small
        if self._step.keeps_input:  # The tensor may be read-only.
            small.collect()
            return Completed(tensor)
        small.overwrite(tensor)
        mark_changed(tensor)
        return small

    def _task_for_a_copy(self, payload: Buffer) -> Task:
        dtype, shape = self._spec
        copy = as_tensor(payload.view, dtype).view(shape)
        return self._step.make_task(Operand(self._engine, copy), True)

    def _run_large(self, tensor: torch.Tensor, group: Group, call: Call | None) -> Handle[Any]:
        if call is None:
            with Call(group) as call:
                call.key = self._template.key
                return self._run_large(tensor, group, call)

        def start_in_engine(sent: Unfinished | None) -> Handle[Any]:
            return call.start(self._task_for(tensor, sent), sent.pending_sends if sent else None)

        outcome = self._path.run_large(self._template, tensor, self._in_place, start_in_engine)
        call.has_started = True
        if isinstance(outcome, Handle):
            return call.proceed(outcome)
        return Completed(mark_changed(outcome) if self._in_place else outcome)

    def _task_for(self, tensor: torch.Tensor, sent: Unfinished | None) -> Task:
        """Return the task that goes on from where the fast path has stopped with a large call."""
        engine, step = self._engine, self._step
        if sent is None or (result := sent.result) is None:
            operand = Operand(engine, tensor, self._in_place)
            if sent is not None:
                operand.was_sent_as(sent.payload)
            return step.make_task(operand, True)
        assert step.peers is not None
        exchange = Exchange([(peer, sent.payload, 1.0) for peer in step.peers.destinations])
        task = Task(step.description, [exchange], lambda: result, addressed=step.addressed)
        task.sends_user_memory = sent.payload.owner is tensor
        if self._in_place:
            task.undo = lambda: engine.mixer.copy(bytes_of(tensor), sent.payload.view)
            mark_changed(tensor)
        return task
