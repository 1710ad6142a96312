"""The neighbor operations on the GPU.

An NCCL send hangs without its receive, so each call starts with an *agreement* on the host, which
here is a `Handshake` with each peer. `call.enqueue` then runs `launch`, which queues the GPU work,
and later `finish`, which makes the user's result. `GpuBytes` holds the user's tensors as flat
bytes, and a `Mixing` holds this rank's peers and weights.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix, start_mix_with
from bluefog_lite.backends.layout import even_cuts, segments_within
from bluefog_lite.backends.nccl.collectives import (
    GpuBytes,
    gathered_sizes,
    gathered_tensors,
    reduce_segments,
)
from bluefog_lite.backends.nccl.handshake import Handshake
from bluefog_lite.backends.nccl.queue import GpuCall
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.mixing import with_senders_weights
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Segment
from bluefog_lite.group.view import View
from bluefog_lite.group.weights import Mixing


def average(
    call: GpuCall,
    kind: str,
    tensor: Any,
    mixing: Mixing,
    in_place: bool = False,
    may_alias: bool | None = None,
) -> Handle[Any]:
    """Implement `Backend.average`. With `may_alias`, the tensor is sent without a copy."""
    operand = Operand(call.engine, tensor, in_place)
    operand.require_averageable()
    flat = GpuBytes(call, operand, may_alias)
    handshake = Handshake(call.engine.rank, mixing.destinations, mixing.sources, mixing.senders)

    def launch() -> list[torch.Tensor]:
        segments = flat.layout.segments
        return [_mix_with_peers(call, handshake, mixing, flat.bytes, segments, flat.may_overwrite)]

    def finish(result: torch.Tensor) -> Any:
        handshake.require_all_sources(kind)
        return flat.deliver(result)

    advice = "src_weights here must mirror dst_weights there."
    agreement = handshake.task(f"{kind} {flat.layout.text}", advice)
    return call.enqueue(agreement, [flat.bytes], launch, finish)


def start_mix(call: GpuCall, bucket: Bucket, mixing: Mixing) -> BucketMix:
    """Implement `Backend.start_mix`.

    Nothing changes the snapshot, so `average` runs out of place with `may_alias`, which saves a
    copy.
    """
    return start_mix_with(
        bucket, lambda flat: average(call, bucket.kind, flat, mixing, False, True)
    )


def hierarchical_average(
    call: GpuCall, operand: Operand, mixing_in: Callable[[View], Mixing]
) -> Handle[Any]:
    """Implement `Backend.hierarchical_average`.

    Each machine takes its mean. Each of its first ranks then mixes one slice of that mean with the
    other machines, and an allgather within the machine puts the slices together.
    """
    kind, rank, mixing = "hierarchical_neighbor_allreduce", call.engine.rank, mixing_in(call.view)
    machines, local, transport = call.view.machines, call.view.local, call.queue.machine
    flat = GpuBytes(call, operand, False, operand.layout.widened)
    index, slices = local.index(rank), min(map(len, machines))
    cuts = even_cuts(len(flat.bytes), slices) + [len(flat.bytes)] * (len(local) - slices)
    own = flat.bytes[cuts[index] : cuts[index + 1]]
    segments = segments_within(flat.layout.segments, cuts[index], cuts[index + 1])
    handshake = Handshake(rank, {}, [])
    if index < slices:
        handshake = Handshake(
            rank,
            {machines[to][index]: weight for to, weight in mixing.destinations.items()},
            [machines[source][index] for source in mixing.sources],
            [machines[sender][index] for sender in mixing.senders],
        )

    def launch() -> list[torch.Tensor]:
        handshake.require_team(local)
        reduce_segments(transport, flat.bytes, flat.bytes, flat.layout.segments, average=True)
        if index < slices:
            _mix_with_peers(call, handshake, mixing, own, segments, may_overwrite=True)
        transport.allgather(flat.bytes, own, [cuts[i + 1] - cuts[i] for i in range(len(local))])
        return [flat.bytes]

    def finish(result: torch.Tensor) -> Any:
        handshake.require_all_sources(kind)
        return flat.deliver(result)

    advice = "src_machine_weights here must mirror dst_machine_weights there."
    agreement = handshake.task(f"{kind} {operand.layout.text}", advice, team=local)
    return call.enqueue(agreement, [flat.bytes], launch, finish)


def neighbor_allgather(
    call: GpuCall,
    operand: Operand,
    sources: list[int],
    destinations: list[int],
    addressed: bool,
    replace_lost: bool = False,
) -> Handle[Any]:
    """Implement `Backend.neighbor_allgather`. The handshake carries the lengths of the tensors."""
    rank, flat, (own_lengths, _, text) = call.engine.rank, GpuBytes(call, operand), operand.rows()
    parts = [flat.bytes[start:stop] for start, stop in flat.layout.spans]
    handshake = Handshake(
        rank,
        {peer: 1.0 for peer in destinations if peer != rank},
        [peer for peer in sources if peer != rank],
        extra=array("q", own_lengths).tobytes(),
    )
    lengths: list[Sequence[int]] = []  # The rows of each tensor of each source.

    def launch() -> list[torch.Tensor]:
        offers, itself = handshake.offers, [rank] if rank in sources else []
        lengths.extend(array("q", offers[s].extra) if s != rank else own_lengths for s in sources)
        outs, receives, agreed = [], [], {*handshake.sources(), *itself}
        for sizes in gathered_sizes(operand, lengths):
            outs.append(call.queue.gpu.empty(sum(sizes)))
            places = zip(sources, torch.split(outs[-1], sizes), strict=True) if sources else []
            receives += [(source, place) for source, place in places if source in agreed]
        sends = [(peer, part) for part in parts for peer in handshake.destinations() + itself]
        _exchange(call, sends, receives)
        return outs

    def finish(*outs: torch.Tensor) -> Any:
        handshake.require_all_sources("neighbor_allgather")
        return gathered_tensors(operand, outs, lengths)

    advice = "src_ranks here must mirror dst_ranks there."
    agreement = handshake.task(f"neighbor_allgather {text}", advice)
    return call.enqueue(agreement, [flat.bytes], launch, finish)


def swap(call: GpuCall, kind: str, messages: dict[int, torch.Tensor]) -> Handle[Any]:
    """Implement `Backend.swap`. The handshake carries each peer's number and message size."""
    rank, peers = call.engine.rank, list(messages)
    sizes = array("q", [each for peer in peers for each in (peer, len(messages[peer]))])
    handshake = Handshake(rank, dict.fromkeys(peers, 1.0), peers, extra=sizes.tobytes())

    def size_from(peer: int) -> int:
        table = array("q", handshake.offers[peer].extra)
        return table[2 * table[::2].index(rank) + 1]

    def launch() -> list[torch.Tensor]:
        inboxes = {peer: call.queue.gpu.empty(size_from(peer)) for peer in handshake.sources()}
        sends = [(peer, messages[peer]) for peer in handshake.destinations()]
        _exchange(call, sends, list(inboxes.items()))
        return list(inboxes.values())

    def finish(*inboxes: torch.Tensor) -> dict[int, torch.Tensor]:
        handshake.require_all_sources(kind)
        return dict(zip(peers, inboxes, strict=True))

    agreement = handshake.task(kind, "All ranks must take the same steps, on the same topology.")
    return call.enqueue(agreement, list(messages.values()), launch, finish)


