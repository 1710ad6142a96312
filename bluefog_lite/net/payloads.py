"""Moves large payloads between the streams of a session and the rank's memory.

The gateway does this by itself, so a link stays busy while the rank computes.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bluefog_lite.net.records import PART_BYTES, Bytes

Callback = Callable[[], None]


def parts_of_file(file: int, offset: int, nbytes: int, done: Callback) -> Iterator[bytes]:
    """Yield a range of the pool's file, and call `done` as soon as the last part has been read."""
    starts = range(offset, offset + nbytes, PART_BYTES)
    for start in starts[:-1]:
        yield _read(file, start, PART_BYTES)
    yield from single_part(_read(file, starts[-1], offset + nbytes - starts[-1]), done)


def _read(file: int, offset: int, nbytes: int) -> bytes:
    with contextlib.suppress(OSError):  # asyncio would take that for a broken connection.
        if len(part := os.pread(file, nbytes, offset)) == nbytes:
            return part
    raise MemoryError("the rank's pool cannot be read")


def write_to_file(file: int, offset: int, data: Bytes) -> None:
    with contextlib.suppress(OSError):
        if os.pwrite(file, data, offset) == len(data):
            return
    raise MemoryError("the rank's pool cannot be written")


def single_part(part: bytes, done: Callback) -> Iterator[bytes]:
    done()
    yield part


@dataclass(slots=True)
class Place:
    """Where the next `nbytes` of a stream go. `write` takes a position and the bytes for it."""

    write: Callable[[int, Bytes], object]
    position: int
    nbytes: int
    done: Callback


class Inboxes:
    """Matches the bytes of one peer's streams with their places, whichever come first.

    The engine limits how much a peer sends before it has a place.
    """

    def __init__(self) -> None:
        self._early: dict[int, deque[Bytes]] = {}
        self._places: dict[int, deque[Place]] = {}

    def add_part(self, stream: int, part: memoryview) -> None:
        """Take bytes that are valid only during this call."""
        if rest := self._fill(stream, part):
            self._early.setdefault(stream, deque()).append(bytes(rest))

    def add_place(self, stream: int, place: Place) -> None:
        self._places.setdefault(stream, deque()).append(place)
        early = self._early.pop(stream, None)
        while early and stream in self._places:
            if rest := self._fill(stream, memoryview(early.popleft())):
                early.appendleft(rest)
        if early:
            self._early[stream] = early

    def _fill(self, stream: int, data: memoryview) -> memoryview:
        """Write as much as has a place, and return the rest."""
        while data and (places := self._places.get(stream)):
            place = places[0]
            fitting, data = data[: place.nbytes], data[place.nbytes :]
            place.write(place.position, fitting)
            place.position += len(fitting)
            place.nbytes -= len(fitting)
            if not place.nbytes:
                places.popleft().done()
                if not places:
                    del self._places[stream]
        return data
