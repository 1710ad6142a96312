"""Lists a model's tensors, and tells those that the ranks share from those that stay local."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from bluefog_lite.group.group import Group
from bluefog_lite.replica.agreement import checksum, digest, gather_rows
from bluefog_lite.replica.sharding import ignored_by_ddp, local, reshard
from bluefog_lite.runtime.state import current

Models = torch.nn.Module | Iterable[torch.nn.Module]


def modules_of(model: Models) -> list[torch.nn.Module]:
    """Check a `model` argument, and return it as a list of modules that hold their shards."""
    modules = list(model) if isinstance(model, list | tuple) else [model]
    for module in modules:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"model must be a module or a list of them, not {type(module).__name__}"
            )
    reshard(modules)  # type: ignore[arg-type]
    return modules  # type: ignore[return-value]


def prefixes_of(modules: list[torch.nn.Module]) -> list[str]:
    """Return what the names of each module's tensors begin with."""
    return [f"model {index}" if len(modules) > 1 else "" for index in range(len(modules))]


def shared_tensors(
    modules: list[torch.nn.Module], extra: Iterable[torch.Tensor] = (), with_caches: bool = False
) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers by name, except for those that stay local.

    A *cache* is a buffer that the state dict leaves out. Its shape may differ between the ranks.
    """
    optimizers = list(current().optimizers.values())
    seen = ignored_by_ddp(modules).union(*(each.local_ids() for each in optimizers))
    named: list[tuple[str, torch.Tensor]] = []
    for module, prefix in zip(modules, prefixes_of(modules), strict=True):
        named += module.named_parameters(prefix)
    named += [(name, each.get()) for name, each in buffer_slots(modules, with_caches).items()]
    named += [(f"the optimizer's parameter {index}", each) for index, each in enumerate(extra)]
    tensors = {}
    for name, whole in named:
        tensor = local(whole)
        if id(tensor) not in seen and can_be_overwritten(tensor):
            seen.add(id(tensor))
            tensors[name] = tensor
    return tensors


class BufferSlot(NamedTuple):
    """The place of a buffer in its module. A forward pass may put another tensor there."""

    module: torch.nn.Module
    key: str

    def get(self) -> Any:
        return getattr(self.module, self.key, None)


def buffer_slots(
    modules: list[torch.nn.Module], with_caches: bool = False
) -> dict[str, BufferSlot]:
    """Return the places of the buffers by name, except for those that stay local."""
    ignored, slots = ignored_by_ddp(modules), {}
    for module, prefix in zip(modules, prefixes_of(modules), strict=True):
        for path, part in module.named_modules(prefix=prefix):
            for key, buffer in part._buffers.items():
                is_wanted = with_caches or key not in part._non_persistent_buffers_set
                if is_wanted and buffer is not None and id(local(buffer)) not in ignored:
                    slots[f"{path}.{key}".lstrip(".")] = BufferSlot(part, key)
    return slots


def name_of(parameter: torch.Tensor, modules: list[torch.nn.Module]) -> str:
    """Return a parameter's name for a message."""
    for module, prefix in zip(modules, prefixes_of(modules), strict=True):
        for name, each in module.named_parameters(prefix):
            if local(each) is parameter:
                return name
    return f"of the shape {list(parameter.shape)}"


def trained_ids() -> set[int]:
    """Return the ids of the parameters that any optimizer gossips, even if they are frozen now."""
    return set().union(*(each.gossiping_ids() for each in list(current().optimizers.values())))


def without_equal(
    tensors: dict[str, torch.Tensor], group: Group, caches: dict[str, torch.Tensor] | None = None
) -> dict[str, torch.Tensor]:
    """Leave out each tensor that has the same bits on all ranks.

    The `caches` are added if their values differ, but their shapes do not.
    """
    caches = caches or {}
    same_shapes, same_caches = _are_alike(
        group, [layout_checksum(tensors), layout_checksum(caches)]
    )
    if not same_shapes:  # The operation that follows names the difference.
        return tensors
    tensors = tensors | (caches if same_caches else {})
    alike = _are_alike(group, [half for x in tensors.values() for half in digest(x)])
    halves = zip(tensors.items(), alike[::2], alike[1::2], strict=True)
    return {name: x for (name, x), first, second in halves if not (first and second)}


def without_equal_constants(
    tensors: dict[str, torch.Tensor], group: Group
) -> dict[str, torch.Tensor]:
    """Leave out the frozen parameters, and likewise the buffers, if all ranks have the same.

    Checksums decide that, since a frozen parameter can still differ, as in a moving average. They
    are quick enough for every evaluation, which the hashes of `without_equal` are not.
    """
    trained = trained_ids()
    constants = {
        name: x for name, x in tensors.items() if not (x.requires_grad or id(x) in trained)
    }
    frozen: dict[str, torch.Tensor]
    frozen = {name: x for name, x in constants.items() if isinstance(x, torch.nn.Parameter)}
    buffers = {name: x for name, x in constants.items() if name not in frozen}
    same_frozen, same_buffers = _are_alike(group, [fingerprint(frozen), fingerprint(buffers)])
    equal = {*(frozen if same_frozen else ()), *(buffers if same_buffers else ())}
    return {name: x for name, x in tensors.items() if name not in equal}


def _are_alike(group: Group, numbers: list[int]) -> list[bool]:
    """Return for each number whether all ranks have the same."""
    return [len(set(x)) == 1 for x in zip(*gather_rows(group, numbers).values(), strict=True)]


def layout_checksum(tensors: dict[str, torch.Tensor]) -> int:
    return zlib.crc32(repr([(name, x.shape, x.dtype) for name, x in tensors.items()]).encode())


def fingerprint(tensors: dict[str, torch.Tensor]) -> int:
    return layout_checksum(tensors) ^ checksum(tensors.values())


def can_be_overwritten(tensor: torch.Tensor) -> bool:
    """Return False for a sparse or an expanded buffer, which the model treats as a constant."""
    if tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
        return False
    return all(
        step or length <= 1 for step, length in zip(tensor.stride(), tensor.shape, strict=True)
    )
