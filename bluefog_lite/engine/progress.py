"""The threads that drive the engine, which means to poll the transports and advance operations.

A blocking call drives the engine on the caller's thread. One background thread drives it while
peers depend on this rank and no caller is waiting. Otherwise that thread polls every 25 ms, to
answer the questions of peers. Of the threads that wait, one is the *leader* and sleeps in the
transports. The others are *followers*, and sleep until the leader wakes them.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable
from traceback import walk_stack

from bluefog_lite.engine.diagnosis.deadlocks import DeadlockDetector
from bluefog_lite.engine.diagnosis.stalls import CHECK_EVERY, StallMonitor
from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.reentry import ASLEEP, IN_ENGINE, this_thread
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.errors import BluefogError
from bluefog_lite.transport.threads import BackgroundThread, Doorbell, ThreadError

logger = logging.getLogger(__name__)

_POLL_EVERY = 0.025
_TRIM_EVERY = 1.0
_BURST_CALLS = 128  # After this many nonblocking calls without a wait, polls come in batches.
_BATCH_SECONDS = 0.005
# Other packages whose threads many processes have, and which never run the user's code.
_NEVER_CALL = (
    "tqdm.", "torch.utils.data.", "multiprocessing.queues", "multiprocessing.resource_sharer",
    "tensorboard", "wandb.",
)  # fmt: skip


class Progress:
    """Waits for operations, and drives the engine meanwhile. Any thread may call its methods.

    With `threaded=False` there is one caller and no background thread.
    """

    def __init__(self, matcher: Matcher, threaded: bool) -> None:
        self.stalls = StallMonitor(matcher, DeadlockDetector(matcher, self._blocking_operation))
        self._matcher = matcher
        self._leader: int | None = None
        self._followers: dict[int, Doorbell] = {}
        self._blocked: dict[int, Operation | None] = {}  # What each of the user's threads awaits.
        self._needed = Doorbell()
        self._stopped = False
        self._streak = 0  # The nonblocking calls since the last wait.
        self._thread: threading.Thread | None = None
        if threaded:
            self._thread = BackgroundThread("progress", self._run, self.report_error)
            self._thread.start()

    def wait(self, operation: Operation, enough: Callable[[], bool] = lambda: False) -> None:
        """Wait until the operation is done or `enough()` is true. An interrupt aborts it."""
        operation.is_awaited = True
        try:
            if operation.task.deadline is not None:
                self._wait_for_deadline(operation, operation.task.deadline.seconds, enough)
            if operation.messages:
                # A poll would also take the frames of later calls, away from the fast path.
                with self._matcher.lock:
                    operation.advance_if_inline()
            self.wait_until(lambda: operation.done or enough(), operation)
        except BaseException as error:
            with self._matcher.lock:
                operation.abort(Failure.raised(self._matcher.rank, error))
            raise

    def _wait_for_deadline(
        self, operation: Operation, seconds: float, enough: Callable[[], bool]
    ) -> None:
        """Wait like `wait` until the deadline, and then give up on the peers that are late."""
        matcher = self._matcher
        if operation.due_at is None:
            self.poll_once()
            with matcher.lock:
                operation.due_at = matcher.clock() + seconds
                if not operation.done:
                    operation.skip_late_peers(only_if_behind=True)
        due_at = operation.due_at
        self.wait_until(
            lambda: operation.done or enough() or matcher.clock() > due_at, operation, polled=True
        )
        with matcher.lock:
            if not (operation.done or enough()):
                operation.skip_late_peers(only_if_behind=False)

    def wait_until(
        self, finished: Callable[[], bool], operation: Operation | None = None, polled: bool = False
    ) -> None:
        """Drive the engine until `finished()` is true.

        No other thread uses the engine or the transports while `finished` runs. Pass `polled` if
        the condition can become true without a frame arriving.
        """
        thread, state = threading.get_ident(), this_thread.state
        place = state.place
        try:
            state.place = IN_ENGINE
            self._blocked[thread], self._streak = operation, 0
            if self._leader:
                self._matcher.router.wake()  # The background thread then lets this one lead.
            self._drive(finished, polled, operation=operation)
        finally:
            state.place = place
            del self._blocked[thread]
        self.continue_in_background()

    def poll(self, operation: Operation) -> bool:
        """Return whether the operation is done, without waiting."""
        operation.is_awaited = True
        if not operation.done:
            self.poll_once()
        with self._matcher.lock:  # The thread that set `done` may still be ending the operation.
            return operation.done

    def poll_once(self) -> None:
        """Handle the frames that have arrived, without waiting."""
        if self._thread is None:
            self._matcher.router.sleep(0.0, 0.0)  # This gives the other simulated ranks a turn.
        with self._matcher.lock:
            self._step()
            self._matcher.raise_if_broken()
        self.continue_in_background()

    def resume(self, operation: Operation) -> None:
        """Let an operation go on whose task was waiting for the user (`Task.is_held`)."""
        with self._matcher.lock:
            operation.task.is_held = False
            operation.wake()

    def leave_to_background(self) -> None:
        """Have the background thread go on with a nonblocking call that has just started."""
        self._streak += 1
        self.continue_in_background()

    def continue_in_background(self) -> None:
        """Wake the background thread if there is work that cannot wait for its next poll."""
        if self._leader:
            self._wake_leader()
        elif self._matcher.needs_driving():
            self._needed.ring()

    def _wake_leader(self) -> None:
        """An idle background thread is left asleep, as it would only take the GIL for nothing."""
        matcher = self._matcher
        if self._blocked or matcher.active or matcher.router.is_busy():
            matcher.router.wake()

    def report_error(self, error: ThreadError) -> None:
        """Record the error of a background thread. From now on, every wait raises it."""
        matcher = self._matcher
        with matcher.lock:
            if matcher.error is not None:
                return
            matcher.error = error
            # The script may be far from its next call, so the error is logged too.
            logger.error("rank %d cannot go on: %s", matcher.rank, error, exc_info=error.__cause__)
            matcher.policy.on_thread_error(str(error))
            if not self._stopped:
                matcher.router.wake()

    def stop(self) -> None:
        """End the background thread, and abort the operations that have not finished."""
        matcher, self._stopped = self._matcher, True
        if self._thread is not None:
            self._needed.ring()
            matcher.router.wake()
            self._thread.join()
        with matcher.lock:
            matcher.take_over_fast_calls()
            for operation in list(matcher.active.values()):
                error = BluefogError(f"{operation.title()} had not finished at shutdown")
                operation.abort(Failure.raised(matcher.rank, error), error)

    def describe_wait(self) -> str:
        """Say where this rank waits, in words that complete "rank 0 waits ..."."""
        for operation in self._blocked.values():
            if operation is not None:
                return f"in {operation.title()} for the ranks {operation.late_peers()}"
        return "for a mutex" if self._blocked else "nowhere"

    def _step(self) -> bool:
        matcher = self._matcher
        self.stalls.check(matcher.clock())
        try:
            moved = matcher.step()
        except ThreadError as error:  # A transport passes on the errors of its own threads.
            self.report_error(error)
            moved = True
        if self._followers:
            self._wake_followers()
        if moved and self._leader:
            self._wake_leader()
        return moved

    def _drive(
        self,
        finished: Callable[[], bool],
        polled: bool = False,
        already_idle: float = 0,
        operation: Operation | None = None,
    ) -> None:
        """Step the engine, and sleep when nothing moves, until `finished()` is true.

        Transports spin at the start of a wait. `already_idle` counts as seconds waited, which
        skips the spinning.

        A signal handler may raise an exception anywhere in here. The thread therefore takes its
        role inside the `try` that gives the role up, and never sleeps inside the `with` block.
        """
        matcher, thread, state = self._matcher, threading.get_ident(), this_thread.state
        idle_since, counted_until = None, 0.0
        while True:
            try:
                with matcher.lock:
                    if matcher.error and thread in self._blocked:
                        matcher.raise_if_broken()
                    if finished():
                        return
                    if self._leader and not matcher.runnable:
                        self._followers[thread] = Doorbell()
                    elif self._step() or finished():
                        idle_since = None
                        continue
                    elif self._leader:
                        continue
                    else:
                        peers = operation.late_peers() if operation else []
                        late = [matcher.links[peer] for peer in peers]
                        self._leader = thread
                state.place = ASLEEP
                if self._leader == thread:
                    now = matcher.clock()
                    if idle_since is None:
                        idle_since = counted_until = now
                    idle = now - idle_since + already_idle
                    seconds = min(idle / 4, _POLL_EVERY) if polled else CHECK_EVERY
                    matcher.router.sleep(seconds, idle)
                    # The polls between two sleeps count too, since MPI does little else.
                    waited, counted_until = (now := matcher.clock()) - counted_until, now
                    for link in late:
                        link.seconds_waited += waited
                        link.share_of_waiting += waited / len(late)
                elif self._leader:  # If the leader has gone meanwhile, no wake-up would come.
                    self._followers[thread].sleep(CHECK_EVERY)
            finally:
                state.place = IN_ENGINE
                if self._leader == thread:
                    self._leader = None
                    if self._followers:
                        self._wake_followers()
                elif thread in self._followers:
                    del self._followers[thread]

    def _wake_followers(self) -> None:
        for doorbell in list(self._followers.values()):
            doorbell.ring()

    def _run(self) -> None:
        """The loop of the background thread."""
        matcher = self._matcher

        def may_rest() -> bool:
            is_needed = not self._blocked and matcher.needs_driving()
            is_burst = self._streak > _BURST_CALLS
            return self._stopped or not is_needed or matcher.clock() > trim_at or is_burst

        wakeups, latest, trim_at = 0, None, 0.0
        while not self._stopped:
            self._needed.sleep(_POLL_EVERY * (4 if self._blocked else 1))
            try:
                wakeups += 1
                if self._streak > _BURST_CALLS:
                    self._step_in_batches()
                # While calls follow each other quickly, a poll would take frames away from their
                # fast path. So poll less often if an operation has ended since the last wakeup.
                previous = latest
                latest = matcher.history[-1] if matcher.history else None
                if not self._blocked and (previous is latest or wakeups % 8 == 0):
                    with matcher.lock:
                        self._step()
                self._drive(may_rest, already_idle=2e-3)  # Spinning would take the user's core.
                if matcher.clock() > trim_at:
                    trim_at = matcher.clock() + _TRIM_EVERY
                    matcher.pool.trim()
                    self.continue_in_background()
            except Exception as error:  # The thread goes on, to answer the questions of peers.
                self.report_error(ThreadError("progress thread", error))

    def _step_in_batches(self) -> None:
        """While calls start in quick succession, waking for each would fight for the GIL."""
        before = 0
        while self._streak > before + 2 and not self._stopped:
            before = self._streak
            time.sleep(_BATCH_SECONDS)
            with self._matcher.lock:
                self._step()
        self._streak = 0

    def _blocking_operation(self) -> Operation | None:
        """Return the operation that must end before this rank can start another, if any."""
        blocked = list(self._blocked.items())
        if len(blocked) != 1:
            return None
        thread, operation = blocked[0]
        if self._thread is not None and _another_thread_may_call(thread):
            return None
        return operation


def _another_thread_may_call(caller: int) -> bool:
    """Return whether the process has another thread that could run the user's code."""
    stacks = sys._current_frames()
    for thread in threading.enumerate():
        if isinstance(thread, BackgroundThread):
            continue
        if thread.ident != caller and thread.ident in stacks:
            modules = [
                frame.f_globals.get("__name__", "") for frame, _ in walk_stack(stacks[thread.ident])
            ]
            target = next((module for module in reversed(modules) if module != "threading"), "")
            if not target.startswith(_NEVER_CALL):
                return True
    return False
