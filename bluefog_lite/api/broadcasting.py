"""The broadcast of a tensor from one rank to all, and the barrier."""

from bluefog_lite.api.calls import before_making_equal, begin
from bluefog_lite.backends.host import direct
from bluefog_lite.backends.host.one_step import repeat
from bluefog_lite.backends.operand import Operand, Tensors
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.weights import checked_rank
from bluefog_lite.runtime.state import resolve


@guarded
def broadcast(
    tensor: Tensors, root_rank: int, name: str | None = None, *, group: Group | None = None
) -> Tensors:
    """Return a copy of the root rank's tensor on every rank.

    All ranks must call this function. It blocks until this rank has its result.

    Args:
        tensor: A tensor of any dtype, or a list of tensors. The other ranks pass the same shapes
            and dtypes as the root, and their values are ignored.
        root_rank: The rank that sends its tensor. All ranks must name the same root.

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
    return _broadcast(tensor, root_rank, name, group, blocking=True, in_place=False).collect()


@guarded
def broadcast_(
    tensor: Tensors, root_rank: int, name: str | None = None, *, group: Group | None = None
) -> Tensors:
    """Overwrite a tensor with the root rank's tensor, and return it.

    If this in-place variant of `broadcast` raises an error, the tensor is unchanged.
    """
    return _broadcast(tensor, root_rank, name, group, blocking=True, in_place=True).collect()


@guarded
def broadcast_nonblocking(
    tensor: Tensors, root_rank: int, name: str | None = None, *, group: Group | None = None
) -> Handle[Tensors]:
    """Start a `broadcast`, and return a `Handle` for its result.

    This nonblocking variant of `broadcast` lets you overwrite the input at once.
    """
    return _broadcast(tensor, root_rank, name, group, blocking=False, in_place=False)


@guarded
def broadcast_nonblocking_(
    tensor: Tensors, root_rank: int, name: str | None = None, *, group: Group | None = None
) -> Handle[Tensors]:
    """Start a `broadcast_`, and return a `Handle` whose result is `tensor`.

    Do not use the tensor until this nonblocking, in-place variant of `broadcast` has finished.
    """
    return _broadcast(tensor, root_rank, name, group, blocking=False, in_place=True)


def _broadcast(
    tensor: Tensors,
    root_rank: int,
    name: str | None,
    group: Group | None,
    blocking: bool,
    in_place: bool,
) -> Handle[Tensors]:
    if in_place:
        before_making_equal(group, tensor)
    signature = "broadcast", name, root_rank, in_place
    if handle := repeat(resolve(group), signature, tensor, blocking):
        return handle
    backend, call = begin(group, tensor, name, blocking, signature=signature)
    with call:
        root = call.group.ranks[checked_rank("root_rank", root_rank, call.group.size)]
        return backend.broadcast(call, Operand(call.engine, tensor, in_place), root)


@guarded
def barrier(group: Group | None = None) -> None:
    """Block until all ranks have called this function.

    With ``on_failure="continue"``, the barrier does not wait for ranks that have been lost.

    Raises:
        MismatchError: Another rank called a different operation at this point.
        PeerLostError: A rank that the barrier needs has left the job or died.
        StallError: A rank did not arrive before the timeout.

    Example:
        >>> arrived = []  # Simulated ranks share global variables.
        >>> def main():
        ...     arrived.append(bf.rank())
        ...     bf.barrier()
        ...     return len(arrived)
        >>> bf.simulate(main, 4)
        [4, 4, 4, 4]
    """
    with Call(resolve(group)) as call:
        direct.barrier(call)
