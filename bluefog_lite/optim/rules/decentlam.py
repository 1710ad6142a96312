"""DecentLaM (Yuan et al. 2021).

    D = (X − W(X − aG))/a;  M ← βM + D;  X ← X − aM

So X ← W(X − aG) − aβM, with the old M, which also holds at a = 0.
"""

from bluefog_lite.optim.rules.base import EVERY_OPTION, Step, wide_buffers
from bluefog_lite.optim.rules.momentum import MomentumRule


class DecentLaM(MomentumRule):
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
