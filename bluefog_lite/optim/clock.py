"""Counts steps and rounds."""

import torch

_ROUNDS_REMEMBERED = 16


class Clock:
    """Counts an optimizer's steps and rounds, and makes every `period`-th step communicate.

    A round is a step that communicates. Bluefog's optimizers use a subclass that counts training
    passes instead, through the `on_` methods.

    Attributes:
        extra_steps: The updates since the last step, which this rank has made instead of waiting.
        updates: The usual number of this rank's updates in a period, including those.
    """

    counts_passes = False

    def __init__(self, period: int) -> None:
        self.period = period
        self.steps = self.rounds = self.passes = self.extra_steps = self._steps_seen = 0
        self.updates = float(period)

    def is_due(self, pass_is_coming: bool = False) -> bool:
        """Return whether the next step communicates, perhaps after one more training pass."""
        return (self.steps + 1) % self.period == 0

    def count_step(self, has_communicated: bool) -> None:
        """Record that a step has ended."""
        self.steps += 1
        self.rounds += has_communicated
        self._steps_seen = min(self._steps_seen + 1, _ROUNDS_REMEMBERED * self.period)
        self.updates += (self.period * (1 + self.extra_steps) - self.updates) / self._steps_seen
        self.extra_steps = 0

    def on_forward(self) -> None:
        """Record the start of a forward pass in training."""

    def on_gradient(self, modules: list[torch.nn.Module]) -> None:
        """Record that a parameter of the modules has received its gradient."""

    def on_closure(self) -> None:
        """Record that the inner optimizer is about to run a training pass through a closure."""
