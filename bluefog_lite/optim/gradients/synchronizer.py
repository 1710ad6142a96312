"""The synchronizer for gradient allreduce, and for any other rule that averages gradients.

These rules keep the replicas identical only while every rank makes every update. So each average
also counts how many ranks have had trouble, and all ranks then react in the same way:

- If a backward pass has raised, the average is discarded and repeated with that rank's next pass.
- If a rank had no backward pass, it takes the others' final gradients, which may be clipped.
- If a rank has missed an update, it takes another rank's parameters at the end of the next step.
- If a rank has left out a whole `step()` that the others took, all ranks raise.
"""

import enum
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from bluefog_lite.api.parameters import broadcast_parameters
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.optim.gradients.averager import GradientAverager
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.optim.uneven_inputs import Event
from bluefog_lite.optim.watch.hooks import after_backward, is_in_backward
from bluefog_lite.replica.agreement import checksum, from_a_live_rank, gather_rows, mean_of
from bluefog_lite.replica.inner import Closure, Scaling, dense_gradients
from bluefog_lite.replica.requests import donors_for


class _Status(NamedTuple):
    """What a rank adds to each average of gradients. The sums over all ranks come back.

    Attributes:
        on_time: The rank averages before the script can edit the gradients, as by clipping.
        late: The rank averages only in `step()`.
        missed_update: The rank's inner optimizer has raised, so its parameters may differ.
        has_stepped: The rank is known to have called `step()` since the last average.
        has_not_stepped: The rank is known not to have called `step()` since then.
        rates: A checksum of the learning rates in that step.
        rates_squared: Its square. n numbers are equal if (their sum)² = n · the sum of the squares.
    """

    on_time: int = 0
    late: int = 0
    missed_update: int = 0
    has_stepped: int = 0
    has_not_stepped: int = 0
    rates: int = 0
    rates_squared: int = 0


class _Priority(enum.IntEnum):
    """When ranks disagree, all take the values of the first rank with the highest priority."""

    OUT_OF_BATCHES = 0
    SUSPECT = 1
    HEALTHY = 2


