"""Chooses the mixing matrix W of each round, and checks that it suits the update rule."""

import torch

from bluefog_lite.api.automatic import automatic_topology
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import Topology, TopologyLike
from bluefog_lite.optim.gossip_round import Codec, MixingMatrix
from bluefog_lite.optim.options import is_plain
from bluefog_lite.optim.replicas import is_sharded
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.topology import Schedule, weighted
from bluefog_lite.topology.analysis import is_doubly_stochastic, is_symmetric


class MatrixChooser:
    """Chooses the mixing matrix of each round, from the options and the topology in force.

    The topology in force is the optimizer's `topology` argument, or else the one that the script
    has set for the group, or else the rule's default. `title` names the rule in error messages.
    `MixingMatrix(None)` stands for the exact mean over all ranks.
    """

    takes_mean_if_full = False

    def __init__(
        self,
        group: Group,
        rule: UpdateRule,
        title: str,
        optimizer: torch.optim.Optimizer,
        topology: TopologyLike,
        hierarchical: bool,
        global_period: int | None,
    ) -> None:
        self._group = group
        self._rule, self._title, self._optimizer = rule, title, optimizer
        self._is_hierarchical, self._global_period = hierarchical, global_period
        self._is_given = topology is not None
        own = rule.default_topology if topology is None else topology
        self._own = group.make_topology(own, False, hierarchical)
        self._last: tuple[Topology, Topology] | None = None  # The topology, and its adapted form.

    def matrix(self, round: int) -> MixingMatrix:
        """Return W for a round."""
        topology = self.topology()
        if self.takes_mean_if_full and topology.is_full:
            # Take the exact mean, which the full graph between unequal machines would not give.
            return MixingMatrix(None)
        if self._global_period and (round + 1) % self._global_period == 0:
            return MixingMatrix(None)
        return MixingMatrix(topology, self._is_hierarchical)

    def topology(self) -> Topology:
        """Return the topology to use now, adapted to the rule. It follows `set_topology`."""
        if self._last is not None and self._rule.needs == "fixed and symmetric":
            return self._last[1]  # The rule's state is valid only for that W.
        group, is_hierarchical = self._group, self._is_hierarchical
        given = group.machine_topology if is_hierarchical else group.topology
        if self._is_given or not given.is_chosen:
            given = self._own
        if self._last is None or self._last[0] is not given:
            schedule = _adapted(given.schedule, self._rule, self._title)
            self._rule.check_topology(schedule, self._optimizer)
            is_same = schedule is given.schedule
            adapted = given if is_same else group.make_topology(schedule, True, is_hierarchical)
            self._last = given, adapted
        return self._last[1]


def measured_topology(
    group: Group,
    everyone: Group,
    optimizer: torch.optim.Optimizer,
    rule: UpdateRule,
    codec: Codec,
    hierarchical: bool,
) -> str | Schedule:
    """Return what the topology "auto" stands for, given the bytes that an optimizer sends."""
    shared = (each for each in optimizer.param_groups if each.get("gossip", True))
    parameters = [x for each in shared for x in each["params"]]
    # A sharded parameter has the size of the whole, so all ranks arrive at the same figure.
    shards = everyone.size // group.size if any(map(is_sharded, parameters)) else 1
    bits = sum(x.numel() * (codec.bits or 8 * x.element_size()) for x in parameters)
    return automatic_topology(
        group,
        f"optimizer {group.optimizers_made + 1}",
        max(bits / 8 / shards, 1),
        of_machines=hierarchical,
        fixed=rule.needs == "fixed and symmetric",
        everyone=everyone,
    )


def _adapted(schedule: Schedule, rule: UpdateRule, title: str) -> Schedule:
    """Return the schedule with the weights that the rule needs, or raise if it cannot serve."""
    if rule.needs == "column stochastic":
        if not schedule.is_connected():
            raise ValueError(f'{title} needs a strongly connected graph, such as "directed_ring"')
        has_loops = all(each.weights(rank)[0] > 0 for each in schedule for rank in range(each.size))
        is_ready = schedule.keeps_mean() and has_loops
        return schedule if is_ready else weighted(schedule, "column_stochastic")
    fault = None
    if rule.needs != "any" and not is_doubly_stochastic(schedule):
        fault = "has weights that do not sum to 1 both ways"
    elif rule.needs == "fixed and symmetric" and len(schedule) > 1:
        fault = "changes from round to round"
    elif rule.needs.endswith("symmetric") and not is_symmetric(schedule):
        fault = "is directed"
    if fault is not None:
        # A plain rule's needs come from compression or a deadline, which the push rules refuse.
        other = "" if is_plain(rule) else ' algorithm="push_diging" takes any connected graph.'
        raise ValueError(
            f"{title} needs a {rule.needs} W, but {schedule.name or 'this topology'} {fault}. Use "
            f'topology="{rule.default_topology}", or bf.topology.weighted(graph) for an undirected '
            f"graph of your own.{other}"
        )
    return schedule
