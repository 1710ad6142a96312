"""The `Backend` that sends tensors through the engine's transports.

A CUDA tensor is copied to the host and back.
"""

from bluefog_lite.backends.host.allreduce import (
    allreduce as allreduce,
    hierarchical_average as hierarchical_average,
)
from bluefog_lite.backends.host.averaging import average as average
from bluefog_lite.backends.host.collectives import (
    broadcast as broadcast,
    reduce_scatter as reduce_scatter,
)
from bluefog_lite.backends.host.gathering import (
    allgather as allgather,
    neighbor_allgather as neighbor_allgather,
    swap as swap,
)
from bluefog_lite.backends.host.snapshots import start_mix as start_mix
from bluefog_lite.backends.host.two_stage import two_stage_mean as two_stage_mean
