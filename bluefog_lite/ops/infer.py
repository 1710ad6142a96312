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
    """The ranks that have this one among their `dst_ranks`. All ranks call it.

    With `construct_adjacency_matrix`, also the matrix [sender, receiver] of the links and the self
    loops, with each column scaled to sum to 1.
    """
    return _infer("dst_ranks", dst_ranks, construct_adjacency_matrix)


@guarded
def InferDestinationFromSourceRanks(
    src_ranks: Iterable[int], construct_adjacency_matrix: bool = False
) -> Inferred:
    """The ranks that have this one among their `src_ranks`; otherwise as its twin."""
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
