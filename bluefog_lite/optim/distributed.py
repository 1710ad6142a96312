"""`bf.DistributedOptimizer`, which turns the user's options into the parts of a wrapper.

This module also decides which rules, topologies and options go together. A combination that is
known to diverge is refused when the optimizer is made.

The parts are an update rule (what a step computes), a `Clock` (which steps communicate), a mixing
matrix W for each round, a codec (how the parameters are compressed), and a `Synchronizer`, which
runs them.
"""

import copy
import math
import numbers
from collections import defaultdict
from functools import partial
from typing import Any, Literal

import torch

from bluefog_lite.api.parameters import broadcast_parameters
from bluefog_lite.engine.frames import ALONE
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.task import Deadline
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
from bluefog_lite.optim.codecs import choose_codec, for_a_changing_graph
from bluefog_lite.optim.compressors import Compressor
from bluefog_lite.optim.distance import DistanceMeter, total_distance
from bluefog_lite.optim.elastic.admission import Participant
from bluefog_lite.optim.gossip import Clock
from bluefog_lite.optim.gossip_round import Codec, MixingMatrix
from bluefog_lite.optim.models import Models, modules_of, shared_tensors, without_equal_constants
from bluefog_lite.optim.repair import Repair
from bluefog_lite.optim.replicas import group_between, replica_of, warn_if_gossip_is_idle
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
from bluefog_lite.optim.rules.streaming import Streaming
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

