"""Saves and restores every rank's own training state.

A folder holds `checkpoint.json`, which names a subfolder with a file for each rank. A save fills a
new subfolder, and only then replaces that small file. So a save that is cut short harms nothing.
"""

import contextlib
import copy
import json
import os
import re
import secrets
import shutil
import socket
import warnings
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bluefog_lite.api.parameters import WRAPPER_KEY
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.backends.host.gathering import allgather_bytes
from bluefog_lite.checkpoint.files import (
    MANIFEST,
    Place,
    RankFiles,
    State,
    files_of,
    mean_state,
    parse_manifest,
    read,
    read_shards,
    saved_ranks,
    write_atomically,
)
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import JoinError, MismatchError
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.optim.agreement import gather_rows
from bluefog_lite.optim.models import Models, modules_of
from bluefog_lite.optim.replicas import sharded_replica
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime import generators
from bluefog_lite.runtime.state import current

_SUBFOLDER = re.compile(r"ranks-[0-9a-f]{16}")
_LONGEST_MANIFEST = 32 << 10
_MOST_RANKS_NAMED = 8
_NAME = "of save_checkpoint"

Directory = str | os.PathLike[str]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


def optimizers_of(given: Optimizers) -> list[torch.optim.Optimizer]:
    """Check an `optimizer` argument, and return it as a list."""
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(each).__name__}")
    return optimizers


@guarded
def save_checkpoint(
    directory: Directory, model: Models, optimizer: Optimizers, **extra: Any
) -> None:
    """Save every rank's training state.

    All ranks of the job must call this function, whatever groups they train in. Each rank saves its
    own model, optimizer and extras, and the states of its torch, NumPy and `random` generators. The
    new checkpoint replaces the previous one in the folder only when it is complete, so a save that
    is killed leaves the previous checkpoint whole.

    Args:
        directory: The checkpoint's folder, which is created if necessary.
        model: The module, or a list of modules, to save.
        optimizer: The distributed or plain optimizer, or a list of them, to save.
        **extra: Further values for `load_checkpoint` to return. They must be readable by
            `torch.load(weights_only=True)`, which accepts tensors, numbers, strings and containers
            of them, such as a scheduler's `state_dict()`.

    Raises:
        OSError: On every rank, if any rank cannot write, as when its disk is full. The message
            names that rank. The unfinished files are removed, and the previous checkpoint stays.
        TypeError: If this rank has a value that could not be loaded again. Ranks without such a
            value raise `MismatchError`.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1)
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model)
        ...     bf.save_checkpoint("checkpoint", model, optimizer, epoch=3, shard=bf.rank())
        ...     return bf.load_checkpoint("checkpoint", model, optimizer)
        >>> bf.simulate(main, 2)
        [{'epoch': 3, 'shard': 0}, {'epoch': 3, 'shard': 1}]
    """
    with Call(current().world) as call:
        save = Save(Path(directory), modules_of(model), optimizers_of(optimizer))
        agree(call, "save_checkpoint")
    save.run(extra)


