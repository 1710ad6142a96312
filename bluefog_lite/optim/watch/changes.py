"""Notices what the script does to the parameters between steps, and tells the pipeline.

Three things are known for certain: torch's hook reports a load, our own global operations report
the tensors that they make equal, and a look at the optimizer shows new or resized parameters.
Only for other edits, and only if something remembers older values, a detector has to guess.
"""

import bisect
import math

import torch

from bluefog_lite.group.group import Group
from bluefog_lite.optim.clock import Clock
from bluefog_lite.optim.pipeline import Pipeline
from bluefog_lite.optim.plan import Plan
from bluefog_lite.optim.watch.coverage import Coverage
from bluefog_lite.optim.watch.new_parameters import NewParameters
from bluefog_lite.optim.watch.replacements import ReplacementDetector
from bluefog_lite.replica.inner import InnerOptimizer
from bluefog_lite.replica.sharding import local


class OutsideChanges:
    """Watches the parameters of one optimizer."""

    _round_of_last_load: int | None = None

    def __init__(
        self, group: Group, plan: Plan, clock: Clock, inner: InnerOptimizer, pipeline: Pipeline
    ) -> None:
        self._plan, self._clock, self._inner, self._pipeline = plan, clock, inner, pipeline
        replaced = pipeline.gossip.replaced
        self.detector = ReplacementDetector(inner, replaced, plan.remembers_parameters)
        self.new_parameters = NewParameters(group, inner)
        self.coverage = Coverage(group, inner)
        self._made_equal: dict[int, torch.Tensor] = {}
        self._old_values: list[torch.Tensor] = []

    def broadcast_model(self, later_too: bool) -> None:
        self.new_parameters.broadcast_model(later_too)
        self._forget_made_equal()  # The copies have followed already.

    def on_load(self, module: torch.nn.Module) -> None:
        """Take note that `load_state_dict` has written to a module's own parameters."""
        self.coverage.forget()
        self.detector.note_load(map(local, module.parameters(recurse=False)))
        round, last = self._clock.rounds, self._round_of_last_load
        if self._pipeline.early and not self._pipeline.is_in_step and last != round:
            self._round_of_last_load = round
            # Meta-learning restores its weights within every pass, and must still mix.
            if last != round - 1 or self._pipeline.gossip.has_sent_nonfinite:
                self._pipeline.drop_early_change()

    def before_making_equal(self, tensors: list[torch.Tensor]) -> None:
        """Record which parameters lie within tensors that a global operation will overwrite."""
        spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors)
        for x in self._inner.parameters():
            index = bisect.bisect(spans, (start := x.data_ptr(), math.inf)) - 1
            if index >= 0 and start + x.nbytes <= spans[index][1] and id(x) not in self._made_equal:
                self._made_equal[id(x)] = x
                has_anchors = self._plan.outer_optimizer is not None and self._clock.steps
                if has_anchors or self._inner.copies.names:
                    self._old_values.append(x.detach().clone())

    def report_made_equal(self) -> None:
        if self._made_equal:
            parameters, old_values = list(self._made_equal.values()), self._old_values
            self._forget_made_equal()
            fit = all(x.shape == old.shape for x, old in zip(parameters, old_values, strict=False))
            old_values = old_values if fit else []
            self._inner.copies.move_from(list(zip(parameters, old_values, strict=False)))
            self._pipeline.keep_equal(parameters, old_values)

    def report(self) -> bool:
        """Before a pass or a step, report all that is certain. Return whether anything is new."""
        self.report_made_equal()
        new = self.new_parameters.take()
        if new:  # They have just been made equal, but no exchange knows of them.
            self._forget_made_equal()
        for position, old_shape in new.items():
            if old_shape is not None:
                self._pipeline.forget_position(position, old_shape)
        return bool(new)

    def _forget_made_equal(self) -> None:
        self._made_equal, self._old_values = {}, []
