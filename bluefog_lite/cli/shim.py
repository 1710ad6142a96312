"""Stands between the launcher and one rank, as the rank's parent.

MPI launchers do not say which rank died, and report success when one calls `os._exit(0)`. So the
shim sends the rank's events and its exit code to `bfrun`, as marked lines on stderr, and leaves it
to `bfrun` to end the job. It also passes output on in whole lines, so that ranks do not write into
each other's.

The shim and its rank share a process group, so both get the signal that stops a job. The shim then
stays until `bfrun` ends it, unless the rank has ended well: a launcher that saw it go would kill
the ranks that are still saving their work.
"""

import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from bluefog_lite.cli.processes import (
    STOP_SIGNALS,
    die_with_parent,
    end_others_in_group,
    usable_cores,
    write_all,
)
from bluefog_lite.runtime.supervision import mpi_segments, remove_files

MARK = b"\x1ebfrun "
KILL_AFTER_SECONDS = 3.0
LAUNCHER_IS_GONE = signal.SIGHUP  # the rank gets no grace period then
ASK_TO_STOP = signal.SIGURG  # Open MPI passes it on, and it is harmless. The shim makes it SIGTERM.
_PARTIAL_LINE_SECONDS = 0.1
_LONGEST_LINGER_SECONDS = 8.0


def shim_command(
    token: str, tags_output: bool, grace_period: float, command: list[str]
) -> list[str]:
    # The "+" keeps mpiexec from splitting the command at ":", and from dropping "".
    return [
        sys.executable,
        "-P",
        "-m",
        __name__,
        token,
        "tagged" if tags_output else "plain",
        str(grace_period),
        *("+" + word for word in command),
    ]


class _Relay:
    """Holds back the start of a line for a moment, in case the rest follows."""

    def __init__(self, write: Callable[[bytes], None], tag: bytes = b"") -> None:
        self._write = write
        self._tag = tag
        self._is_mid_line = False
        self._held = b""
        self._held_since = 0.0

    def feed(self, data: bytes) -> None:
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        if newline:
            self._emit(lines + newline)
        if newline or not self._held:
            self._held_since = time.monotonic()
        self._held = rest

    def flush(self, patience: float) -> None:
        if self._held and time.monotonic() >= self._held_since + patience:
            self._emit(self._held)
            self._held = b""

    def _emit(self, data: bytes) -> None:
        tagged = data[:-1].replace(b"\n", b"\n" + self._tag) + data[-1:]
        self._write(tagged if self._is_mid_line else self._tag + tagged)
        self._is_mid_line = not data.endswith(b"\n")


def _variable(*names: str) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


class _Shim:
    def __init__(self, token: str, tags_output: bool, grace_period: float) -> None:
        self._token = token
        self._grace_period = grace_period
        self._rank = _variable("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMI_ID")
        self._tag = b"[%d] " % self._rank if tags_output else b""
        self._stage = b""
        self._kill_at = math.inf
        self._segments: set[str] = set()
        self._relays: dict[int, _Relay] = {}

    def run(self, command: list[str]) -> int:
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_stop_signal)
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        if "OMPI_COMM_WORLD_RANK" in os.environ:
            signal.signal(ASK_TO_STOP, self._on_request_to_stop)
        self._report(b"started")
        try:
            code = self._follow(self._start(command))
        except OSError as error:
            write_all(2, f"bfrun: cannot run {command[0]}: {error.strerror}\n".encode())
            code = 127
        stage = self._stage
        self._report(b"exited %d" % code)
        remove_files(self._segments if stage == b"joining" else ())
        if (stage != b"left" and (code or stage)) or (code and self._is_stopping()):
            # Were this process to end, the launcher would kill the other ranks in mid-word.
            deadline = time.monotonic() + _LONGEST_LINGER_SECONDS
            while time.monotonic() < (self._kill_at if self._is_stopping() else deadline):
                time.sleep(0.02)
        if self._is_stopping():
            end_others_in_group()  # whatever the rank has left running
        return 0

    def _is_stopping(self) -> bool:
        return self._kill_at < math.inf

    def _on_stop_signal(self, number: int, _: object) -> None:
        """`bfrun` keeps the time. This later deadline is for when it cannot reach this host."""
        seconds = KILL_AFTER_SECONDS + (0 if number == LAUNCHER_IS_GONE else self._grace_period)
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _on_request_to_stop(self, *_: object) -> None:
        if not self._is_stopping():
            os.killpg(0, signal.SIGTERM)

    def _report(self, events: bytes) -> None:
        for event in events.splitlines():
            write_all(2, b"%s%s %d %s\n" % (MARK, self._token.encode(), self._rank, event))
            word = event.partition(b" ")[0]
            self._stage = self._stage if word in (b"started", b"raised", b"exited") else word

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        (out, child_out), (err, child_err), (events, child_events) = (os.pipe() for _ in range(3))
        self._relays = {
            out: _Relay(lambda data: write_all(1, data), self._tag),
            err: _Relay(lambda data: write_all(2, data), self._tag),
            events: _Relay(self._report),
        }
        local_size = _variable("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1
        os.set_inheritable(child_events, True)
        os.environ["BLUEFOG_EVENT_PIPE"] = f"{child_events}:{os.fstat(child_events).st_ino}"
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // local_size)))
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        child = subprocess.Popen(
            command,
            stdout=child_out,
            stderr=child_err,
            close_fds=False,  # MPI reaches its launcher by an inherited descriptor
            preexec_fn=lambda: die_with_parent(signal.SIGKILL),
        )
        for fd in (child_out, child_err, child_events):
            os.close(fd)
        if self._is_stopping():  # the signal came before the rank was there to get it
            child.terminate()
        return child

    def _follow(self, child: subprocess.Popen[bytes]) -> int:
        pipes, drain_until = set(self._relays), math.inf
        while time.monotonic() < drain_until:
            has_exited = child.poll() is not None
            if child.returncode == -signal.SIGTERM and pipes and self._is_stopping():
                # It may be a shell script, whose own child is the rank and is still saving.
                has_exited = time.monotonic() > self._kill_at
            readable = select.select(pipes, [], [], 0 if has_exited else _PARTIAL_LINE_SECONDS)[0]
            if has_exited:  # its own children may hold the pipes open, and go on writing
                drain_until = min(drain_until, time.monotonic() + 1) if readable else 0
            for fd in readable:
                if data := os.read(fd, 1 << 16):
                    self._relays[fd].feed(data)
                else:
                    pipes.discard(fd)
            for relay in self._relays.values():
                relay.flush(_PARTIAL_LINE_SECONDS if drain_until else 0.0)
            if self._stage == b"joining":  # the rank removes them itself, if it gets that far
                self._segments |= mpi_segments(child.pid)
            if time.monotonic() > self._kill_at:
                child.kill()
        return child.returncode


if __name__ == "__main__":
    shim = _Shim(sys.argv[1], sys.argv[2] == "tagged", float(sys.argv[3]))
    sys.exit(shim.run([word[1:] for word in sys.argv[4:]]))