class GradientSynchronizer(Synchronizer):
    """Averages the gradients during the backward pass, and keeps the replicas identical.

    Attributes:
        _has_stepped: Whether `step()` was called since the last average, or None if not known.
        _is_late: Whether this rank took part in the last average only in `step()`.
        _are_some_late: Whether some ranks were late and others were not. All ranks agree on this.
        _have_some_missed_an_update: Whether a repair is due. All ranks agree on this.
    """

    _has_stepped: bool | None = None
    _has_mean_gradients = _has_missed_update = _is_late = _has_warned_of_rates = False
    _are_some_late = _have_some_missed_an_update = False
    _rates_checksum = 0

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._averager = GradientAverager(self.group, self.name, self.plan)
        self._is_backward_running: Callable[[], bool] = lambda: False

    def _prepare_gradients(
        self, is_due: bool, closure: Closure | None, scaling: Scaling, errors: list[Exception]
    ) -> tuple[bool, Closure | None]:
        if is_due and closure is None:
            return self._complete_the_mean_gradients(scaling), None
        if is_due and closure is not None:
            closure = partial(self._with_mean_loss, closure, errors)
        return super()._prepare_gradients(is_due, closure, scaling, errors)

    def _run_rule(
        self, is_due: bool, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        self._guard.is_suspicious |= not self._averager.were_means_finite
        try:
            loss = super()._run_rule(is_due, update, errors, has_closure)
        finally:
            self._has_mean_gradients = False
            self._averager.were_means_finite = self._guard.is_origin = True
        if has_closure:
            self._take_weight()
        if self.failure is None:
            self._keep_replicas_equal(has_failed=bool(errors))
        return loss

    def _update(self, closure: Closure | None, options: dict[str, Any]) -> Any:
        if closure is not None or not self._is_late or any(self.inner.gradients()):
            return super()._update(closure, options)
        before = checksum(self.parameters())
        loss = super()._update(closure, options)
        if checksum(self.parameters()) != before:
            raise BluefogError(
                "the optimizer has changed parameters that had no gradients to average, so the "
                "ranks' models differ. If it keeps master weights, give them their gradients "
                'before step(), or use algorithm="awc".'
            )
        return loss

    def _after_healing(self) -> None:
        super()._after_healing()
        self._has_missed_update = True  # The neighbor may have been in the middle of an update.

    def _on_new_parameters(self) -> None:
        super()._on_new_parameters()
        self._has_mean_gradients = False  # The last average has left them out.

    def synchronize(self) -> None:
        if self.clock.is_due() and not self._has_mean_gradients:
            self._average_gradients()

    def join(self) -> Iterator[None]:
        self.take_changes()
        with self._join.block(self.number, self._on_event):
            yield
            self._discard_failed_pass()
        # Ranks that ran out of batches have missed updates, so they copy the rank that made most.
        counts = gather_rows(self.group, [self.clock.steps, self.clock.rounds]).values()
        if min(counts) < max(counts):
            own = [self.clock.steps, checksum(self.parameters())]
            self._copy_the_best(gather_rows(self.group, own))
            self.clock.steps, self.clock.rounds = max(counts)
        self._has_stepped = None

    def own_state(self) -> dict[str, Any]:
        return {"missed_update": True} if self._has_missed_update else {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self._has_missed_update, self._has_stepped = state.get("missed_update", False), None

    def _on_forward(self, module: torch.nn.Module) -> None:
        super()._on_forward(module)
        if self._averager.is_under_way and self._is_training(module):
            self._discard_failed_pass()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        super()._on_gradient(parameter)
        if not self._is_live() or self.failure is not None:
            return
        self._before_pass()
        self._has_mean_gradients = False
        if self._averager.is_under_way and not self._is_backward_running():
            self._discard_failed_pass()
        if self.is_syncing and self.clock.is_due():
            if not self._averager.is_under_way:
                self._is_backward_running = after_backward(self._average_gradients)
                self._begin_averaging()
            self._averager.gradient_is_ready(parameter)

    def _begin_averaging(self) -> None:
        self._begin_counting()
        self._join.announce(self.number, Event.GRADIENTS)
        weights = self.pipeline.corrections.weights
        samples = weights.usual if weights.coming is None else weights.coming
        weight = samples / weights.mean if weights.mean and samples is not None else 1.0
        self._averager.begin(self.parameters(), self.clock.steps, weight)

    def _begin_counting(self) -> None:
        """Weigh by the plain counts at first. That average then tells all ranks their mean."""
        weights = self.pipeline.corrections.weights
        if weights.coming is not None and not weights.mean:
            weights.mean, weights.usual = 1.0, weights.coming

    def _weigh_gradients(self, closure: Closure | None) -> Closure | None:
        """Only count the samples, since the average has weighed the gradients or will."""
        if closure is None:
            self._take_weight()
        return closure

    def _discard_failed_pass(self) -> None:
        """End an average that a backward pass began before it raised. The peers then retry."""
        if self._averager.is_under_way:
            self._averager.discard(_Status())

    @guarded
    def _average_gradients(self, is_late: bool = False) -> None:
        """Finish the average, and repeat it for as long as some other rank discards it."""
        if not is_in_backward():
            self._discard_failed_pass()
        rates = self._rates_checksum if self._has_stepped else 0
        own = _Status(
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
            sums = self._averager.finish(own)
        self._has_mean_gradients, self._has_stepped = True, False
        self._is_late, self._guard.is_origin = is_late, self._averager.is_origin
        self._react_to(_Status(*sums))

    def _react_to(self, total: _Status) -> None:
        """Act on the sums of all ranks' statuses."""
        weights = self.pipeline.corrections.weights
        if (factor := self._averager.mean_weight) not in (0, 1):
            weights.mean = (weights.mean or 1.0) * factor
            weights.share = (weights.usual or weights.mean) / weights.mean
        if total.has_stepped and total.has_not_stepped:
            self.failure = "some ranks have left out a step() that the others took"
            raise MismatchError(
                f"{self.failure}, so their models differ. Under gradient allreduce all ranks must "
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

    def _complete_the_mean_gradients(self, scaling: Scaling) -> bool:
        """Average now if no hook has fired, and unscale. Return whether to make the update.

        All ranks must skip an update that a GradScaler skips on any of them.
        """
        if not self._has_mean_gradients:
            self._average_gradients(is_late=True)
        is_finite = self.inner.unscale_gradients(scaling)
        has_scaler = scaling.found_inf is not None
        if self._are_some_late:
            are_all_finite, do_scalers_agree = self._agree_on_gradients(is_finite, has_scaler)
        elif has_scaler:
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
                stacklevel=6,
            )
        return are_all_finite

    @torch.no_grad()
    def _agree_on_gradients(
        self, is_finite: bool, has_scaler: bool = False, has_run_out: bool = False
    ) -> tuple[bool, bool]:
        """Give the late ranks the gradients of the others, whose script may have clipped them.

        Returns whether the gradients are finite on all ranks, and whether their scalers agree.
        """
        self._join.announce(self.number, Event.FINAL_GRADIENTS)
        self._are_some_late = False
        parameters = self.parameters()
        gradients = dense_gradients(parameters)
        priority = _Priority.SUSPECT if self._is_late else _Priority.HEALTHY
        own = [checksum(gradients), is_finite, has_scaler]
        priority = _Priority.OUT_OF_BATCHES if has_run_out else priority
        rows, active = self._compare_ranks(priority, own)
        checksums, finite, have_scalers = zip(*active, strict=True)
        if all(finite) and len(set(checksums)) > 1:
            take = partial(broadcast_parameters, gradients, group=self.group)
            from_a_live_rank(self.group, partial(self._best, rows), take)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = gradient.to_sparse(1)
        return all(finite), len(set(zip(finite, have_scalers, strict=True))) == 1

    def _with_mean_loss(self, closure: Closure, errors: list[Exception]) -> Any:
        """Evaluate the closure, and return the mean loss over all ranks.

        A line search must make the same decisions on all ranks. So a closure that raises counts as
        a loss and a gradient of zero, and its error waits in `errors` for the end of the step.
        """
        try:
            loss = closure()
        except BluefogError:
            raise
        except Exception as error:
            errors.append(error)
            loss = torch.zeros((), dtype=torch.float64, device="cpu")
            if not self._has_mean_gradients:
                self.inner.optimizer.zero_grad()
        if not self._has_mean_gradients:
            self._average_gradients(is_late=True)
        if self._are_some_late:
            self._agree_on_gradients(is_finite=True)
        self._has_mean_gradients = False
        own = 0.0 if loss is None else torch.as_tensor(loss).item() * self._averager.weight
        mean = self._mean_of(Event.LOSS, own) / (self._averager.mean_weight or 1.0)
        if isinstance(loss, torch.Tensor):
            return loss.new_tensor(mean)
        return None if loss is None else mean

    def _mean_of(self, event: Event, value: float) -> float:
        self._join.announce(self.number, event)
        return mean_of(self.group, value, f"{self.name}, {event.name.lower()}")

    def _keep_replicas_equal(self, has_failed: bool) -> None:
        """End a step, with a repair if due. `has_failed` means that this rank's update raised."""
        groups = self.inner.gossiping_groups()
        rates = [each for group in groups if isinstance(each := group.get("lr"), int | float)]
        self._rates_checksum = zlib.crc32(repr(list(map(float, rates))).encode()) & 0xFFFF
        # The script may have spoiled the mean gradient on this rank alone.
        self._has_missed_update |= has_failed or self._guard.has_ignored_gradients
        self._guard.has_ignored_gradients = False
        if self._have_some_missed_an_update:
            self._make_equal(_Priority.SUSPECT if self._has_missed_update else _Priority.HEALTHY)
        self._has_stepped = True

    def _make_equal(self, priority: _Priority) -> None:
        """Give all ranks the parameters and the state of one that has made every update."""
        self._join.announce(self.number, Event.REPAIR)
        rows, active = self._compare_ranks(priority, [checksum(self.parameters())])
        self._have_some_missed_an_update = False
        self._has_missed_update &= priority is _Priority.OUT_OF_BATCHES
        if len({value for (value,) in active}) > 1:
            self._copy_the_best(rows)

    def _compare_ranks(
        self, priority: _Priority, values: list[int]
    ) -> tuple[dict[int, list[int]], list[list[int]]]:
        """Return each rank's priority and values, and the values of the ranks that have batches."""
        rows = gather_rows(self.group, [priority, *values], f"the replicas of {self.name}")
        active = [row[1:] for row in rows.values() if row[0] != _Priority.OUT_OF_BATCHES]
        return rows, active or [row[1:] for row in rows.values()]

    def _best(self, rows: dict[int, list[int]]) -> int:
        """Return the first live rank whose row begins with the highest number."""
        return max(self.group.view.ranks, key=lambda rank: rows[rank][0])

    def _copy_the_best(self, rows: dict[int, list[int]]) -> None:
        """Heal from the ranks with the best row, unless this is one. All ranks must call this."""
        group, best = self.group, rows[self._best(rows)]
        if rows[group.rank] != best:
            donors = donors_for(group, (group.ranks[rank] for rank in rows if rows[rank] == best))
            self._has_missed_update = not self.state.heal(donors, with_options=True)
        gather_rows(group, [0], f"the replicas of {self.name}")  # The donors must not go on yet.

    def _follow(self, event: Event) -> None:
        if event is Event.GRADIENTS:
            self.inner.optimizer.zero_grad()
            weight = 0.0 if self.pipeline.corrections.weights.mean else 1.0
            self._averager.begin(self.parameters(), self.clock.steps, weight)
            if sums := self._averager.finish(_Status()):
                self._react_to(_Status(*sums))
            self.inner.optimizer.zero_grad()
            self._has_mean_gradients = False
        elif event is Event.FINAL_GRADIENTS:
            self._agree_on_gradients(is_finite=True, has_run_out=True)
        elif event is Event.REPAIR:
            self._make_equal(_Priority.OUT_OF_BATCHES)
        elif event in (Event.LOSS, Event.OVERFLOW):
            self._mean_of(event, 0.0)
