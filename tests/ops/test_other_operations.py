import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support.data import LARGE, LENGTHS, SMALL, close, mine, of_rank, same
from tests.support.everywhere import everywhere


@everywhere
def test_neighbor_allgather_joins_unequal_lengths_in_order():
    rank = bf.rank()
    for dtype in (torch.float32, torch.bool, torch.int16, torch.complex128):
        for width in (SMALL, LARGE // dtype.itemsize):  # A row has the same bytes in every type.
            rows = [of_rank(r, r, width, dtype=dtype) for r in range(4)]
            expected = torch.cat([rows[r] for r in bf.in_neighbor_ranks()])
            same(bf.neighbor_allgather(rows[rank]), expected)
            peers = [(rank + 3) % 4, rank, (rank + 1) % 4]
            handle = bf.neighbor_allgather_nonblocking(rows[rank], src_ranks=peers, dst_ranks=peers)
            same(bf.wait(handle), torch.cat([rows[r] for r in peers]))


@everywhere
def test_neighbor_allgather_of_scalars_lists_and_nothing():
    sources = bf.in_neighbor_ranks()
    assert bf.neighbor_allgather(torch.tensor(bf.rank())).tolist() == sources
    assert bf.neighbor_allgather(torch.ones(bf.rank(), 0)).shape == (sum(sources), 0)
    assert bf.neighbor_allgather(torch.ones(2, 3), src_ranks=[], dst_ranks=[]).shape == (0, 3)

    def tensors(rank):
        return [of_rank(rank, 3 - rank, 9000).T.T, of_rank(rank, rank, dtype=torch.int8)]

    for index, result in enumerate(bf.neighbor_allgather(tensors(bf.rank()))):
        same(result, torch.cat([tensors(source)[index] for source in sources]))
    with pytest.raises(ValueError, match="together"):
        bf.neighbor_allgather(torch.ones(1), src_ranks=[])


@everywhere
def test_pair_gossip_concerns_only_the_pair():
    rank = bf.rank()
    for length in LENGTHS:
        for _ in range(3 if rank < 2 else 1):
            close(
                bf.pair_gossip(mine(length), rank ^ 1),
                (mine(length) + of_rank(rank ^ 1, length)) / 2,
            )
        handle = bf.pair_gossip_nonblocking(mine(length), 3 - rank, 0.75, rank)
        close(bf.wait(handle), 0.75 * mine(length) + rank * of_rank(3 - rank, length))
    close(bf.pair_gossip(mine(3), rank), mine(3))
    with pytest.raises(ValueError, match="target_rank"):
        bf.pair_gossip(mine(3), 4)


def test_allreduce_within_each_machine(monkeypatch):
    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "3")
    sums = bf.simulate(lambda: bf.allreduce(torch.tensor(bf.rank()), False, True).item(), 5)
    assert sums == [3, 3, 3, 7, 7]


@pytest.mark.parametrize("size", [2, 5, 8])
def test_nobody_passes_a_barrier_before_all_have_come(size):
    arrived = []

    def main():
        if bf.rank() < 2:
            for _ in range(10):
                bf.pair_gossip(torch.ones(1), 1 - bf.rank())
        arrived.append(bf.rank())
        bf.barrier()
        return len(arrived)

    assert bf.simulate(main, size) == [size] * size


@everywhere
def test_inferring_the_other_side():
    destinations, sources = [[1, 2], [2], [], [2, 0]], [[3], [0], [0, 1, 3], []]
    links = np.array([[1, 1, 1, 0], [0, 1, 1, 0], [0, 0, 1, 0], [1, 0, 1, 1]])
    rank = bf.rank()
    assert bf.InferSourceFromDestinationRanks(destinations[rank]) == sources[rank]
    for infer, given, expected in [
        (bf.InferSourceFromDestinationRanks, destinations, sources),
        (bf.InferDestinationFromSourceRanks, sources, destinations),
    ]:
        peers, matrix = infer(given[rank], construct_adjacency_matrix=True)
        assert peers == sorted(expected[rank])
        np.testing.assert_allclose(matrix, links / [2, 2, 4, 1])
