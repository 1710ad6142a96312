"""The files of one checkpoint: what a rank's file holds, and how to write, read and average them.

The DTensors of a sharded model are kept apart. Each replica writes them to a folder of its own with
`torch.distributed.checkpoint`, which can load them into any other sharding. The entry "sharded" of
a rank's file says where they belong.
"""

import contextlib
import copy
import json
import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from bluefog_lite.api.groups import job_ranks_of
from bluefog_lite.api.parameters import ONLY_DATA, WRAPPER_KEY, loadable
from bluefog_lite.optim.models import trained_ids
from bluefog_lite.optim.replicas import is_sharded, local, sharded_replica
from bluefog_lite.runtime import generators
from bluefog_lite.runtime.state import current

FORMAT_VERSION = 2  # A checkpoint that needs nothing of format 2 is written in format 1.
MANIFEST = "checkpoint.json"

State = dict[str, Any]
# A place is ["models", index, name] or ["optimizers", index, the parameter's position, name].
Place = list[Any]


class RankFiles:
    """This rank's state, ready to be written.

    Attributes:
        format: The oldest format that can hold the state.
    """

    def __init__(
        self,
        modules: list[torch.nn.Module],
        optimizers: list[torch.optim.Optimizer],
        extra: dict[str, Any],
        skip_frozen: bool,
    ) -> None:
        state: State = {
            "models": [module.state_dict() for module in modules],
            "optimizers": [_with_own_dicts(each.state_dict()) for each in optimizers],
            "random": _random_state(),
            "extra": {name: loadable(name, value) for name, value in extra.items()},
            "prefixes": ["module." * _is_under_ddp(module) for module in modules],
        }
        if skip_frozen:
            state["left_out"] = list(map(_frozen_names, modules))
            for values, names in zip(state["models"], state["left_out"], strict=True):
                for name in names:
                    del values[name]
        self._shards, self._process_group = {}, None
        if replica := sharded_replica(modules):
            self._process_group = _process_group_for_saving(replica.ranks)
            state.update(replica=f"replica{min(replica.ranks)}", sharded=[])
            for place in list(_places(state)):
                if is_sharded(_owner(state, place)[place[-1]]):
                    self._shards[_key(place)] = tensor = _owner(state, place).pop(place[-1])
                    state["sharded"].append([place, list(tensor.shape), tensor.dtype])
        self.format = 2 if skip_frozen or replica or len(optimizers) != 1 else 1
        if self.format == 1:
            (state["optimizer"],) = state.pop("optimizers")
        self._state = {"format": self.format, **state}

    def copy_to_host(self) -> None:
        """Make the state independent of the model, so that training may go on during `write`."""
        both = self._state, self._shards
        tensors = (each for each in tree_leaves(both) if isinstance(each, torch.Tensor))
        copies = {id(each): each.detach().to("cpu", copy=True) for each in tensors}
        self._state, self._shards = copy.deepcopy(both, copies)

    def write(self, file: Path) -> None:
        """Write the files. The rank's own file appears last, and only if it can be loaded again."""
        if self._process_group is not None:
            folder = file.with_name(self._state["replica"])
            with _dcp() as dcp:
                dcp.save(self._shards, checkpoint_id=folder, process_group=self._process_group)
        file.parent.mkdir(parents=True, exist_ok=True)

        def save(stream: IO[bytes]) -> None:
            torch.save(self._state, stream)
            stream.flush()
            try:
                read(Path(stream.name))
            except pickle.UnpicklingError as error:
                problem = f"the model or the optimizer cannot be saved: {ONLY_DATA}"
                raise TypeError(problem) from error

        write_atomically(file, save)


def _with_own_dicts(optimizer_state: State) -> State:
    """Copy the dict of each parameter, which torch shares with the optimizer."""
    by_position = optimizer_state.get("state", {})
    copies = {position: copy.copy(values) for position, values in by_position.items()}
    return optimizer_state | {"state": copies} if copies else optimizer_state


def _is_under_ddp(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "_orig_mod", module), DistributedDataParallel)


def _frozen_names(module: torch.nn.Module) -> list[str]:
    trained, values = trained_ids(), module.state_dict(keep_vars=True).items()
    parameters = ((name, x) for name, x in values if isinstance(x, torch.nn.Parameter))
    return [name for name, x in parameters if not x.requires_grad and id(local(x)) not in trained]


def _process_group_for_saving(ranks: tuple[int, ...]) -> Any:
    """Return a group for the replica's saves alone, which a thread may use during training."""
    groups = current().saving_groups
    if ranks not in groups:
        in_torch = sorted(rank - job_ranks_of([0])[0] for rank in ranks)
        groups[ranks] = dist.new_group(in_torch, backend="gloo", use_local_synchronization=True)
    return groups[ranks]


@contextlib.contextmanager
def _dcp() -> Iterator[Any]:
    """Give `torch.distributed.checkpoint`, and raise the cause of any of its failures."""
    import torch.distributed.checkpoint as dcp  # This import takes a second.

    try:
        yield dcp
    except dcp.api.CheckpointException as error:  # It is not an `Exception`.
        raise next(iter(error.failures.values()))[0] from None


