"""Quasi-global momentum (Lin et al. 2021).

    X′ = W(X − a(βM + G));  M ← βM + (1 − β)(X − X′)/a

M follows how the parameters really move, and so the neighbors' gradients too, at no extra traffic.
"""

from functools import lru_cache

import numpy as np
import torch

from bluefog_lite.optim.rules.base import Step, wide_buffers
from bluefog_lite.optim.rules.momentum import MomentumRule
from bluefog_lite.topology import Schedule

_CHECKED_UP_TO = 256


class QuasiGlobalMomentum(MomentumRule):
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
