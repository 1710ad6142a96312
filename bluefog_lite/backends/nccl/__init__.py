"""The `Backend` that sends CUDA tensors with NCCL.

NCCL checks nothing, and hangs if the ranks make different calls. So the ranks compare each call
on the host before its transfer, and confirm the transfer afterwards. Start at `queue.py`.
"""

from bluefog_lite.backends.nccl.collectives import (
    allgather as allgather,
    allreduce as allreduce,
    broadcast as broadcast,
    reduce_scatter as reduce_scatter,
    two_stage_mean as two_stage_mean,
)
from bluefog_lite.backends.nccl.neighbors import (
    average as average,
    hierarchical_average as hierarchical_average,
    neighbor_allgather as neighbor_allgather,
    start_mix as start_mix,
    swap as swap,
)
