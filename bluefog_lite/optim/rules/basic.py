"""The basic update rules, and the outer optimizer, which runs on top of local steps.

In the equations, row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the
learning rate, W is the mixing matrix, and J is the matrix that takes the mean over all ranks.

To *adapt* is to take the inner optimizer's step, and to *combine* is to mix the parameters with the
neighbors' parameters. A *local step* adapts without communicating. `UpdateRule` explains the class
attributes. For example, `refuses` lists the optimizer options that a rule does not support.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from bluefog_lite.optim.rules import EVERY_OPTION, Step, UpdateRule, wide_buffers

MakeOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
AnchorComparison = Callable[[list[torch.Tensor], list[bool]], tuple[bool, list[bool]]]


class AdaptWithCombine(UpdateRule):
    """Adapt-with-combine: X ← WX − aG(X).

    The exchange does not need the gradient, so it overlaps the whole forward and backward pass.
    """

    overlaps = True
    refuses = ()
    _has_independent_state = True

    def step(self, step: Step) -> None:
        if step.is_additive:  # The order does not matter, so the update can overlap the exchange.
            step.adapt()
            step.combine()
        else:
            step.combine()
            step.adapt()


class AdaptThenCombine(UpdateRule):
    """Adapt-then-combine: X ← W(X − aG(X)).

    On the full graph with plain SGD this is synchronous SGD. No computation overlaps the exchange.
    """

    refuses = ()
    _has_independent_state = True

    def step(self, step: Step) -> None:
        step.adapt()
        step.mix_(step.parameters)


class GradientAllreduce(UpdateRule):
    """Gradient allreduce: X ← X − aJG(X), as in DistributedDataParallel.

    The wrapper has already averaged the gradients when `step` is called.
    """

    averages_gradients = True
    refuses = EVERY_OPTION
    _has_independent_state = True

    def step(self, step: Step) -> None:
        step.adapt()


class AsyncPushSum(UpdateRule):
    """Asynchronous push-sum, which is stochastic gradient push (Assran et al. 2019) without rounds.

    The wrapper runs this rule with `asynchronous.PushSumWindows`, which holds the equations.
    """

    overlaps = True  # The early snapshot separates the inner optimizer's update from the old X.
    default_topology = "exponential"
    refuses = ("hierarchical", "global_average_every", "compression")
    remembers_parameters = True  # Older values wait in the neighbors' receive buffers.
    _has_independent_state = True

    def step(self, step: Step) -> None:
        step.adapt()
        step.combine()


class Outer(UpdateRule):
    """The outer optimizer of one rank: SlowMo or DiLoCo, or their gossip form on a sparser graph.

    The anchor X₀ holds the parameters as they were after the last communication. After some local
    steps, the rule computes::

        Δ = W(X₀ − X);  X₀ ← WX₀;  the outer optimizer steps X₀ with the gradient Δ;  X ← X₀

    A parameter counts as *replaced* if the script has overwritten it, as by loading a model. Its
    anchor and its outer momentum then start afresh.

    Attributes:
        compare_ranks: A function that takes this rank's anchors and a flag for each replaced
            parameter. It returns whether all ranks have the same anchors, and which parameters
            count as replaced. The wrapper sets this function if mixing gives the exact mean. The
            ranks then normally share X₀, so only the change has to be sent.
    """

    remembers_parameters = True
    _has_independent_state = True

    def __init__(self, make: MakeOptimizer) -> None:
        self.compare_ranks: AnchorComparison = lambda anchors, replaced: (False, replaced)
        self._make = make
        self._outer = OuterOptimizer(make)

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        check_outer(self._make)

    def restart(self, state: dict[str, Any]) -> None:
        """Keep the state, since none of it depends on a sum over the ranks."""

    def step(self, step: Step) -> None:
        anchors = wide_buffers(step, "start", torch.clone)
        replaced = step.state.setdefault("replaced", [])  # Indices replaced since the last round.
        for index in itertools.compress(itertools.count(), step.replaced):
            anchors[index].copy_(step.parameters[index])
            replaced.append(index)
        step.adapt()
        if not step.communicates:
            return
        # The anchor is rounded as X was, so that the rounding does not act as a gradient.
        changes = [a.to(x.dtype) - x for a, x in zip(anchors, step.parameters, strict=True)]
        flags = [index in replaced for index in range(len(anchors))]
        are_equal, flags = self.compare_ranks(anchors, flags)
        step.mix_(changes if are_equal else [*changes, *anchors])
        replaced.clear()
        try:
            self._outer.step(step.state, step.parameters, anchors, changes, flags)
        finally:
            torch._foreach_copy_(step.parameters, anchors)


class OuterOptimizer:
    """The user's outer optimizer for some anchors, whose state is kept in a rule's state."""

    def __init__(self, make: MakeOptimizer) -> None:
        self._make = make
        self._anchors: list[torch.Tensor] = []

    def step(
        self,
        state: dict[str, Any],
        parameters: list[torch.Tensor],
        anchors: list[torch.Tensor],
        changes: list[torch.Tensor],
        replaced: list[bool],
    ) -> None:
        """Step the anchors with the changes as their gradients, and save the state."""
        # The anchors are new tensor objects in the first round, and after a checkpoint is loaded.
        if list(map(id, anchors)) != list(map(id, self._anchors)):
            self._outer: torch.optim.Optimizer = self._make(anchors)
            if state.get("outer_size") == len(anchors):
                self._outer.load_state_dict(state["outer"])
            self._anchors = anchors
        for anchor in itertools.compress(anchors, replaced):
            self._outer.state.pop(anchor, None)  # The momentum belongs to the old values.
        for x, anchor, change in zip(parameters, anchors, changes, strict=True):
            anchor.grad = change.to(anchor.dtype) if x.requires_grad else None
        self._outer.step()
        self._outer.zero_grad()
        state.update(outer=self._outer.state_dict(), outer_size=len(anchors))


def check_outer(make: MakeOptimizer) -> None:
    """Raise TypeError unless the `outer_optimizer` argument makes an optimizer."""
    made = make([torch.zeros(1, requires_grad=True)]) if callable(make) else None
    if not isinstance(made, torch.optim.Optimizer):
        raise TypeError(
            "outer_optimizer must be a function from parameters to an optimizer, such as "
            "lambda tensors: torch.optim.SGD(tensors, lr=0.7, momentum=0.9, nesterov=True)"
        )
