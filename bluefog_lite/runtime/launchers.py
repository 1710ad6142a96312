"""Finds out what started this process, and reports to `bfrun` if that did."""

import contextlib
import os

from bluefog_lite.runtime import settings

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def launched_size() -> int | None:
    """The number of ranks that an MPI launcher has started; None if there is no launcher."""
    sizes = (settings.integer(variable, least=1) for variable in _SIZE_VARIABLES)
    return next(filter(None, sizes), None)


def report(event: str) -> None:
    """Tells `bfrun` of a stage in this rank's life, which it cannot see from the exit code."""
    fd, _, inode = os.environ.get("BLUEFOG_EVENT_PIPE", "").partition(":")
    with contextlib.suppress(OSError, ValueError):
        if os.fstat(int(fd)).st_ino == int(inode):  # or the number is some other file's by now
            os.write(int(fd), " ".join(event.split())[:500].encode(errors="replace") + b"\n")
