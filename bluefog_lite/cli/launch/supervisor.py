"""The main loop of `bfrun`: runs a job's processes, reads the ranks' events, and stops the job.

A job is stopped when it has failed, or when `bfrun` gets a signal such as Ctrl-C. That takes two
steps: the ranks get a signal and some time to exit, and then whatever is left is killed.
"""

import contextlib
import math
import os
import re
import selectors
import signal
import time
from collections.abc import Collection, Sequence

from bluefog_lite.cli.launch import shim
from bluefog_lite.cli.launch.elastic import ElasticJob
from bluefog_lite.cli.launch.job_status import JobStatus
from bluefog_lite.cli.launch.launchers import Child, ProcessSpec
from bluefog_lite.cli.launch.restarts import Restarter

_TRACEBACK_SECONDS = 1.0  # After a failure, ranks get this long to print their tracebacks.
_SHUTDOWN_SECONDS = 4.5  # They get this long if a rank is shutting down, to learn its exit code.
_DUPLICATE_SIGNAL_SECONDS = 0.5  # `timeout` and other wrappers deliver one signal twice.
_NOTICE_SECONDS = 2.0  # After this long, `bfrun` says which ranks it is waiting for.
_LAST_OUTPUT_SECONDS = 0.3
_CLEAN_UP_SECONDS = 3.0
_PR_SET_CHILD_SUBREAPER = 36


def supervise(
    specs: list[ProcessSpec],
    token: str,
    size: int,
    grace_period: float,
    elastic: ElasticJob | None = None,
) -> int:
    """Run a job until none of its processes is left, and return the exit code for `bfrun`.

    Args:
        specs: The processes to start: one mpiexec, or one process for each rank, in rank order.
        token: The text with which the job's shims mark their events.
        size: The number of ranks.
        grace_period: How many seconds the ranks may take to exit after `bfrun` gets a signal.
        elastic: The job, if its ranks may be restarted or added.
    """
    shim.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, so we can kill them.
    signals = _StopSignals()
    children = [Child(spec, inherits_stdin=spec is specs[0]) for spec in specs]
    status = JobStatus(len(specs), is_one_host=all(spec.kind != "ssh" for spec in specs))
    restarter = elastic and Restarter(elastic, status, _print_notice)
    pipes = selectors.DefaultSelector()

    def listen_to(child: Child) -> EventFilter:
        events = EventFilter(token, restarter or status)
        pipes.register(child.stderr, selectors.EVENT_READ, events)
        return events

    filters = list(map(listen_to, children))
    failed_at, stopper = math.inf, None
    culprit, summary = None, []
    while True:
        readable = pipes.select(0.1 if pipes.get_map() else 0.005)
        for pipe, _ in readable:
            if not (data := os.read(pipe.fd, 1 << 16)):
                pipes.unregister(pipe.fileobj)
            elif not (stopper and stopper.is_killing):  # Launchers complain of being killed.
                shim.write_all(2, pipe.data.feed(data))
        while signals.to_forward:
            number = signals.to_forward.pop()
            for child in children:
                child.forward(number)
        may_restart = restarter is not None and stopper is None and not signals.first
        for slot, spec in restarter.advance(children).items() if restarter and may_restart else ():
            with children[slot].popen, contextlib.suppress(KeyError):  # This closes its pipes.
                pipes.unregister(children[slot].stderr)
            children[slot] = Child(spec, inherits_stdin=False)
            filters[slot] = listen_to(children[slot])
        now, codes = time.monotonic(), [child.popen.poll() for child in children]
        if stopper is None:  # Once `bfrun` stops the job, no rank is blamed for how it ends.
            if status.continues:  # A shim or its ssh may die without sending an event.
                status.mark_ended([rank for rank, code in enumerate(codes) if code is not None])
            culprit, summary = status.culprit(), status.summary()
            if restarter and may_restart and restarter.is_pending():
                continue
            if status.continues:
                must_stop = status.is_decided()
            else:
                must_stop = any(codes) or (culprit is not None and not status.have_all_left())
            failed_at = min(failed_at, now) if must_stop else math.inf
            delay = _SHUTDOWN_SECONDS if status.is_any_rank_leaving() else _TRACEBACK_SECONDS
            if status.continues and not culprit:  # The survivors have finished without an error.
                delay = 0.1
            if signals.first or now > failed_at + delay:
                # Until all ranks have started there is no work to save, and one may miss a signal.
                have_all_started = sum(len(events.started) for events in filters) >= size
                is_graceful = signals.first and have_all_started
                stopper = _Stopper(children, signals, grace_period if is_graceful else None)
        else:
            alive = [each for each, code in zip(filters, codes, strict=True) if code is None]
            stopper.advance([rank for events in alive for rank in events.started - events.exited])
        if not readable and None not in codes:
            break
    code = next(filter(None, codes), 0)
    if signals.first or culprit or code or summary:
        _kill_remaining_children()
    if signals.first:
        return 128 + signals.first
    for line in summary:
        _print_notice(line)
    if culprit:
        code, message = culprit
        _print_notice(message)
    elif status.continues:  # The exit codes of lost ranks do not count.
        code = 0
    return code if code >= 0 else 128 - code


