"""The interface between the optimizer wrapper and an update rule.

An update rule says what one training step does, and its `step` method reads like its equation. A
rule knows nothing of hooks, buckets or transports, because it communicates only through `Step`.
The modules of this package hold the built-in rules, by family.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch

from bluefog_lite.topology import Schedule

EVERY_OPTION = ("local_steps", "hierarchical", "global_average_every", "compression")


class Step(Protocol):
    """A step is an update rule's view of one call of `optimizer.step()` on one rank.

    `DistributedOptimizer` makes this object and passes it to `UpdateRule.step`. The methods
    `combine`, `mix_` and `pull` communicate, so all ranks must call them in the same order and with
    matching tensors.

    In the equations, row i of X holds rank i's parameters, W is this round's mixing matrix, and I
    is the identity. In a local step W is I, and nothing is sent.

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

    @property
    def parameters(self) -> list[torch.Tensor]:
        """This rank's parameters that take part in gossip. Their gradients are in `.grad`."""

    @property
    def state(self) -> dict[str, Any]:
        """The rule's own tensors, numbers and lists of them, which checkpoints keep."""

    @property
    def gradients(self) -> list[torch.Tensor]:
        """The dense gradient of each parameter, or zeros where this rank has no gradient.

        Do not write to these tensors.
        """

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The inner optimizer's group for each parameter, which holds options such as "lr"."""

    @property
    def communicates(self) -> bool:
        """Whether this step communicates. It is False in a local step."""

    @property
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

    @property
    def is_additive(self) -> bool:
        """Whether `adapt` is known to add a change that does not depend on the parameters.

        Weight decay, for example, makes this False.
        """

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

    def adapt(self, gradients: Sequence[torch.Tensor] | None = None) -> None:
        """Take the inner optimizer's step.

        The step is skipped if this rank has no usable gradient, as after an overflow under a
        `GradScaler`. If the inner optimizer raises an exception, the rule continues without the
        update, and `optimizer.step()` raises the exception at its end.

        Args:
            gradients: One tensor for each parameter, to use in place of the parameter's `.grad`.
        """

    def combine(self) -> None:
        """Mix a snapshot S of the parameters into the parameters: X ← X + (W − I)S.

        If the rule sets `UpdateRule.overlaps`, S is X as it was when the training pass began.
        Otherwise S is the current X.
        """

    def mix_(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor T with the weighted average WT, in place.

        Args:
            tensors: This rank's tensors to mix. They need not be parameters.
        """

    def pull(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Compute (W − I)T for each tensor T, which is the change that mixing would make.

        The result is computed from the differences between ranks, so it is precise enough to
        accumulate over many steps.

        Args:
            tensors: This rank's tensors, which are left unchanged.

        Returns:
            One new tensor for each given tensor.

        Raises:
            ValueError: If the optimizer uses `hierarchical`, `global_average_every` or
                `compression`.
        """


class UpdateRule(ABC):
    """An update rule defines what one step of decentralized training does.

    To write a rule, subclass this class, implement `step`, and pass an instance as the `algorithm`
    of `DistributedOptimizer` on every rank. The class attributes say what the rule needs and
    supports. Keep anything that must survive a checkpoint in `Step.state`.

    Example:
        This rule takes the inner optimizer's step, and then averages with the neighbors.

        >>> class AdaptThenMix(bf.UpdateRule):
        ...     def step(self, step):
        ...         step.adapt()
        ...         step.mix_(step.parameters)
        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=1.0)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=AdaptThenMix())
        ...     (model[0] * bf.rank()).backward()  # the gradients are 0 and 1
        ...     optimizer.step()
        ...     return model[0].item()
        >>> bf.simulate(main, 2)
        [-0.5, -0.5]
    """

    overlaps = False
    """Whether the exchange for `Step.combine` starts with the forward pass.

    A rule that sets this attribute must call `Step.combine` in every step.
    """

    averages_gradients = False
    """Whether the gradients are averaged over all ranks when the backward pass ends."""

    remembers_parameters = False
    """Whether the rule's state holds older values of the parameters.

    A rule that sets this attribute should check `Step.replaced` in every step.
    """

    _has_independent_state = False
    """Whether a rank's state stays valid whatever happens to the other ranks' state."""

    _mixes_fragments = False
    """Whether the rule itself shows the codec the initial values, one fragment at a time."""

    default_topology = "base2"
    """The name of the topology to use if the script has not chosen one."""

    needs: Literal[
        "any", "doubly stochastic", "column stochastic", "symmetric", "fixed and symmetric"
    ] = "any"
    """What the rule requires of the mixing matrix.

    Column-stochastic weights are derived from the graph, and the other requirements are checked.
    """

    refuses: tuple[str, ...] = ("compression",)
    """The options of `DistributedOptimizer` that the rule does not support.

    The possible entries are "local_steps", "hierarchical", "global_average_every" and
    "compression".
    """

    def check(self, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """Check that the rule can work with the inner optimizer. By default, any is accepted.

        Args:
            optimizer: The optimizer that is about to be wrapped.

        Raises:
            ValueError: If the rule cannot work with this optimizer.
        """

    def check_topology(self, schedule: Schedule, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """Check any requirements on the topology that `needs` cannot express.

        Args:
            schedule: The topology that the rule is about to use.
            optimizer: The inner optimizer.

        Raises:
            ValueError: If the rule cannot work with this topology.
        """

    def restart(self, state: dict[str, Any]) -> None:
        """Reset the rule's state after ranks were lost.

        The optimizer calls this method on all surviving ranks before the same step, and also when a
        checkpoint is saved or loaded after a step has failed halfway. The default clears the state,
        because the state may be correct only while a sum over all ranks is preserved.

        Args:
            state: The rule's `Step.state`, to be changed in place.
        """
        state.clear()

    def _finish_exchanges(self) -> None:  # noqa: B027
        """Bring the results of any exchanges that outlast a step into the rule's state."""

    @abstractmethod
    def step(self, step: Step) -> None:
        """Update this rank's parameters. Autograd is disabled during the call.

        Args:
            step: The parameters, the rule's state, and the operations that the rule can use.
        """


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
