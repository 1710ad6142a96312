"""The interface between gossip and a codec.

For each bucket of a round, a `Codec` gets a `GossipRound`, which sends to that round's neighbors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from bluefog_lite.api.calls import begin
from bluefog_lite.api.reductions import allreduce_nonblocking
from bluefog_lite.backends import Backend
from bluefog_lite.backends.buckets import (
    Bucket,
    BucketMix,
    PendingResult,
    start_mix_with,
)
from bluefog_lite.backends.layout import type_name
from bluefog_lite.backends.operand import Operand
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Deadline
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.topology import Topology
from bluefog_lite.group.weights import NO_WEIGHTS, Weights, machine_mixing

Span = tuple[int, int]  # These are the start and the stop of a range in a flattened bucket.
Neighbors = tuple[dict[int, float], list[int]]  # The weight of each source, and the destinations.
# What a rule or a codec requires of W, from the least to the most.
Needs = Literal[
    "any", "column stochastic", "doubly stochastic", "symmetric", "fixed and symmetric", "full"
]


class MixingMatrix(NamedTuple):
    """The choice of W for one round.

    Attributes:
        topology: The graph and its weights. None stands for the exact mean over all ranks, which
            is never compressed.
        hierarchical: Whether to average within each machine, and use the topology between machines.
        weights: The self weight, source weights and destination weights that override the
            topology's, as in `neighbor_allreduce`. `GossipRound.exchange` ignores them.
    """

    topology: Topology | None
    hierarchical: bool = False
    weights: Weights = NO_WEIGHTS


@dataclass
class GossipRound:
    """One bucket's round of gossip, as a codec sees it. A codec sends through its methods.

    Attributes:
        name: The name of the optimizer's operations.
        number: The number of earlier rounds, which selects the round of the topology's schedule.
        state: A dict for the codec's own tensors, which checkpoints keep.
        part: The name of the series of exchanges, as in `Gossip`.
        deadline: If given, the exchange may go on without a neighbor that is late.
        is_polled: That of `Gossip`.
        replaced: The parts of the bucket that the script has replaced, as by loading a model.
            It is empty unless the codec sets `Codec.has_state`.
        neighbors: If given, the neighbors to use in place of the matrix's, as job ranks.
        span: If the bucket is a slice of a machine's mean, the range of that slice.
    """

    group: Group
    name: str
    number: int
    matrix: MixingMatrix
    state: dict[str, Any]
    part: str
    deadline: Deadline | None
    is_polled: bool = False
    replaced: Sequence[Span] = ()
    neighbors: Neighbors | None = None
    span: Span | None = None
    _peers: frozenset[int] = frozenset()

    def key(self, prefix: str, bucket: Bucket) -> str:
        """Return the key in `state` for a codec's state of this bucket."""
        suffix = f" of {self.part}" if self.part else ""
        return f"{prefix} {type_name(bucket.dtype)}{suffix}"

    def average(self, bucket: Bucket) -> BucketMix:
        """Start X += (W − I)S, with the snapshot S sent as it is."""
        topology, hierarchical, weights = self.matrix
        if topology is None:
            start_mean = partial(allreduce_nonblocking, name=self.name, group=self.group)
            return start_mix_with(bucket, start_mean)
        backend, call = self._begin(bucket.tensors)

        def between_machines(flat: torch.Tensor) -> Handle[Any]:
            mixing_in = partial(machine_mixing, topology, self.number, weights)
            return backend.hierarchical_average(call, Operand(call.engine, flat), mixing_in)

        with call:
            if hierarchical:
                return start_mix_with(bucket, between_machines)
            mixing = call.mixing(self.number, weights, topology)
            if self.is_polled:
                average = partial(backend.average, call, bucket.kind, mixing=mixing)
                return start_mix_with(bucket, average)
            return backend.start_mix(call, bucket, mixing)

    def exchange(self, message: Any, apply: Callable[[Any, list[float]], None]) -> BucketMix:
        """Start sending a message to the neighbors, and receiving their messages.

        The message goes by `neighbor_allgather`, with both `addressed` and `replace_lost` set.

        Args:
            message: A tensor, or a list of tensors, which must not change until `apply` is called.
            apply: The function that changes the bucket when the mix is finished. It gets the
                neighbors' messages, concatenated along the first dimension, and their weights
                W[i, j]. A neighbor that is lost seems to have sent this rank's own message.
        """
        group = self.group
        backend, call = self._begin(message)
        with call:
            weights, targets = self.neighbors or self.neighbors_of(
                group.rank, call.view.ranks, group.ranks
            )
            operand = Operand(call.engine, message, is_private=True)
            handle = backend.neighbor_allgather(call, operand, list(weights), targets, True, True)
        return PendingResult(handle, lambda received: apply(received, list(weights.values())))

    def exchange_in_pairs(
        self,
        bucket: Bucket,
        form: str,
        message_for: Callable[[int], torch.Tensor],
        apply: Callable[[int, torch.Tensor, float], None],
    ) -> BucketMix:
        """Start sending each neighbor a message of its own. The round must be symmetric.

        Args:
            bucket: The tensors that the messages stand for.
            form: A description of the messages, on which the neighbors must agree.
            message_for: The function that returns the bytes for a neighbor, given its job rank.
            apply: The function that changes the bucket when the mix is finished. It is called with
                each neighbor, its bytes and its weight. A lost or late neighbor sends no bytes.
        """
        group = self.group
        backend, call = self._begin(bucket.tensors)
        with call:
            weights, _ = self.neighbors or self.neighbors_of(
                group.rank, call.view.ranks, group.ranks
            )
            messages = {peer: message_for(peer) for peer in weights}
            handle = backend.swap(call, f"{bucket.kind} {form}", messages)

        def apply_all(received: dict[int, torch.Tensor]) -> None:
            for peer, weight in weights.items():
                apply(peer, received[peer], weight)

        return PendingResult(handle, apply_all)

    def _begin(self, tensors: Any) -> tuple[Backend, Call]:
        """Begin a call. NCCL cannot leave out a late peer, so a deadline takes the host's path."""
        backend, call = begin(self.group, None if self.deadline else tensors, self.name, False)
        call.deadline, call.may_run_ahead = self.deadline, True
        return backend, call

    def all_peers(self) -> frozenset[int]:
        """After an exchange has started, return this rank's neighbors in all rounds."""
        return self._peers

    def add_differences(self, bucket: Bucket) -> BucketMix:
        """Do the work of `average` by adding up the differences from the neighbors."""
        own = bucket.flat_on(device_of(bucket))

        def apply(received: torch.Tensor, weights: list[float]) -> None:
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
        topology = self.matrix.topology.over(live)
        self._peers = frozenset(job_rank_of[each] for each in topology.all_sources(node))
        round = topology.schedule[self.number % len(topology.schedule)]
        weights = {job_rank_of[source]: w for source, w in round.weights(node)[1].items()}
        return weights, [job_rank_of[each] for each in round.destinations(node)]


