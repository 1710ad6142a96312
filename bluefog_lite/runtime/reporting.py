"""Tells `bfrun`, if that started this process, what it cannot see from the exit code."""

import contextlib
import os


def report(event: str) -> None:
    fd, _, inode = os.environ.get("BLUEFOG_EVENT_PIPE", "").partition(":")
    with contextlib.suppress(OSError, ValueError):
        if os.fstat(int(fd)).st_ino == int(inode):  # or the number is some other file's by now
            os.write(int(fd), " ".join(event.split())[:500].encode(errors="replace") + b"\n")
