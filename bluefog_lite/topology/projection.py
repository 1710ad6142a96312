"""Estimates how long a training step takes on a network, under gossip and under allreduce."""

import math
import statistics
from dataclasses import dataclass

from bluefog_lite.topology.analysis import traffic
from bluefog_lite.topology.schedule import Schedule

_PACKET_OVERHEAD = 1514 / 1448  # The size of an Ethernet frame, divided by its TCP payload.
MIXING_BYTES_PER_SECOND = 4e9  # For copying the model and mixing it, which nothing overlaps.
_BUCKET_BYTES = 25 << 20  # The default of DistributedDataParallel.
_BACKWARD_FRACTION = 2 / 3  # Of the computation time of a step.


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
        """Estimate the seconds of a step of gossip under "awc", on average over the rounds.

        The transfer on the busiest link overlaps the computation. Copying and mixing the model
        then add the time to process its bytes at 4 GB/s.
        """
        busiest = [max(map(max, traffic(each, self.ranks_per_machine))) for each in schedule]
        transfers = (self._seconds(models) + self.latency if models else 0 for models in busiest)
        overlapped = statistics.fmean(max(self.compute, transfer) for transfer in transfers)
        return overlapped + self.model_bytes / MIXING_BYTES_PER_SECOND

    def ring_allreduce(self, ranks: int) -> float:
        """Estimate the seconds of a step with a ring allreduce among `ranks` ranks.

        The gradients are sent in buckets of 25 MiB. All buckets but the last can overlap the
        backward pass, which is assumed to take two thirds of the computation time.
        """
        machines = math.ceil(ranks / self.ranks_per_machine)
        buckets = math.ceil(self.model_bytes / _BUCKET_BYTES)
        transfer = self._seconds(2 * (machines - 1) / machines) + 2 * (machines - 1) * self.latency
        overlapped = (1 - 1 / buckets) * min(transfer, _BACKWARD_FRACTION * self.compute)
        return self.compute + transfer - overlapped

    def _seconds(self, models: float) -> float:
        """Return the time to send this many copies of the model over a link, without latency."""
        return float(models * self.model_bytes * 8 * _PACKET_OVERHEAD / self.bandwidth)
