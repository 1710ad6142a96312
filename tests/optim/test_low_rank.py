"""`compression="lowrank"`, which mixes the directions in which the matrices move."""

import copy
import math

import pytest
import torch
from torch import nn

import bluefog_lite as bf
from bluefog_lite.compute import quantizer, rotation
from tests.support.data import mine, of_all, of_rank, same
from tests.support.dense import nesterov
from tests.support.everywhere import everywhere
from tests.support.internals import sleep
from tests.support.parts import under_stress
from tests.support.training import TEXTBOOK, bytes_sent, descend, exchanges, flat

SHAPES = [(40, 24), (16, 8, 2, 2), (24,), (), (0, 5), (3, 50)]


class Matrices(nn.Module):
    """½|x − target|². Each rank has its own target."""

    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        sizes = [math.prod(shape) for shape in shapes]
        parts = (of_rank(0, sum(sizes)) / 100).to(dtype).split(sizes)
        self.parts = nn.ParameterList(x.view(s).clone() for x, s in zip(parts, shapes, strict=True))
        self.target = (mine(sum(sizes), seed=1) / 100).to(dtype)

    def forward(self):
        return (torch.cat([x.flatten() for x in self.parts]) - self.target).square().sum() / 2


def wrapped(model, fraction=0.25, lr=0.1, **options):
    inner = torch.optim.SGD(model.parameters(), lr=lr)
    options = {"compression": f"lowrank:{fraction}", **TEXTBOOK, **options}
    return bf.DistributedOptimizer(inner, model, **options)


def rest(optimizer, steps):
    optimizer.zero_grad()
    for _ in range(steps):
        optimizer.step()


def spread(model):
    return (flat(model) - bf.allreduce(flat(model))).norm()


def references(optimizer):
    kept = optimizer.state_dict()["bluefog"]["pipeline"]["codec"].values()
    return torch.cat([each["reference"] for each in kept]).int()


def test_a_change_of_low_rank_is_mixed_in_a_few_rounds():
    def main():
        optimizer = wrapped(model := Matrices([(200, 300)]), 0.03, lr=1)
        changes = of_rank(0, 200, 3) @ of_all(3, 3, seed=2) @ of_rank(0, 3, 300, seed=3) / 1e4
        start, model.parts[0].grad = flat(model), changes[bf.rank()].float()
        optimizer.step()
        before = spread(model)
        rest(optimizer, 10)
        assert spread(model) < 0.1 * before
        expected = start - changes.mean(0).flatten()
        assert (flat(model) - expected).norm() < 0.2 * changes.mean(0).norm()

    bf.simulate(main, 4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "atc", "delay": 1, "fragments": 2},
        {"hierarchical": True},
        *under_stress({"local_steps": 2, "global_average_every": 50}),
    ],
    ids=str,
)
def test_the_ranks_agree_though_their_mean_stands_still(options):
    def main():
        optimizer = wrapped(model := Matrices(), 0.4, **options)
        start = flat(model)
        for seed, x in enumerate(model.parts):
            x.grad = ((-1) ** bf.rank() * of_rank(0, x.numel(), seed=seed)).float().view(x.shape)
        optimizer.step()
        before = spread(model)
        rest(optimizer, 80)
        assert spread(model) < 0.01 * before and (flat(model) - start).norm() < 0.15 * before

    bf.simulate(main, 4, ranks_per_machine=2)


