"""The gain and the drift correction, against formulas, plain torch and known optima."""

import copy
import logging
import math
from functools import partial

import madgrad
import pytest
import schedulefree
import torch
from torch import nn

import bluefog_lite as bf
from bluefog_lite.optim.corrections.gain import longer_steps, ranks_reached
from bluefog_lite.optim.corrections.optimizers import TraitsOf
from tests.support.data import close, of_all, same
from tests.support.training import TEXTBOOK, equals_plain_torch, flat, network, train


def adamw(model, lr=0.05):
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=0)


def heavy_ball(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8)


def follow_noise(optimizer, x, steps, noise):
    """Step with a gradient of 1 plus noise of this rank's own."""
    generator = torch.Generator().manual_seed(bf.rank())
    for _ in range(steps):
        x.grad = 1 + noise * torch.randn(x.shape, generator=generator)
        optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "atc", "topology": "exponential"},
        {"compression": "1bit", "hierarchical": True},
        {"compression": "1bit", "delay": 1, "local_steps": 2, "fragments": 2},
    ],
    ids=str,
)
def test_adam_moves_as_far_as_with_the_mean_gradient(options):
    def main(**options):
        model = nn.ParameterList([torch.zeros(70_000)])
        inner = torch.optim.AdamW(model, 0.01, betas=(0.5, 0.95), weight_decay=0)
        optimizer = bf.DistributedOptimizer(inner, model, **options)
        follow_noise(optimizer, model[0], 20, noise=3)
        before = model[0].mean().item()
        follow_noise(optimizer, model[0], 20, noise=3)
        assert inner.param_groups[0]["lr"] == 0.01
        return before - model[0].mean().item(), optimizer.gossip_stats()

    with_mean = 20 * 0.01 / math.sqrt(1 + 3**2 / 4)
    for moved, stats in bf.simulate(lambda: main(**options), 4, ranks_per_machine=2):
        assert moved == pytest.approx(with_mean, rel=0.08)
        assert stats["gain"] == pytest.approx(math.sqrt(10 / (1 + 9 / 4)), rel=0.08)
        assert stats["drift_correction"] == 0  # The data is IID.


@pytest.mark.parametrize("size", [2, 3])
def test_equal_data_gives_plain_torch(size):
    def script(model, optimizer):
        train(model, optimizer, range(25))

    equals_plain_torch("atc", script, make_optimizer=adamw, size=size)


def test_the_ranks_that_an_update_reaches():
    def reached(name, size, period=1, ranks=None):
        return ranks_reached(bf.topology.build(name, size), ranks or size, period)

    assert reached("base2", 32) == pytest.approx(32)
    assert reached("base2", 4, ranks=12) == pytest.approx(12)  # These are machines of three ranks.
    row = torch.tensor(bf.topology.build("ring", 64)[0].matrix()).matrix_power(20)[0]
    assert reached("ring", 64) == pytest.approx(1 / row.square().sum().item())
    assert reached("full", 8, period=80) == pytest.approx(1 / (0.75 + 0.25 / 8))


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters, **options):
        self.optimizer = torch.optim.AdamW(parameters, **options)
        self.param_groups, self.step = self.optimizer.param_groups, self.optimizer.step


