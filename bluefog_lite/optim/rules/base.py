"""The interface between the wrapper and an update rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch


class Step(Protocol):
    """What a rule can do in one `optimizer.step()`. All ranks must make the same exchanges."""

    @property
    def parameters(self) -> list[torch.Tensor]:
        """This rank's X: the parameters that gossip. Their gradients are in `.grad`."""

    @property
    def state(self) -> dict[str, Any]:
        """The rule's own tensors, numbers and lists of them. Checkpoints keep it."""

    @property
    def is_additive(self) -> bool:
        """Whether `adapt` is known to add a change that does not depend on X: no weight decay."""

    def adapt(self) -> None:
        """The step of the user's optimizer, unless this rank has no usable gradient."""

    def combine(self) -> None:
        """X ← X + (W − I)S, where S is X as it was when the training pass began."""

    def mix_(self, tensors: Sequence[torch.Tensor]) -> None:
        """Each tensor ← W · that tensor, in place. On a local step W is I."""


class UpdateRule(ABC):
    """Subclass it, and give an instance as `algorithm=`."""

    overlaps = False
    """Set it if `step` calls `combine`: the exchange then starts with the forward pass."""

    averages_gradients = False
    """Set it to have the gradients averaged over all ranks when the backward pass ends."""

    @abstractmethod
    def step(self, step: Step) -> None:
        """Runs without autograd."""
