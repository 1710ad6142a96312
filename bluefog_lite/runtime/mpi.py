"""Starts and ends MPI, and uses it as the rendezvous and as the network backend of a job."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from bluefog_lite.compute.pool import SharedFile
from bluefog_lite.engine.engine import Engine
from bluefog_lite.errors import BluefogError, StallError
from bluefog_lite.group.group import AllgatherBytes
from bluefog_lite.rendezvous.protocol import PeerInfo
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.runtime.supervision import is_under_bfrun, mpi_segments, remove_files
from bluefog_lite.transport.mpi import MpiTransport

if TYPE_CHECKING:
    from mpi4py.MPI import Comm, Request

# A signal handler can raise between sending a frame and counting it. So counts that have not
# changed for this many seconds are accepted, even if they do not add up.
_MISCOUNTED_AFTER = 3.0


class MpiUnusableError(BluefogError):
    """There is no MPI library, or the library does not belong to the launcher."""


def _load_mpi() -> ModuleType:
    """Load the library without starting it, which aborts the process under the wrong launcher."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.finalize = False  # It would run in forked children too, so `end_mpi` does it.
    before, mpi4py.rc.initialize = mpi4py.rc.initialize, False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MpiUnusableError(
            "an MPI launcher started this process, but no MPI library can be loaded. "
            "Install one, for example with: pip install mpich"
        ) from error
    finally:
        mpi4py.rc.initialize = before
    return MPI


def _require_the_launchers_protocol(mpi: ModuleType) -> None:
    """Raise an error if the library is known not to speak the protocol that the launcher offers."""
    has_pmi = "PMI_FD" in os.environ or "PMI_PORT" in os.environ
    has_pmix, (vendor, version) = "PMIX_RANK" in os.environ, mpi.get_vendor()
    speaks_only_pmix = vendor == "Open MPI" and version >= (5,)
    text = mpi.Get_library_version().lower()
    speaks_only_pmi = vendor == "MPICH" and not ("pmix" in text or "cray" in text)
    if has_pmi != has_pmix and (speaks_only_pmi if has_pmix else speaks_only_pmix):
        offered, flag = ("PMIx", "pmi2") if has_pmix else ("PMI", "pmix")
        raise MpiUnusableError(
            f"{vendor} cannot talk to this launcher, which speaks only {offered}. Use bfrun, that "
            f"library's own mpiexec or srun --mpi={flag}, or point MPI4PY_LIBMPI at the launcher's "
            "libmpi."
        )


def place_in_world(fits_launcher: Callable[[str], bool]) -> tuple[int, int]:
    """Return the rank and the size that MPI learns from a launcher that this library cannot read.

    MPI_Init aborts the process under a launcher whose protocol it does not speak. So MPI is started
    only if `fits_launcher` accepts the library's description of itself.
    """
    mpi = _load_mpi()
    if not fits_launcher(mpi.Get_library_version()) and world_size() == 1:
        raise MpiUnusableError(f"{mpi.get_vendor()[0]} cannot get the ranks from that launcher.")
    if not mpi.Is_initialized():
        mpi.Init_thread()
    if world_size() == 1:
        remove_files(mpi_segments("self"))
    return mpi.COMM_WORLD.Get_rank(), world_size()


def world_size() -> int:
    """Return the size of MPI's world, or 1 if MPI is not running."""
    mpi = sys.modules.get("mpi4py.MPI")
    is_running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    return int(mpi.COMM_WORLD.Get_size()) if mpi and is_running else 1


def end_mpi(failed: bool) -> None:
    """Finalize MPI at exit. If this rank has failed, finalizing would hang, so abort instead."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    import mpi4py.run

    if not failed:
        if mpi4py.rc.finalize is False:
            mpi.Finalize()
    elif not (is_under_bfrun() and mpi4py.rc.finalize is False):
        # bfrun ends the job by itself, and spares ranks that are saving in their grace period.
        mpi4py.run.set_abort_status(1)  # This takes effect after Python has flushed its output.


def call_before_finalize(callback: Callable[[], None]) -> None:
    """Run a callback at the start of MPI_Finalize, which first deletes COMM_SELF's attributes."""
    mpi = _load_mpi()
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: callback()), True)


