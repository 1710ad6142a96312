"""Copies and inspects tensors of any class, such as the 8-bit moments of torchao's optimizers.

A subclass may implement only the few operations that its optimizer needs, and not even `clone`.
"""

import copy
import io
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bluefog_lite.compute.finite import stored_values
from bluefog_lite.replica.sharding import is_sharded


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether a tensor keeps its values in other tensors, as a quantized one does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):  # torch's walk is slow, and this is called for each tensor.
        return [tree]
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def copy_to_host(tree: Any) -> Any:
    """Return a deep copy whose tensors are in host memory."""
    return copy.deepcopy(tree, {id(each): _copy(each) for each in tensors_in(tree)})


def unmapped(tree: Any) -> Any:
    """Return a copy of what was read from a file, so that the file need not stay in memory."""
    # A deep copy of a tensor is ten times slower, and only parameters need one.
    tensors = (x for x in tensors_in(tree) if not (is_plain(x) and (x.requires_grad or vars(x))))
    plain = (x for x in tensors if type(x) is not torch.nn.Parameter)
    return copy.deepcopy(tree, {id(x): x if is_sharded(x) else _copy(x) for x in plain})


def _copy(tensor: torch.Tensor) -> Any:
    if is_plain(tensor) or is_sharded(tensor):
        return tensor.detach().to("cpu", copy=True)
    torch.save(tensor, stream := io.BytesIO())
    stream.seek(0)
    return torch.load(stream, map_location="cpu", weights_only=False)  # These bytes are our own.


def decoded(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values that a tensor stands for, as a plain tensor."""
    if is_plain(tensor):
        return tensor.detach()
    with torch.no_grad():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def is_finite(tree: Any, allows_infinity: bool = False) -> bool:
    """Return whether no tensor holds NaN or infinity. This waits for the GPU, if any is on one."""
    # A sum is much faster than isfinite(), but finite values can overflow it.
    sums = [(values, values.sum()) for values in _floats_in(tree)]
    suspects = (values for values, total in sums if not math.isfinite(total))
    if allows_infinity:
        return not any(each.isnan().any() for each in suspects)
    return all(each.isfinite().all() for each in suspects)


def _floats_in(tree: Any) -> Iterator[torch.Tensor]:
    """Yield the dense, real floating-point tensors that hold this rank's part of the values."""
    for tensor in tensors_in(tree):
        if hasattr(tensor, "__tensor_flatten__"):
            yield from _floats_in([getattr(tensor, x) for x in tensor.__tensor_flatten__()[0]])
        elif is_wrapper(tensor):
            yield from _floats_in(vars(tensor))
        elif torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue
        elif tensor.is_complex():
            yield torch.view_as_real(stored_values(tensor).resolve_conj())
        elif tensor.is_floating_point():
            values = stored_values(tensor)
            yield values.float() if values.element_size() == 1 else values  # float8 has no sum.
