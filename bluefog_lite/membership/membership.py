"""One rank's part in agreeing on which ranks are lost, and from which call on.

A *view* is the agreed list of live ranks, and a *loss* is a rank that was declared lost. A view
change has three steps. All go through the membership log, a list of entries in a key-value store:

1. A rank whose failure detector misses a peer writes an entry that declares the peer lost.
2. Each survivor that reads the entry stops its traffic with the peer, holds back new calls, and
   puts a report of how far it has come into the store.
3. The lowest survivor merges the reports and writes the new view. All survivors then go on.

`Membership.work` takes these steps. It is the only method that uses the store, and only one thread
calls it. The other methods just leave work for it, so any thread may call them.
"""

import json
import logging
from collections.abc import Callable

from bluefog_lite.engine.control import Fields
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.recovery import merge_reports
from bluefog_lite.errors import PeerLostError
from bluefog_lite.membership.log import (
    CLOSED,
    FINISHED,
    LEFT_EARLY,
    Entry,
    History,
    Loss,
    MembershipLog,
)

logger = logging.getLogger(__name__)

_NEW_ENTRY = "membership entry"


class Membership:
    """Follows the membership log, writes to it, and passes what it says on to the engine.

    Attributes:
        min_ranks: The job stops when fewer ranks than this are left.
        failure_timeout: The seconds of silence after which a peer is lost.
        has_finished: Whether this rank's script has come to its end without an exception.
        have_all_left: Whether all ranks have passed the last barrier of the shutdown.
        on_work: Called when `work` has something to do.
        on_closed: Called with a peer whose connection has closed.
        on_loss: Called for each loss that the log declares.
        on_stop: Called when this rank drops out of the job.
    """

    def __init__(
        self, engine: Engine, log: MembershipLog, min_ranks: int, failure_timeout: float
    ) -> None:
        self.engine = engine
        self.log = log
        self.history = History(engine.size)
        self.min_ranks = min_ranks
        self.failure_timeout = failure_timeout
        self.has_finished = self.have_all_left = False
        self.on_work: Callable[[], None] = engine.progress.stalls.check_soon
        self.on_closed: Callable[[int], None] = lambda peer: self.accuse({peer: CLOSED})
        self.on_loss: Callable[[Loss], None] = lambda loss: None
        self.on_stop: Callable[[], None] = lambda: None
        self._began = engine.clock()
        self._accused: dict[int, str] = {}
        self._wants_end = False
        self._announced_length = 1  # The longest that any peer has said the log to be.
        self._reported_for = 0  # The number of the entry for which this rank has last reported.
        self.recovery = engine.enable_recovery(self)
        engine.control.subscribe(_NEW_ENTRY, self._on_new_entry)
        log.claim(0, {"start": engine.size})

    def accuse(self, causes: dict[int, str]) -> None:
        """Ask for these ranks to be declared lost, each with its cause."""
        for rank, cause in causes.items():
            self._accused.setdefault(rank, cause)
        self.on_work()

    def connection_closed(self, peer: int) -> None:
        self.on_closed(peer)

    def resign(self) -> None:
        """Declare this rank lost, because it has left although a peer still needs it."""
        self.accuse({self.engine.rank: FINISHED if self.has_finished else LEFT_EARLY})

    def end(self) -> None:
        """Ask for the log to be ended, because this rank has passed the shutdown barrier."""
        self._wants_end = True
        self.on_work()

    def give_up(self, why: str, ranks: list[int] | None = None) -> None:
        """Drop out of the job. All operations raise a `PeerLostError` that blames `ranks`."""
        rank = self.engine.rank
        error = PeerLostError(f"rank {rank} cannot go on: {why}.", ranks or [rank])
        self.recovery.stop(error, self.on_stop)

    def needs_the_store(self) -> bool:
        """Return whether this rank has an entry to read or to write, or awaits a new view."""
        is_behind = self._announced_length > self.history.length or self.recovery.is_changing_view
        return is_behind or self._wants_end or bool(self._open_accusations())

    def without_the_store(self, why: str) -> None:
        """End or give up, because the store is needed and has not answered for a long time."""
        if self._wants_end:
            self.recovery.end()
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
            if entry := self.log.read(index):
                self._apply(entry)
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
        if self.have_all_left and self.engine.rank == 0 and not self.history.losses:
            self.log.clear(self.history.length)

    def _open_accusations(self) -> dict[int, str]:
        """Return the ranks that this rank wants declared lost, and that the log still has alive."""
        live = self.history.live
        return {rank: cause for rank, cause in self._accused.copy().items() if rank in live}

    def _propose(self, index: int) -> Entry | None:
        """Return the entry that this rank would write next, if any."""
        rank, live = self.engine.rank, self.history.live
        if self._wants_end:
            return {"end": 1}
        if accused := self._open_accusations():
            return {"lost": sorted(accused.items()), "after": self.engine.clock() - self._began}
        if not self.recovery.is_changing_view:
            return None
        if self._reported_for < index:
            self.log.report(index, rank, json.dumps(self.recovery.report()).encode())
            self._reported_for = index
        if live[0] == rank and (reports := self.log.reports(index)).keys() >= set(live):
            return {"view": live, "change": merge_reports({each: reports[each] for each in live})}
        return None

    def _apply(self, entry: Entry) -> None:
        if not self.recovery.is_active():
            return
        losses = self.history.apply(entry)
        # The lost ranks are told too. One that wakes up must know this before it reads any payload.
        control = self.engine.control
        for peer in control.connected_peers():
            control.send(peer, _NEW_ENTRY, length=self.history.length, lost=entry.get("lost", []))
        if losses:
            self._handle_losses(losses)
        elif "view" in entry:
            self.recovery.finish_view_change(entry["change"])
        else:
            self.recovery.end()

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
            self.give_up(cause if cause == FINISHED else shut_out)
        return cause is not None

    def _on_new_entry(self, peer: int, fields: Fields) -> None:
        """Handle a peer's notice that the log has grown, which saves waiting for the next poll."""
        if (
            not self._stop_if_lost(dict(fields["lost"]))
            and fields["length"] > self._announced_length
        ):
            self._announced_length = fields["length"]
            self.on_work()
