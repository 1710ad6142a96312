"""The public names of `bluefog_lite`."""

from bluefog_lite import topology
from bluefog_lite.engine.handle import Handle
from bluefog_lite.errors import BluefogError, MismatchError, PeerLostError, StallError
from bluefog_lite.ops.allgather import allgather, allgather_nonblocking
from bluefog_lite.ops.allreduce import (
    allreduce,
    allreduce_,
    allreduce_nonblocking,
    allreduce_nonblocking_,
)
from bluefog_lite.ops.broadcast import (
    broadcast,
    broadcast_,
    broadcast_nonblocking,
    broadcast_nonblocking_,
)
from bluefog_lite.ops.handles import poll, synchronize, wait
from bluefog_lite.ops.hierarchical import (
    hierarchical_neighbor_allreduce,
    hierarchical_neighbor_allreduce_nonblocking,
)
from bluefog_lite.ops.infer import InferDestinationFromSourceRanks, InferSourceFromDestinationRanks
from bluefog_lite.ops.neighbor_allgather import neighbor_allgather, neighbor_allgather_nonblocking
from bluefog_lite.ops.neighbor_allreduce import (
    neighbor_allreduce,
    neighbor_allreduce_,
    neighbor_allreduce_nonblocking,
    neighbor_allreduce_nonblocking_,
)
from bluefog_lite.ops.pair_gossip import pair_gossip, pair_gossip_nonblocking
from bluefog_lite.ops.parameters import (
    allreduce_parameters,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from bluefog_lite.ops.reduce_scatter import reduce_scatter, reduce_scatter_nonblocking
from bluefog_lite.ops.replicas import allreduce_replicas_
from bluefog_lite.optim.bluefog import (
    CommunicationType,
    DistributedAdaptThenCombineOptimizer,
    DistributedAdaptWithCombineOptimizer,
    DistributedAllreduceOptimizer,
    DistributedGradientAllreduceOptimizer,
    DistributedHierarchicalNeighborAllreduceOptimizer,
    DistributedNeighborAllreduceOptimizer,
)
from bluefog_lite.optim.checkpoints import load_checkpoint, save_checkpoint
from bluefog_lite.optim.distributed import DistributedOptimizer
from bluefog_lite.optim.models import averaged, consensus_distance
from bluefog_lite.optim.rules.base import Step, UpdateRule
from bluefog_lite.runtime.barrier import barrier
from bluefog_lite.runtime.lifecycle import init, is_initialized, shutdown
from bluefog_lite.runtime.neighbors import (
    in_neighbor_machine_ranks,
    in_neighbor_ranks,
    is_machine_topo_weighted,
    is_topo_weighted,
    load_machine_topology,
    load_schedule,
    load_topology,
    out_neighbor_machine_ranks,
    out_neighbor_ranks,
    set_machine_topology,
    set_topology,
)
from bluefog_lite.runtime.ranks import (
    device,
    get_skip_negotiate_stage,
    is_homogeneous,
    local_rank,
    local_size,
    machine_rank,
    machine_size,
    mpi_threads_supported,
    nccl_built,
    rank,
    resume,
    seed,
    set_skip_negotiate_stage,
    size,
    suspend,
    unified_mpi_window_model_supported,
)
from bluefog_lite.runtime.simulation import simulate
from bluefog_lite.runtime.stats import stats
from bluefog_lite.topology import (
    ExponentialGraph,
    ExponentialTwoGraph,
    FullyConnectedGraph,
    GetDynamicOnePeerSendRecvRanks,
    GetExp2DynamicSendRecvMachineRanks,
    GetInnerOuterExpo2DynamicSendRecvRanks,
    GetInnerOuterRingDynamicSendRecvRanks,
    GetRecvWeights,
    GetSendWeights,
    IsRegularGraph,
    IsTopologyEquivalent,
    MeshGrid2DGraph,
    RingGraph,
    Schedule,
    StarGraph,
    SymmetricExponentialGraph,
)

__all__ = [
    "BluefogError",
    "CommunicationType",
    "DistributedAdaptThenCombineOptimizer",
    "DistributedAdaptWithCombineOptimizer",
    "DistributedAllreduceOptimizer",
    "DistributedGradientAllreduceOptimizer",
    "DistributedHierarchicalNeighborAllreduceOptimizer",
    "DistributedNeighborAllreduceOptimizer",
    "DistributedOptimizer",
    "ExponentialGraph",
    "ExponentialTwoGraph",
    "FullyConnectedGraph",
    "GetDynamicOnePeerSendRecvRanks",
    "GetExp2DynamicSendRecvMachineRanks",
    "GetInnerOuterExpo2DynamicSendRecvRanks",
    "GetInnerOuterRingDynamicSendRecvRanks",
    "GetRecvWeights",
    "GetSendWeights",
    "Handle",
    "InferDestinationFromSourceRanks",
    "InferSourceFromDestinationRanks",
    "IsRegularGraph",
    "IsTopologyEquivalent",
    "MeshGrid2DGraph",
    "MismatchError",
    "PeerLostError",
    "RingGraph",
    "Schedule",
    "StallError",
    "StarGraph",
    "Step",
    "SymmetricExponentialGraph",
    "UpdateRule",
    "allgather",
    "allgather_nonblocking",
    "allreduce",
    "allreduce_",
    "allreduce_nonblocking",
    "allreduce_nonblocking_",
    "allreduce_parameters",
    "allreduce_replicas_",
    "averaged",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_nonblocking",
    "broadcast_nonblocking_",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "consensus_distance",
    "device",
    "get_skip_negotiate_stage",
    "hierarchical_neighbor_allreduce",
    "hierarchical_neighbor_allreduce_nonblocking",
    "in_neighbor_machine_ranks",
    "in_neighbor_ranks",
    "init",
    "is_homogeneous",
    "is_initialized",
    "is_machine_topo_weighted",
    "is_topo_weighted",
    "load_checkpoint",
    "load_machine_topology",
    "load_schedule",
    "load_topology",
    "local_rank",
    "local_size",
    "machine_rank",
    "machine_size",
    "mpi_threads_supported",
    "nccl_built",
    "neighbor_allgather",
    "neighbor_allgather_nonblocking",
    "neighbor_allreduce",
    "neighbor_allreduce_",
    "neighbor_allreduce_nonblocking",
    "neighbor_allreduce_nonblocking_",
    "out_neighbor_machine_ranks",
    "out_neighbor_ranks",
    "pair_gossip",
    "pair_gossip_nonblocking",
    "poll",
    "rank",
    "reduce_scatter",
    "reduce_scatter_nonblocking",
    "resume",
    "save_checkpoint",
    "seed",
    "set_machine_topology",
    "set_skip_negotiate_stage",
    "set_topology",
    "shutdown",
    "simulate",
    "size",
    "stats",
    "suspend",
    "synchronize",
    "topology",
    "unified_mpi_window_model_supported",
    "wait",
]
