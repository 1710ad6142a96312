"""The protocol of `optimizer.join()`, which lets the ranks have different numbers of batches.

A rank that still trains announces each event for which it needs the other ranks. A rank that has
run out of batches reads the announcements and takes part in each event, until all have run out.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from bluefog_lite.api.reductions import allreduce, allreduce_nonblocking
from bluefog_lite.engine.handle import Handle
from bluefog_lite.group.group import Group

_NAME = "of optimizer.join"
_open_group: ContextVar[Group | None] = ContextVar("the group of this thread's join", default=None)


class Event(enum.IntEnum):
    """A kind of communication that a rank without batches must take part in."""

    GRADIENTS = 0
    LOSS = 1
    LOCAL_STEP = 2
    MIXING_STEP = 3
    OVERFLOW = 4
    FINAL_GRADIENTS = 5
    REPAIR = 6
    ITERATION = 7
    SAMPLES = 8


class Join:
    """Announces events, each by one small sum over all ranks of a group.

    All optimizers of the group use the same instance, because a rank that waits for one optimizer
    must also follow the others.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._followers: dict[int, Callable[[Event], None]] = {}  # The keys are optimizer numbers.
        self._last: Handle[torch.Tensor] | None = None
        self._is_following = False
        self._iteration_of = 0  # 1 + the optimizer whose `ITERATION` is held back, or else 0.

    def is_open(self) -> bool:
        """Return whether any optimizer of the group is in a block."""
        return bool(self._followers)

    def has_block_of(self, optimizer: int) -> bool:
        return optimizer in self._followers

    def announce(self, optimizer: int, event: Event, can_wait: bool = False) -> None:
        """Announce an event if the optimizer is in a block. Only the previous sum is waited for.

        An `ITERATION` that needs nothing from the other ranks `can_wait` for the next sum.
        """
        if optimizer not in self._followers or self._is_following:
            return
        if can_wait:
            self._iteration_of = 1 + optimizer
        else:
            message = self._message(1, optimizer * len(Event) + event)
            last, self._last = (
                self._last,
                allreduce_nonblocking(message, False, name=_NAME, group=self._group),
            )
            if last is not None:
                last.wait()

    @contextlib.contextmanager
    def block(self, optimizer: int, follow: Callable[[Event], None]) -> Iterator[None]:
        """When the block ends, call `follow` with each of the optimizer's remaining events."""
        if _open_group.get() not in (None, self._group):  # A rank can follow only one group.
            raise ValueError("join() blocks can be nested only if their optimizers have one group")
        self._followers[optimizer], token = follow, _open_group.set(self._group)
        try:
            yield
            self._is_following = True
            # The sum holds the number of ranks that still train, and that many times the event.
            while True:
                has_counted = bool(self._iteration_of)
                sums = allreduce(self._message(0, 0), False, name=_NAME, group=self._group).tolist()
                training, events, counting, counters = sums
                if counting and not has_counted:
                    self._followers[counters // counting - 1](Event.ITERATION)
                if not training:
                    break
                number, event = divmod(events // training, len(Event))
                self._followers[number](Event(event))
        finally:
            self._is_following = False
            del self._followers[optimizer]
            _open_group.reset(token)

    def _message(self, is_training: int, event: int) -> torch.Tensor:
        held_back, self._iteration_of = self._iteration_of, 0
        return torch.tensor([is_training, event, bool(held_back), held_back], device="cpu")
