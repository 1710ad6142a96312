"""Tells `bfrun`, if that started this process, what it cannot see from the exit code."""

import contextlib
import os
import re
from collections.abc import Iterable


def report(event: str) -> None:
    if (fd := _event_pipe()) is not None:
        with contextlib.suppress(OSError):
            os.write(fd, " ".join(event.split())[:500].encode(errors="replace") + b"\n")


def is_under_bfrun() -> bool:
    return _event_pipe() is not None


def _event_pipe() -> int | None:
    fd, _, inode = os.environ.get("BLUEFOG_EVENT_PIPE", "").partition(":")
    with contextlib.suppress(OSError, ValueError):
        if os.fstat(int(fd)).st_ino == int(inode):  # or the number is some other file's by now
            return int(fd)
    return None


def mpi_segments(pid: int | str) -> set[str]:
    """The files of that kind that a process has mapped."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps:
        return set(re.findall(r"/dev/shm/mpich_shm_\w+$", maps.read(), re.MULTILINE))
    return set()


def remove_files(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
