"""Global operations as steps on one buffer: pure arithmetic, the same for every transport.

The buffer is cut into a block for each member, and a step names runs of blocks. An algorithm takes
a member's number and the number of members, and returns that member's steps. All members have
equally many, and a step's messages arrive in the same step of their receivers.
"""

from dataclasses import dataclass, field


@dataclass
class Step:
    sends: list[tuple[int, range]] = field(default_factory=list)  # to whom, and which blocks
    receives: list[tuple[int, range]] = field(default_factory=list)  # ascending by member
    adds: bool = False  # what is received is added, all to the same blocks; or else it is copied
    completes: bool = False  # after this addition the blocks hold the whole sum


def block(member: int) -> range:
    return range(member, member + 1)


def reversed_as_gather(steps: list[Step]) -> list[Step]:
    """A reduce-scatter run backwards is an allgather."""
    return [Step(step.receives, step.sends) for step in reversed(steps)]
