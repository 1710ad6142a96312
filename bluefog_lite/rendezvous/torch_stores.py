"""Stores on torch's own stores."""

import contextlib
import errno
import ipaddress
import socket
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

from bluefog_lite.errors import BluefogError
from bluefog_lite.rendezvous.stores import NETWORK_SECONDS, NO_ANSWER, WRONG_ANSWER
from bluefog_lite.transport.gloo_groups import receive_exactly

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
