"""Runs a group's NCCL transfers in the order of the calls, on one thread.

Each call is one task of the engine, with three parts:

1. In the *agreement*, the ranks check on the host that they make the same call.
2. A `Transfer` holds the task while NCCL moves the bytes, from and to buffers of the library's.
3. In the *confirmation*, the ranks tell each other that they have not aborted. NCCL lets a transfer
   end without an error and with garbage if any of its ranks has aborted.

Only then does the call mix what it has received, or write to the user's tensor. An optimizer's call
may run ahead instead, and leave the confirmation to the GPU (see `Receipt`).

The queue's thread makes all NCCL calls of its group, in turn with the other groups (see
`order.py`). It may hang in NCCL if a peer dies while two ranks connect. No call waits for it after
a failure.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakSet

from bluefog_lite.backends.nccl.order import LaunchOrder
from bluefog_lite.backends.nccl.transfer import Transfer
from bluefog_lite.compute.gpu import Gpu
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.errors import PeerLostError, StallError
from bluefog_lite.transport.nccl import NcclTransport
from bluefog_lite.transport.threads import BackgroundThread, Doorbell, ThreadError

logger = logging.getLogger(__name__)

_SHORTEST_SLEEP, _LONGEST_SLEEP, _IDLE_SLEEP = 2e-5, 1e-3, 0.5
_CLOSE_SECONDS = 5.0


class GpuQueue:
    """The communicators of one group, and their transfers. Any thread may call its methods.

    Args:
        connect: Makes the communicators. It blocks until all of their ranks have called it.
        on_error: Called with a failure that this rank has found, which the others must learn of.
        is_renewable: Whether the job goes on after a failure, with a new queue.

    Attributes:
        everyone: The communicator of all live ranks of the group, for use in a `launch`.
        machine: That of the group's ranks on this machine. It may be `everyone`.
        failure: Why the communicators are aborted, if they are.
        is_connected: Whether the communicators have been made, and have carried a first message.
        unconfirmed: The running operations whose callers have taken their results already.
    """

    def __init__(
        self,
        engine: Engine,
        gpu: Gpu,
        order: LaunchOrder,
        connect: Callable[[], Iterable[NcclTransport]],
        on_error: Callable[[Failure], None],
        is_renewable: bool,
    ) -> None:
        self.gpu, self.order, self.progress = gpu, order, engine.progress
        self.failure: Failure | None = None
        self.is_connected, self._has_tried_to_connect = False, threading.Event()
        self.unconfirmed: WeakSet[Operation] = WeakSet()
        self._engine, self._on_error, self._is_renewable = engine, on_error, is_renewable
        self._connect = connect
        self._transports: list[NcclTransport] = []
        self._waiting: deque[Transfer] = deque()  # These have not been launched yet.
        self._running: deque[Transfer] = deque()
        self._confirming: WeakSet[Operation] = WeakSet()  # Those whose transfers have ended.
        self._in_nccl_since: float | None = None
        self._running_since = 0.0  # When the oldest running transfer became the oldest.
        self._had_work_at_failure = False
        self._lock = threading.Lock()  # It guards `failure` and the three collections.
        self._doorbell, self._is_closed = Doorbell(), False
        self._thread = BackgroundThread("nccl", self._run, self._on_thread_error)

    @property
    def everyone(self) -> NcclTransport:
        return self._transports[0]

    @property
    def machine(self) -> NcclTransport:
        return self._transports[-1]

    def wake(self) -> None:
        self._doorbell.ring()

    def connect(self) -> None:
        """Make the communicators, and wait until they work or the queue has failed."""
        self._thread.start()
        self.progress.continue_in_background()
        self._has_tried_to_connect.wait()

    def blocks_its_stream(self) -> bool:
        """Return whether the thread hangs in NCCL, and so cannot abort work that never ends."""
        return self._had_work_at_failure and self._in_nccl_since is not None

    def add(self, transfer: Transfer, start: Callable[[], Operation]) -> None:
        """Start the task of a transfer, and put the transfer in line."""
        with self.order.start_lock:
            transfer.operation = start()
            with self._lock:
                if self.failure is None:
                    self._waiting.append(transfer)
                    self.order.add(transfer)
        if self.failure is not None:
            transfer.has_had_its_turn.set()
            self.progress.resume(transfer.operation)
        self.wake()

    def check(self) -> None:
        """Raise an error if NCCL has failed for good."""
        if self.failure is not None and not self._is_renewable:
            raise self.failure.exception("NCCL has been aborted")

    def wait_for_confirmations(self) -> None:
        """Wait for the calls that have run ahead. This bounds their memory, and finds an abort."""
        for operation in list(self.unconfirmed):
            self.progress.wait(operation)
            self.unconfirmed.discard(operation)

    def confirm_earlier_by(self, last: Transfer) -> None:
        """Let a collective's receipt stand for the earlier transfers that have none."""
        with self._lock:
            for each in (*self._running, *self._waiting):
                if each.substitutes is not None and each.receipt is None and each.last is None:
                    each.last = last

    def fail(self, failure: Failure) -> bool:
        """Have the communicators aborted, and release all calls. Return False if done before."""
        with self._lock:
            if self.failure is not None:
                return False
            self.failure, transfers = failure, [*self._running, *self._waiting]
            self._had_work_at_failure = bool(self._running)
            for transfer in transfers:  # The thread aborts as soon as it has the lock.
                if transfer.receipt is not None:
                    transfer.receipt.withdraw()
            self._running.clear()
            self._waiting.clear()
        self.order.remove(transfers)
        self._has_tried_to_connect.set()
        for transfer in transfers:
            self.progress.resume(transfer.operation)
        self.progress.continue_in_background()
        self.wake()
        return True

    def watch(self) -> None:
        """Do what cannot be left to the queue's thread, which may hang. The engine calls this."""
        self._release_finished()
        since = self._in_nccl_since or (self._running_since if self._running else None)
        timeout = self._engine.timeout
        if since is not None and time.monotonic() - since > timeout:
            what = "a transfer has not ended" if self.is_connected else "NCCL has not connected"
            text = (
                f"on rank {self._engine.rank}, {what} in {timeout:g} s. NCCL_DEBUG=INFO tells more."
            )
            self._report(Failure(StallError.__name__, text))

    def drain(self) -> None:
        """Give the calls that nobody has waited for a moment to end.

        That includes their confirmations, since a peer aborts NCCL if such a call is rejected.
        """
        deadline = time.monotonic() + _CLOSE_SECONDS

        def is_over() -> bool:
            with self._lock:
                is_confirmed = all(operation.done for operation in self._confirming)
                is_idle = is_confirmed and not (self._waiting or self._running)
            return is_idle or time.monotonic() > deadline

        self.progress.wait_until(is_over, polled=True)

    def close(self) -> None:
        """End the thread, which destroys the communicators or aborts them."""
        if self._waiting or self._running:
            self.fail(Failure.mismatch(f"rank {self._engine.rank} has shut down"))
        self._is_closed = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        """The loop of the queue's thread."""
        try:
            self.gpu.adopt_thread()
            self._in_nccl_since = time.monotonic()
            self._set_up()
            self._in_nccl_since = None
            while self.failure is None and not self._is_closed:
                self._launch_agreed()
                self._doorbell.sleep(self._seconds_to_sleep())
                if self._release_finished():
                    self.progress.poll_once()  # This sends the confirmations at once.
                if self._running:
                    self._check_transports()
        except Exception as error:
            self._report(self._failure_for(error))
        with self._lock:  # `fail` may still be withdrawing the receipts.
            self._in_nccl_since = None
        if self.failure is None:
            for transport in reversed(self._transports):
                transport.close()
        else:
            _abort(self._transports)

    def _set_up(self) -> None:
        """Make the communicators and try them, since NCCL opens its links only for a message."""
        for transport in self._connect():
            self._transports.append(transport)
        if self.failure is not None:  # Other work may have taken its turn meanwhile.
            return
        with self.gpu.working():
            for transport in self._transports:
                transport.try_out(self.gpu.empty(4))
            done = self.gpu.mark()
        while self.failure is None and not done.query():
            self._check_transports()
            self._doorbell.sleep(_LONGEST_SLEEP)
        self.is_connected = self.failure is None
        self._has_tried_to_connect.set()

    def _check_transports(self) -> None:
        for transport in self._transports:
            transport.check()

    def _failure_for(self, error: Exception) -> Failure:
        rank = self._engine.rank
        if not self.is_connected:
            return Failure.mismatch(f"rank {rank} could not start NCCL ({first_line_of(error)})")
        return Failure(PeerLostError.__name__, Failure.raised(rank, error).text, (rank,))

    def _seconds_to_sleep(self) -> float:
        """CUDA does not announce an event. Polling adds at most an eighth to a transfer's time."""
        if not self._running:
            return _IDLE_SLEEP
        age = time.monotonic() - self._running_since
        return min(max(age / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP)

    def _launch_agreed(self) -> None:
        """Launch the transfers at the front that are agreed, and drop those that have failed."""
        while (transfer := next(iter(self._waiting.copy()), None)) is not None:
            operation = transfer.operation
            if (failure := operation.failure) is None:
                if not (transfer.is_agreed and self.order.is_next(transfer)):
                    return
                self._in_nccl_since = time.monotonic()
                with self.gpu.working(transfer.ready):
                    transfer.launch()
                    transfer.done = self.gpu.mark()
                self._in_nccl_since = None
            elif transfer.is_agreed or (
                operation.is_aborted and operation.step >= transfer.commits_at
            ):
                self._report(failure)  # A peer may have launched it, and would wait for ever.
            with self._lock:
                if self.failure is not None:
                    return
                self._waiting.popleft()
                if failure is None:
                    self._running_since = self._running_since if self._running else time.monotonic()
                    self._running.append(transfer)
            self.order.remove([transfer])

    def _release_finished(self) -> bool:
        """Let the tasks of finished transfers go on, and return whether there were any."""
        finished = []
        for transfer in self._running.copy():
            # Its call was interrupted. A peer may leave it out, and pair it with the next one.
            if (failure := transfer.operation.failure) is not None:
                self._report(failure)
        with self._lock:  # No abort begins before `failure` is set, which empties `_running`.
            while self._running and self._running[0].done.query():
                finished.append(self._running.popleft())
                self._confirming.add(finished[-1].operation)
                finished[-1].has_ended, self._running_since = True, time.monotonic()
        for transfer in finished:
            self.progress.resume(transfer.operation)
        return bool(finished)

    def _report(self, failure: Failure) -> None:
        if self.failure is None:
            self._on_error(failure)

    def _on_thread_error(self, error: ThreadError) -> None:
        logger.error("NCCL could not be closed", exc_info=error.__cause__)


def first_line_of(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {reason}"


def _abort(transports: Sequence[NcclTransport]) -> None:
    """Abort communicators that share a stream. Each abort may wait for the other's work to end."""

    def log(error: ThreadError) -> None:
        logger.error("NCCL could not be aborted", exc_info=error.__cause__)

    threads = [BackgroundThread("nccl", each.abort, log) for each in transports]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
