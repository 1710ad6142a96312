"""The `Backend` that sends CUDA tensors with NCCL.

NCCL checks nothing, and hangs if the ranks make different calls. So each operation has two parts:
an *agreement*, which is a small task on the host that compares the calls, and a *launch*, which
queues the transfers on the GPU once the agreement has succeeded.
"""

from bluefog_lite.backends.nccl.collectives import (
    allgather as allgather,
    allreduce as allreduce,
    broadcast as broadcast,
    reduce_scatter as reduce_scatter,
)
from bluefog_lite.backends.nccl.neighbors import (
    average as average,
    hierarchical_average as hierarchical_average,
    neighbor_allgather as neighbor_allgather,
    start_mix as start_mix,
    swap as swap,
)
