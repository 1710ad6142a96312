"""Collectives in one step, in which each of a few ranks sends to all the others.

That is the quickest way between two ranks, and among a few on one host. All ranks choose it alike.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from bluefog_lite.backends.host import one_step
from bluefog_lite.backends.host.averaging import average_task
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import NOTHING
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fast.header import make_template
from bluefog_lite.engine.fast.path import Peers
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Place, Task
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call
from bluefog_lite.group.weights import Mixing
from bluefog_lite.transport.base import MAX_BODY_BYTES

_MOST_RANKS = 8
_BARRIER = "barrier"


def are_few(ranks: Sequence[int], local: Sequence[int]) -> bool:
    """Return whether these ranks take one step, given those of this rank's machine."""
    return len(ranks) == 2 or 2 < len(ranks) == len(local) <= _MOST_RANKS


def applies_to(call: Call, nbytes: int = 0) -> bool:
    """Return whether a collective takes one step. In an elastic job, none does.

    Pass `nbytes` if one step sends more than the usual algorithm, and so suits only small calls.
    """
    ranks = call.view.job_ranks
    is_small = nbytes * len(ranks) <= MAX_BODY_BYTES
    return is_small and call.group.membership is None and are_few(ranks, call.view.local)


@lru_cache(maxsize=1024)
def with_all(rank: int, ranks: tuple[int, ...], average: bool) -> Mixing:
    """Return a rank's mixing for the mean or the sum over some ranks."""
    others, weight = [peer for peer in ranks if peer != rank], 1 / len(ranks) if average else 1.0
    return Mixing(rank, weight, dict.fromkeys(others, weight), dict.fromkeys(others, 1), False)


@lru_cache(maxsize=1024)
def copying(
    rank: int, destinations: tuple[int, ...], sources: tuple[int, ...], kept: tuple[int, ...]
) -> Peers:
    """Return the peers of a call that concatenates the payloads of the ranks in `kept`."""
    destinations, sources = (
        tuple(x for x in each if x != rank) for each in (destinations, sources)
    )
    places = [kept.index(peer) if peer in kept else -1 for peer in (rank, *sources)]
    return Peers(destinations, sources, 0, (tuple(map(float, places)), 0.0))


def barrier(call: Call) -> None:
    """Carry out the barrier that users call. On many ranks, it is that of `agree`."""
    if not applies_to(call):
        agree(call, _BARRIER)
        return
    ranks = tuple(call.view.job_ranks)
    peers = copying(call.engine.rank, ranks, ranks, ())
    template = make_template(call.key, _BARRIER, False, 0, torch.float32, ())

    def make_task(_: object) -> Task:
        sends = [(peer, NOTHING, 1.0) for peer in peers.destinations]
        return Task(_BARRIER, [Exchange(sends, peers.sources)])

    path = one_step.path_for(call.group, peers)
    small = path and path.start_small(template, template.like.data_ptr(), True, make_task)
    call.has_started = small is not None
    (small or call.run(make_task(None))).collect()


def broadcast(call: Call, operand: Operand, root: int, description: str) -> Handle[Any]:
    """Broadcast in one step. The other ranks send too, only to show that their calls match."""
    engine, ranks = call.engine, tuple(call.view.job_ranks)
    peers = copying(engine.rank, ranks, ranks, (root,))
    make_task = partial(_broadcast_task, engine, description, peers.sources, root)
    shape = () if operand.is_list else operand.given.shape
    step = one_step.OneStep(make_task, peers, description, shape, keeps_input=engine.rank == root)
    return one_step.run(call, operand, step)


def _broadcast_task(
    engine: Engine, description: str, others: Sequence[int], root: int, operand: Operand, _: bool
) -> Task:
    payloads = {peer: engine.pool.take(operand.layout.nbytes) for peer in others}
    payloads[engine.rank] = own = operand.staged()
    sink = Place(lambda messages: [payloads[each.peer] for each in messages])

    def finish() -> Any:
        if engine.rank == root and operand.in_place:
            return operand.given
        return operand.deliver(payloads[root], operand.in_place)

    sends = [(peer, own, 1.0) for peer in others]
    return Task(description, [Exchange(sends, others, sink)], finish)


def reduce_scatter(call: Call, operand: Operand, average: bool, description: str) -> Handle[Any]:
    """Reduce and scatter in one step. A rank receives all rows, and keeps the sum of its own."""
    engine, ranks = call.engine, tuple(call.view.job_ranks)
    index, size = ranks.index(engine.rank), len(ranks)
    mixing = with_all(engine.rank, ranks, average)

    def make_task(operand: Operand, is_stable: bool) -> Task:
        task = average_task(engine, description, mixing, operand, is_stable)
        whole: Any = task.finish

        def finish() -> Any:
            sums = whole() if operand.is_list else [whole()]
            parts = [each.tensor_split(size)[index].clone() for each in sums]
            return parts if operand.is_list else parts[0]

        task.finish, task.advice = finish, ""
        return task

    if operand.is_list or (rows := len(operand.given)) < size:
        return call.run(make_task(operand, call.blocking))
    row_bytes, (share, rest) = operand.layout.nbytes // rows, divmod(rows, size)
    first, count = index * share + min(index, rest), share + (index < rest)
    shape, part = (
        (count, *operand.given.shape[1:]),
        (first * row_bytes, (first + count) * row_bytes),
    )
    step = one_step.OneStep(make_task, mixing.peers, description, shape, part=part)
    return one_step.run(call, operand, step)
