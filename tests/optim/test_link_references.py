"""Compressed gossip against a reference for each link."""

import copy
import itertools

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import close, mine, of_all, of_rank, same
from tests.support.everywhere import everywhere
from tests.support.quantizing import FORMATS
from tests.support.rules import check_against_the_dense_model, resting, step, wrapped
from tests.support.training import TEXTBOOK, Quadratic, bytes_sent, exchanges


@pytest.mark.parametrize(
    ("size", "topology"), [(1, "base2"), (5, "base2"), (7, "base3"), (5, "star"), (2, "full")]
)
def test_the_dense_equation_on_any_symmetric_schedule(size, topology):
    def main():
        for compression, broadcast in zip(FORMATS, itertools.cycle([True, False])):
            options = {"compression": compression, "topology": topology}
            check_against_the_dense_model(40, None, broadcast, **options)

    bf.simulate(main, size)


@pytest.mark.parametrize(("size", "ranks_per_machine"), [(3, 3), (4, 2), (8, 3)])
def test_the_dense_equation_between_machines(size, ranks_per_machine):
    def main():
        machines = [rank // ranks_per_machine for rank in range(size)]
        options = {"compression": "1bit", "hierarchical": True}
        check_against_the_dense_model(601, machines, True, **options)
        extra = {"local_steps": 2, "global_average_every": 3, "algorithm": "atc"}
        check_against_the_dense_model(23, machines, False, 12, **options, **extra)

    bf.simulate(main, size, ranks_per_machine=ranks_per_machine)


@everywhere
def test_large_messages_in_float32_overlap_the_pass_and_keep_the_mean():
    model = Quadratic(600_000).float()
    optimizer = wrapped(model, {"compression": "1bit"})
    mean, target = of_all(600_000).mean(0), of_all(600_000, seed=1).mean(0)
    for _ in range(4):
        before, mean = exchanges(), mean.lerp(target, 0.1)
        optimizer.zero_grad()
        loss = model()
        assert exchanges() == before + 1
        loss.backward()
        optimizer.step()
    assert (bf.allreduce(model.x().detach()) - mean).abs().max() < 2e-5


@pytest.mark.parametrize(
    ("compression", "ratio", "rounds"),
    [("1bit", 26, 80), ("2bit", 14, 80), ("4bit", 7.5, 20), ("sparse:0.1", 9.9, 200)],
)
def test_few_bytes_bring_the_ranks_to_their_exact_mean(compression, ratio, rounds):
    def main():
        options = {"compression": compression, "broadcast": True, **TEXTBOOK}
        model, optimizer = resting(torch.zeros(25_600), **options)
        model[0].grad, model[1].grad = mine(25_600).float().tensor_split(2)
        before = bytes_sent()
        for _ in range(rounds):
            optimizer.step()
            optimizer.zero_grad()
        assert (bytes_sent() - before) * ratio < rounds * 4 * 25_600
        assert (torch.cat(list(model)) + 0.1 * of_all(25_600).mean(0)).abs().max() < 1e-4

    bf.simulate(main, 4)


@pytest.mark.parametrize("event", ["an old state", "no state", "a new graph", "a new layer"])
def test_references_that_no_longer_agree_are_repaired(event):
    def main():
        model, optimizer = resting(mine(600), compression="1bit")
        model[1].requires_grad_(event != "a new layer")
        optimizer = wrapped(model, {"compression": "1bit", **TEXTBOOK})
        for index in range(70):
            if index == 2:
                old = copy.deepcopy(optimizer.state_dict()["bluefog"]["pipeline"])
            if index == 6 and bf.rank() == 1 and "state" in event:
                state = optimizer.state_dict()
                state["bluefog"]["pipeline"] = old if event == "an old state" else {}
                optimizer.load_state_dict(state)
            if index == 6 and event == "a new graph":
                bf.set_topology(bf.topology.build("full", 4))  # The name has a common reference.
            if index == 6:
                model[1].requires_grad_()
            for each in model:
                each.grad = (index < 6) * each.detach() if each.requires_grad else None
            optimizer.step()
            if index == 5:
                mean = bf.allreduce(torch.cat(list(model)).detach())
        close(bf.allreduce(torch.cat(list(model)).detach()), mean)
        assert bf.consensus_distance(model) < 1e-2

    bf.simulate(main, 4)


@pytest.mark.parametrize("after", [20, 23, 30])
def test_the_survivors_of_a_loss_agree_and_keep_their_mean(after):
    def main():
        model, optimizer = resting(mine(600), compression="1bit")
        for index in range(80):
            optimizer.step()
            if index == 35:
                assert len(bf.live_ranks()) == 4
                mean = bf.allreduce(torch.cat(list(model)).detach())
        close(bf.allreduce(torch.cat(list(model)).detach()), mean)
        assert bf.consensus_distance(model) < 1e-2  # It was about 200.

    assert len(bf.simulate(main, 5, faults=[bf.Fault("kill", 1, after)])) == 5


@pytest.mark.parametrize("saved_after", [0, 1, 4])
@pytest.mark.parametrize(
    "extra", [{}, {"hierarchical": True}, {"delay": 2, "fragments": 3, "hierarchical": True}]
)
def test_a_resumed_run_has_the_same_bits(tmp_path, saved_after, extra):
    def main():
        models = [Quadratic(700).float() for _ in range(3)]
        options = {"compression": "1bit", "broadcast": True, **extra}
        undisturbed, saved, resumed = (wrapped(model, options) for model in models)
        step(models[2], resumed, 0.3)
        for _ in range(saved_after):
            step(models[0], undisturbed, 0.1), step(models[1], saved, 0.1)
        bf.save_checkpoint(tmp_path, models[1], saved)
        bf.load_checkpoint(tmp_path, models[2], resumed)
        for _ in range(7):
            expected = step(models[0], undisturbed, 0.1)
            same(step(models[1], saved, 0.1), expected)
            same(step(models[2], resumed, 0.1), expected)

    bf.simulate(main, 5, ranks_per_machine=2)


def test_a_model_that_is_loaded_on_all_ranks_is_not_disturbed():
    def main():
        model, optimizer = resting(mine(600).float(), compression="1bit")
        for index in range(9):
            if index == 3:
                model.load_state_dict(dict(zip("01", of_rank(7, 2, 300).float(), strict=True)))
            optimizer.step()
        same(torch.cat(list(model)).detach(), of_rank(7, 2, 300).float().flatten())

    bf.simulate(main, 4)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"compression": "sparse:0"}, "fraction must be"),
        ({"compression": "sparse:2"}, "fraction must be"),
        ({"compression": "3bit"}, "one of auto, 1bit, 2bit"),
        ({"compression": "1bit", "topology": "directed_ring"}, 'is directed. Use topology="base2"'),
    ],
)
def test_bad_options(options, text):
    with pytest.raises(ValueError, match=text):
        bf.simulate(lambda: resting(mine(4), **options), 3)


def test_ranks_must_agree_on_the_compression():
    with pytest.raises(bf.MismatchError, match=r"[12] bits"):
        bf.simulate(lambda: resting(mine(4), compression=f"{1 + bf.rank()}bit"), 2)


def test_hierarchy_when_only_one_dtype_of_one_rank_starts_early(monkeypatch):
    def patience(self, bucket, round):
        return 0.0 if bf.rank() == 0 and bucket.dtype == torch.float32 else float("inf")

    def main():
        model = torch.nn.ParameterList([mine(40).float(), mine(16).bfloat16()])
        options = {"compression": "int8", "hierarchical": True, "broadcast": False}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model, **options)
        for _ in range(6):
            optimizer.step()
        assert (model[0] - of_all(40).mean(0)).abs().max() < 1e-3

    monkeypatch.setattr("bluefog_lite.optim.gossip.exchange.Gossip._patience", patience)
    bf.simulate(main, 4, ranks_per_machine=2)
