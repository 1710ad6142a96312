"""Ranks that run out, passes that fail, weights that are tied, and models that are reloaded."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bluefog_lite as bf
from tests.support.data import close, mine, of_all, same
from tests.support.training import ALGORITHMS, batch, exchanges, flat, network, sgd, train

ALLREDUCE = "gradient_allreduce"


def assert_alike_on_all_ranks(model):
    assert flat(model).isfinite().all()
    same(flat(model), bf.broadcast(flat(model), 0))


@pytest.mark.parametrize("style", ["scaled", "clipped", "zeroed last", "closure"])
def test_a_rank_that_ran_out_under_allreduce_ends_like_the_others(style):
    def main():
        model, scaler = network().float(), torch.amp.GradScaler("cpu", enabled=style == "scaled")
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=ALLREDUCE)

        def closure():
            if style != "zeroed last":
                optimizer.zero_grad()
            scaler.scale(model(batch(0, bf.rank()).float()).square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01 if style == "clipped" else 1e9)

        def step():
            optimizer.step(closure) if style == "closure" else (closure(), scaler.step(optimizer))
            scaler.update()
            if style == "zeroed last":
                optimizer.zero_grad()

        with optimizer.join():
            for _ in range(1 + 2 * bf.rank()):
                step()
        assert all(p.grad is None for p in model.parameters()) or bf.rank()
        step()
        assert_alike_on_all_ranks(model)

    bf.simulate(main, 2)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "bluefog"])
def test_two_optimizers_join_together(algorithm):
    def wrap(model):
        if algorithm == "bluefog":
            return bf.DistributedNeighborAllreduceOptimizer(sgd(model), model, 2)
        return bf.DistributedOptimizer(sgd(model), model, algorithm=algorithm)

    def main():
        models = [network(), network(1)]
        first, second = map(wrap, models)
        with first.join(), second.join():
            for step in range(1 + 3 * bf.rank()):
                train(models[0], first, [step])
                train(models[1], second, [step, step])
        return exchanges(), first.state_dict()["bluefog"]["steps"]

    one, other = bf.simulate(main, 2)
    assert one == other and one[1] == 4


def test_bluefogs_count_of_passes_survives_evaluation_and_recomputation():
    def rounds(forward):
        model = network()
        optimizer = bf.DistributedNeighborAllreduceOptimizer(sgd(model), list(model), 4)
        with torch.no_grad():
            model(batch(0))
        for _ in range(8):
            forward(model).sum().backward()
            optimizer.step()
        return optimizer.state_dict()["bluefog"]["rounds"]

    def recomputed(model):
        return checkpoint(
            model[1:], checkpoint(model[0], batch(0), use_reentrant=False), use_reentrant=False
        )

    for forward in (lambda model: model[0].weight, recomputed):
        assert bf.simulate(lambda forward=forward: rounds(forward), 2) == [2, 2]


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


def test_an_overflow_that_one_scaler_alone_sees_is_skipped_by_all():
    def main():
        model, scaler = network().float(), torch.amp.GradScaler("cpu")
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=ALLREDUCE)
        with optimizer.no_sync():
            scaler.scale(model(batch(0).float()).sum() * (1e38 if bf.rank() else 1)).backward()
        scaler.step(optimizer)
        same(flat(model), flat(network().float()))

    with pytest.warns(match="scales now differ"):
        bf.simulate(main, 2)


def test_gradients_are_averaged_once_after_a_failed_pass_and_under_reentrant_checkpointing():
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=ALLREDUCE)
        x = model[:2](batch(0))
        x.register_hook(lambda _: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            model[2](x).sum().backward()
        model.zero_grad()
        model(batch(0, bf.rank())).sum().backward()
        same(model[2].weight.grad, bf.broadcast(model[2].weight.grad, 0))
        optimizer.zero_grad()
        before, x = exchanges(), batch(1, bf.rank()).requires_grad_()
        for _ in range(2 + bf.rank()):
            x = checkpoint(model, x, use_reentrant=True)
        x.sum().backward()
        same(model[0].weight.grad, bf.broadcast(model[0].weight.grad, 0))
        assert exchanges() - before == 2  # the one bucket, and again as it has grown since

    bf.simulate(main, 2)


def test_a_line_search_on_unlike_data_equals_one_on_all_of_it():
    def fit(model, optimizer, inputs):
        def closure():
            optimizer.zero_grad()
            (loss := (model(inputs) - 1).square().mean()).backward()
            return loss

        optimizer.step(closure)
        return flat(model)

    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(lbfgs(model), model, algorithm=ALLREDUCE)
        return fit(model, optimizer, batch(0, bf.rank()))

    plain = network()
    expected = fit(plain, lbfgs(plain), torch.cat([batch(0, 0), batch(0, 1)]))
    torch.testing.assert_close(bf.simulate(main, 2), [expected] * 2)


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
