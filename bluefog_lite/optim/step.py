"""One `optimizer.step()`, as an update rule sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bluefog_lite.ops.snapshots import Correction


class RunningStep:
    def __init__(
        self,
        parameters: list[torch.Tensor],
        state: dict[str, Any],
        start: Callable[[Sequence[torch.Tensor]], list[Correction]],
        started: list[Correction] | None,
        adapt: Callable[[], Any],
        has_closure: bool,
        is_additive: bool,
    ) -> None:
        """`start` begins this round's exchange. `started` is the one from the forward pass."""
        self.parameters = parameters
        self.state = state
        self.is_additive = is_additive
        self.loss: Any = None
        self._start = start
        self._started = started
        self._adapt = adapt
        self._has_closure = has_closure
        self._corrections: list[Correction] = []
        self._put_off: list[Correction] = []

    def adapt(self) -> None:
        with torch.set_grad_enabled(self._has_closure):
            self.loss = self._adapt()
        self._has_closure = False
        self._apply(self._put_off)

    def combine(self) -> None:
        started, self._started = self._started or self._start(self.parameters), None
        self._corrections += started
        self._put_off += started
        if not self._has_closure:  # which has yet to take the gradient, at X as it is now
            self._apply(self._put_off)

    def mix_(self, tensors: Sequence[torch.Tensor]) -> None:
        started = self._start(tensors)
        self._corrections += started
        self._apply(started)

    def finish(self) -> None:
        """Returns when the peers have read this rank's snapshots too."""
        self._apply(self._put_off)
        for correction in self._corrections:
            correction.wait()
        if self._started:
            raise RuntimeError("an update rule that `overlaps` must call `combine` in every step")

    def _apply(self, corrections: list[Correction]) -> None:
        while corrections:
            corrections.pop(0).apply()
