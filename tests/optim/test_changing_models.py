"""Models that change after wrapping, and what of a model is shared between the ranks."""

import copy
import warnings

import pytest
import torch
from torch import nn

import bluefog_lite as bf
from tests.support.data import close, mine, of_all, of_rank, same
from tests.support.dense import nesterov
from tests.support.rules import UNBALANCED
from tests.support.training import ALLREDUCE, batch, exchanges, flat, network, sgd, train

OPTIONS = {
    "awc": {},
    "gradient_allreduce": {"algorithm": "gradient_allreduce"},
    "gradient_tracking": {"algorithm": "gradient_tracking"},
    "1bit": {"compression": "1bit"},
    "1bit, delay": {"compression": "1bit", "delay": 1},
    "fragments": {"fragments": 2, "delay": 2},
    "sign, delay": {"compression": "sign", "delay": 1},
    "outer": {"outer_optimizer": nesterov, "local_steps": 3, "delay": 2},
}


class Table(nn.ParameterList):
    __call__ = nn.Module.__call__

    def forward(self):
        return sum(each.square().sum() for each in self)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("change", ["add", "add to the inner", "add after the pass", "resize"])
def test_new_parameters_start_from_the_first_ranks_values(name, change):
    """With equal data, all ranks must follow plain torch with rank 0's values."""

    def run(rank, options):
        model = Table([of_rank(rank, 4, 3), of_rank(rank, 2, seed=1)])
        optimizer = inner = torch.optim.SGD(model.parameters(), lr=0.01)
        if options is not None:
            optimizer = bf.DistributedOptimizer(inner, model, **options)
        for step in range(10):
            optimizer.zero_grad()
            if change == "add after the pass":
                model().backward()
            if step == 3 and change == "resize":
                model[0].data = torch.cat([model[0].data, of_rank(rank, 2, 3, seed=2)])
            elif step == 3:
                model.append(of_rank(rank, 5, seed=2))
                target = inner if change == "add to the inner" else optimizer
                target.add_param_group({"params": [model[2]]})
            if change != "add after the pass":
                model().backward()
            optimizer.step()
        return flat(model)

    def main():
        expected = run(0, OPTIONS[name] if name == "outer" else None)
        close(run(bf.rank(), OPTIONS[name]), expected)

    bf.simulate(main, 3)


def step_on(model, optimizer, scale=1):
    optimizer.zero_grad()
    (scale * model()).backward()
    optimizer.step()


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("change", ["replace", "remove"])
def test_a_parameter_may_leave_the_optimizer(name, change):
    def run(options):
        model = Table([of_rank(0, 4, 3), of_rank(0, 2, seed=1)])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        if options is not None:
            optimizer = bf.DistributedOptimizer(optimizer, model, **options)
        for step in range(10):
            if step == 6 and change == "replace":
                model[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(of_rank(0, 5))
            elif step == 6:
                del optimizer.param_groups[0]["params"][0]
            step_on(model, optimizer)
        return flat(model)

    def main():
        # An outer optimizer does not follow plain torch, so the ranks must only agree.
        result = run(OPTIONS[name])
        close(result, bf.broadcast(result, 0) if name == "outer" else run(None))

    bf.simulate(main, 2)


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_checkpoint_keeps_each_ranks_values_of_an_added_group(tmp_path, is_inner):
    def make():
        model = Table([mine(3), mine(2, seed=1)])
        inner = torch.optim.SGD([model[0]], lr=0.1)
        optimizer = bf.DistributedOptimizer(inner, model, local_steps=10)
        (inner if is_inner else optimizer).add_param_group({"params": [model[1]]})
        return model, optimizer

    def main():
        first, second = make(), make()
        with first[1].join():
            for _ in range(2 * bf.rank()):
                step_on(*first)
        bf.save_checkpoint(tmp_path, *first)
        bf.load_checkpoint(tmp_path, *second)
        step_on(*first)
        step_on(*second)
        same(flat(second[0]), flat(first[0]))

    bf.simulate(main, 2)


def test_new_buffers_and_replaced_layers_become_equal_and_a_handed_over_parameter_is_averaged():
    def main():
        model = Table([mine(3), mine(2, seed=1), mine(2, seed=2)])
        older = bf.DistributedOptimizer(torch.optim.SGD([model[1]], lr=0), model)
        optimizer = bf.DistributedOptimizer(torch.optim.SGD([model[0]], lr=0), model)
        model[1].data.fill_(bf.rank())
        del older
        model[2] = nn.Parameter(mine(4))
        model.register_buffer("projection", mine(5))
        optimizer.add_param_group({"params": [model[1]]})
        same(model[1].data, torch.full_like(model[1], 0.5))
        same(model[2].data, of_rank(0, 4))
        same(model.projection, of_rank(0, 5))

    bf.simulate(main, 2)


def test_a_moving_average_in_the_model_causes_no_warning():
    def main():
        model = nn.ModuleList([student := network(), teacher := network()])
        optimizer = bf.DistributedOptimizer(sgd(student), model)
        for step in range(5):
            train(student, optimizer, [step])
            for average, x in zip(teacher.parameters(), student.parameters(), strict=True):
                average.data.lerp_(x.data, 0.1)

    with warnings.catch_warnings(record=True, action="always") as warned:
        bf.simulate(main, 2)
    assert not warned


def test_a_resized_parameter_keeps_the_mean_of_its_old_rows():
    def main():
        model = Table([mine(4)])
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, local_steps=9)
        model[0].data = mine(6)
        optimizer.step()
        close(model[0].detach(), torch.cat([of_all(6).mean(0)[:4], of_rank(0, 6)[4:]]))

    bf.simulate(main, 3)


