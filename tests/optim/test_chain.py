"""Several optimizers that share one exchange."""

import copy
import warnings

import pytest
import torch
from madgrad import MADGRAD
from schedulefree import AdamWScheduleFree
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import SGD, Adagrad, AdamW
from torch.optim.lr_scheduler import ExponentialLR

import bluefog_lite as bf
from tests.optim.test_copies import InAnAttribute
from tests.support.data import close, same
from tests.support.dense import nesterov
from tests.support.training import ALLREDUCE, batch, exchanges, flat, network, train

TEXTBOOK = {"gain": False, "drift_correction": False}


def members(model, first=AdamW, second=AdamW):
    return [first(model[0].parameters(), lr=0.02), second(model[2].parameters(), lr=0.01)]


def single(model):
    """Return the optimizer that the default `members` amount to."""
    groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]
    return AdamW(groups, lr=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "1bit"},
        {"algorithm": ALLREDUCE},
        {"algorithm": "gradient_tracking"},
        {"outer_optimizer": nesterov, "local_steps": 2, "delay": 1, "fragments": 2},
    ],
)
def test_a_chain_trains_saves_and_resizes_as_one_optimizer_with_its_groups(options, tmp_path):
    def run(make, is_resized):
        model, before = network(bf.rank()), exchanges()
        optimizer = bf.DistributedOptimizer(make(model), model, **options)
        if is_resized:
            with warnings.catch_warnings(action="ignore"):
                bf.load_checkpoint(tmp_path / make.__name__, model, optimizer)
        scheduler = ExponentialLR(optimizer, 0.9)
        for step in range(4):
            if step == 2 and not is_resized:
                optimizer.add_param_group({"params": [torch.ones(2, requires_grad=True)]})
            train(model, optimizer, [step], bf.rank())
            scheduler.step()
            if step == 1 and not is_resized:
                bf.save_checkpoint(tmp_path / make.__name__, model, optimizer)
        return flat(model), exchanges() - before

    def main(is_resized):
        (values, calls), (expected, calls_of_one) = (run(x, is_resized) for x in (members, single))
        same(values, expected)
        assert calls == calls_of_one

    bf.simulate(lambda: main(False), 2)
    bf.simulate(lambda: main(True), 3)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_and_adamw_with_their_own_schedulers_and_a_closure_equal_plain_torch():
    def parts():
        model = network()
        muon = torch.optim.Muon([model[0].weight], 0.02)
        adamw = AdamW([model[0].bias, *model[2].parameters()], 0.01)
        return model, [muon, adamw], [ExponentialLR(muon, 0.5), ExponentialLR(adamw, 0.9)]

    plain, optimizers, schedulers = parts()
    for step in range(3):
        plain.zero_grad()
        plain(batch(step)).square().mean().backward()
        for each in optimizers + schedulers:
            each.step()

    def main():
        model, optimizers, schedulers = parts()
        optimizer, losses = bf.DistributedOptimizer(optimizers, model, **TEXTBOOK), []

        def closure():
            optimizer.zero_grad()
            losses.append(model(batch(len(losses))).square().mean())
            losses[-1].backward()
            return losses[-1]

        for _ in range(3):
            assert optimizer.step(closure) is losses[-1]
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            for each in schedulers:
                each.step()
        close(flat(model), flat(plain))
        assert optimizer.state[model[0].weight] is optimizers[0].state[model[0].weight]

    bf.simulate(main, 2)


@pytest.mark.parametrize("kinds", [(MADGRAD, InAnAttribute), (SGD, AdamWScheduleFree)])
def test_members_with_copies_train_and_resume_as_under_wrappers_of_their_own(kinds, tmp_path):
    def wrap(inner, model):
        optimizer = bf.DistributedOptimizer(inner, model, **TEXTBOOK)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    def main():
        expected = network()
        wrappers = [wrap(each, expected) for each in members(expected, *kinds)]
        train(expected, bf.Chain(wrappers), range(18), bf.rank())
        model = network()
        train(model, optimizer := wrap(members(model, *kinds), model), range(3), bf.rank())
        bf.save_checkpoint(tmp_path, model, optimizer)
        optimizer = wrap(members(model, *kinds), model) if kinds[0] is SGD else optimizer
        bf.load_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, range(3, 18), bf.rank())
        assert hasattr(optimizer, "eval") == (AdamWScheduleFree in kinds)
        for each in (optimizer, *wrappers):
            getattr(each, "eval", lambda: None)()
        close(flat(model), flat(expected))

    bf.simulate(main, 2)


