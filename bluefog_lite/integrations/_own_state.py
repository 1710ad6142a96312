"""Saves what differs between the ranks, in a folder beside the stack's checkpoint.

The stack's own files hold the mean model and rank 0's other state, so they suit any trainer. A mark
in their optimizer states ties them to the folder. So a checkpoint that has been replaced, as by a
run without gossip, is never resumed with the folder of the old one.
"""

import contextlib
import io
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bluefog_lite as bf
from bluefog_lite.checkpoint.finite import diverged, listing
from bluefog_lite.checkpoint.loading import load_whole
from bluefog_lite.checkpoint.saving import warn_once
from bluefog_lite.integrations import _mean
from bluefog_lite.replica.agreement import checksum

MARK, _STEPS = "gossip_checkpoint", "gossip_steps"  # Keys in the stack's optimizer states.


class OwnState:
    """One save or load of each rank's own state. All ranks must call its methods.

    Args:
        names: A description of the modules and optimizers, which must not change until the load.
        extras: Objects with a state of plain data, by name. Those that are None are left out.

    Attributes:
        mark: The checkpoint's number and description, and then details that older ones lack.
    """

    def __init__(
        self, modules: _mean.Modules, optimizers: Sequence[Any], names: str = "", **extras: Any
    ) -> None:
        self.mark: list[Any] = []
        self.modules, self.optimizers = list(modules), list(optimizers)
        self._description = f"{len(modules)} modules, {len(optimizers)} optimizers {names}"
        self._steps: dict[Any, int] = {}  # What `reading_mark` has found, by optimizer.
        self._extras = {name: each for name, each in extras.items() if each is not None}

    def begin(self) -> None:
        """Give a new checkpoint its number."""
        times = bf.allgather(torch.tensor([time.time_ns()], device="cpu"))
        self.mark = [int(times[0]), self._description, {"ranks": len(times)}]

    def note_mean(self) -> None:
        """Record what the stack is saving, so that `load` can tell what a hook has changed.

        If any rank has NaN, raise before the stack replaces a file.
        """
        if not self.mark:  # This rank saves alone, or saves only weights.
            return
        names = diverged(self.modules, self.optimizers)
        if any(_mean.holds_on_any_rank([bool(names)])):
            place = listing(names) or "another rank's optimizer"
            raise FloatingPointError(f"nothing was saved, because there is NaN in {place}")
        options = [repr(_options_of(each)) for each in self.optimizers]
        self.mark[2] |= {"weights": self._checksums(), "options": options}

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Add the mark and the step count to each optimizer state that is taken in the block."""

        def write(optimizer: Any, _: Any, state: dict[str, Any]) -> dict[str, Any]:
            return state | {MARK: self.mark, _STEPS: optimizer.steps_taken}

        with contextlib.ExitStack() as hooks:
            for each in self.optimizers:
                register = each.optimizer.register_state_dict_post_hook
                hooks.enter_context(register(partial(write, each)))
            yield

    @contextlib.contextmanager
    def reading_mark(self) -> Iterator[None]:
        """Take both from any optimizer state that is loaded in the block."""

        def read(optimizer: Any, _: Any, state: dict[str, Any]) -> None:
            self.mark, self._steps[optimizer] = state.pop(MARK, []), state.pop(_STEPS, 0)

        with contextlib.ExitStack() as hooks:
            for each in self.optimizers:
                register = each.optimizer.register_load_state_dict_pre_hook
                hooks.enter_context(register(partial(read, each)))
            yield

    def save(self, folder: Path) -> None:
        """Save the modules, which must hold their own values, and the optimizers and extras."""
        # Frozen parameters differ if they are a moving average of the trained ones.
        are_equal = not _mean.differs_between_ranks(_mean.frozen_checksum(self.modules))
        manager = bf.CheckpointManager(
            folder, self.modules, self.optimizers, keep_last=1, skip_frozen=are_equal
        )
        manager.save(self.mark[0], **{name: x.state_dict() for name, x in self._extras.items()})
        if self.mark[0] not in manager.steps():  # A manager may skip a save, but a stack cannot.
            raise FloatingPointError(f"nothing was saved to {folder}, as a rank has diverged")

    def save_objects(self, folder: Path, states: Mapping[Any, Any]) -> None:
        """After `save`, add those states of the user's objects that differ between the ranks."""
        packed = {key: _packed(value) for key, value in states.items()}
        sums = {
            key: zlib.crc32(data, zlib.crc32(repr(key).encode())) for key, data in packed.items()
        }
        gathered = bf.allgather(torch.tensor(list(sums.values()), dtype=torch.int64, device="cpu"))
        counts, ranks = Counter(gathered.tolist()), self.mark[2]["ranks"]
        own = {
            key: torch.frombuffer(data, dtype=torch.uint8)
            for key, data in packed.items()
            if counts[sums[key]] < ranks
        }
        bf.save_checkpoint(_objects_in(folder, self.mark), [], [], objects=own)

    def load(self, folder: Path) -> None:
        """Undo `save`, after the stack has loaded its own checkpoint."""
        for optimizer, steps in self._steps.items():  # This remains if the folder is of no use.
            optimizer.load_state_dict(optimizer.optimizer.state_dict())
            optimizer._synchronizer.clock.steps = steps
        with _falling_back(folder), self._keeping_edits(folder):
            if self.mark[1:2] != [self._description]:
                raise ValueError("it belongs to another checkpoint or to other models")
            step = folder / f"step-{self.mark[0]}"
            extras = load_whole(step, self.modules, self.optimizers)
            for name, each in self._extras.items():
                if extras.get(name):
                    each.load_state_dict(extras[name])

    @contextlib.contextmanager
    def _keeping_edits(self, folder: Path) -> Iterator[None]:
        """Keep the weights and learning rates that a hook or an edit of the file has changed."""
        details = self.mark[2] if len(self.mark) > 2 else {}
        parameters, now = _mean.trained_parameters(self.modules), self._checksums()
        saved = details.get("weights", ())
        edited = {
            parameter: parameter.detach().clone()
            for parameter, new, old in zip(parameters, now, saved, strict=False)
            if new != old and len(now) == len(saved)
        }
        options = {
            each: _options_of(each)
            for each, old in zip(self.optimizers, details.get("options", ()), strict=False)
            if repr(_options_of(each)) != old
        }
        yield
        if edited:  # An edit of a safetensors file cannot be told from damage.
            warn_once(
                f"all ranks keep the loaded values of {len(edited)} tensors, which differ from the "
                f"saved ones. Unless you have edited them, {folder.parent} holds a damaged file.",
                stacklevel=1,
            )
        for parameter, values in edited.items():
            parameter.detach().copy_(values)
        for optimizer, groups in options.items():
            for group, loaded in zip(optimizer.param_groups, groups, strict=True):
                group.update(loaded)

    def _checksums(self) -> list[int]:
        return [checksum([each]) for each in _mean.trained_parameters(self.modules)]


