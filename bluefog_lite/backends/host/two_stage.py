"""The two-stage mean on the host. It is one task, so both stages run in the background."""

import math
from typing import Any

import torch

from bluefog_lite.backends.two_stage import Route, Stage, TwoStageMean
from bluefog_lite.compute.buffer import NOTHING, Buffer, bytes_of, copy_values, on_device
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Place, Task
from bluefog_lite.engine.wire.messages import Message
from bluefog_lite.group.barrier import run_collective
from bluefog_lite.group.group import Call
from bluefog_lite.group.view import View


def two_stage_mean(call: Call, mean: TwoStageMean) -> Handle[Any]:
    """Implement `Backend.two_stage_mean`. The token travels in the headers of the first stage."""
    pool, token = call.engine.pool, mean.token or 0

    def empty(*shape: int) -> torch.Tensor:
        return pool.tensor(shape, mean.rows.dtype, math.prod(shape) * mean.rows.itemsize)

    def build(view: View) -> Task:
        rows = copy_values(empty(*mean.rows.shape), mean.rows)  # Peers can read the pool.
        route = Route(mean._replace(rows=rows), call.engine.rank, view, empty)
        exchanges = [_exchange(stage, pool, token) for stage in route.stages]
        for stage, following in zip(route.stages, exchanges[1:], strict=False):
            following.prepare = stage.then
        task = Task(mean.description, exchanges)
        later, inboxes, results = exchanges[1:], route.stages[0].receives, [route.result]

        def places(messages: list[Message]) -> list[Buffer]:
            if all(each.rows == token for each in messages):
                return [_buffer(place, pool) for place in inboxes.values()]
            results.clear()
            for each in later:  # Every rank hears from all others, and so does the same.
                each.sends, each.sources, each.sink, each.prepare = (), (), None, None
            return [pool.take(each.nbytes) for each in messages]

        exchanges[0].sink = Place(places)
        task.finish = lambda: on_device(results[0], mean.rows.device) if results else None
        return task

    return run_collective(call, build)


def _exchange(stage: Stage, pool: Pool, token: int) -> Exchange:
    sends = [(peer, _buffer(rows, pool), 1.0) for peer, rows in stage.sends.items()]
    sink = Place(lambda messages: [_buffer(place, pool) for place in stage.receives.values()])
    return Exchange(sends, list(stage.receives), sink, token)


def _buffer(rows: torch.Tensor, pool: Pool) -> Buffer:
    """Return the memory of a part of a tensor from the pool, where peers on this host can read."""
    if not rows.numel():
        return NOTHING
    offset = int(rows.storage_offset()) * rows.itemsize
    extent = pool.extent_at(rows.data_ptr() - offset)
    return Buffer(bytes_of(rows), rows, extent and (extent[0], extent[1], extent[2] + offset))
