"""MPICH keeps a file in /dev/shm until it is finalized, and so leaves it behind after any failure.

Once every rank has mapped the file, its name can go.
"""

import contextlib
import os
import re
from collections.abc import Iterable


def mpi_segments(pid: int | str) -> set[str]:
    """The files of that kind that a process has mapped."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps:
        return set(re.findall(r"/dev/shm/mpich_shm_\w+$", maps.read(), re.MULTILINE))
    return set()


def remove_files(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
