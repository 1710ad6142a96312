"""`bf.DistributedOptimizer`."""

import torch

from bluefog_lite.ops.parameters import broadcast_parameters
from bluefog_lite.optim.agreement import describe, require_alike
from bluefog_lite.optim.mailboxes import PushSum
from bluefog_lite.optim.models import Models, shared_tensors
from bluefog_lite.optim.routes import Neighbors, Route, everyone
from bluefog_lite.optim.rules.adapt_then_combine import AdaptThenCombine
from bluefog_lite.optim.rules.adapt_with_combine import AdaptWithCombine
from bluefog_lite.optim.rules.async_push_sum import AsyncPushSum
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.rules.gradient_allreduce import GradientAllreduce
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime.topologies import Topology, TopologyLike
from bluefog_lite.topology.families import whole_number

RULES: dict[str, type[UpdateRule]] = {
    "awc": AdaptWithCombine,
    "atc": AdaptThenCombine,
    "gradient_allreduce": GradientAllreduce,
    "async_push_sum": AsyncPushSum,
}


class DistributedOptimizer(Wrapper):
    """Makes any torch optimizer decentralized. All ranks make it, and then train as before.

    A parameter group with `"gossip": False` stays local.

    Args:
        optimizer: The optimizer to use. It is kept as `.optimizer`, and never rebuilt.
        model: The module, or a list of modules, whose forward pass starts the exchange.
        algorithm: "awc", "atc", "gradient_allreduce", "async_push_sum", or an `UpdateRule`.
        topology: Anything that `set_topology` takes. By default the one given to `init` or
            `set_topology`, and if there is none "base2"; for "async_push_sum", "exponential".
        hierarchical: Average within each machine, and use the topology between machines.
        local_steps: Communicate only in every so-manyth call of `step`.
        global_average_every: Every so-manyth communication is the exact mean over all ranks.
        broadcast: Start all ranks from rank 0's parameters and buffers.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: Models,
        *,
        algorithm: str | UpdateRule = "awc",
        topology: TopologyLike = None,
        hierarchical: bool = False,
        local_steps: int = 1,
        global_average_every: int | None = None,
        broadcast: bool = True,
    ) -> None:
        rule = _rule(algorithm)
        period = global_average_every
        period = None if period is None else whole_number("global_average_every", period, 1)
        local_steps = whole_number("local_steps", local_steps, 1)
        is_plain = topology is None and not hierarchical and local_steps == 1 and period is None
        if rule.averages_gradients and not is_plain:
            raise ValueError(
                "gradient allreduce is over all ranks in every step, so it takes no topology, "
                "hierarchical, local_steps or global_average_every. For local SGD, use "
                'algorithm="atc" with topology="full".'
            )
        is_async = isinstance(rule, AsyncPushSum)
        if is_async and (hierarchical or period):
            raise ValueError(
                "async_push_sum never waits for other ranks, so it takes no hierarchical or "
                'global_average_every. Those work with algorithm="awc".'
            )
        super().__init__(optimizer, model, rule)
        context = self._context
        self._local_steps, self._global_period = local_steps, period
        self._is_hierarchical, self._is_given = bool(hierarchical), topology is not None
        nodes = (
            (len(context.machines.members), "machines") if hierarchical else (context.size, "ranks")
        )
        self._topology = Topology("base2" if topology is None else topology, False, *nodes)
        if is_async and topology is None:
            self._topology = context.topology

        tensors = shared_tensors(self._modules, context, extra=self._parameters())
        gossips = {id(parameter) for parameter in self._parameters()}
        facts = [
            f"the algorithm {type(rule).__name__}",
            self._topology.summary(),
            f"hierarchical={bool(hierarchical)}, {local_steps=}, global_average_every={period}",
            f"broadcast={bool(broadcast)}",
            *(describe(name, t) + ", trained" * (id(t) in gossips) for name, t in tensors.items()),
        ]
        require_alike("DistributedOptimizer", context.rank, facts)
        if context.rank == 0 and self._is_given and not is_async:  # it makes its own weights
            self._topology.warn_of_flaws(stacklevel=3)
        if broadcast:
            broadcast_parameters(tensors, root_rank=0)
        if is_async:
            self._mailboxes = PushSum(context, self._topology, self._buckets(self._parameters()))

    def _is_due(self, pass_is_coming: bool = False) -> bool:
        return (self._counters["steps"] + 1) % self._local_steps == 0

    def _route(self) -> Route:
        if isinstance(self._mailboxes, PushSum):
            return self._mailboxes
        round, context = self._counters["rounds"], self._context
        if self._global_period and (round + 1) % self._global_period == 0:
            return everyone
        in_force = context.machine_topology if self._is_hierarchical else context.topology
        if self._is_given or in_force is None or not in_force.is_chosen:
            in_force = self._topology
        return Neighbors(in_force, round, self._is_hierarchical)


def _rule(algorithm: str | UpdateRule) -> UpdateRule:
    if isinstance(algorithm, UpdateRule):
        return algorithm
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or an instance of UpdateRule, not {algorithm!r}")
    if algorithm not in RULES:
        raise ValueError(f"algorithm must be one of {', '.join(RULES)}, not {algorithm!r}")
    return RULES[algorithm]()
