"""The one path by which an optimizer mixes tensors with other ranks.

`Gossip.start(fragment)` takes a snapshot S of some tensors X, starts exchanging it, and returns a
`PendingMix`. Calling `finish()` on that object applies X += (W − I)S. The caller chooses which
tensors to mix and how long to wait before finishing, and may train on the tensors in between.
Three independent parts decide the rest:

- A `Clock` says which steps communicate.
- A `MixingMatrix` says which W a round uses, including any hierarchy or explicit weights.
- A `Codec` says in what form the snapshot travels.

The tensors of one dtype form a bucket, which travels as one message.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import torch

from bluefog_lite.engine.reentry import guarded
from bluefog_lite.ops.allreduce import allreduce, allreduce_nonblocking
from bluefog_lite.ops.gpu.calls import call_for, cuda_device_of
from bluefog_lite.ops.hierarchical import start_hierarchical
from bluefog_lite.ops.neighbor_allgather import start_swap
from bluefog_lite.ops.snapshots import (
    Bucket,
    Buckets,
    Correction,
    Finished,
    start_correction,
    start_correction_by,
)
from bluefog_lite.ops.weights import mixing_for
from bluefog_lite.optim.monitors import NonfiniteMonitor, ReplacementDetector
from bluefog_lite.runtime.context import Call, Context
from bluefog_lite.runtime.topologies import Topology

BucketMix = Correction  # This is the pending mix of one bucket.
Span = tuple[int, int]  # These are the start and the stop of a range in a flattened bucket.

_MACHINE_WEIGHTS = ("self_weight", "src_machine_weights", "dst_machine_weights")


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


class MixingMatrix(NamedTuple):
    """The choice of W for one round.

    Attributes:
        topology: The graph and its weights. None stands for the exact mean over all ranks, which
            is never compressed.
        hierarchical: Whether to average within each machine, and use the topology between machines.
        weights: The self weight, source weights and destination weights that override the
            topology's, as in `neighbor_allreduce`. `GossipRound.exchange` ignores them.
        is_identical: Whether the exact mean must give all ranks the same bits. The mean then
            overwrites the tensors, because X + (W − I)S would round differently on each rank.
    """

    topology: Topology | None
    hierarchical: bool = False
    weights: tuple[Any, Any, Any] = (None, None, None)
    is_identical: bool = False


@dataclass
class GossipRound:
    """One bucket's round of gossip, as a codec sees it. A codec sends by `average` or `exchange`.

    Attributes:
        name: The name of the optimizer's operations.
        number: The number of earlier rounds, which selects the round of the topology's schedule.
        state: A dict for the codec's own tensors. Checkpoints keep it, and it is cleared when a
            rank is lost.
        replaced: The parts of the bucket that the script has replaced, as by loading other weights.
            It is empty unless the codec sets `Codec.has_state`.
        neighbors: If given, the sources' weights and the destinations, in place of the matrix's.
    """

    context: Context
    name: str
    number: int
    matrix: MixingMatrix
    state: dict[str, Any]
    replaced: list[Span]
    neighbors: tuple[dict[int, float], list[int]] | None = None

    def average(self, bucket: Bucket) -> BucketMix:
        """Start X += (W − I)S, with the snapshot S sent as it is."""
        (topology, hierarchical, weights, is_identical), name = self.matrix, self.name
        if is_identical:
            handle = allreduce_nonblocking(bucket.tensors, name=name)
            return Finished(handle, lambda means: torch._foreach_copy_(bucket.tensors, means))
        if topology is None:
            return start_correction_by(bucket, lambda flat: allreduce_nonblocking(flat, name=name))
        if hierarchical:
            options: Any = dict(zip(_MACHINE_WEIGHTS, weights, strict=True), round=self.number)
            return start_correction_by(
                bucket, lambda flat: start_hierarchical(flat, name, options, False, topology)
            )
        with call_for(bucket.tensors, name, blocking=False) as call:
            topology = topology.over(call.members.ranks)
            mixing = mixing_for(topology, self.context.rank, self.number, *weights)
            return start_correction(call, bucket, mixing)

    def exchange(self, message: Any, apply: Callable[[Any, list[float]], None]) -> BucketMix:
        """Start sending a message to the neighbors, and receiving their messages.

        Args:
            message: A tensor, or a list of tensors.
            apply: The function that changes the bucket when the mix is finished. It gets the
                neighbors' messages, concatenated along the first dimension, and their weights
                W[i, j]. A neighbor that is lost seems to have sent this rank's own message.
        """
        sources, destinations = self.neighbors or self.neighbors_of(
            self.context.rank, Call(self.name).members.ranks
        )
        handle = start_swap(message, sources, destinations, self.name)
        return Finished(handle, lambda received: apply(received, list(sources.values())))

    def pull(self, bucket: Bucket) -> BucketMix:
        """Start replacing X with (W − I)X. It is computed from differences, which round less."""
        own = bucket.flat_on(device_of(bucket))

        def apply(received: torch.Tensor, weights: list[float]) -> None:
            torch._foreach_zero_(bucket.tensors)
            for row, weight in zip(received, weights, strict=True):
                bucket.add_flat(row.sub_(own), weight)

        return self.exchange(own[None], apply)

    def neighbors_of(self, node: int, live: Sequence[int]) -> tuple[dict[int, float], list[int]]:
        """Return the weights of a node's sources, and its destinations, among the live nodes."""
        assert self.matrix.topology is not None
        schedule = self.matrix.topology.over(live).schedule
        round = schedule[self.number % len(schedule)]
        return round.weights(node)[1], list(round.destinations(node))


