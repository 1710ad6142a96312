"""Applies the gain, the drift correction and the weights around the inner optimizer's step."""

import copy
import logging
import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bluefog_lite.compute.gpu import Readback
from bluefog_lite.optim.clock import Clock
from bluefog_lite.optim.corrections import drift
from bluefog_lite.optim.corrections.gain import gain_for, longer_steps, ranks_reached
from bluefog_lite.optim.corrections.optimizers import TraitsOf
from bluefog_lite.optim.corrections.statistics import GradientStatistics, norms_of
from bluefog_lite.optim.corrections.weights import SampleWeights
from bluefog_lite.optim.gossip.distance import share_of_others
from bluefog_lite.optim.gossip.exchange import Gossip, PendingMix
from bluefog_lite.optim.plan import Plan
from bluefog_lite.optim.rules.basic import AsyncPushSum
from bluefog_lite.optim.rules.step import Tensors, buffers_in
from bluefog_lite.replica.inner import Closure, InnerOptimizer
from bluefog_lite.topology import build

logger = logging.getLogger(__name__)

_FIRST_ROUNDS, _STEPS_BETWEEN_MESSAGES = 16, 4
_SHORT_CYCLE, _LONGEST_CYCLE = 4, 16
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


_FACTS = [attrgetter(name) for name in ("requires_grad", "dtype", "device", "nbytes")]


class _Layout(NamedTuple):
    """The corrected ones among some parameters, for as long as the optimizer's `facts` stay.

    Attributes:
        parameters: All that gossip. Holding them keeps their ids from being used again.
        places: Each corrected parameter's index among those.
        groups: The index of its group among those that gossip.
    """

    facts: object
    parameters: Tensors
    corrected: drift.Corrected | None
    places: NDArray[np.int64]
    groups: NDArray[np.int64]


