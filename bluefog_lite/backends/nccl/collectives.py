"""The collectives on the GPU.

NCCL hangs if the ranks' calls differ, so a barrier on the host first compares descriptions of the
calls. A second barrier confirms the transfer, as `queue.py` explains. Each function allocates its
output before the first barrier, so that a rank that runs out of memory has promised nothing.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bluefog_lite.backends import host
from bluefog_lite.backends.algorithms import Blocks, doubling
from bluefog_lite.backends.host.collectives import raise_for_a_lost_root
from bluefog_lite.backends.layout import layout_for, summed_type
from bluefog_lite.backends.nccl.call import GpuCall
from bluefog_lite.backends.nccl.flat import GpuBytes
from bluefog_lite.backends.nccl.transfer import Transfer
from bluefog_lite.backends.operand import Operand
from bluefog_lite.backends.two_stage import Route, TwoStageMean
from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Segment, Task
from bluefog_lite.group.barrier import barrier_exchanges
from bluefog_lite.transport.nccl import NcclTransport


def allreduce(
    call: GpuCall, operand: Operand, average: bool, local: bool, algorithm: str
) -> Handle[Any]:
    """Implement `Backend.allreduce`. NCCL chooses the algorithm itself."""
    queue, kind = call.queue, "allreduce within the machine" if local else "allreduce"
    description = f"{kind} {operand.describe_sum(average)} {operand.layout.text}"
    wide = layout_for(tuple((_nccl_type(dtype), shape) for dtype, shape in operand.layout.specs))
    flat = GpuBytes(call, kept_for_a_retry(call, operand), layout=wide)
    out = flat.output()

    def launch() -> None:
        transport = queue.machine if local else queue.everyone
        reduce_segments(transport, out, flat.bytes, wide.segments, average)

    task = Task(description, [], partial(flat.deliver, out))
    on_host = partial(host.allreduce, call, operand, average, local, "auto")
    return _run(call, task, [flat.bytes], launch, on_host, local, out)


def broadcast(call: GpuCall, operand: Operand, root: int) -> Handle[Any]:
    """Implement `Backend.broadcast`."""
    on_host = partial(host.broadcast, call, operand, root)
    is_root = call.engine.rank == root
    may_alias = None if is_root else True  # Only the root's tensor is read.
    flat = GpuBytes(call, kept_for_a_retry(call, operand), may_alias)
    out = flat.bytes if is_root and operand.in_place else flat.output()

    def launch() -> None:
        if root in call.view.job_ranks:
            call.queue.everyone.broadcast(out, flat.bytes, root)

    def finish() -> Any:
        if root not in call.view.job_ranks:
            raise_for_a_lost_root(root)
        return operand.given if is_root and operand.in_place else flat.deliver(out)

    task = Task(f"broadcast from rank {root} of {operand.layout.text}", [], finish)
    return _run(call, task, [flat.bytes], launch, on_host)


def allgather(call: GpuCall, operand: Operand) -> Handle[Any]:
    """Implement `Backend.allgather`. The ranks first gather the lengths of their tensors.

    `lengths[rank][i]` is the number of rows of that rank's tensor i, and `sizes[i][rank]` is the
    number of its bytes.
    """
    queue, ranks, size = call.queue, call.view.job_ranks, len(call.view.job_ranks)
    own_lengths, rows, text = operand.rows()
    flat = GpuBytes(call, kept_for_a_retry(call, operand))
    count, table = len(own_lengths), memoryview(array("q", own_lengths * size))
    lengths = [table[each * count : (each + 1) * count] for each in range(size)]
    cuts = [each * count * table.itemsize for each in range(size + 1)]
    blocks = Blocks(Buffer(table.cast("B")), cuts, ranks, call.engine.rank)
    sizes: list[list[int]] = []
    outs: list[torch.Tensor] = []

    def allocate() -> None:
        for index, (dtype, row) in enumerate(rows):
            sizes.append([each[index] * math.prod(row) * dtype.itemsize for each in lengths])
            outs.append(queue.gpu.empty(sum(sizes[-1])))

    def launch() -> None:
        for out, span, by_rank in zip(outs, flat.layout.spans, sizes, strict=True):
            queue.everyone.allgather(out, flat.bytes[slice(*span)], by_rank)

    def finish() -> Any:
        queue.gpu.hand_back(outs)
        results = []
        for index, ((dtype, row), like) in enumerate(zip(rows, operand.tensors, strict=True)):
            length = sum(each[index] for each in lengths)
            results.append(outs[index].view(dtype).view(length, *row).to(like.device))
        return results if operand.is_list else results[0]

    steps = [*blocks.exchanges(doubling(blocks.index, size)), Exchange(prepare=allocate)]
    task = Task(f"allgather {text}", steps, finish)
    return _run(call, task, [flat.bytes], launch, partial(host.allgather, call, operand))


def reduce_scatter(call: GpuCall, operand: Operand, average: bool) -> Handle[Any]:
    """Implement `Backend.reduce_scatter`. NCCL needs equal parts, so short ones are padded.

    Each rank gets `short` rows, and the first `longer` ranks get one more.
    """
    queue, ranks = call.queue, call.view.job_ranks
    index, size = ranks.index(call.engine.rank), len(ranks)
    description = f"reduce_scatter {operand.describe_sum(average)} {operand.layout.text}"
    inputs, outs, lengths = [], [], []
    for tensor in kept_for_a_retry(call, operand).values():
        (short, longer), row = divmod(len(tensor), size), tensor.shape[1:]
        shape, dtype = (size, short + bool(longer), *row), _nccl_type(tensor.dtype)
        inputs.append(padded := torch.empty(shape, dtype=dtype, device=queue.gpu.device))
        first, rest = tensor.detach().tensor_split([longer * (short + 1)])
        if longer:
            padded[:longer].copy_(first.reshape(longer, short + 1, *row))
        padded[longer:, :short].copy_(rest.reshape(size - longer, short, *row))
        outs.append(queue.gpu.empty(padded[0].nbytes).view(dtype).view(shape[1:]))
        lengths.append(short + (index < longer))

    def launch() -> None:
        for out, padded in zip(outs, inputs, strict=True):
            queue.everyone.reduce_scatter(out, padded, average)

    def finish() -> Any:
        queue.gpu.hand_back(outs)
        parts = zip(outs, lengths, operand.tensors, strict=True)
        results = [out[:length].to(like.device, like.dtype) for out, length, like in parts]
        return results if operand.is_list else results[0]

    on_host = partial(host.reduce_scatter, call, operand, average)
    return _run(call, Task(description, [], finish), inputs, launch, on_host)


def two_stage_mean(call: GpuCall, mean: TwoStageMean) -> Handle[Any]:
    """Implement `Backend.two_stage_mean`. The ranks first gather their tokens on the host."""
    queue, rank, ranks = call.queue, call.engine.rank, call.view.job_ranks
    tokens = array("q", [mean.token or 0] * len(ranks))
    cuts = range(0, tokens.itemsize * len(ranks) + 1, tokens.itemsize)
    blocks = Blocks(Buffer(memoryview(tokens).cast("B")), cuts, ranks, rank)

    def empty(*shape: int) -> torch.Tensor:
        dtype = mean.rows.dtype
        return queue.gpu.empty(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def launch() -> None:
        for stage in route.stages if len(set(tokens)) == 1 else ():
            queue.everyone.exchange(stage.sends.items(), stage.receives.items())
            if stage.then is not None:
                stage.then()

    def finish() -> torch.Tensor | None:
        queue.gpu.hand_back([route.result])
        return route.result.to(mean.rows.device) if len(set(tokens)) == 1 else None

    rows = mean.rows.to(queue.gpu.device)
    route = Route(mean._replace(rows=rows), rank, call.view, empty)
    steps = [] if mean.token is None else blocks.exchanges(doubling(blocks.index, len(ranks)))
    task = Task(mean.description, steps, finish)
    on_host = partial(host.two_stage_mean, call, mean)
    return _run(call, task, [rows], launch, on_host, out=route.result.view(-1).view(torch.uint8))


def kept_for_a_retry(call: GpuCall, operand: Operand) -> Operand:
    """Copy the tensors if a retry may need them after the user has overwritten them."""
    if call.may_be_retried and not (call.blocking or operand.in_place):
        operand.keep_on_device()
    return operand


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


def _run(
    call: GpuCall,
    task: Task,
    inputs: Sequence[torch.Tensor],
    launch: Callable[[], None],
    on_host: Callable[[], Handle[Any]],
    local: bool = False,
    out: torch.Tensor | None = None,
) -> Handle[Any]:
    """Add the two barriers and the transfer to a task's steps, and start the task.

    A call that may run ahead gives the bytes of its result as `out`. After an abort they are zeros.
    """
    queue, runs_ahead = call.queue, call.runs_ahead and not local
    receipt = call.new_receipt(0) if runs_ahead and not call.is_followed else None

    def launch_and_confirm() -> None:
        launch()
        if receipt is not None:
            receipt.add_up(queue.everyone)

    ranks = call.view.local if local else call.view.job_ranks
    barrier = partial(barrier_exchanges, call.engine.rank, ranks)
    transfer = Transfer(queue, launch_and_confirm, queue.gpu.take_over(inputs), len(task.exchanges))
    if runs_ahead and out is not None:
        transfer.receipt, transfer.substitutes = receipt, lambda: [(out, None)]
    if receipt is not None:
        queue.confirm_earlier_by(transfer)
    task.exchanges = [*task.exchanges, *barrier(), Exchange(sink=transfer), *barrier()]
    return call.enqueue_collective(task, transfer, on_host, local)


def _nccl_type(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int16 else summed_type(dtype)  # NCCL has no int16.
