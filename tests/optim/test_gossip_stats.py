"""The figures for a log, and starting an exchange by hand."""

import math

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import close, mine, of_all
from tests.support.internals import call_counts
from tests.support.rules import resting, wrapped
from tests.support.training import Quadratic, exchanges


@pytest.mark.parametrize(("length", "error"), [(40, 1e-9), (50_000, 0.15)])
@pytest.mark.parametrize(
    "options",
    [{}, {"algorithm": "atc"}, {"algorithm": "gradient_tracking"}, {"fragments": 2}],
    ids=str,
)
def test_the_distance_from_the_neighbors_mean(length, error, options):
    def main():
        _, optimizer = resting(mine(length), topology="ring", **options)
        assert optimizer.gossip_stats()["neighbor_distance"] == 0
        for _ in range(1 + ("fragments" in options)):
            optimizer.step()
        calls, stats = call_counts(), optimizer.gossip_stats()
        assert call_counts() == calls
        x = of_all(length)
        expected = (x - (x.roll(1, 0) + x.roll(-1, 0)) / 2)[bf.rank()].norm().item()
        assert stats["neighbor_distance"] == pytest.approx(expected, rel=error)

    bf.simulate(main, 4)


def test_the_counts():
    def main():
        _, optimizer = resting(mine(1000), local_steps=2)
        before = optimizer.gossip_stats()["bytes_sent"]
        for _ in range(7):
            optimizer.step()
        stats = optimizer.gossip_stats()
        assert (stats["step"], stats["round"], stats["live_ranks"]) == (7, 3, 2)
        assert 24_000 <= stats["bytes_sent"] - before < 25_000
        _, optimizer = resting(mine(4), algorithm="async_push_sum")
        assert math.isnan(optimizer.gossip_stats()["neighbor_distance"])

    bf.simulate(main, 2)


def test_start_gossip_starts_one_exchange_in_the_steps_that_communicate():
    def main():
        models = Quadratic(9), Quadratic(9)
        by_hand, usual = (wrapped(model, {"local_steps": 2}) for model in models)
        for index in range(4):
            before = exchanges()
            by_hand.start_gossip(), by_hand.start_gossip()
            assert exchanges() - before == index % 2
            models[0].forward().backward(), models[1]().backward()
            by_hand.step(), usual.step()
        close(*(torch.detach(each.x()) for each in models))

    bf.simulate(main, 3)