def evaluated(optimizer):
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    name: getattr(torch.optim, name)
    for name in ["Adam", "AdamW", "Adagrad", "Adamax", "NAdam", "RMSprop", "SGD", "ASGD", "Muon"]
    if hasattr(torch.optim, name)
} | {
    "AccumAdamW": bf.AccumAdamW,
    "Lookahead": Lookahead,
    "schedule-free": lambda *args, **kw: evaluated(schedulefree.AdamWScheduleFree(*args, **kw)),
    "MADGRAD": madgrad.MADGRAD,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_gain_lengthens_normalized_updates_and_not_the_decay(name):
    def change(gain=1.0, gradient=1.0, weight_decay=0.0):
        x = nn.Parameter(torch.eye(4).double() + 1)
        optimizer = OPTIMIZERS[name]([x], lr=1e-3, weight_decay=weight_decay)
        x.grad = gradient * (1 + torch.arange(16.0).double().view(4, 4) % 7)
        with longer_steps(TraitsOf(optimizer, logs=False)(), gain):
            optimizer.step()
        assert optimizer.param_groups[0]["weight_decay"] == weight_decay
        return torch.eye(4) + 1 - x.detach()

    def ratio(a, b):
        return (a.norm() / b.norm()).item()

    # MADGRAD's update grows with the cube root of the gradient, and so needs less of the gain.
    expected = 8 / ratio(change(gradient=8), change())
    assert ratio(change(gain=8), change()) == pytest.approx(expected, rel=0.02)
    decay, longer = (change(gain, weight_decay=0.1) - change(gain) for gain in (1, 8))
    if ratio(decay, 1e-4 * (torch.eye(4) + 1)) == pytest.approx(1, rel=0.01):  # It is decoupled.
        assert ratio(longer, decay) == pytest.approx(1, rel=0.01)
    else:  # It is a part of the gradient, and must keep its weight in that.
        assert ratio(change(8, weight_decay=9), change(1, weight_decay=9)) == pytest.approx(
            expected, rel=0.02
        )


def named(name, base=torch.optim.Optimizer, **options):
    """Return an optimizer of a class with this name, whose one group has these options."""
    optimizer = object.__new__(type(name, (base,), {}))
    optimizer.param_groups = [{"lr": 0.01, **options}]
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "normalizes"),
    [
        *((named(name), True) for name in ["FusedLAMB", "AdamW8bit", "SignSGD", "MuonWithAux"]),
        *((named(name), False) for name in ["Million", "Armada", "AdaClipSGD", "Adadelta"]),
        *((named(name, betas=0, eps=0), False) for name in ["Adai", "AvaGrad", "DAdaptAdam"]),
        (named("AdaFactor", relative_step=True), False),
        (named("AggMo", betas=0), False),
        (named("AlignedAdam"), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_an_optimizer_that_normalizes_is_taken_to(optimizer, normalizes):
    assert TraitsOf(optimizer, logs=False)()[0].normalizes == normalizes


def test_the_innermost_optimizer_of_each_group_decides():
    x, y = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    outer = named("AdaScale")
    outer.optimizer = bf.Chain([torch.optim.SGD([x]), torch.optim.Adam([y])])
    outer.param_groups = outer.optimizer.param_groups
    assert [each.normalizes for each in TraitsOf(outer, logs=False)()] == [False, True]


@pytest.mark.parametrize("next_rate", [lambda rate: 0.9 * rate, lambda rate: 0.009])
def test_a_rate_that_is_set_within_the_step_keeps_no_gain(next_rate):
    optimizer = named("Adam")
    with longer_steps(TraitsOf(optimizer, logs=False)(), 3):
        optimizer.param_groups[0]["lr"] = next_rate(optimizer.param_groups[0]["lr"])
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.009)


def test_torchao_gets_no_new_numbers_for_which_it_would_compile_again():
    optimizer = named("AdamW8bit", lr=torch.tensor(0.01), weight_decay=0.1)
    type(optimizer).__module__ = "torchao.optim.adam"
    with longer_steps(TraitsOf(optimizer, logs=False)(), 2):
        same(optimizer.param_groups[0]["weight_decay"], torch.tensor(0.05))


def test_what_a_script_says_of_its_optimizer_counts_at_once_and_outlasts_a_load():
    def main():
        model = nn.ParameterList([torch.zeros(1000)])
        optimizer = bf.DistributedOptimizer(adamw(model), model)
        follow_noise(optimizer, model[0], 8, noise=9)
        state = copy.deepcopy(optimizer.state_dict())
        optimizer.param_groups[0]["normalizes"] = False
        rates = []
        optimizer.register_step_pre_hook(lambda x, *_: rates.append(x.param_groups[0]["lr"]))
        optimizer.step()
        optimizer.load_state_dict(state)
        optimizer.step()
        return rates

    assert bf.simulate(main, 2) == [[0.05, 0.05]] * 2


def test_a_run_that_resumes_on_one_rank_has_no_gain(tmp_path):
    def main(use_checkpoint):
        model = nn.ParameterList([torch.zeros(1000)])
        optimizer = bf.DistributedOptimizer(adamw(model), model)
        follow_noise(optimizer, model[0], 8, noise=9)
        use_checkpoint(tmp_path, model, optimizer)
        return optimizer.gossip_stats()["gain"]

    assert bf.simulate(partial(main, bf.save_checkpoint), 2)[0] > 1.2
    with pytest.warns(UserWarning, match="from their mean"):
        assert bf.simulate(partial(main, bf.load_checkpoint), 1) == [1]


class Unheard(torch.optim.Optimizer):
    def __init__(self, parameters, **options):
        super().__init__(parameters, {"lr": 0.01, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for x in group["params"]:
                x.sub_(x.grad.sign(), alpha=group["lr"])


@pytest.mark.parametrize(
    ("options", "has_gain", "words"),
    [
        ({}, False, "no gain"),
        ({"betas": 0, "eps": 0}, True, "the gain"),
        ({"normalizes": True}, True, None),
    ],
)
def test_what_is_assumed_of_an_unknown_optimizer_is_said_once(caplog, options, has_gain, words):
    def main():
        model = nn.ParameterList([torch.zeros(1000)])
        optimizer = bf.DistributedOptimizer(Unheard(model, **options), model)
        follow_noise(optimizer, model[0], 12, noise=9)
        optimizer.load_state_dict(optimizer.state_dict())
        with bf.averaged(model):
            before = model[0].mean().item()
        model[0].grad = torch.ones(1000)
        optimizer.step()
        with bf.averaged(model):
            return (before - model[0].mean().item()) / 0.01

    with caplog.at_level(logging.WARNING):
        length = bf.simulate(main, 2)[0]
    assert length == pytest.approx(math.sqrt(2) if has_gain else 1, rel=0.08)
    assert [words in each for each in caplog.messages] == ([True] if words else [])


class NonIid(nn.ParameterList):
    """A quadratic with its own curvatures and optimum on each rank."""

    __call__ = nn.Module.__call__

    def __init__(self, dtype=torch.float64):
        super().__init__([torch.zeros(10, dtype=dtype), torch.zeros(10, dtype=dtype)])
        self.curvatures, self.optima = of_all(20, seed=2).abs() / 10 + 0.2, of_all(20, seed=1) / 10

    def forward(self):
        errors = torch.cat(list(self)) - self.optima[bf.rank()]
        return (self.curvatures[bf.rank()] * errors**2).sum() / 2

    def error(self, ranks=slice(None)):
        curvatures, optima = self.curvatures[ranks], self.optima[ranks]
        return (flat(self) - (curvatures * optima).sum(0) / curvatures.sum(0)).norm().item()


def descend(model, optimizer, steps, with_closure=False):
    def closure():
        optimizer.zero_grad()
        (loss := model()).backward()
        return loss

    for _ in range(steps):
        if with_closure:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def error_after(make, steps, size=4, with_closure=False, **options):
    def main():
        model = NonIid()
        optimizer = bf.DistributedOptimizer(make(model), model, **options)
        descend(model, optimizer, steps, with_closure)
        return model.error()

    return max(bf.simulate(main, size, ranks_per_machine=2))


def slow_adamw(model):
    return adamw(model, lr=0.02)


@pytest.mark.parametrize("make", [slow_adamw, heavy_ball])
def test_each_ranks_own_model_reaches_the_optimum_of_non_iid_data(make):
    assert error_after(make, 250) < error_after(make, 250, drift_correction=False) / 6


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "1bit"},
        {"algorithm": "atc", "topology": "directed_ring"},
        {"hierarchical": True, "compression": "2bit"},
        {"delay": 1, "local_steps": 2, "fragments": 2},
        {"local_steps": 3, "global_average_every": 4},
        {"topology": "full", "outer_optimizer": partial(torch.optim.SGD, lr=0.7, momentum=0.6)},
    ],
    ids=lambda options: ", ".join(options),
)
def test_the_drift_correction_combines_with_the_other_options(options):
    assert error_after(slow_adamw, 200, **options) < 0.6  # Adam's bias alone is above 1.2.


