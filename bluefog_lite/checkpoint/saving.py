"""Saves every rank's own training state, in stages that succeed or fail on all ranks together."""

import contextlib
import os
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

from bluefog_lite.checkpoint import manifest
from bluefog_lite.checkpoint.files import RankFiles
from bluefog_lite.checkpoint.finite import Faults, listing
from bluefog_lite.checkpoint.stored import Stored, gather, rank_file
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import MismatchError
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.optim.saved_state import prepare_for_checkpoint
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.replica.agreement import gather_rows
from bluefog_lite.replica.sharding import sharded_replica
from bluefog_lite.replica.tensors import Models, modules_of
from bluefog_lite.runtime.state import current

_MOST_RANKS_NAMED = 8

Directory = str | os.PathLike[str]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


def optimizers_of(given: Optimizers) -> list[torch.optim.Optimizer]:
    """Check an `optimizer` argument, and return it as a list."""
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(each).__name__}")
    return optimizers


def warn_once(message: str, stacklevel: int) -> None:
    """Warn on the first live rank."""
    world = current().world
    if world.rank == world.view.ranks[0]:
        warnings.warn(message, stacklevel=stacklevel + 1)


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
        FloatingPointError: On every rank, if training has left NaN or infinity on any rank.
            Nothing is written then. Buffers may hold infinity.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1)
        ...     optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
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
    """One save of a checkpoint. All ranks must call either `run` or `start`.

    Args:
        previous: The folder of the checkpoint that this one succeeds, by default its own.

    Attributes:
        has_finite_ranks: After a `FloatingPointError`, whether any rank was free of faults.
    """

    _files: RankFiles
    has_finite_ranks = True

    def __init__(
        self,
        folder: Path,
        modules: list[torch.nn.Module],
        optimizers: list[torch.optim.Optimizer],
        skip_frozen: bool = False,
        previous: Path | None = None,
    ) -> None:
        self._world, self._folder, self._previous = current().world, folder, previous or folder
        self._modules, self._optimizers, self._skips_frozen = modules, optimizers, skip_frozen
        self._results: dict[int, Any] = {}  # Those of the latest stage, by rank.

    def run(self, extra: dict[str, Any], is_new: bool = False) -> None:
        """Write the files, and then the manifest. `is_new` says that the folder is this save's."""
        if self._world.is_alone:  # The others have saved this step without this rank.
            return
        self._prepare(extra, copies=False)
        if is_new:
            self._announce()
        self._finish(partial(self._files.write, self._own_file), is_new)

    def start(self, extra: dict[str, Any]) -> Callable[[], None]:
        """Write the files into a new folder from a thread. Return the function that ends that."""
        self._prepare(extra, copies=True)
        self._announce()
        thread = ThreadPoolExecutor(1, "bluefog checkpoint")  # The process waits for it at exit.
        writing = thread.submit(self._files.write, self._own_file)
        del self._files  # The thread then frees the copy.
        thread.shutdown(wait=False)
        return partial(self._finish, writing.result, is_new=True)

    def _prepare(self, extra: dict[str, Any], copies: bool) -> None:
        """Agree on a new subfolder, and collect this rank's state and the manifest's details."""
        with Call(world := self._world) as call:
            subfolder = "ranks-" + agree(call, "save_checkpoint", secrets.token_bytes(8)).hex()
        self._own_file = self._folder / subfolder / rank_file(world.rank)
        for each in self._optimizers:
            if isinstance(each, Wrapper):
                prepare_for_checkpoint(each._synchronizer, is_loading=False)
        has_groups, sharding = compare_layouts(self._modules, self._optimizers)
        self._details: dict[str, Any] = {"ranks": world.size, "folder": subfolder}
        if has_groups:
            self._details["has_groups"] = True
        if sharding is not None:
            self._details["sharding"] = sharding

        def collect() -> tuple[int, Faults]:
            self._files = RankFiles(self._modules, self._optimizers, extra, self._skips_frozen)
            self._details["format"] = self._files.format
            if copies:
                self._files.copy_to_host()
            texts = map(manifest.text_in, {self._folder, self._previous})
            return max(0, *map(manifest.serial_of, texts)), self._files.faults

        if error := self._run_stage(collect):
            raise error
        self._details["serial"] = max(serial for serial, _ in self._results.values())
        self._require_finite({rank: faults for rank, (_, faults) in self._results.items()})

    def _require_finite(self, faults: dict[int, Faults]) -> None:
        """Raise on all ranks, unless the faults may be by design, as `finite.py` explains."""
        names: set[str] = set().union(*faults.values())
        self._details["nonfinite"] = sorted(names)
        if not names:
            return
        refused = {name for each in faults.values() for name, is_fatal in each.items() if is_fatal}
        try:
            refused |= names.difference(Stored(self._previous, self._world).manifest["nonfinite"])
        except (FileNotFoundError, ValueError, KeyError):  # No earlier manifest lists its faults.
            if not refused:
                warn_once(f"{self._folder} gets NaN or infinity in {listing(names)}", stacklevel=5)
        if ranks := [rank for rank, each in faults.items() if refused.intersection(each)]:
            self.has_finite_ranks = len(ranks) < len(faults)
            raise FloatingPointError(
                f"nothing was saved to {self._folder}, because the ranks "
                f"{ranks[:_MOST_RANKS_NAMED]} have NaN or infinity in {listing(refused)}"
            )

    def _announce(self) -> None:
        """Write a manifest ahead of the files, so that a crash does not look like lost files."""
        make_folder = partial(self._own_file.parent.mkdir, parents=True, exist_ok=True)
        if error := self._run_stage(make_folder) or self._commit(unconfirmed=True):
            remove_everywhere(self._world, [self._folder])
            raise error

    def _finish(self, write: Callable[[], dict[str, int]], is_new: bool) -> None:
        """Wait for the files, confirm them in the manifest, and remove what is outdated."""
        older: set[Path] = set()
        new = self._own_file.parent

        def write_and_list() -> dict[str, int]:
            checksums = write()
            # List them now, or a rank that freezes and wakes up later could delete newer ones.
            older.update(x for x in self._folder.iterdir() if manifest.SUBFOLDER.fullmatch(x.name))
            return checksums

        if not (error := self._run_stage(write_and_list)):
            checksums = {name: x for each in self._results.values() for name, x in each.items()}
            error = self._commit(checksums=checksums)
        if not error:
            current().meter.checkpoint = "/".join(self._folder.parts[-2:])
            return remove_everywhere(self._world, sorted(older - {new}))
        if is_new:
            remove_everywhere(self._world, [self._folder])
        elif not any(gather(self._world, self._is_committed).values()):
            remove_everywhere(self._world, [new])
        raise error

    def _is_committed(self) -> bool:
        return self._details["folder"] in (manifest.text_in(self._folder) or "")

    def _commit(self, **entries: Any) -> Exception | None:
        """Replace the manifest on each disk, for the ranks that have ended the latest stage."""
        self._details["serial"] += 1
        lost = sorted(set(range(self._world.size)).difference(self._results))
        text = manifest.encode(self._details | {"lost": lost} | entries)

        def write() -> None:
            if manifest.serial_of(manifest.text_in(self._folder)) < self._details["serial"]:
                # A draft that is left behind in the subfolder is removed together with it.
                draft = self._own_file.with_name(f"manifest{self._world.rank}.draft")
                file = self._folder / manifest.MANIFEST
                manifest.write_atomically(file, lambda stream: stream.write(text), draft)

        # The first rank goes first. On a disk that it shares, the others then have nothing to do.
        is_first = self._world.rank == self._world.view.ranks[0]
        return self._run_stage(write if is_first else lambda: None) or self._run_stage(write)

    def _run_stage(self, action: Callable[[], Any]) -> Exception | None:
        """Run a function on all ranks. If it fails on any, return an error to raise on each."""
        error = None

        def attempt() -> dict[str, Any]:
            nonlocal error
            try:
                return {"result": action()}
            except Exception as raised:
                error = raised
                return _report_of(raised, self._world.rank)

        reports = gather(self._world, attempt)
        if not (failures := [each for each in reports.values() if "result" not in each]):
            self._results = {rank: each["result"] for rank, each in reports.items()}
            return None
        places = ", ".join(each["place"] for each in failures[:_MOST_RANKS_NAMED])
        message = f"save_checkpoint to {self._folder} failed for {places}"
        number = failures[0]["errno"]
        shared = MismatchError(message) if number is None else OSError(number, message)
        shared.__cause__ = error
        return error if error and number is None else shared


