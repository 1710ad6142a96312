"""The synchronizer, which connects one optimizer's pipeline with the script and its model.

The wrapper hands each `step()` to its synchronizer, and the model's hooks report to it. It checks
the gradients and the parameters, and then runs the pipeline. Its subclasses add gradient allreduce
(`gradients/`) and gossip through windows (`asynchronous.py`). `saved_state.py` saves and loads it.

No part of a synchronizer may hold a strong reference to the synchronizer or to the wrapper. An
optimizer that the script has dropped must lose its hooks at once, and not at some later garbage
collection that comes at a different time on each rank.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from bluefog_lite.api.diagnostics import timeline_end_activity, timeline_start_activity
from bluefog_lite.engine.reentry import run_user_code
from bluefog_lite.engine.task import Deadline
from bluefog_lite.errors import BluefogError
from bluefog_lite.group.group import Group
from bluefog_lite.optim.clock import Clock
from bluefog_lite.optim.gossip.distance import DistanceMeter
from bluefog_lite.optim.gossip.exchange import ChooseMatrix, Gossip
from bluefog_lite.optim.pipeline import Pipeline
from bluefog_lite.optim.plan import Plan
from bluefog_lite.optim.rules.corrected import PushSum
from bluefog_lite.optim.uneven_inputs import Event, Join
from bluefog_lite.optim.watch.changes import OutsideChanges
from bluefog_lite.optim.watch.hooks import Hooks, is_in_backward
from bluefog_lite.optim.watch.nonfinite import NonfiniteGuard
from bluefog_lite.replica.agreement import mean_of
from bluefog_lite.replica.inner import Closure, InnerOptimizer, Scaling
from bluefog_lite.replica.sharding import (
    Replica,
    ShardGradients,
    replica_under,
    warn_if_gossip_is_idle,
)
from bluefog_lite.replica.state import ReplicaState
from bluefog_lite.replica.values import is_finite
from bluefog_lite.runtime.state import current, slot

_MISSED_BEFORE_HEALING = 6


def synchronizers() -> list["Synchronizer"]:
    """Return those of this rank, in the order in which they were made."""
    return [each for each in list(current().optimizers.values()) if isinstance(each, Synchronizer)]


class Synchronizer:
    """Keeps one optimizer in step with the same optimizer on the other ranks.

    Attributes:
        number: The optimizer's number in its group, which is the same on all ranks.
        gifts: The parameters that ranks have handed to this one as they left.
        last_mean: The large parameters as `averaged` last gave them, if this optimizer compresses
            them without a common reference.
        is_asynchronous: Whether the ranks may take different numbers of steps.
        is_on_timeline: Whether to add the training passes and the steps to the timeline.
        is_syncing: False inside `no_sync`, which matters only to gradient allreduce.
        is_retired: Whether a newer optimizer has taken over the parameters.
        may_warn_of_ddp: Whether to check, in a forward pass, for a DDP around the model.
        failure: The reason why the optimizer can take no more steps, or None.
        replica: The ranks that torch keeps equal to this one, or that hold its other shards.
        may_take_extra_steps: False while steps are timed.
        ranks_in_state: The number of live ranks that the rule's state was computed with.
    """

    is_asynchronous = is_on_timeline = is_retired = False
    is_syncing = may_warn_of_ddp = may_take_extra_steps = True
    replica: Replica | None = None
    failure: str | None = None
    _steps_without_hook = 0

    def __init__(
        self,
        group: Group,
        inner: InnerOptimizer,
        plan: Plan,
        clock: Clock,
        choose_matrix: ChooseMatrix,
    ) -> None:
        self.runtime, self.group, self.inner = current(), group, inner
        self.plan, self.clock, self._overlaps = plan, clock, plan.overlaps
        self.number = group.optimizers_made = group.optimizers_made + 1
        self.name = name = f"optimizer {self.number}"
        self.ranks_in_state = len(group.view.ranks)
        self._join = join = self.runtime.part(Join, group)
        deadline = None if plan.deadline is None else Deadline(plan.deadline)
        meters: dict[str, DistanceMeter] | None = None
        if plan.measures_distance:
            meters = defaultdict(partial(DistanceMeter, group.rank))
        gossip = Gossip(group, name, choose_matrix, plan.codec, deadline, join.is_open, meters)
        gossip.is_polled = plan.extra_steps > 0
        self.pipeline = Pipeline(plan, clock, gossip, inner)
        self.state = ReplicaState(group, name, inner)
        self.gifts: list[list[torch.Tensor]] = []
        self.last_mean: dict[str, torch.Tensor] = {}
        self.changes = OutsideChanges(group, plan, clock, inner, self.pipeline)
        self._guard = NonfiniteGuard(group, inner, self.state, plan.repairs_nonfinite)
        self._before_pass: Callable[[], None] = lambda: None
        self._on_iteration: Callable[[], None] = lambda: None
        self._hooks = Hooks()
        self._hooks.before_forward(inner.modules, self._on_forward)
        self._hooks.after_load(inner.modules, self._on_load)
        self._look_for_compiled_models()

    @property
    def has_equal_replicas(self) -> bool:
        return self.plan.rule.averages_gradients

    def watch(self, before_pass: Callable[[], None], on_iteration: Callable[[], None]) -> None:
        """Set what runs before each pass and step, and when a followed rank begins an iteration."""
        self._before_pass, self._on_iteration = before_pass, on_iteration

    def parameters(self) -> list[torch.Tensor]:
        """Return the parameters that gossip, and add hooks to any that have just been unfrozen."""
        parameters = self.inner.parameters()
        if self.has_equal_replicas or self.clock.counts_passes:
            self._hooks.after_gradient(parameters, self._on_gradient)
        return parameters

    def broadcast_model(self) -> None:
        self.changes.broadcast_model(later_too=not self.is_asynchronous)

    # A step

    def step(
        self,
        closure: Closure | None,
        options: dict[str, Any],
        scaling: Scaling,
        errors: list[Exception],
    ) -> Any:
        """Take one step and return the loss. The inner optimizer's exceptions go into `errors`."""
        if self.failure is not None:
            raise BluefogError(
                f"this optimizer cannot go on, because {self.failure}. Load a checkpoint or make "
                "a new optimizer on all ranks."
            )
        self._begin_pass_or_step()
        self._guard.begin_step(self.clock.steps + 1)
        loss = None
        if closure is not None and self.inner.evaluates_closure_once():
            with torch.enable_grad():
                loss, closure = run_user_code(closure), None
        is_due = self.clock.is_due(pass_is_coming=closure is not None) or bool(self.pipeline.early)
        can_update, closure = self._prepare_gradients(is_due, closure, scaling, errors)
        closure = self._weigh_gradients(closure)
        if closure is None:
            can_update = self._guard.allows_update(scaling.found_inf) and can_update
        else:
            closure = self._guard.screened(closure)
        if self._guard.is_suspicious:
            self.repair_values()
        update = partial(self._update, closure, options) if can_update else None
        has_time = self.may_take_extra_steps and self.clock.extra_steps < self.plan.extra_steps
        if has_time and self.pipeline.would_wait():
            result = self._take_extra_step(update, errors, has_closure=closure is not None)
        else:
            result = self._run_rule(is_due, update, errors, has_closure=closure is not None)
            self._keep_pace()
            self.changes.coverage.after_step()
        return result if loss is None else loss

    def _take_extra_step(
        self, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        """Update the parameters while the neighbors' values are on their way. No peer is told."""
        self.clock.extra_steps += 1
        self.changes.detector.before_step()
        try:
            return self.pipeline.update_only(self.parameters(), update, has_closure, errors)
        finally:
            self.changes.detector.after_step()

    # Ranks with different numbers of samples

    def set_samples(self, samples: float) -> None:
        """Note the count for the next step. The ranks of a replica must weigh their step alike."""
        total = samples if self.replica is None else self.replica.sum(samples)
        self.pipeline.corrections.weights.coming = total

    def _begin_counting(self) -> None:
        """At the first count, let all ranks agree on the mean."""
        weights = self.pipeline.corrections.weights
        if weights.coming is not None and not weights.mean:
            self._join.announce(self.number, Event.SAMPLES)
            self._agree_on_samples(weights.coming)

    def _agree_on_samples(self, own: float) -> None:
        mean = mean_of(self.group, own, f"{self.name}, the first count of samples")
        # Some ranks may have started this step's round already.
        self.pipeline.corrections.weights.start(own, mean, self.clock.rounds + 1)

    def _weigh_gradients(self, closure: Closure | None) -> Closure | None:
        """Multiply the gradients by this rank's weight, now or after each call of the closure."""
        if closure is None:
            self.inner.scale_gradients(self._take_weight())
            return None
        weight = cache(self._take_weight)  # The closure itself may give the count.

        def evaluate() -> Any:
            loss = closure()
            self.inner.scale_gradients(weight())
            # A line search compares the loss with the gradient.
            is_compared = isinstance(self.inner.optimizer, torch.optim.LBFGS) and weight() != 1
            return loss * weight() if is_compared else loss

        return evaluate

    def _take_weight(self) -> float:
        self._begin_counting()
        return self.pipeline.corrections.weights.take()

    def _begin_pass_or_step(self) -> None:
        self._before_pass()
        self.take_changes()

    def take_changes(self) -> None:
        """Act on what the script has done to the parameters. New ones need all ranks."""
        if self.changes.report():
            self._on_new_parameters()

    def _on_new_parameters(self) -> None:
        self.state.find_buffers()
        self._hooks.after_load(self.inner.modules, self._on_load)

    def _prepare_gradients(
        self, is_due: bool, closure: Closure | None, scaling: Scaling, errors: list[Exception]
    ) -> tuple[bool, Closure | None]:
        """Return whether the gradients are usable, and the closure for the inner optimizer."""
        # Such a rule never reads the gradients, so it need not know whether they have overflowed.
        is_blind = self.plan.is_stateless and not self.has_equal_replicas
        if is_blind and closure is None and self.inner.leave_scaling_to_the_step(scaling):
            return True, None
        return self.inner.unscale_gradients(scaling), closure

    def _update(self, closure: Closure | None, options: dict[str, Any]) -> Any:
        step = partial(self._step_inner, options)
        return self.pipeline.corrections.update(self.inner.parameters(), closure, step)

    def _step_inner(self, options: dict[str, Any], closure: Closure | None) -> Any:
        with self.inner.copies.stepping():
            loss = self.inner.step(closure, options)
            if self.plan.needs == "column stochastic":  # A neighbor cannot take w without U.
                self.repair_values()
            return loss

    def _run_rule(
        self, is_due: bool, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        """Run the pipeline and count the step. Without `update`, this rank only mixes."""
        pipeline, gossip, inner = self.pipeline, self.pipeline.gossip, self.inner
        if has_closure:
            self.clock.on_closure()
        self._join.announce(self.number, Event.MIXING_STEP if is_due else Event.LOCAL_STEP)
        if self.ranks_in_state != len(self.group.view.ranks):
            self.ranks_in_state = len(self.group.view.ranks)
            pipeline.restart()
        parameters = self.parameters()
        self.changes.detector.before_step()
        gossip.has_begun_round = pipeline.early is not None
        if is_due and self._overlaps and not gossip.has_begun_round:
            self._steps_without_hook += 1
            if self._steps_without_hook.bit_count() == 1:  # The search is slow, so back off.
                self._look_for_compiled_models()
        counts_as_step = True
        try:
            self._show_on_timeline("step")
            if inner.is_sharded:
                inner.shard_gradients = ShardGradients(inner.whole_parameters())
            loss = pipeline.run_step(parameters, is_due, update, has_closure, errors)
            if is_due and not (self.has_equal_replicas or self.is_asynchronous):
                pipeline.mix_fast_sequence(parameters)
        except BaseException as error:
            # If this rank has sent nothing, its peers still wait for it in the current round.
            counts_as_step = gossip.has_begun_round or not is_due
            if not self.plan.survives_a_broken_step:
                self.failure = f"an earlier step broke off halfway, with {error!r}"
            raise
        finally:
            inner.shard_gradients.release()
            self.changes.detector.after_step()
            if counts_as_step:
                self.clock.count_step(is_due)
            self._show_on_timeline(None)
        if gossip.has_sent_nonfinite or self._guard.is_suspicious:
            gossip.has_sent_nonfinite = False
            self.repair_values()
        return loss

    def synchronize(self) -> None:
        """Finish now the communication that the next step would do before its update."""
        if self._overlaps and (self.pipeline.early or self.clock.is_due()):
            self.pipeline.finish_early(self.parameters(), is_stale=False)
            self.clock.rounds += 1
            self.clock.passes = 0

    # Healing

    def repair_values(self, must_succeed: bool = True) -> None:
        """Take a neighbor's parameters or buffers, if this rank's have NaN or infinity."""
        if self._guard.check_values(must_succeed):
            self._after_healing()

    def _keep_pace(self) -> None:
        """Take a neighbor's model if the neighbors keep going on without this rank."""
        deadline = self.pipeline.gossip.deadline
        if deadline is not None and deadline.missed >= _MISSED_BEFORE_HEALING:
            deadline.missed = 0.0
            if self.state.heal([deadline.ahead]):
                event = "has taken a neighbor's model, because it keeps missing the deadline"
                self.state.log(event, f"at step {self.clock.steps}")
                self._after_healing()

    def _after_healing(self) -> None:
        self.pipeline.forget_values(self.parameters())

    # Ranks with different numbers of batches

    def join(self) -> Iterator[None]:
        """Yield to the body of `optimizer.join()`, and then follow the ranks that still train."""
        self.take_changes()
        with self._join.block(self.number, self._on_event):
            yield

    def announce(self, event: Event, can_wait: bool) -> bool:
        """Tell the ranks that have run out of batches of an event. Return False outside a join."""
        self._join.announce(self.number, event, can_wait)
        return self._join.has_block_of(self.number)

    def _on_event(self, event: Event) -> None:
        if event is Event.ITERATION:
            self._on_iteration()
        elif event is Event.SAMPLES:
            self._agree_on_samples(0.0)
        else:
            self._follow(event)

    def _follow(self, event: Event) -> None:
        """Take part in another rank's step, after this rank has run out of batches."""
        self._run_rule(event is Event.MIXING_STEP, update=None, errors=[], has_closure=False)

    # Ranks that come and go

    def finish_exchanges(self) -> None:
        """Wait for the exchanges that outlast a step, before this rank pauses for newcomers."""
        self.pipeline.finish_exchanges()

    def make_room_for_newcomers(self) -> None:
        """Prepare for the ranks that have just been admitted, while no rank trains."""

    def restart(self, drops_next_round: bool) -> None:
        """Let the rule begin anew with the next step, on all ranks, after newcomers have come.

        A pass of another optimizer may have started that step's exchange, without the newcomers.
        """
        if drops_next_round:
            self.pipeline.finish_early(self.parameters(), is_stale=True)
        self.ranks_in_state = 0

    def take_gifts(self) -> None:
        """Move the parameters halfway to those of each rank that has left."""
        while self.gifts:
            pairs = list(zip(self.parameters(), gift := self.gifts.pop(), strict=False))
            if is_finite(gift) and all(own.shape == other.shape for own, other in pairs):
                with torch.no_grad(), self.inner.copies.following():
                    for own, other in pairs:
                        own.lerp_(other.to(own), 0.5)
                self.changes.detector.after_step()  # This is training, and not a replacement.

    # What `saved_state.py` and `averaging.py` need of the subclasses

    def own_state(self) -> dict[str, Any]:
        """Return what a subclass adds to the saved state."""
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        """Take that back from the whole state."""

    def receive_what_is_in_transit(self) -> None:
        """Take in what belongs to the parameters, before they are saved. All ranks call this."""

    def weighted_parameters(self) -> list[torch.Tensor]:
        """Return the parameters in whose mean this rank counts by its push-sum weight."""
        return self.parameters() if isinstance(self.plan.rule, PushSum) else []

    def settle(self, consume: bool) -> list[tuple[list[torch.Tensor], float]]:
        """Add everything that is in transit to those parameters. All ranks must call this.

        Args:
            consume: Whether to use up what was in transit. If not, the caller must restore the
                parameters.

        Returns:
            Lists of the parameters, each with its new weight.
        """
        return [(self.parameters(), float(self.pipeline.rule_state.get("weight", 1)))]

    # What other optimizers and the lower layers need

    def gossiping_ids(self) -> set[int]:
        return self.inner.trained

    def local_ids(self) -> set[int]:
        parameters = self.inner.all_parameters()
        return {id(parameters[position]) for position in self.inner.local_positions()}

    def holds_the_topology(self) -> bool:
        return False

    def before_making_equal(self, group: Group, tensors: list[torch.Tensor]) -> None:
        if not self.has_equal_replicas and set(group.ranks).issuperset(self.group.ranks):
            self.changes.before_making_equal(tensors)

    def make_room_for_a_newer_optimizer(self) -> None:
        if not self.clock.counts_passes:  # Counting passes needs the hooks.
            self.retire()

    def retire(self) -> None:
        """Stop reacting to the model. Synchronous gossip still works then, but without overlap."""
        self._hooks.remove()
        self.is_retired = True

    # The model's hooks

    def _on_forward(self, module: torch.nn.Module) -> None:
        if self._is_training(module):
            ddp = DistributedDataParallel._active_ddp_module
            if ddp is not None and self.may_warn_of_ddp:
                self.may_warn_of_ddp = False
                warn_if_gossip_is_idle(replica_under(ddp), self.group, stacklevel=1)
            self._start_early_mix()
            self.clock.on_forward()
            self._show_on_timeline("forward and backward")

    def _look_for_compiled_models(self) -> None:
        if self._overlaps and not self.clock.counts_passes:
            self._hooks.before_compiled_forward(self.inner.modules, self._on_compiled_forward)

    def _on_compiled_forward(self, module: torch.nn.Module) -> None:
        if self._is_training(module):
            self._start_early_mix()

    def start_gossip(self) -> None:
        """Start the next step's exchange, as a training pass of the model would."""
        if self.failure is None and not self.runtime.averaged_blocks:
            self._start_early_mix()

    def _start_early_mix(self) -> None:
        pipeline, detector = self.pipeline, self.changes.detector
        if pipeline.is_in_step:
            return
        self._begin_pass_or_step()
        detector.before_pass()
        if pipeline.early is None:
            parameters = self.parameters()
            is_due = self._overlaps and self.clock.is_due(pass_is_coming=True)
            if is_due and self.runtime.gpus.may_overlap(self.group, parameters):
                if self.plan.codec.has_state:
                    detector.before_snapshot()
                pipeline.start_early(parameters)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.clock.on_gradient(self.inner.modules)

    def _on_load(self, module: torch.nn.Module) -> None:
        if not self.runtime.averaged_blocks:  # `averaged` will put the old values back.
            self.changes.on_load(module)
            self.state.allow_infinity(module.parameters(recurse=False))

    def _is_training(self, module: torch.nn.Module) -> bool:
        """Return whether a forward pass of the module begins a training pass."""
        is_recomputing = is_in_backward()  # Activation checkpointing repeats forward passes.
        is_paused = is_recomputing or self.runtime.averaged_blocks or self.failure is not None
        return module.training and torch.is_grad_enabled() and self._is_live() and not is_paused

    def _is_live(self) -> bool:
        """Return False after a shutdown, and in a forked child process."""
        return slot.get().runtime is self.runtime

    def _show_on_timeline(self, activity: str | None) -> None:
        """End this optimizer's current activity on the timeline, and begin the given one."""
        if self.group.engine.timeline is not None and self._is_live():
            timeline_end_activity(row := f"{self.name} {self.group.id}".rstrip())
            if self.is_on_timeline and activity:
                timeline_start_activity(row, activity)
