"""Lets ranks that have run out of batches follow the others' steps, until all have run out."""

import contextlib
import enum
from collections.abc import Callable, Iterator

import torch

from bluefog_lite.engine.handle import Handle
from bluefog_lite.ops.allreduce import allreduce, allreduce_nonblocking

_NAME = "of optimizer.join"


class Event(enum.IntEnum):
    GRADIENTS = 0
    LOSS = 1
    LOCAL_STEP = 2
    MIXING_STEP = 3
    OVERFLOW = 4
    FINAL_GRADIENTS = 5
    REPAIR = 6


class Join:
    """A rank announces each thing that it needs the others for, in one small sum over all ranks.

    A rank's optimizers share one, as it must follow all of them while it waits for any.
    """

    def __init__(self) -> None:
        self._followers: dict[int, Callable[[Event], None]] = {}  # by the optimizer's number
        self._last: Handle[torch.Tensor] | None = None
        self._is_following = False

    def announce(self, optimizer: int, event: Event) -> None:
        """It does not wait for this sum, only for the one before."""
        if optimizer in self._followers and not self._is_following:
            news = torch.tensor([1, optimizer * len(Event) + event], device="cpu")
            last, self._last = self._last, allreduce_nonblocking(news, False, name=_NAME)
            if last is not None:
                last.wait()

    @contextlib.contextmanager
    def block(self, optimizer: int, follow: Callable[[Event], None]) -> Iterator[None]:
        self._followers[optimizer] = follow
        try:
            yield
            self._is_following = True
            silent = torch.zeros(2, dtype=torch.int64, device="cpu")
            while (news := allreduce(silent, False, name=_NAME).tolist())[0]:
                number, event = divmod(news[1] // news[0], len(Event))
                self._followers[number](Event(event))
        finally:
            self._is_following = False
            del self._followers[optimizer]
