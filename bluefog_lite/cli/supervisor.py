"""Runs a job's processes, follows the ranks' events on stderr, and ends the job when one fails."""

import math
import os
import re
import selectors
import time

from bluefog_lite.cli.processes import adopt_orphans, end_children, write_all
from bluefog_lite.cli.shim import MARK
from bluefog_lite.cli.stopping import Child, Interrupts, Process, Stop
from bluefog_lite.cli.verdict import Verdict

_TRACEBACK_SECONDS = 1.0  # for the ranks that are failing to finish their tracebacks
_PARTING_SECONDS = 4.5


class EventFilter:
    """Takes the shims' marked lines out of a stream, however it is cut into pieces."""

    def __init__(self, token: str, verdict: Verdict) -> None:
        self.started: set[int] = set()
        self.exited: set[int] = set()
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
        rank, event = int(match[1]), match[2].decode(errors="replace")
        if event == "started":
            self.started.add(rank)
            return b""
        if event.startswith("exited "):
            self.exited.add(rank)
        self._verdict.record(rank, event)
        return b""


def supervise(processes: list[Process], token: str, size: int, grace_period: float) -> int:
    """Runs a job of `size` ranks, and returns its exit code when none of its processes is left."""
    adopt_orphans()
    interrupts = Interrupts()
    children = [Child(process, has_stdin=process is processes[0]) for process in processes]
    verdict = Verdict(len(processes), is_one_host=not any(each.order for each in processes))
    filters = [EventFilter(token, verdict) for _ in children]
    pipes = selectors.DefaultSelector()
    for child, events in zip(children, filters, strict=True):
        assert child.popen.stderr is not None
        pipes.register(child.popen.stderr, selectors.EVENT_READ, events)
    failed_at, stop = math.inf, None
    culprit, summary = None, []
    while True:
        for pipe, _ in (readable := pipes.select(0.1 if pipes.get_map() else 0.005)):
            if not (data := os.read(pipe.fd, 1 << 16)):
                pipes.unregister(pipe.fileobj)
            elif not (stop and stop.is_killing):  # launchers complain of being killed
                write_all(2, pipe.data.feed(data))
        now, codes = time.monotonic(), [child.popen.poll() for child in children]
        if stop is None:  # what happens to the ranks after that is our own doing
            if verdict.continues:  # a shim, or its ssh, may go without a word
                verdict.have_ended([rank for rank, code in enumerate(codes) if code is not None])
            culprit, summary = verdict.culprit(), verdict.summary()
            is_failing = any(codes) or (culprit and not verdict.have_all_left())
            is_failing = verdict.is_decided() if verdict.continues else is_failing
            failed_at = min(failed_at, now) if is_failing else math.inf
            delay = _PARTING_SECONDS if verdict.is_someone_parting() else _TRACEBACK_SECONDS
            delay = 0.1 if verdict.continues and not culprit else delay
            if interrupts.first or now > failed_at + delay:
                # Until all ranks have started there is no work to save, and one may miss a signal.
                has_begun = sum(len(events.started) for events in filters) >= size
                is_patient = interrupts.first and has_begun
                stop = Stop(children, interrupts, grace_period if is_patient else None)
        else:
            alive = [each for each, code in zip(filters, codes, strict=True) if code is None]
            stop.advance([rank for events in alive for rank in events.started - events.exited])
        if not readable and None not in codes:
            break
    code = next(filter(None, codes), 0)
    if interrupts.first or culprit or code or summary:
        end_children()
    if interrupts.first:
        return 128 + interrupts.first
    write_all(2, "".join(f"bfrun: {line}\n" for line in summary).encode())
    code = 0 if verdict.continues else code
    if culprit:
        code, story = culprit
        write_all(2, f"bfrun: {story}\n".encode())
    return code if code >= 0 else 128 - code
