"""The binomial tree: in each step, every member that has the buffer passes it to one more.

For n members it takes ⌈log₂ n⌉ steps, and each member receives the buffer once.
"""

from bluefog_lite.ops.algorithms import Step
from bluefog_lite.topology.families import powers_below


def tree_broadcast(member: int, members: int, root: int) -> list[Step]:
    whole, place, steps = range(members), (member - root) % members, []
    for distance in powers_below(members, 2):
        steps.append(step := Step())
        if place < distance and place + distance < members:
            step.sends.append(((member + distance) % members, whole))
        elif distance <= place < 2 * distance:
            step.receives.append(((member - distance) % members, whole))
    return steps
