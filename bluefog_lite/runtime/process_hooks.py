"""Makes a real rank leave or abort when its process exits, fails or forks."""

import atexit
import ctypes
import math
import os
import sys
import threading
from types import TracebackType

from bluefog_lite.errors import JOB_HAS_ENDED, BluefogError, JoinError, PeerLostError
from bluefog_lite.runtime.discovery.launchers import launched_size
from bluefog_lite.runtime.leaving import GRACE_SECONDS, abort, leave
from bluefog_lite.runtime.mpi import call_before_finalize, end_mpi
from bluefog_lite.runtime.state import Runtime, process_slot
from bluefog_lite.runtime.supervision import report


class _ProcessHooks:
    """The hooks report each event to `bfrun`, so that it can blame the right rank."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._has_failed = self._has_lost_a_peer = False
        self._next_hook = sys.excepthook
        self._leaving: Runtime | None = None
        # Exit handlers run last to first, so those that the user adds later can still communicate.
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._in_forked_child)

    def watch(self) -> None:
        """Install the hooks for a new job, and wait until all ranks have left any earlier one."""
        if runtime := self._take_runtime():
            self.leave(runtime)
        if self._pid is None:
            self._pid = os.getpid()
            self._next_hook, sys.excepthook = sys.excepthook, self._on_uncaught

    def leave(self, runtime: Runtime, patience: float = math.inf) -> None:
        self._has_failed = True  # This stays set if leaving raises an exception.
        report("leaving")
        report("left" if leave(runtime, patience) else "dropped")
        self._has_failed = False

    def leave_before_mpi_ends(self) -> None:
        """Leave in time even if the script calls MPI.Finalize() itself."""

        def leave_now() -> None:
            if runtime := self._take_runtime():
                self.leave(runtime)

        call_before_finalize(leave_now)

    def leave_later(self, runtime: Runtime) -> None:
        """Tell the peers that this rank has left, but wait for them only at exit."""
        self._leaving = runtime
        runtime.engine.leave()

    def _take_runtime(self) -> Runtime | None:
        """Remove and return the runtime that has yet to finish leaving, if there is one."""
        runtime = process_slot.runtime or self._leaving
        process_slot.runtime = self._leaving = None
        return runtime

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        """Print an uncaught exception as usual, and make sure that this rank's process ends."""
        if is_too_late := isinstance(error, JoinError) and JOB_HAS_ENDED in str(error):
            print(f"bluefog: {error}", file=sys.stderr, flush=True)
        else:
            self._next_hook(kind, error, traceback)
        runtime = process_slot.runtime or self._leaving
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        is_only_rank = launched_size() == 1 and (runtime is None or runtime.engine.size == 1)
        is_refused = isinstance(error, JoinError)  # Its launcher must learn not to try again.
        if os.getpid() != self._pid or interactive or (is_only_rank and not is_refused):
            return
        self._has_failed, self._has_lost_a_peer = True, isinstance(error, PeerLostError)
        report(f"raised {kind.__name__}: {error}")
        if runtime is not None:
            if not is_too_late:
                print(f"bluefog: rank {runtime.engine.rank} failed", file=sys.stderr, flush=True)
            if runtime.world.membership is not None:
                runtime.world.membership.give_up("it has failed")
        # The user's other threads could keep the process from ever getting to its exit.
        last_resort = threading.Timer(2 * GRACE_SECONDS, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()

    def _at_exit(self) -> None:
        """Leave the job at exit, or abort it if this rank has failed.

        If the failure was only a `PeerLostError`, the peer may have left early and be waiting in
        the final barrier. This rank then still enters that barrier for a few seconds, so that the
        peer can exit with its own exit code.
        """
        if os.getpid() != self._pid:
            return
        runtime = self._take_runtime()
        if runtime is not None and self._has_failed and not self._has_lost_a_peer:
            abort(runtime)
        elif runtime is not None:
            try:
                self.leave(runtime, GRACE_SECONDS if self._has_lost_a_peer else math.inf)
            except (BluefogError, KeyboardInterrupt) as error:
                report(f"shutdown_error {type(error).__name__}: {error}")
        end_mpi(self._has_failed)

    def _in_forked_child(self) -> None:
        """Cut a forked child off from the job.

        `_pid` is None if this process was never a rank itself, as in a spawned DataLoader worker.
        There are then no connections to close.
        """
        runtime = self._take_runtime() if self._pid else None
        if runtime is not None:
            process_slot.why_empty = "a forked child is no rank, and cannot communicate"
            process_slot.make_runtime = _refuse_to_initialize
            runtime.engine.router.close_local()  # Peers must be able to notice the parent's death.
            runtime.network.drop_in_child()
            # Never free the runtime: Gloo would wait for threads that a child does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))


def _refuse_to_initialize() -> Runtime:
    raise BluefogError(f"bf.init: {process_slot.why_empty}")


process_hooks = _ProcessHooks()