_PLAIN = (AdaptWithCombine, AdaptThenCombine)
_MOST_FRAGMENTS = 1024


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
        model: The module, or a list of modules, whose forward pass starts the exchange. It may be
            sharded with FSDP2, or wrapped in DistributedDataParallel over some of the ranks.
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
        compression: How to compress what is sent. It is a `Compressor`, or one of "1bit", "2bit",
            "4bit", "sparse:0.01", "bf16", "fp16", "int8", "sign" and "topk:0.01", where the number
            is the fraction to send. On a slow link, start with "1bit".
        delay: Apply each exchange this many steps later, and train in the meantime, which hides the
            link's latency. The next exchange starts only after that. So `local_steps` must be at
            least `delay`, and one more under "awc" without an outer optimizer. Plain gossip raises
            the default of 1 to that number by itself.
        fragments: Cut the model into this many parts, which take turns to communicate within each
            `local_steps` steps, so that the link is used evenly. The limit is 1,024.
        group: The ranks that train together, from `new_group`. Only they make this optimizer, and
            "all ranks" above means them. The default topology is that of the group. Pass the same
            group to `averaged`. For a sharded or wrapped model, the default is the ranks that have
            this rank's place in their copies of the model.
        on_nonfinite: What a rank does about NaN and infinity. With "warn", they spread to all
            ranks, and the rank that had them first says so. With "repair", a rank skips the update
            if its gradients have them, and takes a neighbor's model if its parameters do.
        deadline: The number of seconds after which a round goes on without a neighbor that has not
            begun it. That neighbor leaves out the link too, and takes a model from a neighbor if it
            keeps being late. This needs "awc" or "atc", and a symmetric topology.

    Raises:
        JoinError: If this process has joined late, and cannot take part.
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

    _takes_shards = True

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
        delay: int = 0,
        fragments: int = 1,
        group: Group | None = None,
        on_nonfinite: Literal["warn", "repair"] = "warn",
        deadline: float | None = None,
    ) -> None:
        if on_nonfinite not in ("warn", "repair"):
            raise ValueError(f'on_nonfinite must be "warn" or "repair", not {on_nonfinite!r}')
        replica = replica_of(modules_of(model))
        group = group_between(replica) if group is None else resolve(group)
        period = global_average_every
        period = None if period is None else whole_number("global_average_every", period, 1)
        local_steps = whole_number("local_steps", local_steps, 1)
        delay, fragments = whole_number("delay", delay, 0), whole_number("fragments", fragments, 1)
        hierarchical, codec = bool(hierarchical), choose_codec(compression)
        if (other := for_a_changing_graph(codec)) is not codec:
            asked = _asked_topology(group, topology, hierarchical)
            codec = other if asked is not None and len(asked.schedule) > 1 else codec
        is_used = {
            "topology": topology is not None,
            "hierarchical": hierarchical,
            "local_steps": local_steps > 1,
            "global_average_every": period is not None,
            "compression": compression is not None,
            "delay": delay > 0,
            "fragments": fragments > 1,
        }
        options = [name for name in is_used if is_used[name]]
        rule, title = _choose_rule(algorithm, outer_optimizer, options)
        if delay or fragments > 1 or (outer_optimizer is not None and compression is not None):
            rule = _streaming(rule, outer_optimizer, local_steps, delay, fragments)
            local_steps = rule.period
        is_plain = type(rule) in (*_PLAIN, Outer, Streaming)
        if compression is not None and is_plain:
            rule, title = _for_codec(rule, codec), "this compression"
        limit = None if deadline is None else _checked_deadline(deadline, rule, codec, hierarchical)
        if limit is not None:
            rule = copy.copy(rule)
            rule.needs, title = "symmetric", "a deadline"
        if replica and replica.mesh is not None and rule.averages_gradients:
            raise ValueError(
                f"{title} takes no sharded model. FSDP does that with a two-dimensional mesh."
            )
        is_part = replica and replica.mesh is None and 1 < len(replica.ranks) < group.engine.size
        if is_part and (isinstance(rule, AsyncPushSum) or limit):
            raise ValueError(
                f"{title} would let the ranks under one DistributedDataParallel drift apart, since "
                'each mixes at its own times. Use "awc".'
            )
        rule.check(optimizer)
        chooser = _MatrixChooser(group, rule, title, optimizer, topology, hierarchical, period)
        chooser.takes_mean_if_full = bool(outer_optimizer and compression is None and not limit)
        kind = PushSumSynchronizer if isinstance(rule, AsyncPushSum) else Synchronizer
        clock = Clock(local_steps)
        super().__init__(optimizer, model, group, rule, clock, chooser.matrix, codec, kind)
        synchronizer = self._synchronizer
        synchronizer.gossip.can_pull = codec.is_exact and not (hierarchical or period)
        synchronizer.gossip.deadline = limit
        if limit is not None or on_nonfinite == "repair":
            name, checks_values = synchronizer.name, on_nonfinite == "repair"
            synchronizer.repair = Repair(group, name, self._inner, checks_values, limit)
        synchronizer.gossip.starts_alike = bool(broadcast) and codec.has_state
        if is_plain:
            synchronizer.wait_monitor.advice = _advice_for_slow_links(group, codec, options)
        if compression is not None and any(x.is_complex() for x in synchronizer.parameters()):
            raise ValueError("compression takes no complex parameters: leave it out")

        in_force = chooser.topology()
        settings = [
            f"the algorithm {type(rule).__name__}",
            in_force.summary(),
            f"{hierarchical=}, {local_steps=}, global_average_every={period}",
            f"{delay=}, {fragments=}, outer_optimizer={outer_optimizer is not None}",
            f"broadcast={bool(broadcast)}, {on_nonfinite=}, {deadline=}",
            f"compression={None if compression is None else codec.describe()}",
            "the whole model" if replica is None else replica.shard,
        ]
        facts = settings + self._describe_tensors()
        self._participant = Participant(synchronizer, facts, lambda: chooser.topology().summary())
        if group.view.epoch == ALONE:
            self._participant.fetch()
        else:
            self._compare_with_peers(facts, broadcast)
        if replica is not None:
            synchronizer.may_warn_of_ddp = False
            warn_if_gossip_is_idle(replica, group, stacklevel=2)
        if not synchronizer.is_asynchronous:
            synchronizer.gossip.meters = defaultdict(partial(DistanceMeter, group.rank))
        if isinstance(synchronizer, PushSumSynchronizer):  # Push-sum ignores the edge weights.
            synchronizer.open_windows(in_force)
        elif group.rank == 0 and topology is not None:
            in_force.warn_of_flaws(stacklevel=3)
        if isinstance(rule, Outer) and topology is not None and in_force.is_full and not limit:
            name = f"the anchors of {synchronizer.name}"
            rule.compare_ranks = partial(_compare_anchors, group, name)

    @property
    def steps_taken(self) -> int:
        """The number of steps so far, including those before a checkpoint or a late join."""
        return self._synchronizer.gossip.clock.steps

    @guarded
    def start_gossip(self) -> None:
        """Start the next step's exchange now, so that it overlaps the training pass.

        The model's forward pass normally does this. Call this method before a pass that does not go
        through the model's `__call__`. It does nothing if the exchange has started already, if the
        next step is a local one, or if the algorithm cannot overlap.
        """
        self._synchronizer.start_gossip()

    def gossip_stats(self) -> dict[str, float]:
        """Return this rank's figures for a log, without communicating.

        Returns:
            A dict of numbers. "step" and "round" count the steps, and those that communicated.
            "bytes_sent" and "seconds_waited" are this rank's totals since `init`, for all of its
            operations. "live_ranks" is the number of live ranks in the optimizer's group.
            "neighbor_distance" estimates the Euclidean distance from this rank's parameters to the
            weighted mean of its neighbors', from 512 values in the last round. It is NaN under
            "async_push_sum".
        """
        gossip, group = self._synchronizer.gossip, self._synchronizer.group
        meters = gossip.meters
        return {
            "step": gossip.clock.steps,
            "round": gossip.clock.rounds,
            "bytes_sent": sum(sent for sent, _ in group.engine.traffic().values()),
            "seconds_waited": group.engine.seconds_waited_outside(()),
            "live_ranks": len(group.view.ranks),
            "neighbor_distance": math.nan if meters is None else total_distance([*meters.values()]),
        }

    def _after_step(self) -> None:
        self._participant.after_step()

    def _describe_tensors(self) -> list[str]:
        parameters = self._synchronizer.parameters()
        tensors = shared_tensors(self._inner.modules, extra=parameters)
        trained = set(map(id, parameters))
        return [describe(key, x) + ", trained" * (id(x) in trained) for key, x in tensors.items()]

    def _compare_with_peers(self, facts: list[str], broadcast: bool) -> None:
        """Check that all ranks have the same settings and model, and broadcast it if asked to."""
        group = self._synchronizer.group
        require_alike("DistributedOptimizer", group, facts)
        if broadcast:
            tensors = shared_tensors(self._inner.modules, extra=self._synchronizer.parameters())
            differing = without_equal_constants(tensors, group)
            take = partial(broadcast_parameters, differing, group=group)
            from_a_live_rank(group, lambda: group.view.ranks[0], take)


