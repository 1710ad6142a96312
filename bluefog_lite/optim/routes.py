"""Which W a round uses. A route starts the exchange of a snapshot S, for X += WS − S."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from bluefog_lite.ops.allreduce import allreduce_nonblocking
from bluefog_lite.ops.gpu.calls import call_for
from bluefog_lite.ops.hierarchical import start_hierarchical
from bluefog_lite.ops.snapshots import (
    Bucket,
    Correction,
    Finished,
    start_correction,
    start_correction_by,
)
from bluefog_lite.ops.weights import mixing_for
from bluefog_lite.runtime.topologies import Topology

Route = Callable[[str, Bucket], Correction]  # from the operation's name


def everyone(name: str, bucket: Bucket) -> Correction:
    return start_correction_by(bucket, lambda snapshot: allreduce_nonblocking(snapshot, name=name))


def identical_mean(name: str, bucket: Bucket) -> Correction:
    """Copy the mean into the tensors. Adding WS − S would give each rank other last bits."""
    handle = allreduce_nonblocking(bucket.tensors, name=name)
    return Finished(handle, lambda means: torch._foreach_copy_(bucket.tensors, means))


@dataclass
class Neighbors:
    """Between ranks, or between machines. `weights` are as a neighbor average's keywords."""

    topology: Topology
    round: int
    hierarchical: bool = False
    weights: tuple[Any, Any, Any] = field(default=(None, None, None))

    def __call__(self, name: str, bucket: Bucket) -> Correction:
        if self.hierarchical:
            own, sources, destinations = self.weights
            options: Any = {
                "self_weight": own,
                "src_machine_weights": sources,
                "dst_machine_weights": destinations,
                "round": self.round,
            }
            return start_correction_by(
                bucket, lambda s: start_hierarchical(s, name, options, False, self.topology)
            )
        with call_for(bucket.tensors, name, blocking=False) as call:
            topology = self.topology.over(call.members.ranks)
            mixing = mixing_for(topology, call.context.rank, self.round, *self.weights)
            return start_correction(call, bucket, mixing)
