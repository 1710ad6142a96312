"""The transport between GPUs: a thin wrapper around one NCCL communicator, through CuPy.

This is not a `Transport`: it carries no frames, and NCCL does not check that the ranks make
matching calls. So the ranks first agree on each call through the host's transport. Then all ranks
make their NCCL calls in the same order, one at a time.

A call only queues work on a CUDA stream. Tensors must be contiguous, and empty ones are skipped.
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

Transfers = Iterable[tuple[int, torch.Tensor]]  # Pairs of a peer and the tensor to send or fill.


def _import_nccl() -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise ImportError("CuPy cannot load the NCCL library")
    return nccl


def nccl_version() -> tuple[int, int, int]:
    """Return the version of the library that is loaded, which may not be the one of the build."""
    code = _import_nccl().get_version()
    return code // 10_000, code // 100 % 100, code % 100


def new_unique_id() -> bytes:
    """Return the id for a communicator. One rank makes it, and sends it to the others."""
    unique_id: bytes = _import_nccl().get_unique_id()
    return unique_id


class NcclTransport:
    """An NCCL communicator among `ranks`, which queues its work on the CUDA stream `stream`.

    The constructor blocks until all of `ranks` have called it with the same `unique_id`. Each must
    have made its own GPU the current device. The methods take ranks as they appear in `ranks`, and
    translate them to NCCL's numbering.
    """

    def __init__(self, unique_id: bytes, ranks: Sequence[int], rank: int, stream: int) -> None:
        self._nccl = _import_nccl()
        self._nccl_ranks = {member: index for index, member in enumerate(ranks)}
        self._stream, self.size = stream, len(ranks)
        self._comm = self._nccl.NcclCommunicator(len(ranks), unique_id, self._nccl_ranks[rank])

    def try_out(self, scratch: torch.Tensor) -> None:
        """Queue two collectives on a few bytes, for which NCCL connects its trees and its rings."""
        self.allreduce(scratch, scratch, average=False)
        self.broadcast(scratch, scratch, next(iter(self._nccl_ranks)))

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """Make the calls as one NCCL group, or ranks that send to each other would deadlock."""
        with self._group():
            for call, transfers in ((self._comm.send, sends), (self._comm.recv, receives)):
                for peer, tensor in transfers:
                    if tensor.nbytes:
                        call(*self._as_bytes(tensor), self._nccl_ranks[peer], self._stream)

    def allreduce(self, out: torch.Tensor, tensor: torch.Tensor, average: bool) -> None:
        """Write the sum or the mean of `tensor` over all ranks to `out`."""
        if out.nbytes:
            self._comm.allReduce(*self._reduce_args(out, tensor, average))

    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor, average: bool) -> None:
        """Write this rank's slice of the sum or the mean of `tensor` to `out`."""
        if out.nbytes:
            self._comm.reduceScatter(*self._reduce_args(out, tensor, average))

    def broadcast(self, out: torch.Tensor, tensor: torch.Tensor, root: int) -> None:
        """Copy the `tensor` of the rank `root` to `out`. Other ranks' `tensor` is not read."""
        if out.nbytes:
            self._comm.broadcast(
                tensor.data_ptr(), *self._as_bytes(out), self._nccl_ranks[root], self._stream
            )

    def allgather(self, out: torch.Tensor, tensor: torch.Tensor, sizes: Sequence[int]) -> None:
        """Concatenate the `tensor` of all ranks in `out`, which is a tensor of bytes.

        `sizes` gives the number of bytes from each rank. `tensor` may be this rank's own part of
        `out`. NCCL's allgather needs equal sizes, so unequal parts are broadcast one by one.
        """
        if len(set(sizes)) > 1:
            with self._group():
                for root, part in zip(self._nccl_ranks, torch.split(out, list(sizes)), strict=True):
                    self.broadcast(part, tensor, root)
        elif out.nbytes:
            self._comm.allGather(
                tensor.data_ptr(), out.data_ptr(), sizes[0], self._nccl.NCCL_UINT8, self._stream
            )

    def check(self) -> None:
        """Raise a RuntimeError if any queued work has failed."""
        self._comm.check_async_error()

    def abort(self) -> None:
        """Stop the queued work at once. Its outputs may be partly written."""
        self._comm.abort()

    def close(self) -> None:
        self._comm.destroy()

    @contextlib.contextmanager
    def _group(self) -> Iterator[None]:
        """Make the NCCL calls within the `with` block run together."""
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()

    def _as_bytes(self, tensor: torch.Tensor) -> tuple[int, int, int]:
        """Return the address, count and type with which NCCL treats a tensor as plain bytes."""
        return tensor.data_ptr(), tensor.nbytes, self._nccl.NCCL_UINT8

    def _reduce_args(
        self, out: torch.Tensor, tensor: torch.Tensor, average: bool
    ) -> tuple[int, ...]:
        """Return NCCL's arguments for a reduction. A complex number counts as two real ones."""
        real = out.dtype.to_real()
        count, dtype = out.nbytes // real.itemsize, getattr(self._nccl, _TYPES[real])
        op = self._nccl.NCCL_AVG if average else self._nccl.NCCL_SUM
        return tensor.data_ptr(), out.data_ptr(), count, dtype, op, self._stream
