"""Makes a model's parameters, or an optimizer's state, the same on all ranks."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from bluefog_lite.engine.frames import shorten
from bluefog_lite.engine.fusion import type_name
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import PeerLostError
from bluefog_lite.ops.allreduce import allreduce, allreduce_
from bluefog_lite.ops.broadcast import broadcast, broadcast_
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.peers import checked_rank
from bluefog_lite.runtime.barrier import meet
from bluefog_lite.runtime.context import Call, current

Parameters = Mapping[str, Any] | Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

WRAPPER_KEY = "bluefog"  # in an optimizer's state dict
_EACH_RANKS_OWN = ("rule", "weights", "samples", "rank")
_BUCKET_BYTES = 64 << 20  # bounds the memory that a large model needs


@guarded
def broadcast_parameters(params: Parameters, root_rank: int) -> None:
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
    with Call() as call:
        root = checked_rank("root_rank", root_rank, call.context.size)
        tensors = _agreed(call, f"broadcast_parameters from rank {root}", params)
    for bucket in in_buckets(tensors):
        broadcast_(bucket, root)


@guarded
def allreduce_parameters(params: Parameters) -> None:
    """Overwrite a model's parameters with their mean over all ranks.

    All ranks must call this function. It blocks until this rank has the mean. The mean of an
    integer tensor is rounded down.

    Args:
        params: A state dict, an iterable of tensors, or an iterable of (name, tensor) pairs. The
            tensors are changed in place. Entries of a state dict that are not tensors are skipped.

    Raises:
        TypeError: `params` has none of these forms, for example because it is a module.
        MismatchError: The ranks disagree on the names, shapes or dtypes of the tensors. In that
            case, no tensor is changed.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     bf.allreduce_parameters(model.state_dict())
        ...     return model.weight.item()
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """
    with Call() as call:
        size, tensors = call.context.size, _agreed(call, "allreduce_parameters", params)
    floats = [t for t in tensors if t.is_floating_point() or t.is_complex()]
    integers = [t for t in tensors if not (t.is_floating_point() or t.is_complex())]
    for bucket in in_buckets(floats):
        allreduce_(bucket)
    for bucket in in_buckets(integers):
        # Quotients and remainders apart, so that no sum overflows.
        parts = [torch.stack([t.long() // size, t.long() % size]) for t in bucket]
        sums, terms = allreduce(parts, False), len(call.context.members.ranks)
        for tensor, (whole, rest) in zip(bucket, sums, strict=True):
            tensor.copy_(whole // terms * size + (whole % terms * size + rest) // terms)


def from_a_live_rank(choose: Callable[[], int], take: Callable[[int], None]) -> None:
    """Calls `take(root)`, and again with another root if that one is lost meanwhile."""
    while True:
        root = choose()
        try:
            return take(root)
        except PeerLostError:
            if root in current().members.ranks:
                raise


@guarded
def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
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
    with Call() as call:
        root = checked_rank("root_rank", root_rank, call.context.size)
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
        is_root, state = call.context.rank == root, optimizer.state_dict()
        groups = [group["params"] for group in optimizer.param_groups]
        tensors: list[torch.Tensor] = []
        text, own = b"", {}
        if wrappers := state.get(WRAPPER_KEY):  # a rule's state holds only beside the others'
            own = {key: wrappers.pop(key) for key in _EACH_RANKS_OWN if key in wrappers}
        if is_root:
            state["param_groups"] = list(map(_plain_options, state["param_groups"]))
            state["defaults"] = _plain_options(optimizer.defaults)
            text = json.dumps(_encode(state, tensors)).encode()
            Operand(call.context.engine, tensors, in_place=True)  # fails now, or not at all
        shapes = shorten(str([[list(each.shape) for each in group] for group in groups]))
        meet(call, f"broadcast_optimizer_state from rank {root} for the parameters {shapes}")
    length = int(broadcast(torch.tensor(len(text), device="cpu"), root))
    encoded = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
    broadcast_(encoded, root)
    theirs = None if is_root else _decode(json.loads(encoded.numpy().tobytes()), tensors)
    for bucket in in_buckets(tensors):
        broadcast_(bucket, root)
    if theirs is not None:
        for group, mine in zip(theirs["param_groups"], state["param_groups"], strict=True):
            group.update({key: value for key, value in mine.items() if key not in group})
        theirs.get(WRAPPER_KEY, {}).update(own)
        optimizer.defaults.update(theirs.pop("defaults"))
        optimizer.load_state_dict(theirs)


def _agreed(call: Call, function: str, params: Any) -> list[torch.Tensor]:
    """The tensors, once all ranks are known to have the same, so that none is half overwritten."""
    if isinstance(params, Mapping):  # a module's extra state need not be a tensor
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
    tensors = Operand(call.context.engine, [tensor for _, tensor in named], in_place=True).tensors
    text = ", ".join(f"{name!r}: {type_name(t.dtype)}{list(t.shape)}" for name, t in named)
    meet(call, f"{function} of {shorten(text)}")
    return tensors


def in_buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket, nbytes = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        nbytes += tensor.nbytes
        if nbytes >= _BUCKET_BYTES:
            yield bucket
            bucket, nbytes = [], 0
    if bucket:
        yield bucket


def _plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if _is_data(value)}


def _is_data(value: Any) -> bool:
    try:
        _encode(value, [])
    except TypeError:
        return False
    return True


def _encode(value: Any, tensors: list[torch.Tensor]) -> Any:
    """As JSON in which each list is [kind, content], with the tensors set aside."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        tensors.append(value.cpu())  # as the other ranks' will be
        return ["tensor", [type_name(value.dtype), list(value.shape)]]
    if isinstance(value, torch.dtype):
        return ["dtype", type_name(value)]
    if isinstance(value, Mapping):
        return ["dict", [_encode(item, tensors) for item in value.items()]]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_encode(item, tensors) for item in value]]
    raise TypeError(
        f"the optimizer's state holds a {type(value).__name__}; only tensors, numbers, strings "
        "and containers of them can be broadcast"
    )


def _decode(value: Any, tensors: list[torch.Tensor]) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "tensor":
        tensors.append(torch.empty(content[1], dtype=getattr(torch, content[0]), device="cpu"))
        return tensors[-1]
    if kind == "dtype":
        return getattr(torch, content)
    containers: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}
    return containers[kind]([_decode(item, tensors) for item in content])
