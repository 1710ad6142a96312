"""Exchanges that outlast a step: `delay`, `fragments`, and an outer optimizer with compression."""

import itertools

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import close, mine, of_all, of_rank, same
from tests.support.dense import nesterov
from tests.support.everywhere import everywhere_with_a_compiler
from tests.support.internals import set_hosts
from tests.support.parts import under_stress
from tests.support.rules import check_against_the_dense_model, resting, wrapped
from tests.support.training import bytes_sent

TIMINGS = [
    {"delay": 2, "local_steps": 3},
    {"fragments": 3, "local_steps": 4},
    {"delay": 2, "fragments": 3, "local_steps": 3},
]


@pytest.mark.parametrize("compression", [None, "bf16", "1bit", bf.Sign()], ids=str)
@pytest.mark.parametrize("rule", [{}, {"algorithm": "atc"}, {"outer_optimizer": nesterov}])
def test_all_combinations_follow_the_dense_equation(compression, rule):
    def main():
        options = rule | ({"compression": compression} if compression else {})
        options["topology"] = "ring" if isinstance(compression, bf.Compressor) else "base2"
        for timing, is_hierarchical in zip(TIMINGS, itertools.cycle([True, False])):
            extra = {"hierarchical": is_hierarchical, "global_average_every": 3, **timing}
            check_against_the_dense_model(12, [0, 0, 1, 1, 2], True, 14, **options, **extra)

    bf.simulate(main, 5, ranks_per_machine=2)


@everywhere_with_a_compiler
def test_large_fragments_in_flight():
    real_hosts = set_hosts("aabb")
    check_against_the_dense_model(30_000, None, **TIMINGS[2])
    options = {"compression": "4bit", "hierarchical": True, "outer_optimizer": nesterov}
    check_against_the_dense_model(900, [0, 0, 1, 1], **TIMINGS[2], **options)
    set_hosts(real_hosts)


@pytest.mark.parametrize(
    ("topology", "options"),
    [
        *((name, {}) for name in ("ring", "hypercube", "exponential", "equi_static", "base2")),
        ("full", {"delay": 1}),
        ("ring", {"hierarchical": True, "compression": "bf16"}),
    ],
)
@pytest.mark.parametrize("lost", [7, *under_stress(None)])
def test_outer_momentum_is_stable_on_every_topology(topology, options, lost):
    """One local step at a rate of 1 is the worst case: as with many, a rank forgets its start."""

    def main():
        model = torch.nn.ParameterList([torch.zeros(()).double()])
        inner, spreads = torch.optim.SGD(model, lr=1), []
        optimizer = bf.DistributedOptimizer(
            inner, model, outer_optimizer=nesterov, topology=topology, **options
        )
        for _ in range(90):
            model[0].grad = model[0].detach() - (-1) ** bf.rank() * bf.rank()
            optimizer.step()
            spreads.append(model[0].abs().item())
        return max(spreads[-6:])

    faults = lost and [bf.Fault("kill", lost, after_messages=20)]
    assert max(filter(None, bf.simulate(main, 8, ranks_per_machine=1, faults=faults))) < 12


def test_the_outer_momentum_survives_when_a_layer_is_unfrozen():
    def main(unfreezes):
        model = layers(3, 3)
        model[0].requires_grad_(False)
        inner = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer = bf.DistributedOptimizer(inner, model, outer_optimizer=nesterov)
        for index in range(6):
            model[0].requires_grad_(unfreezes and index >= 3)
            noisy_step(model, optimizer, index)
        return model[1].detach()

    bf.simulate(lambda: same(main(True), main(False)), 2)


@pytest.mark.parametrize("delay", [1, 3])
def test_a_rank_trains_on_for_the_delay_before_it_needs_its_peer(delay):
    def main():
        model, optimizer = resting(mine(6), delay=delay)
        for index in range(2 * delay + 2):
            # Rank 1 takes no step at all until rank 0 is about to apply the first exchange.
            if index == (2 * delay + 1 if bf.rank() == 0 else 0):
                bf.barrier()
            optimizer.step()
        close(torch.cat(list(model)).detach(), of_all(6).mean(0))

    bf.simulate(main, 2)


