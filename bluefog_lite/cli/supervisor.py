"""Runs a job's processes, follows the ranks' events on stderr, and ends the job when one fails."""

import math
import os
import re
import selectors
import signal
import subprocess
import time
from typing import NamedTuple

from bluefog_lite.cli.processes import (
    STOP_SIGNALS,
    adopt_orphans,
    die_with_parent,
    end_children,
    write_all,
)
from bluefog_lite.cli.shim import KILL_AFTER_SECONDS, MARK
from bluefog_lite.cli.verdict import Verdict

_GRACE_SECONDS = 1.0  # for the ranks that are failing to finish their tracebacks
_PARTING_GRACE_SECONDS = 4.5


class EventFilter:
    """Takes the shims' marked lines out of a stream, however it is cut into pieces."""

    def __init__(self, token: str, verdict: Verdict) -> None:
        self._prefix = MARK + token.encode() + b" "
        self._event = re.compile(re.escape(self._prefix) + rb"(\d+) ([^\n]*)\n")
        self._verdict = verdict
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._event.sub(self._record, self._held + data)
        start = data.rfind(MARK[:1])
        tail = data[start:] if start >= 0 else b""
        is_unfinished = b"\n" not in tail and self._prefix.startswith(tail[: len(self._prefix)])
        self._held = tail if is_unfinished else b""
        return data[: len(data) - len(self._held)]

    def _record(self, match: re.Match[bytes]) -> bytes:
        self._verdict.record(int(match[1]), match[2].decode(errors="replace"))
        return b""


class Process(NamedTuple):
    """MPI's launcher, or the shim of one rank."""

    command: list[str]
    environment: dict[str, str]
    order: bytes | None = None  # for the stdin of one on another host


def supervise(processes: list[Process], token: str) -> int:
    """Runs the job, and returns its exit code when none of its processes is left."""
    adopt_orphans()
    interrupts: list[int] = []
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup
            signal.signal(number, lambda number, _: interrupts.append(number))
    children = [_start(process, has_stdin=process is processes[0]) for process in processes]
    verdict = Verdict(len(processes), is_one_host=not any(each.order for each in processes))
    pipes = selectors.DefaultSelector()
    for child in children:
        assert child.stderr is not None
        pipes.register(child.stderr, selectors.EVENT_READ, EventFilter(token, verdict))
    failed_at = stopped_at = math.inf
    culprit, summary = None, []
    while pipes.get_map():
        for pipe, _ in (readable := pipes.select(0.1)):
            if data := os.read(pipe.fd, 1 << 16):
                write_all(2, pipe.data.feed(data))
            else:
                pipes.unregister(pipe.fileobj)
        now, codes = time.monotonic(), [child.poll() for child in children]
        if stopped_at == math.inf:  # what happens to the ranks after that is our own doing
            if verdict.continues:  # a shim, or its ssh, may go without a word
                verdict.have_ended([rank for rank, code in enumerate(codes) if code is not None])
            culprit, summary = verdict.culprit(), verdict.summary()
            is_failing = any(codes) or (culprit and not verdict.have_all_left())
            is_failing = verdict.is_decided() if verdict.continues else is_failing
            failed_at = min(failed_at, now) if is_failing else math.inf
            grace = _PARTING_GRACE_SECONDS if verdict.is_someone_parting() else _GRACE_SECONDS
            grace = 0.1 if verdict.continues and not culprit else grace
            if interrupts or now > failed_at + grace:
                _signal(children, signal.SIGINT if signal.SIGINT in interrupts else signal.SIGTERM)
                _signal(children, signal.SIGCONT)  # or one that is frozen would not see that
                stopped_at = now
        elif now > stopped_at + KILL_AFTER_SECONDS + 1:
            _signal(children, signal.SIGKILL)
        if not readable and None not in codes:
            break
    code = next(filter(None, [child.wait() for child in children]), 0)
    if interrupts or culprit or code or summary:
        end_children()
    if interrupts:
        return 128 + interrupts[0]
    write_all(2, "".join(f"bfrun: {line}\n" for line in summary).encode())
    code = 0 if verdict.continues else code
    if culprit:
        code, story = culprit
        write_all(2, f"bfrun: {story}\n".encode())
    return code if code >= 0 else 128 - code


def _start(process: Process, has_stdin: bool) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        process.command,
        env=process.environment,
        stdin=subprocess.PIPE if process.order else None if has_stdin else subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,  # so that Ctrl-C reaches it once, from here
        preexec_fn=lambda: die_with_parent(signal.SIGTERM),
    )
    if child.stdin is not None and process.order:
        write_all(child.stdin.fileno(), process.order)
    return child


def _signal(children: list[subprocess.Popen[bytes]], number: int) -> None:
    for child in children:
        if child.poll() is None:
            os.killpg(child.pid, number)
