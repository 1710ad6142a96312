"""Finds the NaN and infinity that show that training has diverged.

Infinity is a fault only in what is trained, since a buffer such as a mask may rightly hold it. NaN
is a fault anywhere. A model may still hold either by design, as in a placeholder, so only NaN in
what is trained is *fatal*. A save accepts the other faults if its predecessor had them too.
"""

from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any

import torch

from bluefog_lite.api.parameters import WRAPPER_KEY
from bluefog_lite.checkpoint.names import bare
from bluefog_lite.replica.values import is_finite, tensors_in

_STATISTICS = ("running_mean", "running_var")

Faults = dict[str, bool]  # Whether the fault in each named tensor is fatal.


def faults_in(state: dict[str, Any], trained: Container[str]) -> Faults:
    """Return the faults in a rank's state. `trained` has the bare names of trained parameters."""
    faults: Faults = {}
    for name, tensor, is_trained in _tensors_of(state, trained):
        if is_finite(tensor):
            continue
        if not is_finite(tensor, allows_infinity=True):
            faults[name] = faults.get(name) or is_trained
        elif is_trained:
            faults.setdefault(name, False)
    return faults


def diverged(modules: Iterable[torch.nn.Module], optimizers: Iterable[Any] = ()) -> list[str]:
    """Return the names of the fatal faults in live modules and optimizers."""
    models = [dict([*each.named_parameters(), *each.named_buffers()]) for each in modules]
    trained = {bare(name) for model in models for name, x in model.items() if x.requires_grad}
    states = [{"state": list(each.state.values())} for each in optimizers]
    faults = faults_in({"models": models, "optimizers": states}, trained)
    return [name for name, is_fatal in faults.items() if is_fatal]


def _tensors_of(
    state: dict[str, Any], trained: Container[str]
) -> Iterator[tuple[str, torch.Tensor, bool]]:
    for model in state.get("models", ()):
        for name, value in model.items():
            is_trained = bare(name) in trained or name.endswith(_STATISTICS)
            yield from ((bare(name), each, is_trained) for each in tensors_in(value))
    for optimizer in state.get("optimizers", ()):
        # A link's reference repairs itself, and a single number may be a bound or a best loss.
        own = optimizer.get(WRAPPER_KEY, {})
        pipeline = [value for key, value in own.get("pipeline", {}).items() if key != "codec"]
        for each in tensors_in([optimizer.get("state"), own.get("rule"), pipeline]):
            yield "the optimizer's state", each, each.ndim > 0


def listing(names: Collection[str]) -> str:
    """Return the first few names, for a message."""
    first, others = sorted(names)[:3], len(names) - 3
    return ", ".join(first) + (f" and {others} more" if others > 0 else "")
