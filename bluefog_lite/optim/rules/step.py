"""`Step`, through which an update rule reads the parameters, updates them and communicates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch

from bluefog_lite.engine.reentry import run_user_code
from bluefog_lite.replica.inner import Closure, InnerOptimizer, dense_gradients

Tensors = Sequence[torch.Tensor]


class Mixer(Protocol):
    """The pipeline, as a step sees it."""

    def start_mix(self, tensors: Tensors | None, into: Tensors | None = None) -> Callable[[], None]:
        """Start a mix, and return the function that finishes it."""

    def take_replaced(self, parameters: Tensors) -> list[bool]:
        """Return `Step.replaced`."""


@dataclass(eq=False)
class Step:
    """A step is an update rule's view of one call of `optimizer.step()` on one rank.

    `DistributedOptimizer` makes this object and passes it to `UpdateRule.step`. The methods
    `combine`, `mix_` and `pull` communicate, so all ranks must call them in the same order and with
    matching tensors.

    The optimizer's options decide what W is in this step. In a local step it is I, and nothing is
    sent. Compression makes (W − I)T approximate. With a delay, that change comes from the same call
    in an earlier step, and with fragments it covers only some of the tensors. All of these keep the
    sum of T over the ranks, if the topology does.

    Example:
        This rule records how far mixing would move the parameter, and then mixes it.

        >>> class RecordPull(bf.UpdateRule):
        ...     def step(self, step: bf.Step):
        ...         self.pull = step.pull(step.parameters)[0].item()
        ...         step.mix_(step.parameters)
        >>> def main():
        ...     model = torch.nn.ParameterList([torch.tensor(float(bf.rank()))])
        ...     sgd, rule = torch.optim.SGD(model.parameters(), lr=0.5), RecordPull()
        ...     bf.DistributedOptimizer(sgd, model, algorithm=rule, broadcast=False).step()
        ...     return rule.pull, model[0].item()
        >>> bf.simulate(main, 2)
        [(0.5, 0.5), (-0.5, 0.5)]
    """

    parameters: list[torch.Tensor]
    """This rank's parameters that take part in gossip. Their gradients are in `.grad`."""

    state: dict[str, Any]
    """The rule's own tensors, numbers and lists of them, which checkpoints keep."""

    communicates: bool
    """Whether this step ends a round. It is False in a local step."""

    period: int
    """The number of steps in a round."""

    _inner: InnerOptimizer
    _mixer: Mixer
    _update: Closure | None  # It takes the inner optimizer's step, unless this rank must skip that.
    _has_closure: bool  # Whether the inner optimizer has yet to compute the gradients.
    _errors: list[Exception]
    _deferred: list[Callable[[], None]] = field(default_factory=list)
    _loss: Any = None

    @property
    def gradients(self) -> list[torch.Tensor]:
        """The dense gradient of each parameter, or zeros if it has none. Do not write to them."""
        if self._has_closure:
            raise TypeError("this algorithm needs the gradient before the step, and so no closure")
        if self._update is None:
            return list(map(torch.zeros_like, self.parameters))
        return dense_gradients(self.parameters)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The inner optimizer's group for each parameter, which holds options such as "lr"."""
        return [group for _, group in self._places]

    @cached_property
    def replaced(self) -> list[bool]:
        """For each parameter, whether the script has loaded other values since the last step.

        The rule must set `UpdateRule.remembers_parameters` to read this property. Ranks may get
        different answers.

        Values from ``load_state_dict`` always count as replaced. Other edits, such as clipping, may
        be a part of training. They count only if they move most of a parameter's values by a tenth
        of their size, or twice as far as the last step did, and if the last seven steps had no such
        edit. About 128 values of each parameter are compared.

        The built-in rules keep the new values. An outer optimizer drops that parameter's momentum,
        a compressor sends it once without compression, a delayed exchange in flight is not applied,
        and asynchronous push-sum ignores what has already arrived. Under "awc", a step mixes
        nothing if the old values had been sent, unless the script loads in every pass. The inner
        optimizer's momentum stays, and Bluefog's window optimizers keep their neighbors' values.
        """
        return self._mixer.take_replaced(self.parameters)

    @property
    def is_additive(self) -> bool:
        """Whether `adapt` is known to add a change that does not depend on the parameters.

        Weight decay, for example, makes this False.
        """
        return self._inner.is_additive()

    def buffers(
        self, name: str, start: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like
    ) -> list[torch.Tensor]:
        """Return one tensor for each parameter, which `state` keeps between steps.

        Args:
            name: The key in `state` under which the tensors are kept.
            start: A function that takes a parameter and returns its tensor's initial value.

        Returns:
            The tensors in the order of `parameters`. Update them in place.
        """
        positions = [position for position, _ in self._places]
        return buffers_in(self.state.setdefault(name, {}), positions, self.parameters, start)

    def adapt(self, gradients: Sequence[torch.Tensor] | None = None) -> None:
        """Take the inner optimizer's step.

        The step is skipped if this rank has no usable gradient, as after an overflow under a
        `GradScaler`. If the inner optimizer raises an exception, the rule continues without the
        update, and `optimizer.step()` raises the exception at its end.

        Args:
            gradients: One tensor for each parameter, to use in place of the parameter's `.grad`.
        """
        if self._update is not None:
            originals = [] if gradients is None else [(x, x.grad) for x in self.parameters]
            try:
                for (x, _), gradient in zip(originals, gradients or (), strict=True):
                    # The inner optimizer gets a copy, since it may overwrite its gradients.
                    x.grad = gradient.to(x.dtype, copy=True) if x.requires_grad else None
                with torch.set_grad_enabled(self._has_closure):
                    self._loss = run_user_code(self._update)
            except Exception as error:  # The peers still need this rank's exchanges.
                self._errors.append(error)
            finally:
                for x, original in originals:
                    x.grad = original
        self._has_closure = False
        self._finish_deferred()

    def combine(self) -> None:
        """Mix a snapshot S of the parameters into the parameters: X ← X + (W − I)S.

        If the rule sets `UpdateRule.overlaps`, S is X as it was when the training pass began.
        Otherwise S is the current X.
        """
        self._deferred.append(self._mixer.start_mix(None))
        if not self._has_closure:  # A closure must see the parameters as they were.
            self._finish_deferred()

    def mix_(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor T with the weighted average WT, in place.

        Args:
            tensors: This rank's tensors to mix. They need not be parameters.
        """
        self._mixer.start_mix(tensors)()

    def pull(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Compute (W − I)T for each tensor T, which is the change that mixing would make.

        The result is computed from the differences between ranks, so it is precise enough to
        accumulate over many steps.

        Args:
            tensors: This rank's tensors, which are left unchanged.

        Returns:
            One new tensor for each given tensor.

        Raises:
            ValueError: If the optimizer has an `outer_optimizer`.
        """
        pulls = list(map(torch.zeros_like, tensors))
        self._mixer.start_mix(tensors, into=pulls)()
        return pulls

    def _finish_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    @cached_property
    def _places(self) -> list[tuple[int, dict[str, Any]]]:
        return self._inner.positions_and_groups(self.parameters)


def buffers_in(
    kept: dict[Any, torch.Tensor],
    keys: Sequence[Any],
    tensors: Tensors,
    start: Callable[[torch.Tensor], torch.Tensor],
) -> list[torch.Tensor]:
    """Return each tensor's buffer in `kept`, after making those that are missing."""
    for key, x in zip(keys, tensors, strict=True):
        if key not in kept:
            kept[key] = start(x.detach())
        elif kept[key].device != x.device:  # A checkpoint is loaded onto the host.
            kept[key] = kept[key].to(start(x.detach()).device)
    return [kept[key] for key in keys]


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
