"""Blocks of whole pages: private ones, and ranges of one memfd that same-host peers can map.

One file for all of a rank's blocks costs one descriptor, however many results the user keeps.
Its offsets are never used twice, and a freed range is punched out, which takes the pages from
every peer's mapping too. So peers need never be told to forget a block.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import select
import sys
import weakref

from bluefog_lite.compute.buffer import view_at

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAP_FIXED = 0x10
_MADV_POPULATE_WRITE = 23
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def _map(size: int, protection: int, flags: int, fd: int, offset: int, at: int = 0) -> int:
    address: int = _libc.mmap(at, size, protection, flags, fd, offset)
    if address == -1:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return address


class Mapping:
    """Pages that stay mapped while this object lives.

    Python's own `mmap` would hold a descriptor for each, and cannot map at a given address.
    """

    address = 0

    def __init__(self, size: int, protection: int, flags: int, fd: int, offset: int) -> None:
        self.address = _map(size, protection, flags, fd, offset)
        self.size = size
        self.view = view_at(self.address, size)

    def __del__(self) -> None:
        if self.address and not sys.is_finalizing():
            self._free()

    def _free(self) -> None:
        _libc.munmap(self.address, self.size)


def map_read_only(fd: int, offset: int, size: int) -> Mapping:
    """A block of a peer's file."""
    return Mapping(size, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset)


def is_freed(fd: int, offset: int) -> bool:
    """Whether the block at this offset of a peer's file has been punched out."""
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) != offset
    except OSError:  # there is no data from there on
        return True


class SharedFile:
    """The memfd that holds a rank's shared blocks."""

    fd = -1

    def __init__(self) -> None:
        self.fd = os.memfd_create("bluefog-pool")
        self.creator = os.getpid()
        self._end = 0

    def extend(self, size: int) -> int:
        """The offset of `size` new bytes."""
        os.ftruncate(self.fd, self._end + size)
        self._end += size
        return self._end - size

    def __del__(self) -> None:
        if self.fd >= 0 and not sys.is_finalizing():
            os.close(self.fd)


class ForkWatch:
    """Tells when a forked child and its own children have gone, by a pipe that they hold open."""

    def __init__(self) -> None:
        read_end, self.child_end = os.pipe()
        self._pipe = os.fdopen(read_end, "rb", buffering=0)

    def is_alive(self) -> bool:
        if not self._pipe.closed:
            poller = select.poll()
            poller.register(self._pipe, select.POLLIN)
            if poller.poll(0):
                self._pipe.close()
        return not self._pipe.closed

    def __del__(self) -> None:
        self._pipe.close()


class Block(Mapping):
    """Writable pages: in `file` if there is one that can grow, and otherwise private."""

    def __init__(self, size: int, used: int, file: SharedFile | None) -> None:
        self.file: SharedFile | None = None
        self.offset = 0
        self.children: list[ForkWatch] = []  # forked while this block was in use
        self.in_use = False
        self.extent: tuple[int, int, int] | None = None  # as a Buffer's
        self.idle_since = 0.0
        if file is not None:
            with contextlib.suppress(OSError):
                self.offset, self.file = file.extend(size), file
        if self.file is None:
            super().__init__(size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        else:
            super().__init__(size, _READ_WRITE, mmap.MAP_SHARED, self.file.fd, self.offset)
            self.extent = (self.offset, size, 0)
            _forks.blocks[self.address] = self
        # One call for all the page faults, and an error in place of a later SIGBUS.
        if sys.platform == "linux":
            failed = _libc.madvise(self.address, used, _MADV_POPULATE_WRITE)
            if failed and ctypes.get_errno() == errno.ENOMEM:
                raise MemoryError(f"cannot allocate {used} bytes")

    def is_seen_by_a_child(self) -> bool:
        if self.children:
            self.children = [child for child in self.children if child.is_alive()]
        return bool(self.children)

    def make_private(self) -> None:
        """For a forked child: its writes go to copies of the pages from now on."""
        if self.file is not None:
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            _map(self.size, _READ_WRITE, flags, self.file.fd, self.offset, at=self.address)
            self.file = self.extent = None

    def _free(self) -> None:
        if self.file and self.file.creator == os.getpid() and not self.is_seen_by_a_child():
            _libc.madvise(self.address, self.size, mmap.MADV_REMOVE)
        super()._free()


class _Forks:
    """Keeps a forked child from writing to shared blocks, and its parent from recycling them."""

    def __init__(self) -> None:
        self.blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self._in_use: list[Block] = []
        self._watch: ForkWatch | None = None

    def before(self) -> None:
        blocks = [ref() for ref in self.blocks.valuerefs()]  # other threads may add some
        self._in_use = [block for block in blocks if block and block.in_use and block.file]
        self._watch = ForkWatch() if self._in_use else None
        for block in self._in_use:
            assert self._watch is not None
            block.is_seen_by_a_child()  # forgets the children that have gone
            block.children.append(self._watch)

    def in_parent(self) -> None:
        if self._watch is not None:
            os.close(self._watch.child_end)
        self._in_use, self._watch = [], None

    def in_child(self) -> None:
        for block in self._in_use:
            block.make_private()
        self._in_use, self._watch = [], None


_forks = _Forks()  # a fork is an event of the process, not of a rank
os.register_at_fork(
    before=_forks.before, after_in_parent=_forks.in_parent, after_in_child=_forks.in_child
)
