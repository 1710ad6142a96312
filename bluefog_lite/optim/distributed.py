"""`bf.DistributedOptimizer`, which turns the user's options into the parts of a wrapper.

This module also decides which rules, topologies and options go together. A combination that is
known to diverge is refused when the optimizer is made.

The parts are an update rule (what a step computes), a `Clock` (which steps communicate), a mixing
matrix W for each round, a codec (how the parameters are compressed), and a `Synchronizer`, which
runs them.
"""

from functools import partial
from typing import Any

import torch

from bluefog_lite.api.parameters import broadcast_parameters
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import Topology, TopologyLike
from bluefog_lite.optim.agreement import (
    checksum,
    describe,
    from_a_live_rank,
    gather_rows,
    require_alike,
)
from bluefog_lite.optim.asynchronous import PushSumSynchronizer
from bluefog_lite.optim.codecs import choose_codec
from bluefog_lite.optim.compressors import Compressor
from bluefog_lite.optim.gossip import Clock, Codec, MixingMatrix
from bluefog_lite.optim.models import Models, shared_tensors
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.basic import (
    AdaptThenCombine,
    AdaptWithCombine,
    AsyncPushSum,
    GradientAllreduce,
    MakeOptimizer,
    Outer,
)
from bluefog_lite.optim.rules.corrected import ExactDiffusion, GradientTracking, PushDIGing, PushSum
from bluefog_lite.optim.rules.momentum import DecentLaM, QuasiGlobalMomentum
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime.state import resolve
from bluefog_lite.topology import Schedule, weighted
from bluefog_lite.topology.analysis import is_doubly_stochastic, is_symmetric
from bluefog_lite.topology.families import whole_number

RULES: dict[str, type[UpdateRule]] = {
    "awc": AdaptWithCombine,
    "atc": AdaptThenCombine,
    "gradient_allreduce": GradientAllreduce,
    "async_push_sum": AsyncPushSum,
    "exact_diffusion": ExactDiffusion,
    "gradient_tracking": GradientTracking,
    "push_sum": PushSum,
    "push_diging": PushDIGing,
    "quasi_global_momentum": QuasiGlobalMomentum,
    "decentlam": DecentLaM,
}
"""The names that `algorithm` accepts."""


