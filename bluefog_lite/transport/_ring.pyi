from mmap import mmap

SIZE: int

def push(ring: mmap, head: bytes, body: memoryview, /) -> int:
    """Appends a frame: 0 if the ring is full, 1 if done, 2 if the reader must also be woken."""

def pop(ring: mmap, /) -> bytes | None:
    """Takes the first frame."""

def spin(rings: tuple[mmap, ...], seconds: float, /) -> bool:
    """Whether any of the rings came to have a frame in this time."""

def arm(ring: mmap, asleep: bool, /) -> bool:
    """Tells the writer whether the reader sleeps. Returns whether there is a frame."""