@pytest.mark.parametrize("fused", [(True, True), (True, False)])
def test_a_scaler_unscales_for_all_members_and_skips_them_together(fused):
    def run(make):
        model, scaler = network().float(), torch.amp.GradScaler("cpu", 1024.0)
        optimizer = make(model)
        for step, factor in enumerate([1, torch.inf, 1]):
            optimizer.zero_grad()
            loss = model(batch(step).float()).square().mean() + factor * model[2].bias.sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return flat(model).float()

    def pair(model):
        return [SGD(model[2 * i].parameters(), 0.1, fused=x) for i, x in enumerate(fused)]

    expected = run(lambda model: SGD(model.parameters(), 0.1))
    close(run(lambda model: bf.Chain(pair(model))), expected)
    close(bf.simulate(lambda: run(lambda x: bf.DistributedOptimizer(pair(x), x)), 2)[0], expected)


def test_a_newcomer_and_a_healing_rank_get_the_state_of_each_member():
    def main():
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(members(model), model, algorithm=ALLREDUCE)
        for step in range(optimizer.steps_taken, 20):
            train(model, optimizer, [step], bf.rank())
            if step == 15 and bf.rank() == 1:
                model[0].weight.data.fill_(torch.nan)
        moments = [x["exp_avg"] for each in optimizer.optimizers for x in each.state.values()]
        return bf.joined_late(), [flat(model), *moments]

    faults = [bf.Fault("join", rank=2, after_messages=30)]
    (_, first), (_, healed), (is_late, newcomer) = bf.simulate(main, 3, faults=faults)
    assert is_late and len(first) == 5
    torch.testing.assert_close([healed, newcomer], [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("is_flat", [False, True])
def test_torchs_checkpoints_create_the_state_that_only_some_members_lack(is_flat):
    def main():
        options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
        model = network()
        optimizer = bf.DistributedOptimizer(members(model, Adagrad), model)
        train(model, optimizer, range(2), bf.rank())
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options))
        other = copy.deepcopy(model)
        other.zero_grad()
        resumed = bf.DistributedOptimizer(members(other, Adagrad), other, broadcast=False)
        assert len(str(get_optimizer_state_dict(other, resumed)).split("exp_avg_sq")) == 3
        set_optimizer_state_dict(other, resumed, saved, options=options)
        assert resumed.steps_taken == 2
        for own, expected in zip(resumed.optimizers, optimizer.optimizers, strict=True):
            torch.testing.assert_close(own.state_dict()["state"], expected.state_dict()["state"])

    bf.simulate(main, 2)


def test_a_group_that_is_added_to_the_first_member_gossips():
    def main():
        model, extra = network(), torch.full([3], 1.0 + bf.rank(), dtype=torch.float64)
        optimizer = bf.DistributedOptimizer(
            members(model), model, topology="full", outer_optimizer=nesterov, local_steps=2
        )
        train(model, optimizer, range(3), bf.rank())
        optimizer.optimizers[0].add_param_group({"params": [extra.requires_grad_()]})
        train(model, optimizer, range(3), loss=lambda: model(extra * bf.rank()).sum())
        return torch.cat([flat(model), extra.detach()])

    first, second = bf.simulate(main, 2)
    close(first, second)
    assert (first[-3:] != 1).all()


def test_bad_lists_are_refused():
    def main():
        model = network()
        first, second = members(model)
        wrapped = bf.DistributedOptimizer(members(network()), model)
        for optimizers, options, error, text in [
            ([], {}, ValueError, "empty"),
            ([first, model], {}, TypeError, "not Sequential"),
            ([first, first], {}, ValueError, "in optimizer 0 and in optimizer 1"),
            ([first, SGD(model.parameters())], {}, ValueError, "updated twice"),
            ([first, wrapped], {}, ValueError, "distributed already"),
            ([first, torch.optim.LBFGS(model[2].parameters())], {}, ValueError, "of its own"),
            (members(model, SGD), {"algorithm": "decentlam"}, ValueError, "needs torch.optim.SGD"),
        ]:
            with pytest.raises(error, match=text):
                bf.DistributedOptimizer(optimizers, model, **options)
        bf.DistributedOptimizer(members(model, SGD, SGD), model, algorithm="decentlam")
        optimizer = bf.DistributedOptimizer([first, second], model)
        with pytest.raises(ValueError, match="updated twice"):
            optimizer.add_param_group({"params": [model[0].bias]})
        with pytest.raises(ValueError, match=r"groups of \[4\] parameters"):
            optimizer.load_state_dict(AdamW(model.parameters()).state_dict())
        train(model, optimizer, [0])
        first.add_param_group({"params": [model[2].bias]})
        with pytest.raises(ValueError, match="updated twice"):
            train(model, optimizer, [1])

    bf.simulate(main, 1)
