"""Codecs, hierarchy, overlap and fragments combined on the one gossip path."""

import gc
import itertools
import weakref

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import close, mine, of_all, same
from tests.support.dense import MOMENTUM, Dense, Inputs
from tests.support.everywhere import everywhere
from tests.support.internals import set_hosts
from tests.support.rules import step, wrapped
from tests.support.training import Quadratic

COMPRESSIONS = ["bf16", bf.Int8(), bf.Sign(), bf.TopK(0.3)]


def check_between_machines(machines, length, **options):
    options |= {"hierarchical": True, "topology": "ring"}
    model, targets = Quadratic(length), of_all(length, seed=1)
    inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=MOMENTUM)
    optimizer = bf.DistributedOptimizer(inner, model, broadcast=False, **options)
    dense, yes = Dense(of_all(length), options, machines), torch.ones(bf.size(), 1).bool()
    for _ in range(6):
        dense.step(Inputs(dense.x - targets, 0.1 * yes.double(), yes, yes, ~yes))
        close(step(model, optimizer, 0.1), dense.x[bf.rank()])


@everywhere
def test_compression_between_machines_follows_the_dense_equation():
    real_hosts = set_hosts("aabb")
    for algorithm, compression in [("awc", "bf16"), ("atc", "bf16"), ("awc", bf.Int8())]:
        check_between_machines([0, 0, 1, 1], 20_001, algorithm=algorithm, compression=compression)
    set_hosts(real_hosts)


@pytest.mark.parametrize(("size", "ranks_per_machine"), [(3, 1), (3, 3), (5, 2), (8, 3)])
@pytest.mark.parametrize("extra", [{}, {"local_steps": 2, "global_average_every": 2}])
def test_the_same_on_any_machines(size, ranks_per_machine, extra):
    def main():
        machines = [rank // ranks_per_machine for rank in range(size)]
        for algorithm, compression in itertools.product(["awc", "atc"], COMPRESSIONS):
            options = {"algorithm": algorithm, "compression": compression, **extra}
            check_between_machines(machines, 23, **options)

    bf.simulate(main, size, ranks_per_machine=ranks_per_machine)


def test_a_model_with_fewer_values_than_a_machine_has_ranks():
    def main():
        model = torch.nn.ParameterList([torch.tensor(float(bf.rank()))])
        options = {"hierarchical": True, "compression": "int8", "topology": "full"}
        optimizer = wrapped(model, options)
        for _ in range(3):  # The first two set up the link.
            optimizer.step()
        return model[0].item()

    assert bf.simulate(main, 4, ranks_per_machine=2) == pytest.approx([1.5] * 4, abs=1e-3)


@pytest.mark.parametrize(("compression", "ratio"), [("bf16", 1.9), ("sign", 20)])
def test_a_value_crosses_between_two_machines_once_and_compressed(compression, ratio):
    def bytes_to_the_other_machine():
        stats = bf.stats().items()
        return sum(each.bytes_sent for peer, each in stats if peer // 3 != bf.machine_rank())

    def main():
        model = torch.nn.ParameterList([mine(30_000).float()])
        optimizer = wrapped(model, {"hierarchical": True, "compression": compression})
        before = bytes_to_the_other_machine()
        optimizer.step()
        return bytes_to_the_other_machine() - before

    sent = sum(bf.simulate(main, 6, ranks_per_machine=3)[:3])
    assert 0 < sent * ratio < 4 * 30_000


def test_compression_between_machines_resumes_bit_for_bit(tmp_path):
    def main():
        models = [Quadratic(40), Quadratic(40)]
        options = {"hierarchical": True, "compression": "sign"}
        first, second = (wrapped(model, options) for model in models)
        for _ in range(3):
            step(models[0], first, 0.1)
        bf.save_checkpoint(tmp_path, models[0], first)
        bf.load_checkpoint(tmp_path, models[1], second)
        for _ in range(3):
            same(step(models[1], second, 0.1), step(models[0], first, 0.1))

    bf.simulate(main, 5, ranks_per_machine=3)


def test_a_rule_can_mix_one_fragment_at_a_time_with_a_codec_and_hierarchy():
    class OneInTurn(bf.UpdateRule):
        refuses = ()

        def step(self, step):
            turn = step.state["turn"] = step.state.get("turn", -1) + 1
            step.mix_([step.parameters[turn]])

    def main():
        options = {"hierarchical": True, "compression": "bf16", "topology": "ring"}
        model, expected = Quadratic(9), of_all(9)
        optimizer = wrapped(model, {"algorithm": OneInTurn(), **options})
        dense = Dense(expected, {"algorithm": "atc", **options}, [0, 0, 1, 1, 2, 2])
        no = torch.zeros(6, 1).bool()
        dense.step(Inputs(torch.zeros_like(expected), no.double(), no, no, no))
        for mixed in (3, 6, 9):
            optimizer.step()
            expected[:, :mixed] = dense.x[:, :mixed]
            close(model.x().detach(), expected[bf.rank()])

    bf.simulate(main, 6, ranks_per_machine=2)


@pytest.mark.parametrize(
    "wrap",
    [
        bf.DistributedOptimizer,
        lambda *parts: bf.DistributedOptimizer(*parts, compression="int8", hierarchical=True),
        lambda *parts: bf.DistributedOptimizer(*parts, algorithm="async_push_sum"),
        bf.DistributedGradientAllreduceOptimizer,
        bf.DistributedAdaptWithCombineOptimizer,
        bf.DistributedWinPutOptimizer,
    ],
)
def test_a_dropped_optimizer_loses_its_hooks_without_garbage_collection(wrap):
    """A collection comes at another time on each rank, so only some would still communicate."""

    def main():
        model = Quadratic(9)
        optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        step(model, optimizer, 0.1)
        assert model._forward_pre_hooks
        del optimizer
        assert not model._forward_pre_hooks
        reference = weakref.ref(model)
        del model
        bf.barrier()
        assert reference() is None

    torch.optim.SGD([torch.zeros(1)])  # Its first use imports modules, which keeps frames alive.
    gc.disable()
    try:
        bf.simulate(main, 2)
    finally:
        gc.enable()


@pytest.mark.parametrize("zeros", [0.0, 0.999])
def test_topk_finds_the_largest_values_of_a_long_tensor(zeros):
    flat = torch.randn(1 << 20, generator=torch.manual_seed(0))
    flat[: int(zeros * len(flat))] = 0
    values, _ = bf.TopK(0.01).compress(flat)
    assert values.abs().sort().values.equal(flat.abs().sort().values[-len(values) :])
    assert len(values) == 10486
