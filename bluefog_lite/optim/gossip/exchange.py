"""The one path by which an optimizer mixes tensors with other ranks.

`Gossip.start` takes a snapshot S of some tensors, starts exchanging it, and returns a `PendingMix`,
whose `finish` adds (W − I)S to the tensors. A `MixingMatrix` says which W a round uses, and a
`Codec` says in what form the snapshot travels. The pipeline decides when to do all that.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, compress, pairwise
from typing import Any, cast

import torch

from bluefog_lite.backends.buckets import (
    AroundChange,
    Bucket,
    BucketMix,
    Buckets,
    MixInParts,
    PendingResult,
    start_mix_with,
)
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.task import Deadline
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import Topology
from bluefog_lite.optim.gossip.distance import DistanceMeter
from bluefog_lite.optim.gossip.hierarchy import CompressedHierarchy
from bluefog_lite.optim.gossip.replaced import Replaced
from bluefog_lite.optim.gossip.round import Codec, GossipRound, MixingMatrix

ChooseMatrix = Callable[[int], MixingMatrix | None]


@dataclass(eq=False)
class PendingMix:
    """A mix that has been started. After an error, it releases the neighbors' snapshots.

    Attributes:
        is_stale: Whether the script has loaded other values since the snapshot. The exchange then
            goes on, because the neighbors count on it, but it does not change this rank's tensors.
        kept: The tensors that the mix must not change, because all ranks have made them equal.
        measure: If set, a function that finishes the mix and measures its effect.
        then: If set, what to do once the tensors have changed.
    """

    buckets: list[BucketMix] = field(default_factory=list)
    is_stale: bool = False
    kept: Sequence[torch.Tensor] = ()
    measure: Callable[[Callable[[], None]], None] | None = None
    then: Callable[[], object] | None = None
    _is_finished: bool = False

    def is_ready(self) -> bool:
        """Return whether `finish` would not wait. The gossip must have `is_polled` set."""
        return all(cast(PendingResult, each).is_ready() for each in self.buckets)

    def has_parts(self) -> bool:
        """Return whether `finish` can report all its changes to `around`."""
        if not self.buckets or self._is_finished or self.is_stale or self.kept or self.then:
            return False
        return all(isinstance(each, MixInParts) and each.has_parts() for each in self.buckets)

    def finish(self, around: AroundChange | None = None) -> None:
        """Wait for the neighbors' values, and change the tensors, unless that has been done."""
        if self._is_finished:
            return
        self._is_finished = True
        kept = [(each.detach(), each.detach().clone()) for each in self.kept]
        try:
            if self.measure is None or self.is_stale:
                self._finish_buckets(around)
            else:
                self.measure(partial(self._finish_buckets, around))
        except BaseException:
            self.cancel()
            raise
        for tensor, values in kept:
            tensor.copy_(values)
        if self.then is not None:
            self.then()

    def _finish_buckets(self, around: AroundChange | None) -> None:
        for each in self.buckets:
            if self.is_stale:
                each.discard()
            elif around is not None:
                cast(MixInParts, each).finish_in_parts(around)
            else:
                each.finish()
        if self.is_stale:
            self.buckets = []

    def wait(self) -> None:
        """Finish, and then wait until the neighbors need nothing more from this rank."""
        self.finish()
        try:
            for each in self.buckets:
                each.wait()
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        """Give up without waiting."""
        buckets, self.buckets = self.buckets, []
        for each in buckets:
            each.cancel()


