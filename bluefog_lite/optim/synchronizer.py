"""The synchronizer, which decides when an optimizer communicates and runs its update rule.

The wrapper hands each `step()` to its synchronizer, and the model's hooks report to it. The class
in this module does synchronous gossip. Its subclasses add gradient allreduce (`gradient_sync.py`)
and gossip through windows (`asynchronous.py`).

No part of a synchronizer may hold a strong reference to the synchronizer or to the wrapper. An
optimizer that the script has dropped must lose its hooks at once, and not at some later garbage
collection that comes at a different time on each rank.
"""

import bisect
import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from bluefog_lite.api.diagnostics import timeline_end_activity, timeline_start_activity
from bluefog_lite.engine.reentry import run_user_code
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.group.group import Group
from bluefog_lite.optim.agreement import gather_rows
from bluefog_lite.optim.coverage import Coverage
from bluefog_lite.optim.gossip import Clock, Fragment, Gossip, PendingMix
from bluefog_lite.optim.gossip_round import Codec, MixingMatrix
from bluefog_lite.optim.hooks import Hooks, is_in_backward
from bluefog_lite.optim.inner import Closure, InnerOptimizer, Scaling
from bluefog_lite.optim.new_parameters import NewParameters
from bluefog_lite.optim.nonfinite import NonfiniteGuard
from bluefog_lite.optim.references import without_references
from bluefog_lite.optim.repair import Repair
from bluefog_lite.optim.replacements import ReplacementDetector
from bluefog_lite.optim.replicas import ShardGradients, local, replica_under, warn_if_gossip_is_idle
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.corrected import PushSum
from bluefog_lite.optim.rules.outer import migrated
from bluefog_lite.optim.rules.streaming import Streaming
from bluefog_lite.optim.running_step import RunningStep
from bluefog_lite.optim.slow_links import WaitMonitor
from bluefog_lite.optim.transfer import is_finite
from bluefog_lite.optim.uneven_inputs import Event, Join
from bluefog_lite.runtime.state import current, slot

ChooseMatrix = Callable[[int], MixingMatrix | None]

_STEPS_BETWEEN_MIXES_OF_Z = 16


def _do_nothing() -> None:
    pass


