"""Optimizers that keep a copy of the parameters, or their state in tensors of another class."""

import math
from importlib.util import find_spec

import pytest
import torch
from madgrad import MADGRAD
from schedulefree import AdamWScheduleFree, SGDScheduleFree

import bluefog_lite as bf
from tests.support import parts
from tests.support.data import close, same
from tests.support.dense import nesterov
from tests.support.training import batch, flat, network, train


class InState(torch.optim.Optimizer):
    """SGD on master weights."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def masters(self, parameters):
        return [self.state[x].setdefault("wide", x.detach().double().clone()) for x in parameters]

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for x, master in zip(group["params"], self.masters(group["params"]), strict=True):
            x.copy_(master.sub_(x.grad, alpha=group["lr"]))


class InAnAttribute(InState):
    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), lr)
        self.kept = [{"params": [x.detach().clone() for x in parameters]}]

    def masters(self, parameters):
        return self.kept[0]["params"]


class InOneTensor(InState):
    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), lr)
        self.all = torch.cat([x.detach().flatten() for x in parameters])

    def masters(self, parameters):
        parts = zip(self.all.split([x.numel() for x in parameters]), parameters, strict=True)
        return [part.view(x.shape) for part, x in parts]


class InAnOptimizer(InState):
    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), lr)
        self.base = torch.optim.SGD([x.detach().clone() for x in parameters])
        self.alias = self.base.param_groups

    def masters(self, parameters):
        return self.base.param_groups[0]["params"]


class OfTheTrained(InState):
    def __init__(self, parameters, lr):
        self.trained = list(parameters)
        super().__init__([torch.ones(3), *self.trained], lr)
        self.kept = {x: x.detach().clone() for x in self.trained}

    @torch.no_grad()
    def step(self):
        for x, master in self.kept.items():
            x.copy_(master.sub_(x.grad, alpha=self.defaults["lr"]))


@pytest.mark.parametrize("kind", [InState, InAnAttribute])
def test_master_weights_follow_a_broadcast(kind):
    def main():
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(kind(model.parameters(), 0.1), model, local_steps=9)
        train(model, optimizer, range(3), bf.rank())
        bf.broadcast_parameters(model.state_dict(), 0)
        train(model, optimizer, [3])
        close(flat(model), bf.broadcast(flat(model), 0))

    bf.simulate(main, 2)


def test_gradient_allreduce_refuses_masters_that_get_their_gradients_within_the_step():
    def main():
        model = network()
        inner = InState([x.detach().clone().requires_grad_() for x in model.parameters()], 0.1)
        inner.step = lambda: inner.param_groups[0]["params"][0].data.add_(bf.rank() + 1)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm="gradient_allreduce")
        with pytest.raises(bf.BluefogError, match="had no gradients to average"):
            train(model, optimizer, [0])

    bf.simulate(main, 2)


@pytest.mark.parametrize("kind", [InState, InAnAttribute, InOneTensor, InAnOptimizer, OfTheTrained])
def test_master_weights_give_the_result_of_plain_sgd(kind):
    def run(kind, options):
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(kind(model.parameters(), lr=0.1), model, **options)
        train(model, optimizer, range(6), bf.rank())
        return flat(model)

    def main():
        for options in [
            *({"algorithm": name} for name in ("awc", "atc", "gradient_tracking", "push_sum")),
            {"algorithm": "gradient_allreduce"},
            {"compression": "bf16", "delay": 1},
            {"outer_optimizer": nesterov, "local_steps": 2},
        ]:
            close(run(kind, options), run(torch.optim.SGD, options))

    bf.simulate(main, 3)


@pytest.mark.parametrize("kind", [InState, InAnAttribute])
def test_master_weights_are_found_after_a_first_step_that_leaves_zeros(kind):
    def main():
        model = torch.nn.ParameterList([torch.zeros(1)])
        optimizer = bf.DistributedOptimizer(kind(model.parameters(), lr=0.05), model)
        for _ in range(200):
            model[0].grad = model[0].detach() - 4 * bf.rank()
            optimizer.step()
        return model[0].item()

    assert bf.simulate(main, 2) == pytest.approx([2, 2], abs=0.15)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: MADGRAD(x, lr=0.01),
        lambda x: SGDScheduleFree(x, lr=0.02),
        lambda x: AdamWScheduleFree(x, lr=0.02),
    ],
    ids=["madgrad", "schedule-free sgd", "schedule-free adamw"],
)
def test_stock_optimizers_stay_together_and_resume(make, tmp_path):
    def start():
        model = torch.nn.ParameterList([torch.zeros(2)])
        optimizer = bf.DistributedOptimizer(inner := make(model.parameters()), model)
        getattr(inner, "train", list)()
        return model, optimizer

    def descend(model, optimizer, steps):
        for _ in range(steps):
            model[0].grad = model[0].detach() - 4 * bf.rank()
            optimizer.step()
        return model[0].detach().clone()

    def main():
        model, optimizer = start()
        descend(model, optimizer, 390)
        bf.save_checkpoint(tmp_path, model, optimizer)
        in_training = descend(model, optimizer, 10)
        bf.load_checkpoint(tmp_path, *(parts := start()))
        same(descend(*parts, 10), in_training)
        getattr(optimizer.optimizer, "eval", list)()
        return in_training[0].item(), model[0][0].item()

    for first, second in zip(*bf.simulate(main, 2), strict=True):
        assert abs(first - second) < 0.25


def test_equal_data_give_the_bits_of_the_optimizer_alone():
    def run(wrap):
        model = network()
        (inner := AdamWScheduleFree(model.parameters(), lr=0.02)).train()
        train(model, wrap(inner, model), range(20))
        return flat(model)

    bf.simulate(lambda: same(run(bf.DistributedOptimizer), run(lambda inner, _: inner)), 2)


def test_momentum_that_happens_to_equal_the_parameters_is_no_copy():
    class Foreign(torch.optim.SGD):
        pass

    def run(kind):
        model = network(bf.rank())
        inner = kind(model.parameters(), lr=0.1, momentum=0.9)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm="atc", broadcast=False)
        for _ in range(3):
            for x in model.parameters():
                x.grad = x.detach().clone()
            optimizer.step()
        return flat(model)

    bf.simulate(lambda: same(run(Foreign), run(torch.optim.SGD)), 2)


def test_a_copy_that_cannot_follow_is_an_error():
    class Packed(torch.Tensor):
        pass

    class PackedMasters(InState):
        def masters(self, parameters):
            packed = ((x, x.detach().clone().as_subclass(Packed)) for x in parameters)
            return [self.state[x].setdefault("master", each) for x, each in packed]

    def main():
        model = network()
        train(model, bf.DistributedOptimizer(PackedMasters(model.parameters(), 0.1), model), [0])

    with pytest.raises(bf.BluefogError, match=r"copy of the parameters in state\.master"):
        bf.simulate(main, 2)


@pytest.mark.parametrize("name", ["8 bits", "madgrad", "masters"])
def test_their_state_can_move_between_ranks(name, monkeypatch):
    def main():
        model = torch.nn.Sequential(torch.nn.Linear(3, 4096), torch.nn.Linear(4096, 1))
        inner = kinds[name](model.parameters(), lr=1e-3)
        optimizer = bf.DistributedOptimizer(inner, model)
        for step in range(5):
            if (bf.rank(), step) == (1, 2):
                model[0].weight.data.fill_(math.nan)
            optimizer.zero_grad()
            model(batch(step, bf.rank()).float()).square().mean().backward()
            optimizer.step()
        assert flat(model).isfinite().all()
        bf.broadcast_optimizer_state(optimizer, 0)
        states = (x for each in model.parameters() for x in optimizer.state[each].values())
        return [x.dequantize() if hasattr(x, "codes") else x for x in states]

    kinds = {"madgrad": MADGRAD, "masters": InAnAttribute}
    if name == "8 bits":
        parts.require(not find_spec("torchao") and "no torchao")
        from torchao.optim import AdamW8bit

        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        kinds[name] = AdamW8bit
    same(*bf.simulate(main, 2))
