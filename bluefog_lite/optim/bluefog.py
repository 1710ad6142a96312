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
    """A communication type says which ranks one of Bluefog's optimizers averages with.

    Pass a member to `DistributedAdaptWithCombineOptimizer` or
    `DistributedAdaptThenCombineOptimizer`, or assign it to the optimizer's `communication_type`
    before a forward pass. All ranks must use the same type in a step.

    Example:
        Each rank starts at x = rank, and halves its own x without any averaging.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedAdaptThenCombineOptimizer(sgd, model)
        ...     optimizer.communication_type = bf.CommunicationType.empty
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 2)
        [0.0, 0.5]
    """

    neighbor_allreduce = "neighbor.allreduce"
    """Average with this rank's neighbors in the topology."""

    hierarchical_neighbor_allreduce = "hierarchical.neighbor.allreduce"
    """Average within each machine, and then with the neighboring machines."""

    allreduce = "allreduce"
    """Average over all ranks."""

    empty = "empty"
    """Do not communicate."""


class BluefogOptimizer(Wrapper):
    """A Bluefog optimizer is the wrapper that Bluefog's optimizer factories return.

    It counts training passes, not calls of `step()`, to decide when to communicate. A script may
    set the attributes below before a forward pass. The older names `neighbor_weights`,
    `send_neighbors`, `neighbor_machine_weights` and `send_neighbor_machines` work too.

    Attributes:
        communication_type: Which ranks to average with, as a `CommunicationType`.
        self_weight: The weight of this rank's or this machine's own values. If all the weights are
            None, the topology's weights are used.
        src_weights: The weights of the ranks to receive from, as in `neighbor_allreduce`.
        dst_weights: The ranks to send to, as in `neighbor_allreduce`.
        src_machine_weights: The weights of the machines to receive from, as in
            `hierarchical_neighbor_allreduce`.
        dst_machine_weights: The machines to send to, as in `hierarchical_neighbor_allreduce`.
        enable_topo_check: This has no effect, because the check is always on.
    """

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
        """Finish now the communication that the next `step()` would do before its update.

        All ranks must call this method, for example to clip the averaged gradients. Then call
        `step()` inside `skip_synchronize`. Under adapt-then-combine this method does nothing.
        """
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
        """Keep a `step()` in a `with` block from repeating what `synchronize` has done.

        Yields:
            Nothing.
        """
        self._skips = self._rule.overlaps or self._rule.averages_gradients
        try:
            yield
        finally:
            self._skips = False

    def turn_on_timeline(self) -> None:
        """Add this optimizer's passes and steps to the timeline, if one is being written."""
        self._is_on_timeline = True

    def turn_off_timeline(self) -> None:
        """Stop adding this optimizer's passes and steps to the timeline."""
        self._is_on_timeline = False

    def register_step_function(self, function: Callable[..., None]) -> None:
        """Replace the inner optimizer's step with a function that updates one parameter.

        Args:
            function: A function that updates the parameter in place. It is called without autograd,
                as `function(optimizer, parameter, gradient, group)`, for each parameter that has a
                gradient.
        """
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
    """Wrap an optimizer so that each step mixes the parameters and then updates them.

    This is Bluefog's adapt-with-combine optimizer. The exchange overlaps the forward and backward
    passes. One step is::

        X ← WX − U

    Row i of X holds rank i's parameters, W is the mixing matrix, and U holds the inner optimizers'
    updates, whose gradients are taken before mixing. By default W comes from the current topology.

    All ranks must make this optimizer. It broadcasts nothing, so call `broadcast_parameters` to
    start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        communication_type: Which ranks to average with.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer with the methods of `DistributedOptimizer`, and with Bluefog's `synchronize`,
        `skip_synchronize`, `register_step_function`, `turn_on_timeline` and `turn_off_timeline`.
        Before a forward pass, a script may set the attributes `communication_type`, `self_weight`,
        `src_weights`, `dst_weights`, `src_machine_weights` and `dst_machine_weights`. The weights
        mean the same as in `neighbor_allreduce` and `hierarchical_neighbor_allreduce`.

    Example:
        Each rank starts at x = rank, and its gradient is x.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedAdaptWithCombineOptimizer(sgd, model)
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 2)
        [0.5, 0.0]
    """
    passes = num_steps_per_communication
    return BluefogOptimizer(optimizer, model, AdaptWithCombine(), communication_type, passes)


