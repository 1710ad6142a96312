"""Opens the links between GPUs that an optimizer will use, before training takes the memory.

NCCL connects two ranks only at their first message, and allocates its buffers then.
"""

import torch

from bluefog_lite.api.calls import begin
from bluefog_lite.backends.buckets import cuda_device_of
from bluefog_lite.backends.operand import Operand
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import Topology
from bluefog_lite.group.view import View
from bluefog_lite.optim.plan import Plan
from bluefog_lite.runtime.state import current


def open_links(
    group: Group, plan: Plan, topology: Topology, parameters: list[torch.Tensor]
) -> None:
    """Send one byte over each link of any round. All ranks call this."""
    device = cuda_device_of(parameters)
    if device is None or group.is_alone or plan.deadline or current().gpus.first_obstacle:
        return
    byte = torch.zeros(1, dtype=torch.uint8, device=device)
    backend, call = begin(group, byte, "links", blocking=True)
    with call:
        sources, destinations = _peers(group, call.view, plan, topology)
        operand = Operand(call.engine, byte)
        handle = backend.neighbor_allgather(call, operand, sources, destinations, True, True)
    handle.wait()


def _peers(group: Group, view: View, plan: Plan, topology: Topology) -> tuple[list[int], list[int]]:
    """Return the job ranks that this rank will receive from, and those that it will send to."""
    rank = group.engine.rank
    node, nodes, rank_of = group.rank, view.ranks, dict(enumerate(group.ranks))
    mates = [each for each in view.local if each != rank and plan.hierarchical]
    if plan.hierarchical:  # The ranks with the same index on their machines exchange one slice.
        node, nodes, index = view.machine, view.machine_numbers, view.local.index(rank)
        if index >= min(map(len, view.machines)):
            nodes = (node,)
        owners = zip(view.machine_numbers, view.machines, strict=True)
        rank_of = {machine: ranks[index] for machine, ranks in owners if machine in nodes}
    if plan.rule.averages_gradients:  # Exact means need only NCCL's collectives.
        peers = mates + [rank_of[each] for each in nodes if each != node]
        return (peers, peers) if plan.gradient_bits else ([], [])
    live = topology.over(nodes)
    return [rank_of[x] for x in live.sources(node)], [rank_of[x] for x in live.destinations(node)]
