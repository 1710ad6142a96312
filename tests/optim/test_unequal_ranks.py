"""Ranks with different batch sizes or speeds minimize the mean loss over all of their samples."""

from functools import partial

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime.state import current
from tests.support.data import same
from tests.support.dense import nesterov
from tests.support.parts import under_stress
from tests.support.training import TEXTBOOK

COUNTS = [24, 24, 8]
SGD, ADAM = partial(torch.optim.SGD, lr=0.2), partial(torch.optim.Adam, lr=0.05)


def data_of(rank):
    """A line with another slope for each rank."""
    generator = torch.Generator().manual_seed(rank)
    inputs = torch.randn(COUNTS[rank % 3], 4, generator=generator, dtype=torch.float64)
    return inputs, inputs @ torch.arange(1.0, 5).double() * (1, 0.5, -2)[rank % 3]


def optimum(ranks=range(3), weights=None):
    parts = [[x * (weights[r] ** 0.5 if weights else 1) for x in data_of(r)] for r in ranks]
    inputs, targets = map(torch.cat, zip(*parts, strict=True))
    return torch.linalg.lstsq(inputs, targets[:, None]).solution[:, 0]


def set_up(make=SGD, **options):
    model = torch.nn.Linear(4, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    return model, bf.DistributedOptimizer(make(model.parameters()), model, **options)


def backward(model, optimizer):
    inputs, targets = data_of(bf.rank())
    optimizer.zero_grad()
    (loss := (model(inputs)[:, 0] - targets).square().mean() / 2).backward()
    return loss


def compute(slowness):
    """Simulated ranks take turns, so one is slower if it passes more of them."""
    for _ in range(4 * slowness):
        current().engine.progress.poll_once()


def fit(model, optimizer, steps, slowness=0):
    rate = optimizer.defaults["lr"]
    while (step := optimizer.steps_taken) < steps:
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 - 2 * step / steps)
        backward(model, optimizer)
        compute(slowness)
        optimizer.step(samples=COUNTS[bf.rank() % 3])
    return bf.averaged_state_dict(model)["weight"][0]


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


def test_the_weights_matter():
    assert error(optimum(weights=[1, 1, 3]), optimum()) > 0.5


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (SGD, {}),
        (ADAM, {}),
        (ADAM, {"compression": "1bit"}),
        (ADAM, {"algorithm": "gradient_allreduce"}),
        (ADAM, {"compression": "auto"}),
        (SGD, {**TEXTBOOK, "topology": "full", "outer_optimizer": nesterov}),
        *under_stress(
            (ADAM, {"algorithm": "atc", "topology": "ring", "compression": "bf16"}),
            (ADAM, {"algorithm": "gradient_allreduce", "compression": "8bit"}),
            (SGD, {"local_steps": 2, "delay": 1}),
            (SGD, {"algorithm": "gradient_tracking"}),
            (SGD, {"algorithm": "exact_diffusion"}),
            (SGD, {"algorithm": "push_diging", "topology": "star"}),
        ),
    ],
    ids=lambda each: each.func.__name__ if callable(each) else str(list(each.values()))[:28],
)
def test_batches_of_24_24_and_8_give_the_optimum_of_the_pooled_data(make, options):
    results = bf.simulate(lambda: fit(*set_up(make, **options), 300), 3)
    assert error(results[0], optimum()) < 0.02


@pytest.mark.parametrize("options", [{"algorithm": "gradient_allreduce"}, {"algorithm": "atc"}])
@pytest.mark.parametrize("has_closure", [False, True])
def test_each_step_is_that_of_the_pooled_batch(options, has_closure):
    def main():
        topology = {"topology": "full", **TEXTBOOK} if options["algorithm"] == "atc" else {}
        model, optimizer = set_up(**options, **topology)
        for _ in range(3):
            if has_closure:
                optimizer.step(partial(backward, model, optimizer), samples=COUNTS[bf.rank()])
            else:
                optimizer.set_samples(torch.tensor(COUNTS[bf.rank()]))
                backward(model, optimizer)
                optimizer.step()
        return model.weight.detach()[0], optimizer.gossip_stats()["weight"]

    inputs, targets = map(torch.cat, zip(*map(data_of, range(3)), strict=True))
    expected = torch.zeros(4, dtype=torch.float64)
    for _ in range(3):
        expected -= 0.2 * inputs.T @ (inputs @ expected - targets) / len(inputs)
    for (result, weight), count in zip(bf.simulate(main, 3), COUNTS, strict=True):
        assert error(result, expected) < 1e-3  # Gossip rounds the weights to three decimals.
        assert weight == pytest.approx(count * 3 / 56, rel=1e-3)


