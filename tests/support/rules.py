"""The options of each rule for four ranks, with its equation on the `Quadratic` problem."""

import functools

import networkx as nx
import numpy as np
import torch

import bluefog_lite as bf
from tests.support.data import close, of_all
from tests.support.dense import MOMENTUM, Inputs, dense_model, nesterov
from tests.support.training import TEXTBOOK, Quadratic, descend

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
    "int8": (lambda x: choco(x, int8, 1), {"compression": bf.Int8(), **RING}),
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
        "int8 by references": {"compression": "int8"},
        "delay": {"delay": 1, "local_steps": 2},
        "outer, delay": {**OUTER, "delay": 1, "compression": "4bit"},
    }.items()
}
RULES = {name: options for name, (_, options) in CASES.items()}
RULES |= {name: {"algorithm": name} for name in ("awc", "atc", "async_push_sum")}
# These remember past gradients, which go on moving any weights as the inner momentum does.
FOLLOW_OLD_GRADIENTS = (
    *("exact_diffusion", "gradient_tracking", "push_diging", "quasi_global", "decentlam"),
)


def wrapped(model, options):
    momentum = BETA * (options.get("algorithm") == "decentlam")
    inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    return bf.DistributedOptimizer(inner, model, **{"broadcast": False, **options})


def step(model, optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate
    descend(model, optimizer, 1)
    return model.x().detach()


def check_against_the_dense_model(length, machines, broadcast=False, steps=7, **options):
    options = {"algorithm": "awc", "topology": "base2", **options}
    model, targets = Quadratic(length), of_all(length, seed=1)
    inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=MOMENTUM)
    optimizer = bf.DistributedOptimizer(inner, model, broadcast=broadcast, **TEXTBOOK, **options)
    start = of_all(length)[[0] * bf.size() if broadcast else slice(None)]
    dense, yes = dense_model(start, options, machines), torch.ones(bf.size(), 1).bool()
    mean, velocity = start.mean(0), 0
    for _ in range(steps):
        dense.step(Inputs(dense.x - targets, 0.1 * yes.double(), yes, yes, ~yes))
        close(step(model, optimizer, 0.1), dense.x[bf.rank()])
        velocity = MOMENTUM * velocity + mean - targets.mean(0)
        mean = mean - 0.1 * velocity
    if "outer_optimizer" not in options:  # The mean model has done plain gradient descent.
        close(bf.allreduce(model.x().detach()), mean)


def resting(values, **options):
    """Return a model whose optimizer only mixes."""
    model = torch.nn.ParameterList(values.clone().tensor_split(2))
    return model, wrapped(model, options)
