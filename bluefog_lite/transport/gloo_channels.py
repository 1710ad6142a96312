"""One direction between two ranks on gloo: a group of two, with the writer as its rank 0.

gloo moves the bytes on its own thread, but tells of a finished transfer only to a thread that waits
for it. So each end has threads that do nothing else.
"""

import contextlib
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import torch

from bluefog_lite.compute.buffer import Buffer, as_tensor
from bluefog_lite.transport.base import LONGEST_BODY, LONGEST_HEAD, Callback
from bluefog_lite.transport.gloo_groups import (
    Group,
    break_off,
    new_group,
    swap_over,
)
from bluefog_lite.transport.threads import BackgroundThread, ThreadError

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
        self.group: Group = None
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

    def _connect(self, device: Any, role: int, link: socket.socket) -> Group:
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

    def close(self, in_order: bool) -> None:
        """In order, the reader closes first, once it has read all and the goodbye."""
        self._settled.wait(_GOODBYE_SECONDS if in_order else 0)
        if self.group is not None:
            break_off(self.group, READER, _GOODBYE_SECONDS if in_order else 0.001)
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
