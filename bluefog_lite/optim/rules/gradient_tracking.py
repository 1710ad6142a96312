"""Gradient tracking.

    X′ = W(X − aY);  Y′ = WY + G(X′) − G(X);  Y₀ = G(X₀)

The mean of Y is always the mean gradient. The inner optimizer gets Y in place of G, so Adam scales
what all ranks have in common, and not each rank's own gradient.
"""

import torch

from bluefog_lite.optim.rules.base import Step, UpdateRule, require_dense_first_order, wide_buffers


class GradientTracking(UpdateRule):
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
