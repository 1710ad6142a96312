"""The store in a shared folder, which may be on a network file system such as NFS.

An NFS client remembers for up to a minute which file has a name, or that none has. It asks the
server again when the folder is listed. A file that another host replaces or removes during a read
has a *stale handle*, and the read fails.
"""

import contextlib
import errno
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from bluefog_lite.errors import BluefogError

_ATTEMPTS = 5
_RETRY_SECONDS = 0.02
_NAMES_PER_SECOND = 1000  # Each rank has a file, so listing them all at each read would not scale.
_LASTING_ERRORS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENAMETOOLONG)
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EMLINK)

T = TypeVar("T")


class FileStore:
    """A `Store` in a folder that all ranks can write to.

    Each value is a file that only its owner can read. The file is written under a temporary name
    and then renamed or linked, so a reader never sees half a value.
    """

    def __init__(self, folder: Path) -> None:
        self.place = f"file://{folder}"
        self._folder = folder
        self._next_listing = 0.0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise self._unusable(error) from None

    def put(self, topic: str, key: str, value: bytes) -> None:
        self._retry(lambda: self._write(value, self._path(topic, key), os.replace))

    def claim(self, topic: str, key: str, value: bytes) -> None:
        self._retry(lambda: self._write(value, self._path(topic, key), self._link))

    def get(self, topic: str, key: str) -> bytes | None:
        def read_afresh() -> bytes | None:
            self._refresh()
            return _read(self._path(topic, key))

        return self._retry(read_afresh)

    def read_all(self, topic: str) -> dict[str, bytes]:
        prefix, values = self._path(topic, "").name, {}
        names = self._retry(lambda: os.listdir(self._folder))
        for key in (name.removeprefix(prefix) for name in names if name.startswith(prefix)):
            try:
                values[key] = _read(self._path(topic, key))
            except OSError:  # The file may have been replaced since the listing.
                values[key] = self.get(topic, key)
        return {key: value for key, value in values.items() if value}

    def delete(self, topic: str, key: str) -> None:
        with contextlib.suppress(OSError):
            self._refresh()
            self._path(topic, key).unlink()

    def close(self) -> None:
        pass

    def require_claims(self) -> None:
        """Raise an error if `claim` cannot work in this folder."""
        topic, key = "bluefog:probe", secrets.token_hex(8)
        self.claim(topic, key, b"")
        self.delete(topic, key)

    def _refresh(self) -> None:
        """Make this host forget what it knows about the folder's names, if they have changed.

        Opening the folder does that on Linux, so a large folder is read only now and then.
        """
        with os.scandir(self._folder) as entries:
            if time.monotonic() >= self._next_listing:
                self._next_listing = time.monotonic() + len(list(entries)) / _NAMES_PER_SECOND

    def _write(self, value: bytes, path: Path, give_name: Callable[[str, Path], None]) -> None:
        fd, temporary = tempfile.mkstemp(dir=self._folder, prefix=".bluefog-")
        try:
            with open(fd, "wb") as file:
                file.write(value)
            give_name(temporary, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _link(self, source: str, target: Path) -> None:
        """Give a file a second name, unless that name is taken."""
        try:
            os.link(source, target)
        except FileExistsError:
            pass
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            raise BluefogError(
                f"{self._folder} has no hard links ({error.strerror}), which ranks need to agree "
                "on a loss. Use a folder on another file system, Redis, or `bluefog store`."
            ) from None

    def _retry(self, action: Callable[[], T]) -> T:
        """Return the result of `action`, which is repeated after an error that may pass."""
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt * _RETRY_SECONDS)
            try:
                return action()
            except OSError as error:
                if error.errno in _LASTING_ERRORS:
                    raise self._unusable(error) from None
                reason = error.strerror
        raise ConnectionError(reason)

    def _unusable(self, error: OSError) -> BluefogError:
        return BluefogError(f"cannot use {self._folder} as a store: {error.strerror}")

    def _path(self, topic: str, key: str) -> Path:
        return self._folder / f"{quote(topic, safe='')}+{key}"


def _read(path: Path) -> bytes | None:
    """Return the content of a file, or None if it is missing or another user's run has left it."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return path.read_bytes()
    return None
