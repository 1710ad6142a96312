"""The membership log: a numbered list of entries in the store, which all ranks read in order.

Each entry is written by whichever rank claims its number first. Only a rank that has read all
entries, and is still alive according to them, tries to write the next one. All ranks therefore see
the same history, and only one side of a network partition can declare the other side lost.

An entry is one of these JSON objects:

- ``{"start": size}`` is the first entry. It stands for view 0, which has all ranks.
- ``{"lost": [[rank, cause], ...], "after": seconds}`` declares losses. A view change begins.
- ``{"view": [rank, ...], "change": ...}`` ends a view change. It lists all ranks of the next
  view, so a view can add ranks as well as remove them. `engine/recovery.py` defines the change.
- ``{"end": 1}`` says that all ranks have left.

A *loss* is a rank that was declared lost. A *view* is the agreed list of live ranks, and an *epoch*
is the number of a view. The *store* is the key-value store that all ranks can reach.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bluefog_lite.engine.recovery import Report
from bluefog_lite.rendezvous.stores import Store

Entry = dict[str, Any]

# Causes of a loss. They complete the sentence "rank 3 was lost: ...".
CLOSED = "its connections closed"
LEFT_EARLY = "it left while others still needed it"  # It called `shutdown` during an exception.
FINISHED = "it finished before the others"


class Loss(NamedTuple):
    rank: int
    cause: str
    after: float  # The seconds since the job began.

    def __str__(self) -> str:
        if self.cause == FINISHED:
            return f"rank {self.rank} finished early, after {self.after:.1f} s"
        return f"rank {self.rank} was lost after {self.after:.1f} s: {self.cause}"


class History:
    """What the entries that have been read so far say.

    Attributes:
        length: The number of those entries, which is also the number of the next one.
        views: The live ranks in each epoch.
        live: The ranks of the last view, without those that have been declared lost since.
        losses: All losses, in order.
    """

    def __init__(self, size: int) -> None:
        self.length = 1
        self.live: Sequence[int] = range(size)
        self.views: list[Sequence[int]] = [self.live]
        self.losses: list[Loss] = []

    def apply(self, entry: Entry) -> list[Loss]:
        """Take in the next entry, and return the losses that it declares."""
        causes = dict(entry.get("lost", ()))
        losses = [Loss(rank, cause, entry["after"]) for rank, cause in causes.items()]
        self.losses += losses
        self.live = tuple(rank for rank in entry.get("view", self.live) if rank not in causes)
        if "view" in entry:
            self.views.append(self.live)
        self.length += 1
        return losses


class StoreError(ConnectionError):
    """A call to the store has failed. The store may come back, so the caller can try again."""


@contextlib.contextmanager
def _raises_store_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each kind of store has its own exceptions.
        raise StoreError(str(error)) from error


class MembershipLog:
    """Reads and writes the entries of one job, and the reports that precede each view change."""

    def __init__(self, store: Store, job: str) -> None:
        self.place = store.place
        self._store = store
        self._topic = f"bluefog:members:{job}"

    @_raises_store_error()
    def read(self, index: int) -> Entry | None:
        """Return the entry with this number, or None if it has not been written yet."""
        value = self._store.get(self._topic, str(index))
        return json.loads(value) if value else None

    @_raises_store_error()
    def claim(self, index: int, entry: Entry) -> None:
        """Write an entry, unless another rank has already written one with this number."""
        if index and self.read(index - 1) is None:  # The server may have restarted empty.
            raise ConnectionError("it no longer has this job's record")
        self._store.claim(self._topic, str(index), json.dumps(entry).encode())

    @_raises_store_error()
    def renew(self) -> None:
        """Write the first entry again, which keeps Redis from letting the log expire."""
        if first := self._store.get(self._topic, "0"):
            self._store.put(self._topic, "0", first)

    @_raises_store_error()
    def report(self, index: int, rank: int, report: bytes) -> None:
        """Store a survivor's progress, for the view change that entry `index` would end."""
        self._store.put(f"{self._topic}:{index}", str(rank), report)

    @_raises_store_error()
    def reports(self, index: int) -> dict[int, Report]:
        """Return the reports that have been stored for entry `index` so far, by rank."""
        values = self._store.read_all(f"{self._topic}:{index}")
        return {int(rank): json.loads(value) for rank, value in values.items()}

    @_raises_store_error()
    def clear_reports(self, index: int) -> None:
        for rank in self._store.read_all(f"{self._topic}:{index}"):
            self._store.delete(f"{self._topic}:{index}", rank)

    @_raises_store_error()
    def clear(self, entries: int) -> None:
        for index in range(entries):
            self._store.delete(self._topic, str(index))

    @_raises_store_error()
    def close(self) -> None:
        self._store.close()
