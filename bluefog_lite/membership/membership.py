"""One rank's part in agreeing on which ranks are lost, and from which call on.

A view change has three steps, which all go through the membership log:

1. A rank whose failure detector misses a peer writes an entry that declares the peer lost.
2. Each survivor that reads the entry stops its traffic with the peer, holds back new calls, and
   puts a report of how far it has come into the store.
3. The lowest survivor merges the reports and writes the new view. All survivors then go on.

A newcomer that has claimed a rank follows the log without being a member. Once it is ready, all
members pause at the start of the same iteration of their training loops and report again, and the
lowest writes the view that admits it.

`Membership.work` takes these steps. It is the only method that uses the store, and only one thread
calls it. The other methods just leave work for it, so any thread may call them.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.recovery import Report, merge_reports
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.errors import JOB_HAS_ENDED, JoinError, PeerLostError
from bluefog_lite.membership.fallback import FallbackStore
from bluefog_lite.membership.log import (
    CLOSED,
    FINISHED,
    HANDED_OVER,
    LEFT_EARLY,
    Entry,
    History,
    Loss,
    MembershipLog,
)
from bluefog_lite.rendezvous.protocol import PeerInfo

logger = logging.getLogger(__name__)

_NEW_ENTRY = "membership entry"


class _Pause(NamedTuple):
    iteration: int
    until: float
    admitted_in: int  # The value of `Membership.admitted_in` when the pause began.


class Membership:
    """Follows the membership log, writes to it, and passes what it says on to the engine.

    Attributes:
        is_late: Whether this process is a newcomer. It is no member until it has been admitted.
        is_alone: True until its first training pass. Until then its calls involve no other rank.
        forbids_calls: True while callbacks run that could not reach the ranks just admitted.
        admitted_in: The epoch of the latest admission that this rank has taken part in.
        fallback: Set if the store is on one of the job's hosts, and so may be lost with it.
    """

    def __init__(
        self,
        engine: Engine,
        log: MembershipLog,
        history: History,
        min_ranks: int,
        failure_timeout: float,
    ) -> None:
        self.engine = engine
        self.log = log
        self.history = history
        self._own_claim = self.history.claims.get(engine.rank)
        self.is_late = self.is_alone = self._own_claim is not None
        self.is_member, self.admitted_in = not self.is_late, 0
        self.min_ranks = min_ranks
        self.failure_timeout = failure_timeout
        self.has_finished = False  # Whether the script has come to its end without an exception.
        self.have_all_left = False  # Whether all have passed the last barrier of the shutdown.
        self.forbids_calls = False
        self.fallback: FallbackStore | None = None
        # Whoever drives `work` and the failure detector replaces these callbacks.
        self.on_work: Callable[[], None] = engine.progress.stalls.check_soon
        self.on_closed: Callable[[int], None] = lambda peer: self.accuse(
            {history.endpoint(peer): CLOSED}
        )
        self.on_loss: Callable[[Loss], None] = lambda loss: None
        self.on_stop: Callable[[], None] = lambda: None  # This rank drops out of the job.
        self.on_newcomer: Callable[[PeerInfo], None] = lambda info: None
        self._began = engine.clock() - max((loss.after for loss in self.history.losses), default=0)
        self._accused: dict[int, str] = {}  # By endpoint.
        self._wants_end = self._is_ready = self._has_moved_store = False
        self._endpoint: int = (self._own_claim or {"endpoint": engine.rank})["endpoint"]
        self._pause: _Pause | None = None
        self._broken_epoch = -1
        self._announced_length = 1  # The longest that any peer has said the log to be.
        self._reported_for = 0  # The number of the entry for which this rank has last reported.
        self.recovery = engine.enable_recovery(self)
        engine.control.subscribe(_NEW_ENTRY, self._on_new_entry)
        self.recovery.set_members({} if self.is_late else self._endpoints(history.live))
        if not self.is_late:
            log.claim(0, {"start": engine.size})

    def accuse(self, causes: dict[int, str]) -> None:
        """Ask for the processes with these endpoints to be declared lost, each with its cause."""
        for endpoint, cause in causes.items():
            self._accused.setdefault(endpoint, cause)
        self.on_work()

    def connection_closed(self, peer: int) -> None:
        self.on_closed(peer)

    def resign(self, cause: str | None = None) -> None:
        """Declare this rank lost, by default because it has left although a peer still needs it."""
        cause = cause or (FINISHED if self.has_finished else LEFT_EARLY)
        self.accuse({self.history.endpoint(self.engine.rank): cause})

    def wait_until_admitted(self) -> None:
        """Ask for this newcomer to be admitted, and wait. Raise a `JoinError` if it cannot be."""
        engine, recovery = self.engine, self.recovery
        self._is_ready, deadline = True, engine.clock() + engine.timeout
        self.on_work()
        engine.progress.wait_until(
            lambda: self.is_member or not recovery.is_active() or engine.clock() > deadline
        )
        if not self.is_member:
            self.give_up(f"the job has not begun a training step in {engine.timeout:g} s")
            raise JoinError(str(recovery.error))

    def pause(self, iteration: int) -> bool:
        """Wait for all members at the start of an iteration. Return False if that was given up."""
        # The time limit leaves room to find out that a missing rank is frozen.
        until = self.engine.clock() + 2 * self.failure_timeout
        self._pause = pause = _Pause(iteration, until, self.admitted_in)
        try:
            self.on_work()
            self.engine.progress.wait_until(
                lambda: not (self.is_paused() and self.recovery.is_active())
            )
        except BaseException:
            self.give_up("it was interrupted while newcomers were being admitted")
            raise
        finally:
            self._pause = None
        self.recovery.raise_if_stopped()
        return self.admitted_in > pause.admitted_in

    def is_paused(self) -> bool:
        if (pause := self._pause) is None:
            return False
        return self.history.postponed < pause.iteration and self.admitted_in == pause.admitted_in

    def end(self) -> None:
        """Ask for the log to be ended, because this rank has passed the shutdown barrier."""
        self._wants_end = True
        self.on_work()

    def end_epoch(self, epoch: int) -> None:
        """Ask for a view change even if no rank is lost, so that all collectives are retried."""
        self._broken_epoch = epoch
        self.on_work()

    def give_up(self, why: str, ranks: list[int] | None = None) -> None:
        """Drop out of the job. All operations raise a `PeerLostError` that blames `ranks`."""
        rank = self.engine.rank
        verb = "go on" if self.is_member else "join the job"
        error = PeerLostError(f"rank {rank} cannot {verb}: {why}.", ranks or [rank])
        self.recovery.stop(error, self.on_stop)

    def needs_the_store(self) -> bool:
        """Return whether this rank has an entry to read or to write, or awaits a new view."""
        is_behind = self._announced_length > self.history.length or self.recovery.is_changing_view
        is_waiting = self.is_paused() or (self._is_ready and not self.is_member)
        wants_entry = self._wants_end or self._broken_epoch == self.recovery.epoch
        return is_behind or is_waiting or wants_entry or bool(self._open_accusations())

    def without_the_store(self, why: str) -> None:
        """Move the store, end or give up, as it is needed and has not answered for a long time."""
        if self._wants_end:
            self.recovery.end()
        elif self.fallback is not None and self.is_member and self._share_in_reach() > 0.5:
            self.fallback.offer_own_store()
        else:
            missed = sorted(self._open_accusations() or (loss.rank for loss in self.history.losses))
            what = f"it misses the ranks {missed}" if missed else "the members have changed"
            self.give_up(f"{what}, and the store {self.log.place} is lost ({why})", missed)

    def work(self) -> None:
        """Read and write entries until there is nothing to do but wait for other ranks.

        This may raise `StoreError`.
        """
        while self.recovery.is_active():
            index = self.history.length
            if self.fallback is not None and self.fallback.follow():
                self._has_moved_store = True
            elif entry := self.log.read(index):
                self._apply(entry)
            elif self.log.restore(self._endpoint):
                self._after_restoring()
            elif (self.needs_the_store() or self._has_moved_store) and not self._may_write():
                return
            elif entry := self._propose(index):
                self.log.claim(index, entry)
                if "view" in entry:
                    self.log.clear_reports(index)
            else:
                return

    def close(self) -> None:
        """Delete the log after an orderly end. Only rank 0 does so.

        If a rank was lost, the log stays, so that the rank learns of its fate if it wakes up later.
        """
        if self.fallback is not None:
            self.fallback.is_closed = True
        if self.have_all_left and self.engine.rank == 0 and not self.history.losses:
            self.log.clear(self.history.length)

    def _after_restoring(self) -> None:
        self._reported_for = 0
        is_first = self.engine.rank == min(self._ranks_in_reach(), default=None)
        text = f"rank {self.engine.rank} has restored the job's log in the store {self.log.place}"
        logger.log(logging.WARNING if is_first else logging.INFO, "%s", text)

    def _may_write(self) -> bool:
        """Return whether a new entry is safe. Give up if the other side of a cut may go on."""
        if self.fallback is not None and self.is_member:
            # With exactly half of the ranks, the side that has had the store all along goes on.
            share = self._share_in_reach()
            if share < 0.5 or (share == 0.5 and self._has_moved_store):
                missed = sorted(set(self.history.views[-1]).difference(self._ranks_in_reach()))
                self.give_up(f"it is cut off from the ranks {missed}, which may go on", missed)
                return False
        if not self.log.is_complete(map(self.history.endpoint, self._ranks_in_reach())):
            return False
        self._has_moved_store = False
        return True

    def _ranks_in_reach(self) -> list[int]:
        return [
            rank for rank in self.history.live if self.history.endpoint(rank) not in self._accused
        ]

    def _share_in_reach(self) -> float:
        """Return which share of the last view answers, among the ranks not known to be gone.

        Ranks that have been declared lost since still count, as they may not have read that.
        """
        history, in_reach = self.history, len(self._ranks_in_reach())
        causes = {loss.endpoint: loss.cause for loss in history.losses} | self._accused
        missing = (causes.get(history.endpoint(rank)) for rank in history.views[-1])
        silent = sum(
            each not in (None, CLOSED, FINISHED, HANDED_OVER, LEFT_EARLY) for each in missing
        )
        return in_reach / (in_reach + silent) if silent else 1.0

    def _open_accusations(self) -> dict[int, str]:
        """Return the ranks that this rank wants declared lost, and that the log still has alive."""
        history, accused = self.history, self._accused.copy()
        if not accused:
            return {}
        members = self._endpoints(history.live).items()
        causes = {rank: accused[endpoint] for rank, endpoint in members if endpoint in accused}
        for rank in [rank for rank in causes if causes[rank] not in (FINISHED, HANDED_OVER)]:
            for other in set(history.replica_of(rank)).intersection(history.live):
                causes.setdefault(other, f"rank {rank} of its replica was lost")
        return causes

    def _endpoints(self, ranks: Sequence[int]) -> dict[int, int]:
        return {rank: self.history.endpoint(rank) for rank in ranks}

    def _propose(self, index: int) -> Entry | None:
        """Return the entry that this rank would write next, if any."""
        if not self.is_member:
            return self._propose_as_newcomer()
        if self._wants_end:
            return {"end": 1}
        if (accused := self._open_accusations()) and self.is_alone:
            # Without the job's state, this rank must not win a partition against those with it.
            holders = set(self.history.views[self.admitted_in - 1]).intersection(self.history.live)
            if holders <= accused.keys():
                self.give_up("all ranks that had the job's state are lost")
                return None
        elif accused:
            after = self.engine.clock() - self._began
            return {"lost": sorted(accused.items()), "after": after, "time": time.time()}
        if self.recovery.is_changing_view:
            reports = self._exchange_reports(index, {})
            live = self.history.live
            return {"view": live, "change": merge_reports(reports)} if reports else None
        if self._broken_epoch == self.recovery.epoch:
            return {"renew": self._broken_epoch}
        pause = self._pause
        return self._propose_in_pause(index, pause) if pause and self.is_paused() else None

    def _propose_in_pause(self, index: int, pause: _Pause) -> Entry | None:
        is_overdue = self.engine.clock() > pause.until
        if is_overdue or self.recovery.is_a_peer_ahead():  # That peer may be waiting for this rank.
            return {"postpone": pause.iteration, "overdue": is_overdue}
        if self.recovery.has_collectives():  # A newcomer could not take part in their retries.
            return None
        reports = self._exchange_reports(index, {"reserved": [], "iteration": pause.iteration})
        if not reports:
            return None
        if len(iterations := {each["iteration"] for each in reports.values()}) > 1:
            return {"postpone": min(iterations), "overdue": False}
        admit = self.history.admissible()
        view = sorted([*self.history.live, *admit])
        return {"view": view, "admit": admit, "change": merge_reports(reports), "time": time.time()}

    def _exchange_reports(self, index: int, changes: Report) -> dict[int, Report]:
        """Store this rank's report. On the lowest rank, return all of them once they are there."""
        rank, live = self.engine.rank, self.history.live
        if self._reported_for < index:
            self.log.report(index, rank, self.recovery.report() | changes)
            self._reported_for = index
        if live[0] == rank and (reports := self.log.reports(index)).keys() >= set(live):
            return {each: reports[each] for each in live}
        return {}

    def _propose_as_newcomer(self) -> Entry | None:
        """Ask for admission, but only while all members are in reach."""
        rank, unreachable = self.engine.rank, self._open_accusations()
        if len(unreachable) == len(self.history.live):
            self.give_up("none of the job's ranks answers")
        elif self._is_ready and not unreachable and rank not in self.history.ready:
            return {"ready": rank}
        return None

    def _apply(self, entry: Entry) -> None:
        if not self.recovery.is_active():
            return
        history = self.history
        losses = history.apply(entry)
        if "claim" in entry:
            self.on_newcomer(entry["peer"])
        if not self.is_member:
            self._apply_as_newcomer(entry)
            return
        # The lost ranks are told too. One that wakes up must know this before it reads any payload.
        control = self.engine.control
        for peer in control.connected_peers():
            control.send(peer, _NEW_ENTRY, length=self.history.length, lost=entry.get("lost", []))
        if losses:
            self._handle_losses(losses)
        elif "admit" in entry:
            self._admit(entry, entry["admit"])
        elif "view" in entry:
            self.recovery.finish_view_change(entry["change"])
        elif "end" in entry:
            self.recovery.end()
        elif "renew" in entry or bool(history.admissible()) != history.expects[-1]:
            self.recovery.begin_view_change([])  # All must begin or cease to pause together.
        self.recovery.wake_waiters()

    def _apply_as_newcomer(self, entry: Entry) -> None:
        history, rank = self.history, self.engine.rank
        if rank in entry.get("admit", ()) and history.peers[rank] == self._own_claim:
            self._accused.clear()
            self._admit(entry, history.live)
        elif history.has_ended:
            self.give_up(JOB_HAS_ENDED)
        elif rank not in history.claims:
            self.give_up("its ranks have not come to the start of the same training step in time")
        elif history.claims[rank] != self._own_claim:
            self.give_up("another process has taken its rank")

    def _admit(self, entry: Entry, ranks: Sequence[int]) -> None:
        epoch, live = len(self.history.views) - 1, self.history.live
        self.recovery.admit(entry["change"], epoch, self._endpoints(ranks))
        self.is_member, self.admitted_in = True, epoch
        self.recovery.wake_waiters()
        if live[0] == self.engine.rank:
            for rank in entry["admit"]:
                logger.info("rank %d has joined; %d ranks are live", rank, len(live))

    def _handle_losses(self, losses: list[Loss]) -> None:
        live = self.history.live
        for loss in losses:
            self.on_loss(loss)
        if self._stop_if_lost({loss.rank: loss.cause for loss in losses}):
            return
        for loss in losses:
            level = logging.WARNING if live[0] == self.engine.rank else logging.INFO
            logger.log(level, "%s; %d ranks are left", loss, len(live))
        if len(live) >= self.min_ranks:
            self.recovery.begin_view_change([loss.rank for loss in losses])
            return
        lost = [loss.rank for loss in self.history.losses]
        have_finished = all(loss.cause == FINISHED for loss in self.history.losses)
        fate = "have finished early" if have_finished else "are lost"
        left = f"{len(live)} are left, fewer than min_ranks={self.min_ranks}"
        self.give_up(f"the ranks {sorted(lost)} {fate}, and {left}", lost)

    def _stop_if_lost(self, causes: dict[int, str]) -> bool:
        """Give up if this rank is among the lost ones, and return whether it is."""
        if cause := causes.get(self.engine.rank):
            shut_out = f"it was declared lost, as {cause}, and is shut out of the job"
            self.give_up(cause if cause in (FINISHED, HANDED_OVER) else shut_out)
        return cause is not None

    def _on_new_entry(self, peer: int, fields: Fields) -> None:
        """Handle a peer's notice that the log has grown, which saves waiting for the next poll."""
        is_lost = self._stop_if_lost(dict(fields["lost"]))
        if not is_lost and fields["length"] > self._announced_length:
            self._announced_length = fields["length"]
            self.on_work()
