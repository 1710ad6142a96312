"""The two threads of a real rank's membership. One listens to pulses; one uses the store.

A store that has been cut off may block its caller for minutes, and the first thread must see that.
"""

import contextlib
import time
from collections.abc import Sequence

from bluefog_lite.membership.detector import FailureDetector, beat_for
from bluefog_lite.membership.heartbeat import Heartbeat
from bluefog_lite.membership.log import StoreError
from bluefog_lite.membership.membership import FINISHED, LEFT_EARLY, Loss, Membership
from bluefog_lite.runtime.supervision import report
from bluefog_lite.transport.threads import BackgroundThread, Doorbell

_QUIET_TICK, _BUSY_TICK = 0.1, 0.02
_READ_STORE_EVERY = 0.5  # peers pass news on much sooner
_RENEW_EVERY = 600.0  # Redis lets the record expire
_STORE_PATIENCE = 10.0


def _report_loss(loss: Loss) -> None:
    if loss.cause in (FINISHED, LEFT_EARLY):  # only its exit code can tell whether it has failed
        report(f"resigned {loss.rank} {loss.after:.1f}")
    else:
        report(f"lost {loss.rank} {loss}")


class MembershipService:
    def __init__(
        self, membership: Membership, pulse: Heartbeat, addresses: Sequence[tuple[str, int]]
    ) -> None:
        failure_timeout = membership.failure_timeout
        self._membership = membership
        self._pulse = pulse
        self._watch = FailureDetector(addresses, failure_timeout)
        self._tick = min(_QUIET_TICK, beat_for(failure_timeout))
        self._patience = min(failure_timeout, _STORE_PATIENCE)
        self._unanswered = 0.0  # seconds for which the store has been needed in vain
        self._store_error = "it does not answer"
        self._work = Doorbell()
        self._is_closed = False
        membership.on_work, membership.on_stop = self._work.ring, pulse.stop
        membership.on_closed = self._watch.closed.add
        membership.on_loss = _report_loss
        self._threads = [
            BackgroundThread("membership", work, membership.break_down)
            for work in (self._keep_watch, self._keep_the_ledger)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._work.ring()
        for thread in self._threads:
            thread.join(1.0)
        with self._membership.engine.lock:
            self._pulse.stop()

    def drop_in_child(self) -> None:
        self._pulse.stop(in_child=True)
        self._watch.close()

    def _keep_watch(self) -> None:
        with contextlib.closing(self._watch):
            self._listen_to_pulses()

    def _listen_to_pulses(self) -> None:
        membership, watch, last = self._membership, self._watch, time.monotonic()
        rank = membership.engine.rank
        while membership.is_active() and not self._is_closed:
            time.sleep(_BUSY_TICK if watch.closed else self._tick)
            passed, last = min(time.monotonic() - last, 3 * self._tick), time.monotonic()
            live = membership.live
            others = set(live) - {rank}
            following = next((other for other in live if other > rank), min(live, default=rank))
            watch.listen(others & {following, *list(membership.engine.links)}, others, passed)
            if verdicts := watch.verdicts(len(live)):
                membership.accuse(verdicts)
            self._unanswered = self._unanswered + passed if membership.needs_the_store() else 0.0
            if self._unanswered > self._patience:
                membership.without_the_store(self._store_error)
                if membership.error is not None:
                    report("stranded")
            if self._pulse.errors:
                membership.break_down(self._pulse.errors[0])

    def _keep_the_ledger(self) -> None:
        membership, renewed = self._membership, time.monotonic()
        while not self._is_closed:
            self._work.sleep(_BUSY_TICK if membership.needs_the_store() else _READ_STORE_EVERY)
            try:
                membership.work()
                self._unanswered = 0.0
                if time.monotonic() > renewed + _RENEW_EVERY and membership.is_active():
                    membership.log.renew()
                    renewed = time.monotonic()
            except StoreError as error:
                self._store_error = str(error)
        with contextlib.suppress(StoreError):
            membership.close()
            membership.log.close()
