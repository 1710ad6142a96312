"""Ranks are lost at seeded moments, on the real engine and the real agreement."""

import random

import networkx as nx
import numpy as np
import pytest
import torch

import bluefog_lite as bf

LARGE = 20_000  # float64: lent, or in several pieces


def kill(rank, after):
    return bf.Fault("kill", rank, after)


def drawn_faults(seed, size, most):
    draw = random.Random(seed)
    first = draw.randrange(most)
    return [
        bf.Fault(draw.choice(["kill", "kill", "freeze", "cut"]), rank, first + draw.choice(gaps))
        for rank in draw.sample(range(size), draw.randint(1, 3))
        for gaps in [(0, 1, 3, 10, most // 3)]
    ]


def survivors(results):
    return {rank: result for rank, result in enumerate(results) if result is not None}


@pytest.fixture(params=["1", "0"], ids=["shared", "streamed"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("BLUEFOG_SHARED_MEMORY", request.param)


def test_a_round_has_a_peers_whole_message_or_its_weight_on_the_rank_itself(either_way):
    def main():
        bf.set_topology("ring")
        own = torch.full((LARGE,), 10.0 ** bf.rank(), dtype=torch.float64)
        results = [bf.neighbor_allreduce_(own.clone()) for _ in range(8)]
        assert all(each.min() == each.max() for each in results)
        return [round(3 * each[0].item()) for each in results]

    seen = set()
    for after in range(2, 22):
        results = bf.simulate(main, 4, faults=[kill(2, after)])
        whole, mended, rebuilt = 111, 21, 1011
        order = [[whole, mended, rebuilt].index(each) for each in results[1]]
        assert order == sorted(order) and results[2] is None
        assert [each == rebuilt for each in results[1]] == [each == rebuilt for each in results[3]]
        seen |= set(order)
    assert seen == {0, 1, 2}


@pytest.mark.parametrize("seed", range(12))
def test_survivors_agree_on_the_round_and_then_keep_the_mean(seed, either_way):
    given = ["ring", "base2", "exponential", nx.cycle_graph(7), "one_peer_ring"][seed % 5]

    def main():
        told = []
        bf.on_ranks_lost(told.extend)
        bf.set_topology(given)
        x, history = torch.full((LARGE if seed % 2 else 3,), float(bf.rank()) ** 2).double(), []
        for t in range(90):
            x = bf.neighbor_allreduce(x, round=t)
            history.append((bf.live_ranks(), x[0].item()))
        assert sorted(told + bf.live_ranks()) == list(range(7)) and bf.size() == 7
        assert set(bf.in_neighbor_ranks()) <= set(bf.live_ranks())
        return history

    results = survivors(bf.simulate(main, 7, faults=drawn_faults(seed, 7, 12)))
    members, *others = ([live for live, _ in history] for history in results.values())
    assert all(each == members for each in others) and members[-1] == list(results) != [*range(7)]
    values = np.array([[x for _, x in history] for history in results.values()])
    means = values.mean(axis=0)[max(members.index(members[-1]) - 1, 0) :]
    assert np.ptp(means) < 1e-9 and np.ptp(values[:, -1]) < 1e-2


@pytest.mark.parametrize("seed", range(30))
def test_global_operations_cover_the_same_ranks_on_all_survivors(seed, either_way):
    length = LARGE if seed % 3 == 0 else 12

    def main():
        rank, views = bf.rank(), []

        def own():
            return torch.full((length,), 2.0**rank, dtype=torch.float64)

        def check(result):
            views.append(bf.live_ranks())
            assert result.eq(sum(2.0**r for r in views[-1])).all()

        for algorithm in ("auto", "ring", "halving_doubling", "native"):
            check(bf.allreduce_(own(), False, algorithm=algorithm))
            check(bf.reduce_scatter(own(), False))
            assert bf.allgather(torch.tensor(rank)).tolist() == bf.live_ranks()
            terms = int(bf.allreduce(own(), False, True).unique())
            assert terms >> rank & 1 and terms & (0b110000 if rank < 4 else 0b1111) == 0
            bf.barrier()
            x = own()
            handles = [bf.allreduce_nonblocking(x, False, name=name) for name in "aab"]
            x.zero_()
            views.append([bf.wait(handle).unique().item() for handle in handles])
            root = bf.live_ranks()[-1]
            try:
                assert bf.broadcast(own(), root).eq(2.0**root).all()
            except bf.PeerLostError as error:
                assert error.ranks == [root] and root not in bf.live_ranks()
                views.append("no root")
            mean = bf.hierarchical_neighbor_allreduce(own())
            assert mean.min() == mean.max()
        return views

    faults = drawn_faults(seed, 6, 150)
    results = survivors(bf.simulate(main, 6, faults=faults, ranks_per_machine=4))
    first, *others = results.values()
    assert all(each == first for each in others) and len(results) < 6
