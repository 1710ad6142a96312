"""The interface through which ranks first learn each other's addresses."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

PeerInfo = dict[str, Any]  # What a rank tells all others when it joins. It is sent as JSON.


class Rendezvous(Protocol):
    def exchange(self, info: PeerInfo, timeout: float, /) -> list[PeerInfo]:
        """Publish this rank's info, and return the info of all ranks in rank order."""

    def close(self) -> None: ...


NO_ANSWER = "it does not answer, so its server has stopped or another program has the port"


class Store(Protocol):
    place: str  # for messages: it has no password

    def put(self, topic: str, key: str, note: bytes) -> None: ...
    def claim(self, topic: str, key: str, note: bytes) -> None:
        """As `put`, unless the key has a note already. Of several at once, one succeeds."""

    def get(self, topic: str, key: str) -> bytes | None: ...
    def read_all(self, topic: str) -> dict[str, bytes]: ...
    def delete(self, topic: str, key: str) -> None: ...
    def close(self) -> None: ...


T = TypeVar("T")

_SHORTEST_WAIT = 2.0  # a call gets this long even after the deadline, to clean up


class StoreWithDeadline:
    """A call that has not returned by `deadline`, a `time.monotonic()`, raises ConnectionError."""

    def __init__(self, board: Store, deadline: float = 0.0) -> None:
        self.place = board.place
        self.deadline = deadline
        self._board = board
        self._thread: threading.Thread | None = None
        self._started_at = 0.0

    def put(self, topic: str, key: str, note: bytes) -> None:
        self._call(lambda: self._board.put(topic, key, note))

    def claim(self, topic: str, key: str, note: bytes) -> None:
        self._call(lambda: self._board.claim(topic, key, note))

    def get(self, topic: str, key: str) -> bytes | None:
        return self._call(lambda: self._board.get(topic, key))

    def read_all(self, topic: str) -> dict[str, bytes]:
        return self._call(lambda: self._board.read_all(topic))

    def delete(self, topic: str, key: str) -> None:
        self._call(lambda: self._board.delete(topic, key))

    def close(self) -> None:
        self._board.close()

    def _call(self, function: Callable[[], T]) -> T:
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        self._wait_for_last_call()  # a board takes one call at a time
        thread = threading.Thread(target=run, name="bluefog-rendezvous", daemon=True)
        thread.start()
        self._thread, self._started_at = thread, time.monotonic()
        self._wait_for_last_call()
        return result.result()

    def _wait_for_last_call(self) -> None:
        if self._thread is not None:
            seconds = max(self.deadline, self._started_at + _SHORTEST_WAIT) - time.monotonic()
            self._thread.join(min(seconds, threading.TIMEOUT_MAX))
            if self._thread.is_alive():
                raise ConnectionError(NO_ANSWER)
