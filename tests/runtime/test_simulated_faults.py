"""Simulated ranks are lost at seeded moments. The engine and the recovery are the real ones."""

import random

import networkx as nx
import numpy as np
import pytest
import torch

import bluefog_lite as bf
from bluefog_lite import topology
from bluefog_lite.topology.healing import healed
from tests.support.parts import half_under_stress, under_stress

LARGE = 20_000  # So many doubles are read in place, or streamed in several pieces.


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


@pytest.mark.parametrize("seed", [*range(5), *under_stress(*range(5, 12))])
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


@pytest.mark.parametrize("seed", [*range(6), *under_stress(*range(6, 30))])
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


def quadratic(settings, steps, lr=0.25):
    """Rank r pulls towards r². Returns the end point and the survivors' optimum."""
    model = torch.nn.Linear(1, 300, bias=False).double()
    inner = torch.optim.SGD(model.parameters(), lr=lr)
    optimizer = bf.DistributedOptimizer(inner, model, **settings)
    with optimizer.join():
        for _ in range(steps):
            optimizer.zero_grad()
            (model(torch.ones(1).double()) - bf.rank() ** 2).square().sum().div(2).backward()
            optimizer.step()
    own = model.weight.detach().clone()
    with bf.averaged(model):
        return own, model.weight.detach().clone(), np.square(bf.live_ranks()).mean()


EXACT = ["exact_diffusion", "gradient_tracking", "push_diging", "gradient_allreduce"]
UNBIASED_IN_THE_MEAN = [
    *({"algorithm": name} for name in ("awc", "atc", "push_sum", "decentlam")),
    {"compression": "int8"},
    {"compression": "bf16"},
    {"compression": "1bit"},
    {"compression": "1bit", "delay": 1, "fragments": 2},
    {"hierarchical": True, "compression": "2bit"},
    {"hierarchical": True, "compression": "2bit", "delay": 1},
    {"compression": "int8", "delay": 1},
    {"hierarchical": True},
    {"hierarchical": True, "compression": "int8"},
    {"hierarchical": True, "compression": "bf16"},
    {"outer_optimizer": lambda tensors: torch.optim.SGD(tensors, lr=1), "topology": "full"},
]


@pytest.mark.parametrize(
    "settings",
    [*({"algorithm": a} for a in EXACT), *half_under_stress(UNBIASED_IN_THE_MEAN)],
)
def test_every_rule_goes_to_the_survivors_optimum(settings):
    faults = [kill(4, 45), kill(0, 100)]
    steps = 200 if settings.get("algorithm") == "decentlam" else 80  # Its momentum decays slowly.
    results = bf.simulate(lambda: quadratic(settings, steps), 5, faults=faults, ranks_per_machine=2)
    assert list(survivors(results)) == [1, 2, 3]
    for own, mean, optimum in survivors(results).values():
        assert (mean - optimum).abs().max() < 1e-3
        assert settings.get("algorithm") not in EXACT or (own - optimum).abs().max() < 1e-4


@pytest.mark.parametrize("after", [*range(0, 100, 10), *under_stress(*range(5, 100, 10))])
def test_rank_0_dies_while_the_optimizer_is_made_or_a_checkpoint_saved(tmp_path, after):
    def main():
        model = torch.nn.Linear(1, 1)
        model.register_buffer("count", torch.tensor(2**62))
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)
        start = model.weight.item()
        for turn in range(6):
            torch.nn.init.constant_(model.weight, bf.rank() + 10 * turn)
            bf.save_checkpoint(tmp_path, model, optimizer, turn=turn)
        with bf.averaged(model):
            assert (model.weight.item(), model.count.item()) == (52, 2**62)
        torch.nn.init.zeros_(model.weight)
        assert bf.load_checkpoint(tmp_path, model, optimizer) == {"turn": 5}
        assert model.weight.item() == bf.rank() + 50
        return start

    first, *others = bf.simulate(main, 4, faults=[kill(0, after)])
    assert first is None and len(set(others)) == 1
    model = torch.nn.Linear(1, 1)
    model.register_buffer("count", torch.tensor(0))
    with pytest.warns(UserWarning, match="from 3 ranks, not 4"):
        bf.simulate(lambda: bf.load_checkpoint(tmp_path, model), 4)
    assert model.weight.item() == 52 and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("after", range(12))
def test_a_death_during_shutdown_harms_nobody(after):
    def main():
        return bf.allreduce_nonblocking(torch.ones(1)) and bf.rank()

    results = bf.simulate(main, 5, faults=[kill(0, after)])
    assert results[1:] == [1, 2, 3, 4]


def test_a_cut_leaves_the_larger_side_and_a_short_freeze_costs_nobody():
    def main():
        for _ in range(20):
            bf.barrier()
        return bf.live_ranks()

    cut = bf.Fault("cut", 0, 9, together_with=[3])
    left = [1, 2, 4]
    assert bf.simulate(main, 5, faults=[cut]) == [None, left, left, None, left]
    assert bf.simulate(main, 3, faults=[bf.Fault("freeze", 0, 9, seconds=25)]) == [[0, 1, 2]] * 3


def test_calls_that_name_a_lost_rank():
    def main():
        bf.set_topology("ring")
        while len(bf.live_ranks()) == 4:
            bf.barrier()
        rank, x = bf.rank(), torch.tensor([10.0 ** bf.rank()])
        ring = [(rank - 1) % 4, (rank + 1) % 4]
        weights = {"self_weight": 0.5, "src_weights": dict.fromkeys(ring, 0.25)}
        with pytest.raises(ValueError, match="windows"):
            bf.win_create(x, "x")
        return [
            bf.neighbor_allreduce(x, **weights).item(),
            bf.neighbor_allreduce(x, **weights, dst_weights=ring).item(),
            bf.neighbor_allgather([x], src_ranks=ring, dst_ranks=ring)[0].tolist(),
            bf.pair_gossip(x, 3).item(),
        ]

    assert bf.simulate(main, 4, faults=[kill(3, 9)])[0] == [3.25, 3.25, [10], 1]


def test_too_few_ranks_stop_the_simulation():
    def main():
        bf.init(min_ranks=3)
        while True:
            bf.barrier()

    with pytest.raises(bf.PeerLostError, match="fewer than min_ranks=3") as caught:
        bf.simulate(main, 3, faults=[kill(1, 30)])
    assert caught.value.ranks == [1]


@pytest.mark.parametrize("name", topology.names())
def test_a_healed_topology_is_connected_and_keeps_the_mean(name):
    draw, schedule = random.Random(name), topology.build(name, 12)
    for left in (1, 2, 5, 7, 11):
        live = sorted(draw.sample(range(12), left))
        for each in (healed(schedule, live, name), healed(schedule, live)):
            matrices = [each.matrix(t)[np.ix_(live, live)] for t in range(len(each))]
            assert all(np.allclose([w.sum(0), w.sum(1)], 1) for w in matrices)
            assert topology.Schedule(matrices).is_connected()
