"""Places where processes that do not know each other yet can leave notes.

A board has topics, and under each topic some notes by key. It may also hold notes of earlier runs.
A board that cannot be reached for now raises ConnectionError.
"""

import contextlib
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Protocol
from urllib.parse import quote, urlsplit

from bluefog_lite.errors import BluefogError

NETWORK_SECONDS = 10.0
NO_ANSWER = "it does not answer, so its server has stopped or another program has the port"
WRONG_ANSWER = "its answer makes no sense, so another program may have the port"


class Store(Protocol):
    place: str  # for messages: it has no password

    def put(self, topic: str, key: str, note: bytes) -> None: ...
    def claim(self, topic: str, key: str, note: bytes) -> None:
        """As `put`, unless the key has a note already. Of several at once, one succeeds."""

    def get(self, topic: str, key: str) -> bytes | None: ...
    def read_all(self, topic: str) -> dict[str, bytes]: ...
    def delete(self, topic: str, key: str) -> None: ...
    def close(self) -> None: ...


def host_and_port(url: str, default_port: int | None = None) -> tuple[str, int]:
    with contextlib.suppress(ValueError):  # whose message would quote a part of the password
        parts = urlsplit(url)
        if parts.hostname and (port := parts.port or default_port):
            return parts.hostname, port
    raise ValueError(
        "rendezvous needs a host and a port, as in tcp://node1:29500. "
        "Special characters in a password must be %-encoded."
    )


class MemoryStore:
    """For simulated ranks, which take turns."""

    place = "of the simulation"

    def __init__(self) -> None:
        self._topics: defaultdict[str, dict[str, bytes]] = defaultdict(dict)

    def put(self, topic: str, key: str, note: bytes) -> None:
        self._topics[topic][key] = note

    def claim(self, topic: str, key: str, note: bytes) -> None:
        self._topics[topic].setdefault(key, note)

    def get(self, topic: str, key: str) -> bytes | None:
        return self._topics[topic].get(key)

    def read_all(self, topic: str) -> dict[str, bytes]:
        return dict(self._topics[topic])

    def delete(self, topic: str, key: str) -> None:
        self._topics[topic].pop(key, None)

    def close(self) -> None:
        pass


class FileStore:
    """A folder that all ranks can write to. Notes are files that only their user can read."""

    def __init__(self, folder: Path) -> None:
        self.place = f"file://{folder}"
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise BluefogError(
                f"cannot use {folder} for the rendezvous: {error.strerror}"
            ) from None

    def put(self, topic: str, key: str, note: bytes) -> None:
        os.replace(self._draft(note), self._path(topic, key))

    def claim(self, topic: str, key: str, note: bytes) -> None:
        draft = self._draft(note)
        try:
            with contextlib.suppress(FileExistsError):
                os.link(draft, self._path(topic, key))
        finally:
            os.unlink(draft)

    def get(self, topic: str, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return self._path(topic, key).read_bytes()
        return None

    def read_all(self, topic: str) -> dict[str, bytes]:
        prefix = self._path(topic, "").name
        names = [name for name in os.listdir(self._folder) if name.startswith(prefix)]
        keys = [name.removeprefix(prefix) for name in names]
        return {key: note for key in keys if (note := self.get(topic, key))}

    def delete(self, topic: str, key: str) -> None:
        with contextlib.suppress(OSError):
            self._path(topic, key).unlink()

    def close(self) -> None:
        pass

    def _draft(self, note: bytes) -> str:
        fd, draft = tempfile.mkstemp(dir=self._folder, prefix=".bluefog-")
        with open(fd, "wb") as file:
            file.write(note)
        return draft

    def _path(self, topic: str, key: str) -> Path:
        return self._folder / f"{quote(topic, safe='')}+{key}"
