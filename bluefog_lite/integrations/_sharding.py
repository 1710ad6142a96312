"""Shards a stack's model within each replica, unknown to the stack.

The stack's own files hold whole tensors, so that any trainer can load them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

import bluefog_lite as bf
from bluefog_lite.arguments import whole_number
from bluefog_lite.replica.sharding import is_sharded, reshard


def has_shards(modules: Iterable[torch.nn.Module]) -> bool:
    reshard(modules := list(modules))
    return any(is_sharded(each) for module in modules for each in module.parameters())


def checked_size(replica_size: int) -> int:
    return whole_number("replica_size", replica_size, 1)


def shard(model: Any, replica_size: int, device: torch.device, methods: Sequence[str]) -> None:
    """Shard a model and each of its blocks. `methods` are its entry points beside `forward`."""
    if replica_size == 1 or has_shards([model]):
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    if not dist.is_initialized() or dist.get_world_size() < bf.size():
        raise ValueError("replica_size needs a job of several ranks that do not come and go")
    if bf.size() % replica_size:
        raise ValueError(f"the job's {bf.size()} ranks cannot form replicas of {replica_size}")
    shape, names = (bf.size() // replica_size, replica_size), ("replicate", "shard")
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)["shard"]
    for each in [*_blocks_of(model), model]:
        fully_shard(each, mesh=mesh)
    for name in filter(partial(hasattr, model), methods):
        register_fsdp_forward_method(model, name)
    model.register_load_state_dict_pre_hook(_shard_loaded_weights)


def _blocks_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the layers in the outermost lists. A list within a layer may hold idle experts."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and next(child.children(), None) is not None:
            is_container = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
            yield from _blocks_of(child) if is_container else [child]
        else:
            yield from _blocks_of(child)


def whole(state: Any) -> Any:
    """Return a state with whole tensors in place of shards. All ranks must call this."""
    gathered: dict[object, torch.Tensor] = {}  # Tied weights must stay one tensor.

    def gather(value: Any) -> Any:
        if not is_sharded(value):
            return value
        full, shard = value.full_tensor().cpu(), value.to_local()
        return gathered.setdefault((shard.data_ptr() or id(value), value.shape), full)

    return tree_map(gather, state) if any(map(is_sharded, tree_leaves(state))) else state


@contextlib.contextmanager
def whole_optimizer_states(optimizers: Iterable[Any]) -> Iterator[None]:
    """Let one rank take such states within the block, which all ranks must enter."""
    with contextlib.ExitStack() as hooks:
        for each in optimizers:
            if any(is_sharded(x) for group in each.param_groups for x in group["params"]):
                replace = partial(lambda state, *_: state, whole(each.state_dict()))
                hooks.enter_context(each.register_state_dict_post_hook(replace, prepend=True))
        yield


def accept_whole_states(optimizer: Any) -> None:
    if any(is_sharded(x) for group in optimizer.param_groups for x in group["params"]):
        optimizer.register_load_state_dict_pre_hook(_shard_loaded_state)


def _shard_of(value: Any, parameter: Any) -> Any:
    """Return this rank's part of a whole tensor that has the shape of a sharded parameter."""
    from torch.distributed.tensor import distribute_tensor

    is_whole = isinstance(value, torch.Tensor) and not is_sharded(value)
    if not (is_whole and is_sharded(parameter) and value.shape == parameter.shape):
        return value
    layout = parameter.device_mesh, parameter.placements
    return distribute_tensor(value.to(parameter.device), *layout, src_data_rank=None)


def _shard_loaded_weights(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    reshard([model])
    for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if name in state:
            state[name] = _shard_of(state[name], parameter)


def _shard_loaded_state(optimizer: Any, state: dict[str, Any]) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    numbers = [each for group in state["param_groups"] for each in group["params"]]
    state["state"] = {
        number: {key: _shard_of(x, parameter) for key, x in state["state"][number].items()}
        for number, parameter in zip(numbers, parameters, strict=False)
        if number in state["state"]
    }
