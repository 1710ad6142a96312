"""Base-(k+1) schedules (Takezawa et al. 2023).

Symmetric rounds with at most k peers a rank, whose product is the exact mean for any number of
ranks. Below, `base` is k + 1, and a plan is a list of rounds, each a list of weighted links.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache

from bluefog_lite.topology import families
from bluefog_lite.topology.schedule import Edge, Round

Plan = list[list[Edge]]


def base_k_rounds(size: int, base: int) -> list[Round]:
    plan = min(_by_blocks(range(size), base), _by_groups(size, base), key=len)
    return [Round(size, families.symmetric(size, links)) for links in plan or [[]]]


@cache
def _fewest_factors(number: int, base: int) -> tuple[int, ...] | None:
    """The shortest way to write `number` as a product of factors up to `base`, if any."""
    if number == 1:
        return ()
    options = [
        (factor, *rest)
        for factor in range(2, base + 1)
        if number % factor == 0 and (rest := _fewest_factors(number // factor, base)) is not None
    ]
    return min(options, key=len, default=None)


def _by_digits(ranks: Sequence[int], base: int) -> Plan:
    """Numbers the ranks in a mixed radix; each round averages along one digit."""
    factors = _fewest_factors(len(ranks), base)
    assert factors is not None
    plan, stride = [], 1
    for factor in factors:
        plan.append(
            [
                (rank, ranks[index + ahead * stride], 1 / factor)
                for index, rank in enumerate(ranks)
                for ahead in range(1, factor - index // stride % factor)
            ]
        )
        stride *= factor
    return plan


def _by_blocks(ranks: range, base: int) -> Plan:
    """One block for each digit of the number of ranks; each in turn is given the global mean."""
    if _fewest_factors(len(ranks), base) is not None:
        return _by_digits(ranks, base)
    blocks, rest = [], ranks
    for width in reversed(families.powers_below(len(ranks) + 1, base)):
        if length := len(rest) // width * width:
            blocks.append((rest[:length], width, rest[length:]))
            rest = rest[length:]
    handovers = []
    for turn, (block, width, later) in enumerate(blocks):
        if later:
            parts = [block[start : start + width] for start in range(0, len(block), width)]
            weight = width / (len(block) + len(later))
            links = [(rank, part[i], weight) for part in parts for i, rank in enumerate(later)]
            waiting: Plan = [[] for _ in range(turn)]
            handovers.append([*waiting, links, *_together(_by_digits(p, base) for p in parts)])
    return _together(_by_digits(block, base) for block, _, _ in blocks) + _together(handovers)


def _by_groups(size: int, base: int) -> Plan:
    """Blocks within groups whose size has no small factor, then digits across the groups."""
    width = size
    for factor in range(2, base + 1):
        while width % factor == 0:
            width //= factor
    within = (_by_blocks(range(start, start + width), base) for start in range(0, size, width))
    across = (_by_digits(range(start, size, width), base) for start in range(width))
    return _together(within) + _together(across)


def _together(plans: Iterable[Plan]) -> Plan:
    """Plans for separate ranks, run side by side."""
    return [
        [link for links in rounds if links for link in links]
        for rounds in itertools.zip_longest(*plans)
    ]
