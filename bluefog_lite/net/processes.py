"""Starts a gateway or a hub as a process of its own. This module has both sides of that.

The two sides share a *channel*, which is a Unix socket that keeps the boundaries between messages.
The settings come through it, so that no key is on a command line or in the environment.
"""

import asyncio
import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from bluefog_lite.net.records import Message

_LONGEST_SETTINGS = 1 << 16
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from {} import main; main()"

_tasks: set[asyncio.Task[Any]] = set()  # The event loop holds tasks only weakly.


def channel_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def start(
    module: str, settings: Message, descriptors: dict[str, int]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run a module's `main`, and return its process and the channel to it.

    The process inherits the descriptors, and finds their numbers among its settings.
    """
    own, theirs = channel_pair()
    own.send(json.dumps(settings | descriptors).encode())
    root = Path(__file__).parents[2]  # -S saves time, but leaves the installed packages out.
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-S", "-P", "-c", _PROGRAM.format(module), root],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            pass_fds=list(descriptors.values()),
            start_new_session=True,  # It must outlast its parent, to tell the peers of its death.
        )
    return process, own


def run(program: Callable[[socket.socket, Message], Coroutine[Any, Any, None]]) -> None:
    """Be the process that `start` has started, and call `program(channel, settings)`."""
    # A scheduler signals every process of a job, and the ranks may still save a checkpoint then.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # A launcher would wait for its pipe to end.
    allow_many_files()
    channel = socket.socket(fileno=sys.stdin.fileno())
    settings = json.loads(channel.recv(_LONGEST_SETTINGS))
    channel.setblocking(False)
    asyncio.new_event_loop().run_until_complete(program(channel, settings))
    os._exit(0)  # Nothing is gained by cancelling the remaining tasks one by one.


def allow_many_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def in_background(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Start a task. A failed connection ends it quietly, and the loop reports any other error."""

    def on_done(task: asyncio.Task[Any]) -> None:
        _tasks.remove(task)
        if not task.cancelled() and not isinstance(error := task.exception(), OSError | None):
            task.get_loop().call_exception_handler({"message": "a task failed", "exception": error})

    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(on_done)
    return task


async def readable(sock: socket.socket) -> None:
    """Wait until a socket has data, or has been closed by the other end."""
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(number := sock.fileno(), event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(number)
