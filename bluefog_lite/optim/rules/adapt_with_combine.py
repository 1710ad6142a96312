"""Adapt-with-combine: X ← WX − aG(X).

The exchange does not need the gradient, so it runs beside the whole forward and backward pass.
"""

from bluefog_lite.optim.rules.base import Step, UpdateRule


class AdaptWithCombine(UpdateRule):
    overlaps = True

    def step(self, step: Step) -> None:
        step.combine()
        step.adapt()
