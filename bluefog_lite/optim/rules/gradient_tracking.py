"""The gradient tracking update rule."""

import torch

from bluefog_lite.optim.rules.base import Step, UpdateRule, require_dense_first_order, wide_buffers


class GradientTracking(UpdateRule):
    """Gradient tracking is an update rule that steps along an estimate of the mean gradient.

    It reaches the optimum at a constant learning rate even if the ranks' data differ. One step is::

        X′ = W(X − aY);  Y′ = WY + G(X′) − G(X);  Y₀ = G(X₀)

    Row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the learning
    rate, and W is the mixing matrix. A prime marks the next step's value. The mean of Y over the
    ranks is always the mean gradient. The inner optimizer gets Y in place of G, so Adam scales what
    all ranks have in common instead of each rank's own gradient. Both X and Y are sent, which
    doubles the traffic.

    Pass an instance, or the name "gradient_tracking", as the `algorithm` of `DistributedOptimizer`.
    The rule needs a doubly stochastic W, which may be directed and may change between rounds. Its
    default topology is "base2". It cannot be used with `local_steps` or `compression`. The inner
    optimizer cannot be LBFGS or SparseAdam.

    Example:
        Rank i minimizes ½(x − i)², so the optimum of the mean loss on four ranks is 1.5.

        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=bf.GradientTracking())
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         ((model[0] - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """

    needs = "doubly stochastic"
    refuses = ("local_steps", "compression")

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        require_dense_first_order(self, optimizer)

    def step(self, step: Step) -> None:
        tracked, gradients = wide_buffers(step, "tracked"), step.gradients  # Y − G between steps
        torch._foreach_add_(tracked, gradients)
        step.adapt(tracked)
        step.mix_([*step.parameters, *tracked])
        torch._foreach_sub_(tracked, gradients)