class Codec(ABC):
    """A codec decides what travels in a round of gossip, and how it changes the tensors.

    Each optimizer has its own instance. A codec need not know about hierarchy: between machines,
    it is simply given a slice of the machine's mean as its bucket.

    Attributes:
        is_exact: Whether `start` only calls `GossipRound.average`, which handles hierarchy itself.
        overlaps: Whether "awc" may take the snapshot before the forward pass.
        has_state: Whether the codec keeps estimates of the parameters in `GossipRound.state`, which
            must stay consistent with the neighbors' estimates.
        needs: What the codec requires of W, as in `UpdateRule.needs`.
        default_topology: The topology to use if the script has not chosen one.
    """

    is_exact = has_state = False
    overlaps = True
    needs: Any = "doubly stochastic"
    default_topology = "base2"

    @abstractmethod
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        """Encode the bucket's current values and start sending them, without changing them."""

    def describe(self) -> str:
        """Return the settings that must be the same on all ranks."""
        return type(self).__name__


class _CompressedHierarchy:
    """A hierarchical average in which a codec encodes only the traffic between machines.

    The ranks of each machine first take their exact mean. Each rank then mixes one slice of that
    mean with the ranks that hold the same slice on the neighboring machines, so that every value
    crosses the network once. Finally, the ranks of the machine add up their slices' changes.

    The last two stages need the result of the first, and so they run only in `wait`.
    """

    def __init__(self, codec: Codec, round: GossipRound, snapshot: torch.Tensor) -> None:
        self._codec = codec
        self._round = replace(round, name=f"{round.name}, between machines")
        self._mean = allreduce_nonblocking(snapshot, is_hierarchical_local=True, name=round.name)

    def wait(self) -> torch.Tensor:
        """Return the mixed snapshot."""
        mean: torch.Tensor = self._mean.wait()
        (start, stop), round = self._own_slice(len(mean))
        part, changes = mean[start:stop].clone(), torch.zeros_like(mean)
        if start < stop:
            mix = self._codec.start(Bucket(round.context.engine, [part]), round)
        else:  # Every rank must make every call, even a rank that has no slice.
            mix = replace(round, neighbors=({}, [])).exchange(part, lambda *_: None)
        mix.apply()
        mix.wait()
        # Only the changes are summed, so the slice of a rank that is lost merely stays unmixed.
        torch.sub(part, mean[start:stop], out=changes[start:stop])
        return mean.add_(allreduce(changes, False, is_hierarchical_local=True, name=round.name))

    def _own_slice(self, length: int) -> tuple[Span, GossipRound]:
        """Return this rank's slice of the mean, and the round in which to mix that slice."""
        round, context = self._round, self._round.context
        members = Call(round.name).members
        slices, index = min(map(len, members.machines)), members.near.index(context.rank)
        if index >= slices:
            return (0, 0), round
        start, stop = length * index // slices, length * (index + 1) // slices
        ranks = dict(zip(members.machine_numbers, members.machines, strict=True))
        machine = context.machines.of_rank[context.rank]
        sources, destinations = round.neighbors_of(machine, members.machine_numbers)
        scale = slices / len(members.near)  # A larger machine moves less, which keeps the mean.
        weights = {ranks[source][index]: scale * weight for source, weight in sources.items()}
        spans = [(max(low, start) - start, min(high, stop) - start) for low, high in round.replaced]
        return (start, stop), replace(
            round,
            replaced=[(low, high) for low, high in spans if low < high],
            neighbors=(weights, [ranks[destination][index] for destination in destinations]),
        )


