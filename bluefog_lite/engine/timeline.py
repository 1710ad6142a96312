"""Writes a Chrome trace of this rank's operations. None of this runs unless a trace is wanted.

Each write ends with the closing bracket, which the next write overwrites. The file is therefore
valid at any time, and holds all events so far if the process is killed.
"""

import itertools
import json
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from bluefog_lite.engine.frames import OpId
from bluefog_lite.engine.operation import Operation, Owner
from bluefog_lite.engine.task import Task

_END = b"\n]\n"
_FIRST_NAMED_ROW = 1_000_000


class Timeline:
    """A trace file. Its rows appear as threads in a trace viewer.

    Attributes:
        depths: How many of the user's own spans are open, by row name. Only `api/diagnostics.py`
            reads and updates this.
    """

    def __init__(self, path: Path, rank: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._file = path.open("wb", buffering=0)
        weakref.finalize(self, self._file.close).atexit = False  # Exit handlers still write.
        self._rank = rank
        self._length = 0
        self._lock = threading.RLock()
        self._clock_offset = time.time_ns() - time.monotonic_ns()  # Lines up the ranks' files.
        self._rows: dict[str | int, int] = {}
        self._free_rows: list[int] = []
        self._numbers = itertools.count(1)
        self.depths: dict[str, int] = {}
        self._write({"ph": "M", "name": "process_name", "tid": 0, "args": {"name": f"rank {rank}"}})

    def now(self) -> int:
        """Return the wall-clock time in microseconds. It never runs backwards."""
        return (time.monotonic_ns() + self._clock_offset) // 1000

    def take_row(self) -> int:
        """Return a free row. Operations overlap, so each needs its own row while it runs."""
        if self._free_rows:
            return self._free_rows.pop()
        row = next(self._numbers)
        self._write({"ph": "M", "name": "thread_name", "tid": row, "args": {"name": "operations"}})
        return row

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

    def _write(self, event: dict[str, Any]) -> None:
        """Append an event, overwriting the closing bracket and adding a new one.

        If only a part fits on the disk, the bracket is put back and the rest is cut off. The file
        is then closed, and later events are dropped.
        """
        text = json.dumps({**event, "pid": self._rank}).encode()
        with self._lock:
            text = (b",\n" if self._length else b"[\n") + text
            try:
                fd = self._file.fileno()
                if os.pwrite(fd, text + _END, self._length) < len(text + _END):
                    os.ftruncate(fd, self._length + os.pwrite(fd, _END, self._length))
                    raise OSError("the disk is full")
                self._length += len(text)
            except (OSError, ValueError):  # A full disk must not end the training.
                self._file.close()


class TracedOperation(Operation):
    """An operation that records how long each step waited, transferred, mixed and sent.

    A step's *sink* consumes what the step receives. It is *open* once the headers of all sources
    have arrived, and *done* once it has consumed all payloads. A step has up to four spans:

    - waiting: until the sink opens.
    - transfer: from then until the payloads have arrived.
    - mixing: the total time spent in the sink.
    - sending: from then until the destinations no longer need this rank's payloads.

    The span around all steps is named without the call's number: "allreduce" for "allreduce #3".
    """

    def __init__(self, timeline: Timeline, owner: Owner, op_id: OpId, task: Task) -> None:
        super().__init__(owner, op_id, task)
        self._timeline = timeline
        self._row = timeline.take_row()
        title = self.title()
        timeline.begin(self._row, title.rpartition(" #")[0], call=title, what=task.description)
        self._begin_step()

    def _begin_step(self) -> None:
        self._since = self._timeline.now()
        self._opened_at = self._arrived_at = self._mixing_time = 0

    def _read(self) -> bool:
        start = self._timeline.now()
        is_read = super()._read()
        if not (self._is_sink_open or self._is_sink_done):
            return is_read
        sources = list(self.task.exchanges[self.step].sources)
        messages = [self.messages[self.step, peer] for peer in sources]
        self._opened_at = self._opened_at or start
        if not self._arrived_at and not any(message.is_in_transit() for message in messages):
            self._arrived_at = start
        stop = self._timeline.now()
        self._mixing_time += stop - start
        if self._is_sink_done and sources:
            # Pieces are mixed as they arrive. All that time is shown in one span, at the end.
            mixed_from = stop - self._mixing_time
            nbytes = sum(message.nbytes for message in messages)
            spans = [("waiting", self._since, self._opened_at)]
            spans.append(("transfer", self._opened_at, min(self._arrived_at or stop, mixed_from)))
            if self._is_sink_open:
                spans.append(("mixing", mixed_from, stop))
            for span in spans:
                self._timeline.span(self._row, *span, peers=sources, bytes=nbytes)
            self._since = stop
        return is_read

    def _next_step(self) -> None:
        if sends := self.task.exchanges[self.step].sends:
            peers = [peer for peer, _, _ in sends]
            nbytes = sum(len(payload.view) for _, payload, _ in sends)
            now = self._timeline.now()
            self._timeline.span(self._row, "sending", self._since, now, peers=peers, bytes=nbytes)
        self._begin_step()
        super()._next_step()

    def _end(self) -> None:
        self._timeline.end(self._row, **{"error": self.failure.text} if self.failure else {})
        self._timeline.free_row(self._row)
        super()._end()
