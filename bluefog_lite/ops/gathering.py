"""Joins the tensors of several ranks along dimension 0, where their lengths may differ."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from bluefog_lite.compute.buffer import EMPTY, Buffer, as_tensor, bytes_of
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.frames import shorten
from bluefog_lite.engine.fusion import Layout, type_name
from bluefog_lite.engine.parcels import Parcel
from bluefog_lite.engine.sinks import Place
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.operand import Operand, on_device


def gather_task(
    engine: Engine,
    kind: str,
    tensor: Any,
    sources: Sequence[int],
    destinations: Sequence[int],
    blocking: bool,
) -> Task:
    operand = Operand(engine, tensor)
    return _Gathering(engine, operand, sources).task(kind, operand, destinations, blocking)


class _Gathering:
    """One exchange, with `sources` in the order of the result. They may include this rank.

    A single tensor lands straight in the result. A list travels as one payload, behind a table of
    its tensors' lengths, and is sorted out at the end.
    """

    def __init__(self, engine: Engine, operand: Operand, sources: Sequence[int]) -> None:
        shapes = [each.shape or (1,) for each in operand.tensors]  # a 0-d tensor is one row
        self._engine = engine
        self._sources = sources
        self._is_list = operand.is_list
        self._devices = [each.device for each in operand.tensors]
        self._rows = [shape[0] for shape in shapes]
        self._row_specs = [
            (each.dtype, tuple(shape[1:]))
            for each, shape in zip(operand.tensors, shapes, strict=True)
        ]
        self._parts: list[Buffer] = []
        self._joined = torch.empty(0, device="cpu")
        self._own = Buffer(EMPTY)

    def task(
        self, kind: str, operand: Operand, destinations: Sequence[int], blocking: bool
    ) -> Task:
        engine = self._engine
        peers = [peer for peer in destinations if peer != engine.rank]
        if operand.is_list:
            table = torch.tensor(self._rows, dtype=torch.int64, device="cpu")
            layout = self._list_layout(self._rows)
            self._own = engine.pool.take(layout.nbytes)
            layout.pack([table, *operand.tensors], self._own, engine.mixer)
        else:
            self._own = operand.for_sending(peers, blocking)
        text = ", ".join(
            f"{type_name(dtype)}[{', '.join(['any', *map(str, row)])}]"
            for dtype, row in self._row_specs
        )
        exchange = Exchange(
            [(peer, self._own, 1.0) for peer in peers],
            [peer for peer in self._sources if peer != engine.rank],
            Place(self._places),
            rows=sum(self._rows),
        )
        description = f"{kind} {'a list of ' * operand.is_list}{shorten(text)}"
        is_users = self._own.owner is operand.given
        return Task(description, [exchange], self._finish, lends_user_memory=is_users)

    def _list_layout(self, rows: Sequence[int]) -> Layout:
        specs = [(t, (n, *row)) for n, (t, row) in zip(rows, self._row_specs, strict=True)]
        return Layout(((torch.int64, (len(rows),)), *specs))

    def _places(self, parcels: list[Parcel]) -> list[Buffer]:
        engine = self._engine
        sizes = {parcel.peer: (parcel.rows, parcel.nbytes) for parcel in parcels}
        sizes[engine.rank] = (sum(self._rows), len(self._own.view))
        if self._is_list:
            self._parts = [engine.pool.take(sizes[peer][1]) for peer in self._sources]
        else:
            dtype, row = self._row_specs[0]
            shape = (sum(sizes[peer][0] for peer in self._sources), *row)
            self._joined = engine.pool.tensor(shape, dtype, math.prod(shape) * dtype.itemsize)
            whole = Buffer(bytes_of(self._joined), self._joined)
            bounds = accumulate((sizes[peer][1] for peer in self._sources), initial=0)
            self._parts = [whole.part(start, stop) for start, stop in pairwise(bounds)]
        places = dict(zip(self._sources, self._parts, strict=True))
        if engine.rank in places:
            engine.mixer.copy(places[engine.rank].view, self._own.view)
        self._own = Buffer(EMPTY)
        return [places[parcel.peer] for parcel in parcels]

    def _finish(self) -> Any:
        if not self._is_list:
            return on_device(self._joined, self._devices[0])
        lists = [[torch.empty((0, *row), dtype=t, device="cpu") for t, row in self._row_specs]]
        for part in self._parts:
            rows = as_tensor(part.view[: 8 * len(self._rows)], torch.int64).tolist()
            lists.append(self._list_layout(rows).tensors_on(part)[1:])
        return list(map(on_device, map(torch.cat, zip(*lists, strict=True)), self._devices))
