"""`bf.DistributedOptimizer`, which makes a plan from the options, and brings the ranks together."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from bluefog_lite.backends.buckets import cuda_device_of
from bluefog_lite.elastic.admission import Participant, training_loop
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import TopologyLike, is_automatic
from bluefog_lite.monitor.meter import Training
from bluefog_lite.optim.advice import advice_for
from bluefog_lite.optim.asynchronous import PushSumSynchronizer
from bluefog_lite.optim.auto.settings import Options, Settings, Setup
from bluefog_lite.optim.auto.trial import AutomaticChoice
from bluefog_lite.optim.clock import Clock
from bluefog_lite.optim.corrections.optimizers import has_updates_of_full_rank
from bluefog_lite.optim.corrections.weights import checked_count
from bluefog_lite.optim.gossip.codecs import choose_codec
from bluefog_lite.optim.gossip.compressors import Compressor
from bluefog_lite.optim.gossip.distance import total_distance
from bluefog_lite.optim.links import open_links
from bluefog_lite.optim.matrices import MatrixChooser, measured_topology
from bluefog_lite.optim.outer import MakeOptimizer
from bluefog_lite.optim.plan import MEASURED_GROUP, SHARDED, UNDER_DDP, Plan, make_plan
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.basic import AsyncPushSum
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.optim.wrapper import Wrapper, require_plain
from bluefog_lite.replica.agreement import describe, require_alike
from bluefog_lite.replica.chain import Chain, members_of
from bluefog_lite.replica.inner import Closure
from bluefog_lite.replica.sharding import Replica, group_between, replica_of, warn_if_gossip_is_idle
from bluefog_lite.replica.tensors import Models, modules_of, shared_tensors
from bluefog_lite.runtime.state import resolve

logger = logging.getLogger(__name__)


# `compression="auto"` must tell these defaults from equal values that the user has passed.
class _DefaultName(str):
    pass


class _DefaultNumber(int):
    pass


_AWC, _ZERO, _ONE = _DefaultName("awc"), _DefaultNumber(0), _DefaultNumber(1)
_OF_RUNGS = ("algorithm", "local_steps", "outer_optimizer", "delay", "fragments")


class DistributedOptimizer(Wrapper):
    """A distributed optimizer wraps any torch optimizer for decentralized training.

    All ranks must make it with matching models and settings, and then train as before, each on its
    own shard of the data. All ranks must take the same number of steps, except inside `join` or
    under "async_push_sum". A step of the default algorithm, adapt-with-combine, is::

        X ← WX − U

    U holds the inner optimizers' updates. The exchange for WX overlaps the training pass.

    Buffers stay local, and so does a parameter group with `"gossip": False`. The ranks' models
    differ during training, so evaluate their mean with `averaged`, and save them with
    `save_checkpoint`.

    Args:
        optimizer: The inner optimizer. It is kept as the attribute `optimizer`, and is never
            rebuilt. A list of optimizers, such as Muon and AdamW, becomes a `Chain`, whose members
            share one exchange.
        model: The module, or a list of modules, whose forward pass starts the exchange. It may be
            sharded with FSDP2, or wrapped in DistributedDataParallel over some of the ranks.
        algorithm: The update rule. It is an `UpdateRule`, or one of "awc" (adapt-with-combine),
            "atc" (adapt-then-combine), "gradient_allreduce", "async_push_sum", "exact_diffusion",
            "gradient_tracking", "push_sum", "push_diging", "quasi_global_momentum" and "decentlam".
        topology: Anything that `set_topology` takes. The default is the topology given to `init` or
            `set_topology`. If there is none, the algorithm chooses one, which is "base2" for most
            algorithms. "auto" measures the links, and chooses for this model and these options.
            Under DistributedDataParallel, that excludes `group`.
        hierarchical: Whether to average within each machine, and use the topology between machines.
            The default topology is then the one given to `set_machine_topology`, if there is one.
            Any compression applies only between machines.
        local_steps: Communicate once every `local_steps` calls of `step()`.
        global_average_every: If this is k, every k-th communication takes the exact mean over all
            ranks.
        broadcast: Whether to start all ranks from rank 0's parameters and buffers. That includes
            parameters that are added or resized later.
        outer_optimizer: A function that takes a list of parameters and returns an optimizer. After
            the local steps, that optimizer takes a step with the rank's change as its gradient, and
            the ranks mix the results. With SGD and the topology "full", this is SlowMo or DiLoCo.
        compression: How to compress what is sent. It is a `Compressor`, or one of "1bit", "2bit",
            "4bit", "8bit" (or "int8"), "lowrank:0.04", "sparse:0.01", "bf16", "fp16", "sign" and
            "topk:0.01", where the number is the fraction to send. That of "lowrank" is at most 0.5,
            and its topology is "full". That of "sparse" is rounded to 1/n, with n up to 65,536.
            "gradient_allreduce" takes only "2bit", "4bit" and "8bit". "auto" times the first three
            steps and the links, and then chooses the algorithm, the compression and the local steps
            that should reach a loss soonest. It keeps to any other option that you pass, and logs
            its choice.
        delay: Apply each exchange this many steps later, and train in the meantime, which hides the
            link's latency. The next exchange starts only after that. So `local_steps` must be at
            least `delay`, and one more under "awc" without an outer optimizer. Without an outer
            optimizer, the default of 1 is raised to that number, which is logged.
        fragments: Cut the model into this many parts, which take turns to communicate within each
            `local_steps` steps, so that the link is used evenly. The limit is 1,024.
        group: The ranks that train together, from `new_group`. Only they make this optimizer, and
            "all ranks" above means them. The default topology is that of the group. Pass the same
            group to `averaged`. For a sharded or wrapped model, the default is the ranks that have
            this rank's place in their copies of the model.
        on_nonfinite: What a rank does about NaN and infinity, which gossip never passes on. With
            "repair", a rank skips the update if its gradients have them, and takes a neighbor's
            model if its parameters do. With "warn", it only says so, and goes on with them.
        deadline: The number of seconds after which a round goes on without a neighbor that has not
            begun it. That neighbor leaves out the link too, and takes a model from a neighbor if it
            keeps being late. This needs a symmetric topology.
        extra_steps: Instead of waiting for its neighbors, a rank makes up to this many further
            updates in a row, so that fast and slow machines all stay busy. Such a call of `step()`
            does not count in `steps_taken`, so loop until that reaches its end, and skip schedules
            and collective calls if `took_extra_step`. It implies `delay=1` where the exchange would
            not overlap the training pass otherwise.
        gain: Whether to lengthen the steps of an optimizer that normalizes its gradient, such as
            Adam or Muon, to what they would be with the mean gradient. DDP's learning rate then
            fits. Weight decay keeps its strength. `"normalizes"` in a parameter group overrides
            what is assumed of the optimizer. There is no gain under an outer optimizer or
            "async_push_sum".
        drift_correction: Whether to subtract from each rank's gradient an estimate of how it
            differs from the mean gradient, under "awc" and "atc" without a deadline. That removes
            the bias on non-IID data. It starts only once the data proves to be so, and then takes
            one more copy of the model.
        offload_references: Whether a model on a GPU keeps the references of its compression in
            host memory.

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
    _choice: AutomaticChoice | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        model: Models,
        *,
        algorithm: str | UpdateRule = _AWC,
        topology: TopologyLike = None,
        hierarchical: bool = False,
        local_steps: int = _ONE,
        global_average_every: int | None = None,
        broadcast: bool = True,
        outer_optimizer: MakeOptimizer | None = None,
        compression: str | Compressor | None = None,
        delay: int = _ZERO,
        fragments: int = _ONE,
        group: Group | None = None,
        on_nonfinite: Literal["warn", "repair"] = "repair",
        deadline: float | None = None,
        extra_steps: int = 0,
        gain: bool = True,
        drift_correction: bool = True,
        offload_references: bool = False,
    ) -> None:
        optimizer = Chain(optimizer) if isinstance(optimizer, Sequence) else optimizer
        require_plain(optimizer)
        replica, has_own_group = replica_of(modules_of(model)), group is not None
        group = resolve(group) if has_own_group else group_between(replica)
        if group.is_alone and (is_automatic(topology) or group.postponed_topologies):
            training_loop().wait_until_admitted()  # Only the job can say what it has chosen.
        in_force = group.machine_topology if hierarchical else group.topology
        is_measured = in_force.is_measured if topology is None else is_automatic(topology)
        everyone = group if has_own_group else resolve(None)
        is_auto = isinstance(compression, str) and compression == "auto"
        applies = {
            "topology": topology is not None,
            SHARDED: replica and replica.mesh is not None,
            UNDER_DDP: replica
            and replica.mesh is None
            and 1 < len(replica.ranks) < group.engine.size,
            MEASURED_GROUP: has_own_group and is_measured,
        }
        options: Options = {
            "algorithm": algorithm,
            "hierarchical": hierarchical,
            "local_steps": local_steps,
            "global_average_every": global_average_every,
            "broadcast": broadcast,
            "outer_optimizer": outer_optimizer,
            "compression": None if is_auto else compression,
            "delay": delay,
            "fragments": fragments,
            "on_nonfinite": on_nonfinite,
            "deadline": deadline,
            "extra_steps": extra_steps,
            "gain": gain,
            "drift_correction": drift_correction,
            "offload_references": offload_references,
        }
        circumstances = list(filter(applies.get, applies))
        plan = _checked_plan(optimizer, circumstances, options)
        if is_auto and has_own_group and applies[UNDER_DDP]:
            raise ValueError(
                'with group=, compression="auto" could choose differently for the ranks of one '
                "DistributedDataParallel. Leave out group=."
            )
        if is_automatic(topology):
            likely = replace(plan, codec=choose_codec("1bit")) if is_auto else plan
            topology = measured_topology(group, everyone, optimizer, likely)
        chooser = MatrixChooser(group, plan, optimizer, topology)
        if is_auto:
            chooser.topology()  # The user's options must be valid by themselves.
            stated = {name: options[name] for name in _OF_RUNGS if _is_stated(options[name])}
            if topology is not None or (in_force.is_chosen and not plan.rule.averages_gradients):
                stated["topology"] = topology
            set_up = partial(_set_up, group, optimizer, circumstances, options, topology)
            settings = Settings(set_up, stated, has_updates_of_full_rank(optimizer))
            plan, chooser = settings.setup_of(settings.trial) or (plan, chooser)
        kind = PushSumSynchronizer if isinstance(plan.rule, AsyncPushSum) else Synchronizer
        super().__init__(optimizer, model, group, plan, Clock(plan.period), chooser.matrix, kind)
        if is_auto:
            self._choice = AutomaticChoice(settings, self._synchronizer, everyone, self._follow)
        self._synchronizer.replica = replica
        self._meet_the_others(chooser, replica)
        if replica is not None:
            self._synchronizer.may_warn_of_ddp = False
            warn_if_gossip_is_idle(replica, group, stacklevel=2)
        if isinstance(self._synchronizer, PushSumSynchronizer):  # It ignores the edge weights.
            self._synchronizer.open_windows(chooser.topology())
        elif group.rank == 0 and topology is not None:
            chooser.topology().warn_of_flaws(stacklevel=3)
        if group.rank == 0 and plan.period > local_steps and delay:
            logger.warning(
                "with delay=%d, the ranks communicate only every %d steps. Pass local_steps=%d to "
                "confirm that.",
                *(delay, plan.period, plan.period),
            )

    def _meet_the_others(self, chooser: MatrixChooser, replica: Replica | None) -> None:
        """Check that all ranks have the same model and settings, and start from one state."""
        synchronizer, plan, inner = self._synchronizer, self._plan, self._inner
        parameters = synchronizer.parameters()
        facts = [*plan.facts(), chooser.topology().summary()]
        facts.append("the whole model" if replica is None else replica.shard)
        if synchronizer.runtime.gpus.first_obstacle is None:  # Only the host connects the two.
            facts.append(f"a model on the {'CPU' if cuda_device_of(parameters) is None else 'GPU'}")
        for name, x in shared_tensors(inner.modules, extra=parameters).items():
            facts.append(describe(name, x) + (", trained" if id(x) in inner.trained else ""))
        facts += [] if self._choice is None else self._choice.facts()
        self._participant = Participant(synchronizer, chooser, facts, self._choice)
        if synchronizer.group.is_alone:
            self._participant.fetch()
        else:
            require_alike("DistributedOptimizer", synchronizer.group, facts)
        if plan.broadcast:
            self._synchronizer.broadcast_model()
        open_links(synchronizer.group, plan, chooser.topology(), parameters)

    def _follow(self, synchronizer: Synchronizer, chooser: MatrixChooser) -> None:
        """Take the synchronizer that the automatic choice has put in the old one's place."""
        self._synchronizer = synchronizer
        self._participant.follow(synchronizer, chooser)

    @property
    def steps_taken(self) -> int:
        """The number of steps so far, including those before a checkpoint or a late join.

        Extra steps are left out, so all ranks go through the same numbers.
        """
        return self._synchronizer.clock.steps

    @property
    def took_extra_step(self) -> bool:
        """Whether the last `step()` was one of `extra_steps`, which no other rank counts."""
        return self._synchronizer.clock.extra_steps > 0

    @guarded
    def set_samples(self, samples: float | torch.Tensor) -> None:
        """Say before the backward pass what ``step(samples=)`` would say after it.

        Gradient allreduce averages during that pass. Without this call, it weighs each rank by its
        usual count in the earlier steps.

        Args:
            samples: The number of samples or tokens that the next step's gradient covers.
        """
        self._synchronizer.set_samples(checked_count(samples))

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
            "async_push_sum". "gain" is the factor on the rate of a normalizing optimizer, and
            "drift_correction" is how fast that correction learns, which is 0 while the data is IID.
            "weight" is this rank's usual count of samples over the ranks' mean, and "updates" is
            its usual number of updates in a round.
        """
        corrections = self._synchronizer.pipeline.corrections
        clock, group = self._synchronizer.clock, self._synchronizer.group
        distance, links = self._neighbor_distance(), group.engine.traffic().values()
        return {
            "step": clock.steps,
            "round": clock.rounds,
            "bytes_sent": sum(each.bytes_sent for each in links),
            "seconds_waited": sum(each.share_of_waiting for each in links),
            "live_ranks": len(group.view.ranks),
            "neighbor_distance": math.nan if distance is None else distance,
            "gain": corrections.gain,
            "drift_correction": corrections.gamma,
            "weight": corrections.weights.share,
            "updates": clock.updates,
        }

    def _neighbor_distance(self) -> float | None:
        meters = self._synchronizer.pipeline.gossip.meters
        return None if meters is None else total_distance([*meters.values()])

    def _describe_training(self) -> Training:
        synchronizer, choice = self._synchronizer, self._choice
        advice = advice_for(self._plan, len(synchronizer.group.view.local), choice is not None)
        is_settled = choice is None or choice.is_made
        gain = synchronizer.pipeline.corrections.gain
        return Training(gain, self._neighbor_distance(), advice if is_settled else None)

    def _join(self) -> Iterator[None]:
        return super()._join() if self._choice is None else self._choice.join()

    def _own_state(self) -> dict[str, Any]:
        choice = {} if self._choice is None else {"choice": self._choice.state_dict()}
        return super()._own_state() | choice

    def _load_own_state(self, own: dict[str, Any]) -> None:
        if self._choice is not None and own:
            self._choice.load_state_dict(own.get("choice", {}))
        super()._load_own_state(own)

    def _before_step(self, closure: Closure | None) -> Closure | None:
        self._synchronizer.may_take_extra_steps = self._choice is None or self._choice.is_made
        return closure if self._choice is None else self._choice.before_step(closure)

    def _after_step(self) -> None:
        self._participant.after_step()
        if self._choice is not None and not self.took_extra_step:
            self._choice.after_step()


def _is_stated(value: Any) -> bool:
    return value is not None and not isinstance(value, _DefaultName | _DefaultNumber)


def _checked_plan(
    optimizer: torch.optim.Optimizer, circumstances: list[str], options: Options
) -> Plan:
    plan = make_plan(circumstances=circumstances, **options)
    for each in members_of(optimizer):
        plan.rule.check(each)
    shared = (
        x for group in optimizer.param_groups if group.get("gossip", True) for x in group["params"]
    )
    is_compressed = plan.gradient_bits or not plan.codec.is_exact
    if is_compressed and any(x.is_complex() and x.requires_grad for x in shared):
        raise ValueError("compression takes no complex parameters: leave it out")
    return plan


def _set_up(
    group: Group,
    optimizer: torch.optim.Optimizer,
    circumstances: list[str],
    options: Options,
    topology: TopologyLike,
    changes: Options,
) -> Setup:
    """Return the plan and the matrices for the user's options, with a rung's changes."""
    options = options | changes
    topology = options.pop("topology", topology)
    plan = _checked_plan(optimizer, circumstances, options)
    return plan, MatrixChooser(group, plan, optimizer, topology)
