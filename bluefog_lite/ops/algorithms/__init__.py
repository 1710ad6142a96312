"""Global operations as steps on ranges of one buffer: pure arithmetic, the same for all transports.

An algorithm takes a member's number, the number of members and a length, and returns that member's
steps. All members have equally many, and a step's messages arrive in the same step of their peers.
"""

from dataclasses import dataclass, field


@dataclass
class Step:
    """Sends ranges to members. Then `into` takes what the sources send: added, or else copied."""

    sends: list[tuple[int, range]] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    into: range = range(0)
    adds: bool = False
    completes: bool = False  # after this addition the range holds the whole sum
