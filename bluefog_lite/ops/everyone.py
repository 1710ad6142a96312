"""Starts a global operation on the user's tensors, so that it can start again after a loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Task
from bluefog_lite.membership.view import View
from bluefog_lite.ops.operand import Operand
from bluefog_lite.runtime.barrier import start_global
from bluefog_lite.runtime.context import Call


class Attempt(NamedTuple):
    members: View
    operand: Operand
    blocking: bool  # peers may read the user's tensor where it lies
    in_place: bool


def start_on_everyone(
    call: Call,
    tensor: Any,
    build: Callable[[Attempt], Task],
    blocking: bool,
    in_place: bool = False,
    local: bool = False,
) -> Handle[Any]:
    """Where there may be a second attempt, the first must leave the input as it was."""
    engine = call.context.engine
    operand = Operand(engine, tensor, in_place)
    if call.context.membership is None:
        return call.start(build(Attempt(call.members, operand, blocking, in_place)), blocking)
    if not (blocking or in_place):
        operand.keep()

    def attempt(members: View) -> Task:
        task = build(Attempt(members, operand, blocking=False, in_place=False))
        finish = task.finish

        def overwrite() -> Any:
            result = finish() if finish else None
            operand.overwrite_with([result] if isinstance(result, torch.Tensor) else result or [])
            return tensor

        if in_place:
            task.finish = overwrite
        return task

    return start_global(call, attempt, blocking, local)
