"""Keeps the optimizer wrapper's own state through `torch.distributed.checkpoint` (DCP).

That package keeps only "state" and "param_groups" of an optimizer's state dict, and loads only the
entries that a new optimizer already has. So the wrapper's state travels as one entry, a string of
bytes in the first parameter group. The package also calls `step()` at a learning rate of zero to
create the inner optimizer's state, and that call must not count as a round. The package offers no
hook for either case, so the wrapper inspects the call stack.
"""

import codecs
import inspect
import io
import warnings
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from bluefog_lite.api.parameters import WRAPPER_KEY


def is_initializing_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether DCP is stepping only to create the state.

    A learning rate on a GPU is taken to be nonzero, because reading it would wait for the GPU.
    """
    rate = optimizer.param_groups[0].get("lr", 0)
    is_on_a_gpu = isinstance(rate, torch.Tensor) and not rate.is_cpu
    return not (is_on_a_gpu or rate) and bool(_frames_of_dcp())


def combine_state(inner: dict[str, Any], own: dict[str, Any], is_shared: bool) -> dict[str, Any]:
    """Return the inner optimizer's state dict with the wrapper's state added.

    `is_shared` says that all ranks have the same model and state.
    """
    if not _frames_of_dcp():
        return {**inner, WRAPPER_KEY: own}
    if "weights" in own and own["steps"]:  # Before the first step, the state may serve for a load.
        raise ValueError(
            "torch.distributed.checkpoint would lose the values that asynchronous push-sum has in "
            "flight. Use bf.save_checkpoint."
        )
    torch.save(own, stream := io.BytesIO())
    entry = stream.getvalue() if is_shared else _OwnEntry.of(own, stream.getvalue())
    first, *others = inner["param_groups"]
    if getattr(_argument_of_dcp("options"), "flatten_optimizer_state_dict", False):
        # Flattening repeats a group's entries for each parameter, so one gets a group of its own.
        others.insert(0, first | {"params": first["params"][1:]})
        first = first | {"params": first["params"][:1]}
    return {**inner, "param_groups": [{**first, WRAPPER_KEY: entry}, *others]}


def split_state(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Undo `combine_state`. The wrapper's part of a plain optimizer's state dict is empty."""
    inner = dict(state)
    own = inner.pop(WRAPPER_KEY, {})
    if groups := inner.get("param_groups"):
        inner["param_groups"] = [first := dict(groups[0]), *groups[1:]]
        # DCP takes from a flattened state only the options that the live group has.
        flattened = _argument_of_dcp("optim_state_dict") or {}
        key = f"param_groups.{next(iter(first['params']), None)}.{WRAPPER_KEY}"
        if entry := first.pop(WRAPPER_KEY, None) or flattened.get(key):
            own = torch.load(io.BytesIO(entry), map_location="cpu", weights_only=True)
    if not own and _frames_of_dcp():
        warnings.warn(
            "this state has only the inner optimizer's part, so gossip starts again from round 0. "
            "Save it from the distributed optimizer.",
            stacklevel=3,
        )
    return inner, own


class _OwnEntry(bytes):
    """The wrapper's entry in a state dict, which makes DCP refuse to save a patchwork.

    DCP takes values under the same key to be equal on all ranks, and saves each from whichever rank
    has least to write. It finds them by comparing the ranks' indices, and this entry's index raises
    an error when it meets that of another owner. The files hold only plain bytes and indices.
    """

    owner: int

    @classmethod
    def of(cls, own: dict[str, Any], data: bytes) -> "_OwnEntry":
        entry = cls(data)
        # The ranks of one replica have the same place in their groups, and may share a key.
        may_share = "group" in own and not own["rule"]
        entry.owner = own["group"].index(own["rank"]) if may_share else own["rank"]
        return entry

    def __create_write_items__(self, key: str, value: Any) -> list[Any]:
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(_index_of(key, self.owner), WriteItemType.BYTE_IO)]

    def __deepcopy__(self, memo: Any) -> "_OwnEntry":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return codecs.encode, (self.decode("latin1"), "latin1")  # `weights_only` accepts this.


def _index_of(key: str, owner: int) -> Any:
    from torch.distributed.checkpoint.metadata import MetadataIndex  # This import takes a second.

    class Index(MetadataIndex):
        __hash__ = MetadataIndex.__hash__

        def __eq__(self, other: Any) -> bool:
            if other.fqn == key and getattr(other, "owner", owner) != owner:
                raise ValueError(
                    f"several ranks save {key}, but their models and optimizers differ, so the "
                    "checkpoint would be a patchwork. Use bf.save_checkpoint, or save each rank's "
                    'state under a key of its own, such as f"rank{bf.rank()}".'
                )
            return bool(other.fqn == key)

        def __reduce__(self) -> Any:
            is_planning = any(each.f_code.co_name == "reduce_scatter" for each in _frames_of_dcp())
            return (_index_of, (key, owner)) if is_planning else (MetadataIndex, (key,))

    index = Index(key)
    vars(index)["owner"] = owner  # The class is frozen.
    return index


def _frames_of_dcp() -> list[FrameType]:
    """Return the calls of DCP that are on the stack, the innermost first."""
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    package = "torch.distributed.checkpoint"
    return [each for each in frames if str(each.f_globals.get("__name__")).startswith(package)]


def _argument_of_dcp(name: str) -> Any:
    """Return an argument of the innermost public function of DCP that is on the stack."""
    public = (each for each in _frames_of_dcp() if each.f_code.co_name.startswith(("get_", "set_")))
    return next((each.f_locals.get(name) for each in public), None)
