"""The wrapper's part for rules that average gradients: when, and what else must agree."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bluefog_lite.ops.allreduce import allreduce
from bluefog_lite.ops.parameters import (
    broadcast_optimizer_state,
    broadcast_parameters,
)
from bluefog_lite.optim.facade import OptimizerFacade
from bluefog_lite.optim.gradients import GradientAverager
from bluefog_lite.optim.hooks import after_backward
from bluefog_lite.optim.joining import Event, Join
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.runtime.context import Context, slot

Closure = Callable[[], Any]


class GradientSync(OptimizerFacade):
    _rule: UpdateRule
    _context: Context
    _join: Join
    _number: int
    _name: str
    _averager: GradientAverager
    _has_mean_gradients = False
    _is_syncing = True

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. Only gradient allreduce needs it."""
        before, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = before

    def _is_due(self, pass_is_coming: bool = False) -> bool:
        """Whether the next step communicates."""
        return True

    def _parameters(self) -> list[torch.Tensor]:
        return self._all_parameters()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._rule.averages_gradients or slot.get().context is not self._context:
            return
        self._has_mean_gradients = False
        if self._is_syncing and self._is_due():
            if not self._averager.is_under_way:
                self._begin_averaging()
                after_backward(self._average_gradients)
            self._averager.gradient_is_ready(parameter)

    def _begin_averaging(self) -> None:
        self._join.announce(self._number, Event.GRADIENTS)
        self._averager.begin(self._parameters())

    def _average_gradients(self) -> None:
        if not self._averager.is_under_way:
            self._begin_averaging()
        self._averager.finish()
        self._has_mean_gradients = True

    def _complete_the_mean_gradients(self) -> None:
        """If no hook has fired. And all ranks must skip a step that a GradScaler skips on any."""
        if not self._has_mean_gradients:
            self._average_gradients()
        if (found_inf := vars(self).get("found_inf")) is not None:
            share = self._mean_of(Event.OVERFLOW, float(bool(found_inf)))
            self.found_inf = torch.tensor(share, device="cpu")
            if share and not found_inf:
                warnings.warn(
                    "only some ranks' GradScalers have seen an overflow, so their scales now "
                    "differ. Under gradient allreduce, give the local parameter groups a scaler "
                    "of their own, and end each accumulation outside no_sync().",
                    stacklevel=4,
                )

    def _with_mean_loss(self, closure: Closure) -> Any:
        """A line search must take the same turns on all ranks."""
        loss = closure()
        if not self._has_mean_gradients:
            self._average_gradients()
        self._has_mean_gradients = False
        mean = None if loss is None else self._mean_of(Event.LOSS, torch.as_tensor(loss).item())
        return loss.new_tensor(mean) if isinstance(loss, torch.Tensor) else mean

    def _mean_of(self, event: Event, value: float) -> float:
        self._join.announce(self._number, event)
        mine = torch.tensor(value, dtype=torch.float64, device="cpu")
        return allreduce(mine, name=f"{self._name}, {event.name.lower()}").item()

    def _take_all_from(self, root: int) -> None:
        """But the state of the parameters that stay local stays each rank's own."""
        groups = [group for group in self.optimizer.param_groups if not group.get("gossip", True)]
        state = self.optimizer.state
        local = {p: state[p] for group in groups for p in group["params"] if p in state}
        broadcast_parameters(self._parameters(), root)
        broadcast_optimizer_state(self, root)
        self.optimizer.state.update(local)
