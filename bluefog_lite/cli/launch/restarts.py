"""Decides when `bfrun` starts failed ranks anew.

A newcomer reports two events that the initial ranks do not: "claimed RANK ENDPOINT" when it has got
a rank in the running job, and "admitted" when it takes part. Its peers name a lost process by its
endpoint.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bluefog_lite.cli.launch.children import Child, ProcessSpec
from bluefog_lite.cli.launch.direct import DirectJob
from bluefog_lite.cli.launch.job_status import JobStatus
from bluefog_lite.cli.launch.remote import RemoteChild

_EXIT_SECONDS = 2.0  # A rank that is declared lost gets this long to print its error.
_SSH_SECONDS = 1.0
_LONGEST_DELAY = 60.0


@dataclass
class _Replica:
    slots: range
    restarts: int = 0
    failed_starts: int = 0  # Those in a row that did not get as far as being admitted.
    failed_at: float | None = None
    killed_at: float | None = None


class Restarter:
    """Passes the events of a job on to its `JobStatus`, and restarts failed replicas."""

    def __init__(self, job: DirectJob, status: JobStatus, notify: Callable[[str], None]) -> None:
        self._job, self._status, self._notify = job, status, notify
        self._replicas = list(map(_Replica, job.replicas()))
        self._slot_of = job.first_ranks()  # By endpoint.
        status.ranks.update(self._slot_of)
        status.continues = status.is_joining = job.is_joining

    def record(self, slot: int, event: str) -> None:
        kind, *details = event.split(" ", 2)
        if kind == "claimed":
            self._status.ranks[slot] = int(details[0])
            self._slot_of[int(details[1])] = slot
        elif kind == "admitted":
            self._replicas[slot // self._job.replica_size].failed_starts = 0
            self._notify(f"rank {self._status.ranks[slot]} has joined the running job")
        elif kind not in ("lost", "left_early"):
            self._status.continues |= event == "initialized to continue"
            self._status.record(slot, event)
        elif (own := self._slot_of.get(int(details[0]))) is not None:
            self._status.record(slot, f"{kind} {own} {details[1]}")

    def is_pending(self) -> bool:
        return any(map(self._may_restart, self._replicas))

    def advance(self, children: Sequence[Child | RemoteChild]) -> dict[int, ProcessSpec]:
        """End what is left of failed replicas. Return the processes to start now, by slot."""
        due: dict[int, ProcessSpec] = {}
        for replica in self._replicas:
            if not self._may_restart(replica):
                replica.failed_at = replica.killed_at = None
            elif self._wind_down(replica, [children[slot] for slot in replica.slots]):
                due |= self._restart(replica)
        return due

    def _may_restart(self, replica: _Replica) -> bool:
        status, slots = self._status, replica.slots
        has_restarts_left = replica.restarts < self._job.max_restarts
        if not (has_restarts_left and status.continues) or status.has_ended_in_order():
            return False
        if not self._job.is_open and all(map(status.has_failed, range(self._job.size))):
            return False  # No rank is left to take the state from.
        has_failed = replica.failed_at is not None or any(map(status.has_failed, slots))
        return has_failed and not any(map(status.would_fail_again, slots))

    def _wind_down(self, replica: _Replica, children: list[Child | RemoteChild]) -> bool:
        """Kill the replica's processes after a grace period. Return whether new ones are due."""
        now, slots = time.monotonic(), replica.slots
        replica.failed_at = replica.failed_at or now
        if replica.killed_at is None:
            if all(map(self._status.has_exited, slots)) or now > replica.failed_at + _EXIT_SECONDS:
                count = f"{replica.restarts + 1} of {self._job.max_restarts}"
                self._notify(f"{self._status.describe_failure(slots)}; restart {count}")
                replica.killed_at = now
                for child in children:
                    child.kill_ranks()
            return False
        if now > replica.killed_at + _SSH_SECONDS:
            for child in children:
                child.abandon()  # Its host may be gone.
        delay = min(2.0**replica.failed_starts - 1, _LONGEST_DELAY)
        have_ended = all(child.poll() is not None for child in children)
        return have_ended and now >= replica.killed_at + delay

    def _restart(self, replica: _Replica) -> dict[int, ProcessSpec]:
        slots = replica.slots
        replica.restarts += 1
        replica.failed_starts = min(replica.failed_starts + 1, 10)
        replica.failed_at = replica.killed_at = None
        self._slot_of = {key: slot for key, slot in self._slot_of.items() if slot not in slots}
        for slot in slots:
            self._status.forget(slot)
        specs = self._job.specs(slots, self._status.ranks, is_late=True)
        return dict(zip(slots, specs, strict=True))
