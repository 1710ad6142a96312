"""Estimates a training step's time from bytes and rounds. It is a model, and no measurement.

Each machine has one link, which carries both directions at once. Within a machine, traffic is free.
"""

import statistics
from dataclasses import dataclass

from bluefog_lite.topology.analysis import traffic
from bluefog_lite.topology.schedule import Schedule

_PACKET_OVERHEAD = 1514 / 1448  # of TCP on Ethernet
_SNAPSHOT_BYTES_A_SECOND = 4e9  # taking it and mixing it in, which nothing overlaps
_BUCKET_BYTES = 25 << 20  # DistributedDataParallel's
_BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class Projection:
    """A model that estimates the time of a training step on a given network.

    The results are estimates, not measurements. Each machine has one full-duplex link with TCP's
    overhead, and traffic within a machine is free. Stragglers and congestion are not modeled.

    Args:
        model_bytes: The size of the model, in bytes.
        compute: The computation time of one step, in seconds.
        bandwidth: The bandwidth of each machine's link, in bits per second.
        latency: The latency of one message, in seconds.
        ranks_per_machine: The number of consecutive ranks on each machine.

    Raises:
        ValueError: The model size or the bandwidth is not positive, or a time is negative.

    Example:
        >>> projection = bf.topology.Projection(model_bytes=100e6, compute=0.1, bandwidth=10e9)
        >>> round(projection.gossip(bf.topology.build("one_peer_exponential", 64)), 3)
        0.125
        >>> round(projection.ring_allreduce(64), 3)
        0.215
    """

    model_bytes: float
    compute: float
    bandwidth: float
    latency: float = 0.0
    ranks_per_machine: int = 1

    def __post_init__(self) -> None:
        if not (min(self.model_bytes, self.bandwidth) > 0 and min(self.compute, self.latency) >= 0):
            raise ValueError("the size and the bandwidth must be positive, and no time negative")

    def gossip(self, schedule: Schedule) -> float:
        """Estimate the time of a step of adapt-with-combine gossip.

        The transfer on the busiest link overlaps the computation. Copying and mixing the model
        then add the time to process its bytes at 4 GB/s.

        Args:
            schedule: The topology to gossip on.

        Returns:
            The time of a step in seconds, averaged over the rounds of the schedule.
        """
        busiest = [max(map(max, traffic(each, self.ranks_per_machine))) for each in schedule]
        wires = (self._wire(models) + self.latency if models else 0 for models in busiest)
        overlapped = statistics.fmean(max(self.compute, wire) for wire in wires)
        return overlapped + self.model_bytes / _SNAPSHOT_BYTES_A_SECOND

    def ring_allreduce(self, ranks: int) -> float:
        """Estimate the time of a step that averages the gradients with a ring allreduce.

        The gradients are sent in buckets of 25 MiB. All buckets but the last can overlap the
        backward pass, which is assumed to take two thirds of the computation time.

        Args:
            ranks: The number of ranks.

        Returns:
            The time of a step in seconds.
        """
        machines = -(-ranks // self.ranks_per_machine)
        buckets = -(-self.model_bytes // _BUCKET_BYTES)
        wire = self._wire(2 * (machines - 1) / machines) + 2 * (machines - 1) * self.latency
        hidden = (1 - 1 / buckets) * min(wire, _BACKWARD_SHARE * self.compute)
        return self.compute + wire - hidden

    def _wire(self, models: float) -> float:
        return float(models * self.model_bytes * 8 * _PACKET_OVERHEAD / self.bandwidth)