class Corrections:
    """Holds one optimizer's gain and drift correction, which both start as if they were off.

    Attributes:
        gain: The factor for the rate of a normalizing optimizer.
        gamma: How fast the drift correction learns. It stays 0 on IID data, and then costs nothing.
        is_off: Whether this run has been resumed from a state that had neither.
        _corrections: Each parameter's C, by its position in the optimizer.
        _updates: The number of updates in a round that those are scaled for. Each update applies
            them, so it is their products with this number that sum to zero.
        _cycle: The number of messages in which the ranks come to agree on a figure.
        _learns_from_step: The first step whose changes count.
        _top_rates: The highest learning rate so far, by the position of the parameter group.
        _rates_on_gpu: The last step's learning rates that are tensors on a GPU, by that position.
    """

    gain, gamma, is_off = 1.0, 0.0, False
    _learns_from_step, _cycle = 0, _SHORT_CYCLE

    def __init__(self, plan: Plan, clock: Clock, gossip: Gossip, inner: InnerOptimizer) -> None:
        self._plan, self._clock, self._gossip, self._inner = plan, clock, gossip, inner
        self._traits = TraitsOf(inner.optimizer, logs=gossip.group.rank == 0)
        self.weights, self._pool = SampleWeights(), gossip.group.engine.pool
        self._statistics = GradientStatistics()
        self._corrections: dict[int, torch.Tensor] = {}
        self._updates = clock.updates
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._top_rates: dict[int, float] = {}
        self._rates_on_gpu: dict[int, Readback] = {}
        self._schedule = build("full", 1)  # This stands for the exact mean.
        # An outer optimizer's rate and momentum already lengthen the steps.
        self._has_gain = plan.gain and plan.outer_optimizer is None

    def _normalizes(self) -> bool:
        """Return whether the inner optimizer normalizes the gradients of any group that gossips."""
        return any(each.normalizes for each in self._traits())

    def _is_measuring(self) -> bool:
        if self.is_off or self._gossip.group.size == 1:
            return False
        if self._plan.drift_correction:
            return True
        return self._has_gain and self._normalizes()

    def add_statistics(self, mix: PendingMix, parameters: Tensors, round: int) -> None:
        """Let the statistics be mixed along with the model, if this round has its turn."""
        # Multiples of the golden ratio fall evenly on the steps of any period that a script has.
        is_turn = round * _GOLDEN_RATIO % 1 < self._plan.period / _STEPS_BETWEEN_MESSAGES
        if (is_turn or round < _FIRST_ROUNDS) and parameters:
            self._add_sample_counts(mix, round)
            if self._is_measuring():
                self._add_gradient_statistics(mix, parameters, round)

    def _add_sample_counts(self, mix: PendingMix, round: int) -> None:
        weights, gossip = self.weights, self._gossip
        has_rounds = not isinstance(self._plan.rule, AsyncPushSum)
        if weights.mean and round >= weights.first_round and has_rounds:
            number = weights.number_in(round)
            gossip.add_exact(mix, weights.message(round, gossip.group.size), number, "samples")

    def _add_gradient_statistics(self, mix: PendingMix, parameters: Tensors, round: int) -> None:
        group, statistics = self._gossip.group, self._statistics
        statistics.fit(parameters)
        # The messages go through the schedule in their own order, so that a cycle gives the mean.
        number = statistics.number_in(round)
        of_model, matrix = (
            self._gossip.choose_matrix(number),
            self._gossip.matrix_for_extras(number),
        )
        if of_model is None or matrix is None:
            return
        if of_model.topology is not None and matrix.topology is not None:
            nodes = group.view.machine_numbers if matrix.hierarchical else group.view.ranks
            self._schedule = of_model.topology.schedule
            period = len(matrix.topology.over(nodes).schedule)
            self._cycle = min(period, _LONGEST_CYCLE) if period > 2 else _SHORT_CYCLE
        share = share_of_others(matrix, number, group.rank, group.view)
        message = statistics.message(round, share, self._cycle, self.gain)
        self._gossip.add_exact(mix, message, number, "statistics")
        plan, schedule = self._plan, self._schedule
        if self._has_gain and self._normalizes():
            reached = ranks_reached(schedule, len(group.view.ranks), int(self._clock.updates + 0.5))
            self.gain = gain_for(statistics.noise_share, reached)
        if plan.drift_correction and statistics.strength:
            # Outer momentum amplifies the correction up to ten times.
            slowdown = drift.speed_of(plan.codec) * (0.1 if plan.outer_optimizer else 1)
            self.gamma = statistics.strength * drift.stable_gamma(schedule) * slowdown

    def update(
        self, parameters: Tensors, closure: Closure | None, step: Callable[[Closure | None], Any]
    ) -> Any:
        """Call `step`, which runs the inner optimizer with a closure, and return its result."""
        is_sampled = self._statistics.begin_step() and parameters and self._is_measuring()
        gain = self.gain
        if self.weights.share != 1 and not self._plan.rule.averages_gradients:
            gain *= self.weights.gain(self._statistics.noise_share)
        if not (is_sampled or self.gamma or gain != 1):
            return step(closure)
        terms = self._terms(parameters)
        subtracted: drift.Scratch | None = None

        @torch.no_grad()
        def correct_gradients() -> None:
            nonlocal subtracted
            is_corrected = terms is not None and terms.normalizes.any()
            if is_sampled or is_corrected:
                self._inner.unscale_now()
            norms = self._norms(parameters) if is_sampled else None
            if terms is not None and is_corrected:
                subtracted = drift.correct_gradients(terms, self._pool)
            if norms is not None:
                self._statistics.take_sample(parameters, norms)

        @torch.no_grad()
        def restore_gradients() -> None:
            if terms is not None and subtracted is not None:
                drift.restore_gradients(terms, subtracted)

        def evaluate() -> Any:
            nonlocal subtracted
            restore_gradients()
            subtracted = None
            loss = closure and closure()
            correct_gradients()
            return loss

        try:
            if closure is None:
                correct_gradients()
            with longer_steps(self._traits() if gain != 1 else [], gain):
                loss = step(closure and evaluate)
        finally:
            restore_gradients()
        if terms is not None:
            with torch.no_grad():
                drift.correct_parameters(terms, subtracted)
        return loss

    def _norms(self, parameters: Tensors) -> torch.Tensor:
        """Return the gradients' norms, or zeros if no drift correction would need them."""
        if self._plan.drift_correction and self._normalizes():
            return norms_of(parameters)
        return torch.zeros(len(parameters), dtype=torch.float32, device=parameters[0].device)

    def skip_update(self, parameters: Tensors) -> None:
        """Apply the drift correction in a step in which the inner optimizer does not run."""
        if terms := self._terms(parameters):
            drift.correct_parameters(terms, None)

    def learn_from(self, parameters: Tensors, changes: Tensors) -> None:
        """Let the drift correction learn from a mix's changes, which are left as they are."""
        if terms := self._terms(parameters, for_learning=True):
            by_id = dict(zip(map(id, parameters), changes, strict=True))
            drift.learn(terms, [by_id[id(x)] for x in terms.corrected.parameters], self._pace())

    def learn_while_finishing(self, parameters: Tensors, mix: PendingMix) -> None:
        """Finish a mix of the parameters, and learn from their changes.

        Where that can be done part by part, it needs no copy of the model, and it is over as soon
        as the last bytes have arrived. The link would otherwise stand idle for that time.
        """
        if not (terms := self._terms(parameters, for_learning=True)):
            return mix.finish()
        learning = partial(drift.learning, terms, self._pace(), self._pool)
        if mix.has_parts() and terms.corrected.are_contiguous:
            return mix.finish(learning)
        with learning():
            return mix.finish()

    def _pace(self) -> drift.Pace:
        plan, highest_gain = self._plan, gain_for(1, len(self._gossip.group.view.ranks))
        reach = (plan.period + plan.extra_steps) * (highest_gain if self._has_gain else 1)
        return drift.Pace(self.gamma, self._clock.updates, reach)

    def _terms(self, parameters: Tensors, for_learning: bool = False) -> drift.Terms | None:
        """Return the terms of the parameters that have a drift correction, if any has."""
        if not self.gamma or (for_learning and self._clock.steps < self._learns_from_step):
            return None
        if (factor := self._updates / self._clock.updates) != 1 and self._corrections:
            torch._foreach_mul_(list(self._corrections.values()), factor)
        self._updates, traits = self._clock.updates, self._traits()
        self._statistics.fit(everything := self._inner.parameters())
        settings = []
        for index, (group, normalizes, *_) in enumerate(traits):
            rate = self._rate(index, group, reads_anew=not for_learning)
            top = self._top_rates[index] = max(self._top_rates.get(index, 0.0), rate)
            # As the rate falls to zero, or warms up from there, the changes no longer come from it.
            rate = max(rate, top / 10) if for_learning else rate
            settings.append((rate, normalizes, -1 if group.get("maximize") else 1))
        layout = self._layout(parameters, everything, [each.group for each in traits])
        if layout.corrected is None:
            return None
        rates, flags, signs = np.array(settings, float)[layout.groups].T
        sizes = np.where(flags, self._statistics.sizes[layout.places], 1.0)
        return drift.Terms(layout.corrected, rates, sizes, flags != 0, signs, self.gain)

    def _layout(self, parameters: Tensors, everything: Tensors, groups: list[Any]) -> _Layout:
        """Find the parameters' corrections, or make them. Frozen and complex ones have none."""
        lengths = [(id(each), len(each["params"])) for each in self._inner.optimizer.param_groups]
        key, members = tuple(map(id, parameters)), list(map(id, everything))
        # A tuple for each parameter would set off the garbage collector.
        columns = [list(map(read, parameters)) for read in _FACTS]
        facts = lengths, list(map(id, groups)), members, columns
        if (layout := self._layouts.get(key)) is None or layout.facts != facts:
            chosen = [x for x in parameters if x.requires_grad and not x.is_complex()]
            found = self._inner.positions_and_groups(chosen)
            kept = buffers_in(self._corrections, [at for at, _ in found], chosen, _wide_zeros)
            place_of = {each: place for place, each in enumerate(members)}
            index_of = {id(group): index for index, group in enumerate(groups)}
            places = np.array([place_of[id(x)] for x in chosen], np.int64)
            indices = np.array([index_of[id(group)] for _, group in found], np.int64)
            if layout is not None or len(self._layouts) > self._plan.fragments:
                self._layouts.clear()  # The others may have lost their corrections.
            corrected = drift.Corrected(chosen, kept) if chosen else None
            layout = self._layouts[key] = _Layout(facts, everything, corrected, places, indices)
        return layout

    def _rate(self, index: int, group: dict[str, Any], reads_anew: bool) -> float:
        """Return a group's learning rate. One on a GPU is read a step late, to avoid waiting."""
        rate = group.get("lr")
        if isinstance(rate, torch.Tensor) and rate.is_cuda:
            last = self._rates_on_gpu.get(index) or Readback(rate)
            self._rates_on_gpu[index] = Readback(rate) if reads_anew else last
            rate = last.get()
        if index not in self._top_rates and isinstance(group.get("initial_lr"), float):
            self._top_rates[index] = group["initial_lr"]
        return 1.0 if rate is None else float(rate)

    def forget_position(self, position: int) -> None:
        self._corrections.pop(position, None)
        self._layouts.clear()

    def restart(self) -> None:
        """Drop the corrections, which sum to zero only among the same ranks."""
        self._corrections.clear()
        self._layouts.clear()
        self._statistics.restart()
        self.weights.restart()
        # The changes of the exchanges that are under way do not sum to zero among the new ranks.
        self._learns_from_step = self._clock.steps + self._plan.lag + 1

    def set_off(self, is_off: bool) -> None:
        """Set `is_off`, and say so if this plan would use either of the two."""
        self.is_off = is_off
        is_wanted = self._has_gain or self._plan.drift_correction
        if is_off and is_wanted and self._gossip.group.rank == 0:
            logger.warning(
                "this run was saved without the gain and the drift correction, and goes on without "
                "them. To use them, load only the model, and go back to DDP's learning rate."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the part that is valid among any ranks, and the part that is this rank's own."""
        weights = self.weights
        counts = {"counts": weights.shared_state(), "own counts": weights.own_state()}
        counts = counts if weights.mean else {}
        if self.is_off:
            return counts
        shared = {"gain": self.gain, "gamma": self.gamma, "top rates": self._top_rates}
        shared["learns from step"] = self._learns_from_step
        own = {"drift": self._corrections, **self._statistics.own_state()}
        if self._plan.extra_steps:
            own["updates"] = self._updates
        shared |= self._statistics.shared_state()
        return counts | {"corrections": shared, "own corrections": own}

    def load_state_dict(self, state: dict[str, Any], is_own: bool) -> None:
        """Load these parts from the wrapper's state. Another rank's own part is left out."""
        shared, own = state.get("corrections", {}), state.get("own corrections") if is_own else None
        self.set_off(bool(state.get("steps")) and not shared)
        self.weights.load(state.get("counts", {}), state.get("own counts") if is_own else None)
        ranks = len(self._gossip.group.view.ranks)  # The state may be from more of them.
        self.gain = min(shared.get("gain", 1.0), gain_for(1, ranks)) if self._has_gain else 1.0
        self.gamma = shared.get("gamma", 0.0) if self._plan.drift_correction and ranks > 1 else 0.0
        self._learns_from_step = shared.get("learns from step", 0)
        self._top_rates = dict(shared.get("top rates", {}))
        self._corrections = copy.deepcopy(own["drift"]) if own and self.gamma else {}
        self._layouts.clear()
        self._updates = (own or {}).get("updates", self._clock.updates)
        self._statistics = GradientStatistics()
        if shared:
            self._statistics.load(shared, own)


def _wide_zeros(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
