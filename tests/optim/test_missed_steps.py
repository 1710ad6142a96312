"""One rank misses a step: it catches an exception, overflows, or has run out of batches."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bluefog_lite as bf
from tests.support.data import close, of_all, same
from tests.support.everywhere import everywhere_with_a_compiler
from tests.support.rules import CASES, wrapped
from tests.support.training import (
    ALGORITHMS,
    ALLREDUCE,
    Quadratic,
    assert_alike_on_all_ranks,
    batch,
    exchanges,
    flat,
    network,
    sgd,
    train,
)


class Mishap(Exception):
    pass


def fail(*_):
    raise Mishap


def failing_on(rank):
    return pytest.raises(Mishap) if bf.rank() == rank else contextlib.nullcontext()


@everywhere_with_a_compiler
def test_an_inner_step_that_raises_is_a_step_without_an_update():
    def run(options, length, raises):
        model = Quadratic(length)
        optimizer = wrapped(model, options)
        for index in range(4):
            is_bad = (bf.rank(), index) == (1, 1)
            optimizer.zero_grad()
            model().backward()
            if is_bad:
                optimizer.optimizer.step = fail if raises else lambda: None
            with pytest.raises(Mishap) if is_bad and raises else contextlib.nullcontext():
                optimizer.step()
            vars(optimizer.optimizer).pop("step", None)
        return model.x().detach()

    for algorithm in ("awc", "atc"):  # 2 MiB, which peers read in place or pull
        options = {"algorithm": algorithm}
        same(run(options, 2**18, raises=True), run(options, 2**18, raises=False))
    for _, options in CASES.values():
        same(run(options, 40, raises=True), run(options, 40, raises=False))


@pytest.mark.parametrize("is_hooked", [True, False])
@pytest.mark.parametrize("bucket_bytes", ["1", "1000000"])
def test_a_failed_backward_pass_is_replaced_by_the_next_batch(monkeypatch, is_hooked, bucket_bytes):
    monkeypatch.setenv("BLUEFOG_FUSION_THRESHOLD", bucket_bytes)

    def clipped_step(model, optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    def main():
        model, kept = network(), []
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=ALLREDUCE)
        forward = model if is_hooked else model.forward
        for step in range(3):
            if (bf.rank(), step) == (0, 1):
                hidden = model[:2](batch(9))
                hidden.register_hook(fail)
                with pytest.raises(Mishap) as caught:
                    clipped_step(model, optimizer, model[2](hidden).sum())
                kept.append(caught)  # its traceback keeps the failed graph alive
            clipped_step(model, optimizer, forward(batch(step, bf.rank())).square().mean())
        return flat(model)

    plain = network()
    optimizer = sgd(plain)
    for step in range(3):
        inputs = torch.cat([batch(step, rank) for rank in range(3)])
        clipped_step(plain, optimizer, plain(inputs).square().mean())
    first, *others = bf.simulate(main, 3)
    same(others, [first] * 2)
    close(first, flat(plain))


def test_a_backward_pass_fails_after_two_optimizers_have_begun_to_average():
    def main():
        models = network(), network(1)
        optimizers = [bf.DistributedOptimizer(sgd(m), m, algorithm=ALLREDUCE) for m in models]
        inputs = batch(0, bf.rank()).requires_grad_()
        if bf.rank() == 0:
            (spoiled := inputs.clone()).register_hook(fail)
            with pytest.raises(Mishap):
                models[1](models[0](spoiled)).sum().backward()
        models[1](models[0](inputs)).sum().backward()
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.step()
            assert_alike_on_all_ranks(model)

    bf.simulate(main, 3)


@pytest.mark.parametrize("scales", [False, True])
def test_a_rank_without_a_batch_takes_the_final_gradients_and_keeps_what_is_local(scales):
    def main():
        model, scaler = nn.Embedding(5, 2, sparse=True), torch.amp.GradScaler("cpu", enabled=scales)
        head = nn.Linear(2, 1 + bf.rank())
        local = {"params": head.parameters(), "gossip": False, "lr": bf.rank() / 10}
        inner = torch.optim.SGD([{"params": model.parameters()}, local], lr=1, momentum=0.9)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm=ALLREDUCE)
        before = model.weight.detach().clone()
        if bf.rank():
            scaler.scale(model(torch.tensor([3])).sum()).backward()
            model.weight.grad /= 2
            scaler.step(optimizer)
        else:
            optimizer.step()
        before[3] -= 0.25
        same(model.weight.detach(), before)
        assert inner.param_groups[1]["lr"] == bf.rank() / 10

    with pytest.warns(match="GradScalers") if scales else contextlib.nullcontext():
        bf.simulate(main, 2)


def test_a_rank_that_misses_an_update_is_repaired_also_after_a_restart(tmp_path):
    def begin():
        model = network()
        inner = torch.optim.Adam(model.parameters())
        return model, bf.DistributedOptimizer(inner, model, algorithm=ALLREDUCE)

    def main():
        model, optimizer = begin()
        if bf.rank() == 0:
            optimizer.optimizer.register_step_pre_hook(fail)
        with failing_on(0):
            train(model, optimizer, [0], bf.rank())
        bf.save_checkpoint(tmp_path, model, optimizer)
        model, optimizer = begin()
        bf.load_checkpoint(tmp_path, model, optimizer)
        for step in (1, 2):
            train(model, optimizer, [step], bf.rank())
            assert_alike_on_all_ranks(model)

    bf.simulate(main, 3)


def test_a_step_that_one_rank_leaves_out_is_an_error_on_all(tmp_path):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=ALLREDUCE)
        bf.save_checkpoint(tmp_path, model, optimizer)
        model(batch(0, bf.rank())).sum().backward()
        if bf.rank():
            optimizer.step()
        with pytest.raises(bf.MismatchError, match=r"left out a step\(\)"):
            train(model, optimizer, [1], bf.rank())
        with pytest.raises(bf.BluefogError, match="cannot go on"):
            train(model, optimizer, [2], bf.rank())
        bf.load_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, [0, 1], bf.rank())
        assert_alike_on_all_ranks(model)

    bf.simulate(main, 3)


def test_a_scheduler_that_falls_behind_under_allreduce_is_reported():
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=ALLREDUCE)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(5):
            train(model, optimizer, [step])
            if (bf.rank(), step) != (1, 1):
                scheduler.step()

    with pytest.warns(match="different learning rates") as warned:
        bf.simulate(main, 2)
    assert len(warned) == 2  # once on each rank


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("fails_after_backward", [False, True])
def test_a_closure_that_raises_within_a_line_search(algorithm, fails_after_backward):
    def main():
        model, calls = network(), []
        inner = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        options = {} if algorithm == ALLREDUCE else {"topology": "full"}
        optimizer = bf.DistributedOptimizer(inner, model, algorithm=algorithm, **options)

        def closure():
            calls.append(bf.rank() == 0 and len(calls) == 1)
            if calls[-1] and not fails_after_backward:
                fail()
            optimizer.zero_grad()
            (loss := (model(batch(0, bf.rank())) - 1).square().mean()).backward()
            return fail() if calls[-1] else loss

        with failing_on(0):
            optimizer.step(closure)
        if algorithm != ALLREDUCE:
            inner.state.clear()  # LBFGS cannot go on from a step that broke off, in plain torch too
        first = optimizer.step(closure)
        assert optimizer.step(closure) < first or algorithm != ALLREDUCE
        if algorithm != "awc":
            close(flat(model), bf.broadcast(flat(model), 0))
        assert optimizer.state_dict()["bluefog"]["rounds"] == 3

    bf.simulate(main, 2)


def test_a_grad_scaler_applies_its_scale_once_after_a_step_has_raised():
    def main():
        model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
        nn.init.zeros_(model.weight)
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)
        hook = optimizer.optimizer.register_step_pre_hook(fail)
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1))).backward()
            with contextlib.suppress(Mishap):
                scaler.step(optimizer)
                scaler.update()
            hook.remove()
        return model.weight.item()

    assert bf.simulate(main, 2) == [-1, -1]


def test_an_outer_step_that_raises_does_not_split_the_replicas():
    class Flaky(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            return fail() if (bf.rank(), self.calls) == (0, 2) else super().step()

    def main():
        model = Quadratic(5)
        options = {"outer_optimizer": lambda tensors: Flaky(tensors, lr=5), "topology": "full"}
        optimizer = wrapped(model, options)
        for _ in range(50):
            optimizer.zero_grad()
            model().backward()
            with contextlib.suppress(Mishap):
                optimizer.step()
        close(model.x().detach(), of_all(5, seed=1).mean(0))

    bf.simulate(main, 3)


@pytest.mark.parametrize("algorithm", ["awc", "atc"])
def test_an_interrupt_in_the_inner_step_leaves_no_peer_waiting(algorithm):
    def interrupt():
        raise KeyboardInterrupt

    def main():
        model = Quadratic(20_000)
        optimizer = wrapped(model, {"algorithm": algorithm})
        while optimizer.state_dict()["bluefog"]["rounds"] < 3:
            model().backward()
            if bf.rank() == 0 and not hasattr(model, "was_interrupted"):
                optimizer.optimizer.step, model.was_interrupted = interrupt, True
            with contextlib.suppress(KeyboardInterrupt):
                optimizer.step()
            vars(optimizer.optimizer).pop("step", None)
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step(), optimizer.step()
        assert bf.consensus_distance(model) < 1e-10

    bf.simulate(main, 4)


def test_a_rule_whose_round_breaks_off_refuses_to_go_on_with_its_state():
    class Flaky(bf.Sign):
        calls = 0

        def compress(self, flat):
            self.calls += 1
            return fail() if (bf.rank(), self.calls) == (0, 2) else super().compress(flat)

    def main():
        model, errors = Quadratic(5), []
        optimizer = wrapped(model, {"compression": Flaky(), "topology": "full"})
        for _ in range(4):
            try:
                optimizer.step()
            except (Mishap, bf.BluefogError) as error:
                errors.append(error)
            with contextlib.suppress(bf.MismatchError):
                bf.barrier()
        assert "cannot go on" in str(errors[-1])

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
