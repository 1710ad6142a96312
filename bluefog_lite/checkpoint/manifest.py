"""`checkpoint.json`, which names the subfolder with a checkpoint's files, and their checksums.

A save fills a new subfolder, and only then replaces the manifest. So a save that is cut short harms
nothing. Each disk gets a copy. The entry "serial" numbers the manifests in the order of writing,
which tells the latest copy, and the latest of a manager's checkpoints.
"""

import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

FORMAT_VERSION = 2  # A checkpoint that needs nothing of format 2 is written in format 1.
MANIFEST = "checkpoint.json"
SUBFOLDER = re.compile(r"ranks-[0-9a-f]{16}")
UNREADABLE, ABSENT = -1, -2  # These take the place of a serial number.

Manifest = dict[str, Any]


class DamageError(ValueError):
    """A file of a checkpoint is not as it was written."""


def encode(manifest: Manifest) -> bytes:
    return json.dumps(manifest | {"checksum": _checksum(manifest)}).encode()


def parse(text: str, folder: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads(text)
        is_newer = manifest["format"] > FORMAT_VERSION
        is_whole = is_newer or _is_whole(manifest)
    except (ValueError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise DamageError(f"{folder / MANIFEST} is damaged")
    if is_newer:
        raise ValueError(
            f"{folder} has the format {manifest['format']}: upgrade bluefog_lite to load it"
        )
    return manifest


def _is_whole(manifest: Manifest) -> bool:
    if "checksum" in manifest or "serial" in manifest:  # Older versions wrote neither.
        return bool(manifest["checksum"] == _checksum(manifest))
    return bool(saved_ranks(manifest) and SUBFOLDER.fullmatch(manifest["folder"]))


def _checksum(manifest: Manifest) -> int:
    entries = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())


def saved_ranks(manifest: Manifest) -> list[int]:
    return sorted(set(range(manifest["ranks"])).difference(manifest["lost"]))


def text_in(folder: Path) -> str | None:
    """Return the text of the manifest on this rank's disk, or None if there is none."""
    try:
        return (folder / MANIFEST).read_text("latin-1")
    except (FileNotFoundError, NotADirectoryError):
        return None


def serial_of(text: str | None) -> int:
    try:
        return ABSENT if text is None else int(parse(text, Path()).get("serial", 0))
    except ValueError:
        return UNREADABLE


def write_atomically(
    file: Path, write: Callable[[IO[bytes]], object], draft: Path | None = None
) -> None:
    """Write a file so that even a loss of power leaves no partial file."""
    draft = draft or file.with_suffix(".draft")
    with draft.open("wb") as stream:
        write(stream)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