class MpiRendezvous:
    """A rendezvous on a duplicate of `comm` or COMM_WORLD, so that no user's message matches."""

    def __init__(self, comm: "Comm | None", expected_size: int, timeout: float) -> None:
        mpi = _load_mpi()
        if not mpi.Is_initialized():
            _require_the_launchers_protocol(mpi)
            mpi.Init_thread()
        given = mpi.COMM_WORLD if comm is None else comm
        self._rank, self._size = given.Get_rank(), given.Get_size()
        if self._size != expected_size:
            remove_files(mpi_segments("self"))
            raise MpiUnusableError(
                f"the launcher started {expected_size} ranks, but MPI sees {self._size}: the "
                f"launcher does not belong to the library in use ({mpi.get_vendor()[0]}). Use "
                "that library's mpiexec, or point MPI4PY_LIBMPI at the launcher's libmpi."
            )
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            raise BluefogError("MPI was started without thread support, which bluefog_lite needs")
        self.comm: Comm
        self.comm, request = given.Idup()
        self.is_comm_taken = False  # Whether `MpiNetwork` goes on using the duplicate.
        self._finish(request, timeout)
        remove_files(mpi_segments("self"))  # All ranks have mapped these files by now.

    def exchange(self, info: PeerInfo, timeout: float) -> list[PeerInfo]:
        text = json.dumps(info).encode()
        length, lengths = np.array([len(text)]), np.empty(self._size, np.int64)
        self._finish(self.comm.Iallgather(length, lengths), timeout)
        own, texts = text.ljust(lengths.max()), np.empty((self._size, lengths.max()), np.uint8)
        self._finish(self.comm.Iallgather(own, texts), timeout)
        return [json.loads(row.tobytes()) for row in texts]

    def close(self) -> None:
        if not self.is_comm_taken:
            self.comm.Free()

    def _finish(self, request: "Request", timeout: float) -> None:
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > timeout:
                raise StallError(
                    f"rank {self._rank} has waited {waited:.0f} s for the others to call bf.init()"
                )
            time.sleep(min(waited / 16, 0.01))


class MpiNetwork(NetworkBackend):
    """Connects the hosts with MPI. It takes over the communicator of the rendezvous."""

    backend = "mpi"
    has_allreduce = True

    def __init__(self, rendezvous: MpiRendezvous) -> None:
        self._comm, rendezvous.is_comm_taken = rendezvous.comm, True
        self.transport = MpiTransport(self._comm)

    def listen(self, file: SharedFile | None) -> MpiTransport:
        return self.transport

    def allreduce(self, engine: Engine, flat: torch.Tensor, allgather: AllgatherBytes) -> None:
        for start in range(0, len(flat), 2**30):  # Open MPI counts elements in 31 bits.
            self._sum(flat[start : start + 2**30].numpy(), engine)

    def close(self, engine: Engine) -> None:
        # MPI must end with nothing in flight. The ranks sum their counters until two sums in a row
        # are equal, with every frame received and no rank busy.
        transport, last, deadline = self.transport, None, math.inf
        while True:
            own = [transport.sent, transport.received, transport.is_busy()]
            totals = np.array([*own, time.monotonic() > deadline], np.int64)
            self._sum(totals, engine)
            *counts, is_overdue = totals.tolist()
            sent, received, busy = counts
            if counts != last:
                last = counts
                deadline = time.monotonic() + (engine.timeout if busy else _MISCOUNTED_AFTER)
            elif not busy and (sent == received or is_overdue):
                break
            elif is_overdue:
                raise StallError("a transfer on MPI has not finished at shutdown")
        transport.close()

    def _sum(self, array: NDArray[Any], engine: Engine) -> None:
        request: Request | None = None

        def is_done() -> bool:  # MPI is called only in here, where no other thread can be using it.
            nonlocal request
            if request is None:
                request = self._comm.Iallreduce(_load_mpi().IN_PLACE, array)
            return request.Test()

        engine.progress.wait_until(is_done, polled=True)
