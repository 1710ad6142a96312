"""The interface between the wrapper and an update rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch

from bluefog_lite.topology import Schedule

EVERY_OPTION = ("local_steps", "hierarchical", "global_average_every", "compression")


class Step(Protocol):
    """What a rule can do in one `optimizer.step()`. All ranks must make the same exchanges."""

    @property
    def parameters(self) -> list[torch.Tensor]:
        """This rank's X: the parameters that gossip. Their gradients are in `.grad`."""

    @property
    def state(self) -> dict[str, Any]:
        """The rule's own tensors, numbers and lists of them. Checkpoints keep it."""

    @property
    def gradients(self) -> list[torch.Tensor]:
        """G, dense, and with zeros where this rank has none. Do not write to them."""

    @property
    def groups(self) -> list[dict[str, Any]]:
        """For each parameter, its group in the inner optimizer, as with its "lr"."""

    @property
    def communicates(self) -> bool:
        """False in a local step."""

    @property
    def replaced(self) -> list[bool]:
        """For each parameter, whether the script has loaded other values since the last step.

        It needs the rule's `remembers_parameters`. Ranks may get different answers.
        """

    @property
    def is_additive(self) -> bool:
        """Whether `adapt` is known to add a change that does not depend on X: no weight decay."""

    def buffers(
        self, name: str, start: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like
    ) -> list[torch.Tensor]:
        """A tensor for each parameter, kept in `state`. A new one is `start(parameter)`."""

    def adapt(self, gradients: Sequence[torch.Tensor] | None = None) -> None:
        """The inner optimizer's step, on G or on these; unless this rank has no usable gradient.

        If that step raises, the rule goes on without it, and `optimizer.step()` raises at its end.
        """

    def combine(self) -> None:
        """X ← X + (W − I)S, where S is X as it was when the training pass began."""

    def mix_(self, tensors: Sequence[torch.Tensor]) -> None:
        """Each tensor ← W · that tensor, in place. On a local step W is I."""

    def pull(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """(W − I) · each tensor, from the differences. So it is precise enough to accumulate."""


class UpdateRule(ABC):
    """Subclass it, and give an instance as `algorithm=`."""

    overlaps = False
    """Set it if `step` calls `combine`: the exchange then starts with the forward pass."""

    averages_gradients = False
    """Set it to have the gradients averaged over all ranks when the backward pass ends."""

    remembers_parameters = False
    """Set it if the state holds older parameters, and then look at `Step.replaced` in each step."""

    _has_independent_state = False  # its state need not fit the other ranks' state

    default_topology = "base2"

    needs: Literal["any", "doubly stochastic", "column stochastic", "fixed and symmetric"] = "any"
    """Of its W. Column-stochastic weights are derived, and the others are checked."""

    refuses: tuple[str, ...] = ("compression",)
    """Which of local_steps, hierarchical, global_average_every and compression it cannot do."""

    def check(self, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """Raises a ValueError for an inner optimizer that it cannot work with."""

    def check_topology(self, schedule: Schedule, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """The same for a topology, beyond `needs`."""

    def restart(self, state: dict[str, Any]) -> None:
        """Called before the same step on all survivors, after ranks were lost.

        It empties the state, since a sum over the ranks may be what keeps that right.
        """
        state.clear()

    @abstractmethod
    def step(self, step: Step) -> None:
        """Runs without autograd."""


def wide_buffers(
    step: Step, name: str, start: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like
) -> list[torch.Tensor]:
    """Like `Step.buffers`, but in float32 or wider, since 16 bits would round small terms away."""
    buffers = step.buffers(name, start)
    if all(each.element_size() > 2 for each in buffers):
        return buffers
    kept = step.state[name]
    kept.update({key: x.to(torch.promote_types(x.dtype, torch.float32)) for key, x in kept.items()})
    return step.buffers(name, start)


def require_dense_first_order(rule: UpdateRule, optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise ValueError(
            f"{type(rule).__name__} hands the optimizer a dense gradient of its own, which "
            f'{type(optimizer).__name__} cannot take. Use SGD or AdamW, or algorithm="atc".'
        )
