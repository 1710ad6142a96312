"""One rank's tensor on all ranks."""

from functools import partial
from typing import Any, NoReturn

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.errors import PeerLostError
from bluefog_lite.ops.algorithms.tree import tree_broadcast
from bluefog_lite.ops.blocks import Blocks, even_cuts
from bluefog_lite.ops.everyone import Attempt, start_on_everyone
from bluefog_lite.ops.gpu import collectives
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.peers import checked_rank
from bluefog_lite.runtime.barrier import barrier_exchanges
from bluefog_lite.runtime.context import Context
from bluefog_lite.topology.families import powers_below


@guarded
def broadcast(tensor: Tensors, root_rank: int, name: str | None = None) -> Tensors:
    """Return a copy of the root rank's tensor on every rank.

    All ranks must call this function. It blocks until this rank has its result.

    Args:
        tensor: A tensor of any dtype, or a list of tensors. The other ranks pass the same shapes
            and dtypes as the root, and their values are ignored.
        root_rank: The rank that sends its tensor. All ranks must name the same root.
        name: An optional name that matches this call with the same call on the other ranks. Calls
            with different names may start in different orders on different ranks.

    Returns:
        A new tensor with the root's values, or a list of such tensors if the input is a list.

    Raises:
        MismatchError: The ranks disagree on the root, the shape or the dtype.
        PeerLostError: The root has left the job or died.

    Example:
        >>> def main():
        ...     return bf.broadcast(torch.tensor(10 * bf.rank()), root_rank=2).item()
        >>> bf.simulate(main, 3)
        [20, 20, 20]
    """
    handle: Handle[Tensors] = _start(tensor, root_rank, name, blocking=True, in_place=False)
    return handle.collect()


@guarded
def broadcast_(tensor: Tensors, root_rank: int, name: str | None = None) -> Tensors:
    """Overwrite a tensor on every rank with the root rank's tensor.

    This is the in-place variant of `broadcast`. All ranks must call this function. It blocks until
    this rank has its result. If the call raises an error, the tensor is unchanged.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks.
        root_rank: The rank that sends its tensor.
        name: An optional name for the operation, as in `broadcast`.

    Returns:
        `tensor`, which now holds the root's values.

    Example:
        >>> def main():
        ...     x = torch.tensor(10 * bf.rank())
        ...     bf.broadcast_(x, root_rank=2)
        ...     return x.item()
        >>> bf.simulate(main, 3)
        [20, 20, 20]
    """
    handle: Handle[Tensors] = _start(tensor, root_rank, name, blocking=True, in_place=True)
    return handle.collect()


@guarded
def broadcast_nonblocking(
    tensor: Tensors, root_rank: int, name: str | None = None
) -> Handle[Tensors]:
    """Start a `broadcast` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result, and the input may be
    overwritten as soon as the call returns.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks.
        root_rank: The rank that sends its tensor.
        name: An optional name for the operation, as in `broadcast`.

    Returns:
        A `Handle`. Pass it to `wait` to get the result.

    Example:
        >>> def main():
        ...     handle = bf.broadcast_nonblocking(torch.tensor(10 * bf.rank()), root_rank=2)
        ...     return bf.wait(handle).item()
        >>> bf.simulate(main, 3)
        [20, 20, 20]
    """
    return _start(tensor, root_rank, name, blocking=False, in_place=False)


@guarded
def broadcast_nonblocking_(
    tensor: Tensors, root_rank: int, name: str | None = None
) -> Handle[Tensors]:
    """Start an in-place `broadcast_` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result. Do not read or change
    the tensor until the operation has finished.

    Args:
        tensor: A tensor or a list of tensors, with the same shapes and dtypes on all ranks.
        root_rank: The rank that sends its tensor.
        name: An optional name for the operation, as in `broadcast`.

    Returns:
        A `Handle`. Pass it to `wait` to get `tensor`, which then holds the result.

    Example:
        >>> def main():
        ...     x = torch.tensor(10 * bf.rank())
        ...     handle = bf.broadcast_nonblocking_(x, root_rank=2)
        ...     bf.wait(handle)
        ...     return x.item()
        >>> bf.simulate(main, 3)
        [20, 20, 20]
    """
    return _start(tensor, root_rank, name, blocking=False, in_place=True)


def _start(
    tensor: Any, root_rank: int, name: str | None, blocking: bool, in_place: bool
) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        context = call.context
        root = checked_rank("root_rank", root_rank, context.size)
        if isinstance(call, GpuCall):
            operand, may_lend = Operand(context.engine, tensor, in_place), blocking or in_place
            description = _describe(root, operand)
            return collectives.start_broadcast(call, description, operand, root, may_lend, in_place)
        return start_on_everyone(call, tensor, partial(_task, context, root), blocking, in_place)


def _describe(root: int, operand: Operand) -> str:
    return f"broadcast from rank {root} of {operand.layout.text}"


def _task(context: Context, root: int, attempt: Attempt) -> Task:
    members, operand, _, in_place = attempt
    rank, nbytes = context.rank, operand.layout.nbytes
    if root not in members.ranks:
        return Task(_describe(root, operand), [Exchange()], partial(_root_is_lost, root))
    work = operand.staged() if rank == root else context.engine.pool.take(nbytes)

    # The root hears from nobody in a tree, so the ranks compare their calls first.
    exchanges = barrier_exchanges(rank, members.ranks)
    # Then to one rank of each machine, and from those to the rest of theirs.
    heads = [root if root in ranks else ranks[0] for ranks in members.machines]
    head, widest = heads[members.machines.index(members.near)], max(map(len, members.machines))
    for ranks, source, most in ((heads, root, len(heads)), (members.near, head, widest)):
        steps: list[Exchange] = []
        if rank in ranks:
            blocks = Blocks(work, even_cuts(0, nbytes, len(ranks)), ranks, rank)
            steps = blocks.exchanges(tree_broadcast(blocks.member, len(ranks), ranks.index(source)))
        exchanges += steps + [Exchange() for _ in powers_below(most, 2)[len(steps) :]]

    def finish() -> Any:
        return operand.given if rank == root and in_place else operand.deliver(work, in_place)

    return Task(_describe(root, operand), exchanges, finish)


def _root_is_lost(root: int) -> NoReturn:
    text = f"broadcast: its root, rank {root}, is lost. Take one of bf.live_ranks()."
    raise PeerLostError(text, [root])
