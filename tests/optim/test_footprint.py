"""The memory of link references, and the bytes that a job or a link needs to start."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import bluefog_lite as bf
from bluefog_lite.compute.fixed_point import widened
from tests.support.data import mine, of_all, of_rank, same
from tests.support.quantizing import quantized
from tests.support.rules import resting
from tests.support.training import bytes_sent

LENGTH = 40_960
MODEL_BYTES = 4 * LENGTH
ONE_BIT = 1.19 / 32  # An ordinary message, in models.
PLAIN = {"compression": "1bit", "gain": False, "drift_correction": False}
WEIGHTS = of_rank(9, LENGTH).float() / 100  # Their size is about 0.1.


def values_of(model):
    return torch.cat([each.detach().flatten() for each in model])


def nearby(distance=1e-4):
    return WEIGHTS + mine(LENGTH).float() * (distance / 10)


def models_sent(optimizer, steps):
    before = bytes_sent()
    for _ in range(steps):
        optimizer.step()
    return (bytes_sent() - before) / MODEL_BYTES


def codec_state(optimizer):
    return optimizer._synchronizer.pipeline.gossip.state


@pytest.mark.parametrize("broadcast", [True, False])
def test_the_references_of_eight_ranks_never_exceed_one_and_a_half_models(broadcast):
    def main():
        model, optimizer = resting(mine(1000).float(), broadcast=broadcast, **PLAIN)
        for step in range(12):
            if step == 7:
                model.load_state_dict(dict(zip("01", mine(2, 500, seed=1), strict=True)))
            optimizer.step()
            leaves = tree_leaves(codec_state(optimizer))
            yield sum(each.nbytes for each in leaves if torch.is_tensor(each)) / 4000

    assert bf.simulate(lambda: max(main()), 8) == [1.5] * 8


def test_the_ranks_stay_close_when_large_weights_get_tiny_updates():
    def main():
        model, optimizer = resting(WEIGHTS[:4096], **PLAIN)
        for step in range(60):
            gradient = mine(4096, seed=step).sign().float() * 1e-4  # The rate is 0.1.
            model[0].grad, model[1].grad = gradient.tensor_split(2)
            optimizer.step()
        return bf.consensus_distance(model) / 4096**0.5

    assert bf.simulate(main, 4)[0] < 2e-5  # References in bfloat16 give about 7e-5.


def test_a_reference_in_float32_from_a_checkpoint_goes_on_as_it_was():
    def main():
        model, optimizer = resting(mine(600).float(), **PLAIN)
        state, reference = optimizer.state_dict(), of_rank(5, 600).float()
        links = {"links": {1 - bf.rank(): reference}}
        state["bluefog"]["pipeline"] = {"codec": {"references float32": links}}
        optimizer.load_state_dict(state)
        x = of_all(600).float()
        for _ in range(3):
            q = torch.stack([quantized(each - reference, 1) for each in x])
            x, reference = x + (q.flip(0) - q) * 0.5, reference + (q[0] + q[1]) * 0.5
            optimizer.step()
        same(values_of(model), x[bf.rank()])

    bf.simulate(main, 2)


def test_only_the_tensors_that_differ_are_broadcast():
    def main():
        # The weak checksum of evaluations cannot see these four changes.
        corners = torch.ones(2, 1021)
        corners[:, :2] = -1 if bf.rank() else 1
        body, strided = WEIGHTS.clone(), WEIGHTS.view(64, -1).T.clone()
        model = torch.nn.ParameterList([body, strided, mine(10).float(), corners, torch.ones(0)])
        model[3].requires_grad_(False)
        before = bytes_sent()
        bf.DistributedOptimizer(torch.optim.SGD(model), model)
        assert bytes_sent() - before < 0.12 * MODEL_BYTES
        same(model[2].detach(), of_rank(0, 10).float())
        same(model[3].detach(), torch.ones(2, 1021))

    bf.simulate(main, 3)


@pytest.mark.parametrize("options", [{}, {"algorithm": "atc"}, {"delay": 1, "algorithm": "atc"}])
@pytest.mark.parametrize(("head", "extra"), [(0, 0.01), (3000, 0.07)])
def test_links_send_only_the_weights_that_differ(options, head, extra):
    def main():
        values = torch.cat([WEIGHTS[head:], mine(head).float() / 100])
        model, optimizer = resting(values, **PLAIN, **options)
        model[0].grad = mine(LENGTH // 2).float() * 1e-4
        assert models_sent(optimizer, 4) < 4 * ONE_BIT + extra
        assert not any(each["missing"] for each in codec_state(optimizer).values())

    bf.simulate(main, 2)


def test_weights_with_equal_checksums_are_not_taken_as_equal():
    def main():
        model, optimizer = resting(WEIGHTS[:600] * (-1) ** bf.rank(), **PLAIN)
        models_sent(optimizer, 40)
        assert values_of(model).abs().max() < 1e-4

    bf.simulate(main, 2)


@pytest.mark.parametrize("event", ["a new graph", "a load", "a new layer", "no state"])
def test_a_new_link_costs_a_quarter_of_a_model_and_drives_nothing_apart(event):
    def main():
        model = torch.nn.ParameterList([nearby(), torch.ones(3)])
        model[1].requires_grad_(event != "a new layer")
        bf.set_topology("ring")
        options = {"broadcast": False, **PLAIN}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, **options)
        models_sent(optimizer, 2)
        if event == "a new graph":
            bf.set_topology(bf.topology.build("full", bf.size()))
        elif event == "a load":
            model.load_state_dict({"0": -nearby(), "1": model[1]})
        elif event == "no state":
            state = optimizer.state_dict()
            optimizer.load_state_dict(state | {"bluefog": state["bluefog"] | {"pipeline": {}}})
        model[1].requires_grad_()
        mean, start = bf.allreduce(values_of(model).double()), bf.consensus_distance(model)
        sent, (links, new) = 0, (3, 1) if event == "a new graph" else (2, 2)
        for _ in range(6):
            sent += models_sent(optimizer, 1)
            assert bf.consensus_distance(model) <= start * 1.001
        assert 0.24 < (sent - (6 * links - new) * ONE_BIT) / new < 0.27
        assert bf.consensus_distance(model) < start / 2
        assert (bf.allreduce(values_of(model).double()) - mean).abs().max() < 1e-7

    bf.simulate(main, 4)


def test_a_resized_checkpoint_starts_its_links_for_free(tmp_path):
    def main(is_loading):
        model, optimizer = resting(nearby(), algorithm="atc", **PLAIN)
        if is_loading:
            with pytest.warns(match="start from their mean") if not bf.rank() else torch.no_grad():
                bf.load_checkpoint(tmp_path, model, optimizer)
        model[0].grad = mine(LENGTH // 2).float() * 1e-4
        sent = models_sent(optimizer, 3)
        bf.save_checkpoint(tmp_path, model, optimizer)
        return sent

    bf.simulate(lambda: main(False), 3)
    assert max(bf.simulate(lambda: main(True), 2)) < 3 * ONE_BIT + 0.01


@pytest.mark.parametrize("loading", [[0], [0, 1]])
def test_a_script_that_loads_weights_in_every_step_still_mixes(loading):
    def main():
        model, optimizer = resting(mine(5000).float(), **PLAIN)
        for _ in range(10):
            if bf.rank() in loading:
                model.load_state_dict({name: x + 1e-3 for name, x in model.state_dict().items()})
            optimizer.step()
        assert bf.consensus_distance(model) < 0.5  # It was about 500.

    bf.simulate(main, 2)


def test_rare_rounds_are_not_spent_on_setting_up_a_link():
    def main():
        model, optimizer = resting(nearby(0.1), local_steps=5, **PLAIN)
        models_sent(optimizer, 10)  # The first round only finds that the weights differ.
        assert bf.consensus_distance(model) < 0.01  # It was about 14.
        model.load_state_dict(dict(zip("01", (-nearby(0.1)).tensor_split(2), strict=True)))
        assert models_sent(optimizer, 5) < 0.51
        assert bf.consensus_distance(model) < 0.01

    bf.simulate(main, 2)


def test_the_values_beside_an_infinite_one_are_mixed():
    def main():
        values = mine(600).float()
        values[3] = -torch.inf
        model, optimizer = resting(values, **PLAIN)
        models_sent(optimizer, 2)
        assert model[0][3] == -torch.inf
        assert (values_of(model) - of_all(600).mean(0))[4:].abs().max() < 2e-3

    bf.simulate(main, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_of_any_layout(dtype):
    def main():
        cube = mine(7, 30, 21).to(dtype).permute(2, 0, 1)
        tensors = [mine(1)[0].to(dtype), cube, torch.ones(0).double(), mine(2051).to(dtype)]
        model = torch.nn.ParameterList(tensors)
        options = PLAIN | {"compression": "int8", "broadcast": False}
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model), model, **options)
        start = bf.allgather(values_of(model)[None])
        models_sent(optimizer, 2)
        (reference,) = codec_state(optimizer)[f"references {dtype}".replace("torch.", "")][
            "links"
        ].values()
        sent = torch.where(torch.arange(start.shape[1]) // 2048 % 2 == 0, *start)
        assert (widened(reference, len(sent)) - sent).abs().max() < 4e-3
        models_sent(optimizer, 3)
        assert (values_of(model) - start.mean(0)).abs().max() < 0.3

    bf.simulate(main, 2)
