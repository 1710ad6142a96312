import copy
import functools
import time

import networkx as nx
import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support.data import close, of_all, same
from tests.support.everywhere import everywhere_with_a_compiler
from tests.support.training import Quadratic, descend, train

FACTORIES = [
    bf.DistributedWinPutOptimizer,
    bf.DistributedPullGetOptimizer,
    bf.DistributedPushSumOptimizer,
]


def push_sum(model, lr, **options):
    inner = torch.optim.SGD(model.parameters(), lr=lr)
    return bf.DistributedOptimizer(
        inner, model, algorithm="async_push_sum", broadcast=False, **options
    )


def with_a_constant_gradient(model):
    model()  # The forward pass runs the hooks.
    return model.x() @ model.target


@everywhere_with_a_compiler
def test_every_step_of_every_rank_moves_the_mean():
    steps = [3, 40, 17, 25]
    for length, local_steps in ((7, 3), (20_000, 1)):
        model = Quadratic(length)
        optimizer = push_sum(model, 0.1, local_steps=local_steps)
        for _ in range(steps[bf.rank()]):
            time.sleep(1e-3 * (bf.rank() % 2))
            train(model, optimizer, [0], loss=functools.partial(with_a_constant_gradient, model))
        moved = (torch.tensor(steps)[:, None] * of_all(length, seed=1)).mean(0)
        bf.broadcast_optimizer_state(optimizer, 1)
        own = copy.deepcopy(model.state_dict())
        with bf.averaged(model):
            torch.testing.assert_close(
                model.x(), of_all(length).mean(0) - 0.1 * moved, rtol=0, atol=1e-10
            )
        same(model.state_dict(), own)


@pytest.mark.parametrize("topology", ["star", "base2", "directed_ring", "unbalanced"])
def test_push_sum_reaches_the_mean_on_any_connected_graph(topology):
    def main():
        edges = [(0, 1), (0, 2), (0, 3), (1, 2), (2, 3), (3, 4), (4, 0)]
        graph = nx.DiGraph(edges) if topology == "unbalanced" else topology
        model = Quadratic(5)
        optimizer = push_sum(model, 0, topology=graph)
        descend(model, optimizer, 80)
        torch.testing.assert_close(model.x(), of_all(5).mean(0))

    bf.simulate(main, 5)


def test_a_rank_that_finishes_early_does_not_stop_the_others_from_agreeing():
    def main():
        model = Quadratic(5)
        optimizer = push_sum(model, 0)
        descend(model, optimizer, 200 if bf.rank() else 2)
        return model.x().detach(), *optimizer.state_dict()["bluefog"]["weights"]

    values, weights = zip(*bf.simulate(main, 4)[1:], strict=True)
    assert min(weights) > 0.49 and torch.stack(values).std(0).max() < 1e-3


def test_a_checkpoint_keeps_what_was_in_flight(tmp_path):
    def main():
        model = Quadratic(5)
        optimizer = push_sum(model, 0)
        descend(model, optimizer, 1 + bf.rank())
        bf.save_checkpoint(tmp_path, model, optimizer)
        descend(model, optimizer, 1)
        for part in model.parts:
            part.data.fill_(1000)
        descend(model, optimizer, 3)
        bf.load_checkpoint(tmp_path, model, optimizer)
        descend(model, optimizer, 2)
        with bf.averaged(model):
            close(model.x().detach(), of_all(5).mean(0))
        with pytest.raises(ValueError, match="takes no"):
            push_sum(model, 0, global_average_every=2)

    bf.simulate(main, 4)


@pytest.mark.parametrize("factory", FACTORIES[:2])
def test_with_a_barrier_puts_and_gets_are_adapt_with_combine(factory):
    def main():
        model, matrix = Quadratic(7), torch.from_numpy(bf.load_schedule().matrix())
        optimizer = factory(torch.optim.SGD(model.parameters(), lr=0.1), model, 2)
        optimizer.force_barrier, x = True, of_all(7)
        for step in range(6):
            descend(model, optimizer, 1)
            x = (matrix @ x if step % 2 else x) - 0.1 * (x - of_all(7, seed=1))
            close(model.x().detach(), x[bf.rank()])
        optimizer.unregister_window()
        with pytest.raises(RuntimeError, match="unregistered"):
            descend(model, optimizer, 2)

    bf.simulate(main, 4)


@everywhere_with_a_compiler
def test_bluefogs_factories_learn_with_unequal_numbers_of_steps():
    for factory in FACTORIES:
        model = Quadratic(9000)
        model.target = torch.ones(9000)
        optimizer = factory(torch.optim.SGD(model.parameters(), lr=0.3), model)
        for _ in range(8):
            descend(model, optimizer, 5 + bf.rank())
            bf.barrier()
        np.testing.assert_allclose(model.x().detach(), 1, atol=0.05)
    assert bf.get_current_created_window_names() == []


@pytest.mark.parametrize("factory", FACTORIES)
def test_nothing_of_an_older_model_or_optimizer_is_mixed_in(factory):
    def main():
        model = Quadratic(5)
        older = factory(torch.optim.SGD(model.parameters(), lr=0), model)
        descend(model, older, 1 + bf.rank())
        optimizer = factory(torch.optim.SGD(model.parameters(), lr=0), model)
        bf.broadcast_parameters(model.state_dict(), 0)
        expected = model.x().detach()
        assert not bf.set_topology("ring")
        descend(model, optimizer, 2 * (bf.rank() == 0))
        with bf.averaged(model):
            close(model.x().detach(), expected)
        optimizer.unregister_window()
        with bf.averaged(model):
            assert bf.set_topology("ring") and model() > 0

    bf.simulate(main, 4)
