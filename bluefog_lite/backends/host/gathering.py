"""Concatenates the tensors of several ranks along dimension 0, where their lengths may differ.

A *row* is one index of dimension 0. The place of each payload is chosen once the sizes are known.
"""

import json
import math
import struct
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from bluefog_lite.backends import advice
from bluefog_lite.backends.algorithms import Blocks, Step, doubling
from bluefog_lite.backends.host import direct, one_step
from bluefog_lite.backends.host.collectives import Attempt, run_attempts
from bluefog_lite.backends.layout import Layout
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import NOTHING, Buffer, as_tensor, on_device
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Place, Task
from bluefog_lite.engine.wire.messages import Message
from bluefog_lite.group.group import Call, Group

_SIZES = struct.Struct("<QQ")  # The rows and the bytes of one rank's payload.


def neighbor_allgather(
    call: Call,
    operand: Operand,
    sources: list[int],
    destinations: list[int],
    addressed: bool,
    replace_lost: bool = False,
) -> Handle[Any]:
    """Implement `Backend.neighbor_allgather`."""
    peers = tuple(sources), tuple(destinations)
    return _gather_in_one_step(call, "neighbor_allgather", operand, *peers, addressed, replace_lost)


def _gather_in_one_step(
    call: Call,
    kind: str,
    operand: Operand,
    sources: tuple[int, ...],
    destinations: tuple[int, ...],
    addressed: bool = False,
    replace_lost: bool = False,
) -> Handle[Any]:
    """Start a gather. The engine takes over if a source has more or fewer rows than this rank."""
    engine = call.engine
    make_task = partial(_gather_task, engine, kind, sources, destinations, addressed, replace_lost)
    if operand.is_list or not sources:
        return call.run(make_task(operand, call.blocking))
    (rows,), ((_, row),), text = operand.rows()
    peers = direct.copying(engine.rank, destinations, sources, sources)
    shape = rows * len(sources), *row
    step = one_step.OneStep(make_task, peers, f"{kind} {text}", shape, addressed, rows)
    return one_step.run(call, operand, step)


def _gather_task(
    engine: Engine,
    kind: str,
    sources: Sequence[int],
    destinations: Sequence[int],
    addressed: bool,
    replace_lost: bool,
    operand: Operand,
    is_stable: bool,
) -> Task:
    """Return a gather of one step. The header of each message gives its size."""
    rank = engine.rank
    peers = [peer for peer in destinations if peer != rank]
    gather = _Gather(engine, operand, peers, is_stable)
    own = gather.payload

    def places(messages: list[Message]) -> list[Buffer]:
        sizes = {message.peer: (message.rows, message.nbytes) for message in messages}
        sizes[rank] = (gather.rows, len(own.view))
        place_of = dict(zip(sources, gather.allocate([sizes[s] for s in sources]), strict=True))
        if rank in place_of:
            engine.mixer.copy(place_of[rank].view, own.view)
        return [place_of[message.peer] for message in messages]

    exchange = Exchange([(peer, own, 1.0) for peer in peers], rows=gather.rows)
    exchange.sources, exchange.sink = [peer for peer in sources if peer != rank], Place(places)
    exchange.substitute = (own, gather.rows) if replace_lost else (NOTHING, 0)
    return Task(
        f"{kind} {gather.text}",
        [exchange],
        gather.finish,
        sends_user_memory=own.owner is operand.given,
        addressed=addressed,
        advice=advice.RANKS if kind == "neighbor_allgather" else "",
    )


def swap(call: Call, kind: str, messages: dict[int, torch.Tensor]) -> Handle[Any]:
    """Implement `Backend.swap`."""
    engine, peers = call.engine, list(messages)
    inboxes: dict[int, torch.Tensor] = {}

    def places(arrivals: list[Message]) -> list[Buffer]:
        for each in arrivals:
            inboxes[each.peer] = engine.pool.tensor((each.nbytes,), torch.uint8, each.nbytes)
        return [engine.pool.buffer_of(inboxes[each.peer]) for each in arrivals]

    def finish() -> dict[int, torch.Tensor]:
        return {peer: on_device(inboxes[peer], messages[peer].device) for peer in peers}

    payloads = (Operand(engine, messages[peer]).for_sending([peer], True) for peer in peers)
    sends = [(peer, payload, 1.0) for peer, payload in zip(peers, payloads, strict=True)]
    exchange = Exchange(sends, peers, Place(places), substitute=(NOTHING, 0))
    return call.run(Task(kind, [exchange], finish, addressed=True, advice=advice.STEPS))


