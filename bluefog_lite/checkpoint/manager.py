"""Keeps the latest checkpoints of a long run, each in a folder named after its step.

A save in the background needs no communication from its thread. The manifest is written at once,
and each rank's file appears when it is whole. Such a checkpoint counts only if all files are there,
and older ones are deleted only when all ranks have confirmed that.

The *latest* checkpoint is the one that was saved last. After a run has gone back to an earlier
step, that is not the one with the highest step.
"""

import itertools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bluefog_lite.arguments import whole_number
from bluefog_lite.checkpoint import manifest, saving
from bluefog_lite.checkpoint.finite import listing
from bluefog_lite.checkpoint.loading import Load, find
from bluefog_lite.checkpoint.saving import Directory, Optimizers, Save, warn_once
from bluefog_lite.checkpoint.stored import UNUSABLE, Stored, UnfinishedError, gather
from bluefog_lite.elastic.admission import training_loop
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.replica.tensors import Models, modules_of
from bluefog_lite.runtime.state import current

_FIRST_TIMESTAMP = 10**15  # The integrations number their checkpoints by the time.


class CheckpointManager:
    """A checkpoint manager saves a run at many steps, keeps the last few, and resumes the latest.

    All ranks must call each of its methods. Each checkpoint is a subfolder, such as `step-100`,
    which `load_checkpoint` and `bluefog export` can read too. As a context manager, it waits for
    the last save at the end of the block.

    Args:
        directory: The folder for the checkpoints, which is created if necessary.
        model: The module, or a list of modules, to save and restore.
        optimizer: The optimizer, or a list of optimizers, to save and restore.
        keep_last: The number of whole checkpoints to keep, or None to keep all.
        background: Whether `save` returns as soon as it has copied the state to host memory. The
            files are then written while training goes on.
        skip_frozen: Whether to leave out the parameters that are frozen and have never been
            trained. The script must then restore those itself, as from a pretrained model.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1)
        ...     optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        ...     with bf.CheckpointManager("run", model, optimizer, keep_last=2) as manager:
        ...         assert manager.resume() is None
        ...         for step in (10, 20, 30):
        ...             manager.save(step, epoch=step // 20)
        ...     return manager.steps(), manager.resume()
        >>> bf.simulate(main, 2)[0]
        ([20, 30], {'step': 30, 'epoch': 1})
    """

    def __init__(
        self,
        directory: Directory,
        model: Models,
        optimizer: Optimizers,
        *,
        keep_last: int | None = 3,
        background: bool = False,
        skip_frozen: bool = False,
    ) -> None:
        self._directory, self._modules = Path(directory), modules_of(model)
        self._optimizers = saving.optimizers_of(optimizer)
        self._keep_last = None if keep_last is None else whole_number("keep_last", keep_last, 1)
        self._is_background, self._skips_frozen = bool(background), bool(skip_frozen)
        self._pending: tuple[int, Callable[[], None]] | None = None  # A step, and how to end it.
        self._passed_over: set[int] = set()
        self._has_skipped = False  # Whether the last save was left out for NaN or infinity.
        if current().world.is_alone:
            self._warn_of_a_later_checkpoint()

    def _warn_of_a_later_checkpoint(self) -> None:
        """Tell a newcomer if the job has been started from an older checkpoint than its own."""
        own = max(serials_in(self._directory, None), default=0)
        taken = [each.steps_taken for each in self._optimizers if hasattr(each, "steps_taken")]
        if taken and max(taken) < own < _FIRST_TIMESTAMP:
            warnings.warn(
                f"this host has step {own} in {self._directory}, but takes the state of the job, "
                f"which is at step {max(taken)}. To go on from step {own}, start the job here.",
                stacklevel=3,
            )

    @guarded
    def save(self, step: int, **extra: Any) -> None:
        """Save a checkpoint, after waiting for the previous one.

        The next `resume` goes on from it, even if an earlier run has left higher steps in the
        folder. Those are kept until this run has passed them.

        Args:
            step: The number of the checkpoint, which must be the same on all ranks. An existing
                checkpoint of this step is replaced, and that is never done in the background.
            **extra: Further values for `resume` to return, as in `save_checkpoint`.

        Raises:
            OSError: On every rank, if any rank cannot write. For a save in the background, the
                next call of any method raises it. The older checkpoints stay.
            FloatingPointError: As in `save_checkpoint`. If only some ranks have NaN or infinity,
                they may yet recover, so one save is first left out with a warning.
        """
        self.wait()
        if (world := current().world).is_alone:  # The others have saved this step.
            return
        with Call(world) as call:
            folder = folder_of(self._directory, step := whole_number("step", step, 0))
            agree(call, f"CheckpointManager.save of step {step}")
        serials = serials_in(self._directory, world)
        latest = max(serials, key=lambda each: (serials[each], each), default=step)
        previous = folder_of(self._directory, latest)
        save = Save(folder, self._modules, self._optimizers, self._skips_frozen, previous)
        is_new, loop = step not in serials, training_loop()
        # Asynchronous ranks pause for newcomers at different steps, and could not end a save there.
        is_free = any(each.synchronizer.is_asynchronous for each in loop.optimizers)
        try:
            if self._is_background and is_new and not (is_free and loop.is_elastic):
                self._pending = step, save.start({"step": step, **extra})
                loop.managers[str(self._directory)] = self
            else:
                save.run({"step": step, **extra}, is_new)
        except FloatingPointError as error:
            if self._has_skipped or not save.has_finite_ranks:
                raise
            self._has_skipped = True
            return warn_once(str(error), stacklevel=3)
        self._has_skipped = False
        if latest > step and latest not in self._passed_over:
            problem = f"{self._directory} holds step {latest} of an earlier run, on some host. "
            warn_once(f"{problem}It is kept, but resume() now takes step {step}.", stacklevel=3)
        if self._pending is None:
            self._delete_older_than(step)

    @guarded
    def wait(self) -> None:
        """Wait until a save in the background has ended on all ranks."""
        if self._pending is not None:
            (step, finish), self._pending = self._pending, None
            finish()
            self._delete_older_than(step)

    @guarded
    def steps(self) -> list[int]:
        """Return the steps of the checkpoints in the folder, in ascending order."""
        self.wait()
        serials = serials_in(self._directory, current().world)
        return sorted({x for x in serials if serials[x] != manifest.ABSENT} - self._passed_over)

    @guarded
    def resume(self) -> dict[str, Any] | None:
        """Load the latest whole checkpoint, as `load_checkpoint` does.

        A later one is passed over with a warning if it is unfinished, damaged or not finite. If
        hosts are absent with their disks, the replicas of the others are enough.

        Returns:
            The extras that were given to `save`, and the step under the key "step". If no save has
            ever ended in this folder, the result is None.

        Raises:
            FileNotFoundError: If no checkpoint is whole, and the latest has no whole replica.
            ValueError: If no checkpoint is whole, and the latest is damaged or not finite.
        """
        load, world = Load(self._modules, self._optimizers), current().world
        self.wait()
        if any(gather(world, (self._directory / manifest.MANIFEST).exists).values()):
            raise ValueError(f"{self._directory} is a single checkpoint: use bf.load_checkpoint")
        serials = serials_in(self._directory, world)
        step, stored, problems = latest_whole(self._directory, serials, find)
        self._passed_over = set(problems)
        if problems:
            steps, reasons = sorted(problems), "; ".join(map(str, problems.values()))
            warn_once(f"the steps {steps} are unfinished or damaged: {reasons}", stacklevel=3)
        if stored is None:
            return None
        if higher := sorted(each for each in serials if each > step and each not in problems):
            problem = f"{stored.folder} was saved after the steps {higher} of an earlier run"
            warn_once(f"{problem}. Those need bf.load_checkpoint.", stacklevel=3)
        return load.run(stored)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:  # After an error the peers may be elsewhere. The thread still ends.
            self.wait()

    def _delete_older_than(self, step: int) -> None:
        """Delete what precedes the last few whole checkpoints, except for higher steps."""
        self._passed_over.discard(step)
        if self._keep_last is None:
            return
        serials = serials_in(self._directory, world := current().world)
        lower = [each for each in _latest_first(serials) if each < step]
        if len(lower) < self._keep_last:
            return
        kept = 1
        while lower and kept < self._keep_last:
            kept += self._is_whole(lower.pop(0))
        saving.remove_everywhere(world, [folder_of(self._directory, each) for each in lower])

    def _is_whole(self, step: int) -> bool:
        try:
            Stored(folder_of(self._directory, step), current().world).check().require_finite()
        except (FileNotFoundError, ValueError):
            return False
        return True


