"""Every name of Bluefog's API, under Bluefog's module names, with its parameters in their order."""

import importlib
import inspect

import pytest
import torch

import bluefog_lite as bf

GRAPH_FUNCTIONS = """
ExponentialTwoGraph(size) ExponentialGraph(size,base) SymmetricExponentialGraph(size,base)
RingGraph(size,connect_style) MeshGrid2DGraph(size,shape) StarGraph(size,center_rank)
FullyConnectedGraph(size) GetRecvWeights(topo,rank) GetSendWeights(topo,rank)
IsTopologyEquivalent(topo1,topo2) IsRegularGraph(topo)
InferSourceFromDestinationRanks(dst_ranks,construct_adjacency_matrix)
InferDestinationFromSourceRanks(src_ranks,construct_adjacency_matrix)
GetDynamicOnePeerSendRecvRanks(topo,self_rank)
GetExp2DynamicSendRecvMachineRanks(world_size,local_size,self_rank,local_rank)
GetInnerOuterRingDynamicSendRecvRanks(world_size,local_size,self_rank)
GetInnerOuterExpo2DynamicSendRecvRanks(world_size,local_size,self_rank)
"""
WITH_TWINS = """
allreduce(tensor,average,is_hierarchical_local,name) broadcast(tensor,root_rank,name)
allgather(tensor,name) neighbor_allreduce(tensor) neighbor_allgather(tensor)
hierarchical_neighbor_allreduce(tensor) pair_gossip(tensor,target_rank,self_weight,pair_weight,name)
win_put(tensor,name,self_weight,dst_weights,require_mutex) win_get(name,src_weights,require_mutex)
win_accumulate(tensor,name,self_weight,dst_weights,require_mutex) neighbor_win_put()
neighbor_win_get() neighbor_win_accumulate()
"""
THE_REST = """
init(topology_fn,is_weighted) shutdown() size() rank() local_size() local_rank() machine_size()
machine_rank() is_homogeneous() set_topology(topology,is_weighted) load_topology()
is_topo_weighted() in_neighbor_ranks() out_neighbor_ranks() load_machine_topology()
set_machine_topology(topology,is_weighted) is_machine_topo_weighted() in_neighbor_machine_ranks()
out_neighbor_machine_ranks() nccl_built() mpi_threads_supported() suspend() resume()
unified_mpi_window_model_supported() set_skip_negotiate_stage(value) get_skip_negotiate_stage()
allreduce_() allreduce_nonblocking_() broadcast_() broadcast_nonblocking_() poll(handle)
wait(handle) synchronize(handle) barrier() broadcast_parameters(params,root_rank)
allreduce_parameters(params) broadcast_optimizer_state(optimizer,root_rank)
win_create(tensor,name,zero_init) win_free(name) get_current_created_window_names()
win_update(name,self_weight,neighbor_weights,reset,clone,require_mutex) get_win_version(name)
win_update_then_collect(name,require_mutex) win_mutex(name,for_self,ranks) win_lock(name)
turn_on_win_ops_with_associated_p() turn_off_win_ops_with_associated_p() win_associated_p(name)
win_poll(handle) win_wait(handle) CommunicationType()
DistributedAdaptWithCombineOptimizer(optimizer,model,communication_type,num_steps_per_communication)
DistributedAdaptThenCombineOptimizer(optimizer,model,communication_type,num_steps_per_communication)
DistributedNeighborAllreduceOptimizer(optimizer,model,num_steps_per_communication)
DistributedAllreduceOptimizer(optimizer,model,num_steps_per_communication)
DistributedHierarchicalNeighborAllreduceOptimizer(optimizer,model,num_steps_per_communication)
DistributedGradientAllreduceOptimizer(optimizer,model,num_steps_per_communication)
DistributedWinPutOptimizer(optimizer,model,num_steps_per_communication,window_prefix)
DistributedPullGetOptimizer(optimizer,model,num_steps_per_communication)
DistributedPushSumOptimizer(optimizer,model,num_steps_per_communication)
timeline_start_activity(tensor_name,activity_name) timeline_end_activity(tensor_name)
timeline_context(tensor_name,activity_name)
"""
EVERYTHING = GRAPH_FUNCTIONS + WITH_TWINS + WITH_TWINS.replace("(", "_nonblocking(") + THE_REST
MODULES = dict.fromkeys(["", ".mpi_ops", ".optimizers", ".utility", ".topology_util"], EVERYTHING)


@pytest.mark.parametrize(
    ("module", "calls"),
    [
        *((f"torch{name}", calls) for name, calls in MODULES.items()),
        ("common.topology_util", GRAPH_FUNCTIONS),
    ],
)
def test_no_name_is_missing(module, calls):
    aliases = importlib.import_module(f"bluefog.{module}")
    for call in calls.split():
        name, _, text = call.removesuffix(")").partition("(")
        parameters = text.split(",") if text else []
        assert getattr(aliases, name) is getattr(bf, name)
        assert (
            list(inspect.signature(getattr(aliases, name)).parameters)[: len(parameters)]
            == parameters
        )


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (bf.DistributedAdaptThenCombineOptimizer, [0.25, 0.25]),
        (bf.DistributedGradientAllreduceOptimizer, [-0.25, 0.75]),
        (bf.DistributedNeighborAllreduceOptimizer, [0.5, 0.0]),
        (bf.DistributedAllreduceOptimizer, [1.5, 1.0, 0.5, 0.0]),
        (bf.DistributedHierarchicalNeighborAllreduceOptimizer, [1.5, 1.0, 0.5, 0.0]),
        (bf.DistributedWinPutOptimizer, [0.5, 0.0]),
        (bf.DistributedPullGetOptimizer, [0.5, 0.0]),
    ],
)
def test_one_step_of_each_optimizer(wrap, expected):
    """Each rank starts at x = rank, and its gradient is x."""

    def main():
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(model.weight, bf.rank())
        optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.5), model)
        optimizer.force_barrier = True  # The windows' result then does not depend on timing.
        (model(torch.ones(1)) ** 2 / 2).backward()
        optimizer.step()
        return model.weight.item()

    assert bf.simulate(main, len(expected), ranks_per_machine=2) == expected
