"""The functions that look at a model across all ranks: its mean, and the spread around it."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bluefog_lite.api.parameters import allreduce_parameters, in_buckets
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.backends.operand import Operand
from bluefog_lite.engine.reentry import guarded, guarded_block
from bluefog_lite.group.group import Group
from bluefog_lite.optim.agreement import mean_of
from bluefog_lite.runtime.state import current, resolve

Models = torch.nn.Module | Iterable[torch.nn.Module]


def modules_of(model: Models) -> list[torch.nn.Module]:
    """Check a `model` argument, and return it as a list of modules."""
    modules = list(model) if isinstance(model, list | tuple) else [model]
    for module in modules:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"model must be a module or a list of them, not {type(module).__name__}"
            )
    return modules  # type: ignore[return-value]


def shared_tensors(
    modules: list[torch.nn.Module], extra: Iterable[torch.Tensor] = ()
) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers by name, except for those that an optimizer keeps local."""
    seen = {
        id(parameter)
        for optimizer in list(current().optimizers.values())
        for group in optimizer.param_groups
        if not group.get("gossip", True)
        for parameter in group["params"]
    }
    named: list[tuple[str, torch.Tensor]] = []
    for index, module in enumerate(modules):
        prefix = f"model {index}" if len(modules) > 1 else ""
        named += [*module.named_parameters(prefix), *module.named_buffers(prefix)]
    named += [(f"the optimizer's parameter {index}", each) for index, each in enumerate(extra)]
    tensors = {}
    for name, tensor in named:
        if id(tensor) not in seen and _can_be_overwritten(tensor):
            seen.add(id(tensor))
            tensors[name] = tensor
    return tensors


def _can_be_overwritten(tensor: torch.Tensor) -> bool:
    """Return False for a sparse or an expanded buffer, which the model treats as a constant."""
    if tensor.layout is not torch.strided:
        return False
    return all(
        step or length <= 1 for step, length in zip(tensor.stride(), tensor.shape, strict=True)
    )


@guarded_block
def averaged(model: Models, *, group: Group | None = None) -> Iterator[None]:
    """Replace the model's values with their mean over all ranks inside a `with` block.

    All ranks must enter the block, but one rank alone may evaluate or export the model inside it.
    Afterwards each rank has exactly its own values again, which takes memory for one more copy of
    the model.

    Both parameters and buffers are averaged, except for the parameter groups that an existing
    optimizer keeps local. Under asynchronous push-sum, the mean includes the values that are still
    in flight.

    A `state_dict()` taken in the block refers to the parameters themselves, so it does not keep the
    mean after the block. Use `averaged_state_dict` for a lasting copy.

    Args:
        model: The module, or a list of modules, to average.
        group: The group to average over, from `new_group`. Only its members make this call. The
            default is all ranks, even if the model's optimizer has a group.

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
    runtime, group = current(), resolve(group)
    modules = modules_of(model)
    tensors = shared_tensors(modules)
    buffers = [(part, dict(part._buffers)) for module in modules for part in module.modules()]
    shared = {id(tensor): tensor for tensor in tensors.values()}
    synchronizers = (optimizer._synchronizer for optimizer in list(runtime.optimizers.values()))
    push_sums = [each for each in synchronizers if any(id(x) in shared for x in each.in_flight())]
    changed = shared | {id(x): x for each in push_sums for x in each.in_flight()}
    own = [tensor.detach().clone() for tensor in changed.values()]
    runtime.averaged_blocks.append(group)
    try:
        for push_sum in push_sums:  # Under push-sum, each rank counts by its weight.
            for parameters, weight in push_sum.settle(consume=False):
                mean = mean_of(group, weight)
                for parameter in parameters:
                    if id(parameter) in shared:
                        parameter.detach().mul_(weight / mean)
        allreduce_parameters(tensors, group=group)
        yield
    finally:
        runtime.averaged_blocks.remove(group)
        for part, bound in buffers:  # A forward pass may have put other tensors in their place.
            part._buffers.update(bound)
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
    group, tensors = resolve(group), shared_tensors(modules_of(model)).values()
    parameters = [each.detach() for each in tensors if isinstance(each, torch.nn.Parameter)]
    total = 0.0
    for bucket in in_buckets([p for p in parameters if p.is_floating_point() or p.is_complex()]):
        wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in bucket]
        for own, mean in zip(wide, allreduce(wide, group=group), strict=True):
            total += float(torch.linalg.vector_norm(mean.sub_(own))) ** 2
    return math.sqrt(mean_of(group, total))
