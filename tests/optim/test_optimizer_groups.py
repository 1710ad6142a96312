"""An optimizer in a group must do exactly what it does in a job that consists of that group."""

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.optim.options import RULES
from tests.support.data import close
from tests.support.dense import nesterov
from tests.support.everywhere import everywhere
from tests.support.groups import grid, group_in_order, inputs_of
from tests.support.internals import set_hosts
from tests.support.training import batch, exchanges, flat, network, sgd, train

GROUPS = [[7, 4, 1, 2], [0, 5, 6, 8]]  # With 3 ranks on a machine, both span three machines.
OPTIONS = [
    *({"algorithm": name} for name in RULES if name != "async_push_sum"),
    {"topology": "directed_ring", "local_steps": 2, "global_average_every": 2},
    {"topology": "full", "outer_optimizer": nesterov, "local_steps": 2},
    {"compression": "bf16"},
    {"compression": "int8"},
    {"compression": "1bit"},
    {"compression": "2bit", "hierarchical": True, "delay": 1, "fragments": 2},
    {"hierarchical": True, "topology": "directed_ring"},
    {"hierarchical": True, "compression": "bf16", "algorithm": "atc"},
]


def run(group, data_rank, steps=4, **options):
    model = network(data_rank)
    momentum = 0.0 if options.get("algorithm") in ("exact_diffusion", "push_diging") else 0.5
    inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    optimizer = bf.DistributedOptimizer(inner, model, group=group, **options)
    with optimizer.join():
        train(model, optimizer, range(steps - (bf.rank(group) == 1)), data_rank)
    with bf.averaged(model, group=group):
        mean = flat(model)
    state = bf.averaged_state_dict(model, group=group)
    return flat(model), mean, state, bf.consensus_distance(model, group=group)


