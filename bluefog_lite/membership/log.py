"""The job's record in the store: numbered entries, each written by whichever member is first.

Only a rank that has read all entries, and is still a member, tries to write the next. So all ranks
see one history, and of two sides of a cut only one can declare the other lost.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from bluefog_lite.engine.recovery import Report
from bluefog_lite.rendezvous.base import Store

# One of {"start": size}, {"lost": [[rank, cause], …], "after": seconds}, {"cut": …} and {"end": 1}.
Entry = dict[str, Any]


class StoreError(ConnectionError):
    """The store has failed. Unlike any other error of the membership, that may pass."""


@contextlib.contextmanager
def _uses_the_store() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of store has its own
        raise StoreError(str(error)) from error


class MembershipLog:
    def __init__(self, board: Store, job: str) -> None:
        self.place = board.place
        self._board = board
        self._topic = f"bluefog:members:{job}"

    @_uses_the_store()
    def read(self, index: int) -> Entry | None:
        note = self._board.get(self._topic, str(index))
        return json.loads(note) if note else None

    @_uses_the_store()
    def claim(self, index: int, entry: Entry) -> None:
        """Writes the entry, unless another has that place."""
        if index and self.read(index - 1) is None:  # as in a server that has restarted
            raise ConnectionError("it no longer has this job's record")
        self._board.claim(self._topic, str(index), json.dumps(entry).encode())

    @_uses_the_store()
    def renew(self) -> None:
        if first := self._board.get(self._topic, "0"):
            self._board.put(self._topic, "0", first)

    @_uses_the_store()
    def report(self, index: int, rank: int, report: bytes) -> None:
        self._board.put(f"{self._topic}:{index}", str(rank), report)

    @_uses_the_store()
    def reports(self, index: int) -> dict[int, Report]:
        notes = self._board.read_all(f"{self._topic}:{index}")
        return {int(rank): json.loads(note) for rank, note in notes.items()}

    @_uses_the_store()
    def clear_reports(self, index: int) -> None:
        for rank in self._board.read_all(f"{self._topic}:{index}"):
            self._board.delete(f"{self._topic}:{index}", rank)

    @_uses_the_store()
    def clear(self, entries: int) -> None:
        for index in range(entries):
            self._board.delete(self._topic, str(index))

    @_uses_the_store()
    def close(self) -> None:
        self._board.close()
