"""The two-stage mean: of gradients, and of changes against one common reference."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import bluefog_lite as bf
from bluefog_lite.compute import rotation
from tests.support.data import mine, of_all, of_rank, same
from tests.support.dense import nesterov
from tests.support.everywhere import everywhere
from tests.support.internals import sleep
from tests.support.training import (
    ALLREDUCE,
    Quadratic,
    assert_alike_on_all_ranks,
    bytes_sent,
    descend,
    exchanges,
    flat,
    seeded,
)

UNIT = 2e-3  # A reference in 16 bits is this precise for the values of `Quadratic`.


def wrapped(model, lr=0.1, **options):
    inner = torch.optim.SGD(model.parameters(), lr=lr)
    return bf.DistributedOptimizer(inner, model, gain=False, drift_correction=False, **options)


def with_means(model, compression="4bit", **options):
    return wrapped(model, algorithm=ALLREDUCE, compression=compression, **options)


def on_full(model, compression="1bit", **options):
    return wrapped(model, topology="full", compression=compression, **options)


def error_of_the_gradient(model):
    """Run a backward pass of `Quadratic`, and return the relative error of the mean gradient."""
    model.zero_grad()
    model().backward()
    exact = flat(model) - of_all(len(model.target), seed=1).mean(0)
    found = torch.cat([each.grad for each in model.parts])
    same(found, bf.broadcast(found, 0))
    return (found - exact).norm() / exact.norm()


def distance_from(values, model):
    return (flat(model) - values).abs().max()


@everywhere
def test_large_gradients_have_the_error_of_their_bits():
    for compression, most in [("2bit", 0.45), ("4bit", 0.13), ("8bit", 0.012)]:
        _optimizer = with_means(model := Quadratic(600_000).float(), compression)
        assert error_of_the_gradient(model) < most


@pytest.mark.parametrize("size", [4, 13])
def test_four_bits_take_a_seventh_of_the_bytes_of_a_ring(size):
    def main():
        _optimizer = with_means(model := Quadratic(120_000).float())
        before = bytes_sent()
        model().backward()
        return bytes_sent() - before

    assert max(bf.simulate(main, size)) < 2 * (size - 1) / size * 480_000 / 7.5


def test_over_a_network_each_slice_fits_inside_its_message(monkeypatch):
    def main():
        _optimizer = with_means(model := Quadratic(600_000).float())
        with monkeypatch.context() as patch:
            bf.barrier()
            if bf.rank() == 0:
                patch.delattr("bluefog_lite.engine.wire.link.Link.add_pending")
            model().backward()
        bf.barrier()
        assert exchanges() == 2 and error_of_the_gradient(model) < 0.14

    bf.simulate(main, 3, ranks_per_machine=1)


def test_buckets_start_during_the_backward_pass(monkeypatch):
    def main():
        model, started = nn.Sequential(*(nn.Linear(20, 20, bias=False) for _ in range(3))), []
        _optimizer = with_means(model)
        model[0].weight.register_hook(lambda _: started.append(exchanges()))
        model(torch.ones(20)).sum().backward()
        return started

    monkeypatch.setenv("BLUEFOG_FUSION_THRESHOLD", "1000")
    assert bf.simulate(main, 2) == [[2], [2]]


@pytest.mark.parametrize(("size", "ranks_per_machine"), [(6, 3), (5, 2)])
def test_with_hierarchy_one_message_leaves_each_machine(size, ranks_per_machine):
    def main():
        _optimizer = with_means(model := Quadratic(30_000).float(), hierarchical=True)
        others = [r for r in range(size) if r // ranks_per_machine != bf.machine_rank()]
        before = bf.stats()
        model().backward()
        sent = [bf.stats()[r].bytes_sent if r in bf.stats() else 0 for r in others]
        assert error_of_the_gradient(model) < 0.14
        return sum(sent) - sum(before[r].bytes_sent for r in others if r in before)

    machines = -(-size // ranks_per_machine)
    assert sum(bf.simulate(main, size, ranks_per_machine=ranks_per_machine)) < (
        2 * (machines - 1) * 120_000 / 7
    )


def test_odd_parameters_and_gradients():
    def main():
        model = nn.Module()
        model.table = nn.Embedding(12, 16, sparse=True)
        model.unused, model.rare = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
        model.odd = nn.ParameterList(
            [mine(9, 40).T, mine(70).bfloat16(), mine(70).half(), torch.ones(0), mine(1)[0]]
        )
        _optimizer = with_means(seeded(model), "8bit")
        loss = model.table(torch.tensor([bf.rank()])).sum() + sum(x.sum() for x in model.odd)
        (loss + (model.rare.sum() if bf.rank() else 0)).backward()
        assert model.unused.grad is None
        assert model.table.weight.grad.coalesce().indices().tolist() == [[0, 1, 2]]
        for each, mean in [(model.rare, 2 / 3), *((x, 1) for x in model.odd)]:
            torch.testing.assert_close(each.grad, torch.full_like(each, mean), atol=0.1, rtol=0)

    bf.simulate(main, 3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(bad):
    def main():
        optimizer = with_means(model := Quadratic(900).float(), "2bit")
        scaler, before = torch.amp.GradScaler("cpu", 8.0), flat(model)
        scaler.scale(model() + model.parts[1][7] * (bad if bf.rank() == 1 else 0)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4 and flat(model).equal(before)

    bf.simulate(main, 3)


def test_ranks_that_count_other_steps_agree_on_the_signs():
    def main():
        optimizer = with_means(model := Quadratic(900))
        old = copy.deepcopy(optimizer.state_dict())
        descend(model, optimizer, 3)
        if bf.rank() == 1:
            optimizer.load_state_dict(old)
        for cost in (2, 1):
            before = exchanges()
            assert error_of_the_gradient(model) < 0.16 and exchanges() == before + cost
            optimizer.step()
        with optimizer.join():
            descend(model, optimizer, 2 + bf.rank())
        assert_alike_on_all_ranks(model)
        assert error_of_the_gradient(model) < 0.2

    bf.simulate(main, 3)


@pytest.mark.parametrize("compression", ["1bit", "sparse:0.1", "bf16", bf.Int8()])
def test_gradients_refuse_other_compression(compression):
    with pytest.raises(ValueError, match='takes no compression other than "2bit"'):
        bf.simulate(lambda: with_means(Quadratic(3), compression), 1)


STREAMING = {"outer_optimizer": nesterov, "local_steps": 3, "delay": 1, "fragments": 2}
KINDS = {"gradients": with_means, "changes": on_full}
KINDS["outer"] = lambda model: on_full(model, "2bit", lr=0.02, **STREAMING)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_and_another_implementation_give_the_same_bits(kind, tmp_path, monkeypatch):
    def main(is_resumed):
        optimizer = KINDS[kind](model := Quadratic(900).float())
        if is_resumed:
            bf.load_checkpoint(tmp_path / "saved", model, optimizer)
        else:
            descend(model, optimizer, 6)
            bf.save_checkpoint(tmp_path / "saved", model, optimizer)
        descend(model, optimizer, 6)
        return flat(model)

    expected = bf.simulate(lambda: main(False), 3)
    monkeypatch.setattr(rotation, "_has_kernels", lambda rows: rotation.NATIVE and bf.rank() == 1)
    same(torch.stack(bf.simulate(lambda: main(True), 3)), torch.stack(expected))


@pytest.mark.parametrize("after", [*range(45, 60, 2), 200])
def test_replicas_stay_identical_while_a_rank_dies_and_returns(after):
    def main():
        optimizer = with_means(model := Quadratic(900).float())
        seen, alive = {}, set()
        for step in range(optimizer.steps_taken, 25):
            descend(model, optimizer, 1)
            seen[step] = flat(model)
            alive.add(len(bf.live_ranks()))
        return seen, alive

    fault = bf.Fault("kill", after % 4, after, restart_after=20)
    results = bf.simulate(main, 4, faults=[fault])
    whole, alive = results[fault.rank - 1]
    assert alive == {3, 4}
    assert all(x.equal(whole[step]) for seen, _ in results for step, x in seen.items())


@pytest.mark.parametrize("compression", ["1bit", "2bit", "8bit"])
@pytest.mark.parametrize("options", [{}, {"algorithm": "atc", "delay": 1, "fragments": 2}])
def test_a_common_reference_brings_the_ranks_to_their_mean(compression, options):
    def main():
        optimizer = on_full(model := Quadratic(3000).float(), compression, **options)
        start = flat(model)
        for part, noise in zip(model.parts, mine(3, 1000, seed=2).float(), strict=True):
            part.grad = noise
        optimizer.step()
        optimizer.zero_grad()
        before = bytes_sent()
        for _ in range(40):
            optimizer.step()
        assert distance_from(start - 0.1 * of_all(3, 1000, seed=2).mean(0).flatten(), model) < UNIT
        assert bytes_sent() - before < 40 * 2.1 * 3000 * int(compression[0]) / 8

    bf.simulate(main, 5)


@everywhere
def test_a_common_reference_overlaps_the_pass():
    optimizer = on_full(model := Quadratic(600_000).float(), "4bit")
    mean, target = flat(model), of_all(600_000, seed=1).mean(0)
    for _ in range(3):
        before, mean = exchanges(), mean.lerp(target, 0.1)
        optimizer.zero_grad()
        loss = model()
        assert exchanges() > before
        loss.backward()
        optimizer.step()
    assert (bf.allreduce(flat(model)) - mean).std() < 0.2


def test_a_compressed_outer_optimizer_follows_the_exact_one():
    def main(compression):
        optimizer = on_full(model := Quadratic(900).float(), compression, lr=0.02, **STREAMING)
        start = flat(model)
        descend(model, optimizer, 30)
        return bf.allreduce(flat(model)) - start

    exact, found = (bf.simulate(lambda c=c: main(c), 4)[0] for c in (None, "2bit"))
    assert (found - exact).norm() < 0.05 * exact.norm()


def test_after_an_outer_step_the_replicas_differ_only_by_what_is_still_to_be_sent():
    def main():
        outer = {"outer_optimizer": lambda x: torch.optim.SGD(x, lr=1.0), "local_steps": 2}
        optimizer = on_full(model := Quadratic(3000).float(), "2bit", **outer)
        start, gradients = flat(model), of_all(3, 1000, seed=2)
        for part, gradient in zip(model.parts, gradients[bf.rank()].float(), strict=True):
            part.grad = gradient
        for _ in range(12):
            optimizer.step()
        apart = (flat(model) - bf.allreduce(flat(model))).std()
        assert apart < 0.45 * 0.2 * gradients.std()  # That is the error of one period's message.
        optimizer.zero_grad()
        for _ in range(30):
            optimizer.step()
        assert distance_from(start - 1.2 * gradients.mean(0).flatten(), model) < 2 * UNIT

    bf.simulate(main, 4)


@pytest.mark.parametrize("mishap", ["old state", "new values", "NaN", "other topology", "no start"])
def test_the_ranks_find_a_common_reference_again(mishap):
    def main():
        bf.set_topology("full")
        model = Quadratic(900).float()
        optimizer = wrapped(model, compression="2bit", broadcast=mishap != "no start")
        descend(model, optimizer, 2)
        old = copy.deepcopy(optimizer.state_dict())
        descend(model, optimizer, 2)
        if mishap == "other topology":
            bf.set_topology("ring")
            descend(model, optimizer, 4)
            bf.set_topology("full")
        elif bf.rank() == 1 and mishap == "old state":
            optimizer.load_state_dict(old)
        elif bf.rank() == 1 and mishap == "new values":
            model.load_state_dict(Quadratic(900).state_dict())
        elif bf.rank() == 1 and mishap == "NaN":
            model.parts[0].data[5] = torch.nan
        descend(model, optimizer, 4)
        optimizer.zero_grad()
        before = bytes_sent()
        for _ in range(20):
            optimizer.step()
        assert bytes_sent() - before < 20 * 900
        assert distance_from(bf.allreduce(flat(model)), model) < UNIT

    bf.simulate(main, 4)


@pytest.mark.parametrize(("head", "local_steps"), [(0, 1), (3000, 1), (0, 5), (3000, 5)])
@pytest.mark.parametrize("event", ["start", "unfreezing"])
def test_a_common_reference_takes_16_bits_and_only_what_differs_is_sent(event, head, local_steps):
    def main():
        model = nn.ParameterList([of_rank(0, 40_960).float(), mine(head + 1)[1:].float()])
        model[0].requires_grad_(event == "start")
        model.append(torch.ones(3))
        optimizer = on_full(model, broadcast=False, local_steps=local_steps)
        for _ in range(0 if event == "start" else 3 * local_steps):
            optimizer.step()
        model[0].requires_grad_()
        mean, before = bf.allreduce(flat(model)), bytes_sent()
        for _ in range(4 * local_steps):
            optimizer.step()
        sent = (bytes_sent() - before) / (4 * len(mean))
        sends_all = local_steps > 1 and (head or event != "start")  # Rare rounds must not be lost.
        assert sent < 4 * 0.06 + (0.75 if sends_all else 0.05 * bool(head))
        assert distance_from(mean, model) < 2 * UNIT
        kept = tree_leaves(optimizer.state_dict()["bluefog"]["pipeline"]["codec"])
        assert sum(x.nbytes for x in kept if torch.is_tensor(x)) < 0.8 * 4 * len(mean)

    bf.simulate(main, 4)


@pytest.mark.parametrize("loading", [[0], [0, 1, 2]])
def test_a_common_reference_mixes_though_the_script_loads_weights_in_every_step(loading):
    def main():
        optimizer = on_full(model := Quadratic(900).float(), broadcast=False)
        for _ in range(8):
            if bf.rank() in loading:
                model.load_state_dict({name: x + 1e-3 for name, x in model.state_dict().items()})
            optimizer.step()
        assert distance_from(bf.allreduce(flat(model)), model) < 0.01

    bf.simulate(main, 3)


def test_float64_stays_precise_on_the_full_graph():
    def main():
        optimizer = on_full(model := Quadratic(300), "8bit", broadcast=False)
        for _ in range(12):
            optimizer.step()
        assert distance_from(of_all(300).mean(0), model) < 1e-10

    bf.simulate(main, 3)


def test_a_run_that_was_saved_with_links_on_the_full_graph_keeps_them():
    def main():
        links = bf.topology.build("full", 3)
        first = wrapped(expected := Quadratic(900).float(), compression="1bit", topology=links)
        descend(expected, first, 3)
        model, state = copy.deepcopy(expected), copy.deepcopy(first.state_dict())
        del state["bluefog"]["corrections"]
        for _ in range(2):  # The second state is one that this version has saved.
            optimizer = on_full(model := copy.deepcopy(model), broadcast=False)
            optimizer.load_state_dict(state)
            descend(model, optimizer, 2)
            state = copy.deepcopy(optimizer.state_dict())
        descend(expected, first, 4)
        same(flat(model), flat(expected))

    bf.simulate(main, 3)


@pytest.mark.parametrize("kind", ["changes", "outer"])
@pytest.mark.parametrize("after", [60, 63, 66])
def test_a_newcomer_takes_over_the_common_reference(kind, after):
    def main():
        optimizer, most = KINDS[kind](model := Quadratic(30_000).float()), 0
        while optimizer.steps_taken < 45:
            before, size = bytes_sent(), len(bf.live_ranks())
            descend(model, optimizer, 1)
            sleep(0.01)
            if size == len(bf.live_ranks()):  # A newcomer's donor sends it a whole model.
                most = max(most, bytes_sent() - before)
        assert most < 40_000 and len(bf.live_ranks()) == 4
        assert (flat(model) - bf.allreduce(flat(model))).std() < 3

    bf.simulate(main, 4, faults=[bf.Fault("kill", 2, after, restart_after=10)])