def test_the_corrections_sum_to_zero_although_the_ranks_gains_differ():
    def main():
        model, optimizer = set_up(ADAM)
        for _ in range(30):
            backward(model, optimizer)
            optimizer.step()
        own = optimizer.state_dict()["bluefog"]["own corrections"]["drift"][0]
        assert bf.allreduce(own).norm() < 1e-6 * own.norm()

    bf.simulate(main, 3)


def test_a_line_search_sees_the_pooled_loss():
    def main():
        make = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")
        model, optimizer = set_up(make, algorithm="gradient_allreduce")
        optimizer.step(partial(backward, model, optimizer), samples=COUNTS[bf.rank()])
        return model.weight.detach()[0]

    assert error(bf.simulate(main, 3)[0], optimum()) < 1e-4


@pytest.mark.parametrize("options", [{}, {"compression": "1bit"}])
def test_equal_counts_change_no_bit(options):
    def main(samples):
        model, optimizer = set_up(ADAM, **options)
        for _ in range(40):
            backward(model, optimizer)
            optimizer.step(samples=samples)
        return model.weight.detach()

    for results in zip(*(bf.simulate(partial(main, x), 3) for x in (None, 7)), strict=True):
        same(*results)


@pytest.mark.parametrize("topology", ["base2", "ring", "directed_ring"])
def test_the_weights_follow_a_change_of_the_batches_without_a_jump(topology):
    def main():
        model, optimizer = set_up(topology=topology, **TEXTBOOK)
        weights = []
        for step in range(400):
            model.weight.grad = torch.ones_like(model.weight)
            optimizer.step(samples=4 if step < 20 else 100 * (1 + 2 * (bf.rank() == 0)))
            weights.append(model.weight.grad[0, 0].item())
        return weights

    weights = torch.tensor(bf.simulate(main, 6))
    assert weights[:, :20].eq(1).all() and weights.mean(0).max() <= 2.01
    torch.testing.assert_close(weights[:, -1], torch.tensor([2.25] + [0.75] * 5), rtol=0.02, atol=0)


@pytest.mark.parametrize("options", [{}, {"algorithm": "gradient_allreduce"}, {"delay": 1}])
def test_a_resumed_run_has_the_same_bits(tmp_path, options):
    def main(first, last):
        model, optimizer = set_up(ADAM, **options)
        if first:
            bf.load_checkpoint(tmp_path, model, optimizer)
        for step in range(first, last):
            backward(model, optimizer)
            optimizer.step(samples=COUNTS[bf.rank()] + step % 5)
        bf.save_checkpoint(tmp_path, model, optimizer)
        return model.weight.detach()

    expected = bf.simulate(partial(main, 0, 30), 3)
    bf.simulate(partial(main, 0, 11), 3)
    same(torch.stack(bf.simulate(partial(main, 11, 30), 3)), torch.stack(expected))


@pytest.mark.parametrize("options", [{}, {"algorithm": "gradient_allreduce"}])
def test_ranks_that_come_and_go_get_their_weights(options):
    def main():
        model, optimizer = set_up(ADAM, **options)
        return fit(model, optimizer, 400), optimizer.gossip_stats()["weight"]

    faults = [bf.Fault("kill", rank=0, after_messages=60), bf.Fault("join", 3, after_messages=150)]
    _, *results = bf.simulate(main, 4, faults=faults)
    assert error(results[0][0], optimum([1, 2, 3])) < 0.02
    assert [each for _, each in results] == pytest.approx([9 / 7, 3 / 7, 9 / 7], rel=0.02)


