"""An outer optimizer: SlowMo and DiLoCo, and on any graph but the full one their gossip form.

After some inner steps from the anchor X₀:

    Δ = W(X₀ − X);  X₀ ← WX₀;  the outer step of X₀ along Δ;  X ← X₀
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from bluefog_lite.optim.rules.base import Step, UpdateRule, wide_buffers

MakeOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
# Takes this rank's anchors, and which of them it has replaced. Returns whether all ranks have the
# same anchors, and which ones any rank has replaced.
Comparison = Callable[[list[torch.Tensor], list[bool]], tuple[bool, list[bool]]]


class Outer(UpdateRule):
    """The outer optimizer of one rank.

    If mixing gives the exact mean, the wrapper sets `compare_ranks`. The ranks then normally share
    X₀, and in a round in which they do, only the change is sent.
    """

    remembers_parameters = True
    _has_independent_state = True

    def __init__(self, make: MakeOptimizer) -> None:
        self.compare_ranks: Comparison = lambda anchors, replaced: (False, replaced)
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
        replaced = step.state.setdefault("replaced", [])  # since the last round
        for index in itertools.compress(itertools.count(), step.replaced):
            anchors[index].copy_(step.parameters[index])
            replaced.append(index)
        step.adapt()
        if not step.communicates:
            return
        # With the anchor rounded as X was, so that the rounding does not act as a gradient.
        changes = [a.to(x.dtype) - x for a, x in zip(anchors, step.parameters, strict=True)]
        flags = [index in replaced for index in range(len(anchors))]
        are_equal, flags = self.compare_ranks(anchors, flags)
        step.mix_(changes if are_equal else [*changes, *anchors])
        replaced.clear()
        try:
            self._outer_step(step, anchors, changes, flags)
        finally:
            torch._foreach_copy_(step.parameters, anchors)

    def _outer_step(
        self,
        step: Step,
        anchors: list[torch.Tensor],
        changes: list[torch.Tensor],
        replaced: list[bool],
    ) -> None:
        if list(map(id, anchors)) != list(map(id, self._anchors)):  # at first, and after a load
            self._outer: torch.optim.Optimizer = self._make(anchors)
            if step.state.get("outer_size") == len(anchors):
                self._outer.load_state_dict(step.state["outer"])
            self._anchors = anchors
        for anchor in itertools.compress(anchors, replaced):
            self._outer.state.pop(anchor, None)  # the momentum belongs to the old weights
        for x, anchor, change in zip(step.parameters, anchors, changes, strict=True):
            anchor.grad = change.to(anchor.dtype) if x.requires_grad else None
        self._outer.step()
        self._outer.zero_grad()
        step.state.update(outer=self._outer.state_dict(), outer_size=len(anchors))
