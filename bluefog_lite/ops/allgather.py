"""All ranks' tensors on all ranks."""

import struct
from typing import Any

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Task
from bluefog_lite.ops.algorithms import Step
from bluefog_lite.ops.algorithms.halving_doubling import doubling
from bluefog_lite.ops.blocks import Blocks
from bluefog_lite.ops.gathering import Gathering
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.runtime.context import Call

_SIZES = struct.Struct("<QQ")  # of one rank's payload: rows, bytes


def allgather(tensor: Tensors, name: str | None = None) -> Tensors:
    """All ranks' tensors, joined along dimension 0 in rank order. Their lengths may differ."""
    with Call(name) as call:
        handle: Handle[Tensors] = start_allgather(call, "allgather", tensor, blocking=True)
        return handle.wait()


def allgather_nonblocking(tensor: Tensors, name: str | None = None) -> Handle[Tensors]:
    """Starts `allgather`. The tensor may be overwritten at once."""
    with Call(name) as call:
        return start_allgather(call, "allgather", tensor, blocking=False)


def start_allgather(call: Call, kind: str, tensor: Any, blocking: bool) -> Handle[Any]:
    """Recursive doubling, twice: for the table of sizes, and then within the result itself."""
    engine, rank, size = call.context.engine, call.context.rank, call.context.size
    operand = Operand(engine, tensor)
    gathering = Gathering(engine, operand)
    own = gathering.payload(operand, [], blocking)
    table = Buffer(memoryview(bytearray(_SIZES.size * size)))
    _SIZES.pack_into(table.view, _SIZES.size * rank, gathering.rows, len(own.view))
    steps = doubling(rank, size) or [Step()]
    blocks = Blocks(table, range(0, len(table.view) + 1, _SIZES.size), range(size), rank)
    first, second = blocks.exchanges(steps), blocks.exchanges(steps)

    def move_to_the_result() -> None:
        places = gathering.make_room(list(_SIZES.iter_unpack(table.view)))
        engine.mixer.copy(places[rank].view, own.view)
        blocks = Blocks(gathering.whole, gathering.cuts, range(size), rank)
        for exchange, step in zip(second, steps, strict=True):
            blocks.fill(exchange, step)

    second[0].prepare = move_to_the_result
    return call.start(Task(f"{kind} {gathering.text}", first + second, gathering.finish), blocking)
