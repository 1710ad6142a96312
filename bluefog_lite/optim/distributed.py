"""`bf.DistributedOptimizer`, which turns the user's options into the parts of a wrapper.

The parts are an update rule (what a step computes), a `Clock` (which steps communicate), a mixing
matrix W for each round, a codec (how the parameters are compressed), and a `Synchronizer`, which
runs them. `options.py` decides which of them go together.
"""

import copy
import math
from collections import defaultdict
from functools import partial
from typing import Literal

import torch

from bluefog_lite.arguments import whole_number
from bluefog_lite.backends.buckets import cuda_device_of
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import TopologyLike, is_automatic
from bluefog_lite.optim.agreement import describe, require_alike
from bluefog_lite.optim.asynchronous import PushSumSynchronizer
from bluefog_lite.optim.codecs import choose_codec, for_a_changing_graph
from bluefog_lite.optim.compressors import Compressor
from bluefog_lite.optim.distance import DistanceMeter, total_distance
from bluefog_lite.optim.elastic.admission import Participant, training_loop
from bluefog_lite.optim.gossip import Clock
from bluefog_lite.optim.matrix_chooser import MatrixChooser, measured_topology
from bluefog_lite.optim.models import Models, modules_of, shared_tensors
from bluefog_lite.optim.options import (
    advice_for_slow_links,
    asked_topology,
    checked_deadline,
    choose_rule,
    is_plain,
    rule_for_codec,
    streaming_rule,
)
from bluefog_lite.optim.replicas import group_between, replica_of, warn_if_gossip_is_idle
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.basic import AsyncPushSum
from bluefog_lite.optim.rules.outer import MakeOptimizer
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime.state import resolve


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
            algorithms. "auto" measures the links, and chooses for this model and these options.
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
            "4bit", "sparse:0.01", "bf16", "fp16", "int8", "sign" and "topk:0.01", where the number
            is the fraction to send. On a slow link, start with "1bit". The fraction of
            "sparse" is rounded to 1/n, with n up to 65,536.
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
        on_nonfinite: What a rank does about NaN and infinity, which gossip never passes on. With
            "repair", a rank skips the update if its gradients have them, and takes a neighbor's
            model if its parameters do. With "warn", it only says so, and goes on with them.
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
        on_nonfinite: Literal["warn", "repair"] = "repair",
        deadline: float | None = None,
    ) -> None:
        if on_nonfinite not in ("warn", "repair"):
            raise ValueError(f'on_nonfinite must be "warn" or "repair", not {on_nonfinite!r}')
        replica = replica_of(modules_of(model))
        has_own_group = group is not None
        group = resolve(group) if has_own_group else group_between(replica)
        period = global_average_every
        period = None if period is None else whole_number("global_average_every", period, 1)
        local_steps = whole_number("local_steps", local_steps, 1)
        delay, fragments = whole_number("delay", delay, 0), whole_number("fragments", fragments, 1)
        hierarchical, codec = bool(hierarchical), choose_codec(compression)
        if group.is_alone and (is_automatic(topology) or group.postponed_topologies):
            training_loop().wait_until_admitted()  # Only the job can say what it has chosen.
        if is_automatic(topology):
            codec = for_a_changing_graph(codec)
        elif (other := for_a_changing_graph(codec)) is not codec:
            asked = asked_topology(group, topology, hierarchical)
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
        rule, title = choose_rule(algorithm, outer_optimizer, options)
        if delay or fragments > 1 or outer_optimizer is not None:
            rule = streaming_rule(rule, outer_optimizer, local_steps, delay, fragments)
            local_steps = rule.period
        if compression is not None and is_plain(rule):
            rule, title = rule_for_codec(rule, codec), "this compression"
        limit = None if deadline is None else checked_deadline(deadline, rule, codec, hierarchical)
        if limit is not None:
            rule = copy.copy(rule)
            rule.needs, title = "symmetric", "a deadline"
        if replica and replica.mesh is not None and rule.averages_gradients:
            raise ValueError(
                f"{title} takes no sharded model. FSDP does that with a two-dimensional mesh."
            )
        is_part = replica and replica.mesh is None and 1 < len(replica.ranks) < group.engine.size
        if is_part and (isinstance(rule, AsyncPushSum) or limit):
            remedy = "Leave it out." if limit else 'Use "awc".'
            raise ValueError(
                f"{title} would let the ranks under one DistributedDataParallel drift apart, since "
                f"each mixes at its own times. {remedy}"
            )
        rule.check(optimizer)
        set_before = group.machine_topology if hierarchical else group.topology
        is_measured = set_before.is_measured if topology is None else is_automatic(topology)
        if is_part and has_own_group and is_measured:
            raise ValueError(
                'with group=, the topology "auto" could differ between the ranks under one '
                'DistributedDataParallel. Leave out group=, and pass topology="auto".'
            )
        if is_automatic(topology):
            everyone = group if has_own_group else resolve(None)
            topology = measured_topology(group, everyone, optimizer, rule, codec, hierarchical)
        chooser = MatrixChooser(group, rule, title, optimizer, topology, hierarchical, period)
        chooser.takes_mean_if_full = bool(outer_optimizer and compression is None and not limit)
        kind = PushSumSynchronizer if isinstance(rule, AsyncPushSum) else Synchronizer
        clock = Clock(local_steps)
        super().__init__(optimizer, model, group, rule, clock, chooser.matrix, codec, kind)
        synchronizer = self._synchronizer
        synchronizer.gossip.can_pull = codec.is_exact and not (hierarchical or period)
        synchronizer.gossip.deadline = limit
        synchronizer.guard.repairs = on_nonfinite == "repair"
        synchronizer.gossip.starts_alike = bool(broadcast) and codec.has_state
        if is_plain(rule):
            options += ["deadline"] * (limit is not None)
            synchronizer.wait_monitor.advice = advice_for_slow_links(group, codec, options)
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
        if synchronizer.runtime.gpus.first_obstacle is None:  # Only the host connects the two.
            gpu = cuda_device_of(synchronizer.parameters())
            settings.append(f"a model on the {'CPU' if gpu is None else 'GPU'}")
        tensors = shared_tensors(self._inner.modules, extra=synchronizer.parameters())
        trained = self._inner.trained
        facts = settings + [
            describe(name, x) + ", trained" * (id(x) in trained) for name, x in tensors.items()
        ]
        self._participant = Participant(synchronizer, facts, lambda: chooser.topology().summary())
        if group.is_alone:
            self._participant.fetch()
        else:
            require_alike("DistributedOptimizer", group, facts)
        if broadcast:
            synchronizer.new_parameters.broadcast_model()
            synchronizer.new_parameters.broadcasts = not synchronizer.is_asynchronous
        if replica is not None:
            synchronizer.may_warn_of_ddp = False
            warn_if_gossip_is_idle(replica, group, stacklevel=2)
        if not synchronizer.is_asynchronous:
            synchronizer.gossip.meters = defaultdict(partial(DistanceMeter, group.rank))
        if isinstance(synchronizer, PushSumSynchronizer):  # Push-sum ignores the edge weights.
            synchronizer.open_windows(in_force)
        elif group.rank == 0 and topology is not None:
            in_force.warn_of_flaws(stacklevel=3)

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
