"""Copies and inspects tensors of any class, such as the 8-bit moments of torchao's optimizers.

A subclass may implement only the few operations that its optimizer needs, and not even `clone`.
"""

import copy
import io
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bluefog_lite.replica.sharding import is_sharded


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def copy_to_host(tree: Any) -> Any:
    """Return a deep copy whose tensors are in host memory."""
    return copy.deepcopy(tree, {id(each): _copy(each) for each in tensors_in(tree)})


def unmapped(tree: Any) -> Any:
    """Return a copy of what was read from a file, so that the file need not stay in memory."""
    special = (each for each in tensors_in(tree) if not is_plain(each))
    return copy.deepcopy(tree, {id(x): x if is_sharded(x) else _copy(x) for x in special})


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


def floats_in(tensor: Any) -> Iterator[torch.Tensor]:
    """Yield the dense, real floating-point tensors that hold this rank's part of the values."""
    if hasattr(tensor, "__tensor_flatten__"):
        for part in tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]):
            yield from floats_in(part)
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        for part in tensors_in(vars(tensor)):
            yield from floats_in(part)
    elif torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    elif tensor.layout is not torch.strided:
        yield from floats_in(tensor.coalesce().values() if tensor.is_sparse else tensor.values())
    elif tensor.is_complex():
        yield torch.view_as_real(tensor.detach().resolve_conj())
    elif tensor.is_floating_point():  # torch cannot sum 8-bit floats.
        yield tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
