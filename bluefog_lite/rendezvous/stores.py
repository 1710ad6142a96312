"""Places where processes that do not know each other yet can leave notes.

A board has topics, and under each topic some notes by key. It may also hold notes of earlier runs.
A board that cannot be reached for now raises ConnectionError.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import torch
from torch._C._distributed_c10d import TCPStore

from bluefog_lite.errors import BluefogError
from bluefog_lite.rendezvous.base import NO_ANSWER, Store
from bluefog_lite.transport.sockets import receive_exactly

NETWORK_SECONDS = 10.0
WRONG_ANSWER = "its answer makes no sense, so another program may have the port"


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


_REDIS_KEEPS_SECONDS = 3600


class RedisStore:
    """A hash for each topic, which expires by itself."""

    def __init__(self, url: str) -> None:
        self.place = "redis://{}:{}".format(*host_and_port(url, 6379))
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise BluefogError(
                "a redis:// rendezvous needs its client: pip install redis"
            ) from None
        self._errors = redis.exceptions
        self._client: Any = redis.Redis.from_url(
            url, socket_timeout=NETWORK_SECONDS, retry=Retry(NoBackoff(), 0)
        )

    def put(self, topic: str, key: str, note: bytes) -> None:
        with self._translated():
            self._client.pipeline().hset(topic, key, note).expire(
                topic, _REDIS_KEEPS_SECONDS
            ).execute()

    def claim(self, topic: str, key: str, note: bytes) -> None:
        with self._translated():
            commands = self._client.pipeline().hsetnx(topic, key, note)
            commands.expire(topic, _REDIS_KEEPS_SECONDS).execute()

    def get(self, topic: str, key: str) -> bytes | None:
        with self._translated():
            note: bytes | None = self._client.hget(topic, key)
            return note

    def read_all(self, topic: str) -> dict[str, bytes]:
        with self._translated():
            return {key.decode(): note for key, note in self._client.hgetall(topic).items()}

    def delete(self, topic: str, key: str) -> None:
        with self._translated():
            self._client.hdel(topic, key)

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._errors.AuthenticationError:
            raise BluefogError(
                f"{self.place} wants another password: give it as redis://:PASSWORD@host:port"
            ) from None
        except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
            raise ConnectionError(str(error)) from None
        except self._errors.ResponseError as error:
            raise BluefogError(f"{self.place} refuses a command: {error}") from None
        except Exception as error:  # the client's parser raises many kinds
            raise ConnectionError(f"{WRONG_ANSWER} ({type(error).__name__})") from None


# From the protocol of torch's TCPStore: the greeting, and the code of `compare_set`.
_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)
_COMPARE_SET = b"\x02"


class TorchStore:
    """One of torch's stores. As those cannot list their keys, a topic has an index."""

    def __init__(self, store: Any, place: str) -> None:
        self.place = place
        self._store = store
        self._indexed: set[tuple[str, str]] = set()

    def put(self, topic: str, key: str, note: bytes) -> None:
        with self._connected() as store:
            store.set(f"{topic}/{key}", note)
            if (topic, key) not in self._indexed:
                store.append(topic, f"{key} ")
                self._indexed.add((topic, key))

    def claim(self, topic: str, key: str, note: bytes) -> None:
        with self._connected() as store:
            store.compare_set(f"{topic}/{key}", b"", note)

    def get(self, topic: str, key: str) -> bytes | None:
        with self._connected() as store:
            return (store.check([f"{topic}/{key}"]) and store.get(f"{topic}/{key}")) or None

    def read_all(self, topic: str) -> dict[str, bytes]:
        with self._connected() as store:
            keys = store.get(topic).decode().split() if store.check([topic]) else []
            notes = store.multi_get([f"{topic}/{key}" for key in keys]) if keys else []
            return {key: note for key, note in zip(keys, notes, strict=True) if note}

    def delete(self, topic: str, key: str) -> None:
        with self._connected() as store:
            store.set(f"{topic}/{key}", b"")  # a `get` of a deleted key would block

    def close(self) -> None:
        self._store = None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        yield self._store


