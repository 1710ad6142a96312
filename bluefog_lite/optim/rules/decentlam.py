"""The DecentLaM update rule."""

from bluefog_lite.optim.rules.base import EVERY_OPTION, Step, wide_buffers
from bluefog_lite.optim.rules.momentum import MomentumRule


class DecentLaM(MomentumRule):
    """DecentLaM is an update rule that keeps momentum from magnifying the bias of gossip.

    The method is from Yuan et al. 2021. One step is::

        D = (X − W(X − aG))/a;  M ← βM + D;  X ← X − aM

    Row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the learning
    rate, and W is the mixing matrix. The momentum M accumulates D, which is the gradient with the
    effect of mixing included. The step equals X ← W(X − aG) − aβM with the old M, and that form
    also holds at a = 0.

    Pass an instance, or the name "decentlam", as the `algorithm` of `DistributedOptimizer`. The
    rule needs a fixed, symmetric and doubly stochastic W, and its default topology is "hypercube".
    It cannot be used with `local_steps`, `hierarchical`, `global_average_every` or `compression`.

    The inner optimizer must be `torch.optim.SGD` without `nesterov` or `maximize`, and M replaces
    its momentum. The rule divides by a, so do not raise the learning rate by orders of magnitude at
    once.

    Args:
        beta: The momentum factor β, which is at least 0 and below 1. By default it is the inner
            SGD's momentum, or 0.9 if that momentum is 0.

    Raises:
        ValueError: If `beta` is out of range.

    Example:
        Rank i minimizes ½(x − i)², so the optimum of the mean loss on two ranks is 0.5.

        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     rule = bf.DecentLaM(beta=0.25)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=rule)
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         ((model[0] - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """

    default_topology = "hypercube"
    needs = "fixed and symmetric"
    refuses = EVERY_OPTION

    def step(self, step: Step) -> None:
        momenta, betas = wide_buffers(step, "momentum"), self._betas(step.groups)
        before = [x.clone() for x in step.parameters]
        self._adapt_plainly(step)
        step.mix_(step.parameters)
        for x, old, m, beta, group in zip(
            step.parameters, before, momenta, betas, step.groups, strict=True
        ):
            rate, moved = float(group["lr"]), old.to(m.dtype).sub_(x)
            x.sub_(m.mul_(beta), alpha=rate * x.requires_grad)
            if rate:
                m += moved.div_(rate)
