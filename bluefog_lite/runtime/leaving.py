"""How a rank ends: in order, or by taking the job down after an uncaught exception.

A rank that has finished stays until all have. It serves what it had started, and tells any peer
that asks for more that it has left. So a peer that needs it raises, and others are not disturbed.
"""

import atexit
import contextlib
import ctypes
import logging
import math
import os
import sys
import threading
import time
from functools import partial
from types import TracebackType

from bluefog_lite.engine.frames import FAREWELL
from bluefog_lite.engine.task import Task
from bluefog_lite.errors import BluefogError, PeerLostError, StallError
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.view import View
from bluefog_lite.runtime.barrier import barrier_exchanges, launch_global
from bluefog_lite.runtime.context import Context, process_slot
from bluefog_lite.runtime.launchers import launched_size
from bluefog_lite.runtime.mpi_job import call_before_finalize, end_mpi
from bluefog_lite.runtime.supervision import report

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 3.0


def leave(context: Context, patience: float = math.inf) -> bool:
    """False if the job goes on, or has ended, without this rank."""
    engine, progress = context.engine, context.progress
    deadline = time.monotonic() + patience

    def meet_the_others() -> None:
        with engine.lock:
            farewell = engine.start(FAREWELL, _farewell(context, context.members))
        progress.wait_until(lambda: farewell.done or time.monotonic() > deadline)
        if not farewell.done:
            raise StallError(f"rank {context.rank} has waited in vain for the others to leave")
        farewell.conclude()

    try:
        if context.membership is not None:
            return _leave_the_survivors(context, context.membership)
        if patience == math.inf:
            context.requests.wait_for_own()
        with engine.lock:
            engine.leave()
        meet_the_others()
        if queue := context.gpus.queue:
            queue.drain()
            queue.close(in_order=True)
            context.gpus.queue = None
        progress.stop()
        meet_the_others()  # nobody reads anybody's memory any more
        context.job.close(progress)
    except BaseException:
        abort(context)
        raise
    engine.router.close_local()
    engine.pool.close()
    return True


def _farewell(context: Context, members: View) -> Task:
    return Task("shutdown", barrier_exchanges(context.rank, members.ranks))


def _leave_the_survivors(context: Context, membership: Membership) -> bool:
    """The first to pass the farewell ends the ledger, so that no exit counts as a loss."""
    engine, progress = context.engine, context.progress
    with engine.lock:
        membership.has_finished = True
        engine.leave()
    with contextlib.suppress(PeerLostError):
        farewell = launch_global(context, FAREWELL, partial(_farewell, context))
        progress.wait_until(lambda: farewell.done or not membership.is_active())
        membership.end()
        progress.wait_until(lambda: not membership.is_active())
    if membership.error is not None:
        logger.info("%s", membership.error)
        abort(context)
        return False
    progress.stop()
    with engine.lock:
        last = engine.start(f"{FAREWELL}, for good", _farewell(context, membership.epochs[-1]))
    deadline = engine.clock() + _GRACE_SECONDS
    progress.wait_until(lambda: last.done or engine.clock() > deadline)
    membership.have_all_parted = last.done and last.failure is None
    if context.membership_service is not None:
        context.membership_service.close()
    context.job.close(progress) if membership.have_all_parted else context.job.abort()
    engine.router.close_local()
    engine.pool.close()
    return True


def abort(context: Context) -> None:
    if context.membership is not None:
        context.membership.give_up("it has failed")
    if context.membership_service is not None:
        context.membership_service.close()
    if queue := context.gpus.queue:
        queue.close(in_order=False)
    context.progress.stop()
    context.job.abort()


class _ProcessHooks:
    """Sees the process's uncaught exception, its forks and its exit."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._has_failed = self._has_lost_a_peer = False
        self._next_hook = sys.excepthook
        self._leaving: Context | None = None
        # Now, not in `init`: handlers run in reverse, and the user's may still communicate.
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._in_forked_child)

    def watch(self) -> None:
        """Call it before joining."""
        if context := self._take_context():
            self.leave(context)
        if self._pid is None:
            self._pid = os.getpid()
            self._next_hook, sys.excepthook = sys.excepthook, self._on_uncaught

    def leave(self, context: Context, patience: float = math.inf) -> None:
        self._has_failed = True  # unless it gets to the end
        report("leaving")
        report("left" if leave(context, patience) else "dropped")
        self._has_failed = False

    def leave_before_mpi_ends(self) -> None:
        """For a script that calls MPI.Finalize() itself."""

        def leave_now() -> None:
            if context := self._take_context():
                self.leave(context)

        call_before_finalize(leave_now)

    def leave_later(self, context: Context) -> None:
        self._leaving = context
        with context.engine.lock:
            context.engine.leave()

    def _take_context(self) -> Context | None:
        context, process_slot.context, self._leaving = (
            process_slot.context or self._leaving,
            None,
            None,
        )
        return context

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._next_hook(kind, error, traceback)
        context = process_slot.context or self._leaving
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        is_alone = launched_size() == 1 and (context is None or context.size == 1)
        if os.getpid() != self._pid or interactive or is_alone:
            return
        self._has_failed, self._has_lost_a_peer = True, isinstance(error, PeerLostError)
        report(f"raised {kind.__name__}: {error}")
        if context is not None:
            print(f"bluefog: rank {context.rank} failed", file=sys.stderr, flush=True)
            if context.membership is not None:
                context.membership.give_up("it has failed")
        # The user's other threads could keep the process from ever getting to its exit.
        last_resort = threading.Timer(2 * _GRACE_SECONDS, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        context = self._take_context()
        if context is not None and self._has_failed and not self._has_lost_a_peer:
            abort(context)
        elif context is not None:
            # A peer that has left may have an exit code to give, and can only if all part in order.
            try:
                self.leave(context, _GRACE_SECONDS if self._has_lost_a_peer else math.inf)
            except (BluefogError, KeyboardInterrupt) as error:
                report(f"hindered {type(error).__name__}: {error}")
        end_mpi(self._has_failed)

    def _in_forked_child(self) -> None:
        context = self._take_context() if self._pid else None  # a worker's holds no connections
        if context is not None:
            process_slot.why_empty = "a forked child is no rank, and cannot communicate"
            process_slot.join = _refuse_to_join
            context.engine.router.close_local()  # or peers would not notice the parent's death
            context.job.drop_in_child()
            if context.membership_service is not None:
                context.membership_service.drop_in_child()
            # Never to be freed: gloo's objects would wait for threads that a child does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))


def _refuse_to_join() -> Context:
    raise BluefogError(f"bf.init: {process_slot.why_empty}")


process_hooks = _ProcessHooks()
