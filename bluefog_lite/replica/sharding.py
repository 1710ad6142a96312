"""Models that span several ranks: sharded with FSDP2, or wrapped in DistributedDataParallel (DDP).

torch keeps the ranks of a replica in step. Gossip runs between replicas, among the ranks that have
the same place in theirs.

The parameters of a sharded model are DTensors. The rest of this package never sees them, because
`local` gives it a plain tensor that shares the memory of this rank's shard.
"""

import contextlib
import math
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bluefog_lite.api.groups import InOrder, job_ranks_of, new_group
from bluefog_lite.group.group import Group
from bluefog_lite.replica.agreement import gather_rows
from bluefog_lite.runtime.state import current

_SHARD = "_bluefog_shard"  # An attribute, since `Module.to` refuses a DTensor with weak references.


def is_sharded(tensor: object) -> bool:
    """Return whether this is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor, always as the same object, or any other tensor."""
    if not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    values = tensor._local_tensor
    shard: Any = getattr(tensor, _SHARD, None)
    if shard is None:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        shard = torch.nn.Parameter(values.detach(), False) if is_parameter else values.detach()
        shard.shard_count = math.prod(tensor.device_mesh.size(dim) for dim in _sharded_dims(tensor))
        setattr(tensor, _SHARD, shard)
    elif shard.data_ptr() != values.data_ptr():  # FSDP may move a shard to add padding.
        shard.data = values.detach()
    shard.requires_grad = tensor.requires_grad
    return shard  # type: ignore[no-any-return]


def from_shard(shard: torch.Tensor, like: Any) -> Any:
    """Return the DTensor that has this shard, and the layout of `like`."""
    layout = {"shape": like.shape, "stride": like.stride(), "placements": like.placements}
    return like.from_local(shard, like.device_mesh, **layout)


def _sharded_dims(tensor: Any) -> list[int]:
    return [dim for dim, place in enumerate(tensor.placements) if not place.is_replicate()]


class ShardGradients:
    """Lets an update rule read and replace the gradients of DTensors through their shards."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._entries = []
        for whole in filter(is_sharded, parameters):
            shard = local(whole)
            shard.grad = None if whole.grad is None else whole.grad._local_tensor
            self._entries.append((whole, shard, shard.grad))

    @contextlib.contextmanager
    def passed_on(self) -> Iterator[None]:
        """Give each DTensor the gradient of its shard within the block, if a rule has set one."""
        changed = [(x, x.grad, shard) for x, shard, old in self._entries if shard.grad is not old]
        try:
            for x, _, shard in changed:
                x.grad = None if shard.grad is None else from_shard(shard.grad, x)
            yield
        finally:
            for x, original, _ in changed:
                x.grad = original

    def release(self) -> None:
        """Drop the shards' gradients, so that `zero_grad` can free their memory."""
        for _, shard, _ in self._entries:
            shard.grad = None
        self._entries.clear()


def reshard(modules: list[torch.nn.Module]) -> None:
    """Have FSDP drop the gathered parameters that a forward pass has left in the modules."""
    if kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None):
        for part in (part for module in modules for part in module.modules()):
            if isinstance(part, kind):
                part.reshard()


