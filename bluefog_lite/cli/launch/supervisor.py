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
from collections.abc import Callable, Collection

from bluefog_lite.cli.launch import shim
from bluefog_lite.cli.launch.children import Child, ProcessSpec
from bluefog_lite.cli.launch.direct import DirectJob
from bluefog_lite.cli.launch.job_status import JobStatus
from bluefog_lite.cli.launch.remote import Agent, RemoteChild
from bluefog_lite.cli.launch.restarts import Restarter
from bluefog_lite.cli.launch.ssh import Login, Logins
from bluefog_lite.net.hub import HubProcess

_TRACEBACK_SECONDS = 1.0  # After a failure, ranks get this long to print their tracebacks.
_SHUTDOWN_SECONDS = 4.5  # They get this long if a rank is shutting down, to learn its exit code.
_DUPLICATE_SIGNAL_SECONDS = 0.5  # `timeout` and other wrappers deliver one signal twice.
_NOTICE_SECONDS = 2.0  # After this long, `bfrun` says which ranks it is waiting for.
_LAST_OUTPUT_SECONDS = 0.3
_CLEAN_UP_SECONDS = 3.0
_PR_SET_CHILD_SUBREAPER = 36
_MPI_CRASH = "MPI crashes like this if a connection between hosts breaks. --backend tls reconnects."

_Record = Callable[[int, str], None]  # Takes a slot and an event.


def supervise(
    specs: list[ProcessSpec],
    logins: Logins,
    token: str,
    size: int,
    grace_period: float,
    job: DirectJob | None,
) -> int:
    """Run a job until none of its processes is left, and return the exit code for `bfrun`.

    `specs` has one mpiexec, or else `job` is given and it has a shim for each of the `size` ranks.
    The shims mark their events with `token`.
    """
    shim.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, so we can kill them.
    signals = _StopSignals()
    status = JobStatus(len(specs), is_one_host=not any(spec.host for spec in specs))
    restarter = Restarter(job, status, _print_notice) if job else None
    processes = _Processes(logins, token, (restarter or status).record)
    for slot, spec in enumerate(specs):
        processes.start(slot, spec, inherits_stdin=slot == 0)
    children = processes.children
    failed_at, stopper = math.inf, None
    culprit, summary = None, []
    while True:
        is_quiet = stopper is not None and stopper.is_killing  # Launchers complain of being killed.
        has_read = processes.pass_on_output(is_quiet)
        while signals.to_forward:
            number = signals.to_forward.pop()
            for child in children:
                child.forward(number)
        if stopper or signals.first:
            restarter = None
        if restarter is not None:
            for slot, spec in restarter.advance(children).items():
                processes.start(slot, spec, inherits_stdin=False)
        now, codes = time.monotonic(), [child.poll() for child in children]
        if stopper is None:  # Once `bfrun` stops the job, no rank is blamed for how it ends.
            if status.continues:  # A shim or its ssh may die without sending an event.
                status.mark_ended([rank for rank, code in enumerate(codes) if code is not None])
            culprit, summary = status.culprit(), status.summary()
            if restarter and restarter.is_pending():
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
                is_graceful = signals.first and len(processes.started_ranks()) >= size
                stopper = _Stopper(processes, signals, grace_period if is_graceful else None)
        else:
            stopper.advance([status.ranks.get(each, each) for each in processes.running_ranks()])
        if not has_read and None not in codes and processes.have_logins_ended():
            break
    code = next(filter(None, codes), 0)
    if job is not None and job.hub is not None:
        _serve_the_other_hosts(job.hub, signals, seconds=math.inf if status.continues else 0.5)
    if signals.first or culprit or code or summary:
        _kill_remaining_children()
    if signals.first:
        return 128 + signals.first
    for line in summary:
        _print_notice(line)
    if culprit:
        code, message = culprit
        _print_notice(message)
        if len(logins.hosts) > 0 and job is None and re.search("SIG(SEGV|ABRT|BUS)$", message):
            _print_notice(_MPI_CRASH)
    elif status.continues:  # The exit codes of lost ranks do not count.
        code = 0
    return code if code >= 0 else 128 - code


