"""Chooses the mixing matrix W of each round, and checks that it has what the plan needs."""

import torch

from bluefog_lite.api.automatic import automatic_topology
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import Topology, TopologyLike
from bluefog_lite.optim.gossip.round import MixingMatrix
from bluefog_lite.optim.plan import Plan
from bluefog_lite.replica.sharding import is_sharded
from bluefog_lite.topology import Schedule, weighted
from bluefog_lite.topology.analysis import is_doubly_stochastic, is_symmetric


class MatrixChooser:
    """Chooses the mixing matrix of each round, from the plan and the topology in force.

    That is the optimizer's `topology` argument, or else the one that the script has set for the
    group, or else the plan's default.
    """

    def __init__(
        self, group: Group, plan: Plan, optimizer: torch.optim.Optimizer, topology: TopologyLike
    ) -> None:
        self._group, self._plan, self._optimizer = group, plan, optimizer
        self._is_given = topology is not None
        own = plan.default_topology if topology is None else topology
        self._own = group.make_topology(own, False, plan.hierarchical)
        self._last: tuple[Topology, Topology] | None = None  # The topology, and its adapted form.

    def matrix(self, round: int) -> MixingMatrix:
        """Return W for a round. `MixingMatrix(None)` stands for the exact mean."""
        plan, topology = self._plan, self.topology()
        if plan.outer_optimizer and topology.is_full and plan.codec.is_exact and not plan.deadline:
            return MixingMatrix(None)  # The full graph between unequal machines would not give it.
        if plan.global_average_every and (round + 1) % plan.global_average_every == 0:
            return MixingMatrix(None)
        return MixingMatrix(topology, plan.hierarchical)

    def topology(self) -> Topology:
        """Return the topology to use now, adapted to the plan. It follows `set_topology`."""
        group, plan = self._group, self._plan
        if self._last is not None and plan.needs == "fixed and symmetric":
            return self._last[1]  # The state is valid only for that W.
        given = group.machine_topology if plan.hierarchical else group.topology
        if self._is_given or not given.is_chosen:
            given = self._own
        if self._last is None or self._last[0] is not given:
            schedule = _adapted(given.schedule, plan)
            plan.rule.check_topology(schedule, self._optimizer)
            is_same = schedule is given.schedule
            adapted = given if is_same else group.make_topology(schedule, True, plan.hierarchical)
            self._last = given, adapted
        return self._last[1]


def measured_topology(
    group: Group, everyone: Group, optimizer: torch.optim.Optimizer, plan: Plan
) -> str | Schedule:
    """Return what the topology "auto" stands for, given the bytes that an optimizer sends."""
    if plan.needs == "full":
        return "full"
    shared = (each for each in optimizer.param_groups if each.get("gossip", True))
    parameters = [x for each in shared for x in each["params"] if x.requires_grad]
    # A sharded parameter has the size of the whole, so all ranks arrive at the same figure.
    shards = everyone.size // group.size if any(map(is_sharded, parameters)) else 1
    return automatic_topology(
        group,
        f"optimizer {group.optimizers_made + 1}",
        max(plan.codec.bytes_for(parameters) / shards, 1),
        of_machines=plan.hierarchical,
        fixed=plan.needs == "fixed and symmetric",
        everyone=everyone,
    )


def _adapted(schedule: Schedule, plan: Plan) -> Schedule:
    """Return the schedule with the weights that the plan needs, or raise if it cannot serve."""
    if plan.needs == "column stochastic":
        if not schedule.is_connected():
            raise ValueError(
                f'{plan.demander} needs a strongly connected graph, such as "directed_ring"'
            )
        has_loops = all(each.weights(rank)[0] > 0 for each in schedule for rank in range(each.size))
        is_ready = schedule.keeps_mean() and has_loops
        return schedule if is_ready else weighted(schedule, "column_stochastic")
    if plan.needs == "full":
        size = schedule.size
        if all(len(each.destinations(i)) == size - 1 for each in schedule for i in range(size)):
            return schedule
        raise ValueError(
            f'{plan.demander} needs topology="full", not {schedule.name or "this topology"}, '
            "because all ranks must follow the same directions. The bytes that a rank sends do "
            "not grow with the number of ranks."
        )
    fault = None
    if plan.needs != "any" and not is_doubly_stochastic(schedule):
        fault = "has weights that do not sum to 1 both ways"
    elif plan.needs == "fixed and symmetric" and len(schedule) > 1:
        fault = "changes from round to round"
    elif plan.needs.endswith("symmetric") and not is_symmetric(schedule):
        fault = "is directed"
    if fault is not None:
        name = schedule.name or "this topology"
        is_the_rules = (
            plan.needs == plan.rule.needs and not plan.is_buffered and plan.codec.is_exact
        )
        other = ' algorithm="push_diging" takes any connected graph.' if is_the_rules else ""
        raise ValueError(
            f"{plan.demander} needs a {plan.needs} W, but {name} {fault}. Use "
            f'topology="{plan.default_topology}", or bf.topology.weighted(graph) for an undirected '
            f"graph of your own.{other}"
        )
    return schedule