class DistributedOptimizer(Wrapper):
    """A distributed optimizer wraps any torch optimizer for decentralized training.

    All ranks must make it with matching models and settings, and then train as before, each on its
    own shard of the data. All ranks must take the same number of steps, except inside `join` or
    under "async_push_sum". A step of the default algorithm, adapt-with-combine, is::

        X ← WX − U

    Row i of X holds rank i's parameters, W is this round's mixing matrix, and U holds the inner
    optimizers' updates. The exchange for WX overlaps the forward and backward passes.

    Buffers stay local, and so does a parameter group with `"gossip": False`. The ranks' models
    differ during training, so evaluate their mean with `averaged`, and save them with
    `save_checkpoint`.

    Args:
        optimizer: The inner optimizer. It is kept as the attribute `optimizer`, and is never
            rebuilt.
        model: The module, or a list of modules, whose forward pass starts the exchange.
        algorithm: The update rule. It is an `UpdateRule`, or one of "awc" (adapt-with-combine),
            "atc" (adapt-then-combine), "gradient_allreduce", "async_push_sum", "exact_diffusion",
            "gradient_tracking", "push_sum", "push_diging", "quasi_global_momentum" and "decentlam".
        topology: Anything that `set_topology` takes. The default is the topology given to `init` or
            `set_topology`. If there is none, the algorithm chooses one, which is "base2" for most
            algorithms.
        hierarchical: Whether to average within each machine, and use the topology between machines.
            The default topology is then the one given to `set_machine_topology`, if there is one.
            Any compression applies only between machines.
        local_steps: Communicate once every `local_steps` calls of `step()`.
        global_average_every: If this is k, every k-th communication takes the exact mean over all
            ranks.
        broadcast: Whether to start all ranks from rank 0's parameters and buffers.
        outer_optimizer: A function that takes a list of parameters and returns an optimizer. After
            the local steps, that optimizer takes a step with the ranks' mixed change as its
            gradient. With the topology "full", this is SlowMo or DiLoCo.
        compression: How to compress what is sent. It is a `Compressor`, or one of "bf16", "fp16",
            "int8", "sign" and "topk:0.01", where the number is the fraction to send.
        group: The ranks that train together, from `new_group`. Only they make this optimizer, and
            "all ranks" above means them. The default topology is that of the group. Pass the same
            group to `averaged`.

    Raises:
        ValueError: If the algorithm does not support the options, the topology or the inner
            optimizer.
        MismatchError: If the ranks' models or settings differ.

    Example:
        Rank i minimizes ½(x − i)². The mean model reaches the optimum of the mean loss.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model)
        ...     for _ in range(12):
        ...         optimizer.zero_grad()
        ...         ((model(torch.ones(1)) - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     with bf.averaged(model):
        ...         return round(model.weight.item(), 2)
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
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
        outer_optimizer: MakeOptimizer | None = None,
        compression: str | Compressor | None = None,
        group: Group | None = None,
    ) -> None:
        group = resolve(group)
        period = global_average_every
        period = None if period is None else whole_number("global_average_every", period, 1)
        local_steps = whole_number("local_steps", local_steps, 1)
        hierarchical, codec = bool(hierarchical), choose_codec(compression)
        is_used = {
            "topology": topology is not None,
            "hierarchical": hierarchical,
            "local_steps": local_steps > 1,
            "global_average_every": period is not None,
            "compression": compression is not None,
        }
        options = [name for name in is_used if is_used[name]]
        rule, title = _choose_rule(algorithm, outer_optimizer, codec, options)
        rule.check(optimizer)
        chooser = _MatrixChooser(group, rule, title, optimizer, topology, hierarchical, period)
        kind = PushSumSynchronizer if isinstance(rule, AsyncPushSum) else Synchronizer
        clock = Clock(local_steps)
        super().__init__(optimizer, model, group, rule, clock, chooser.matrix, codec, kind)
        synchronizer = self._synchronizer
        synchronizer.gossip.can_pull = codec.is_exact and not (hierarchical or period)
        if compression is not None and any(x.is_complex() for x in synchronizer.parameters()):
            raise ValueError("compression takes no complex parameters: leave it out")

        in_force = chooser.topology()
        settings = [
            f"the algorithm {type(rule).__name__}",
            in_force.summary(),
            f"{hierarchical=}, {local_steps=}, global_average_every={period}",
            f"broadcast={bool(broadcast)}",
            f"compression={None if compression is None else codec.describe()}",
        ]
        self._compare_with_peers(settings, broadcast)
        if isinstance(synchronizer, PushSumSynchronizer):  # Push-sum ignores the edge weights.
            synchronizer.open_windows(in_force)
        elif group.rank == 0 and topology is not None:
            in_force.warn_of_flaws(stacklevel=3)
        if isinstance(rule, Outer) and topology is not None and in_force.is_full:
            name = f"the anchors of {synchronizer.name}"
            rule.compare_ranks = partial(_compare_anchors, group, name)

    def _compare_with_peers(self, settings: list[str], broadcast: bool) -> None:
        """Check that all ranks have the same settings and model, and broadcast it if asked to."""
        group, parameters = self._synchronizer.group, self._synchronizer.parameters()
        tensors = shared_tensors(self._inner.modules, extra=parameters)
        trained = set(map(id, parameters))
        facts = [describe(key, x) + ", trained" * (id(x) in trained) for key, x in tensors.items()]
        require_alike("DistributedOptimizer", group, settings + facts)
        if broadcast:
            take = partial(broadcast_parameters, tensors, group=group)
            from_a_live_rank(group, lambda: group.view.ranks[0], take)


class _MatrixChooser:
    """Chooses the mixing matrix of each round, from the options and the topology in force.

    The topology in force is the optimizer's `topology` argument, or else the one that the script
    has set for the group, or else the rule's default. `title` names the rule in error messages.
    `MixingMatrix(None)` stands for the exact mean over all ranks.
    """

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
        if isinstance(self._rule, Outer) and topology.is_full:
            # Take the exact mean, which the full graph between unequal machines would not give.
            return MixingMatrix(None, is_identical=True)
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


def _choose_rule(
    algorithm: Any, outer: MakeOptimizer | None, codec: Codec, options: list[str]
) -> tuple[UpdateRule, str]:
    """Return the rule, and its name for messages. `options` names the options that are in use."""
    if isinstance(algorithm, UpdateRule):
        rule, title = algorithm, type(algorithm).__name__
    elif not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or an instance of UpdateRule, not {algorithm!r}")
    elif algorithm not in RULES:
        raise ValueError(f"algorithm must be one of {', '.join(RULES)}, not {algorithm!r}")
    else:
        rule, title = RULES[algorithm](), algorithm
    is_plain = type(rule) in (AdaptWithCombine, AdaptThenCombine)
    if outer is not None and not is_plain:
        raise ValueError(f"{title} takes no outer_optimizer: leave algorithm at its default")
    if outer is not None:
        rule, title = Outer(outer), "an outer_optimizer"
    if rule.averages_gradients and options:
        raise ValueError(
            f"{title} is over all ranks in every step, so it takes no {' or '.join(options)}. "
            'For local SGD, use algorithm="atc" with topology="full".'
        )
    for option in set(options).intersection(rule.refuses):
        raise ValueError(
            f'{title} cannot be used with {option}. Leave that out, or use it with plain "awc".'
        )
    if is_plain and "compression" in options:
        # The plain rules require nothing themselves, so they take on the codec's requirements.
        rule = AdaptWithCombine() if rule.overlaps and codec.overlaps else AdaptThenCombine()
        rule.needs, rule.default_topology = codec.needs, codec.default_topology
        rule.remembers_parameters = codec.has_state
        rule._has_independent_state = not codec.has_state
        title = "this compression"
    return rule, title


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
    elif rule.needs == "fixed and symmetric" and not is_symmetric(schedule):
        fault = "is directed"
    if fault is not None:
        raise ValueError(
            f"{title} needs a {rule.needs} W, but {schedule.name or 'this topology'} {fault}. Use "
            f'topology="{rule.default_topology}", or bf.topology.weighted(graph) for an undirected '
            'graph of your own. algorithm="push_diging" takes any connected graph.'
        )
    return schedule


def _compare_anchors(
    group: Group, name: str, anchors: list[torch.Tensor], replaced: list[bool]
) -> tuple[bool, list[bool]]:
    """Return whether all ranks have the same anchors, and which ones any rank has replaced.

    The anchors are the outer optimizer's copies of the parameters, from the last communication.
    """
    rows = gather_rows(group, [checksum(anchors), *replaced], name).values()
    checksums, *flags = zip(*rows, strict=True)
    return len(set(checksums)) == 1, list(map(any, flags))
