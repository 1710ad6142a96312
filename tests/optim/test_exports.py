"""A model that has been trained by gossip leaves the job as a plain torch model."""

import copy
import io

import pytest
import torch
from torch import nn

import bluefog_lite as bf
from tests.support.data import close, same
from tests.support.training import ALGORITHMS, batch, exchanges, flat, network, sgd, train

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def wrap(model, algorithm):
    if algorithm == "bluefog":
        return bf.DistributedNeighborAllreduceOptimizer(sgd(model), [model, model[0]])
    return bf.DistributedOptimizer(sgd(model), model, algorithm=algorithm)


def double_the_input(module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    return (2 * inputs[0],)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "bluefog"])
def test_a_wrapped_model_is_saved_and_scripted_without_our_hooks(algorithm):
    def main():
        model = network()
        users_hook = model.register_forward_pre_hook(double_the_input)
        optimizer = wrap(model, algorithm)
        train(model, optimizer, range(2), bf.rank())
        torch.save(model, file := io.BytesIO())
        assert b"bluefog" not in file.getvalue()
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        with torch.no_grad():
            for exported in (loaded, torch.jit.script(model), copy.deepcopy(model)):
                same(exported(batch(0)), model.forward(2 * batch(0)))
            users_hook.remove()
            same(model(batch(0)), model.forward(batch(0)))
        before = exchanges()
        model(batch(0)).sum().backward()
        assert exchanges() - before == (algorithm != "atc")  # the hooks still start the exchange
        optimizer.step()

    bf.simulate(main, 2)


def test_the_averaged_state_dict_is_a_copy_of_the_mean():
    def main():
        model = nn.Sequential(network(bf.rank()), nn.BatchNorm1d(3).double())
        model[1].running_mean.fill_(bf.rank())
        model[0][2].weight = model[0][0].weight
        own, mean = flat(model), bf.allreduce(flat(model))
        state = bf.averaged_state_dict(model)
        same(flat(model), own)
        train(model, bf.DistributedOptimizer(sgd(model), model), [0])
        assert state["0.0.weight"].data_ptr() == state["0.2.weight"].data_ptr()
        model.load_state_dict(state)
        close(flat(model), mean)
        assert model[1].running_mean.eq(1).all()
        with pytest.raises(TypeError, match="must be a module"):
            bf.averaged_state_dict([model])

    bf.simulate(main, 3)
