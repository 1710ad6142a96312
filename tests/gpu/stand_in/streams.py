"""CUDA streams on a CPU. The caller's runs at once; any other is a thread that lags behind.

Memory is checked as work is queued: it must be the stream's own, or have been recorded for it and
ordered by an event. Otherwise torch could reuse it, or the caller still be writing it.
"""

import contextlib
import itertools
import queue
import threading
import time

import torch
from torch.overrides import TorchFunctionMode

here = threading.local()
_clock = itertools.count()


class Event:
    def __init__(self):
        self.moment, self.passed = next(_clock), threading.Event()

    def query(self):
        return self.passed.is_set()


class CallersStream:
    cuda_stream = 0

    def record_event(self):
        event = Event()
        event.passed.set()
        return event

    def wait_event(self, event):
        assert event.passed.wait(30), "the caller's stream hangs"


class Stream:
    def __init__(self, world):
        self.cuda_stream = id(self)
        self._world = world
        self._work = queue.SimpleQueue()
        self._memory = []  # storages, and when the caller last had them
        self._ordered_until = -1
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def hold(self, tensor, is_callers):
        self._memory.append((tensor.untyped_storage(), next(_clock) if is_callers else -2))

    def check_memory(self, address, nbytes):
        moments = [
            moment
            for storage, moment in self._memory
            if 0 <= address - storage.data_ptr() <= storage.nbytes() - nbytes
        ]
        if not moments:
            self._world.fail("the stream uses memory that torch may reuse")
        if min(moments) > self._ordered_until:
            self._world.fail("the stream does not wait for the caller's")

    def enqueue(self, work):
        self._work.put(work)

    def wait_event(self, event):
        self._ordered_until = max(self._ordered_until, event.moment)

    def record_event(self):
        event, used = Event(), [each for each in self._memory if each[1] < self._ordered_until]
        self._memory = [each for each in self._memory if each[1] > self._ordered_until]
        self.enqueue(lambda: (used.clear(), event.passed.set()))
        return event

    def close(self):
        self._work.put(None)
        self._thread.join(30)

    def _run(self):
        while True:
            lags = self._work.empty()
            if (work := self._work.get()) is None:
                return
            time.sleep(1e-3 * lags)
            with contextlib.suppress(RuntimeError):  # the world has it
                work()


class OnStream(TorchFunctionMode):
    """New memory is the stream's, and full of rubbish."""

    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.empty:
            self._stream.hold(result.fill_(0xFF), is_callers=False)
        return result