def test_a_closure_that_the_optimizer_calls_gets_the_correction():
    class OwnAdam(torch.optim.Adam):
        pass

    def make(model):
        return OwnAdam(model.parameters(), 0.02)

    assert error_after(make, 60, 2, True, algorithm="atc") == pytest.approx(
        error_after(make, 60, 2, algorithm="atc")
    )


def test_an_optimizer_that_maximizes_takes_the_same_path():
    def main(sign):
        model = NonIid()
        inner = torch.optim.Adam(model.parameters(), 0.02, maximize=sign < 0)
        optimizer = bf.DistributedOptimizer(inner, model)
        train(model, optimizer, range(30), loss=lambda: sign * model())
        assert optimizer.gossip_stats()["drift_correction"] > 0
        return flat(model)

    same(*(bf.simulate(partial(main, sign), 2)[0] for sign in (1, -1)))


@pytest.mark.parametrize(("is_frozen", "limit"), [(True, 1e-9), (False, 0.5)])
def test_the_correction_does_not_carry_off_a_parameter_without_gradients(is_frozen, limit):
    def main():
        model = NonIid()
        optimizer = bf.DistributedOptimizer(adamw(model, lr=0.01), model)
        descend(model, optimizer, 25)
        before = bf.allreduce(model[0].detach())
        model[0].requires_grad_(not is_frozen)
        for _ in range(250):
            model[0].grad, (model[1].grad,) = None, torch.autograd.grad(model(), model[1])
            optimizer.step()
        return (model[0] - before).abs().max().item()

    assert max(bf.simulate(main, 2)) < limit


