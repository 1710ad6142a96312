"""Compressed gossip against a reference that the two ends of each link share.

Ranks i and j keep the same tensor R for their link. In a round that uses the link::

    qᵢ = Q(xᵢ − R);  qⱼ = Q(xⱼ − R)      Each end sends its q.
    xᵢ ← xᵢ + W[i, j](qⱼ − qᵢ)           xⱼ takes the opposite step, so the mean is kept.
    R ← R + (qᵢ + qⱼ)/2                  Both ends get the same bits.

Q is the compressor. R follows the parameters, so x − R stays small, and what Q loses in one round
is still part of x − R in the next. The rule needs no step size, and works on any schedule whose
rounds are symmetric.

R takes 16 bits for each value, as `fixed_point` describes. A model in float64 has its R in float64,
and an R that comes from a checkpoint in float32 stays in float32.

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
from bluefog_lite.optim.gossip.link_setup import Pieces, is_urgent
from bluefog_lite.optim.gossip.offloading import Shelf
from bluefog_lite.optim.gossip.round import Codec, GossipRound, Needs

_Messages = tuple[torch.Tensor, torch.Tensor]  # This rank's, and then its peer's.


class LinkReferences(Codec):
    """The codec of a compressor that has no `gamma`.

    Its state for a bucket has these entries:

    - "links": For each peer, R, or a draft of R, or None if the link has neither.
    - "missing": For each peer with a draft, the pieces that are known to differ from the peer's.
    - "origin": The values at the start or at the last load, which are the draft of each new link.
      If it is None, new links get no draft. It is removed once all peers have been met.
    - "length": The number of values that the references stand for.
    - "renewed": The last round in which the references were dropped.
    """

    state_name = "references"
    needs: Needs = "symmetric"

    def __init__(self, compressor: Compressor) -> None:
        self.compressor, self.bits, self.shelf = compressor, compressor._bits, Shelf(False)
        self._checksums: dict[str, dict[int, Readback]] = {}  # By the state's key and the peer.

    def describe(self) -> str:
        return self.compressor._describe()

    def begin(self, bucket: Bucket, round: GossipRound) -> None:
        if (key := round.key(self.state_name, bucket)) not in round.state:
            round.state[key] = {"links": {}, "origin": _origin(bucket, self.shelf)}

    def settle(self) -> None:
        self.shelf.wait()

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        key = round.key(self.state_name, bucket)
        state = round.state.setdefault(key, {"links": {}})
        checksums = self._checksums.setdefault(key, {})
        links = _Links(self.compressor, self.period, self.shelf, bucket, round, state, checksums)
        mix = round.exchange_in_pairs(bucket, self.describe(), links.message_for, links.apply)
        links.drop_unused()
        return mix


@dataclass
class _Links:
    """One bucket's links in one round.

    A link is in one of three conditions, which decide what its ends send:

    - It is *set up*, and they send ordinary messages.
    - It has a *draft*, and they send hashes, and the pieces that are missing.
    - It has nothing, and they send all pieces.

    Attributes:
        checksums: For each peer, the two checksums that a GPU has compared in an earlier round.
        messages: This rank's message for each peer, until the peer's has been applied.
    """

    compressor: Compressor
    period: int
    shelf: Shelf
    bucket: Bucket
    round: GossipRound
    state: dict[str, Any]
    checksums: dict[int, Readback]
    messages: dict[int, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.links: dict[int, torch.Tensor | None] = self.state["links"]
        self.missing: dict[int, list[int]] = self.state.setdefault("missing", {})
        if "length" not in self.state:
            self._prepare_first_round()
        if self.round.replaced or not self._fit_the_bucket():
            self._start_anew()

    def message_for(self, peer: int) -> torch.Tensor:
        self.drop_unused()  # This comes first, so that a new reference adds nothing to the peak.
        if self._have_differed(peer):
            self._drop(peer)
        if peer not in self.links:
            self._meet(peer)
        if (kept := self.links[peer]) is None:
            pieces = Pieces(self.bucket)
            message = pieces.message(self._blank(), pieces.all)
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
        if kept is None or peer in self.missing:
            reference = self._apply_setup(peer, kept, (own, other), weight)
        else:
            reference = self._apply_ordinary(peer, kept, (own, other), weight)
        if reference is None:
            self._drop(peer)
        else:
            self.links[peer] = self.shelf.keep(reference, self.bucket, kept)

    def drop_unused(self) -> None:
        """Forget the peers that are lost or no longer neighbors, and an origin that none needs."""
        for peer in self.links.keys() - self.round.all_peers():
            self._drop(peer)
            del self.links[peer]
        if self.links.keys() >= self.round.all_peers():
            self.state.pop("origin", None)

    # The state as a whole

    def _prepare_first_round(self) -> None:
        state, bucket = self.state, self.bucket
        state["length"], origin = bucket.length, state.setdefault("origin", None)
        if origin is not None and self.round.span:  # `begin` has seen more than this rank's slice.
            start, stop = self.round.span
            values = widened(self.shelf.fetch(origin, bucket), stop)[start:].clone()
            state["origin"] = self.shelf.keep(narrowed(values, origin.dtype), bucket)

    def _fit_the_bucket(self) -> bool:
        """Return whether the references have the bucket's length and precision."""
        length, is_double = self.bucket.length, self.bucket.dtype == torch.float64
        return self.state["length"] == length and all(
            len(x) == stored_length(length, x.dtype) and (x.dtype == torch.float64) == is_double
            for x in (self.state.get("origin"), *self.links.values())
            if x is not None
        )

    def _start_anew(self) -> None:
        """Drop all references, since they are far from the present values."""
        for each in (self.links, self.missing, self.checksums):
            each.clear()
        rounds_since = self.round.number - self.state.get("renewed", -inf)
        self.state.update(origin=None, length=self.bucket.length, renewed=self.round.number)
        if not is_urgent(self.period, rounds_since):
            self.state["origin"] = _origin(self.bucket, self.shelf)

    def _drop(self, peer: int) -> None:
        self.links[peer] = None
        self.missing.pop(peer, None)
        self.checksums.pop(peer, None)

    # A link that is set up

    def _encode(self, reference: torch.Tensor) -> torch.Tensor:
        message, was_finite = self.compressor._encode(self.bucket, reference)
        self.bucket.was_finite = was_finite or None  # Only the reference may be at fault.
        return message

    def _apply_ordinary(
        self, peer: int, kept: torch.Tensor, messages: _Messages, weight: float
    ) -> torch.Tensor | None:
        """Mix, and return the new R, or None if the two ends have different ones."""
        reference, (own, other) = self.shelf.fetch(kept, self.bucket), messages
        if len(own) == len(other) and self.compressor._compares_checksums(reference):
            if peer not in self.checksums:  # The GPU compares them, and the host does not wait.
                self.checksums[peer] = Readback(torch.stack(_headers(messages)))
        elif not torch.equal(*_headers(messages)):
            return None
        self.compressor._apply(self.bucket, reference, messages, weight)
        return reference

    def _have_differed(self, peer: int) -> bool:
        """Return whether a GPU has found unequal checksums. The host learns that rounds later."""
        checksums = self.checksums.get(peer)
        if checksums is None or not checksums.is_ready():
            return False
        return not torch.equal(*self.checksums.pop(peer).get())

    # A link that is being set up

    def _meet(self, peer: int) -> None:
        """Give a new link its draft, if it gets one."""
        if (origin := self.state.get("origin")) is not None:
            is_last = self.links.keys() | {peer} >= self.round.all_peers()
            self.links[peer] = origin if is_last else self.shelf.copy(origin, self.bucket)
            self.missing[peer] = []
        elif "origin" in self.state or is_urgent(self.period):
            self.links[peer] = None
        else:  # Training has moved the two ends apart, so there is no use in comparing hashes.
            self.links[peer] = self.shelf.keep(self._blank(), self.bucket)
            self.missing[peer] = list(Pieces(self.bucket).all)

    def _setup_message(self, peer: int, draft: torch.Tensor) -> torch.Tensor:
        sent = missing = self.missing[peer]
        pieces, postponed = Pieces(self.bucket), list[int]()
        if not is_urgent(self.period):  # The lower rank sends the even pieces, its peer the odd.
            parity = int(self.round.group.engine.rank > peer)
            own = [index for index in missing if index % 2 == parity]
            sent, postponed = own[: (most := pieces.most_at_once(draft))], own[most:]
        message = pieces.message(draft, set(sent), set(postponed))
        # If the drafts turn out to be equal, an ordinary message lets this round mix already.
        return message if missing else torch.cat([message, self._encode(draft)])

    def _apply_setup(
        self, peer: int, kept: torch.Tensor | None, messages: _Messages, weight: float
    ) -> torch.Tensor | None:
        """Return the new draft or R, or None if the setup must begin again."""
        if not torch.equal(*_headers(messages)):  # The peer takes the link as set up.
            return None
        pieces = Pieces(self.bucket)
        draft = self._blank() if kept is None else self.shelf.fetch(kept, self.bucket)
        ordinary = [pieces.rest_of(each, draft) for each in messages]
        self.missing.pop(peer, None)
        if missing := pieces.take(draft, *messages, weight):
            self.missing[peer] = missing
        elif all(map(len, ordinary)):
            self.compressor._apply(self.bucket, draft, ordinary, weight)
        return draft if is_finite(draft) else None  # A block with NaN could never be mixed.

    def _blank(self) -> torch.Tensor:
        self.shelf.clear_the_gpu()
        return Pieces(self.bucket).blank()


def _headers(messages: _Messages) -> list[torch.Tensor]:
    return [each[:HEADER_BYTES] for each in messages]


def _origin(bucket: Bucket, shelf: Shelf) -> torch.Tensor | None:
    """Return the bucket's values as a draft, unless any is NaN or infinite."""
    shelf.clear_the_gpu()
    values = Pieces(bucket).present_values()
    return shelf.keep(values, bucket) if is_finite(values) else None
