"""The buffer pool, which recycles large buffers and lets the other ranks of a host read them.

Recycling matters because the page faults of fresh memory cost more than filling that memory. The
pool hands out *blocks*, which are ranges of whole pages. A block returns to the pool when the last
tensor or buffer on it is garbage-collected, so the user can keep a result for as long as needed.

If the rank has peers on its host, all blocks lie in one `SharedFile`, which those peers map. One
file costs one descriptor, however many results the user keeps. An offset in the file is never used
twice. Freeing a block punches a hole in the file, which also takes the pages out of every peer's
mapping. So peers never have to be told that a block is gone.

The end of this module keeps shared blocks correct when the process forks, as data loaders do.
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

POOLED_ABOVE = 64 << 10
IDLE_SECONDS = 10.0
_SPARE_BYTES = 16 << 20
_MAX_BLOCKS = 16384  # Each block is a mapping, and Linux allows a process 65,530 of them.
_PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
_MADV_POPULATE_WRITE = 23
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


class Pool:
    """Hands out the buffers of one rank. With a `file`, peers can read the large ones in place.

    Buffers of up to `POOLED_ABOVE` bytes come from torch's allocator. A larger one gets a block,
    which is first *lent*, then *returned* when its last user dies, and then *idle* until it is lent
    again or freed.
    """

    def __init__(self, file: "SharedFile | None" = None) -> None:
        self.file = file
        self._lock = threading.RLock()
        self._lent: dict[int, _Block] = {}  # by address
        self._returned: deque[_Block] = deque()  # Finalizers append to it without the lock.
        self._idle: dict[int, list[_Block]] = {}  # by size, the most recently used last
        self._held_by_children: list[_Block] = []
        self._oversized: dict[int, int] = {}  # Sizes of lent blocks that are too big, by address.
        self._closed = False

    def take(self, nbytes: int) -> Buffer:
        """Return a buffer of `nbytes` uninitialized bytes, aligned as torch aligns tensors."""
        if nbytes <= POOLED_ABOVE or nbytes > _PHYSICAL_BYTES or len(self._lent) >= _MAX_BLOCKS:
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
        """Return an uninitialized contiguous tensor, whose storage has exactly `nbytes` bytes."""
        if nbytes <= POOLED_ABOVE:
            return torch.empty(shape, dtype=dtype, device="cpu")
        flat = torch.frombuffer(self.take(nbytes).holder(), dtype=dtype)
        return flat if len(shape) == 1 else flat.resize_(shape)  # `view` would give it a `_base`.

    def buffer_of(self, tensor: torch.Tensor) -> Buffer:
        """Return the memory of a contiguous CPU tensor, without a copy.

        If the tensor starts at the beginning of a shared block, peers can read the buffer in place.
        """
        return Buffer(bytes_of(tensor), tensor, self.extent_at(tensor.data_ptr()))

    def extent_at(self, address: int) -> tuple[int, int, int] | None:
        """Return the `Buffer.extent` of the shared block that is lent at `address`, or None."""
        block = self._lent.get(address)
        return None if block is None else block.extent

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Free the blocks that have been idle for at least `idle_seconds`."""
        with self._lock:
            self._returned.extend(self._held_by_children)
            self._held_by_children.clear()
            self._recycle_returned()
            limit = time.monotonic() - idle_seconds
            for size, blocks in list(self._idle.items()):
                blocks[:] = [block for block in blocks if block.idle_since > limit]
                if not blocks:
                    del self._idle[size]

    def close(self) -> None:
        """Free the idle blocks. Blocks in use stay valid, and are freed when their users die."""
        self._closed = True
        self.trim(0)

    def _release(self, block: "_Block") -> None:
        """Take back a block whose lease has died. The garbage collector may call this anywhere."""
        block.in_use = False
        del self._lent[block.address]
        self._oversized.pop(block.address, None)
        if not self._closed:
            self._returned.append(block)

    def _find_block(self, size: int, nbytes: int, rejected: "_Block | None") -> "_Block":
        """Return an idle or a new block of at least `size` bytes, for a request of `nbytes`.

        The idle blocks and the new one together should not exceed twice the largest of them, plus
        `_SPARE_BYTES`. If they would, a larger idle block is lent, so that two large blocks can
        serve a loop over tensors of many sizes. That wastes memory if the user keeps the result, so
        at most two blocks are lent like this at a time. Otherwise the oldest idle blocks are freed.

        `rejected` is a returned block that `take` has looked at and cannot use.
        """
        if rejected is not None:
            self._returned.append(rejected)
        self._recycle_returned()
        if idle := self._idle.get(size):
            return idle.pop()
        idle = [block for blocks in self._idle.values() for block in blocks]
        sizes = [*(block.size for block in idle), *list(self._oversized.values()), size]
        excess = sum(sizes) - 2 * max(sizes) - _SPARE_BYTES
        larger_size = min((block.size for block in idle if block.size > size), default=0)
        if excess > 0 and larger_size and len(self._oversized) < 2:
            block = self._idle[larger_size].pop()
            self._oversized[block.address] = larger_size
            return block
        for block in sorted(idle, key=lambda block: block.idle_since):
            if excess > 0:
                self._idle[block.size].remove(block)
                excess -= block.size
        idle.clear()  # Free the dropped blocks before the new one is allocated.
        return _Block(size, nbytes, self.file)

    def _recycle_returned(self) -> None:
        """Make the returned blocks idle, except those that a forked child may still read."""
        while self._returned:
            block = self._returned.popleft()
            if block.children and block.is_held_by_a_child():
                self._held_by_children.append(block)
            else:
                block.idle_since = time.monotonic()
                self._idle.setdefault(block.size, []).append(block)


