"""One `optimizer.step()`, as an update rule sees it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from bluefog_lite.ops.snapshots import Correction
from bluefog_lite.optim.replacements import ReplacementDetector


class RunningStep:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: list[torch.Tensor],
        state: dict[str, Any],
        start: Callable[..., list[Correction]] | None,
        started: list[Correction] | None,
        adapt: Callable[[], Any] | None,
        has_closure: bool,
        is_additive: bool,
        detector: ReplacementDetector | None,
        errors: list[Exception],
    ) -> None:
        """`start` begins this round's exchange. `started` is the one from the forward pass.

        An exception from the inner optimizer is added to `errors` and not raised, because the peers
        still need this rank's exchanges.
        """
        self.parameters = parameters
        self.state = state
        self.communicates = start is not None
        self.is_additive = is_additive
        self.loss: Any = None
        self._optimizer = optimizer
        self._start = start or (lambda tensors, pull=False: [])
        self._started = started
        self._adapt = adapt
        self._has_closure = has_closure
        self._detector = detector
        self._errors = errors
        self._corrections: list[Correction] = []
        self._put_off: list[Correction] = []

    @property
    def gradients(self) -> list[torch.Tensor]:
        if self._has_closure:
            raise TypeError("this algorithm needs the gradient before the step, and so no closure")
        found = [x.grad if self._adapt else None for x in self.parameters]
        pairs = zip(self.parameters, found, strict=True)
        return [torch.zeros_like(x) if g is None else g.to_dense() for x, g in pairs]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for _, group in self._places]

    @cached_property
    def replaced(self) -> list[bool]:
        if self._detector is None:
            raise TypeError("set remembers_parameters = True in a rule that uses step.replaced")
        return self._detector.which_replaced(self.parameters)

    def buffers(
        self, name: str, start: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like
    ) -> list[torch.Tensor]:
        kept = self.state.setdefault(name, {})
        for x, (place, _) in zip(self.parameters, self._places, strict=True):
            if place not in kept:
                kept[place] = start(x.detach())
            elif kept[place].device != x.device:  # a checkpoint loads on the host
                kept[place] = kept[place].to(start(x.detach()).device)
        return [kept[place] for place, _ in self._places]

    def adapt(self, gradients: Sequence[torch.Tensor] | None = None) -> None:
        if self._adapt is not None:
            own = [] if gradients is None else [(x, x.grad) for x in self.parameters]
            try:
                for (x, _), gradient in zip(own, gradients or (), strict=True):
                    # A copy, since the inner optimizer may overwrite it.
                    x.grad = gradient.to(x.dtype, copy=True) if x.requires_grad else None
                with torch.set_grad_enabled(self._has_closure):
                    self.loss = self._adapt()
            except Exception as error:
                self._errors.append(error)
            finally:
                for x, original in own:
                    x.grad = original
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

    def pull(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pulls = list(map(torch.clone if self.communicates else torch.zeros_like, tensors))
        started = self._start(pulls, pull=True)
        self._corrections += started
        self._apply(started)
        return pulls

    def finish(self) -> None:
        """Returns when the peers have read this rank's snapshots too."""
        self._apply(self._put_off)
        for correction in self._corrections:
            correction.wait()
        if self._started:
            raise RuntimeError("an update rule that `overlaps` must call `combine` in every step")

    def cancel(self) -> None:
        """After an error, free the peers that wait for this rank to read their snapshots."""
        for correction in [*self._corrections, *(self._started or ())]:
            correction.cancel()

    def _apply(self, corrections: list[Correction]) -> None:
        while corrections:
            corrections.pop(0).apply()

    @cached_property
    def _places(self) -> list[tuple[int, dict[str, Any]]]:
        """Each parameter's group, and its number, which stays when others are unfrozen."""
        members = [(x, group) for group in self._optimizer.param_groups for x in group["params"]]
        places = {id(x): (place, group) for place, (x, group) in enumerate(members)}
        return [places[id(x)] for x in self.parameters]
