"""Gathers from all ranks through the host."""

import struct
from functools import partial
from typing import Any

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Task
from bluefog_lite.ops.algorithms import Step
from bluefog_lite.ops.algorithms.halving_doubling import doubling
from bluefog_lite.ops.blocks import Blocks
from bluefog_lite.ops.everyone import Attempt, start_on_everyone
from bluefog_lite.ops.gathering import Gathering
from bluefog_lite.runtime.context import Call

_SIZES = struct.Struct("<QQ")  # of one rank's payload: rows, bytes


def start_allgather(call: Call, kind: str, tensor: Any, blocking: bool) -> Handle[Any]:
    return start_on_everyone(call, tensor, partial(_task, call.context.engine, kind), blocking)


def _task(engine: Engine, kind: str, attempt: Attempt) -> Task:
    """Recursive doubling, twice: for the table of sizes, and then within the result itself."""
    members, operand, blocking, _ = attempt
    rank, ranks = engine.rank, members.ranks
    place, size = ranks.index(rank), len(ranks)
    gathering = Gathering(engine, operand)
    own = gathering.payload(operand, [], blocking)
    table = Buffer(memoryview(bytearray(_SIZES.size * size)))
    _SIZES.pack_into(table.view, _SIZES.size * place, gathering.rows, len(own.view))
    steps = doubling(place, size) or [Step()]
    blocks = Blocks(table, range(0, len(table.view) + 1, _SIZES.size), ranks, rank)
    first, second = blocks.exchanges(steps), blocks.exchanges(steps)

    def move_to_the_result() -> None:
        places = gathering.make_room(list(_SIZES.iter_unpack(table.view)))
        engine.mixer.copy(places[place].view, own.view)
        blocks = Blocks(gathering.whole, gathering.cuts, ranks, rank)
        for exchange, step in zip(second, steps, strict=True):
            blocks.fill(exchange, step)

    second[0].prepare = move_to_the_result
    return Task(f"{kind} {gathering.text}", first + second, gathering.finish)


def allgather_bytes(mine: bytes, purpose: str) -> list[bytes]:
    """For the library's own needs. It is counted apart from the user's calls."""
    with Call(among=purpose) as call:
        tensors = [torch.tensor(each, device="cpu") for each in ([len(mine)], list(mine))]
        lengths, joined = start_allgather(call, "allgather", tensors, blocking=True).wait()
    return [bytes(part.tolist()) for part in joined.split(lengths.tolist())]
