"""Writes a Chrome trace of this rank's operations. None of this runs unless a trace is wanted.

Each write ends with the closing bracket, which the next write overwrites. The file is therefore
valid at any time. If the process is killed, it holds all operations, and those that had not ended
lack only their latest spans.

The events of operations are filled into byte templates, because `json.dumps` would cost more than a
small operation does.
"""

import itertools
import json
import os
import threading
import time
import weakref
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from bluefog_lite.engine.operation import Operation, Owner
from bluefog_lite.engine.task import Task
from bluefog_lite.engine.wire.frames import OpId, OpKey

_END = b"\n]\n"
_FIRST_NAMED_ROW = 1_000_000
_WRITE_EVERY = 1000  # In microseconds. The spans of quicker steps are written together.


class Timeline:
    """A trace file. Its rows appear as threads in a trace viewer."""

    def __init__(self, path: Path, rank: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._file = path.open("wb", buffering=0)
        weakref.finalize(self, self._file.close).atexit = False  # Exit handlers still write.
        self._fd, self._rank = self._file.fileno(), rank
        self._length = 0
        self._lock = threading.RLock()
        # It turns monotonic microseconds into wall-clock time, which lines up the ranks' files.
        self.offset = (time.time_ns() - time.monotonic_ns()) // 1000
        self.end_template = b',\n{"ph":"E","pid":%d,"tid":%%d,"ts":%%d,"args":{}}' % rank
        self.begin_template = partial(_begin_template, rank)
        self.span_template = partial(_span_template, rank)
        self._rows: dict[str | int, int] = {}
        self._free_rows: list[int] = []
        self._numbers = itertools.count(1)
        self.depths: dict[str, int] = {}  # How many of the user's own spans are open, by row name.
        self._write({"ph": "M", "name": "process_name", "tid": 0, "args": {"name": f"rank {rank}"}})

    def now(self) -> int:
        """Return the wall-clock time in microseconds. It never runs backwards."""
        return time.monotonic_ns() // 1000 + self.offset

    def take_row(self) -> int:
        """Return a free row. Operations overlap, so each needs its own row while it runs."""
        if self._free_rows:
            return self._free_rows.pop()
        row = next(self._numbers)
        self._write({"ph": "M", "name": "thread_name", "tid": row, "args": {"name": "operations"}})
        return row

    def peek_row(self) -> int:
        """Return a free row for an operation that is written in one piece."""
        if not self._free_rows:
            self.free_row(self.take_row())
        return self._free_rows[-1]

    def free_row(self, row: int) -> None:
        self._free_rows.append(row)

    def row_named(self, name: str) -> int:
        with self._lock:
            if name not in self._rows:
                row = self._rows[name] = _FIRST_NAMED_ROW + len(self._rows)
                self._write({"ph": "M", "name": "thread_name", "tid": row, "args": {"name": name}})
            return self._rows[name]

    def begin(self, row: int, name: str, **args: Any) -> None:
        self._write({"ph": "B", "name": name, "tid": row, "ts": self.now(), "args": args})

    def end(self, row: int, **args: Any) -> None:
        self._write({"ph": "E", "tid": row, "ts": self.now(), "args": args})

    def span(self, row: int, name: str, start: int, stop: int, **args: Any) -> None:
        event = {"ph": "X", "name": name, "tid": row, "ts": start, "dur": stop - start}
        self._write({**event, "args": args})

    def append(self, text: bytes) -> None:
        """Write events, each led by its separator, over the closing bracket, and add a new one.

        If only a part fits on the disk, the bracket is put back and the rest is cut off. Later
        events are then dropped, since a full disk must not end the training.
        """
        with self._lock:
            try:
                if os.pwrite(self._fd, text + _END, self._length) < len(text) + len(_END):
                    os.ftruncate(self._fd, self._length + os.pwrite(self._fd, _END, self._length))
                    self._fd = -1
                self._length += len(text)
            except OSError:
                self._fd = -1

    def _write(self, event: dict[str, Any]) -> None:
        text = json.dumps({**event, "pid": self._rank}).encode()
        self.append((b",\n" if self._length else b"[\n") + text)


@lru_cache(maxsize=4096)
def _begin_template(rank: int, key: OpKey, description: str) -> bytes:
    """Return the start of an operation, to be filled with its row, its time and its count."""
    name = f"{description.partition(' ')[0]} {OpId(key, 0)}".rpartition(" #")[0]
    quoted, what = (json.dumps(each).replace("%", "%%") for each in (name, description))
    event = f'"ph":"B","name":{quoted},"pid":{rank},"tid":%d,"ts":%d'
    return f',\n{{{event},"args":{{"call":{quoted[:-1]} #%d","what":{what}}}}}'.encode()


@lru_cache(maxsize=4096)
def _span_template(rank: int, name: str, peers: tuple[int, ...], nbytes: int) -> bytes:
    """Return a span, to be filled with its row, its start and its duration."""
    event = f'"ph":"X","name":"{name}","pid":{rank},"tid":%d,"ts":%d,"dur":%d'
    return f',\n{{{event},"args":{{"peers":{list(peers)},"bytes":{nbytes}}}}}'.encode()


class TracedOperation(Operation):
    """An operation that records how long each step waited, transferred, mixed and sent.

    A step has up to four spans:

    - waiting: until the sink opens, which is when the headers of all sources have arrived.
    - transfer: from then until the payloads have arrived.
    - mixing: the total time spent in the sink.
    - sending: from then until the destinations no longer need this rank's payloads.

    The span around all steps is named without the call's number: "allreduce" for "allreduce #3".
    """

    def __init__(
        self, timeline: Timeline, owner: Owner, op_id: OpId, task: Task, row: int | None = None
    ) -> None:
        """A `row` is given if the fast path has already written the operation's start there."""
        super().__init__(owner, op_id, task)
        self._timeline, self._unwritten = timeline, b""
        self._since = self._written_at = now = timeline.now()
        self._opened_at = self._arrived_at = self._mixing_time = 0
        self._row = timeline.take_row() if row is None else row
        if row is None:
            template = timeline.begin_template(op_id.key, task.description)
            timeline.append(template % (self._row, now, op_id.count))

    def _read(self) -> bool:
        start = self._timeline.now()
        is_read = super()._read()
        if not (self._is_sink_open or self._is_sink_done):
            return is_read
        sources = tuple(self.task.exchanges[self.step].sources)
        nbytes, is_in_transit = 0, False
        for peer in sources:
            message = self.messages[self.step, peer]
            nbytes += message.nbytes
            is_in_transit = is_in_transit or message.is_in_transit()
        self._opened_at = opened_at = self._opened_at or start
        if not (self._arrived_at or is_in_transit):
            self._arrived_at = start
        stop = self._timeline.now()
        self._mixing_time += stop - start
        if self._is_sink_done and sources:
            self._add_span("waiting", self._since, opened_at, sources, nbytes)
            if self._is_sink_open:
                # Pieces are mixed as they arrive. All that time is shown in one span, at the end.
                mixed_from = stop - self._mixing_time
                arrived_at = min(self._arrived_at or stop, mixed_from)
                self._add_span("transfer", opened_at, arrived_at, sources, nbytes)
                self._add_span("mixing", mixed_from, stop, sources, nbytes)
            self._since = stop
        return is_read

    def _next_step(self) -> None:
        now, peers, nbytes = self._timeline.now(), [], 0
        for peer, payload, _ in self.task.exchanges[self.step].sends:
            peers.append(peer)
            nbytes += len(payload.view)
        if nbytes:
            self._add_span("sending", self._since, now, tuple(peers), nbytes)
        if now > self._written_at + _WRITE_EVERY:
            self._timeline.append(self._unwritten)
            self._unwritten, self._written_at = b"", now
        self._since, self._opened_at, self._arrived_at, self._mixing_time = now, 0, 0, 0
        super()._next_step()

    def _add_span(
        self, name: str, start: int, stop: int, peers: tuple[int, ...], nbytes: int
    ) -> None:
        template = self._timeline.span_template(name, peers, nbytes)
        self._unwritten += template % (self._row, start, stop - start)

    def _end(self) -> None:
        timeline = self._timeline
        if self.failure is None:
            timeline.append(self._unwritten + timeline.end_template % (self._row, timeline.now()))
        else:
            timeline.append(self._unwritten)
            timeline.end(self._row, error=self.failure.text)
        timeline.free_row(self._row)
        super()._end()
