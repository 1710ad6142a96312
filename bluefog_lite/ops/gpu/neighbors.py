"""Neighbor operations on the GPU. A round's sends and receives are one NCCL group."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from bluefog_lite.compute.mixing import with_senders_weights
from bluefog_lite.engine.fusion import layout_for, segments_within
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.link import BYTES_SENT
from bluefog_lite.engine.sinks import Segment
from bluefog_lite.ops.blocks import even_cuts
from bluefog_lite.ops.gathering import Gathering
from bluefog_lite.ops.gpu.calls import GpuCall
from bluefog_lite.ops.gpu.collectives import joined, reduce_segments
from bluefog_lite.ops.gpu.flat import Flat
from bluefog_lite.ops.gpu.handshake import Handshake
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.summing import widened
from bluefog_lite.ops.weights import Mixing


def start_average(
    call: GpuCall, kind: str, operand: Operand, mixing: Mixing, may_lend: bool, in_place: bool
) -> Handle[Any]:
    """With `may_lend`, the caller leaves the tensor alone until it has waited."""
    flat = Flat(call.queue.gpu, operand, may_lend)
    handshake = Handshake(call.context.rank, mixing.destinations, mixing.sources, mixing.senders)
    out = flat.bytes if in_place or not flat.is_lent else None

    def launch() -> list[torch.Tensor]:
        return [_mix_with_peers(call, handshake, mixing, flat.bytes, flat.layout.segments, out)]

    def finish(result: torch.Tensor) -> Any:
        handshake.require_whole(kind)
        return flat.deliver(result, in_place)

    advice = "src_weights here must mirror dst_weights there."
    return call.run(
        handshake.task(f"{kind} {flat.layout.text}", advice), [flat.bytes], launch, finish
    )


def start_hierarchical(call: GpuCall, kind: str, operand: Operand, mixing: Mixing) -> Handle[Any]:
    """The machine's mean; each of its first ranks mixes one lane with other machines; a gather."""
    context, machine = call.context, call.queue.machine
    machines, near = context.machines.members, context.machines.ranks_beside(context.rank)
    flat = Flat(call.queue.gpu, operand, False, layout_for(widened(operand.layout.specs)))
    lane, lanes = near.index(context.rank), min(map(len, machines))
    cuts = even_cuts(0, len(flat.bytes), lanes) + [len(flat.bytes)] * (len(near) - lanes)
    own = flat.bytes[cuts[lane] : cuts[lane + 1]]
    segments = segments_within(flat.layout.segments, cuts[lane], cuts[lane + 1])
    handshake = Handshake(context.rank, {}, [])
    if lane < lanes:
        handshake = Handshake(
            context.rank,
            {machines[to][lane]: weight for to, weight in mixing.destinations.items()},
            [machines[source][lane] for source in mixing.sources],
            [machines[sender][lane] for sender in mixing.senders],
        )

    def launch() -> list[torch.Tensor]:
        handshake.require_team(near)
        reduce_segments(machine, flat.bytes, flat.bytes, flat.layout.segments, average=True)
        if lane < lanes:
            _mix_with_peers(call, handshake, mixing, own, segments, own)
        machine.allgather(flat.bytes, own, [cuts[i + 1] - cuts[i] for i in range(len(near))])
        return [flat.bytes]

    def finish(result: torch.Tensor) -> Any:
        handshake.require_whole(kind)
        return flat.deliver(result, in_place=False)

    advice = "src_machine_weights here must mirror dst_machine_weights there."
    agreement = handshake.task(f"{kind} {operand.layout.text}", advice, team=near)
    return call.run(agreement, [flat.bytes], launch, finish)


def start_gather(
    call: GpuCall, operand: Operand, sources: list[int], destinations: list[int], may_lend: bool
) -> Handle[Any]:
    rank, gpu = call.context.rank, call.queue.gpu
    gathering, flat = Gathering(call.context.engine, operand), Flat(gpu, operand, may_lend)
    parts = [flat.bytes[start:stop] for start, stop in flat.layout.spans]
    handshake = Handshake(
        rank,
        {peer: 1.0 for peer in destinations if peer != rank},
        [peer for peer in sources if peer != rank],
        note=array("q", gathering.lengths).tobytes(),
    )
    lengths: list[Sequence[int]] = []  # of each source's tensors

    def launch() -> list[torch.Tensor]:
        terms, own = handshake.terms, [rank] * (rank in sources)
        lengths.extend(
            array("q", terms[s].note) if s != rank else gathering.lengths for s in sources
        )
        outs, receives, agreed = [], [], {*handshake.sources(), *own}
        for index, (dtype, row) in enumerate(gathering.row_specs):
            sizes = [each[index] * math.prod(row) * dtype.itemsize for each in lengths]
            outs.append(gpu.empty(sum(sizes)))
            places = zip(sources, torch.split(outs[-1], sizes), strict=True) if sources else []
            receives += [(source, place) for source, place in places if source in agreed]
        _exchange(
            call, [(to, part) for part in parts for to in handshake.destinations() + own], receives
        )
        return outs

    def finish(*outs: torch.Tensor) -> Any:
        handshake.require_whole("neighbor_allgather")
        return joined(operand, gathering, outs, lengths)

    advice = "src_ranks here must mirror dst_ranks there."
    agreement = handshake.task(f"neighbor_allgather {gathering.text}", advice)
    return call.run(agreement, [flat.bytes], launch, finish)


def _mix_with_peers(
    call: GpuCall,
    handshake: Handshake,
    mixing: Mixing,
    own: torch.Tensor,
    segments: Sequence[Segment],
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Without `out`, the result takes the place of a received tensor."""
    gpu, sources = call.queue.gpu, handshake.sources()
    inputs = [gpu.empty(len(own)) for _ in sources]
    receives = list(zip(sources, inputs, strict=True))
    _exchange(call, [(peer, own) for peer in handshake.destinations()], receives)
    if not handshake.is_whole():
        return own
    if out is None:
        out = inputs[0] if inputs else gpu.empty(len(own))
    theirs = [handshake.terms[peer].weight for peer in sources]
    factors, start = with_senders_weights(mixing.factors, mixing.position, theirs), 0
    inputs.insert(mixing.position, own)
    for dtype, stop in segments:
        gpu.mix(out[start:stop], [each[start:stop] for each in inputs], factors, dtype)
        start = stop
    return out


def _exchange(
    call: GpuCall, sends: list[tuple[int, torch.Tensor]], receives: list[tuple[int, torch.Tensor]]
) -> None:
    call.queue.everyone.exchange(sends, receives)
    links = call.context.engine.links  # the handshake has made them
    for peer, payload in sends:
        if peer in links:
            links[peer].account[BYTES_SENT] += payload.nbytes
