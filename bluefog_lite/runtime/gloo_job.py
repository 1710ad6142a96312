"""A job whose ranks are connected by gloo."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bluefog_lite.engine.progress import Progress
from bluefog_lite.errors import PeerLostError, StallError
from bluefog_lite.rendezvous.base import Rendezvous
from bluefog_lite.runtime.job import Helpers, NetworkBackend
from bluefog_lite.transport.gloo import GlooGroup, GlooTransport, new_device, new_group


class GlooNetwork(NetworkBackend):
    """Opens no socket until `connect` or `allreduce` needs one."""

    backend = "gloo"
    has_allreduce = True

    def __init__(self, rank: int, size: int, host: str) -> None:
        self._rank = rank
        self._size = size
        self._host = host
        self._device: Any = None
        self._everyone: GlooGroup = None
        self._transport: GlooTransport | None = None

    def connect(self, meeting: Rendezvous, timeout: float) -> GlooTransport:
        self._device = new_device(self._host)
        self._transport = transport = GlooTransport(self._rank, self._host, self._device)
        cards = meeting.exchange({"address": transport.address}, timeout)
        transport.addresses = [card["address"] for card in cards]
        return transport

    def allreduce(self, flat: torch.Tensor, helpers: Helpers) -> None:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=min(helpers.progress.engine.stalls.timeout, 1e8))
        summed = flat.int() if flat.dtype == torch.int16 else flat  # gloo lacks that one
        try:
            if self._everyone is None:
                self._device = self._device or new_device(self._host)
                self._everyone = new_group(self._device, self._rank, self._size, helpers.allgather)
            self._everyone.allreduce([summed], options).wait()
        except RuntimeError as error:
            kind = StallError if "Timed out" in str(error) else PeerLostError
            raise kind(f"gloo's own allreduce failed on rank {self._rank}: {error}") from None
        flat.copy_(summed)

    def close(self, progress: Progress) -> None:
        if self._transport is not None:
            self._transport.close()
        self._everyone = self._transport = self._device = None

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.close(graceful=False)

    def drop_in_child(self) -> None:
        if self._transport is not None:
            self._transport.drop_in_child()
