"""Private gloo groups, made without a store that all ranks can reach."""

import contextlib
import socket
import struct
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

Group = Any  # torch's stubs lack most of ProcessGroupGloo

# A wait that times out closes the whole group, so the engine keeps the time instead.
_NEVER = timedelta(days=3650)
_UNUSED_TAG = 2**31 - 1
_ENTRY = struct.Struct("<HH")


class _SwappingStore(Store):
    """While a group connects, each rank sets its address, and then reads the others'."""

    def __init__(self, swap: Callable[[bytes], list[bytes]]) -> None:
        super().__init__()
        self._swap = swap
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        name = key.encode()
        mine = _ENTRY.pack(len(name), len(value)) + name + bytes(value)
        for entry in [mine, *self._swap(mine)]:
            length = _ENTRY.size + _ENTRY.unpack_from(entry)[0]
            self._entries[entry[_ENTRY.size : length].decode()] = entry[length:]

    def get(self, key: str) -> bytes:
        return self._entries[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)


def new_device(host: str) -> Any:
    """gloo's listener and its thread, on this address. Groups can share one."""
    gloo: Any = dist.ProcessGroupGloo
    try:
        # Whatever TORCH_GLOO_LAZY_INIT says. Our store works only while a group is being made.
        return gloo.create_device(hostname=host, lazy_init=False)
    except TypeError:  # an older torch, which always connects at once
        return gloo.create_device(hostname=host)


def new_group(device: Any, rank: int, size: int, swap: Callable[[bytes], list[bytes]]) -> Group:
    """Blocks until all have connected. `swap` gives the others some bytes, and returns theirs."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [device], 1, _NEVER
    store = _SwappingStore(swap)
    return gloo(store, rank, size, options)


def swap_over(link: socket.socket, mine: bytes) -> bytes:
    link.sendall(mine)
    head = receive_exactly(link, _ENTRY.size)
    return head + receive_exactly(link, sum(_ENTRY.unpack(head)))


def receive_exactly(link: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        if not (more := link.recv(nbytes - len(data))):
            raise ConnectionError("the peer hung up")
        data += more
    return data


def break_off(group: Group, other: int, patience: float = 0.001) -> None:
    """Closes a pair, unless the other end does in time. Either ends the waits on it, at both ends.

    gloo has no other way to wake a thread that waits.
    """
    with contextlib.suppress(RuntimeError):
        never_sent = torch.empty(1, device="cpu")
        group.recv([never_sent], other, _UNUSED_TAG).wait(timedelta(seconds=patience))
