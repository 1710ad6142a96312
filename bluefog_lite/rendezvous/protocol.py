"""The `Rendezvous` interface, and the protocol that implements it through a key-value store.

The store may hold anything from earlier runs that crashed, so old values must never be trusted:

1. Each process writes an *entry* with its rank and its peer info, under a random key. While it
   waits, it keeps raising a counter in that entry, as a heartbeat.
2. Rank 0 reads all entries, and counts only those that it has seen change. So the entries of dead
   processes never count, and the clocks of different hosts are never compared.
3. When all ranks are present, rank 0 writes the *answer*, with the peer info of all ranks and the
   keys of their entries. A process accepts an answer only if it lists the process's own key, which
   no old answer can.

If ranks are missing or conflict, the answer holds an error instead. Rank 0 may be the one that is
missing, so after a while one other process, the *deputy*, also reads the entries and can write such
an answer. The deputy keeps rewriting a *note* that names the missing ranks, and is replaced if that
note stops changing. All others read only the answer and the note, so the load on the store is
linear in the number of ranks.
"""

import contextlib
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from bluefog_lite.engine.diagnosis.stalls import WARN_AFTER
from bluefog_lite.errors import BluefogError, MismatchError, StallError
from bluefog_lite.rendezvous.stores import Store, StoreWithDeadline

logger = logging.getLogger(__name__)

_ANSWER_KEY, _NOTE_KEY = "answer", "note"
_MAX_POLL_SECONDS = 0.2
_STALE_SECONDS = 3.0  # A process counts as dead if its entry has not changed for this long.
_LINGER_SECONDS = 3.0
_UNREACHABLE_SECONDS = 10.0

PeerInfo = dict[str, Any]  # What a process tells its peers about itself, as JSON.

# The field names must not change, or ranks of different releases could not compare their versions.
_Entry = dict[str, Any]  # "rank", "size", "card" (the peer info) and "beat" (the counter).
_Answer = dict[str, Any]  # "for" (the keys), and "cards" or else "error" and perhaps "missing".


class Rendezvous(Protocol):
    """Lets all ranks exchange small dictionaries before any transport is connected."""

    def exchange(self, info: PeerInfo, timeout: float, /) -> list[PeerInfo]:
        """Publish this rank's info, and return the info of all ranks in rank order."""

    def close(self) -> None:
        """Free the resources. Call this only when every rank has finished its last `exchange`."""


class StoreRendezvous:
    """A `Rendezvous` through a store. Jobs with different `run_id`s can share one store.

    `while_waiting` is called with each poll of the first exchange, and may end it by raising.
    """

    def __init__(self, store: Store, run_id: str, rank: int, size: int) -> None:
        self.while_waiting: Callable[[Store], None] = lambda store: None
        self._rank, self._size = rank, size
        self._store = StoreWithDeadline(store)
        self._run_id = run_id
        self._rounds: list[_Round] = []

    def exchange(self, info: PeerInfo, timeout: float) -> list[PeerInfo]:
        topic = f"bluefog:{self._run_id}:{len(self._rounds)}"
        self._rounds.append(_Round(self._store, topic, self._rank, self._size, info))
        if len(self._rounds) == 1:
            self._rounds[0].before_poll = self.while_waiting
        return self._rounds[-1].run(timeout)

    def close(self) -> None:
        if self._rank == 0:
            for finished in self._rounds:
                finished.delete_keys()
        self._store.close()


