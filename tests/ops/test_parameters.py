import copy

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import of_rank, same
from tests.support.everywhere import everywhere


def model_of(rank, outputs=3):
    model = torch.nn.Sequential(torch.nn.Linear(2, outputs), torch.nn.BatchNorm1d(outputs)).double()
    for seed, tensor in enumerate(model.state_dict().values()):
        tensor.copy_(of_rank(rank, *tensor.shape, seed=seed).abs())
    return model


def step_with_a_closure(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = model(of_rank(0, 4, 2)).sin().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


@everywhere
def test_parameters_in_every_form():
    for form in ("state_dict", "named_parameters", "parameters"):
        model = model_of(bf.rank())
        bf.broadcast_parameters(getattr(model, form)(), root_rank=2)
        same(list(model.parameters()), list(model_of(2).parameters()))
        same(
            model[1].running_var, model_of(2 if form == "state_dict" else bf.rank())[1].running_var
        )
    model = model_of(bf.rank())
    bf.allreduce_parameters(model.state_dict())
    for name, tensor in model.state_dict().items():
        mean = (
            torch.stack([model_of(rank).state_dict()[name] for rank in range(4)]).double().mean(0)
        )
        torch.testing.assert_close(tensor, mean.to(tensor.dtype))


def test_the_mean_of_integers_does_not_overflow():
    def main():
        counters = torch.tensor([2**62 + bf.rank(), -bf.rank()])
        bf.allreduce_parameters([counters])
        return counters.tolist()

    assert bf.simulate(main, 4) == [[2**62 + 1, -2]] * 4


def test_unlike_models_are_refused_before_anything_changes():
    def main():
        model = model_of(bf.rank(), outputs=3 + (bf.rank() == 2))
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(bf.MismatchError, match=r"'0.bias': float64\[4\]"):
            bf.broadcast_parameters(model.state_dict(), 0)
        with pytest.raises(bf.MismatchError, match=r"\[4, 2\]"):
            bf.broadcast_optimizer_state(torch.optim.SGD(model.parameters()), 0)
        same(model.state_dict(), before)
        with pytest.raises(TypeError, match="Sequential"):
            bf.broadcast_parameters(model, 0)
        with pytest.raises(TypeError, match="no tensors"):
            bf.broadcast_parameters({"model": model.state_dict()}, 0)

    bf.simulate(main, 3)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, torch.optim.LBFGS])
@pytest.mark.parametrize("root_steps", [0, 2])
def test_optimizer_state_and_options_are_the_roots(kind, root_steps):
    def prepared(rank):
        model = model_of(rank)
        optimizer = kind(model.parameters(), lr=1e-4 if rank == 1 else 1e-3)
        step_with_a_closure(model, optimizer, root_steps if rank == 1 else rank)
        return model, optimizer

    def main():
        model, optimizer = prepared(bf.rank())
        own = optimizer.param_groups[0]["callback"] = lambda: None
        before = copy.deepcopy(model.state_dict())
        bf.broadcast_optimizer_state(optimizer, root_rank=1)
        same(model.state_dict(), before)
        assert optimizer.param_groups[0].pop("callback") is own and optimizer.defaults["lr"] == 1e-4

        roots_model, roots_optimizer = prepared(1)
        assert (
            optimizer.state_dict()["param_groups"] == roots_optimizer.state_dict()["param_groups"]
        )
        bf.broadcast_parameters(model.state_dict(), 1)
        step_with_a_closure(model, optimizer, 2)
        step_with_a_closure(roots_model, roots_optimizer, 2)
        same(model.state_dict(), roots_model.state_dict())

    bf.simulate(main, 3)
