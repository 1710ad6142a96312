"""Notices when the script replaces parameters between steps, as by loading other weights.

A rule that remembers older parameters would take such a jump for the result of training. Writes
through `.data` leave no trace in torch, so the detector compares a sample of each parameter's
values with the same sample at the end of the last step.

Scripts also edit parameters as a part of training, for example by clipping them after each step.
An edit therefore counts as a replacement only in these two cases:

- It is more than twice as large as the change that the last step made to that parameter.
- It changes most of the values, and the script did not edit that parameter after the step before.
"""

from collections.abc import Sequence
from typing import Any

import torch

from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.optim.models import can_be_overwritten

_SAMPLE_SIZE = 128


class ReplacementDetector:
    def __init__(self) -> None:
        self.replaced: set[int] = set()  # ids of parameters; whoever acts on one removes it
        self._memory: dict[str, torch.Tensor] = {}
        self._views: list[torch.Tensor] = []
        self._layout: list[tuple[int, int]] = []

    def before_step(self, parameters: Sequence[torch.Tensor]) -> None:
        """Look for replacements, and take the sample that shows how far the step moves."""
        sample = self._sample(parameters)
        self._memory["was_edited"] = self._compare(parameters, sample)
        self._memory["before"] = sample

    def after_step(self, parameters: Sequence[torch.Tensor]) -> None:
        self._memory["after"] = self._sample(parameters)

    def check(self, parameters: Sequence[torch.Tensor]) -> None:
        """Look for replacements outside a step."""
        self._compare(parameters, self._sample(parameters))

    def state_dict(self, parameters: Sequence[torch.Tensor]) -> dict[str, Any]:
        return {**self._memory, "replaced": [id(each) in self.replaced for each in parameters]}

    def load_state_dict(self, state: dict[str, Any], parameters: Sequence[torch.Tensor]) -> None:
        self._memory = {key: value for key, value in state.items() if key != "replaced"}
        flagged = zip(parameters, state.get("replaced", ()), strict=False)
        self.replaced.clear()
        self.replaced.update(id(parameter) for parameter, is_replaced in flagged if is_replaced)

    def _compare(self, parameters: Sequence[torch.Tensor], sample: torch.Tensor) -> torch.Tensor:
        """Add to `replaced`, and return for each parameter whether it has been edited at all."""
        edited = torch.ones(len(parameters), dtype=torch.bool, device="cpu")
        if not self._memory.keys() >= {"before", "after"}:
            return edited
        # Parameter groups are only ever added at the end.
        length = min(len(sample), len(self._memory["before"]), len(self._memory["after"]))
        before, after = (self._memory[key][:length].cpu() for key in ("before", "after"))
        now = sample[:length]
        if now.dtype == after.dtype and now.equal(after):
            return ~edited
        lengths = torch.tensor(list(map(len, self._views)), device="cpu")
        owners = torch.repeat_interleave(lengths)[:length]

        def by_parameter(values: torch.Tensor, reduce: str) -> torch.Tensor:
            result = torch.zeros(len(parameters), dtype=torch.float64, device="cpu")
            return result.scatter_reduce_(0, owners, values.double(), reduce, include_self=False)

        has_changed = (now != after) & ~(now.isnan() & after.isnan())
        share = by_parameter(has_changed, "mean")
        edit = by_parameter((now - after).abs().where(has_changed, 0), "amax")
        is_small = edit <= 2 * by_parameter((after - before).abs(), "amax")
        was_edited = self._memory["was_edited"][: len(edited)].cpu()
        edited[: len(was_edited)] = was_edited
        is_replaced = (share > 0) & (~is_small | ((share > 0.5) & ~edited))
        self.replaced.update(id(parameters[index]) for index in is_replaced.nonzero().flatten())
        return share > 0

    def _sample(self, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        layout = [(each.data_ptr(), each.nbytes) for each in parameters if not each.is_sparse]
        if layout != self._layout:
            self._layout, self._views = layout, list(map(_evenly_spaced, parameters))
        views = self._views or [torch.empty(0, device="cpu")]
        return torch.cat([view.to(views[0].device) for view in views]).cpu()


def _evenly_spaced(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.dtype not in KERNEL_TYPES or not can_be_overwritten(parameter):
        return torch.empty(0, device=parameter.device)  # it cannot be mixed either
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    stride = parameter.numel() // _SAMPLE_SIZE | 1
    return parameter.detach().as_strided([-(-parameter.numel() // stride)], [stride])
