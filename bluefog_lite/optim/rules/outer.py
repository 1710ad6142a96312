"""The outer optimizer, which takes a rank's progress in its local steps as a gradient.

The *anchor* A holds the parameters X as they were after the last round. In the next round, the
outer optimizer steps A with the gradient A − X, and X takes the result, which the ranks then mix.
With the exact mean and an outer SGD, this is SlowMo or DiLoCo.
"""

import itertools
from collections.abc import Callable
from functools import lru_cache
from operator import is_
from typing import Any

import numpy as np
import torch

from bluefog_lite.topology import Round

MakeOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

_LARGEST_ANALYZED_SIZE = 1024  # Eigenvalues are slow for more ranks.


class OuterOptimizer:
    """The user's outer optimizer for some anchors, whose state is kept in a rule's state."""

    def __init__(self, make: MakeOptimizer) -> None:
        self._make = make
        self._anchors: list[torch.Tensor] = []

    def step(
        self,
        state: dict[str, Any],
        parameters: list[torch.Tensor],
        anchors: list[torch.Tensor],
        positions: list[int],
        replaced: list[bool],
    ) -> None:
        """Step the anchors, copy them to the parameters, and save the optimizer's state."""
        # The anchors are new tensors in the first round, after a load, and with more parameters.
        if len(anchors) != len(self._anchors) or not all(map(is_, anchors, self._anchors)):
            self._outer, self._anchors = self._make(anchors), anchors
            self._load(state, positions)
        for anchor in itertools.compress(anchors, replaced):
            self._outer.state.pop(anchor, None)  # The momentum belongs to the old values.
        for x, anchor in zip(parameters, anchors, strict=True):
            # The anchor is rounded as X was, so that the rounding does not act as a gradient.
            anchor.grad = (anchor.to(x.dtype) - x).to(anchor.dtype) if x.requires_grad else None
        try:
            self._outer.step()
        finally:
            self._outer.zero_grad()
            torch._foreach_copy_(parameters, anchors)
        state.update(outer=self._outer.state_dict(), outer_size=len(anchors), positions=positions)

    def _load(self, state: dict[str, Any], positions: list[int]) -> None:
        """Load the saved state. If parameters have been added since, the others keep theirs."""
        saved = state.get("positions", positions)
        if state.get("outer_size") != len(saved):
            return
        if saved == positions:
            self._outer.load_state_dict(state["outer"])
            return
        by_position = {saved[index]: each for index, each in state["outer"]["state"].items()}
        kept = {i: by_position[at] for i, at in enumerate(positions) if at in by_position}
        self._outer.load_state_dict(self._outer.state_dict() | {"state": kept})


def check_outer(make: MakeOptimizer) -> None:
    """Raise TypeError unless the `outer_optimizer` argument makes an optimizer."""
    made = make([torch.zeros(1, requires_grad=True)]) if callable(make) else None
    if not isinstance(made, torch.optim.Optimizer):
        raise TypeError(
            "outer_optimizer must be a function from parameters to an optimizer, such as "
            "lambda tensors: torch.optim.SGD(tensors, lr=0.7, momentum=0.9, nesterov=True)"
        )


@lru_cache(maxsize=256)
def stable_share(round: Round) -> float:
    """Return the share s of a round's change that an outer optimizer can take.

    A negative eigenvalue of W flips the sign of a difference between the ranks in every round, and
    outer momentum makes that oscillation grow. I + s(W − I) has no such eigenvalue. For a directed
    W, each rank keeps at least half of its own value instead, which has the same effect.
    """
    if round.size <= _LARGEST_ANALYZED_SIZE and np.allclose(matrix := round.matrix(), matrix.T):
        lowest = float(np.linalg.eigvalsh(matrix)[0].round(9))
    else:
        lowest = 2 * min(round.weights(rank)[0] for rank in range(round.size)) - 1
    return 1 / (1 - min(lowest, 0))


def migrated(state: dict[str, Any], trained: list[int]) -> dict[str, Any]:
    """Convert the state that version 0.1 kept for an outer optimizer without fragments.

    That state counted the parameters that gossip, whose positions `trained` lists.
    """
    if "start" not in state or "fragment of" in state:
        return state
    outer = {key: state.pop(key) for key in ("outer", "outer_size") if key in state}
    replaced = [trained[index] for index in state.get("replaced", ())]
    return state | {"fragment 0": outer, "replaced": replaced}
