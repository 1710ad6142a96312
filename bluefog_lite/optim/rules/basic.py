"""The basic update rules, which keep no state of their own.

To *adapt* is to take the inner optimizer's step, and to *combine* is to mix the parameters.
"""

from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.step import Step


class AdaptWithCombine(UpdateRule):
    """Adapt-with-combine: X ← WX − aG(X).

    The exchange does not need the gradient, so it overlaps the whole forward and backward pass.
    """

    overlaps = True
    takes_drift_correction = True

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

    takes_drift_correction = True

    def step(self, step: Step) -> None:
        step.adapt()
        step.mix_(step.parameters)


class GradientAllreduce(UpdateRule):
    """Gradient allreduce: X ← X − aJG(X), as in DistributedDataParallel.

    The wrapper has already averaged the gradients when `step` is called.
    """

    averages_gradients = True

    def step(self, step: Step) -> None:
        step.adapt()


class AsyncPushSum(UpdateRule):
    """Asynchronous push-sum, which is stochastic gradient push (Assran et al. 2019) without rounds.

    The wrapper runs this rule with `PushSumWindows`, which holds the equations.
    """

    overlaps = True  # The early snapshot separates the inner optimizer's update from the old X.
    default_topology = "exponential"
    remembers_parameters = True  # Older values wait in the neighbors' receive buffers.

    def step(self, step: Step) -> None:
        step.adapt()
        step.combine()
