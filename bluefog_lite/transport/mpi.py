"""The transport between hosts that is built on MPI, through mpi4py.

Every MPI call here is nonblocking, and `poll` tests whether the calls have finished. A blocking
call would keep a whole core busy, and could not notice that a peer has left.
"""

from collections import deque
from typing import TYPE_CHECKING, Any

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.transport.base import Arrival, BulkTransport, Callback

if TYPE_CHECKING:
    from mpi4py.MPI import Comm, Request

_FRAME_TAG = 0  # Bulk streams use the higher tags.
_SPIN_SECONDS = 1e-3
_MAX_SLEEP_SECONDS = 25e-3
_MAX_BUSY_SLEEP_SECONDS = 0.5e-3  # Short, because MPI moves no bytes between polls.


class _RequestQueues:
    """Unfinished MPI requests, in one queue for each key, such as a peer.

    Only the oldest request of a queue is tested, so requests are reported in the order in which
    they were added.
    """

    def __init__(self) -> None:
        self.queues: dict[Any, deque[tuple[Request, Any]]] = {}

    def add(self, key: Any, request: "Request", attachment: Any) -> None:
        """Queue a request. `attachment` is kept alive until the request has finished."""
        self.queues.setdefault(key, deque()).append((request, attachment))

    def pop_finished(self) -> list[tuple[Any, Any]]:
        """Remove the finished requests, and return the key and the attachment of each."""
        finished = []
        for key, queue in list(self.queues.items()):
            while queue and queue[0][0].Test():
                finished.append((key, queue.popleft()[1]))
            if not queue:
                del self.queues[key]
        return finished


class MpiTransport(BulkTransport):
    """Connects this rank to the other ranks of `comm`. Nothing else may send on `comm`."""

    def __init__(self, comm: "Comm") -> None:
        from mpi4py import MPI

        super().__init__()
        self._comm = comm
        self._status = MPI.Status()
        self._highest_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self._any_source = MPI.ANY_SOURCE
        self._frames_out, self._frames_in = _RequestQueues(), _RequestQueues()
        self._bulk_out, self._bulk_in = _RequestQueues(), _RequestQueues()
        self.sent = self.received = 0  # Counts of frames, which show at shutdown that all arrived.

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        frame = head + body
        self._frames_out.add(peer, self._comm.Isend(frame, peer, _FRAME_TAG), frame)
        self.sent += 1

    def send_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        tag = 1 + stream % self._highest_tag
        # A synchronous send keeps MPI from buffering a small piece at the receiver.
        self._bulk_out.add((peer, tag), self._comm.Issend(piece.view, peer, tag), (piece, done))

    def receive_bulk(self, peer: int, stream: int, piece: Buffer, done: Callback) -> None:
        tag = 1 + stream % self._highest_tag
        self._bulk_in.add((peer, tag), self._comm.Irecv(piece.view, peer, tag), (piece, done))

    def poll(self) -> list[Arrival]:
        status = self._status
        while message := self._comm.Improbe(self._any_source, _FRAME_TAG, status):
            frame = bytearray(status.Get_count())
            self._frames_in.add(status.Get_source(), message.Irecv(frame), frame)
            self.received += 1
        if self._frames_out.queues:
            self._frames_out.pop_finished()  # This frees the frames that have been sent.
        for requests in (self._bulk_in, self._bulk_out):
            if requests.queues:
                for _key, (_piece, done) in requests.pop_finished():
                    done()
        return self._frames_in.pop_finished() if self._frames_in.queues else []

    def is_busy(self) -> bool:
        has_frames = self._frames_out.queues or self._frames_in.queues
        return bool(has_frames or self._bulk_out.queues or self._bulk_in.queues)

    def max_sleep(self, idle: float) -> float:
        """Poll nonstop at first and then less and less often, as MPI cannot wake a thread."""
        if idle < _SPIN_SECONDS:
            return 0.0
        return min(idle / 16, _MAX_BUSY_SLEEP_SECONDS if self.is_busy() else _MAX_SLEEP_SECONDS)

    def close(self) -> None:
        self._comm.Free()
