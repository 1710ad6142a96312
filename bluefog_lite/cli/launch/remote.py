"""Runs the shims of another host through one ssh login. This module has both of its ends.

The login runs this module as the *agent*, and `bfrun` sends it lines of JSON:

- ``[slot, {"folder": ..., "environment": ..., "command": ...}]`` starts a shim. The variables
  travel in this way so that none is visible in the list of processes.
- ``[slot, number]`` sends a signal to that shim and its rank.

The shims write to the agent's stdout and stderr, and the agent adds the event "ended CODE" when a
shim has exited.
"""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from bluefog_lite.cli.launch.children import NOT_FORWARDED, ProcessSpec
from bluefog_lite.cli.launch.shim import (
    EVENT_MARK,
    LAUNCHER_IS_GONE,
    OUTLIVES_LAUNCHER,
    end_with_parent,
    signal_group,
    write_all,
)
from bluefog_lite.cli.launch.ssh import Login

_LOGIN_FAILED = 255


def agent_command(token: str) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, token]


class Agent:
    """`bfrun`'s end of one agent. It passes the events of the agent's shims on to `record`."""

    def __init__(self, login: Login, record: Callable[[int, str], None]) -> None:
        self.login = login
        self.children: dict[int, RemoteChild] = {}  # The shims that have not ended, by slot.
        self._record = record

    def start(self, slot: int, spec: ProcessSpec) -> "RemoteChild":
        own = spec.environment
        forwarded = {k: v for k, v in own.items() if not NOT_FORWARDED.fullmatch(k)}
        forwarded |= {name: own[name] for name in ("PMI_RANK", "PMI_SIZE")}
        self.send(slot, {"folder": os.getcwd(), "environment": forwarded, "command": spec.command})
        self.children[slot] = RemoteChild(self, slot)
        return self.children[slot]

    def send(self, slot: int, request: dict[str, Any] | int) -> None:
        self.login.send(json.dumps([slot, request]).encode() + b"\n")

    def record(self, slot: int, event: str) -> None:
        if slot not in self.children:  # It was abandoned, and another may have its slot by now.
            return
        if not event.startswith("ended "):
            self._record(slot, event)
            return
        self.children.pop(slot).code = int(event.removeprefix("ended "))
        if not self.children:
            self.login.close()


class RemoteChild:
    """A shim on another host. It has the methods of a `Child`."""

    def __init__(self, agent: Agent, slot: int) -> None:
        self.code: int | None = None
        self._agent, self._slot = agent, slot

    def poll(self) -> int | None:
        if self.code is None and self._agent.login.poll() is not None:
            return _LOGIN_FAILED
        return self.code

    def signal_ranks(self, number: int) -> None:
        if self.poll() is None:
            self._agent.send(self._slot, number)

    forward = signal_ranks

    def kill_ranks(self) -> None:
        self.signal_ranks(signal.SIGKILL)

    def abandon(self) -> None:
        """Stop waiting for the shim. Its host may be gone, so later ranks get a new login."""
        if self.poll() is None:
            self.code = -signal.SIGKILL
            del self._agent.children[self._slot]
            self._agent.login.takes_ranks = False
            if not self._agent.children:
                self._agent.login.kill()


def _run_agent(token: str, stdin: BinaryIO) -> None:
    """Serve the requests on `stdin`, and return when it has ended and no shim is left.

    If `stdin` ends while shims run, `bfrun` is gone. The ranks are then stopped, unless the job can
    do without `bfrun`.
    """
    shims: dict[int, subprocess.Popen[bytes]] = {}
    outlives = False

    def report_end(slot: int, code: int) -> None:
        write_all(2, b"%s%s %d ended %d\n" % (EVENT_MARK, token.encode(), slot, code))

    while True:
        for slot in [slot for slot, shim in shims.items() if shim.poll() is not None]:
            report_end(slot, shims.pop(slot).returncode)
        if not select.select([stdin], [], [], 0.1)[0]:
            continue
        if not (line := stdin.readline()).endswith(b"\n"):
            break
        slot, request = json.loads(line)
        if isinstance(request, dict):
            outlives = bool(request["environment"].get(OUTLIVES_LAUNCHER))
            try:
                shims[slot] = _start_shim(request, outlives)
            except OSError as error:  # The host's other ranks go on.
                write_all(2, f"bfrun: cannot start a rank: {error}\n".encode())
                report_end(slot, 127)
        elif slot in shims:
            signal_group(shims[slot], request)
    if not outlives:
        for shim in shims.values():
            signal_group(shim, signal.SIGTERM)
            shim.send_signal(LAUNCHER_IS_GONE)
    for shim in shims.values():
        shim.wait()


def _start_shim(request: dict[str, Any], outlives: bool) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        request["command"],
        cwd=request["folder"],
        env=os.environ | request["environment"],
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=None if outlives else end_with_parent,
    )


if __name__ == "__main__":
    with open(0, "rb", buffering=0) as unbuffered:  # `select` would not see what a buffer holds.
        _run_agent(sys.argv[1], unbuffered)
