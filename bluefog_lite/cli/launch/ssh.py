"""Logs in to the other hosts of a job: once to each, and only to a few at a time.

A *login* is one ssh connection. It first checks that its host can run ranks, because MPI's own
errors do not say what to do. It then either runs the agent of `remote.py`, which starts all of the
host's ranks, or stays open so that the ssh of mpiexec can use its connection.
"""

import contextlib
import math
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from tempfile import TemporaryDirectory

from bluefog_lite.cli.launch import ssh_options
from bluefog_lite.cli.launch.shim import end_with_parent, signal_group, write_all

_LOGIN_SECONDS = 2 * ssh_options.CONNECT_SECONDS
_LOGINS_AT_ONCE = 8  # sshd refuses more than ten logins in progress, and so does a jump host's.
_READY = "bfrun-has-logged-in"
_NO_PYTHON, _NO_FOLDER = 91, 92


class Login:
    """One ssh connection to a host. `Logins` decides when it starts."""

    def __init__(self, host: str, command: list[str]) -> None:
        self.host, self.command = host, command
        self.popen: subprocess.Popen[bytes] | None = None  # None before the start.
        self.is_ready = False  # Whether it has succeeded, and the host has passed the checks.
        self.takes_ranks = True  # Whether `Logins.to` may still return it.
        self.deadline = math.inf
        self.early_output = b""  # What ssh wrote to stderr before the login was ready.
        self._unsent, self._is_closed = b"", False

    def start(self, has_output: bool) -> None:
        self.popen = subprocess.Popen(
            self.command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=None if has_output else subprocess.DEVNULL,  # ssh makes it non-blocking.
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must reach the ranks only through `bfrun`.
            preexec_fn=end_with_parent,
        )
        assert self.popen.stdin is not None and self.popen.stderr is not None
        self._stdin, self.stderr = self.popen.stdin, self.popen.stderr
        os.set_blocking(self._stdin.fileno(), False)  # A host that is gone must not block `bfrun`.
        self.deadline = time.monotonic() + _LOGIN_SECONDS

    def poll(self) -> int | None:
        """Return the exit code of ssh, or None if it has not ended."""
        if self.popen is None:
            return 0 if self._is_closed else None
        return self.popen.poll()

    def is_in_progress(self) -> bool:
        return self.popen is not None and not self.is_ready and self.poll() is None

    def read(self) -> bytes | None:
        """Return the next output on stderr, or None at its end. This blocks if there is none."""
        data = os.read(self.stderr.fileno(), 1 << 16)
        if self.is_ready or not data:
            return data or None
        self.early_output, mark, rest = (self.early_output + data).partition(f"{_READY}\n".encode())
        self.is_ready = bool(mark)
        return rest

    def send(self, request: bytes) -> None:
        self._unsent += request
        self.flush()

    def flush(self) -> None:
        """Write as much of the requests as ssh takes. After the last one, close its stdin."""
        if self.popen is None or self._stdin.closed:
            return
        try:
            while self._unsent:
                self._unsent = self._unsent[os.write(self._stdin.fileno(), self._unsent) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = b""
        if self._is_closed:
            self._stdin.close()

    def close(self) -> None:
        """Send no more requests, which makes the program on the host end."""
        self._is_closed, self.takes_ranks = True, False
        self.flush()

    def kill(self) -> None:
        self.close()
        if self.popen is not None:
            signal_group(self.popen, signal.SIGKILL)


class Logins:
    """The logins to the other `hosts` of one job, with the user's `arguments` for ssh.

    Each runs `program` on its host. If that is None, it only stays open.
    """

    def __init__(
        self, hosts: Sequence[str], arguments: Sequence[str], program: list[str] | None
    ) -> None:
        self.hosts = hosts
        self._logins: list[Login] = []
        self._arguments, self._program = tuple(arguments), program
        self._sharing: list[str] = []

    def to(self, host: str) -> Login:
        """Return the open login to a host. If there is none, a new one waits for its turn."""
        for login in self._logins:
            if login.host == host and login.takes_ranks and login.poll() is None:
                return login
        self._logins.append(Login(host, self.command(host)))
        return self._logins[-1]

    def command(self, host: str) -> list[str]:
        script = f"test -x {shlex.quote(sys.executable)} || exit {_NO_PYTHON}; "
        script += f"test -d {shlex.quote(os.getcwd())} || exit {_NO_FOLDER}; "
        script += f"echo {_READY} >&2; exec {shlex.join(self._program or ['cat'])}"
        options = ["-oBatchMode=yes", *ssh_options.missing(self._arguments, host), *self._sharing]
        return ["ssh", "-x", *self._arguments, *options, host, shlex.join(["sh", "-c", script])]

    def share(self, cleanup: contextlib.ExitStack) -> list[str]:
        """Return the options with which another ssh uses these logins, or else keeps its own alive.

        Call this before the logins start. Where the user has set up sharing, that is used instead.
        """
        missing = [ssh_options.missing(self._arguments, host) for host in self.hosts]
        options = [option for option in missing[0] if all(option in each for each in missing)]
        is_set_up = any(ssh_options.has_control_path(self._arguments, host) for host in self.hosts)
        if is_set_up or not os.access("/tmp", os.W_OK):  # TMPDIR may be too long for a socket.
            return options
        folder = cleanup.enter_context(TemporaryDirectory(prefix="bfrun-", dir="/tmp"))
        path = f"-oControlPath={folder}/%C"
        self._sharing = ["-oControlMaster=auto", "-oControlPersist=no", path]
        return [*options, path]

    def advance(self) -> None:
        """Start the logins whose turn has come, and give up overdue ones. Call this often."""
        in_progress = [login for login in self._logins if login.is_in_progress()]
        waiting = [login for login in self._logins if login.popen is None and login.poll() is None]
        for login in waiting[: _LOGINS_AT_ONCE - len(in_progress)]:
            login.start(has_output=self._program is not None)
        for login in in_progress:
            if time.monotonic() > login.deadline:
                login.kill()
        for login in self._logins:
            login.flush()

    def check(self, is_certain: bool) -> None:
        """Log in to all hosts. Raise a ValueError with the remedy if one cannot run ranks.

        Unless it `is_certain` that the job uses ssh, some problems get only a warning: a
        configuration file of MPI's may name another way in, and MPI can start in another folder.
        """
        if self.hosts and not shutil.which("ssh"):
            problems = [(f"{self.hosts[0]} cannot be reached: install an ssh client", False)]
        else:
            logins = list(map(self.to, self.hosts))
            self._wait_for(logins)
            problems = [self.problem_of(login) for login in logins if not login.is_ready]
        for text, is_fatal in problems:
            if is_fatal or is_certain:
                raise ValueError(text)
            print(f"bfrun: {text}", file=sys.stderr, flush=True)

    def problem_of(self, login: Login) -> tuple[str, bool]:
        """Return why a login has failed, and whether that is fatal even with MPI."""
        host, code = login.host, login.poll()
        by_hand = shlex.join(["ssh", *self._arguments, host])
        said = login.early_output.decode(errors="replace").strip().rpartition("\n")[2].strip()
        if code == -signal.SIGKILL:
            return f"{host} has not answered ssh in {_LOGIN_SECONDS} s", False
        if code == _NO_PYTHON:
            remedy = "Install the environment at the same path."
            return f"{host} has no {sys.executable}. {remedy}", True
        if code == _NO_FOLDER:
            return f"{host} has no folder {os.getcwd()}. Copy the project to the same path.", False
        if "Host key verification failed" in said:
            remedy = f"Run `{by_hand}` to check it."
            return f"the key of {host} is unknown or has changed. {remedy}", True
        if "Permission denied" in said:
            copy = by_hand.replace("ssh", "ssh-copy-id", 1)
            return f"{host} does not let you in without a password. Run `{copy}`.", True
        return f"{host} cannot be reached ({said}). Check that `{by_hand}` works.", False

    def close(self) -> None:
        for login in self._logins:
            login.kill()
            if login.popen is not None:
                login.popen.wait()

    def _wait_for(self, logins: list[Login]) -> None:
        """Return when each of these logins is ready or has failed."""
        pending = set(logins)
        while pending:
            self.advance()
            for login in [login for login in pending if login.popen is not None]:
                has_ended = login.poll() is not None
                while not login.is_ready and _is_readable(login.stderr.fileno()):
                    if (output := login.read()) is None:
                        break
                    write_all(2, output)
                if login.is_ready or has_ended:
                    pending.remove(login)
            time.sleep(0.005)


def _is_readable(fd: int) -> bool:
    poller = select.poll()  # Unlike `select`, it works with the descriptors of hundreds of hosts.
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))
