"""Notices when the script replaces parameters between steps, as by loading other weights.

A rule that remembers older parameters would take such a jump for the result of training. Writes
through `.data` leave no trace in torch, so the detector compares a sample of each parameter's
values with the same sample at the end of the last step.

A parameter that `load_state_dict` has changed is always replaced. Other edits may be a part of
training, such as clipping or added noise, so they count only if they are both large and unusual.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

_SAMPLE_SIZE = 128
# An edit is large if it moves most values by this share of their size, or this many times as far
# as the last step moved any of them.
_LARGE_SHARE, _LARGE_STEPS = 0.1, 2
# It is unusual if it is this many times the size of recent edits, which fade with each step.
_UNUSUAL, _FADING = 5, 0.8

Watched = Sequence[torch.Tensor | None]  # the optimizer's parameters; None if one does not gossip


class ReplacementDetector:
    def __init__(self) -> None:
        self._replaced: set[int] = set()  # ids of parameters, like the next two
        self._loaded: set[int] = set()
        self._loaded_when_saved: set[int] = set()
        self._memory: dict[str, Any] = {}
        self._views: list[torch.Tensor] = []
        self._lengths: list[int] = []  # of each parameter's sample
        self._addresses: list[int | None] | None = None
        self._is_on_one_device = True

    def note_load(self, parameters: Iterable[torch.Tensor]) -> None:
        self._loaded.update(map(id, parameters))

    def which_replaced(self, tensors: Sequence[torch.Tensor], forget: bool = True) -> list[bool]:
        """Return for each tensor whether it has been replaced since a caller last acted on that."""
        if not self._replaced:
            return [False] * len(tensors)
        flags = [id(each) in self._replaced for each in tensors]
        if forget:
            self._replaced.difference_update(map(id, tensors))
        return flags

    def check(self, parameters: Watched) -> None:
        """Look for replacements outside a step."""
        self._compare(parameters, self._sample(parameters))

    def before_step(self, parameters: Watched) -> None:
        sample = self._sample(parameters)
        recent_edits = self._compare(parameters, sample) * _FADING
        self._memory = {
            "before": sample,
            "after": sample,
            "lengths": self._lengths,
            "edits": recent_edits,
        }
        self._loaded.clear()

    def after_step(self, parameters: Watched) -> None:
        sample = self._sample(parameters)
        is_comparable = self._memory.get("lengths") == self._lengths
        self._memory = {**self._memory, "after": sample} if is_comparable else {}

    def state_dict(self, parameters: Watched) -> dict[str, Any]:
        flags = {"replaced": self._replaced, "loaded": self._loaded}
        places = {key: [id(each) in ids for each in parameters] for key, ids in flags.items()}
        memory = self._memory and {**self._memory, "saved": self._sample(parameters)}
        return {"memory": memory, **places}

    def load_state_dict(self, state: dict[str, Any], parameters: Watched) -> None:
        def flagged(key: str) -> set[int]:
            pairs = zip(parameters, state.get(key, ()), strict=False)
            return {id(parameter) for parameter, flag in pairs if flag}

        self._memory, self._replaced = state.get("memory", {}), flagged("replaced")
        self._loaded_when_saved = flagged("loaded")
        self._loaded |= self._loaded_when_saved

    def _compare(self, parameters: Watched, now: torch.Tensor) -> torch.Tensor:
        """Record the replaced parameters, and return the size of each one's recent edits."""
        recent = torch.zeros(len(parameters), dtype=torch.float64, device="cpu")
        if not self._memory:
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
        limits = torch.minimum(_LARGE_SHARE * after.abs(), _LARGE_STEPS * last_step).nan_to_num(0)
        size, is_large = by_parameter(edits, "amax"), by_parameter(edits > limits, "mean") > 0.5
        # To load the weights that were saved together with this state is only to resume.
        has_resumed = _are_same(now, self._memory.get("saved"))
        loaded = self._loaded_when_saved if has_resumed else self._loaded
        is_loaded = torch.tensor([id(each) in loaded for each in parameters], device="cpu")
        is_replaced = (is_loaded & (size > 0)) | (is_large & (size > _UNUSUAL * recent))
        self._replaced.update(id(parameters[index]) for index in is_replaced.nonzero().flatten())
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

    def _sample(self, parameters: Watched) -> torch.Tensor:
        addresses = [None if each is None else each.data_ptr() for each in parameters]
        if addresses != self._addresses:  # a view keeps its memory, so no address comes back
            views = list(map(_evenly_spaced, parameters))
            self._addresses, self._lengths = addresses, list(map(len, views))
            self._views = [view for view in views if len(view)] or [_evenly_spaced(None)]
            self._is_on_one_device = len({view.device for view in self._views}) == 1
        views = self._views if self._is_on_one_device else [view.cpu() for view in self._views]
        return torch.cat(views).cpu()


def _are_same(sample: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and sample.dtype == other.dtype and sample.equal(other.cpu())


def _evenly_spaced(parameter: torch.Tensor | None) -> torch.Tensor:
    if parameter is None:
        return torch.empty(0, device="cpu")
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    stride = parameter.numel() // _SAMPLE_SIZE | 1
    return parameter.detach().as_strided([-(-parameter.numel() // stride)], [stride])
