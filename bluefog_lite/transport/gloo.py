"""The transport between hosts that is built on gloo, torch's communication library for CPUs.

It neither encrypts nor reconnects, so it is only for jobs on a trusted network that end at a loss.

Each direction between two ranks is a *channel*: a private gloo group of two, in which the writer
has rank 0 and the reader has rank 1. A channel is connected when it is first used. So ranks that
never talk to each other cost nothing.

To connect, the writer opens a plain TCP socket to the reader's listener, and the two exchange
gloo's addresses over that socket.

gloo moves the bytes on its own thread, but it reports a finished transfer only to a thread that
waits for that transfer. So each end of a channel has threads that do nothing but wait. They put
their results in a queue, which `GlooTransport.poll` empties.
"""

import contextlib
import errno
import hmac
import os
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
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from bluefog_lite.compute.buffer import EMPTY, Buffer, as_tensor
from bluefog_lite.net.addresses import listen_on
from bluefog_lite.transport.base import (
    MAX_BODY_BYTES,
    MAX_HEAD_BYTES,
    Arrival,
    BulkTransport,
    Callback,
)
from bluefog_lite.transport.sockets import DescriptorGuard, receive_exactly
from bluefog_lite.transport.threads import BackgroundThread, ThreadError

GlooGroup = Any  # torch's stubs lack most of ProcessGroupGloo.
_Pending = tuple[list[Any], Buffer | None, Callback | None]  # gloo Works, their buffer, a callback

_WRITER, _READER = 0, 1  # The ranks within a channel's group.
_FRAME_TAG, _UNUSED_TAG = 0, 2**31 - 1  # Bulk streams use tags between these two.
_HELLO = struct.Struct("<I32s")  # The writer's endpoint, and the secret of the reader's listener.
_LENGTH = struct.Struct("<I")  # Precedes each frame, as gloo does not report a message's length.
_ENTRY = struct.Struct("<HH")  # The lengths of the key and the value of a store entry.

_DESCRIPTORS_TO_CONNECT = 8  # Two are needed, but other threads may be connecting too.
_POSTED_RECEIVES = 16  # A send waits for its receive, so this many frames can be in flight.
_SENDS_PER_BATCH = 32
_CONNECT_SECONDS = 120.0
_HELLO_SECONDS = 60.0
_GRACEFUL_CLOSE_SECONDS = 10.0
_LAST_FRAMES_SECONDS = 1.0
_JOIN_SECONDS = 2.0


