"""Starts bfrun's own children, which are shims or an mpiexec, and signals their ranks."""

import os
import re
import signal
import subprocess
from typing import Literal, NamedTuple

from bluefog_lite.cli.launch.shim import ASK_TO_STOP, end_with_parent, signal_group

# These variables describe the starting host or its login, so other hosts keep their own values.
NOT_FORWARDED = re.compile(
    r"HOSTNAME|PWD|OLDPWD|SHLVL|_|DISPLAY|TERM|SSH_.*|XDG_.*|OMPI_.*|PMIX?_.*"
)


class ProcessSpec(NamedTuple):
    """A process for `bfrun` to start: the shim of one rank, or mpiexec for all.

    The kind of an mpiexec is "open mpi", or "mpich" for MPICH and its relatives, such as Intel MPI.
    """

    command: list[str]
    environment: dict[str, str]
    kind: Literal["shim", "mpich", "open mpi"] = "shim"
    host: str | None = None  # The host of a shim, unless it is this one.


class Child:
    """A running child process of `bfrun`, whose stderr is a pipe to `bfrun`.

    Each kind of child needs its own way to pass a signal on. If mpiexec simply got SIGTERM, it
    could kill the ranks before they save their work, or lose their last output.
    """

    def __init__(self, spec: ProcessSpec, inherits_stdin: bool) -> None:
        self.kind = spec.kind
        self.popen = subprocess.Popen(
            spec.command,
            env=spec.environment,
            stdin=None if inherits_stdin else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must reach the child only once, through `bfrun`.
            preexec_fn=end_with_parent,
        )
        assert self.popen.stderr is not None
        self.stderr = self.popen.stderr

    def poll(self) -> int | None:
        return self.popen.poll()

    def read(self) -> bytes | None:
        """Return the next output on stderr, or None at its end. This blocks if there is none."""
        return os.read(self.stderr.fileno(), 1 << 16) or None

    def forward(self, number: int) -> None:
        """Pass on a signal that does not stop the job."""
        if self.kind == "open mpi":
            self.popen.send_signal(number)
        else:
            self.signal_ranks(number)

    def signal_ranks(self, number: int) -> None:
        """Ask this child's ranks to stop, with the signal `number` if the launcher allows it."""
        if self.kind == "open mpi":  # On SIGTERM or SIGINT, it would kill the ranks at once.
            self.popen.send_signal(ASK_TO_STOP)
        elif self.kind == "mpich":  # Its process group holds its ssh clients, which must stay.
            self.popen.send_signal(number)
            signal_group(self.popen, signal.SIGCONT)
        else:
            signal_group(self.popen, number)

    def kill_ranks(self) -> None:
        """Kill this child's ranks, in a way that lets the launcher clean up."""
        if self.kind == "open mpi":  # It then kills its ranks and removes its files.
            self.popen.send_signal(signal.SIGTERM)
        else:  # MPICH's helper processes kill their ranks when mpiexec is gone.
            signal_group(self.popen, signal.SIGKILL)

    def abandon(self) -> None:
        """Kill the child, which has had its time to clean up."""
        signal_group(self.popen, signal.SIGKILL)
