"""Compressed gossip against a reference that the two ends of each link share.

Ranks i and j keep the same tensor R for their link. In a round that uses the link::

    qᵢ = Q(xᵢ − R);  qⱼ = Q(xⱼ − R)      Each end sends its q.
    xᵢ ← xᵢ + W[i, j](qⱼ − qᵢ)           xⱼ takes the opposite step, so the mean is kept.
    R ← R + (qᵢ + qⱼ)/2                  Both ends get the same bits.

Q is the compressor. R follows the parameters, so x − R stays small, and what Q loses in one round
is still part of x − R in the next. The rule needs no step size, and works on any schedule whose
rounds are symmetric.

Each message starts with a checksum of the sender's R. If the two checksums differ, as after only
one end has loaded a checkpoint, both ends skip the round and drop R. An end without R sends its
values as they are. When both ends do so, they mix exactly, and their mean becomes the new R.
"""

from typing import Any

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.compute.gpu import Readback
from bluefog_lite.compute.quantizer import HEADER_BYTES
from bluefog_lite.optim.gossip.compressors import Compressor
from bluefog_lite.optim.gossip.round import Codec, GossipRound, device_of

_UNCOMPRESSED = -1  # This takes the place of the checksum, which is never negative.


class LinkReferences(Codec):
    """The codec of a compressor that has no `gamma`.

    Its state for a bucket holds "links", the reference of each peer. In the first period of the
    schedule it may also hold "origin", the initial values, from which those references start.
    """

    state_name = "references"
    needs = "symmetric"

    def __init__(self, compressor: Compressor, offloads: bool) -> None:
        self.compressor, self.bits, self._offloads = compressor, compressor._bits, offloads
        self._checksums: dict[tuple[str, int], Readback] = {}  # By the state's key and the peer.

    def describe(self) -> str:
        return self.compressor._describe()

    def begin(self, bucket: Bucket, round: GossipRound) -> None:
        if (key := round.key(self.state_name, bucket)) not in round.state:
            origin = _if_finite(_flat(bucket))
            round.state[key] = {"links": {}} | ({} if origin is None else {"origin": origin})

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        key = round.key(self.state_name, bucket)
        state = round.state.setdefault(key, {"links": {}})
        links: dict[int, torch.Tensor | None] = state["links"]
        if round.replaced:  # The references are far from the new values.
            links.clear()
            state.pop("origin", None)
        messages: dict[int, torch.Tensor] = {}

        def message_for(peer: int) -> torch.Tensor:
            if self._have_differed(key, peer):
                links[peer] = None
            reference = links[peer] = _reference_for(peer, state, bucket, round)
            if reference is None:
                flat = _flat(bucket)
                header = torch.tensor([_UNCOMPRESSED], device=flat.device)
                messages[peer] = torch.cat([header.view(torch.uint8), flat.view(torch.uint8)])
            else:
                messages[peer], is_finite = self.compressor._encode(bucket, reference)
                bucket.was_finite = is_finite or None  # Only the reference may be at fault.
            return messages[peer]

        @torch.no_grad()
        def apply(peer: int, other: torch.Tensor, weight: float) -> None:
            own, reference = messages.pop(peer), links.get(peer)
            if not len(other):  # The peer is late or lost, and has not changed R either.
                return
            headers = own[:HEADER_BYTES], other[:HEADER_BYTES]
            is_alike = len(own) == len(other)
            if (
                is_alike
                and reference is not None
                and self.compressor._compares_checksums(reference)
            ):
                self.compressor._apply(bucket, reference, (own, other), weight)
                if (key, peer) not in self._checksums:
                    self._checksums[key, peer] = Readback(torch.stack(headers))
            elif not torch.equal(*headers):
                links[peer] = None
                self._checksums.pop((key, peer), None)
            elif reference is not None:
                self.compressor._apply(bucket, reference, (own, other), weight)
            else:
                wide = torch.promote_types(bucket.dtype, torch.float32)
                mine, theirs = (each[HEADER_BYTES:].view(wide) for each in (own, other))
                bucket.add_flat(theirs - mine, weight)
                links[peer] = _if_finite(torch.add(mine, theirs).mul_(0.5))

        mix = round.exchange_in_pairs(bucket, self.describe(), message_for, apply)
        for peer in links.keys() - round.all_peers():  # It is lost, or the topology has changed.
            del links[peer]
        if links.keys() >= round.all_peers():
            state.pop("origin", None)
        return mix

    def _have_differed(self, key: str, peer: int) -> bool:
        """Return whether a GPU has found unequal checksums. The host learns that rounds later."""
        checksums = self._checksums.get((key, peer))
        if checksums is None or not checksums.is_ready():
            return False
        return not torch.equal(*self._checksums.pop((key, peer)).get())


def _reference_for(
    peer: int, state: dict[str, Any], bucket: Bucket, round: GossipRound
) -> torch.Tensor | None:
    """Return a link's reference on the bucket's device, or None if there is none that fits."""
    reference: torch.Tensor | None = state["links"].get(peer)
    if peer not in state["links"] and "origin" in state:
        reference = state["origin"][slice(*round.span or (None,))].clone()
    wide = torch.promote_types(bucket.dtype, torch.float32)
    if reference is None or reference.nbytes // wide.itemsize != bucket.length:
        return None
    return reference.to(device_of(bucket)) if reference.dtype == wide else None


def _if_finite(reference: torch.Tensor) -> torch.Tensor | None:
    """Refuse a reference with NaN or infinity, whose block of values could never be mixed."""
    return reference if reference.sum().isfinite() else None


def _flat(bucket: Bucket) -> torch.Tensor:
    """Return a flat copy of the bucket, in float32 or wider."""
    return bucket.flat_on(device_of(bucket), torch.promote_types(bucket.dtype, torch.float32))
