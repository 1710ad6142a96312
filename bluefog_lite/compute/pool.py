"""Recycles large buffers, because the page faults of a new one cost more than filling it.

A block is lent through a lease, which the tensors and buffers on it keep alive. It comes back
when the last of them dies, so a result is the user's for as long as any view of it exists.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import select
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from bluefog_lite.compute.buffer import Buffer, bytes_of, view_at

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


POOLED_ABOVE = 64 << 10
IDLE_SECONDS = 10.0
_SPARE_BYTES = 16 << 20
_MOST_BLOCKS = 16384  # each is a mapping, and Linux allows a process 65,530
_PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@lru_cache(maxsize=1024)
def _size_class(nbytes: int) -> int:
    """Sixteen sizes to each doubling, so that like tensors share blocks."""
    step = max(mmap.PAGESIZE, 1 << nbytes.bit_length() - 5)
    return -(-nbytes // step) * step


class _Lease(np.ndarray[Any, Any]):
    """A block's bytes. An array, since that is a Python object on which torch can make tensors."""

    __slots__ = ("block", "pool")
    block: Block
    pool: "Pool"

    def __del__(self) -> None:
        self.pool._give_back(self.block)


class Pool:
    """One rank's buffers. With a `file`, the large ones can be read by same-host peers."""

    def __init__(self, file: SharedFile | None = None) -> None:
        self.file = file
        self._lock = threading.RLock()
        self._lent: dict[int, Block] = {}  # by address
        self._returned: deque[Block] = deque()  # filled by the garbage collector, without a lock
        self._idle: dict[int, list[Block]] = {}  # by size, the latest last
        self._seen_by_children: list[Block] = []
        self._oversized: dict[int, int] = {}  # by address, the sizes of blocks lent for less
        self._closed = False

    def take(self, nbytes: int) -> Buffer:
        """Uninitialised bytes, aligned as torch's own."""
        if nbytes <= POOLED_ABOVE or nbytes > _PHYSICAL_BYTES or len(self._lent) >= _MOST_BLOCKS:
            tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            return Buffer(bytes_of(tensor), tensor)
        size = _size_class(nbytes)
        with self._lock:
            block = self._returned.pop() if self._returned else None
            if block is None or block.size != size or block.children:
                block = self._find_block(size, nbytes, block)
        view = block.view[:nbytes]
        lease = _Lease(nbytes, np.uint8, view)
        lease.block, lease.pool = block, self
        self._lent[block.address] = block
        block.in_use = True
        return Buffer(view, lease, block.extent)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        """An uninitialised contiguous tensor, with a storage of exactly its size."""
        if nbytes <= POOLED_ABOVE:
            return torch.empty(shape, dtype=dtype, device="cpu")
        flat = torch.frombuffer(self.take(nbytes).holder(), dtype=dtype)
        return flat if len(shape) == 1 else flat.resize_(shape)  # which, unlike `view`, has no base

    def buffer_of(self, tensor: torch.Tensor) -> Buffer:
        """A contiguous CPU tensor's own bytes, with their extent if they begin a shared block."""
        return Buffer(bytes_of(tensor), tensor, self.extent_at(tensor.data_ptr()))

    def extent_at(self, address: int) -> tuple[int, int, int] | None:
        block = self._lent.get(address)
        return None if block is None else block.extent

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Gives back to the system what has been idle for so long."""
        with self._lock:
            self._returned.extend(self._seen_by_children)
            self._seen_by_children.clear()
            self._collect()
            limit = time.monotonic() - idle_seconds
            for size, blocks in list(self._idle.items()):
                blocks[:] = [block for block in blocks if block.idle_since > limit]
                if not blocks:
                    del self._idle[size]

    def close(self) -> None:
        """Frees the idle blocks. Those in use stay valid, and are freed when they are dropped."""
        self._closed = True
        self.trim(0)

    def _give_back(self, block: Block) -> None:
        block.in_use = False
        del self._lent[block.address]
        self._oversized.pop(block.address, None)
        if not self._closed:
            self._returned.append(block)

    def _find_block(self, size: int, nbytes: int, unsuited: Block | None) -> Block:
        if unsuited is not None:
            self._returned.append(unsuited)
        self._collect()
        if idle := self._idle.get(size):
            return idle.pop()
        idle = [block for blocks in self._idle.values() for block in blocks]
        sizes = [*(block.size for block in idle), *list(self._oversized.values()), size]
        excess = sum(sizes) - 2 * max(sizes) - _SPARE_BYTES
        # Two large blocks can serve a loop over tensors of many sizes. But if the user keeps such
        # results, their blocks' spare bytes are wasted: so no more than two at a time.
        fit = min((block.size for block in idle if block.size > size), default=0)
        if excess > 0 and fit and len(self._oversized) < 2:
            block = self._idle[fit].pop()
            self._oversized[block.address] = fit
            return block
        for block in sorted(idle, key=lambda block: block.idle_since):
            if excess > 0:  # the idle blocks and the new one come to two tensors at most
                self._idle[block.size].remove(block)
                excess -= block.size
        idle.clear()
        return Block(size, nbytes, self.file)

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            if block.children and block.is_seen_by_a_child():
                self._seen_by_children.append(block)
            else:
                block.idle_since = time.monotonic()
                self._idle.setdefault(block.size, []).append(block)
