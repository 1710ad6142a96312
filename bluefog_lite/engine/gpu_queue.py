"""Queues work on the GPU in the order of the calls, each once the ranks have agreed on it.

The agreement is an ordinary operation on the host. Whoever waits for a result launches what is due,
and otherwise a thread of the queue's own does. Neither holds the engine's lock meanwhile: NCCL
blocks while it connects two ranks, and peers must still get their answers. That thread also watches
what has been launched. If it can never finish, the communicators are aborted on all ranks.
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
from bluefog_lite.engine.handle import Handle, Result
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.task import Task
from bluefog_lite.errors import BluefogError, PeerLostError, StallError
from bluefog_lite.transport.nccl import NcclTransport
from bluefog_lite.transport.threads import BackgroundThread, Doorbell, ThreadError

logger = logging.getLogger(__name__)

_WATCH_EVERY = 0.1
_MOST_BYTES_QUEUED = 2 << 30
_ABORT_SECONDS = 5.0
_ABORTED = "gpus aborted"

Launch = Callable[[], Sequence[torch.Tensor]]  # queues the work, and returns what it will fill


@dataclass(eq=False)
class _Work:
    number: int
    agreement: Operation
    commits_at: int | None
    launch: Launch | None
    ready: Event
    nbytes: int
    done: Event | None = None
    outputs: Sequence[torch.Tensor] = ()

    def may_be_launched_elsewhere(self) -> bool:
        """After a failure. Before a step that commits, only one that all ranks see is harmless."""
        if self.commits_at is None:
            return self.agreement.is_abandoned
        return self.agreement.step >= self.commits_at


class GpuQueue:
    def __init__(
        self, progress: Progress, gpu: Gpu, everyone: NcclTransport, machine: NcclTransport
    ) -> None:
        self.gpu = gpu
        self.everyone = everyone
        self.machine = machine
        self.failure: Failure | None = None
        self._progress = progress
        self._engine = engine = progress.engine
        self._numbers = itertools.count()
        self._waiting: deque[_Work] = deque()
        self._running: deque[tuple[Event, int]] = deque()  # with their bytes
        self._transports = list(dict.fromkeys([machine, everyone]))  # in one order on all ranks
        self._launching_since: float | None = None
        self._running_since = 0.0  # of the oldest
        self._nccl_turn = threading.RLock()
        self._due = Doorbell()
        self._stopped = False
        engine.stalls.on_check.append(self._mind_the_time)
        engine.stalls.on_loss.append(self._peer_lost)
        engine.stalls.listeners[_ABORTED] = lambda _, notice: self._abort(Failure(**notice["why"]))
        self._thread = BackgroundThread("nccl", self._run, self._break_down)
        self._thread.start()

    def start(
        self,
        key: str,
        agreement: Task,
        inputs: Sequence[torch.Tensor],
        launch: Launch,
        finish: Callable[..., Result],
        blocking: bool,
    ) -> Handle[Result]:
        """`finish` gets the outputs of `launch`, and runs on the stream of whoever waits."""
        self._wait_for_room()
        ready, nbytes = self.gpu.take_over(inputs), sum(each.nbytes for each in inputs)
        agreement.undo = self._launch_due  # or the failed work would hold up the next
        agreement.on_end = None if blocking else self._due.ring
        with self._engine.lock:
            operation = self._engine.start(key, agreement)
            work = _Work(
                next(self._numbers), operation, agreement.commits_at, launch, ready, nbytes
            )
            self._waiting.append(work)
        agreement.finish = lambda: finish(*self._collect(work))
        if not blocking:
            self._progress.hand_over()
        agreements = partial(self._agreements, work.number)
        return _GpuHandle(self._progress, operation, agreements, None if blocking else self.gpu)

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.exception("NCCL has been aborted")

    def launch_all(self, up_to: float = float("inf")) -> None:
        for agreement in self._agreements(up_to):
            self._progress.wait(agreement)
        self._launch_due()

    def drain(self) -> None:
        """Returns when all work has run. Call it once no rank will start more."""
        self.launch_all()
        self._progress.wait_until(lambda: not self._running or bool(self.failure), polled=True)

    def close(self, in_order: bool) -> None:
        self._stopped = True
        if not in_order:
            self._abort(Failure(BluefogError.__name__, "this rank has failed"), quietly=True)
        self._due.ring()
        self._thread.join(None if in_order else 1.0)
        for transport in self._transports if self.failure is None else ():
            transport.close()

    def _agreements(self, up_to: float) -> list[Operation]:
        return [work.agreement for work in self._waiting.copy() if work.number <= up_to]

    def _collect(self, work: _Work) -> Sequence[torch.Tensor]:
        self.launch_all(work.number)
        self.check()
        outputs, work.outputs = work.outputs, ()
        self.gpu.hand_back(outputs, work.done)
        return outputs

    def _launch_due(self) -> None:
        with self._nccl_turn:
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
            self._abort_everywhere(self._broken(error))
            if not isinstance(error, Exception):
                raise
            return
        finally:
            self._launching_since = None
        if not self._running:
            self._running_since = time.monotonic()
        self._running.append((work.done, work.nbytes))

    def _run(self) -> None:
        self.gpu.adopt_thread()
        while not self._stopped:
            self._due.sleep(_WATCH_EVERY)
            self._launch_due()
            with self._nccl_turn:
                try:
                    if self._running and self.failure is None:
                        self._watch()
                except RuntimeError as error:
                    self._abort_everywhere(self._broken(error))

    def _break_down(self, error: ThreadError) -> None:
        self._progress.break_down(error)
        self._abort_everywhere(self._broken(error))  # the peers' GPUs may be waiting for this one

    def _watch(self) -> None:
        for transport in self._transports:
            transport.check()
        while self._running and self._running[0][0].query():
            self._running.popleft()
            self._running_since = time.monotonic()

    def _wait_for_room(self) -> None:
        """Buffers are freed only as the GPU gets to them, so the host must not run far ahead."""
        running = self._running.copy()
        if len(running) > 2 and sum(nbytes for _, nbytes in running) > _MOST_BYTES_QUEUED:
            halfway = running[len(running) // 2][0]
            self._progress.wait_until(lambda: halfway.query() or bool(self.failure), polled=True)
            self._due.ring()

    def _mind_the_time(self) -> None:
        """For the engine's thread, as the queue's own may be held up in a call to NCCL."""
        timeout = self._engine.stalls.timeout
        since = self._launching_since or (self._running_since if self._running else None)
        if since is not None and not self._stopped and time.monotonic() - since > timeout:
            text = f"a transfer on rank {self._engine.rank}'s GPU has not ended in {timeout:g} s."
            self._abort_everywhere(Failure(StallError.__name__, text))

    def _broken(self, error: BaseException) -> Failure:
        rank = self._engine.rank
        return Failure(PeerLostError.__name__, Failure.raised(rank, error).text, (rank,))

    def _peer_lost(self, peer: int) -> None:
        if not self._stopped:
            self._abort_everywhere(Failure(PeerLostError.__name__, f"rank {peer} died.", (peer,)))

    def _abort_everywhere(self, failure: Failure) -> None:
        engine = self._engine
        if self.failure is None:
            with engine.lock:
                for peer in set(range(engine.size)) - {engine.rank}:
                    engine.link(peer).notify({"type": _ABORTED, "why": asdict(failure)})
            self._abort(failure)

    def _abort(self, failure: Failure, quietly: bool = False) -> None:
        with self._engine.lock:
            if self.failure is not None:
                return
            self.failure = failure
        if not quietly:
            logger.error(
                "rank %d aborts NCCL, and GPU results still under way are void: %s",
                *(self._engine.rank, failure.text),
            )
        has_turn = self._nccl_turn.acquire(timeout=1.0)  # or else a call hangs, and this ends it
        try:
            # At once: they share a stream, so each may wait for the other's work to end.
            threads = [BackgroundThread("nccl", t.abort, _log_error) for t in self._transports]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(_ABORT_SECONDS)
        finally:
            if has_turn:
                self._nccl_turn.release()


def _log_error(error: ThreadError) -> None:
    logger.error("NCCL could not be aborted", exc_info=error.__cause__)


class _GpuHandle(Handle[Result]):
    """It is done when its work can be queued, as a wait then blocks only the stream."""

    __slots__ = ("_agreements", "_delivered", "_gpu")

    def __init__(
        self,
        progress: Progress,
        operation: Operation,
        agreements: Callable[[], list[Operation]],
        gpu: Gpu | None,
    ) -> None:
        """With `gpu`, the result may be asked for on several streams."""
        super().__init__(progress, operation)
        self._agreements = agreements
        self._gpu = gpu
        self._delivered: Event | None = None

    def is_done(self) -> bool:
        return all(map(self._progress.poll, self._agreements())) and super().is_done()

    def collect(self) -> Result:
        delivered, result = self._delivered, super().collect()
        if delivered is not None and self._gpu is not None:
            tensors: Any = [result] if isinstance(result, torch.Tensor) else result
            self._gpu.hand_back([t for t in tensors if t.device == self._gpu.device], delivered)
        return result

    def _conclude(self) -> None:
        super()._conclude()
        if self._gpu is not None and self._delivered is None:
            self._delivered = self._gpu.take_over([])
