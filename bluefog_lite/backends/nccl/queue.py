"""Launches a group's work on the GPU in the order of the calls, each after its agreement.

A call's *agreement* is a small task on the host, which checks that the ranks make the same call. To
*launch* the call is to queue its transfers and kernels on the library's CUDA stream. Work is *due*
once its agreement and all earlier ones have ended.

A thread that waits for a result launches the work that is due. Otherwise the queue's own thread
does. Neither holds the engine's lock meanwhile, because NCCL blocks while it connects two ranks,
and peers must still get their answers. The queue's thread also watches the work that has been
launched. If some of it can never finish, all ranks of the group abort their communicators.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from bluefog_lite.compute.gpu import Event, Gpu
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.frames import OpKey
from bluefog_lite.engine.handle import Handle, Result
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.task import Task
from bluefog_lite.errors import BluefogError, PeerLostError, StallError
from bluefog_lite.group.group import Call, Group, key_of
from bluefog_lite.transport.nccl import NcclTransport
from bluefog_lite.transport.threads import BackgroundThread, Doorbell, ThreadError

logger = logging.getLogger(__name__)

_SCOPE = "on the GPU"
_WATCH_EVERY = 0.1
_MOST_BYTES_QUEUED = 2 << 30
_ABORT_SECONDS = 5.0

Launch = Callable[[], Sequence[torch.Tensor]]  # Queues the work, and returns its output tensors.


class GpuCall(Call):
    """A call that NCCL carries.

    NCCL needs the same order on all ranks, so these calls are counted together whatever their
    names. The name only has to match. A `scope` means that just two ranks make the call.
    """

    __slots__ = ("_suffix", "queue")

    def __init__(self, queue: "GpuQueue", name: str | None, scope: str, blocking: bool) -> None:
        group = queue.group
        super().__init__(group, None, f"{_SCOPE} {scope}", blocking)
        self.queue = queue
        self._suffix = "" if name is None else f" named {key_of(group.id, name, '').name}"
        if scope:
            # A pair must agree on its place among the calls of the whole group. Completing its
            # earlier agreements first ensures that no cycle of pairs can wait for each other.
            self._suffix += f" after {self.engine.count(OpKey(group.id, _SCOPE))} other GPU calls"
            queue.launch_all()

    def enqueue(
        self,
        agreement: Task,
        inputs: Sequence[torch.Tensor],
        launch: Launch,
        finish: Callable[..., Result],
    ) -> Handle[Result]:
        """Start the call. `finish` gets the outputs of `launch`, on the waiting thread's stream."""
        self.queue.check()
        agreement.description += self._suffix
        return self.proceed(self.queue.start(self, agreement, inputs, launch, finish))


@dataclass(eq=False)
class _Work:
    """One call in the queue.

    `ready` is a CUDA event after which the inputs are valid, and `done` is one for the outputs.
    `commits_at` is the step of the agreement after which this rank cannot withdraw. It is None if
    the agreement has no such step, as in a barrier.
    """

    number: int
    agreement: Operation
    commits_at: int | None
    launch: Launch | None
    ready: Event
    nbytes: int
    done: Event | None = None
    outputs: Sequence[torch.Tensor] = ()

    def may_be_launched_elsewhere(self) -> bool:
        """Return whether a peer may launch this work, although the agreement has failed here."""
        if self.commits_at is None:  # All ranks see a failure of a barrier, but not an abort.
            return self.agreement.is_aborted
        return self.agreement.step >= self.commits_at