def _places(state: State) -> Iterator[Place]:
    for index, values in enumerate(state["models"]):
        yield from (["models", index, name] for name in values)
    for index, optimizer in enumerate(state["optimizers"]):
        for position, values in optimizer["state"].items():
            yield from (["optimizers", index, position, name] for name in values)


def _owner(state: State, place: Place) -> Any:
    entry = state[place[0]][place[1]]
    return entry if place[0] == "models" else entry["state"][place[2]]


def _key(place: Place) -> str:
    return ".".join(map(str, place))


def _random_state() -> State:
    state = generators.get_state()
    name, key, *rest = state["numpy"]
    return state | {"numpy": (name, key.tolist(), *rest)}  # `weights_only` loads no arrays.


def write_atomically(
    file: Path, write: Callable[[IO[bytes]], object], draft: Path | None = None
) -> None:
    """Write a file so that even a loss of power leaves no partial file."""
    draft = draft or file.with_suffix(".draft")
    with draft.open("wb") as stream:
        write(stream)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def parse_manifest(text: bytes, folder: Path) -> dict[str, Any]:
    if not text:
        advice = ". Give one of its step folders." if any(folder.glob("step-*/")) else ""
        raise FileNotFoundError(f"there is no checkpoint in {folder}{advice}")
    try:
        manifest: dict[str, Any] = json.loads(text)
        is_newer = manifest["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / MANIFEST} is damaged") from None
    if is_newer:
        raise ValueError(
            f"{folder} has the format {manifest['format']}: upgrade bluefog_lite to load it"
        )
    return manifest


def saved_ranks(manifest: dict[str, Any]) -> list[int]:
    return sorted(set(range(manifest["ranks"])).difference(manifest["lost"]))


def files_of(folder: Path, manifest: dict[str, Any], ranks: Sequence[int]) -> list[Path]:
    return [folder / manifest["folder"] / f"rank{rank}.pt" for rank in ranks]


def read(file: Path) -> State:
    """Return a rank's state in the layout of format 2, without its sharded tensors."""
    try:
        state: State = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError) as error:
        if getattr(error, "filename", None):  # The file could not be opened.
            raise
        raise ValueError(f"{file} is damaged") from error
    if "optimizer" in state:
        state["optimizers"] = [state.pop("optimizer")]
    return state


def mean_state(files: list[Path], with_optimizers: bool = True) -> State:
    """Return the mean of the saved ranks' states, without the wrapper's part and the shards."""
    states = list(map(read, files))
    models = zip(*(state["models"] for state in states), strict=True)
    by_rank, optimizers = [state["optimizers"] for state in states if with_optimizers], []
    for each in zip(*by_rank, strict=True):
        optimizers.append({key: value for key, value in each[0].items() if key != WRAPPER_KEY})
        optimizers[-1]["state"] = _mean([optimizer["state"] for optimizer in each])
    replicas = sorted({state.get("replica", "") for state in states})
    means = {"models": list(map(_mean, models)), "optimizers": optimizers, "replicas": replicas}
    return states[0] | means


def _mean(values: Sequence[Any]) -> Any:
    """Average the floating-point tensors in matching dicts. Take anything else from the first."""
    first = values[0]
    if isinstance(first, dict):
        mean = first.copy()
        for key in dict.fromkeys(key for each in values for key in each):
            mean[key] = _mean([each[key] for each in values if key in each])
        return mean
    if not isinstance(first, torch.Tensor) or not (first.is_floating_point() or first.is_complex()):
        return first
    wide = torch.promote_types(first.dtype, torch.float64)
    total = sum((each.to(wide) for each in values[1:]), first.to(wide))
    return (total / len(values)).to(first.dtype)


def read_shards(state: State, folder: Path, model_for: Callable[[Place], Any]) -> None:
    """Add the sharded tensors to a state. In a mean state, they are the mean of the replicas.

    `model_for` returns the tensor whose sharding a place should have, or None to leave it out.
    """
    wanted = [
        (*entry, like)
        for entry in state.get("sharded", ())
        if (like := model_for(entry[0])) is not None
    ]
    totals: dict[str, torch.Tensor] = {}
    replicas = state.get("replicas") or [state.get("replica")]
    for replica in replicas if wanted else ():
        tensors = {_key(place): _empty(*description) for place, *description in wanted}
        with _dcp() as dcp, warnings.catch_warnings(action="ignore"):  # It remarks on `no_dist`.
            dcp.load(tensors, checkpoint_id=folder / replica, no_dist=True)
        for key, each in tensors.items():
            if len(replicas) > 1 and each.is_floating_point():
                totals[key] = each.double() + totals[key] if key in totals else each.double()
            else:
                totals.setdefault(key, each)
    for place, _, dtype, _ in wanted:
        total = totals.pop(_key(place))
        is_sum = len(replicas) > 1 and dtype.is_floating_point
        _owner(state, place)[place[-1]] = (total / len(replicas)).to(dtype) if is_sum else total


def _empty(shape: list[int], dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    """Return room for a tensor. `new_empty` replicates a DTensor of another shape."""
    is_alike = list(like.shape) == shape
    return torch.empty_like(like, dtype=dtype) if is_alike else like.new_empty(shape, dtype=dtype)
