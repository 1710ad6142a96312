"""Checks the ranks and the weights that a call names, before anything is sent."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from bluefog_lite.runtime.neighbors import checked_round
from bluefog_lite.runtime.topologies import Topology


def checked_rank(argument: str, value: Any, size: int) -> int:
    try:
        rank = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} has {value!r} where a rank must be an integer") from None
    if not 0 <= rank < size:
        raise ValueError(f"{argument} names {rank}, but only 0 to {size - 1} exist")
    return rank


def checked_ranks(argument: str, values: Any, size: int) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise TypeError(f"{argument} must list ranks, not be a {type(values).__name__}")
    ranks = [checked_rank(argument, value, size) for value in values]
    if len(set(ranks)) < len(ranks):
        twice = next(rank for rank in ranks if ranks.count(rank) > 1)
        raise ValueError(f"{argument} names {twice} more than once")
    return ranks


def checked_weight(argument: str, value: Any) -> float:
    try:
        finite = math.isfinite(value)
    except (TypeError, ValueError):
        raise TypeError(f"{argument} has {value!r} where a weight must be a real number") from None
    if not finite:
        raise ValueError(f"{argument} has the weight {value}; it must be finite")
    return float(value)


def checked_weights(argument: str, weights: Any, size: int) -> dict[int, float]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"{argument} must map ranks to weights, not be a {type(weights).__name__}")
    ranks = checked_ranks(argument, weights, size)
    values = [checked_weight(argument, value) for value in weights.values()]
    return dict(zip(ranks, values, strict=True))


def round_of(topology: Topology, round: int | None) -> int:
    """The place in the schedule's period."""
    period, round = len(topology.schedule), checked_round(round)
    if round is None and period > 1:
        raise ValueError(
            f"the topology changes from round to round (its period is {period}), "
            "so say which round this is: pass round=t"
        )
    return (round or 0) % period


def one_spelling(new_name: str, new: Any, old_name: str, old: Any) -> Any:
    """An argument that Bluefog's scripts also give under an older name."""
    if old is not None and new is not None:
        raise TypeError(f"{old_name} is the old name of {new_name}: give only one of them")
    return new if old is None else old
