"""Compressed gossip on the full graph, against one reference that all ranks share.

A reference for each link would cost n − 1 references, and as many messages. Here a round is::

    qᵢ = Q(xᵢ − R)
    m = Q(mean(q) + E);  E ← mean(q) + E − m     Each rank does this for one slice.
    xᵢ ← xᵢ + m − qᵢ;  R ← R + m                 All ranks get the same bits.

What the first Q drops stays in xᵢ − R, and what the second drops stays in E. Both are sent in later
rounds. So mean(x) + E never changes, and E shrinks as the ranks come to rest.

R takes 16 bits for each value. A rank that has no R, or whose parameters have been replaced, takes
its present values. So equal weights need no setup. In each round the ranks compare a token of their
R. If the tokens differ, all skip that round, and set R up in the next two:

1. They compare a hash of each piece of R.
2. They take the mean of the pieces that differ, in 16 bits, mix it in, and put it into R.

If the setup `is_urgent`, or the ranks are at different points of it, all pieces count as different.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import torch

from bluefog_lite.api.two_stage import PendingMean
from bluefog_lite.backends.buckets import Bucket, BucketMix, PendingResult
from bluefog_lite.compute.fixed_point import BLOCK, CHUNK, narrowed, widened
from bluefog_lite.compute.rotation import Rotation, blocks_in, unpadded, words_of, words_of_each
from bluefog_lite.compute.scattered import finite_part
from bluefog_lite.optim.gossip.compressors import Quantized
from bluefog_lite.optim.gossip.link_setup import is_urgent, piece_length
from bluefog_lite.optim.gossip.offloading import Shelf
from bluefog_lite.optim.gossip.references import LinkReferences
from bluefog_lite.optim.gossip.round import GossipRound
from bluefog_lite.replica.agreement import checksum, digest

_COMMON = f"{LinkReferences.state_name} in common"
# The token of a compressed round is a hash of R, plus the rounds since that was taken. A new hash
# makes a GPU's host wait. The rounds of a setup have tokens below all of those.
_ROUNDS_PER_HASH = 256
_COMPARING, _FIRST_OF_A_MEAN, _FIRST_COMPRESSED = 0, 1, 1 << 33


class CommonReference(LinkReferences):
    """Keeps one reference while the topology is "full", and one for each link otherwise.

    Its state for a bucket has these entries:

    - "reference" and "token": R and its token.
    - "errors": This rank's parts of E, by `_place`.
    - "bases": Those of `low_rank`, if that is in use.
    - "missing": The pieces of R that differ between the ranks, or None if some unknown ones do.
    - "renewed": The last round in which the parameters were replaced.
    """

    def __init__(self, compressor: Quantized) -> None:
        super().__init__(compressor)
        self._code_bits = compressor.quantizer.bits

    @staticmethod
    def for_a_newcomer(state: dict[str, Any]) -> dict[str, Any]:
        return {key: x | {"errors": {}} for key, x in state.items() if key.startswith(_COMMON)}

    def begin(self, bucket: Bucket, round: GossipRound) -> None:
        if self._is_common(bucket, round):
            self._mean_of(bucket, round).renew_if_needed()
        else:
            super().begin(bucket, round)

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        if not self._is_common(bucket, round):
            round.state.pop(round.key(_COMMON, bucket), None)
            return super().start(bucket, round)
        round.state.pop(round.key(self.state_name, bucket), None)
        return self._mean_of(bucket, round).start()

    def common_words(self, bucket: Bucket, round: GossipRound) -> list[torch.Tensor]:
        reference = round.state.get(round.key(_COMMON, bucket), {}).get("reference")
        if reference is None or len(reference) != BLOCK * blocks_in(bucket.tensors):
            return []
        self.settle()
        return words_of_each(reference, bucket.tensors)

    def _is_common(self, bucket: Bucket, round: GossipRound) -> bool:
        """Two ranks need only their one link, and 16 bits are too few for a model in float64."""
        topology, hierarchical, _ = round.matrix
        if self.keeps_links or hierarchical or round.deadline or bucket.dtype == torch.float64:
            return False
        return topology is not None and topology.is_full and topology.schedule.size > 2

    def _mean_of(self, bucket: Bucket, round: GossipRound) -> "CommonMean":
        state = round.state.setdefault(round.key(_COMMON, bucket), {})
        return self._new_mean(bucket, round, state)

    def _new_mean(self, bucket: Bucket, round: GossipRound, state: dict[str, Any]) -> "CommonMean":
        return CommonMean(self._code_bits, self.period, self.shelf, bucket, round, state)


@dataclass
class CommonMean:
    """One bucket's mean in one round."""

    bits: int
    period: int
    shelf: Shelf
    bucket: Bucket
    round: GossipRound
    state: dict[str, Any]

    def __post_init__(self) -> None:
        self._length = length = BLOCK * blocks_in(self.bucket.tensors)
        self._piece_length = piece_length(length)
        self._all_pieces = list(range(-(-length // self._piece_length)))

    def start(self) -> BucketMix:
        self.renew_if_needed()
        if self.state["missing"] is None:
            return self._compare_pieces()
        return self._average_pieces() if self.state["missing"] else self._mix()

    def renew_if_needed(self) -> None:
        """Take the present values as R, if there is none that is close to them."""
        state, number = self.state, self.round.number
        is_first = "reference" not in state
        if not (is_first or self.round.replaced or len(state["reference"]) != self._length):
            return
        sends_all = False
        if not is_first:
            rounds_since = number - state.get("renewed", -inf)
            sends_all = is_urgent(self.period, rounds_since) or state["missing"] != []
            state["renewed"] = number
            del state["reference"]  # Free its memory first.
        self.shelf.clear_the_gpu()
        self._adopt(words_of(self.bucket, only_finite=True))
        state["missing"] = self._all_pieces if sends_all else []

    def _mix(self) -> BucketMix:
        """Start an ordinary, compressed round."""
        state, bucket, shelf = self.state, self.bucket, self.shelf
        kept, token, old_errors = state["reference"], state["token"], state["errors"]
        rank, rotation, new_errors = self.round.group.engine.rank, Rotation(token), {}
        own = rotation.encode(bucket, self.bits, shelf.fetch(kept, bucket))

        def average(
            given: torch.Tensor, out: torch.Tensor, divisor: float, first: int, call: int
        ) -> None:
            # When ranks come or go the slices move, and the E of one round is lost.
            place = _place(rank, first, len(out))
            errors = torch.empty(len(out), BLOCK, dtype=torch.float32, device=out.device).zero_()
            if place in old_errors:
                errors.copy_(old_errors[place])
            rotation.average(given, out, divisor, first, errors)
            new_errors[call] = place, errors  # A retry replaces the entry of its first attempt.

        def apply(mean: torch.Tensor) -> None:
            reference = shelf.fetch(kept, bucket)
            rotation.apply(mean, own, bucket, reference)
            state["errors"] = dict(new_errors.values())
            self._end_round(token, reference, kept)

        return self._exchange(own, token, average, apply)

    def _end_round(self, token: int, reference: torch.Tensor, kept: torch.Tensor) -> None:
        """Keep the new R, which was fetched from `kept`, and go on to the next token."""
        is_hashed = (token + 1) % _ROUNDS_PER_HASH == 0
        self.state["token"] = _token_for(checksum([reference])) if is_hashed else token + 1
        self.state["reference"] = self.shelf.keep(reference, self.bucket, kept)

    def _compare_pieces(self) -> BucketMix:
        reference = self.shelf.fetch(self.state["reference"], self.bucket)
        hashes = torch.tensor(list(map(digest, self._pieces(reference))), device=reference.device)

        def compare(given: torch.Tensor, out: torch.Tensor, *_: float) -> None:
            out.copy_((given != given[0]).any(0))

        def apply(differs: torch.Tensor) -> None:
            self._adopt(self.shelf.fetch(self.state["reference"], self.bucket))
            self.state["missing"] = [at for at, row in enumerate(differs.tolist()) if any(row)]

        return self._exchange(hashes.view(torch.uint8), _COMPARING, compare, apply)

    def _average_pieces(self) -> BucketMix:
        """Start the mean of the missing pieces in 16 bits."""
        bucket, missing = self.bucket, self.state["missing"]
        own = self._pieces(words_of(bucket, only_finite=False))
        sent = torch.cat([own[index] for index in missing])

        def apply(rows: torch.Tensor) -> None:
            reference = self.shelf.fetch(self.state["reference"], bucket)
            change = reference.new_zeros(self._length, dtype=torch.float32)
            words, changes = self._pieces(reference), self._pieces(change)
            received = self._pieces(rows.view(-1).view(torch.int16))
            for index, mine, mean in zip(missing, self._pieces(sent), received, strict=True):
                values = widened(mean, len(mean))
                torch.sub(values, widened(mine, len(mine)), out=changes[index])
                words[index].copy_(narrowed(finite_part(values), torch.int16))
            bucket.add_flat(unpadded(change, bucket), 1.0)
            self._adopt(reference)

        token = _FIRST_OF_A_MEAN + zlib.crc32(bytes(missing))
        return self._exchange(sent.view(-1, BLOCK).view(torch.uint8), token, _average_words, apply)

    def _exchange(
        self,
        rows: torch.Tensor,
        token: int,
        average: Callable[..., None],
        apply: Callable[[torch.Tensor], None],
        hierarchical: bool = False,
    ) -> BucketMix:
        """Start a two-stage mean. `apply` gets its result if all ranks have the same token."""

        @torch.no_grad()
        def finish(result: torch.Tensor | None) -> None:
            if result is not None:
                apply(result)
            elif token < _FIRST_COMPRESSED or is_urgent(self.period):
                self.state["missing"] = self._all_pieces
            else:
                self.state["missing"] = None

        group, name, tensors = self.round.group, self.round.name, self.bucket.tensors
        pending = PendingMean(group, name, tensors, rows, self.bits, average, token, hierarchical)
        return PendingResult(pending, finish)

    def _adopt(self, reference: torch.Tensor) -> None:
        """Keep an R that the other ranks are expected to have too."""
        kept = self.shelf.keep(reference, self.bucket, self.state.get("reference"))
        token = _token_for(digest(reference)[0] % 2**48)  # A checksum can miss other weights.
        self.state.update(reference=kept, token=token, errors={}, missing=[])
        self.state.pop("bases", None)

    def _pieces(self, flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(flat, self._piece_length)


def _average_words(given: torch.Tensor, out: torch.Tensor, *_: float) -> None:
    """Average rows of 16-bit words. A value that is not finite reaches no other rank."""
    count = max(CHUNK // BLOCK // len(given), 1)
    for start in range(0, len(out), count):
        words = given[:, start : start + count].reshape(-1).view(torch.int16)
        mean = widened(words, len(words)).view(len(given), -1).nanmean(0)
        out[start : start + count].view(-1).copy_(narrowed(mean, torch.int16).view(torch.uint8))


def _place(rank: int, first: int, count: int) -> str:
    return f"{count} blocks from {first} on rank {rank}"


def _token_for(hashed: int) -> int:
    return _FIRST_COMPRESSED + hashed * _ROUNDS_PER_HASH
