"""Restores every rank's training state. Nothing changes until all ranks have read their part."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bluefog_lite.api.parameters import WRAPPER_KEY
from bluefog_lite.checkpoint import files, names, resizing, saving
from bluefog_lite.checkpoint.manifest import saved_ranks
from bluefog_lite.checkpoint.mean import mean_state
from bluefog_lite.checkpoint.shards import ModelFor, Place, State, key_of, owner, read_shards
from bluefog_lite.checkpoint.stored import NonfiniteError, Stored, rank_file
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import JoinError
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.optim.saved_state import prepare_for_checkpoint
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.replica.agreement import gather_rows
from bluefog_lite.replica.chain import parameters_of
from bluefog_lite.replica.sharding import from_shard, sharded_replica
from bluefog_lite.replica.tensors import Models, modules_of
from bluefog_lite.replica.values import unmapped
from bluefog_lite.runtime import generators
from bluefog_lite.runtime.state import current


@guarded
def load_checkpoint(
    directory: saving.Directory, model: Models, optimizer: saving.Optimizers | None = None
) -> dict[str, Any]:
    """Restore every rank's training state from a checkpoint that `save_checkpoint` wrote.

    All ranks must call this function. On the same number of ranks, each rank gets back its own
    model, optimizer state and random generators.

    On another number of ranks, or with another sharding, all ranks start from the mean of the saved
    states, with the first rank's step count and extras, and a warning says so. Optimizers with a
    ``group`` need the same number of ranks. A group with a member that had been lost starts from
    that group's mean, and in changed groups each rank keeps its own model.

    A rank fetches the files that its host lacks from a peer. If no host has the files of some
    replicas, all ranks start from the mean of the others, with a warning. All files are checked
    before anything is loaded. The model may be compiled or under DDP, whether or not the saved one
    was.

    Args:
        directory: The folder that was given to `save_checkpoint`.
        model: The module, or a list of modules, to load the values into.
        optimizer: The optimizer, or a list of them, to load the state into. With None, no optimizer
            is restored.

    Returns:
        The extra keyword arguments that were given to `save_checkpoint`.

    Raises:
        FileNotFoundError: If the folder holds no checkpoint, or no whole replica.
        ValueError: If a file is damaged, or if the checkpoint has a newer format or
            another number of modules or optimizers.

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
    with Call(current().world) as call:
        load = Load(modules_of(model), saving.optimizers_of([] if optimizer is None else optimizer))
        agree(call, "load_checkpoint")
    stored = find(Path(directory))
    try:
        stored.require_finite()
    except NonfiniteError as error:
        saving.warn_once(str(error), stacklevel=3)
    return load.run(stored)


@guarded
def load_whole(
    folder: Path, modules: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
) -> dict[str, Any]:
    """Load a checkpoint only if all replicas are there, for a caller that has their mean anyway."""
    return Load(modules, optimizers).run(find(folder, may_lack_replicas=False))


def find(folder: Path, may_lack_replicas: bool = True) -> Stored:
    """Return the checkpoint in a folder, after checking all of its files anew."""
    files.checksum.cache_clear()
    return Stored(folder, current().world).check(None, may_lack_replicas)


