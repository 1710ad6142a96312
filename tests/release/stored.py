"""Reads what `record.py` wrote with the released code."""

import json
import tarfile
from pathlib import Path

FOLDER = Path(__file__).parent
# The files of every release must open, but only the latest one's interface must stay.
COMMITS = ["16f8652", "25b9c1f"]
RECORDS = {each: json.loads((FOLDER / each / "record.json").read_text()) for each in COMMITS}
RECORD = RECORDS[COMMITS[-1]]


def unpack(commit, folder):
    with tarfile.open(FOLDER / commit / "stored.tar.xz") as archive:
        for entry in archive:
            file = folder / entry.name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(entry).read())
    return folder
