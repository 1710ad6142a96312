"""The one path by which an optimizer mixes tensors with other ranks.

`Gossip.start(fragment)` takes a snapshot S of some tensors X, starts exchanging it, and returns a
`PendingMix`. Calling `finish()` on that object applies X += (W − I)S. The caller chooses which
tensors to mix and how long to wait before finishing, and may train on the tensors in between.
W is the mixing matrix and I is the identity. A *fragment* is any list of tensors mixed together.

Three independent parts decide the rest:

- A `Clock` says which steps communicate.
- A `MixingMatrix` says which W a round uses, including any hierarchy or explicit weights.
- A `Codec` says in what form the snapshot travels.

The tensors of one dtype form a bucket, which travels as one message.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import torch

from bluefog_lite.api.calls import begin
from bluefog_lite.api.reductions import allreduce, allreduce_nonblocking
from bluefog_lite.backends.buckets import (
    Bucket,
    BucketMix,
    Buckets,
    PendingResult,
    cuda_device_of,
    start_mix_with,
)
from bluefog_lite.backends.operand import Operand
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.topology import Topology
from bluefog_lite.group.weights import NO_WEIGHTS, Weights, machine_mixing
from bluefog_lite.optim.monitors import NonfiniteMonitor, ReplacementDetector

Span = tuple[int, int]  # These are the start and the stop of a range in a flattened bucket.
Neighbors = tuple[dict[int, float], list[int]]  # The weight of each source, and the destinations.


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
    weights: Weights = NO_WEIGHTS
    is_identical: bool = False


@dataclass
class GossipRound:
    """One bucket's round of gossip, as a codec sees it. A codec sends by `average` or `exchange`.

    Attributes:
        name: The name of the optimizer's operations.
        number: The number of earlier rounds, which selects the round of the topology's schedule.
        state: A dict for the codec's own tensors. Checkpoints keep it, and it is cleared when a
            rank is lost.
        replaced: The parts of the bucket that the script has replaced, as by loading a model.
            It is empty unless the codec sets `Codec.has_state`.
        neighbors: If given, the neighbors to use in place of the matrix's, as job ranks.
    """

    group: Group
    name: str
    number: int
    matrix: MixingMatrix
    state: dict[str, Any]
    replaced: list[Span]
    neighbors: Neighbors | None = None

    def average(self, bucket: Bucket) -> BucketMix:
        """Start X += (W − I)S, with the snapshot S sent as it is."""
        topology, hierarchical, weights, is_identical = self.matrix
        if topology is None:
            start_mean = partial(allreduce_nonblocking, name=self.name, group=self.group)
            if not is_identical:
                return start_mix_with(bucket, start_mean)
            overwrite = partial(torch._foreach_copy_, bucket.tensors)
            return PendingResult(start_mean(bucket.tensors), overwrite)
        backend, call = begin(self.group, bucket.tensors, self.name, blocking=False)

        def between_machines(flat: torch.Tensor) -> Handle[Any]:
            mixing_in = partial(machine_mixing, topology, self.number, weights)
            return backend.hierarchical_average(call, Operand(call.engine, flat), mixing_in)

        with call:
            if hierarchical:
                return start_mix_with(bucket, between_machines)
            return backend.start_mix(call, bucket, call.mixing(self.number, weights, topology))

    def exchange(self, message: Any, apply: Callable[[Any, list[float]], None]) -> BucketMix:
        """Start sending a message to the neighbors, and receiving their messages.

        The message goes by `neighbor_allgather`, with both `addressed` and `replace_lost` set.

        Args:
            message: A tensor, or a list of tensors.
            apply: The function that changes the bucket when the mix is finished. It gets the
                neighbors' messages, concatenated along the first dimension, and their weights
                W[i, j]. A neighbor that is lost seems to have sent this rank's own message.
        """
        group = self.group
        backend, call = begin(group, message, self.name, blocking=False)
        with call:
            weights, targets = self.neighbors or self.neighbors_of(
                group.rank, call.view.ranks, group.ranks
            )
            operand = Operand(call.engine, message)
            handle = backend.neighbor_allgather(call, operand, list(weights), targets, True, True)
        return PendingResult(handle, lambda received: apply(received, list(weights.values())))

    def pull(self, bucket: Bucket) -> BucketMix:
        """Start replacing X with (W − I)X. It is computed from differences, which round less."""
        own = bucket.flat_on(device_of(bucket))

        def apply(received: torch.Tensor, weights: list[float]) -> None:
            torch._foreach_zero_(bucket.tensors)
            for row, weight in zip(received, weights, strict=True):
                bucket.add_flat(row.sub_(own), weight)

        return self.exchange(own[None], apply)

    def neighbors_of(
        self, node: int, live: Sequence[int], job_rank_of: Sequence[int] | Mapping[int, int]
    ) -> Neighbors:
        """Return a node's neighbors among the live nodes, as job ranks.

        A node of the topology is a rank of the group, or a machine. `job_rank_of` gives the rank in
        the whole job that communicates for each node.
        """
        assert self.matrix.topology is not None
        schedule = self.matrix.topology.over(live).schedule
        round = schedule[self.number % len(schedule)]
        weights = {job_rank_of[source]: w for source, w in round.weights(node)[1].items()}
        return weights, [job_rank_of[each] for each in round.destinations(node)]


class Codec(ABC):
    """A codec decides what travels in a round of gossip, and how it changes the tensors.

    Each optimizer has its own instance. A codec need not know about hierarchy: between machines,
    it is simply given a slice of the machine's mean as its bucket.

    Attributes:
        is_exact: Whether `start` only calls `GossipRound.average`, which handles hierarchy itself.
        overlaps: Whether adapt-with-combine may take the snapshot before the forward pass.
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
        self._mean = allreduce_nonblocking(
            snapshot, is_hierarchical_local=True, name=round.name, group=round.group
        )

    def wait(self) -> torch.Tensor:
        """Return the mixed snapshot."""
        mean: torch.Tensor = self._mean.wait()
        (start, stop), round = self._own_slice(len(mean))
        part, changes = mean[start:stop].clone(), torch.zeros_like(mean)
        if start < stop:
            mix = self._codec.start(Bucket(round.group.engine, [part]), round)
        else:  # Every rank must make every call, even a rank that has no slice.
            mix = replace(round, neighbors=({}, [])).exchange(part, lambda *_: None)
        mix.finish()
        mix.wait()
        # Only the changes are summed, so the slice of a rank that is lost merely stays unmixed.
        torch.sub(part, mean[start:stop], out=changes[start:stop])
        total = allreduce(
            changes, False, is_hierarchical_local=True, name=round.name, group=round.group
        )
        return mean.add_(total)

    def _own_slice(self, length: int) -> tuple[Span, GossipRound]:
        """Return this rank's slice of the mean, and the round in which to mix that slice.

        There are as many slices as the smallest machine has ranks, so a rank of a larger machine
        may get an empty one. `view` lists the ranks that are alive, and `owners` maps each machine
        to the rank that holds the same slice there.
        """
        round = self._round
        view = Call(round.group, round.name).view  # This only looks up the view of the next call.
        slices, index = min(map(len, view.machines)), view.local.index(round.group.engine.rank)
        if index >= slices:
            return (0, 0), round
        start, stop = length * index // slices, length * (index + 1) // slices
        owners = {
            m: ranks[index] for m, ranks in zip(view.machine_numbers, view.machines, strict=True)
        }
        sources, destinations = round.neighbors_of(view.machine, view.machine_numbers, owners)
        scale = slices / len(view.local)  # Larger machines move less, to keep the global mean.
        weights = {source: scale * weight for source, weight in sources.items()}
        spans = [(max(low, start) - start, min(high, stop) - start) for low, high in round.replaced]
        return (start, stop), replace(
            round,
            replaced=[(low, high) for low, high in spans if low < high],
            neighbors=(weights, destinations),
        )


