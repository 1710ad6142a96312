"""Exact diffusion (Yuan et al.), also known as D².

    P′ = X − aG;  X ← V(P′ + C);  C ← X − P′;  V = (I + W)/2;  C₀ = 0

C cancels what is each rank's own in its gradient. The inner optimizer's step stands for −aG.
"""

import torch

from bluefog_lite.optim.rules.base import EVERY_OPTION, Step, UpdateRule, wide_buffers


class ExactDiffusion(UpdateRule):
    default_topology = "hypercube"
    needs = "fixed and symmetric"
    refuses = EVERY_OPTION

    def step(self, step: Step) -> None:
        corrections = wide_buffers(step, "correction")
        rates = step.buffers("rate", lambda _: torch.zeros((), dtype=torch.float64, device="cpu"))
        step.adapt()
        for x, c, last, group in zip(step.parameters, corrections, rates, step.groups, strict=True):
            # C is in proportion to a. It may only shrink, as growing would magnify its rounding.
            if (rate := float(group.get("lr") or 0)) < last:
                c *= rate / float(last)
            last.fill_(rate)
            x += c
        # Not as X − P′: the rounding of X would pile up in the mean of C, which must stay 0.
        for x, c, pull in zip(
            step.parameters, corrections, step.pull(step.parameters), strict=True
        ):
            x.add_(pull, alpha=0.5)
            c.add_(pull, alpha=0.5)
