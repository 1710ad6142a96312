import time

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support.data import LARGE, LENGTHS, close, mine, of_all, of_rank, raises_soon, same
from tests.support.everywhere import everywhere
from tests.support.internals import set_hosts

ALGORITHMS = ["auto", "halving_doubling", "ring", "native"]
SIZES = [1, 2, 3, 5, 6, 7, 8, 13]


def check_allreduce(algorithm, lengths):
    for length in lengths:
        mean = bf.allreduce(mine(length), algorithm=algorithm)
        close(mean, of_all(length).mean(0))
        same(bf.allgather(mean[None]), mean.expand(bf.size(), length))
        x = mine(length)
        assert bf.allreduce_(x, algorithm=algorithm) is x
        same(x, mean)
        x = mine(length, 2, dtype=torch.int16).T
        bf.wait(bf.allreduce_nonblocking_(x, average=False, algorithm=algorithm))
        same(x.T, of_all(length, 2, dtype=torch.int16).sum(0, dtype=torch.int16))
    types = [torch.bfloat16, torch.complex64, torch.float16, torch.float32]
    tensors = [mine(lengths[-1], dtype=dtype) for dtype in types]
    handle = bf.allreduce_nonblocking(tensors, algorithm=algorithm)
    tensors[0].zero_()
    for result, dtype in zip(bf.wait(handle), types, strict=True):
        everyones = of_all(lengths[-1], dtype=dtype)
        close(result, everyones.to(torch.promote_types(dtype, torch.float64)).mean(0).to(dtype))
    nearly_too_large = torch.full((lengths[-1],), 2.0**127, dtype=torch.bfloat16)
    same(bf.allreduce(nearly_too_large, algorithm=algorithm), nearly_too_large)


def check_the_others(lengths):
    rank, size = bf.rank(), bf.size()
    for length in lengths:
        root = length % size
        same(bf.broadcast(mine(length), root), of_rank(root, length))
        x = mine(2, length, dtype=torch.bool).T
        assert bf.wait(bf.broadcast_nonblocking_(x, size - 1)) is x
        same(x, of_rank(size - 1, 2, length, dtype=torch.bool).T)

        rows = [of_rank(r, r % 3, length, dtype=torch.int32) for r in range(size)]
        same(bf.allgather(rows[rank]), torch.cat(rows))
        joined, ranks = bf.wait(bf.allgather_nonblocking([rows[rank], torch.tensor(rank / 1)]))
        same(joined, torch.cat(rows))
        assert ranks.tolist() == list(range(size))

        close(bf.reduce_scatter(mine(length)), of_all(length).mean(0).tensor_split(size)[rank])
        specs = [((length, 3), torch.int64), ((5,), torch.float16)]
        tensors = [mine(*shape, dtype=dtype) for shape, dtype in specs]
        parts = bf.wait(bf.reduce_scatter_nonblocking(tensors, average=False))
        for part, (shape, dtype) in zip(parts, specs, strict=True):
            total = of_all(*shape, dtype=dtype).double().sum(0).to(dtype)
            close(part, total.tensor_split(size)[rank])


@everywhere
def test_allreduce_by_every_algorithm():
    for algorithm in ALGORITHMS:
        check_allreduce(algorithm, [0, 1, 40_001])
    check_allreduce("auto", [LARGE])


@everywhere
def test_broadcast_allgather_and_reduce_scatter():
    check_the_others([0, 1, 37, 100_003])


@pytest.mark.parametrize("size", SIZES)
def test_any_number_of_ranks_and_any_length(size):
    def main():
        for algorithm in ALGORITHMS[:3]:
            check_allreduce(algorithm, [0, 2, 8 * size - 1, 9001])
        check_the_others([0, 2, 9001])

    bf.simulate(main, size)


@pytest.mark.parametrize("hosts", ["aaab", "ababa", "aabbcc", "abcab"])
def test_any_spread_over_machines(hosts):
    def main():
        set_hosts(hosts)
        check_allreduce("auto", [3, 20_001])
        check_the_others([1, 9002, 9003])
        near = [rank for rank, host in enumerate(hosts) if host == hosts[bf.rank()]]
        for length in (3, 20_001):
            close(bf.allreduce(mine(length), False, True), of_all(length)[near].sum(0))

    bf.simulate(main, len(hosts))