def DistributedAdaptThenCombineOptimizer(
    optimizer: Optimizer,
    model: Models,
    communication_type: CommunicationType = CommunicationType.neighbor_allreduce,
    num_steps_per_communication: int = 1,
) -> BluefogOptimizer:
    """Wrap an optimizer so that each step updates the parameters and then mixes them.

    This is Bluefog's adapt-then-combine optimizer. The exchange does not overlap any computation.
    One step is::

        X ← W(X − U)

    Row i of X holds rank i's parameters, W is the mixing matrix, and U holds the inner optimizers'
    updates. By default W comes from the current topology.

    All ranks must make this optimizer. It broadcasts nothing, so call `broadcast_parameters` to
    start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        communication_type: Which ranks to average with.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns.

    Example:
        Each rank starts at x = rank, and its gradient is x.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedAdaptThenCombineOptimizer(sgd, model)
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 2)
        [0.25, 0.25]
    """
    passes = num_steps_per_communication
    return BluefogOptimizer(optimizer, model, AdaptThenCombine(), communication_type, passes)


def DistributedGradientAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """Wrap an optimizer so that each step uses the mean gradient over all ranks.

    The gradients are averaged during the backward pass, as in `DistributedDataParallel`. The
    parameters are not mixed.

    All ranks must make this optimizer. It broadcasts nothing, so call `broadcast_parameters` to
    start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns. Its weights
        and its `communication_type` have no effect.

    Example:
        Each rank starts at x = rank, and its gradient is x. Both step by the mean gradient.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedGradientAllreduceOptimizer(sgd, model)
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 2)
        [-0.25, 0.75]
    """
    kind, passes = CommunicationType.allreduce, num_steps_per_communication
    return BluefogOptimizer(optimizer, model, GradientAllreduce(), kind, passes)


def DistributedNeighborAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """Wrap an optimizer so that each step averages with the neighbors and then updates.

    This is `DistributedAdaptWithCombineOptimizer` with `CommunicationType.neighbor_allreduce`. It
    uses the current topology, unless the script sets the optimizer's weights.

    All ranks must make this optimizer. It broadcasts nothing, so call `broadcast_parameters` to
    start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns.

    Example:
        Each rank starts at x = rank, and its gradient is x.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedNeighborAllreduceOptimizer(sgd, model)
        ...     optimizer.self_weight, optimizer.src_weights = 0.75, {1 - bf.rank(): 0.25}
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 2)
        [0.25, 0.25]
    """
    kind = CommunicationType.neighbor_allreduce
    return DistributedAdaptWithCombineOptimizer(optimizer, model, kind, num_steps_per_communication)


def DistributedAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """Wrap an optimizer so that each step starts from the mean parameters of all ranks.

    This is `DistributedAdaptWithCombineOptimizer` with `CommunicationType.allreduce`. Each rank
    applies its own update to the mean, so the ranks' parameters still differ. To average the
    gradients instead, use `DistributedGradientAllreduceOptimizer`.

    All ranks must make this optimizer. It broadcasts nothing, so call `broadcast_parameters` to
    start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns.

    Example:
        Each rank starts at x = rank, and its gradient is x.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedAllreduceOptimizer(sgd, model)
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 4)
        [1.5, 1.0, 0.5, 0.0]
    """
    kind = CommunicationType.allreduce
    return DistributedAdaptWithCombineOptimizer(optimizer, model, kind, num_steps_per_communication)


def DistributedHierarchicalNeighborAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> BluefogOptimizer:
    """Wrap an optimizer so that each step averages within and between machines, then updates.

    This is `DistributedAdaptWithCombineOptimizer` with
    `CommunicationType.hierarchical_neighbor_allreduce`. The parameters are averaged within each
    machine, and then with the neighboring machines in the current machine topology.

    All ranks must make this optimizer. It broadcasts nothing, so call `broadcast_parameters` to
    start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns.

    Example:
        Each rank starts at x = rank, and its gradient is x.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedHierarchicalNeighborAllreduceOptimizer(sgd, model)
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 4, ranks_per_machine=2)
        [1.5, 1.0, 0.5, 0.0]
    """
    kind = CommunicationType.hierarchical_neighbor_allreduce
    return DistributedAdaptWithCombineOptimizer(optimizer, model, kind, num_steps_per_communication)
