"""Holds Ctrl-C back until the engine can take it.

Python raises KeyboardInterrupt between any two instructions: with a lock half taken, or a message
half received. So one that comes inside this library is sent again a moment later, until it finds
the thread asleep in a wait, or back in the user's code. Calls pay nothing for this.
"""

import _thread
import signal
import threading
import time
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

from bluefog_lite.engine import reentry

_DELICATE = tuple(
    f"bluefog_lite.{part}" for part in ("engine", "transport", "compute", "ops", "runtime.context")
)
_AGAIN_AFTER = 1e-3
_LONGEST_DELAY = 2.0


class _Handler:
    def __init__(self, inner: Callable[[int, FrameType | None], Any]) -> None:
        self.__wrapped__ = inner
        self._held_since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since, self._held_since = self._held_since or time.monotonic(), None
        if time.monotonic() - since > _LONGEST_DELAY or not _is_delicate(frame):
            self.__wrapped__(number, frame)
            return
        self._held_since = since
        # A `threading.Timer` would wait for its start on a lock that the next signal can break,
        # and the deadlock detector would take it for a thread of the user's.
        _thread.start_new_thread(_send_again, (threading.get_ident(), number))


def _send_again(thread: int, number: int) -> None:
    time.sleep(_AGAIN_AFTER)
    signal.pthread_kill(thread, number)


def _is_delicate(frame: FrameType | None) -> bool:
    for each, _ in walk_stack(frame):
        if each.f_globals is vars(reentry):  # a guard also lies below closures and inner optimizers
            continue
        if each.f_globals.get("__name__", "").startswith(_DELICATE):
            return each.f_code.co_name != "sleep"
    return False


def guard_against_interrupts() -> None:
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and callable(handler) and not isinstance(handler, _Handler):
        signal.signal(signal.SIGINT, _Handler(handler))
