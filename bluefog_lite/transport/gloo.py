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
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from bluefog_lite.compute.buffer import EMPTY, Buffer, as_tensor
from bluefog_lite.transport.base import LONGEST_BODY, LONGEST_HEAD, Arrival, BulkTransport, Callback
from bluefog_lite.transport.sockets import Descriptors, receive_exactly
from bluefog_lite.transport.threads import BackgroundThread, ThreadError

GlooGroup = Any  # torch's stubs lack most of ProcessGroupGloo

# A wait that times out closes the whole group, so the engine keeps the time instead.
_NEVER = timedelta(days=3650)
_UNUSED_TAG = 2**31 - 1
_ENTRY = struct.Struct("<HH")


class _SwappingStore(Store):
    """While a group connects, each rank sets its address, and then reads the others'."""

    def __init__(self, swap: Callable[[bytes], list[bytes]]) -> None:
        super().__init__()
        self._swap = swap
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        name = key.encode()
        mine = _ENTRY.pack(len(name), len(value)) + name + bytes(value)
        for entry in [mine, *self._swap(mine)]:
            length = _ENTRY.size + _ENTRY.unpack_from(entry)[0]
            self._entries[entry[_ENTRY.size : length].decode()] = entry[length:]

    def get(self, key: str) -> bytes:
        return self._entries[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)


def new_device(host: str) -> Any:
    """gloo's listener and its thread, on this address. Groups can share one."""
    gloo: Any = dist.ProcessGroupGloo
    try:
        # Whatever TORCH_GLOO_LAZY_INIT says. Our store works only while a group is being made.
        return gloo.create_device(hostname=host, lazy_init=False)
    except TypeError:  # an older torch, which always connects at once
        return gloo.create_device(hostname=host)