WAYS_TO_MAKE_EQUAL = [
    lambda model: bf.broadcast_parameters(model.state_dict(), 1),
    lambda model: bf.allreduce_parameters(model.parameters()),
    lambda model: [bf.allreduce_(each.data) for each in model],
    lambda model: bf.wait(bf.broadcast_nonblocking_([each.data for each in model], 0)),
]


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "gradient_allreduce"])
def test_ranks_that_were_made_equal_stay_equal(name):
    def main():
        for turn, make_equal in enumerate(WAYS_TO_MAKE_EQUAL * 2):
            model = Table([100 + mine(300) / 20, 100 + mine(7, seed=1) / 20])
            options = OPTIONS[name] | {"broadcast": False}
            optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, **options)
            for _ in range(turn):
                optimizer.step()
            model()
            make_equal(model)
            equal = flat(model)
            for _ in range(7):
                optimizer.step()
                close(flat(model), equal)

    bf.simulate(main, 5)


def test_making_one_parameter_equal_leaves_the_others_exchange_alone():
    def main():
        model = Table([mine(3), mine(3, seed=1)])
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, broadcast=False)
        model()
        bf.broadcast_(model[0].data, 1)
        optimizer.step()
        close(flat(model), torch.cat([of_rank(1, 3), of_all(3, seed=1).mean(0)]))

    bf.simulate(main, 2)


def test_averaging_the_parameters_keeps_the_outer_momentum():
    def run(averages):
        model = network()
        options = {"outer_optimizer": nesterov, "local_steps": 2, "topology": "full"}
        optimizer = bf.DistributedOptimizer(sgd(model), model, **options)
        for round in range(4):
            train(model, optimizer, [round] * 2, bf.rank())
            if averages:
                bf.allreduce_parameters(model.parameters())
        return flat(model)

    bf.simulate(lambda: close(run(True), run(False)), 3)


@pytest.mark.parametrize("second", ["plain", "wrapped", "local", "none"])
def test_a_warning_names_the_trained_parameters_that_no_wrapper_covers(second):
    def main():
        model = network()
        first = bf.DistributedOptimizer(sgd(model[0]), model)
        group = {"params": model[2].parameters(), "gossip": second != "local"}
        other = torch.optim.SGD([group], lr=0.1 * (second != "none"))
        if second in ("wrapped", "local"):
            other = bf.DistributedOptimizer(other, model)
        for step in range(9):
            train(model, first, [step])
            other.step()

    with warnings.catch_warnings(record=True, action="always") as warned:
        bf.simulate(main, 2)
    texts = [str(each.message).partition(" are being")[0] for each in warned]
    assert texts == ["the parameters 2.weight, 2.bias"] * (second == "plain")


