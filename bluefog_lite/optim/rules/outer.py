"""An outer optimizer: SlowMo and DiLoCo, and on any graph but the full one their gossip form.

After some inner steps from the anchor X₀:

    Δ = W(X₀ − X);  X₀ ← WX₀;  the outer step of X₀ along Δ;  X ← X₀
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bluefog_lite.optim.rules.base import Step, UpdateRule, wide_buffers

MakeOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


class Outer(UpdateRule):
    """The outer optimizer of one rank.

    If mixing gives the exact mean, the ranks normally share X₀, so only the change is sent. The
    wrapper then sets `are_equal_everywhere`, which checks that in each round.
    """

    remembers_parameters = True
    _can_miss_a_round = True

    def __init__(self, make: MakeOptimizer) -> None:
        self.are_equal_everywhere: Callable[[Sequence[torch.Tensor]], bool] = lambda _: False
        self._make = make
        self._anchors: list[torch.Tensor] = []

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
        anchors = wide_buffers(step, "start", torch.clone)
        self._forget_replaced(step, anchors)
        step.adapt()
        if not step.communicates:
            return
        # With the anchor rounded as X was, so that the rounding does not act as a gradient.
        changes = [a.to(x.dtype) - x for a, x in zip(anchors, step.parameters, strict=True)]
        step.mix_(changes if self.are_equal_everywhere(anchors) else [*changes, *anchors])
        try:
            self._outer_step(step, anchors, changes)
        finally:
            torch._foreach_copy_(step.parameters, anchors)

    def _forget_replaced(self, step: Step, anchors: list[torch.Tensor]) -> None:
        """Loaded weights become the anchor, and the momentum of the old ones is dropped."""
        for index, is_replaced in enumerate(step.replaced):
            if is_replaced:
                anchors[index].copy_(step.parameters[index])
                step.state.get("outer", {}).get("state", {}).pop(index, None)
                if self._anchors:
                    self._outer.state.pop(anchors[index], None)

    def _outer_step(
        self, step: Step, anchors: list[torch.Tensor], changes: list[torch.Tensor]
    ) -> None:
        if list(map(id, anchors)) != list(map(id, self._anchors)):  # at first, and after a load
            self._outer: torch.optim.Optimizer = self._make(anchors)
            if step.state.get("outer_size") == len(anchors):
                self._outer.load_state_dict(step.state["outer"])
            self._anchors = anchors
        for x, anchor, change in zip(step.parameters, anchors, changes, strict=True):
            anchor.grad = change.to(anchor.dtype) if x.requires_grad else None
        self._outer.step()
        self._outer.zero_grad()
        step.state.update(outer=self._outer.state_dict(), outer_size=len(anchors))
