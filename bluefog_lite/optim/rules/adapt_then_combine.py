"""Adapt-then-combine: X ← W(X − aG(X)).

On the full graph with plain SGD this is synchronous SGD. Nothing overlaps the exchange.
"""

from bluefog_lite.optim.rules.base import Step, UpdateRule


class AdaptThenCombine(UpdateRule):
    refuses = ()
    _has_independent_state = True

    def step(self, step: Step) -> None:
        step.adapt()
        step.mix_(step.parameters)
