"""Resuming on other ranks, into other wrappers of a model, and with unusual optimizers."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn

import bluefog_lite as bf
from tests.checkpoint.support import close, export
from tests.support.data import same
from tests.support.dense import nesterov
from tests.support.training import flat, network, seeded, sgd, train

pytestmark = pytest.mark.filterwarnings("ignore:.*all start from their mean")

OUTER = {"outer_optimizer": nesterov, "local_steps": 2, "topology": "full"}


@pytest.mark.parametrize(
    "options",
    [{"algorithm": "gradient_allreduce"}, {"algorithm": "quasi_global_momentum"}, OUTER],
    ids=["allreduce", "momentum", "outer"],
)
def test_with_equal_data_a_resized_run_equals_an_undisturbed_one(tmp_path, options):
    def main(steps):
        model = network()
        inner = sgd(model) if "algorithm" in options else torch.optim.Adam(model.parameters())
        optimizer = bf.DistributedOptimizer(inner, model, **options)
        manager = bf.CheckpointManager(tmp_path, model, optimizer)
        manager.resume()
        train(model, optimizer, range(optimizer.steps_taken, steps))
        if steps < 9:
            manager.save(steps)
        return optimizer.steps_taken, flat(model)

    expected = bf.simulate(lambda: main(9), 2)[0]
    bf.simulate(lambda: main(5), 2)
    assert bf.simulate(lambda: main(5), 3)[0][0] == 5
    bf.simulate(lambda: main(7), 3)
    close(bf.simulate(lambda: main(9), 1), [expected])


def test_a_resize_keeps_the_mean_of_the_outer_state_and_drops_what_is_pending(tmp_path):
    def begin(is_frozen=False):
        model = network()
        model[0].requires_grad_(not is_frozen)
        options = OUTER | {"topology": "base2", "delay": 1, "fragments": 2, "compression": "1bit"}
        return model, bf.DistributedOptimizer(sgd(model), model, **options)

    def outer_state(optimizer):
        rule = optimizer.state_dict()["bluefog"]["rule"]
        return copy.deepcopy([rule["start"], rule["fragment 0"]["outer"]["state"]])

    def save():
        model, optimizer = begin()
        train(model, optimizer, range(5), bf.rank())
        model[0].requires_grad_(False)
        bf.save_checkpoint(tmp_path, model, optimizer)
        return outer_state(optimizer)

    def load():
        model, optimizer = begin(is_frozen=True)
        bf.load_checkpoint(tmp_path, model, optimizer)
        close(outer_state(optimizer), mean)
        assert optimizer.state_dict()["bluefog"]["trained"] == [True] * 4
        bf.broadcast_parameters(model.state_dict(), 0)  # Many scripts do this after a load.
        train(model, optimizer, range(5, 9))
        assert optimizer.steps_taken == 9 and bf.consensus_distance(model) < 1e-9

    mean = torch.utils._pytree.tree_map(lambda a, b: (a + b) / 2, *bf.simulate(save, 2))
    bf.simulate(load, 3)


@pytest.mark.parametrize("algorithm", ["push_sum", "async_push_sum"])
def test_the_mean_of_push_sum_is_weighted(tmp_path, algorithm):
    def begin():
        model = network(bf.rank())
        model.register_buffer("statistic", torch.tensor(float(bf.rank())))
        star = bf.topology.weighted(bf.StarGraph(bf.size()), "column_stochastic")
        options = {"algorithm": algorithm, "topology": star, "broadcast": False}
        return model, bf.DistributedOptimizer(sgd(model, lr=0), model, **options)

    def save():
        train(*(parts := begin()), [0])
        bf.save_checkpoint(tmp_path, *parts)

    def load():
        model, optimizer = begin()
        bf.load_checkpoint(tmp_path, model, optimizer)
        assert optimizer.steps_taken == 1 and model.statistic == 1.5
        train(model, optimizer, [1])
        return flat(model)

    mean = sum(flat(network(rank)) for rank in range(4)) / 4  # Gossip alone preserves this.
    bf.simulate(save, 4)
    close(bf.simulate(load, 3), [mean] * 3)
    close(export(tmp_path)["0.weight"].flatten(), mean[:9])


def test_a_rank_that_was_down_costs_no_steps_and_no_local_parameters(tmp_path):
    def begin():
        model = network(bf.rank())
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
        groups[1]["gossip"] = False
        return model, bf.DistributedOptimizer(torch.optim.Adam(groups), model)

    def save():
        train(*(parts := begin()), range(30), bf.rank())
        assert bf.live_ranks() == [0, 2]
        bf.save_checkpoint(tmp_path, *parts)
        return flat(parts[0][2])

    def load():
        model, optimizer = begin()
        bf.load_checkpoint(tmp_path, model, optimizer)
        assert optimizer.steps_taken == optimizer.state[model[0].bias]["step"] == 30
        return flat(model[2])

    first, _, last = bf.simulate(save, 3, faults=[bf.Fault("kill", 1, 30)])
    close(bf.simulate(load, 3), [first, (first + last) / 2, last])


def test_a_resized_run_does_not_draw_its_first_random_numbers_again(tmp_path):
    def main(loads):
        torch.manual_seed(bf.rank())
        np.random.seed(0)
        model = nn.ParameterList([torch.zeros(1)])
        if loads:
            bf.load_checkpoint(tmp_path, model)
        draws = torch.rand(()).item(), np.random.random()
        if not loads:
            bf.save_checkpoint(tmp_path, model, sgd(model))
        return draws

    own, shared = zip(
        *bf.simulate(lambda: main(0), 2), *bf.simulate(lambda: main(1), 3), strict=True
    )
    assert len(set(own)) == 5 and shared[0] != shared[2] == shared[3] == shared[4]


def test_compiled_and_plain_models_load_each_others_checkpoints(tmp_path):
    def forms(seed):
        def make():
            return seeded(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), seed)

        partly = make()
        partly[1] = torch.compile(partly[1], backend="eager")
        return make(), torch.compile(make(), backend="eager"), partly, nn.DataParallel(make())

    def main():
        for saved in forms(1):
            bf.save_checkpoint(tmp_path, saved, sgd(saved))
            for model in forms(2):
                bf.load_checkpoint(tmp_path, model, sgd(model))
                same(flat(model), flat(saved))

    bf.simulate(main, 1)


class Halves(torch.Tensor):
    """A tensor that is stored in 16 bits, and like torchao's can do little but `copy_`."""

    def __new__(cls, stored):
        return torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float64)

    def __init__(self, stored):
        self.stored = stored

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options):
        if function is not torch.ops.aten.copy_.default:
            raise NotImplementedError(function)
        target, source = (getattr(each, "stored", each) for each in arguments)
        target.copy_(source)
        return arguments[0]