class _Processes:
    """Starts the children of a job, and reads the stderr of each local child and of each login."""

    def __init__(self, logins: Logins, token: str, record: _Record) -> None:
        self.children: list[Child | RemoteChild] = []  # The latest of each slot, or an mpiexec.
        self._logins, self._token, self._record = logins, token, record
        self._agents: dict[Login, Agent] = {}
        self._filters: dict[Child | Login, EventFilter] = {}
        self._pipes = selectors.DefaultSelector()

    def start(self, slot: int, spec: ProcessSpec, inherits_stdin: bool) -> None:
        """Start the child of the next slot, or of a slot whose child has ended."""
        if slot < len(self.children) and isinstance(old := self.children[slot], Child):
            with old.popen, contextlib.suppress(KeyError):  # This closes its pipes.
                self._pipes.unregister(old.stderr)
        child: Child | RemoteChild
        if spec.host is None:
            child = Child(spec, inherits_stdin)
            self._listen_to(child, self._record)
        else:
            login = self._logins.to(spec.host)
            agent = self._agents.setdefault(login, Agent(login, self._record))
            child = agent.start(slot, spec)
        self.children[slot : slot + 1] = [child]

    def pass_on_output(self, is_quiet: bool) -> bool:
        """Wait briefly for output, and record its events. Return whether there was any."""
        self._logins.advance()
        for login, agent in self._agents.items():
            if login.popen is not None and login not in self._filters:
                self._listen_to(login, agent.record)
        readable = self._pipes.select(0.1 if self._pipes.get_map() else 0.005)
        for pipe, _ in readable:
            source = pipe.data
            if (data := source.read()) is not None:
                output = self._filters[source].feed(data)
                shim.write_all(2, b"" if is_quiet else output)
                continue
            self._pipes.unregister(pipe.fileobj)
            if isinstance(source, Login):
                source.close()
                source.stderr.close()
                if not (source.is_ready or is_quiet):
                    _print_notice(self._logins.problem_of(source)[0])
        return bool(readable)

    def started_ranks(self) -> set[int]:
        return {rank for events in self._filters.values() for rank in events.started}

    def running_ranks(self) -> set[int]:
        alive = (events for source, events in self._filters.items() if source.poll() is None)
        return {rank for events in alive for rank in events.started - events.exited}

    def have_logins_ended(self) -> bool:
        """Until its ssh has ended, a login may still be passing on its ranks' last output."""
        return all(login.poll() is not None for login in self._agents)

    def abandon(self) -> None:
        for child in self.children:
            child.abandon()
        for login in self._agents:
            login.kill()

    def _listen_to(self, source: Child | Login, record: _Record) -> None:
        self._filters[source] = EventFilter(self._token, record)
        self._pipes.register(source.stderr, selectors.EVENT_READ, source)


class EventFilter:
    """Removes the shims' events from the stderr of one child, and passes them to `record`."""

    def __init__(self, token: str, record: _Record) -> None:
        self.started: set[int] = set()  # The ranks of this child whose shims have started.
        self.exited: set[int] = set()
        self._prefix = shim.EVENT_MARK + token.encode() + b" "
        self._event = re.compile(re.escape(self._prefix) + rb"(\d+) ([^\n]*)\n")
        self._record = record
        self._partial = b""

    def feed(self, data: bytes) -> bytes:
        """Return `data` without events. A tail that may begin an event waits for the next call."""
        data = self._event.sub(self._take_event, self._partial + data)
        start = data.rfind(shim.EVENT_MARK[:1])
        tail = data[start:] if start >= 0 else b""
        is_unfinished = b"\n" not in tail and self._prefix.startswith(tail[: len(self._prefix)])
        self._partial = tail if is_unfinished else b""
        return data[: len(data) - len(self._partial)]

    def _take_event(self, match: re.Match[bytes]) -> bytes:
        """Record one event, and return the empty text that replaces it in the output."""
        rank, event = int(match[1]), match[2].decode(errors="replace")
        if event == "started":
            self.started.add(rank)
            self.exited.discard(rank)
            return b""
        if event.startswith(("exited ", "ended ")):
            self.exited.add(rank)
        self._record(rank, event)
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
        self, processes: _Processes, signals: _StopSignals, grace_period: float | None
    ) -> None:
        self.is_killing = False
        self._processes = processes
        self._signals = signals
        self._grace_period = grace_period
        now = time.monotonic()
        self._deadline = now + (shim.KILL_AFTER_SECONDS if grace_period is None else grace_period)
        self._notice_at = math.inf if grace_period is None else now + _NOTICE_SECONDS
        for child in processes.children:
            child.signal_ranks(signal.SIGINT if signals.first == signal.SIGINT else signal.SIGTERM)

    def advance(self, running: Collection[int]) -> None:
        """Take the next step if it is due, given the ranks that still run. Call this often."""
        now = time.monotonic()
        if self.is_killing:
            if now > self._deadline:  # The launchers have had their time to clean up.
                self._processes.abandon()
        elif now > self._deadline or self._signals.is_repeated:
            if running and self._grace_period is not None:
                _print_notice(f"killing the ranks {sorted(running)}")
            self.is_killing, self._deadline = True, now + _CLEAN_UP_SECONDS
            for child in self._processes.children:
                child.kill_ranks()
        elif not running:
            self._deadline = min(self._deadline, now + _LAST_OUTPUT_SECONDS)
        elif now > self._notice_at:
            self._notice_at = math.inf
            waiting = f"waiting up to {self._grace_period:g} s for the ranks {sorted(running)}"
            _print_notice(f"{waiting}; a second signal kills them")


def _serve_the_other_hosts(hub: HubProcess, signals: _StopSignals, seconds: float) -> None:
    """Keep the store and the relay until the last rank has ended, but for at most `seconds`."""
    hub.release()
    start, has_said_so = time.monotonic(), False
    while hub.process.poll() is None and not signals.first and time.monotonic() < start + seconds:
        if time.monotonic() > start + _NOTICE_SECONDS and not has_said_so:
            has_said_so = True
            _print_notice(
                "this host's ranks have ended; serving the other hosts until they end too"
            )
        time.sleep(0.01)
    hub.process.kill()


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
