"""Saves and restores every rank's own training state.

A folder holds `checkpoint.json`, which names a subfolder with a file for each rank. A save fills a
new subfolder, and only then replaces that small file. So a save that is cut short harms nothing.
"""

import contextlib
import copy
import io
import json
import os
import pickle
import re
import secrets
import shutil
import socket
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from bluefog_lite.api.parameters import WRAPPER_KEY
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.backends.host.gathering import allgather_bytes
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import MismatchError
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.optim.models import Models, modules_of
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime import generators
from bluefog_lite.runtime.state import current

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"
_SUBFOLDER = re.compile(r"ranks-[0-9a-f]{16}")
_LONGEST_MANIFEST = 32 << 10
_MOST_RANKS_NAMED = 8
_NAME = "of save_checkpoint"

_ONLY_DATA = (
    "a checkpoint can hold only tensors, numbers, strings and containers of them. "
    "Save an object's state_dict() in its place."
)

Directory = str | os.PathLike[str]


@guarded
def save_checkpoint(
    directory: Directory, model: Models, optimizer: torch.optim.Optimizer, **extra: Any
) -> None:
    """Save every rank's training state.

    All ranks of the job must call this function, whatever groups they train in. Each rank saves its
    own model, optimizer and extras, and the states of its torch, NumPy and `random` generators. The
    new checkpoint replaces the previous one in the folder only when it is complete, so a save that
    is killed leaves the previous checkpoint whole.

    Args:
        directory: The checkpoint's folder, which is created if necessary.
        model: The module, or a list of modules, to save.
        optimizer: The distributed or plain optimizer to save.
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
    with Call(world := current().world) as call:
        folder = Path(directory)
        subfolder = "ranks-" + agree(call, "save_checkpoint", secrets.token_bytes(8)).hex()
    if isinstance(optimizer, Wrapper):
        optimizer._synchronizer.before_checkpoint(is_loading=False)
    is_grouped = torch.tensor(int(_group_of(optimizer) not in (None, world)), device="cpu")
    details = {"has_groups": True} if allreduce(is_grouped, average=False) else {}
    older: set[Path] = set()

    def write_own_file() -> None:
        _write_state(folder / subfolder / f"rank{world.rank}.pt", model, optimizer, extra)
        # List them now, or a rank that freezes and wakes up later could delete newer checkpoints.
        older.update(each for each in folder.iterdir() if _SUBFOLDER.fullmatch(each.name))

    error = _run_on_all_ranks(write_own_file, folder) or _commit(world, folder, subfolder, details)
    outdated = {folder / subfolder} if error else older - {folder / subfolder}
    if error and _is_committed(folder, subfolder):  # The manifest points to the new files.
        outdated = set()
    with Call(world) as call:
        if call.view.local[0] == world.rank:  # Each machine may have its own disk.
            for old in outdated:
                shutil.rmtree(old, ignore_errors=True)
        agree(call, "save_checkpoint, tidied")
    if error:
        raise error


def _write_state(
    file: Path, model: Models, optimizer: torch.optim.Optimizer, extra: dict[str, Any]
) -> None:
    """Write this rank's file, and check that the file can be loaded again."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    state = {
        "format": FORMAT_VERSION,
        "models": [module.state_dict() for module in modules_of(model)],
        "optimizer": optimizer.state_dict(),
        "random": _random_state(),
        "extra": {name: _plain(name, value) for name, value in extra.items()},
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    _write(file, lambda stream: torch.save(state, stream))
    try:
        _read(file)
    except pickle.UnpicklingError as error:
        raise TypeError(f"the model or the optimizer cannot be saved: {_ONLY_DATA}") from error


def _commit(
    world: Group, folder: Path, subfolder: str, details: dict[str, Any]
) -> Exception | None:
    """Have the first live rank replace the manifest. Return the error if it cannot."""
    lost = sorted(set(range(world.size)).difference(world.view.ranks))
    manifest = {"format": FORMAT_VERSION, "ranks": world.size, "lost": lost, "folder": subfolder}
    text, writer, error = json.dumps(manifest | details).encode(), None, None

    def write_manifest() -> None:
        if world.rank == writer:
            # A draft that is left behind in the subfolder is removed together with it.
            draft = folder / subfolder / f"manifest{writer}.draft"
            _write(folder / _MANIFEST, lambda stream: stream.write(text), draft)

    while writer not in world.view.ranks:
        writer = world.view.ranks[0]
        error = _run_on_all_ranks(write_manifest, folder)
    return error


