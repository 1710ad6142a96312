"""Checks one file of a checkpoint for damage.

A manifest has no checksums if it is from an older version, or if the job ended before it could
confirm a save in the background. The file is then checked through the CRC-32 that `torch.save`
gives each tensor, and that `torch.load` does not verify.
"""

import io
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from bluefog_lite.checkpoint import files
from bluefog_lite.checkpoint.finite import faults_in
from bluefog_lite.checkpoint.manifest import DamageError, Manifest
from bluefog_lite.checkpoint.names import bare
from bluefog_lite.checkpoint.shards import METADATA, State, read_metadata


def examine(folder: Path, name: str, manifest: Manifest) -> list[str]:
    """Raise if a file is damaged. Of an older version's file, return the diverged tensors."""
    file = folder / name
    if "checksums" in manifest:
        if files.checksum(file, files.stamp(file)) != manifest["checksums"].get(name):
            raise DamageError(f"{file} is damaged: its checksum is wrong")
        return []
    faults: list[str] = []
    try:
        for state in _contents(file):
            if "nonfinite" not in manifest:
                faults += _diverged_in(state)
    except (DamageError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged archive can raise almost anything.
        raise DamageError(f"{file} is damaged: {error}") from error
    return faults


def _diverged_in(state: State) -> list[str]:
    """Older files do not say which tensors are trained, so go by those that are named "weight".

    Any other may hold NaN by design, and counts only if there are no such names.
    """
    names = {bare(name) for model in state.get("models", ()) for name in model}
    weights = {name for name in names if name.rpartition(".")[-1] == "weight"}
    faults = faults_in(state, weights or names)
    return [name for name, is_fatal in faults.items() if is_fatal or name in weights]


def _contents(file: Path) -> Iterator[State]:
    """Check a file and that those it refers to exist, and yield what it holds."""
    if file.suffix == ".pt":
        check_archive(file)
        state = files.read(file, allow_unknown=True)
        if "replica" in state:
            (file.with_name(state["replica"]) / METADATA).stat()
        yield state
        return
    entries = read_metadata(file.parent).storage_data
    for name in {each.relative_path for each in entries.values()}:
        file.with_name(name).stat()
    with file.open("rb") as stream:
        for index, entry in entries.items():
            if entry.relative_path == file.name:
                stream.seek(entry.offset)
                check_archive(archive := io.BytesIO(stream.read(entry.length)))
                archive.seek(0)
                tensor = torch.load(archive, map_location="cpu", weights_only=True)
                kind, _, name = index.fqn.split(".", 2)
                yield {kind: [{name if kind == "models" else "state": tensor}]}


def check_archive(source: Path | IO[bytes]) -> None:
    """Raise `BadZipFile` if what `torch.save` has written is damaged."""
    with zipfile.ZipFile(source) as archive:
        has_checksums = any(each.CRC for each in archive.infolist())  # torch can turn them off.
        if has_checksums and archive.testzip():
            raise zipfile.BadZipFile("its checksum is wrong")
        # torch would return uninitialized memory for such an entry.
        if any(each.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for each in archive.infolist()):
            raise zipfile.BadZipFile("an entry is marked as a folder")
