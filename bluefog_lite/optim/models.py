"""The functions that look at a model across all ranks: its mean, and the spread around it."""

import copy
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from bluefog_lite.api.parameters import allreduce_parameters, in_buckets
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.backends.operand import Operand
from bluefog_lite.engine.reentry import guarded, guarded_block
from bluefog_lite.group.group import Group
from bluefog_lite.optim.agreement import checksum, gather_rows, mean_of
from bluefog_lite.optim.hooks import LastingStateDicts
from bluefog_lite.optim.replicas import (
    Replica,
    group_between,
    ignored_by_ddp,
    local,
    reshard,
    sharded_replica,
)
from bluefog_lite.runtime.state import current, resolve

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
    seen = ignored_by_ddp(modules) | {
        id(local(parameter))
        for optimizer in list(current().optimizers.values())
        for group in optimizer.param_groups
        if not group.get("gossip", True)
        for parameter in group["params"]
    }
    named: list[tuple[str, torch.Tensor]] = []
    for module, prefix in zip(modules, prefixes_of(modules), strict=True):
        named += module.named_parameters(prefix)
    named += [(name, each.get()) for name, each in buffer_slots(modules, with_caches).items()]
    named += [(f"the optimizer's parameter {index}", each) for index, each in enumerate(extra)]
    tensors = {}
    for name, whole in named:
        tensor = local(whole)
        if id(tensor) not in seen and _can_be_overwritten(tensor):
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
    return set().union(*(each._inner.trained for each in list(current().optimizers.values())))


def without_equal_constants(
    tensors: dict[str, torch.Tensor], group: Group, caches: dict[str, torch.Tensor] | None = None
) -> dict[str, torch.Tensor]:
    """Leave out the frozen parameters, and likewise the buffers, if all ranks have the same.

    Checksums decide that, since a frozen parameter can still differ, as in a moving average. The
    `caches` are added if their values differ, but their shapes do not.
    """
    caches = caches or {}
    trained = trained_ids()
    constants = {
        name: x for name, x in tensors.items() if not (x.requires_grad or id(x) in trained)
    }
    frozen: dict[str, torch.Tensor]
    frozen = {name: x for name, x in constants.items() if isinstance(x, torch.nn.Parameter)}
    buffers = {name: x for name, x in constants.items() if name not in frozen}
    own = [_fingerprint(frozen), _fingerprint(buffers), _fingerprint(caches), _layout(caches)]
    columns = zip(*gather_rows(group, own).values(), strict=True)
    same_frozen, same_buffers, same_caches, same_shapes = (len(set(x)) == 1 for x in columns)
    equal = {*(frozen if same_frozen else ()), *(buffers if same_buffers else ())}
    differing = {name: x for name, x in tensors.items() if name not in equal}
    return differing | (caches if same_shapes and not same_caches else {})


def _layout(tensors: dict[str, torch.Tensor]) -> int:
    return zlib.crc32(repr([(name, x.shape, x.dtype) for name, x in tensors.items()]).encode())


def _fingerprint(tensors: dict[str, torch.Tensor]) -> int:
    return _layout(tensors) ^ checksum(tensors.values())


def _is_whole_buffer(tensor: torch.Tensor) -> bool:
    is_part = isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "shard_count")
    return tensor.is_floating_point() and not is_part


def _average_within(replica: Replica, buffers: dict[str, torch.Tensor]) -> None:
    """Average the buffers, of which each rank of a sharded replica has a copy of its own."""
    size, own = len(replica.ranks), _fingerprint(buffers)
    if replica.sum(replica.sum(own) != size * own):
        for buffer in buffers.values():
            buffer.copy_(replica.sum_(buffer.double()) / size)


def _group_for(modules: list[torch.nn.Module], group: Group | None) -> Group:
    return group_between(sharded_replica(modules)) if group is None else resolve(group)


def _can_be_overwritten(tensor: torch.Tensor) -> bool:
    """Return False for a sparse or an expanded buffer, which the model treats as a constant."""
    if tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
        return False
    return all(
        step or length <= 1 for step, length in zip(tensor.stride(), tensor.shape, strict=True)
    )