class TcpStore(TorchStore):
    """torch's TCPStore, served by rank 0 until the ranks have met, unless a launcher serves it."""

    def __init__(self, host: str, port: int, is_host: bool) -> None:
        super().__init__(None, f"tcp://{host}:{port}")
        self._address = host, port
        self._is_host = is_host

    def serve(self) -> str:
        """Starts the server now, on any free port if none was given. Returns its URL."""
        listener = self._listen()
        if listener is None:
            raise BluefogError(f"cannot serve {self.place}: the port is in use")
        self._address = host, port = self._address[0], listener.getsockname()[1]
        self._store = self._start_server(listener)
        return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            if self._store is None:
                self._indexed.clear()
                listener = self._listen() if self._is_host else None
                self._store = self._start_server(listener) if listener else self._connect()
            yield self._store
        except (RuntimeError, OSError) as error:
            self._store = None
            raise ConnectionError(str(error).partition("\n")[0]) from None

    def _connect(self) -> Any:
        _require_store_at(self._address)
        return self._open_store()

    def _start_server(self, listener: socket.socket) -> Any:
        """On our own socket, because torch would listen on every interface."""
        # Before torch 2.8, only the older server accepts a socket.
        older = {"use_libuv": False} if torch.__version__ < "2.8" else {}
        try:
            return self._open_store(is_master=True, master_listen_fd=listener.detach(), **older)
        except RuntimeError as error:  # the socket may stay open, so another attempt would hang
            raise BluefogError(f"torch cannot serve {self.place}: {error}") from None

    def _open_store(self, **options: Any) -> Any:
        timeout = timedelta(seconds=NETWORK_SECONDS)
        return TCPStore(*self._address, timeout=timeout, wait_for_workers=False, **options)

    def _listen(self) -> socket.socket | None:
        """None if the port is served already: perhaps by another rank 0, which will then show."""
        host, port = self._address
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if host not in ("localhost", address[0]) and ipaddress.ip_address(address[0]).is_loopback:
            # Debian gives a host's own name as 127.0.1.1. Other hosts know it by another address.
            family, address = socket.AF_INET, ("", port)
        try:
            return socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            who = "rank 0" if self._is_host else "this host"
            raise BluefogError(f"{who} must serve {self.place}, and cannot: {error}") from None


def _require_store_at(address: tuple[str, int]) -> None:
    """Raises OSError unless a TCPStore answers there.

    torch's client would wait for ever for another program, believe whatever that sends, and log a
    stack trace for each failed attempt. So we ask first. For a key that does not exist,
    `compare_set` changes nothing and returns the expected value.
    """
    key, expected, desired = (
        struct.pack("=Q", len(text)) + text for text in (b"bluefog:probe", b"are you there?", b"")
    )
    with socket.create_connection(address, NETWORK_SECONDS) as link:
        try:
            link.sendall(_GREETING + _COMPARE_SET + key + expected + desired)
            answer = receive_exactly(link, len(expected))
        except TimeoutError:
            raise ConnectionError(NO_ANSWER) from None
        except ConnectionError:
            raise ConnectionError("it hangs up, so another program may have the port") from None
    if answer != expected:
        raise ConnectionError(WRONG_ANSWER)


def open_store(url: str, is_host: bool = False) -> Store:
    scheme, separator, rest = url.partition("://")
    if separator and scheme == "file" and rest.startswith("/"):
        return FileStore(Path(unquote(rest)))
    if separator and scheme in ("redis", "rediss"):
        return RedisStore(url)
    if separator and scheme == "tcp":
        return TcpStore(*host_and_port(url), is_host)
    raise ValueError(
        "rendezvous must be file:///shared/dir, redis://host:port or tcp://host:port"
        + (f", not {scheme}://…" if separator and scheme.isalnum() else "")
    )
