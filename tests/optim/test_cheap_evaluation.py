"""`bf.averaged` sends at most a quarter of the bytes if the optimizer compresses."""

import pytest
import torch

import bluefog_lite as bf
from tests.support.training import ALLREDUCE, flat, train


def bytes_sent():
    return sum(each.bytes_sent for each in bf.stats().values())


def evaluated(model, **options):
    before = bytes_sent()
    with bf.averaged(model, **options):
        return flat(model), bytes_sent() - before


def trainer(rate=1e-3, dtype=torch.float32, **options):
    torch.manual_seed(bf.rank())
    model = torch.nn.Sequential(torch.nn.Linear(200, 300), torch.nn.Linear(300, 100)).to(dtype)
    model[1].weight.data = model[1].weight.data.T.contiguous().T
    inner = torch.optim.Adam(model.parameters(), rate)
    optimizer = bf.DistributedOptimizer(inner, model, **options)

    def loss():
        return (model(torch.randn(4, 200, dtype=dtype)) - 1).square().mean()

    return model, lambda steps: train(model, optimizer, range(steps), loss=loss)


@pytest.mark.parametrize("rate", [1e-3, 1e-5])
@pytest.mark.parametrize("options", [{}, {"topology": "full"}, {"dtype": torch.bfloat16}], ids=str)
def test_all_ranks_get_the_same_values_close_to_the_mean(rate, options):
    def main():
        model, take_steps = trainer(rate, compression="1bit", **options)
        results = []
        for _ in range(3):
            take_steps(10)
            own, (values, cost) = flat(model), evaluated(model)
            assert flat(model).equal(own)
            results.append((own, values, cost))
        return results

    for number, each in enumerate(zip(*bf.simulate(main, 4), strict=True)):
        owns, values, costs = zip(*each, strict=True)
        mean = torch.stack(owns).mean(0)
        assert all(map(values[0].equal, values))
        if "dtype" in options:
            assert (values[0] - mean).norm() < mean.norm() / 256
        else:
            assert (values[0] - mean).norm() < 0.1 * (owns[0] - mean).norm()
            assert not number or sum(costs) < 0.28 * 6 * 4 * len(mean)  # An allreduce sends 6.


@pytest.mark.parametrize(
    "options",
    [{"compression": "lowrank"}, {"compression": "1bit", "fragments": 2, "delay": 1}],
    ids=str,
)
def test_a_common_reference_makes_even_the_first_mean_cheap(options):
    def main():
        model, take_steps = trainer(1e-6, topology="full", **options)
        take_steps(9)
        mean, (values, cost) = bf.allreduce(flat(model)), evaluated(model)
        assert values.equal(bf.broadcast(values, 0))
        assert (values - mean).norm() < 0.1 * (flat(model) - mean).norm()
        return cost / (4 * len(mean))

    assert sum(bf.simulate(main, 4)) < 0.28 * 6  # An allreduce sends 6 models.


def test_the_mean_is_exact_on_request_without_compression_and_beside_infinity():
    def main():
        for options, asks in [({"compression": "1bit"}, True), ({}, False)]:
            model, take_steps = trainer(**options)
            for _ in range(2):
                take_steps(5)
                mean = bf.allreduce(flat(model))
                torch.testing.assert_close(evaluated(model, exact=asks)[0].float(), mean.float())
        model, take_steps = trainer(compression="1bit", on_nonfinite="warn")
        take_steps(5)
        model[0].weight.data[0, 0] = torch.inf
        assert evaluated(model)[0].isfinite().logical_not().sum() == 1

    bf.simulate(main, 3)


def test_equal_replicas_are_not_sent():
    def main():
        model, take_steps = trainer(algorithm=ALLREDUCE)
        take_steps(2)
        assert evaluated(model)[1] < 10_000
        model[0].weight.data.fill_(bf.rank())
        assert evaluated(model)[0][0] == 1

    bf.simulate(main, 3)


def test_a_newcomer_lacks_the_last_mean_and_still_gets_the_same_values():
    def main():
        model, take_steps = trainer(compression="1bit")
        while True:
            take_steps(1)
            mean, (values, _) = bf.allreduce(flat(model)), evaluated(model)
            assert bf.allgather(values[None]).unique(dim=0).shape[0] == 1
            assert (values - mean).norm() < 0.1 * (flat(model) - mean).norm() + 1e-5
            if bf.live_ranks() == [0, 1, 2]:
                return bf.joined_late()

    assert bf.simulate(main, 3, faults=[bf.Fault("join", 2, 150)]) == [False, False, True]
