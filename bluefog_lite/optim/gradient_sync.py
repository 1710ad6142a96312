"""The wrapper's part for rules that average gradients: when to average, and what else must agree.

These rules keep the replicas identical only while every rank makes every update. So each average
also counts how many ranks have had trouble, and all ranks then react in the same way:

- If a backward pass has raised, the average is discarded and repeated with that rank's next pass.
- If a rank had no backward pass, it takes the others' final gradients, which may be clipped.
- If a rank has missed an update, it takes another rank's parameters at the end of the next step.
- If a rank has left out a whole `step()` that the others took, all ranks raise.
"""

import contextlib
import enum
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.ops.allreduce import allreduce
from bluefog_lite.ops.parameters import (
    broadcast_optimizer_state,
    broadcast_parameters,
    from_a_live_rank,
)
from bluefog_lite.optim.agreement import checksum, gather_rows
from bluefog_lite.optim.facade import OptimizerFacade
from bluefog_lite.optim.gradients import GradientAverager, dense_gradients
from bluefog_lite.optim.hooks import after_backward, is_in_backward
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.uneven_inputs import Event, Join
from bluefog_lite.runtime.context import Context, slot

Closure = Callable[[], Any]


class _Status(NamedTuple):
    """What a rank adds to each average of gradients. The sums over all ranks come back."""

    on_time: int = 0  # it averages before the script can edit the gradients, as by clipping
    late: int = 0  # it averages only in `step()`
    missed_update: int = 0
    has_stepped: int = 0  # since the last average
    has_not_stepped: int = 0
    rates: int = 0  # a checksum of the learning rates in that step
    rates_squared: int = 0  # n numbers are all equal if (their sum)² = n · the sum of their squares


class _Standing(enum.IntEnum):
    """When ranks disagree, all take the values of the first rank with the highest standing."""

    RUN_OUT = 0  # of batches, inside `join`
    TROUBLED = 1
    SOUND = 2