class _Round:
    """This process's part in one `exchange`. Each round has its own topic in the store."""

    def __init__(
        self, store: StoreWithDeadline, topic: str, rank: int, size: int, info: PeerInfo
    ) -> None:
        self.before_poll: Callable[[Store], None] = lambda store: None
        self._store = store
        self._topic, self._deputy_topic = topic, f"{topic}:deputy"
        self._is_leader = rank == 0
        self._is_deputy = False
        self._size = size
        self._key = secrets.token_hex(8)
        self._own_entry: _Entry = {"rank": rank, "size": size, "card": info, "beat": 0}
        self._entries: dict[str, bytes] = {}  # All entries as they were last read, by key.
        self._changed_at: dict[str, float] = {}  # When each entry was last seen to change.
        self._ranks_seen = {rank}
        self._note: bytes | None = None  # The deputy's note as it was last read.
        self._note_changed_at = 0.0
        self._missing_in_note: list[int] = []
        self._conflict_since: float | None = None
        self._complete_since: float | None = None
        self._connection_problem = ""

    def run(self, timeout: float) -> list[PeerInfo]:
        """Take part in the round, and return the peer info of all ranks or raise its error."""
        try:
            answer = self._wait_for_answer(timeout)
            is_own_error = "error" in answer and "for" not in answer
            if self._is_leader or (self._is_deputy and is_own_error):
                self._publish(answer)
        finally:
            self._store.deadline = time.monotonic()  # Only cleaning up is left.
            with contextlib.suppress(ConnectionError, BluefogError):
                self._store.delete(self._topic, self._key)
                if self._is_deputy:
                    self._store.delete(self._deputy_topic, _NOTE_KEY)
        if "missing" in answer:
            raise StallError(f"bf.init: {answer['error']}", answer["missing"])
        if "error" in answer:
            raise MismatchError(f"bf.init: {answer['error']}")
        infos: list[PeerInfo] = answer["cards"]
        return infos

    def delete_keys(self) -> None:
        """Delete the answer, the note and all remaining entries, also those of earlier runs."""
        with contextlib.suppress(ConnectionError):
            self._store.delete(self._deputy_topic, _NOTE_KEY)
            for key in [_ANSWER_KEY, *self._entries]:
                self._store.delete(self._topic, key)

    def _wait_for_answer(self, timeout: float) -> _Answer:
        """Send heartbeats until another process has written the answer, or this one knows it."""
        start, has_warned = time.monotonic(), False
        self._store.deadline = start + timeout
        while True:
            waited = time.monotonic() - start
            is_late = waited > min(_STALE_SECONDS, timeout - _STALE_SECONDS)
            try:
                self.before_poll(self._store)
                if is_late and not self._is_leader:
                    self._follow_deputy(patience=min(_STALE_SECONDS, timeout / 3))
                if answer := self._poll():
                    return answer
                self._connection_problem = ""
            except ConnectionError as error:
                self._connection_problem = f" It cannot be reached: {error}."
                waited = time.monotonic() - start
            if waited > timeout:
                return self._timeout_answer(waited)
            warn_after = _UNREACHABLE_SECONDS if self._connection_problem else WARN_AFTER
            if waited > warn_after and not has_warned:
                has_warned = True
                logger.warning("bf.init: %s", self._timeout_answer(waited)["error"])
            time.sleep(min(0.005 + waited / 16, _MAX_POLL_SECONDS))

    def _poll(self) -> _Answer | None:
        """Send one heartbeat, and return the answer if there is one by now."""
        self._own_entry["beat"] += 1
        self._store.put(self._topic, self._key, json.dumps(self._own_entry).encode())
        if not (self._is_leader or self._is_deputy):
            return self._read_answer()
        self._read_entries()
        if self._is_deputy:
            self._write_note(self._missing_ranks())
        return self._read_answer() or self._decide()

    def _follow_deputy(self, patience: float) -> None:
        """Read the deputy's note, or apply for its place if it has been silent for too long.

        Several processes may apply at once. The last to write finds its own note in the next call.
        """
        previous, self._note = self._note, self._store.get(self._deputy_topic, _NOTE_KEY)
        note: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # It may be missing, or a crash may have damaged it.
            note = json.loads(self._note or b"")
        self._is_deputy = note.get("key") == self._key
        if note and self._note != previous:
            self._note_changed_at = time.monotonic()
            if previous and note["missing"] is not None:  # The first may be from an earlier run.
                self._missing_in_note = note["missing"]
                self._ranks_seen |= set(range(self._size)).difference(note["missing"])
        elif not note or time.monotonic() > self._note_changed_at + patience:
            self._write_note(missing=None)

    def _write_note(self, missing: list[int] | None) -> None:
        note = {"key": self._key, "beat": self._own_entry["beat"], "missing": missing}
        self._store.put(self._deputy_topic, _NOTE_KEY, json.dumps(note).encode())

    def _read_entries(self) -> None:
        """Read the entries of all processes, and record which of them have changed."""
        entries = self._store.read_all(self._topic)
        entries.pop(_ANSWER_KEY, None)
        for key, entry in entries.items():
            if key in self._entries and self._entries[key] != entry:
                self._changed_at[key] = time.monotonic()
                self._ranks_seen.add(json.loads(entry)["rank"])
        self._entries = entries

    def _live_entries(self, since: float | None = None) -> dict[str, _Entry]:
        """Return our own entry and those that changed after `since`, or recently by default."""
        since = since or time.monotonic() - _STALE_SECONDS
        keys = [key for key in self._entries if self._changed_at.get(key, since) > since]
        return {key: json.loads(self._entries[key]) for key in keys} | {self._key: self._own_entry}

    def _read_answer(self) -> _Answer | None:
        """Return the answer in the store if it is meant for this process, or else None."""
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A crash may have damaged it.
            answer: _Answer = json.loads(self._store.get(self._topic, _ANSWER_KEY) or b"")
            if self._key in answer["for"]:
                return answer
        return None

    def _decide(self) -> _Answer | None:
        """Return the answer that follows from the entries, or None if it is too early to tell."""
        live = self._live_entries()
        if _find_conflict(live):
            # A process may have just died and been replaced, so check that both stay alive.
            self._conflict_since = self._conflict_since or time.monotonic()
            return self._conflict_answer(since=self._conflict_since + 2 * _MAX_POLL_SECONDS)
        self._conflict_since = None
        if len(live) < self._size or not self._is_leader:
            self._complete_since = None
            return None
        # A process that came early may have died since, so wait for one more heartbeat from each.
        self._complete_since = self._complete_since or time.monotonic()
        if self._live_entries(since=self._complete_since).keys() != live.keys():
            return None
        ordered = sorted(live.values(), key=lambda entry: entry["rank"])
        return {"for": list(live), "cards": [entry["card"] for entry in ordered]}

    def _conflict_answer(self, since: float | None = None) -> _Answer | None:
        """Return an error answer if the entries that changed after `since` are in conflict."""
        conflict = _find_conflict(self._live_entries(since))
        return {"error": f"at {self._store.place}, {conflict}"} if conflict else None

    def _missing_ranks(self) -> list[int]:
        """Blame the ranks that never came. Those that came and left may have timed out first."""
        ranks = set(range(self._size))
        if never_came := ranks - self._ranks_seen:
            return sorted(never_came)
        if not (self._is_leader or self._is_deputy):
            return self._missing_in_note
        return sorted(ranks - {entry["rank"] for entry in self._live_entries().values()})

    def _timeout_answer(self, waited: float) -> _Answer:
        """Return an error answer that names a conflict, or else the ranks that are missing."""
        missing = self._missing_ranks()
        return self._conflict_answer() or {
            "missing": missing,
            "error": f"after {waited:.0f} s, the ranks {missing} of {self._size} have not come to "
            f"{self._store.place}.{self._connection_problem} "
            "All need the same rendezvous, run_id and secret.",
        }

    def _publish(self, answer: _Answer) -> None:
        """Write the answer, and wait a few seconds at most until the others have read it.

        The wait is needed because this process may be the store's server. A process deletes its
        entry once it has read the answer.
        """
        recipients = {self._key, *answer.get("for", ())}
        expected = self._size - len(answer.get("missing", ()))
        deadline = time.monotonic() + _LINGER_SECONDS
        with contextlib.suppress(ConnectionError):
            while time.monotonic() < deadline:
                if "error" in answer:  # Processes that arrive late should get the error too.
                    recipients |= set(self._live_entries())
                text = json.dumps(answer | {"for": list(recipients)})
                self._store.put(self._topic, _ANSWER_KEY, text.encode())
                self._read_entries()
                still_waiting = recipients.intersection(self._entries) - {self._key}
                if len(recipients) >= expected and not still_waiting:
                    return
                time.sleep(_MAX_POLL_SECONDS / 10)


def _find_conflict(live: dict[str, _Entry]) -> str | None:
    """Describe the problem if the entries differ in the world size, or if two have one rank."""
    entries = sorted(live.values(), key=lambda entry: entry["rank"])
    sizes: dict[int, list[int]] = {}
    for entry in entries:
        sizes.setdefault(entry["size"], []).append(entry["rank"])
    if len(sizes) > 1:
        claims = ", but ".join(f"{size} on the ranks {ranks}" for size, ranks in sizes.items())
        return f"world_size is {claims}."
    for rank, count in Counter(entry["rank"] for entry in entries).items():
        if count > 1:
            hosts = [entry["card"].get("host") for entry in entries if entry["rank"] == rank]
            return (
                f"rank {rank} is taken twice, on the hosts {hosts}. Each process needs a rank of "
                "its own, and each job a run_id."
            )
    return None
