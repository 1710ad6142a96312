import json
import random
import threading

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support import jobs


def test_many_ranks_reach_the_exact_mean():
    def main():
        bf.set_topology("base2")
        x = torch.tensor(float(bf.rank()), dtype=torch.float64)
        for t in range(len(bf.load_schedule())):
            x = bf.neighbor_allreduce(x, round=t)
        return x.item()

    assert bf.simulate(main, 200) == pytest.approx([99.5] * 200, abs=1e-10)


def test_an_exception_surfaces_with_its_rank_and_leaves_no_thread():
    def main():
        if bf.rank() == 2:
            raise KeyError("the cause")
        bf.barrier()

    threads = threading.active_count()
    with pytest.raises(KeyError, match="the cause") as caught:
        bf.simulate(main, 5)
    assert "rank 2" in caught.value.__notes__[0]
    assert threading.active_count() == threads and not bf.is_initialized()


def test_bad_arguments():
    with pytest.raises(ValueError, match="n must be at least 1"):
        bf.simulate(bf.rank, 0)
    with pytest.raises(TypeError, match="fn"):
        bf.simulate(4, bf.rank)


def draw():
    return torch.rand(1).item(), np.random.normal(), random.gauss()


def test_each_rank_has_generators_of_its_own():
    def main():
        first = draw()
        bf.barrier()
        return bf.seed(), first, draw()

    def reseeded(meet):
        torch.manual_seed(7), np.random.seed(7), random.seed(7)
        return [(draw(), meet())[0] for _ in range(3)]

    expected, state = reseeded(bool), torch.get_rng_state()
    assert bf.simulate(lambda: reseeded(bf.barrier), 3) == [expected] * 3
    runs = [bf.simulate(main, 3, seed=seed) for seed in (5, 5, 6, None, None)]
    assert runs[0] == runs[1] != runs[2] and runs[3] == runs[4] and runs[0][2][0] == 5
    assert len({number for _, *draws in runs[0] for each in draws for number in each}) == 18
    assert torch.get_rng_state().equal(state)


def test_turns_do_not_show_in_numpys_numbers():
    def main(meet):
        numbers = []
        for turn in range(6):
            meet()
            if turn >= bf.rank():  # normal numbers come in pairs, and the second is kept
                numbers += [np.random.randn(), *np.random.randint(9, size=turn // 2 * 311)]
        return numbers

    alone = bf.simulate(lambda: main(bool), 4, seed=1)
    assert bf.simulate(lambda: main(bf.barrier), 4, seed=1) == alone


TRAINING = """
def main():
    bf.init("random_matching", seed=3)
    torch.manual_seed(bf.rank())
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    optimizer = bf.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
    for _ in range(9):
        optimizer.zero_grad()
        model(torch.randn(4)).sum().backward()
        optimizer.step()
    return bf.allgather(bf.hierarchical_neighbor_allreduce(model[0].weight)).tolist()
"""


def test_a_simulation_gives_the_bits_of_real_processes():
    exec(TRAINING, names := {"bf": bf, "torch": torch})
    script = (
        f"import torch, bluefog_lite as bf\n{TRAINING}\nresult = main()\nbf.rank() or print(result)"
    )
    real = jobs.succeed([*jobs.bfrun(3), *jobs.warm_python(script)], BLUEFOG_NODES_PER_MACHINE="2")
    assert bf.simulate(names["main"], 3, ranks_per_machine=2)[0] == json.loads(real)


def test_a_deadlock_is_told_with_what_each_rank_waits_for():
    def cycle():
        bf.pair_gossip(torch.ones(1), (bf.rank() + 1) % 9)

    with pytest.raises(bf.MismatchError, match="wait for each other") as caught:
        bf.simulate(cycle, 9)
    assert caught.value.__notes__[1].count("waits in pair_gossip") == 8

    def mutex():
        bf.win_create(torch.ones(1), "x")
        if bf.rank() == 0:
            with bf.win_mutex("x", ranks=[1]):
                bf.pair_gossip(torch.ones(1), 1)
                bf.pair_gossip(torch.ones(1), 1)
        elif bf.rank() == 1:
            bf.pair_gossip(torch.ones(1), 0)
            bf.win_update_then_collect("x")

    story = r"rank 0 waits in pair_gossip.*\[1\]\nrank 1 waits for a mutex\nrank 2 has finished"
    with pytest.raises(bf.MismatchError, match=story):
        bf.simulate(mutex, 3)