@pytest.mark.parametrize("options", [{"topology": "full"}, {"algorithm": "gradient_allreduce"}])
def test_a_rank_without_any_batch_takes_part(options):
    def main():
        model, optimizer = set_up(**options, **TEXTBOOK)
        with optimizer.join():
            for _ in range(100 if bf.rank() else 0):
                backward(model, optimizer)
                optimizer.step(samples=COUNTS[bf.rank()])
        return bf.averaged_state_dict(model)["weight"][0]

    limit = 0.3 if "topology" in options else 1e-4  # Gossip's bias at this rate.
    assert error(bf.simulate(main, 3)[0], optimum([1, 2])) < limit


@pytest.mark.parametrize(
    ("samples", "kind"), [(-1, ValueError), (torch.nan, ValueError), ("8", TypeError)]
)
def test_a_bad_count_is_refused(samples, kind):
    with pytest.raises(kind, match="samples must be"):
        bf.simulate(lambda: set_up()[1].step(samples=samples), 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"algorithm": "gradient_allreduce"}, "gradients of all ranks"),
        ({"algorithm": "gradient_tracking"}, "equally many updates"),
        ({"hierarchical": True}, "all of its ranks at once"),
    ],
)
def test_extra_steps_are_refused_where_the_ranks_must_keep_in_step(options, reason):
    with pytest.raises(ValueError, match=reason):
        bf.simulate(lambda: set_up(extra_steps=3, **options), 2)


SLOWNESS = [1, 2, 4]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "1bit"},
        {"compression": "auto"},
        *under_stress(
            {"compression": "4bit", "topology": "full"},
            {"compression": "lowrank"},
            {"algorithm": "atc", "compression": "sign"},
            {"local_steps": 2, "fragments": 2},
            {"global_average_every": 3},
        ),
    ],
    ids=str,
)
def test_a_fast_rank_takes_extra_steps_and_all_of_its_samples_count(options):
    def main():
        model, optimizer = set_up(partial(SGD, lr=0.03), extra_steps=20, **options)
        updates = []
        optimizer.optimizer.register_step_post_hook(lambda *_: updates.append(1))
        result = fit(model, optimizer, 300, SLOWNESS[bf.rank()])
        return result, len(updates), optimizer.steps_taken

    results, updates, steps = zip(*bf.simulate(main, 3), strict=True)
    assert steps == (300,) * 3 and updates[0] > 1.5 * updates[1] > 2.2 * updates[2]
    assert error(results[0], optimum(weights=updates)) < 0.04 < error(results[0], optimum()) / 4


def test_extra_steps_have_a_limit_and_leave_the_collective_calls_in_step(tmp_path):
    def main():
        model, optimizer = set_up(extra_steps=2, compression="1bit")
        sampler, runs = bf.ElasticSampler(1000, 2, shuffle=False, endless=True), [0]
        for _ in sampler:
            backward(model, optimizer)
            compute(10 if bf.rank() else 1)
            optimizer.step()
            runs[-1] += 1
            if bf.stop_requested():
                break
            if not optimizer.took_extra_step:
                runs.append(0)
                if optimizer.steps_taken % 4 == 0:
                    bf.save_checkpoint(tmp_path, model, optimizer)
                if (bf.rank(), optimizer.steps_taken) == (1, 6):
                    bf.request_stop()
        assert sampler.state_dict()["starts"] == [4 * sum(runs)]
        return optimizer.steps_taken, max(runs)

    (steps, longest), (slow_steps, _) = bf.simulate(main, 2)
    assert 6 < steps == slow_steps < 20 and longest == 3


def test_extra_steps_go_on_while_ranks_come_and_go():
    def main():
        model, optimizer = set_up(partial(SGD, lr=0.03), extra_steps=20, compression="1bit")
        fit(model, optimizer, 200, SLOWNESS[bf.rank()])
        return bf.live_ranks(), bf.consensus_distance(model), optimizer.gossip_stats()["updates"]

    results = bf.simulate(main, 3, faults=[bf.Fault("kill", 1, 40, restart_after=60)])
    lives, distances, updates = zip(*results, strict=True)
    assert lives == ([0, 1, 2],) * 3 and max(distances) < 0.02 and updates[0] > 2 * updates[2]
