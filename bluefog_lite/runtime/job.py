"""What a rank needs from whatever started its job: a way to meet the others, and to part."""

from collections.abc import Callable
from typing import Any, Protocol

from bluefog_lite.transport.base import Transport

Card = dict[str, Any]  # what a rank tells all others when it joins; JSON

# Runs the engine until the condition holds.
WaitUntil = Callable[[Callable[[], bool]], None]


class Job(Protocol):
    rank: int
    size: int

    def wait_for_all_to_leave(self, wait_until: WaitUntil) -> None:
        """Returns when every rank has called it."""

    def close(self, wait_until: WaitUntil) -> None:
        """Lets the messages in flight land, and frees the transports."""


class ProcessJob(Job, Protocol):
    """A job of real processes."""

    transport: Transport

    def exchange_cards(self, card: Card, timeout: float) -> list[Card]:
        """Every rank's card, in rank order."""


class LoneJob:
    """A process that no launcher started: rank 0 of 1."""

    rank = 0
    size = 1

    def wait_for_all_to_leave(self, wait_until: WaitUntil) -> None:
        pass

    def close(self, wait_until: WaitUntil) -> None:
        pass
