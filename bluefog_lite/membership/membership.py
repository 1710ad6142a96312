"""One rank's part in agreeing on who is lost, and on the call from which that holds.

A rank that misses a peer writes that into the ledger. Each survivor that reads it writes the peer
off, begins no new call, and reports how far it has come. The lowest then writes the cut
(`engine/recovery.py`), and all go on. `work` does this, and is the only one to use the store.
"""

import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.recovery import Recovery, cut_from
from bluefog_lite.errors import PeerLostError, StallError
from bluefog_lite.membership.log import Entry, MembershipLog
from bluefog_lite.membership.view import View
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT, Options

logger = logging.getLogger(__name__)

CLOSED = "its connections closed"
LEFT_EARLY = "it left while others still needed it"  # with an exception under way
FINISHED = "it finished before the others"


class Loss(NamedTuple):
    rank: int
    cause: str
    after: float  # seconds since the job began

    def __str__(self) -> str:
        if self.cause == FINISHED:
            return f"rank {self.rank} finished early, after {self.after:.1f} s"
        return f"rank {self.rank} was lost after {self.after:.1f} s: {self.cause}"


class Membership:
    """The engine's lock guards it, but is never held while the store is used."""

    def __init__(
        self, progress: Progress, everyone: View, ledger: MembershipLog, options: Options
    ) -> None:
        self.engine = engine = progress.engine
        self.recovery = engine.recovery = Recovery(engine, self)
        self.log = ledger
        self.break_down = progress.break_down
        self.min_ranks, self.failure_timeout = 1, DEFAULT_FAILURE_TIMEOUT
        self.follow(options)
        self.epochs = [everyone]
        self.live = everyone.ranks  # ahead of the last epoch's while the job is healing
        self.losses: list[Loss] = []
        self.has_finished = False  # this rank's script has come to its end without an exception
        self.have_all_parted = False
        self.error: PeerLostError | None = None  # why this rank has stopped
        # For whatever drives this: there is work; a connection has closed; this rank has stopped.
        self.on_work: Callable[[], None] = engine.stalls.check_soon
        self.on_closed: Callable[[int], None] = lambda peer: self.accuse({peer: CLOSED})
        self.on_stop: Callable[[], None] = lambda: None
        self.on_loss: Callable[[Loss], None] = lambda loss: None
        self._progress = progress
        self._began = engine.clock()
        self._accused: dict[int, str] = {}
        self._wants_end = False
        self._entries = self._heard_of = self._reported = 1
        engine.stalls.listeners["ledger"] = self._hear
        ledger.claim(0, {"start": len(self.live)})

    def follow(self, options: Options) -> None:
        self.min_ranks = options.min_ranks or self.min_ranks
        self.failure_timeout = options.failure_timeout or self.failure_timeout

    def members_of_next(self, key: str) -> View:
        while True:
            self.wait_until_settled()
            with self.engine.lock:
                if self.is_settled():
                    return self.epochs[self.recovery.epoch_of_next(key)]

    def raise_if_stopped(self) -> None:
        if self.error is not None:
            self.engine.raise_if_broken()
            raise PeerLostError(str(self.error), self.error.ranks)

    def is_settled(self) -> bool:
        self.raise_if_stopped()
        return not self.recovery.is_healing

    def wait_until_settled(self) -> None:
        if self.is_settled():
            return
        clock, timeout = self.engine.clock, self.engine.stalls.timeout
        deadline = clock() + timeout
        self._progress.wait_until(lambda: self.is_settled() or clock() > deadline)
        if not self.is_settled():
            raise StallError(f"the survivors have not agreed on the members in {timeout:g} s")

    def accuse(self, causes: dict[int, str]) -> None:
        self._accused = causes | self._accused
        self.on_work()

    def connection_closed(self, peer: int) -> None:
        self.on_closed(peer)

    def resign(self) -> None:
        self.accuse({self.engine.rank: FINISHED if self.has_finished else LEFT_EARLY})

    def end(self) -> None:
        """This rank has passed the farewell."""
        self._wants_end = True
        self.on_work()

    def give_up(self, why: str, ranks: list[int] | None = None) -> None:
        with self.engine.lock:
            if self.error is None:
                rank = self.engine.rank
                self.error = PeerLostError(f"rank {rank} cannot go on: {why}.", ranks or [rank])
                self.recovery.stop(self.error)
                self.on_stop()
                self._wake_callers()

    def is_active(self) -> bool:
        return self.error is None and not self.recovery.is_over

    def needs_the_store(self) -> bool:
        is_behind = self._heard_of > self._entries or self.recovery.is_healing
        return is_behind or self._wants_end or bool(self._open_accusations())

    def without_the_store(self, why: str) -> None:
        """Call it when the store is needed, and has not answered for long."""
        if self._wants_end:
            self._adopt({"end": 1})
        else:
            missed = sorted(self._open_accusations() or (loss.rank for loss in self.losses))
            what = f"it misses the ranks {missed}" if missed else "the members have changed"
            self.give_up(f"{what}, and the store {self.log.place} is lost ({why})", missed)

    def work(self) -> None:
        """Goes as far as it can without waiting for other ranks. It may raise `StoreError`."""
        while self.is_active():
            index = self._entries
            if entry := self.log.read(index):
                self._adopt(entry)
            elif entry := self._proposal(index):
                self.log.claim(index, entry)
                if "cut" in entry:
                    self.log.clear_reports(index)
            else:
                return

    def close(self) -> None:
        """After a loss the record stays, to shut out a rank that wakes up."""
        if self.have_all_parted and self.engine.rank == 0 and not self.losses:
            self.log.clear(self._entries)

    def _open_accusations(self) -> dict[int, str]:
        return {rank: cause for rank, cause in self._accused.items() if rank in self.live}

    def _proposal(self, index: int) -> Entry | None:
        if self._wants_end:
            return {"end": 1}
        if accused := self._open_accusations():
            return {"lost": sorted(accused.items()), "after": self.engine.clock() - self._began}
        if not self.recovery.is_healing:
            return None
        if self._reported < index:
            with self.engine.lock:
                report = json.dumps(self.recovery.report()).encode()
            self.log.report(index, self.engine.rank, report)
            self._reported = index
        if self.live[0] == self.engine.rank:
            reports = self.log.reports(index)
            if reports.keys() >= set(self.live):
                return {"cut": cut_from({rank: reports[rank] for rank in self.live})}
        return None

    def _adopt(self, entry: Entry) -> None:
        with self.engine.lock:
            if not self.is_active():
                return
            self._entries += 1
            # The lost get it too: one that wakes up must learn it before it trusts what it reads.
            notice = {"type": "ledger", "entries": self._entries, "lost": entry.get("lost", [])}
            for link in self.engine.links.values():
                link.notify(notice)
            if "lost" in entry:
                self._lose([Loss(rank, cause, entry["after"]) for rank, cause in entry["lost"]])
            elif "cut" in entry:
                self.epochs.append(self.epochs[-1].without({loss.rank for loss in self.losses}))
                self.recovery.resume(entry["cut"])
            else:
                self.recovery.end()
            self._wake_callers()

    def _lose(self, losses: list[Loss]) -> None:
        lost = [loss.rank for loss in losses]
        self.losses += losses
        self.live = tuple(rank for rank in self.live if rank not in lost)
        for loss in losses:
            self.on_loss(loss)
        if self._is_shut_out({loss.rank: loss.cause for loss in losses}):
            return
        for loss in losses:
            level = logging.WARNING if self.live[0] == self.engine.rank else logging.INFO
            logger.log(level, "%s; %d ranks are left", loss, len(self.live))
        if len(self.live) < self.min_ranks:
            lost = [loss.rank for loss in self.losses]
            left = f"{len(self.live)} are left, fewer than min_ranks={self.min_ranks}"
            have_finished = all(loss.cause == FINISHED for loss in self.losses)
            fate = "have finished early" if have_finished else "are lost"
            self.give_up(f"the ranks {sorted(lost)} {fate}, and {left}", lost)
        else:
            self.recovery.write_off(lost)

    def _is_shut_out(self, causes: dict[int, str]) -> bool:
        if cause := causes.get(self.engine.rank):
            self.live = tuple(rank for rank in self.live if rank not in causes)
            shut_out = f"it was declared lost, as {cause}, and is shut out of the job"
            self.give_up(cause if cause == FINISHED else shut_out)
        return cause is not None

    def _hear(self, peer: int, notice: dict[str, Any]) -> None:
        if not self._is_shut_out(dict(notice["lost"])) and notice["entries"] > self._heard_of:
            self._heard_of = notice["entries"]
            self.on_work()

    def _wake_callers(self) -> None:
        self.engine.router.wake()
        self._progress.hand_over()
