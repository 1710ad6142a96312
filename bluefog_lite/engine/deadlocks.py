"""Finds cycles of ranks that wait for each other, and ends them with an error on each.

A probe follows the waits. Each rank that gets it works out what must happen here before the
sender can have what it needs, and passes the probe to the peers that this is waiting for. If it
comes back to the wait that it started from, that wait can never end. A rank that is earlier in a
fixed order sends its own probe in place of a later one's, so that only one goes all the way round.

The operations on the cycle are then void on all ranks. One that a rank has yet to call fails when
it does, rather than mix what its peers sent before the error.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from bluefog_lite.engine.failure import UNEVEN_INPUTS, Failure, Rejection
from bluefog_lite.engine.frames import Identity
from bluefog_lite.engine.operation import DATA, RELEASE, TRANSFER, Operation

if TYPE_CHECKING:
    from bluefog_lite.engine.engine import Engine

_WAITS_TOLD = 6
_PROBE_LIFE = 0.25
_PROBES_REMEMBERED = 4096

Wait = tuple[Operation, int, str]  # an operation, the peer that it waits for, and for what


def _turn(rank: int) -> int:
    """An order of the ranks that no usual graph follows."""
    return rank * 2654435761 % 2**32


class DeadlockDetector:
    def __init__(self, engine: "Engine") -> None:
        # The operation that must end before this rank can start another, if there is one.
        self.blocking: Callable[[], Operation | None] = lambda: None
        self._engine = engine
        self._probes_sent = 0
        self._probed_at: WeakKeyDictionary[Operation, float] = WeakKeyDictionary()
        self._seen: OrderedDict[tuple[Any, ...], None] = OrderedDict()

    def probe(self, operation: Operation) -> None:
        self._probed_at[operation] = self._engine.clock()
        for wait in self._waits(operation):
            self._probes_sent += 1
            origin = [self._engine.rank, *self._describe(wait)]
            self._forward({"id": self._probes_sent, "origin": origin, "on": {}, "story": []}, wait)

    def handle(self, notice: dict[str, Any]) -> None:
        if notice["type"] == "deadlock":
            for identity in notice["on"].items():
                self._engine.deliver(identity, Rejection(None, Failure.mismatch(notice["text"])))
            return
        for wait in self._prerequisites(tuple(notice["of"]), notice["step"], notice["need"]):
            if notice["origin"] == [self._engine.rank, *self._describe(wait)]:
                self._announce(notice)
                return
            if wait[0].is_wanted and _turn(notice["origin"][0]) > _turn(self._engine.rank):
                if self._engine.clock() - self._probed_at.get(wait[0], -math.inf) > _PROBE_LIFE:
                    self.probe(wait[0])
                continue
            visit = (notice["origin"][0], notice["id"], *self._describe(wait))
            if visit not in self._seen:
                self._seen[visit] = None
                if len(self._seen) > _PROBES_REMEMBERED:
                    self._seen.popitem(last=False)
                self._forward(notice, wait)

    def _prerequisites(self, identity: Identity, step: int, need: str) -> list[Wait]:
        """The waits that must end before this rank sends, or reads, at that step."""
        operation = self._engine.active.get(identity)
        is_held = operation is not None and operation.task.is_held and need == RELEASE
        if is_held or not self._engine.has_begun(identity):
            blocking = self.blocking()
            return [] if blocking is None else self._waits(blocking)
        if operation is None or operation.step > step:
            return []
        if operation.step < step:
            return self._waits(operation)
        return [wait for wait in self._waits(operation) if need == RELEASE and wait[2] == DATA]

    def _waits(self, operation: Operation) -> list[Wait]:
        if operation.done or operation.failure is not None:
            return []
        return [(operation, peer, need) for peer, need in operation.waits() if need != TRANSFER]

    def _describe(self, wait: Wait) -> list[Any]:
        operation, peer, need = wait
        return [*operation.identity, operation.step, peer, need]

    def _forward(self, probe: dict[str, Any], wait: Wait) -> None:
        operation, peer, need = wait
        key, count = operation.identity
        line = f"rank {self._engine.rank} waits in {operation.title()} for rank {peer}"
        self._engine.link(peer).notify(
            {
                **probe,
                "type": "probe",
                "of": operation.identity,
                "step": operation.step,
                "need": need,
                # Later calls under a key only queue behind the first, and may yet succeed.
                "on": {**probe["on"], key: min(count, probe["on"].get(key, count))},
                "story": [*probe["story"], line][: _WAITS_TOLD + 1],
            }
        )

    def _announce(self, probe: dict[str, Any]) -> None:
        story = probe["story"][:_WAITS_TOLD] + ["and so on"] * (len(probe["story"]) > _WAITS_TOLD)
        text = (
            f"the ranks wait for each other: {'; '.join(story)}. Blocking calls must come in one "
            f"order, and under the same names, on all ranks. {UNEVEN_INPUTS}"
        )
        notice = {"type": "deadlock", "on": probe["on"], "text": text}
        for peer in range(self._engine.size):
            if peer != self._engine.rank:
                self._engine.link(peer).notify(notice)
        self.handle(notice)
