"""Finds out whether all ranks come to a call, and leaves no trace if they do not.

An operation that only some ranks start can end only in an error, and the deadlock detector cannot
see a peer that waits outside this library. So before such a call, each rank tells rank 0 that it
has arrived, and rank 0 tells all ranks once they are complete. Meanwhile a waiting rank asks one
peer after another how far it has come. It withdraws on proof that a peer has passed the call by,
and never because a peer is slow. Rank 0 decides whether a withdrawal came in time.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from bluefog_lite.engine.diagnosis.stalls import WARN_AFTER
from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.operation import DATA
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.engine.wire.frames import OpId

logger = logging.getLogger(__name__)

_KIND = "roll call"
_ASK_EVERY = 0.2
_CLAIM_SECONDS = 60.0

Counts = dict[str, int]


class RollCall:
    """One rank's side of the roll calls. It does not suit a job that goes on after a loss.

    Attributes:
        counts: Returns counts that the ranks have in common when they meet, such as their steps. A
            peer with a higher one has passed the call by. The argument says whether a peer asks.
    """

    def __init__(self, matcher: Matcher, progress: Progress) -> None:
        self.counts: Callable[[bool], Counts] = lambda is_asked: {}
        self._matcher, self._progress = matcher, progress
        self._number = 0  # Of the roll calls that all ranks have come to.
        self._attempt = 0
        self._call: str | None = None  # It is None unless this rank waits.
        self._is_optional = self._has_absentee = False
        self._arrived: defaultdict[str, set[int]] = defaultdict(set)  # Only rank 0 uses it.
        self._claims: dict[tuple[int, str, int], float] = {}
        matcher.control.subscribe(_KIND, self._receive)

    def attend(self, name: str, place: str, patience: float, is_optional: bool) -> bool:
        """Wait for at most `patience` seconds, and return whether all ranks have come to the call.

        Ranks meet only if they give the same `name` and `place`. `is_optional` says that this rank
        will go on even without the others.
        """
        matcher, number, start = self._matcher, self._number, self._matcher.clock()
        call = f"{name} {place}"
        with matcher.lock:
            self._attempt += 1
            self._call, self._is_optional, self._has_absentee = call, is_optional, False
        peers = itertools.cycle([*range(matcher.rank + 1, matcher.size), *range(matcher.rank)])
        has_warned = False
        try:
            self._send(0, "arrive", call=call)
            while not self._wait(lambda: self._call is None or self._has_absentee, _ASK_EVERY):
                waited = matcher.clock() - start
                if matcher.dead or waited > patience:
                    break
                if waited > WARN_AFTER and not has_warned:
                    has_warned = True
                    logger.warning("rank %d still waits for its peers in %s", matcher.rank, name)
                question = {"call": call, "is_optional": is_optional, "attempt": self._attempt}
                self._send(next(peers), "question", **question)
        finally:
            if self._call is not None:
                self._send(0, "withdraw", call=call, number=number)
                self._wait(lambda: self._call is None or 0 in matcher.dead, patience)
            self._call = None
        return self._number > number

    def claim(self, path: str) -> None:
        """Tell all ranks that this one may write a path alone, unless a peer has said so first."""
        if self.claimant(path) is None:
            for peer in range(self._matcher.size):
                self._send(peer, "claim", path=path)

    def claimant(self, path: str) -> int | None:
        """Return the lowest rank that has lately claimed a path."""
        with self._matcher.lock:
            oldest = self._matcher.clock() - _CLAIM_SECONDS
            recent = [key for key, time in self._claims.items() if time > oldest]
        return min((rank for *key, rank in recent if key == [self._number, path]), default=None)

    def _wait(self, has_happened: Callable[[], bool], seconds: float) -> bool:
        clock = self._matcher.clock
        deadline = clock() + seconds
        self._progress.wait_until(lambda: has_happened() or clock() > deadline, polled=True)
        return has_happened()

    def _send(self, peer: int, event: str, **fields: Any) -> None:
        with self._matcher.lock:
            fields = {"event": event, "number": self._number} | fields
            if peer == self._matcher.rank:
                self._receive(peer, fields)
            elif peer not in self._matcher.dead:
                self._matcher.control.send(peer, _KIND, **fields)

    def _receive(self, peer: int, fields: Fields) -> None:
        match fields["event"]:
            case "arrive":
                self._on_arrival(peer, fields["call"])
            case "withdraw" if fields["number"] == self._number:
                self._arrived[fields["call"]].discard(peer)
                self._send(peer, "withdrawn")
            case "withdrawn":
                self._call = None
            case "complete":
                self._call, self._number = None, self._number + 1
            case "question":
                self._answer(peer, fields)
            case "answer" if fields["attempt"] == self._attempt and self._call is not None:
                self._has_absentee |= self._has_passed_by(fields)
            case "claim":
                self._claims[fields["number"], fields["path"], peer] = self._matcher.clock()

    def _on_arrival(self, peer: int, call: str) -> None:
        self._arrived[call].add(peer)
        if len(self._arrived[call]) == self._matcher.size:
            for rank in self._arrived.pop(call):
                self._send(rank, "complete")

    def _answer(self, asker: int, question: Fields) -> None:
        # From an optional call, this rank may still come to the asker's.
        will_stay = question["is_optional"] or not self._is_optional
        is_elsewhere = self._call not in (None, question["call"]) and will_stay
        awaited = [
            each.op_id
            for each in self._matcher.active.values()
            if each.is_awaited and (asker, DATA) in each.waits()
        ]
        answer = {"awaited": awaited, "counts": self.counts(True), "attempt": question["attempt"]}
        self._send(asker, "answer", is_gone=self._matcher.has_left or is_elsewhere, **answer)

    def _has_passed_by(self, answer: Fields) -> bool:
        if answer["is_gone"]:
            return True
        if not all(self._matcher.has_started(OpId.from_json(each)) for each in answer["awaited"]):
            return True
        own = self.counts(False)
        return any(count > own.get(name, count) for name, count in answer["counts"].items())
