"""Update rules that replace SGD's momentum, because plain momentum magnifies the bias of gossip.

When the ranks' data differ, gossip at a constant learning rate settles a little away from the
optimum. That error is the bias. The rules here take the inner SGD's step (`Step.adapt`) with its
momentum switched off, and keep their own momentum M in `wide_buffers`: one tensor for each
parameter, in float32 or wider. `Step.groups` gives the `param_groups` entry of each parameter.

A rule's `needs` says what it requires of the mixing matrix, and `refuses` lists the optimizer
options that it does not support. The topology "base2" changes from round to round, and reaches the
exact mean in a few rounds for any number of ranks.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from bluefog_lite.optim.rules import EVERY_OPTION, Step, UpdateRule, wide_buffers
from bluefog_lite.topology import Schedule

_LARGEST_CHECKED_SIZE = 256  # The stability check needs eigenvalues, which are slow for more ranks.


class MomentumRule(UpdateRule):
    """The base class of the rules that keep a momentum of their own in place of the inner SGD's."""

    def __init__(self, beta: float | None = None) -> None:
        if beta is not None and not 0 <= beta < 1:
            raise ValueError(f"beta must be from 0 to below 1, not {beta}")
        self.beta = beta

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        groups = optimizer.param_groups
        is_variant = any(group.get("nesterov") or group.get("maximize") for group in groups)
        if is_variant or not isinstance(optimizer, torch.optim.SGD):
            raise ValueError(
                f"{type(self).__name__} is a momentum of its own, so it needs torch.optim.SGD, "
                'without nesterov or maximize. algorithm="gradient_tracking" takes any optimizer.'
            )

    def _betas(self, groups: list[dict[str, Any]]) -> list[float]:
        """Return β for each group: `beta` if given, or else SGD's momentum, or else 0.9."""
        return [(group["momentum"] or 0.9) if self.beta is None else self.beta for group in groups]

    def _adapt_plainly(self, step: Step, gradients: Sequence[torch.Tensor] | None = None) -> None:
        """Take the inner SGD's step with its momentum switched off."""
        momenta = [(group, group["momentum"]) for group in step.groups]
        try:
            for group, _ in momenta:
                group["momentum"] = 0
            step.adapt(gradients)
        finally:
            for group, momentum in momenta:
                group["momentum"] = momentum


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
        if schedule.size <= _LARGEST_CHECKED_SIZE and _is_unstable(schedule, beta):
            raise ValueError(
                f"quasi-global momentum with beta={beta} diverges on this topology for every lr. "
                'Use topology="base2" or a fixed undirected graph, or a smaller beta.'
            )

    def step(self, step: Step) -> None:
        momenta, betas = wide_buffers(step, "momentum"), self._betas(step.groups)
        before = [x.clone() for x in step.parameters]
        terms = zip(step.gradients, momenta, betas, strict=True)
        self._adapt_plainly(step, [g.add(m, alpha=beta) for g, m, beta in terms])
        step.mix_(step.parameters)
        by_parameter = zip(step.parameters, before, momenta, betas, step.groups, strict=True)
        for x, old, m, beta, group in by_parameter:
            if rate := float(group["lr"]):
                m.lerp_(old.to(m.dtype).sub_(x).div_(rate), 1 - beta)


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
        by_parameter = zip(step.parameters, before, momenta, betas, step.groups, strict=True)
        for x, old, m, beta, group in by_parameter:
            rate, moved = float(group["lr"]), old.to(m.dtype).sub_(x)
            x.sub_(m.mul_(beta), alpha=rate * x.requires_grad)  # A frozen x gets no momentum.
            if rate:
                m += moved.div_(rate)


@lru_cache(maxsize=8)
def _is_unstable(schedule: Schedule, beta: float) -> bool:
    """Return whether quasi-global momentum diverges on this schedule even with zero gradients.

    M feeds the effect of mixing back into X, which can oscillate and grow on a directed graph.

    Without gradients, a step is linear in X and aM. The loop applies one period of the schedule to
    the identity, so that `x` stacked on `m` becomes the transition matrix of that period. An
    eigenvalue of magnitude above 1 means divergence, at any learning rate.
    """
    x, m = np.eye(2 * schedule.size).reshape(2, schedule.size, -1)
    for round in schedule:
        old, x = x, round.matrix() @ (x - beta * m)
        m = beta * m + (1 - beta) * (old - x)
    return bool(abs(np.linalg.eigvals(np.vstack([x, m]))).max() > 1 + 1e-6)
