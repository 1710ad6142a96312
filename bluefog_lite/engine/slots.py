"""A rank's part of a window: its slots, and the requests that wait for them (see `windows.py`)."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.task import PIECE_BYTES
from bluefog_lite.engine.wire.link import PendingSend
from bluefog_lite.engine.wire.messages import Message, Substitute
from bluefog_lite.transport.base import Callback


@dataclass(slots=True)
class Slot:
    """What one in-neighbor has written: `weight` times `values`, or zeros if `values` is None.

    Keeping the weight apart lets a put copy nothing at its target. On one host, `values` is the
    copy that the sender made in its own shared memory, and `release` lets the sender reuse that
    memory.
    """

    values: Buffer | None = None
    weight: float = 1.0
    release: Callback | None = None
    # Whether `values` belongs to this slot alone, so that sums can be made in place.
    is_writable: bool = False
    p: float = 0.0  # The push-sum weight.
    version: int = 0  # How many puts and gets have filled the slot since an update last read it.

    def put(
        self, values: Buffer | None, weight: float = 1.0, release: Callback | None = None
    ) -> None:
        if self.release is not None:
            self.release()
        self.values, self.weight, self.release, self.is_writable = values, weight, release, False


class Window:
    """This rank's part of one window. Use its slots only inside `WindowServer.paused`.

    Each slot has a reentrant mutex. Either its *owner*, the rank on which it lives, or its
    *sender*, the in-neighbor that it is for, can hold it. Only requests that ask for the mutex wait
    for it.

    `window_id` is the same on all ranks. `read` returns this rank's own values, in a buffer that
    nothing will write to. The slots start as those values, or with `zero_init` as zeros.

    Attributes:
        held_here: This rank's holds on its own slots, by sender. They delay that sender's puts,
            accumulates and requests for the mutex.
        held_by_senders: The senders that hold their slot on this rank. That delays this rank's gets
            from them, and its own attempts to hold the slot.
        held_there: This rank's holds on its slots on other ranks, by owner. They delay that owner's
            gets from this rank.
        wanted_there: Like `held_there`, but also counting the threads that still wait to hold.
        unread: The destinations that have not yet reported reading this rank's last put. The
            asynchronous optimizer adds them, and their `report_read` removes them.
        posted: The latest posted payloads that are not inline, by each peer that has ever answered.
    """

    def __init__(
        self,
        window_id: str,
        dtype: torch.dtype,
        sources: Sequence[int],
        destinations: Sequence[int],
        read: Callable[[], Buffer],
        zero_init: bool,
    ) -> None:
        self.id = window_id
        self.dtype = dtype
        self.destinations = destinations
        self.read = read
        start = None if zero_init or not sources else read()
        self.slots = {source: Slot(start) for source in sources}
        self.p = 1.0
        self.neighbors = {*sources, *destinations}
        self.users = set(self.neighbors)  # The neighbors that have not freed the window yet.
        self.is_freed = False
        self.unread: set[int] = set()
        # The requests in progress, by peer. This rank sent the outgoing ones.
        self.outgoing: defaultdict[int, deque[Request]] = defaultdict(deque)
        self.incoming: defaultdict[int, deque[Request]] = defaultdict(deque)
        self.posted: dict[int, deque[PendingSend]] = {}
        self.held_here: Counter[int] = Counter()
        self.held_by_senders: set[int] = set()
        self.held_there: Counter[int] = Counter()
        self.wanted_there: Counter[int] = Counter()

    def terms(self, weights: Mapping[int, float]) -> dict[int, tuple[memoryview, float]]:
        """Return the bytes and the factor of each of these slots that is not zeros, by source."""
        return {
            source: (slot.values.view, weights[source] * slot.weight)
            for source, slot in self.slots.items()
            if source in weights and slot.values is not None
        }

    def fill_slot(self, message: Message, weight: float, p: float | None) -> None:
        slot, (values, release) = self.slots[message.peer], message.keep()
        slot.put(values, weight, release)
        slot.version += 1
        slot.p = slot.p if p is None else weight * p

    def accumulate(self, message: Message, p: float | None, pool: Pool, mixer: Mixer) -> None:
        # After a loss, the sender may have healed the topology before this rank has.
        slot, (values, release) = self.slots.setdefault(message.peer, Slot()), message.keep()
        if slot.values is None:
            slot.put(values, message.weight, release)
        else:
            total = slot.values if slot.is_writable else pool.take(len(values.view))
            inputs, weights = [slot.values.view, values.view], (slot.weight, message.weight)
            mixer.mix(total.view, inputs, (weights, 1.0), self.dtype)
            release()
            slot.put(total)
            slot.is_writable = True
        slot.p += message.weight * (p or 0.0)


class Request:
    """The sink that receives a request at its target, or the answer at its origin.

    It waits for its turn in `queue`, receives the whole message, and passes that to `use` once
    `is_allowed` says that no mutex is in the way.
    """

    operation: Operation

    def __init__(
        self,
        queue: "deque[Request]",
        is_allowed: Callable[[], bool],
        use: Callable[[Message], None],
    ) -> None:
        self.queue = queue
        self._is_allowed = is_allowed
        self._use = use
        self._is_fetching = False

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._message, self._pool = messages[0], pool

    def drain(self, mixer: Mixer) -> bool:
        message = self._message
        if isinstance(message, Substitute):  # The peer is lost.
            return True
        if self.queue[0] is not self:
            return False
        if message.needs_fetch and not self._is_fetching:
            self._is_fetching = True
            message.fetch(self._pool.take(message.nbytes), PIECE_BYTES)
        if message.is_in_transit() or not self._is_allowed():
            return False
        self._use(message)
        return True

    def leave_queue(self) -> None:
        self.queue.remove(self)
        wake_first(self.queue)


def wake_first(queue: deque[Request]) -> None:
    if queue:
        queue[0].operation.wake()