class Replica(NamedTuple):
    """The ranks that hold this rank's copy of a model.

    Attributes:
        ranks: Their ranks in the job, in torch's order.
        mesh: The largest mesh of the model's DTensors, or None under DDP alone.
        shard: A description of this rank's shard, which is equal on the ranks that hold the same.
        ddp: Under DDP alone, a list of its process group, and its device.
    """

    ranks: tuple[int, ...]
    mesh: Any = None
    shard: str = "the whole model"
    ddp: Any = None

    def sum(self, value: float) -> float:
        """Return the sum of a number over the replica's ranks."""
        return self.sum_(torch.tensor(value, dtype=torch.float64)).item()

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the same for a tensor, which may be overwritten."""
        mesh = self.mesh
        groups, device = self.ddp or (map(mesh.get_group, range(mesh.ndim)), mesh.device_type)
        total = tensor.to(device).contiguous()
        for group in groups:
            dist.all_reduce(total, group=group)
        return total


def sharded_replica(modules: list[torch.nn.Module]) -> Replica | None:
    """Return the replica of a model that has DTensors, and otherwise None."""
    tensors: list[Any] = [x for module in modules for x in module.parameters() if is_sharded(x)]
    if not tensors:
        return None
    widest = max(tensors, key=lambda each: (each.device_mesh.size(), len(_sharded_dims(each))))
    mesh, dims = widest.device_mesh, _sharded_dims(widest)
    place, shape = [mesh.get_coordinate()[dim] for dim in dims], [mesh.size(dim) for dim in dims]
    ranks = tuple(job_ranks_of(mesh.mesh.flatten().tolist()))
    return Replica(ranks, mesh, f"the shard {place} of {shape}")


def replica_of(modules: list[torch.nn.Module]) -> Replica | None:
    """Return the replica of a model that is sharded or wrapped in DDP, and otherwise None."""
    parts = (part for module in modules for part in module.modules())
    ddp = next((part for part in parts if isinstance(part, DistributedDataParallel)), None)
    return sharded_replica(modules) or (None if ddp is None else replica_under(ddp))


def replica_under(ddp: Any) -> Replica:
    ranks = dist.get_process_group_ranks(ddp.process_group)
    with contextlib.suppress(ValueError):  # That matters only once a group is made from them.
        ranks = job_ranks_of(ranks)
    return Replica(tuple(ranks), ddp=([ddp.process_group], ddp.device))


def group_between(replica: Replica | None) -> Group:
    """Return the ranks that have this rank's place in their replicas. All ranks must call this."""
    runtime = current()
    world = runtime.world
    if replica is None or (replica.mesh is None and len(replica.ranks) in (1, world.size)):
        return world
    if replica.ranks not in runtime.replica_groups:
        job_ranks_of([])  # This checks that torch has the same ranks.
        place, size = replica.ranks.index(world.rank), len(replica.ranks)
        if world.membership is not None and world.membership.history.replica_size == size > 1:
            rows = {rank: [rank, rank % size, size] for rank in range(world.size)}  # Absent or not.
            place = world.rank % size
        else:
            rows = gather_rows(world, [min(replica.ranks), place, size])
        if len(sizes := {row[-1] for row in rows.values()}) > 1:
            raise ValueError(
                f"the model's replicas have {' and '.join(map(str, sorted(sizes)))} ranks, but "
                "gossip between them needs replicas of one size"
            )
        # Each group lists the replicas in the same order, so all of them mix in the same way.
        members = sorted((rank for rank in rows if rows[rank][1] == place), key=rows.__getitem__)
        runtime.replica_groups[replica.ranks] = new_group(InOrder(members))
    return runtime.replica_groups[replica.ranks]


def warn_if_gossip_is_idle(replica: Replica, group: Group, stacklevel: int) -> None:
    """Warn if torch already synchronizes ranks that are meant to gossip."""
    together = [rank for rank in group.ranks if rank in replica.ranks]
    if len(together) > 1 and replica.mesh is None:
        problem = (
            "DistributedDataParallel already averages the gradients of ranks that gossip, so "
            "gossip saves nothing. Remove it, or give it a process_group within each machine. "
            "With Transformers, Accelerate or Lightning, use bluefog_lite.integrations."
        )
    elif replica.mesh is not None and len(replica.ranks) == group.engine.size > 1:
        problem = (
            "the model's mesh spans all ranks, so there is nobody to gossip with. Shard within "
            'each machine only, as in fully_shard(model, mesh=mesh["shard"]).'
        )
    else:
        return
    if group.engine.rank == min(together if replica.mesh is None else replica.ranks):
        warnings.warn(problem, stacklevel=stacklevel + 1)


def ignored_by_ddp(modules: list[torch.nn.Module]) -> set[int]:
    """Return the ids of the tensors that a model has told DDP to leave alone. They stay local."""
    ignored: set[int] = set()
    for part in (part for module in modules for part in module.modules()):
        if names := set(vars(part).get("_ddp_params_and_buffers_to_ignore", ())):
            named = [*part.named_parameters(), *part.named_buffers()]
            ignored.update(id(local(each)) for name, each in named if name in names)
    return ignored