class Save:
    """One save of a checkpoint. All ranks must call either `run` or `start`."""

    _files: RankFiles

    def __init__(
        self,
        folder: Path,
        modules: list[torch.nn.Module],
        optimizers: list[torch.optim.Optimizer],
        skip_frozen: bool = False,
    ) -> None:
        self._world, self._folder = current().world, folder
        self._modules, self._optimizers, self._skips_frozen = modules, optimizers, skip_frozen

    def run(self, extra: dict[str, Any]) -> None:
        """Write the files, and then replace the manifest."""
        if self._world.is_alone:  # The others have saved this step without this rank.
            return
        self._prepare(extra, copies=False)
        older: set[Path] = set()

        def write() -> None:
            self._files.write(self._own_file)
            # List them now, or a rank that freezes and wakes up later could delete newer ones.
            older.update(each for each in self._folder.iterdir() if _SUBFOLDER.fullmatch(each.name))

        error, new = _run_on_all_ranks(write, self._folder) or self._commit(), self._own_file.parent
        outdated = {new} if error else older - {new}
        if error and _is_committed(self._folder, new.name):  # The manifest names the new files.
            outdated = set()
        self._tidy(outdated, error)

    def start(self, extra: dict[str, Any]) -> Callable[[], None]:
        """Write the manifest into a new folder, and the files from a thread. Return how to end."""
        self._prepare(extra, copies=True)
        self._details["unconfirmed"] = True  # A crash may then leave files missing.
        make_folder = partial(self._own_file.parent.mkdir, parents=True, exist_ok=True)
        if error := _run_on_all_ranks(make_folder, self._folder) or self._commit():
            self._tidy({self._folder}, error)
        thread = ThreadPoolExecutor(1, "bluefog checkpoint")  # The process waits for it at exit.
        writing = thread.submit(vars(self).pop("_files").write, self._own_file)
        thread.shutdown(wait=False)

        def finish() -> None:
            del self._details["unconfirmed"]
            if error := _run_on_all_ranks(writing.result, self._folder) or self._commit():
                self._tidy({self._folder}, error)

        return finish

    def _prepare(self, extra: dict[str, Any], copies: bool) -> None:
        """Agree on a new subfolder, and collect this rank's state and the manifest's details."""
        with Call(world := self._world) as call:
            subfolder = "ranks-" + agree(call, "save_checkpoint", secrets.token_bytes(8)).hex()
        if (loop := current().training_loop) is not None and not current().averaged_blocks:
            loop.take_gifts()
        self._own_file = self._folder / subfolder / f"rank{world.rank}.pt"
        for each in self._optimizers:
            if isinstance(each, Wrapper):
                each._synchronizer.before_checkpoint(is_loading=False)
        has_groups, sharding = _compare_layouts(self._modules, self._optimizers)
        self._details: dict[str, Any] = {"has_groups": True} if has_groups else {}
        self._details |= {} if sharding is None else {"sharding": sharding}

        def collect() -> None:
            self._files = RankFiles(self._modules, self._optimizers, extra, self._skips_frozen)
            self._details["format"] = self._files.format
            if copies:
                self._files.copy_to_host()

        if error := _run_on_all_ranks(collect, self._folder):
            raise error

    def _commit(self) -> Exception | None:
        """Have the first live rank replace the manifest. Return the error if it cannot."""
        world, subfolder = self._world, self._own_file.parent
        lost = sorted(set(range(world.size)).difference(world.view.ranks))
        self._details.setdefault("lost", lost)  # A confirmation describes the same files.
        text = json.dumps({"ranks": world.size, "folder": subfolder.name, **self._details}).encode()
        writer, error = None, None

        def write_manifest() -> None:
            if world.rank == writer:
                # A draft that is left behind in the subfolder is removed together with it.
                draft = subfolder / f"manifest{writer}.draft"
                write_atomically(self._folder / MANIFEST, lambda file: file.write(text), draft)

        while writer not in world.view.ranks:
            writer = world.view.ranks[0]
            error = _run_on_all_ranks(write_manifest, self._folder)
        return error

    def _tidy(self, outdated: set[Path], error: Exception | None) -> None:
        """Remove some folders, and then raise the error, if there is one."""
        with Call(self._world) as call:
            if call.view.local[0] == self._world.rank:  # Each machine may have its own disk.
                for old in outdated:
                    shutil.rmtree(old, ignore_errors=True)
            agree(call, "save_checkpoint, tidied")
        if error:
            raise error


def _compare_layouts(
    modules: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
) -> tuple[bool, int | None]:
    """Return whether any rank trains in a group, and a checksum of the sharding if there is any."""
    replica = sharded_replica(modules)
    own = 0 if replica is None else 1 + zlib.crc32(f"{replica.ranks} {replica.shard}".encode())
    is_grouped = replica is None and _group_of(optimizers) not in (None, current().world)
    grouped, shardings = zip(*gather_rows(current().world, [is_grouped, own]).values(), strict=True)
    return any(grouped), zlib.crc32(repr(shardings).encode()) if any(shardings) else None


def _is_committed(folder: Path, subfolder: str) -> bool:
    """Ask all ranks, and return whether any of them sees a manifest that names the subfolder."""
    is_named = False
    with contextlib.suppress(OSError):
        is_named = subfolder.encode() in (folder / MANIFEST).read_bytes()
    return bool(allreduce(torch.tensor(int(is_named), device="cpu"), average=False))


