"""What a nonblocking call returns."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.reentry import guarded

Result = TypeVar("Result")


class Handle(Generic[Result]):
    """Track a nonblocking operation that has been started.

    Every nonblocking call returns a handle, so you do not construct one yourself. The operation
    continues in the background. Use the handle's methods, or pass the handle to the functions
    `bluefog_lite.poll`, `bluefog_lite.wait` or `synchronize`.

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
        """Return whether the operation has finished.

        This method does not block. If the operation has failed, `wait` raises the error.

        Returns:
            True if the operation has succeeded or failed, so that `wait` will not block.

        Example:
            >>> def main():
            ...     handle = bf.allreduce_nonblocking(torch.tensor(float(bf.rank())))
            ...     while not handle.poll():
            ...         pass  # Do other work here.
            ...     return handle.poll(), handle.wait().item()
            >>> bf.simulate(main, 2)
            [(True, 0.5), (True, 0.5)]
        """
        return self.is_done()

    @guarded
    def wait(self) -> Result:
        """Wait for the operation to finish, and return its result.

        If the operation has failed, this method raises its error. Waiting again gives the same
        result or error.

        Returns:
            The value that the blocking variant of the operation would return.

        Raises:
            BluefogError: The operation failed, for example with a `MismatchError`, a
                `PeerLostError` or a `StallError`.

        Example:
            >>> def main():
            ...     handle = bf.allreduce_nonblocking(torch.tensor(float(bf.rank())))
            ...     return handle.wait().item()
            >>> bf.simulate(main, 2)
            [0.5, 0.5]
        """
        return self.collect()

    def is_done(self) -> bool:
        """Does the work of `poll`, for a caller that is guarded already."""
        operation = self._operation
        if operation is not None and self._progress.poll(operation):
            self._conclude()
        return self._operation is None

    def finish(self) -> None:
        """Waits, and keeps the result or the error for `wait`."""
        operation = self._operation
        if operation is not None:
            try:
                self._progress.wait(operation)
            finally:  # an interrupt ends the operation too, and may leave something to undo
                if operation.done:
                    self._conclude()

    def resume_until(self, enough: Callable[[], bool]) -> None:
        """For a held task whose sink may now go on. Raises if it fails before `enough` holds."""
        operation = self._operation
        if operation is not None:
            with self._progress.engine.lock:
                operation.task.is_held = False
                operation.touch()
            self._progress.wait(operation, enough)
        if not enough():
            self.collect()

    def collect(self) -> Result:
        """Does the work of `wait`, for a caller that is guarded already."""
        self.finish()
        if self._error is not None:
            raise self._error
        result: Result = self._result
        return result

    def _conclude(self) -> None:
        with self._lock:  # several threads may hold one handle
            if self._operation is not None:
                try:
                    self._result = self._operation.conclude()
                except BaseException as error:
                    self._error = error
                self._operation = None
