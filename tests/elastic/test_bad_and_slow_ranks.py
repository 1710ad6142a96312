"""`deadline=`."""

import math

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime.state import current
from tests.support.data import close
from tests.support.dense import nesterov
from tests.support.everywhere import everywhere
from tests.support.internals import matcher, sleep
from tests.support.parts import under_stress
from tests.support.training import flat, network, sgd, train

PLAIN = [
    {},
    {"algorithm": "atc", "compression": "bf16"},
    {"compression": "1bit"},
    {"compression": "4bit", "delay": 1, "fragments": 2},
    {"outer_optimizer": nesterov, "local_steps": 2, "topology": "full"},
]


def name_of(options):
    return " ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in options.items())


@pytest.mark.parametrize("options", PLAIN[::2], ids=name_of)
def test_a_rank_that_pauses_once_catches_up_and_its_data_count(options):
    def main():
        model = torch.nn.ParameterList([torch.zeros(1).double() for _ in range(2)])
        inner = torch.optim.SGD(model, lr=0.05)
        optimizer = bf.DistributedOptimizer(inner, model, deadline=0.5, **options)
        for step in range(140):
            sleep(1 if (bf.rank(), step) == (3, 5) else 0.03)
            for each in model:
                each.grad = each.detach() - 10 * bf.rank()
            optimizer.step()
        with bf.averaged(model):
            return model[0].item()

    assert bf.simulate(main, 4) == pytest.approx([15] * 4, abs=0.05)


@pytest.mark.parametrize("options", PLAIN[:4], ids=name_of)
@pytest.mark.parametrize("shares_memory", ["0", "1"])
def test_a_round_without_a_late_rank_keeps_the_mean(options, shares_memory, monkeypatch):
    def main():
        model = torch.nn.ParameterList([torch.zeros(20_000).double() for _ in range(2)])
        optimizer = bf.DistributedOptimizer(sgd(model, 0), model, deadline=0.1, **options)
        for each in model:
            each.data.fill_(bf.rank())
        start, clock = current().engine.clock(), current().engine.clock
        for step in range(30):
            if (bf.rank(), step) == (1, 2):
                sleep(5)
            optimizer.step()
            if step == 4:
                seconds = clock() - start
                bf.barrier()
        assert bf.consensus_distance(model) < 30
        with bf.averaged(model):
            assert (flat(model) - 1.5).abs().max() < 1e-9
        return seconds

    monkeypatch.setenv("BLUEFOG_SHARED_MEMORY", shares_memory)
    assert [seconds < 1 for seconds in bf.simulate(main, 4)] == [True, False, True, True]


@pytest.mark.parametrize("options", PLAIN, ids=name_of)
@pytest.mark.parametrize("faults", [[], *under_stress(None)])
def test_a_rank_that_is_always_slow_sets_no_pace_and_stays_near(options, faults):
    def main():
        model, clock = network(), current().engine.clock
        optimizer = bf.DistributedOptimizer(sgd(model), model, deadline=0.05, **options)
        for step in range(60):
            sleep(0.5 if bf.rank() == 2 else 0.05)
            train(model, optimizer, [step], bf.rank())
        seconds = clock()
        bf.barrier()
        assert "optimizer" not in str(matcher().unexpected)
        return seconds, flat(model)

    seconds, values = zip(*bf.simulate(main, 4, faults=faults), strict=True)
    assert max(seconds[:2]) < 5 and seconds[2] > 30
    assert (values[2] - values[0]).norm() < 0.3 * (values[0] - flat(network())).norm()


def test_a_deadline_that_never_passes_changes_nothing():
    def main(**options):
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, compression="1bit", **options)
        train(model, optimizer, range(6), bf.rank())
        return flat(model)

    close(bf.simulate(lambda: main(deadline=9), 3)[0], bf.simulate(main, 3)[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"deadline": 0}, "positive number"),
        ({"deadline": "1"}, "positive number"),
        ({"deadline": 1, "hierarchical": True}, "no hierarchical"),
        ({"deadline": 1, "algorithm": "exact_diffusion"}, "takes no deadline"),
        ({"deadline": 1, "compression": "sign"}, "takes no deadline"),
        ({"deadline": 1, "topology": "directed_ring"}, "a deadline needs a symmetric W"),
        ({"deadline": 1, "topology": "directed_ring"}, "own.(?!.*push)"),  # It refuses those.
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        bf.simulate(lambda: bf.DistributedOptimizer(sgd(m := network()), m, **options), 3)


@everywhere
def test_a_repair_and_a_missed_deadline_on_every_transport():
    model = torch.nn.ParameterList([torch.ones(20_000).double()])
    options = {"deadline": 0.05, "topology": "ring"}
    optimizer = bf.DistributedOptimizer(sgd(model, 0), model, **options)
    model[0].data.fill_(math.nan if bf.rank() == 1 else 1)
    optimizer.step()
    bf.barrier()
    close(flat(model), torch.ones(20_000).double())
    model[0].data.fill_(bf.rank())
    # Rank 1 begins its round only once the others have finished theirs.
    for turn in (False, True):
        if (bf.rank() == 1) == turn:
            optimizer.step()
        bf.barrier()
    assert flat(model).isfinite().all() and (bf.rank() != 1 or abs(flat(model)[0] - 1) < 1e-9)