def test_the_script_gets_its_own_gradient_back():
    def main():
        model = NonIid()
        optimizer = bf.DistributedOptimizer(slow_adamw(model), model)
        descend(model, optimizer, 20)
        assert optimizer.gossip_stats()["drift_correction"] > 0
        before = model[0].grad.clone()
        optimizer.step()
        close(model[0].grad, before)

    bf.simulate(main, 2)


def test_the_survivors_of_a_loss_reach_their_own_optimum():
    def main():
        model = NonIid()
        optimizer = bf.DistributedOptimizer(heavy_ball(model), model)
        descend(model, optimizer, 220)
        assert bf.live_ranks() == [0, 2, 3]
        return model.error([0, 2, 3])

    assert max(filter(None, bf.simulate(main, 4, faults=[bf.Fault("kill", 1, 90)]))) < 0.02


@pytest.mark.parametrize("make", [slow_adamw, heavy_ball])
def test_a_rank_without_batches_does_not_hold_the_others_back(make):
    def main():
        model = NonIid()
        optimizer = bf.DistributedOptimizer(make(model), model)
        with optimizer.join():
            descend(model, optimizer, 30 if bf.rank() == 1 else 400)
        return model.error([0])

    assert max(bf.simulate(main, 2)) < 0.15


@pytest.mark.parametrize("mishap", ["a far model", "a huge gradient", "NaN", "a rate of zero"])
def test_one_ranks_mishap_does_not_flood_the_correction(mishap):
    def main():
        model = NonIid(torch.float32)
        optimizer = bf.DistributedOptimizer(slow_adamw(model), model, compression="1bit")
        descend(model, optimizer, 20)
        for _ in range(12):
            optimizer.zero_grad()
            factor = {"a huge gradient": 1e15, "NaN": math.nan}.get(mishap, 1)
            (model() * (factor if bf.rank() and optimizer.steps_taken == 25 else 1)).backward()
            optimizer.param_groups[0]["lr"] = 1e-12 if mishap == "a rate of zero" else 0.02
            optimizer.step()
            if mishap == "a far model" and bf.rank() and optimizer.steps_taken == 22:
                model.load_state_dict({key: x + 3 for key, x in model.state_dict().items()})
        corrections = optimizer.state_dict()["bluefog"]["own corrections"]["drift"].values()
        return max(each.abs().max().item() for each in corrections)

    assert 0 < max(bf.simulate(main, 2)) < 20  # The gradients are about 1.


