"""The `Store` interface and the opening of a URL. This does not load torch."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol, TypeVar
from urllib.parse import unquote

from bluefog_lite.net.addresses import host_and_port
from bluefog_lite.net.credentials import credentials_for
from bluefog_lite.rendezvous.file_store import FileStore
from bluefog_lite.rendezvous.hub_store import HubStore
from bluefog_lite.rendezvous.redis_store import RedisStore

NO_ANSWER = "it does not answer, so its server has stopped or another program has the port"
_MIN_WAIT_SECONDS = 2.0  # Even after the deadline, a call gets this many seconds to clean up.

T = TypeVar("T")


class Store(Protocol):
    """A key-value store that all ranks can reach. Its keys are grouped into named topics.

    A store may still hold values from earlier runs. If it cannot be reached at the moment, its
    methods raise ConnectionError, and the caller may try again.
    """

    place: str  # The store's location, for error messages. It never contains a password.

    def put(self, topic: str, key: str, value: bytes) -> None:
        """Set the value of a key."""

    def claim(self, topic: str, key: str, value: bytes) -> None:
        """Set the value of a key only if it has none. Of several concurrent claims, one wins."""

    def get(self, topic: str, key: str) -> bytes | None:
        """Return the value of a key, or None if it has none. This does not wait for a value."""

    def read_all(self, topic: str) -> dict[str, bytes]:
        """Return all keys that were `put` in a topic, with their values."""

    def delete(self, topic: str, key: str) -> None:
        """Remove a key, if it exists."""

    def close(self) -> None:
        """Close the connection to the store, if there is one."""


class StoreWithDeadline:
    """Wraps a store, so that a call raises ConnectionError if it has not returned by `deadline`.

    torch's stores have no timeout for a reply, and a network file system has no timeout at all. So
    each call runs on its own short-lived thread, which is abandoned if the store stops answering.
    """

    def __init__(self, store: Store, deadline: float = 0.0) -> None:
        self.place = store.place
        self.deadline = deadline  # A time of `time.monotonic()`. It may change between calls.
        self._store = store
        self._thread: threading.Thread | None = None
        self._started_at = 0.0

    def put(self, topic: str, key: str, value: bytes) -> None:
        self._call(lambda: self._store.put(topic, key, value))

    def claim(self, topic: str, key: str, value: bytes) -> None:
        self._call(lambda: self._store.claim(topic, key, value))

    def get(self, topic: str, key: str) -> bytes | None:
        return self._call(lambda: self._store.get(topic, key))

    def read_all(self, topic: str) -> dict[str, bytes]:
        return self._call(lambda: self._store.read_all(topic))

    def delete(self, topic: str, key: str) -> None:
        self._call(lambda: self._store.delete(topic, key))

    def close(self) -> None:
        self._store.close()

    def _call(self, function: Callable[[], T]) -> T:
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        self._wait_for_last_call()  # A store can handle only one call at a time.
        thread = threading.Thread(target=run, name="bluefog-rendezvous", daemon=True)
        thread.start()
        self._thread, self._started_at = thread, time.monotonic()
        self._wait_for_last_call()
        return result.result()

    def _wait_for_last_call(self) -> None:
        """Wait for the thread of the latest call, or raise ConnectionError at the deadline."""
        if self._thread is not None:
            seconds = max(self.deadline, self._started_at + _MIN_WAIT_SECONDS) - time.monotonic()
            self._thread.join(min(seconds, threading.TIMEOUT_MAX))
            if self._thread.is_alive():
                raise ConnectionError(NO_ANSWER)


def open_store(url: str, is_host: bool = False, secret: str | None = None) -> Store:
    """Return the store at a URL. For tcp://, `is_host` lets this process serve it if none does."""
    scheme, separator, rest = url.partition("://")
    if separator and scheme == "file" and rest.startswith("/"):
        return FileStore(Path(unquote(rest)))
    if separator and scheme in ("redis", "rediss"):
        return RedisStore(url, "{}://{}:{}".format(scheme, *host_and_port(url, 6379)))
    if separator and scheme == "tcp":
        return HubStore(host_and_port(url), credentials_for(secret), is_host)
    raise ValueError(
        "a store's URL must be file:///shared/dir, redis://host:port or tcp://host:port"
        + (f", not {scheme}://…" if separator and scheme.isalnum() else "")
    )
