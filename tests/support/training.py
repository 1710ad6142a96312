"""Small models and loops for the tests of optimizers."""

import re

import pytest
import torch
from torch import nn

import bluefog_lite as bf
from tests.support.data import mine, of_rank, same
from tests.support.internals import call_counts

ALLREDUCE = "gradient_allreduce"
TEXTBOOK = {"gain": False, "drift_correction": False}
ALGORITHMS = ["awc", "atc", ALLREDUCE]
on_two_ranks = pytest.mark.parametrize("algorithm", ALGORITHMS)


def seeded(model, rank=0):
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(of_rank(rank, *parameter.shape, seed=seed) / 20)
    return model


def network(rank=0):
    return seeded(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double(), rank)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def batch(step, rank=0):
    return of_rank(rank, 4, 3, seed=100 + step) / 10


def train(model, optimizer, steps, *ranks, loss=None):
    """Take these steps on the batches of `ranks` (by default rank 0), or on `loss()`."""
    for step in steps:
        optimizer.zero_grad()
        if loss is None:
            inputs = torch.cat([batch(step, rank) for rank in ranks or [0]])
            model(inputs).square().mean().backward()
        else:
            loss().backward()
        optimizer.step()


def descend(model, optimizer, count):
    """Train a model that returns its own loss, such as `Quadratic`."""
    train(model, optimizer, range(count), loss=model)


def flat(model):
    return torch.cat([parameter.detach().flatten().double() for parameter in model.parameters()])


def equals_plain_torch(algorithm, script, make_model=network, make_optimizer=sgd, size=2):
    plain = make_model()
    script(plain, make_optimizer(plain))

    def main():
        model = make_model()
        script(model, bf.DistributedOptimizer(make_optimizer(model), model, algorithm=algorithm))
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_stride=True)

    bf.simulate(main, size)


def exchanges():
    counts = call_counts().items()
    return sum(n for key, n in counts if re.match("'optimizer(?!.*(in use|statistics))", key))


class Quadratic(torch.nn.Module):
    """½|x − target|², with its own start and target on each rank."""

    def __init__(self, length):
        super().__init__()
        self.parts = torch.nn.ParameterList(mine(length).tensor_split(3))
        self.target = mine(length, seed=1)

    def x(self):
        return torch.cat(list(self.parts))

    def forward(self):
        return (self.x() - self.target).square().sum() / 2


def assert_alike_on_all_ranks(model):
    assert flat(model).isfinite().all()
    same(flat(model), bf.broadcast(flat(model), 0))


def bytes_sent():
    return sum(each.bytes_sent for each in bf.stats().values())
