"""Ends a job in two steps: the ranks get a signal and some time, and then what is left is killed.

Each way of starting ranks needs its own way to pass the signal on, because a launcher or an ssh
client that is itself told to stop takes the ranks' time, or their output, with it.
"""

import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from bluefog_lite.cli.processes import STOP_SIGNALS, die_with_parent, write_all
from bluefog_lite.cli.shim import ASK_TO_STOP, KILL_AFTER_SECONDS, LAUNCHER_IS_GONE

DEFAULT_GRACE_PERIOD = 30.0
_ECHO_SECONDS = 0.5  # `timeout` and other wrappers deliver one signal twice
_TELL_AFTER_SECONDS = 2.0
_LAST_OUTPUT_SECONDS = 0.3
_CLEAN_UP_SECONDS = 3.0


class Process(NamedTuple):
    """MPI's launcher, or the shim of one rank, here or behind ssh."""

    command: list[str]
    environment: dict[str, str]
    kind: Literal["shim", "ssh", "mpich", "open mpi"] = "shim"
    order: bytes | None = None  # for the stdin of one on another host


class Child:
    """A `Process` that is running."""

    def __init__(self, process: Process, has_stdin: bool) -> None:
        self.kind = process.kind
        self.popen = subprocess.Popen(
            process.command,
            env=process.environment,
            stdin=subprocess.PIPE if process.order else None if has_stdin else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C reaches it once, from here
            preexec_fn=_end_with_bfrun,
        )
        self._tell(process.order or b"")

    def signal_ranks(self, number: int) -> None:
        if self.kind == "ssh":
            self._tell(b"%d\n" % number)
        elif self.kind == "open mpi":  # on SIGTERM or SIGINT, it would kill the ranks at once
            self.popen.send_signal(ASK_TO_STOP)
        elif self.kind == "mpich":  # not to its whole group, which has its ssh clients
            self.popen.send_signal(number)
        else:
            self.signal_group(number)
        if self.kind != "open mpi":
            self.signal_group(signal.SIGCONT)  # or one that is frozen would not see that

    def end(self) -> None:
        if self.kind == "ssh":
            self._tell(b"%d\n" % signal.SIGKILL)
        # Open MPI's launcher kills its ranks and removes its files. MPICH's helpers kill their
        # ranks when the launcher is gone, and an ssh client passes the order on before it goes.
        if self.kind == "open mpi":
            self.popen.send_signal(signal.SIGTERM)
        elif self.kind != "ssh":
            self.signal_group(signal.SIGKILL)

    def signal_group(self, number: int) -> None:
        if self.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, number)

    def _tell(self, line: bytes) -> None:
        if self.popen.stdin is not None:
            write_all(self.popen.stdin.fileno(), line)


def _end_with_bfrun() -> None:
    signal.signal(LAUNCHER_IS_GONE, signal.SIG_DFL)  # also under nohup
    die_with_parent(LAUNCHER_IS_GONE)


class Interrupts:
    """Records the signals that tell `bfrun` to stop."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.is_repeated = False
        self._first_at = math.inf
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup
                signal.signal(number, self._record)

    def _record(self, number: int, _: object) -> None:
        if self.first is None:
            self.first, self._first_at = number, time.monotonic()
        self.is_repeated |= time.monotonic() > self._first_at + _ECHO_SECONDS


class Stop:
    """Signals the ranks at once. Call `advance` often, until the children have ended."""

    def __init__(
        self, children: Sequence[Child], interrupts: Interrupts, grace_period: float | None
    ) -> None:
        """Without a `grace_period`, as after a failure, the ranks get only a few seconds."""
        self.is_killing = False
        self._children = children
        self._interrupts = interrupts
        self._grace_period = grace_period
        seconds = KILL_AFTER_SECONDS if grace_period is None else grace_period
        self._deadline = time.monotonic() + seconds
        self._tell_at = math.inf if grace_period is None else time.monotonic() + _TELL_AFTER_SECONDS
        number = signal.SIGINT if interrupts.first == signal.SIGINT else signal.SIGTERM
        for child in children:
            child.signal_ranks(number)

    def advance(self, running: Collection[int]) -> None:
        """`running` are the ranks that have not exited yet."""
        now = time.monotonic()
        if self.is_killing:
            for child in self._children if now > self._deadline else ():
                child.signal_group(signal.SIGKILL)
        elif now > self._deadline or self._interrupts.is_repeated:
            if running and self._grace_period is not None:
                write_all(2, f"bfrun: killing the ranks {sorted(running)}\n".encode())
            self.is_killing, self._deadline = True, now + _CLEAN_UP_SECONDS
            for child in self._children:
                child.end()
        elif not running:
            self._deadline = min(self._deadline, now + _LAST_OUTPUT_SECONDS)
        elif now > self._tell_at:
            self._tell_at = math.inf
            waiting = f"waiting up to {self._grace_period:g} s for the ranks {sorted(running)}"
            write_all(2, f"bfrun: {waiting}; a second signal kills them\n".encode())
