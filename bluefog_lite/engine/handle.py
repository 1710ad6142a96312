"""The handle that a nonblocking call returns.

Users call `poll` and `wait`, which are guarded against interruption (see `reentry.py`). The library
itself is guarded already, and calls `is_done` and `collect`, which do the same work.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.reentry import guarded

Result = TypeVar("Result")


class Handle(Generic[Result]):
    """Track a nonblocking operation that has been started.

    Every nonblocking call returns a handle, so you do not construct one yourself. The operation
    continues in the background.

    Example:
        >>> def main():
        ...     handle = bf.allreduce_nonblocking(torch.tensor(float(bf.rank())))
        ...     return isinstance(handle, bf.Handle), handle.wait().item()
        >>> bf.simulate(main, 2)
        [(True, 0.5), (True, 0.5)]
    """

    __slots__ = ("_error", "_lock", "_operation", "_progress", "_result")

    def __init__(self, progress: Progress, operation: Operation) -> None:
        self._progress = progress
        self._operation: Operation | None = operation
        self._lock = threading.Lock()
        self._result: Any = None
        self._error: BaseException | None = None

    @guarded
    def poll(self) -> bool:
        """Return whether the operation has succeeded or failed, as `bluefog_lite.poll` does."""
        return self.is_done()

    @guarded
    def wait(self) -> Result:
        """Wait for the operation, and return its result, as `bluefog_lite.wait` does."""
        return self.collect()

    def is_done(self) -> bool:
        operation = self._operation
        if operation is not None and self._progress.poll(operation):
            self._take_result()
        return self._operation is None

    def finish(self) -> None:
        """Wait for the operation, and keep its result or its error for `wait`."""
        operation = self._operation
        if operation is not None:
            try:
                self._progress.wait(operation)
            finally:  # An interrupt also ends the operation, and may leave something to undo.
                if operation.done:
                    self._take_result()

    def resume_until(self, enough: Callable[[], bool]) -> None:
        """Let a task with `is_held` go on, and wait until `enough()`. Raise if it fails first."""
        operation = self._operation
        if operation is not None:
            self._progress.resume(operation)
            self._progress.wait(operation, enough)
        if not enough():
            self.collect()

    def drive(self, enough: Callable[[], bool]) -> None:
        """Keep the operation moving on this thread until `enough()`, which is polled."""
        if (operation := self._operation) is not None:
            self._progress.wait_until(lambda: operation.done or enough(), operation, polled=True)

    def collect(self) -> Result:
        self.finish()
        if self._error is not None:
            raise self._error
        result: Result = self._result
        return result

    def _take_result(self) -> None:
        with self._lock:  # Several threads may wait for one handle.
            if self._operation is not None:
                try:
                    self._result = self._operation.result()
                except BaseException as error:
                    self._error = error
                self._operation = None


class AllOf(Handle[bool]):
    """The handle of a call that consists of several operations. Its result is True."""

    __slots__ = ("_parts",)

    def __init__(self, parts: Sequence[Handle[Any]]) -> None:
        self._parts = parts

    def is_done(self) -> bool:
        return all(part.is_done() for part in self._parts)

    def finish(self) -> None:
        for part in self._parts:
            part.finish()

    def collect(self) -> bool:
        self.finish()
        for part in self._parts:
            part.collect()
        return True


class Completed(Handle[Result]):
    """The handle of a call that already had its result when it returned."""

    __slots__ = ()

    def __init__(self, result: Result) -> None:
        self._operation, self._result, self._error = None, result, None
