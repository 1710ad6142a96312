"""The built-in topologies, and `build`, which finds a topology by its name.

Every built-in topology works for any number of ranks, and preserves the mean over the ranks. The
module has three parts: the functions that construct rounds, the table `FAMILIES` that gives each
topology its name, and the public functions that look names up.
"""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import networkx as nx
import numpy as np
from numpy.random import Generator

from bluefog_lite.arguments import whole_number
from bluefog_lite.topology import families
from bluefog_lite.topology.files import load
from bluefog_lite.topology.schedule import Edge, Round, Schedule

_RANDOM_PERIOD = 64  # The default number of rounds of a random topology that changes.
_MAX_DRAWS = 200

Plan = list[list[Edge]]  # For each round, its weighted links. Each link is listed one way only.
_Link = TypeVar("_Link")


class Family(NamedTuple):
    """A built-in topology, for all numbers of ranks.

    Attributes:
        summary: The description that `bluefog topology list` prints.
        rounds: A function that returns the rounds of one period. It takes the number of ranks, a
            random generator, and the value of the parameter or None.
        parameter: The meaning of the number that may follow a colon, as in "random_regular:6".
        is_random: Whether the rounds depend on the seed.
    """

    summary: str
    rounds: Callable[[int, Generator, float | None], list[Round]]
    parameter: str = ""
    is_random: bool = False


def _fixed(summary: str, edges: Callable[[int], Iterable[Edge]]) -> Family:
    """Return a family with a single round, whose edges depend only on the number of ranks."""
    return Family(summary, lambda n, *_: [Round(n, edges(n))])


def _exponential(base: int) -> Family:
    summary = f"to the ranks 1, {base}, {base**2}, … above"
    return _fixed(summary, lambda n: families.exponential(n, base))


def _one_peer_exponential(n: int, *_: object) -> list[Round]:
    return [Round(n, families.circulant(n, [d])) for d in families.powers_below(n, 2) or [0]]


def _one_peer_ring(n: int, *_: object) -> list[Round]:
    """Return a round for the even links of a ring, and one for the odd links.

    A ring of odd size needs a third round, for the link from the last rank to the first.
    """
    starts = [range(0, n - 1, 2), range(1, n - n % 2, 2), range(n - 1, n - 1 + n % 2)]
    links = [[(u, (u + 1) % n) for u in each] for each in starts[: 1 if n < 3 else 3]]
    return [Round(n, families.metropolis(n, pairs)) for pairs in links if pairs or n == 1]


