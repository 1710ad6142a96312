"""How a rank leaves its job: together with the others, or at once after a failure.

A rank that has finished stays until all ranks have. It completes what it has started, and tells any
peer that asks for more that it has left. A peer that still needs it therefore gets an error, and
the other peers are not disturbed.
"""

import contextlib
import logging
import math
import time
from functools import partial

from bluefog_lite.engine.task import Task
from bluefog_lite.engine.wire.frames import SHUTDOWN, OpKey
from bluefog_lite.errors import PeerLostError, StallError
from bluefog_lite.group.barrier import attempt_in_epoch, barrier_exchanges
from bluefog_lite.group.view import View
from bluefog_lite.membership.membership import Membership
from bluefog_lite.runtime.state import Runtime

logger = logging.getLogger(__name__)

GRACE_SECONDS = 3.0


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

    runtime.meter.has_finished = True
    if runtime.publisher is not None:
        runtime.publisher.close()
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
    membership log, so that no later exit counts as a failure.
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
    deadline = engine.clock() + GRACE_SECONDS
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
    if runtime.publisher is not None:
        runtime.publisher.close()
    if runtime.world.membership is not None:
        runtime.world.membership.give_up("it has failed")
    if runtime.membership_service is not None:
        runtime.membership_service.close()
    runtime.gpus.close(graceful=False)
    runtime.engine.progress.stop()
    runtime.network.abort()
