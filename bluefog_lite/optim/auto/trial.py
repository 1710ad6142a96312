"""Runs the trial of `compression="auto"`, and then puts the chosen plan in the trial's place.

The *trial* is the first few steps, which are timed. It uses compressed gradient means if it may.
The replicas then stay identical, so that any rung can start from them without sending a model.
"""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from bluefog_lite.backends.buckets import cuda_device_of
from bluefog_lite.group.group import Group
from bluefog_lite.optim.auto.ladder import Measurements, Rung, Traffic, choose, seconds_of_waiting
from bluefog_lite.optim.auto.measuring import (
    NANOSECONDS,
    StepTimer,
    time_links,
    time_low_rank,
    trips_of_a_message,
)
from bluefog_lite.optim.auto.settings import Options, Settings, message_bytes, traffic_of
from bluefog_lite.optim.auto.succession import successor_of
from bluefog_lite.optim.gossip.low_rank import LowRank
from bluefog_lite.optim.matrices import MatrixChooser
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.replica.agreement import checksum, gather_rows
from bluefog_lite.replica.inner import Closure

logger = logging.getLogger(__name__)

_TRIAL_STEPS = 3  # The fastest of them counts, since the first one warms up.
# A simulated step takes no time. Beside that, the least wait would outweigh any extra steps.
_SHORTEST_STEP = 1e-4


