"""Collectives in one step, in which each of a few ranks sends to all the others.

That is the quickest way between two ranks, and among a few on one host. All ranks choose it alike.
Each then decides by itself whether a small call takes the engine's fast path, or is a task.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import as_tensor
from bluefog_lite.compute.mixing import Factors
from bluefog_lite.engine.fast.header import HeaderTemplate, make_template
from bluefog_lite.engine.fast.path import MakeTask, SmallAverage, Unfinished, copying
from bluefog_lite.engine.task import Task
from bluefog_lite.group.group import Call
from bluefog_lite.group.weights import Mixing
from bluefog_lite.transport.base import MAX_BODY_BYTES

_MOST_RANKS = 8
_MOST_ROUTES = 256  # A script may name other neighbors in every call.
_template_for = lru_cache(maxsize=4096)(make_template)


class Route(NamedTuple):
    """The arguments of `Engine.fast_path`."""

    destinations: tuple[int, ...]
    sources: tuple[int, ...]
    position: int
    factors: Factors


def is_direct(ranks: Sequence[int], local: Sequence[int]) -> bool:
    """Return whether these ranks take one step, given those of this rank's machine."""
    return len(ranks) == 2 or 2 < len(ranks) == len(local) <= _MOST_RANKS


@lru_cache(maxsize=1024)
def with_all(rank: int, ranks: tuple[int, ...], weight: float) -> Mixing:
    """Return a rank's mixing on the complete graph, with the same weight for every rank."""
    others = [peer for peer in ranks if peer != rank]
    return Mixing(rank, weight, dict.fromkeys(others, weight), dict.fromkeys(others, 1), False)


@lru_cache(maxsize=1024)
def copying_route(
    rank: int, destinations: tuple[int, ...], sources: tuple[int, ...], kept: tuple[int, ...]
) -> Route:
    """Return the route that concatenates the payloads of the ranks in `kept`, and no others."""
    destinations, sources = (
        tuple(x for x in each if x != rank) for each in (destinations, sources)
    )
    places = [kept.index(peer) if peer in kept else -1 for peer in (rank, *sources)]
    return Route(destinations, sources, 0, copying(places))


def try_fast_path(
    call: Call,
    operand: Operand,
    route: Route,
    description: str,
    shape: tuple[int, ...],
    make_task: Callable[[Operand], Task],
    *,
    addressed: bool = False,
    rows: int = 0,
    part: tuple[int, int] | None = None,
) -> SmallAverage | None:
    """Start a call on the fast path, or return None.

    Args:
        shape: That of the result. The arguments after `make_task` are those of `make_template`.
        make_task: Returns the call's task for a copy of the operand. It must have one exchange.
    """
    nbytes, tensor = operand.layout.nbytes, operand.given
    if not (operand.is_plain and 0 < nbytes <= MAX_BODY_BYTES) or call.group.membership is not None:
        return None
    engine, dtype, own_shape = call.engine, tensor.dtype, tensor.shape

    def finish_in_engine(_: HeaderTemplate, sent: Unfinished) -> Task:
        return make_task(Operand(engine, as_tensor(sent.payload.view, dtype).view(own_shape)))

    template = _template_for(call.key, description, addressed, nbytes, dtype, shape, rows, part)
    return start(call, route, template, tensor.data_ptr(), finish_in_engine)


def start(
    call: Call, route: Route, template: HeaderTemplate, address: int, make_task: MakeTask
) -> SmallAverage | None:
    paths = call.group.fast_paths
    if (path := paths.get(route)) is None and route not in paths:
        if len(paths) >= _MOST_ROUTES:
            paths.clear()
        path = paths[route] = call.engine.fast_path(*route)
    handle = path.start_small(template, address, call.blocking, make_task) if path else None
    call.has_started = handle is not None
    return handle
