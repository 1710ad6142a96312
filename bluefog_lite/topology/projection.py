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
    """Times are in seconds, and the bandwidth in bits a second."""

    model_bytes: float
    compute: float
    bandwidth: float
    latency: float = 0.0
    ranks_per_machine: int = 1

    def __post_init__(self) -> None:
        if not (min(self.model_bytes, self.bandwidth) > 0 and min(self.compute, self.latency) >= 0):
            raise ValueError("the size and the bandwidth must be positive, and no time negative")

    def gossip(self, schedule: Schedule) -> float:
        """Adapt-with-combine: the busiest link's transfer runs beside the computation."""
        busiest = [max(map(max, traffic(each, self.ranks_per_machine))) for each in schedule]
        wires = (self._wire(models) + self.latency if models else 0 for models in busiest)
        overlapped = statistics.fmean(max(self.compute, wire) for wire in wires)
        return overlapped + self.model_bytes / _SNAPSHOT_BYTES_A_SECOND

    def ring_allreduce(self, ranks: int) -> float:
        """Of gradients: all buckets but the last can run beside the backward pass."""
        machines = -(-ranks // self.ranks_per_machine)
        buckets = -(-self.model_bytes // _BUCKET_BYTES)
        wire = self._wire(2 * (machines - 1) / machines) + 2 * (machines - 1) * self.latency
        hidden = (1 - 1 / buckets) * min(wire, _BACKWARD_SHARE * self.compute)
        return self.compute + wire - hidden

    def _wire(self, models: float) -> float:
        return float(models * self.model_bytes * 8 * _PACKET_OVERHEAD / self.bandwidth)
