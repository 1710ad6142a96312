"""Hierarchical gossip with compression, which applies only to the traffic between machines."""

import math
import time
from dataclasses import replace

import torch

from bluefog_lite.api.reductions import allreduce, allreduce_nonblocking
from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.backends.layout import type_name
from bluefog_lite.group.group import Call
from bluefog_lite.optim.gossip.round import Codec, GossipRound, Span

_POLL_EVERY = 1e-4  # In seconds.


class CompressedHierarchy:
    """A hierarchical average in which a codec encodes only the traffic between machines.

    The ranks of each machine first take their exact mean. Each rank then mixes one slice of that
    mean with the ranks that hold the same slice on the neighboring machines, so that every value
    crosses the network once. Finally, the ranks of the machine add up their slices' changes.

    The exchange between machines needs the mean. To overlap that exchange with training, the
    constructor waits up to `patience` seconds for the mean, which may be infinite.
    """

    def __init__(
        self, codec: Codec, round: GossipRound, patience: float, snapshot: torch.Tensor
    ) -> None:
        self._codec = codec
        # If only some buckets start early, the order of these calls differs between the ranks.
        name = f"{round.name}, {type_name(snapshot.dtype)} between machines"
        self._round = replace(round, name=name)
        self._mean = allreduce_nonblocking(
            snapshot, is_hierarchical_local=True, name=round.name, group=round.group
        )
        self._started: tuple[Span, torch.Tensor, BucketMix] | None = None
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if patience == math.inf or self._mean.is_done():
                self._started = self._start_between_machines()
                break
            time.sleep(_POLL_EVERY)

    def _start_between_machines(self) -> tuple[Span, torch.Tensor, BucketMix]:
        """Start mixing a copy of this rank's slice of the mean. Return its range and the copy."""
        mean: torch.Tensor = self._mean.wait()
        (start, stop), round = self._own_slice(len(mean))
        part = mean[start:stop].clone()
        if start < stop:
            mix = self._codec.start(Bucket(round.group.engine, [part]), round)
        else:  # Every rank must make every call, even a rank that has no slice.
            mix = replace(round, neighbors=({}, [])).exchange(part, lambda *_: None)
        return (start, stop), part, mix

    def wait(self) -> torch.Tensor:
        """Return the mixed snapshot."""
        (start, stop), part, mix = self._started or self._start_between_machines()
        mean, round = self._mean.wait(), self._round
        changes = torch.zeros_like(mean)
        mix.finish()
        mix.wait()
        # Only the changes are summed, so the slice of a rank that is lost merely stays unmixed.
        torch.sub(part, mean[start:stop], out=changes[start:stop])
        name = f"{round.name}, changes"
        total = allreduce(changes, False, is_hierarchical_local=True, name=name, group=round.group)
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
            span=(start, stop),
        )
