"""Adapt-with-combine: X ← WX − aG(X).

The exchange does not need the gradient, so it runs beside the whole forward and backward pass.
"""

from bluefog_lite.optim.rules.base import Step, UpdateRule


class AdaptWithCombine(UpdateRule):
    overlaps = True
    refuses = ()
    _has_independent_state = True

    def step(self, step: Step) -> None:
        if step.is_additive:  # the order is free, so the inner step overlaps the exchange too
            step.adapt()
            step.combine()
        else:
            step.combine()
            step.adapt()
