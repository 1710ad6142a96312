"""A job that an MPI launcher started."""

import json
import sys
import time
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from bluefog_lite.errors import BluefogError, StallError
from bluefog_lite.runtime.job import Card, WaitUntil
from bluefog_lite.runtime.leftovers import mpi_segments, remove_files
from bluefog_lite.transport.base import Transport
from bluefog_lite.transport.mpi import MpiTransport

if TYPE_CHECKING:
    from mpi4py.MPI import Request


def _load_mpi() -> ModuleType:
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.finalize = False  # it would also run in forked children; see `end_mpi`
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BluefogError(
            "an MPI launcher started this process, but no MPI library can be loaded. "
            "Install one, for example with: pip install mpich"
        ) from error
    return MPI


def end_mpi(failed: bool) -> None:
    """At exit. After a failure, finalizing would wait for ever for peers: abort the job instead."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    import mpi4py.run

    if failed:
        mpi4py.run.set_abort_status(1)  # takes effect once Python has cleaned up and flushed
    elif mpi4py.rc.finalize is False:
        mpi.Finalize()


class MpiJob:
    def __init__(self, expected_size: int, timeout: float) -> None:
        mpi = _load_mpi()
        if not mpi.Is_initialized():
            mpi.Init_thread()
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            raise BluefogError("MPI was started without thread support, which bluefog_lite needs")
        self.rank: int = mpi.COMM_WORLD.Get_rank()
        self.size: int = mpi.COMM_WORLD.Get_size()
        if self.size != expected_size:
            remove_files(mpi_segments("self"))
            raise BluefogError(
                f"the launcher started {expected_size} ranks, but MPI sees {self.size}: the "
                f"launcher does not belong to the library in use ({mpi.get_vendor()[0]}). Use "
                "that library's mpiexec, or point MPI4PY_LIBMPI at the launcher's libmpi."
            )
        self._comm, request = mpi.COMM_WORLD.Idup()
        self._finish(request, timeout)
        remove_files(mpi_segments("self"))  # all ranks have mapped them by now
        self._mpi_transport = MpiTransport(self._comm)
        self.transport: Transport = self._mpi_transport

    def exchange_cards(self, card: Card, timeout: float) -> list[Card]:
        text = json.dumps(card).encode()
        length, lengths = np.array([len(text)]), np.empty(self.size, np.int64)
        self._finish(self._comm.Iallgather(length, lengths), timeout)
        mine, texts = text.ljust(lengths.max()), np.empty((self.size, lengths.max()), np.uint8)
        self._finish(self._comm.Iallgather(mine, texts), timeout)
        return [json.loads(row.tobytes()) for row in texts]

    def wait_for_all_to_leave(self, wait_until: WaitUntil) -> None:
        wait_until(self._comm.Ibarrier().Test)

    def close(self, wait_until: WaitUntil) -> None:
        # MPI must end with nothing in flight. That holds when two censuses in a row are the same,
        # with every frame received and no rank busy.
        transport, last = self._mpi_transport, None
        while True:
            mine = np.array([transport.sent, transport.received, transport.is_busy()], np.int64)
            totals = np.empty_like(mine)
            wait_until(self._comm.Iallreduce(mine, totals).Test)
            sent, received, busy = census = totals.tolist()
            if census == last and sent == received and not busy:
                break
            last = census
        transport.close()

    def _finish(self, request: "Request", timeout: float) -> None:
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > timeout:
                raise StallError(
                    f"rank {self.rank} has waited {waited:.0f} s for the others to call bf.init()"
                )
            time.sleep(min(waited / 16, 0.01))
