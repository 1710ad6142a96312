"""From each rank's list of peers on one side, every rank's list on the other."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from bluefog_lite.engine.reentry import guarded
from bluefog_lite.ops.host_gather import start_allgather
from bluefog_lite.ops.peers import checked_ranks
from bluefog_lite.runtime.context import Call

Inferred = list[int] | tuple[list[int], NDArray[np.float64]]


@guarded
def InferSourceFromDestinationRanks(
    dst_ranks: Iterable[int], construct_adjacency_matrix: bool = False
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
    return _infer("dst_ranks", dst_ranks, construct_adjacency_matrix)


@guarded
def InferDestinationFromSourceRanks(
    src_ranks: Iterable[int], construct_adjacency_matrix: bool = False
) -> Inferred:
    """Return the ranks that this rank must send to, given the sources of every rank.

    All ranks must call this function. It blocks until the lists of all ranks have been gathered.

    Args:
        src_ranks: The ranks that this rank receives from. The list must not include this rank.
        construct_adjacency_matrix: If True, also return a weight matrix for the whole graph.

    Returns:
        The sorted list of the ranks that have this rank in their `src_ranks`. With
        `construct_adjacency_matrix`, the result is a pair of that list and a NumPy matrix indexed
        by `[sender, receiver]`. The matrix has an entry for every edge and every self-loop, and
        each column is scaled to sum to 1.

    Raises:
        ValueError: `src_ranks` names this rank, a rank that does not exist, or a rank twice.

    Example:
        >>> def main():
        ...     return bf.InferDestinationFromSourceRanks([] if bf.rank() == 0 else [0])
        >>> bf.simulate(main, 4)
        [[1, 2, 3], [], [], []]
    """
    return _infer("src_ranks", src_ranks, construct_adjacency_matrix)


def _infer(argument: str, given: Iterable[int], with_matrix: bool) -> Inferred:
    with Call() as call:
        rank, size = call.context.rank, call.context.size
        pairs = [(rank, peer) for peer in checked_ranks(argument, given, size)]
        if (rank, rank) in pairs:
            raise ValueError(f"{argument} must not name the rank itself")
        mine = torch.tensor(pairs, dtype=torch.int64, device="cpu").reshape(-1, 2)
        naming, named = start_allgather(call, f"infer {argument}", mine, True).wait().numpy().T
    opposite: list[int] = naming[named == rank].tolist()
    if not with_matrix:
        return opposite
    matrix = np.eye(size)
    matrix[(naming, named) if argument == "dst_ranks" else (named, naming)] = 1
    return opposite, matrix / matrix.sum(axis=0)
