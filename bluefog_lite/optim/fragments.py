"""Divides the tensors that a step mixes into fragments, which are sent at different steps."""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch


class Entry(NamedTuple):
    """One tensor to be mixed.

    Attributes:
        key: The key of its buffers. For a parameter, that is its position in the optimizer.
        target: The tensor to which the result of mixing, (W − I) times `tensor`, is added.
    """

    key: int | str
    tensor: torch.Tensor
    target: torch.Tensor
    is_parameter: bool


def assign_fragments(sizes: dict[int, int], count: int, fragment_of: dict[int, int]) -> None:
    """Give a fragment to each parameter that has none, by its position in the optimizer.

    No parameter ever moves, since each fragment has its own state.
    """
    if not fragment_of:  # Cut the model evenly. A tensor goes to the part with its midpoint.
        total, ends = sum(sizes.values()) + 1, itertools.accumulate(sizes.values())
        for (position, size), end in zip(sizes.items(), ends, strict=True):
            fragment_of[position] = (2 * end - size) * count // (2 * total)
    for position in sorted(sizes.keys() - fragment_of.keys()):  # It joins the smallest fragment.
        totals = [0] * count
        for other, number in fragment_of.items():
            totals[number % count] += sizes.get(other, 0)
        fragment_of[position] = totals.index(min(totals))


def divide(
    call: int,
    tensors: Sequence[torch.Tensor],
    targets: Sequence[torch.Tensor],
    parameters: dict[int, torch.Tensor],
    fragment_of: dict[int, int],
    count: int,
    distinct: Container[int],
) -> list[list[Entry]]:
    """Return the entries of each fragment.

    A rule mixes one or more lists, each with one tensor for each parameter. A tensor goes with
    its parameter's fragment. Any tensors that are left over go with the last fragment.

    Args:
        call: The number of this mix within its step.
        parameters: The parameters that gossip, by position.
        distinct: The ids of the tensors that do not lie within others. The rest are left out.
    """
    fragments: list[list[Entry]] = [[] for _ in range(count)]
    positions = list(parameters)
    for index, (tensor, target) in enumerate(zip(tensors, targets, strict=True)):
        run, place = divmod(index, len(positions))
        position = positions[place]
        if run == len(tensors) // len(positions):
            entry, number = Entry(f"{call}.rest.{place}", tensor, target, False), count - 1
        else:
            key = position if call == run == 0 else f"{call}.{run}.{position}"
            entry = Entry(key, tensor, target, tensor is parameters[position])
            number = fragment_of.get(position, count - 1) % count
        if id(tensor) in distinct:
            fragments[number].append(entry)
    return fragments