class GlooTransport(BulkTransport):
    """Connects this rank to other ranks through gloo.

    The transport starts to listen on `host` at once. `device` comes from `new_device`.
    """

    def __init__(self, rank: int, host: str, device: Any) -> None:
        super().__init__()
        self.device = device
        self._rank = rank
        self._writers: dict[int, _Writer] = {}
        self._readers: dict[int, _Reader] = {}
        self._events: deque[Arrival | Callback] = deque()  # From the channels' threads to `poll`.
        self._lost: set[int] = set()
        self._descriptors = DescriptorGuard(rank, _DESCRIPTORS_TO_CONNECT)
        self._is_closing = threading.Event()
        self._listener = listen_on(host)
        self.address = (host, self._listener.getsockname()[1], secrets.token_hex(16))
        self._acceptor = self.start_thread(self._accept_connections)

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        if peer in self._lost:
            return
        writer = self._writers.get(peer)
        if writer is None:
            host, port, secret = self.addresses[peer]
            hello = _HELLO.pack(self._rank, secret.encode())
            writer = self._writers[peer] = _Writer(self, peer, (host, port), hello)
        writer.send(head, body)

    def send_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        self._writers[peer].start_bulk(stream, piece, done)

    def receive_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        self._readers[peer].start_bulk(stream, piece, done)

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
            elif event[0] not in self._lost:  # Several threads may report the same lost peer.
                self._lost.add(event[0])
                arrivals.append(event)
        return arrivals

    def close(self, graceful: bool = True) -> None:
        """Close all channels. If `graceful`, first let the peers read what was sent to them."""
        self._is_closing.set()
        if graceful:
            for writer in self._writers.values():
                writer.send(b"", EMPTY)  # An empty frame tells the reader to close the channel.
        for writer in self._writers.values():
            writer.close(graceful)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for reader in list(self._readers.values()):
            reader.close()
        self._writers.clear()
        self._readers.clear()
        self._events.clear()

    def drop_in_child(self) -> None:
        """Close a forked child's copies of the sockets, without disturbing the parent's."""
        self._listener.close()
        for end in self._ends():
            if end.connection is not None:
                end.connection.close()

    # The channels call the next methods from their own threads.

    def start_thread(self, work: Callable[[], None]) -> threading.Thread:
        """Run `work` on a background thread. If it raises an error, so does the next `poll`."""
        thread = BackgroundThread("gloo", work, self._report_error)
        thread.start()
        return thread

    def wait_for_descriptors(self) -> None:
        """Block until there are enough free file descriptors for one more channel."""
        while not self._descriptors.have_room(promised=self._count_half_connected()):
            if self._is_closing.wait(0.05):
                raise OSError("the transport is closed")

    def raise_if_out_of_descriptors(self, error: Exception) -> None:
        """Keep a healthy peer from being blamed if the program took the descriptors meanwhile."""
        if any(os.strerror(number) in str(error) for number in (errno.EMFILE, errno.ENFILE)):
            raise self._descriptors.error() from error

    def report_arrival(self, peer: int, frame: bytes | None) -> None:
        """Queue a frame for `poll` to return. None says that the peer has disconnected."""
        self._events.append((peer, frame))
        self.notify()

    def run_in_poll(self, callback: Callback) -> None:
        """Queue a callback, which the next `poll` runs on the engine's thread."""
        self._events.append(callback)
        self.notify()

    def report_failed_transfer(self, peer: int) -> None:
        """Report the peer as lost, unless a reader will do that after the peer's last frames."""
        if peer not in self._readers:
            self.report_arrival(peer, None)

    def _report_error(self, error: ThreadError) -> None:
        def raise_in_poll() -> None:
            raise error

        self.run_in_poll(raise_in_poll)

    def _ends(self) -> list["_ChannelEnd"]:
        """Return all writers and readers, from copies, as other threads may be adding some."""
        return [*self._writers.copy().values(), *self._readers.copy().values()]

    def _count_half_connected(self) -> int:
        """Count the channels for which gloo must still open a socket. It may abort if it cannot."""
        return sum(end.connection is not None and end.group is None for end in self._ends())

    def _accept_connections(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while poller.poll()[0][1] == select.POLLIN:  # Any other event comes from `close`.
            try:
                self.wait_for_descriptors()
                connection, _ = self._listener.accept()
            except OSError:  # Keep accepting, or all later peers would wait forever.
                if self._is_closing.wait(0.05):
                    return
            else:
                self.start_thread(partial(self._authenticate, connection))

    def _authenticate(self, connection: socket.socket) -> None:
        """Start a reader for the connection if the other side knows our secret, or close it."""
        with contextlib.suppress(OSError):
            connection.settimeout(_HELLO_SECONDS)
            peer, secret = _HELLO.unpack(receive_exactly(connection, _HELLO.size))
            is_known = hmac.compare_digest(secret, self.address[2].encode())
            if is_known and peer not in self._lost:
                self._readers[peer] = reader = _Reader(self, peer, connection)
                reader.start()
                return
        connection.close()


class _ChannelEnd:
    """What the writer and the reader of a channel have in common.

    The TCP `connection` over which the group was set up stays open, because its closing reveals the
    death of the peer in two cases that gloo misses: the peer dies while it connects, or a forked
    child of the dead peer keeps gloo's own sockets open.
    """

    role: int  # This end's rank in the channel's group.

    def __init__(
        self, transport: GlooTransport, peer: int, connection: socket.socket | None
    ) -> None:
        self.group: GlooGroup = None  # None until it is connected.
        self.connection = connection
        self._transport = transport
        self._peer = peer
        self._pending: SimpleQueue[_Pending | None] = SimpleQueue()  # None stops the thread.
        self._threads: list[threading.Thread] = []
        self._is_closing = threading.Event()

    def start_bulk(self, stream: int, piece: Buffer, done: Callback) -> None:
        """Start to send the piece if this end is the writer, or else to receive it."""
        start = self.group.send if self.role == _WRITER else self.group.recv
        try:
            work = start([as_tensor(piece.view, torch.uint8)], 1 - self.role, 1 + stream % 2**30)
            self._pending.put(([work], piece, done))
        except RuntimeError:
            self._transport.report_failed_transfer(self._peer)

    def close(self, graceful: bool = False) -> None:
        """Close the channel. If `graceful`, give the other end some time to close it first."""
        self._close_group(graceful)
        self._pending.put(None)
        self._is_closing.set()
        if self.connection is not None:
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
        # If the peer died while connecting or during a transfer, a thread is stuck in gloo forever.
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        if self.connection is not None:
            self.connection.close()

    def _close_group(self, graceful: bool = False) -> None:
        """Close the gloo group, which wakes the threads that wait on it at both ends.

        gloo has no call for this, but it closes a group when a wait times out. So this method
        waits for a message that is never sent.
        """
        if self.group is not None:
            timeout = timedelta(seconds=_GRACEFUL_CLOSE_SECONDS if graceful else 0.001)
            with contextlib.suppress(RuntimeError):
                never_sent = torch.empty(1, device="cpu")
                self.group.recv([never_sent], 1 - self.role, _UNUSED_TAG).wait(timeout)

    def _connect_group(self, connection: socket.socket) -> GlooGroup:
        """Make the channel's group. The other end calls this at the same time."""
        connection.settimeout(None)  # The peer may be slow to answer, for example if it is paused.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def detect_disconnect() -> None:
            with contextlib.suppress(OSError):
                connection.recv(1)  # Nothing more is sent, so this returns when the socket closes.
            # Wait a moment, so that the peer's last frames are reported before its loss.
            if not self._is_closing.wait(_LAST_FRAMES_SECONDS):
                self._transport.report_arrival(self._peer, None)

        def exchange_entries(own_entry: bytes) -> list[bytes]:
            connection.sendall(own_entry)
            lengths = receive_exactly(connection, _ENTRY.size)
            peer_entry = lengths + receive_exactly(connection, sum(_ENTRY.unpack(lengths)))
            self._start_thread(detect_disconnect)
            return [peer_entry]

        return new_group(self._transport.device, self.role, 2, exchange_entries)

    def _start_thread(self, work: Callable[[], None]) -> None:
        self._threads.append(self._transport.start_thread(work))

    def _wait_for_transfers(self) -> None:
        """Wait for each pending transfer in turn and report it, until the channel is closed."""
        while self._wait_for_next_transfer():
            pass

    def _wait_for_next_transfer(self) -> bool:
        """Return False if the channel is closed. Returning also releases the transfer's buffer."""
        pending = self._pending.get()
        if pending is None:
            return False
        works, _, done = pending
        try:
            for work in works:
                work.wait()
            if done is not None:
                self._transport.run_in_poll(done)
        except RuntimeError:
            self._transport.report_failed_transfer(self._peer)
        return True


class _Writer(_ChannelEnd):
    """The sending end of a channel. It connects in the background, and queues frames until then."""

    role = _WRITER

    def __init__(
        self, transport: GlooTransport, peer: int, address: tuple[str, int], hello: bytes
    ) -> None:
        super().__init__(transport, peer, connection=None)
        self._lock = threading.Lock()
        self._unsent: list[bytearray] = []
        self._sends: list[Any] = []  # gloo drops a message if its Work object is dropped.
        self._connect_ended = threading.Event()
        self._start_thread(lambda: self._run(address, hello))

    def send(self, head: bytes, body: memoryview) -> None:
        message = bytearray().join((_LENGTH.pack(len(head) + len(body)), head, body))
        with self._lock:
            if self.group is None:
                self._unsent.append(message)
            else:
                self._start_send(message)

    def close(self, graceful: bool = False) -> None:
        self._connect_ended.wait(_GRACEFUL_CLOSE_SECONDS if graceful else 0)
        super().close(graceful)

    def _run(self, address: tuple[str, int], hello: bytes) -> None:
        """Connect, send the queued frames, and then wait for transfers until the channel closes."""
        try:
            self._transport.wait_for_descriptors()
            self.connection = socket.create_connection(address, _CONNECT_SECONDS)
            self.connection.sendall(hello)
            group = self._connect_group(self.connection)
            with self._lock:
                self.group = group
                for message in self._unsent:
                    self._start_send(message)
                self._unsent.clear()
        except (OSError, RuntimeError) as error:
            self._transport.raise_if_out_of_descriptors(error)
            self._transport.report_failed_transfer(self._peer)
        finally:
            self._connect_ended.set()
        self._wait_for_transfers()

    def _start_send(self, message: bytearray) -> None:
        try:
            tensor = torch.frombuffer(message, dtype=torch.uint8)
            self._sends.append(self.group.send([tensor], _READER, _FRAME_TAG))
        except RuntimeError:
            self._transport.report_failed_transfer(self._peer)
        if len(self._sends) >= _SENDS_PER_BATCH:  # Frames have no callback, so wait in batches.
            self._pending.put((self._sends, None, None))
            self._sends = []


class _Reader(_ChannelEnd):
    """The receiving end of a channel. One thread receives frames, and another bulk pieces."""

    role = _READER

    def start(self) -> None:
        self._start_thread(self._wait_for_transfers)
        self._start_thread(self._run)

    def _run(self) -> None:
        """Connect, report frames until the channel ends, and then report that the peer is gone."""
        assert self.connection is not None
        try:
            self.group = self._connect_group(self.connection)
            self._read_frames()
            self._close_group()
        except (OSError, RuntimeError) as error:
            self._transport.raise_if_out_of_descriptors(error)
        self._transport.report_arrival(self._peer, None)

    def _read_frames(self) -> None:
        """Report each frame, until the empty frame with which the writer closes the channel."""
        posted: deque[tuple[Any, torch.Tensor, memoryview]] = deque()
        for _ in range(_POSTED_RECEIVES):
            inbox = torch.empty(_LENGTH.size + MAX_HEAD_BYTES + MAX_BODY_BYTES, dtype=torch.uint8)
            work = self.group.recv([inbox], _WRITER, _FRAME_TAG)
            posted.append((work, inbox, inbox.numpy().data))
        is_open = True
        while posted:
            work, inbox, view = posted.popleft()
            work.wait()
            (length,) = _LENGTH.unpack_from(view)
            if length == 0:
                return
            frame = bytes(view[_LENGTH.size : _LENGTH.size + length])
            self._transport.report_arrival(self._peer, frame)
            try:
                if is_open:
                    posted.append((self.group.recv([inbox], _WRITER, _FRAME_TAG), inbox, view))
            except RuntimeError:  # The group has closed, but earlier receives may hold frames.
                is_open = False


def new_device(host: str) -> Any:
    """Return a gloo device, which is a listener on `host` and its thread. Groups can share one."""
    gloo: Any = dist.ProcessGroupGloo
    try:
        # Override TORCH_GLOO_LAZY_INIT, as `_ExchangeStore` works only while a group is being made.
        return gloo.create_device(hostname=host, lazy_init=False)
    except TypeError:  # An older torch lacks the argument, and always connects at once.
        return gloo.create_device(hostname=host)


def new_group(
    device: Any, rank: int, size: int, exchange: Callable[[bytes], list[bytes]]
) -> GlooGroup:
    """Make a gloo group without a shared store, blocking until all its ranks have connected.

    `exchange` must send the given bytes to the other ranks of the group, and return theirs.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads = [device], 1
    options._timeout = timedelta(days=3650)  # The engine has its own timeouts.
    store = _ExchangeStore(exchange)
    return gloo(store, rank, size, options)


class _ExchangeStore(Store):
    """A torch store that is just enough for gloo to connect a group.

    gloo has each rank `set` its own address, and then `get` the addresses of the others. Here `set`
    already exchanges the entries with the other ranks, so `get` never has to wait.
    """

    def __init__(self, exchange: Callable[[bytes], list[bytes]]) -> None:
        super().__init__()
        self._exchange = exchange
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        name = key.encode()
        own_entry = _ENTRY.pack(len(name), len(value)) + name + bytes(value)
        for entry in [own_entry, *self._exchange(own_entry)]:
            key_end = _ENTRY.size + _ENTRY.unpack_from(entry)[0]
            self._entries[entry[_ENTRY.size : key_end].decode()] = entry[key_end:]

    def get(self, key: str) -> bytes:
        return self._entries[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)
