"""The one path by which an optimizer mixes tensors with other ranks.

`Gossip.start(tensors)` takes a snapshot S of some tensors X, starts exchanging it, and returns a
`PendingMix`. Calling `finish()` on that object applies X += (W − I)S. The caller chooses which
tensors to mix and how long to wait before finishing, and may train on the tensors in between.
W is the mixing matrix and I is the identity.

Three independent parts decide the rest:

- A `Clock` says which steps communicate.
- A `MixingMatrix` says which W a round uses, including any hierarchy or explicit weights.
- A `Codec` says in what form the snapshot travels.

The tensors of one dtype form a bucket, which travels as one message.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import torch

from bluefog_lite.backends.buckets import (
    Bucket,
    BucketMix,
    Buckets,
    start_mix_with,
)
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.task import Deadline
from bluefog_lite.group.group import Group
from bluefog_lite.optim.distance import DistanceMeter
from bluefog_lite.optim.gossip_round import Codec, GossipRound, MixingMatrix
from bluefog_lite.optim.hierarchy import CompressedHierarchy
from bluefog_lite.optim.replacements import ReplacementDetector


class Clock:
    """Counts an optimizer's steps and rounds, and makes every `period`-th step communicate.

    A round is a step that communicates. Bluefog's optimizers use a subclass that counts training
    passes instead, through the `on_` methods.
    """

    counts_passes = False

    def __init__(self, period: int) -> None:
        self.period = period
        self.steps = self.rounds = self.passes = 0

    def is_due(self, pass_is_coming: bool = False) -> bool:
        """Return whether the next step communicates, perhaps after one more training pass."""
        return (self.steps + 1) % self.period == 0

    def count_step(self, has_communicated: bool) -> None:
        """Record that a step has ended."""
        self.steps += 1
        self.rounds += has_communicated

    def on_forward(self) -> None:
        """Record the start of a forward pass in training."""

    def on_gradient(self, modules: list[torch.nn.Module]) -> None:
        """Record that a parameter of the modules has received its gradient."""

    def on_closure(self) -> None:
        """Record that the inner optimizer is about to run a training pass through a closure."""


class Fragment(NamedTuple):
    """One of the parts of a model that are mixed at different times.

    Attributes:
        round: The number of this fragment's earlier rounds.
        replaced: For each tensor, whether the script has replaced it since the last round.
    """

    number: int | str
    round: int = 0
    replaced: Sequence[bool] = ()


class PendingMix(list[BucketMix]):
    """A mix that has been started. It is a list of the mixes of the fragment's buckets.

    Attributes:
        is_stale: Whether the script has loaded other values since the snapshot. The exchange then
            goes on, because the neighbors count on it, but it does not change this rank's tensors.
        kept: The tensors that the mix must not change, because all ranks have made them equal.
        measure: If set, a function that finishes the mix and measures its effect.
    """

    is_stale = False
    kept: Sequence[torch.Tensor] = ()
    measure: Callable[[Callable[[], None]], None] | None = None

    def finish(self) -> None:
        """Wait for the neighbors' values, and change the tensors."""
        kept = [(each.detach(), each.detach().clone()) for each in self.kept]
        if self.measure is None or self.is_stale:
            self._finish_parts()
        else:
            self.measure(self._finish_parts)
        for tensor, values in kept:
            tensor.copy_(values)

    def _finish_parts(self) -> None:
        for part in self:
            if self.is_stale:
                part.discard()
            else:
                part.finish()

    def wait(self) -> None:
        """After `finish`, wait until the neighbors need nothing more from this rank."""
        if not self.is_stale:
            for part in self:
                part.wait()

    def cancel(self) -> None:
        """Give up after an error, without waiting, and release the neighbors' snapshots."""
        for part in self:
            part.cancel()


