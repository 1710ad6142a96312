"""Keeps all NCCL work of a rank in one order, which is the order of the script's calls.

Work on two communicators can deadlock if it runs at the same time, or if two ranks launch it in
different orders. So all groups share one stream, and take turns to launch.

torch's own NCCL calls, as in FSDP or SyncBatchNorm, must fit into that order too. If torch has a
process group for NCCL, each of our calls therefore returns only when it has been launched, and the
caller's stream waits for its end.
"""

import os
import threading
from collections.abc import Sequence

import torch.distributed as dist

from bluefog_lite.backends.nccl.transfer import Transfer
from bluefog_lite.transport.nccl import nccl_version


class LaunchOrder:
    """The transfers of all groups that have not been launched yet.

    Attributes:
        start_lock: Held while a call starts, so that threads cannot overtake each other.
    """

    def __init__(self) -> None:
        self.start_lock, self._lock = threading.Lock(), threading.Lock()
        self._waiting: dict[Transfer, None] = {}

    def add(self, transfer: Transfer) -> None:
        with self._lock:
            self._waiting[transfer] = None

    def is_next(self, transfer: Transfer) -> bool:
        with self._lock:
            return next(iter(self._waiting), None) is transfer

    def remove(self, transfers: Sequence[Transfer]) -> None:
        """Give the turn to the next transfer, since these are launched or never will be."""
        with self._lock:
            for each in transfers:
                self._waiting.pop(each, None)
                each.has_had_its_turn.set()
            following = next(iter(self._waiting), None)
        if following is not None:
            following.queue.wake()

    def waiting(self, before: Transfer | None = None) -> list[Transfer]:
        """Return the transfers in their order: all of them, or those ahead of a given one."""
        with self._lock:
            waiting = list(self._waiting)
        if before is None:
            return waiting
        return waiting[: waiting.index(before)] if before in waiting else []

    def wait_for_agreements(self, before: Transfer | None = None) -> None:
        """Wait for the earlier calls one by one, so that the engine can diagnose their stalls."""
        for each in self.waiting(before):
            each.wait_for_agreement()

    def wait_for_turn(self, transfer: Transfer) -> None:
        """Wait until a transfer has been launched, or has failed."""
        self.wait_for_agreements(before=transfer)
        transfer.wait_for_agreement()
        transfer.has_had_its_turn.wait()


def torch_uses_nccl() -> bool:
    """Return whether any of torch's process groups may launch NCCL work."""
    backends = dist.distributed_c10d._world.pg_backend_config.values()
    return any("nccl" in each for each in backends)


def nccl_orders_launches() -> bool:
    """Return whether NCCL itself runs the work of all communicators in the order of the calls."""
    return os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1" and nccl_version() >= (2, 26)