@everywhere
def test_disagreements_reach_every_rank_and_change_nothing():
    odd = bf.rank() == 2
    x = mine(LARGE + odd)
    for text, call in [
        ("from rank 1", lambda: bf.broadcast_(x[:5], int(odd))),
        (str(LARGE + 1), lambda: bf.broadcast_(x, 0)),
        (str(LARGE + 1), lambda: bf.allreduce_(x)),
        (str(LARGE + 1), lambda: bf.allreduce_(x, algorithm="native")),
        (str(LARGE + 1), lambda: bf.reduce_scatter(x)),
        (str(LARGE + 1), lambda: bf.hierarchical_neighbor_allreduce(x)),
        (r"any, 3", lambda: bf.allgather(torch.ones(1, 2 + odd))),
        ("by ring", lambda: bf.allreduce_(x[:LARGE], algorithm="ring" if odd else "auto")),
    ]:
        with raises_soon(bf.MismatchError, text):
            call()
    same(x, mine(LARGE + odd))
    close(bf.allreduce(mine(3), algorithm="native"), of_all(3).mean(0))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: bf.allreduce(torch.tensor(1)), TypeError, "int64"),
        (lambda: bf.allreduce(torch.tensor(True), average=False), TypeError, "bool"),
        (lambda: bf.allreduce(torch.ones(1), algorithm="tree"), ValueError, "halving_doubling"),
        (lambda: bf.broadcast(torch.ones(1), 2), ValueError, "root_rank"),
        (lambda: bf.reduce_scatter(torch.tensor(1.0)), ValueError, "0-d"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        bf.simulate(call, 2)


@pytest.mark.parametrize("size", [1, 3])
def test_replicas_are_reduced_within_the_process_and_across_ranks(size):
    def replicas(rank, dtype):
        return [of_rank(rank, 3, 2, dtype=dtype, seed=seed).T for seed in range(3 - rank)]

    def main():
        for dtype, average in ((torch.float64, True), (torch.float16, True), (torch.int32, False)):
            everyones = torch.stack([x for rank in range(size) for x in replicas(rank, dtype)])
            expected = everyones.double().mean(0) if average else everyones.sum(0)
            for x in bf.allreduce_replicas_(replicas(bf.rank(), dtype), average):
                close(x, expected.to(dtype))
        with pytest.raises(ValueError, match="one shape"):
            bf.allreduce_replicas_([torch.ones(2), torch.ones(3)])

    bf.simulate(main, size)


def machine_means(hosts, length):
    members = [
        [rank for rank, at in enumerate(hosts) if at == host] for host in dict.fromkeys(hosts)
    ]
    return torch.stack([of_all(length)[ranks].mean(0) for ranks in members])


@everywhere
def test_hierarchical_average_on_equal_machines():
    real = set_hosts("aaaa")
    try:
        for hosts in ("aabb", "abab", "abcd", "aaaa"):
            set_hosts(hosts)
            matrix = torch.from_numpy(bf.topology.build("exponential", bf.machine_size()).matrix())
            for length in LENGTHS:
                expected = (matrix @ machine_means(hosts, length))[bf.machine_rank()]
                close(bf.hierarchical_neighbor_allreduce(mine(length)), expected)
    finally:
        set_hosts(real)


@pytest.mark.parametrize("hosts", ["aaab", "abcaba", "aaabbbccccd"])
@pytest.mark.parametrize("name", ["exponential", "base2", "star"])
def test_hierarchical_consensus_on_unequal_machines_is_the_mean_over_ranks(hosts, name):
    def main():
        set_hosts(hosts)
        bf.set_machine_topology(name)
        x, mean = mine(9), of_all(9).mean(0)
        for t in range(150 if (name, len(hosts)) == ("star", 11) else 65):  # It mixes slowest.
            x = bf.hierarchical_neighbor_allreduce(x, round=t)
            if t < 3:
                close(bf.allreduce(x), mean)
        np.testing.assert_allclose(x, mean, atol=1e-4)

    bf.simulate(main, len(hosts))


def test_hierarchical_weights_that_are_given_are_used_as_they_are():
    def main():
        set_hosts("abcaab")
        me = bf.machine_rank()
        for length in (5, 20_000):
            means = machine_means("abcaab", length)
            handle = bf.hierarchical_neighbor_allreduce_nonblocking(
                [mine(length)],
                self_weight=0.25,
                neighbor_machine_weights={(me - 1) % 3: 0.5},
                dst_machine_weights={(me + 1) % 3: 3},
            )
            close(bf.wait(handle)[0], 0.25 * means[me] + 1.5 * means[(me - 1) % 3])
        with pytest.raises(ValueError, match="src_machine_weights names 3"):
            bf.hierarchical_neighbor_allreduce(mine(1), self_weight=1, src_machine_weights={3: 1})

    bf.simulate(main, 6)


@everywhere
def test_small_sums_in_a_row_with_a_late_rank_and_a_mismatch():
    """On one host these take the fast path, which hands over to the engine when a rank is late."""
    pair = bf.new_group([bf.rank() // 2 * 2, bf.rank() // 2 * 2 + 1])
    for turn in range(8):
        if (bf.rank(), turn) == (1, 5):
            time.sleep(0.02)
        x, values = mine(5, seed=turn), of_all(5, seed=turn)
        handle, version = bf.allreduce_nonblocking(x, False), x._version
        close(bf.allreduce(x, group=pair), values[list(pair.ranks)].mean(0))
        assert bf.allreduce_(x) is x and x._version > version
        close(x, values.mean(0))
        close(handle.wait(), values.sum(0))
    with pytest.raises(bf.MismatchError):
        bf.allreduce_((x := mine(5))[: 5 - (bf.rank() == 1)])
    same(x, mine(5))
