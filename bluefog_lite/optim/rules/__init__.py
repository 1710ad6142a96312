"""The interface of an update rule, which says what one training step does.

A rule's `step` method reads like its equation. It knows nothing of hooks, delays, compression or
transports, because it communicates only through `Step`.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch

from bluefog_lite.optim.gossip.round import Needs
from bluefog_lite.optim.rules.step import Step
from bluefog_lite.topology import Schedule


class UpdateRule(ABC):
    """An update rule defines what one step of decentralized training does.

    To write a rule, subclass this class, implement `step`, and pass an instance as the `algorithm`
    of `DistributedOptimizer` on every rank. The class attributes say what the rule needs and
    supports. Keep anything that must survive a checkpoint in `Step.state`. In the equations of the
    built-in rules, G holds the ranks' own gradients, a is the learning rate, and a prime marks the
    next step's value. The inner optimizer's step stands for −aG.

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

    takes_drift_correction = False
    """Whether the optimizer's `drift_correction` applies to this rule.

    Set this for a rule that mixes the parameters themselves, and leaves a bias on non-IID data.
    """

    default_topology = "base2"
    """The name of the topology to use if the script has not chosen one."""

    needs: Needs = "any"
    """What the rule requires of the mixing matrix.

    Column-stochastic weights are derived from the graph, and the other requirements are checked.
    """

    refuses: tuple[str, ...] = ()
    """The names of the options of `DistributedOptimizer` with which the rule would go wrong.

    To refuse "local_steps" is to refuse "delay" and "fragments" too, which bring local steps.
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

    @abstractmethod
    def step(self, step: Step) -> None:
        """Update this rank's parameters. Autograd is disabled during the call.

        Args:
            step: The parameters, the rule's state, and the operations that the rule can use.
        """