class Load:
    """Loads a checkpoint into some modules and optimizers. All ranks must call `run`."""

    def __init__(
        self, modules: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
    ) -> None:
        self._world, self._modules, self._optimizers = current().world, modules, optimizers
        if self._world.is_alone:
            raise JoinError(
                "a rank that joins late gets its state from a live rank, and not from a "
                "checkpoint. Load only `if not bf.joined_late()`, and begin at "
                "optimizer.steps_taken."
            )
        self._positions = names.positions_of(modules, optimizers)
        self._wrappers = {i: x for i, x in enumerate(optimizers) if isinstance(x, Wrapper)}
        replica = sharded_replica(modules)
        self._shard = None if replica is None else replica.shard

    def run(self, stored: Stored) -> dict[str, Any]:
        """Load what `find` has returned, and return the extras."""
        manifest, folder = stored.manifest, stored.folder
        sharding = saving.compare_layouts(self._modules, self._optimizers)[1]
        with Call(self._world) as call, stored.opened() as path_of:
            group = saving.group_of(self._optimizers)
            owners, is_own, peers = _choose_files(stored, sharding, group)
            states = [files.read(path_of(rank_file(rank))) for rank in owners]
            self._check_counts(states[0], folder)
            models = [module.state_dict() for module in self._modules]
            model_for = self._sharding_of(models, folder)
            if is_own:
                state = _with_shards(states[0], path_of, model_for)
            else:
                state = self._mean_state(states, path_of, model_for)
                # The job is the same, and only some of its ranks were down at the save.
                if manifest["ranks"] == self._world.size and self._world.rank in owners:
                    own = states[owners.index(self._world.rank)]
                    resizing.restore_local_groups(state, own, self._positions)
            for index, live in enumerate(models):
                left_out = state["left_out"][index] if "left_out" in state else []
                state["models"][index] = names.renamed(state["models"][index], live, left_out)
            agree(call, "load_checkpoint, read")
        self._follow_new_groups(state)
        self._apply(state)
        if is_own:
            generators.set_state(state["random"])
        else:
            resizing.reseed(state["random"])
            if self._world.rank == peers[0]:
                warnings.warn(_why_the_mean(stored, owners, len(peers)), stacklevel=4)
        extra: dict[str, Any] = unmapped(state["extra"])
        return extra

    def _check_counts(self, state: State, folder: Path) -> None:
        if (saved := len(state["models"])) != len(self._modules):
            raise ValueError(f"{folder} holds {saved} models, not {len(self._modules)}")
        if self._optimizers and (saved := len(state["optimizers"])) != len(self._optimizers):
            raise ValueError(f"{folder} holds {saved} optimizers, not {len(self._optimizers)}")

    def _sharding_of(self, models: list[State], folder: Path) -> ModelFor:
        """Return a function that gives the live tensor whose sharding a saved one must get."""
        by_name = [{names.bare(name): x for name, x in each.items()} | each for each in models]
        parameters = list(map(parameters_of, self._optimizers))

        def model_for(place: Place) -> Any:
            kind, index, key, *_ = place
            try:
                if kind == "models":
                    return by_name[index][key if key in models[index] else names.bare(key)]
                return parameters[index][key] if parameters else None
            except LookupError:
                raise ValueError(f"{folder} holds {place}, which this run lacks") from None

        return model_for

    def _mean_state(
        self, states: list[State], path_of: Callable[[str], Path], model_for: ModelFor
    ) -> State:
        positions = self._positions if self._optimizers else None
        state = mean_state(states, path_of, model_for, positions)
        for index, wrapper in self._wrappers.items():
            owns = [each["optimizers"][index].get(WRAPPER_KEY) for each in states]
            if all(owns):
                parts = list(map(resizing.portable, owns))
                if "sharded" in state:
                    parts = resizing.for_own_shard(parts, states, index, wrapper, self._shard)
                own = resizing.wrapper_state(owns, parts, wrapper)
                state["optimizers"][index][WRAPPER_KEY] = own
        return state

    def _follow_new_groups(self, state: State) -> None:
        """If an optimizer's peers have changed, keep only what is valid among any ranks."""
        for index, wrapper in self._wrappers.items():
            saved, group = state["optimizers"][index], wrapper._synchronizer.group
            own = saved.get(WRAPPER_KEY)
            has_changed = bool(own) and own.get("group") != resizing.group_entry(wrapper)
            counters = [(own or {}).get(key, 0) for key in resizing.COUNTERS]
            rows = list(gather_rows(group, [has_changed, *counters]).values())
            if own and any(row[0] for row in rows):
                if group.rank == group.view.ranks[0]:
                    problem = "this state is from another group, so gossip keeps only a part of it"
                    warnings.warn(problem, stacklevel=5)
                own = resizing.wrapper_state([own], [resizing.portable(own)], wrapper)
                saved[WRAPPER_KEY] = own | dict(zip(resizing.COUNTERS, rows[0][1:], strict=True))

    def _apply(self, state: State) -> None:
        for wrapper in self._wrappers.values():
            prepare_for_checkpoint(wrapper._synchronizer, is_loading=True)
        for module, values in zip(self._modules, state["models"], strict=True):
            module.load_state_dict(values)
        for each, values in zip(self._optimizers, state["optimizers"], strict=False):
            # After a rank was lost, a file may rightly be loaded under another rank's number.
            values.get(WRAPPER_KEY, {}).pop("rank", None)
            each.load_state_dict(unmapped(values))


def _why_the_mean(stored: Stored, owners: list[int], ranks: int) -> str:
    if stored.absent:
        return (
            f"no host has the files of the ranks {sorted(stored.absent)} in {stored.folder}, or "
            f"those that do have yet to join: all start from the mean of the ranks {owners}"
        )
    is_sharded = "sharding" in stored.manifest
    origin = "another sharding" if is_sharded else f"{len(owners)} ranks, not {ranks}"
    return f"{stored.folder} is from {origin}: all start from their mean"


def _with_shards(state: State, path_of: Callable[[str], Path], model_for: ModelFor) -> State:
    """Put the DTensors back into a rank's own state."""
    if "sharded" in state:
        for place, tensor in read_shards(state, path_of(state["replica"]), model_for):
            if (encoded := state.get("encoded", {}).get(key_of(place))) is not None:
                tensor = from_shard(unmapped(encoded), tensor)
            owner(state, place)[place[-1]] = tensor
    return state


def _choose_files(
    stored: Stored, sharding: int | None, group: Group | None
) -> tuple[list[int], bool, list[int]]:
    """Return whose files this rank reads, whether that is one file for it alone, and its peers.

    Otherwise the peers, which are the live ranks that train together, all start from the mean.
    """
    manifest, folder = stored.manifest, stored.folder
    world, saved = current().world, saved_ranks(manifest)
    live = list(world.view.ranks)
    if sharding is not None and "sharding" not in manifest:
        raise ValueError(f"{folder} is not from a sharded model: load it before fully_shard")
    if not manifest.get("has_groups"):
        is_own = len(saved) == len(live) and manifest.get("sharding") == sharding
        is_own = is_own and not stored.absent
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