@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.values()))[:30]
)
def test_a_group_trains_like_a_job_of_its_members(options):
    def in_groups():
        ranks = next((each for each in GROUPS if bf.rank() in each), [])
        group = group_in_order(ranks)
        return run(group, bf.rank(), **options) if ranks else None

    def alone(ranks):
        set_hosts([rank // 3 for rank in ranks])
        return run(None, ranks[bf.rank()], **options)

    together = bf.simulate(in_groups, 9, ranks_per_machine=3)
    for ranks in GROUPS:
        expected = bf.simulate(lambda ranks=ranks: alone(ranks), 4)
        torch.testing.assert_close([together[r] for r in ranks], expected, rtol=1e-13, atol=1e-13)


@everywhere
def test_two_models_train_in_overlapping_groups_by_the_dense_equation():
    groups = [bf.new_group([0, 1, 2]), bf.new_group([1, 2, 3])]
    own = [(seed, group) for seed, group in enumerate(groups) if bf.rank(group) >= 0]
    models, optimizers, truths = [], [], []
    for seed, group in own:
        bf.set_topology("directed_ring", group=group)
        truths.append(inputs_of(group, 20_000, seed=seed))
        models.append(model := torch.nn.Linear(20_000, 1, bias=False).double())
        model.weight.data.copy_(truths[-1][bf.rank(group)])
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizers.append(bf.DistributedOptimizer(inner, model, group=group, broadcast=False))
    matrix = torch.as_tensor(bf.topology.build("directed_ring", 3).matrix())
    for step in range(3):
        gradients = [inputs_of(group, 20_000, seed=10 + step) for _, group in own]
        # The forward passes start both exchanges before either optimizer takes its step.
        for model, (_, group), gradient in zip(models, own, gradients, strict=True):
            model.zero_grad()
            model(gradient[bf.rank(group)]).backward()
        for optimizer in optimizers:
            optimizer.step()
        truths = [matrix @ x - 0.1 * g for x, g in zip(truths, gradients, strict=True)]
    for model, (_, group), x in zip(models, own, truths, strict=True):
        close(flat(model), x[bf.rank(group)])
        with bf.averaged(model, group=group):
            close(flat(model), x.mean(0))


def test_asynchronous_push_sum_keeps_the_mean_of_its_group():
    def main():
        _, column = grid(2)
        model = network(bf.rank())
        start = torch.stack([flat(network(rank)) for rank in column.ranks]).mean(0)
        options = {"algorithm": "async_push_sum", "broadcast": False, "group": column}
        optimizer = bf.DistributedOptimizer(sgd(model, lr=0.0), model, **options)
        before = bf.consensus_distance(model, group=column)
        with optimizer.join():
            train(model, optimizer, range(5 + bf.rank()))
        with bf.averaged(model, group=column):
            close(flat(model), start)
        assert bf.consensus_distance(model, group=column) < before / 2

    bf.simulate(main, 6)


def test_groups_may_differ_in_everything_but_their_members_may_not():
    def main():
        row, _ = grid(2)
        is_first = bf.rank() < 2
        for _ in range(1 + is_first):
            model = network(bf.rank()) if is_first else torch.nn.Linear(3, 2).double()
            options = {"algorithm": "atc" if is_first else "gradient_allreduce", "group": row}
            train(model, bf.DistributedOptimizer(sgd(model), model, **options), [0], bf.rank())
            assert bf.consensus_distance(model, group=row) < 1e-12
        first, second = row.ranks
        with pytest.raises(bf.MismatchError, match=f"rank {first} has .* rank {second} has"):
            bf.DistributedOptimizer(sgd(model), model, local_steps=1 + bf.rank(), group=row)
        model = network()
        train(model, bf.DistributedOptimizer(sgd(model), model), [0])

    bf.simulate(main, 4)


def test_a_checkpoint_gives_each_rank_its_own_state_back(tmp_path):
    def main(first_step, steps):
        _, column = grid(2)
        model = network(bf.rank())
        options = {"algorithm": "gradient_tracking", "topology": "ring", "group": column}
        optimizer = bf.DistributedOptimizer(sgd(model), model, **options)
        if first_step:
            bf.load_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, range(first_step, steps), bf.rank())
        if steps == 3:
            bf.save_checkpoint(tmp_path, model, optimizer, group="an ordinary extra")
        return flat(model).tolist()

    bf.simulate(lambda: main(0, 3), 6)
    assert bf.simulate(lambda: main(3, 5), 6) == bf.simulate(lambda: main(0, 5), 6)
    with pytest.raises(ValueError, match="from 6 ranks that trained in groups"):
        bf.simulate(lambda: main(3, 5), 4)


def test_a_checkpoint_never_mixes_the_models_of_different_groups(tmp_path):
    def build():
        """Ranks 0 to 2 form a group, and so do ranks 3 and 4. Rank 5 trains alone."""
        group = bf.new_group([[0, 1, 2], [3, 4], []][(bf.rank() > 2) + (bf.rank() > 4)])
        model = torch.nn.ParameterList([torch.tensor(10.0 * bf.rank())])
        options = {"group": group, "broadcast": False}
        return model, bf.DistributedOptimizer(sgd(model), model, **options) if group.size else sgd(
            model
        )

    def load(model, optimizer=None):
        torch.nn.init.zeros_(model[0])
        return bf.load_checkpoint(tmp_path, model, optimizer)["owner"], model[0].item()

    def lose_a_rank(saves_first):
        state = build()
        if saves_first:
            bf.save_checkpoint(tmp_path, *state, owner=bf.rank())
        while len(bf.live_ranks()) == 6:
            bf.barrier()
        if not saves_first:
            bf.save_checkpoint(tmp_path, *state, owner=bf.rank())
        return load(*state)

    own = [None if rank == 1 else (rank, 10.0 * rank) for rank in range(6)]
    for saves_first in (True, False):
        faults = [bf.Fault("kill", 1, 150)]
        assert bf.simulate(lambda s=saves_first: lose_a_rank(s), 6, faults=faults) == own
    with pytest.warns(UserWarning, match="from 2 ranks, not 3: all start from their mean"):
        assert bf.simulate(lambda: load(*build()), 6) == [(0, 10.0)] * 3 + own[3:]
    with pytest.raises(ValueError, match="trained in groups"):
        bf.simulate(lambda: load(build()[0]), 6)


def test_the_state_of_a_rule_does_not_carry_over_to_other_groups(tmp_path):
    def main(axis):
        model = torch.nn.Linear(1, 1, bias=False).double()
        inner = torch.optim.SGD(model.parameters(), lr=0.3)
        options = {"algorithm": "gradient_tracking", "group": grid(2)[axis]}
        optimizer = bf.DistributedOptimizer(inner, model, **options)
        if axis:
            bf.load_checkpoint(tmp_path, model, optimizer)
        for _ in range(60):
            optimizer.zero_grad()
            ((model(torch.ones(1).double()) - 10 * bf.rank()) ** 2 / 2).backward()
            optimizer.step()
        bf.save_checkpoint(tmp_path, model, optimizer)
        return model.weight.item()

    assert bf.simulate(lambda: main(0), 4) == pytest.approx([5, 5, 25, 25])
    with pytest.warns(UserWarning, match="from another group"):
        assert bf.simulate(lambda: main(1), 4) == pytest.approx([10, 20, 10, 20])


def test_joins_of_different_groups_cannot_be_nested_but_can_follow_each_other():
    def main():
        models = network(), network()
        a, b = (
            bf.DistributedOptimizer(sgd(m), m, group=g)
            for m, g in zip(models, grid(2), strict=True)
        )
        with a.join(), pytest.raises(ValueError, match="nested only if"), b.join():
            pass
        for model, optimizer in zip(models, (a, b), strict=True):
            with optimizer.join():
                train(model, optimizer, range(1 + bf.rank()))

    bf.simulate(main, 4)


def test_a_window_request_that_is_stuck_in_another_group_does_not_hold_up_push_sum():
    def main():
        stuck, free, model = bf.new_group([0, 1]), bf.new_group([0, 1]), network()
        optimizer = bf.DistributedOptimizer(
            sgd(model), model, algorithm="async_push_sum", group=free
        )
        bf.win_create(x := torch.ones(1), "x", group=stuck)
        with bf.win_mutex("x", for_self=True, group=stuck):
            bf.barrier()
            put = bf.win_put_nonblocking(x, "x", require_mutex=True, group=stuck)
            train(model, optimizer, [0])
            bf.averaged_state_dict(model, group=free)
            assert not bf.poll(put)
            bf.barrier()
        return bf.wait(put)

    assert bf.simulate(main, 2) == [True, True]


def test_overlap_returns_whichever_averaged_block_ends_last():
    def main():
        models, groups = (network(), network()), grid(2)
        optimizer = bf.DistributedOptimizer(sgd(models[0]), models[0])
        blocks = [bf.averaged(m, group=g) for m, g in zip(models, groups, strict=True)]
        for block in blocks:
            block.__enter__()
        for block in blocks:  # Two threads could leave them in this order.
            block.__exit__(None, None, None)
        models[0](batch(0)).sum().backward()
        assert exchanges() == 1
        optimizer.step()

    bf.simulate(main, 4)


@pytest.mark.parametrize("algorithm", ["atc", "gradient_allreduce", "gradient_tracking"])
def test_a_loss_in_one_group_leaves_the_training_of_another_unchanged(algorithm):
    def main():
        _, column = grid(2)
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=algorithm, group=column)
        train(model, optimizer, range(20), bf.rank())
        with bf.averaged(model, group=column):
            result = bf.live_ranks(column), flat(model).tolist()
        bf.barrier()
        return result

    calm = bf.simulate(main, 6, faults=[])
    results = bf.simulate(main, 6, faults=[bf.Fault("kill", 2, 30)])
    assert results[1::2] == calm[1::2]
    assert results[0] == results[4] != calm[0] and results[0][0] == [0, 2]
