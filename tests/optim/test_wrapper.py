"""What users do with optimizers. On the full graph with like data, all must equal plain torch."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bluefog_lite as bf
from tests.support import jobs
from tests.support.data import close, mine, of_all, same
from tests.support.everywhere import everywhere_with_a_compiler, on_real_ranks
from tests.support.internals import call_counts, matcher
from tests.support.training import (
    ALLREDUCE,
    batch,
    equals_plain_torch,
    exchanges,
    flat,
    network,
    on_two_ranks,
    seeded,
    sgd,
    train,
)


@on_two_ranks
@pytest.mark.parametrize("size", [1, 2])
def test_any_optimizer_is_used_as_it_is(algorithm, size):
    class Twice(torch.optim.Optimizer):
        def __init__(self, inner, extra):
            super().__init__(inner.param_groups, {})
            self.inner, self.extra = inner, extra

        def step(self):
            for _ in range(self.extra):
                self.inner.step()

    def with_closure(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(batch(0)).square().mean()).backward()
            return loss

        assert optimizer.step(closure) > optimizer.step(closure)

    twice = lambda model: Twice(torch.optim.AdamW(model.parameters()), 2)  # noqa: E731
    equals_plain_torch(algorithm, lambda m, o: train(m, o, range(3)), network, twice, size)
    lbfgs = lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3)  # noqa: E731
    equals_plain_torch(algorithm, with_closure, network, lbfgs, size)


@pytest.mark.parametrize("is_built_first", [True, False])
def test_a_scheduler_moves_the_real_rate_without_a_warning(is_built_first):
    def main():
        model = network()
        optimizer = inner = sgd(model, lr=1)
        if not is_built_first:
            optimizer = bf.DistributedOptimizer(inner, model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if is_built_first:
            optimizer = bf.DistributedOptimizer(inner, model)
        optimizer.load_state_dict(optimizer.state_dict())
        for step in range(3):
            train(model, optimizer, [step])
            scheduler.step()
        return inner.param_groups[0]["lr"]

    with warnings.catch_warnings(action="error"):
        assert bf.simulate(main, 2) == [0.125] * 2


@on_two_ranks
def test_clipping_and_accumulation_with_a_batch_left_over(algorithm):
    def script(model, optimizer):
        for index in [*range(5), *range(5)]:
            model(batch(index)).square().mean().backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                before = bf.is_initialized() and exchanges()
                optimizer.step()
                assert not before or algorithm == "atc" or exchanges() == before
                optimizer.zero_grad()

    equals_plain_torch(algorithm, script)


@pytest.mark.parametrize("algorithm", ["awc", "atc"])
def test_a_rank_that_overflows_skips_its_update_but_mixes(algorithm):
    def main():
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 4 * bf.rank())
        inner, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
        optimizer = bf.DistributedOptimizer(inner, model, algorithm=algorithm, broadcast=False)
        scaler.scale(model(torch.tensor([1.0 if bf.rank() else torch.inf]))).backward()
        scaler.step(optimizer)
        scaler.update()
        return model.weight.item(), scaler.get_scale()

    weights = [2, 1] if algorithm == "awc" else [1.5, 1.5]
    assert bf.simulate(main, 2) == list(zip(weights, [32768, 65536], strict=True))


@pytest.mark.parametrize("algorithm", ["awc", "atc"])
def test_two_optimizers_each_mix_once_a_step(algorithm):
    def main():
        maker, judge = network(), network(1)
        first, second = (
            bf.DistributedOptimizer(sgd(m), m, algorithm=algorithm) for m in (maker, judge)
        )
        for step in range(3):
            judge.requires_grad_(False)
            train(lambda x: judge(maker(x)), first, [step], bf.rank())
            judge.requires_grad_(True)
            train(judge, second, [step], bf.rank())
        return call_counts()["'optimizer 1'"], call_counts()["'optimizer 2'"]

    assert bf.simulate(main, 2) == [(3, 3)] * 2


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(3, 3).double(), nn.Linear(3, 3).double()
        self.tied.weight = self.first.weight

    def forward(self, x):
        return checkpoint(self.tied, self.first(self.first(x)).tanh(), use_reentrant=False).tanh()


@on_two_ranks
def test_reuse_checkpointing_and_a_lone_evaluation_make_one_exchange(algorithm):
    def script(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            model(model(batch(step))).sum().backward()
            optimizer.step()
            if bf.is_initialized() and bf.rank() == 0:
                with torch.no_grad():
                    model(batch(0))
                model.eval()(batch(0))
                model.train()
        assert not bf.is_initialized() or (exchanges() == 3 and not matcher().active)

    equals_plain_torch(algorithm, script, lambda: seeded(Awkward()))


@on_two_ranks
def test_reentrant_checkpointing_and_hooks_that_never_fire(algorithm):
    def script(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            hidden = model.forward(batch(step))
            model.forward(checkpoint(model.forward, hidden, use_reentrant=True)).sum().backward()
            optimizer.step()

    equals_plain_torch(algorithm, script)


@on_two_ranks
def test_unfreezing_and_new_groups(algorithm):
    def make_model():
        model = network()
        model[0].weight.requires_grad_(False)
        return model

    def script(model, optimizer):
        train(model, optimizer, range(2))
        model[0].weight.requires_grad_(True)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.3})
        train(model, optimizer, range(2))

    equals_plain_torch(algorithm, script, make_model, lambda model: sgd(model[0]))

    def main():  # and they do mix from then on
        model = make_model()
        options = {} if algorithm == "gradient_allreduce" else {"topology": "full"}
        optimizer = bf.DistributedOptimizer(sgd(model[0]), model, algorithm=algorithm, **options)
        model[0].weight.requires_grad_(True)
        optimizer.add_param_group({"params": model[2].parameters()})
        train(model, optimizer, range(2), bf.rank())
        for group in optimizer.param_groups:
            group["lr"] = 0
        train(model, optimizer, [0])
        assert bf.consensus_distance(model) < 1e-15

    bf.simulate(main, 2)


@on_two_ranks
def test_sparse_gradients_and_a_branch_used_on_one_rank(algorithm):
    def main():
        model = nn.ModuleList(nn.Embedding(3, 1, sparse=sparse) for sparse in (True, False, False))
        for table in model:
            nn.init.zeros_(table.weight)
        inner = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm=algorithm)
        row = torch.tensor([bf.rank()])
        (model[0](row) + (model[1](row) if bf.rank() == 0 else 0)).backward(torch.ones(1, 1))
        optimizer.step()
        assert model[0].weight.grad.is_sparse and model[2].weight.grad is None
        with bf.averaged(model):
            return flat(model).tolist()

    assert bf.simulate(main, 2) == [[-0.5, -0.5, 0, -0.5, 0, 0, 0, 0, 0]] * 2


@everywhere_with_a_compiler
def test_mixed_types_and_layouts():
    def make(rank):
        layers = [
            nn.Conv2d(2, 3, 1),
            nn.Conv2d(3, 2, 3),
            nn.Linear(9, 9000).bfloat16(),
            nn.Linear(2, 2).double(),
        ]
        return seeded(nn.ModuleList(layers), rank).to(memory_format=torch.channels_last)

    model = make(bf.rank())
    before = [(p.data_ptr(), p.stride()) for p in model.parameters()]
    bf.DistributedOptimizer(sgd(model, 0), model, topology="full", broadcast=False).step()
    assert [(p.data_ptr(), p.stride()) for p in model.parameters()] == before
    for parameter, *everyones in zip(
        model.parameters(), *(make(r).parameters() for r in range(4)), strict=True
    ):
        expected = torch.stack(everyones).double().mean(0).to(parameter.dtype)
        torch.testing.assert_close(parameter, expected)


@pytest.mark.parametrize("passed", ["the result", "the original", "before compiling", "in place"])
def test_torch_compile_keeps_the_overlap(passed):
    plain = network()
    train(plain, sgd(plain), range(3))

    def main():
        model = network()
        options = {"backend": "aot_eager", "fullgraph": True}
        if passed == "before compiling":
            optimizer = bf.DistributedOptimizer(sgd(model), model)
        if passed == "in place":
            model.compile(**options)
        compiled = model if passed == "in place" else torch.compile(model, **options)
        if passed != "before compiling":
            given = compiled if passed == "the result" else model
            optimizer = bf.DistributedOptimizer(sgd(model), given)
        train(compiled, optimizer, range(3))
        close(flat(model), flat(plain))
        assert exchanges() == 3
        compiled(batch(3)).sum().backward()
        assert exchanges() == 4
        close(flat(copy.deepcopy(compiled)), flat(plain))
        optimizer.step()
        del optimizer
        compiled(batch(4))
        assert exchanges() == 4

    try:
        bf.simulate(main, 2)
    finally:
        torch.compiler.reset()


@on_two_ranks
def test_the_users_edits_stay(algorithm):
    def script(model, optimizer):
        seeded(model, 5)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.tensor([step % 3])).sum().backward()
            optimizer.param_groups[0]["lr"] = step / 10
            model[1].bias.data = model[1].bias.data + 1  # in mid-step, and to new memory
            optimizer.step()
            model[1].weight.data.clamp_(-0.1, 0.1)

    make = lambda: seeded(nn.Sequential(nn.Embedding(3, 9, max_norm=1), nn.Linear(9, 2)))  # noqa: E731
    equals_plain_torch(algorithm, script, make)


def test_an_edit_before_the_pass_is_mixed_and_one_after_it_is_kept():
    def main():
        model = nn.Linear(1, 1, bias=False)
        optimizer = bf.DistributedOptimizer(sgd(model, 0), model)
        model.weight.data.fill_(2 * bf.rank())
        model(torch.ones(1))
        model.weight.data += 10 * bf.rank()
        optimizer.step()
        return model.weight.item()

    assert bf.simulate(main, 2) == [1, 11]


def test_groups_mix_every_fourth_step_unless_they_stay_local():
    def main():
        model, history = network(bf.rank()), []
        groups = [{"params": [model[0].weight]}, {"params": [model[0].bias]}]
        groups.append({"params": model[2].parameters(), "gossip": False})
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(groups, lr=0), model, local_steps=4)
        same(flat(model[0]), flat(network(0)[0]))
        for step in range(8):
            seeded(model[0], bf.rank())
            train(model, optimizer, [step])
            history.append(bf.consensus_distance(model) < 1e-15)
        with bf.averaged(model):
            same(flat(model[2]), flat(network(bf.rank())[2]))
        return history

    assert bf.simulate(main, 2)[1] == [False, False, False, True] * 2


def test_models_can_be_saved_and_copied(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def size_of(thing):
        torch.save(thing, file := io.BytesIO())
        return file.tell()

    def main():
        model = network()
        before = size_of(model.state_dict())
        optimizer = bf.DistributedOptimizer(sgd(model), model)
        train(model, optimizer, range(2), bf.rank())
        assert size_of(model.state_dict()) == before and size_of(model) < 3 * before
        same(safetensors.load(safetensors.save(model.state_dict())), dict(model.state_dict()))
        copy.deepcopy(model)(batch(0)).sum().backward()
        assert exchanges() == 2

    bf.simulate(main, 2)


@everywhere_with_a_compiler
def test_buffers_stay_local_until_the_model_is_averaged():
    model = nn.BatchNorm1d(3, momentum=1).double()
    model.running_var.fill_(bf.rank())
    optimizer = bf.DistributedOptimizer(sgd(model), model)
    assert model.running_var.eq(0).all()
    train(model, optimizer, [0], bf.rank())
    close(model.running_mean, batch(0, bf.rank()).mean(0))
    model.weight.data.copy_(mine(3))
    model.bias.data.zero_()
    own = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError), bf.averaged(model):
        close(model.running_mean, torch.stack([batch(0, r) for r in range(4)]).mean((0, 1)))
        close(model.weight.detach(), of_all(3).mean(0))
        raise KeyError
    same(model.state_dict(), own)
    expected = (of_all(3) - of_all(3).mean(0)).square().sum(1).mean().sqrt().item()
    assert bf.consensus_distance(model) == pytest.approx(expected)


@on_real_ranks
def test_forked_data_loader_workers():
    model = seeded(nn.Linear(3, 30_000).double())
    optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm="atc", topology="full")
    plain = copy.deepcopy(model)
    train(plain, sgd(plain), range(3))
    held = bf.neighbor_allreduce(torch.ones(50_000))
    data = torch.cat([batch(step) for step in range(3)])
    for inputs in torch.utils.data.DataLoader(
        data, 4, num_workers=1, multiprocessing_context="fork"
    ):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    close(flat(model), flat(plain))
    assert held.eq(1).all()


@on_two_ranks
def test_ranks_with_fewer_batches_keep_up(algorithm):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=algorithm)
        for _ in range(2):
            with optimizer.join():
                train(model, optimizer, range([0, 5, 2][bf.rank()]), bf.rank())
        with bf.averaged(model):
            assert not flat(model).allclose(flat(network()))
        return optimizer.state_dict()["bluefog"]["steps"], exchanges(), bf.consensus_distance(model)

    first, *others = bf.simulate(main, 3)
    assert first[0] == 10 and others == [first] * 2
    assert algorithm != "gradient_allreduce" or first[2] < 1e-15


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda m: ({"algorithm": "sgd"}, m), ValueError, "awc, atc"),
        (lambda m: ({"local_steps": 0}, m), ValueError, "local_steps"),
        (
            lambda m: ({"algorithm": "gradient_allreduce", "local_steps": 2}, m),
            ValueError,
            "local SGD",
        ),
        (lambda m: ({}, m.parameters()), TypeError, "generator"),
        (lambda m: ({"local_steps": 1 + bf.rank()}, m), bf.MismatchError, "local_steps=2"),
        (
            lambda m: ({"topology": ["ring", "base2"][bf.rank() % 2]}, m),
            bf.MismatchError,
            "topology",
        ),
        (
            lambda m: ({}, m.append(nn.Linear(3, 1 + bf.rank() // 2))),
            bf.MismatchError,
            r"3.weight \(float32\[1, 3\]\), where rank 2 has 3.weight \(float32\[2, 3\]\)",
        ),
    ],
)
def test_mistakes_are_explained_on_every_rank(make, error, text):
    def main():
        inner = sgd(model := network())
        options, model = make(model)
        with pytest.raises(error, match=text):
            bf.DistributedOptimizer(inner, model, **options)

    bf.simulate(main, 3)


def test_a_rank_that_leaves_out_its_step_is_no_hang():
    def main():
        model = nn.Linear(200, 200)
        optimizer = bf.DistributedOptimizer(sgd(model), model)
        model(torch.ones(200))
        with pytest.raises(bf.MismatchError, match="wait for each other"):
            optimizer.step() if bf.rank() else bf.barrier()

    bf.simulate(main, 2)


def test_stats_find_the_slow_rank():
    def main():
        bf.set_topology("ring")
        before = bf.stats()
        if bf.rank() == 2:  # simulated time passes only in polls and waits
            never = bf.neighbor_allreduce_nonblocking(torch.ones(0), name="slow")
            for _ in range(300):
                bf.poll(never)
        for length in (10, 100_000):
            bf.neighbor_allreduce(torch.ones(length))
        after = bf.stats()
        sent = {peer: n - before.get(peer, [0])[0] for peer, (n, _) in after.items()}
        return sent, max(after, key=lambda peer: after[peer].seconds_waiting)

    sent, slowest = bf.simulate(main, 4)[1]
    assert (sent[0], sent[2], sent.get(3, 0), slowest) == (400_040, 400_040, 0, 2)


def test_gradient_allreduce_equals_distributed_data_parallel(tmp_path):
    script = jobs.warm_python(f"""
        import copy, contextlib, torch, torch.distributed as dist, bluefog_lite as bf
        bf.init()
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=bf.rank(), world_size=2)
        torch.manual_seed(bf.rank())
        ours = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(4))).double()
        theirs = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
        plain = torch.optim.Adam(theirs.parameters())
        inner = torch.optim.Adam(ours.parameters())
        wrapped = bf.DistributedOptimizer(inner, ours, algorithm="gradient_allreduce")
        for step in range(6):
            x = torch.randn(3, 600).double()
            for model, syncer in ((ours, wrapped), (theirs, theirs)):
                with contextlib.nullcontext() if step % 2 else syncer.no_sync():
                    model(x).square().mean().backward()
            for a, b in zip(ours.parameters(), theirs.parameters()):
                torch.testing.assert_close((a, a.grad), (b, b.grad), rtol=1e-12, atol=1e-12)
            for optimizer in (wrapped, plain) if step % 2 else ():
                optimizer.step()
                optimizer.zero_grad()
        dist.destroy_process_group()
    """)
    jobs.succeed([*jobs.bfrun(2), *script], GLOO_SOCKET_IFNAME="lo")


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


def test_a_line_search_on_non_iid_data_equals_one_on_all_of_it():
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
