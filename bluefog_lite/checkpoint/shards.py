"""Writes and reads the DTensors of a sharded model.

Each replica writes them to a folder of its own with `torch.distributed.checkpoint`, which can load
them into any other sharding. The entry "sharded" of a rank's file says where they belong.
"""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bluefog_lite.api.groups import job_ranks_of
from bluefog_lite.checkpoint.manifest import DamageError
from bluefog_lite.replica.sharding import from_shard, is_sharded
from bluefog_lite.replica.values import decoded, is_plain
from bluefog_lite.runtime.state import current

METADATA = ".metadata"
# `BytesStorageMetadata` is not among these, because torch would unpickle such an entry.
_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))),
}

State = dict[str, Any]
# A place is ["models", index, name] or ["optimizers", index, the parameter's position, name].
Place = list[Any]
# This returns the tensor whose sharding a place should have, or None to leave the place out.
ModelFor = Callable[[Place], Any]


def take_shards(state: State) -> dict[str, torch.Tensor]:
    """Remove the DTensors from a state, note their places in it, and return them."""
    shards, state["sharded"], state["encoded"] = {}, [], {}
    for place in list(_places(state)):
        if is_sharded(owner(state, place)[place[-1]]):
            tensor = owner(state, place).pop(place[-1])
            state["sharded"].append([place, list(tensor.shape), tensor.dtype])
            # Quantized values cannot be cut anew, so they serve only for the same sharding.
            if not is_plain(shard := tensor._local_tensor):
                state["encoded"][key_of(place)], tensor = shard, from_shard(decoded(shard), tensor)
            shards[key_of(place)] = tensor
    return shards


def _places(state: State) -> Iterator[Place]:
    for index, values in enumerate(state["models"]):
        yield from (["models", index, name] for name in values)
    for index, optimizer in enumerate(state["optimizers"]):
        for position, values in optimizer["state"].items():
            if isinstance(values, dict):
                yield from (["optimizers", index, position, name] for name in values)


def owner(state: State, place: Place) -> Any:
    """Return the dict that holds a place's tensor."""
    entry = state[place[0]][place[1]]
    return entry if place[0] == "models" else entry["state"][place[2]]


def key_of(place: Place) -> str:
    return ".".join(map(str, place))


def process_group_for_saving(ranks: tuple[int, ...]) -> Any:
    """Return a group for the replica's saves alone, which a thread may use during training."""
    groups = current().saving_groups
    if ranks not in groups:
        in_torch = sorted(rank - job_ranks_of([0])[0] for rank in ranks)
        groups[ranks] = dist.new_group(in_torch, backend="gloo", use_local_synchronization=True)
    return groups[ranks]


def write_shards(shards: dict[str, torch.Tensor], folder: Path, process_group: Any) -> list[Path]:
    """Write a replica's DTensors, and return the files that this rank has written."""
    with _dcp() as dcp:
        dcp.save(shards, checkpoint_id=folder, process_group=process_group)
    rank = dist.get_rank(process_group)
    return [*folder.glob(f"__{rank}_*"), *([folder / METADATA] if rank == 0 else [])]


def read_shards(state: State, folder: Path, model_for: ModelFor) -> Iterator[tuple[Place, Any]]:
    """Read the DTensors of a rank's state from its replica's folder, and give their places."""
    places, tensors = [], {}
    for place, shape, dtype in state["sharded"]:
        if (like := model_for(place)) is not None:
            places.append(place)
            tensors[key_of(place)] = _empty(shape, dtype, like)
    with _dcp() as dcp, warnings.catch_warnings(action="ignore"):  # It remarks on `no_dist`.
        reader, metadata = dcp.FileSystemReader(folder), read_metadata(folder)
        reader.read_metadata = lambda *args, **kwargs: metadata
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return ((place, tensors.pop(key_of(place))) for place in places)


def _empty(shape: list[int], dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    """Return room for a tensor. `new_empty` replicates a DTensor of another shape."""
    is_alike = list(like.shape) == shape
    return torch.empty_like(like, dtype=dtype) if is_alike else like.new_empty(shape, dtype=dtype)


def read_metadata(folder: Path) -> Any:
    """Return torch's description of a replica's files, without running any code from it."""
    with (folder / METADATA).open("rb") as stream, _dcp() as dcp:
        try:
            metadata = _MetadataUnpickler(stream).load()
            kinds = set(map(type, metadata.state_dict_metadata.values()))
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise DamageError(f"{folder / METADATA} is damaged: {error}") from error
        if type(metadata) is not dcp.Metadata or kinds - {dcp.TensorStorageMetadata}:
            raise DamageError(f"{folder / METADATA} is damaged: it describes more than tensors")
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # It only records where the files were written.
            return lambda *parts: None
        if name not in _IN_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


@contextlib.contextmanager
def _dcp() -> Iterator[Any]:
    """Give `torch.distributed.checkpoint`, and raise the cause of any of its failures."""
    import torch.distributed.checkpoint as dcp  # This import takes a second.

    try:
        yield dcp
    except dcp.api.CheckpointException as error:  # It is not an `Exception`.
        raise next(iter(error.failures.values()))[0] from None


def rows_held(optimizer: torch.optim.Optimizer) -> tuple[int, int] | None:
    """Return (i, n) if this rank has the i-th of n runs of each parameter's rows, as under FSDP."""
    parts: set[tuple[int, int] | None] = set()
    for each in (x for group in optimizer.param_groups for x in group["params"]):
        if not is_sharded(each):
            parts.add((0, 1))
        elif each.device_mesh.ndim == 1 and each.placements[0].is_shard(0):
            parts.add((each.device_mesh.get_local_rank(), each.device_mesh.size()))
        else:
            parts.add(None)
    return parts.pop() if len(parts) == 1 else None
