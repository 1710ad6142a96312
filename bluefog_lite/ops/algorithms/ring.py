"""The ring: each block goes once round, gathering its sum, and once more to be handed out.

For n members each way takes n − 1 steps, in which a member sends (n − 1)/n of the buffer, all to
one neighbor.
"""

from bluefog_lite.ops.algorithms import Step, block


def ring_reduce_scatter(member: int, members: int) -> list[Step]:
    steps = _round_the_ring(member, members, first=member - 1)
    for step in steps:
        step.adds, step.completes = True, step is steps[-1]
    return steps


def ring_allgather(member: int, members: int) -> list[Step]:
    return _round_the_ring(member, members, first=member)


def _round_the_ring(member: int, members: int, first: int) -> list[Step]:
    """Sends the block `first`, and then each block that has just come."""
    return [
        Step(
            [((member + 1) % members, block((first - turn) % members))],
            [((member - 1) % members, block((first - turn - 1) % members))],
        )
        for turn in range(members - 1)
    ]
