"""The membership log: a numbered list of entries in the store, which all ranks read in order.

Each entry is written by whichever rank claims its number first. Only a rank that has read all
entries, and is still alive according to them, tries to write the next one. All ranks therefore see
the same history, and only one side of a network partition can declare the other side lost.

An entry is one of these JSON objects:

- ``{"start": size}`` is the first entry. It stands for view 0, which has the founders.
  ``{"restored": token}`` takes its place in a store that had lost the log.
- ``{"lost": [[rank, cause], ...], "after": seconds}`` declares losses. A view change begins.
- ``{"view": [rank, ...], "change": ...}`` ends a view change. It lists all ranks of the next
  view. `engine/recovery.py` defines the change.
- ``{"renew": epoch}`` begins a view change without a loss, after an error of NCCL.
- ``{"end": 1}`` says that all ranks have left.
- ``{"claim": rank, "peer": info}`` gives a free rank to a newcomer, and says how to reach it.
- ``{"ready": rank}`` asks for its admission. A view change begins, which fixes the iteration of
  the training loop at which all ranks pause.
- ``{"view": ..., "change": ..., "admit": [rank, ...]}`` admits newcomers while all are paused.
- ``{"postpone": iteration, "overdue": bool}`` ends a pause at which not all ranks have arrived.

Losses and admissions also have the writer's ``"time"``, which only the dashboard uses.

If the store loses the log, each rank writes back the entries that it has read, and leaves a mark
under the new token. No new entry is written until all live ranks have done so, because any of them
may have read an entry that the others have not.
"""

import contextlib
import hmac
import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bluefog_lite.engine.recovery import Report
from bluefog_lite.rendezvous.protocol import PeerInfo
from bluefog_lite.rendezvous.stores import Store

Entry = dict[str, Any]

# Causes of a loss. They complete the sentence "rank 3 was lost: ...".
CLOSED = "its connections closed"
LEFT_EARLY = "it left while others still needed it"  # It called `shutdown` during an exception.
FINISHED = "it finished before the others"
HANDED_OVER = "it has called bf.leave"

_MOST_OVERDUE_PAUSES = 2
JOBS = "bluefog:jobs"


class Loss(NamedTuple):
    rank: int
    cause: str
    after: float  # The seconds since the job began.
    endpoint: int = -1

    def __str__(self) -> str:
        if self.cause == HANDED_OVER:
            return f"rank {self.rank} left after {self.after:.1f} s"
        if self.cause == FINISHED:
            return f"rank {self.rank} finished early, after {self.after:.1f} s"
        return f"rank {self.rank} was lost after {self.after:.1f} s: {self.cause}"


class Move(NamedTuple):
    """A newcomer's host, and the other ranks that were live or claimed when it came."""

    rank: int
    host: str
    present: Sequence[int]


