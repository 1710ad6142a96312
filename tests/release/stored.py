"""Reads what `record.py` wrote with the released code."""

import json
import tarfile
from pathlib import Path

FOLDER = Path(__file__).parent / "0.1.0"
RECORD = json.loads((FOLDER / "record.json").read_text())


def unpack(folder):
    with tarfile.open(FOLDER / "stored.tar.xz") as archive:
        for entry in archive:
            file = folder / entry.name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(entry).read())
    return folder
