"""Decides from the ranks' events whether a job has failed, which rank is to blame, and why.

An event is a line of text that a rank or its shim sends to `bfrun`:

- "initializing all", "initializing some": The rank is in `bf.init`, with all launched ranks or not.
- "initialized", "initialized to continue": `bf.init` has returned. In the second form, the job is
  in continue mode, which means that it goes on when ranks are lost.
- "leaving": The rank has begun to shut down, and waits for the other ranks.
- "left", "dropped": The rank has shut down together with the others, or without them.
- "raised ERROR": The rank has an uncaught exception.
- "shutdown_error ERROR": The rank's script has ended, but its shutdown has raised an error.
- "exited CODE": The rank's process has ended. A negative code is the number of a signal.

Four more events occur only in continue mode:

- "lost RANK MESSAGE": Another rank has failed.
- "left_early RANK SECONDS": Another rank has left early, while the others still needed it.
- "store_lost": The rank cannot go on, because it cannot reach the store.
- "may_retry": The rank could not join, for a reason that may pass, such as an outage.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

Failure = tuple[int, str]  # The exit code for `bfrun`, and a message that names the rank.


@dataclass
class _RankStatus:
    state: str = "running"  # Later one of the events from "initializing" to "dropped".
    exception: str = ""
    shutdown_error: str = ""
    exit_code: int | None = None
    may_retry: bool = False

    def has_lost_a_peer(self) -> bool:
        """Return True if this rank's error is only the result of another rank's failure."""
        error = self.exception or ("" if self.exit_code else self.shutdown_error)
        return error.startswith("PeerLostError")

    def has_mismatched_calls(self) -> bool:
        """Return True if the ranks' calls did not match, a bug that fails even a continuing job."""
        return self.exception.startswith(("MismatchError", "StallError"))


