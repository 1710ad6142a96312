"""Finds the latest whole checkpoint of a `Trainer`, which by itself takes the latest folder."""

import json
import re
import warnings
from pathlib import Path

import torch
from safetensors import safe_open

import bluefog_lite as bf
from bluefog_lite.checkpoint import files
from bluefog_lite.checkpoint.damage import check_archive

_CHECKSUMS = "weights_crc32.json"  # The other files are zip archives, which have their own.
_NONE, _ALL_DAMAGED = -1, -2


def write_checksums(folder: Path) -> None:
    (folder / _CHECKSUMS).write_text(json.dumps(_checksums(folder)))


def latest_whole(directory: Path) -> str | bool:
    """Return the folder to resume from, or True if there is none. All ranks must call this."""
    root, step = bf.live_ranks()[0], _NONE
    if bf.rank() == root:
        files.checksum.cache_clear()
        names = (re.fullmatch(r"checkpoint-(\d+)", each.name) for each in directory.glob("*/"))
        for found in sorted((int(match[1]) for match in names if match), reverse=True):
            if (damage := _damage_in(directory / f"checkpoint-{found}")) is None:
                step = found
                break
            step = _ALL_DAMAGED
            warnings.warn(f"the checkpoint of step {found} is passed over: {damage}", stacklevel=3)
    step = int(bf.broadcast(torch.tensor(step, device="cpu"), root))
    if step == _ALL_DAMAGED:
        raise ValueError(f"no checkpoint in {directory} is whole")
    return step == _NONE or str(directory / f"checkpoint-{step}")


def _damage_in(folder: Path) -> str | None:
    """Return what is wrong with the `Trainer`'s own files. It writes its state last."""
    file = folder / "trainer_state.json"
    try:
        json.loads(file.read_bytes())
        for file in sorted(folder.iterdir()):
            if file.suffix == ".safetensors":
                safe_open(file, "pt")
            elif file.suffix in (".pt", ".pth", ".bin"):
                check_archive(file)
        if (file := folder / _CHECKSUMS).exists():
            for name, _ in json.loads(file.read_bytes()).items() - _checksums(folder).items():
                return f"{folder / name} is damaged or missing"
    except Exception as error:
        return f"{file} cannot be read ({error})"
    return None


def _checksums(folder: Path) -> dict[str, int]:
    return {x.name: files.checksum(x, files.stamp(x)) for x in folder.glob("*.safetensors")}
