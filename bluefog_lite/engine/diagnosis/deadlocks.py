"""Finds cycles of ranks that wait for each other, and ends them with an error on every rank.

A stalled rank sends a probe to the peers that it waits for. Each peer works out which of its own
waits must end before it can give the sender what it needs, and forwards the probe along those. If
a probe returns to the wait that it started from, that wait can never end. To keep all ranks from
sending probes around the same cycle, a rank with a higher priority replaces a probe with its own.

The operations on the cycle then fail on all ranks. A rank that has not called one of them yet gets
the error when it does, instead of mixing the data that its peers sent before the error.

A *probe* is a control message. It holds the wait that it started from, the wait that it has just
followed, the operations that it has visited, and their descriptions for the error text.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.operation import DATA, RELEASE, TRANSFER, Operation
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.engine.wire.failure import UNEVEN_INPUTS, Failure, Rejection
from bluefog_lite.engine.wire.frames import OpId, OpKey

_PROBE, _DEADLOCK = "probe", "deadlock"
_WAITS_IN_MESSAGE = 6
_PROBE_LIFETIME = 0.25
_PROBES_REMEMBERED = 4096

Wait = tuple[Operation, int, str]  # An operation, the peer that it waits for, and what it needs.


class DeadlockDetector:
    """Sends and forwards probes. The caller must hold the engine's lock.

    `blocking` returns the operation that must end before this rank can start another, or None.
    """

    def __init__(self, matcher: Matcher, blocking: Callable[[], Operation | None]) -> None:
        self._matcher = matcher
        self._blocking = blocking
        self._probes_sent = 0
        self._probed_at: WeakKeyDictionary[Operation, float] = WeakKeyDictionary()
        self._forwarded: OrderedDict[tuple[Any, ...], None] = OrderedDict()
        matcher.control.subscribe(_PROBE, self._on_probe)
        matcher.control.subscribe(_DEADLOCK, self._on_deadlock)

    def probe(self, operation: Operation) -> None:
        """Send a new probe along each wait of an operation."""
        self._probed_at[operation] = self._matcher.clock()
        for wait in _waits_of(operation):
            self._probes_sent += 1
            origin = {"rank": self._matcher.rank, "wait": _name_of(wait)}
            self._forward({**origin, "number": self._probes_sent, "visited": [], "path": []}, wait)

    def _on_probe(self, peer: int, probe: Fields) -> None:
        rank, now = self._matcher.rank, self._matcher.clock()
        op_id = OpId.from_json(probe["op_id"])
        for wait in self._prerequisites(op_id, probe["step"], probe["need"]):
            operation = wait[0]
            if (probe["rank"], probe["wait"]) == (rank, _name_of(wait)):
                self._announce(probe)
                return
            if operation.is_awaited and _priority(rank) > _priority(probe["rank"]):
                if now - self._probed_at.get(operation, -math.inf) > _PROBE_LIFETIME:
                    self.probe(operation)
                continue
            visit = (probe["rank"], probe["number"], *_name_of(wait))
            if visit not in self._forwarded:
                self._forwarded[visit] = None
                if len(self._forwarded) > _PROBES_REMEMBERED:
                    self._forwarded.popitem(last=False)
                self._forward(probe, wait)

    def _prerequisites(self, op_id: OpId, step: int, need: str) -> list[Wait]:
        """Return the waits that must end before this rank sends, or reads, in that step."""
        operation = self._matcher.active.get(op_id)
        is_held = operation is not None and operation.task.is_held and need == RELEASE
        if is_held or not self._matcher.has_started(op_id):
            blocking = self._blocking()
            return [] if blocking is None else _waits_of(blocking)
        if operation is None or operation.step > step:
            return []
        if operation.step < step:
            return _waits_of(operation)
        # This rank has sent for that step. It reads only when all of its sources have sent too.
        return [wait for wait in _waits_of(operation) if need == RELEASE and wait[2] == DATA]

    def _forward(self, probe: Fields, wait: Wait) -> None:
        operation, peer, need = wait
        # Keep only the earliest call under each key. Later calls merely queue, and may succeed.
        earliest: dict[OpKey, int] = dict(map(OpId.from_json, probe["visited"]))
        key, count = operation.op_id
        earliest[key] = min(count, earliest.get(key, count))
        line = f"rank {self._matcher.rank} waits in {operation.title()} for rank {peer}"
        path = [*probe["path"], line][: _WAITS_IN_MESSAGE + 1]
        hop = {"op_id": operation.op_id, "step": operation.step, "need": need}
        fields = probe | hop | {"visited": list(earliest.items()), "path": path}
        self._matcher.control.send(peer, _PROBE, **fields)

    def _announce(self, probe: Fields) -> None:
        """Tell all ranks that the operations which this probe has visited are deadlocked."""
        path = probe["path"]
        if len(path) > _WAITS_IN_MESSAGE:
            path = [*path[:_WAITS_IN_MESSAGE], "and so on"]
        text = (
            f"the ranks wait for each other: {'; '.join(path)}. Blocking calls must come in one "
            f"order, and under the same names, on all ranks. {UNEVEN_INPUTS}"
        )
        fields = {"op_ids": probe["visited"], "text": text}
        for peer in range(self._matcher.size):
            if peer != self._matcher.rank:
                self._matcher.control.send(peer, _DEADLOCK, **fields)
        self._on_deadlock(self._matcher.rank, fields)

    def _on_deadlock(self, peer: int, fields: Fields) -> None:
        for op_id in map(OpId.from_json, fields["op_ids"]):
            self._matcher.deliver(op_id, Rejection(None, Failure.mismatch(fields["text"])))


def _waits_of(operation: Operation) -> list[Wait]:
    """Return the waits that can be part of a deadlock. A transfer always ends by itself."""
    if operation.done or operation.failure is not None:
        return []
    return [(operation, peer, need) for peer, need in operation.waits() if need != TRANSFER]


def _name_of(wait: Wait) -> list[Any]:
    """Identify a wait by a flat list, which compares equal after a trip through JSON."""
    operation, peer, need = wait
    return [*operation.op_id.key, operation.op_id.count, operation.step, peer, need]


def _priority(rank: int) -> int:
    """Order the ranks by a hash, since cycles in common graphs follow the order of the ranks."""
    return -(rank * 2654435761 % 2**32)
