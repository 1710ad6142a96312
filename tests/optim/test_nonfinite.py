"""NaN and infinity on one rank reach no other, and that rank recovers."""

import math
import warnings

import pytest
import torch
from torch import nn

import bluefog_lite as bf
from tests.support import rules
from tests.support.data import close, same
from tests.support.everywhere import on_real_ranks
from tests.support.parts import half_under_stress
from tests.support.training import batch, flat, network, sgd, train

RULES = dict(rules.RULES)
RULES["gradient_allreduce"] = {"algorithm": "gradient_allreduce"}
RULES["hierarchical"] = {"hierarchical": True}
RULES["hierarchical, 1bit"] = {"hierarchical": True, "compression": "1bit"}
RULES["global average"] = {"global_average_every": 1}
PLACES = ["batch", "one gradient", "parameter", "infinite parameter", "state", "buffer"]


class Foreign(torch.optim.SGD):
    """The wrapper must leave a closure to an optimizer that it does not know."""


def train_with_a_fault(place, wrap, steps=10):
    model = network()
    model.register_buffer("statistic", torch.zeros(2))
    model.register_buffer("mask", torch.tensor(-math.inf))
    optimizer = wrap(sgd(model, 0.02), model)
    for step in range(steps):
        fault = place if (bf.rank(), step) == (1, 4) else None
        if fault in ("parameter", "infinite parameter"):
            model[0].weight.data[1, 1] = math.nan if fault == "parameter" else math.inf
        if fault == "buffer":
            model.statistic[1] = math.nan
        if fault == "state":
            for each in optimizer.state.get(model[2].bias, {}).values():
                each.fill_(math.inf)
        optimizer.zero_grad()
        inputs = batch(step, bf.rank()) * (math.nan if fault == "batch" else 1)
        model(inputs).square().mean().backward()
        if fault == "one gradient":
            model[0].bias.grad[2] = math.inf
        optimizer.step()
        assert bf.rank() == 1 or flat(model).isfinite().all(), place
    bf.barrier()
    assert flat(model).isfinite().all() and model.statistic.isfinite().all(), place
    return flat(model)


@pytest.mark.parametrize("name", half_under_stress(RULES))
def test_by_default_one_ranks_nan_reaches_no_other_and_changes_little(name):
    def wrap(inner, model):
        return bf.DistributedOptimizer(inner, model, **RULES[name])

    def main():
        undisturbed = bf.allreduce(train_with_a_fault(None, wrap))
        for place in PLACES:
            if (name, place) == ("gradient_allreduce", "infinite parameter"):
                continue  # The parameters never travel, and tanh keeps the gradients finite.
            values = train_with_a_fault(place, wrap)
            moved = (undisturbed - flat(network())).norm()
            assert (bf.allreduce(values) - undisturbed).norm() < 0.3 * moved, place
            if name == "gradient_allreduce":
                same(values, bf.broadcast(values, 0))

    bf.simulate(main, 4, ranks_per_machine=2)


@on_real_ranks
def test_on_real_ranks_and_in_bluefogs_optimizers():
    for wrap in (bf.DistributedOptimizer, bf.DistributedAdaptThenCombineOptimizer):
        for place in ("batch", "parameter"):
            train_with_a_fault(place, wrap, steps=7)


@pytest.mark.parametrize("uses_a_closure", [False, True])
def test_a_bad_gradient_counts_as_none(uses_a_closure, caplog):
    def main(factor):
        model = network(bf.rank())
        inner = Foreign(model.parameters(), lr=0.1)
        optimizer = bf.DistributedOptimizer(inner, model, broadcast=False)

        def closure():
            (model(batch(0)).sum() * (1 if bf.rank() else factor)).backward()

        optimizer.step(closure) if uses_a_closure else (closure(), optimizer.step())
        return flat(model)

    same(bf.simulate(lambda: main(math.inf), 3), bf.simulate(lambda: main(0), 3))
    assert caplog.messages == ["rank 0 has ignored a gradient that had NaN or infinity (at step 1)"]


def test_a_repair_copies_a_neighbors_parameters_and_state_but_nothing_local():
    def main():
        model = network(bf.rank())
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
        groups[1]["gossip"] = False
        inner = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        optimizer = bf.DistributedOptimizer(inner, model, broadcast=False, local_steps=9)
        train(model, optimizer, range(2), bf.rank())
        own = flat(model[2])
        bf.barrier()
        model[0].bias.data *= 1 if bf.rank() else math.nan
        with bf.averaged(model):
            assert flat(model).isfinite().all()
        same(flat(model[2]), own)
        return torch.cat([flat(model[0]), optimizer.state[model[0].bias]["momentum_buffer"]])

    same(*bf.simulate(main, 3)[:2])


