"""The shim: a small process that is the parent of one rank, and tells `bfrun` what happens to it.

MPI launchers do not say which rank died, and report success when a rank calls `os._exit(0)`. So the
rank writes events, such as "leaving", to a pipe. The shim forwards them and the rank's exit code to
`bfrun`, as marked lines on stderr. `job_status` lists the events. The shim also forwards the rank's
output in whole lines, so that the lines of different ranks do not mix.

If the rank fails, the shim stays alive for a while and leaves it to `bfrun` to end the job. An
mpiexec that saw the shim exit would kill the other ranks while they are still saving their work.
The shim and its rank share a process group, so both get the signal that stops a job.

Every rank waits for this module to load, so it imports very little.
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

from bluefog_lite.runtime.supervision import mpi_segments, remove_files

EVENT_MARK = b"\x1ebfrun "  # Begins each event on stderr.
KILL_AFTER_SECONDS = 3.0  # From SIGTERM to SIGKILL, for a rank that has no grace period.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LAUNCHER_IS_GONE = signal.SIGHUP  # After this signal, the rank gets no grace period.
ASK_TO_STOP = signal.SIGURG  # Open MPI forwards this harmless signal. The shim makes it SIGTERM.
OUTLIVES_LAUNCHER = "BLUEFOG_OUTLIVES_LAUNCHER"  # Set if the job can do without `bfrun`'s host.
_PARTIAL_LINE_SECONDS = 0.1
_BLOCKED_OUTPUT_SECONDS = 5.0
_MAX_LINGER_SECONDS = 8.0
_PR_SET_PDEATHSIG = 1  # Has the kernel send a signal to a process when its parent dies.


def shim_command(token: str, tag_output: bool, grace_period: float, rank: list[str]) -> list[str]:
    """Return the command line of a shim that runs the command `rank`.

    `token` is a random text that tells this job's events from any other output. With `tag_output`,
    each line of output begins with the number of its rank.
    """
    # The "+" keeps mpiexec from splitting the command at ":", and from dropping empty arguments.
    escaped = ["+" + word for word in rank]
    output = "tagged" if tag_output else "plain"
    return [sys.executable, "-P", "-m", __name__, token, output, str(grace_period), *escaped]


class _LineBuffer:
    """Passes a stream on to `write` in whole lines, with `tag` at the start of each line."""

    def __init__(self, write: Callable[[bytes], None], tag: bytes = b"") -> None:
        self._write = write
        self._tag = tag
        self._is_mid_line = False
        self._partial = b""
        self._partial_since = 0.0

    def feed(self, data: bytes) -> None:
        """Write the lines that `data` completes, and keep the rest."""
        lines, newline, rest = (self._partial + data).rpartition(b"\n")
        if newline:
            self._write_tagged(lines + newline)
        if newline or not self._partial:
            self._partial_since = time.monotonic()
        self._partial = rest

    def flush(self, min_age: float) -> None:
        """Write an unfinished line, such as a progress bar, if it has waited `min_age` seconds."""
        if self._partial and time.monotonic() >= self._partial_since + min_age:
            self._write_tagged(self._partial)
            self._partial = b""

    def _write_tagged(self, data: bytes) -> None:
        tagged = data[:-1].replace(b"\n", b"\n" + self._tag) + data[-1:]
        self._write(tagged if self._is_mid_line else self._tag + tagged)
        self._is_mid_line = not data.endswith(b"\n")


class _Shim:
    """Runs one rank as a child process, and forwards the rank's output and events."""

    def __init__(self, token: str, tag_output: bool, grace_period: float) -> None:
        self._token = token
        self._grace_period = grace_period
        self._rank = _int_from_environment("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMI_ID")
        self._tag = b"[%d] " % self._rank if tag_output else b""
        self._state = b""  # The rank's last event. It is empty until the rank calls `bf.init`.
        self._kill_at = math.inf
        self._mpi_segments: set[str] = set()
        self._blocked: set[int] = set()  # The descriptors whose reader has stopped reading.
        self._buffers: dict[int, _LineBuffer] = {}  # By the file descriptor of the pipe.

    def run(self, command: list[str]) -> None:
        """Run the rank to its end. The rank's exit code is sent as an event, and not returned."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_stop_signal)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # These are meant for the rank.
            signal.signal(number, lambda *_: None)
        if "OMPI_COMM_WORLD_RANK" in os.environ:
            signal.signal(ASK_TO_STOP, self._on_request_to_stop)
        self._send_events(b"started")
        try:
            code = self._forward_until_exit(self._start_rank(command))
        except OSError as error:
            write_all(2, f"bfrun: cannot run {command[0]}: {error.strerror}\n".encode())
            code = 127
        self._send_events(b"exited %d" % code)
        if self._state == b"initializing":  # A rank that gets further removes these files itself.
            remove_files(self._mpi_segments)
        has_failed = self._state != b"left" and (code or self._state)
        if has_failed or (code and self._is_stopping()):
            # If this process exited, mpiexec would kill the other ranks at once.
            deadline = time.monotonic() + _MAX_LINGER_SECONDS
            while time.monotonic() < (self._kill_at if self._is_stopping() else deadline):
                time.sleep(0.02)
        if self._is_stopping():
            _kill_rest_of_group()

    def _is_stopping(self) -> bool:
        return self._kill_at < math.inf

    def _on_stop_signal(self, number: int, _: object) -> None:
        """Set a time to kill the rank. `bfrun` does so sooner, unless it cannot reach this host."""
        seconds = KILL_AFTER_SECONDS + (0 if number == LAUNCHER_IS_GONE else self._grace_period)
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _on_request_to_stop(self, *_: object) -> None:
        if not self._is_stopping():
            os.killpg(0, signal.SIGTERM)

    def _write(self, fd: int, data: bytes) -> None:
        """Pass output on. If `bfrun`'s host may be gone, drop it sooner than block the rank."""
        if not os.environ.get(OUTLIVES_LAUNCHER):
            write_all(fd, data)
            return
        for start in range(0, len(data), select.PIPE_BUF):
            seconds = 0 if fd in self._blocked else _BLOCKED_OUTPUT_SECONDS
            if not select.select([], [fd], [], seconds)[1]:
                self._blocked.add(fd)
                return
            self._blocked.discard(fd)
            write_all(fd, data[start : start + select.PIPE_BUF])

    def _send_events(self, events: bytes) -> None:
        """Send each line of `events` to `bfrun`, and keep track of the rank's state."""
        for event in events.splitlines():
            self._write(2, b"%s%s %d %s\n" % (EVENT_MARK, self._token.encode(), self._rank, event))
            if (kind := event.partition(b" ")[0]) not in (
                b"started",
                b"raised",
                b"exited",
                b"may_retry",
            ):
                self._state = kind

    def _start_rank(self, command: list[str]) -> subprocess.Popen[bytes]:
        """Start the rank, with one pipe each for its stdout, its stderr and its events."""
        (out, child_out), (err, child_err), (events, child_events) = (os.pipe() for _ in range(3))
        self._buffers = {
            out: _LineBuffer(lambda data: self._write(1, data), self._tag),
            err: _LineBuffer(lambda data: self._write(2, data), self._tag),
            events: _LineBuffer(self._send_events),
        }
        local_size = _int_from_environment("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1
        os.environ.update(  # These are torchrun's variables, which training libraries read.
            RANK=str(self._rank),
            WORLD_SIZE=str(_int_from_environment("PMI_SIZE", "OMPI_COMM_WORLD_SIZE") or 1),
            LOCAL_RANK=str(_int_from_environment("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK")),
            LOCAL_WORLD_SIZE=str(local_size),
        )
        if replica_size := _int_from_environment("BLUEFOG_REPLICA_SIZE"):
            os.environ.update(RANK=str(self._rank % replica_size), WORLD_SIZE=str(replica_size))
            for name in ("PMI_RANK", "PMI_SIZE"):  # Accelerate would count all ranks by these.
                os.environ.pop(name, None)
        os.set_inheritable(child_events, True)
        os.environ["BLUEFOG_EVENT_PIPE"] = f"{child_events}:{os.fstat(child_events).st_ino}"
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // local_size)))
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        child = subprocess.Popen(
            command,
            stdout=child_out,
            stderr=child_err,
            close_fds=False,  # MPI reaches its launcher through an inherited descriptor.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        for fd in (child_out, child_err, child_events):
            os.close(fd)
        if self._is_stopping():  # The signal came before the rank existed.
            child.terminate()
        return child

    def _forward_until_exit(self, child: subprocess.Popen[bytes]) -> int:
        """Forward the pipes until the rank has exited and they are empty. Return the exit code."""
        pipes, drain_until = set(self._buffers), math.inf
        while time.monotonic() < drain_until:
            has_exited = child.poll() is not None
            if child.returncode == -signal.SIGTERM and pipes and self._is_stopping():
                # The child may be a shell script, whose own child is the rank and is still saving.
                has_exited = time.monotonic() > self._kill_at
            readable = select.select(pipes, [], [], 0 if has_exited else _PARTIAL_LINE_SECONDS)[0]
            if has_exited:  # The rank's children may keep writing, so read for at most a second.
                drain_until = min(drain_until, time.monotonic() + 1) if readable else 0
            for fd in readable:
                if data := os.read(fd, 1 << 16):
                    self._buffers[fd].feed(data)
                else:
                    pipes.discard(fd)
            for buffer in self._buffers.values():
                buffer.flush(_PARTIAL_LINE_SECONDS if drain_until else 0.0)
            if self._state == b"initializing":
                self._mpi_segments |= mpi_segments(child.pid)
            if time.monotonic() > self._kill_at:
                child.kill()
        return child.returncode


def _int_from_environment(*names: str) -> int:
    """Return the value of the first of these variables that is set, or 0 if none is."""
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def _kill_rest_of_group() -> None:
    """Kill what the rank has left running in the process group that this process leads, if any."""
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            if name.isdecimal() and int(name) != os.getpid() == os.getpgid(int(name)):
                os.kill(int(name), signal.SIGKILL)


def usable_cores() -> int:
    """Return the number of cores that this process may use, given its affinity and CPU quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def prctl(option: int, value: int) -> None:
    """Call Linux's prctl(2). On other systems, do nothing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def end_with_parent() -> None:
    """Make a child that was just forked get `LAUNCHER_IS_GONE` when its parent dies."""
    signal.signal(LAUNCHER_IS_GONE, signal.SIG_DFL)  # Under nohup, it would be ignored.
    prctl(_PR_SET_PDEATHSIG, LAUNCHER_IS_GONE)


def signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    """Send a signal to the process group that a child leads, unless the child has exited."""
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, number)
            os.killpg(child.pid, signal.SIGCONT)  # A suspended process would not see the signal.


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data`, even if `fd` is non-blocking. Give up quietly if the reader is gone."""
    with contextlib.suppress(BrokenPipeError):
        while data:
            select.select([], [fd], [])
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(fd, data) :]


if __name__ == "__main__":
    shim = _Shim(sys.argv[1], sys.argv[2] == "tagged", float(sys.argv[3]))
    shim.run([word[1:] for word in sys.argv[4:]])
