"""An outer optimizer: SlowMo and DiLoCo, and on any graph but the full one their gossip form.

After some inner steps from X₀:  Δ = W(X₀ − X);  X₀ ← WX₀;  the outer step of X₀ along Δ;  X ← X₀
"""

from collections.abc import Callable
from typing import Any

import torch

from bluefog_lite.optim.rules.base import Step, UpdateRule

MakeOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


class Outer(UpdateRule):
    """One rank's. With `is_exact_mean`, X₀ is alike after the first round, and need not travel."""

    def __init__(self, make: MakeOptimizer) -> None:
        self.is_exact_mean = False
        self._make = make
        self._starts: list[torch.Tensor] = []

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        made = self._make([torch.zeros(1, requires_grad=True)]) if callable(self._make) else None
        if not isinstance(made, torch.optim.Optimizer):
            raise TypeError(
                "outer_optimizer must be a function from parameters to an optimizer, such as "
                "lambda tensors: torch.optim.SGD(tensors, lr=0.7, momentum=0.9, nesterov=True)"
            )

    def restart(self, state: dict[str, Any]) -> None:
        """Nothing in its state rests on a sum over the ranks."""

    def step(self, step: Step) -> None:
        starts = step.buffers("start", torch.clone)
        step.adapt()
        if not step.communicates:
            return
        if list(map(id, starts)) != list(map(id, self._starts)):  # at first, and after a load
            self._starts, self._outer = starts, self._make(starts)
            if step.state.get("outer_size") == len(starts):
                self._outer.load_state_dict(step.state["outer"])
        changes = [start - x for start, x in zip(starts, step.parameters, strict=True)]
        is_shared = self.is_exact_mean and step.state.get("outer_size") == len(starts)
        step.mix_(changes if is_shared else [*changes, *starts])
        for x, start, change in zip(step.parameters, starts, changes, strict=True):
            start.grad = change if x.requires_grad else None
        self._outer.step()
        self._outer.zero_grad()
        torch._foreach_copy_(step.parameters, starts)
        step.state.update(outer=self._outer.state_dict(), outer_size=len(starts))
