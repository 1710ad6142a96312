"""Bluefog's synchronous optimizers, on the same wrapper. They broadcast nothing."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from bluefog_lite.optim.models import Models
from bluefog_lite.optim.routes import Neighbors, Route, everyone
from bluefog_lite.optim.rules.adapt_then_combine import AdaptThenCombine
from bluefog_lite.optim.rules.adapt_with_combine import AdaptWithCombine
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.rules.gradient_allreduce import GradientAllreduce
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime.context import slot
from bluefog_lite.runtime.neighbors import machine_topology
from bluefog_lite.runtime.timeline import timeline_end_activity, timeline_start_activity
from bluefog_lite.topology.families import whole_number

_OLDER_NAMES = {
    "neighbor_weights": "src_weights",
    "send_neighbors": "dst_weights",
    "neighbor_machine_weights": "src_machine_weights",
    "send_neighbor_machines": "dst_machine_weights",
}


class CommunicationType(enum.Enum):
    neighbor_allreduce = "neighbor.allreduce"
    hierarchical_neighbor_allreduce = "hierarchical.neighbor.allreduce"
    allreduce = "allreduce"
    empty = "empty"


class BluefogOptimizer(Wrapper):
    """It counts training passes, not steps. Scripts set its weights before a forward pass."""

    self_weight: Any = None
    src_weights: Any = None
    dst_weights: Any = None
    src_machine_weights: Any = None
    dst_machine_weights: Any = None
    enable_topo_check = False

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        rule: UpdateRule,
        kind: CommunicationType,
        passes: int,
    ) -> None:
        self.communication_type = kind
        self._passes_needed = whole_number("num_steps_per_communication", passes, 1)
        self._last_forward: bool | None = None  # whether it is a training pass, yet to be counted
        self._last_backward = -1
        self._skips = self._is_on_timeline = False
        self._step_function: Callable[..., None] | None = None
        super().__init__(optimizer, model, rule)

    def __getattr__(self, name: str) -> Any:
        return (
            getattr(self, _OLDER_NAMES[name]) if name in _OLDER_NAMES else super().__getattr__(name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "communication_type" and not isinstance(value, CommunicationType):
            raise TypeError(f"communication_type must be a CommunicationType, not {value!r}")
        super().__setattr__(_OLDER_NAMES.get(name, name), value)

    def synchronize(self) -> None:
        """Finishes now what the next `step` would communicate before it adapts."""
        if self._rule.averages_gradients and self._is_due() and not self._has_mean_gradients:
            self._average_gradients()
        elif self._rule.overlaps and (self._started or self._is_due()):
            started, self._started = self._started or self._start(self._parameters()), None
            for correction in started:
                correction.apply()
            for correction in started:
                correction.wait()
            self._counters["rounds"] += 1
            self._counters["passes"] = 0

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """A `step` in this block does not repeat what `synchronize` has done."""
        self._skips = self._rule.overlaps or self._rule.averages_gradients
        try:
            yield
        finally:
            self._skips = False

    def turn_on_timeline(self) -> None:
        """Adds this optimizer's passes and steps to the timeline, if one is being written."""
        self._is_on_timeline = True

    def turn_off_timeline(self) -> None:
        self._is_on_timeline = False

    def register_step_function(self, function: Callable[..., None]) -> None:
        """`function(optimizer, parameter, gradient, group)` replaces the inner step."""
        self._step_function = function

    def _make_way(self) -> None:
        """It needs its hooks, to count."""

    def _adapt(self, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        if self._step_function is None:
            return super()._adapt(closure, options)
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._step_function(self, parameter, parameter.grad, group)
        return loss

    def _is_additive(self) -> bool:
        return self._step_function is None and super()._is_additive()

    def _step(
        self,
        is_due: bool,
        adapt: Callable[[], Any] | None,
        errors: list[Exception],
        has_closure: bool = False,
    ) -> Any:
        self._counters["passes"] += has_closure  # its pass is still to come
        self._last_forward = False if has_closure else self._last_forward
        self._show("step")
        try:
            return super()._step(is_due, adapt, errors, has_closure)
        finally:
            self._show(None)

    def _show(self, activity: str | None) -> None:
        if self._context.timeline is not None and slot.get().context is self._context:
            timeline_end_activity(self._name)
            if self._is_on_timeline and activity:
                timeline_start_activity(self._name, activity)

    def _is_due(self, pass_is_coming: bool = False) -> bool:
        # A training pass that reaches none of the parameters must count on this rank as on others.
        passes = self._counters["passes"] + (pass_is_coming or bool(self._last_forward))
        return passes >= self._passes_needed and not self._skips

    def _count_step(self, has_communicated: bool) -> None:
        super()._count_step(has_communicated)
        if has_communicated or self._skips:
            self._counters["passes"] = 0
            self._last_forward = self._last_forward and False

    def _route(self) -> Route | None:
        kind, round, context = self.communication_type, self._counters["rounds"], self._context
        if kind is CommunicationType.neighbor_allreduce:
            weights = (self.self_weight, self.src_weights, self.dst_weights)
            return Neighbors(context.topology, round, False, weights)
        if kind is CommunicationType.hierarchical_neighbor_allreduce:
            weights = (self.self_weight, self.src_machine_weights, self.dst_machine_weights)
            return Neighbors(machine_topology(context), round, True, weights)
        return everyone if kind is CommunicationType.allreduce else None

    def _watches_gradients(self) -> bool:
        return True

    def _on_forward(self, module: torch.nn.Module) -> None:
        super()._on_forward(module)
        if self._is_training(module):
            self._last_forward = True
            self._show("forward and backward")

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        backward = torch._C._current_graph_task_id()
        is_unhooked = self._last_forward is None and any(each.training for each in self._modules)
        if self._last_forward or (is_unhooked and backward != self._last_backward):
            self._counters["passes"] += 1
        self._last_forward, self._last_backward = self._last_forward and False, backward
        super()._on_gradient(parameter)


def DistributedAdaptWithCombineOptimizer(
    optimizer: Optimizer,
    model: Models,
    communication_type: CommunicationType = CommunicationType.neighbor_allreduce,
    num_steps_per_communication: int = 1,
) -> BluefogOptimizer:
    """The gradient at x; x ← mix(x); the inner step."""
    passes = num_steps_per_communication
    return BluefogOptimizer(optimizer, model, AdaptWithCombine(), communication_type, passes)


def DistributedAdaptThenCombineOptimizer(
    optimizer: Optimizer,
    model: Models,
    communication_type: CommunicationType = CommunicationType.neighbor_allreduce,
    num_steps_per_communication: int = 1,
) -> BluefogOptimizer:
    """The inner step; x ← mix(x)."""
    passes = num_steps_per_communication
    return BluefogOptimizer(optimizer, model, AdaptThenCombine(), communication_type, passes)


def DistributedGradientAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """The mean gradient; the inner step."""
    kind, passes = CommunicationType.allreduce, num_steps_per_communication
    return BluefogOptimizer(optimizer, model, GradientAllreduce(), kind, passes)


def DistributedNeighborAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """Adapt-with-combine with the neighbors."""
    kind = CommunicationType.neighbor_allreduce
    return DistributedAdaptWithCombineOptimizer(optimizer, model, kind, num_steps_per_communication)


def DistributedAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """Adapt-with-combine with all ranks."""
    kind = CommunicationType.allreduce
    return DistributedAdaptWithCombineOptimizer(optimizer, model, kind, num_steps_per_communication)


def DistributedHierarchicalNeighborAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """Adapt-with-combine within machines, and with the neighboring ones."""
    kind = CommunicationType.hierarchical_neighbor_allreduce
    return DistributedAdaptWithCombineOptimizer(optimizer, model, kind, num_steps_per_communication)
