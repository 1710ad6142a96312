"""Topologies by name. Each keeps the mean, for any number of ranks."""

import difflib
from collections.abc import Callable, Iterable
from functools import lru_cache

from bluefog_lite.topology import families
from bluefog_lite.topology.base_k import base_k_rounds
from bluefog_lite.topology.schedule import Edge, Round, Schedule

Builder = Callable[[int], list[Round]]


def _fixed(edges: Callable[[int], Iterable[Edge]]) -> Builder:
    return lambda n: [Round(n, edges(n))]


def _one_peer_exponential(n: int) -> list[Round]:
    return [Round(n, families.circulant(n, [d])) for d in families.powers_below(n, 2) or [0]]


_BUILDERS: dict[str, Builder] = {
    "exponential": _fixed(families.exponential),
    "expo2": _fixed(families.exponential),
    "expo3": _fixed(lambda n: families.exponential(n, 3)),
    "expo4": _fixed(lambda n: families.exponential(n, 4)),
    "ring": _fixed(lambda n: families.circulant(n, [-1, 1])),
    "directed_ring": _fixed(lambda n: families.circulant(n, [1])),
    "mesh": _fixed(lambda n: families.grid(*families.squarest_shape(n))),
    "torus": _fixed(lambda n: families.grid(*families.squarest_shape(n), wrap=True)),
    "star": _fixed(families.star),
    "full": _fixed(lambda n: families.circulant(n, range(n))),
    "hypercube": _fixed(families.hypercube),
    "one_peer_exponential": _one_peer_exponential,
    "base2": lambda n: base_k_rounds(n, 2),
    "base3": lambda n: base_k_rounds(n, 3),
}


def names() -> list[str]:
    """The names that `build` takes."""
    return list(_BUILDERS)


def build(name: str, n: int) -> Schedule:
    """The schedule called `name`, on n ranks."""
    if not isinstance(name, str):
        raise TypeError(f"a topology's name must be a string, not {type(name).__name__}")
    if name not in _BUILDERS:
        close = difflib.get_close_matches(name.lower(), names(), n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"unknown topology {name!r}.{hint} The names are: {', '.join(names())}")
    return _build(name, families.whole_number("n", n, 1))


@lru_cache(maxsize=8)  # simulated ranks all ask for the same one
def _build(name: str, n: int) -> Schedule:
    return Schedule(_BUILDERS[name](n), name)
