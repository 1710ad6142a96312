"""How a rank ends: in an orderly way, or by taking the job down after an uncaught exception.

A rank that has finished stays until all ranks have. It completes what it has started, and tells any
peer that asks for more that it has left. A peer that still needs it therefore gets an error, and
the other peers are not disturbed.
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

from bluefog_lite.engine.task import Task
from bluefog_lite.engine.wire.frames import SHUTDOWN, OpKey
from bluefog_lite.errors import BluefogError, JoinError, PeerLostError, StallError
from bluefog_lite.group.barrier import attempt_in_epoch, barrier_exchanges
from bluefog_lite.group.view import View
from bluefog_lite.membership.membership import Membership
from bluefog_lite.runtime.launchers import launched_size
from bluefog_lite.runtime.mpi import call_before_finalize, end_mpi
from bluefog_lite.runtime.state import Runtime, process_slot
from bluefog_lite.runtime.supervision import report

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 3.0


def leave(runtime: Runtime, patience: float = math.inf) -> bool:
    """Leave the job, and wait for the other ranks for at most `patience` seconds.

    A finite `patience` is for leaving after a peer has failed. Window requests are then not waited
    for, since that wait would ignore the deadline. With on_failure="continue", `patience` is not
    used.

    Returns:
        True after an orderly end. False if this rank has dropped out of a job with
            on_failure="continue", for example because it finished while peers still needed it.
    """
    engine, world, deadline = runtime.engine, runtime.world, time.monotonic() + patience

    def wait_for_the_others() -> None:
        barrier = engine.start(OpKey(name=SHUTDOWN), _barrier(engine.rank, world.view))
        engine.progress.wait_until(lambda: barrier.done or time.monotonic() > deadline)
        if not barrier.done:
            raise StallError(f"rank {engine.rank} has waited in vain for the others to leave")
        barrier.result()

    try:
        if world.membership is not None:
            return _leave_with_the_survivors(runtime, world.membership)
        if patience == math.inf:
            engine.windows.flush()
        engine.leave()
        wait_for_the_others()
        runtime.gpus.close(graceful=True)
        engine.progress.stop()
        wait_for_the_others()  # After this, no rank reads the memory of another.
        runtime.network.close(engine)
    except BaseException:
        abort(runtime)
        raise
    engine.router.close_local()
    engine.pool.close()
    return True


def _barrier(rank: int, view: View) -> Task:
    return Task("shutdown", barrier_exchanges(rank, view.job_ranks))


def _leave_with_the_survivors(runtime: Runtime, membership: Membership) -> bool:
    """Do the work of `leave` in a job that goes on when a rank is lost.

    The first barrier is retried if a rank is lost meanwhile. The first rank to pass it ends the
    membership log, the shared record of who is alive, so that no later exit counts as a failure.
    The second barrier shows that all ranks have stopped communicating, so that the network can be
    closed gracefully. Nothing would retry it, so it gets only a few seconds.
    """
    engine, progress, recovery = runtime.engine, runtime.engine.progress, membership.recovery
    build = partial(_barrier, engine.rank)
    membership.has_finished = True
    if membership.is_alone and recovery.is_active():
        why = "it has ended before the first training pass of a DistributedOptimizer"
        logger.warning("rank %d has not taken part in the job: %s", engine.rank, why)
        membership.give_up(why)
    engine.windows.flush()
    engine.leave()
    with contextlib.suppress(PeerLostError):
        attempt = partial(attempt_in_epoch, runtime.world, build, False)  # False: not per machine.
        first = recovery.start_collective(OpKey(name=SHUTDOWN), attempt)
        progress.wait_until(lambda: first.done or not recovery.is_active())
        membership.end()
        progress.wait_until(lambda: not recovery.is_active())
    if recovery.error is not None:
        logger.info("%s", recovery.error)
        abort(runtime)
        return False
    runtime.gpus.close(graceful=True)
    progress.stop()
    view = runtime.world.view_in(len(membership.history.views) - 1)
    last = engine.start(OpKey(name=f"{SHUTDOWN}, for good"), build(view))
    deadline = engine.clock() + _GRACE_SECONDS
    progress.wait_until(lambda: last.done or engine.clock() > deadline)
    membership.have_all_left = last.done and last.failure is None
    if runtime.membership_service is not None:
        runtime.membership_service.close()
    if membership.have_all_left:
        runtime.network.close(engine)
    else:
        runtime.network.abort()
    engine.router.close_local()
    engine.pool.close()
    return True


def abort(runtime: Runtime) -> None:
    """Stop all threads and transports after a failure, without waiting for any peer."""
    if runtime.world.membership is not None:
        runtime.world.membership.give_up("it has failed")
    if runtime.membership_service is not None:
        runtime.membership_service.close()
    runtime.gpus.close(graceful=False)
    runtime.engine.progress.stop()
    runtime.network.abort()


class _ProcessHooks:
    """Makes a real rank leave or abort when its process exits, fails or forks.

    `report` tells the launcher `bfrun` of each event, so that it can blame the right rank.
    """

    def __init__(self) -> None:
        self._pid: int | None = None
        self._has_failed = self._has_lost_a_peer = False
        self._next_hook = sys.excepthook
        self._leaving: Runtime | None = None
        # Exit handlers run last to first, so those that the user adds later can still communicate.
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._in_forked_child)

    def watch(self) -> None:
        """Install the hooks before the process joins a job, and finish leaving any earlier job.

        Leaving an earlier job blocks until all of its ranks have left too.
        """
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
        self._next_hook(kind, error, traceback)
        runtime = process_slot.runtime or self._leaving
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        is_alone = launched_size() == 1 and (runtime is None or runtime.engine.size == 1)
        is_alone &= not isinstance(error, JoinError)  # Its launcher must not try again.
        if os.getpid() != self._pid or interactive or is_alone:
            return
        self._has_failed, self._has_lost_a_peer = True, isinstance(error, PeerLostError)
        report(f"raised {kind.__name__}: {error}")
        if runtime is not None:
            print(f"bluefog: rank {runtime.engine.rank} failed", file=sys.stderr, flush=True)
            if runtime.world.membership is not None:
                runtime.world.membership.give_up("it has failed")
        # The user's other threads could keep the process from ever getting to its exit.
        last_resort = threading.Timer(2 * _GRACE_SECONDS, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()

    def _at_exit(self) -> None:
        """Leave the job at exit, or abort it if this rank has failed.

        If the failure was only a `PeerLostError`, the peer may have left early and be waiting in
        the final barrier. This rank then still joins that barrier for a few seconds, so that the
        peer can exit with its own exit code.
        """
        if os.getpid() != self._pid:
            return
        runtime = self._take_runtime()
        if runtime is not None and self._has_failed and not self._has_lost_a_peer:
            abort(runtime)
        elif runtime is not None:
            try:
                self.leave(runtime, _GRACE_SECONDS if self._has_lost_a_peer else math.inf)
            except (BluefogError, KeyboardInterrupt) as error:
                report(f"shutdown_error {type(error).__name__}: {error}")
        end_mpi(self._has_failed)

    def _in_forked_child(self) -> None:
        """Cut a forked child off from the job.

        `_pid` is None if this process never joined a job itself, as in a spawned DataLoader worker.
        There are then no connections to close.
        """
        runtime = self._take_runtime() if self._pid else None
        if runtime is not None:
            process_slot.why_empty = "a forked child is no rank, and cannot communicate"
            process_slot.join = _refuse_to_join
            runtime.engine.router.close_local()  # Peers must be able to notice the parent's death.
            runtime.network.drop_in_child()
            if runtime.membership_service is not None:
                runtime.membership_service.drop_in_child()
            # Never free the runtime: Gloo would wait for threads that a child does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))


def _refuse_to_join() -> Runtime:
    raise BluefogError(f"bf.init: {process_slot.why_empty}")


process_hooks = _ProcessHooks()
