"""The Python interface to the shared-memory rings of ring.h. A ring takes `SIZE` bytes."""

from mmap import mmap

SIZE: int

def push(ring: mmap, head: bytes, body: memoryview, wakes: bool = True, /) -> int:
    """Append the frame `head + body`.

    Return 0 if the ring is full, 1 if the frame was appended, and 2 if it was appended and the
    caller must wake the reader. Without `wakes`, a reader that is asleep is left so.
    """

def pop(ring: mmap, /) -> bytes | None:
    """Remove and return the oldest frame, or return None if the ring is empty."""

def spin(rings: tuple[mmap, ...], seconds: float, /) -> bool:
    """Busy-wait for at most `seconds` until a ring has a frame, and return whether one has."""

def set_asleep(ring: mmap, asleep: bool, /) -> bool:
    """Tell the writer whether the reader is asleep, and return whether the ring has a frame."""
