"""Keeps the latest checkpoints of a long run, each in a folder named after its step.

A save in the background needs no communication from its thread. The manifest is written at once,
and each rank's file appears when it is whole. Such a checkpoint counts only if all files are there,
and older ones are deleted only when all ranks have confirmed that.
"""

import json
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bluefog_lite.backends.host.gathering import allgather_bytes
from bluefog_lite.checkpoint import saving as checkpoints
from bluefog_lite.checkpoint.files import MANIFEST
from bluefog_lite.checkpoint.saving import Directory, Optimizers
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call
from bluefog_lite.optim.agreement import gather_rows
from bluefog_lite.optim.elastic.admission import training_loop
from bluefog_lite.optim.models import Models, modules_of
from bluefog_lite.runtime.state import current
from bluefog_lite.topology.families import whole_number

_NAME = "of CheckpointManager"


class CheckpointManager:
    """A checkpoint manager saves a run at many steps, keeps the last few, and resumes the latest.

    All ranks must call each of its methods. Each checkpoint is a subfolder, such as `step-100`,
    which `load_checkpoint` and `bluefog export` can read too. As a context manager, it waits for
    the last save at the end of the block.

    Args:
        directory: The folder for the checkpoints, which is created if necessary.
        model: The module, or a list of modules, to save and restore.
        optimizer: The optimizer, or a list of optimizers, to save and restore.
        keep_last: The number of checkpoints to keep, or None to keep all.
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
        self._optimizers = checkpoints.optimizers_of(optimizer)
        self._keep_last = None if keep_last is None else whole_number("keep_last", keep_last, 1)
        self._is_background, self._skips_frozen = bool(background), bool(skip_frozen)
        self._pending: tuple[int, Callable[[], None]] | None = None  # A step, and how to end it.
        self._unfinished: set[int] = set()

    @guarded
    def save(self, step: int, **extra: Any) -> None:
        """Save a checkpoint, after waiting for the previous one.

        Args:
            step: The number of the checkpoint, which must be the same on all ranks. An existing
                checkpoint of this step is replaced, and that is never done in the background.
            **extra: Further values for `resume` to return, as in `save_checkpoint`.

        Raises:
            OSError: On every rank, if any rank cannot write. For a save in the background, the
                next call of any method raises it. The older checkpoints stay.
        """
        self.wait()
        if (world := current().world).is_alone:  # The others have saved this step.
            return
        with Call(world) as call:
            folder = folder_of(self._directory, step := whole_number("step", step, 0))
            agree(call, f"CheckpointManager.save of step {step}")
        is_new = not any(row[0] for row in gather_rows(world, [folder.exists()]).values())
        save = checkpoints.Save(folder, self._modules, self._optimizers, self._skips_frozen)
        loop = training_loop()
        # Asynchronous ranks pause for newcomers at different steps, and could not end a save there.
        is_free = any(each.synchronizer.is_asynchronous for each in loop.optimizers)
        try:
            if self._is_background and is_new and not (is_free and loop.is_elastic):
                self._pending = step, save.start({"step": step, **extra})
                loop.managers[str(self._directory)] = self
                return
            save.run({"step": step, **extra})
        except (OSError, TypeError):
            self._unfinished |= {step} if is_new else set()
            raise
        self._delete_older_than(step)

    @guarded
    def wait(self) -> None:
        """Wait until a save in the background has ended on all ranks."""
        if self._pending is not None:
            (step, finish), self._pending = self._pending, None
            self._unfinished.add(step)
            finish()
            self._delete_older_than(step)

    @guarded
    def steps(self) -> list[int]:
        """Return the steps of the checkpoints in the folder, in ascending order."""
        self.wait()
        own = json.dumps(steps_in(self._directory)).encode()
        lists = map(json.loads, allgather_bytes(current().world, own, _NAME))
        return sorted(set().union(*lists) - self._unfinished)

    @guarded
    def resume(self) -> dict[str, Any] | None:
        """Load the latest complete checkpoint, as `load_checkpoint` does.

        A later one that a crash has left unfinished is passed over with a warning.

        Returns:
            The extras that were given to `save`, and the step under the key "step". If there is no
            checkpoint, the result is None.

        Raises:
            FileNotFoundError: If files are missing from a checkpoint that was finished, and none is
                complete. The ranks then probably do not see the disks that they saved to.
        """
        checkpoints.refuse_on_a_late_rank()
        if (self._directory / MANIFEST).exists():
            raise ValueError(f"{self._directory} is a single checkpoint: use bf.load_checkpoint")
        steps, damaged = self.steps(), []
        for step in reversed(steps):
            folder = folder_of(self._directory, step)
            is_complete = checkpoints.is_complete(folder, self._modules, self._optimizers)
            if is_complete:
                self._pass_over(steps[steps.index(step) + 1 :])
                return checkpoints.load_checkpoint(folder, self._modules, self._optimizers)
            damaged += [] if is_complete is None else [step]
        if damaged:
            raise FileNotFoundError(
                f"in {self._directory}, some rank lacks its files of the steps {damaged}"
            )
        self._pass_over(steps)
        return None

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:  # After an error the peers may be elsewhere. The thread still ends.
            self.wait()

    def _pass_over(self, steps: list[int]) -> None:
        self._unfinished.update(steps)
        world = current().world
        if steps and world.rank == world.view.ranks[0]:
            problem = f"the checkpoints of the steps {steps} in {self._directory} are unfinished"
            warnings.warn(problem, stacklevel=4)

    def _delete_older_than(self, step: int) -> None:
        """Tidy up after a save. Later steps stay, since they may be from another run."""
        self._unfinished.discard(step)
        with Call(world := current().world) as call:
            if call.view.local[0] == world.rank:  # Each machine may have its own disk.
                found = [each for each in steps_in(self._directory) if each <= step]
                kept = [each for each in found if each not in self._unfinished]
                for old in set(found).difference(kept[-(self._keep_last or 0) :]):
                    (folder_of(self._directory, old) / MANIFEST).unlink(missing_ok=True)
                    shutil.rmtree(folder_of(self._directory, old), ignore_errors=True)
            agree(call, "CheckpointManager, tidied")


def folder_of(directory: Path, step: int) -> Path:
    return directory / f"step-{step}"


def steps_in(directory: Path) -> list[int]:
    """Return the steps of the folders that a manager has made, complete or not."""
    matches = (re.fullmatch(r"step-(0|[1-9]\d*)", each.name) for each in directory.glob("step-*/"))
    return sorted(int(match[1]) for match in matches if match)
