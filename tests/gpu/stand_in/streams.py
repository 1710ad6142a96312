"""CUDA streams on a CPU. The caller's runs at once; any other is a thread that lags behind.

Memory is checked as work is queued: it must be the stream's own, or have been recorded for it and
ordered by an event. Otherwise torch could reuse it, or the caller still be writing it.
"""

import contextlib
import ctypes
import itertools
import queue
import threading
import time
import weakref

import torch
from torch.overrides import TorchFunctionMode

here = threading.local()
now = itertools.count().__next__


class Event:
    was_seen = False

    def __init__(self):
        self.moment, self.passed = now(), threading.Event()

    def query(self):
        self.was_seen = self.passed.is_set()
        return self.was_seen

    def synchronize(self):
        is_late = self.moment > getattr(here, "compute_since", -1) and not self.was_seen
        if is_late and hasattr(here, "counts"):
            here.counts["waits"] += 1  # The GPU would have to finish the backward pass.
        assert self.passed.wait(30), "a stream hangs"


class CallersStream:
    cuda_stream = 0

    def record_event(self):
        event = Event()
        event.passed.set()
        return event

    def wait_event(self, event):
        getattr(here, "on_wait_of_the_stream", bool)()
        assert event.passed.wait(30), "the caller's stream hangs"


class Stream:
    def __init__(self, world):
        self.cuda_stream, self.owner = id(self), threading.get_ident()
        self._world = world
        self._work = queue.SimpleQueue()
        self.counts = None
        self._lock = threading.Lock()
        self._memory = []  # storages, and when the caller last had them
        self._used = []  # the storages that work since the last event needs
        self._ordered_until = -1
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def hold(self, tensor, is_callers):
        """Let the stream use a tensor for as long as that lives, or queued work needs it."""
        storage = tensor.untyped_storage()
        with self._lock:
            self._memory = [each for each in self._memory if each[0]() is not None]
            self._memory.append((weakref.ref(storage), now() if is_callers else -2))

    def check_memory(self, address, nbytes):
        moments = []
        for reference, moment in self._memory:
            held = reference()
            if held is not None and 0 <= address - held.data_ptr() <= held.nbytes() - nbytes:
                moments.append(moment)
                self._used.append(held)
        if not moments:
            self._world.fail("the stream uses memory that torch may reuse")
        if min(moments) > self._ordered_until:
            self._world.fail("the stream does not wait for the caller's")

    def enqueue(self, work):
        self._work.put(work)

    def wait_event(self, event):
        self._ordered_until = max(self._ordered_until, event.moment)

    def record_event(self):
        event, used, self._used = Event(), self._used, []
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

    def __enter__(self):
        self._outer, here.stream = getattr(here, "stream", None), self._stream
        return super().__enter__()

    def __exit__(self, *error):
        here.stream = self._outer
        super().__exit__(*error)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.copy_, torch.nanmean):  # These read what NCCL has received.
            return self._stream.enqueue(lambda: function(*args, **kwargs or {}))
        result = function(*args, **kwargs or {})
        if function is torch.empty:
            ctypes.memset(result.data_ptr(), 0xFF, result.nbytes)
            self._stream.hold(result, is_callers=False)
        return result