def test_caches_and_what_ddp_ignores_stay_local():
    def main():
        model = Table([mine(2), mine(2, seed=1)])
        model.register_buffer("table", mine(2 + bf.rank()), persistent=False)
        model.register_buffer("own", mine(1 + bf.rank()))
        model._ddp_params_and_buffers_to_ignore = ["own", "1"]
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model)
        optimizer.step()
        with bf.averaged(model):
            same(flat(model), torch.cat([of_rank(0, 2), mine(2, seed=1)]))
            same([model.table, model.own], [mine(2 + bf.rank()), mine(1 + bf.rank())])
            model.table = torch.ones(9)  # A longer input has made the cache grow.
        assert len(model.table) == 9

    bf.simulate(main, 3)


def test_a_random_constant_that_is_not_saved_still_starts_equal():
    def main():
        model = network()
        model.register_buffer("projection", mine(4), persistent=False)
        bf.DistributedOptimizer(sgd(model), model)
        same(model.projection, of_rank(0, 4))

    bf.simulate(main, 2)


@pytest.mark.parametrize("algorithm", ["push_sum", "push_diging"])
def test_the_mean_under_the_push_rules_is_weighted(algorithm):
    def main():
        model = Table([mine(3)])
        options = {"algorithm": algorithm, "topology": UNBALANCED, "broadcast": False}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, **options)
        for _ in range(3):
            optimizer.step()
            close(bf.averaged_state_dict(model)["0"], of_all(3).mean(0))

    bf.simulate(main, 4)


def test_a_state_dict_from_the_block_keeps_the_mean_and_its_ties():
    def main():
        model = network(bf.rank())
        model[2].weight = model[0].weight
        own = flat(model)
        with bf.averaged(model):
            expected = copy.deepcopy(model).state_dict()
            whole, part = model.state_dict(), model[2].state_dict()
            model(batch(0))
        same(whole, expected)
        same(part["bias"], expected["2.bias"])
        assert whole["0.weight"].data_ptr() == whole["2.weight"].data_ptr()
        same(flat(model), own)
        assert model.state_dict()["0.bias"].data_ptr() == model[0].bias.data_ptr()

    bf.simulate(main, 2)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("algorithm", ["awc", "atc"])
def test_weights_that_are_tied_through_their_memory_are_mixed_once(algorithm):
    def main():
        whole = nn.Parameter(mine(3, 4))
        ties = [whole, nn.Parameter(whole.data.T), nn.Parameter(whole.data[1]), whole]
        inner = torch.optim.SGD(ties, lr=0)
        bf.DistributedOptimizer(
            inner, nn.ParameterList(ties), algorithm=algorithm, broadcast=False
        ).step()
        close(whole.data, of_all(3, 4).mean(0))
        overlapping = nn.ParameterList([whole.data[:2], whole.data[1:]])
        with pytest.raises(ValueError, match="partly overlap"):
            bf.DistributedOptimizer(sgd(overlapping), overlapping, algorithm=algorithm).step()

    bf.simulate(main, 2)


def test_a_layer_that_was_frozen_again_still_mixes_after_a_restart():
    def main():
        old, new = network(bf.rank()), network(bf.rank())
        state = bf.DistributedOptimizer(sgd(old), old, broadcast=False).state_dict()
        optimizer = bf.DistributedOptimizer(sgd(new.requires_grad_(False)), new, broadcast=False)
        optimizer.load_state_dict(state)
        optimizer.step()
        assert bf.consensus_distance(new) < 1e-15

    bf.simulate(main, 2)


def test_a_newer_wrapper_takes_over_and_passes_attributes_and_arguments_on():
    class Noisy(torch.optim.SGD):
        noise = 0

        def step(self, closure=None, times=1):
            return self.noise * times

    def main():
        model = network()
        old = bf.DistributedOptimizer(sgd(model), model, algorithm=ALLREDUCE)
        optimizer = bf.DistributedOptimizer(Noisy(model.parameters()), model, algorithm="atc")
        model(batch(0, bf.rank())).sum().backward()
        assert exchanges() == 0 and old.state_dict()
        optimizer.noise = 5
        assert optimizer.step(times=2) == 10

    bf.simulate(main, 2)