@pytest.mark.parametrize("options", [{}, {"compression": "1bit", "delay": 1, "local_steps": 2}])
def test_a_resumed_run_has_the_same_bits(tmp_path, options):
    def main():
        models = [NonIid(), NonIid()]
        first, second = (bf.DistributedOptimizer(slow_adamw(x), x, **options) for x in models)
        for _ in range(2):
            descend(models[0], first, 23)
            bf.save_checkpoint(tmp_path, models[0], first)
            bf.load_checkpoint(tmp_path, models[1], second)
            descend(models[0], first, 12), descend(models[1], second, 12)
            same(*map(flat, models))
        assert first.gossip_stats()["drift_correction"] > 0 < first.gossip_stats()["gain"] - 1

    def resized():
        model = NonIid()
        optimizer = bf.DistributedOptimizer(slow_adamw(model), model, **options)
        bf.load_checkpoint(tmp_path, model, optimizer)
        descend(model, optimizer, 250)
        return model.error()

    bf.simulate(main, 3)
    with pytest.warns(UserWarning, match="from their mean"):
        assert max(bf.simulate(resized, 2)) < 0.2


def test_a_state_without_the_corrections_goes_on_without_them(caplog):
    def main():
        old, new, newer = (network() for _ in range(3))
        textbook = bf.DistributedOptimizer(adamw(old), old, **TEXTBOOK)
        train(old, textbook, range(3), bf.rank())
        state = copy.deepcopy(textbook.state_dict())
        del state["bluefog"]["corrections"], state["bluefog"]["own corrections"]
        for model in (new, newer):  # It stays so through the next checkpoint.
            optimizer = bf.DistributedOptimizer(adamw(model), model)
            model.load_state_dict(old.state_dict())
            optimizer.load_state_dict(state)
            train(model, optimizer, range(12), bf.rank())
            train(old, textbook, range(12), bf.rank())
            same(flat(model), flat(old))
            state = copy.deepcopy(optimizer.state_dict())

    bf.simulate(main, 2)
    assert "saved without the gain" in caplog.messages[0]


def test_the_corrections_of_adam_sum_to_zero_on_three_ranks():
    def main():
        model = NonIid()
        optimizer = bf.DistributedOptimizer(slow_adamw(model), model)
        descend(model, optimizer, 60)
        own = torch.cat([*optimizer.state_dict()["bluefog"]["own corrections"]["drift"].values()])
        return bf.allreduce(own).norm() / own.norm()

    assert max(bf.simulate(main, 3)) < 0.02  # The limit on large changes leaves a little.


def test_rows_that_are_no_longer_used_come_to_rest_as_under_ddp():
    def main(**options):
        torch.manual_seed(0)
        model = nn.Embedding(8, 16)
        optimizer = bf.DistributedOptimizer(adamw(model, 0.01), model, **options)
        for step in range(150):
            rows = torch.tensor([0, 4 + bf.rank()] if step == 20 else [0])
            optimizer.zero_grad()
            (model(rows) - bf.rank()).square().sum().backward()
            optimizer.step()
            if step == 80:
                before = model.weight[1:].detach().clone()
        assert optimizer.gossip_stats()["drift_correction"] > 0
        return (model.weight[1:] - before).abs().max()

    assert max(bf.simulate(main, 4)) < 0.005  # That is half of one step.
