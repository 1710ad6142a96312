"""Quasi-global momentum (Lin et al. 2021).

    X′ = W(X − a(βM + G));  M ← βM + (1 − β)(X − X′)/a

M follows how the parameters really move, and so the neighbors' gradients too, at no extra traffic.
"""

from bluefog_lite.optim.rules.base import Step
from bluefog_lite.optim.rules.momentum import MomentumRule


class QuasiGlobalMomentum(MomentumRule):
    needs = "doubly stochastic"
    refuses = ("local_steps", "compression")

    def step(self, step: Step) -> None:
        momenta, betas = step.buffers("momentum"), self._betas(step)
        before = [x.clone() for x in step.parameters]
        terms = zip(step.gradients, momenta, betas, strict=True)
        self._adapt_plainly(step, [g.add(m, alpha=beta) for g, m, beta in terms])
        step.mix_(step.parameters)
        for x, old, m, beta, group in zip(
            step.parameters, before, momenta, betas, step.groups, strict=True
        ):
            if rate := float(group["lr"]):
                m.lerp_(old.sub_(x).div_(rate), 1 - beta)