class GpuQueue:
    """The communicators of one group, and the work for them. Any thread may call its methods.

    Attributes:
        everyone: The communicator of all ranks of the group.
        machine: The communicator of the group's ranks on this machine. It may be `everyone`.
        failure: Why the communicators have been aborted, if they have.
    """

    def __init__(
        self, group: Group, gpu: Gpu, everyone: NcclTransport, machine: NcclTransport
    ) -> None:
        self.group = group
        self.gpu = gpu
        self.everyone = everyone
        self.machine = machine
        self.failure: Failure | None = None
        self._engine = engine = group.engine
        self._progress = engine.progress
        self._transports = list(dict.fromkeys([machine, everyone]))  # The same order on all ranks.
        self._numbers = itertools.count()
        self._waiting: deque[_Work] = deque()  # This work has not been launched yet.
        self._running: deque[tuple[Event, int]] = deque()  # The `done` and `nbytes` of the rest.
        self._launching_since: float | None = None
        self._oldest_running_since = 0.0
        self._start_lock = threading.Lock()  # It keeps `_waiting` in the order of the agreements.
        self._nccl_lock = threading.RLock()  # Only one thread at a time may call NCCL.
        self._failure_lock = threading.Lock()
        self._due = Doorbell()
        self._stopped = False
        self._abort_message = f"abort NCCL {group.id}"
        engine.control.on_tick.append(self._check_timeout)
        engine.control.on_disconnect.append(self._on_disconnect)
        engine.control.subscribe(self._abort_message, lambda _, why: self._abort(Failure(**why)))
        self._thread = BackgroundThread("nccl", self._run, self._on_thread_error)
        self._thread.start()

    def start(
        self,
        call: Call,
        agreement: Task,
        inputs: Sequence[torch.Tensor],
        launch: Launch,
        finish: Callable[..., Result],
    ) -> Handle[Result]:
        """Start the agreement of a call, and add its work to the queue."""
        self._wait_for_room()
        ready, nbytes = self.gpu.take_over(inputs), sum(each.nbytes for each in inputs)
        agreement.undo = self._launch_due  # Failed work must not hold up the work behind it.
        agreement.on_end = None if call.blocking else self._due.ring
        with self._start_lock:
            call.has_started = True
            operation, number = self._engine.start(call.key, agreement), next(self._numbers)
            work = _Work(number, operation, agreement.commits_at, launch, ready, nbytes)
            self._waiting.append(work)
        agreement.finish = lambda: finish(*self._collect(work))
        if operation.done and not call.blocking:  # `on_end` may have rung too early.
            self._due.ring()
        agreements = partial(self._agreements, number)
        return _GpuHandle(
            self._progress, operation, agreements, None if call.blocking else self.gpu
        )

    def check(self) -> None:
        """Raise an error if the communicators have been aborted."""
        if self.failure is not None:
            raise self.failure.exception("NCCL has been aborted")

    def launch_all(self, up_to: float = float("inf")) -> None:
        """Wait for the agreements of all work up to a number, and launch that work."""
        for agreement in self._agreements(up_to):
            self._progress.wait(agreement)
        self._launch_due()

    def drain(self) -> None:
        """Wait until all work has run on the GPU. Call this only when no rank will add work."""
        self.launch_all()
        self._progress.wait_until(lambda: not self._running or bool(self.failure), polled=True)

    def close(self, graceful: bool) -> None:
        self._stopped = True
        if not graceful:
            self._abort(Failure(BluefogError.__name__, "this rank has failed"), quietly=True)
        self._due.ring()
        self._thread.join(None if graceful else 1.0)
        for transport in self._transports if self.failure is None else ():
            transport.close()

    def _agreements(self, up_to: float) -> list[Operation]:
        return [work.agreement for work in self._waiting.copy() if work.number <= up_to]

    def _collect(self, work: _Work) -> Sequence[torch.Tensor]:
        """Return the outputs of some work, and make the current stream wait for them."""
        self.launch_all(work.number)
        self.check()
        outputs, work.outputs = work.outputs, ()
        self.gpu.hand_back(outputs, work.done)
        return outputs

    def _launch_due(self) -> None:
        """Launch the work at the front whose agreements have ended, and drop work that failed."""
        with self._nccl_lock:
            while self._waiting and (work := self._waiting[0]).agreement.done:
                launch, work.launch = work.launch, None
                failure = work.agreement.failure
                try:
                    if failure is None and self.failure is None and launch is not None:
                        self._launch(work, launch)
                    elif failure and work.may_be_launched_elsewhere():
                        self._abort_everywhere(failure)
                finally:
                    self._waiting.popleft()

    def _launch(self, work: _Work, launch: Launch) -> None:
        self._launching_since = time.monotonic()
        try:
            with self.gpu.working(work.ready):
                work.outputs = launch()
                work.done = self.gpu.mark()
        except BaseException as error:
            self._abort_after(error)
            if not isinstance(error, Exception):
                raise
            return
        finally:
            self._launching_since = None
        if not self._running:
            self._oldest_running_since = time.monotonic()
        self._running.append((work.done, work.nbytes))

    def _run(self) -> None:
        """The loop of the queue's thread."""
        self.gpu.adopt_thread()
        while not self._stopped:
            self._due.sleep(_WATCH_EVERY)
            self._launch_due()
            with self._nccl_lock:
                try:
                    if self._running and self.failure is None:
                        self._drop_finished_work()
                except RuntimeError as error:
                    self._abort_after(error)

    def _drop_finished_work(self) -> None:
        for transport in self._transports:
            transport.check()
        while self._running and self._running[0][0].query():
            self._running.popleft()
            self._oldest_running_since = time.monotonic()

    def _wait_for_room(self) -> None:
        """Keep the host from running far ahead, as buffers are freed only when the GPU is done."""
        running = self._running.copy()
        if len(running) > 2 and sum(nbytes for _, nbytes in running) > _MOST_BYTES_QUEUED:
            halfway = running[len(running) // 2][0]
            self._progress.wait_until(lambda: halfway.query() or bool(self.failure), polled=True)
            self._due.ring()

    def _check_timeout(self) -> None:
        """Abort if GPU work has stalled. The engine calls this, as `_thread` may hang in NCCL."""
        timeout = self._engine.timeout
        since = self._launching_since or (self._oldest_running_since if self._running else None)
        if since is not None and not self._stopped and time.monotonic() - since > timeout:
            text = f"a transfer on rank {self._engine.rank}'s GPU has not ended in {timeout:g} s."
            self._abort_everywhere(Failure(StallError.__name__, text))

    def _on_thread_error(self, error: ThreadError) -> None:
        self._progress.report_error(error)
        self._abort_after(error)  # The GPUs of the peers may be waiting for this one.

    def _on_disconnect(self, peer: int) -> None:
        if not self._stopped and peer in self.group.ranks:
            self._abort_everywhere(Failure(PeerLostError.__name__, f"rank {peer} died.", (peer,)))

    def _abort_after(self, error: BaseException) -> None:
        rank = self._engine.rank
        text = Failure.raised(rank, error).text
        self._abort_everywhere(Failure(PeerLostError.__name__, text, (rank,)))

    def _abort_everywhere(self, failure: Failure) -> None:
        if self.failure is None:
            for peer in set(self.group.ranks) - {self._engine.rank}:
                self._engine.control.send(peer, self._abort_message, **asdict(failure))
            self._abort(failure)

    def _abort(self, failure: Failure, quietly: bool = False) -> None:
        with self._failure_lock:
            if self.failure is not None:
                return
            self.failure = failure
        if not quietly:
            logger.error(
                "rank %d aborts NCCL, and GPU results still under way are void: %s",
                *(self._engine.rank, failure.text),
            )
        has_lock = self._nccl_lock.acquire(timeout=1.0)  # Fails if NCCL hangs. Abort anyway.
        try:
            # The communicators share a stream, so each abort may wait for the other's work to end.
            threads = [BackgroundThread("nccl", t.abort, _log_error) for t in self._transports]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(_ABORT_SECONDS)
        finally:
            if has_lock:
                self._nccl_lock.release()


def _log_error(error: ThreadError) -> None:
    logger.error("NCCL could not be aborted", exc_info=error.__cause__)


class _GpuHandle(Handle[Result]):
    """A handle that is done once its work can be launched, since a wait then blocks only a stream.

    Args:
        progress: The driver of this rank's engine.
        operation: The agreement of the call.
        agreements: Returns the agreements that must end before the work can be launched.
        gpu: The GPU, if the user gets this handle and may wait for it on several streams.
    """

    __slots__ = ("_agreements", "_delivered", "_gpu")

    def __init__(
        self,
        progress: Progress,
        operation: Operation,
        agreements: Callable[[], list[Operation]],
        gpu: Gpu | None,
    ) -> None:
        super().__init__(progress, operation)
        self._agreements = agreements
        self._gpu = gpu
        self._delivered: Event | None = None  # Marks the result on the first stream that waited.

    def is_done(self) -> bool:
        return all(map(self._progress.poll, self._agreements())) and super().is_done()

    def collect(self) -> Result:
        delivered, result = self._delivered, super().collect()
        if delivered is not None and self._gpu is not None:
            tensors: Any = [result] if isinstance(result, torch.Tensor) else result
            self._gpu.hand_back([t for t in tensors if t.device == self._gpu.device], delivered)
        return result

    def _take_result(self) -> None:
        super()._take_result()
        if self._gpu is not None and self._delivered is None:
            self._delivered = self._gpu.take_over([])
