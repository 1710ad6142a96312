"""`on_nonfinite="repair"` and `deadline=`."""

import math

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime.state import current
from tests.support.data import close, same
from tests.support.dense import nesterov
from tests.support.everywhere import everywhere
from tests.support.internals import matcher, sleep
from tests.support.training import batch, flat, network, sgd, train

PLAIN = [
    {},
    {"algorithm": "atc", "compression": "bf16"},
    {"compression": "1bit"},
    {"compression": "4bit", "delay": 1, "fragments": 2},
    {"outer_optimizer": nesterov, "local_steps": 2, "topology": "full"},
]
OTHERS = [
    {"hierarchical": True},
    {"algorithm": "gradient_allreduce"},
    {"algorithm": "gradient_tracking"},
    {"algorithm": "async_push_sum"},
]


def name_of(options):
    return " ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in options.items())


@pytest.mark.parametrize("options", PLAIN + OTHERS, ids=name_of)
@pytest.mark.parametrize("place", ["gradient", "parameter", "state", "buffer"])
def test_nan_on_one_rank_reaches_no_other(options, place):
    def main():
        model = network()
        model.register_buffer("statistic", torch.zeros(2))
        model.register_buffer("mask", torch.tensor(-math.inf))
        optimizer = bf.DistributedOptimizer(sgd(model), model, on_nonfinite="repair", **options)
        for step in range(10):
            is_bad = (bf.rank(), step) == (1, 4)
            if is_bad and place in ("parameter", "buffer"):
                (model[0].weight.data if place == "parameter" else model.statistic).fill_(math.nan)
            if is_bad and place == "state":
                optimizer.state[model[2].bias]["momentum_buffer"].fill_(math.inf)
            optimizer.zero_grad()
            loss = model(batch(step, bf.rank())).square().mean()
            (loss * (math.nan if is_bad and place == "gradient" else 1)).backward()
            optimizer.step()
            assert bf.rank() == 1 or flat(model).isfinite().all()
        assert flat(model).isfinite().all() and model.statistic.isfinite().all()
        return flat(model)

    results = bf.simulate(main, 4, ranks_per_machine=2)
    if options.get("algorithm") == "gradient_allreduce":
        same(results[0], results[1])


def test_a_skipped_update_is_a_step_without_a_gradient_and_a_repair_copies_a_neighbor():
    def main(on_nonfinite, factor):
        model = network(bf.rank())
        options = {"on_nonfinite": on_nonfinite, "broadcast": False, "local_steps": 3}
        optimizer = bf.DistributedOptimizer(sgd(model), model, **options)
        if bf.rank() or factor:
            (model(batch(0)).sum() * (1 if bf.rank() else factor)).backward()
        optimizer.step()
        train(model, optimizer, range(2))
        return model, optimizer

    skipped = bf.simulate(lambda: flat(main("repair", math.inf)[0]), 3)
    same(skipped[1], bf.simulate(lambda: flat(main("warn", 0)[0]), 3)[1])

    def repaired():
        model, optimizer = main("repair", 1)
        model[0].bias.data *= 1 if bf.rank() else math.nan
        optimizer.zero_grad()
        optimizer.step()
        bf.barrier()
        return torch.cat([flat(model), optimizer.state[model[0].bias]["momentum_buffer"]])

    same(*bf.simulate(repaired, 3)[:2])


def test_it_is_an_error_if_no_rank_is_finite():
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, on_nonfinite="repair")
        model[0].bias.data.fill_(math.nan)
        bf.barrier()
        optimizer.step()

    with pytest.raises(bf.BluefogError, match="no rank has finite values"):
        bf.simulate(main, 2)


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
@pytest.mark.parametrize("faults", [None, []])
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

    close(
        bf.simulate(lambda: main(deadline=9, on_nonfinite="repair"), 3)[0], bf.simulate(main, 3)[0]
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"deadline": 0}, "positive number"),
        ({"deadline": "1"}, "positive number"),
        ({"deadline": 1, "hierarchical": True}, "no hierarchical"),
        ({"deadline": 1, "algorithm": "exact_diffusion"}, "takes no deadline"),
        ({"deadline": 1, "compression": "sign"}, "takes no deadline"),
        ({"deadline": 1, "topology": "directed_ring"}, "a deadline needs a symmetric W"),
        ({"on_nonfinite": "fix"}, "warn.* or .*repair"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        bf.simulate(lambda: bf.DistributedOptimizer(sgd(m := network()), m, **options), 3)


@everywhere
def test_a_repair_and_a_missed_deadline_on_every_transport():
    model = torch.nn.ParameterList([torch.ones(20_000).double()])
    options = {"on_nonfinite": "repair", "deadline": 0.05, "topology": "ring"}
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