class History:
    """What the entries that have been read so far say.

    `size` includes the ranks that are only reserved. `founders` has the peer info of the others.
    """

    def __init__(self, size: int, founders: dict[int, PeerInfo], replica_size: int = 1) -> None:
        self.size, self.replica_size = size, replica_size
        self.length = 1  # The number of entries read, which is also the number of the next one.
        self.live: Sequence[int] = tuple(sorted(founders))  # The last view, less later losses.
        self.live_endpoints = list(self.live)  # In ascending order.
        self.views: list[Sequence[int]] = [self.live]  # By epoch.
        self.losses: list[Loss] = []
        self.changes: list[tuple[float, Any, int, str]] = []  # The time, kind, rank and text.
        self.has_ended = False
        self.peers = dict(founders)  # The peer info of each rank's latest member.
        self.claims: dict[int, PeerInfo] = {}  # That of each newcomer that is not admitted yet.
        self.ready: set[int] = set()  # The newcomers that have asked for admission.
        self.expects = [False]  # By epoch: whether newcomers wait, so that iterations must pause.
        self.moves: list[Move] = []  # One for each newcomer so far.
        self.moves_before = [0]  # By epoch: how many of the moves came before it.
        self.postponed = 0  # The last iteration whose pause has been given up.
        self._overdue_pauses = 0

    def endpoint(self, rank: int) -> int:
        """Return the number by which the transports and the detector know a member."""
        return int(self.peers[rank]["endpoint"]) if rank in self.peers else rank

    def replica_of(self, rank: int) -> range:
        first = rank - rank % self.replica_size
        return range(first, first + self.replica_size)

    def admissible(self) -> list[int]:
        """Return the newcomers that are ready, and whose replicas are too."""

        def is_whole(replica: range) -> bool:
            starts = {self.claims[rank].get("replica") for rank in self.ready.intersection(replica)}
            return self.ready.issuperset(replica) and len(starts) == 1

        return sorted(rank for rank in self.ready if is_whole(self.replica_of(rank)))

    def apply(self, entry: Entry) -> list[Loss]:
        """Take in the next entry, and return the losses that it declares."""
        causes = dict(entry.get("lost", ()))
        losses = [Loss(r, cause, entry["after"], self.endpoint(r)) for r, cause in causes.items()]
        self.losses += losses
        self._note_changes(entry, losses)
        self._apply_to_newcomers(entry)
        self.live = tuple(rank for rank in entry.get("view", self.live) if rank not in causes)
        self.live_endpoints = sorted(map(self.endpoint, self.live))
        if "view" in entry:
            self.views.append(self.live)
            self.expects.append(bool(self.admissible()))
            self.moves_before.append(len(self.moves))
        self.has_ended |= "end" in entry
        self.length += 1
        return losses

    def _note_changes(self, entry: Entry, losses: list[Loss]) -> None:
        time = entry.get("time", 0.0)
        for loss in losses:
            kind = "leave" if loss.cause in (FINISHED, HANDED_OVER) else "loss"
            self.changes.append((time, kind, loss.rank, str(loss)))
        for rank in entry.get("admit", ()):
            host = self.claims[rank].get("host")
            self.changes.append((time, "join", rank, f"rank {rank} has joined from {host}"))

    def _apply_to_newcomers(self, entry: Entry) -> None:
        if "claim" in entry:
            rank = entry["claim"]
            present = sorted({*self.live, *self.claims} - {rank})
            self.moves.append(Move(rank, entry["peer"]["machine"], present))
            self.claims[rank] = entry["peer"]
            self.ready.discard(rank)
        elif "ready" in entry:
            self.ready.add(entry["ready"])
        elif "admit" in entry:
            self.peers |= {rank: self.claims.pop(rank) for rank in entry["admit"]}
            self.ready.difference_update(entry["admit"])
            self._overdue_pauses = 0
        elif "postpone" in entry:
            self.postponed = max(self.postponed, entry["postpone"])
            self._overdue_pauses += entry["overdue"]
            if self._overdue_pauses == _MOST_OVERDUE_PAUSES:  # The newcomers are turned away.
                self.claims = {r: info for r, info in self.claims.items() if r not in self.ready}
                self.ready, self._overdue_pauses = set(), 0


class StoreError(ConnectionError):
    """A call to the store has failed. The store may come back, so the caller can try again."""


@contextlib.contextmanager
def _raises_store_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each kind of store has its own exceptions.
        raise StoreError(str(error)) from error


def record_key(secret: bytes) -> str:
    """Return the key of a job's record in the store, which does not reveal the secret."""
    return hmac.new(secret, b"record", "sha256").hexdigest()[:32]


