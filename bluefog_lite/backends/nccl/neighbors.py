"""The neighbor operations on the GPU.

NCCL only moves bytes into receive buffers, as a `Handshake` arranges. Each call's `finish` then
makes the result on the caller's stream, once the transfer is known to be good.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from bluefog_lite.backends import advice, host
from bluefog_lite.backends.buckets import Bucket, BucketMix, PendingResult
from bluefog_lite.backends.layout import Layout, even_cuts, layout_for, segments_within
from bluefog_lite.backends.nccl.call import GpuCall
from bluefog_lite.backends.nccl.collectives import kept_for_a_retry, reduce_segments
from bluefog_lite.backends.nccl.flat import GpuBytes, views_of
from bluefog_lite.backends.nccl.handshake import Handshake
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import Buffer, mark_changed
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.mixing import Factors, minus_identity, with_senders_weights
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Segment
from bluefog_lite.group.view import View
from bluefog_lite.group.weights import Mixing


def average(
    call: GpuCall, kind: str, tensor: Any, mixing: Mixing, in_place: bool = False
) -> Handle[Any]:
    """Implement `Backend.average`."""
    operand = Operand(call.engine, tensor, in_place)
    operand.require_averageable()
    flat = GpuBytes(call, operand)
    own, handshake = flat.bytes, _handshake_for(call, flat.bytes, mixing)

    def finish() -> Any:
        received = handshake.received(kind)
        inputs, factors = _terms(handshake, mixing, mixing.sources, own, received)
        out = own
        if flat.is_alias and not in_place:
            out = next(iter(received.values())) if received else torch.empty_like(own)
        _mix(out, inputs, factors, flat.layout.segments)
        return mark_changed(tensor) if flat.is_alias and in_place else flat.deliver(out)

    return _start(call, handshake, f"{kind} {flat.layout.text}", advice.WEIGHTS, finish)


def start_mix(call: GpuCall, bucket: Bucket, mixing: Mixing) -> BucketMix:
    """Implement `Backend.start_mix`, with one kernel for the snapshot and one for the mix."""
    snapshot = bucket.flat_on(call.queue.gpu.device)
    own = snapshot.view(torch.uint8)
    handshake = _handshake_for(call, own, mixing)

    def apply(received: dict[int, torch.Tensor]) -> None:
        inputs, row = _terms(handshake, mixing, mixing.sources, own, received)
        weights = minus_identity(row, mixing.position)
        if any(weights):
            bucket.add_flats([each.view(bucket.dtype) for each in inputs], weights)

    finish = partial(handshake.received, "optimizer.step")
    return PendingResult(_start(call, handshake, bucket.description, advice.STEPS, finish), apply)


def hierarchical_average(
    call: GpuCall, operand: Operand, mixing_in: Callable[[View], Mixing]
) -> Handle[Any]:
    """Implement `Backend.hierarchical_average`.

    Each machine takes its mean. Each of its first ranks then mixes one slice of that mean with the
    other machines, and an allgather within the machine puts the slices together.
    """
    kind, view, mixing = "hierarchical_neighbor_allreduce", call.view, mixing_in(call.view)
    machines, local = dict(zip(view.machine_numbers, view.machines, strict=True)), view.local
    flat = GpuBytes(call, kept_for_a_retry(call, operand), False, operand.layout.widened)
    index, slices = local.index(call.engine.rank), min(map(len, view.machines))
    cuts = even_cuts(len(flat.bytes), slices) + [len(flat.bytes)] * (len(local) - slices)
    own = flat.bytes[cuts[index] : cuts[index + 1]]
    handshake, sources = Handshake(call, {}, []), []
    if index < slices:
        weights = {machines[to][index]: weight for to, weight in mixing.destinations.items()}
        sources = [machines[source][index] for source in mixing.sources]
        senders = [machines[sender][index] for sender in mixing.senders]
        handshake = Handshake(call, dict.fromkeys(weights, own), sources, weights, senders)

    def launch() -> None:
        transport, segments = call.queue.machine, flat.layout.segments
        reduce_segments(transport, flat.bytes, flat.bytes, segments, average=True)
        handshake.exchange()
        if index < slices and handshake.problem() is None:
            terms = _terms(handshake, mixing, sources, own, handshake.inboxes)
            _mix(own, *terms, segments_within(segments, cuts[index], cuts[index + 1]))
        transport.allgather(flat.bytes, own, [cuts[i + 1] - cuts[i] for i in range(len(local))])

    def finish() -> Any:
        handshake.require_success(kind)
        handshake.require_no_late_failure()
        return flat.deliver(flat.bytes)

    description = f"{kind} {operand.layout.text}"
    task, transfer = handshake.team_task(
        description, advice.MACHINE_WEIGHTS, local, flat.bytes, launch
    )
    task.finish = finish
    on_host = partial(host.hierarchical_average, call, operand, mixing_in)
    return call.enqueue_collective(task, transfer, on_host)


def neighbor_allgather(
    call: GpuCall,
    operand: Operand,
    sources: list[int],
    destinations: list[int],
    addressed: bool,
    replace_lost: bool = False,
) -> Handle[Any]:
    """Implement `Backend.neighbor_allgather`.

    The offers carry the lengths of the tensors, and those tensors of a list that are on the host.
    """
    engine, rank, (own_lengths, rows, text) = call.engine, call.engine.rank, operand.rows()
    on_host = [i for i, each in enumerate(operand.tensors) if not each.is_cuda]
    on_gpu = [i for i, each in enumerate(operand.tensors) if each.is_cuda]

    def layout_of(lengths: Sequence[int], indices: list[int]) -> Layout:
        return layout_for(tuple((rows[i][0], (lengths[i], *rows[i][1])) for i in indices))

    part = Operand(engine, [operand.tensors[i] for i in on_gpu]) if on_host else operand
    own, layout = GpuBytes(call, part).bytes, layout_of(own_lengths, on_host)
    host_bytes, table = bytearray(layout.nbytes), array("q", own_lengths).tobytes()
    layout.pack([operand.tensors[i] for i in on_host], Buffer(memoryview(host_bytes)), engine.mixer)
    messages = {peer: own for peer in destinations if peer != rank}
    peers, own_extra = [peer for peer in sources if peer != rank], bytearray(table) + host_bytes
    handshake = Handshake(call, messages, peers, extra=bytes(own_extra), own=own)

    def tensors_in(flat: torch.Tensor, extra: bytearray) -> dict[int, torch.Tensor]:
        lengths, rest = array("q", extra[: len(table)]), memoryview(extra[len(table) :])
        from_gpu = views_of(flat, layout_of(lengths, on_gpu))
        theirs = layout_of(lengths, on_host)
        from_host = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in theirs.specs]
        theirs.unpack(Buffer(rest), from_host, engine.mixer)
        return dict(zip(on_gpu + on_host, from_gpu + from_host, strict=True))

    def finish() -> Any:
        received, parts = handshake.received("neighbor_allgather"), []
        for source in sources:
            if source in received:
                parts.append(tensors_in(received[source], handshake.offers[source].extra))
            elif source == rank or replace_lost:
                parts.append(tensors_in(own, own_extra))
        results = []
        for index, like in enumerate(operand.tensors):
            pieces = [each[index] for each in parts] or [like.new_empty(0, *rows[index][1])]
            is_whole = len(sources) == len(received) == 1 and not operand.is_list
            whole = pieces[0] if is_whole else torch.cat(pieces)
            results.append(whole if index in on_host else whole.to(like.device))
        return results if operand.is_list else results[0]

    description = f"neighbor_allgather {text}"
    if on_host:
        description += f", {on_host} on the host"
    return _start(call, handshake, description, advice.RANKS, finish)


def swap(call: GpuCall, kind: str, messages: dict[int, torch.Tensor]) -> Handle[Any]:
    """Implement `Backend.swap`."""
    handshake = Handshake(call, messages, list(messages))

    def finish() -> dict[int, torch.Tensor]:
        received = handshake.received(kind)
        return {p: received[p] if p in received else own[:0] for p, own in messages.items()}

    return _start(call, handshake, kind, advice.STEPS, finish)


def _start(
    call: GpuCall, handshake: Handshake, description: str, hint: str, finish: Callable[[], Any]
) -> Handle[Any]:
    task, transfer = handshake.task(description, hint)
    task.finish = finish
    return call.enqueue(task, transfer)


def _handshake_for(call: GpuCall, own: torch.Tensor, mixing: Mixing) -> Handshake:
    messages = dict.fromkeys(mixing.destinations, own)
    return Handshake(call, messages, mixing.sources, mixing.destinations, mixing.senders, own=own)


def _terms(
    handshake: Handshake,
    mixing: Mixing,
    sources: Sequence[int],
    own: torch.Tensor,
    received: Mapping[int, torch.Tensor],
) -> tuple[list[torch.Tensor], Factors]:
    """Return the inputs and the weights of a mix. This rank's bytes stand in for a lost source."""
    inputs = [received.get(peer, own) for peer in sources]
    inputs.insert(mixing.position, own)
    weights = [handshake.offers[peer].weight if peer in received else 1.0 for peer in sources]
    return inputs, with_senders_weights(mixing.factors, mixing.position, weights)


def _mix(
    out: torch.Tensor, inputs: list[torch.Tensor], factors: Factors, segments: Sequence[Segment]
) -> None:
    start = 0
    for dtype, stop in segments:
        kernels.mix(out[start:stop], [each[start:stop] for each in inputs], factors, dtype)
        start = stop
