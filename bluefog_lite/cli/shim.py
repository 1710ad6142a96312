"""Stands between the launcher and one rank: `python shim.py TOKEN +COMMAND +ARGUMENT…`.

MPI launchers do not say which rank died, and report success when one calls `os._exit(0)`. So this
parent of the rank sends its events and its exit code to `bfrun`, as marked lines on stderr. It also
passes output on in whole lines, so that ranks do not write into each other's.

It runs as a script and imports only the standard library, to start in milliseconds.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable

MARK = b"\x1ebfrun "
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KILL_AFTER_SECONDS = 3.0
_PARTIAL_LINE_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


def protect(command: list[str]) -> list[str]:
    """Arguments that mpiexec leaves alone: it would split its command at ":", and drop ""."""
    return ["+" + argument for argument in command]


def die_with_parent(signal_number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())  # a container's share
        cores = min(cores, math.ceil(quota / period))
    return cores


def write_all(fd: int, data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        while data:
            select.select([], [fd], [])
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(fd, data) :]


class _Relay:
    """Holds back the start of a line for a moment, in case the rest follows."""

    def __init__(self, emit: Callable[[bytes], None]) -> None:
        self._emit = emit
        self.held = b""
        self._held_since = 0.0

    def feed(self, data: bytes) -> None:
        lines, newline, rest = (self.held + data).rpartition(b"\n")
        if newline:
            self._emit(lines + newline)
        if newline or not self.held:
            self._held_since = time.monotonic()
        self.held = rest

    def flush(self, patience: float = 0.0) -> None:
        if self.held and time.monotonic() >= self._held_since + patience:
            self._emit(self.held)
            self.held = b""


def _variable(*names: str) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def main(token: str, command: list[str]) -> int:
    rank = _variable("PMI_RANK", "OMPI_COMM_WORLD_RANK")
    local_size = _variable("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1

    def report(events: bytes) -> None:
        for event in events.splitlines():
            write_all(2, b"%s%s %d %s\n" % (MARK, token.encode(), rank, event))

    pipes = [os.pipe() for _ in range(3)]
    (out, child_out), (err, child_err), (events, child_events) = pipes
    os.set_inheritable(child_events, True)
    os.environ["BLUEFOG_EVENT_PIPE"] = f"{child_events}:{os.fstat(child_events).st_ino}"
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // local_size)))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")

    kill_at = math.inf

    def on_stop_signal(
        *_: object,
    ) -> None:  # the launcher signals the rank too: it shares our group
        nonlocal kill_at
        kill_at = min(kill_at, time.monotonic() + KILL_AFTER_SECONDS)

    for number in STOP_SIGNALS:
        signal.signal(number, on_stop_signal)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    try:
        child = subprocess.Popen(
            command,
            stdout=child_out,
            stderr=child_err,
            close_fds=False,  # MPI reaches its launcher by an inherited descriptor
            preexec_fn=lambda: die_with_parent(signal.SIGKILL),
        )
    except OSError as error:
        write_all(2, f"bfrun: cannot run {command[0]}: {error.strerror}\n".encode())
        report(b"exited 127")
        return 127
    for _, child_end in pipes:
        os.close(child_end)

    relays = {
        out: _Relay(lambda data: write_all(1, data)),
        err: _Relay(lambda data: write_all(2, data)),
        events: _Relay(report),
    }
    open_pipes, drain_until = set(relays), math.inf
    while time.monotonic() < drain_until:
        has_exited = child.poll() is not None
        readable, _, _ = select.select(
            open_pipes, [], [], 0 if has_exited else _PARTIAL_LINE_SECONDS
        )
        if has_exited:  # its own children may hold the pipes open, and go on writing
            drain_until = min(drain_until, time.monotonic() + 1) if readable else 0
        for fd in readable:
            if data := os.read(fd, 1 << 16):
                relays[fd].feed(data)
            else:
                open_pipes.discard(fd)
        for relay in relays.values():
            relay.flush(0.0 if has_exited and not readable else _PARTIAL_LINE_SECONDS)
        if time.monotonic() > kill_at:
            child.kill()

    code = child.returncode
    report(b"exited %d" % code)
    if kill_at < math.inf and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # whatever the rank has left running, and this process
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], [argument[1:] for argument in sys.argv[2:]]))