class Quantized(torch.optim.Optimizer):
    """SGD whose momentum is a subclass, or for a bias is codes and a scale."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": np.float64(0.1), "count": 0})

    @torch.no_grad()
    def step(self):
        self.param_groups[0]["count"] += 1
        for x in self.param_groups[0]["params"]:
            state, momentum = self.state[x], x.grad + self.momentum(x)
            x -= 0.1 * momentum
            if x.ndim > 1:
                state.setdefault("halves", Halves(momentum.half())).copy_(momentum)
            else:
                state["scale"] = momentum.abs().max() / 127
                state["codes"] = (momentum / state["scale"]).round().to(torch.int8)

    def momentum(self, x):
        if "halves" in (state := self.state[x]):
            return state["halves"].stored.double()
        return state["codes"] * state["scale"] if state else 0


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch cannot list a file's classes")
@pytest.mark.parametrize("background", [False, True])
def test_quantized_state_resumes_on_any_number_of_ranks(tmp_path, background):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(Quantized(model.parameters()), model)
        with bf.CheckpointManager(tmp_path, model, optimizer, background=background) as manager:
            if not manager.resume():
                train(model, optimizer, range(3), bf.rank())
                manager.save(3)
            momenta = [optimizer.momentum(each) for each in model[0].parameters()]
            train(model, optimizer, range(3, 5), bf.rank())
        assert optimizer.param_groups[0]["count"] == 5
        return momenta, flat(model)

    saved = bf.simulate(main, 2)
    same(bf.simulate(main, 2), saved)
    weight, bias = bf.simulate(main, 3)[2][0]
    same(weight, ((saved[0][0][0] + saved[1][0][0]) / 2).half().double())
    same(bias, saved[0][0][1])
    with pytest.MonkeyPatch.context() as patch:  # The tool has not imported the optimizer.
        patch.delitem(sys.modules, __name__)
        assert len(export(tmp_path)) == 4