class GradientSync(OptimizerFacade):
    _rule: UpdateRule
    _context: Context
    _join: Join
    _number: int
    _name: str
    _averager: GradientAverager
    _failure: str | None = None  # why this optimizer can take no more steps
    _has_mean_gradients = False
    _is_syncing = True
    _has_stepped: bool | None = None  # since the last average; None if it is not known
    _has_missed_update = _is_late = _has_warned_of_rates = False  # this rank
    _are_some_late = _have_some_missed_an_update = False  # the same on all ranks
    _rates_checksum = 0
    _is_backward_running: Callable[[], bool] = staticmethod(lambda: False)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let the backward passes in a `with` block accumulate gradients without averaging them.

        Only gradient allreduce needs this block, because the other algorithms do not communicate in
        the backward pass. Run the last backward pass of a step outside the block.

        Yields:
            Nothing.
        """
        before, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = before

    def _is_due(self, pass_is_coming: bool = False) -> bool:
        """Whether the next step communicates."""
        return True

    def _parameters(self) -> list[torch.Tensor]:
        return self._all_parameters()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        is_live = slot.get().context is self._context and self._failure is None
        if not (self._rule.averages_gradients and is_live):
            return
        self._has_mean_gradients = False
        if self._averager.is_under_way and not self._is_backward_running():
            self._discard_failed_pass()
        if self._is_syncing and self._is_due():
            if not self._averager.is_under_way:
                self._is_backward_running = after_backward(self._average_gradients)
                self._begin_averaging()
            self._averager.gradient_is_ready(parameter)

    def _begin_averaging(self) -> None:
        self._join.announce(self._number, Event.GRADIENTS)
        self._averager.begin(self._parameters())

    def _discard_failed_pass(self) -> None:
        """End an average that a backward pass began before it raised. The peers repeat theirs."""
        if self._averager.is_under_way:
            self._averager.discard(_Status())

    @guarded
    def _average_gradients(self, is_late: bool = False) -> None:
        if not is_in_backward():
            self._discard_failed_pass()
        rates = self._rates_checksum if self._has_stepped else 0
        mine = _Status(
            on_time=not is_late,
            late=is_late,
            missed_update=self._has_missed_update,
            has_stepped=self._has_stepped is True,
            has_not_stepped=self._has_stepped is False,
            rates=rates,
            rates_squared=rates**2,
        )
        sums = None
        while sums is None:
            if not self._averager.is_under_way:
                self._begin_averaging()
            sums = self._averager.finish(mine)
        self._has_mean_gradients, self._has_stepped = True, False
        self._is_late = is_late
        self._react_to(_Status(*sums))

    def _react_to(self, total: _Status) -> None:
        if total.has_stepped and total.has_not_stepped:
            self._failure = "some ranks have left out a step() that the others took"
            raise MismatchError(
                f"{self._failure}, so their models differ. Under gradient allreduce all ranks must "
                "call step() after the same backward passes. To go on, load a checkpoint or make a "
                "new optimizer on all ranks."
            )
        self._are_some_late = bool(total.on_time and total.late)
        self._have_some_missed_an_update = bool(total.missed_update)
        have_equal_rates = total.rates**2 == total.has_stepped * total.rates_squared
        if not (have_equal_rates or self._has_warned_of_rates):
            self._has_warned_of_rates = True
            warnings.warn(
                "the ranks have taken a step with different learning rates, so their models drift "
                "apart under gradient allreduce. Has one rank left out a scheduler.step()?",
                stacklevel=2,
            )

    def _complete_the_mean_gradients(self) -> bool:
        """Average now if no hook has fired, and unscale. Return whether to make the update.

        All ranks must skip an update that a GradScaler skips on any of them.
        """
        if not self._has_mean_gradients:
            self._average_gradients(is_late=True)
        found_inf = vars(self).get("found_inf")
        is_finite = self._unscale_gradients()
        if self._are_some_late:
            are_all_finite, do_scalers_agree = self._share_final_gradients(is_finite)
        elif found_inf is not None:
            are_all_finite = not self._mean_of(Event.OVERFLOW, float(not is_finite))
            do_scalers_agree = are_all_finite == is_finite
        else:
            return True
        if not do_scalers_agree:
            warnings.warn(
                "only some ranks' GradScalers have seen this step or its overflow, so their scales "
                "now differ, or will. Under gradient allreduce, use the scaler in every step, give "
                "the local parameter groups a scaler of their own, and end each accumulation "
                "outside no_sync().",
                stacklevel=5,
            )
        return are_all_finite

    @torch.no_grad()
    def _share_final_gradients(
        self, is_finite: bool, has_run_out: bool = False
    ) -> tuple[bool, bool]:
        """Give the late ranks the gradients of the others, whose script may have clipped them.

        Returns whether the gradients are finite on all ranks, and whether their scalers agree.
        """
        self._join.announce(self._number, Event.FINAL_GRADIENTS)
        self._are_some_late = False
        parameters = self._parameters()
        gradients = dense_gradients(parameters)
        standing = _Standing.TROUBLED if self._is_late else _Standing.SOUND
        mine = [checksum(gradients), is_finite, "found_inf" in vars(self)]
        rows, active = self._compare_ranks(_Standing.RUN_OUT if has_run_out else standing, mine)
        checksums, finite, have_scalers = zip(*active, strict=True)
        if all(finite) and len(set(checksums)) > 1:
            self._take_from_the_best(rows, partial(broadcast_parameters, gradients))
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = gradient.to_sparse(1)
        return all(finite), len(set(zip(finite, have_scalers, strict=True))) == 1

    def _with_mean_loss(self, closure: Closure, errors: list[Exception]) -> Any:
        """Evaluate the closure, and return the mean loss over all ranks.

        A line search must take the same turns on all ranks. So a closure that raises counts as a
        loss and a gradient of zero, and its error waits in `errors` for the end of the step.
        """
        try:
            loss = closure()
        except BluefogError:
            raise
        except Exception as error:
            errors.append(error)
            loss = torch.zeros((), dtype=torch.float64, device="cpu")
            if not self._has_mean_gradients:
                self.zero_grad()
        if not self._has_mean_gradients:
            self._average_gradients(is_late=True)
        if self._are_some_late:
            self._share_final_gradients(is_finite=True)
        self._has_mean_gradients = False
        mean = self._mean_of(Event.LOSS, 0.0 if loss is None else torch.as_tensor(loss).item())
        if isinstance(loss, torch.Tensor):
            return loss.new_tensor(mean)
        return None if loss is None else mean

    def _mean_of(self, event: Event, value: float) -> float:
        self._join.announce(self._number, event)
        mine = torch.tensor(value, dtype=torch.float64, device="cpu")
        return allreduce(mine, name=f"{self._name}, {event.name.lower()}").item()

    def _keep_replicas_equal(self, has_failed: bool) -> None:
        """Call it at the end of each step. `has_failed` says that this rank's update has raised."""
        groups = [group for group in self.optimizer.param_groups if group.get("gossip", True)]
        rates = [each for group in groups if isinstance(each := group.get("lr"), int | float)]
        self._rates_checksum = zlib.crc32(repr(list(map(float, rates))).encode()) & 0xFFFF
        self._has_missed_update |= has_failed
        if self._have_some_missed_an_update:
            self._repair(_Standing.TROUBLED if self._has_missed_update else _Standing.SOUND)
        self._has_stepped = True

    def _repair(self, standing: _Standing) -> None:
        """Give all ranks the parameters and the state of one that has made every update."""
        self._join.announce(self._number, Event.REPAIR)
        rows, active = self._compare_ranks(standing, [checksum(self._parameters())])
        if len({value for (value,) in active}) > 1:
            self._take_from_the_best(rows, self._take_all_from)
        self._have_some_missed_an_update = False
        self._has_missed_update &= standing is _Standing.RUN_OUT

    def _end_join(self, steps: int) -> None:
        """Ranks that had run out have made no updates, and take over from the longest."""
        rows = gather_rows([steps])
        if min(rows.values()) < max(rows.values()):
            self._take_from_the_best(rows, self._take_all_from)
        self._has_stepped = None

    def _compare_ranks(
        self, standing: _Standing, values: list[int]
    ) -> tuple[dict[int, list[int]], list[list[int]]]:
        """Return each rank's standing and values, and the values of the ranks that have batches."""
        rows = gather_rows([standing, *values], f"the replicas of {self._name}")
        active = [row[1:] for row in rows.values() if row[0] != _Standing.RUN_OUT]
        return rows, active or [row[1:] for row in rows.values()]

    def _take_from_the_best(self, rows: dict[int, list[int]], take: Callable[[int], None]) -> None:
        """Call `take` with the first live rank whose row begins with the highest number."""
        context = self._context
        from_a_live_rank(lambda: max(context.members.ranks, key=lambda rank: rows[rank][0]), take)

    def _take_all_from(self, root: int) -> None:
        """The groups that stay local keep each rank's own options and state."""
        groups, state = list(map(dict, self.optimizer.param_groups)), self.optimizer.state
        local = {i: group for i, group in enumerate(groups) if not group.get("gossip", True)}
        kept = {p: state[p] for group in local.values() for p in group["params"] if p in state}
        broadcast_parameters(self._parameters(), root)
        broadcast_optimizer_state(self, root)
        self.optimizer.state.update(kept)
        for index, group in local.items():
            self.optimizer.param_groups[index].update(group)

    def _follow_gradients(self, event: Event) -> None:
        """Take part in an event for a rank that has run out of batches."""
        if event is Event.GRADIENTS:
            self.zero_grad()
            self._averager.begin(self._parameters())
            if sums := self._averager.finish(_Status()):
                self._react_to(_Status(*sums))
            self.zero_grad()
            self._has_mean_gradients = False
        elif event is Event.FINAL_GRADIENTS:
            self._share_final_gradients(is_finite=True, has_run_out=True)
        elif event is Event.REPAIR:
            self._repair(_Standing.RUN_OUT)
        elif event in (Event.LOSS, Event.OVERFLOW):
            self._mean_of(event, 0.0)
