"""One rank's tensor on all ranks."""

from typing import Any

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.algorithms.tree import tree_broadcast
from bluefog_lite.ops.blocks import Blocks, even_cuts
from bluefog_lite.ops.gpu import collectives
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.peers import checked_rank
from bluefog_lite.runtime.barrier import barrier_exchanges
from bluefog_lite.topology.families import powers_below


def broadcast(tensor: Tensors, root_rank: int, name: str | None = None) -> Tensors:
    """The root's tensor. The other ranks give one of the same shape and type, which may be any."""
    handle: Handle[Tensors] = _start(tensor, root_rank, name, blocking=True, in_place=False)
    return handle.wait()


def broadcast_(tensor: Tensors, root_rank: int, name: str | None = None) -> Tensors:
    """`broadcast` in place. If it raises, the tensor is as it was."""
    handle: Handle[Tensors] = _start(tensor, root_rank, name, blocking=True, in_place=True)
    return handle.wait()


def broadcast_nonblocking(
    tensor: Tensors, root_rank: int, name: str | None = None
) -> Handle[Tensors]:
    """Starts `broadcast`. The tensor may be overwritten at once."""
    return _start(tensor, root_rank, name, blocking=False, in_place=False)


def broadcast_nonblocking_(
    tensor: Tensors, root_rank: int, name: str | None = None
) -> Handle[Tensors]:
    """Starts `broadcast_`. Leave the tensor alone until the handle is done."""
    return _start(tensor, root_rank, name, blocking=False, in_place=True)


def _start(
    tensor: Any, root_rank: int, name: str | None, blocking: bool, in_place: bool
) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        context, engine = call.context, call.context.engine
        root = checked_rank("root_rank", root_rank, context.size)
        operand = Operand(engine, tensor, in_place)
        description = f"broadcast from rank {root} of {operand.layout.text}"
        if isinstance(call, GpuCall):
            may_lend = blocking or in_place
            return collectives.start_broadcast(call, description, operand, root, may_lend, in_place)
        nbytes, is_root = operand.layout.nbytes, context.rank == root
        work = operand.staged() if is_root else engine.pool.take(nbytes)

        # The root hears from nobody in a tree, so the ranks compare their calls first.
        exchanges = barrier_exchanges(context)
        # Then to one rank of each machine, and from those to the rest of theirs.
        heads = [root if root in ranks else ranks[0] for ranks in context.machines.members]
        near = context.machines.ranks_beside(context.rank)
        head = heads[context.machines.of_rank[context.rank]]
        for ranks, source in ((heads, root), (near, head)):
            if context.rank in ranks:
                blocks = Blocks(work, even_cuts(0, nbytes, len(ranks)), ranks, context.rank)
                steps = tree_broadcast(blocks.member, len(ranks), ranks.index(source))
                exchanges += blocks.exchanges(steps)
            else:
                exchanges += [Exchange() for _ in powers_below(len(ranks), 2)]

        def finish() -> Any:
            return tensor if is_root and in_place else operand.deliver(work, in_place)

        return call.start(Task(description, exchanges, finish), blocking)