def _report_of(error: Exception, rank: int) -> dict[str, Any]:
    # torch.save hides a failed write behind a RuntimeError of its own.
    cause = error.__context__ if isinstance(error, RuntimeError) else error
    number = cause.errno if isinstance(cause, OSError) else None
    text = f"{type(error).__name__}: {error}" if number is None else os.strerror(number)
    return {"errno": number, "place": f"rank {rank} on {socket.gethostname()} ({text})"}


def remove_everywhere(world: Group, folders: list[Path]) -> None:
    """Remove some folders from each disk. One rank of a machine begins, and the others check."""
    for is_turn in (world.view.local[0] == world.rank, True):
        with Call(world) as call:
            for folder in folders if is_turn else ():
                with contextlib.suppress(OSError):  # What a crash leaves is then no checkpoint.
                    (folder / manifest.MANIFEST).unlink()
                shutil.rmtree(folder, ignore_errors=True)
            agree(call, "save_checkpoint, tidied")


def compare_layouts(
    modules: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
) -> tuple[bool, int | None]:
    """Return whether any rank trains in a group, and a checksum of the sharding if there is any."""
    replica = sharded_replica(modules)
    own = 0 if replica is None else 1 + zlib.crc32(f"{replica.ranks} {replica.shard}".encode())
    is_grouped = replica is None and group_of(optimizers) not in (None, current().world)
    grouped, shardings = zip(*gather_rows(current().world, [is_grouped, own]).values(), strict=True)
    return any(grouped), zlib.crc32(repr(shardings).encode()) if any(shardings) else None


def group_of(optimizers: list[torch.optim.Optimizer]) -> Group | None:
    """Return the smallest group that the script has given to the optimizers."""
    groups = [each._synchronizer.group for each in optimizers if isinstance(each, Wrapper)]
    given = [each for each in groups if each not in current().replica_groups.values()]
    return min(given, key=lambda group: group.size, default=None)
