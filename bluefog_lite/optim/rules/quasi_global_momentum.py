"""The quasi-global momentum update rule."""

from functools import lru_cache

import numpy as np
import torch

from bluefog_lite.optim.rules.base import Step, wide_buffers
from bluefog_lite.optim.rules.momentum import MomentumRule
from bluefog_lite.topology import Schedule

_CHECKED_UP_TO = 256


class QuasiGlobalMomentum(MomentumRule):
    """Quasi-global momentum is an update rule whose momentum follows the mixed parameters.

    The method is from Lin et al. 2021. One step is::

        X′ = W(X − a(βM + G));  M ← βM + (1 − β)(X − X′)/a

    Row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the learning
    rate, and W is the mixing matrix. X′ is the next step's X. The momentum M follows how the
    parameters really move, so it reflects the neighbors' gradients too, at no extra traffic.

    Pass an instance, or the name "quasi_global_momentum", as the `algorithm` of
    `DistributedOptimizer`. The rule needs a doubly stochastic W, which may be directed and may
    change between rounds. Its default topology is "base2". It cannot be used with `local_steps` or
    `compression`. A topology of up to 256 ranks on which the rule would diverge, such as a long
    directed ring, is refused.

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
        ...     rule = bf.QuasiGlobalMomentum(beta=0.25)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=rule)
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         ((model[0] - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """

    needs = "doubly stochastic"
    refuses = ("local_steps", "compression")

    def check_topology(self, schedule: Schedule, optimizer: torch.optim.Optimizer) -> None:
        beta = max(self._betas(optimizer.param_groups))
        if schedule.size <= _CHECKED_UP_TO and _grows_without_gradients(schedule, beta):
            raise ValueError(
                f"quasi-global momentum with beta={beta} diverges on this topology at any rate. "
                'Use topology="base2" or a fixed undirected graph, or a smaller beta.'
            )

    def step(self, step: Step) -> None:
        momenta, betas = wide_buffers(step, "momentum"), self._betas(step.groups)
        before = [x.clone() for x in step.parameters]
        terms = zip(step.gradients, momenta, betas, strict=True)
        self._adapt_plainly(step, [g.add(m, alpha=beta) for g, m, beta in terms])
        step.mix_(step.parameters)
        for x, old, m, beta, group in zip(
            step.parameters, before, momenta, betas, step.groups, strict=True
        ):
            if rate := float(group["lr"]):
                m.lerp_(old.to(m.dtype).sub_(x).div_(rate), 1 - beta)


@lru_cache(maxsize=8)
def _grows_without_gradients(schedule: Schedule, beta: float) -> bool:
    """M feeds the mixing back into X. On a directed graph, that can swing up."""
    x, m = np.eye(2 * schedule.size).reshape(2, schedule.size, -1)
    for round in schedule:
        old, x = x, round.matrix() @ (x - beta * m)
        m = beta * m + (1 - beta) * (old - x)
    return bool(abs(np.linalg.eigvals(np.vstack([x, m]))).max() > 1 + 1e-6)