class PendingMix(list[BucketMix]):
    """A mix that has been started. It is a list of the mixes of the fragment's buckets.

    Attributes:
        is_stale: Whether the script has loaded other weights since the snapshot. The exchange then
            goes on, because the neighbors count on it, but it does not change this rank's tensors.
    """

    is_stale = False

    def finish(self) -> None:
        """Wait for the neighbors' values, and change the tensors."""
        for part in self:
            if self.is_stale:
                part.discard()
            else:
                part.apply()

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
        has_begun_round: Whether `start` has been called since this flag was last cleared.
    """

    context: Context
    name: str
    clock: Clock
    choose_matrix: Callable[[int], MixingMatrix | None]
    codec: Codec
    detector: ReplacementDetector
    nonfinite: NonfiniteMonitor
    state: dict[str, Any] = field(default_factory=dict)
    can_pull: bool = False
    has_begun_round: bool = False

    def __post_init__(self) -> None:
        self.buckets = Buckets(self.context.engine)

    @guarded
    def start(self, fragment: Sequence[torch.Tensor], pull: bool = False) -> PendingMix:
        """Start mixing some tensors in the current round. With `pull`, compute (W − I)X instead."""
        self.has_begun_round = True
        if pull and not self.can_pull:
            raise ValueError(
                "`pull` cannot be used with hierarchical, global_average_every or compression"
            )
        mix = PendingMix()
        if (matrix := self.choose_matrix(self.clock.rounds)) is None:
            return mix
        try:
            for bucket in self.buckets(fragment):
                bucket.was_finite = None
                mix.append(self._start_bucket(bucket, matrix, pull))
                # If the codec took a snapshot, the kernel has checked the values on the way.
                if not (bucket.is_finite() if bucket.was_finite is None else bucket.was_finite):
                    self.nonfinite.record(self.clock.steps + 1)
        except BaseException:
            mix.cancel()
            raise
        return mix

    def _start_bucket(self, bucket: Bucket, matrix: MixingMatrix, pull: bool) -> BucketMix:
        round = GossipRound(self.context, self.name, self.clock.rounds, matrix, self.state, [])
        if pull:
            return round.pull(bucket)
        if matrix.topology is None:
            return round.average(bucket)
        if self.codec.has_state and any(flags := self.detector.which_replaced(bucket.tensors)):
            spans = pairwise(accumulate((each.numel() for each in bucket.tensors), initial=0))
            round.replaced = list(compress(spans, flags))
        if matrix.hierarchical and not self.codec.is_exact:
            start_average: Any = partial(_CompressedHierarchy, self.codec, round)
            return start_correction_by(bucket, start_average)
        return self.codec.start(bucket, round)


def device_of(bucket: Bucket) -> torch.device:
    """Return the device on which to encode a bucket, which is a GPU if any tensor is on one."""
    return cuda_device_of(bucket.tensors) or bucket.tensors[0].device
