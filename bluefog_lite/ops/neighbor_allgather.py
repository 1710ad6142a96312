"""Gathering from neighbors."""

from collections.abc import Iterable
from typing import Any

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.messages import Message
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
    """Concatenate the tensors of this rank's in-neighbors along dimension 0.

    All ranks must call this function, even a rank that has no neighbors in this round. It blocks
    until this rank has its result. The result does not include this rank's own tensor, unless the
    rank names itself in both `src_ranks` and `dst_ranks`.

    Args:
        tensor: A tensor of any dtype, or a list of tensors. The size of dimension 0 may differ
            between ranks, but the other dimensions and the dtype must match. A 0-d tensor counts as
            one row.
        src_ranks: The ranks to receive from, in the order of the result. Pass it together with
            `dst_ranks`. By default, the sources are the in-neighbors in ascending order.
        dst_ranks: The ranks to send to. By default, these are the out-neighbors.
        enable_topo_check: Accepted for compatibility with Bluefog, and ignored. Peers are always
            checked, at no extra cost.
        name: An optional name that matches this call with the same call on the other ranks. Calls
            with different names may start in different orders on different ranks.
        round: The number of the current round, such as the training step. It is needed only if the
            topology changes from round to round.

    Returns:
        A new tensor with the rows of all sources. For a list, the result is a list with one
        concatenated tensor for each entry.

    Raises:
        ValueError: Only one of `src_ranks` and `dst_ranks` is given, or `round` is needed but
            missing.
        MismatchError: A source sent an incompatible tensor, or sent nothing to this rank.

    Example:
        >>> def main():
        ...     bf.set_topology("ring")
        ...     return bf.neighbor_allgather(torch.tensor([bf.rank()])).tolist()
        >>> bf.simulate(main, 4)
        [[1, 3], [0, 2], [1, 3], [0, 2]]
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
    """Start a `neighbor_allgather` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result, and the input may be
    overwritten as soon as the call returns.

    Args:
        tensor: A tensor of any dtype, or a list of tensors. The size of dimension 0 may differ
            between ranks.
        src_ranks: The ranks to receive from, in the order of the result. Pass it together with
            `dst_ranks`. By default, the sources are the in-neighbors in ascending order.
        dst_ranks: The ranks to send to. By default, these are the out-neighbors.
        enable_topo_check: Accepted for compatibility with Bluefog, and ignored.
        name: An optional name for the operation, as in `neighbor_allgather`.
        round: The number of the current round, such as the training step. It is needed only if the
            topology changes from round to round.

    Returns:
        A `Handle`. Pass it to `wait` to get the result.

    Example:
        >>> def main():
        ...     bf.set_topology("ring")
        ...     handle = bf.neighbor_allgather_nonblocking(torch.tensor([bf.rank()]))
        ...     return bf.wait(handle).tolist()
        >>> bf.simulate(main, 4)
        [[1, 3], [0, 2], [1, 3], [0, 2]]
    """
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

    def places(messages: list[Message]) -> list[Buffer]:
        sizes = {message.peer: (message.rows, message.nbytes) for message in messages}
        sizes[engine.rank] = (gathering.rows, len(own.view))
        room = dict(zip(sources, gathering.make_room([sizes[s] for s in sources]), strict=True))
        if engine.rank in room:
            engine.mixer.copy(room[engine.rank].view, own.view)
        return [room[message.peer] for message in messages]

    exchange = Exchange(
        [(peer, own, 1.0) for peer in peers],
        [peer for peer in sources if peer != engine.rank],
        Place(places),
        gathering.rows,
    )
    if engine.recovery is not None:
        exchange.stand_in = (own, gathering.rows) if mirrors else (Buffer(EMPTY), 0)
    return Task(
        f"neighbor_allgather {gathering.text}",
        [exchange],
        gathering.finish,
        lends_user_memory=own.owner is tensor,
        advice="src_ranks here must mirror dst_ranks there.",
    )
