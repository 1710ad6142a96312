"""Bluefog's asynchronous optimizers, on the same wrapper. All ranks make them at the same time."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from bluefog_lite.engine.windows.requests import ACCUMULATE, GET, PUT
from bluefog_lite.optim.bluefog import BluefogOptimizer, CommunicationType
from bluefog_lite.optim.mailboxes import Copies, Shares
from bluefog_lite.optim.models import Models
from bluefog_lite.optim.routes import Route
from bluefog_lite.optim.rules.adapt_with_combine import AdaptWithCombine
from bluefog_lite.optim.rules.async_push_sum import AsyncPushSum
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime.barrier import barrier


class WindowOptimizer(BluefogOptimizer):
    """A window optimizer is the wrapper that Bluefog's asynchronous optimizer factories return.

    Its windows have no names, so `win_free` does not affect them.

    Attributes:
        force_barrier: Whether the ranks wait for each other in every step that communicates. Puts
            and gets then give exactly adapt-with-combine. All ranks must set the same value.
    """

    force_barrier = False

    def __init__(self, optimizer: Optimizer, model: Models, verb: str, passes: int) -> None:
        rule = AsyncPushSum() if verb == ACCUMULATE else AdaptWithCombine()
        super().__init__(optimizer, model, rule, CommunicationType.neighbor_allreduce, passes)
        self._verb = verb
        common = self._context, self._context.topology, self._buckets(self._parameters())
        is_pushing = verb == ACCUMULATE
        self._mailboxes = Shares(*common, self._detector) if is_pushing else Copies(*common)

    def unregister_window(self) -> None:
        """Free this optimizer's windows. The optimizer cannot take a step afterwards."""
        Wrapper._make_way(self)

    _make_way = unregister_window

    def _holds_the_topology(self) -> bool:
        return self._mailboxes is not None and self._mailboxes.is_open

    def _step(
        self,
        is_due: bool,
        adapt: Callable[[], Any] | None,
        errors: list[Exception],
        has_closure: bool = False,
    ) -> Any:
        if not self._holds_the_topology() and self._parameters():
            raise RuntimeError("this optimizer has been unregistered, or replaced by a newer one")
        return super()._step(is_due, adapt, errors, has_closure)

    def _route(self) -> Route | None:
        mailboxes, verb = self._mailboxes, self._verb
        if self.communication_type is CommunicationType.empty:
            return None
        if isinstance(mailboxes, Shares):
            if self.force_barrier:
                self._context.requests.wait_for_own()
                barrier()
            return mailboxes
        assert isinstance(mailboxes, Copies)
        weights = self.dst_weights if verb == PUT else self.src_weights
        return lambda name, bucket: mailboxes.start(bucket, verb, weights, self.force_barrier)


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
    return WindowOptimizer(optimizer, model, PUT, num_steps_per_communication)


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
    return WindowOptimizer(optimizer, model, GET, num_steps_per_communication)


def DistributedPushSumOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> WindowOptimizer:
    """Wrap an optimizer so that the ranks train with asynchronous push-sum.

    The method is stochastic gradient push (Assran et al. 2019) without rounds, so no rank waits for
    another. A rank's parameters are X = U/w, where U holds the weighted parameters and the weight w
    starts at 1. In each step, the rank adds the inner optimizer's update to U, adds the shares that
    have arrived to U and w, and sends shares of both to its out-neighbors. `averaged` gives ΣU/Σw
    over all ranks, including the shares that are still in flight.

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
    return WindowOptimizer(optimizer, model, ACCUMULATE, num_steps_per_communication)