def load_objects(folder: Path, mark: list[Any], weights_only: bool | None) -> dict[Any, Any]:
    """Undo `save_objects`. `weights_only` is what the stack uses for its own copy of them."""
    if len(mark) > 2 and mark[2]["ranks"] == len(bf.live_ranks()):
        with _falling_back(folder):
            packed = load_whole(_objects_in(folder, mark), [], [])["objects"]
            streams = {key: io.BytesIO(data.numpy().tobytes()) for key, data in packed.items()}
            return {
                key: torch.load(x, "cpu", weights_only=weights_only) for key, x in streams.items()
            }
    return {}


def _objects_in(folder: Path, mark: list[Any]) -> Path:
    return folder / f"step-{mark[0]}" / "objects"


def _packed(value: Any) -> memoryview:
    torch.save(value, stream := io.BytesIO())
    return stream.getbuffer()


def _options_of(optimizer: Any) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{key: each[key] for key in sorted(each) if key != "params"} for each in groups]


@contextlib.contextmanager
def _falling_back(folder: Path) -> Iterator[None]:
    """Go on with the stack's own files if the folder is missing or damaged."""
    try:
        yield
    except (bf.PeerLostError, bf.StallError):
        raise
    except Exception as error:
        problem = f"all ranks resume from the same state, since {folder} is of no use"
        warn_once(f"{problem}: {type(error).__name__}: {error}", stacklevel=1)