def _is_committed(folder: Path, subfolder: str) -> bool:
    """Ask all ranks, and return whether any of them sees a manifest that names the subfolder."""
    is_named = False
    with contextlib.suppress(OSError):
        is_named = subfolder.encode() in (folder / _MANIFEST).read_bytes()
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
    directory: Directory, model: Models, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """Restore every rank's training state from a checkpoint that `save_checkpoint` wrote.

    All ranks must call this function. On the same number of ranks, each rank gets back its own
    model, optimizer state and random generators.

    On another number of ranks, all ranks start from the mean of the saved models and optimizer
    states, with rank 0's extras, and a warning says so. The update rule's state then starts anew,
    and the random generators are left unchanged. This case needs a folder that all hosts share.

    If the saved optimizers had a ``group``, the job must have the same number of ranks. A group in
    which a member has no saved state, because it had been lost, starts from that group's mean.

    Args:
        directory: The folder that was given to `save_checkpoint`.
        model: The module, or a list of modules, to load the values into.
        optimizer: The optimizer to load the state into. With None, no optimizer is restored.

    Returns:
        The extra keyword arguments that were given to `save_checkpoint`.

    Raises:
        FileNotFoundError: If the folder holds no checkpoint.
        ValueError: If the file `checkpoint.json` is damaged, or if the checkpoint has a newer
            format or another number of modules.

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
        file = folder / _MANIFEST
        may_be_first = world.rank == 0 or world.membership is not None
        text = file.read_bytes() if may_be_first and file.is_file() else b""
        text = agree(call, "load_checkpoint", text[:_LONGEST_MANIFEST].ljust(_LONGEST_MANIFEST))
    manifest = _parse_manifest(text.strip(), folder)
    with Call(world) as call:
        owners, is_own, peers = _choose_files(manifest, world, _group_of(optimizer), folder)
        files = [folder / manifest["folder"] / f"rank{rank}.pt" for rank in owners]
        state = _read(files[0]) if is_own else _mean_state(files)
        if len(state["models"]) != len(modules):
            raise ValueError(f"{folder} holds {len(state['models'])} models, not {len(modules)}")
        agree(call, "load_checkpoint, read")
    if isinstance(optimizer, Wrapper):
        optimizer._synchronizer.before_checkpoint(is_loading=True)
    for module, values in zip(modules, state["models"], strict=True):
        module.load_state_dict(values)
    if optimizer is not None:
        # After a rank was lost, a file may rightly be loaded under another rank's number.
        state["optimizer"].get(WRAPPER_KEY, {}).pop("rank", None)
        # Without the copy, the optimizer's state would keep the file mapped into memory.
        optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
    if is_own:
        generators.set_state(state["random"])
    elif world.rank == peers[0]:
        message = (
            f"{folder} is from {len(files)} ranks, not {len(peers)}: all start from their mean"
        )
        warnings.warn(message, stacklevel=3)
    extra: dict[str, Any] = copy.deepcopy(state["extra"])
    return extra


def _group_of(optimizer: torch.optim.Optimizer | None) -> Group | None:
    return optimizer._synchronizer.group if isinstance(optimizer, Wrapper) else None


def _choose_files(
    manifest: dict[str, Any], world: Group, group: Group | None, folder: Path
) -> tuple[list[int], bool, list[int]]:
    """Return whose files this rank reads, whether that is one file for it alone, and its peers.

    Otherwise the peers, which are the live ranks that train together, all start from the mean.
    """
    saved = sorted(set(range(manifest["ranks"])).difference(manifest["lost"]))
    live = list(world.view.ranks)
    if not manifest.get("has_groups"):
        is_own = len(saved) == len(live)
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


def _plain(name: str, value: Any) -> Any:
    """Turn an extra value's NumPy numbers into Python's, and check that it could be loaded."""
    value = tree_map(lambda each: each.item() if isinstance(each, np.generic) else each, value)
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(f"{name}= cannot be saved: {_ONLY_DATA}") from error
    return value


def _parse_manifest(text: bytes, folder: Path) -> dict[str, Any]:
    if not text:
        raise FileNotFoundError(f"there is no checkpoint in {folder}")
    try:
        manifest: dict[str, Any] = json.loads(text)
        is_newer = manifest["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / _MANIFEST} is damaged") from None
    if is_newer:
        raise ValueError(
            f"{folder} has the format {manifest['format']}: upgrade bluefog_lite to load it"
        )
    return manifest


def _write(file: Path, write: Callable[[IO[bytes]], object], draft: Path | None = None) -> None:
    """Write a file atomically, so that even a loss of power leaves no partial file."""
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


def _read(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)


def _mean_state(files: list[Path]) -> dict[str, Any]:
    """Return the mean of the saved ranks' states, without the wrapper's part."""
    states = [_read(file) for file in files]
    first = states[0]
    optimizer = {key: value for key, value in first["optimizer"].items() if key != WRAPPER_KEY}
    optimizer["state"] = _mean([state["optimizer"]["state"] for state in states])
    models = [
        _mean(list(each)) for each in zip(*(state["models"] for state in states), strict=True)
    ]
    return {"models": models, "optimizer": optimizer, "extra": first["extra"]}


def _mean(values: list[Any]) -> Any:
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
    return (sum((each.to(wide) for each in values[1:]), first.to(wide)) / len(values)).to(
        first.dtype
    )


def _random_state() -> dict[str, Any]:
    state = generators.get_state()
    name, key, *rest = state["numpy"]
    return state | {"numpy": (name, key.tolist(), *rest)}  # `weights_only` loads no arrays.