def test_fragments_use_the_link_evenly():
    def main():
        model = torch.nn.ParameterList(list(mine(8, 1000)))
        optimizer, sent = wrapped(model, {"fragments": 4, "local_steps": 8}), []
        for _ in range(16):
            before = bytes_sent()
            optimizer.step()
            sent.append(round((bytes_sent() - before) / 8000))
        return sent

    assert bf.simulate(main, 2) == [[0, 2] * 8] * 2


def test_the_mean_is_right_while_exchanges_are_in_flight_and_after_a_new_optimizer():
    def main():
        model, optimizer = resting(mine(20_000), delay=2, fragments=2, compression="1bit")
        for index in range(12):
            optimizer.step()
            with bf.averaged(model):
                close(torch.cat(list(model)).detach(), of_all(20_000).mean(0))
            if index == 6:
                optimizer = wrapped(model, {"delay": 1})

    bf.simulate(main, 3)


@everywhere_with_a_compiler
def test_one_rank_alone_may_take_its_state_while_large_fragments_are_in_flight():
    results = []
    for looks in (False, bf.rank() == 0):
        model, optimizer = resting(mine(600_000), delay=2, fragments=2)
        for _ in range(6):
            optimizer.step()
            if looks:
                optimizer.state_dict()
            bf.barrier()
        optimizer.state_dict()
        results.append(torch.cat(list(model)).detach())
    same(*results)


def layers(*sizes):
    values = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0))
    return torch.nn.ParameterList(each.clone() for each in values.split(sizes))


def noisy_step(model, optimizer, index):
    """Give all layers but the first a gradient that differs between the ranks."""
    for place, each in enumerate(model):
        noise = of_rank(bf.rank(), len(each), seed=index).float() * bool(place)
        each.grad = noise / noise.abs().max().clamp(min=1) if each.requires_grad else None
    optimizer.step()


@pytest.mark.parametrize("options", [{"outer_optimizer": nesterov}, {"compression": "1bit"}])
@pytest.mark.parametrize("sizes", [(500, 500, 500), (900, 100, 200)])
def test_a_layer_that_is_unfrozen_gets_no_other_layers_state(options, sizes):
    def main(looks):
        model = layers(*sizes)
        model[0].requires_grad_(False)
        inner = torch.optim.SGD(model.parameters(), lr=0.01)
        timing = {"fragments": 3, "local_steps": 3, "delay": 2}
        optimizer = bf.DistributedOptimizer(inner, model, **timing, **options)
        for index in range(18):
            model[0].requires_grad_(index >= 7)
            noisy_step(model, optimizer, index)
            if looks:
                optimizer.state_dict()
            assert bf.consensus_distance(model) < 1
        same(model[0].detach(), layers(*sizes)[0].detach())
        return torch.cat(list(model)).detach()

    bf.simulate(lambda: same(main(False), main(True)), 2)


@pytest.mark.parametrize("load_at", [5, 7])
def test_the_references_restart_after_a_load_that_an_exact_mean_follows(load_at):
    def main():
        model = layers(1, 5000)
        inner = torch.optim.SGD(model.parameters(), lr=0.01)
        options = {"compression": "1bit", "delay": 1, "global_average_every": 2}
        optimizer = bf.DistributedOptimizer(inner, model, **options)
        for index in range(16):
            if index == load_at:
                model.load_state_dict(layers(1, 5000).state_dict() | {"1": torch.arange(5000.0)})
            noisy_step(model, optimizer, index)
            assert bf.consensus_distance(model) < 2

    bf.simulate(main, 2)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"delay": -1}, "delay"),
        ({"fragments": 0}, "fragments"),
        ({"fragments": 10**9}, "at most 1024"),
        ({"delay": 2, "local_steps": 2}, "local_steps must be at least 3"),
        ({"delay": 3, "local_steps": 2, "outer_optimizer": nesterov}, "at least 3"),
        ({"delay": 2, "local_steps": 2, "algorithm": "gradient_tracking"}, "at least 3"),
        ({"fragments": 2, "algorithm": "gradient_allreduce"}, "takes no fragments"),
    ],
)
def test_bad_options(options, text):
    with pytest.raises(ValueError, match=text):
        bf.simulate(lambda: resting(mine(4), **options), 2)
