"""What all integrations do in the same way."""

import contextlib
import inspect
import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import bluefog_lite as bf

_MARK, _HAS_GOSSIPED = "gossip_checkpoint", "_bluefog_has_gossiped"


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Refuse unknown options at once, and not only when training starts."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"gossip must be a dict of options, not {type(options).__name__}")
    known = list(inspect.signature(bf.DistributedOptimizer).parameters)[2:]
    for name in set(options or ()).difference(known):
        raise TypeError(f"{name!r} is not an option of gossip. The options are {', '.join(known)}.")
    return dict(options or {})


def is_elastic() -> bool:
    """Return whether ranks may come and go. The stack then sees only its own process."""
    return bool(os.environ.get("BLUEFOG_SECRET"))


def join_job(processes: int, may_be_elastic: bool = False) -> None:
    """Call `bf.init` unless the script has, and check that the stack sees the same processes."""
    if not bf.is_initialized():
        bf.init()
    if is_elastic() and not (may_be_elastic and processes == 1):
        raise ValueError(
            "ranks that come and go need GossipTrainer or a bare loop, and here no --replica-size"
        )
    if bf.size() != processes and not is_elastic():
        raise ValueError(
            f"the job has {bf.size()} ranks, but the training stack sees {processes}, so the ranks "
            "would not get their own data. Start the script with bfrun or torchrun."
        )


def modules_trained_by(optimizer: Any, modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    return [each for each in modules if not trained.isdisjoint(map(id, each.parameters()))]


@contextlib.contextmanager
def no_sync(optimizers: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as blocks:
        for optimizer in optimizers:
            blocks.enter_context(optimizer.no_sync())
        yield


def figures_to_log(optimizers: Sequence[Any]) -> dict[str, float]:
    """Return the optimizers' `gossip_stats`, with names such as "gossip/round"."""
    return {
        f"gossip{index or ''}/{name}": value
        for index, optimizer in enumerate(optimizers)
        for name, value in optimizer.gossip_stats().items()
        if name != "step" and not math.isnan(value)
    }


def wrap(optimizer: Any, modules: list[torch.nn.Module], options: dict[str, Any]) -> Any:
    """Make the optimizer distributed. A model that has gossiped before starts from its mean."""
    if options.get("broadcast", True):  # Otherwise all ranks but the first would lose their work.
        parameters = (each for module in modules for each in module.parameters())
        if trained := [each for each in parameters if hasattr(each, _HAS_GOSSIPED)]:
            bf.allreduce_parameters(trained, group=options.get("group"))
    wrapper = bf.DistributedOptimizer(optimizer, modules, **options)
    for group in optimizer.param_groups:
        for each in group["params"] if group.get("gossip", True) else ():
            if each.requires_grad:
                setattr(each, _HAS_GOSSIPED, True)
    return wrapper


def warn_if_nothing_gossips(optimizers: Iterable[Any], advice: str) -> None:
    if not list(optimizers) and bf.size() > 1:
        problem = f"no optimizer gossips, so each rank trains a model of its own. {advice}"
        warnings.warn(problem, stacklevel=3)


class OwnState(NamedTuple):
    """What differs between the ranks. It is saved in a folder beside the stack's checkpoint.

    A mark in the stack's optimizer states ties the two together. So a checkpoint that has been
    replaced, as by a run without gossip, is never resumed with the folder of the old one.

    Attributes:
        names: A description of the modules and optimizers, which must not change until the load.
    """

    modules: list[torch.nn.Module]
    optimizers: Sequence[Any]
    scaler: Any
    names: str = ""
    sampler: Any = None

    def new_mark(self) -> dict[str, Any]:
        """Return the entry for the stack's optimizer states. All ranks must call this."""
        times = bf.allgather(torch.tensor([time.time_ns()], device="cpu"))
        return {_MARK: [int(times[0]), self._description()]}

    @contextlib.contextmanager
    def marking(self) -> Iterator[dict[str, Any]]:
        """Add a new mark to each optimizer state that is taken within the block."""
        mark = self.new_mark()
        with contextlib.ExitStack() as hooks:
            for each in self.optimizers:
                register = each.optimizer.register_state_dict_post_hook
                hooks.enter_context(register(lambda _, state: state | mark))
            yield mark

    @contextlib.contextmanager
    def reading_mark(self) -> Iterator[dict[str, Any]]:
        """Yield a dict that gets the mark of any optimizer state that is loaded in the block."""
        mark: dict[str, Any] = {}
        with contextlib.ExitStack() as hooks:
            for each in self.optimizers:
                register = each.optimizer.register_load_state_dict_pre_hook
                hooks.enter_context(register(lambda _, x: mark.update({_MARK: x.pop(_MARK, None)})))
            yield mark

    def save(self, folder: Path, mark: dict[str, Any]) -> None:
        extras = {name: each.state_dict() for name, each in self._extras().items()}
        self._manager(folder).save(mark[_MARK][0], **extras)

    def load(self, folder: Path, mark: dict[str, Any]) -> None:
        """Undo `save`, after the stack has loaded its own checkpoint."""
        number, description = mark.get(_MARK) or (None, None)
        if description == self._description() and number in self._manager(folder).steps():
            extras = bf.load_checkpoint(folder / f"step-{number}", self.modules, self.optimizers)
            for name, each in self._extras().items():
                if extras.get(name):
                    each.load_state_dict(extras[name])
        elif bf.rank() == 0:
            problem = f"{folder} has no state for each rank that belongs to this checkpoint and "
            problem += "these models, so all ranks resume from the same state"
            warnings.warn(problem, stacklevel=2)

    def _extras(self) -> dict[str, Any]:
        parts = {"scaler": self.scaler, "sampler": self.sampler}
        return {name: each for name, each in parts.items() if each is not None}

    def _description(self) -> str:
        return f"{len(self.modules)} modules, {len(self.optimizers)} optimizers {self.names}"

    def _manager(self, folder: Path) -> Any:
        options: dict[str, Any] = {"keep_last": 1, "skip_frozen": True}
        return bf.CheckpointManager(folder, self.modules, self.optimizers, **options)
