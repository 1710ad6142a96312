"""The rules for non-IID data, the outer optimizer and compression, against their equations."""

import copy

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import mine, of_all, of_rank, same
from tests.support.dense import nesterov
from tests.support.everywhere import everywhere_with_a_compiler
from tests.support.rules import (
    CASES,
    FOLLOW_OLD_GRADIENTS,
    LENGTH,
    OUTER,
    RATES,
    RULES,
    step,
    wrapped,
)
from tests.support.training import TEXTBOOK, Quadratic, descend, exchanges


@everywhere_with_a_compiler
def test_each_follows_its_equation_in_one_exchange_a_round():
    for name, (equation, options) in CASES.items():
        model, before = Quadratic(LENGTH), exchanges()
        optimizer = wrapped(model, options)
        for rate, expected in zip(RATES, equation(of_all(LENGTH)), strict=True):
            error = (step(model, optimizer, rate) - expected[bf.rank()]).abs().max()
            assert error < 1e-10, name
        assert exchanges() - before in (0, len(RATES) // options.get("local_steps", 1))  # 0 by NCCL


def test_each_goes_on_bit_for_bit_from_a_checkpoint(tmp_path):
    def main():
        for _, options in CASES.values():
            models = [Quadratic(LENGTH), Quadratic(LENGTH)]
            first, second = (wrapped(model, options) for model in models)
            for rate in RATES[:3]:
                step(models[0], first, rate)
            bf.save_checkpoint(tmp_path, models[0], first)
            bf.load_checkpoint(tmp_path, models[1], second)
            for rate in RATES[3:]:
                same(step(models[1], second, rate), step(models[0], first, rate))

    bf.simulate(main, 4)


def error_on_unlike_quadratics(make_inner, steps, decays=False, **options):
    def main():
        curvatures, optima = of_all(3, seed=2).abs() / 10 + 0.2, of_all(3, seed=1) / 10
        model = torch.nn.ParameterList([torch.zeros(3).double()])
        optimizer = bf.DistributedOptimizer(make_inner(model), model, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99 if decays else 1)
        for _ in range(steps):
            model[0].grad = curvatures[bf.rank()] * (model[0].detach() - optima[bf.rank()])
            optimizer.step()
            scheduler.step()
        return (model[0] - (curvatures * optima).sum(0) / curvatures.sum(0)).abs().max().item()

    return max(bf.simulate(main, 4))


def test_tracking_cures_adams_bias():
    def adamw(model):
        return torch.optim.AdamW(model, lr=0.05, weight_decay=0)

    plain = {"algorithm": "atc", "topology": "full", **TEXTBOOK}
    assert error_on_unlike_quadratics(adamw, 500, True, **plain) > 0.1
    assert error_on_unlike_quadratics(adamw, 500, True, algorithm="gradient_tracking") < 1e-3


def test_exact_diffusion_stays_at_the_optimum_while_the_rate_falls():
    def sgd(model):
        return torch.optim.SGD(model, lr=0.5)

    assert error_on_unlike_quadratics(sgd, 200, True, algorithm="exact_diffusion") < 1e-9


def test_exact_diffusion_does_not_drift_in_float32():
    def main():
        model = torch.nn.ParameterList([torch.zeros(50)])
        inner, target = torch.optim.SGD(model, lr=0.02), mine(50).float()
        optimizer = bf.DistributedOptimizer(inner, model, algorithm="exact_diffusion")
        for _ in range(900):
            model[0].grad = model[0].detach() - target
            optimizer.step()
        torch.testing.assert_close(model[0], of_all(50).float().mean(0), rtol=0, atol=3e-4)

    bf.simulate(main, 3)


@pytest.mark.parametrize(
    ("compression", "ratio"),
    [("bf16", 2), (bf.Int8(), 3.8), ("topk:0.01", 38), ("sign", 24)],
    ids=str,
)
def test_the_wire_is_packed_and_the_ranks_meet_at_their_mean(compression, ratio):
    def main():
        model = torch.nn.ParameterList([mine(10_000).float()])
        inner = torch.optim.SGD(model, lr=0)
        optimizer = bf.DistributedOptimizer(
            inner, model, topology="ring", compression=compression, broadcast=False, **TEXTBOOK
        )
        distance = bf.consensus_distance(model)
        before = sum(each.bytes_sent for each in bf.stats().values())
        for _ in range(100):
            optimizer.step()
        assert (
            sum(each.bytes_sent for each in bf.stats().values()) - before
        ) * ratio <= 200 * 40_000
        assert bf.consensus_distance(model) < distance * {"topk:0.01": 0.95, "sign": 0.1}.get(
            str(compression), 0.01
        )
        torch.testing.assert_close(
            bf.allreduce(model[0]), of_all(10_000).float().mean(0), rtol=0, atol=1e-3
        )

    bf.simulate(main, 3)


def test_accum_adamw():
    gradients = [of_rank(t, 5) for t in range(7)]

    def run(make):
        x = of_rank(9, 5).requires_grad_()
        optimizer = make([x])
        for gradient in gradients:
            x.grad = gradient
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return x.detach()

    torch.testing.assert_close(
        run(lambda x: bf.AccumAdamW(x, 0.1, accumulate=1)),
        run(lambda x: torch.optim.AdamW(x, 0.1)),
        rtol=1e-12,
        atol=0,
    )
    x, first, second = of_rank(9, 5), 0, 0
    for t, gradient in enumerate(gradients):
        m, v, k = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2, t // 3 + 1
        x = 0.999 * x - 0.1 * m / (1 - 0.9**k) / ((v / (1 - 0.999**k)).sqrt() + 1e-8)
        if t % 3 == 2:
            mean = sum(gradients[t - 2 : t + 1]) / 3
            first, second = 0.9 * first + 0.1 * mean, 0.999 * second + 0.001 * mean**2
    torch.testing.assert_close(
        run(lambda x: bf.AccumAdamW(x, 0.1, accumulate=3)), x, rtol=1e-12, atol=0
    )


def test_odd_models():
    def main():
        for _, options in CASES.values():
            model = torch.nn.ParameterList([mine(3).bfloat16(), mine(2).float(), of_rank(0, 2)])
            optimizer = wrapped(model, options)
            model[2].requires_grad_(False)
            for _ in range(4):
                model[0].grad, model[1].grad = model[0].detach().clone(), model[1].detach().clone()
                optimizer.step()
            torch.testing.assert_close(model[2].data, of_rank(0, 2))
            optimizer.param_groups[0]["gossip"] = False
            optimizer.step(), optimizer.step()
            assert all(each.isfinite().all() for each in model)

    bf.simulate(main, 4)


def test_quasi_global_momentum_is_refused_where_it_swings_up():
    options = {"algorithm": "quasi_global_momentum", "topology": "directed_ring"}
    with pytest.raises(ValueError, match="diverges"):
        bf.simulate(lambda: wrapped(Quadratic(3), options), 12)


@pytest.mark.parametrize(
    ("size", "ranks_per_machine", "lost"), [(4, 3, None), (3, 2, None), (4, 2, 3), (4, 2, None)]
)
def test_an_outer_optimizer_on_the_full_graph_of_any_machines(size, ranks_per_machine, lost):
    def main():
        model = torch.nn.ParameterList([torch.zeros(1).double()])
        inner = torch.optim.SGD(model, lr=0.1)
        optimizer = bf.DistributedOptimizer(
            inner, model, topology="full", hierarchical=True, **OUTER
        )
        for _ in range(240):
            model[0].grad = 2 * (model[0].detach() - bf.rank())
            optimizer.step()
        return model[0].item()

    faults = lost and [bf.Fault("kill", lost, after_messages=40)]
    results = bf.simulate(main, size, ranks_per_machine=ranks_per_machine, faults=faults)
    live = [rank for rank in range(size) if rank != lost]
    for rank in live:
        assert results[rank] == pytest.approx(sum(live) / len(live), abs=1e-6)
        assert results[rank] == pytest.approx(results[0], abs=1e-14)


def test_an_outer_optimizer_sends_one_model():
    def main():
        model, sent = Quadratic(3000), []
        optimizer = wrapped(model, {**OUTER, "topology": "full"})
        for round in range(5):
            if (bf.rank(), round) == (1, 3):
                model.parts[0].data[...] = model.parts[0].flip(0)
            before = sum(each.bytes_sent for each in bf.stats().values())
            descend(model, optimizer, 2)
            sent.append((sum(each.bytes_sent for each in bf.stats().values()) - before) // 24_000)
        return sent

    assert bf.simulate(main, 2) == [[1] * 5] * 2


def test_an_outer_optimizer_brings_unequal_anchors_together():
    def main():
        model = torch.nn.ParameterList([torch.full((512, 1024), float(bf.rank()))])
        wrapped(model, {"outer_optimizer": nesterov, "topology": "full"}).step()
        assert model[0].eq(1).all()

    bf.simulate(main, 3)


def test_small_outer_updates_add_up_on_bfloat16_parameters():
    def main():
        model = torch.nn.ParameterList([torch.ones(4).bfloat16()])
        outer = lambda tensors: torch.optim.SGD(tensors, lr=0.01, momentum=0.5)  # noqa: E731
        inner = torch.optim.SGD(model, lr=1)
        optimizer = bf.DistributedOptimizer(inner, model, outer_optimizer=outer)
        for _ in range(100):
            model[0].grad = torch.full_like(model[0], 2**-4)
            optimizer.step()
        assert model[0].tolist() == pytest.approx([1 - 0.01 * 2**-4 * 198] * 4, abs=2**-8)

    bf.simulate(main, 2)


@pytest.mark.parametrize("name", FOLLOW_OLD_GRADIENTS)
def test_rules_accumulate_in_float32_for_bfloat16_parameters(name):
    def main():
        model = Quadratic(9).bfloat16()
        optimizer = wrapped(model, RULES[name])
        descend(model, optimizer, 30)
        state = optimizer.state_dict()["bluefog"]["rule"]
        (key,) = state.keys() & {"correction", "tracked", "momentum"}
        assert {each.dtype for each in state[key].values()} == {torch.float32}
        if key == "tracked":  # Y − G, whose sum over the ranks must stay zero
            assert bf.allreduce(torch.cat(list(state[key].values()))).abs().max() < 1e-4

    bf.simulate(main, 4)
