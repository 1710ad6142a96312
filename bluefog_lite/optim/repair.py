"""Restores a rank from a neighbor, when its values are not finite or it has fallen far behind."""

import logging
from collections.abc import Iterable

import torch

from bluefog_lite.engine.task import Deadline
from bluefog_lite.errors import BluefogError
from bluefog_lite.group.group import Group
from bluefog_lite.optim.inner import InnerOptimizer
from bluefog_lite.optim.transfer import (
    Message,
    ModelState,
    ask,
    donors_for,
    is_finite,
    serve,
)

logger = logging.getLogger(__name__)

_MISSED_BEFORE_REFRESH = 6


def _has_nan(tensors: Iterable[torch.Tensor]) -> bool:
    """Look only for NaN, since a buffer such as a mask may rightly hold infinity."""
    return any(each.isnan().any() for each in tensors)


class Repair:
    """Checks one optimizer's values, and fetches a neighbor's if necessary.

    Args:
        name: The optimizer's name, which is the same on all ranks of the group.
        checks_values: Whether to look for NaN and infinity.
        deadline: The optimizer's deadline, if it has one.
    """

    def __init__(
        self,
        group: Group,
        name: str,
        inner: InnerOptimizer,
        checks_values: bool,
        deadline: Deadline | None,
    ) -> None:
        self._group, self._inner, self._state = group, inner, ModelState(inner)
        self._checks_values, self._deadline = checks_values, deadline
        self._subject = f"the model of {name} {group.id}"
        self._counts: dict[str, int] = {}
        serve(group.engine, self._subject, self._answer)

    def are_gradients_usable(self) -> bool:
        """Return False if the update must be skipped."""
        gradients = [each.grad for each in self._inner.whole_parameters()]
        if not self._checks_values or is_finite(gradients):
            return True
        self._log("has skipped an update, because its gradients were not finite")
        return False

    def check_values(self, only_buffers: bool = False) -> None:
        """Take a neighbor's state if a parameter is not finite, or its buffers if one has NaN."""
        if not self._checks_values:
            return
        are_parameters_fine = only_buffers or is_finite(self._inner.parameters())
        if are_parameters_fine and not _has_nan(self._state.buffers().values()):
            return
        donors = donors_for(self._group, self._group.view.job_ranks)
        if not self._restore(donors, only_buffers=are_parameters_fine):
            rank = self._group.engine.rank
            raise BluefogError(f"rank {rank} has NaN or infinity, and no rank has finite values")
        part = "buffers" if are_parameters_fine else "model"
        self._log(f"has taken a neighbor's {part}, because its own had NaN or infinity")

    def check_pace(self) -> None:
        """Take a neighbor's state if the neighbors keep going on without this rank."""
        if (deadline := self._deadline) and deadline.missed >= _MISSED_BEFORE_REFRESH:
            deadline.missed = 0.0
            if self._restore([deadline.ahead]):
                self._log("has taken a neighbor's model, because it keeps missing the deadline")

    def _restore(self, donors: list[int], only_buffers: bool = False) -> bool:
        """Take the state of the first donor whose own is finite. Return False if there is none."""
        buffers = self._state.buffers()
        for donor in donors:
            state = ask(self._group.engine, donor, self._subject, {"buffers": only_buffers})
            tensors = state.get("tensors", {})
            parameters = [each for name, each in tensors.items() if name not in buffers]
            if (
                tensors
                and not _has_nan(tensors.values())
                and is_finite([parameters, state["optimizer"]])
            ):
                if only_buffers:
                    for name, buffer in buffers.items():
                        buffer.copy_(tensors[name])
                else:
                    self._state.write(state, with_options=False)
                return True
        return False

    def _answer(self, request: Message) -> Message:
        if request["buffers"]:
            return {"tensors": self._state.buffers(), "optimizer": {}}
        return self._state.read()

    def _log(self, event: str) -> None:
        """Warn the first time, and then ever more seldom."""
        count = self._counts[event] = self._counts.get(event, 0) + 1
        if count.bit_count() == 1:
            logger.warning("rank %d %s (%d times so far)", self._group.engine.rank, event, count)
