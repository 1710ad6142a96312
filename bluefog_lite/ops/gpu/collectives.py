"""Global operations on the GPU. Ranks compare their calls on the host, and NCCL does the rest."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.fusion import layout_for
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.sinks import Segment
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.algorithms.halving_doubling import doubling
from bluefog_lite.ops.blocks import Blocks
from bluefog_lite.ops.gathering import Gathering
from bluefog_lite.ops.gpu.calls import GpuCall
from bluefog_lite.ops.gpu.flat import Flat
from bluefog_lite.ops.gpu.handshake import signal
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.summing import describe_sum, summed_type
from bluefog_lite.runtime.barrier import barrier_exchanges
from bluefog_lite.transport.nccl import NcclTransport


def start_allreduce(
    call: GpuCall, operand: Operand, average: bool, local: bool, may_lend: bool, in_place: bool
) -> Handle[Any]:
    context, queue = call.context, call.queue
    how = f"{' within the machine' * local} {describe_sum(operand, average)}"
    wide = layout_for(tuple((_nccl_type(dtype), shape) for dtype, shape in operand.layout.specs))
    flat = Flat(queue.gpu, operand, may_lend, wide)
    mates = [rank for rank in context.machines.ranks_beside(context.rank) if rank != context.rank]

    def launch() -> list[torch.Tensor]:
        out = queue.gpu.empty(wide.nbytes) if flat.is_lent and not in_place else flat.bytes
        transport = queue.machine if local else queue.everyone
        reduce_segments(transport, out, flat.bytes, wide.segments, average)
        return [out]

    steps = [signal(mates)] if local else barrier_exchanges(context.rank, call.members.ranks)
    agreement = Task(f"allreduce{how} {operand.layout.text}", steps)
    return call.run(agreement, [flat.bytes], launch, lambda out: flat.deliver(out, in_place))


def start_broadcast(
    call: GpuCall, description: str, operand: Operand, root: int, may_lend: bool, in_place: bool
) -> Handle[Any]:
    queue, is_root = call.queue, call.context.rank == root
    flat = Flat(queue.gpu, operand, may_lend or not is_root)

    def launch() -> list[torch.Tensor]:
        out = queue.gpu.empty(len(flat.bytes)) if flat.is_lent and not in_place else flat.bytes
        queue.everyone.broadcast(out, flat.bytes, root)
        return [out]

    def finish(out: torch.Tensor) -> Any:
        return operand.given if is_root and in_place else flat.deliver(out, in_place)

    return call.run(
        Task(description, barrier_exchanges(call.context.rank, call.members.ranks)),
        [flat.bytes],
        launch,
        finish,
    )


def start_allgather(call: GpuCall, operand: Operand, may_lend: bool) -> Handle[Any]:
    """Gathering the table of all lengths on the host also compares the calls."""
    rank, size, queue = call.context.rank, call.context.size, call.queue
    gathering, flat = Gathering(call.context.engine, operand), Flat(queue.gpu, operand, may_lend)
    count = len(gathering.lengths)
    table = memoryview(array("q", gathering.lengths * size))
    lengths = [table[each * count : (each + 1) * count] for each in range(size)]
    cuts = [each * count * table.itemsize for each in range(size + 1)]
    steps = Blocks(Buffer(table.cast("B")), cuts, range(size), rank).exchanges(doubling(rank, size))

    def launch() -> list[torch.Tensor]:
        outs = []
        for index, (dtype, row) in enumerate(gathering.row_specs):
            sizes = [each[index] * math.prod(row) * dtype.itemsize for each in lengths]
            outs.append(queue.gpu.empty(sum(sizes)))
            queue.everyone.allgather(outs[-1], flat.bytes[slice(*flat.layout.spans[index])], sizes)
        return outs

    agreement = Task(f"allgather {gathering.text}", steps or [Exchange()])
    return call.run(
        agreement, [flat.bytes], launch, lambda *outs: joined(operand, gathering, outs, lengths)
    )


def start_reduce_scatter(
    call: GpuCall, description: str, operand: Operand, average: bool
) -> Handle[Any]:
    """NCCL needs equal parts, so the shorter ones are padded by a row."""
    rank, size, queue = call.context.rank, call.context.size, call.queue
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
        outs = [
            queue.gpu.empty(each[0].nbytes).view(each.dtype).view(each.shape[1:]) for each in inputs
        ]
        for out, padded in zip(outs, inputs, strict=True):
            queue.everyone.reduce_scatter(out, padded, average)
        return outs

    def finish(*outs: torch.Tensor) -> Any:
        parts = zip(outs, lengths, operand.tensors, strict=True)
        results = [out[:length].to(like.device, like.dtype) for out, length, like in parts]
        return results if operand.is_list else results[0]

    return call.run(
        Task(description, barrier_exchanges(call.context.rank, call.members.ranks)),
        inputs,
        launch,
        finish,
    )


def reduce_segments(
    transport: NcclTransport,
    out: torch.Tensor,
    flat: torch.Tensor,
    segments: Sequence[Segment],
    average: bool,
) -> None:
    start = 0
    for dtype, stop in segments:
        transport.allreduce(out[start:stop].view(dtype), flat[start:stop].view(dtype), average)
        start = stop


def joined(
    operand: Operand,
    gathering: Gathering,
    outs: Sequence[torch.Tensor],
    lengths: Sequence[Sequence[int]],
) -> Any:
    """A gather's result, from the bytes of each tensor and each source's lengths."""
    results = [
        outs[index].view(dtype).view(sum(each[index] for each in lengths), *row).to(like.device)
        for index, ((dtype, row), like) in enumerate(
            zip(gathering.row_specs, operand.tensors, strict=True)
        )
    ]
    return results if operand.is_list else results[0]


def _nccl_type(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int16 else summed_type(dtype)