class JobStatus:
    """The status of all ranks of a job, which `record` updates with each event."""

    def __init__(self, processes: int = 1, is_one_host: bool = True) -> None:
        self.continues = False  # In continue mode, each rank has its own child of `bfrun`.
        self.is_joining = False  # Whether the ranks are added to a running job.
        self.ranks: dict[int, int] = {}  # By slot. A running job chooses those of newcomers.
        self._processes = processes  # One for each rank, or 1 for an mpiexec.
        self._is_one_host = is_one_host
        self._ranks: dict[int, _RankStatus] = {}  # In the order in which they began to end.
        self._lost: dict[int, str] = {}  # A message for each rank that failed or left early.
        self._left_early: dict[int, str] = {}  # After how many seconds each of these ranks left.
        self._before_restart: dict[int, Failure | None] = {}
        self._is_store_lost = False
        self._all_must_initialize = False

    def record(self, rank: int, event: str) -> None:
        kind, _, detail = event.partition(" ")
        if kind == "lost":
            peer, _, message = detail.partition(" ")
            self._lost[int(peer)] = message
        elif kind == "left_early":
            peer, _, seconds = detail.partition(" ")
            self._left_early[int(peer)] = seconds
            cause = "it left while others still needed it"
            self._lost[int(peer)] = f"{self._name(int(peer))} was lost after {seconds} s: {cause}"
        elif kind == "may_retry":
            self._ranks.setdefault(rank, _RankStatus()).may_retry = True
        elif kind == "store_lost":  # With several hosts, only this rank's host may be cut off.
            self._is_store_lost = self._is_one_host
        else:
            self.continues |= event == "initialized to continue" and self._processes > 1
            self._record_own_event(rank, kind, detail)

    def _record_own_event(self, rank: int, kind: str, detail: str) -> None:
        status = self._ranks.setdefault(rank, _RankStatus())
        if kind in ("initializing", "initialized"):
            self._all_must_initialize |= detail == "all"
        elif status.state in ("running", "initializing", "initialized") and not status.exception:
            self._ranks[rank] = self._ranks.pop(rank)  # It begins to end, so it moves to the back.
        if kind == "raised":
            status.exception = detail
        elif kind == "shutdown_error":
            status.shutdown_error = detail
        elif kind == "exited":
            status.exit_code = int(detail)
        else:
            status.state = kind

    def mark_ended(self, ranks: list[int]) -> None:
        """Record that the shims of these ranks are gone. A rank without an exit code gets 255."""
        for rank in ranks:
            status = self._ranks.setdefault(rank, _RankStatus())
            if status.exit_code is None:
                status.exit_code = 255

    def forget(self, rank: int) -> None:
        """Start over for a rank that is being restarted."""
        self._before_restart[rank], self._is_store_lost = self._failure_of(rank), False
        for table in (self._ranks, self._lost, self._left_early):
            table.pop(rank, None)

    def has_exited(self, rank: int) -> bool:
        return self._status(rank).exit_code is not None

    def has_failed(self, rank: int) -> bool:
        """Return True if a rank has crashed or was declared lost, and did not just end early."""
        status, is_lost = self._status(rank), rank in self._lost and rank not in self._left_early
        return is_lost or bool(status.exception or status.exit_code)

    def would_fail_again(self, rank: int) -> bool:
        status = self._status(rank)
        is_refused = status.exception.startswith("JoinError") and not status.may_retry
        return status.has_mismatched_calls() or is_refused

    def describe_failure(self, ranks: Sequence[int]) -> str:
        """Say why the first of these ranks to end has failed."""
        failures = filter(None, (self._failure_of(rank) for rank in self._ranks if rank in ranks))
        losses = (self._lost[rank] for rank in ranks if rank in self._lost)
        return next((text for _, text in failures), None) or next(losses, "a rank has failed")

    def has_ended_in_order(self) -> bool:
        """Return True if some rank has come to the end of the job."""
        return bool(self._finished_ranks())

    def is_decided(self) -> bool:
        """Return True if a job in continue mode has no rank left that is worth waiting for."""
        # A rank that has left early may still be writing its results.
        still_working = {rank for rank in self._left_early if not self._status(rank).exception}
        awaited = set(range(self._processes)) - (set(self._lost) - still_working)
        ended = {rank for rank, status in self._ranks.items() if status.exit_code is not None}
        return self._is_store_lost or (awaited <= ended and bool(awaited or ended))

    def have_all_left(self) -> bool:
        """Return True if the ranks have shut down together, so none can be waiting for another."""
        states = {status.state for status in self._ranks.values()}
        return "left" in states and not states & {"initializing", "initialized"}

    def is_any_rank_leaving(self) -> bool:
        """Return True if a rank is in its shutdown, so that its exit code is not yet known."""
        return any(s.state == "leaving" and s.exit_code is None for s in self._ranks.values())

    def summary(self) -> list[str]:
        """Return the lines to print about the ranks that a job in continue mode has lost."""
        lines = []
        for rank, message in self._lost.items():
            if self._has_finished_early(rank):
                message = f"{self._name(rank)} finished early, after {self._left_early[rank]} s"
            elif failure := self._failure_of(rank):
                message += f" ({failure[1].removeprefix(self._name(rank) + ' ')})"
            lines.append(message)
        if lines and (finished := self._finished_ranks()):
            finished += filter(self._has_finished_early, self._left_early)
            lines.append(f"{len(finished)} of {self._processes} ranks have finished")
        return lines

    def culprit(self) -> Failure | None:
        """Return the failure of the rank that made the job fail, or None if the job has not failed.

        The first rank to fail is blamed, but ranks that merely lost a peer are considered last. In
        continue mode, lost ranks are forgiven as soon as any rank has finished.
        """
        statuses, suspects = self._ranks, list(self._ranks)
        if self.continues and (finished := self._finished_ranks()):
            suspects = [r for r in suspects if r in finished or statuses[r].has_mismatched_calls()]
        suspects.sort(key=lambda rank: statuses[rank].has_lost_a_peer())
        return next(filter(None, map(self._failure_of, suspects)), None)

    def _failure_of(self, rank: int) -> Failure | None:
        """Return how a rank has failed, or None if it is still running or has ended well."""
        status, name = self._status(rank), self._name(rank)
        code = status.exit_code
        if status.exception.startswith("JoinError") and self._before_restart.get(rank):
            return self._before_restart[rank]  # The job had ended, so that is the real cause.
        if status.exception:
            return max(code or 1, 1), f"{name} raised {status.exception}"
        if code is None or self._has_finished_early(rank):
            return None
        if code < 0:
            return 128 - code, f"{name} was killed by {_signal_name(-code)}"
        if code > 0:
            return code, f"{name} exited with code {code}"
        if status.shutdown_error:
            return 1, f"{name} could not shut down: {status.shutdown_error}"
        if status.state in ("initializing", "initialized", "leaving"):
            return 1, f"{name} ended without shutting down, as by os._exit()"
        if status.state == "dropped":
            return 1, f"{name} ended before the job did"
        if status.state == "running" and self._all_must_initialize:
            return 1, f"{name} ended without calling bf.init(), which the others did"
        return None

    def _name(self, rank: int) -> str:
        is_unnumbered = self.is_joining and rank not in self.ranks
        return "a joining rank" if is_unnumbered else f"rank {self.ranks.get(rank, rank)}"

    def _status(self, rank: int) -> _RankStatus:
        return self._ranks.get(rank, _RankStatus())

    def _has_finished_early(self, rank: int) -> bool:
        """Return True if a rank left before the others, and then exited without any error."""
        status = self._status(rank)
        is_clean = status.exit_code == 0 and not (status.exception or status.shutdown_error)
        return rank in self._left_early and is_clean

    def _finished_ranks(self) -> list[int]:
        return [rank for rank, status in self._ranks.items() if status.state == "left"]


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