@lru_cache(maxsize=1024)
def _size_class(nbytes: int) -> int:
    """Round up to one of 16 sizes per power of two, so that similar tensors can share blocks."""
    step = max(mmap.PAGESIZE, 1 << (nbytes.bit_length() - 5))
    return (nbytes + step - 1) // step * step


class _Lease(np.ndarray[Any, Any]):
    """The bytes of a lent block. When this object dies, the block returns to its pool.

    It is a NumPy array because torch can make tensors on an array, and then keeps the array alive.
    """

    __slots__ = ("block", "pool")
    block: "_Block"
    pool: Pool

    def __del__(self) -> None:
        self.pool._release(self.block)


def _map(size: int, protection: int, flags: int, fd: int, offset: int, at: int = 0) -> int:
    """Call mmap, and return the address of the mapping."""
    address: int = _libc.mmap(at, size, protection, flags, fd, offset)
    if address == -1:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return address


class Mapping:
    """A range of pages that stays mapped while this object lives. The arguments are mmap's.

    Python's own `mmap` class would hold a descriptor for each mapping, and cannot map at a given
    address.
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


def is_freed(fd: int, offset: int) -> bool:
    """Return whether a peer has freed the block at this offset of its shared file."""
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) != offset
    except OSError:  # The file has no data after this offset.
        return True


def memfd_create(name: str) -> int:
    """Make a file in memory. This calls the C library, since conda's Python lacks the function."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class SharedFile:
    """The in-memory file (memfd) that holds all shared blocks of a rank."""

    fd = -1

    def __init__(self) -> None:
        self.fd = memfd_create("bluefog-pool")
        self.creator = os.getpid()
        self._end = 0

    def extend(self, size: int) -> int:
        """Grow the file by `size` bytes, and return the offset at which they start."""
        os.ftruncate(self.fd, self._end + size)
        self._end += size
        return self._end - size

    def __del__(self) -> None:
        if self.fd >= 0 and not sys.is_finalizing():
            os.close(self.fd)


class _ForkedChild:
    """Lets the parent see whether a forked child or any of its descendants is still alive.

    They all inherit the write end of a pipe, so the pipe closes when the last of them exits.
    """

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


class _Block(Mapping):
    """`size` bytes of writable pages, of which the first `used` are allocated at once.

    The pages lie in `file`. If there is no file or it cannot grow, they are private to the process.

    Attributes:
        extent: The `Buffer.extent` of the whole block, or None if the block is private.
        children: The child processes that were forked while the block was in use.
    """

    def __init__(self, size: int, used: int, file: SharedFile | None) -> None:
        self.file: SharedFile | None = None
        self.offset = 0
        self.children: list[_ForkedChild] = []
        self.in_use = False
        self.extent: tuple[int, int, int] | None = None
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
        # Allocate all pages in one call. A lack of memory then raises instead of causing SIGBUS.
        if sys.platform == "linux":
            failed = _libc.madvise(self.address, used, _MADV_POPULATE_WRITE)
            if failed and ctypes.get_errno() == errno.ENOMEM:
                raise MemoryError(f"cannot allocate {used} bytes")

    def is_held_by_a_child(self) -> bool:
        """Return whether a forked child that may read this block is still alive."""
        if self.children:
            self.children = [child for child in self.children if child.is_alive()]
        return bool(self.children)

    def make_private(self) -> None:
        """In a forked child, remap the block so that writes go to private copies of the pages."""
        if self.file is not None:
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            _map(self.size, _READ_WRITE, flags, self.file.fd, self.offset, at=self.address)
            self.file = self.extent = None

    def _free(self) -> None:
        """Unmap the block, and release its pages in the file unless another process needs them."""
        if self.file and self.file.creator == os.getpid() and not self.is_held_by_a_child():
            _libc.madvise(self.address, self.size, mmap.MADV_REMOVE)
        super()._free()


class _ForkHandlers:
    """Protects the shared blocks that are in use when the process forks.

    The child remaps each block in use as copy-on-write, so that its writes do not reach the parent.
    The parent does not recycle such a block until the child has exited, because the child would see
    the next contents.
    """

    def __init__(self) -> None:
        self.blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()
        self._in_use: list[_Block] = []
        self._child: _ForkedChild | None = None

    def before(self) -> None:
        blocks = [ref() for ref in self.blocks.valuerefs()]  # Other threads may be adding blocks.
        self._in_use = [block for block in blocks if block and block.in_use and block.file]
        self._child = None
        for block in self._in_use:
            self._child = self._child or _ForkedChild()
            block.is_held_by_a_child()  # This call drops the children that have exited.
            block.children.append(self._child)

    def in_parent(self) -> None:
        if self._child is not None:
            os.close(self._child.child_end)
        self._in_use, self._child = [], None

    def in_child(self) -> None:
        for block in self._in_use:
            block.make_private()
        self._in_use, self._child = [], None


_forks = _ForkHandlers()  # One for the whole process, as a fork affects every pool.
os.register_at_fork(
    before=_forks.before, after_in_parent=_forks.in_parent, after_in_child=_forks.in_child
)
