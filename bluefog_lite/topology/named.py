"""Topologies by name. Each keeps the mean, for any number of ranks."""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bluefog_lite.topology import drawn, families
from bluefog_lite.topology.base_k import base_k_rounds
from bluefog_lite.topology.files import load
from bluefog_lite.topology.schedule import Edge, Round, Schedule
from bluefog_lite.topology.weight_rules import two_level


class Family(NamedTuple):
    summary: str
    rounds: Callable[[int, np.random.Generator, float | None], list[Round]]
    parameter: str = ""  # what may follow a colon
    is_random: bool = False


def _fixed(summary: str, edges: Callable[[int], Iterable[Edge]]) -> Family:
    return Family(summary, lambda n, *_: [Round(n, edges(n))])


def _exponential(base: int) -> Family:
    summary = f"to the ranks 1, {base}, {base**2}, … above"
    return _fixed(summary, lambda n: families.exponential(n, base))


def _base(base: int) -> Family:
    summary = f"at most {base - 1} peer{'s' * (base > 2)} a round; one period gives the exact mean"
    return Family(summary, lambda n, *_: base_k_rounds(n, min(base, max(n, 2))))


def _one_peer_exponential(n: int, *_: object) -> list[Round]:
    return [Round(n, families.circulant(n, [d])) for d in families.powers_below(n, 2) or [0]]


def _one_peer_ring(n: int, *_: object) -> list[Round]:
    """An odd ring needs a third round for its last link."""
    turns = [range(0, n - 1, 2), range(1, n - n % 2, 2), range(n - 1, n - 1 + n % 2)]
    links = [[(u, (u + 1) % n) for u in turn] for turn in turns[: max(1, n - 1) if n < 3 else 3]]
    return [Round(n, families.metropolis(n, pairs)) for pairs in links if pairs or n == 1]


def _two_level(n: int, _: object, width: float | None) -> list[Round]:
    width = int(width or families.squarest_shape(n)[0])
    if n % width:
        raise ValueError(f"{n} ranks do not make machines of {width}")
    return list(two_level(build("full", width), build("base2", n // width)))


FAMILIES = {
    "exponential": _exponential(2),
    "expo2": _exponential(2),
    "expo3": _exponential(3),
    "expo4": _exponential(4),
    "ring": _fixed("both neighbors", lambda n: families.circulant(n, [-1, 1])),
    "directed_ring": _fixed("to the next rank", lambda n: families.circulant(n, [1])),
    "mesh": _fixed(
        "a 2-D grid, as square as n allows", lambda n: families.grid(*families.squarest_shape(n))
    ),
    "torus": _fixed(
        "that grid, wrapped round", lambda n: families.grid(*families.squarest_shape(n), wrap=True)
    ),
    "star": _fixed("all with rank 0", families.star),
    "full": _fixed("all with all", lambda n: families.circulant(n, range(n))),
    "hypercube": _fixed("the ranks that differ in one bit", families.hypercube),
    "one_peer_exponential": Family("in round t, to the rank 2^t above", _one_peer_exponential),
    "one_peer_ring": Family("the left and the right neighbor in turn", _one_peer_ring),
    "base2": _base(2),
    "base3": _base(3),
    "base4": _base(4),
    "two_level": Family(
        "full within machines, times base2 between them", _two_level, "ranks a machine"
    ),
    "equi_static": Family(
        "to the ranks at log₂ n random distances", drawn.equi_static, "distances", True
    ),
    "equi_static_undirected": Family(
        "the same, both ways", partial(drawn.equi_static, both_ways=True), "distances", True
    ),
    "equi_dynamic": Family(
        "to the rank at one random distance a round", drawn.equi_dynamic, "period", True
    ),
    "equi_dynamic_undirected": Family(
        "pairs at one random distance a round", drawn.equi_dynamic_undirected, "period", True
    ),
    "random_matching": Family("random pairs in each round", drawn.random_matching, "period", True),
    "random_regular": Family("a random graph of degree 4", drawn.random_regular, "degree", True),
    "erdos_renyi": Family(
        "each link with the probability 2 ln n / n", drawn.erdos_renyi, "probability", True
    ),
    "geometric": Family(
        "random points in a square, with those nearby", drawn.geometric, "radius", True
    ),
}

# The runtime replaces it, so that a random name means one graph throughout a job.
default_seed: Callable[[], int] = int


def names() -> list[str]:
    """Return the names of the built-in topologies, which `build` and `set_topology` accept.

    "base5", "base6" and so on are accepted too, although they are not listed. The command
    ``bluefog topology list`` describes each name.

    Returns:
        A new list of the names.

    Example:
        >>> [name for name in bf.topology.names() if "ring" in name]
        ['ring', 'directed_ring', 'one_peer_ring']
    """
    return list(FAMILIES)


def build(name: str | os.PathLike[str], n: int, seed: int | None = None) -> Schedule:
    """Build the schedule of a named topology, or read a schedule from a file.

    Every built-in topology works for any number of ranks and preserves the mean over the ranks.

    Args:
        name: A name from `names`, or the path of a file that `load` reads. Some names take a
            parameter after a colon, as in "random_regular:6".
        n: The number of ranks.
        seed: The seed from which a random topology is drawn. The default is the seed of the job,
            or 0 outside a job.

    Returns:
        A `Schedule` for ``n`` ranks.

    Raises:
        ValueError: The name is unknown, its parameter is invalid, or the file does not have ``n``
            nodes.

    Example:
        >>> schedule = bf.topology.build("one_peer_exponential", 8)
        >>> schedule
        Schedule(name='one_peer_exponential', size=8, period=3)
        >>> [each.destinations(0) for each in schedule]
        [[1], [2], [4]]
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"a topology's name must be a string, not {type(name).__name__}")
    n = families.whole_number("n", n, 1)
    if not isinstance(name, str) or is_path(name):
        return load(name, n)
    seed = default_seed() if seed is None else families.whole_number("seed", seed, 0)
    return _build(name, n, seed if _family(name).is_random else 0)


def is_path(name: str) -> bool:
    stem = name.partition(":")[0]
    if stem in FAMILIES or re.fullmatch(r"base\d+", stem):
        return False
    return os.sep in name or bool(Path(stem).suffix) or os.path.isfile(name)


def _family(name: str) -> Family:
    stem = name.partition(":")[0]
    if stem in FAMILIES:
        return FAMILIES[stem]
    if re.fullmatch(r"base\d+", stem) and int(stem[4:]) > 1:
        return _base(int(stem[4:]))
    close = difflib.get_close_matches(stem.lower(), names(), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"unknown topology {name!r}.{hint} The names are: {', '.join(names())}")


def _parameter(name: str, family: Family) -> float | None:
    stem, colon, text = name.partition(":")
    if not colon:
        return None
    if not family.parameter:
        raise ValueError(f"{stem} takes no parameter, but has {text!r}")
    is_whole = family.parameter not in ("probability", "radius")
    value = float(text) if re.fullmatch(r"\d+" if is_whole else r"\d*\.?\d+(e-\d+)?", text) else 0
    if not 0 < value <= (1 if family.parameter == "probability" else math.inf):
        raise ValueError(f"{text!r} cannot be the {family.parameter} of {stem}")
    return value


@lru_cache(maxsize=8)  # simulated ranks all ask for the same one
def _build(name: str, n: int, seed: int) -> Schedule:
    family = _family(name)
    draw = partial(family.rounds, n, np.random.default_rng(seed), _parameter(name, family))
    if not family.is_random:
        return Schedule(draw(), name)
    return Schedule(drawn.until_connected(draw) if n > 1 else [[[1.0]]], name)
