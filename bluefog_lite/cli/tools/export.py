"""Writes the mean of a checkpoint's models to a safetensors file, without starting a job.

The names are those of the model's state dict, without the prefixes of DistributedDataParallel and
torch.compile. If the checkpoint has several modules, each name begins with the module's number.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bluefog_lite.checkpoint.stored import Stored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, or a manager's folder for its latest one")
    add("output", type=Path, metavar="OUT.safetensors")
    add("--ranks", type=int, nargs="+", metavar="RANK", help="average only these ranks' models")


def run(arguments: argparse.Namespace) -> int:
    import torch
    from safetensors.torch import save_file

    from bluefog_lite.checkpoint.files import read
    from bluefog_lite.checkpoint.mean import mean_state
    from bluefog_lite.checkpoint.stored import rank_file
    from bluefog_lite.replica.values import decoded

    if not arguments.output.parent.is_dir() or arguments.output.is_dir():
        raise ValueError(f"{arguments.output} must be a file in a folder that exists")
    stored = _choose_checkpoint(arguments.checkpoint, arguments.ranks)
    ranks, whole = _choose_ranks(stored.manifest, arguments.ranks), torch.empty(0)
    with stored.opened() as path_of:
        states = [read(path_of(rank_file(rank)), allow_unknown=True) for rank in ranks]
        state = mean_state(states, path_of, lambda place: whole if place[0] == "models" else None)
    tensors, models = {}, state["models"]
    for index, values in enumerate(models):
        prefix = state["prefixes"][index] if "prefixes" in state else ""
        for name, value in values.items():
            name = name.replace("_orig_mod.", "").removeprefix(prefix)
            if isinstance(value, torch.Tensor):
                # The format refuses tensors that are sparse, share memory or are not contiguous.
                value = decoded(value).to_dense().clone(memory_format=torch.contiguous_format)
                tensors[f"{index}.{name}" if len(models) > 1 else name] = value
            else:
                print(f"{name} is left out, because it is not a tensor.")
    save_file(tensors, arguments.output, metadata={"format": "pt"})
    origin = f"{len(ranks)} ranks in {stored.folder}"
    print(f"Wrote {len(tensors)} tensors to {arguments.output}, from {origin}.")
    if stored.absent:
        print(f"That is the mean of the ranks {ranks}. The files of {stored.absent} are not here.")
    if frozen := sum(map(len, state.get("left_out", ()))):
        print(f"The checkpoint lacks {frozen} frozen tensors, so load the file with strict=False.")
    return 0


def _choose_checkpoint(given: Path, ranks: list[int] | None) -> "Stored":
    """Return the checkpoint in the folder, or else the latest whole one in its subfolders."""
    from bluefog_lite.checkpoint.files import checksum
    from bluefog_lite.checkpoint.manager import latest_whole, serials_in
    from bluefog_lite.checkpoint.manifest import MANIFEST
    from bluefog_lite.checkpoint.stored import Stored

    def find(folder: Path) -> Stored:
        stored = Stored(folder, None)
        chosen = _choose_ranks(stored.manifest, ranks)
        return stored.check(chosen) if ranks else stored.check(may_lack_replicas=True)

    checksum.cache_clear()
    own_states = given / "gossip", Path(f"{given}.gossip")  # The integrations write these.
    given = next(filter(Path.is_dir, own_states), given)
    if (given / MANIFEST).is_file() or not (serials := serials_in(given, None)):
        return find(given).require_finite()
    _, latest, problems = latest_whole(given, serials, find)
    for step, problem in problems.items():
        print(f"Step {step} is passed over: {problem}", file=sys.stderr)
    if latest is None:
        raise FileNotFoundError(f"there is no checkpoint in {given}")
    return latest


def _choose_ranks(manifest: dict[str, Any], ranks: list[int] | None) -> list[int]:
    from bluefog_lite.checkpoint.manifest import saved_ranks

    saved = saved_ranks(manifest)
    if ranks is None and manifest.get("has_groups"):
        raise ValueError("the ranks trained in groups, so name one group's members with --ranks")
    if unknown := set(ranks or ()).difference(saved):
        raise ValueError(f"the checkpoint has no rank {min(unknown)}")
    return sorted(set(ranks or saved))
