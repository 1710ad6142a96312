"""Joins the tensors of several ranks along dimension 0, where their lengths may differ."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from bluefog_lite.compute.buffer import EMPTY, Buffer, as_tensor, on_device
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.frames import shorten
from bluefog_lite.engine.fusion import Layout, type_name
from bluefog_lite.ops.operand import Operand


class Gathering:
    """This rank's contribution, and room for the result.

    A single tensor lands straight in the result. A list travels as one payload, behind a table of
    its tensors' lengths, and is sorted out at the end.
    """

    def __init__(self, engine: Engine, operand: Operand) -> None:
        shapes = [each.shape or (1,) for each in operand.tensors]  # a 0-d tensor is one row
        self._engine = engine
        self._is_list = operand.is_list
        self._devices = [each.device for each in operand.tensors]
        self.lengths = [shape[0] for shape in shapes]
        self.row_specs = [
            (each.dtype, tuple(shape[1:]))
            for each, shape in zip(operand.tensors, shapes, strict=True)
        ]
        self._joined = torch.empty(0, device="cpu")
        self.whole = Buffer(EMPTY)
        self.cuts = [0]
        self.rows = sum(self.lengths)
        text = ", ".join(
            f"{type_name(dtype)}[{', '.join(['any', *map(str, row)])}]"
            for dtype, row in self.row_specs
        )
        self.text = "a list of " * operand.is_list + shorten(text)

    def payload(self, operand: Operand, peers: Sequence[int], blocking: bool) -> Buffer:
        if not self._is_list:
            return operand.for_sending(peers, blocking)
        table = torch.tensor(self.lengths, dtype=torch.int64, device="cpu")
        layout = self._list_layout(self.lengths)
        buffer = self._engine.pool.take(layout.nbytes)
        layout.pack([table, *operand.values()], buffer, self._engine.mixer)
        return buffer

    def make_room(self, sizes: Sequence[Sequence[int]]) -> list[Buffer]:
        """The places of payloads of these (rows, bytes), which lie in `whole` between `cuts`."""
        pool = self._engine.pool
        self.cuts = list(accumulate((nbytes for _, nbytes in sizes), initial=0))
        if self._is_list:
            self.whole = pool.take(self.cuts[-1])
        else:
            dtype, row = self.row_specs[0]
            shape = (sum(rows for rows, _ in sizes), *row)
            self._joined = pool.tensor(shape, dtype, math.prod(shape) * dtype.itemsize)
            self.whole = pool.buffer_of(self._joined)
        return [self.whole.part(start, stop) for start, stop in pairwise(self.cuts)]

    def finish(self) -> Any:
        if not self._is_list:
            return on_device(self._joined, self._devices[0])
        lists = [[torch.empty((0, *row), dtype=t, device="cpu") for t, row in self.row_specs]]
        for start in sorted(set(self.cuts))[:-1]:  # a lost source has no payload
            payload = self.whole.view[start:]
            layout = self._list_layout(
                as_tensor(payload[: 8 * len(self.lengths)], torch.int64).tolist()
            )
            lists.append(layout.views_of(payload)[1:])
        return list(map(on_device, map(torch.cat, zip(*lists, strict=True)), self._devices))

    def _list_layout(self, lengths: Sequence[int]) -> Layout:
        specs = [(t, (n, *row)) for n, (t, row) in zip(lengths, self.row_specs, strict=True)]
        return Layout(((torch.int64, (len(lengths),)), *specs))
