"""The collectives on the GPU.

NCCL hangs if the ranks' calls differ, so each call starts with an *agreement*: a small task on the
host, mostly a barrier, that compares descriptions of the calls. `call.enqueue` then runs `launch`,
which queues the NCCL work, and later `finish`, which makes the user's result from the outputs of
`launch`. An `Operand` holds the user's tensors. `queue.everyone` and `queue.machine` are the NCCL
communicators of the whole group and of its ranks on this machine.
"""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from bluefog_lite.backends.algorithms import Blocks, doubling
from bluefog_lite.backends.layout import Layout, layout_for, summed_type
from bluefog_lite.backends.nccl.handshake import signal
from bluefog_lite.backends.nccl.queue import GpuCall
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import Buffer, mark_changed
from bluefog_lite.compute.gpu import VECTOR_BYTES
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Segment, Task
from bluefog_lite.group.barrier import barrier_exchanges
from bluefog_lite.transport.nccl import NcclTransport


class GpuBytes:
    """An operand as flat bytes on the GPU. Its copies in and out run on the caller's stream.

    Args:
        call: The call that the operand belongs to.
        operand: The user's tensors.
        may_alias: Whether the tensor stays unchanged until the call ends, so that it need not be
            copied. By default, this holds for calls that block or are in place.
        layout: The layout of the bytes, if it is not the operand's own.

    Attributes:
        is_alias: Whether `bytes` is the tensor's own memory, and not a copy.
        may_overwrite: Whether `bytes` is a copy or the call is in place, so it can take the result.
    """

    def __init__(
        self,
        call: GpuCall,
        operand: Operand,
        may_alias: bool | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.layout = layout = layout or operand.layout
        self._operand, self._gpu = operand, call.queue.gpu
        tensor, device = operand.given, self._gpu.device
        self.is_alias = (
            ((call.blocking or operand.in_place) if may_alias is None else may_alias)
            and not operand.is_list
            and (tensor.device, tensor.dtype) == (device, layout.specs[0][0])
            and tensor.is_contiguous()
            and not (tensor.is_neg() or tensor.is_conj() or tensor.data_ptr() % VECTOR_BYTES)
        )
        if self.is_alias:
            self.bytes = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
        else:
            self.bytes = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
            for view, each in zip(self._views(self.bytes), operand.tensors, strict=True):
                view.copy_(each.detach())
        self.may_overwrite = operand.in_place or not self.is_alias

    def output(self) -> torch.Tensor:
        """Return bytes for the result, which are the input's if those may be overwritten."""
        return self.bytes if self.may_overwrite else self._gpu.empty(len(self.bytes))

    def deliver(self, result: torch.Tensor) -> Any:
        """Return the values in these bytes, in the user's tensors or in new ones."""
        operand = self._operand
        if operand.in_place and result is self.bytes and self.is_alias:
            return mark_changed(operand.given)
        if operand.in_place:
            operand.overwrite_with(self._views(result))
            return operand.given
        pairs = zip(self._views(result), operand.tensors, strict=True)
        results = [view.to(t.device, t.dtype, copy=operand.is_list) for view, t in pairs]
        return results if operand.is_list else results[0]

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        places = zip(self.layout.specs, self.layout.spans, strict=True)
        return [flat[slice(*span)].view(dtype).view(shape) for (dtype, shape), span in places]


def allreduce(
    call: GpuCall, operand: Operand, average: bool, local: bool, algorithm: str
) -> Handle[Any]:
    """Implement `Backend.allreduce`. NCCL chooses the algorithm itself."""
    queue, kind = call.queue, f"allreduce{' within the machine' * local}"
    description = f"{kind} {operand.describe_sum(average)} {operand.layout.text}"
    wide = layout_for(tuple((_nccl_type(dtype), shape) for dtype, shape in operand.layout.specs))
    flat = GpuBytes(call, operand, layout=wide)

    def launch() -> list[torch.Tensor]:
        out, transport = flat.output(), queue.machine if local else queue.everyone
        reduce_segments(transport, out, flat.bytes, wide.segments, average)
        return [out]

    agreement = _barrier(call, description)
    if local:
        agreement.exchanges = [signal([r for r in call.view.local if r != call.engine.rank])]
    return call.enqueue(agreement, [flat.bytes], launch, flat.deliver)


def broadcast(call: GpuCall, operand: Operand, root: int) -> Handle[Any]:
    """Implement `Backend.broadcast`."""
    is_root = call.engine.rank == root
    flat = GpuBytes(call, operand, may_alias=None if is_root else True)  # Only the root's is read.

    def launch() -> list[torch.Tensor]:
        call.queue.everyone.broadcast(out := flat.output(), flat.bytes, root)
        return [out]

    def finish(out: torch.Tensor) -> Any:
        return operand.given if is_root and operand.in_place else flat.deliver(out)

    agreement = _barrier(call, f"broadcast from rank {root} of {operand.layout.text}")
    return call.enqueue(agreement, [flat.bytes], launch, finish)


def allgather(call: GpuCall, operand: Operand) -> Handle[Any]:
    """Implement `Backend.allgather`. The agreement gathers the lengths of all ranks' tensors.

    `lengths[rank][i]` is the number of rows of that rank's tensor i. The agreement fills in the
    other ranks' entries, so they are valid only from `launch` on.
    """
    queue, ranks, size = call.queue, call.group.ranks, call.group.size
    (own_lengths, _, text), flat = operand.rows(), GpuBytes(call, operand)
    count, table = len(own_lengths), memoryview(array("q", own_lengths * size))
    lengths = [table[each * count : (each + 1) * count] for each in range(size)]
    cuts = [each * count * table.itemsize for each in range(size + 1)]
    blocks = Blocks(Buffer(table.cast("B")), cuts, ranks, call.engine.rank)
    steps = blocks.exchanges(doubling(blocks.index, size)) or [Exchange()]

    def launch() -> list[torch.Tensor]:
        outs = []
        for span, sizes in zip(flat.layout.spans, gathered_sizes(operand, lengths), strict=True):
            outs.append(queue.gpu.empty(sum(sizes)))
            queue.everyone.allgather(outs[-1], flat.bytes[slice(*span)], sizes)
        return outs

    def finish(*outs: torch.Tensor) -> Any:
        return gathered_tensors(operand, outs, lengths)

    return call.enqueue(Task(f"allgather {text}", steps), [flat.bytes], launch, finish)


def reduce_scatter(call: GpuCall, operand: Operand, average: bool) -> Handle[Any]:
    """Implement `Backend.reduce_scatter`. NCCL needs equal parts, so short ones are padded.

    Each rank gets `short` rows, and the first `longer` ranks get one more.
    """
    queue, rank, size = call.queue, call.group.rank, call.group.size
    description = f"reduce_scatter {operand.describe_sum(average)} {operand.layout.text}"
    inputs, lengths = [], []
    for tensor in operand.tensors:
        (short, longer), row = divmod(len(tensor), size), tensor.shape[1:]
        shape, dtype = (size, short + bool(longer), *row), _nccl_type(tensor.dtype)
        inputs.append(padded := torch.empty(shape, dtype=dtype, device=queue.gpu.device))
        first, rest = tensor.detach().tensor_split([longer * (short + 1)])
        if longer:
            padded[:longer].copy_(first.reshape(longer, short + 1, *row))
        padded[longer:, :short].copy_(rest.reshape(size - longer, short, *row))
        lengths.append(short + (rank < longer))

    def launch() -> list[torch.Tensor]:
        outs = [queue.gpu.empty(t[0].nbytes).view(t.dtype).view(t.shape[1:]) for t in inputs]
        for out, padded in zip(outs, inputs, strict=True):
            queue.everyone.reduce_scatter(out, padded, average)
        return outs

    def finish(*outs: torch.Tensor) -> Any:
        parts = zip(outs, lengths, operand.tensors, strict=True)
        results = [out[:length].to(like.device, like.dtype) for out, length, like in parts]
        return results if operand.is_list else results[0]

    return call.enqueue(_barrier(call, description), inputs, launch, finish)


def reduce_segments(
    transport: NcclTransport,
    out: torch.Tensor,
    flat: torch.Tensor,
    segments: Sequence[Segment],
    average: bool,
) -> None:
    """Queue one allreduce for each dtype in the bytes `flat`."""
    start = 0
    for dtype, stop in segments:
        transport.allreduce(out[start:stop].view(dtype), flat[start:stop].view(dtype), average)
        start = stop


def gathered_sizes(operand: Operand, lengths: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the bytes by tensor and source, from the numbers of rows by source and tensor."""
    return [
        [each[index] * math.prod(row) * dtype.itemsize for each in lengths]
        for index, (dtype, row) in enumerate(operand.rows()[1])
    ]


def gathered_tensors(
    operand: Operand, outs: Sequence[torch.Tensor], lengths: Sequence[Sequence[int]]
) -> Any:
    """Return the result of a gather, from the gathered bytes of each of the operand's tensors."""
    results = []
    for index, (dtype, row) in enumerate(operand.rows()[1]):
        rows = sum(each[index] for each in lengths)
        results.append(outs[index].view(dtype).view(rows, *row).to(operand.tensors[index].device))
    return results if operand.is_list else results[0]


def _barrier(call: GpuCall, description: str) -> Task:
    return Task(description, barrier_exchanges(call.engine.rank, call.view.job_ranks))


def _nccl_type(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int16 else summed_type(dtype)  # NCCL has no int16.
