"""A script loads or edits the weights in the middle of a run."""

import copy

import pytest
import torch

import bluefog_lite as bf
from tests.support.data import close, of_all, of_rank, same
from tests.support.rules import FOLLOW_OLD_GRADIENTS, OUTER, RULES, wrapped
from tests.support.training import (
    Quadratic,
    assert_alike_on_all_ranks,
    batch,
    descend,
    flat,
    network,
    sgd,
    train,
)


def overwrite(model, values):
    for part, new in zip(model.parts, values.tensor_split(3), strict=True):
        part.data.copy_(new)


def load(model, values):
    model.parts.load_state_dict({str(i): part for i, part in enumerate(values.tensor_split(3))})


@pytest.mark.parametrize("steps_before", [1, 4])
@pytest.mark.parametrize(("replace", "distance"), [(overwrite, 1000), (load, 1e-3)])
def test_loaded_weights_stay(steps_before, replace, distance):
    def main():
        for name, options in RULES.items():
            model = Quadratic(1000)
            optimizer = wrapped(model, options)
            descend(model, optimizer, steps_before)
            loaded = bf.allreduce(model.x().detach()) + distance
            replace(model, loaded)
            bf.barrier()
            close(torch.cat(list(bf.averaged_state_dict(model).values())), loaded)
            optimizer.zero_grad()
            if name in FOLLOW_OLD_GRADIENTS:
                optimizer.param_groups[0]["lr"] = 0
            for _ in range(6):
                optimizer.step()
                assert (model.x() - loaded).abs().max() < 1e-9, name

    bf.simulate(main, 4)


def test_a_load_is_noticed_across_a_checkpoint_and_touches_only_its_own_parameter(tmp_path):
    def main(loads):
        model = Quadratic(30)
        optimizer = wrapped(model, OUTER)
        descend(model, optimizer, 5)
        if loads:
            model.parts[0].data.fill_(1)
        bf.save_checkpoint(tmp_path, model, optimizer)
        optimizer = wrapped(model, OUTER)
        bf.load_checkpoint(tmp_path, model, optimizer)
        for _ in range(3):
            optimizer.zero_grad(), optimizer.step()
        return model.x().detach()

    loaded, untouched = (bf.simulate(lambda loads=loads: main(loads), 2)[0] for loads in (1, 0))
    same(loaded, torch.cat([torch.ones(10).double(), untouched[10:]]))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_resuming_is_no_replacement_but_other_weights_with_the_same_state_are(order):
    def clipped_steps(model, optimizer):
        for _ in range(4):
            descend(model, optimizer, 1)
            overwrite(model, model.x().clamp(-8, 8))
        return model.x().detach()

    def resume(states):
        model = Quadratic(30)
        parts = model, wrapped(model, {**OUTER, "topology": "full"})
        for index in order if states else ():
            parts[index].load_state_dict(copy.deepcopy(states[index]))
        return parts

    def main():
        parts = resume(None)
        clipped_steps(*parts)
        states = copy.deepcopy([each.state_dict() for each in parts])
        same(clipped_steps(*resume(states)), clipped_steps(*parts))
        states[0] = {key: value + 1e-3 for key, value in states[0].items()}
        model, optimizer = resume(states)
        optimizer.step(), optimizer.step()
        close(model.x().detach(), bf.allreduce(torch.cat(list(states[0].values()))))

    bf.simulate(main, 2)


def test_weights_that_are_loaded_after_a_pass_stay_unless_every_pass_loads():
    def main():
        model = Quadratic(9)
        optimizer, ones, own = wrapped(model, {}), torch.ones(9).double(), model.x().detach()
        for _ in range(2):
            model()
            load(model, ones)
            optimizer.step()
            same(model.x().detach(), ones)
            optimizer.step()
            overwrite(model, own)
        for _ in range(2):
            model()
            load(model, own)
            optimizer.step()
        close(model.x().detach(), of_all(9).mean(0))

    bf.simulate(main, 2)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x, step: x.clamp(-8, 8),
        lambda x, step: x * 0.99,
        lambda x, step: x * (1 - 1e-6 * (step % 2)),
        lambda x, step: x + of_rank(step, 300, seed=5) * 0.01 * 2**step,
    ],
    ids=["clipping", "decay", "now and then", "growing noise"],
)
def test_a_routine_edit_is_a_part_of_the_local_progress(edit):
    def main():
        model = Quadratic(300)
        overwrite(model, edit(of_rank(0, 300), 0))
        optimizer = wrapped(model, {**OUTER, "topology": "full"})
        for step in range(12):
            descend(model, optimizer, 1)
            overwrite(model, edit(model.x(), step))
        return model.x().detach(), of_all(300, seed=1)

    results, targets = zip(*bf.simulate(main, 2), strict=True)
    x = anchor = edit(of_rank(0, 300), 0)
    velocity = 0
    for step in range(12):
        x = x - 0.1 * (x - targets[0])
        if step % 2:
            change = (anchor - x).mean(0)
            velocity = 0.9 * velocity + change
            x = anchor = anchor - 0.7 * (change + 0.9 * velocity)
        x = edit(x, step)
    close(torch.stack(results), x.expand(2, -1))


def test_a_rule_of_ones_own_learns_of_replaced_parameters():
    class Watcher(bf.UpdateRule):
        remembers_parameters = True

        def step(self, step):
            self.seen = step.replaced
            step.adapt()

    def main():
        model, rule = Quadratic(9), Watcher()
        optimizer = wrapped(model, {"algorithm": rule})
        descend(model, optimizer, 3)
        model.load_state_dict({"parts.1": torch.zeros(3)}, strict=False)
        for expected in ([False, True, False], [False] * 3):
            descend(model, optimizer, 1)
            assert rule.seen == expected
        rule.remembers_parameters = False
        with pytest.raises(TypeError, match="remembers_parameters"):
            optimizer.step()

    bf.simulate(main, 1)


@pytest.mark.parametrize("ranks_that_look", [[0], [0, 1, 2, 3]])
@pytest.mark.filterwarnings("ignore:NaN or infinity first appeared")
def test_a_pass_before_loading_or_in_the_averaged_model_leaves_no_trace(tmp_path, ranks_that_look):
    def main(looks):
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model), model, broadcast=False)
        train(model, optimizer, [0], bf.rank())
        bf.save_checkpoint(tmp_path, model, optimizer)
        if looks and bf.rank() in ranks_that_look:
            model[0].weight.data.fill_(torch.nan)
            model(batch(0))
        bf.load_checkpoint(tmp_path, model, optimizer)
        with bf.averaged(model):
            model.train(looks)(batch(0))
        train(model.train(), optimizer, [1, 2], bf.rank())
        return flat(model)

    same(bf.simulate(lambda: main(True), 4), bf.simulate(lambda: main(False), 4))


@pytest.mark.filterwarnings("ignore:NaN or infinity first appeared")
def test_loading_a_state_after_a_pass_on_nan_weights():
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model)
        model[0].weight.data.fill_(torch.nan)
        model(batch(0))
        model.load_state_dict(network().state_dict())
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, [0, 1])
        assert_alike_on_all_ranks(model)

    bf.simulate(main, 2)
