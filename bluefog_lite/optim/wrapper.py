"""The one wrapper: it owns the hooks, the buckets, the overlap and the state, for every rule."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from bluefog_lite.ops.allgather import allgather
from bluefog_lite.ops.parameters import broadcast_parameters
from bluefog_lite.ops.snapshots import Buckets, Correction
from bluefog_lite.optim.facade import OptimizerFacade
from bluefog_lite.optim.gradients import GradientAverager
from bluefog_lite.optim.hooks import Hooks
from bluefog_lite.optim.joining import GRADIENTS, STEP, Join
from bluefog_lite.optim.mailboxes import Mailboxes, PushSum
from bluefog_lite.optim.models import Models, modules_of
from bluefog_lite.optim.routes import Route
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.step import RunningStep
from bluefog_lite.runtime.barrier import barrier
from bluefog_lite.runtime.context import current, slot

STATE_KEY = "bluefog"
_STATE_VERSION = 1
_ADDITIVE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)


class Wrapper(OptimizerFacade):
    """A subclass says when to communicate (`_is_due`), and with whom (`_route`)."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: Models, rule: UpdateRule) -> None:
        super().__init__(optimizer)
        self._modules = modules_of(model)
        self._rule = rule
        self._context = context = current()
        context.optimizers_made += 1
        context.optimizers[id(self)] = self
        self._name = f"optimizer {context.optimizers_made}"
        self._counters = {"steps": 0, "rounds": 0, "passes": 0}
        self._rule_state: dict[str, Any] = {}
        self._trained: set[int] = set()
        self._buckets = Buckets(context.engine)
        self._started: list[Correction] | None = None
        self._averager = GradientAverager(self._name)
        self._has_mean_gradients = False
        self._is_syncing = True
        self._join: Join | None = None
        self._mailboxes: Mailboxes | None = None
        self._hooks = Hooks()
        self._hooks.before_forward(self._modules, self._on_forward)
        self._parameters()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The rule's step. Under a GradScaler, a rank that has overflowed only mixes."""
        return self._step(closure, has_gradients=self.unscale_gradients())

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. Only gradient allreduce needs it."""
        before, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = before

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """In this block ranks may take different numbers of steps. All leave it together."""
        if self._mailboxes is not None:  # nobody waits for a rank that has run out
            yield
            barrier()
            return
        self._join = join = Join(self._name)
        try:
            yield
        finally:
            self._join = None
        own_steps = self._counters["steps"]
        for event in join.events():
            if event == GRADIENTS:
                self.zero_grad()
                self._average_gradients()
            else:
                self._step(None, has_gradients=self._rule.averages_gradients)
        if self._rule.averages_gradients:  # the schedulers of ranks that ran out have stood still
            longest = int(allgather(torch.tensor(own_steps, device="cpu")).argmax())
            broadcast_parameters(self._parameters(), longest)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with one more key. It does not communicate."""
        own = {"version": _STATE_VERSION, **self._counters, "rule": self._rule_state}
        if isinstance(self._mailboxes, PushSum):
            own["weights"] = self._mailboxes.weights
        return {**self.optimizer.state_dict(), STATE_KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a plain optimizer's, and then starts from round 0."""
        inner = dict(state_dict)
        own = inner.pop(STATE_KEY, {})
        if own.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise ValueError("this state is from a newer bluefog_lite: upgrade to load it")
        gossips = [group.get("gossip", True) for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(inner)
        for group, gossip in zip(self.optimizer.param_groups, gossips, strict=True):
            if not gossip:
                group.setdefault("gossip", False)
        self._counters = {key: own.get(key, 0) for key in self._counters}
        self._rule_state = copy.deepcopy(own.get("rule", {}))
        if isinstance(self._mailboxes, PushSum):
            self._mailboxes.weights = own.get("weights", [])

    def _in_flight(self) -> list[torch.Tensor]:
        """The parameters of which a share may be on its way between ranks."""
        return self._parameters() if isinstance(self._mailboxes, PushSum) else []

    def _settle(self, consume: bool) -> list[tuple[list[torch.Tensor], float]]:
        """For push-sum, as `PushSum.settle`: the parameters of each type, and their weight."""
        if not isinstance(self._mailboxes, PushSum):
            return []
        buckets = self._buckets(self._parameters())
        weights = self._mailboxes.settle(buckets, consume)
        return [(bucket.tensors, weight) for bucket, weight in zip(buckets, weights, strict=True)]

    def _is_due(self, pass_is_coming: bool = False) -> bool:
        """Whether the next step communicates."""
        return True

    def _route(self) -> Route | None:
        return None

    def _adapt(self, closure: Callable[[], Any] | None) -> Any:
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def _is_additive(self) -> bool:
        inner: Any = self.optimizer
        has_hooks = inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks
        decays = any(group.get("weight_decay") for group in inner.param_groups)
        return type(inner) in _ADDITIVE and not (has_hooks or decays)

    def _parameters(self) -> list[torch.Tensor]:
        """Those that gossip, and have ever been trainable. One that is frozen for a while stays."""
        groups = [group for group in self.optimizer.param_groups if group.get("gossip", True)]
        parameters = [parameter for group in groups for parameter in group["params"]]
        trained = self._trained
        if new := [each for each in parameters if id(each) not in trained]:
            trained.update(id(each) for each in new if each.requires_grad)
            parameters = [each for each in parameters if id(each) in trained]
            if self._watches_gradients():
                self._hooks.after_gradient(new, self._on_gradient)
        return parameters

    def _watches_gradients(self) -> bool:
        return self._rule.averages_gradients

    def _is_training(self, module: torch.nn.Module) -> bool:
        # The last is false after a shutdown, and in a forked child.
        return module.training and torch.is_grad_enabled() and slot.get().context is self._context

    def _on_forward(self, module: torch.nn.Module) -> None:
        if self._started is None and self._is_training(module):
            parameters = self._parameters()
            if self._rule.overlaps and self._is_due(pass_is_coming=True):
                self._started = self._start(parameters)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._rule.averages_gradients or slot.get().context is not self._context:
            return
        self._has_mean_gradients = False
        if self._is_syncing and self._is_due():
            if not self._averager.is_under_way:
                self._begin_averaging()
                engine: Any = torch.autograd.Variable._execution_engine
                engine.queue_callback(self._average_gradients)
            self._averager.gradient_is_ready(parameter)

    def _begin_averaging(self) -> None:
        if self._join is not None:
            self._join.announce(GRADIENTS)
        self._averager.begin(self._parameters())

    def _average_gradients(self) -> None:
        if not self._averager.is_under_way:
            self._begin_averaging()
        self._averager.finish()
        self._has_mean_gradients = True

    def _start(self, tensors: Sequence[torch.Tensor]) -> list[Correction]:
        route = self._route()
        return [] if route is None else [route(self._name, each) for each in self._buckets(tensors)]

    def _step(self, closure: Callable[[], Any] | None, has_gradients: bool) -> Any:
        is_due = self._is_due() or bool(self._started)
        if self._rule.averages_gradients and is_due and not (closure or self._has_mean_gradients):
            self._average_gradients()  # no hook has fired
        if self._join is not None:
            self._join.announce(STEP)
        started, self._started = self._started, []  # a closure's passes start nothing
        try:
            parameters = self._parameters()
            if is_due and self._rule.overlaps and not started:  # no hook has fired
                started = self._start(parameters)
            step = RunningStep(
                parameters,
                self._rule_state,
                self._start if is_due else lambda tensors: [],
                started,
                lambda: self._adapt(closure) if has_gradients else None,
                has_closure=closure is not None,
                is_additive=self._is_additive(),
            )
            with torch.no_grad():
                self._rule.step(step)
                step.finish()
        finally:
            self._started, self._has_mean_gradients = None, False
            self._count_step(is_due)
        return step.loss

    def _count_step(self, has_communicated: bool) -> None:
        self._counters["steps"] += 1
        self._counters["rounds"] += has_communicated