def new_group(device: Any, rank: int, size: int, swap: Callable[[bytes], list[bytes]]) -> GlooGroup:
    """Blocks until all have connected. `swap` gives the others some bytes, and returns theirs."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [device], 1, _NEVER
    store = _SwappingStore(swap)
    return gloo(store, rank, size, options)


def swap_over(link: socket.socket, mine: bytes) -> bytes:
    link.sendall(mine)
    head = receive_exactly(link, _ENTRY.size)
    return head + receive_exactly(link, sum(_ENTRY.unpack(head)))


def break_off(group: GlooGroup, other: int, patience: float = 0.001) -> None:
    """Closes a pair, unless the other end does in time. Either ends the waits on it, at both ends.

    gloo has no other way to wake a thread that waits.
    """
    with contextlib.suppress(RuntimeError):
        never_sent = torch.empty(1, device="cpu")
        group.recv([never_sent], other, _UNUSED_TAG).wait(timedelta(seconds=patience))


WRITER, READER = 0, 1
CONNECT_SECONDS = 120.0

_FRAME_TAG = 0
_LENGTH = struct.Struct("<I")  # gloo does not tell how long a message was; 0 says goodbye
_POSTED_FRAMES = 16  # a send waits for its receive, so this many frames can be on the wire
_FRAMES_A_BATCH = 32
_GOODBYE_SECONDS = 10.0
_LAST_FRAMES_SECONDS = 1.0
_JOIN_SECONDS = 2.0


class Listener(Protocol):
    """Where the threads report. Any thread may call it."""

    def wait_for_descriptors(self) -> None: ...
    def arrived(self, peer: int, frame: bytes | None) -> None: ...
    def cannot_send(self, peer: int) -> None: ...
    def finished(self, callback: Callback) -> None: ...
    def failed(self, error: ThreadError) -> None: ...


class _End:
    def __init__(self, peer: int, listener: Listener) -> None:
        self.group: GlooGroup = None
        self.link: socket.socket | None = None
        self._peer = peer
        self._listener = listener
        self._works: SimpleQueue[tuple[list[Any], Buffer | None, Callback | None] | None] = (
            SimpleQueue()
        )
        self._threads: list[threading.Thread] = []
        self._is_closing = threading.Event()

    def transfer(self, post: str, other: int, stream: int, piece: Buffer, done: Callback) -> None:
        try:
            tensor = as_tensor(piece.view, torch.uint8)
            work = getattr(self.group, post)([tensor], other, 1 + stream % 2**30)
            self._works.put(([work], piece, done))
        except RuntimeError:
            self._lost()

    def join(self) -> None:
        self._works.put(None)
        self._is_closing.set()
        if self.link is not None:
            with contextlib.suppress(OSError):
                self.link.shutdown(socket.SHUT_RDWR)
        # If the peer died while connecting, or in the middle of a transfer, gloo never ends the
        # wait. That thread is left asleep.
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self.drop_link()

    def drop_link(self) -> None:
        if self.link is not None:
            self.link.close()

    def _connect(self, device: Any, role: int, link: socket.socket) -> GlooGroup:
        """The socket stays, to tell of the peer's death when gloo cannot.

        gloo waits for ever for a peer that dies while connecting, and a forked child of a dead
        peer would keep gloo's own sockets open.
        """

        def watch() -> None:
            with contextlib.suppress(OSError):
                link.recv(1)
            # gloo usually tells first, and then behind the peer's last frames.
            if not self._is_closing.wait(_LAST_FRAMES_SECONDS):
                self._listener.arrived(self._peer, None)

        def swap(mine: bytes) -> list[bytes]:
            theirs = swap_over(link, mine)
            self._spawn(watch)
            return [theirs]

        return new_group(device, role, 2, swap)

    def _spawn(self, target: Callable[[], None]) -> None:
        thread = BackgroundThread("gloo", target, self._listener.failed)
        thread.start()
        self._threads.append(thread)

    def _wait_for_works(self) -> None:
        while self._wait_for(self._works.get()):
            pass

    def _wait_for(self, entry: tuple[list[Any], Buffer | None, Callback | None] | None) -> bool:
        if entry is None:
            return False
        works, _, done = entry
        try:
            for work in works:
                work.wait()
            if done is not None:
                self._listener.finished(done)
        except RuntimeError:
            self._lost()
        return True

    def _lost(self) -> None:
        self._listener.cannot_send(self._peer)


class Outlet(_End):
    """Takes frames at once, and connects in the background."""

    def __init__(
        self, peer: int, listener: Listener, device: Any, address: tuple[str, int], hello: bytes
    ) -> None:
        super().__init__(peer, listener)
        self._lock = threading.Lock()
        self._waiting: list[bytearray] = []
        self._sent: list[Any] = []  # a Work that is dropped takes its message with it
        self._settled = threading.Event()
        self._spawn(lambda: self._run(device, address, hello))

    def send(self, head: bytes, body: memoryview) -> None:
        message = bytearray().join((_LENGTH.pack(len(head) + len(body)), head, body))
        with self._lock:
            if self.group is None:
                self._waiting.append(message)
            else:
                self._post(message)

    def say_goodbye(self) -> None:
        self.send(b"", memoryview(b""))

    def close(self, graceful: bool) -> None:
        """In order, the reader closes first, once it has read all and the goodbye."""
        self._settled.wait(_GOODBYE_SECONDS if graceful else 0)
        if self.group is not None:
            break_off(self.group, READER, _GOODBYE_SECONDS if graceful else 0.001)
        self.join()

    def _run(self, device: Any, address: tuple[str, int], hello: bytes) -> None:
        try:
            self._listener.wait_for_descriptors()
            self.link = link = socket.create_connection(address, CONNECT_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.sendall(hello)
            link.settimeout(None)  # a peer may be slow to answer, as when it is stopped
            group = self._connect(device, WRITER, link)
            with self._lock:
                self.group = group
                for message in self._waiting:
                    self._post(message)
                self._waiting.clear()
        except (OSError, RuntimeError):
            self._lost()
        self._settled.set()
        self._wait_for_works()

    def _post(self, message: bytearray) -> None:
        try:
            tensor = torch.frombuffer(message, dtype=torch.uint8)
            self._sent.append(self.group.send([tensor], READER, _FRAME_TAG))
        except RuntimeError:
            self._lost()
        if len(self._sent) >= _FRAMES_A_BATCH:  # nobody needs to know sooner
            self._works.put((self._sent, None, None))
            self._sent = []


class Inlet(_End):
    def __init__(self, peer: int, listener: Listener, device: Any, link: socket.socket) -> None:
        super().__init__(peer, listener)
        self.link = link
        self._device = device

    def start(self) -> None:
        self._spawn(self._wait_for_works)
        self._spawn(self._run)

    def close(self) -> None:
        if self.group is not None:
            break_off(self.group, WRITER)
        self.join()

    def _run(self) -> None:
        try:
            assert self.link is not None
            self.group = self._connect(self._device, READER, self.link)
            self._read_frames()
            break_off(self.group, WRITER)
        except (OSError, RuntimeError):
            pass
        self._listener.arrived(self._peer, None)

    def _read_frames(self) -> None:
        posted: deque[tuple[Any, torch.Tensor, memoryview]] = deque()
        for _ in range(_POSTED_FRAMES):
            inbox = torch.empty(_LENGTH.size + LONGEST_HEAD + LONGEST_BODY, dtype=torch.uint8)
            posted.append((self.group.recv([inbox], WRITER, _FRAME_TAG), inbox, inbox.numpy().data))
        is_open = True
        while posted:
            work, inbox, view = posted.popleft()
            work.wait()
            if not (length := _LENGTH.unpack_from(view)[0]):
                return
            self._listener.arrived(self._peer, bytes(view[_LENGTH.size : _LENGTH.size + length]))
            try:
                if is_open:
                    posted.append((self.group.recv([inbox], WRITER, _FRAME_TAG), inbox, view))
            except RuntimeError:  # frames that came before the end are still to be read
                is_open = False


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
                outlet.close(graceful=False)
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

    def close(self, graceful: bool = True) -> None:
        self._is_closing.set()
        for outlet in self._outlets.values() if graceful else ():
            outlet.say_goodbye()
        for outlet in self._outlets.values():
            outlet.close(graceful)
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