class Synchronizer:
    """Keeps one optimizer in step with the same optimizer on the other ranks.

    Attributes:
        group: The ranks that train together.
        number: The optimizer's number in its group, which is the same on all ranks.
        is_asynchronous: Whether the ranks may take different numbers of steps.
        is_on_timeline: Whether to add the training passes and the steps to the timeline.
        is_syncing: False inside `no_sync`, which matters only to gradient allreduce.
        is_retired: Whether a newer optimizer has taken over the parameters.
        may_warn_of_ddp: Whether to check, in a forward pass, for a DDP around the model.
        _early: The mix that a forward pass has started, until the next step takes it over. During a
            step it is empty, and not None, so that a closure's forward passes start nothing.
        _failure: The reason why the optimizer can take no more steps, or None.
        _ranks_in_state: The number of live ranks that the rule's state was computed with.
    """

    is_asynchronous = is_on_timeline = is_retired = False
    is_syncing = may_warn_of_ddp = True
    _early: PendingMix | None = None
    _failure: str | None = None
    _round_of_last_load: int | None = None
    _steps_without_hook = 0

    def __init__(
        self,
        group: Group,
        inner: InnerOptimizer,
        rule: UpdateRule,
        clock: Clock,
        choose_matrix: ChooseMatrix,
        codec: Codec,
    ) -> None:
        self.runtime, self.group = current(), group
        self.number = group.optimizers_made = group.optimizers_made + 1
        self.name = name = f"optimizer {self.number}"
        self._inner, self._rule, self._clock = inner, rule, clock
        self._ranks_in_state = len(group.view.ranks)
        self._join = group.join = group.join or Join(group)
        self._detector = detector = ReplacementDetector(inner)
        self._repair = Repair(group, name, inner)
        self.guard = NonfiniteGuard(group, inner, self._repair)
        self.new_parameters = NewParameters(group, inner)
        self._coverage = Coverage(group, inner)
        self._made_equal: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.gossip = Gossip(group, name, clock, choose_matrix, codec, detector)
        self.wait_monitor = WaitMonitor(group, name)
        self._before_pass = self._on_iteration = _do_nothing
        self._hooks = Hooks()
        self._hooks.before_forward(inner.modules, self._on_forward)
        self._hooks.after_load(inner.modules, self._on_load)
        self._look_for_compiled_models()

    @property
    def inner(self) -> InnerOptimizer:
        return self._inner

    @property
    def has_equal_replicas(self) -> bool:
        return self._rule.averages_gradients

    @property
    def has_begun_next_round(self) -> bool:
        return bool(self._early)

    def watch(self, before_pass: Callable[[], None], on_iteration: Callable[[], None]) -> None:
        """Set what runs before each pass and step, and when a followed rank begins an iteration."""
        self._before_pass, self._on_iteration = before_pass, on_iteration

    def parameters(self) -> list[torch.Tensor]:
        """Return the parameters that gossip, and add hooks to any that have just been unfrozen."""
        parameters = self._inner.parameters()
        if self._rule.averages_gradients or self._clock.counts_passes:
            self._hooks.after_gradient(parameters, self._on_gradient)
        return parameters

    def step(
        self,
        closure: Closure | None,
        options: dict[str, Any],
        scaling: Scaling,
        errors: list[Exception],
    ) -> Any:
        """Take one step and return the loss. The inner optimizer's exceptions go into `errors`."""
        if self._failure is not None:
            raise BluefogError(
                f"this optimizer cannot go on, because {self._failure}. Load a checkpoint or make "
                "a new optimizer on all ranks."
            )
        self._before_pass()
        self._notice_changes()
        self.guard.begin_step(self._clock.steps + 1)
        loss = None
        if closure is not None and self._inner.evaluates_closure_once():
            with torch.enable_grad():
                loss, closure = run_user_code(closure), None
        is_due = self._clock.is_due(pass_is_coming=closure is not None) or bool(self._early)
        can_update, closure = self._prepare_gradients(is_due, closure, scaling, errors)
        if closure is None:
            can_update = self.guard.allows_update(scaling.found_inf) and can_update
        else:
            closure = self.guard.screened(closure)
        if self.guard.is_suspicious:
            self.repair_values()
        update = partial(self._update, closure, options) if can_update else None
        result = self._run_rule(is_due, update, errors, has_closure=closure is not None)
        if (deadline := self.gossip.deadline) and self._repair.keep_pace(deadline):
            self._after_repair()
        self._coverage.after_step()
        self.wait_monitor.after_step()
        return result if loss is None else loss

    def _update(self, closure: Closure | None, options: dict[str, Any]) -> Any:
        with self._inner.copies.stepping():
            loss = self._inner.step(closure, options)
            if isinstance(self._rule, PushSum):  # A neighbor cannot leave out U and still take w.
                self.repair_values()
            return loss

    def repair_values(self, must_succeed: bool = True) -> None:
        """Take a neighbor's parameters or buffers, if this rank's have NaN or infinity."""
        if self.guard.check_values(must_succeed):
            self._after_repair()

    def _after_repair(self) -> None:
        """Forget whatever was computed from the values that a neighbor's have replaced."""
        self._note_replaced(self.parameters())
        if self._early:
            self._early.is_stale = True
        for each in tree_leaves(self.gossip.state):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                each.nan_to_num_(0.0, 0.0, 0.0)

    def _note_replaced(self, parameters: list[torch.Tensor]) -> None:
        if self._rule.remembers_parameters and self._clock.steps:
            self._detector.note_replaced(parameters)

    def before_making_equal(self, group: Group, tensors: list[torch.Tensor]) -> None:
        """Record which parameters lie within tensors that a global operation will overwrite."""
        if self.has_equal_replicas or not set(group.ranks).issuperset(self.group.ranks):
            return
        spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors)
        needs_old_values = isinstance(self._rule, Streaming) and self._clock.steps
        for x in self._inner.parameters():
            index = bisect.bisect(spans, (start := x.data_ptr(), float("inf"))) - 1
            if index >= 0 and start + x.nbytes <= spans[index][1] and id(x) not in self._made_equal:
                self._made_equal[id(x)] = x, x.detach().clone() if needs_old_values else None

    def _notice_changes(self) -> None:
        """Before a pass or a step, act on parameters that are new, or that were made equal."""
        self._keep_equal()
        if new := self.new_parameters.take():
            self._made_equal.clear()
            self._on_new_parameters(new)

    def _on_new_parameters(self, new: list[torch.Tensor]) -> None:
        resized = [each for each in new if id(each) in self._inner.resized]
        self._note_replaced(resized)
        if resized and self._early:
            self._early.is_stale = True
        self._repair.find_buffers()
        self._hooks.after_load(self._inner.modules, self._on_load)

    def _keep_equal(self) -> None:
        if not self._made_equal:
            return
        made_equal, self._made_equal = self._made_equal, {}
        parameters = [x for x, _ in made_equal.values()]
        if self._early:
            self._early.kept = [*self._early.kept, *parameters]
        if not isinstance(self._rule, Streaming):
            self._note_replaced(parameters)
            return
        moves = {}
        for position, x in enumerate(self._inner.all_parameters()):
            old = made_equal.get(id(x), (x, None))[1]
            if old is not None and old.shape == x.shape:
                moves[position] = x.detach() - old
        self._rule.keep_equal(self.gossip.state, moves)

    def _prepare_gradients(
        self, is_due: bool, closure: Closure | None, scaling: Scaling, errors: list[Exception]
    ) -> tuple[bool, Closure | None]:
        """Return whether the gradients are usable, and the closure for the inner optimizer."""
        rule = self._rule
        # Such a rule never reads the gradients, so it need not know whether they have overflowed.
        is_blind = rule._has_independent_state and not rule.averages_gradients
        if is_blind and closure is None and self._inner.leave_scaling_to_the_step(scaling):
            return True, None
        return self._inner.unscale_gradients(scaling), closure

    def _run_rule(
        self, is_due: bool, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        """Run the update rule and count the step. Without `update`, this rank only mixes."""
        rule, gossip = self._rule, self.gossip
        if has_closure:
            self._clock.on_closure()
        self._join.announce(self.number, Event.MIXING_STEP if is_due else Event.LOCAL_STEP)
        if self._ranks_in_state != len(self.group.view.ranks):
            self._ranks_in_state = len(self.group.view.ranks)
            if not gossip.codec.repairs_state:
                rule.restart(gossip.state)
        early, self._early = self._early, PendingMix()
        gossip.has_begun_round = bool(early)
        step, counts_as_step = None, True
        try:
            self._show_on_timeline("step")
            parameters = self.parameters()
            if self._inner.is_sharded:
                self._inner.shard_gradients = ShardGradients(self._inner.whole_parameters())
            self._look_at(parameters, self._detector.before_step)
            if is_due and rule.overlaps and not early:  # No forward hook has fired.
                early = gossip.start(parameters)
                self._steps_without_hook += 1
                if self._steps_without_hook.bit_count() == 1:  # The search is slow, so back off.
                    self._look_for_compiled_models()
            step = RunningStep(
                parameters, is_due, rule, self._inner, gossip, early, update, has_closure, errors
            )
            with self._inner.copies.following():
                step.run()
            if is_due and not (self.has_equal_replicas or self.is_asynchronous):
                self._mix_fast_sequence(parameters)
        except BaseException as error:
            # If this rank has sent nothing, its peers still wait for it in the current round.
            counts_as_step = gossip.has_begun_round or not is_due
            if step is not None and not rule._has_independent_state:
                self._failure = f"an earlier step broke off halfway, with {error!r}"
            raise
        finally:
            self._early = None
            self._inner.shard_gradients.release()
            if rule.remembers_parameters:
                self._detector.after_step()
            if counts_as_step:
                self._clock.count_step(is_due)
            self._show_on_timeline(None)
        if gossip.has_sent_nonfinite or self.guard.is_suspicious:
            gossip.has_sent_nonfinite = False
            self.repair_values()
        return step.loss

    def _mix_fast_sequence(self, parameters: list[torch.Tensor]) -> None:
        """Now and then mix a schedule-free optimizer's z, which would otherwise drift apart."""
        round, rest = divmod(
            self._clock.rounds, -(-_STEPS_BETWEEN_MIXES_OF_Z // self._clock.period)
        )
        if not rest and (sequence := self._inner.copies.fast_sequence(parameters)):
            mix = self.gossip.start(sequence, fragment=Fragment("z", round), measured=0)
            mix.finish()
            mix.wait()

    def _look_at(self, parameters: list[torch.Tensor], detect: Callable[[], None]) -> None:
        """Before a step or its snapshot, notice what the script has done to the parameters."""
        if self._rule.remembers_parameters:
            detect()
        if self._clock.steps == 0 and not self._rule._mixes_fragments:
            self.gossip.begin(parameters)

    def synchronize(self) -> None:
        """Finish now the communication that the next step would do before its update."""
        if self._rule.overlaps and (self._early or self._clock.is_due()):
            self._finish_early_mix(is_stale=False)
            self._clock.rounds += 1
            self._clock.passes = 0

    def _finish_early_mix(self, is_stale: bool) -> None:
        """Finish the mix that the forward pass has started, after starting it if necessary."""
        mix, self._early = self._early or self.gossip.start(self.parameters()), None
        mix.is_stale |= is_stale
        with self._inner.copies.following():
            mix.finish()
        mix.wait()

    def join(self) -> Iterator[None]:
        """Yield to the body of `optimizer.join()`, and then follow the ranks that still train."""
        with self._join.block(self.number, self._on_event):
            yield

    def announce(self, event: Event) -> bool:
        """Tell the ranks that have run out of batches of an event. Return False outside a join."""
        self._join.announce(self.number, event)
        return self._join.has_block_of(self.number)

    def _on_event(self, event: Event) -> None:
        if event is Event.ITERATION:
            self._on_iteration()
        else:
            self._follow(event)

    def _follow(self, event: Event) -> None:
        """Take part in another rank's step, after this rank has run out of batches."""
        self._run_rule(event is Event.MIXING_STEP, update=None, errors=[], has_closure=False)

    def retire(self) -> None:
        """Stop reacting to the model. Synchronous gossip still works then, but without overlap."""
        self._hooks.remove()
        self.is_retired = True

    def finish_exchanges(self) -> None:
        """Wait for the exchanges that outlast a step, before this rank pauses for newcomers."""
        self._rule._finish_exchanges()

    def make_room_for_newcomers(self) -> None:
        """Prepare for the ranks that have just been admitted, while no rank trains."""

    def state_for_a_newcomer(self) -> dict[str, Any]:
        state = self.state_dict()
        del state["rank"]
        state["rule"] = without_references(state["rule"])
        self._rule.restart(state["rule"])
        return state

    def restart(self, drops_next_round: bool) -> None:
        """Let the rule begin anew with the next step, on all ranks, after newcomers have come.

        A pass of another optimizer may have started that step's exchange, without the newcomers.
        """
        if drops_next_round:
            self._finish_early_mix(is_stale=True)
        self._ranks_in_state = 0

    @torch.no_grad()
    def average_with(self, others: list[torch.Tensor]) -> None:
        """Move the parameters halfway to those of a rank that has left."""
        pairs = list(zip(self.parameters(), others, strict=False))
        if is_finite(others) and all(own.shape == other.shape for own, other in pairs):
            with self._inner.copies.following():
                for own, other in pairs:
                    own.lerp_(other.to(own), 0.5)
            if self._rule.remembers_parameters:  # This is a part of training, not a replacement.
                self._detector.after_step()

    def state_dict(self) -> dict[str, Any]:
        """Return the state that the wrapper adds to the inner optimizer's state dict."""
        self._keep_equal()
        self._rule._finish_exchanges()
        clock, inner = self._clock, self._inner
        state: dict[str, Any] = {"steps": clock.steps, "rounds": clock.rounds}
        state.update(passes=clock.passes, rule=self.gossip.state)
        state.update(ranks=self._ranks_in_state, rank=self.group.engine.rank)
        state |= {"group": list(self.group.ranks)} if self.group.id else {}
        state["trained"] = [id(each) in inner.trained for each in inner.all_parameters()]
        state |= {"copies": sorted(inner.copies.names)} if inner.copies.names else {}
        if self._rule.remembers_parameters:
            state["samples"] = self._detector.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the result of `state_dict`. With an empty dict, gossip starts from round 0."""
        self._keep_equal()
        self._rule._finish_exchanges()
        self._inner.copies.names.update(state.get("copies", ()))
        if state and state.get("group") != (list(self.group.ranks) if self.group.id else None):
            warnings.warn("this state is from another group: gossip starts anew", stacklevel=3)
            state = {}  # The rule's state and the round are valid only among the same ranks.
        clock, rank, rule_state = self._clock, self.group.engine.rank, state.get("rule", {})
        clock.steps, clock.rounds = state.get("steps", 0), state.get("rounds", 0)
        clock.passes = state.get("passes", 0)
        if rule_state and state.get("rank", rank) != rank and not self._rule._has_independent_state:
            warnings.warn(
                f"rank {rank} is loading the optimizer state of rank {state['rank']}, but this "
                "algorithm is only right if each rank gets its own. Use bf.save_checkpoint, or "
                "save each rank's state under a key of its own.",
                stacklevel=3,
            )
        # `broadcast_optimizer_state` hands the same dict back, which does not repair a failure.
        if rule_state is not self.gossip.state:
            self._failure = None
        self.gossip.state = copy.deepcopy(rule_state)
        self._ranks_in_state = state.get("ranks", len(self.group.view.ranks))
        flagged = zip(self._inner.all_parameters(), state.get("trained", ()), strict=False)
        self._inner.trained.update(id(parameter) for parameter, flag in flagged if flag)
        if isinstance(self._rule, Streaming):
            positions = enumerate(self._inner.parameters_by_position())
            trained = [position for position, x in positions if x is not None]
            self.gossip.state = migrated(self.gossip.state, trained)
        self._detector.load_state_dict(state.get("samples", {}))
        if self._early:
            self._early.is_stale = True

    def before_checkpoint(self, is_loading: bool) -> None:
        """Bring the ranks to a state that can be saved or replaced. All ranks must call this."""
        if not (is_loading or self.runtime.averaged_blocks):
            self.repair_values(must_succeed=False)
        rows = gather_rows(self.group, [bool(self._early), bool(self._failure), self._clock.rounds])
        have_started, have_failed, last_round = map(max, zip(*rows.values(), strict=True))
        behind = [
            self.group.ranks[r]
            for r, (began, _, round) in rows.items()
            if began and round < last_round
        ]
        if behind and not is_loading and not self.is_asynchronous:
            # Small messages need no answer, so the peers were able to finish that round alone.
            raise MismatchError(
                f"save_checkpoint: the ranks {behind} have begun a step that the others have "
                "finished. If ranks have different numbers of batches, or skip some, put the "
                "training loop in `with optimizer.join():`."
            )
        if is_loading and have_started:
            self._finish_early_mix(is_stale=True)
        if have_failed:  # The ranks' states no longer fit together, and must not be saved so.
            self._rule.restart(self.gossip.state)

    def weighted_parameters(self) -> list[torch.Tensor]:
        """Return the parameters in whose mean this rank counts by its push-sum weight."""
        return self.parameters() if isinstance(self._rule, PushSum) else []

    def settle(self, consume: bool) -> list[tuple[list[torch.Tensor], float]]:
        """Add everything that is in transit to those parameters. All ranks must call this.

        Args:
            consume: Whether to use up what was in transit. If not, the caller must restore the
                parameters.

        Returns:
            Lists of the parameters, each with its new weight.
        """
        return [(self.parameters(), float(self.gossip.state.get("weight", 1)))]

    def _on_forward(self, module: torch.nn.Module) -> None:
        if self._is_training(module):
            ddp = DistributedDataParallel._active_ddp_module
            if ddp is not None and self.may_warn_of_ddp:
                self.may_warn_of_ddp = False
                warn_if_gossip_is_idle(replica_under(ddp), self.group, stacklevel=1)
            self._start_early_mix()
            self._clock.on_forward()
            self._show_on_timeline("forward and backward")

    def _look_for_compiled_models(self) -> None:
        if self._rule.overlaps and not self._clock.counts_passes:
            self._hooks.before_compiled_forward(self._inner.modules, self._on_compiled_forward)

    def _on_compiled_forward(self, module: torch.nn.Module) -> None:
        if self._is_training(module):
            self._start_early_mix()

    def start_gossip(self) -> None:
        """Start the next step's exchange, as a training pass of the model would."""
        if self._failure is None and not self.runtime.averaged_blocks:
            self._start_early_mix()

    def _start_early_mix(self) -> None:
        self._before_pass()
        self._notice_changes()
        if self._rule.remembers_parameters:
            self._detector.before_pass()
        if self._early is None:
            parameters = self.parameters()
            if self._rule.overlaps and self._clock.is_due(pass_is_coming=True):
                if self.gossip.codec.has_state:
                    self._look_at(parameters, self._detector.before_snapshot)
                self._early = self.gossip.start(parameters)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._clock.on_gradient(self._inner.modules)

    def _on_load(self, module: torch.nn.Module) -> None:
        if self.runtime.averaged_blocks:  # `averaged` will put the old values back.
            return
        self._coverage.forget()
        self._detector.note_load(map(local, module.parameters(recurse=False)))
        round, last = self._clock.rounds, self._round_of_last_load
        if self._early and last != round:
            self._round_of_last_load = round
            # Meta-learning restores its weights within every pass, and must still mix.
            if last != round - 1 or self.gossip.has_sent_nonfinite:
                self._early.is_stale = True

    def _is_training(self, module: torch.nn.Module) -> bool:
        """Return whether a forward pass of the module begins a training pass."""
        is_recomputing = is_in_backward()  # Activation checkpointing repeats forward passes.
        is_paused = is_recomputing or self.runtime.averaged_blocks or self._failure is not None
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
