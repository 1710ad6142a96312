"""The store at a tcp:// URL, which a hub serves over TLS. Rank 0 starts that hub if none answers.

The URL's host may be a router that forwards the port to the hub. Many routers do not do that for
callers in their own network, so a process with a secret also looks for the hub on its own host.

A hub need not have the secret, and anybody could pose as one that does not. So the ranks encrypt
the values with their secret, and a hub that has once proved the secret must do so ever after.
"""

import base64
import contextlib
import errno
import socket
import ssl
import threading
import time
from typing import Any

from bluefog_lite.errors import BluefogError, JoinError
from bluefog_lite.net import records
from bluefog_lite.net.addresses import (
    LOOPBACK,
    Address,
    HubAddress,
    describe,
    listen_for,
    plain,
    show,
)
from bluefog_lite.net.credentials import Credentials
from bluefog_lite.net.hub import HubProcess
from bluefog_lite.net.records import Message, MessageReader

_CONNECT_SECONDS = 2.0
_ANSWER_SECONDS = 5.0
_RETRY_SECONDS, _RETRY_PAUSE = 1.0, 0.05
_FORGED = b"forged"

_on_this_host: set[Address] = set()  # The hubs that this process has found only there.


class _Client:
    """One blocking connection to a hub.

    Attributes:
        greeting: The hub's name, and whether it is independent of the job's hosts.
    """

    def __init__(self, address: Address, context: ssl.SSLContext) -> None:
        self._rest, self._reader = b"", MessageReader()
        with socket.create_connection(address, _CONNECT_SECONDS) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(_ANSWER_SECONDS)
            self.address = plain(sock.getpeername())
            self.socket = context.wrap_socket(sock)
        self.greeting = self.call({"wants": "store"})

    def call(self, request: Message) -> Message:
        try:
            self.socket.sendall(records.encode_message(request))
            while data := self.socket.recv(records.MAX_BODY_BYTES):
                whole, self._rest = records.split(memoryview(self._rest + data))
                for answer in filter(None, map(self._reader.add, whole)):
                    return answer
            raise ConnectionAbortedError("it hangs up")
        except BaseException:
            self.socket.close()
            raise


class HubStore:
    """A `Store` that connects on first use, and again after a failure."""

    def __init__(self, address: Address, credentials: Credentials, may_start_hub: bool) -> None:
        self.place = f"tcp://{show(address)}"
        self._address, self._credentials = address, credentials
        self._may_start_hub = may_start_hub
        self._context = credentials.client_context(accepts_open_hub=True)
        self._strict_context = credentials.client_context()
        self._certificate = ssl.PEM_cert_to_DER_cert(credentials.certificate)
        self._client: _Client | None = None
        self._own_hub: HubProcess | None = None
        self._has_connected = False

    def put(self, topic: str, key: str, value: bytes) -> None:
        self._call("put", topic, key, self._sealed(topic, key, value))

    def claim(self, topic: str, key: str, value: bytes) -> None:
        self._call("claim", topic, key, self._sealed(topic, key, value))

    def get(self, topic: str, key: str) -> bytes | None:
        text = self._call("get", topic, key)
        return None if text is None else self._opened(topic, key, text) or _FORGED

    def read_all(self, topic: str) -> dict[str, bytes]:
        texts = self._call("read_all", topic).items()
        return {key: value for key, text in texts if (value := self._opened(topic, key, text))}

    def delete(self, topic: str, key: str) -> None:
        self._call("delete", topic, key)

    def close(self) -> None:
        hub, self._own_hub, self._may_start_hub = self._own_hub, None, False
        if hub is not None:
            hub.release()
        if self._client is not None:
            self._client.socket.close()
        self._client = None

    def find_hub(self) -> tuple[HubAddress, bool]:
        """Return where the hub answers, and whether it is independent."""
        self.get("bluefog", "anything")
        assert self._client is not None
        name = "" if self._address in _on_this_host else self._address[0]
        is_independent = bool(self._client.greeting.get("is_independent"))
        return HubAddress(*self._client.address, name), is_independent

    def _sealed(self, topic: str, key: str, value: bytes) -> str:
        return base64.b64encode(self._credentials.sealed(topic, key, value)).decode()

    def _opened(self, topic: str, key: str, text: str) -> bytes | None:
        with contextlib.suppress(ValueError):
            return self._credentials.opened(topic, key, base64.b64decode(text))
        return None

    def _call(self, operation: str, *arguments: str) -> Any:
        """Make a call, on a new connection if the old one breaks. All calls can be repeated."""
        deadline = None
        while True:
            try:
                if self._client is None:
                    self._client, self._has_connected = self._connect(), True
                    if self._client.socket.getpeercert(binary_form=True) == self._certificate:
                        self._context = self._strict_context
                return self._client.call({"do": operation, "with": arguments})["result"]
            except OSError as error:
                self._client, deadline = None, deadline or time.monotonic() + _RETRY_SECONDS
                is_absent = isinstance(error, ConnectionRefusedError | TimeoutError)
                if time.monotonic() > deadline or (is_absent and not self._has_connected):
                    raise ConnectionError(describe(error)) from None
                time.sleep(_RETRY_PAUSE)

    def _connect(self) -> _Client:
        if self._address in _on_this_host and (client := self._connect_on_this_host()):
            return client
        try:
            return _Client(self._address, self._context)
        except ssl.SSLCertVerificationError:
            problem = "is wrong" if self._credentials.has_secret else "is missing"
            raise JoinError(f"bf.init: the secret {problem} for the job at {self.place}") from None
        except OSError:
            if client := self._connect_on_this_host():
                return client
            if not self._start_hub():
                raise
        if (client := self._connect_on_this_host()) is None:
            return _Client(self._address, self._context)
        threading.Thread(target=self._yield_to_another_hub, args=[client], daemon=True).start()
        return client

    def _connect_on_this_host(self) -> _Client | None:
        """Without a secret, another job's hub could not be told from this one's."""
        _on_this_host.discard(self._address)
        if self._credentials.has_secret and self._address[0] != LOOPBACK:
            with contextlib.suppress(OSError):
                client = _Client((LOOPBACK, self._address[1]), self._strict_context)
                _on_this_host.add(self._address)
                return client
        return None

    def _start_hub(self) -> bool:
        """Return False if another process has the port, or if the address is another host's."""
        if not self._may_start_hub:
            return False
        try:
            listener = listen_for(*self._address, may_be_a_router=self._credentials.has_secret)
        except OSError as error:
            if error.errno == errno.EACCES:
                raise BluefogError(f"rank 0 must serve {self.place}, and cannot: {error}") from None
            return False
        self._own_hub = HubProcess(listener, self._credentials)
        return True

    def _yield_to_another_hub(self, own: _Client) -> None:
        """Stop the hub that was started here if the URL turns out to lead to another one.

        That happens if `bluefog store` is started later than rank 0, or is slow to answer.
        """
        while (hub := self._own_hub) is not None:
            with contextlib.suppress(OSError):
                other = _Client(self._address, self._context)
                other.socket.close()
                if other.greeting != own.greeting and self._own_hub is not None:
                    _on_this_host.discard(self._address)
                    hub.process.kill()
                return
            time.sleep(_RETRY_SECONDS)
