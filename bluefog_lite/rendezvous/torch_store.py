"""The stores of torch, at which the ranks of torchrun and srun find each other."""

import contextlib
import errno
import socket
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

from bluefog_lite.errors import BluefogError
from bluefog_lite.net.addresses import listen_for
from bluefog_lite.rendezvous.stores import NO_ANSWER
from bluefog_lite.transport.sockets import receive_exactly

_TIMEOUT_SECONDS = 10.0
_WRONG_ANSWER = "its answer makes no sense, so another program may have the port"

# From the wire protocol of torch's TCPStore: a client's first message, and the code of one command.
_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)
_COMPARE_SET = b"\x02"


class TorchStore:
    """Adapts a `torch.distributed.Store` to our interface.

    torch's stores cannot list their keys. So each topic has an index, which is one more value that
    names the topic's keys. An empty value stands for a deleted key.
    """

    def __init__(self, store: Any, place: str) -> None:
        self.place = place
        self._store = store
        self._indexed: set[tuple[str, str]] = set()

    def put(self, topic: str, key: str, value: bytes) -> None:
        with self._connected() as store:
            store.set(f"{topic}/{key}", value)
            if (topic, key) not in self._indexed:
                store.append(topic, f"{key} ")
                self._indexed.add((topic, key))

    def claim(self, topic: str, key: str, value: bytes) -> None:
        with self._connected() as store:
            store.compare_set(f"{topic}/{key}", b"", value)

    def get(self, topic: str, key: str) -> bytes | None:
        with self._connected() as store:
            if not store.check([f"{topic}/{key}"]):
                return None
            return store.get(f"{topic}/{key}") or None

    def read_all(self, topic: str) -> dict[str, bytes]:
        with self._connected() as store:
            keys = store.get(topic).decode().split() if store.check([topic]) else []
            values = store.multi_get([f"{topic}/{key}" for key in keys]) if keys else []
            return {key: value for key, value in zip(keys, values, strict=True) if value}

    def delete(self, topic: str, key: str) -> None:
        with self._connected() as store:
            store.set(f"{topic}/{key}", b"")  # torch's `get` would block on a key that is gone.

    def close(self) -> None:
        self._store = None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        """Yield torch's store. `TcpStore` overrides this to connect on demand."""
        yield self._store


class TcpStore(TorchStore):
    """torch's TCPStore at a launcher's address. It connects on first use, and after a failure.

    If `is_host` is true, this process also runs the server until the rendezvous is over.
    """

    def __init__(self, host: str, port: int, is_host: bool) -> None:
        super().__init__(None, f"tcp://{host}:{port}")
        self._address = host, port
        self._is_host = is_host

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
        """Serve the store on `listener`. Left to itself, torch would listen on every interface."""
        # Before torch 2.8, the libuv server cannot take over a socket.
        options = {"use_libuv": False} if torch.__version__ < "2.8" else {}
        try:
            return self._open_store(is_master=True, master_listen_fd=listener.detach(), **options)
        except RuntimeError as error:  # Do not retry: the socket may still be open.
            raise BluefogError(f"torch cannot serve {self.place}: {error}") from None

    def _open_store(self, **options: Any) -> Any:
        timeout = timedelta(seconds=_TIMEOUT_SECONDS)
        return TCPStore(*self._address, timeout=timeout, wait_for_workers=False, **options)

    def _listen(self) -> socket.socket | None:
        """Return a socket that listens at the store's address, or None if the port is in use.

        The port may be used by a second process that thinks it is rank 0. This process then
        connects as a client, and the rendezvous reports the duplicate rank.
        """
        try:
            return listen_for(*self._address, may_be_a_router=False)
        except socket.gaierror:
            raise  # The name server may answer the next time.
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise BluefogError(f"rank 0 must serve {self.place}, and cannot: {error}") from None


def _require_store_at(address: tuple[str, int]) -> None:
    """Raise an OSError unless a TCPStore answers at this address.

    If another program had the port, torch's client would wait forever or trust whatever that
    program sends. It would also log a stack trace for each failed attempt. So this function first
    sends a `compare_set` for a key that does not exist. A real store changes nothing, and returns
    the expected value.
    """
    key, expected, desired = (
        struct.pack("=Q", len(text)) + text for text in (b"bluefog:probe", b"are you there?", b"")
    )
    with socket.create_connection(address, _TIMEOUT_SECONDS) as connection:
        try:
            connection.sendall(_GREETING + _COMPARE_SET + key + expected + desired)
            answer = receive_exactly(connection, len(expected))
        except TimeoutError:
            raise ConnectionError(NO_ANSWER) from None
        except ConnectionError:
            raise ConnectionError("it hangs up, so another program may have the port") from None
    if answer != expected:
        raise ConnectionError(_WRONG_ANSWER)
