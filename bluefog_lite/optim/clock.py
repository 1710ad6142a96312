"""Counts steps and rounds."""

import torch


class Clock:
    """Counts an optimizer's steps and rounds, and makes every `period`-th step communicate.

    A round is a step that communicates. Bluefog's optimizers use a subclass that counts training
    passes instead, through the `on_` methods.
    """

    counts_passes = False

    def __init__(self, period: int) -> None:
        self.period = period
        self.steps = self.rounds = self.passes = 0

    def is_due(self, pass_is_coming: bool = False) -> bool:
        """Return whether the next step communicates, perhaps after one more training pass."""
        return (self.steps + 1) % self.period == 0

    def count_step(self, has_communicated: bool) -> None:
        """Record that a step has ended."""
        self.steps += 1
        self.rounds += has_communicated

    def on_forward(self) -> None:
        """Record the start of a forward pass in training."""

    def on_gradient(self, modules: list[torch.nn.Module]) -> None:
        """Record that a parameter of the modules has received its gradient."""

    def on_closure(self) -> None:
        """Record that the inner optimizer is about to run a training pass through a closure."""
