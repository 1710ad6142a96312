"""Compressed gossip on the full graph, against one reference that all ranks share.

A reference for each link would cost n − 1 models, and as many messages. Here a round is::

    qᵢ = Q(xᵢ − R)
    m = Q(mean(q) + E);  E ← mean(q) + E − m     Each rank does this for one slice.
    xᵢ ← xᵢ + m − qᵢ;  R ← R + m                 All ranks get the same bits.

What the first Q drops stays in xᵢ − R, and what the second drops stays in E. Both are sent in later
rounds. So mean(x) + E never changes, and E shrinks to zero as the ranks come to rest.

The ranks compare a token of their R in each round. If the tokens differ, as after only one rank
has loaded a checkpoint, all skip the round and drop R. If no rank has an R, they take the exact
mean of their values, which becomes the new R.
"""

from typing import Any

import torch

from bluefog_lite.api.two_stage import PendingMean
from bluefog_lite.backends.buckets import Bucket, BucketMix, PendingResult
from bluefog_lite.compute.fixed_point import BLOCK
from bluefog_lite.compute.rotation import Rotation, blocks_in, padded, unpadded
from bluefog_lite.compute.scattered import finite_part
from bluefog_lite.optim.gossip.compressors import Quantized
from bluefog_lite.optim.gossip.references import LinkReferences
from bluefog_lite.optim.gossip.round import GossipRound
from bluefog_lite.replica.agreement import checksum

_COMMON = f"{LinkReferences.state_name} in common"
_NO_REFERENCE = 0
# A token is a checksum of R, plus the rounds since then. A new checksum makes a GPU's host wait.
_ROUNDS_PER_CHECKSUM = 256


class CommonReference(LinkReferences):
    """Keeps one reference while the topology is "full", and one for each link otherwise.

    Its state for a bucket holds the flat, padded "reference", its "token", and this rank's
    "errors", which are the parts of E by `_place`.
    """

    def __init__(self, compressor: Quantized, offloads: bool) -> None:
        super().__init__(compressor, offloads)
        self._code_bits = compressor.quantizer.bits

    @staticmethod
    def for_a_newcomer(state: dict[str, Any]) -> dict[str, Any]:
        return {key: x | {"errors": {}} for key, x in state.items() if key.startswith(_COMMON)}

    def begin(self, bucket: Bucket, round: GossipRound) -> None:
        if not _is_among_all(round):
            super().begin(bucket, round)
        elif (key := round.key(_COMMON, bucket)) not in round.state:
            round.state[key] = self._new_state(padded(bucket), bucket)

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        key = round.key(_COMMON, bucket)
        if not _is_among_all(round):
            round.state.pop(key, None)
            return super().start(bucket, round)
        round.state.pop(round.key(self.state_name, bucket), None)
        state = round.state.setdefault(key, {})
        fits = "reference" in state and len(state["reference"]) == BLOCK * blocks_in(bucket.tensors)
        if fits and not round.replaced:
            return self._start_compressed(bucket, round, state)
        state.clear()
        return self._start_exact(bucket, round, state)

    def _start_compressed(
        self, bucket: Bucket, round: GossipRound, state: dict[str, Any]
    ) -> BucketMix:
        token, old_errors, rank = state["token"], state["errors"], round.group.engine.rank
        rotation, errors_by_piece = Rotation(token), {}
        kept, shelf = state["reference"], self._shelf
        own = rotation.encode(bucket, self._code_bits, shelf.fetch(kept, bucket).view(-1, BLOCK))

        def average(
            given: torch.Tensor, out: torch.Tensor, divisor: float, first: int, piece: int
        ) -> None:
            # When ranks come or go the slices move, and the E of one round is lost.
            place = _place(rank, first, len(out))
            errors = torch.empty(len(out), BLOCK, dtype=torch.float32, device=out.device).zero_()
            if place in old_errors:
                errors.copy_(old_errors[place])
            rotation.average(given, out, divisor, first, errors)
            errors_by_piece[piece] = place, errors

        @torch.no_grad()
        def apply(mean: torch.Tensor | None) -> None:
            if mean is None:
                return state.clear()
            reference = shelf.fetch(kept, bucket)
            rotation.apply(mean, own, bucket, reference.view(-1, BLOCK))
            following = token + 1 if (token + 1) % _ROUNDS_PER_CHECKSUM else _token_of(reference)
            state.update(token=following, errors=dict(errors_by_piece.values()))
            state["reference"] = shelf.keep(reference, bucket, kept)

        options = own, self._code_bits, average, token
        return PendingResult(PendingMean(round.group, round.name, bucket.tensors, *options), apply)

    def _start_exact(self, bucket: Bucket, round: GossipRound, state: dict[str, Any]) -> BucketMix:
        own = padded(bucket).nan_to_num_(torch.nan, torch.nan, torch.nan)

        def average(given: torch.Tensor, out: torch.Tensor, *_: float) -> None:
            torch.nanmean(given, 0, out=out)  # A value that is not finite reaches no other rank.

        @torch.no_grad()
        def apply(mean: torch.Tensor | None) -> None:
            if mean is not None:
                bucket.add_flat(unpadded(torch.sub(mean, own, out=own), bucket), 1.0)
                state.update(self._new_state(mean, bucket))

        options = own, self._code_bits, average, _NO_REFERENCE
        return PendingResult(PendingMean(round.group, round.name, bucket.tensors, *options), apply)

    def _new_state(self, blocks: torch.Tensor, bucket: Bucket) -> dict[str, Any]:
        reference = finite_part(blocks).view(-1)
        kept = self._shelf.keep(reference, bucket)
        return {"reference": kept, "token": _token_of(reference), "errors": {}}


def _is_among_all(round: GossipRound) -> bool:
    """Return whether a round is the mean of all ranks. Two ranks need only their one link."""
    topology, hierarchical, _ = round.matrix
    is_full = topology is not None and topology.is_full and topology.schedule.size > 2
    return is_full and not hierarchical and round.deadline is None


def _place(rank: int, first: int, count: int) -> str:
    return f"{count} blocks from {first} on rank {rank}"


def _token_of(reference: torch.Tensor) -> int:
    return (checksum([reference]) + 1) * _ROUNDS_PER_CHECKSUM