class _MatrixChooser:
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
            return MixingMatrix(None, is_identical=isinstance(self._rule, Outer))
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
    algorithm: Any, outer: MakeOptimizer | None, options: list[str]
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
    is_plain = type(rule) in _PLAIN
    if outer is not None and not is_plain:
        raise ValueError(f"{title} takes no outer_optimizer: leave algorithm at its default")
    if outer is not None:
        return Outer(outer), "an outer_optimizer"
    if rule.averages_gradients and options:
        raise ValueError(
            f"{title} is over all ranks in every step, so it takes no {' or '.join(options)}. "
            'For local SGD, use algorithm="atc" with topology="full".'
        )
    refused = (*rule.refuses, *(() if is_plain else ("delay", "fragments")))
    for option in set(options).intersection(refused):
        raise ValueError(
            f'{title} cannot be used with {option}. Leave that out, or use it with plain "awc".'
        )
    return rule, title


def _streaming(
    rule: UpdateRule, outer: MakeOptimizer | None, local_steps: int, delay: int, fragments: int
) -> Streaming:
    """Return the form of a plain rule or of an outer optimizer whose exchanges outlast a step."""
    if fragments > _MOST_FRAGMENTS:
        raise ValueError(f"fragments must be at most {_MOST_FRAGMENTS}, not {fragments}")
    steps = delay + rule.overlaps  # Adapt-with-combine already takes its snapshot a step early.
    if local_steps < steps and (local_steps > 1 or outer is not None):
        raise ValueError(
            f"with {delay=}, local_steps must be at least {steps}, not {local_steps}, because an "
            "exchange must be applied before the next one starts"
        )
    return Streaming(max(local_steps, steps), steps, fragments, outer)


def _checked_deadline(seconds: Any, rule: UpdateRule, codec: Codec, hierarchical: bool) -> Deadline:
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise ValueError(f"deadline must be a positive number of seconds, not {seconds!r}")
    if hierarchical:
        raise ValueError("a deadline takes no hierarchical, whose mean needs all of a machine")
    if type(rule) not in (*_PLAIN, Outer, Streaming) or (
        codec.has_state and not codec.repairs_state
    ):
        raise ValueError(
            "this algorithm or compression is right only if no round leaves out a link, so it "
            'takes no deadline. Use "awc" or "atc", and compression="1bit" or none.'
        )
    return Deadline(float(seconds))


def _for_codec(rule: UpdateRule, codec: Codec) -> UpdateRule:
    """Return a rule that requires nothing itself, with the requirements of the codec."""
    if not isinstance(rule, Streaming):
        rule = AdaptWithCombine() if rule.overlaps and codec.overlaps else AdaptThenCombine()
        rule.remembers_parameters = codec.has_state
        rule._has_independent_state = codec.repairs_state or not codec.has_state
    rule.needs, rule.default_topology = codec.needs, codec.default_topology
    return rule


def _advice_for_slow_links(group: Group, codec: Codec, options: list[str]) -> str:
    """Name the next option to try, if a plain rule with these options mostly waits."""
    if not codec.repairs_state:
        return 'compression="1bit" on a symmetric topology, which sends 27 times fewer bytes'
    if "hierarchical" not in options and len(group.view.local) > 1:
        return "hierarchical=True, with which each value leaves a machine only once"
    if "delay" not in options:
        return "delay=2, which trains on during an exchange. Any local_steps must exceed it"
    return "a larger delay, with local_steps to match, or a larger batch"


def _asked_topology(group: Group, topology: TopologyLike, hierarchical: bool) -> Topology | None:
    """Return the topology that the script has passed or set, if any."""
    if topology is not None:
        return group.make_topology(topology, False, hierarchical)
    given = group.machine_topology if hierarchical else group.topology
    return given if given.is_chosen else None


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