class AutomaticChoice:
    """Replaces an optimizer's synchronizer when another rung is chosen or loaded.

    Args:
        everyone: The ranks that choose together. Of a sharded model, they are those of all shards.
        follow: The optimizer's method that takes each new synchronizer. It is held weakly.

    Attributes:
        options: Those of the rung in use.
        _timer: The timer of the trial, or None once the choice is made.
        _ranks: The number of live ranks with which the choice was made.
        _start: The parameters before a trial with gossip, which the ranks usually have in common.
        _join: The synchronizer's `join` block, while the script is in one.
    """

    def __init__(
        self,
        settings: Settings,
        synchronizer: Synchronizer,
        everyone: Group,
        follow: Callable[[Synchronizer, MatrixChooser], None],
    ) -> None:
        self.synchronizer, self.options = synchronizer, settings.trial
        self._follow = weakref.WeakMethod(follow)
        self._settings, self._everyone, self._ranks = settings, everyone, everyone.size
        self._name = f'of compression="auto" for {synchronizer.name}'
        self._timer: StepTimer | None = None
        self._start: list[torch.Tensor] = []
        self._join: Iterator[None] | None = None
        self._begin_trial()

    @property
    def is_made(self) -> bool:
        return self._timer is None

    def facts(self) -> list[str]:
        """Return the settings that must be the same on all ranks, beside the trial's."""
        return [f'compression="auto" beside the options {sorted(self._settings.stated)}']

    def before_step(self, closure: Closure | None) -> Closure | None:
        if self._timer is None:
            return closure
        if not (self._timer.samples or self.synchronizer.has_equal_replicas):
            self._start = [each.detach().clone() for each in self.synchronizer.parameters()]
        return self._timer.before_step(closure)

    def after_step(self) -> None:
        if self._timer is not None:
            self._timer.after_step()
            if len(self._timer.samples) >= _TRIAL_STEPS:
                is_in_join = self._leave_join()
                self._end_trial(is_training=True)
                if is_in_join:
                    self._enter_join()

    def after_admission(self, live: Sequence[int]) -> None:
        """Time again if the job has grown while its replicas are identical, or is still timing."""
        has_grown = len(set(live).intersection(self._everyone.ranks)) > self._ranks
        if self._timer is not None or (has_grown and self.synchronizer.has_equal_replicas):
            self._begin_trial()

    def _begin_trial(self) -> None:
        if len(self._settings.allowed) > 1:
            self._timer = StepTimer(self.synchronizer)

    def _end_trial(self, is_training: bool) -> bool:
        """Choose a rung with all ranks, unless none is still training. Return whether any is."""
        assert self._timer is not None
        everyone, samples = self._everyone, self._timer.samples
        parameters = self.synchronizer.parameters()
        step, backward, passes = min(samples, default=(0.0, 0.0, 1))
        times = [len(samples), round(step * NANOSECONDS), round(backward * NANOSECONDS), passes]
        sizes = [sum(x.nbytes for x in parameters)]
        sizes += [message_bytes(plan, parameters) for _, (plan, _) in self._settings.allowed]
        group = self.synchronizer.group
        sums = gather_rows(group, [checksum(parameters)], self._name).values()
        own = [*times, is_training, min(sums) < max(sums), *sizes]
        rows = gather_rows(everyone, own, self._name)
        is_any_training, do_replicas_differ, nbytes, *messages = map(
            max, zip(*(row[4:] for row in rows.values()), strict=True)
        )
        if not is_any_training:
            return False
        _, step, backward, passes = max(row[:4] for row in rows.values())
        links = float("inf"), 0.0
        if len(sums) > 1 or everyone is not group:
            gpu = cuda_device_of(parameters)
            gpu = gpu if self.synchronizer.runtime.gpus.first_obstacle is None else None
            links = time_links(everyone, list(rows), nbytes, gpu)
        ranks = max(len(rows) * group.size // everyone.size, 1)
        seconds = max(step / NANOSECONDS, _SHORTEST_STEP)
        computing = seconds, backward / NANOSECONDS, passes
        measured = Measurements(ranks, *computing, *links, trips_of_a_message())
        options = self._choose(measured, messages, bool(do_replicas_differ))
        self._use(options, are_equal=not do_replicas_differ)
        self._timer, self._ranks, self._start = None, len(rows), []
        return True

    def _choose(
        self, measured: Measurements, messages: list[int], do_replicas_differ: bool
    ) -> Options:
        settings, everyone = self._settings, self._everyone
        machines = min(len(everyone.full_view.machines), measured.ranks)
        pairs = list(zip(settings.allowed, messages, strict=True))
        if do_replicas_differ:  # Gradient means would never bring them together.
            pairs = [each for each in pairs if not each[0][0].averages_gradients] or pairs
        codecs = [plan.codec for (_, (plan, _)), _ in pairs]
        candidates = [
            (rung, traffic_of(setup, message, measured.ranks, machines))
            for (rung, setup), message in pairs
        ]
        # Only the products of low rank take enough time to matter, so they are timed if they lead.
        untimed = {at: each for at, each in enumerate(codecs) if isinstance(each, LowRank)}
        while (index := choose(candidates, measured)) in untimed:
            work = time_low_rank(everyone, untimed.pop(index), self.synchronizer.parameters())
            candidates[index] = candidates[index][0], candidates[index][1]._replace(work=work)
        if everyone.rank == everyone.view.ranks[0]:
            _log(settings, candidates, index, measured)
        return candidates[index][0].options

    def _use(self, options: Options, are_equal: bool = False) -> bool:
        """Change to a rung, and return False if the user's options rule it out."""
        if options != self.options:
            if (setup := self._settings.setup_of(options)) is None:
                return False
            common = self.synchronizer.parameters() if are_equal else self._start
            plan, chooser = setup
            self.synchronizer = successor_of(self.synchronizer, plan, chooser.matrix, common)
            self.options = options
            if (follow := self._follow()) is not None:
                follow(self.synchronizer, chooser)
        return True

    # The ranks leave their `join` blocks to end a trial, since a block follows one synchronizer.

    def join(self) -> Iterator[None]:
        self._enter_join()
        try:
            yield
            while self._leave_join() and not self.is_made and self._end_trial(is_training=False):
                self._enter_join()
        finally:
            if (block := self._join) is not None:
                self._join = None
                block.close()  # type: ignore[attr-defined]

    def _enter_join(self) -> None:
        next(block := self.synchronizer.join())
        self._join = block

    def _leave_join(self) -> bool:
        block, self._join = self._join, None
        if block is not None:
            next(block, None)
        return block is not None

    # Checkpoints and newcomers

    def state_dict(self) -> dict[str, Any]:
        state = {"options": self.options, "is_made": self.is_made}
        # A job that has lost ranks may resume with all of them, or with as many as are left.
        sizes = [self._everyone.size, len(self._everyone.view.ranks)]
        return state | {"sizes": sizes, "ranks": self._ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a choice. If there is none that suits this job, time the next steps."""
        self._start = []
        is_valid = self._everyone.size in state.get("sizes", ())
        old = self.synchronizer
        if is_valid and self._use(state["options"]) and state["is_made"]:
            self._timer, self._ranks = None, state["ranks"]
        elif self.is_made or self.synchronizer is not old:
            if not is_valid:
                self._use(self._settings.trial)
            self._begin_trial()


def _log(
    settings: Settings, candidates: list[tuple[Rung, Traffic]], index: int, measured: Measurements
) -> None:
    """Say what was chosen, with the estimates down to the rung after it."""
    chosen = settings.describe(candidates[index][0].options)
    if settings.stated:
        chosen += f", beside your {' and '.join(settings.stated)}"
    if measured.ranks == 1:
        return logger.warning('compression="auto" has chosen %s, until more ranks join.', chosen)
    lines = [
        f'compression="auto" has chosen {chosen}.',
        f"A step computes for {1000 * measured.step:.0f} ms. Each of {measured.ranks} ranks sends "
        f"{measured.bandwidth / 1e6:,.2f} MB/s, "
        f"with a latency of {1000 * measured.latency:.1f} ms. These are the estimates:",
        "  Wait per step  Extra steps  Setting",
    ]
    for rung, traffic in candidates[: index + 2]:
        wait = seconds_of_waiting(rung, traffic, measured)
        extra = rung.extra_steps_on(measured.ranks)
        lines.append(f"{1000 * wait:12,.0f} ms {extra:12.0%}  {settings.describe(rung.options)}")
    logger.warning("%s", "\n".join(lines))
