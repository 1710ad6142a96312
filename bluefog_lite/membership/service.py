"""The two background threads that keep a real rank's `Membership` up to date.

One thread runs the failure detector, and the other reads and writes the membership log in the
store. They are separate because an unreachable store can block its caller for minutes, and the
detector's thread has to notice that.
"""

import contextlib
import time
from collections.abc import Callable

from bluefog_lite.membership.detector import FailureDetector
from bluefog_lite.membership.fallback import Offer
from bluefog_lite.membership.heartbeat import Heartbeats
from bluefog_lite.membership.log import FINISHED, HANDED_OVER, LEFT_EARLY, Loss, StoreError
from bluefog_lite.membership.membership import Membership
from bluefog_lite.transport.threads import BackgroundThread, Doorbell

_BUSY_POLL_SECONDS = 0.02
_QUIET_POLL_SECONDS = 0.5  # peers announce an entry of the log much sooner
_RENEW_SECONDS = 600.0  # Redis takes a log that is not renewed for abandoned
_STORE_TIMEOUT = 10.0


def detect_failures(membership: Membership, detector: FailureDetector, elapsed: float) -> None:
    """Run one tick of the detector, and accuse the missing peers. The simulator calls this too."""
    detector.timeout = membership.failure_timeout
    history, live = membership.history, membership.history.live_endpoints
    peers = map(history.endpoint, membership.engine.control.connected_peers())
    if live and (causes := detector.tick(elapsed, live, peers)):
        membership.accuse(causes)


class MembershipService:
    """Starts and owns the two threads, and stops the rank's heartbeat when the rank stops."""

    def __init__(
        self,
        membership: Membership,
        heartbeats: Heartbeats,
        endpoint: int,
        report: Callable[[str], None],  # Tells the launcher of an event.
    ) -> None:
        self._membership = membership
        self._report = report
        self._detector = FailureDetector(endpoint, heartbeats, membership.failure_timeout)
        self._store_wait = 0.0  # the seconds for which the store has been needed without answering
        self._store_error = "it does not answer"
        self._offer: Offer | None = None
        self._detector_doorbell, self._store_doorbell = Doorbell(), Doorbell()
        self._is_closed = False
        membership.on_work, membership.on_stop = self._store_doorbell.ring, heartbeats.stop
        membership.on_closed, membership.on_loss = self._note_closed, self._report_loss
        self._threads = [
            BackgroundThread("membership", work, membership.engine.progress.report_error)
            for work in (self._run_detector, self._sync_with_store)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Stop the threads. A thread that is stuck in the store is left alone."""
        self._is_closed = True
        self._store_doorbell.ring()
        for thread in self._threads:
            thread.join(1.0)

    def _note_closed(self, peer: int) -> None:
        self._detector.note_closed(self._membership.history.endpoint(peer))
        self._detector_doorbell.ring()

    def _report_loss(self, loss: Loss) -> None:
        if loss.cause in (FINISHED, LEFT_EARLY, HANDED_OVER):  # only the exit code tells the rest
            self._report(f"left_early {loss.endpoint} {loss.after:.1f}")
        else:
            self._report(f"lost {loss.endpoint} {loss}")

    def _run_detector(self) -> None:
        membership, detector, last_tick = self._membership, self._detector, time.monotonic()
        while membership.recovery.is_active() and not self._is_closed:
            self._detector_doorbell.sleep(detector.tick_interval())
            now = time.monotonic()
            detect_failures(membership, detector, now - last_tick)
            self._check_store(detector.without_pauses(now - last_tick))
            last_tick = now

    def _check_store(self, elapsed: float) -> None:
        """Give up on the store if it is needed and has not answered for too long."""
        membership = self._membership
        # Each new store gets the whole time.
        offer = None if membership.fallback is None else membership.fallback.latest
        is_waiting = membership.needs_the_store() and offer == self._offer
        self._store_wait = self._store_wait + elapsed if is_waiting else 0.0
        self._offer = offer
        if self._store_wait > min(membership.failure_timeout, _STORE_TIMEOUT):
            membership.without_the_store(self._store_error)
            if membership.recovery.error is not None:
                self._report("store_lost")

    def _sync_with_store(self) -> None:
        membership, renewed_at = self._membership, time.monotonic()
        while not self._is_closed:
            is_busy = membership.needs_the_store()
            self._store_doorbell.sleep(_BUSY_POLL_SECONDS if is_busy else _QUIET_POLL_SECONDS)
            try:
                membership.work()
                self._store_wait = 0.0
                if not membership.is_member and membership.log.has_moved_away():
                    self._report("may_retry")
                    membership.give_up("the job has moved its log meanwhile, so try again")
                is_due = time.monotonic() > renewed_at + _RENEW_SECONDS
                if is_due and membership.recovery.is_active():
                    membership.log.renew()
                    renewed_at = time.monotonic()
            except StoreError as error:
                self._store_error = str(error)
        with contextlib.suppress(StoreError):
            membership.close()
            membership.log.close()