def _run_on_all_ranks(action: Callable[[], None], folder: Path) -> Exception | None:
    """Run one stage of a save. If it fails on any rank, return an error to raise on every rank."""
    world, error, report = current().world, None, None
    try:
        action()
    except Exception as raised:
        error = raised
        # torch.save hides a failed write behind a RuntimeError of its own.
        cause = raised.__context__ if isinstance(raised, RuntimeError) else raised
        number = cause.errno if isinstance(cause, OSError) else None
        text = f"{type(raised).__name__}: {raised}" if number is None else os.strerror(number)
        where = f"rank {world.rank} on {socket.gethostname()}"
        report = [number, f"{where} ({text})"]
    except BaseException:
        with Call(world, scope=_NAME):  # This tells the peers, without waiting for them.
            raise
    reports = map(json.loads, allgather_bytes(world, json.dumps(report).encode(), _NAME))
    failures = [each for each in reports if each is not None]
    if not failures:
        return None
    number, places = failures[0][0], ", ".join(place for _, place in failures[:_MOST_RANKS_NAMED])
    message = f"save_checkpoint to {folder} failed for {places}"
    shared = MismatchError(message) if number is None else OSError(number, message)
    shared.__cause__ = error
    return error if error and number is None else shared


@guarded
def load_checkpoint(
    directory: Directory, model: Models, optimizer: Optimizers | None = None
) -> dict[str, Any]:
    """Restore every rank's training state from a checkpoint that `save_checkpoint` wrote.

    All ranks must call this function. On the same number of ranks, each rank gets back its own
    model, optimizer state and random generators.

    On another number of ranks, all ranks start from the mean of the saved models and optimizer
    states, with rank 0's extras, and a warning says so. The update rule's state then starts anew,
    and the random generators are left unchanged. This case needs a folder that all hosts share. The
    same holds for a sharded model that is loaded with another sharding, or with none.

    If the saved optimizers had a ``group``, the job must have the same number of ranks. A group in
    which a member has no saved state, because it had been lost, starts from that group's mean. If
    the groups have changed, each rank gets its model and inner optimizer, and gossip starts anew.

    Args:
        directory: The folder that was given to `save_checkpoint`.
        model: The module, or a list of modules, to load the values into.
        optimizer: The optimizer, or a list of them, to load the state into. With None, no optimizer
            is restored.

    Returns:
        The extra keyword arguments that were given to `save_checkpoint`.

    Raises:
        FileNotFoundError: If the folder holds no checkpoint.
        ValueError: If the file `checkpoint.json` is damaged, or if the checkpoint has a newer
            format or another number of modules or optimizers.

    Example:
        >>> def main():
        ...     model = torch.nn.ParameterList([torch.tensor(float(bf.rank()))])
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     bf.save_checkpoint("checkpoint", model, optimizer, epoch=3)
        ...     torch.nn.init.constant_(model[0], 7.0)
        ...     extra = bf.load_checkpoint("checkpoint", model, optimizer)
        ...     return model[0].item(), extra["epoch"]
        >>> bf.simulate(main, 2)
        [(0.0, 3), (1.0, 3)]
    """
    with Call(world := current().world) as call:
        folder, modules = Path(directory), modules_of(model)
        optimizers = [] if optimizer is None else optimizers_of(optimizer)
        text = _first_ranks_manifest(call, folder)
    manifest = parse_manifest(text, folder)
    sharding = _compare_layouts(modules, optimizers)[1]
    with Call(world) as call:
        owners, is_own, peers = _choose_files(manifest, sharding, _group_of(optimizers), folder)
        files = files_of(folder, manifest, owners)
        state = read(files[0]) if is_own else mean_state(files)
        if len(state["models"]) != len(modules):
            raise ValueError(f"{folder} holds {len(state['models'])} models, not {len(modules)}")
        if optimizers and (saved := len(state["optimizers"])) != len(optimizers):
            raise ValueError(f"{folder} holds {saved} optimizers, not {len(optimizers)}")
        _complete(state, files[0].parent, modules, optimizers)
        agree(call, "load_checkpoint, read")
    for each in optimizers:
        if isinstance(each, Wrapper):
            each._synchronizer.before_checkpoint(is_loading=True)
    for module, values in zip(modules, state["models"], strict=True):
        module.load_state_dict(values)
    for each, values in zip(optimizers, state["optimizers"], strict=False):
        # After a rank was lost, a file may rightly be loaded under another rank's number.
        values.get(WRAPPER_KEY, {}).pop("rank", None)
        # Without the copy, the optimizer's state would keep the file mapped into memory.
        each.load_state_dict(copy.deepcopy(values))
    if is_own:
        generators.set_state(state["random"])
    elif world.rank == peers[0]:
        origin = (
            "another sharding"
            if "sharding" in manifest
            else f"{len(files)} ranks, not {len(peers)}"
        )
        warnings.warn(f"{folder} is from {origin}: all start from their mean", stacklevel=3)
    extra: dict[str, Any] = copy.deepcopy(state["extra"])
    return extra