def allgather(call: Call, operand: Operand, kind: str = "allgather") -> Handle[Any]:
    """Implement `Backend.allgather`, in one step or by doubling of the sizes and then of the data.

    The data's steps cannot be laid out before the sizes have arrived. So `for_data` starts as a
    placeholder, which `redirect_to_the_result` fills in just before its first step.
    """
    engine, rank, ranks = call.engine, call.engine.rank, tuple(call.view.job_ranks)
    if direct.applies_to(call):
        return _gather_in_one_step(call, kind, operand, ranks, ranks)

    def build(attempt: Attempt) -> Task:
        ranks = attempt.view.job_ranks
        index, size = ranks.index(rank), len(ranks)
        gather = _Gather(engine, operand, [], attempt.is_stable)
        table = Buffer(memoryview(bytearray(_SIZES.size * size)))
        _SIZES.pack_into(table.view, _SIZES.size * index, gather.rows, len(gather.payload.view))
        steps = doubling(index, size) or [Step()]
        blocks = Blocks(table, range(0, len(table.view) + 1, _SIZES.size), ranks, rank)
        for_sizes, for_data = blocks.exchanges(steps), blocks.exchanges(steps)

        def redirect_to_the_result() -> None:
            places = gather.allocate(list(_SIZES.iter_unpack(table.view)))
            engine.mixer.copy(places[index].view, gather.payload.view)
            blocks = Blocks(gather.whole, gather.cuts, ranks, rank)
            for exchange, step in zip(for_data, steps, strict=True):
                blocks.fill(exchange, step)

        for_data[0].prepare = redirect_to_the_result
        return Task(f"{kind} {gather.text}", for_sizes + for_data, gather.finish)

    return run_attempts(call, operand, build)


def allgather_bytes(group: Group, own: bytes, purpose: str) -> list[bytes]:
    """Return the bytes of each live rank. Each `purpose` counts its calls apart from the user's."""
    with Call(group, scope=purpose) as call:
        return gather_bytes_in(call, own)


def allgather_json(group: Group, own: Any, purpose: str) -> list[Any]:
    """Act like `allgather_bytes`, for any value that JSON can hold."""
    return list(map(json.loads, allgather_bytes(group, json.dumps(own).encode(), purpose)))


def gather_bytes_in(call: Call, own: bytes, kind: str = "allgather") -> list[bytes]:
    """Do the work of `allgather_bytes`, as a call that the caller has begun."""
    data = torch.from_numpy(np.frombuffer(own, np.uint8).copy())
    operand = Operand(call.engine, [torch.tensor([len(own)], device="cpu"), data])
    lengths, joined = allgather(call, operand, kind).collect()
    return [part.numpy().tobytes() for part in joined.split(lengths.tolist())]


class _Gather:
    """This rank's payload for a gather, and the memory for the result.

    A single tensor is received straight into the result. A list of tensors travels as one payload
    that starts with a table of their lengths, and is sorted into one result for each at the end.

    Attributes:
        whole: The payloads of all sources, one after the other, once `allocate` has been called.
        cuts: The bounds of those payloads.
    """

    def __init__(
        self, engine: Engine, operand: Operand, peers: Sequence[int], is_stable: bool
    ) -> None:
        self._pool = engine.pool
        self._is_list = operand.is_list
        self._devices = [each.device for each in operand.tensors]
        self._result = torch.empty(0, device="cpu")
        lengths, self._row_specs, self.text = operand.rows()
        self.rows = sum(lengths)
        self.whole, self.cuts = NOTHING, [0]
        if operand.is_list:
            table = torch.tensor(lengths, dtype=torch.int64, device="cpu")
            layout = self._list_layout(lengths)
            self.payload = engine.pool.take(layout.nbytes)
            layout.pack([table, *operand.values()], self.payload, engine.mixer)
        else:
            self.payload = operand.for_sending(peers, is_stable)

    def allocate(self, sizes: Sequence[Sequence[int]]) -> list[Buffer]:
        """Make room for payloads of these (rows, bytes), and return the place of each."""
        self.cuts = list(accumulate((nbytes for _, nbytes in sizes), initial=0))
        if self._is_list:
            self.whole = self._pool.take(self.cuts[-1])
        else:
            dtype, row = self._row_specs[0]
            shape = (sum(rows for rows, _ in sizes), *row)
            self._result = self._pool.tensor(shape, dtype, math.prod(shape) * dtype.itemsize)
            self.whole = self._pool.buffer_of(self._result)
        return [self.whole.part(start, stop) for start, stop in pairwise(self.cuts)]

    def finish(self) -> Any:
        if not self._is_list:
            return on_device(self._result, self._devices[0])
        lists = [[torch.empty((0, *row), dtype=t, device="cpu") for t, row in self._row_specs]]
        for start in sorted(set(self.cuts))[:-1]:  # The payload of a lost source is empty.
            payload = self.whole.view[start:]
            lengths = as_tensor(payload[: 8 * len(self._row_specs)], torch.int64).tolist()
            lists.append(self._list_layout(lengths).views_of(payload)[1:])
        return list(map(on_device, map(torch.cat, zip(*lists, strict=True)), self._devices))

    def _list_layout(self, lengths: Sequence[int]) -> Layout:
        specs = [(t, (n, *row)) for n, (t, row) in zip(lengths, self._row_specs, strict=True)]
        return Layout(((torch.int64, (len(lengths),)), *specs))
