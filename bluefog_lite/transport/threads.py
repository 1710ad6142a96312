"""Threading tools for the transports and the layers above them."""

import contextlib
import threading
from collections.abc import Callable

from bluefog_lite.errors import BluefogError


class Doorbell:
    """Lets one thread sleep until another thread rings. A ring before the sleep is remembered.

    The doorbell is a lock that is normally held. `ring` releases it, and `sleep` acquires it again.

    The standard classes are not safe enough. `threading.Event` and `threading.Condition` take and
    release locks in Python code, so an exception from a signal handler can leave a lock held, or
    release it twice. In Python 3.11, `SimpleQueue.get` can block forever when a short timeout
    expires.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        """Wake the sleeping thread. If no thread sleeps, end the next `sleep` at once."""
        if self._lock.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just released the lock.
                self._lock.release()

    def sleep(self, seconds: float) -> None:
        """Block until `ring` is called, but for at most `seconds`."""
        self._lock.acquire(timeout=seconds)


class ThreadError(BluefogError):
    """Wraps the error of a background thread or process, so that a user's call can raise it."""

    def __init__(self, worker: str, cause: BaseException) -> None:
        super().__init__(f"its {worker} failed with {type(cause).__name__}: {cause}")
        self.__cause__ = cause


class BackgroundThread(threading.Thread):
    """A daemon thread that the library starts to run `work`.

    Such a thread never starts an operation for the user. The deadlock detector recognizes the
    class, and does not count on this thread to make a missing call.

    If `work` raises an exception, `on_error` gets it. `on_error` must pass the error on to the
    user, or the ranks could wait forever.
    """

    def __init__(
        self, purpose: str, work: Callable[[], object], on_error: Callable[[ThreadError], object]
    ) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                on_error(ThreadError(f"{purpose} thread", error))

        super().__init__(target=run, name=f"bluefog-{purpose}", daemon=True)
