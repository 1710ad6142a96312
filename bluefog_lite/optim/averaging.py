"""The functions that look at a model across all ranks: its mean, and the spread around it."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch

from bluefog_lite.api.parameters import in_buckets
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.backends.operand import Operand
from bluefog_lite.engine.reentry import guarded, guarded_block
from bluefog_lite.group.group import Group
from bluefog_lite.optim import compressed_average
from bluefog_lite.optim.synchronizer import synchronizers
from bluefog_lite.optim.watch.hooks import LastingStateDicts
from bluefog_lite.replica.agreement import mean_of
from bluefog_lite.replica.sharding import Replica, group_between, reshard, sharded_replica
from bluefog_lite.replica.tensors import (
    Models,
    buffer_slots,
    fingerprint,
    modules_of,
    shared_tensors,
    without_equal_constants,
)
from bluefog_lite.runtime.state import current, resolve


@guarded_block
def averaged(
    model: Models, *, group: Group | None = None, restore_frozen: bool = True, exact: bool = False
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
        exact: Whether to send all bits even if the model's optimizer compresses. Otherwise large
            tensors then travel in 4 or 8 bits, as differences from the optimizer's common
            reference, or else from the last mean, which the host keeps in 16 bits. All ranks still
            get the same values, whose error is at most about a tenth of the ranks' distance from
            the mean.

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
    training = [each for each in synchronizers() if not each.gossiping_ids().isdisjoint(shared)]
    for synchronizer in () if runtime.averaged_blocks else training:
        synchronizer.repair_values(must_succeed=False)
    push_sums = [each for each in training if each.weighted_parameters()]
    differing = without_equal_constants(tensors, group)
    for synchronizer in () if runtime.averaged_blocks else training:
        synchronizer.take_gifts()  # Ranks that are leaving have gone by now.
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
        compressed_average.average(differing, group, [] if exact or push_sums else training)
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
    """Return a copy of the model's state dict that holds the exact mean over all ranks.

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
    with averaged(model, group=group, exact=True):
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


def _is_whole_buffer(tensor: torch.Tensor) -> bool:
    is_part = isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "shard_count")
    return tensor.is_floating_point() and not is_part


def _average_within(replica: Replica, buffers: dict[str, torch.Tensor]) -> None:
    """Average the buffers, of which each rank of a sharded replica has a copy of its own."""
    size, own = len(replica.ranks), fingerprint(buffers)
    if replica.sum(replica.sum(own) != size * own):
        for buffer in buffers.values():
            buffer.copy_(replica.sum_(buffer.double()) / size)


def _group_for(modules: list[torch.nn.Module], group: Group | None) -> Group:
    return group_between(sharded_replica(modules)) if group is None else resolve(group)
