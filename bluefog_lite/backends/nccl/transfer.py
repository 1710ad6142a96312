"""One call's work on the GPU, and the receipt with which the GPU can confirm that work itself."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from bluefog_lite.compute.gpu import Event, Gpu
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.engine.wire.messages import Message
from bluefog_lite.transport.nccl import NcclTransport

# Pairs of a receive buffer, and the bytes that replace it after an abort. None stands for zeros.
Substitutes = list[tuple[torch.Tensor, torch.Tensor | None]]

_FIRST_TOKEN = 0x5EED << 32  # A token should not look like other data.


class Queue(Protocol):
    """What a transfer needs of its `GpuQueue`."""

    progress: Progress
    failure: Failure | None

    def wake(self) -> None: ...
    def check(self) -> None: ...


class Transfer:
    """One call's work on the GPU. It is the sink of a step, which ends when that work has.

    Args:
        launch: Queues the work on the library's stream.
        ready: The CUDA event after which the inputs are valid.
        commits_at: The step of the agreement from which the peers may launch the call.
        may_fail: Whether the task goes on if NCCL fails, to send the bytes through the host.

    Attributes:
        is_agreed: Whether the agreement has succeeded on this rank.
        has_had_its_turn: Set when the work has been launched, or never will be.
        done: Once the work has been launched, the CUDA event at its end.
        has_ended: Whether the work has ended before any abort on this rank.
        receipt: What the work sends last, if anything.
        substitutes: Set if the caller may run ahead. It returns None if there are none.
        last: The transfer whose receipt confirms this one, if that is a later one.
    """

    operation: Operation
    done: Event = None
    receipt: "Receipt | None" = None
    substitutes: Callable[[], Substitutes | None] | None = None
    last: "Transfer | None" = None

    def __init__(
        self,
        queue: Queue,
        launch: Callable[[], None],
        ready: Event,
        commits_at: int,
        may_fail: bool = False,
    ) -> None:
        self.queue, self.launch, self.ready, self.commits_at = queue, launch, ready, commits_at
        self.is_agreed = self.has_ended = False
        self.has_had_its_turn = threading.Event()
        self._may_fail = may_fail

    @property
    def is_launched(self) -> bool:
        return self.done is not None

    def open(self, messages: list[Message], pool: Pool) -> None:
        self.is_agreed = True
        self.queue.wake()

    def drain(self, mixer: Mixer) -> bool:
        self.queue.check()
        return self.has_ended or (self._may_fail and self.queue.failure is not None)

    def wait_for_agreement(self) -> None:
        queue = self.queue
        queue.progress.wait(self.operation, lambda: self.is_agreed or queue.failure is not None)


class Receipt:
    """Lets the GPU find out whether a transfer was aborted, so that the host need not wait.

    After the data, each rank sends a token, which its stream reads from host memory only then. A
    rank erases that token before it aborts. So whoever gets the right token has got the right data.

    Args:
        number: The number of the call, which is the same on all ranks.
        senders: The number of tokens to receive.
    """

    def __init__(self, gpu: Gpu, number: int, senders: int) -> None:
        self._gpu, self._token, self._ranks = gpu, _FIRST_TOKEN + number, 1
        self._on_host = torch.tensor([self._token] + [0] * senders, device="cpu").pin_memory()
        self._tokens = gpu.empty(self._on_host.nbytes).view(torch.int64)
        self._flag: torch.Tensor | None = None

    def withdraw(self) -> None:
        self._on_host[0] = 0

    def exchange(
        self, transport: NcclTransport, destinations: Sequence[int], sources: Sequence[int]
    ) -> None:
        self._tokens.copy_(self._on_host, non_blocking=True)
        own, *inboxes = torch.split(self._tokens, 1)
        transport.exchange(
            [(peer, own) for peer in destinations], zip(sources, inboxes, strict=False)
        )

    def add_up(self, transport: NcclTransport) -> None:
        """Confirm a collective. The sum is right only if no rank has erased its token."""
        self._ranks = transport.size
        self._tokens.copy_(self._on_host, non_blocking=True)
        transport.allreduce(self._tokens, self._tokens, average=False)

    def is_missing(self) -> torch.Tensor:
        """Return a flag on the current stream, which must be waiting for the transfer already."""
        if self._flag is None:
            self._gpu.hand_back([self._tokens])
            self._flag = self._tokens.ne(self._token * self._ranks).sum(dtype=torch.float32)
        return self._flag
