"""Gathering from neighbors."""

from collections.abc import Iterable
from typing import Any

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.parcels import Parcel
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.sinks import Place
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.gathering import Gathering
from bluefog_lite.ops.gpu import neighbors
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.peers import checked_ranks
from bluefog_lite.ops.weights import mixing_for


@guarded
def neighbor_allgather(
    tensor: Tensors,
    *,
    src_ranks: Iterable[int] | None = None,
    dst_ranks: Iterable[int] | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
    round: int | None = None,
) -> Tensors:
    """The in-neighbors' tensors, without this rank's, joined along dimension 0.

    Args:
        tensor: A tensor of any type, or a list of them. Its length may differ between ranks.
        src_ranks: The sources, in the order of the result. By default the in-neighbors, ascending.
        dst_ranks: The ranks to send to. It comes together with `src_ranks`.
        enable_topo_check: Has no effect: peers are always checked, at no cost.
        name: Operations with different names may start in different orders on different ranks.
        round: Which round of the topology this is. Needed only if the topology changes.
    """
    handle: Handle[Tensors] = _start(tensor, src_ranks, dst_ranks, name, round, blocking=True)
    return handle.collect()


@guarded
def neighbor_allgather_nonblocking(
    tensor: Tensors,
    *,
    src_ranks: Iterable[int] | None = None,
    dst_ranks: Iterable[int] | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
    round: int | None = None,
) -> Handle[Tensors]:
    """Starts `neighbor_allgather`. The tensor may be overwritten at once."""
    return _start(tensor, src_ranks, dst_ranks, name, round, blocking=False)


def start_swap(tensor: Any, sources: Any, destinations: Any, name: str) -> Handle[Any]:
    """A nonblocking gather in which a source that is lost gives this rank's own tensor."""
    return _start(tensor, sources, destinations, name, None, blocking=False, mirrors=True)


def _start(
    tensor: Any,
    src_ranks: Any,
    dst_ranks: Any,
    name: str | None,
    round: int | None,
    blocking: bool,
    mirrors: bool = False,
) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        context = call.context
        if (src_ranks is None) != (dst_ranks is None):
            raise ValueError("src_ranks and dst_ranks must be given together")
        if src_ranks is None:
            topology = context.topology.over(call.members.ranks)
            mixing = mixing_for(topology, context.rank, round, None, None, None)
            sources, destinations = mixing.sources, list(mixing.destinations)
        else:
            sources = checked_ranks("src_ranks", src_ranks, context.size)
            destinations = checked_ranks("dst_ranks", dst_ranks, context.size)
            if (context.rank in sources) != (context.rank in destinations):
                raise ValueError(
                    "a rank may name itself in both src_ranks and dst_ranks, or neither"
                )
        if isinstance(call, GpuCall):
            operand = Operand(context.engine, tensor)
            return neighbors.start_gather(call, operand, sources, destinations, blocking)
        task = _task(context.engine, tensor, sources, destinations, blocking, mirrors)
        task.addressed = src_ranks is not None
        handle = call.start(task, blocking)
        if blocking:  # within the call, which takes the tensor back after an interrupt
            handle.finish()
        return handle


def _task(
    engine: Engine,
    tensor: Any,
    sources: list[int],
    destinations: list[int],
    blocking: bool,
    mirrors: bool,
) -> Task:
    operand = Operand(engine, tensor)
    gathering = Gathering(engine, operand)
    peers = [peer for peer in destinations if peer != engine.rank]
    own = gathering.payload(operand, peers, blocking)

    def places(parcels: list[Parcel]) -> list[Buffer]:
        sizes = {parcel.peer: (parcel.rows, parcel.nbytes) for parcel in parcels}
        sizes[engine.rank] = (gathering.rows, len(own.view))
        room = dict(zip(sources, gathering.make_room([sizes[s] for s in sources]), strict=True))
        if engine.rank in room:
            engine.mixer.copy(room[engine.rank].view, own.view)
        return [room[parcel.peer] for parcel in parcels]

    exchange = Exchange(
        [(peer, own, 1.0) for peer in peers],
        [peer for peer in sources if peer != engine.rank],
        Place(places),
        gathering.rows,
    )
    if engine.survival is not None:
        exchange.stand_in = (own, gathering.rows) if mirrors else (Buffer(EMPTY), 0)
    return Task(
        f"neighbor_allgather {gathering.text}",
        [exchange],
        gathering.finish,
        lends_user_memory=own.owner is tensor,
        advice="src_ranks here must mirror dst_ranks there.",
    )
