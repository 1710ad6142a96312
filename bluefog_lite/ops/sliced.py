"""Reduces within a machine in two steps, whatever its number of ranks.

The buffer is cut into *lanes*, each owned by one rank. Every rank sends each lane to its owner,
which mixes all ranks' parts in one pass. Then every rank copies each lane from its owner. In
between, an owner may do more with its lane, such as exchange it with other machines.
"""

from collections.abc import Sequence
from typing import Any

from bluefog_lite.compute.buffer import mark_changed
from bluefog_lite.compute.mixing import Factors
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fusion import segments_within
from bluefog_lite.engine.sinks import Mix, Place
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.blocks import even_cuts
from bluefog_lite.ops.operand import Operand


class Sliced:
    """The first `lanes` of `ranks` are the owners. `work` is in the pool, for peers to read."""

    def __init__(
        self,
        engine: Engine,
        operand: Operand,
        ranks: Sequence[int],
        lanes: int,
        blocking: bool,
        in_place: bool,
    ) -> None:
        self._engine = engine
        self._operand = operand
        self._ranks = ranks
        self._in_place = in_place
        nbytes = operand.layout.nbytes
        cuts = even_cuts(0, nbytes, lanes)
        self._lanes = {ranks[lane]: (cuts[lane], cuts[lane + 1]) for lane in range(lanes)}
        self.bounds = self._lanes.pop(engine.rank, None)  # of this rank's lane, if it has one
        start, stop = self.bounds or (0, 0)
        self.segments = segments_within(operand.layout.segments, start, stop)
        if operand.is_plain and (blocking or in_place):  # no peer reads this rank's own lane
            self._input, self.work = operand.own_bytes(), engine.pool.take(nbytes)
            for rest in (slice(0, start), slice(stop, nbytes)):
                engine.mixer.copy(self.work.view[rest], self._input.view[rest])
        else:
            self._input = self.work = operand.staged()
        self.lane = self.reduced = self.work.part(start, stop)

    def task(self, description: str, factors: Factors, between: Sequence[Exchange] = ()) -> Task:
        """`between` finds the machine's mix in `reduced`, and leaves its result in `lane`."""
        engine, operand, work = self._engine, self._operand, self.work
        others = [rank for rank in self._ranks if rank != engine.rank]
        reduce = Exchange([(owner, work.part(*lane), 1.0) for owner, lane in self._lanes.items()])
        hand_out = Exchange(sources=list(self._lanes))
        if self.bounds is not None:
            own = self.lane if self._input is work else self._input.part(*self.bounds)
            position = self._ranks.index(engine.rank)
            reduce.sources = others
            reduce.sink = Mix(self.reduced, own, position, factors, self.segments)
            hand_out.sends = [(rank, self.lane, 1.0) for rank in others]
        task = Task(description, [reduce, *between, hand_out])
        out = self._input if self._in_place else work
        places = [out.part(*lane) for lane in self._lanes.values()]
        hand_out.sink = Place(lambda messages: places, is_users=out is not work)
        if out is work:
            task.finish = lambda: operand.deliver(work, self._in_place)
        else:
            task.finish, task.undo = self._finish_in_place, self._undo_in_place
        return task

    def _finish_in_place(self) -> Any:
        self._engine.mixer.copy(self._input.view[slice(*self.bounds or (0, 0))], self.lane.view)
        return mark_changed(self._operand.given)

    def _undo_in_place(self) -> None:
        for start, stop in self._lanes.values():
            self._engine.mixer.copy(self._input.view[start:stop], self.work.view[start:stop])