@guarded_block
def averaged(
    model: Models, *, group: Group | None = None, restore_frozen: bool = True
) -> Iterator[None]:
    """Replace the model's values with their mean over all ranks inside a `with` block.

    All ranks must enter the block, but one rank alone may evaluate or export the model inside it.
    Afterwards each rank has exactly its own values again, which takes memory for one more copy of
    the model.

    Both parameters and buffers are averaged, except for the parameter groups that an existing
    optimizer keeps local, non-persistent buffers, and what the model tells DistributedDataParallel
    to ignore. Under the push rules, each rank counts by its weight, and values in flight are
    included. Frozen parameters do not travel if they are the same on all ranks. A `state_dict()`
    that is taken in the block keeps the mean.

    Args:
        model: The module, or a list of modules, to average.
        group: The group to average over, from `new_group`. Only its members make this call. The
            default is all ranks, even if the model's optimizer has a group. For a sharded model, it
            is the ranks that hold the same shard.
        restore_frozen: Whether to undo the block's own edits of frozen parameters too. False saves
            the copy of those that are the same on all ranks, such as the weights under LoRA.

    Yields:
        Nothing. The model is changed in place.

    Example:
        >>> def main():
        ...     model = torch.nn.ParameterList([torch.tensor(float(bf.rank()))])
        ...     with bf.averaged(model):
        ...         inside = model[0].item()
        ...     return inside, model[0].item()
        >>> bf.simulate(main, 2)
        [(0.5, 0.0), (0.5, 1.0)]
    """
    runtime, modules = current(), modules_of(model)
    group, tensors = _group_for(modules, group), shared_tensors(modules)
    buffers = [(slot, slot.get()) for slot in buffer_slots(modules).values()]
    shared = {id(tensor): tensor for tensor in tensors.values()}
    synchronizers = [
        each._synchronizer
        for each in list(runtime.optimizers.values())
        if not each._inner.trained.isdisjoint(shared)
    ]
    for synchronizer in () if runtime.averaged_blocks else synchronizers:
        synchronizer.repair_values(must_succeed=False)
    push_sums = [each for each in synchronizers if each.weighted_parameters()]
    differing = without_equal_constants(tensors, group)
    if runtime.training_loop and not runtime.averaged_blocks:  # Leaving ranks are gone by now.
        runtime.training_loop.take_gifts()
    changed = {
        id(x): x
        for name, x in tensors.items()
        if restore_frozen or name in differing or not isinstance(x, torch.nn.Parameter)
    }
    changed |= {id(x): x for each in push_sums for x in each.weighted_parameters()}
    own = [tensor.detach().clone() for tensor in changed.values()]
    runtime.averaged_blocks.append(group)
    state_dicts = LastingStateDicts(modules, set(changed))
    try:
        for push_sum in push_sums:  # Under push-sum, each rank counts by its weight.
            for parameters, weight in push_sum.settle(consume=False):
                mean = mean_of(group, weight)
                for parameter in parameters:
                    if id(parameter) in shared:
                        parameter.detach().mul_(weight / mean)
        allreduce_parameters(differing, group=group)
        if replica := sharded_replica(modules):
            _average_within(replica, {n: x for n, x in tensors.items() if _is_whole_buffer(x)})
        yield
    finally:
        runtime.averaged_blocks.remove(group)
        reshard(modules)
        state_dicts.detach_from_the_model()
        for slot, buffer in buffers:
            slot.module._buffers[slot.key] = buffer
        Operand(runtime.engine, list(changed.values())).overwrite_with(own)


@guarded
def averaged_state_dict(model: torch.nn.Module, *, group: Group | None = None) -> dict[str, Any]:
    """Return a copy of the model's state dict that holds the mean over all ranks.

    All ranks must call this function. The model keeps its own values, and later steps do not change
    the copy.

    Args:
        model: The module to average, as in `averaged`. A list of modules is not accepted.
        group: The group to average over, as in `averaged`.

    Returns:
        A state dict that can be saved, or loaded into a plain model.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     torch.nn.init.constant_(model.weight, bf.rank())
        ...     return bf.averaged_state_dict(model)["weight"].item(), model.weight.item()
        >>> bf.simulate(main, 2)
        [(0.5, 0.0), (0.5, 1.0)]
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a module, not {type(model).__name__}")
    with averaged(model, group=group):
        return copy.deepcopy(model.state_dict())


@guarded
def consensus_distance(model: Models, *, group: Group | None = None) -> float:
    """Measure how far the ranks' parameters are from their mean.

    All ranks must call this function. The result is the root mean square distance::

        √(Σᵢ ‖xᵢ − m‖² / n)

    Here xᵢ is the vector of all of rank i's parameters, m is the mean of those vectors, and n is
    the number of ranks. Buffers are left out, and so are the parameter groups that an existing
    optimizer keeps local.

    Args:
        model: The module, or a list of modules, to compare across the ranks.
        group: The group whose members are compared, as in `averaged`.

    Returns:
        The distance, which is the same on all ranks.

    Example:
        >>> def main():
        ...     model = torch.nn.ParameterList([torch.tensor(float(bf.rank()))])
        ...     return bf.consensus_distance(model)
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """
    modules = modules_of(model)
    group, replica = _group_for(modules, group), sharded_replica(modules)
    tensors = shared_tensors(modules)
    tensors = {name: each for name, each in tensors.items() if isinstance(each, torch.nn.Parameter)}
    parameters = without_equal_constants(tensors, group).values()
    total = 0.0
    for bucket in in_buckets([p for p in parameters if p.is_floating_point() or p.is_complex()]):
        wide = [each.detach().to(torch.promote_types(each.dtype, torch.float32)) for each in bucket]
        for x, own, mean in zip(bucket, wide, allreduce(wide, group=group), strict=True):
            squares = float(torch.linalg.vector_norm(mean.sub_(own))) ** 2
            total += squares * getattr(x, "shard_count", 1)
    if replica is not None:  # The mean over a replica counts each value once.
        total = replica.sum(total) / len(replica.ranks)
    return math.sqrt(mean_of(group, total))
