"""The operations that concatenate tensors, and those that find a rank's neighbors by gathering."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bluefog_lite.api.calls import begin
from bluefog_lite.backends import host
from bluefog_lite.backends.host.one_step import repeat
from bluefog_lite.backends.operand import Operand, Tensors
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.weights import checked_ranks
from bluefog_lite.runtime.state import resolve

Inferred = list[int] | tuple[list[int], NDArray[np.float64]]


@guarded
def allgather(tensor: Tensors, name: str | None = None, *, group: Group | None = None) -> Tensors:
    """Concatenate the tensors of all ranks along dimension 0, in rank order.

    All ranks must call this function. It blocks until this rank has its result.

    Args:
        tensor: A tensor of any dtype, or a list of tensors. The size of dimension 0 may differ
            between ranks, but the other dimensions and the dtype must match. A 0-d tensor counts as
            one row.

    Returns:
        A new tensor, which is the same on all ranks. For a list, the result is a list with one
        concatenated tensor for each entry.

    Raises:
        MismatchError: The ranks disagree on the dtype, or on a dimension other than 0.

    Example:
        >>> def main():
        ...     tensor = torch.full((bf.rank() + 1,), bf.rank())
        ...     return bf.allgather(tensor).tolist()
        >>> bf.simulate(main, 2)
        [[0, 1, 1], [0, 1, 1]]
    """
    return _allgather(tensor, name, group, blocking=True).collect()


@guarded
def allgather_nonblocking(
    tensor: Tensors, name: str | None = None, *, group: Group | None = None
) -> Handle[Tensors]:
    """Start an `allgather`, and return a `Handle` for its result.

    This nonblocking variant of `allgather` lets you overwrite the input at once.
    """
    return _allgather(tensor, name, group, blocking=False)


def _allgather(
    tensor: Tensors, name: str | None, group: Group | None, blocking: bool
) -> Handle[Tensors]:
    signature = "allgather", name
    if handle := repeat(resolve(group), signature, tensor, blocking):
        return handle
    backend, call = begin(group, tensor, name, blocking, signature=signature)
    with call:
        return backend.allgather(call, Operand(call.engine, tensor))


@guarded
def neighbor_allgather(
    tensor: Tensors,
    *,
    src_ranks: Iterable[int] | None = None,
    dst_ranks: Iterable[int] | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
    round: int | None = None,
    group: Group | None = None,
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
    return _neighbor_allgather(tensor, src_ranks, dst_ranks, name, round, group, True).collect()


@guarded
def neighbor_allgather_nonblocking(
    tensor: Tensors,
    *,
    src_ranks: Iterable[int] | None = None,
    dst_ranks: Iterable[int] | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
    round: int | None = None,
    group: Group | None = None,
) -> Handle[Tensors]:
    """Start a `neighbor_allgather`, and return a `Handle` for its result.

    This nonblocking variant of `neighbor_allgather` lets you overwrite the input at once.
    """
    return _neighbor_allgather(tensor, src_ranks, dst_ranks, name, round, group, False)


def _neighbor_allgather(
    tensor: Tensors,
    src_ranks: Any,
    dst_ranks: Any,
    name: str | None,
    round: int | None,
    group: Group | None,
    blocking: bool,
) -> Handle[Tensors]:
    topology = (group := resolve(group)).topology
    signature = "neighbor_allgather", name, topology, topology.phase_of(round), src_ranks, dst_ranks
    if handle := repeat(group, signature, tensor, blocking):
        return handle
    backend, call = begin(group, tensor, name, blocking, signature=signature)
    with call:
        if (src_ranks is None) != (dst_ranks is None):
            raise ValueError("src_ranks and dst_ranks must be given together")
        if src_ranks is None:
            mixing = call.mixing(round)
            sources, destinations = mixing.sources, list(mixing.destinations)
        else:
            ranks, size = call.group.ranks, call.group.size
            sources = [ranks[each] for each in checked_ranks("src_ranks", src_ranks, size)]
            destinations = [ranks[each] for each in checked_ranks("dst_ranks", dst_ranks, size)]
            if (call.engine.rank in sources) != (call.engine.rank in destinations):
                raise ValueError(
                    "a rank may name itself in both src_ranks and dst_ranks, or neither"
                )
        operand, addressed = Operand(call.engine, tensor), src_ranks is not None
        return backend.neighbor_allgather(call, operand, sources, destinations, addressed)


@guarded
def InferSourceFromDestinationRanks(
    dst_ranks: Iterable[int],
    construct_adjacency_matrix: bool = False,
    *,
    group: Group | None = None,
) -> Inferred:
    """Return the ranks that send to this rank, given the destinations of every rank.

    All ranks must call this function. It blocks until the lists of all ranks have been gathered.

    Args:
        dst_ranks: The ranks that this rank sends to. The list must not include this rank.
        construct_adjacency_matrix: If True, also return a weight matrix for the whole graph.

    Returns:
        The sorted list of the ranks that have this rank in their `dst_ranks`. With
        `construct_adjacency_matrix`, the result is a pair of that list and a NumPy matrix indexed
        by `[sender, receiver]`. The matrix has an entry for every edge and every self-loop, and
        each column is scaled to sum to 1.

    Raises:
        ValueError: `dst_ranks` names this rank, a rank that does not exist, or a rank twice.

    Example:
        >>> def main():
        ...     return bf.InferSourceFromDestinationRanks([(bf.rank() + 1) % bf.size()])
        >>> bf.simulate(main, 4)
        [[3], [0], [1], [2]]
    """
    return _infer("dst_ranks", dst_ranks, construct_adjacency_matrix, resolve(group))


@guarded
def InferDestinationFromSourceRanks(
    src_ranks: Iterable[int],
    construct_adjacency_matrix: bool = False,
    *,
    group: Group | None = None,
) -> Inferred:
    """Return the ranks that this rank must send to, given the sources of every rank.

    This variant of `InferSourceFromDestinationRanks` follows the edges in the other direction. Its
    matrix is still indexed by `[sender, receiver]`.

    Args:
        src_ranks: The ranks that this rank receives from. The list must not include this rank.
    """
    return _infer("src_ranks", src_ranks, construct_adjacency_matrix, resolve(group))


def _infer(argument: str, given: Iterable[int], with_matrix: bool, group: Group) -> Inferred:
    """Gather all pairs (rank, peer that it has listed), and return the ranks that list this one."""
    with Call(group) as call:
        pairs = [(group.rank, peer) for peer in checked_ranks(argument, given, group.size)]
        if (group.rank, group.rank) in pairs:
            raise ValueError(f"{argument} must not name the rank itself")
        own = torch.tensor(pairs, dtype=torch.int64, device="cpu").reshape(-1, 2)
        handle = host.allgather(call, Operand(call.engine, own), f"infer {argument}")
    listing, listed = handle.collect().numpy().T
    opposite: list[int] = listing[listed == group.rank].tolist()
    if not with_matrix:
        return opposite
    matrix = np.eye(group.size)
    senders, receivers = (listing, listed) if argument == "dst_ranks" else (listed, listing)
    matrix[senders, receivers] = 1
    return opposite, matrix / matrix.sum(axis=0)
