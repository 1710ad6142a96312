"""The `Backend` that sends tensors through the engine's transports.

A CUDA tensor is copied to the host and back.
"""

from bluefog_lite.backends.host.allreduce import allreduce, hierarchical_average
from bluefog_lite.backends.host.averaging import average
from bluefog_lite.backends.host.collectives import broadcast, reduce_scatter
from bluefog_lite.backends.host.gathering import allgather, neighbor_allgather
from bluefog_lite.backends.host.snapshots import start_mix

__all__ = [
    "allgather",
    "allreduce",
    "average",
    "broadcast",
    "hierarchical_average",
    "neighbor_allgather",
    "reduce_scatter",
    "start_mix",
]
