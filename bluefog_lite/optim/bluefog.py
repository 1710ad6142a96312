"""Bluefog's optimizers, which configure the same wrapper as `DistributedOptimizer` does.

They differ from it in three ways. They broadcast nothing, they count training passes instead of
steps, and the script chooses each round's weights by setting attributes.

A training pass is one forward and backward pass. Bluefog is the library whose interface these
classes keep, and the weights are those of the mixing matrix.
"""

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from bluefog_lite.arguments import whole_number
from bluefog_lite.group.weights import Weights
from bluefog_lite.optim.asynchronous import PushSumSynchronizer, WindowSynchronizer
from bluefog_lite.optim.codecs import Identity
from bluefog_lite.optim.gossip import Clock
from bluefog_lite.optim.gossip_round import MixingMatrix
from bluefog_lite.optim.models import Models
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.basic import (
    AdaptThenCombine,
    AdaptWithCombine,
    AsyncPushSum,
    GradientAllreduce,
)
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime.state import current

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


class _PassClock(Clock):
    """Makes a step communicate once `period` training passes have run since the last round.

    A pass is normally counted when its first gradient arrives. If the forward hook has never fired,
    as under `torch.compile`, each backward pass counts.

    Attributes:
        is_skipping: Whether the script is inside `skip_synchronize`.
    """

    counts_passes = True
    is_skipping = _has_seen_forward = _has_uncounted_pass = False
    _last_backward = -1

    def is_due(self, pass_is_coming: bool = False) -> bool:
        # A training pass that reaches none of the parameters must count on this rank as on others.
        passes = self.passes + (pass_is_coming or self._has_uncounted_pass)
        return passes >= self.period and not self.is_skipping

    def count_step(self, has_communicated: bool) -> None:
        super().count_step(has_communicated)
        if has_communicated or self.is_skipping:
            self.passes, self._has_uncounted_pass = 0, False

    def on_forward(self) -> None:
        self._has_seen_forward = self._has_uncounted_pass = True

    def on_gradient(self, modules: list[torch.nn.Module]) -> None:
        backward = torch._C._current_graph_task_id()
        is_unhooked = not self._has_seen_forward and any(each.training for each in modules)
        if self._has_uncounted_pass or (is_unhooked and backward != self._last_backward):
            self.passes += 1
        self._has_uncounted_pass, self._last_backward = False, backward

    def on_closure(self) -> None:
        self.passes += 1
        self._has_seen_forward, self._has_uncounted_pass = True, False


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
        communication_type: CommunicationType,
        passes: int,
        kind: type[Synchronizer] = Synchronizer,
    ) -> None:
        self.communication_type = communication_type
        self._clock = _PassClock(whole_number("num_steps_per_communication", passes, 1))
        # The synchronizer must not keep this wrapper alive.
        choose_matrix = partial(type(self)._choose_matrix, weakref.proxy(self))
        parts = rule, self._clock, choose_matrix, Identity(), kind
        super().__init__(optimizer, model, current().world, *parts)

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
        self._synchronizer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Keep a `step()` in a `with` block from repeating what `synchronize` has done.

        Yields:
            Nothing.
        """
        self._clock.is_skipping = self._rule.overlaps or self._rule.averages_gradients
        try:
            yield
        finally:
            self._clock.is_skipping = False

    def turn_on_timeline(self) -> None:
        """Add this optimizer's passes and steps to the timeline, if one is being written."""
        self._synchronizer.is_on_timeline = True

    def turn_off_timeline(self) -> None:
        """Stop adding this optimizer's passes and steps to the timeline."""
        self._synchronizer.is_on_timeline = False

    def register_step_function(self, function: Callable[..., None]) -> None:
        """Replace the inner optimizer's step with a function that updates one parameter.

        Args:
            function: A function that updates the parameter in place. It is called without autograd,
                as `function(optimizer, parameter, gradient, group)`, for each parameter that has a
                gradient.
        """
        wrapper = weakref.ref(self)
        self._inner.step_function = lambda x, group: function(wrapper(), x, x.grad, group)

    def _retire(self) -> None:
        """Do nothing when a newer wrapper takes over, since counting passes needs the hooks."""

    def _choose_matrix(self, round: int) -> MixingMatrix | None:
        """Return the mixing matrix that the script's attributes describe."""
        kind, group = self.communication_type, self._synchronizer.group
        if kind is CommunicationType.neighbor_allreduce:
            weights = Weights(self.self_weight, self.src_weights, self.dst_weights)
            return MixingMatrix(group.topology, False, weights)
        if kind is CommunicationType.hierarchical_neighbor_allreduce:
            weights = Weights(self.self_weight, self.src_machine_weights, self.dst_machine_weights)
            return MixingMatrix(group.machine_topology, True, weights)
        return MixingMatrix(None) if kind is CommunicationType.allreduce else None


