"""Keeps the optimizer wrapper's own state through `torch.distributed.checkpoint`.

That package keeps only "state" and "param_groups" of an optimizer's state dict, and loads only the
entries that a new optimizer already has. So the wrapper's state travels as one entry, a string of
bytes in the first parameter group. The package also calls `step()` at a learning rate of zero to
create the inner optimizer's state, and that call must not count as a round. The package offers no
hook for either case, so the wrapper inspects the call stack.
"""

import inspect
import io
import warnings
from traceback import walk_stack
from typing import Any

import torch

from bluefog_lite.api.parameters import WRAPPER_KEY


def is_initializing_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `torch.distributed.checkpoint` is stepping only to create the state.

    A learning rate on a GPU is taken to be nonzero, because reading it would wait for the GPU.
    """
    rate = optimizer.param_groups[0].get("lr", 0)
    is_on_a_gpu = isinstance(rate, torch.Tensor) and not rate.is_cpu
    return not (is_on_a_gpu or rate) and _is_called_by_dcp()


def combine_state(inner: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the inner optimizer's state dict with the wrapper's state added."""
    if not _is_called_by_dcp():
        return {**inner, WRAPPER_KEY: own}
    torch.save(own, stream := io.BytesIO())
    first, *others = inner["param_groups"]
    return {**inner, "param_groups": [{**first, WRAPPER_KEY: stream.getvalue()}, *others]}


def split_state(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Undo `combine_state`. The wrapper's part of a plain optimizer's state dict is empty."""
    inner = dict(state)
    own = inner.pop(WRAPPER_KEY, {})
    groups = inner.get("param_groups")
    if groups and WRAPPER_KEY in groups[0]:
        inner["param_groups"] = [dict(groups[0]), *groups[1:]]
        stream = io.BytesIO(inner["param_groups"][0].pop(WRAPPER_KEY))
        own = torch.load(stream, map_location="cpu", weights_only=True)
    if not own and _is_called_by_dcp():
        warnings.warn(
            "this state has only the inner optimizer's part, so gossip starts again from round 0. "
            "Save it from the distributed optimizer, without flatten_optimizer_state_dict.",
            stacklevel=3,
        )
    return inner, own


def _is_called_by_dcp() -> bool:
    """Return whether `torch.distributed.checkpoint` (DCP) is on the call stack."""
    names = (frame.f_globals.get("__name__") for frame, _ in walk_stack(inspect.currentframe()))
    return any(str(name).startswith("torch.distributed.checkpoint") for name in names)