def test_a_local_groups_nan_does_not_split_replicas_that_must_stay_equal():
    def main():
        model = network()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
        groups[1]["gossip"] = False
        inner = torch.optim.SGD(groups, lr=0.1)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm="gradient_allreduce")
        model(batch(0)).sum().backward()
        model[2].bias.grad *= math.nan if bf.rank() else 1
        optimizer.step()
        assert flat(model).isfinite().all()
        return flat(model[0])

    same(*bf.simulate(main, 2))


@pytest.mark.parametrize("name", ["awc", "1bit", "gradient_allreduce"])
def test_values_that_are_meant_not_to_be_finite_stay(name):
    def main():
        model = nn.ParameterList([torch.tensor([-math.inf, -math.inf, 1.0, 2.0])])
        model.register_buffer("unset", torch.tensor(math.nan))
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model, lr=0.1), model, **RULES[name])
        for _ in range(5):
            optimizer.zero_grad()
            model[0].log_softmax(0)[2 + bf.rank()].neg().backward()
            optimizer.step()
        assert model[0][:2].isneginf().all() and model.unset.isnan()
        return model[0][2].item()

    first, second = bf.simulate(main, 2)
    assert 1 < first < 1.5 and abs(first - second) < 0.11


def test_running_statistics_may_not_be_infinite():
    def main():
        model = torch.nn.BatchNorm1d(4)
        optimizer = bf.DistributedOptimizer(sgd(model), model)
        for step in range(4):
            scale = 1e25 if (bf.rank(), step) == (1, 1) else 1
            model(scale * torch.randn(8, 4)).sum().backward()
            optimizer.step()
        assert model.running_var.isfinite().all()

    bf.simulate(main, 2)


def test_infinity_that_all_ranks_load_after_wrapping_stays():
    def main():
        model = torch.nn.Linear(3, 3)
        optimizer = bf.DistributedOptimizer(sgd(model), model)
        model.load_state_dict({"bias": torch.tensor([0, 0, -torch.inf])}, strict=False)
        for _ in range(4):
            model(torch.randn(2, 3)).log_softmax(1)[:, 0].sum().backward()
            optimizer.step()
        assert model.bias.isfinite().tolist() == [True, True, False]

    bf.simulate(main, 3)


def test_it_is_an_error_if_no_rank_is_finite():
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model)
        model[0].bias.data.fill_(math.nan)
        bf.barrier()
        optimizer.step()

    with pytest.raises(bf.BluefogError, match=r"parameter 0\.bias, and no rank has finite values"):
        bf.simulate(main, 2)


@pytest.mark.parametrize("name", ["awc", "atc", "1bit", "delay", "gradient_allreduce"])
def test_without_repairs_only_the_rank_where_nan_begins_warns_once(name):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, on_nonfinite="warn", **RULES[name])
        for step in range(8):
            if (bf.rank(), step) == (2, 3):
                model[0].weight.data[1, 1] = math.nan
            train(model, optimizer, [step], bf.rank())
        return bool(flat(model).isfinite().all())

    with warnings.catch_warnings(record=True, action="always") as warned:
        are_finite = bf.simulate(main, 4)
    (message,) = (str(each.message) for each in warned)
    assert "rank 2, in the parameter 0.weight, and was found in step 4" in message
    assert are_finite == [name != "gradient_allreduce" and rank != 2 for rank in range(4)]


def test_gradient_allreduce_names_the_rank_through_accumulation_and_skipped_batches(caplog):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm="gradient_allreduce")
        for bad_rank in (0, 2):
            optimizer.zero_grad()
            for factor in (torch.nan if bf.rank() == bad_rank else 1, 1):
                (model(batch(0)).sum() * factor).backward()
        optimizer.step()
        same(model.state_dict(), network().state_dict())

    bf.simulate(main, 3)
    assert [each[:6] for each in caplog.messages] == ["rank 2"]


def test_an_overflow_that_the_scaler_skips_is_not_reported(caplog):
    def main():
        model, scaler = network().float(), torch.amp.GradScaler("cpu")
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm="gradient_allreduce")
        scaler.scale(model(batch(0).float()).sum() * 1e38).backward()
        scaler.step(optimizer)
        close(flat(model), flat(network().float()))

    with warnings.catch_warnings(action="error"):
        bf.simulate(main, 2)
    assert not caplog.messages


def test_an_unknown_reaction_is_refused():
    with pytest.raises(ValueError, match=r"warn.* or .*repair"):
        bf.simulate(lambda: bf.DistributedOptimizer(sgd(m := network()), m, on_nonfinite="fix"), 1)
