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
    force_barrier = False

    def __init__(self, optimizer: Optimizer, model: Models, verb: str, passes: int) -> None:
        rule = AsyncPushSum() if verb == ACCUMULATE else AdaptWithCombine()
        super().__init__(optimizer, model, rule, CommunicationType.neighbor_allreduce, passes)
        self._verb = verb
        common = self._context, self._context.topology, self._buckets(self._parameters())
        is_pushing = verb == ACCUMULATE
        self._mailboxes = Shares(*common, self._detector) if is_pushing else Copies(*common)

    def unregister_window(self) -> None:
        """Frees its windows. It can take no step afterwards."""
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
    """Put x; `win_update`; the inner step. `window_prefix` has no effect, as no names can clash."""
    return WindowOptimizer(optimizer, model, PUT, num_steps_per_communication)


def DistributedPullGetOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> WindowOptimizer:
    """Get the neighbors' x; `win_update`; the inner step."""
    return WindowOptimizer(optimizer, model, GET, num_steps_per_communication)


def DistributedPushSumOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> WindowOptimizer:
    """Asynchronous push-sum."""
    return WindowOptimizer(optimizer, model, ACCUMULATE, num_steps_per_communication)
