"""The network transport on gloo, torch's own library for CPUs.

Each direction of each pair is a gloo group of its own, connected on first use. So starting costs
nothing for ranks that never talk, and a lost peer touches no other connection. A rank that wants to
send calls the peer's listener, and the two swap gloo's addresses over that socket.
"""

import contextlib
import hmac
import secrets
import select
import socket
import struct
import threading
from collections import deque
from functools import partial
from typing import Any

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.transport.base import Arrival, BulkTransport, Callback
from bluefog_lite.transport.descriptors import Descriptors
from bluefog_lite.transport.gloo_channels import READER, WRITER, Inlet, Outlet
from bluefog_lite.transport.gloo_groups import receive_exactly
from bluefog_lite.transport.threads import BackgroundThread, ThreadError

_HELLO = struct.Struct("<I32s")  # the caller's rank, and the listener's secret
_HELLO_SECONDS = 60.0
_DESCRIPTORS_TO_CONNECT = 8  # it takes two, but other threads may be about to take theirs

Address = tuple[str, int, str]  # host, port, secret


class GlooTransport(BulkTransport):
    """Listens on `host` at once. Set `addresses` to the ranks' before the first send."""

    def __init__(self, rank: int, host: str, device: Any) -> None:
        super().__init__()
        self.addresses: list[Address] = []
        self._rank = rank
        self._device = device
        self._outlets: dict[int, Outlet] = {}
        self._inlets: dict[int, Inlet] = {}
        self._events: deque[Arrival | Callback] = deque()
        self._lost: set[int] = set()
        self._hanging_up: list[threading.Thread] = []
        self._descriptors = Descriptors(rank, _DESCRIPTORS_TO_CONNECT)
        self._is_closing = threading.Event()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address: Address = (host, self._listener.getsockname()[1], secrets.token_hex(16))
        self._acceptor = BackgroundThread("gloo", self._accept, self.failed)
        self._acceptor.start()

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        if peer in self._lost:
            return
        outlet = self._outlets.get(peer)
        if outlet is None:
            host, port, secret = self.addresses[peer]
            hello = _HELLO.pack(self._rank, secret.encode())
            outlet = self._outlets[peer] = Outlet(peer, self, self._device, (host, port), hello)
        outlet.send(head, body)

    def send_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        self._outlets[peer].transfer("send", READER, stream, piece, done)

    def receive_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        self._inlets[peer].transfer("recv", WRITER, stream, piece, done)

    def poll(self) -> list[Arrival]:
        if self._descriptors.short_since is not None:
            self._descriptors.check()
        arrivals = []
        while self._events:
            event = self._events.popleft()
            if not isinstance(event, tuple):
                event()
            elif event[1] is not None:
                arrivals.append(event)
            elif event[0] not in self._lost:
                self._lost.add(event[0])
                arrivals.append(event)
        return arrivals

    def forget(self, peer: int) -> None:
        self._lost.add(peer)
        outlet, inlet = self._outlets.pop(peer, None), self._inlets.pop(peer, None)

        def hang_up() -> None:
            if outlet is not None:
                outlet.close(in_order=False)
            if inlet is not None:
                inlet.close()

        self._hanging_up.append(BackgroundThread("gloo", hang_up, self.failed))
        self._hanging_up[-1].start()

    def wait_for_descriptors(self) -> None:
        while not self._descriptors.have_room(promised=self._half_connected()):
            if self._is_closing.wait(0.05):
                raise OSError("the transport is closed")

    def arrived(self, peer: int, frame: bytes | None) -> None:
        self._events.append((peer, frame))
        self.alarm()

    def cannot_send(self, peer: int) -> None:
        # A peer that has only finished may have frames on the way still. Its inlet then tells.
        if peer not in self._inlets:
            self.arrived(peer, None)

    def finished(self, callback: Callback) -> None:
        self._events.append(callback)
        self.alarm()

    def failed(self, error: ThreadError) -> None:
        def raise_in_poll() -> None:
            raise error

        self.finished(raise_in_poll)

    def close(self, in_order: bool = True) -> None:
        self._is_closing.set()
        for outlet in self._outlets.values() if in_order else ():
            outlet.say_goodbye()
        for outlet in self._outlets.values():
            outlet.close(in_order)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for inlet in list(self._inlets.values()):
            inlet.close()
        for thread in self._hanging_up:
            thread.join()
        self._outlets.clear()
        self._inlets.clear()
        self._events.clear()

    def drop_in_child(self) -> None:
        """After a fork: closes the child's copies of our sockets, and tells nobody."""
        self._listener.close()
        for end in [*self._outlets.values(), *self._inlets.values()]:
            end.drop_link()

    def _half_connected(self) -> int:
        """The ends for which gloo has yet to open its socket. If it cannot, it may abort."""
        ends = [*self._outlets.copy().values(), *self._inlets.copy().values()]
        return sum(end.link is not None and end.group is None for end in ends)

    def _accept(self) -> None:
        callers = select.poll()
        callers.register(self._listener, select.POLLIN)
        while callers.poll()[0][1] == select.POLLIN:  # or else it has been shut down
            try:
                self.wait_for_descriptors()
                link, _ = self._listener.accept()
            except OSError:  # one failure must not leave all later callers waiting
                if self._is_closing.wait(0.05):
                    return
            else:
                BackgroundThread("gloo", partial(self._admit, link), self.failed).start()

    def _admit(self, link: socket.socket) -> None:
        with contextlib.suppress(OSError):
            link.settimeout(_HELLO_SECONDS)
            peer, secret = _HELLO.unpack(receive_exactly(link, _HELLO.size))
            if hmac.compare_digest(secret, self.address[2].encode()) and peer not in self._lost:
                link.settimeout(None)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._inlets[peer] = inlet = Inlet(peer, self, self._device, link)
                inlet.start()
                return
        link.close()
