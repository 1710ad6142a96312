"""Runs the launcher, follows the ranks' events on its stderr, and ends the job when one fails."""

import math
import os
import re
import select
import signal
import subprocess
import time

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


def supervise(command: list[str], environment: dict[str, str], token: str) -> int:
    """Runs the job, and returns its exit code when none of its processes is left."""
    adopt_orphans()
    interrupts: list[int] = []
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup
            signal.signal(number, lambda number, _: interrupts.append(number))
    # In a session of its own, so that Ctrl-C reaches it once, from here.
    launcher = subprocess.Popen(
        command,
        env=environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: die_with_parent(signal.SIGTERM),
    )
    assert launcher.stderr is not None
    verdict = Verdict()
    events = EventFilter(token, verdict)
    failed_at = stopped_at = math.inf
    culprit = None
    while True:
        now = time.monotonic()
        if select.select([launcher.stderr], [], [], 0.1)[0]:
            if not (data := os.read(launcher.stderr.fileno(), 1 << 16)):
                break
            write_all(2, events.feed(data))
        elif launcher.poll() is not None:
            break
        if stopped_at == math.inf:  # what happens to the ranks after that is our own doing
            culprit = verdict.culprit()
            failed_at = min(failed_at, now) if culprit and not verdict.have_all_left() else math.inf
            grace = _PARTING_GRACE_SECONDS if verdict.is_someone_parting() else _GRACE_SECONDS
            if interrupts or now > failed_at + grace:
                launcher.send_signal(
                    signal.SIGINT if signal.SIGINT in interrupts else signal.SIGTERM
                )
                stopped_at = now
        elif now > stopped_at + KILL_AFTER_SECONDS + 1:
            launcher.kill()
    code = launcher.wait()
    if interrupts or culprit or code:
        end_children()
    if interrupts:
        return 128 + interrupts[0]
    if culprit:
        code, story = culprit
        write_all(2, f"bfrun: {story}\n".encode())
    return code if code >= 0 else 128 - code
