"""Allreduce by recursive halving (a reduce-scatter) and doubling (an allgather).

For p members, a power of two, it takes 2·log₂ p steps and each sends 2(p − 1)/p of the buffer.
The members beyond the largest power of two hand their data to a partner first, and get the result
from it last.
"""

from bluefog_lite.ops.algorithms import Step
from bluefog_lite.topology.families import powers_below


def halving_doubling(member: int, members: int, length: int) -> list[Step]:
    halving, doubling, kept = [], [], range(length)
    for distance in powers_below(_core(members), 2):
        partner = member ^ distance
        lower, upper = kept[: len(kept) // 2], kept[len(kept) // 2 :]
        kept, given = (lower, upper) if member < partner else (upper, lower)
        halving.append(Step([(partner, given)], [partner], kept, adds=True))
        doubling.append(Step([(partner, kept)], [partner], given))
    halving[-1].completes = True
    return _with_the_rest(member, members, length, halving + doubling[::-1])


def recursive_doubling(member: int, members: int, length: int) -> list[Step]:
    """Half the steps, each with the whole buffer. Only for one so small that sending copies it."""
    whole = range(length)
    partners = [member ^ distance for distance in powers_below(_core(members), 2)]
    steps = [Step([(partner, whole)], [partner], whole, adds=True) for partner in partners]
    steps[-1].completes = True
    return _with_the_rest(member, members, length, steps)


def _core(members: int) -> int:
    return 1 << members.bit_length() - 1


def _with_the_rest(member: int, members: int, length: int, steps: list[Step]) -> list[Step]:
    core, whole = _core(members), range(length)
    if core == members:
        return steps
    partner = member ^ core
    if member >= core:
        return [Step([(partner, whole)]), *(Step() for _ in steps), Step([], [partner], whole)]
    if partner < members:
        return [Step([], [partner], whole, adds=True), *steps, Step([(partner, whole)])]
    return [Step(), *steps, Step()]