def is_complete(
    folder: Path, modules: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
) -> bool | None:
    """Return whether every rank sees the files that it needs, or None if the save never ended."""
    with Call(world := current().world) as call:
        if not (text := _first_ranks_manifest(call, folder)):
            return None
    manifest, sharding = parse_manifest(text, folder), _compare_layouts(modules, optimizers)[1]
    owners, *_ = _choose_files(manifest, sharding, _group_of(optimizers), folder)
    has_files = all(each.is_file() for each in files_of(folder, manifest, owners))
    is_whole = all(row[0] for row in gather_rows(world, [has_files]).values())
    return None if manifest.get("unconfirmed") and not is_whole else is_whole


def refuse_on_a_late_rank() -> None:
    if current().world.is_alone:
        raise JoinError(
            "a rank that joins late gets its state from a live rank, and not from a checkpoint. "
            "Load only `if not bf.joined_late()`, and begin at optimizer.steps_taken."
        )


def _first_ranks_manifest(call: Call, folder: Path) -> bytes:
    world, file = current().world, folder / MANIFEST
    refuse_on_a_late_rank()
    may_be_first = world.rank == 0 or world.membership is not None
    text = file.read_bytes() if may_be_first and file.is_file() else b""
    return agree(call, "load_checkpoint", text[:_LONGEST_MANIFEST].ljust(_LONGEST_MANIFEST)).strip()


def _complete(
    state: State,
    folder: Path,
    modules: list[torch.nn.Module],
    optimizers: list[torch.optim.Optimizer],
) -> None:
    """Add the sharded tensors to a state, and the model's own values for those left out."""
    if "sharded" not in state and "left_out" not in state:
        return
    models = [module.state_dict() for module in modules]
    parameters = [
        [x for group in each.param_groups for x in group["params"]] for each in optimizers
    ]

    def model_for(place: Place) -> Any:
        kind, index, key, *_ = place
        try:
            if kind == "models":
                return models[index][key]
            return parameters[index][key] if parameters else None
        except LookupError:
            raise ValueError(f"{folder.parent} holds {place}, which this run lacks") from None

    read_shards(state, folder, model_for)
    for values, own, names in zip(state["models"], models, state.get("left_out", ()), strict=False):
        values.update({name: own[name] for name in names if name in own})


def _group_of(optimizers: list[torch.optim.Optimizer]) -> Group | None:
    """Return the smallest group that the script has given to the optimizers."""
    groups = [each._synchronizer.group for each in optimizers if isinstance(each, Wrapper)]
    given = [each for each in groups if each not in current().replica_groups.values()]
    return min(given, key=lambda group: group.size, default=None)


def _choose_files(
    manifest: dict[str, Any], sharding: int | None, group: Group | None, folder: Path
) -> tuple[list[int], bool, list[int]]:
    """Return whose files this rank reads, whether that is one file for it alone, and its peers.

    Otherwise the peers, which are the live ranks that train together, all start from the mean.
    """
    world, saved = current().world, saved_ranks(manifest)
    live = list(world.view.ranks)
    if sharding is not None and "sharding" not in manifest:
        raise ValueError(f"{folder} is not from a sharded model: load it before fully_shard")
    if not manifest.get("has_groups"):
        is_own = len(saved) == len(live) and manifest.get("sharding") == sharding
        return [saved[live.index(world.rank)]] if is_own else saved, is_own, live
    # Different groups may train different models, so no file is used outside its group.
    members = {world.rank} if group is None else set(group.ranks)
    saved, live = sorted(members.intersection(saved)), sorted(members.intersection(live))
    if manifest["ranks"] != world.size or not saved:
        raise ValueError(
            f"{folder} is from {manifest['ranks']} ranks that trained in groups. It needs as many "
            "ranks, and a saved member in each group."
        )
    is_own = set(live).issubset(saved)
    return [world.rank] if is_own else saved, is_own, live
