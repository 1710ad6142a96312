"""How a rank ends: in order, or by taking the job down after an uncaught exception.

A rank that has finished stays until all have. It serves what it had started, and tells any peer
that asks for more that it has left. So a peer that needs it raises, and others are not disturbed.
"""

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

from bluefog_lite.errors import BluefogError, PeerLostError
from bluefog_lite.runtime import launchers
from bluefog_lite.runtime.context import Context, process_slot
from bluefog_lite.runtime.mpi_job import end_mpi

_GRACE_SECONDS = 3.0


def leave(context: Context, patience: float = math.inf) -> None:
    engine, progress = context.engine, context.progress
    deadline = time.monotonic() + patience

    def wait_until(finished: Callable[[], bool]) -> None:
        def finished_in_time() -> bool:
            nonlocal deadline
            now = time.monotonic()
            if engine.stalls.lost:  # usually that peer has only seen the end a moment sooner
                deadline = min(deadline, now + 2 * _GRACE_SECONDS)
            if now > deadline:
                message = f"rank {context.rank} cannot part from the others"
                raise PeerLostError(message, engine.stalls.lost)
            return finished()

        progress.wait_until(finished_in_time, polled=True)

    with engine.lock:
        engine.leave()
    context.job.wait_for_all_to_leave(wait_until)
    progress.stop()
    context.job.close(wait_until)
    engine.router.close_local()
    engine.pool.close()


class _ProcessHooks:
    """Sees the process's uncaught exception, its forks and its exit."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._error: BaseException | None = None
        self._next_hook = sys.excepthook
        # Now, not in `init`: handlers run in reverse, and the user's may still communicate.
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._in_forked_child)

    def watch(self) -> None:
        if self._pid is None:
            self._pid = os.getpid()
            self._next_hook, sys.excepthook = sys.excepthook, self._on_uncaught

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._next_hook(kind, error, traceback)
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if os.getpid() != self._pid or interactive or (launchers.launched_size() or 1) == 1:
            return
        self._error = error
        launchers.report(f"raised {kind.__name__}: {error}")
        if process_slot.context is not None:
            print(f"bluefog: rank {process_slot.context.rank} failed", file=sys.stderr, flush=True)
        # The user's other threads could keep the process from ever getting to its exit.
        last_resort = threading.Timer(2 * _GRACE_SECONDS, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        context, process_slot.context = process_slot.context, None
        failed = self._error is not None
        if context is not None and (not failed or isinstance(self._error, PeerLostError)):
            # The peer that left may have an exit code to give, and can only if all part in order.
            try:
                launchers.report("leaving")
                leave(context, _GRACE_SECONDS if failed else math.inf)
                launchers.report("left")
                failed = False
            except (BluefogError, KeyboardInterrupt):
                failed = True
        if failed and context is not None:
            context.progress.stop()
        end_mpi(failed)

    def _in_forked_child(self) -> None:
        context, process_slot.context = process_slot.context, None
        if context is not None:
            process_slot.why_empty = "a forked child is no rank, and cannot communicate"
            process_slot.join = _refuse_to_join
            context.engine.router.close_local()  # or peers would not notice the parent's death


def _refuse_to_join() -> Context:
    raise BluefogError(f"bf.init: {process_slot.why_empty}")


process_hooks = _ProcessHooks()
