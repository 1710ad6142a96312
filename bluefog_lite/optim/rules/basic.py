"""The basic update rules.

In the equations, row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the
learning rate, W is the mixing matrix, and J is the matrix that takes the mean over all ranks.

To *adapt* is to take the inner optimizer's step, and to *combine* is to mix the parameters with the
neighbors' parameters. A *local step* adapts without communicating. `UpdateRule` explains the class
attributes. For example, `refuses` lists the optimizer options that a rule does not support.
"""

from bluefog_lite.optim.rules import EVERY_OPTION, Step, UpdateRule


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
