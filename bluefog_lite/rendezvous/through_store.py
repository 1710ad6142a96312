"""Gives every rank the cards of all, through a board that may hold anything from earlier runs.

Each process posts its card under a random key, and keeps changing that note while it waits. Only a
note that is seen to change counts, so those of dead processes never do, and no clocks are compared.
Rank 0 posts the answer, with the keys of those that it is for: no old answer has them.
"""

import contextlib
import json
import logging
import secrets
import time
from collections import Counter
from typing import Any

from bluefog_lite.engine.stalls import WARN_AFTER
from bluefog_lite.errors import BluefogError, MismatchError, StallError
from bluefog_lite.rendezvous.base import PeerInfo, Store, StoreWithDeadline

logger = logging.getLogger(__name__)

_ANSWER = "answer"
_LONGEST_PAUSE = 0.2
_FRESH_SECONDS = 3.0  # a process whose note has not changed for so long is taken to be gone
_LINGER_SECONDS = 3.0


class StoreRendezvous:
    def __init__(self, board: Store, run_id: str, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._board = StoreWithDeadline(board)
        self._topic = f"bluefog:{run_id}"
        self._calls: list[_RollCall] = []

    def exchange(self, card: PeerInfo, timeout: float) -> list[PeerInfo]:
        topic = f"{self._topic}:{len(self._calls)}"
        self._calls.append(_RollCall(self._board, topic, self.rank, self.size, card))
        return self._calls[-1].run(timeout)

    def close(self) -> None:
        """Call it when all ranks have their cards."""
        for call in self._calls:
            call.clear_away()
        self._board.close()


class _RollCall:
    def __init__(
        self, board: StoreWithDeadline, topic: str, rank: int, size: int, card: PeerInfo
    ) -> None:
        self._board = board
        self._topic = topic
        self._key = secrets.token_hex(8)
        self._mine: dict[str, Any] = {"rank": rank, "size": size, "card": card, "beat": 0}
        self._notes: dict[str, bytes] = {}
        self._changed_at: dict[str, float] = {}
        self._ranks_seen = {rank}
        self._clash_since: float | None = None
        self._complete_since: float | None = None
        self._unreachable = ""

    def run(self, timeout: float) -> list[PeerInfo]:
        start, warned = time.monotonic(), False
        leads, answer = self._mine["rank"] == 0, None
        self._board.deadline = start + timeout
        try:
            while answer is None:
                waited = time.monotonic() - start
                try:
                    self._beat()
                    # The others look too, in time, as rank 0 may be the one that is missing.
                    looks = leads or waited > min(_FRESH_SECONDS, timeout - _FRESH_SECONDS)
                    if looks:
                        self._look()
                    answer = self._read_answer() or (self._decide(leads) if looks else None)
                    self._unreachable = ""
                except ConnectionError as error:
                    self._unreachable = f" It cannot be reached: {error}."
                    waited = time.monotonic() - start
                if answer is None and waited > timeout:
                    answer = self._missing(waited)
                if answer is None and waited > WARN_AFTER and not warned:
                    warned = True
                    logger.warning("bf.init: %s", self._missing(waited)["error"])
                if answer is None:
                    time.sleep(min(0.005 + waited / 16, _LONGEST_PAUSE))
            if leads or ("error" in answer and "for" not in answer):
                self._announce(answer)
        finally:
            self._board.deadline = time.monotonic()  # what is left is only cleaning up
            with contextlib.suppress(ConnectionError, BluefogError):
                self._board.delete(self._topic, self._key)
        if "missing" in answer:
            raise StallError(f"bf.init: {answer['error']}", answer["missing"])
        if "error" in answer:
            raise MismatchError(f"bf.init: {answer['error']}")
        cards: list[PeerInfo] = answer["cards"]
        return cards

    def clear_away(self) -> None:
        with contextlib.suppress(ConnectionError):
            for key in [_ANSWER, *self._notes] if self._mine["rank"] == 0 else ():
                self._board.delete(self._topic, key)

    def _beat(self) -> None:
        self._mine["beat"] += 1
        self._board.put(self._topic, self._key, json.dumps(self._mine).encode())

    def _look(self) -> None:
        notes = self._board.read_all(self._topic)
        notes.pop(_ANSWER, None)
        for key, note in notes.items():
            if self._notes.get(key, note) != note:
                self._changed_at[key] = time.monotonic()
                self._ranks_seen.add(json.loads(note)["rank"])
        self._notes = notes

    def _present(self, since: float | None = None) -> dict[str, dict[str, Any]]:
        since = since or time.monotonic() - _FRESH_SECONDS
        keys = [key for key in self._notes if self._changed_at.get(key, since) > since]
        return {key: json.loads(self._notes[key]) for key in keys} | {self._key: self._mine}

    def _read_answer(self) -> dict[str, Any] | None:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a crash may have torn it
            answer: dict[str, Any] = json.loads(self._board.get(self._topic, _ANSWER) or b"")
            if self._key in answer["for"]:
                return answer
        return None

    def _decide(self, leads: bool) -> dict[str, Any] | None:
        present = self._present()
        if _clash(present) is None:
            self._clash_since = None
            if len(present) < self._mine["size"] or not leads:
                self._complete_since = None
                return None
            # One that came early may have died since: each must beat once more.
            self._complete_since = self._complete_since or time.monotonic()
            if self._present(since=self._complete_since).keys() != present.keys():
                return None
            ordered = sorted(present.values(), key=lambda entry: entry["rank"])
            return {"for": list(present), "cards": [entry["card"] for entry in ordered]}
        # One of them may have died a moment ago, and been replaced: do both still beat?
        self._clash_since = self._clash_since or time.monotonic()
        error = _clash(self._present(since=self._clash_since + 2 * _LONGEST_PAUSE))
        return {"error": f"at {self._board.place}, {error}"} if error else None

    def _missing(self, waited: float) -> dict[str, Any]:
        # Ranks that have given up a moment ago are not to blame, unless there are no others.
        ranks, here = set(range(self._mine["size"])), {e["rank"] for e in self._present().values()}
        missing = sorted(ranks - self._ranks_seen or ranks - here)
        if error := _clash(self._present()):
            return {"error": f"at {self._board.place}, {error}"}
        return {
            "missing": missing,
            "error": f"after {waited:.0f} s, the ranks {missing} of {self._mine['size']} have not "
            f"come to {self._board.place}.{self._unreachable} "
            "All need the same rendezvous and run_id.",
        }

    def _announce(self, answer: dict[str, Any]) -> None:
        """Stays until the others have read it: if this process ends, so may the board."""
        told, deadline = {self._key, *answer.get("for", ())}, time.monotonic() + _LINGER_SECONDS
        expected = self._mine["size"] - len(answer.get("missing", ()))
        with contextlib.suppress(ConnectionError):
            while time.monotonic() < deadline:
                if "error" in answer:  # it is for latecomers too
                    told |= set(self._present())
                self._board.put(
                    self._topic, _ANSWER, json.dumps(answer | {"for": [*told]}).encode()
                )
                self._look()
                if len(told) >= expected and told.isdisjoint(set(self._notes) - {self._key}):
                    return
                time.sleep(_LONGEST_PAUSE / 10)


def _clash(present: dict[str, dict[str, Any]]) -> str | None:
    entries = sorted(present.values(), key=lambda entry: entry["rank"])
    sizes: dict[int, list[int]] = {}
    for entry in entries:
        sizes.setdefault(entry["size"], []).append(entry["rank"])
    if len(sizes) > 1:
        claims = ", but ".join(f"{size} on the ranks {ranks}" for size, ranks in sizes.items())
        return f"world_size is {claims}."
    if twice := [rank for rank, n in Counter(entry["rank"] for entry in entries).items() if n > 1]:
        hosts = [entry["card"].get("host") for entry in entries if entry["rank"] == twice[0]]
        return (
            f"rank {twice[0]} is taken twice, on the hosts {hosts}. Each process needs a rank of "
            "its own, and each job a run_id."
        )
    return None
