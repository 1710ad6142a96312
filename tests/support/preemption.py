"""Pauses the library's threads at random lines, which makes rare races between them common."""

import random
import sys
import threading
import time
from collections import Counter

_PAUSE = 1e-3
_SHARED_BY_THREADS = (
    "api", "backends", "compute", "engine", "group", "membership", "optim", "runtime", "transport",
)  # fmt: skip


class Preemption:
    """For this thread and for those that start later. The rarer a line, the likelier a pause."""

    def __init__(self):
        self._chance = random.Random().random  # no seed would fix the order of the threads
        self._visits = Counter()
        self._modules = tuple(f"bluefog_lite.{part}" for part in _SHARED_BY_THREADS)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def forget_visits(self):
        self._visits.clear()

    def _on_call(self, frame, *_):
        module = frame.f_globals.get("__name__") or ""
        return self._on_line if module.startswith(self._modules) else None

    def _on_line(self, frame, *_):
        line = frame.f_code, frame.f_lineno
        self._visits[line] += 1
        if self._chance() * (self._visits[line] + 2) < 1:
            time.sleep(_PAUSE * 2 * self._chance())
        return self._on_line
