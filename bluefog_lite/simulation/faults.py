"""`bf.Fault`, with which a script describes a failure for a simulation."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bluefog_lite.arguments import whole_number
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT


@dataclass(frozen=True)
class Fault:
    """A failure that `simulate` injects into one rank.

    The fault interrupts whatever the rank is doing, even in the middle of an operation. A
    simulation with faults runs as under ``on_failure="continue"``, and is exactly reproducible.

    Args:
        kind: "kill" ends the rank. "freeze" pauses the rank, as SIGSTOP does. "cut" disconnects
            the rank from the other ranks permanently, as a network partition does. With "join", the
            rank is absent at first, and joins once the others have sent a total of
            ``after_messages``.
        rank: The rank that fails.
        after_messages: The number of messages, of any kind, that the rank sends before it fails.
            They are counted over all lives of a rank that is restarted.
        seconds: How long a freeze lasts, in simulated time. The default is twice the default
            ``failure_timeout`` of `init`, so the other ranks declare the frozen rank lost.
        together_with: The other ranks that are on the same side of a cut as ``rank``.
        restart_after: If given, the rank's function is called anew once the rank has been declared
            lost and the others have sent this many more messages, as by ``bfrun --max-restarts``.
            That holds for the whole side of a cut.

    Example:
        >>> def main():
        ...     for _ in range(10):
        ...         mean = bf.allreduce(torch.tensor(float(bf.rank())))
        ...     return mean.item()
        >>> bf.simulate(main, 4, faults=[bf.Fault("kill", rank=0, after_messages=5)])
        [None, 2.0, 2.0, 2.0]
    """

    kind: Literal["kill", "freeze", "cut", "join"]
    rank: int
    after_messages: int
    seconds: float = 2 * DEFAULT_FAILURE_TIMEOUT
    together_with: Sequence[int] = ()
    restart_after: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("kill", "freeze", "cut", "join"):
            raise ValueError(f"kind must be kill, freeze, cut or join, not {self.kind!r}")
        whole_number("restart_after", self.restart_after or 0, 0)
        whole_number("after_messages", self.after_messages, 0)
        if not isinstance(self.seconds, numbers.Real) or not self.seconds > 0:
            raise ValueError(f"seconds must be a positive number, not {self.seconds!r}")
