"""Small models and loops for the tests of optimizers."""

import pytest
import torch
from torch import nn

import bluefog_lite as bf
from tests.support.data import of_rank
from tests.support.internals import call_counts

ALGORITHMS = ["awc", "atc", "gradient_allreduce"]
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


def train(model, optimizer, steps, rank=0):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, rank)).square().mean().backward()
        optimizer.step()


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
    return sum(n for key, n in counts if key.startswith("'optimizer") and "in use" not in key)