class WindowOptimizer(BluefogOptimizer):
    """A window optimizer is the wrapper that Bluefog's asynchronous optimizer factories return.

    Its windows have no names, so `win_free` does not affect them.

    Attributes:
        force_barrier: Whether the ranks wait for each other in every step that communicates. Puts
            and gets then give exactly adapt-with-combine. All ranks must set the same value.
    """

    _synchronizer: WindowSynchronizer

    def __init__(
        self, optimizer: Optimizer, model: Models, rule: UpdateRule, passes: int, gets: bool = False
    ) -> None:
        kind = PushSumSynchronizer if isinstance(rule, AsyncPushSum) else WindowSynchronizer
        super().__init__(optimizer, model, rule, CommunicationType.neighbor_allreduce, passes, kind)
        self._synchronizer.open_windows(self._synchronizer.group.topology)
        self._synchronizer.windows.gets = gets

    @property
    def force_barrier(self) -> bool:
        return self._synchronizer.windows.force_barrier

    @force_barrier.setter
    def force_barrier(self, value: bool) -> None:
        self._synchronizer.windows.force_barrier = value

    def unregister_window(self) -> None:
        """Free this optimizer's windows. The optimizer cannot take a step afterwards."""
        self._synchronizer.retire()

    _retire = unregister_window

    def _holds_the_topology(self) -> bool:
        return self._synchronizer.windows.is_open

    def _choose_matrix(self, round: int) -> MixingMatrix | None:
        if self.communication_type is CommunicationType.empty:
            return None
        weights = Weights(None, self.src_weights, self.dst_weights)
        return MixingMatrix(self._synchronizer.group.topology, False, weights)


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


def DistributedWinPutOptimizer(
    optimizer: Optimizer,
    model: Models,
    num_steps_per_communication: int = 1,
    window_prefix: str | None = None,
) -> WindowOptimizer:
    """Wrap an optimizer so that each rank sends its parameters to its neighbors asynchronously.

    In each step, a rank puts its parameters into its out-neighbors' windows, averages with the
    latest values in its own window as `win_update` does, and takes the inner optimizer's step. The
    attribute `dst_weights` selects and scales the puts, as in `win_put`.

    All ranks must make this optimizer together, but they may then take different numbers of steps.
    It broadcasts nothing, so call `broadcast_parameters` to start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.
        window_prefix: This has no effect, because the windows have no names that could clash.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns. It also has
        the method `unregister_window`, which frees its windows. If all ranks set the attribute
        `force_barrier` to True, they wait for each other, and the result is exactly
        adapt-with-combine. The average always uses the topology's weights, so `self_weight` has no
        effect.

    Example:
        Each rank starts at x = rank, and its gradient is x.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedWinPutOptimizer(sgd, model)
        ...     optimizer.force_barrier = True  # so that the result does not depend on timing
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 2)
        [0.5, 0.0]
    """
    return WindowOptimizer(optimizer, model, AdaptWithCombine(), num_steps_per_communication)


def DistributedPullGetOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> WindowOptimizer:
    """Wrap an optimizer so that each rank fetches its neighbors' parameters asynchronously.

    In each step, a rank gets its in-neighbors' current parameters, averages with them as
    `win_update` does, and takes the inner optimizer's step. The attribute `src_weights` selects and
    scales the gets, as in `win_get`.

    All ranks must make this optimizer together, but they may then take different numbers of steps.
    It broadcasts nothing, so call `broadcast_parameters` to start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns. It also has
        the method `unregister_window`, which frees its windows. If all ranks set the attribute
        `force_barrier` to True, they wait for each other, and the result is exactly
        adapt-with-combine. The average always uses the topology's weights, so `self_weight` has no
        effect.

    Example:
        Each rank starts at x = rank, and its gradient is x.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedPullGetOptimizer(sgd, model)
        ...     optimizer.force_barrier = True  # so that the result does not depend on timing
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     return model.weight.item()
        >>> bf.simulate(main, 2)
        [0.5, 0.0]
    """
    passes = num_steps_per_communication
    return WindowOptimizer(optimizer, model, AdaptWithCombine(), passes, gets=True)


def DistributedPushSumOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> WindowOptimizer:
    """Wrap an optimizer so that the ranks train with asynchronous push-sum.

    The method is stochastic gradient push (Assran et al. 2019) without rounds, so no rank waits for
    another. A rank's parameters are X = U/w, where U holds the weighted parameters and the weight w
    starts at 1. In each step, the rank adds the inner optimizer's update to U, adds the values that
    have arrived to U and w, and sends a fraction of both to its out-neighbors. `averaged` gives
    ΣU/Σw over all ranks, including the values that are still in flight.

    All ranks must make this optimizer together, but they may then take different numbers of steps.
    It broadcasts nothing, so call `broadcast_parameters` to start all ranks from the same values.

    Args:
        optimizer: The inner optimizer, which is kept as the attribute `optimizer`.
        model: The module, or a list of modules, that the optimizer trains.
        num_steps_per_communication: The number of training passes (forward and backward) for each
            communication. It does not count calls of `step()`.

    Returns:
        An optimizer like the one that `DistributedAdaptWithCombineOptimizer` returns. It also has
        the method `unregister_window`, which frees its windows. If all ranks set the attribute
        `force_barrier` to True, they wait for each other in every step that communicates. The
        optimizer derives its weights from the current topology's graph, and ignores weight
        attributes such as `dst_weights`.

    Example:
        Each rank starts at x = rank, and its gradient is x, so the step halves the mean.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedPushSumOptimizer(sgd, model)
        ...     (model(torch.ones(1)) ** 2 / 2).backward()
        ...     optimizer.step()
        ...     with bf.averaged(model):
        ...         return round(model.weight.item(), 4)
        >>> bf.simulate(main, 2)
        [0.25, 0.25]
    """
    return WindowOptimizer(optimizer, model, AsyncPushSum(), num_steps_per_communication)