class PendingMix(list[BucketMix]):
    """A mix that has been started. It is a list of the mixes of the fragment's buckets.

    Attributes:
        is_stale: Whether the script has loaded other values since the snapshot. The exchange then
            goes on, because the neighbors count on it, but it does not change this rank's tensors.
    """

    is_stale = False

    def finish(self) -> None:
        """Wait for the neighbors' values, and change the tensors."""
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
        has_begun_round: Whether `start` has been called since this flag was last cleared.
    """

    group: Group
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
        self.buckets = Buckets(self.group.engine)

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
                # If the codec took a snapshot, that copy has already checked for NaN and infinity.
                if not (bucket.is_finite() if bucket.was_finite is None else bucket.was_finite):
                    self.nonfinite.record(self.clock.steps + 1)
        except BaseException:
            mix.cancel()
            raise
        return mix

    def _start_bucket(self, bucket: Bucket, matrix: MixingMatrix, pull: bool) -> BucketMix:
        """Start one bucket's mix. A matrix without a topology is the exact, uncompressed mean."""
        round = GossipRound(self.group, self.name, self.clock.rounds, matrix, self.state, [])
        if pull:
            return round.pull(bucket)
        if matrix.topology is None:
            return round.average(bucket)
        if self.codec.has_state and any(flags := self.detector.which_replaced(bucket.tensors)):
            spans = pairwise(accumulate((each.numel() for each in bucket.tensors), initial=0))
            round.replaced = list(compress(spans, flags))
        if matrix.hierarchical and not self.codec.is_exact:
            start_average: Any = partial(_CompressedHierarchy, self.codec, round)
            return start_mix_with(bucket, start_average)
        return self.codec.start(bucket, round)


def device_of(bucket: Bucket) -> torch.device:
    """Return the device on which to encode a bucket, which is a GPU if any tensor is on one."""
    return cuda_device_of(bucket.tensors) or bucket.tensors[0].device
