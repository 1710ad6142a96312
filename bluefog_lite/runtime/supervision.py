"""The rank's side of being supervised by `bfrun`: reporting events, and cleaning up after MPI.

`bfrun` imports this module too, so it must not load torch.
"""

import contextlib
import os
import re
from collections.abc import Iterable


def report(event: str) -> None:
    """Tell `bfrun` about an event that an exit code cannot show. Without `bfrun`, do nothing."""
    if (fd := _event_pipe()) is not None:
        with contextlib.suppress(OSError):
            os.write(fd, " ".join(event.split())[:500].encode(errors="replace") + b"\n")


def is_under_bfrun() -> bool:
    return _event_pipe() is not None


def _event_pipe() -> int | None:
    """Return the descriptor of the pipe to `bfrun`, or None if this process has no such pipe."""
    fd, _, inode = os.environ.get("BLUEFOG_EVENT_PIPE", "").partition(":")
    with contextlib.suppress(OSError, ValueError):
        if os.fstat(int(fd)).st_ino == int(inode):  # The program may have reused the number.
            return int(fd)
    return None


def mpi_segments(pid: int | str) -> set[str]:
    """Return MPICH's shared-memory files that a process has mapped. `pid` may be "self".

    MPICH deletes these files only when it is finalized, so any failure would leave them in
    /dev/shm. They can safely be removed as soon as every rank has mapped them.
    """
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps:
        return set(re.findall(r"/dev/shm/mpich_shm_\w+$", maps.read(), re.MULTILINE))
    return set()


def remove_files(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
