"""`RunningStep`, which is what an update rule gets to see of one call of `optimizer.step()`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from bluefog_lite.engine.reentry import run_user_code
from bluefog_lite.optim.gossip import Gossip, PendingMix
from bluefog_lite.optim.inner import Closure, InnerOptimizer, dense_gradients
from bluefog_lite.optim.rules import UpdateRule


@dataclass(eq=False)
class RunningStep:
    """One call of `optimizer.step()`. `rules.Step` documents the members that a rule may use.

    Attributes:
        _early: The mix that the forward pass has started, until `combine` takes it.
        _update: Takes the inner optimizer's step. It is None if this rank must skip its update.
        _has_closure: Whether the inner optimizer has yet to compute the gradients, by a closure.
        _errors: Collects the inner optimizer's exceptions. They are raised only after the step,
            because the peers still need this rank's exchanges.
        _started: All mixes of this step.
        _deferred: The mixes that must not change the parameters until the closure has run.
    """

    parameters: list[torch.Tensor]
    communicates: bool
    _rule: UpdateRule
    _inner: InnerOptimizer
    gossip: Gossip
    _early: PendingMix | None
    _update: Closure | None
    _has_closure: bool
    _errors: list[Exception]
    loss: Any = None

    def __post_init__(self) -> None:
        self._started = [self._early] if self._early else []
        self._deferred: list[PendingMix] = []

    def run(self) -> None:
        """Run the rule, and wait until the peers have read this rank's snapshots."""
        try:
            with torch.no_grad():
                if self.parameters:
                    self._rule.step(self)
                else:
                    self.adapt()
                self._finish_deferred()
            if self._early:
                raise RuntimeError(
                    "an update rule that `overlaps` must call `combine` in every step"
                )
            for mix in self._started:
                mix.wait()
        except BaseException:
            for mix in self._started:
                mix.cancel()
            raise

    @property
    def state(self) -> dict[str, Any]:
        return self.gossip.state

    @property
    def is_additive(self) -> bool:
        return self._inner.is_additive()

    @property
    def gradients(self) -> list[torch.Tensor]:
        if self._has_closure:
            raise TypeError("this algorithm needs the gradient before the step, and so no closure")
        if self._update is None:
            return list(map(torch.zeros_like, self.parameters))
        return dense_gradients(self.parameters)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for _, group in self._positions]

    @cached_property
    def replaced(self) -> list[bool]:
        if not self._rule.remembers_parameters:
            raise TypeError("set remembers_parameters = True in a rule that uses step.replaced")
        return self.gossip.detector.which_replaced(self.parameters)

    def buffers(
        self, name: str, start: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like
    ) -> list[torch.Tensor]:
        kept = self.state.setdefault(name, {})
        for x, (position, _) in zip(self.parameters, self._positions, strict=True):
            if position not in kept or self._was_resized(x, kept[position]):
                kept[position] = start(x.detach())
            elif kept[position].device != x.device:  # A checkpoint is loaded onto the host.
                kept[position] = kept[position].to(start(x.detach()).device)
        return [kept[position] for position, _ in self._positions]

    def _was_resized(self, x: torch.Tensor, buffer: torch.Tensor) -> bool:
        return id(x) in self._inner.resized and buffer.shape != x.shape

    def positions(self) -> list[int]:
        """Return each parameter's position in the optimizer, which is its key in `buffers`."""
        return [position for position, _ in self._positions]

    def adapt(self, gradients: Sequence[torch.Tensor] | None = None) -> None:
        if self._update is not None:
            originals = [] if gradients is None else [(x, x.grad) for x in self.parameters]
            try:
                for (x, _), gradient in zip(originals, gradients or (), strict=True):
                    # The inner optimizer gets a copy, since it may overwrite its gradients.
                    x.grad = gradient.to(x.dtype, copy=True) if x.requires_grad else None
                with self.deferring_errors(), torch.set_grad_enabled(self._has_closure):
                    self.loss = run_user_code(self._update)
            finally:
                for x, original in originals:
                    x.grad = original
        self._has_closure = False
        self._finish_deferred()

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Keep an exception of the user's optimizer for the end of the step."""
        try:
            yield
        except Exception as error:
            self._errors.append(error)

    def combine(self) -> None:
        mix, self._early = self._early or self._start(self.parameters), None
        self._deferred.append(mix)
        if not self._has_closure:
            self._finish_deferred()

    def mix_(self, tensors: Sequence[torch.Tensor]) -> None:
        self._start(tensors).finish()

    def pull(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pulls = list(map(torch.clone if self.communicates else torch.zeros_like, tensors))
        self._start(pulls, pull=True).finish()
        return pulls

    def _start(self, tensors: Sequence[torch.Tensor], pull: bool = False) -> PendingMix:
        """Start a mix, which is empty in a local step."""
        # The built-in rules pass the parameters first, and then anything else that they mix.
        measured = 0 if self._started else len(self.parameters)
        mix = PendingMix()
        if self.communicates:
            mix = self.gossip.start(tensors, pull, measured=measured)
        self._started.append(mix)
        return mix

    def _finish_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0).finish()

    @cached_property
    def _positions(self) -> list[tuple[int, dict[str, Any]]]:
        """Each parameter's position in the optimizer, which unfreezing keeps, and its group."""
        groups = self._inner.optimizer.param_groups
        owners = (group for group in groups for _ in group["params"])
        members = zip(self._inner.all_parameters(), owners, strict=True)
        by_id = {id(x): (position, group) for position, (x, group) in enumerate(members)}
        return [by_id[id(x)] for x in self.parameters]
