"""The transport between GPUs: one NCCL communicator, through CuPy.

Unlike the others it carries no frames, and checks nothing. So the engine first has the ranks agree
on each call over the host's transport. Then all make their calls in one order, and one at a time.
Each call only queues work on the stream. Tensors are contiguous, and empty ones are skipped.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

_TYPES = {
    torch.int8: "NCCL_INT8",
    torch.uint8: "NCCL_UINT8",
    torch.int32: "NCCL_INT32",
    torch.int64: "NCCL_INT64",
    torch.float32: "NCCL_FLOAT32",
    torch.float64: "NCCL_FLOAT64",
}

Transfers = Iterable[tuple[int, torch.Tensor]]  # a rank, and the bytes for it or from it


def _load() -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise ImportError("CuPy cannot load the NCCL library")
    return nccl


def new_unique_id() -> bytes:
    unique_id: bytes = _load().get_unique_id()
    return unique_id


class NcclTransport:
    """Blocks until all of `ranks` have come with the same id, each with its GPU current."""

    def __init__(self, unique_id: bytes, ranks: Sequence[int], rank: int, stream: int) -> None:
        self._nccl = _load()
        self._members = {each: member for member, each in enumerate(ranks)}
        self._stream = stream
        self._comm = self._nccl.NcclCommunicator(len(ranks), unique_id, self._members[rank])

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """As one group, or two ranks that send to each other would wait for ever."""
        with self._group():
            for call, transfers in ((self._comm.send, sends), (self._comm.recv, receives)):
                for peer, tensor in transfers:
                    if tensor.nbytes:
                        call(*self._as_bytes(tensor), self._members[peer], self._stream)

    def allreduce(self, out: torch.Tensor, tensor: torch.Tensor, average: bool) -> None:
        if out.nbytes:
            self._comm.allReduce(*self._reduction(out, tensor, average))

    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor, average: bool) -> None:
        if out.nbytes:
            self._comm.reduceScatter(*self._reduction(out, tensor, average))

    def broadcast(self, out: torch.Tensor, tensor: torch.Tensor, root: int) -> None:
        """Only the root's `tensor` is read."""
        if out.nbytes:
            self._comm.broadcast(
                tensor.data_ptr(), *self._as_bytes(out), self._members[root], self._stream
            )

    def allgather(self, out: torch.Tensor, tensor: torch.Tensor, sizes: Sequence[int]) -> None:
        """`out` is bytes: so many from each rank. `tensor` may be this rank's part of it."""
        if len(set(sizes)) > 1:
            with self._group():
                for root, part in zip(self._members, torch.split(out, list(sizes)), strict=True):
                    self.broadcast(part, tensor, root)
        elif out.nbytes:
            self._comm.allGather(
                tensor.data_ptr(), out.data_ptr(), sizes[0], self._nccl.NCCL_UINT8, self._stream
            )

    def check(self) -> None:
        """Raises a RuntimeError if queued work has failed."""
        self._comm.check_async_error()

    def abort(self) -> None:
        """Ends the queued work, with whatever it has written so far."""
        self._comm.abort()

    def close(self) -> None:
        self._comm.destroy()

    @contextlib.contextmanager
    def _group(self) -> Iterator[None]:
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()

    def _as_bytes(self, tensor: torch.Tensor) -> tuple[int, int, int]:
        return tensor.data_ptr(), tensor.nbytes, self._nccl.NCCL_UINT8

    def _reduction(self, out: torch.Tensor, tensor: torch.Tensor, average: bool) -> tuple[int, ...]:
        real = out.dtype.to_real()
        count, dtype = out.nbytes // real.itemsize, getattr(self._nccl, _TYPES[real])
        op = self._nccl.NCCL_AVG if average else self._nccl.NCCL_SUM
        return tensor.data_ptr(), out.data_ptr(), count, dtype, op, self._stream
