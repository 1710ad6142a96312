"""The functions that make a model's parameters, or an optimizer's state, the same on all ranks.

Each first compares its call with those of the other ranks, so that a mismatch changes nothing. The
tensors then travel in ordinary broadcasts or allreduces.
"""

import contextlib
import io
import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from bluefog_lite.api.broadcasting import broadcast, broadcast_
from bluefog_lite.api.reductions import allreduce, allreduce_
from bluefog_lite.backends.layout import type_name
from bluefog_lite.backends.operand import Operand
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.wire.frames import ALONE, shorten
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.weights import checked_rank
from bluefog_lite.runtime.state import resolve

Parameters = Mapping[str, Any] | Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

WRAPPER_KEY = "bluefog"  # Where a `DistributedOptimizer` keeps its own state in a state dict.
# These parts of that state are not broadcast. "weights" are the weights of push-sum.
_PER_RANK = ("rule", "pipeline", "own corrections", "weights", "samples", "rank", "group")
_BUCKET_BYTES = 64 << 20  # This bounds the extra memory that a large model needs.
ONLY_DATA = (
    "a saved state can hold only tensors, numbers, strings and containers of them. "
    "Save an object's state_dict() in its place."
)


@guarded
def broadcast_parameters(params: Parameters, root_rank: int, *, group: Group | None = None) -> None:
    """Overwrite a model's parameters on every rank with those of the root rank.

    All ranks must call this function. It blocks until this rank has the root's values.

    Args:
        params: A state dict, an iterable of tensors, or an iterable of (name, tensor) pairs. The
            tensors are changed in place. Entries of a state dict that are not tensors are skipped.
        root_rank: The rank that sends its parameters. All ranks must name the same root.

    Raises:
        TypeError: `params` has none of these forms, for example because it is a module.
        MismatchError: The ranks disagree on the root, or on the names, shapes or dtypes of the
            tensors. In that case, no tensor is changed.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     bf.broadcast_parameters(model.state_dict(), root_rank=2)
        ...     return model.weight.item()
        >>> bf.simulate(main, 3)
        [2.0, 2.0, 2.0]
    """
    with Call(group := resolve(group)) as call:
        root = checked_rank("root_rank", root_rank, group.size)
        tensors = _agreed_tensors(call, f"broadcast_parameters from rank {root}", params)
    if call.key.epoch == ALONE:  # A newcomer gets the parameters from its donor.
        return
    for bucket in in_buckets(tensors):
        broadcast_(bucket, root, group=group)