@dataclass
class Gossip:
    """Starts the exchanges of one optimizer.

    A *part* names one series of exchanges, such as "fragment 2", which has its own state in the
    codec. The name of the usual one, for the whole model, is empty.

    Attributes:
        choose_matrix: Returns W for a round's number, or None if that round sends nothing.
        deadline: If set, a round may go on without a neighbor that is late.
        is_in_join: Returns whether the ranks may have different numbers of batches now.
        meters: If distances are measured, the meter of each part.
        is_polled: Whether exchanges must end by themselves, so that a step can ask if they have.
        state: The codec's state.
        has_begun_round: Whether `start` has been called since this flag was last cleared.
        has_sent_nonfinite: Whether a snapshot on the host has had NaN or infinity, likewise.
    """

    group: Group
    name: str
    choose_matrix: ChooseMatrix
    codec: Codec
    deadline: Deadline | None
    is_in_join: Callable[[], bool]
    meters: dict[str, DistanceMeter] | None
    is_polled: bool = False
    replaced: Replaced = field(default_factory=Replaced)
    state: dict[str, Any] = field(default_factory=dict)
    has_begun_round: bool = False
    has_sent_nonfinite: bool = False

    def __post_init__(self) -> None:
        self.buckets: dict[str, Buckets] = defaultdict(partial(Buckets, self.group.engine))
        # The tensors that each part has mixed last, and their originals.
        self._latest: dict[str, tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]] = {}
        self._one_peer: tuple[Topology, Topology] | None = None  # The full graph, and its stand-in.
        # A missed round must not count twice.
        self._deadline_of_extras = self.deadline and Deadline(self.deadline.seconds)

    def begin(self, tensors: Sequence[torch.Tensor], part: str = "") -> None:
        """Show the codec initial values that are the same on all ranks."""
        for bucket in self.buckets[part](tensors) if tensors else ():
            self.codec.begin(
                bucket, self._round(0, self.choose_matrix(0) or MixingMatrix(None), part)
            )

    @guarded
    def start(
        self,
        tensors: Sequence[torch.Tensor],
        number: int,
        part: str = "",
        originals: Sequence[torch.Tensor] | None = None,
        measured: int = 0,
        is_precise: bool = False,
    ) -> PendingMix:
        """Start mixing some tensors in the round with this number.

        Args:
            originals: If the tensors are copies, what they are copies of. The copies are then set
                to zero, so that the mix leaves (W − I)S in them.
            measured: How many of the first tensors give the distance from the neighbors.
            is_precise: Whether to compute that result from differences, which round less.
        """
        self.has_begun_round = True
        mix = PendingMix()
        if (matrix := self.choose_matrix(number)) is not None:
            replaced: set[int] = set()
            if self.codec.has_state:
                self._latest[part] = tensors, originals or tensors
            if self.codec.has_state and matrix.topology is not None:  # A mean bypasses the codec.
                flags = self.replaced.take("codec", originals or tensors)
                replaced.update(map(id, compress(tensors, flags)))
            try:
                for bucket in self.buckets[part](tensors):
                    round = self._round(number, matrix, part)
                    mix.buckets.append(self._start(bucket, round, replaced, is_precise))
            except BaseException:
                mix.cancel()
                raise
            if self.meters is not None and measured:
                measure, sampled = self.meters[part].measure, tensors[:measured]
                mix.measure = partial(measure, sampled, matrix, number, self.group.view)
        if originals:
            torch._foreach_zero_(list(tensors))
        return mix

    @guarded
    def add_exact(self, mix: PendingMix, tensor: torch.Tensor, number: int, part: str) -> None:
        """Let one more tensor be mixed when `mix` is, without compression."""
        (bucket,), matrix = self.buckets[part]([tensor]), self.matrix_for_extras(number)
        assert matrix is not None
        round = self._round(number, matrix, part)
        round.deadline = self._deadline_of_extras
        try:
            mix.buckets.append(round.average(bucket))
        except BaseException:
            mix.cancel()
            raise

    def matrix_for_extras(self, number: int) -> MixingMatrix | None:
        """Return W for `add_exact`. A message for every rank would outweigh a compressed mean."""
        matrix = self.choose_matrix(number)
        if matrix and matrix.topology and matrix.topology.is_full and self.codec.has_state:
            if self._one_peer is None or self._one_peer[0] is not matrix.topology:
                one_peer = self.group.make_topology("base2", False, matrix.hierarchical)
                self._one_peer = matrix.topology, one_peer
            return matrix._replace(topology=self._one_peer[1])
        return matrix

    def common_words(self) -> dict[int, torch.Tensor]:
        """Return the codec's `common_words` by the id of each tensor that has been mixed."""
        found: dict[int, torch.Tensor] = {}
        for part, (tensors, originals) in self._latest.items():
            original_of = dict(zip(map(id, tensors), map(id, originals), strict=True))
            for bucket in self.buckets[part](tensors):
                words = self.codec.common_words(bucket, self._round(0, MixingMatrix(None), part))
                found.update(zip((original_of[id(x)] for x in bucket.tensors), words, strict=False))
        return found

    def _round(self, number: int, matrix: MixingMatrix, part: str) -> GossipRound:
        name = f"{self.name}, {part}" if part else self.name
        settings = self.state, part, self.deadline, self.is_polled
        return GossipRound(self.group, name, number, matrix, *settings)

    def _start(
        self, bucket: Bucket, round: GossipRound, replaced: set[int], is_precise: bool
    ) -> BucketMix:
        if replaced:
            spans = pairwise(accumulate((each.numel() for each in bucket.tensors), initial=0))
            round.replaced = list(compress(spans, (id(x) in replaced for x in bucket.tensors)))
        bucket.was_finite, codec, matrix = None, self.codec, round.matrix
        if matrix.topology is None:
            mix = round.average(bucket)
        elif matrix.hierarchical and not codec.is_exact and codec.needs != "full":
            patience = self._patience(bucket, round)
            start_average: Any = partial(CompressedHierarchy, codec, round, patience)
            mix = start_mix_with(bucket, start_average)
        elif is_precise and codec.is_exact and not matrix.hierarchical:
            mix = round.add_differences(bucket)
        else:
            mix = codec.start(bucket, round)
        # If the codec has taken a snapshot, that copy has already looked for NaN and infinity.
        if not (bucket.is_finite() if bucket.was_finite is None else bucket.was_finite):
            self.has_sent_nonfinite = True
        return mix

    def _patience(self, bucket: Bucket, round: GossipRound) -> float:
        """Return how many seconds the start of a mix may wait for the mean of this machine."""
        if round.part:  # It starts within a step, which all ranks take.
            return math.inf
        # In a join, a rank that has run out of batches follows only once the step has begun.
        if self.codec.needs != "symmetric" or self.is_in_join():
            return 0.0
        # One rank may run a forward pass alone, and must not hang. NCCL forbids that anyway, and
        # needs calls in the same order on all ranks, which a time limit would not guarantee.
        return 1.0 if bucket.gpu is None else math.inf