@pytest.mark.parametrize(("size", "machine"), [(2, 1), (9, 1), (6, 3)])
def test_the_bytes_are_even_and_do_not_grow_with_the_ranks(size, machine):
    def main():
        model = Matrices([(512, 128), (128, 512), (256, 256)])
        optimizer, sent = wrapped(model, 0.05, hierarchical=machine > 1), []
        for _ in range(4):
            links = bf.stats().items()
            sent.append(
                sum(x.bytes_sent for to, x in links if to // machine != bf.rank() // machine)
            )
            descend(model, optimizer, 1)
        return sent[2] - sent[1], sent[3] - sent[2]

    machines = size // machine
    expected = 2 * (machines - 1) * 0.05 * 3 * 65536 * 4.125 / 8
    for total in map(sum, zip(*bf.simulate(main, size, ranks_per_machine=machine), strict=True)):
        assert 0.9 * expected < total < 1.15 * expected


@everywhere
def test_it_overlaps_the_pass_and_the_mean_follows_gradient_descent():
    optimizer = wrapped(model := Matrices())
    start, target = flat(model), of_all(len(model.target), seed=1).mean(0) / 100
    for _ in range(6):
        before = exchanges()
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = model()
        assert exchanges() > before
        loss.backward()
        optimizer.step()
    expected = target.lerp(start, 0.9**6)
    assert (bf.allreduce(flat(model)) - expected).norm() < 0.12 * (expected - start).norm()


@pytest.mark.parametrize("dtype", [torch.float32, *under_stress(torch.bfloat16, torch.float64)])
def test_machines_that_round_differently_keep_the_same_reference(dtype, monkeypatch):
    def mm(left, right, out):
        if bf.rank() == 1:  # This is like TF32, with another order of the sums.
            left, right = truncated(left.flip(1)), truncated(right.flip(0))
        return real_mm(left, right, out=out)

    def truncated(x):
        return (x.contiguous().view(torch.int32) & -8192).view(x.dtype)

    def cholesky_ex(gram):
        return real_cholesky(gram * (1 + bf.rank() * 1e-15))

    def main():
        optimizer = wrapped(model := Matrices(dtype=dtype))
        for _ in range(6):
            descend(model, optimizer, 5)
            same(references(optimizer), bf.broadcast(references(optimizer), 0))
        assert spread(model) < 0.6 * (model.target - bf.allreduce(model.target)).norm()

    real_mm, real_cholesky = torch.mm, torch.linalg.cholesky_ex
    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", cholesky_ex)
    monkeypatch.setattr(rotation, "_has_kernels", lambda rows: rotation.NATIVE and bf.rank() == 0)
    monkeypatch.setattr(quantizer, "_runs_in_c", lambda _: quantizer.NATIVE and bf.rank() == 0)
    bf.simulate(main, 3)


@pytest.mark.parametrize(
    "options", [{}, {"outer_optimizer": nesterov, "local_steps": 3, "delay": 1}]
)
def test_a_checkpoint_gives_the_same_bits(options, tmp_path):
    def main(is_resumed):
        optimizer = wrapped(model := Matrices(), lr=0.02, **options)
        if is_resumed:
            bf.load_checkpoint(tmp_path / "saved", model, optimizer)
        else:
            descend(model, optimizer, 7)
            bf.save_checkpoint(tmp_path / "saved", model, optimizer)
        descend(model, optimizer, 7)
        return flat(model)

    expected = bf.simulate(lambda: main(False), 3)
    same(torch.stack(bf.simulate(lambda: main(True), 3)), torch.stack(expected))


@pytest.mark.parametrize(
    ("mishap", "hierarchical"),
    [
        *[("old state", True), ("new values", False), ("NaN", False), ("other fraction", False)],
        *under_stress(("old state", False), ("new values", True), ("NaN", True)),
    ],
)
def test_the_ranks_agree_again(mishap, hierarchical):
    def main():
        options = {"hierarchical": hierarchical, "on_nonfinite": "warn"}
        optimizer = wrapped(model := Matrices(), 0.4, **options)
        descend(model, optimizer, 2)
        old = copy.deepcopy(optimizer.state_dict())
        descend(model, optimizer, 2)
        if mishap == "other fraction":
            state, model = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(model)
            (optimizer := wrapped(model, 0.3, broadcast=False, **options)).load_state_dict(state)
        elif bf.rank() == 1 and mishap == "old state":
            optimizer.load_state_dict(old)
        elif bf.rank() == 1 and mishap == "new values":
            model.load_state_dict(Matrices().state_dict())
        elif bf.rank() == 1:
            model.parts[0].data[5, 5] = model.parts[2].data[0] = torch.nan
        rest(optimizer, 3)
        assert flat(model).isnan().sum() == 2 * (mishap == "NaN" and bf.rank() == 1)
        for x in model.parts:
            x.data.nan_to_num_()
        before = spread(model)
        rest(optimizer, 40)
        assert spread(model) < 0.1 * before + 1e-3
        same(references(optimizer), bf.broadcast(references(optimizer), 0))

    bf.simulate(main, 4, ranks_per_machine=2)


@pytest.mark.parametrize("after", [60, *under_stress(63)])
def test_a_newcomer_takes_over_the_reference_and_the_bases(after):
    def main():
        optimizer, large_steps = wrapped(model := Matrices([(200, 150)]), 0.1), 0
        while optimizer.steps_taken < 45:
            before = bytes_sent()
            descend(model, optimizer, 1)
            sleep(0.01)
            large_steps += bytes_sent() - before > 6000
        assert len(bf.live_ranks()) == 4
        same(references(optimizer), bf.broadcast(references(optimizer), 0))
        return large_steps

    faults = [bf.Fault("kill", 2, after, restart_after=10)]
    assert sum(bf.simulate(main, 4, faults=faults)) == 1  # Only the newcomer's donor sends more.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 0}, "above 0 and at most 0.5"),
        ({"fraction": 16}, "above 0 and at most 0.5"),
        ({"topology": "ring"}, 'needs topology="full", not ring'),
        ({"deadline": 1}, "takes no lowrank compression, because"),
        ({"algorithm": "gradient_tracking"}, "takes no lowrank compression, because"),
        ({"algorithm": "gradient_allreduce"}, "takes no compression other than"),
    ],
)
def test_what_is_refused(options, message):
    def main():
        with pytest.raises(ValueError, match=message):
            descend(model := Matrices(), wrapped(model, **options), 1)

    bf.simulate(main, 4)
