"""Gradient allreduce: X ← X − aJG(X), as in DistributedDataParallel."""

from bluefog_lite.optim.rules.base import EVERY_OPTION, Step, UpdateRule


class GradientAllreduce(UpdateRule):
    averages_gradients = True
    refuses = EVERY_OPTION
    _has_independent_state = True

    def step(self, step: Step) -> None:
        step.adapt()
