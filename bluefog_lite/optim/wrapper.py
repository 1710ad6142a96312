"""The wrapper, which stands in for the user's optimizer and is the base of all distributed ones.

To schedulers, gradient scalers and `isinstance`, a wrapper looks like the optimizer inside it. It
has no parameter groups or state of its own, and looks them up on the inner optimizer each time.
Its synchronizer does the work. Subclasses only make the plan for that.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from bluefog_lite.engine.reentry import guarded, guarded_block
from bluefog_lite.group.group import Group
from bluefog_lite.monitor.meter import Training
from bluefog_lite.monitor.report import Advice
from bluefog_lite.optim.clock import Clock
from bluefog_lite.optim.corrections.weights import checked_count
from bluefog_lite.optim.gossip.exchange import ChooseMatrix
from bluefog_lite.optim.gradients.synchronizer import GradientSynchronizer
from bluefog_lite.optim.migration import STATE_VERSION, migrated
from bluefog_lite.optim.plan import Plan
from bluefog_lite.optim.rules.momentum import MomentumRule
from bluefog_lite.optim.saved_state import load_state, state_of
from bluefog_lite.optim.synchronizer import Synchronizer, synchronizers
from bluefog_lite.optim.torch_checkpoint import combine_state, is_initializing_step, split_state
from bluefog_lite.replica.chain import members_of
from bluefog_lite.replica.inner import Closure, InnerOptimizer, Scaling
from bluefog_lite.replica.tensors import Models, modules_of

_OWN_ATTRIBUTES = ("optimizer", *Scaling._fields)


def require_plain(optimizer: Any) -> None:
    """Raise unless this is an optimizer that can be wrapped."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if any(isinstance(each, Wrapper) for each in [optimizer, *members_of(optimizer)]):
        raise ValueError("this optimizer is distributed already")