@guarded
def allreduce_parameters(params: Parameters, *, group: Group | None = None) -> None:
    """Overwrite a model's parameters with their mean over all ranks.

    This variant of `broadcast_parameters` has no root. The mean of an integer tensor is rounded
    down.
    """
    with Call(group := resolve(group)) as call:
        size, tensors = group.size, _agreed_tensors(call, "allreduce_parameters", params)
    floats = [t for t in tensors if t.is_floating_point() or t.is_complex()]
    integers = [t for t in tensors if not (t.is_floating_point() or t.is_complex())]
    for bucket in in_buckets(floats):
        allreduce_(bucket, group=group)
    for bucket in in_buckets(integers):
        # The mean is (whole·size + rest) // terms, computed in parts so that nothing overflows.
        # `terms` is less than `size` if ranks are lost.
        parts = [torch.stack([t.long() // size, t.long() % size]) for t in bucket]
        sums, terms = allreduce(parts, average=False, group=group), len(group.view.ranks)
        for tensor, (whole, rest) in zip(bucket, sums, strict=True):
            tensor.copy_(whole // terms * size + (whole % terms * size + rest) // terms)


@guarded
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, *, group: Group | None = None
) -> None:
    """Copy the root rank's optimizer state and hyperparameters to every rank.

    All ranks must call this function. It blocks until this rank has the root's state. It takes no
    optimizer step and does not copy the parameters (see `broadcast_parameters`).

    Each rank keeps its own value of any option that is not plain data, such as a function. Each
    rank also keeps the state of its own `UpdateRule`.

    Args:
        optimizer: The optimizer, which is changed in place. Its parameter groups must hold
            parameters of the same shapes on all ranks.
        root_rank: The rank that sends its state. All ranks must name the same root.

    Raises:
        TypeError: `optimizer` is not an optimizer, or the root's state holds something other than
            tensors, numbers, strings and containers of them.
        MismatchError: The ranks disagree on the root or on the shapes of the parameters.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.5 + bf.rank())
        ...     bf.broadcast_optimizer_state(optimizer, root_rank=0)
        ...     return optimizer.param_groups[0]["lr"]
        >>> bf.simulate(main, 3)
        [0.5, 0.5, 0.5]
    """
    with Call(group := resolve(group)) as call:
        root = checked_rank("root_rank", root_rank, group.size)
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
        state, outline = optimizer.state_dict(), io.BytesIO()
        wrapper = state.get(WRAPPER_KEY, {})
        own = {key: wrapper.pop(key) for key in _PER_RANK if key in wrapper}
        if group.rank == root:
            options = [plain_options(each) for each in state["param_groups"]]
            defaults = plain_options(optimizer.defaults)
            shared = plain_tree(state | {"param_groups": options, "defaults": defaults})
            # The outline is the state without the values of its tensors, which follow in buckets.
            Operand(call.engine, _tensors_in(shared), in_place=True)  # Refuse unsendable ones now.
            torch.save(_with_empty_tensors(shared, "meta"), outline)
        shapes = [[list(p.shape) for p in each["params"]] for each in optimizer.param_groups]
        text = shorten(str(shapes))
        agree(call, f"broadcast_optimizer_state from rank {root} for the parameters {text}")
    if call.key.epoch == ALONE:  # A newcomer gets the state from its donor.
        return
    length = int(broadcast(torch.tensor(outline.tell(), device="cpu"), root, group=group))
    data = bytearray(outline.getvalue().ljust(length))
    broadcast_(torch.frombuffer(data, dtype=torch.uint8), root, group=group)
    if group.rank != root:
        shared = _with_empty_tensors(torch.load(io.BytesIO(data), weights_only=True), "cpu")
    for bucket in in_buckets(_tensors_in(shared)):
        broadcast_(bucket, root, group=group)
    if group.rank != root:
        pairs = zip(state["param_groups"], shared["param_groups"], strict=True)
        shared["param_groups"] = [own_options | root_options for own_options, root_options in pairs]
        shared.get(WRAPPER_KEY, {}).update(own)
        optimizer.defaults.update(shared.pop("defaults"))
        optimizer.load_state_dict(shared)


def in_buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Split a list of tensors into runs of about `_BUCKET_BYTES`."""
    bucket, nbytes = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        nbytes += tensor.nbytes
        if nbytes >= _BUCKET_BYTES:
            yield bucket
            bucket, nbytes = [], 0
    if bucket:
        yield bucket


def _agreed_tensors(call: Call, function: str, params: Any) -> list[torch.Tensor]:
    """Return the tensors, after checking that all ranks have the same names, shapes and dtypes."""
    if isinstance(params, Mapping):  # The extra state of a module need not be a tensor.
        named = sorted(
            ((key, value) for key, value in params.items() if isinstance(value, torch.Tensor)),
            key=lambda item: str(item[0]),
        )
        if params and not named:
            raise TypeError("params holds no tensors: give one state dict, not a dict of them")
    elif isinstance(params, Iterable) and not isinstance(params, torch.Tensor | torch.nn.Module):
        named = [item if isinstance(item, tuple) else ("", item) for item in params]
    else:
        raise TypeError(
            "params must be a state dict, or an iterable of tensors or of (name, tensor), "
            f"not {type(params).__name__}"
        )
    tensors = Operand(call.engine, [tensor for _, tensor in named], in_place=True).tensors
    text = ", ".join(f"{name!r}: {type_name(t.dtype)}{list(t.shape)}" for name, t in named)
    agree(call, f"{function} of {shorten(text)}")
    return tensors


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return list(filter(_is_plain_tensor, tree_leaves(tree)))


def _is_plain_tensor(value: Any) -> bool:
    """A subclass, such as the state of an 8-bit optimizer, travels whole in the outline."""
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def _with_empty_tensors(tree: Any, device: str) -> Any:
    def emptied(x: Any) -> Any:
        return torch.empty(x.shape, dtype=x.dtype, device=device) if _is_plain_tensor(x) else x

    return tree_map(emptied, tree)


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options that are not plain data, such as functions."""
    plain = {}
    for key, value in options.items():
        with contextlib.suppress(TypeError):
            plain[key] = plain_tree(value)
    return plain


def plain_tree(tree: Any) -> Any:
    """Return the same data in the types that `torch.load` accepts from an untrusted source.

    pytree walks plain lists and tuples. Their subclasses and all mappings are converted to those
    first, so that the keys of a mapping are converted too.
    """

    def convert(leaf: Any) -> Any:
        leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
        if isinstance(leaf, torch.Tensor):
            return leaf.cpu()  # The others receive on the CPU, so the root must not use NCCL.
        if leaf is None or isinstance(leaf, torch.dtype):
            return leaf
        if isinstance(leaf, int | float | str):
            return json.loads(json.dumps(leaf))  # This turns an enum into its value.
        if isinstance(leaf, Mapping):
            return dict(plain_tree(list(leaf.items())))
        if isinstance(leaf, list | tuple):
            return plain_tree(list(leaf) if isinstance(leaf, list) else tuple(leaf))
        raise TypeError(
            f"the optimizer's state holds a {type(leaf).__name__}; only tensors, numbers, strings "
            "and containers of them can be broadcast"
        )

    return tree_map(convert, tree, is_leaf=lambda node: type(node) not in (list, tuple))


def loadable(name: str, value: Any) -> Any:
    """Turn an extra value's NumPy numbers into Python's, and check that it could be loaded."""
    value = tree_map(lambda each: each.item() if isinstance(each, np.generic) else each, value)
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(f"{name}= cannot be saved: {ONLY_DATA}") from error
    return value