def _two_level(n: int, _: object, ranks_per_machine: float | None) -> list[Round]:
    width = int(ranks_per_machine or families.squarest_shape(n)[0])
    if n % width:
        raise ValueError(f"{n} ranks do not make machines of {width}")
    return list(families.two_level(build("full", width), build("base2", n // width)))


def _base_k(base: int) -> Family:
    """Return the Base-(k+1) graphs of Takezawa et al. 2023, where `base` is k + 1.

    In each round, links go both ways and a rank has at most k peers. One period gives the exact
    mean for any number of ranks. The shorter of two constructions is used.
    """

    def rounds(n: int, *_: object) -> list[Round]:
        radix = min(base, max(n, 2))
        plan = min(_plan_by_blocks(range(n), radix), _plan_by_groups(n, radix), key=len)
        return [Round(n, families.symmetric(n, links)) for links in plan or [[]]]

    peers = f"at most {base - 1} peer{'s' * (base > 2)} a round"
    return Family(f"{peers}; one period gives the exact mean", rounds)


@cache
def _fewest_factors(number: int, base: int) -> tuple[int, ...] | None:
    """Return the fewest factors up to `base` whose product is `number`, or None if none exist."""
    if number == 1:
        return ()
    options = [
        (factor, *rest)
        for factor in range(2, base + 1)
        if number % factor == 0 and (rest := _fewest_factors(number // factor, base)) is not None
    ]
    return min(options, key=len, default=None)


def _plan_by_digits(ranks: Sequence[int], base: int) -> Plan:
    """Plan the exact mean of `ranks`, whose count must have no prime factor above `base`.

    The ranks are numbered in a mixed radix. Each round averages the ranks that differ in one digit.
    """
    factors = _fewest_factors(len(ranks), base)
    assert factors is not None
    plan, stride = [], 1
    for factor in factors:
        links = [
            (rank, ranks[index + ahead * stride], 1 / factor)
            for index, rank in enumerate(ranks)
            for ahead in range(1, factor - index // stride % factor)
        ]
        plan.append(links)
        stride *= factor
    return plan


def _plan_by_blocks(ranks: range, base: int) -> Plan:
    """Plan the exact mean of any number of ranks.

    The ranks are split into one block for each nonzero digit of their count in `base`, and each
    block averages within itself. Then, largest first, each block exchanges with all later ranks,
    using a weight that gives the block the global mean on average, and averages within itself
    again.
    """
    if _fewest_factors(len(ranks), base) is not None:
        return _plan_by_digits(ranks, base)
    blocks, rest = [], ranks
    for width in reversed(families.powers_below(len(ranks) + 1, base)):
        if length := len(rest) // width * width:
            blocks.append((rest[:length], width, rest[length:]))
            rest = rest[length:]
    exchanges = []
    for index, (block, width, later) in enumerate(blocks):
        if later:
            parts = [block[start : start + width] for start in range(0, len(block), width)]
            weight = width / (len(block) + len(later))
            links = [(rank, part[i], weight) for part in parts for i, rank in enumerate(later)]
            idle: Plan = [[] for _ in range(index)]
            exchanges.append([*idle, links, *in_parallel(_plan_by_digits(p, base) for p in parts)])
    within = in_parallel(_plan_by_digits(block, base) for block, _, _ in blocks)
    return within + in_parallel(exchanges)


def _plan_by_groups(n: int, base: int) -> Plan:
    """Plan the exact mean within equal groups of ranks, and then across the groups.

    The size of a group is what remains of `n` after all factors up to `base` are divided out.
    """
    width = n
    for factor in range(2, base + 1):
        while width % factor == 0:
            width //= factor
    within = (_plan_by_blocks(range(start, start + width), base) for start in range(0, n, width))
    across = (_plan_by_digits(range(start, n, width), base) for start in range(width))
    return in_parallel(within) + in_parallel(across)


def in_parallel(plans: Iterable[list[list[_Link]]]) -> list[list[_Link]]:
    """Merge plans round by round. In any one round, they must use different ranks."""
    return [[link for links in each if links for link in links] for each in zip_longest(*plans)]


def _equi_round(n: int, shifts: list[int], fraction: float) -> Round:
    """Return a round of the EquiTopo family of Song et al. 2022.

    Its matrix is (1 − fraction)·I + fraction·A. Here A is the mean of I/n + (1 − 1/n)·Sᵘ over all u
    in `shifts`, and Sᵘ sends from each rank to the rank u above it.
    """
    sent = fraction * (1 - 1 / n)
    weights = [(0, 1 - sent), *((shift, sent / len(shifts)) for shift in shifts)]
    return Round(n, ((u, (u + shift) % n, w) for u in range(n) for shift, w in weights))


def _equi_static(
    n: int, rng: Generator, distances: float | None, undirected: bool = False
) -> list[Round]:
    shifts = rng.integers(1, n, int(distances or math.ceil(math.log2(n)))).tolist()
    return [_equi_round(n, shifts + [-shift for shift in shifts if undirected], 1.0)]


def _equi_dynamic(n: int, rng: Generator, period: float | None) -> list[Round]:
    return [_equi_round(n, [u], 0.5) for u in rng.integers(1, n, int(period or _RANDOM_PERIOD))]


def _equi_dynamic_undirected(n: int, rng: Generator, period: float | None) -> list[Round]:
    def pairs(shift: int, start: int) -> Iterator[Edge]:
        """From `start` on, pair each rank with the rank `shift` above it, if both are unpaired."""
        is_free = [True] * n
        for rank in [*range(start, n), *range(start)]:
            if is_free[rank] and is_free[peer := (rank + shift) % n]:
                is_free[rank] = is_free[peer] = False
                yield rank, peer, (1 - 1 / n) / 2

    draws = rng.integers([1, 0], n, (int(period or _RANDOM_PERIOD), 2)).tolist()
    return [Round(n, families.symmetric(n, pairs(*draw))) for draw in draws]


def _random_matching(n: int, rng: Generator, period: float | None) -> list[Round]:
    orders: Iterator[Any] = (rng.permutation(n) for _ in range(int(period or _RANDOM_PERIOD)))
    matchings = (order[: n - n % 2].reshape(-1, 2).tolist() for order in orders)
    return [Round(n, families.metropolis(n, pairs)) for pairs in matchings]


def _random_regular(n: int, rng: Generator, degree: float | None) -> list[Round]:
    if degree is not None and (degree >= n or degree * n % 2):
        raise ValueError(f"no graph of {n} nodes has the degree {degree:g} everywhere")
    graph = nx.random_regular_graph(int(degree or min(4, n - 1)), n, int(rng.integers(2**32)))
    return [Round(n, families.metropolis(n, graph.edges))]


def _erdos_renyi(n: int, rng: Generator, probability: float | None) -> list[Round]:
    probability = min(1.0, probability or 2 * math.log(n) / n)
    graph = nx.fast_gnp_random_graph(n, probability, int(rng.integers(2**32)))
    return [Round(n, families.metropolis(n, graph.edges))]


def _geometric(n: int, rng: Generator, radius: float | None) -> list[Round]:
    from scipy.spatial import KDTree

    radius = radius or math.sqrt(2 * math.log(n) / (np.pi * n))
    return [Round(n, families.metropolis(n, KDTree(rng.random((n, 2))).query_pairs(radius)))]


def _grid(n: int, wrap: bool = False) -> Iterator[Edge]:
    return families.grid(*families.squarest_shape(n), wrap)


FAMILIES = {
    "exponential": _exponential(2),
    "expo2": _exponential(2),
    "expo3": _exponential(3),
    "expo4": _exponential(4),
    "ring": _fixed("both neighbors", lambda n: families.circulant(n, [-1, 1])),
    "directed_ring": _fixed("to the next rank", lambda n: families.circulant(n, [1])),
    "mesh": _fixed("a 2-D grid, as square as n allows", _grid),
    "torus": _fixed("that grid, wrapped round", partial(_grid, wrap=True)),
    "star": _fixed("all with rank 0", families.star),
    "full": _fixed("all with all", lambda n: families.circulant(n, range(n))),
    "hypercube": _fixed("the ranks that differ in one bit", families.hypercube),
    "one_peer_exponential": Family("in round t, to the rank 2^t above", _one_peer_exponential),
    "one_peer_ring": Family("the left and the right neighbor in turn", _one_peer_ring),
    "base2": _base_k(2),
    "base3": _base_k(3),
    "base4": _base_k(4),
    "two_level": Family(
        "full within machines, times base2 between them", _two_level, "ranks a machine"
    ),
    "equi_static": Family(
        "to the ranks at log₂ n random distances", _equi_static, "distances", True
    ),
    "equi_static_undirected": Family(
        "the same, both ways", partial(_equi_static, undirected=True), "distances", True
    ),
    "equi_dynamic": Family(
        "to the rank at one random distance a round", _equi_dynamic, "period", True
    ),
    "equi_dynamic_undirected": Family(
        "pairs at one random distance a round", _equi_dynamic_undirected, "period", True
    ),
    "random_matching": Family("random pairs in each round", _random_matching, "period", True),
    "random_regular": Family("a random graph of degree 4", _random_regular, "degree", True),
    "erdos_renyi": Family(
        "each link with the probability 2 ln n / n", _erdos_renyi, "probability", True
    ),
    "geometric": Family("random points in a square, with those nearby", _geometric, "radius", True),
}

# The runtime replaces this function with one that returns the job's seed, so that all ranks draw
# the same random topology. Until then, it returns 0.
default_seed: Callable[[], int] = int


def names() -> list[str]:
    """Return the names of the built-in topologies, which `build` and `set_topology` accept.

    "base5", "base6" and so on are accepted too, although they are not listed. The command
    ``bluefog topology list`` describes each name.

    The exponential graphs, the rings and "full" give equal weights to a rank and its in-neighbors.
    The other fixed graphs have Metropolis weights, except for "equi_static", which like
    "equi_dynamic" follows Song et al. 2022. "base2" is from Takezawa et al. 2023.
    "one_peer_exponential" (Ying et al. 2021) gives the exact mean after one period only if the
    number of ranks is a power of two. Random topologies are drawn until they are connected, and
    those that change repeat after 64 rounds.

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
    n = whole_number("n", n, 1)
    if not isinstance(name, str) or is_path(name):
        return load(name, n)
    seed = default_seed() if seed is None else whole_number("seed", seed, 0)
    return _build(name, n, seed if _family(name).is_random else 0)


def is_path(name: str) -> bool:
    """Return True if `name` should be read as the path of a file, and not as a built-in name."""
    stem = name.partition(":")[0]
    if stem in FAMILIES or re.fullmatch(r"base\d+", stem):
        return False
    return os.sep in name or bool(Path(stem).suffix) or os.path.isfile(name)


def _family(name: str) -> Family:
    """Return the family of a name, or raise an error that suggests a similar name."""
    stem = name.partition(":")[0]
    if stem in FAMILIES:
        return FAMILIES[stem]
    if re.fullmatch(r"base\d+", stem) and int(stem[4:]) > 1:
        return _base_k(int(stem[4:]))
    if stem == "auto":
        raise ValueError(
            'the topology "auto" depends on the links of a running job, and takes no parameter. '
            "Without a job, use bf.topology.choose, or the command `bluefog topology choose`."
        )
    close = difflib.get_close_matches(stem.lower(), [*names(), "auto"], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"unknown topology {name!r}.{hint} The names are: {', '.join(names())}")


def _parameter(name: str, family: Family) -> float | None:
    """Return the number after the colon in a name such as "random_regular:6", or None."""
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


@lru_cache(maxsize=8)  # Simulated ranks all ask for the same schedule.
def _build(name: str, n: int, seed: int) -> Schedule:
    """Build a named topology. A random topology is drawn again until it is connected."""
    family = _family(name)
    rng, parameter = np.random.default_rng(seed), _parameter(name, family)
    if family.is_random and n == 1:
        return Schedule([[[1.0]]], name)
    for _ in range(_MAX_DRAWS):
        schedule = Schedule(family.rounds(n, rng, parameter), name)
        if not family.is_random or schedule.is_connected():
            return schedule
    raise ValueError(f"none of {_MAX_DRAWS} draws was connected: raise the topology's parameter")
