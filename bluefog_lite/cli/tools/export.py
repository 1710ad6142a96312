"""Writes the mean of a checkpoint's models to a safetensors file, without starting a job.

The names are those of the model's state dict, without the prefixes of DistributedDataParallel and
torch.compile. If the checkpoint has several modules, each name begins with the module's number.
"""

import argparse
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint", type=Path, help="a checkpoint, or a CheckpointManager's folder for its latest"
    )
    add("output", type=Path, metavar="OUT.safetensors")
    add("--ranks", type=int, nargs="+", metavar="RANK", help="average only these ranks' models")


def run(arguments: argparse.Namespace) -> int:
    import torch
    from safetensors.torch import save_file

    from bluefog_lite.checkpoint import files as checkpoint_files

    if not arguments.output.parent.is_dir() or arguments.output.is_dir():
        raise ValueError(f"{arguments.output} must be a file in a folder that exists")
    folder, files = _choose_files(arguments.checkpoint, arguments.ranks)
    state = checkpoint_files.mean_state(files, with_optimizers=False)
    whole = torch.empty(0)
    checkpoint_files.read_shards(
        state, files[0].parent, lambda place: whole if place[0] == "models" else None
    )
    tensors, models = {}, state["models"]
    for index, values in enumerate(models):
        prefix = state["prefixes"][index] if "prefixes" in state else ""
        for name, value in values.items():
            name = name.replace("_orig_mod.", "").removeprefix(prefix)
            if isinstance(value, torch.Tensor):
                # The format refuses tensors that are sparse, share memory or are not contiguous.
                value = value.to_dense().clone(memory_format=torch.contiguous_format)
                tensors[f"{index}.{name}" if len(models) > 1 else name] = value
            else:
                print(f"{name} is left out, because it is not a tensor.")
    save_file(tensors, arguments.output, metadata={"format": "pt"})
    print(
        f"Wrote {len(tensors)} tensors to {arguments.output}, from {len(files)} ranks in {folder}."
    )
    if frozen := sum(map(len, state.get("left_out", ()))):
        print(f"The checkpoint lacks {frozen} frozen tensors, so load the file with strict=False.")
    return 0


def _choose_files(given: Path, ranks: list[int] | None) -> tuple[Path, list[Path]]:
    """Return the folder itself or its latest complete checkpoint, and the ranks' files there."""
    from bluefog_lite.checkpoint.files import MANIFEST, files_of, parse_manifest
    from bluefog_lite.checkpoint.manager import folder_of, steps_in

    problem = f"there is no checkpoint in {given}"
    own_states = given / "gossip", Path(f"{given}.gossip")  # The integrations write these.
    given = next(filter(Path.is_dir, own_states), given)
    for folder in [given, *(folder_of(given, step) for step in reversed(steps_in(given)))]:
        if (folder / MANIFEST).is_file():
            manifest = parse_manifest((folder / MANIFEST).read_bytes(), folder)
            files = files_of(folder, manifest, _choose_ranks(manifest, ranks))
            if not (missing := [each for each in files if not each.is_file()]):
                return folder, files
            problem = f"{missing[0]} is missing. Copy the files of all hosts into one folder."
    raise FileNotFoundError(problem)


def _choose_ranks(manifest: dict[str, Any], ranks: list[int] | None) -> list[int]:
    from bluefog_lite.checkpoint.files import saved_ranks

    saved = saved_ranks(manifest)
    if ranks is None and manifest.get("has_groups"):
        raise ValueError("the ranks trained in groups, so name one group's members with --ranks")
    if unknown := set(ranks or ()).difference(saved):
        raise ValueError(f"the checkpoint has no rank {min(unknown)}")
    return sorted(set(ranks or saved))