def _mix_with_peers(
    call: GpuCall,
    handshake: Handshake,
    mixing: Mixing,
    own: torch.Tensor,
    segments: Sequence[Segment],
    may_overwrite: bool,
) -> torch.Tensor:
    """Queue the transfers and the mix. The result overwrites `own`, or else a received tensor.

    If a source has failed, the other transfers are still made, but `own` is returned unmixed. The
    call's `finish` then raises the error.
    """
    gpu, sources = call.queue.gpu, handshake.sources()
    inputs = [gpu.empty(len(own)) for _ in sources]
    receives = list(zip(sources, inputs, strict=True))
    _exchange(call, [(peer, own) for peer in handshake.destinations()], receives)
    if handshake.problem() is not None:
        return own
    out = own if may_overwrite else inputs[0] if inputs else gpu.empty(len(own))
    senders_weights = [handshake.offers[peer].weight for peer in sources]
    factors, start = with_senders_weights(mixing.factors, mixing.position, senders_weights), 0
    inputs.insert(mixing.position, own)
    for dtype, stop in segments:
        gpu.mix(out[start:stop], [each[start:stop] for each in inputs], factors, dtype)
        start = stop
    return out


def _exchange(
    call: GpuCall, sends: list[tuple[int, torch.Tensor]], receives: list[tuple[int, torch.Tensor]]
) -> None:
    call.queue.everyone.exchange(sends, receives)
    for peer, payload in sends:
        if peer != call.engine.rank:
            call.engine.add_bytes_sent(peer, payload.nbytes)
