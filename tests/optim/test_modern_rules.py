"""The rules for unlike data, the outer optimizer and compression, against their dense equations."""

import copy
import functools
import itertools
import re

import networkx as nx
import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.optim.test_rules import Quadratic
from tests.support import jobs
from tests.support.data import mine, of_all, of_rank, same
from tests.support.dense import Inputs, dense_model
from tests.support.everywhere import everywhere_with_a_compiler
from tests.support.training import exchanges

UNBALANCED = nx.DiGraph([(0, 1), (0, 2), (0, 3), (1, 2), (2, 3), (3, 0)])
LINKS = nx.to_numpy_array(UNBALANCED).T + np.eye(4)
C = torch.tensor(LINKS / LINKS.sum(0))
RATES, BETA, LENGTH = [0.1, 0.1, 0.2, 0.05, 0, 0.1, 0.1], 0.8, 40


def w(name, t=0):
    return torch.tensor(bf.topology.build(name, 4).matrix(t))


def g(x):
    return x - of_all(LENGTH, seed=1)


def exact_diffusion(x):
    p, last = x, RATES[0]
    for a in RATES:
        correction, p = (x - p) * (a / last if a < last else 1), x - a * g(x)
        x, last = (torch.eye(4) + w("ring")) / 2 @ (p + correction), a
        yield x


def gradient_tracking(x):
    y = g(x)
    for t, a in enumerate(RATES):
        old, x = x, w("base2", t) @ (x - a * y)
        y = w("base2", t) @ y + g(x) - g(old)
        yield x


def push_sum(x, tracks=False):
    u, weights, y = x, torch.ones(4, 1).double(), g(x)
    for a in RATES:
        u, weights = C @ (u - a * y), C @ weights
        old, x = x, u / weights
        y = C @ y + g(x) - g(old) if tracks else g(x)
        yield x


def quasi_global_momentum(x):
    m = 0
    for t, a in enumerate(RATES):
        old, x = x, w("base2", t) @ (x - a * (BETA * m + g(x)))
        m = BETA * m + (1 - BETA) * (old - x) / a if a else m
        yield x


def decentlam(x):
    m = 0
    for a in RATES:
        m = BETA * m + ((x - w("ring") @ (x - a * g(x))) / a if a else 0)
        x = x - a * m if a else w("ring") @ x
        yield x


