"""Gradient allreduce: X ← X − aJG(X), as in DistributedDataParallel."""

from bluefog_lite.optim.rules.base import Step, UpdateRule


class GradientAllreduce(UpdateRule):
    averages_gradients = True

    def step(self, step: Step) -> None:
        step.adapt()