class MembershipLog:
    """Reads and writes the entries of one job, and the reports that precede each view change.

    With a `secret`, every value is signed, and one with a wrong signature counts for nothing. Such
    a job also has a *record*, from which a newcomer learns the job's name and its settings.

    Attributes:
        record: The job's record, once this process has read or written it.
    """

    def __init__(self, store: Store, job: str, secret: bytes = b"") -> None:
        self.store = store
        self.record: Entry | None = None
        self._secret = secret
        self._record_key = record_key(secret)
        self._topic = f"bluefog:members:{job}"
        self._entries: dict[int, Entry] = {}  # Those after the first that have been read.
        self._written_back: str | None = None  # The token under which this process has done that.
        self._complete: str | None = None  # The token under which all have.

    @property
    def place(self) -> str:
        return self.store.place

    def move(self, store: Store, job: str, generation: int) -> None:
        """Go on with an empty log under another name, which `restore` then fills."""
        self.store, self._topic = store, f"bluefog:members:{job}"
        self.record = self.record and self.record | {"name": job, "generation": generation}

    def has_moved_away(self) -> bool:
        """Return whether the job's record names another log by now."""
        latest = self.read_record()
        return bool(latest and self.record and latest["name"] != self.record["name"])

    @_raises_store_error()
    def read(self, index: int) -> Entry | None:
        """Return the entry with this number, or None if it has not been written yet."""
        value = self.store.get(self._topic, str(index))
        if not value:
            return None
        entry = self._verified(f"{self._topic} {index}", value) or {"forged": 1}
        if index:
            self._entries[index] = entry
        return entry

    @_raises_store_error()
    def claim(self, index: int, entry: Entry) -> None:
        """Write an entry, unless another rank has already written one with this number."""
        if index and self.read(index - 1) is None:
            raise ConnectionError(
                "it no longer has this job's record, as after a restart, a failover or an eviction"
            )
        self.store.claim(self._topic, str(index), self._signed(f"{self._topic} {index}", entry))

    @_raises_store_error()
    def restore(self, endpoint: int) -> bool:
        """Write back what this process has read if the store has lost it, and return True then.

        Raises:
            StoreError: Also if the others have gone on with other entries, without this process.
        """
        if (first := self.read(0)) is None:
            self.claim(0, {"restored": secrets.token_hex(8)})
            first = self.read(0) or {}
        if (token := first.get("restored", self._written_back)) == self._written_back:
            return False
        for index, entry in sorted(self._entries.items()):
            self.store.claim(
                self._topic, str(index), value := self._signed(f"{self._topic} {index}", entry)
            )
            if self.store.get(self._topic, str(index)) != value:
                raise ConnectionError("the others have restored it without this rank")
        if self.record is not None:
            self.write_record(self.record)
        self.store.put(f"{self._topic}:{token}", str(endpoint), b"restored")
        self._written_back = token
        return True

    @_raises_store_error()
    def is_complete(self, endpoints: Iterable[int]) -> bool:
        """After `restore`, return whether the store has all that these processes have read."""
        if self._written_back != self._complete:
            marks = self.store.read_all(f"{self._topic}:{self._written_back}")
            if marks.keys() >= set(map(str, endpoints)):
                self._complete = self._written_back
        return self._written_back == self._complete

    @_raises_store_error()
    def write_record(self, record: Entry) -> None:
        self.record = record
        self.store.put(JOBS, self._record_key, self._signed(JOBS, record))

    @_raises_store_error()
    def read_record(self) -> Entry | None:
        """Return the record of the latest job with this secret, if the store has one."""
        return self._verified(JOBS, self.store.get(JOBS, self._record_key) or b"")

    @_raises_store_error()
    def has_any_record(self) -> bool:
        return bool(self.store.read_all(JOBS))

    @_raises_store_error()
    def renew(self) -> None:
        """Write the first entry again, which keeps Redis from letting the log expire."""
        if first := self.store.get(self._topic, "0"):
            self.store.put(self._topic, "0", first)
        if self._secret and (record := self.read_record()):
            self.write_record(record)

    @_raises_store_error()
    def report(self, index: int, rank: int, report: Report) -> None:
        """Store a survivor's progress, for the view change that entry `index` would end."""
        topic = f"{self._topic}:{index}"
        self.store.put(topic, str(rank), self._signed(f"{topic} {rank}", report))

    @_raises_store_error()
    def reports(self, index: int) -> dict[int, Report]:
        """Return the reports that have been stored for entry `index` so far, by rank."""
        topic = f"{self._topic}:{index}"
        values = self.store.read_all(topic).items()
        reports = ((rank, self._verified(f"{topic} {rank}", value)) for rank, value in values)
        return {int(rank): report for rank, report in reports if report}

    @_raises_store_error()
    def clear_reports(self, index: int) -> None:
        for rank in self.store.read_all(f"{self._topic}:{index}"):
            self.store.delete(f"{self._topic}:{index}", rank)

    @_raises_store_error()
    def clear(self, entries: int) -> None:
        for index in range(entries):
            self.store.delete(self._topic, str(index))
        if self._secret:
            self.store.delete(JOBS, self._record_key)

    @_raises_store_error()
    def close(self) -> None:
        self.store.close()

    def _signature(self, place: str, text: bytes) -> bytes:
        """Sign a value together with its place, so that it cannot be replayed in another."""
        signature = hmac.new(self._secret, f"{place}\n".encode() + text, "sha256").hexdigest()
        return signature.encode() if self._secret else b""

    def _signed(self, place: str, value: Entry) -> bytes:
        text = json.dumps(value).encode()
        return self._signature(place, text) + text

    def _verified(self, place: str, value: bytes) -> Entry | None:
        signature, brace, rest = value.partition(b"{")
        is_genuine = hmac.compare_digest(signature, self._signature(place, brace + rest))
        return json.loads(brace + rest) if is_genuine and brace else None