def folder_of(directory: Path, step: int) -> Path:
    return directory / f"step-{step}"


def serials_in(directory: Path, world: Group | None) -> dict[int, int]:
    """Return the serial number of each step's folder that any rank sees, whole or not."""

    def look() -> list[tuple[int, int]]:
        matches = (re.fullmatch(r"step-(0|[1-9]\d*)", x.name) for x in directory.glob("step-*/"))
        steps = sorted(int(match[1]) for match in matches if match)
        return [(x, manifest.serial_of(manifest.text_in(folder_of(directory, x)))) for x in steps]

    # Where the disks differ, the highest number comes last and prevails.
    return dict(sorted({(x, n) for each in gather(world, look).values() for x, n in each}))


def _latest_first(serials: dict[int, int]) -> list[int]:
    """Sort the steps. One without a readable manifest is taken to follow all lower steps."""

    def order(step: int) -> tuple[int, int]:
        if serials[step] >= 0:
            return serials[step], step
        return max(0, *(serial for each, serial in serials.items() if each <= step)), step

    return sorted(serials, key=order, reverse=True)


def latest_whole(
    directory: Path, serials: dict[int, int], find: Callable[[Path], Stored]
) -> tuple[int, Stored | None, dict[int, Exception]]:
    """Return the latest whole checkpoint's step, the checkpoint, and what is wrong with later ones.

    The checkpoint is None only if no save has ever ended. If all are unusable, this raises.
    """
    problems: dict[int, Exception] = {}
    steps = _latest_first(serials)
    for step, before in itertools.zip_longest(steps, steps[1:]):
        folder = folder_of(directory, step)
        try:
            stored = find(folder).require_finite()
            if stored.absent and before is not None:
                if _has_all_on_one_disk(find, folder_of(directory, before), stored.absent):
                    raise FileNotFoundError(f"{folder} lacks its files {listing(stored.missing)}")
                stored = find(folder)  # The ranks serve the files that they have checked last.
            return step, stored, problems
        except UNUSABLE as error:
            problems[step] = error
    if lost := [each for each in problems.values() if not isinstance(each, UnfinishedError)]:
        kind = FileNotFoundError if isinstance(lost[0], FileNotFoundError) else ValueError
        reasons = "".join(f"\n  {each}" for each in lost)
        raise kind(f"no checkpoint in {directory} is whole, so repair or remove them:{reasons}")
    return 0, None, problems


def _has_all_on_one_disk(find: Callable[[Path], Stored], folder: Path, ranks: list[int]) -> bool:
    """Return whether those ranks had saved to a shared folder, so no absent host is to blame."""
    try:
        stored = find(folder).require_finite()
    except UNUSABLE:
        return False
    return stored.is_on_one_disk and set(ranks) <= set(manifest.saved_ranks(stored.manifest))