@dataclass
class Gossip:
    """Starts the exchanges of one optimizer.

    Attributes:
        choose_matrix: Returns W for a round's number, or None if that round sends nothing.
        state: The dict in which the codec and the update rule keep their state.
        can_pull: Whether the optimizer's options allow `Step.pull`.
        starts_alike: Whether all ranks are expected to start from the same parameters.
        meters: If distances are measured, the meter of each fragment, or of None for the model.
        has_begun_round: Whether `start` has been called since this flag was last cleared.
        has_sent_nonfinite: Whether a snapshot on the host has had NaN or infinity, likewise.
        deadline: If set, a round may go on without a neighbor that is late.
    """

    group: Group
    name: str
    clock: Clock
    choose_matrix: Callable[[int], MixingMatrix | None]
    codec: Codec
    detector: ReplacementDetector
    state: dict[str, Any] = field(default_factory=dict)
    can_pull: bool = False
    starts_alike: bool = False
    meters: dict[Any, DistanceMeter] | None = None
    has_begun_round: bool = False
    has_sent_nonfinite: bool = False
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        self.buckets = Buckets(self.group.engine)
        self._fragments: dict[int | str, Buckets] = defaultdict(partial(Buckets, self.group.engine))

    def begin(self, tensors: Sequence[torch.Tensor], fragment: Fragment | None = None) -> None:
        """Show the codec the tensors' initial values, before the first step changes them."""
        if self.starts_alike and tensors:
            for bucket in self._buckets_of(tensors, fragment):
                self.codec.begin(bucket, self._round(MixingMatrix(None), fragment))

    @guarded
    def start(
        self,
        tensors: Sequence[torch.Tensor],
        pull: bool = False,
        fragment: Fragment | None = None,
        measured: int | None = None,
    ) -> PendingMix:
        """Start mixing some tensors in the current round. With `pull`, compute (W − I)X instead.

        The first `measured` tensors, or by default all, give the distance from the neighbors.
        """
        self.has_begun_round = True
        if pull and not self.can_pull:
            raise ValueError(
                "`pull` cannot be used with hierarchical, global_average_every or compression"
            )
        mix = PendingMix()
        number = fragment.round if fragment else self.clock.rounds
        if (matrix := self.choose_matrix(number)) is None:
            return mix
        replaced = set(map(id, compress(tensors, fragment.replaced))) if fragment else None
        try:
            for bucket in self._buckets_of(tensors, fragment):
                bucket.was_finite = None
                round = self._round(matrix, fragment)
                mix.append(round.pull(bucket) if pull else self._mix(bucket, round, replaced))
                # If the codec took a snapshot, that copy has already checked for NaN and infinity.
                if not (bucket.is_finite() if bucket.was_finite is None else bucket.was_finite):
                    self.has_sent_nonfinite = True
        except BaseException:
            mix.cancel()
            raise
        if self.meters is not None and measured != 0:
            meter, sampled = self.meters[fragment and fragment.number], tensors[:measured]
            mix.measure = partial(meter.measure, sampled, matrix, number, self.group.view, pull)
        return mix

    def _buckets_of(
        self, tensors: Sequence[torch.Tensor], fragment: Fragment | None
    ) -> list[Bucket]:
        return (self._fragments[fragment.number] if fragment else self.buckets)(tensors)

    def _round(self, matrix: MixingMatrix, fragment: Fragment | None) -> GossipRound:
        name, number, part = self.name, self.clock.rounds, None
        if fragment is not None:
            name, number, part = (
                f"{name}, fragment {fragment.number}",
                fragment.round,
                fragment.number,
            )
        return GossipRound(
            self.group, name, number, matrix, self.state, [], part, deadline=self.deadline
        )

    def _mix(self, bucket: Bucket, round: GossipRound, replaced: set[int] | None) -> BucketMix:
        """Start one bucket's mix. `replaced` holds ids of tensors, or is None to ask the detector.

        A matrix without a topology is the exact, uncompressed mean.
        """
        if round.matrix.topology is None:
            return round.average(bucket)
        if self.codec.has_state:
            if replaced is None:
                flags = self.detector.which_replaced(bucket.tensors)
            else:
                flags = [id(each) in replaced for each in bucket.tensors]
            if any(flags):
                spans = pairwise(accumulate((each.numel() for each in bucket.tensors), initial=0))
                round.replaced = list(compress(spans, flags))
        if round.matrix.hierarchical and not self.codec.is_exact:
            patience = self._patience(bucket, round)
            start_average: Any = partial(CompressedHierarchy, self.codec, round, patience)
            return start_mix_with(bucket, start_average)
        return self.codec.start(bucket, round)

    def _patience(self, bucket: Bucket, round: GossipRound) -> float:
        """Return how many seconds the start of a mix may wait for the mean of this machine."""
        if round.fragment is not None:  # It starts within a step, which all ranks take.
            return math.inf
        # In a join, a rank that has run out of batches follows only once the step has begun.
        if not self.codec.repairs_state or self.group.join.is_open:
            return 0.0
        # One rank may run a forward pass alone, and must not hang. NCCL forbids that anyway, and
        # needs calls in the same order on all ranks, which a time limit would not guarantee.
        return 1.0 if bucket.gpu is None else math.inf
