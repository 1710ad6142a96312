"""The interface to the library that connects the hosts, and its implementation for Gloo."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bluefog_lite.engine.engine import Engine
from bluefog_lite.errors import PeerLostError, StallError
from bluefog_lite.group.group import AllgatherBytes
from bluefog_lite.transport.base import Transport
from bluefog_lite.transport.gloo import GlooGroup, GlooTransport, new_device, new_group


class NetworkBackend:
    """Opens and closes the transport to other hosts.

    This base class connects to nothing, which suits a job of one rank and a simulated rank.
    """

    backend = "none"
    has_allreduce = False

    def listen(self, secret: bytes) -> Transport:
        """Return the transport to other hosts, which knows its own address but no peer's."""
        raise TypeError("this job has no network")

    def allreduce(self, engine: Engine, flat: torch.Tensor, allgather: AllgatherBytes) -> None:
        """Sum a tensor in place with the library's own allreduce.

        Call this only once all ranks are known to be making the call. On first use, Gloo calls
        `allgather` to exchange the ranks' addresses.
        """
        raise TypeError("this job has no library with an allreduce")

    def close(self, engine: Engine) -> None:
        """After the shutdown barrier, let the messages in flight arrive and free the transport."""

    def abort(self) -> None:
        """Free whatever would keep a failed process from exiting, without waiting for any peer."""

    def drop_in_child(self) -> None:
        """Close a forked child's copies of the sockets, which would hide the parent's death."""


class GlooNetwork(NetworkBackend):
    """Connects the hosts with Gloo. It opens no socket until `listen` or `allreduce` needs one."""

    backend = "gloo"
    has_allreduce = True

    def __init__(self, rank: int, size: int, host: str) -> None:
        self._rank = rank
        self._size = size
        self._host = host
        self._device: Any = None  # Gloo's term for a listening socket and its thread.
        self._world_group: GlooGroup = None
        self._transport: GlooTransport | None = None

    def listen(self, secret: bytes) -> GlooTransport:
        self._device = new_device(self._host)
        self._transport = GlooTransport(self._rank, self._host, self._device, secret)
        return self._transport

    def allreduce(self, engine: Engine, flat: torch.Tensor, allgather: AllgatherBytes) -> None:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=min(engine.timeout, 1e8))  # It cannot be infinite.
        summed = flat.int() if flat.dtype == torch.int16 else flat  # Gloo has no int16.
        try:
            if self._world_group is None:
                self._device = self._device or new_device(self._host)
                self._world_group = new_group(self._device, self._rank, self._size, allgather)
            self._world_group.allreduce([summed], options).wait()
        except RuntimeError as error:
            kind = StallError if "Timed out" in str(error) else PeerLostError
            raise kind(f"gloo's own allreduce failed on rank {self._rank}: {error}") from None
        flat.copy_(summed)

    def close(self, engine: Engine) -> None:
        if self._transport is not None:
            self._transport.close()
        self._world_group = self._transport = self._device = None

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.close(graceful=False)

    def drop_in_child(self) -> None:
        if self._transport is not None:
            self._transport.drop_in_child()
