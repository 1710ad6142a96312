"""The Push-DIGing update rule."""

import torch

from bluefog_lite.optim.rules.base import Step, require_dense_first_order, wide_buffers
from bluefog_lite.optim.rules.push_sum import PushSum, push


class PushDIGing(PushSum):
    """Push-DIGing is gradient tracking for any strongly connected directed graph.

    It combines `PushSum` with `GradientTracking`, and so reaches the optimum at a constant learning
    rate even if the ranks' data differ. One step is::

        U′ = W(U − aY);  w′ = Ww;  X′ = U′/w′;  Y′ = WY + G(X′) − G(X)

    Row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the learning
    rate, and W is a mixing matrix whose columns sum to 1. A prime marks the next step's value. U
    holds the weighted parameters, and w holds one weight for each rank, which starts at 1. Y tracks
    the mean gradient, and the inner optimizer gets Y in place of G. Both U and Y are sent, which
    doubles the traffic.

    Pass an instance, or the name "push_diging", as the `algorithm` of `DistributedOptimizer`. The
    weights, the default topology and the unsupported options are those of `PushSum`. The inner
    optimizer cannot be LBFGS or SparseAdam.

    Example:
        Rank i minimizes ½(x − i)², so the optimum of the mean loss on four ranks is 1.5.

        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=bf.PushDIGing())
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         ((model[0] - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        require_dense_first_order(self, optimizer)

    def step(self, step: Step) -> None:
        tracked, gradients = wide_buffers(step, "tracked"), step.gradients  # Y − G between steps
        torch._foreach_add_(tracked, gradients)
        push(step, tracked)
        torch._foreach_sub_(tracked, gradients)