class Codec(ABC):
    """A codec decides what travels in a round of gossip, and how it changes the tensors.

    Each optimizer has its own instance. A codec need not know about hierarchy: between machines,
    it is simply given a slice of the machine's mean as its bucket.

    Attributes:
        is_exact: Whether `start` only calls `GossipRound.average`, which handles hierarchy itself.
        state_name: If the codec keeps estimates of the parameters, the first word of their keys.
        needs: What the codec requires of W. If that is a fixed W, its state is cleared when the
            live ranks change, and its snapshot is never taken before the update.
        bits: About how many bits travel for each value, or 0 to assume the value's own size.
        period: The number of steps from one round to the next. The pipeline sets it.
        keeps_links: Whether the run was saved before the full graph had a common reference, and so
            goes on with one for each link. The pipeline sets it.
    """

    bits = 0.0
    period = 1
    is_exact = keeps_links = False
    state_name = ""
    needs: Needs = "doubly stochastic"

    @property
    def has_state(self) -> bool:
        return bool(self.state_name)

    @abstractmethod
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        """Encode the bucket's current values and start sending them, without changing them."""

    def begin(self, bucket: Bucket, round: GossipRound) -> None:  # noqa: B027
        """Look at the initial values, which should be the same on all ranks. Do not communicate.

        This may be called again before the first step ends, with values that have changed.
        """

    def settle(self) -> None:  # noqa: B027
        """Wait until the host may read the state."""

    def common_words(self, bucket: Bucket, round: GossipRound) -> list[torch.Tensor]:
        """Return an estimate of each tensor that all ranks should share, or an empty list.

        The estimates are in the words of `fixed_point`, and must not be changed.
        """
        return []

    @staticmethod
    def for_a_newcomer(state: dict[str, Any]) -> dict[str, Any]:
        """Return the part of the state that is the same on all ranks."""
        return {}

    def bytes_for(self, tensors: Sequence[torch.Tensor]) -> float:
        """Return about how long a message for these tensors is."""
        return sum(x.numel() * (self.bits or 8 * x.element_size()) for x in tensors) / 8

    def describe(self) -> str:
        """Return the settings that must be the same on all ranks."""
        return type(self).__name__


def device_of(bucket: Bucket) -> torch.device:
    """Return the device on which to encode a bucket, which is a GPU if any tensor is on one."""
    return bucket.gpu or bucket.tensors[0].device
