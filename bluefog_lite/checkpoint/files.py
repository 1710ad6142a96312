"""What a rank's file holds, and how to write and read it."""

import functools
import itertools
import pickle
import sys
import threading
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from bluefog_lite.api.parameters import ONLY_DATA, WRAPPER_KEY, loadable
from bluefog_lite.checkpoint import shards
from bluefog_lite.checkpoint.finite import faults_in
from bluefog_lite.checkpoint.manifest import DamageError, write_atomically
from bluefog_lite.checkpoint.names import positions_of
from bluefog_lite.checkpoint.shards import State
from bluefog_lite.optim.migration import migrated
from bluefog_lite.replica.sharding import local, sharded_replica
from bluefog_lite.replica.tensors import trained_ids
from bluefog_lite.replica.values import copy_to_host
from bluefog_lite.runtime import generators

_ALLOWING = threading.Lock()  # torch has one list of allowed classes for all threads.


class RankFiles:
    """This rank's state, ready to be written.

    Attributes:
        format: The oldest format that can hold the state.
        faults: The tensors that wrongly hold NaN or infinity.
    """

    def __init__(
        self,
        modules: list[torch.nn.Module],
        optimizers: list[torch.optim.Optimizer],
        extra: dict[str, Any],
        skip_frozen: bool,
    ) -> None:
        # A scheduler may leave NumPy's numbers behind. This also copies the optimizers' dicts.
        states = tree_map_only(np.generic, np.generic.item, [x.state_dict() for x in optimizers])
        state: State = {
            "models": [module.state_dict() for module in modules],
            "optimizers": states,
            "random": _random_state(),
            "extra": {name: loadable(name, value) for name, value in extra.items()},
            "prefixes": ["module." * _is_under_ddp(module) for module in modules],
            "positions": positions_of(modules, optimizers),
        }
        if skip_frozen:
            state["left_out"] = list(map(_frozen_names, modules))
            for values, names in zip(state["models"], state["left_out"], strict=True):
                for name in names:
                    del values[name]
        self.faults = faults_in(state, set().union(*state["positions"]))
        self._shards, self._process_group = {}, None
        if replica := sharded_replica(modules):
            self._process_group = shards.process_group_for_saving(replica.ranks)
            state.update(replica=f"replica{min(replica.ranks)}", shard=replica.shard)
            state["rows"] = list(map(shards.rows_held, optimizers))
            self._shards = shards.take_shards(state)
        self.format = 2 if skip_frozen or replica or len(optimizers) != 1 else 1
        if self.format == 1:
            (state["optimizer"],) = state.pop("optimizers")
        self._state = {"format": self.format, **state}

    def copy_to_host(self) -> None:
        """Make the state independent of the model, so that training may go on during `write`."""
        self._state, self._shards = copy_to_host((self._state, self._shards))

    def write(self, file: Path) -> dict[str, int]:
        """Write the files, and return their checksums.

        The rank's own file appears last, and only if it can be loaded again.
        """
        written = []
        if self._process_group is not None:
            folder = file.with_name(self._state["replica"])
            written = shards.write_shards(self._shards, folder, self._process_group)
        file.parent.mkdir(parents=True, exist_ok=True)

        def save(stream: IO[bytes]) -> None:
            torch.save(self._state, stream)
            stream.flush()
            try:
                if not _surely_loads(self._state):  # Reading takes longer than writing.
                    read(Path(stream.name))
            except pickle.UnpicklingError as error:
                problem = f"the model or the optimizer cannot be saved: {ONLY_DATA}"
                raise TypeError(problem) from error

        write_atomically(file, save)
        return {str(x.relative_to(file.parent)): checksum(x, stamp(x)) for x in [file, *written]}


def _surely_loads(value: Any) -> bool:
    """Return whether a value has only the commonest of the types that `read` accepts."""
    if (kind := type(value)) is torch.Tensor:
        return value.layout is torch.strided and not (value.is_quantized or vars(value))
    if kind in (dict, OrderedDict):
        attributes = getattr(value, "__dict__", {}).values()
        return all(map(_surely_loads, itertools.chain(value, value.values(), attributes)))
    if kind in (list, tuple):
        return all(map(_surely_loads, value))
    return value is None or kind in (str, float, bool) or (kind is int and abs(value) < 1 << 64)


def _is_under_ddp(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "_orig_mod", module), DistributedDataParallel)


def _frozen_names(module: torch.nn.Module) -> list[str]:
    trained, values = trained_ids(), module.state_dict(keep_vars=True).items()
    parameters = ((name, x) for name, x in values if isinstance(x, torch.nn.Parameter))
    return [name for name, x in parameters if not x.requires_grad and id(local(x)) not in trained]


def _random_state() -> State:
    state = generators.get_state()
    name, key, *rest = state["numpy"]
    return state | {"numpy": (name, key.tolist(), *rest)}  # `weights_only` loads no arrays.


def stamp(file: Path) -> tuple[int, int, int]:
    """Return what changes when a file is written to, and differs between copies of it."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(1024)
def checksum(file: Path, stamp: object) -> int:
    """Return a file's CRC-32. The cache lets a manager check its older files at each save."""
    value = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


class Unknown(torch.Tensor):
    """Stands in for an object whose class this process has not imported."""

    def __new__(cls, *arguments: Any) -> "Unknown":
        return torch.Tensor._make_wrapper_subclass(cls, ())

    def __setstate__(self, state: Any) -> None:
        """Ignore the object's contents."""

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:
        raise ValueError("the checkpoint holds a tensor whose class has not been imported")


def read(file: Path, allow_unknown: bool = False) -> State:
    """Return a rank's state in the layout of format 2, without its sharded tensors.

    Besides plain data, it may hold tensors of the subclasses that this process has imported.
    """
    load = functools.partial(torch.load, file, map_location="cpu", weights_only=True, mmap=True)
    try:
        with _ALLOWING:
            try:
                state: State = load()
            except pickle.UnpicklingError:
                if torch.__version__ < "2.6":
                    raise
                with torch.serialization.safe_globals(_classes_in(file, allow_unknown)):
                    state = load()
    except (RuntimeError, OSError) as error:
        if getattr(error, "filename", None):  # The file could not be opened.
            raise
        raise DamageError(f"{file} is damaged") from error
    if "optimizer" in state:
        state["optimizers"] = [state.pop("optimizer")]
    for each in state["optimizers"]:
        if WRAPPER_KEY in each:
            each[WRAPPER_KEY] = migrated(each[WRAPPER_KEY])
    return state


def replica_of(file: Path) -> str:
    """Return the folder of the shards that a rank's file refers to, or "" if it cannot be read."""
    try:
        return str(read(file, allow_unknown=True)["replica"])
    except (DamageError, pickle.UnpicklingError):
        return ""


def _classes_in(file: Path, allow_unknown: bool) -> list[Any]:
    classes = []
    for path in torch.serialization.get_unsafe_globals_in_checkpoint(file):
        module, _, name = path.rpartition(".")
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(found, type) and issubclass(found, torch.Tensor):
            classes.append((found, path))
        elif allow_unknown:
            classes.append((Unknown, path))
        else:
            raise pickle.UnpicklingError(
                f"{file} refers to {path}. If you trust that class, import it, and pass it to "
                "torch.serialization.add_safe_globals."
            )
    return classes
