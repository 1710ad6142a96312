"""Update rules that replace SGD's momentum, because plain momentum magnifies the bias of gossip.

The rules here take the inner SGD's step with its momentum switched off, and keep their own momentum
M. With local steps, a whole round counts as one step of M.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.step import Step, wide_buffers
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

    def _moves(self, step: Step, before: list[torch.Tensor]) -> list[torch.Tensor | None]:
        """At the end of a round, return the mean of (X − X′)/a over its steps, and otherwise None.

        A step at a rate of zero counts for nothing.
        """
        moves: list[torch.Tensor | None] = []
        for x, old, group in zip(step.parameters, before, step.groups, strict=True):
            wide, rate = torch.promote_types(x.dtype, torch.float32), float(group["lr"])
            moves.append(old.to(wide).sub_(x).div_(rate) if rate else None)
        if step.period == 1:
            return moves
        for index, total in enumerate(wide_buffers(step, "moves")):
            if (move := moves[index]) is not None:
                total.add_(move)
            moves[index] = total / step.period if step.communicates else None
            if step.communicates:
                total.zero_()
        return moves


class QuasiGlobalMomentum(MomentumRule):
    """Quasi-global momentum is an update rule whose momentum follows the mixed parameters.

    The method is from Lin et al. 2021. One step is::

        X′ = W(X − a(βM + G));  M ← βM + (1 − β)(X − X′)/a

    The momentum M follows how the parameters really move, so it reflects the neighbors' gradients
    too, at no extra traffic.

    Its name is "quasi_global_momentum". It needs a doubly stochastic W, which may be directed and
    may change between rounds. A topology of up to 256 ranks on which the rule would diverge, such
    as a long directed ring, is refused.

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
        for m, move, beta in zip(momenta, self._moves(step, before), betas, strict=True):
            if move is not None:
                m.lerp_(move, 1 - beta)


class DecentLaM(MomentumRule):
    """DecentLaM is an update rule that keeps momentum from magnifying the bias of gossip.

    The method is from Yuan et al. 2021. One step is::

        D = (X − W(X − aG))/a;  M ← βM + D;  X ← X − aM

    The momentum M accumulates D, which is the gradient with the effect of mixing included. The step
    equals X ← W(X − aG) − aβM with the old M, and that form also holds at a = 0.

    Its name is "decentlam". It needs a fixed, symmetric and doubly stochastic W, and its default
    topology is "hypercube". The inner optimizer and the rate are as in `QuasiGlobalMomentum`.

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

    def step(self, step: Step) -> None:
        momenta, betas = wide_buffers(step, "momentum"), self._betas(step.groups)
        before = [x.clone() for x in step.parameters]
        self._adapt_plainly(step)
        step.mix_(step.parameters)
        moves = self._moves(step, before)
        by_parameter = zip(step.parameters, moves, momenta, betas, step.groups, strict=True)
        for x, move, m, beta, group in by_parameter if step.communicates else ():
            rate = float(group["lr"]) * step.period
            x.sub_(m.mul_(beta), alpha=rate * x.requires_grad)  # A frozen x gets no momentum.
            if move is not None:
                m += move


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
