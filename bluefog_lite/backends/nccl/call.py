"""One call that NCCL carries: how its task starts, and how its result reaches the user's stream."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bluefog_lite.backends.nccl.order import nccl_orders_launches, torch_uses_nccl
from bluefog_lite.backends.nccl.queue import GpuQueue
from bluefog_lite.backends.nccl.transfer import Receipt, Transfer
from bluefog_lite.compute.gpu import Event, kernels
from bluefog_lite.engine.handle import Handle, Result
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.task import Task
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.group.barrier import attempt_in_epoch
from bluefog_lite.group.group import Call, Group, key_of

_SCOPE = "on the GPU"


class GpuCall(Call):
    """A call that NCCL carries.

    NCCL needs the same order on all ranks, so these calls are counted together whatever their
    names. The name only has to match. A `pair` means that just two ranks make the call.

    Attributes:
        epoch: The epoch of the job that the call belongs to. Each epoch has its own communicators.
        queue: The queue of those communicators, which `use` sets.
    """

    __slots__ = ("_first_attempt", "_pair", "_suffix", "epoch", "queue")

    def __init__(self, group: Group, name: str | None, pair: str, blocking: bool) -> None:
        bad_name = None if isinstance(name, str) else name  # `Call` refuses it.
        super().__init__(group, bad_name, f"{_SCOPE} {pair}", blocking)
        self._pair, membership = pair, group.membership
        self._suffix = "" if name is None else f" named {key_of(group.id, name, '').name}"
        self.epoch = 0 if membership is None else membership.recovery.epoch_of_next(self.key)

    def use(self, queue: GpuQueue) -> None:
        self.queue = queue
        queue.wait_for_confirmations()
        if self._pair:
            # A pair must agree on its place among the calls of the whole group.
            count = self.engine.count(OpKey(self.group.id, _SCOPE))
            self._suffix += f" after {count} other GPU calls"
        # Pairs and groups count their calls apart. If the ranks mix those in different orders, they
        # now wait for each other on the host, where the engine notices it, and not on the GPU.
        for each in queue.order.waiting():
            if self._pair or each.operation.op_id.key != self.key:
                each.wait_for_agreement()

    @property
    def runs_ahead(self) -> bool:
        """A job that survives failures must know the outcome, to repeat a call through the host."""
        return self.may_run_ahead and not self.may_be_retried

    def new_receipt(self, senders: int) -> Receipt:
        return Receipt(self.queue.gpu, self.engine.count(self.key), senders)

    def enqueue(self, task: Task, transfer: Transfer) -> Handle[Any]:
        """Start the task of this call, which has `transfer` as the sink of one of its steps."""
        self._prepare(task)
        return self.proceed(self._add(transfer, partial(self.engine.start, self.key, task)))

    def enqueue_collective(
        self,
        task: Task,
        transfer: Transfer,
        on_host: Callable[[], Handle[Any]],
        local: bool = False,
    ) -> Handle[Any]:
        """Like `enqueue`, for a collective. If a rank is lost, it is retried through the host.

        `on_host` is the host backend's function for this call, which ends in `start_attempts`.
        """
        if not self.may_be_retried:
            return self.enqueue(task, transfer)
        self._prepare(task)
        self._first_attempt = task, transfer, local
        try:
            return on_host()
        finally:
            del self._first_attempt  # The transfer refers to this call.

    def start_attempts(self, attempt: Callable[[int], Task]) -> Handle[Any]:
        assert self.group.membership is not None
        task, transfer, local = self._first_attempt

        def through_the_host(epoch: int) -> Task:
            transfer.ready.synchronize()  # This thread's stream may not be the caller's.
            return attempt(epoch)

        def choose(epoch: int) -> Task:
            if epoch != self.epoch:
                return through_the_host(epoch)
            first = attempt_in_epoch(self.group, lambda view: task, local, epoch)
            first.retry = first.retry and first.retry._replace(build=through_the_host)
            return first

        recovery = self.group.membership.recovery
        return self._add(transfer, partial(recovery.start_collective, self.key, choose))

    def _prepare(self, task: Task) -> None:
        self.queue.check()
        task.description += self._suffix
        task.on_end = self.queue.wake  # A call that has failed must not hold up those behind it.

    def _add(self, transfer: Transfer, start: Callable[[], Operation]) -> Handle[Any]:
        def start_and_note() -> Operation:
            self.has_started = True
            return start()

        self.queue.add(transfer, start_and_note)
        if torch_uses_nccl():
            self.queue.order.wait_for_turn(transfer)
            if transfer.is_launched and not nccl_orders_launches():
                self.queue.gpu.hand_back([], transfer.done)
        return _GpuHandle(self.queue, transfer, not self.blocking)


class _GpuHandle(Handle[Result]):
    """A handle whose result is made on the stream of the first thread that asks for it.

    With `is_users`, the user gets this handle, and may also wait for it on other streams.
    """

    __slots__ = ("_delivered", "_is_users", "_queue", "_transfer")

    def __init__(self, queue: GpuQueue, transfer: Transfer, is_users: bool) -> None:
        super().__init__(queue.progress, transfer.operation)
        self._queue, self._is_users = queue, is_users
        self._transfer: Transfer | None = transfer
        self._delivered: Event | None = None

    def finish(self) -> None:
        if (transfer := self._transfer) is not None:
            self._queue.order.wait_for_agreements(before=transfer)
            self._run_ahead(transfer)
        super().finish()

    def _run_ahead(self, transfer: Transfer) -> None:
        """Make the result at once if that is allowed, and let the caller's stream do the waiting.

        After an abort, the GPU puts harmless bytes in place of those received, and the group's next
        call raises the error.
        """
        queue, operation, last = self._queue, transfer.operation, transfer.last or transfer
        if transfer.substitutes is None or last.receipt is None or operation.done:
            return
        queue.order.wait_for_turn(last)
        is_under_way = transfer.is_launched and last.is_launched and not operation.done
        if not is_under_way or queue.failure or (substitutes := transfer.substitutes()) is None:
            return
        queue.gpu.hand_back([inbox for inbox, _ in substitutes], last.done)
        for inbox, substitute in substitutes:
            kernels.replace_if(last.receipt.is_missing(), inbox, substitute)
        queue.unconfirmed.add(operation)
        self._operation = self._transfer = None
        assert operation.task.finish is not None
        self._result = operation.task.finish()

    def collect(self) -> Result:
        delivered, result = self._delivered, super().collect()
        if delivered is not None:
            gpu = self._queue.gpu
            tensors: Sequence[Any] = result if isinstance(result, list | tuple) else [result]
            on_gpu = [t for t in tensors if isinstance(t, torch.Tensor) and t.device == gpu.device]
            gpu.hand_back(on_gpu, delivered)
        return result

    def _take_result(self) -> None:
        super()._take_result()
        self._transfer = None  # This frees the buffers.
        if self._is_users and self._delivered is None:
            self._delivered = self._queue.gpu.take_over([])
