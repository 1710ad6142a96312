"""Recursive halving (a reduce-scatter) and doubling (an allgather), for any number of members.

Each step splits a group in two, and each member hands the other half's blocks to a partner there.
If the group is odd, one member of the smaller half has two partners. For n members each takes
⌈log₂ n⌉ steps, in which a member sends (n − 1)/n of the buffer.
"""

from bluefog_lite.ops.algorithms import Step, reversed_as_gather


def halving(member: int, members: int) -> list[Step]:
    steps, group = [], range(members)
    for _ in range((members - 1).bit_length()):
        if len(group) == 1:
            steps.append(Step())
            continue
        lower, upper = group[: len(group) // 2], group[len(group) // 2 :]
        group, other = (lower, upper) if member in lower else (upper, lower)
        place = group.index(member)
        receives = [(partner, group) for partner in other[place :: len(group)]]
        sends = [(other[place % len(other)], other)]
        steps.append(Step(sends, receives, adds=True, completes=len(group) == 1))
    return steps


def doubling(member: int, members: int) -> list[Step]:
    return reversed_as_gather(halving(member, members))


def doubling_sums(member: int, members: int) -> list[Step]:
    """An allreduce in half the steps: the halves of ever larger groups swap their whole sums.

    It overwrites what it sends, so it is only for a buffer so small that sending copies it.
    """
    whole, steps = range(members), doubling(member, members)
    return [
        Step(
            [(peer, whole) for peer, _ in step.sends],
            [(peer, whole) for peer, _ in step.receives],
            adds=True,
            completes=step is steps[-1],
        )
        for step in steps
    ]
