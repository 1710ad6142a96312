"""The public names of `bluefog_lite`. `x as x` tells type checkers that a name is exported."""

from bluefog_lite import topology as topology
from bluefog_lite.api.averaging import (
    hierarchical_neighbor_allreduce as hierarchical_neighbor_allreduce,
    hierarchical_neighbor_allreduce_nonblocking as hierarchical_neighbor_allreduce_nonblocking,
    neighbor_allreduce as neighbor_allreduce,
    neighbor_allreduce_ as neighbor_allreduce_,
    neighbor_allreduce_nonblocking as neighbor_allreduce_nonblocking,
    neighbor_allreduce_nonblocking_ as neighbor_allreduce_nonblocking_,
    pair_gossip as pair_gossip,
    pair_gossip_nonblocking as pair_gossip_nonblocking,
)
from bluefog_lite.api.broadcasting import (
    barrier as barrier,
    broadcast as broadcast,
    broadcast_ as broadcast_,
    broadcast_nonblocking as broadcast_nonblocking,
    broadcast_nonblocking_ as broadcast_nonblocking_,
)
from bluefog_lite.api.calls import (
    poll as poll,
    synchronize as synchronize,
    wait as wait,
    win_poll as win_poll,
    win_wait as win_wait,
)
from bluefog_lite.api.compatibility import (
    get_skip_negotiate_stage as get_skip_negotiate_stage,
    mpi_threads_supported as mpi_threads_supported,
    resume as resume,
    set_skip_negotiate_stage as set_skip_negotiate_stage,
    suspend as suspend,
    unified_mpi_window_model_supported as unified_mpi_window_model_supported,
)
from bluefog_lite.api.diagnostics import (
    report as report,
    stats as stats,
    timeline_context as timeline_context,
    timeline_end_activity as timeline_end_activity,
    timeline_start_activity as timeline_start_activity,
)
from bluefog_lite.api.gathering import (
    InferDestinationFromSourceRanks as InferDestinationFromSourceRanks,
    InferSourceFromDestinationRanks as InferSourceFromDestinationRanks,
    allgather as allgather,
    allgather_nonblocking as allgather_nonblocking,
    neighbor_allgather as neighbor_allgather,
    neighbor_allgather_nonblocking as neighbor_allgather_nonblocking,
)
from bluefog_lite.api.groups import (
    is_homogeneous as is_homogeneous,
    live_ranks as live_ranks,
    local_rank as local_rank,
    local_size as local_size,
    machine_rank as machine_rank,
    machine_size as machine_size,
    new_group as new_group,
    on_ranks_joined as on_ranks_joined,
    on_ranks_lost as on_ranks_lost,
    rank as rank,
    size as size,
)
from bluefog_lite.api.lifecycle import (
    device as device,
    init as init,
    is_elastic as is_elastic,
    is_initialized as is_initialized,
    joined_late as joined_late,
    nccl_built as nccl_built,
    seed as seed,
    shutdown as shutdown,
)
from bluefog_lite.api.links import measure_links as measure_links
from bluefog_lite.api.parameters import (
    allreduce_parameters as allreduce_parameters,
    broadcast_optimizer_state as broadcast_optimizer_state,
    broadcast_parameters as broadcast_parameters,
)
from bluefog_lite.api.reductions import (
    allreduce as allreduce,
    allreduce_ as allreduce_,
    allreduce_nonblocking as allreduce_nonblocking,
    allreduce_nonblocking_ as allreduce_nonblocking_,
    allreduce_replicas_ as allreduce_replicas_,
    reduce_scatter as reduce_scatter,
    reduce_scatter_nonblocking as reduce_scatter_nonblocking,
)
from bluefog_lite.api.topologies import (
    in_neighbor_machine_ranks as in_neighbor_machine_ranks,
    in_neighbor_ranks as in_neighbor_ranks,
    is_machine_topo_weighted as is_machine_topo_weighted,
    is_topo_weighted as is_topo_weighted,
    load_machine_topology as load_machine_topology,
    load_schedule as load_schedule,
    load_topology as load_topology,
    out_neighbor_machine_ranks as out_neighbor_machine_ranks,
    out_neighbor_ranks as out_neighbor_ranks,
    set_machine_topology as set_machine_topology,
    set_topology as set_topology,
)
from bluefog_lite.api.window_transfers import (
    neighbor_win_accumulate as neighbor_win_accumulate,
    neighbor_win_accumulate_nonblocking as neighbor_win_accumulate_nonblocking,
    neighbor_win_get as neighbor_win_get,
    neighbor_win_get_nonblocking as neighbor_win_get_nonblocking,
    neighbor_win_put as neighbor_win_put,
    neighbor_win_put_nonblocking as neighbor_win_put_nonblocking,
    win_accumulate as win_accumulate,
    win_accumulate_nonblocking as win_accumulate_nonblocking,
    win_get as win_get,
    win_get_nonblocking as win_get_nonblocking,
    win_put as win_put,
    win_put_nonblocking as win_put_nonblocking,
    win_update as win_update,
    win_update_then_collect as win_update_then_collect,
)
from bluefog_lite.api.windows import (
    get_current_created_window_names as get_current_created_window_names,
    get_win_version as get_win_version,
    turn_off_win_ops_with_associated_p as turn_off_win_ops_with_associated_p,
    turn_on_win_ops_with_associated_p as turn_on_win_ops_with_associated_p,
    win_associated_p as win_associated_p,
    win_create as win_create,
    win_free as win_free,
    win_lock as win_lock,
    win_mutex as win_mutex,
)
from bluefog_lite.bluefog.optimizers import (
    CommunicationType as CommunicationType,
    DistributedAdaptThenCombineOptimizer as DistributedAdaptThenCombineOptimizer,
    DistributedAdaptWithCombineOptimizer as DistributedAdaptWithCombineOptimizer,
    DistributedAllreduceOptimizer as DistributedAllreduceOptimizer,
    DistributedGradientAllreduceOptimizer as DistributedGradientAllreduceOptimizer,
    DistributedHierarchicalNeighborAllreduceOptimizer as DistributedHierarchicalNeighborAllreduceOptimizer,  # noqa: E501
    DistributedNeighborAllreduceOptimizer as DistributedNeighborAllreduceOptimizer,
    DistributedPullGetOptimizer as DistributedPullGetOptimizer,
    DistributedPushSumOptimizer as DistributedPushSumOptimizer,
    DistributedWinPutOptimizer as DistributedWinPutOptimizer,
)
from bluefog_lite.checkpoint.loading import load_checkpoint as load_checkpoint
from bluefog_lite.checkpoint.manager import CheckpointManager as CheckpointManager
from bluefog_lite.checkpoint.saving import save_checkpoint as save_checkpoint
from bluefog_lite.elastic.admission import register_state as register_state
from bluefog_lite.elastic.sampler import ElasticSampler as ElasticSampler
from bluefog_lite.elastic.stopping import (
    leave as leave,
    preempted as preempted,
    request_stop as request_stop,
    stop_requested as stop_requested,
)
from bluefog_lite.engine.handle import Handle as Handle
from bluefog_lite.errors import (
    BluefogError as BluefogError,
    JoinError as JoinError,
    MismatchError as MismatchError,
    PeerLostError as PeerLostError,
    StallError as StallError,
)
from bluefog_lite.group.group import Group as Group
from bluefog_lite.notebook import launch as launch
from bluefog_lite.optim.accum_adam import AccumAdamW as AccumAdamW
from bluefog_lite.optim.averaging import (
    averaged as averaged,
    averaged_state_dict as averaged_state_dict,
    consensus_distance as consensus_distance,
)
from bluefog_lite.optim.gossip.compressors import (
    Compressor as Compressor,
    Int8 as Int8,
    Sign as Sign,
    TopK as TopK,
)
from bluefog_lite.optim.rules import UpdateRule as UpdateRule
from bluefog_lite.optim.rules.corrected import (
    ExactDiffusion as ExactDiffusion,
    GradientTracking as GradientTracking,
    PushDIGing as PushDIGing,
    PushSum as PushSum,
)
from bluefog_lite.optim.rules.momentum import (
    DecentLaM as DecentLaM,
    QuasiGlobalMomentum as QuasiGlobalMomentum,
)
from bluefog_lite.optim.rules.step import Step as Step
from bluefog_lite.optimizer import DistributedOptimizer as DistributedOptimizer
from bluefog_lite.replica.chain import Chain as Chain
from bluefog_lite.simulation.faults import Fault as Fault
from bluefog_lite.simulation.simulator import simulate as simulate
from bluefog_lite.topology import (
    ExponentialGraph as ExponentialGraph,
    ExponentialTwoGraph as ExponentialTwoGraph,
    FullyConnectedGraph as FullyConnectedGraph,
    GetDynamicOnePeerSendRecvRanks as GetDynamicOnePeerSendRecvRanks,
    GetExp2DynamicSendRecvMachineRanks as GetExp2DynamicSendRecvMachineRanks,
    GetInnerOuterExpo2DynamicSendRecvRanks as GetInnerOuterExpo2DynamicSendRecvRanks,
    GetInnerOuterRingDynamicSendRecvRanks as GetInnerOuterRingDynamicSendRecvRanks,
    GetRecvWeights as GetRecvWeights,
    GetSendWeights as GetSendWeights,
    IsRegularGraph as IsRegularGraph,
    IsTopologyEquivalent as IsTopologyEquivalent,
    MeshGrid2DGraph as MeshGrid2DGraph,
    RingGraph as RingGraph,
    Schedule as Schedule,
    StarGraph as StarGraph,
    SymmetricExponentialGraph as SymmetricExponentialGraph,
)
