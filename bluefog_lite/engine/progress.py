"""The threads that drive the engine.

A blocking call drives the engine on the caller's thread. One background thread drives it when
peers need that and no caller does, and otherwise looks in now and then to answer questions. Of
the threads that wait, one sleeps in the transports, and the others sleep until it wakes them.
"""

import logging
import sys
import threading
from collections.abc import Callable
from traceback import walk_stack

from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.reentry import IN_ENGINE, this_thread
from bluefog_lite.engine.stalls import CHECK_EVERY
from bluefog_lite.errors import BluefogError
from bluefog_lite.transport.threads import BackgroundThread, Doorbell, ThreadError

logger = logging.getLogger(__name__)

_LOOK_IN_EVERY = 0.025
_TRIM_EVERY = 1.0
# Other packages whose threads many processes have, and that run nothing of the user's.
_NEVER_CALL = (
    "tqdm.", "torch.utils.data.", "multiprocessing.queues", "multiprocessing.resource_sharer",
    "tensorboard", "wandb.",
)  # fmt: skip


class Progress:
    """With `threaded=False` there is one caller and no background thread, as in a simulation."""

    def __init__(self, engine: Engine, threaded: bool = True) -> None:
        self.engine = engine
        self._watcher: int | None = None  # the thread that sleeps in the transports
        self._followers: dict[int, Doorbell] = {}  # the other sleeping threads
        self._blocked: dict[int, Operation | None] = {}  # by thread
        self._needed = Doorbell()
        self._stopped = False
        self._thread: threading.Thread | None = None
        engine.stalls.deadlocks.blocking = self._blocking
        if threaded:
            self._thread = BackgroundThread("progress", self._run, self.break_down)
            self._thread.start()

    def wait(self, operation: Operation, enough: Callable[[], bool] = bool) -> None:
        """Returns when the operation is done, or `enough` holds. An interrupt abandons it."""
        operation.is_wanted = True
        try:
            if operation.messages:
                # A poll would take the frames of later calls too, and keep them from the shortcut.
                with self.engine.lock:
                    operation.advance_if_inline()
            self.wait_until(lambda: operation.done or enough(), operation)
        except BaseException as error:
            with self.engine.lock:
                operation.abandon(Failure.raised(self.engine.rank, error))
            raise

    def wait_until(
        self,
        finished: Callable[[], bool],
        operation: Operation | None = None,
        polled: bool = False,
    ) -> None:
        """`polled` is for a condition that can come true without any frame arriving."""
        thread, state = threading.get_ident(), this_thread.state
        place = state.place
        try:
            state.place = IN_ENGINE
            self._blocked[thread] = operation
            if self._watcher:
                self.engine.router.wake()  # the background thread hands over
            self._drive(finished, polled, operation=operation)
        finally:
            state.place = place
            del self._blocked[thread]
        self.hand_over()

    def poll(self, operation: Operation) -> bool:
        operation.is_wanted = True
        if not operation.done:
            self.look_in()
        with self.engine.lock:  # the thread that has set `done` may have more to do
            return operation.done

    def look_in(self) -> None:
        """Handles what has arrived, without waiting."""
        if self._thread is None:
            self.engine.router.sleep(0.0, 0.0)  # gives the other simulated ranks a turn
        with self.engine.lock:
            self._step()
            self.engine.raise_if_broken()
        self.hand_over()

    def hand_over(self) -> None:
        """Has the background thread go on with whatever cannot wait for its next look."""
        if self._watcher:
            self.engine.router.wake()
        elif self.engine.needs_driving():
            self._needed.ring()

    def break_down(self, error: ThreadError) -> None:
        """Takes a background thread's error to the user: from now on every wait raises it."""
        engine = self.engine
        with engine.lock:
            if engine.error is not None:
                return
            engine.error = error
            # It is logged too, since the script may be far from its next call.
            logger.error("rank %d cannot go on: %s", engine.rank, error, exc_info=error.__cause__)
            if engine.recovery is not None:
                engine.recovery.members.give_up(str(error))
            if not self._stopped:
                engine.router.wake()

    def stop(self) -> None:
        """Ends the background thread, and with it what is still unfinished."""
        self._stopped = True
        if self._thread is not None:
            self._needed.ring()
            self.engine.router.wake()
            self._thread.join()
        with self.engine.lock:
            self.engine.take_over_the_sent()
            for operation in list(self.engine.active.values()):
                error = BluefogError(f"{operation.title()} had not finished at shutdown")
                operation.abandon(Failure.raised(self.engine.rank, error), error)

    def _step(self) -> bool:
        engine = self.engine
        engine.stalls.check(engine.clock())
        try:
            moved = engine.step()
        except ThreadError as error:  # a transport passes on the errors of its threads
            self.break_down(error)
            moved = True
        if self._followers:
            self._wake_followers()
        if moved and self._watcher:
            engine.router.wake()
        return moved

    def _drive(
        self,
        finished: Callable[[], bool],
        polled: bool = False,
        rested: float = 0,
        operation: Operation | None = None,
    ) -> None:
        """Transports spin early in a wait. `rested` seconds count as waited, and skip that.

        A signal handler may raise anywhere in here. So the thread takes its role inside the `try`
        that gives it up, and never sleeps with the engine's lock in an outer `with`.
        """
        engine, thread = self.engine, threading.get_ident()
        idle_since = None
        while True:
            try:
                with engine.lock:
                    if engine.error and thread in self._blocked:
                        engine.raise_if_broken()
                    if finished():
                        return
                    if self._watcher and not engine.touched:
                        self._followers[thread] = Doorbell()
                    elif self._step() or finished():
                        idle_since = None
                        continue
                    elif self._watcher:
                        continue
                    else:
                        peers = operation.late_peers() if operation else []
                        late = [engine.link(peer) for peer in peers]
                        self._watcher = thread
                if self._watcher == thread:
                    now = engine.clock()
                    idle_since = now if idle_since is None else idle_since
                    idle = now - idle_since + rested
                    seconds = min(idle / 4, _LOOK_IN_EVERY) if polled else CHECK_EVERY
                    engine.router.sleep(seconds, idle)
                    for link in late:
                        link.seconds_waited += engine.clock() - now
                elif self._watcher:  # read again: a watcher resigns before it wakes the followers
                    self._followers[thread].sleep(CHECK_EVERY)
            finally:
                if self._watcher == thread:
                    self._watcher = None
                    if self._followers:
                        self._wake_followers()
                elif thread in self._followers:
                    del self._followers[thread]

    def _wake_followers(self) -> None:
        for doorbell in list(self._followers.values()):
            doorbell.ring()

    def _run(self) -> None:
        engine = self.engine

        def at_rest() -> bool:
            is_needed = not self._blocked and engine.needs_driving()
            return self._stopped or not is_needed or engine.clock() > trim_at

        looks, latest, trim_at = 0, None, 0.0
        while not self._stopped:
            self._needed.sleep(_LOOK_IN_EVERY * (4 if self._blocked else 1))
            try:
                looks += 1
                # Among calls in quick succession, a look would mostly take frames from under them.
                before, latest = latest, engine.history[-1] if engine.history else None
                if not self._blocked and (before is latest or looks % 8 == 0):
                    with engine.lock:
                        self._step()
                self._drive(at_rest, rested=2e-3)  # the user needs the core
                if engine.clock() > trim_at:
                    trim_at = engine.clock() + _TRIM_EVERY
                    engine.pool.trim()
                    self.hand_over()
            except Exception as error:  # the thread goes on, to answer the peers' questions
                self.break_down(ThreadError("progress", error))

    def waits_for(self) -> str:
        """What this rank's callers are waiting in, in words."""
        for operation in self._blocked.values():
            if operation is not None:
                return f"in {operation.title()} for the ranks {operation.late_peers()}"
        return "for a mutex" if self._blocked else "nowhere"

    def _blocking(self) -> Operation | None:
        blocked = list(self._blocked.items())
        if len(blocked) != 1:
            return None
        thread, operation = blocked[0]
        if self._thread is not None and _another_thread_may_call(thread):
            return None
        return operation


def _another_thread_may_call(caller: int) -> bool:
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
