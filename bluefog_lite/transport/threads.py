"""The library's background threads, and a way to wake a thread that a signal cannot break."""

import contextlib
import threading
from collections.abc import Callable

from bluefog_lite.errors import BluefogError


class Doorbell:
    """Wakes one sleeping thread, or ends its next sleep at once.

    `threading.Event` and `threading.Condition` take and release locks in Python code, so an
    exception from a signal handler can leave them locked, or release a lock twice. Here each
    method is one call of a native lock. `SimpleQueue` will not do either: in Python 3.11 its `get`
    can wait for ever if a short timeout runs out.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):  # another thread has just rung
                self._silent.release()

    def sleep(self, seconds: float) -> None:
        self._silent.acquire(timeout=seconds)


class ThreadError(BluefogError):
    """An exception on a background thread, on its way to the user."""

    def __init__(self, job: str, cause: BaseException) -> None:
        super().__init__(f"its {job} thread failed with {type(cause).__name__}: {cause}")
        self.__cause__ = cause


class BackgroundThread(threading.Thread):
    """A thread of the library's own.

    It never makes a call of the user's, so the deadlock detector need not wait for it. If `work`
    raises, `on_error` must take the error to the user, or the ranks could wait for ever.
    """

    def __init__(
        self, job: str, work: Callable[[], object], on_error: Callable[[ThreadError], object]
    ) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                on_error(ThreadError(job, error))

        super().__init__(target=run, name=f"bluefog-{job}", daemon=True)
