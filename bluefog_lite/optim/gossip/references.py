"""Compressed gossip against a reference that the two ends of each link share.

Ranks i and j keep the same tensor R for their link. In a round that uses the link::

    qᵢ = Q(xᵢ − R);  qⱼ = Q(xⱼ − R)      Each end sends its q.
    xᵢ ← xᵢ + W[i, j](qⱼ − qᵢ)           xⱼ takes the opposite step, so the mean is kept.
    R ← R + (qᵢ + qⱼ)/2                  Both ends get the same bits.

Q is the compressor. R follows the parameters, so x − R stays small, and what Q loses in one round
is still part of x − R in the next. The rule needs no step size, and works on any schedule whose
rounds are symmetric.

R takes 16 bits for each value, as `fixed_point` describes. It is wide for a model in float64, and
stays so if it comes from a checkpoint that has it in float32.

`link_setup` gives a new link its R. After that, each message starts with a checksum of the sender's
R. If the two differ, as after only one end has loaded a checkpoint, both ends skip the round and
drop R. In their next round they send all their values in 16 bits, and mix those.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Any

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.compute.fixed_point import is_finite, narrowed, stored_length, widened
from bluefog_lite.compute.gpu import Readback
from bluefog_lite.compute.quantizer import HEADER_BYTES
from bluefog_lite.optim.gossip.compressors import Compressor
from bluefog_lite.optim.gossip.link_setup import Pieces
from bluefog_lite.optim.gossip.offloading import Shelf
from bluefog_lite.optim.gossip.round import Codec, GossipRound

# The cheapest setup lets a link miss up to two of its rounds. That is too many if rounds are rare,
# or if the script replaces its parameters often. Both ends then send and mix every piece.
_LONGEST_PERIOD, _FEWEST_ROUNDS_BETWEEN_LOADS = 4, 32


class LinkReferences(Codec):
    """The codec of a compressor that has no `gamma`.

    Its state for a bucket has these entries:

    - "links": Each peer's reference, or a draft of it, or None if all values must be sent.
    - "missing": For each draft, the pieces that are known to differ from the peer's.
    - "origin": The draft for peers that have not been met since the start or a load, or None.
    - "length": The number of values that the references stand for.
    - "renewed": The last round in which the references were dropped.
    """

    state_name = "references"
    needs = "symmetric"

    def __init__(self, compressor: Compressor, offloads: bool) -> None:
        self.compressor, self.bits, self._shelf = compressor, compressor._bits, Shelf(offloads)
        self._checksums: dict[str, dict[int, Readback]] = {}  # By the state's key and the peer.

    def describe(self) -> str:
        return self.compressor._describe()

    def begin(self, bucket: Bucket, round: GossipRound) -> None:
        if (key := round.key(self.state_name, bucket)) not in round.state:
            round.state[key] = {"links": {}, "origin": _origin(bucket, self._shelf)}

    def settle(self) -> None:
        self._shelf.wait()

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        key = round.key(self.state_name, bucket)
        state = round.state.setdefault(key, {"links": {}})
        checksums, hurries = self._checksums.setdefault(key, {}), self.period > _LONGEST_PERIOD
        links = _Links(self.compressor, self._shelf, bucket, round, state, checksums, hurries)
        mix = round.exchange_in_pairs(bucket, self.describe(), links.message_for, links.apply)
        links.drop_unused()
        return mix


@dataclass
class _Links:
    """One bucket's links in one round."""

    compressor: Compressor
    shelf: Shelf
    bucket: Bucket
    round: GossipRound
    state: dict[str, Any]
    checksums: dict[int, Readback]
    hurries: bool
    messages: dict[int, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        state, bucket, round = self.state, self.bucket, self.round
        self.links: dict[int, torch.Tensor | None] = state["links"]
        self.missing: dict[int, list[int]] = state.setdefault("missing", {})
        # The origin from `begin` has the whole model, even if this rank mixes only a slice.
        if "length" not in state and state.setdefault("origin", None) is not None and round.span:
            part = widened(self.shelf.fetch(state["origin"], bucket), round.span[1])
            part = narrowed(part[round.span[0] :].clone(), state["origin"].dtype)
            state["origin"] = self.shelf.keep(part, bucket)
        has_same_length = state.setdefault("length", bucket.length) == bucket.length
        fits = all(map(self._fits, [state.get("origin"), *self.links.values()]))
        if round.replaced or not (has_same_length and fits):  # The references are far off now.
            for each in (self.links, self.missing, self.checksums):
                each.clear()
            is_frequent = round.number - state.get("renewed", -inf) < _FEWEST_ROUNDS_BETWEEN_LOADS
            state.update(origin=None, length=bucket.length, renewed=round.number)
            if not (is_frequent or self.hurries):
                state["origin"] = _origin(bucket, self.shelf)

    def message_for(self, peer: int) -> torch.Tensor:
        self.drop_unused()  # This comes first, so that a new reference adds nothing to the peak.
        if self._have_differed(peer):
            self._drop(peer)
        if peer not in self.links:
            self._meet(peer)
        if (kept := self.links[peer]) is None:
            pieces = Pieces(self.bucket)
            message = pieces.message(self._blank(pieces), pieces.all)
        elif peer in self.missing:
            message = self._setup_message(peer, self.shelf.fetch(kept, self.bucket))
        else:
            message = self._encode(self.shelf.fetch(kept, self.bucket))
        self.messages[peer] = message
        return message

    @torch.no_grad()
    def apply(self, peer: int, other: torch.Tensor, weight: float) -> None:
        own, kept = self.messages.pop(peer), self.links.get(peer)
        if not len(other):  # The peer is late or lost, and has not changed R either.
            return
        headers = own[:HEADER_BYTES], other[:HEADER_BYTES]
        reference = None if kept is None else self.shelf.fetch(kept, self.bucket)
        is_set_up = reference is not None and peer not in self.missing
        if (
            reference is not None
            and is_set_up
            and len(own) == len(other)
            and self.compressor._compares_checksums(reference)
        ):
            if peer not in self.checksums:
                self.checksums[peer] = Readback(torch.stack(headers))
        elif not torch.equal(*headers):
            return self._drop(peer)
        if reference is not None and is_set_up:
            self.compressor._apply(self.bucket, reference, (own, other), weight)
        else:
            reference = self._set_up(peer, reference, (own, other), weight)
            if not is_finite(reference):  # A block with NaN or infinity could never be mixed.
                return self._drop(peer)
        self.links[peer] = self.shelf.keep(reference, self.bucket, kept)

    def drop_unused(self) -> None:
        """Forget the peers that are lost or no longer neighbors, and an origin that none needs."""
        for peer in self.links.keys() - self.round.all_peers():
            self._drop(peer)
            del self.links[peer]
        if self.links.keys() >= self.round.all_peers():
            self.state.pop("origin", None)

    def _meet(self, peer: int) -> None:
        """Give a new link its draft."""
        if (
            "origin" not in self.state and not self.hurries
        ):  # Training has moved the two ends apart.
            pieces = Pieces(self.bucket)
            self.links[peer] = self.shelf.keep(self._blank(pieces), self.bucket)
            self.missing[peer] = list(pieces.all)
        elif (origin := self.state.get("origin")) is None:
            self.links[peer] = None
        else:
            is_last = self.links.keys() | {peer} >= self.round.all_peers()
            self.links[peer] = origin if is_last else self.shelf.copy(origin, self.bucket)
            self.missing[peer] = []

    def _setup_message(self, peer: int, draft: torch.Tensor) -> torch.Tensor:
        turn = self.round.group.engine.rank > peer
        sent = {index for index in self.missing[peer] if self.hurries or index % 2 == turn}
        message = Pieces(self.bucket).message(draft, sent)
        # If the drafts turn out to be equal, an ordinary message lets this round mix already.
        return message if self.missing[peer] else torch.cat([message, self._encode(draft)])

    def _set_up(
        self,
        peer: int,
        draft: torch.Tensor | None,
        messages: tuple[torch.Tensor, torch.Tensor],
        weight: float,
    ) -> torch.Tensor:
        """Act on two messages of the setup, and return the draft."""
        pieces = Pieces(self.bucket)
        draft = self._blank(pieces) if draft is None else draft
        ordinary = [pieces.rest_of(each, draft) for each in messages]
        self.missing.pop(peer, None)
        if missing := pieces.take(draft, *messages, weight):
            self.missing[peer] = missing
        elif all(map(len, ordinary)):
            self.compressor._apply(self.bucket, draft, ordinary, weight)
        return draft

    def _encode(self, reference: torch.Tensor) -> torch.Tensor:
        message, was_finite = self.compressor._encode(self.bucket, reference)
        self.bucket.was_finite = was_finite or None  # Only the reference may be at fault.
        return message

    def _blank(self, pieces: Pieces) -> torch.Tensor:
        self.shelf.clear_the_gpu()
        return pieces.blank()

    def _drop(self, peer: int) -> None:
        self.links[peer] = None
        self.missing.pop(peer, None)
        self.checksums.pop(peer, None)

    def _fits(self, kept: torch.Tensor | None) -> bool:
        if kept is None:
            return True
        is_as_wide = (kept.dtype == torch.float64) == (self.bucket.dtype == torch.float64)
        return is_as_wide and len(kept) == stored_length(self.bucket.length, kept.dtype)

    def _have_differed(self, peer: int) -> bool:
        """Return whether a GPU has found unequal checksums. The host learns that rounds later."""
        checksums = self.checksums.get(peer)
        if checksums is None or not checksums.is_ready():
            return False
        return not torch.equal(*self.checksums.pop(peer).get())


def _origin(bucket: Bucket, shelf: Shelf) -> torch.Tensor | None:
    """Return the bucket's values as a draft, unless any is NaN or infinite."""
    shelf.clear_the_gpu()
    values = Pieces(bucket).present_values()
    return shelf.keep(values, bucket) if is_finite(values) else None
