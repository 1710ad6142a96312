"""Notices when the script replaces parameters, as by loading a model."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch

from bluefog_lite.compute.gpu import Readback
from bluefog_lite.optim.gossip.replaced import Replaced
from bluefog_lite.replica.inner import InnerOptimizer

_SAMPLE_SIZE = 128
# An edit is large if it moves most values by this fraction of their size, or this many times as far
# as the last step moved any of them.
_LARGE_FRACTION, _LARGE_STEPS = 0.1, 2
# An edit is unusual if it is this many times the size of recent edits, which fade with each step.
_UNUSUAL, _FADING = 5, 0.8


class ReplacementDetector:
    """Notices when the script replaces parameters between steps.

    A rule that remembers older parameters would take such a jump for the result of training. Writes
    through `.data` leave no trace in torch, so the detector compares a sample of each parameter's
    values with the same sample at the end of the last step.

    A parameter that `load_state_dict` has changed always counts as replaced. Other edits, such as
    clipping or added noise, may be a part of training, so they count only if they are both large
    and unusual.

    A step must not wait for a GPU to finish the backward pass. So there the sample is taken when
    the pass begins, and only writes through `.data` between that pass and the step go unnoticed.

    Attributes:
        _loaded: The ids of the parameters that were loaded since the last step began.
        _loaded_when_saved: The value that `_loaded` had when the loaded state was saved.
        _memory: The samples from "before" and "after" the last step, the "lengths" of their parts,
            and the size of each parameter's recent "edits".
        _lengths: The length of each parameter's part of a sample, or 0 if it does not gossip.
    """

    def __init__(self, inner: InnerOptimizer, replaced: Replaced, is_needed: bool) -> None:
        self._inner, self._replaced, self._is_needed = inner, replaced, is_needed
        self._loaded: set[int] = set()
        self._loaded_when_saved: set[int] = set()
        self._memory: dict[str, Any] = {}
        self._views: list[torch.Tensor] = []
        self._lengths: list[int] = []
        self._addresses: list[int | None] | None = None
        self._is_on_one_device = True
        self._after: Readback | None = None  # The sample that `_memory["after"]` still lacks.
        self._ahead: Readback | None = None
        self._versions: list[tuple[int, int]] = []  # Those at the latest of these two samples.

    def note_load(self, parameters: Iterable[torch.Tensor]) -> None:
        """Record that `load_state_dict` has written to these parameters."""
        self._loaded.update(map(id, parameters))

    def check(self) -> None:
        """Look for replacements outside a step."""
        self._compare(self._sample())

    def before_pass(self) -> None:
        """On a GPU, take the next step's sample now."""
        if self._is_needed and self._is_on_a_gpu():
            if self._memory and self._versions != self._read_versions():
                self.before_step()  # torch has seen an edit, which is worth a wait.
            self._ahead = self._start_sample()

    def before_snapshot(self) -> None:
        """Look for replacements before an exchange that starts ahead of its step."""
        if self._ahead is None:
            self.before_step()

    def before_step(self) -> None:
        """Look for replacements, and remember the values from which the step starts."""
        if not self._is_needed:
            return
        ahead, self._ahead = self._ahead, None
        is_current = ahead is not None and self._versions == self._read_versions()
        sample = ahead.get() if ahead is not None and is_current else self._sample()
        recent_edits = self._compare(sample) * _FADING
        self._memory = {
            "before": sample,
            "after": sample,
            "lengths": self._lengths,
            "edits": recent_edits,
        }
        self._loaded.clear()

    def after_step(self) -> None:
        """Remember the values that the step has produced."""
        if not self._is_needed:
            return
        self._after, self._ahead = self._start_sample(), None
        if self._memory.get("lengths") != self._lengths:
            self._memory = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the detector's state, in which the parameters are known by their positions."""
        self._collect_sample()
        parameters = self._inner.parameters_by_position()
        memory = self._memory and {**self._memory, "saved": self._sample()}
        return {"memory": memory, "loaded": [id(each) in self._loaded for each in parameters]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the result of `state_dict`."""
        pairs = zip(self._inner.parameters_by_position(), state.get("loaded", ()), strict=False)
        self._loaded_when_saved = {id(parameter) for parameter, flag in pairs if flag}
        self._memory, self._after, self._ahead = state.get("memory", {}), None, None
        self._loaded |= self._loaded_when_saved

    def _compare(self, now: torch.Tensor) -> torch.Tensor:
        """Record the replaced parameters, and return the size of each one's recent edits.

        `now` is the current sample, and `owners` gives the parameter of each of its values. An
        *edit* is the change of a value since the last step ended. Loads and infinite edits are left
        out of the returned sizes, so that they do not make later edits look usual.
        """
        self._collect_sample()
        parameters = self._inner.parameters_by_position()
        recent = torch.zeros(len(parameters), dtype=torch.float64, device="cpu")
        if not self._memory or len(self._memory["edits"]) > len(parameters):
            return recent
        recent[: len(self._memory["edits"])] = self._memory["edits"]
        before, after = (self._recall(key, now) for key in ("before", "after"))
        if _are_same(now, after):
            return recent
        owners = torch.repeat_interleave(torch.tensor(self._lengths, device="cpu"))

        def by_parameter(values: torch.Tensor, reduce: str) -> torch.Tensor:
            result = torch.zeros_like(recent)
            return result.scatter_reduce_(0, owners, values.double(), reduce, include_self=False)

        is_same = (now == after) | (now.isnan() & after.isnan())
        edits = (now - after).abs().nan_to_num(torch.inf).masked_fill(is_same, 0)
        last_step = by_parameter((after - before).abs(), "amax")[owners]
        limits = (_LARGE_FRACTION * after.abs()).minimum(_LARGE_STEPS * last_step).nan_to_num(0)
        size, is_large = by_parameter(edits, "amax"), by_parameter(edits > limits, "mean") > 0.5
        # Loading the weights that were saved together with this state only resumes the run.
        has_resumed = _are_same(now, self._memory.get("saved"))
        loaded = self._loaded_when_saved if has_resumed else self._loaded
        is_loaded = torch.tensor([id(each) in loaded for each in parameters], device="cpu")
        is_replaced = (is_loaded & (size > 0)) | (is_large & (size > _UNUSUAL * recent))
        self._replaced.add(x for x in compress(parameters, is_replaced.tolist()) if x is not None)
        return torch.maximum(recent, size.masked_fill(is_loaded | size.isinf(), 0))

    def _recall(self, key: str, now: torch.Tensor) -> torch.Tensor:
        """Return an earlier sample. Parameters that were not watched then appear unchanged."""
        sample: torch.Tensor = self._memory[key].cpu()
        lengths = self._lengths
        if self._memory["lengths"] == lengths:
            return sample
        parts = list(torch.split(now, lengths))
        for index, old in enumerate(torch.split(sample, self._memory["lengths"])):
            if len(old) == lengths[index]:
                parts[index] = old
        return torch.cat(parts)

    def _collect_sample(self) -> None:
        after, self._after = self._after, None
        if after is not None and self._memory:
            self._memory = {**self._memory, "after": after.get()}

    def _is_on_a_gpu(self) -> bool:
        return bool(self._views) and self._is_on_one_device and self._views[0].is_cuda

    def _read_versions(self) -> list[tuple[int, int]]:
        """Return what changes with every edit that torch knows of."""
        return [(each.data_ptr(), each._version) for each in self._inner.parameters()]

    def _start_sample(self) -> Readback:
        sample = Readback(self._sample_on_device())
        self._versions = self._read_versions() if self._is_on_a_gpu() else []
        return sample

    def _sample(self) -> torch.Tensor:
        return self._sample_on_device().cpu()

    def _sample_on_device(self) -> torch.Tensor:
        """Return a few values of every parameter that gossips, as one tensor."""
        parameters = self._inner.parameters_by_position()
        addresses = [None if each is None else each.data_ptr() for each in parameters]
        # The views keep their memory allocated, so a new tensor cannot reuse an old address.
        if addresses != self._addresses:
            views = list(map(_evenly_spaced, parameters))
            self._addresses, self._lengths = addresses, list(map(len, views))
            self._views = [view for view in views if len(view)] or [_evenly_spaced(None)]
            self._is_on_one_device = len({view.device for view in self._views}) == 1
        views = self._views if self._is_on_one_device else [view.cpu() for view in self._views]
        return torch.cat(views)


def _are_same(sample: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and sample.dtype == other.dtype and sample.equal(other.cpu())


def _evenly_spaced(parameter: torch.Tensor | None) -> torch.Tensor:
    """Return a view of about `_SAMPLE_SIZE` values from all over the parameter."""
    if parameter is None:
        return torch.empty(0, device="cpu")
    # An odd stride (`| 1`) does not stay in one column of a matrix whose width is a power of two.
    stride = parameter.numel() // _SAMPLE_SIZE | 1
    return parameter.detach().as_strided([-(-parameter.numel() // stride)], [stride])
