"""The one wrapper: it owns the hooks, the buckets, the overlap and the state, for every rule."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from bluefog_lite.compute.scattered import has_nonfinite
from bluefog_lite.engine.reentry import guarded, guarded_block
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.ops.snapshots import Buckets, Correction, Void
from bluefog_lite.optim.agreement import gather_rows
from bluefog_lite.optim.gradient_sync import Closure, GradientSync
from bluefog_lite.optim.gradients import GradientAverager
from bluefog_lite.optim.hooks import Hooks, is_in_backward
from bluefog_lite.optim.mailboxes import Mailboxes, Shares
from bluefog_lite.optim.models import Models, modules_of, shared_tensors
from bluefog_lite.optim.nonfinite import NonfiniteMonitor
from bluefog_lite.optim.replacements import ReplacementDetector
from bluefog_lite.optim.routes import Route
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.rules.momentum import MomentumRule
from bluefog_lite.optim.step import RunningStep
from bluefog_lite.optim.torch_checkpoint import combine_state, is_initializing_step, split_state
from bluefog_lite.optim.uneven_inputs import Event, Join
from bluefog_lite.runtime.barrier import barrier
from bluefog_lite.runtime.context import current, slot

_STATE_VERSION = 1


class Wrapper(GradientSync):
    """A subclass says when to communicate (`_is_due`), and with whom (`_route`)."""

    @guarded
    def __init__(self, optimizer: torch.optim.Optimizer, model: Models, rule: UpdateRule) -> None:
        super().__init__(optimizer)
        self._modules = modules_of(model)
        self._rule = rule
        self._context = context = current()
        context.optimizers_made += 1
        self._number = context.optimizers_made
        self._name = f"optimizer {self._number}"
        self._counters = {"steps": 0, "rounds": 0, "passes": 0}
        self._rule_state: dict[str, Any] = {}
        self._ranks_in_state = len(context.members.ranks)
        self._trained: set[int] = set()
        self._buckets = Buckets(context.engine)
        self._started: list[Correction] | None = None
        self._averager = GradientAverager(self._name, context.engine.mixer)
        self._detector = ReplacementDetector()
        self._nonfinite = NonfiniteMonitor(context.progress, self._name)
        self._has_begun_round = False
        self._join = context.join = context.join or Join()
        self._mailboxes: Mailboxes | None = None
        self._hooks = Hooks()
        self._hooks.before_forward(self._modules, self._on_forward)
        self._hooks.after_load(self._modules, self._on_load)
        self._last_load_in_a_pass: int | None = None  # its round
        mine = set(map(id, self._parameters()))
        for older in list(context.optimizers.values()):
            if mine.issuperset(older._trained):
                older._make_way()
        context.optimizers[self._number] = self

    @guarded
    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """Take one step of the update rule, which updates the parameters and communicates.

        Under a `GradScaler`, a rank whose gradients have overflowed skips its update but still
        mixes. If the inner optimizer raises an exception, the rank also still mixes, and the
        exception is raised at the end. That call counts as a step, and the next step works on all
        ranks.

        Args:
            closure: A function that evaluates the model, computes the gradients and returns the
                loss.
            **options: Keyword arguments for the inner optimizer's `step()`.

        Returns:
            The closure's loss, or else what the inner optimizer's `step()` returned.

        Raises:
            BluefogError: If an earlier step failed in a way that the rule cannot recover from. Load
                a checkpoint or make a new optimizer on all ranks.
        """
        if closure is None and is_initializing_step(self.optimizer):
            # A rule with its own momentum never gives the inner optimizer any state.
            return None if isinstance(self._rule, MomentumRule) else self.optimizer.step()
        errors: list[Exception] = []
        try:
            loss = self._take_step(closure, options, errors)
            if errors:
                raise errors[0]
        except BaseException:
            self._forget_scaler()
            errors.clear()  # their tracebacks refer to this list, and would keep tensors alive
            raise
        return loss

    def _take_step(
        self, closure: Closure | None, options: dict[str, Any], errors: list[Exception]
    ) -> Any:
        if self._failure is not None:
            raise BluefogError(
                f"this optimizer cannot go on, because {self._failure}. Load a checkpoint or make "
                "a new optimizer on all ranks."
            )
        loss = None
        if closure is not None and self._evaluates_once():
            with torch.enable_grad():
                loss, closure = closure(), None
        is_due = self._is_due(pass_is_coming=closure is not None) or bool(self._started)
        averages_now = self._rule.averages_gradients and is_due
        if averages_now and closure is None:
            has_gradients = self._complete_the_mean_gradients()
        else:
            has_gradients = self._unscale_gradients()
        if averages_now and closure is not None:
            closure = partial(self._with_mean_loss, closure, errors)
        adapt = partial(self._adapt, closure, options) if has_gradients else None
        # Looked for before the update, which can spread it to all parameters.
        suspects = self._nonfinite_parameters() if self._averager.nonfinite else []
        result = self._step(is_due, adapt, errors, has_closure=closure is not None)
        if self._rule.averages_gradients:
            if nonfinite := self._averager.take_nonfinite():
                # It counts only if it has reached the parameters: a GradScaler skips such steps.
                self._record_nonfinite(self._counters["steps"], suspects + nonfinite[::-1])
            if self._failure is None:
                self._keep_replicas_equal(has_failed=bool(errors))
        self._nonfinite.warn_if_first()
        return result if loss is None else loss

    @guarded_block
    def join(self) -> Iterator[None]:
        """Let the ranks take different numbers of steps inside a `with` block.

        All ranks must enter the block, and they leave it together. A rank that has run out of
        batches keeps mixing until all ranks have run out. Under gradient allreduce that rank
        contributes zero gradients, and finally takes the parameters and optimizer state of the rank
        that took the most steps. Under an asynchronous algorithm it only waits.

        Yields:
            Nothing.
        """
        if self._mailboxes is not None:  # nobody waits for a rank that has run out
            yield
            barrier()
            return
        with self._join.block(self._number, self._follow):
            yield
            self._discard_failed_pass()
        if self._rule.averages_gradients:
            self._end_join(self._counters["steps"])

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's optimizer state, without communicating.

        Returns:
            The inner optimizer's state dict with one more key, "bluefog", which holds the round and
            the update rule's state. A plain optimizer can load the dict too.
        """
        own = {"version": _STATE_VERSION, **self._counters, "rule": self._rule_state}
        own["ranks"], own["rank"] = self._ranks_in_state, self._context.rank
        own["trained"] = [id(each) in self._trained for each in self._all_parameters()]
        if isinstance(self._mailboxes, Shares):
            own["weights"] = self._mailboxes.weights
        if self._rule.remembers_parameters:
            own["samples"] = self._detector.state_dict(self._watched())
        if self._has_missed_update:
            own["missed_update"] = True
        return combine_state(self.optimizer.state_dict(), own)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's optimizer state, without communicating.

        Each rank should load the state that it saved itself.

        Args:
            state_dict: The result of `state_dict()` on a distributed or a plain optimizer. With a
                plain optimizer's state, gossip starts again from round 0.

        Raises:
            ValueError: If the state is from a newer version of this package.
        """
        inner, own = split_state(state_dict)
        if own.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise ValueError("this state is from a newer bluefog_lite: upgrade to load it")
        gossips = [group.get("gossip", True) for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(inner)
        for group, gossip in zip(self.optimizer.param_groups, gossips, strict=True):
            if not gossip:
                group.setdefault("gossip", False)
        self._counters = {key: own.get(key, 0) for key in self._counters}
        self._load_rule_state(own)
        self._has_missed_update, self._has_stepped = own.get("missed_update", False), None
        self._ranks_in_state = own.get("ranks", len(self._context.members.ranks))
        flagged = zip(self._all_parameters(), own.get("trained", ()), strict=False)
        self._trained.update(id(parameter) for parameter, is_trained in flagged if is_trained)
        self._detector.load_state_dict(own.get("samples", {}), self._watched())
        self._void_the_snapshot()
        if isinstance(self._mailboxes, Shares):
            self._mailboxes.weights = own.get("weights", [])

    def _load_rule_state(self, own: dict[str, Any]) -> None:
        state, rank = own.get("rule", {}), self._context.rank
        if state and own.get("rank", rank) != rank and not self._rule._has_independent_state:
            warnings.warn(
                f"rank {rank} is loading the optimizer state of rank {own['rank']}, but this "
                "algorithm is only right if each rank gets its own. Use bf.save_checkpoint, or "
                "save each rank's state under a key of its own.",
                stacklevel=3,
            )
        if state is not self._rule_state:  # `broadcast_optimizer_state` hands it back unchanged
            self._failure = None
        self._rule_state = copy.deepcopy(state)

    def _route(self) -> Route | None:
        return None

    def _pull_route(self) -> Route:
        raise ValueError(
            "`pull` cannot be used with hierarchical, global_average_every or compression"
        )

    def _make_way(self) -> None:
        """For a newer wrapper of the same parameters. If synchronous, this one still works."""
        self._hooks.remove()
        if self._mailboxes is not None:  # their weights and slots would be of other values
            self._mailboxes.close()

    def _parameters(self) -> list[torch.Tensor]:
        """Those that gossip, and have ever been trainable. One that is frozen for a while stays."""
        groups = [group for group in self.optimizer.param_groups if group.get("gossip", True)]
        by_id = {id(each): each for group in groups for each in group["params"]}
        parameters, trained = list(by_id.values()), self._trained
        if not trained.issuperset(by_id):
            trained.update(key for key, each in by_id.items() if each.requires_grad)
            parameters = [each for each in parameters if id(each) in trained]
        if self._watches_gradients():
            self._hooks.after_gradient(parameters, self._on_gradient)
        return parameters

    def _watched(self) -> list[torch.Tensor | None]:
        return [each if id(each) in self._trained else None for each in self._all_parameters()]

    def _watches_gradients(self) -> bool:
        return self._rule.averages_gradients

    def _is_training(self, module: torch.nn.Module) -> bool:
        is_live = slot.get().context is self._context  # not after a shutdown, or in a forked child
        is_repeat = is_in_backward()  # as under activation checkpointing
        is_aside = is_repeat or self._context.is_averaging or self._failure is not None
        return module.training and torch.is_grad_enabled() and is_live and not is_aside

    def _on_forward(self, module: torch.nn.Module) -> None:
        if self._started is None and self._is_training(module):
            parameters = self._parameters()
            if self._rule.overlaps and self._is_due(pass_is_coming=True):
                self._started = self._start(parameters)
        if self._averager.is_under_way and self._is_training(module):  # a backward pass has raised
            self._discard_failed_pass()

    def _on_load(self, module: torch.nn.Module) -> None:
        if self._context.is_averaging:  # the block puts the old values back
            return
        self._detector.note_load(module.parameters(recurse=False))
        round, last = self._counters["rounds"], self._last_load_in_a_pass
        if self._started and last != round:
            self._last_load_in_a_pass = round
            # Meta-learning restores its weights within every pass, and must still mix.
            if last != round - 1 or self._nonfinite.knows_origin:
                self._void_the_snapshot()

    def _void_the_snapshot(self) -> None:
        """Peers count on the exchange of the old weights, so it goes on, but is not applied."""
        if self._started:
            self._started = [Void(correction) for correction in self._started]

    @guarded
    def _start(self, tensors: Sequence[torch.Tensor], pull: bool = False) -> list[Correction]:
        self._has_begun_round = True
        route = self._pull_route() if pull else self._route()
        started: list[Correction] = []
        if route is None:
            return started
        try:
            for bucket in self._buckets(tensors):
                bucket.was_finite = None
                started.append(route(self._name, bucket))
                # A route that takes a snapshot has checked the values on the way.
                if not (bucket.is_finite() if bucket.was_finite is None else bucket.was_finite):
                    self._record_nonfinite(self._counters["steps"] + 1, self._parameters())
        except BaseException:
            for correction in started:
                correction.cancel()
            raise
        return started

    def _nonfinite_parameters(self) -> list[torch.Tensor]:
        return [each for each in self._parameters() if has_nonfinite(each.detach())]

    def _record_nonfinite(self, step: int, suspects: list[torch.Tensor]) -> None:
        if not self._nonfinite.knows_origin:
            culprit = next((each for each in suspects if has_nonfinite(each.detach())), None)
            named = shared_tensors(self._modules, self._context, extra=self._parameters())
            for name in [name for name, tensor in named.items() if tensor is culprit]:
                self._nonfinite.record(step, name)
        self._nonfinite.inform_peers()

    def _step(
        self,
        is_due: bool,
        adapt: Closure | None,
        errors: list[Exception],
        has_closure: bool = False,
    ) -> Any:
        """Run the rule. What the inner optimizer raises is added to `errors`."""
        self._join.announce(self._number, Event.MIXING_STEP if is_due else Event.LOCAL_STEP)
        if self._ranks_in_state != len(self._context.members.ranks):
            self._ranks_in_state = len(self._context.members.ranks)
            self._rule.restart(self._rule_state)
        started, self._started = self._started, []  # a closure's passes start nothing
        self._has_begun_round = bool(started)
        step, counts = None, True
        try:
            parameters = self._parameters()
            if self._rule.remembers_parameters:
                self._detector.before_step(self._watched())
            if is_due and self._rule.overlaps and not started:  # no hook has fired
                started = self._start(parameters)
            if adapt and not is_due and isinstance(self._mailboxes, Shares):
                adapt = partial(self._mailboxes.step_locally, self._buckets(parameters), adapt)
            step = RunningStep(
                self.optimizer,
                parameters,
                self._rule_state,
                self._start if is_due else None,
                started,
                adapt,
                has_closure,
                self._is_additive(),
                self._detector if self._rule.remembers_parameters else None,
                errors,
            )
            with torch.no_grad():
                self._rule.step(step) if parameters else step.adapt()
                step.finish()
        except BaseException as error:
            counts = self._has_begun_round or not is_due  # else the peers still wait in this round
            if step is not None:
                step.cancel()
                if not self._rule._has_independent_state:
                    self._failure = f"an earlier step broke off halfway, with {error!r}"
            raise
        finally:
            self._started, self._has_mean_gradients = None, False
            if self._rule.remembers_parameters:
                self._detector.after_step(self._watched())
            if counts:
                self._count_step(is_due)
        return step.loss

    def _count_step(self, has_communicated: bool) -> None:
        self._counters["steps"] += 1
        self._counters["rounds"] += has_communicated

    def _follow(self, event: Event) -> None:
        """Does its part in what the ranks that still have batches do."""
        if self._rule.averages_gradients:
            self._follow_gradients(event)
        else:
            self._step(event is Event.MIXING_STEP, adapt=None, errors=[])

    def _before_checkpoint(self, is_loading: bool) -> None:
        """All ranks call it. Afterwards nothing of the models that they have now is in flight."""
        self._settle(consume=True)
        rows = gather_rows([bool(self._started), bool(self._failure), self._counters["rounds"]])
        have_started, have_failed, last_round = map(max, zip(*rows.values(), strict=True))
        behind = [rank for rank, (began, _, round) in rows.items() if began and round < last_round]
        if behind and self._mailboxes is None and not is_loading:
            # Small messages need no answer, so the peers were able to finish that round alone.
            raise MismatchError(
                f"save_checkpoint: the ranks {behind} have begun a step that the others have "
                "finished. If ranks have different numbers of batches, or skip some, put the "
                "training loop in `with optimizer.join():`."
            )
        if is_loading and have_started:
            started, self._started = self._started or self._start(self._parameters()), None
            for correction in started:
                correction.discard()
        if have_failed:  # the ranks' states no longer fit together, and must not be saved so
            self._rule.restart(self._rule_state)

    def _in_flight(self) -> list[torch.Tensor]:
        """The parameters of which a share may be on its way between ranks."""
        is_pushing = isinstance(self._mailboxes, Shares) and self._mailboxes.is_open
        return self._parameters() if is_pushing else []

    def _holds_the_topology(self) -> bool:
        return False

    def _settle(self, consume: bool) -> list[tuple[list[torch.Tensor], float]]:
        """For push-sum, as `Shares.settle`: the parameters of each type, and their weight."""
        if not isinstance(self._mailboxes, Shares) or not self._mailboxes.is_open:
            return []
        buckets = self._buckets(self._parameters())
        self._detector.check(self._watched())
        weights = self._mailboxes.settle(buckets, consume)
        if consume:
            self._detector.after_step(self._watched())
        return [(bucket.tensors, weight) for bucket, weight in zip(buckets, weights, strict=True)]