def outer(x, name):
    start, velocity = x, 0
    for t, a in enumerate(RATES):
        x = x - a * g(x)
        if t % 2:
            velocity = 0.9 * velocity + (change := start - x)
            x = start = w(name, t // 2) @ (start - 0.7 * (change + 0.9 * velocity))
        yield x


def diloco(x):
    """The textbook form, whose momentum is that of the mean change."""
    start, velocity = x, 0
    for t, a in enumerate(RATES):
        x = x - a * g(x)
        if t % 2:
            velocity = 0.9 * velocity + (change := (start - x).mean(0))
            x = start = (start.mean(0) - 0.7 * (change + 0.9 * velocity)).expand_as(x)
        yield x


def half_width(x, dtype, adapts_first):
    for t, a in enumerate(RATES):
        adapted = x - a * g(x)
        q = (adapted if adapts_first else x).to(dtype).double()
        x = adapted + w("base2", t) @ q - q
        yield x


def choco(x, compress, gamma):
    known = 0
    for a in RATES:
        x = x - a * g(x)
        known = known + torch.stack(list(map(compress, x - known)))
        x = x + gamma * (w("ring") @ known - known)
        yield x


def int8(v):
    return (v / (v.abs().max() / 127)).round() * v.abs().max() / 127


class Threshold(bf.Compressor):
    gamma = 0.3

    def compress(self, flat):
        return [flat[flat.abs() > 5], flat.abs() > 5]

    def decompress(self, message, like):
        return torch.zeros_like(like).masked_scatter(message[1], message[0])


def nesterov(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True)


OUTER, RING = {"outer_optimizer": nesterov, "local_steps": 2}, {"topology": "ring"}
CASES = {
    "exact_diffusion": (exact_diffusion, {"algorithm": "exact_diffusion", **RING}),
    "gradient_tracking": (gradient_tracking, {"algorithm": "gradient_tracking"}),
    "push_sum": (push_sum, {"algorithm": "push_sum", "topology": UNBALANCED}),
    "push_diging": (
        lambda x: push_sum(x, True),
        {"algorithm": "push_diging", "topology": UNBALANCED},
    ),
    "quasi_global": (quasi_global_momentum, {"algorithm": bf.QuasiGlobalMomentum(BETA)}),
    "decentlam": (decentlam, {"algorithm": "decentlam", **RING}),
    "diloco": (diloco, {**OUTER, "topology": "full"}),
    "its gossip form": (lambda x: outer(x, "base2"), OUTER),
    "bf16": (lambda x: half_width(x, torch.bfloat16, False), {"compression": "bf16"}),
    "fp16": (
        lambda x: half_width(x, torch.float16, True),
        {"compression": "fp16", "algorithm": "atc"},
    ),
    "int8": (lambda x: choco(x, int8, 1), {"compression": "int8", **RING}),
    "topk": (
        lambda x: choco(x, lambda v: v * (v.abs() >= v.abs().sort()[0][-4]), 0.1),
        {"compression": "topk:0.1", **RING},
    ),
    "sign": (
        lambda x: choco(x, lambda v: v.sign() * v.abs().mean(), 0.2),
        {"compression": "sign", **RING},
    ),
    "own": (
        lambda x: choco(x, lambda v: v * (v.abs() > 5), 0.3),
        {"compression": Threshold(), **RING},
    ),
}


def by_the_dense_model(options, x):
    dense = dense_model(x, {"algorithm": "awc", "topology": "base2", **options}, [0] * 4)
    dense.update, yes = functools.partial(dense.update, momentum=0), torch.ones(4, 1).bool()
    for a in RATES:
        dense.step(Inputs(g(dense.x), a * yes.double(), yes, yes, ~yes))
        yield dense.x


CASES |= {
    name: (functools.partial(by_the_dense_model, options), options)
    for name, options in {
        "1bit": {"compression": "1bit"},
        "sparse": {"compression": "sparse:0.25", "algorithm": "atc", **RING},
        "int8, changing": {"compression": "int8", "topology": "base2"},
        "delay": {"delay": 1, "local_steps": 2},
        "outer, delay": {**OUTER, "delay": 1, "compression": "4bit"},
    }.items()
}


def wrapped(model, options):
    momentum = BETA * (options.get("algorithm") == "decentlam")
    inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    return bf.DistributedOptimizer(inner, model, **{"broadcast": False, **options})


def step(model, optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    model().backward()
    optimizer.step()
    return model.x().detach()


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

    assert error_on_unlike_quadratics(adamw, 500, True, algorithm="atc", topology="full") > 0.1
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


def test_the_manuals_table_of_what_combines():
    text = (jobs.ROOT / "docs" / "algorithms.md").read_text().partition("## What combines")[2]
    head, _, *rows = (
        line.split("|")[1:-1] for line in text.partition("\n## ")[0].splitlines() if "|" in line
    )
    columns = {
        "changing": {"topology": "base2"},
        "directed": {"topology": "exponential"},
        "unbalanced": {"topology": UNBALANCED},
        "local_steps": {"local_steps": 2},
        "hierarchical": {"hierarchical": True},
        "global_average_every": {"global_average_every": 3},
        "AdamW": {},
    }
    assert [cell.strip(" `") for cell in head[2:]] == list(columns) and len(rows) == 15

    def main():
        for row, (index, (column, extra)) in itertools.product(rows, enumerate(columns.items(), 2)):
            for key, name in re.findall(r'`(?:(\w+)=)?"?([\w:.]*)"?`', row[0]):
                model = Quadratic(10)
                value = int(name) if name.isdigit() else name or nesterov
                options = {key or "algorithm": value, **extra}
                inner = (torch.optim.AdamW if column == "AdamW" else torch.optim.SGD)(
                    model.parameters()
                )
                if row[index].strip() == "no":
                    with pytest.raises(ValueError, match=r"(?i)use|works|takes"):
                        bf.DistributedOptimizer(inner, model, **options)
                    continue
                optimizer = bf.DistributedOptimizer(inner, model, **options)
                assert all(step(model, optimizer, 0.02).isfinite().all() for _ in range(4))

    with pytest.warns(match="do not keep the mean"):
        bf.simulate(main, 4, ranks_per_machine=2)


@pytest.mark.parametrize(
    ("compression", "ratio"), [("bf16", 2), ("int8", 3.8), ("topk:0.01", 38), ("sign", 24)]
)
def test_the_wire_is_packed_and_the_ranks_meet_at_their_mean(compression, ratio):
    def main():
        model = torch.nn.ParameterList([mine(10_000).float()])
        inner = torch.optim.SGD(model, lr=0)
        optimizer = bf.DistributedOptimizer(
            inner, model, topology="ring", compression=compression, broadcast=False
        )
        distance = bf.consensus_distance(model)
        before = sum(each.bytes_sent for each in bf.stats().values())
        for _ in range(100):
            optimizer.step()
        assert (
            sum(each.bytes_sent for each in bf.stats().values()) - before
        ) * ratio <= 200 * 40_000
        assert bf.consensus_distance(model) < distance * {"topk:0.01": 0.95, "sign": 0.1}.get(
            compression, 0.01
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