class EventFilter:
    """Removes the shims' events from the stderr of one child, and records them in a `JobStatus`.

    Attributes:
        started: The ranks of this child whose shims have started.
        exited: The ranks of this child that have exited.
    """

    def __init__(self, token: str, status: JobStatus | Restarter) -> None:
        self.started: set[int] = set()
        self.exited: set[int] = set()
        self._prefix = shim.EVENT_MARK + token.encode() + b" "
        self._event = re.compile(re.escape(self._prefix) + rb"(\d+) ([^\n]*)\n")
        self._status = status
        self._partial = b""

    def feed(self, data: bytes) -> bytes:
        """Return `data` without events. A tail that may begin an event waits for the next call."""
        data = self._event.sub(self._record, self._partial + data)
        start = data.rfind(shim.EVENT_MARK[:1])
        tail = data[start:] if start >= 0 else b""
        is_unfinished = b"\n" not in tail and self._prefix.startswith(tail[: len(self._prefix)])
        self._partial = tail if is_unfinished else b""
        return data[: len(data) - len(self._partial)]

    def _record(self, match: re.Match[bytes]) -> bytes:
        """Record one event, and return the empty text that replaces it in the output."""
        rank, event = int(match[1]), match[2].decode(errors="replace")
        if event == "started":
            self.started.add(rank)
            return b""
        if event.startswith("exited "):
            self.exited.add(rank)
        self._status.record(rank, event)
        return b""


class _StopSignals:
    """Catches the signals that tell `bfrun` to stop, and remembers the first and any repeat.

    SIGUSR1, which SLURM can send as a warning, only goes on to the ranks.
    """

    def __init__(self) -> None:
        self.first: int | None = None
        self.is_repeated = False
        self.to_forward: list[int] = []
        signal.signal(signal.SIGUSR1, lambda number, _: self.to_forward.append(number))
        self._first_at = math.inf
        for number in shim.STOP_SIGNALS:
            # An ignored signal stays ignored, as nohup wants. But a shell's `&` ignores SIGINT.
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
                signal.signal(number, self._record)

    def _record(self, number: int, _: object) -> None:
        if self.first is None:
            self.first, self._first_at = number, time.monotonic()
        self.is_repeated |= time.monotonic() > self._first_at + _DUPLICATE_SIGNAL_SECONDS


class _Stopper:
    """Stops a job. Creating it signals the ranks, and `advance` kills them when their time is up.

    If `grace_period` is None, as after a failure, the ranks get only a few seconds.
    """

    def __init__(
        self, children: Sequence[Child], signals: _StopSignals, grace_period: float | None
    ) -> None:
        self.is_killing = False
        self._children = children
        self._signals = signals
        self._grace_period = grace_period
        now = time.monotonic()
        self._deadline = now + (shim.KILL_AFTER_SECONDS if grace_period is None else grace_period)
        self._notice_at = math.inf if grace_period is None else now + _NOTICE_SECONDS
        for child in children:
            child.signal_ranks(signal.SIGINT if signals.first == signal.SIGINT else signal.SIGTERM)

    def advance(self, running: Collection[int]) -> None:
        """Take the next step if it is due, given the ranks that still run. Call this often."""
        now = time.monotonic()
        if self.is_killing:
            if now > self._deadline:  # The launchers have had their time to clean up.
                for child in self._children:
                    child.signal_group(signal.SIGKILL)
        elif now > self._deadline or self._signals.is_repeated:
            if running and self._grace_period is not None:
                _print_notice(f"killing the ranks {sorted(running)}")
            self.is_killing, self._deadline = True, now + _CLEAN_UP_SECONDS
            for child in self._children:
                child.kill_ranks()
        elif not running:
            self._deadline = min(self._deadline, now + _LAST_OUTPUT_SECONDS)
        elif now > self._notice_at:
            self._notice_at = math.inf
            waiting = f"waiting up to {self._grace_period:g} s for the ranks {sorted(running)}"
            _print_notice(f"{waiting}; a second signal kills them")


def _print_notice(message: str) -> None:
    shim.write_all(2, f"bfrun: {message}\n".encode())


def _kill_remaining_children() -> None:
    """Kill and reap all children, including adopted orphans. Give up after two seconds."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as pids:
            for pid in pids.read().split():
                os.kill(int(pid), signal.SIGKILL)
        try:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)
        except ChildProcessError:
            return