class Wrapper(torch.optim.Optimizer):
    """A torch optimizer that runs an update rule around the step of an inner optimizer.

    Args:
        clock: Says which steps communicate.
        choose_matrix: Returns the mixing matrix for a round's number.
        kind: The class of the synchronizer, unless the rule averages gradients.
    """

    # Without this flag, a GradScaler would skip `step()` after an overflow, and so the exchange.
    _step_supports_amp_scaling = True
    _takes_shards = False

    @guarded
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: Models,
        group: Group,
        plan: Plan,
        clock: Clock,
        choose_matrix: ChooseMatrix,
        kind: type[Synchronizer] = Synchronizer,
    ) -> None:
        require_plain(optimizer)
        self.optimizer = optimizer
        self._inner = InnerOptimizer(optimizer, modules_of(model))
        if self._inner.is_sharded and not self._takes_shards:
            raise TypeError("for a sharded model, use bf.DistributedOptimizer")
        kind = GradientSynchronizer if plan.rule.averages_gradients else kind
        self._synchronizer = synchronizer = kind(group, self._inner, plan, clock, choose_matrix)
        own_parameters = set(map(id, synchronizer.parameters()))
        for older in synchronizers():
            if own_parameters.issuperset(older.gossiping_ids()):
                older.make_room_for_a_newer_optimizer()
        synchronizer.runtime.optimizers[group, synchronizer.number] = synchronizer

    @property
    def _plan(self) -> Plan:
        return self._synchronizer.plan

    @guarded
    def step(
        self,
        closure: Closure | None = None,
        *,
        samples: float | torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Take one step of the update rule, which updates the parameters and communicates.

        Under a `GradScaler`, a rank whose gradients have overflowed skips its update but still
        mixes. If the inner optimizer raises an exception, the rank also still mixes, and the
        exception is raised at the end. That call counts as a step, and the next step works on all
        ranks.

        Gradient allreduce keeps its replicas identical if one rank has trouble:

        - If its backward pass fails, the peers average with that rank's next gradients.
        - If it steps without a backward pass, it gives zeros and takes the peers' gradients. With a
          `GradScaler`, take another batch instead, or the scales drift apart.
        - If its update fails, it takes another rank's state at the end of the next step.
        - If it leaves out this call after a backward pass, all ranks raise a `MismatchError`.
        - If it has another learning rate, the replicas do differ, and all ranks warn.

        Args:
            closure: A function that evaluates the model, computes the gradients and returns the
                loss.
            samples: The number of samples or tokens whose mean loss gave this rank's gradient. The
                job then minimizes the mean over all ranks' samples, for which `.grad` is scaled in
                place. All ranks must begin to pass it in the same step.
            **options: Keyword arguments for the inner optimizer's `step()`.

        Returns:
            The closure's loss, or else what the inner optimizer's `step()` returned.

        Raises:
            BluefogError: If an earlier step failed in a way that the rule cannot recover from. Load
                a checkpoint or make a new optimizer on all ranks.
        """
        if closure is None and is_initializing_step(self.optimizer):
            return self._create_state()
        scaling = Scaling(*map(vars(self).get, Scaling._fields))
        errors: list[Exception] = []
        try:
            if samples is not None:
                self._synchronizer.set_samples(checked_count(samples))
            loss = self._synchronizer.step(self._before_step(closure), options, scaling, errors)
            self._after_step()
            self._count_step()
            if errors:
                raise errors[0]
        except BaseException:
            # A GradScaler would leave its attributes behind, and later apply both scales.
            for name in Scaling._fields:
                vars(self).pop(name, None)
            errors.clear()  # The tracebacks refer to this list, and would keep tensors alive.
            raise
        return loss

    @guarded_block
    def join(self) -> Iterator[None]:
        """Let the ranks take different numbers of steps inside a `with` block.

        All ranks must enter the block, and they leave it together. A rank that has run out of
        batches keeps mixing until all ranks have run out. Under gradient allreduce that rank
        contributes zero gradients, and finally takes the parameters and optimizer state of the rank
        that took the most steps. Under an asynchronous algorithm it only waits.

        Yields:
            Nothing.
        """
        yield from self._join()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let the backward passes in a `with` block accumulate gradients without averaging them.

        Only gradient allreduce needs this block, because the other algorithms do not communicate in
        the backward pass. Run the last backward pass of a step outside the block.

        Yields:
            Nothing.
        """
        before, self._synchronizer.is_syncing = self._synchronizer.is_syncing, False
        try:
            yield
        finally:
            self._synchronizer.is_syncing = before

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's optimizer state, without starting any communication.

        Returns:
            The inner optimizer's state dict with one more key, "bluefog", which holds the round and
            the update rule's state. A plain optimizer can load the dict too.
        """
        own = {"version": STATE_VERSION, **self._own_state()}
        return combine_state(self.optimizer.state_dict(), own, self._plan.rule.averages_gradients)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's optimizer state, without starting any communication.

        Each rank should load the state that it saved itself. If this is called between a training
        pass and its step, that step mixes nothing on this rank.

        Args:
            state_dict: The result of `state_dict()` on a distributed or a plain optimizer. With a
                plain optimizer's state, gossip starts again from round 0.

        Raises:
            ValueError: If the state is from a newer version of this package.
        """
        inner, own = split_state(state_dict)
        own = migrated(own)
        self._inner.load_state_dict(inner)
        self._load_own_state(own)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients. The arguments go to the inner optimizer's `zero_grad()`."""
        self.optimizer.zero_grad(*args, **kwargs)

    @guarded
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group to the inner optimizer. All ranks must add the same group.

        Unless the optimizer was made with `broadcast=False`, new parameters take the first rank's
        values.

        Args:
            param_group: The parameters and their options. With `"gossip": False`, the group stays
                local.
        """
        self.optimizer.add_param_group(param_group)
        self._synchronizer.take_changes()

    def _count_step(self) -> None:
        synchronizer = self._synchronizer
        clock, samples = synchronizer.clock, synchronizer.pipeline.corrections.weights.latest
        if synchronizer.replica is not None:  # That is the count of all its ranks.
            samples /= len(synchronizer.replica.ranks)
        meter = synchronizer.runtime.meter
        meter.count_step(self, clock.steps, clock.rounds, samples, self._describe_training)

    def _create_state(self) -> None:
        if isinstance(self._plan.rule, MomentumRule):  # It never gives SGD any state.
            return
        for each in members_of(self.optimizer):
            if not each.state:
                each.step()

    # The methods below are for subclasses to extend.

    def _join(self) -> Iterator[None]:
        return self._synchronizer.join()

    def _own_state(self) -> dict[str, Any]:
        return state_of(self._synchronizer)

    def _load_own_state(self, own: dict[str, Any]) -> None:
        load_state(self._synchronizer, own)

    def _describe_training(self) -> Training:
        return Training(advice=Advice())

    def _before_step(self, closure: Closure | None) -> Closure | None:
        """Act on a step that is about to begin, and return the closure for it."""
        return closure

    def _after_step(self) -> None:
        """Act on a step that has been counted, even if the inner optimizer has raised."""

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in _OWN_ATTRIBUTES or hasattr(type(self), name)
        if not is_own and hasattr(vars(self).get("optimizer"), name):
            setattr(self.optimizer, name, value)
        else:
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return type(self.optimizer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a distributed optimizer belongs to its rank: copy or save its state_dict()"
        )
