"""Recycles large buffers, because the page faults of a new one cost more than filling it.

A block is lent through a lease, which the tensors and buffers on it keep alive. It comes back
when the last of them dies, so a result is the user's for as long as any view of it exists.
"""

import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from bluefog_lite.compute.buffer import Buffer, bytes_of
from bluefog_lite.compute.memory import Block, SharedFile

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
