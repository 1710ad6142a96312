"""The one wrapper: it owns the hooks, the buckets, the overlap and the state, for every rule."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from bluefog_lite.ops.allgather import allgather
from bluefog_lite.ops.allreduce import allreduce
from bluefog_lite.ops.parameters import (
    WRAPPER_KEY,
    from_a_live_rank,
)
from bluefog_lite.ops.snapshots import Buckets, Correction, Void
from bluefog_lite.optim.gradient_sync import Closure, GradientSync
from bluefog_lite.optim.gradients import GradientAverager
from bluefog_lite.optim.hooks import Hooks, is_in_backward
from bluefog_lite.optim.joining import Event, Join
from bluefog_lite.optim.mailboxes import Mailboxes, Shares
from bluefog_lite.optim.models import Models, modules_of
from bluefog_lite.optim.routes import Route
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.step import RunningStep
from bluefog_lite.runtime.barrier import barrier
from bluefog_lite.runtime.context import current, slot

_STATE_VERSION = 1


class Wrapper(GradientSync):
    """A subclass says when to communicate (`_is_due`), and with whom (`_route`)."""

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
        self._averager = GradientAverager(self._name)
        self._join = context.join = context.join or Join()
        self._mailboxes: Mailboxes | None = None
        self._hooks = Hooks()
        self._hooks.before_forward(self._modules, self._on_forward)
        mine = set(map(id, self._parameters()))
        for older in list(context.optimizers.values()):
            if mine.issuperset(older._trained):
                older._make_way()
        context.optimizers[self._number] = self

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """The rule's step. Under a GradScaler, a rank that has overflowed only mixes."""
        loss = None
        if closure is not None and self._evaluates_once():
            with torch.enable_grad():
                loss, closure = closure(), None
        is_due = self._is_due(pass_is_coming=closure is not None) or bool(self._started)
        if self._rule.averages_gradients and is_due:
            if closure is not None:
                closure = partial(self._with_mean_loss, closure)
            else:
                self._complete_the_mean_gradients()
        has_gradients = self._unscale_gradients()
        adapt = partial(self._adapt, closure, options) if has_gradients else None
        result = self._step(is_due, adapt, has_closure=closure is not None)
        return result if loss is None else loss

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """In this block ranks may take different numbers of steps. All leave it together."""
        if self._mailboxes is not None:  # nobody waits for a rank that has run out
            yield
            barrier()
            return
        with self._join.block(self._number, self._follow):
            yield
        if self._rule.averages_gradients:  # ranks that had run out have taken no steps
            steps = allgather(torch.tensor(self._counters["steps"], device="cpu"))
            taken = dict(zip(self._context.members.ranks, steps.tolist(), strict=True))
            if steps.min() < steps.max():
                from_a_live_rank(
                    lambda: max(self._context.members.ranks, key=taken.__getitem__),
                    self._take_all_from,
                )

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with one more key. It does not communicate."""
        own = {"version": _STATE_VERSION, **self._counters, "rule": self._rule_state}
        own["ranks"] = self._ranks_in_state
        own["trained"] = [id(each) in self._trained for each in self._all_parameters()]
        if isinstance(self._mailboxes, Shares):
            own["weights"] = self._mailboxes.weights
        return {**self.optimizer.state_dict(), WRAPPER_KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a plain optimizer's, and then starts from round 0."""
        inner = dict(state_dict)
        own = inner.pop(WRAPPER_KEY, {})
        if own.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise ValueError("this state is from a newer bluefog_lite: upgrade to load it")
        gossips = [group.get("gossip", True) for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(inner)
        for group, gossip in zip(self.optimizer.param_groups, gossips, strict=True):
            if not gossip:
                group.setdefault("gossip", False)
        self._counters = {key: own.get(key, 0) for key in self._counters}
        self._rule_state = copy.deepcopy(own.get("rule", {}))
        self._ranks_in_state = own.get("ranks", len(self._context.members.ranks))
        flagged = zip(self._all_parameters(), own.get("trained", ()), strict=False)
        self._trained.update(id(parameter) for parameter, is_trained in flagged if is_trained)
        if self._started:  # its snapshot is of the model from before, but peers count on it
            self._started = [Void(correction) for correction in self._started]
        if isinstance(self._mailboxes, Shares):
            self._mailboxes.weights = own.get("weights", [])

    def _route(self) -> Route | None:
        return None

    def _pull_route(self) -> Route:
        raise ValueError("`pull` cannot be used with hierarchical or global_average_every")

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

    def _watches_gradients(self) -> bool:
        return self._rule.averages_gradients

    def _is_training(self, module: torch.nn.Module) -> bool:
        is_live = slot.get().context is self._context  # not after a shutdown, or in a forked child
        is_repeat = is_in_backward()  # as under activation checkpointing
        is_aside = is_repeat or self._context.is_averaging
        return module.training and torch.is_grad_enabled() and is_live and not is_aside

    def _on_forward(self, module: torch.nn.Module) -> None:
        if self._started is None and self._is_training(module):
            parameters = self._parameters()
            if self._rule.overlaps and self._is_due(pass_is_coming=True):
                self._started = self._start(parameters)
        if self._averager.is_under_way and self._is_training(module):  # a backward pass has raised
            self._averager.finish(discard=True)

    def _start(self, tensors: Sequence[torch.Tensor], pull: bool = False) -> list[Correction]:
        route = self._pull_route() if pull else self._route()
        return [] if route is None else [route(self._name, each) for each in self._buckets(tensors)]

    def _step(self, is_due: bool, adapt: Closure | None, has_closure: bool = False) -> Any:
        self._join.announce(self._number, Event.MIXING_STEP if is_due else Event.LOCAL_STEP)
        if self._ranks_in_state != len(self._context.members.ranks):
            self._ranks_in_state = len(self._context.members.ranks)
            self._rule.restart(self._rule_state)
        started, self._started = self._started, []  # a closure's passes start nothing
        try:
            parameters = self._parameters()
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
            )
            with torch.no_grad():
                self._rule.step(step) if parameters else step.adapt()
                step.finish()
        finally:
            self._started, self._has_mean_gradients = None, False
            self._count_step(is_due)
        return step.loss

    def _count_step(self, has_communicated: bool) -> None:
        self._counters["steps"] += 1
        self._counters["rounds"] += has_communicated

    def _follow(self, event: Event) -> None:
        """Does its part in what the ranks that still have batches do."""
        if event is Event.GRADIENTS:
            self.zero_grad()
            self._average_gradients()
            self.zero_grad()
            self._has_mean_gradients = False
        elif event in (Event.LOSS, Event.OVERFLOW):
            self._mean_of(event, 0.0)
        elif not self._rule.averages_gradients:
            self._step(event is Event.MIXING_STEP, adapt=None)

    def _before_checkpoint(self, is_loading: bool) -> None:
        """All ranks call it. Afterwards nothing of the models that they have now is in flight."""
        self._settle(consume=True)
        is_started = torch.tensor(int(bool(self._started)), device="cpu")
        if is_loading and allreduce(is_started, average=False):
            started, self._started = self._started or self._start(self._parameters()), None
            for correction in started:
                correction.discard()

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
        weights = self._mailboxes.settle(buckets, consume)
        return [(bucket.tensors, weight) for bucket, weight in zip(buckets, weights, strict=True)]
