"""Simulated ranks return and join. The log, the detector and the transfers are the real ones."""

import copy
from collections import Counter
from itertools import chain

import pytest
import torch
from torch.utils.data import DataLoader

import bluefog_lite as bf
from benchmarks import returns
from tests.support.data import close, prefetched, same
from tests.support.internals import sleep
from tests.support.training import batch, flat, network, sgd, train

STEPS = 40


def joins(rank, after=40):
    return bf.Fault("join", rank, after)


def returns_soon(rank, after=25):
    return bf.Fault("kill", rank, after, restart_after=5)


def run(model, optimizer, steps=STEPS):
    train(model, optimizer, range(optimizer.steps_taken, steps), bf.rank())


@pytest.mark.parametrize("seed", range(len(returns.SETTINGS)))
def test_ranks_that_die_at_any_moment_return_with_the_right_values(seed, monkeypatch):
    monkeypatch.setenv("BLUEFOG_SHARED_MEMORY", str(seed // 2 % 2))
    jobs = (returns.simulated_job(each, kills_a_rank=2) for each in (seed, seed + 10))
    assert next(filter(None, jobs))["returns"] >= 2


def test_the_check_of_those_jobs_notices_a_wrong_sum():
    rows = []
    bf.simulate(lambda: returns.train({}, 3, rows.append, lambda step: step > 20), 3, faults=[])
    assert returns.check(rows, 3)["sums"] > 5
    next(row for row in rows if row["step"] == 9)["after"] += 1e-4
    with pytest.raises(AssertionError, match="step 9"):
        returns.check(rows, 3)


@pytest.mark.parametrize("fault", ["split off", "moved too far"])
def test_it_also_notices_a_fault_in_the_last_steps_of_a_rank(fault):
    rows, faults = [], [bf.Fault("kill", 2, 60)]
    bf.simulate(lambda: returns.train({}, 3, rows.append, lambda x: x > 30), 3, faults=faults)
    assert returns.check(rows, 3)["last steps"] == returns.STEPS_TO_SETTLE
    last = [row for row in rows if row["rank"] == 2][-1]
    last |= {"after": 100} if fault == "moved too far" else {"shared": [[2], *last["shared"][1:]]}
    with pytest.raises(AssertionError, match=fault):
        returns.check(rows, 3)


def test_with_equal_data_a_returned_rank_ends_like_plain_torch():
    def script(wrap):
        model = network(bf.rank() if wrap and bf.joined_late() else 0)
        model[0].bias.requires_grad = False
        optimizer, start = torch.optim.AdamW(model.parameters(), 0.01), 0
        if wrap:
            optimizer = bf.DistributedOptimizer(optimizer, model)
            bf.broadcast_parameters(model.state_dict(), 0)
            start = optimizer.steps_taken
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        if wrap:
            bf.register_state(scheduler=scheduler)
        for step in range(start, STEPS):
            train(model, optimizer, [step])
            scheduler.step()
        return flat(model), start

    results = bf.simulate(lambda: script(True), 3, faults=[returns_soon(1, 40)])
    for values, _ in results:
        close(values, script(False)[0])
    assert [start > 0 for _, start in results] == [False, True, False]


def test_a_job_grows_from_two_ranks_to_six():
    def main():
        model, joined, at_first = network(), [], bf.live_ranks()
        bf.on_ranks_joined(joined.extend)
        pair = bf.new_group([bf.rank() // 2 * 2, bf.rank() // 2 * 2 + 1])
        optimizer = bf.DistributedOptimizer(
            sgd(model), model, compression="1bit", hierarchical=True
        )
        run(model, optimizer)
        assert bf.size() == 6 and bf.live_ranks() == [*range(6)] and bf.live_ranks(pair) == [0, 1]
        assert bf.allreduce(torch.tensor(bf.rank()), False, group=pair) == sum(pair.ranks)
        assert bf.consensus_distance(model) < 0.1
        return at_first, joined

    faults = [joins(rank, 25 * rank) for rank in range(2, 6)]
    assert bf.simulate(main, 6, ranks_per_machine=2, faults=faults)[0] == ([0, 1], [2, 3, 4, 5])


def test_two_optimizers_whose_passes_interleave():
    def main():
        critic, maker = network(), network(1)
        first, second = (bf.DistributedOptimizer(sgd(each), each) for each in (critic, maker))
        for step in range(first.steps_taken, STEPS):
            assert second.steps_taken == step
            train(critic, first, [step], bf.rank())
            train(lambda x: critic(maker(x)), second, [step], bf.rank())
        return bf.joined_late(), bf.consensus_distance([critic, maker]) < 0.2

    assert bf.simulate(main, 3, faults=[returns_soon(0, 60)])[0] == (True, True)


@pytest.mark.parametrize("algorithm", ["awc", "gradient_allreduce"])
def test_a_rank_is_admitted_while_another_has_run_out_of_batches(algorithm):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=algorithm)
        with optimizer.join():
            run(model, optimizer, 2 if bf.rank() == 0 else STEPS)
        run(model, optimizer, STEPS + 20)
        return bf.live_ranks()

    assert bf.simulate(main, 3, faults=[joins(2, 150)]) == [[0, 1, 2]] * 3


def test_asynchronous_push_sum_survives_a_loss_and_takes_a_rank_back():
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model, 0), model, algorithm="async_push_sum")
        if not bf.joined_late():
            model[0].bias.data.fill_(bf.rank())
        while optimizer.steps_taken < 150:
            run(model, optimizer, optimizer.steps_taken + 1)
            if optimizer.steps_taken % 30 == 0:
                bf.barrier()
        assert bf.consensus_distance(model) < 1e-3 and 0 < model[0].bias[0] < 3
        return bf.live_ranks()

    faults = [returns_soon(1, 40), bf.Fault("kill", 2, 90)]
    assert bf.simulate(main, 4, faults=faults) == [[0, 1, 3], [0, 1, 3], None, [0, 1, 3]]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("model", r"the job has 0.weight \(float64\[3, 3\]\), trained, where this process has"),
        ("settings", "local_steps=1.* where this process has .*local_steps=2"),
        ("state", "has registered 'other', but the job has not"),
        ("average", "can reach other ranks only from the first training pass"),
        ("broadcast", "can reach other ranks only from the first training pass"),
        ("checkpoint", "Load only `if not bf.joined_late"),
    ],
)
def test_a_newcomer_that_does_not_fit_is_refused_and_the_job_goes_on(mistake, words, tmp_path):
    def join():
        model = torch.nn.Sequential(torch.nn.Linear(3, 4)) if mistake == "model" else network()
        if mistake == "average":
            bf.neighbor_allreduce(torch.ones(1))
        if mistake == "broadcast":
            bf.broadcast(torch.ones(1), 0)
        steps = 1 + (mistake == "settings")
        optimizer = bf.DistributedOptimizer(sgd(model), model, local_steps=steps)
        if mistake == "checkpoint":
            bf.CheckpointManager(tmp_path, model, optimizer).resume()
        bf.register_state(other=model)

    def main():
        if bf.joined_late():
            with pytest.raises(bf.JoinError, match=words):
                join()
            return refused.append(bf.rank())
        model = network()
        run(model, bf.DistributedOptimizer(sgd(model), model))
        return bf.live_ranks()

    refused = []
    assert bf.simulate(main, 3, faults=[joins(2)]) == [[0, 1], [0, 1], None] and refused == [2]


def test_a_pause_is_given_up_if_a_rank_waits_elsewhere():
    def main():
        bf.init(failure_timeout=1)
        model, alone = network(), bf.new_group([bf.rank()])
        if bf.joined_late():
            with pytest.raises(bf.JoinError, match="job has ended"):
                bf.DistributedOptimizer(sgd(model), model, group=alone)
            return refused.append(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model), model, group=alone)
        for step in range(STEPS):
            bf.barrier()
            train(model, optimizer, [step] * bf.rank())
        return bf.live_ranks()

    # Rank 0 waits in the barrier, so rank 1 gives up each pause at once, and the job ends first.
    refused = []
    assert bf.simulate(main, 3, faults=[joins(2)]) == [[0, 1], [0, 1], None] and refused == [2]


def test_a_newcomer_is_refused_after_two_overdue_pauses():
    def main():
        bf.init(failure_timeout=1)
        model, alone = network(), bf.new_group([bf.rank()])
        if bf.joined_late():
            with pytest.raises(bf.JoinError, match="not come to the start of the same training"):
                bf.DistributedOptimizer(sgd(model), model, group=alone)
            return refused.append(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model), model, group=alone)
        for step in range(STEPS):
            bf.barrier()
            if bf.rank() == 0:
                sleep(3)
            train(model, optimizer, [step] * bf.rank())
        return bf.live_ranks()

    refused = []
    assert bf.simulate(main, 3, faults=[joins(2, 10)]) == [[0, 1], [0, 1], None] and refused == [2]


def test_a_mismatch_after_a_warm_up_pass_names_the_newcomer():
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm="atc")
        model(batch(0))
        bf.barrier()
        run(model, optimizer)

    with pytest.raises(bf.MismatchError, match=r"(?s)ranks \[2\] have just joined.*warm-up"):
        bf.simulate(main, 3, faults=[joins(2)])


def test_a_rank_that_leaves_gives_a_neighbor_half_of_its_difference():
    def main():
        model = torch.nn.ParameterList([torch.zeros((), dtype=torch.float64)])
        optimizer = bf.DistributedOptimizer(sgd(model, 0), model, local_steps=99)
        model[0].data.fill_(8 * bf.rank())
        optimizer.step()
        bf.barrier()
        if bf.rank() == 1:
            bf.leave()
            return bf.is_initialized()
        with bf.averaged(model):
            assert model[0].item() == 6
        return model[0].item(), bf.live_ranks()

    assert bf.simulate(main, 3, faults=[]) == [(0, [0, 2]), False, (12, [0, 2])]
    with pytest.raises(ValueError, match="needs on_failure"):
        bf.simulate(bf.leave, 2)


@pytest.mark.parametrize("asked_at", [0, 7, 90])
def test_all_ranks_stop_at_the_same_step(asked_at):
    def main():
        for step in range(400):
            if (bf.rank(), step) == (2, asked_at):
                bf.request_stop()
            if bf.stop_requested():
                assert bf.stop_requested() and bf.preempted() == (bf.rank() == 2)
                return step

    steps = bf.simulate(main, 4)
    assert len(set(steps)) == 1 and asked_at <= steps[0] <= asked_at + 130


def epochs_of(sampler, model, optimizer, seen, depth=3, stop=None):
    for epoch in range(sampler.epoch, 3):
        for indices in prefetched(DataLoader(range(101), batch_sampler=sampler), depth):
            model(batch(0)).sum().backward()
            optimizer.step()
            seen.setdefault(epoch, []).extend(indices.tolist())
            if optimizer.steps_taken == stop:
                return copy.deepcopy(sampler.state_dict())
    return optimizer.steps_taken


def test_the_sampler_resumes_in_mid_epoch_on_another_number_of_ranks():
    def main(state=None, stop=None):
        model, sampler = network(), bf.ElasticSampler(range(101), 2, seed=3)
        if state:
            sampler.load_state_dict(state)
        return epochs_of(sampler, model, bf.DistributedOptimizer(sgd(model), model), seen, 3, stop)

    seen = {}
    first, *others = bf.simulate(lambda: main(stop=22), 3)
    assert others == [first] * 2 and len(seen[1]) == (22 - 17) * 6
    bf.simulate(lambda: main(first), 2)
    for samples in seen.values():
        assert set(samples) == set(range(101)) and len(samples) < 101 + 6
    assert seen[0][:20] != seen[2][:20]


@pytest.mark.parametrize("depth", [0, 3])
@pytest.mark.parametrize("after", range(30, 130, 20))
def test_the_sampler_follows_ranks_that_come_and_go(after, depth):
    def main():
        model, sampler = network(), bf.ElasticSampler(101, 2)
        return epochs_of(sampler, model, bf.DistributedOptimizer(sgd(model), model), seen, depth)

    seen = {}
    steps = bf.simulate(main, 4, faults=[joins(3, after), returns_soon(0, after // 2)])
    assert len(set(steps)) == 1 and steps[0] < 3 * 26
    counts = Counter(chain(*seen.values()))
    assert min(counts[sample] for sample in range(101)) == 3
    assert counts.total() < 3 * 110 + 4 * (depth + 1)


@pytest.mark.parametrize("after", range(40, 160, 30))
def test_a_rank_returns_amid_saves_accumulation_and_an_optimizer_that_steps_seldom(after, tmp_path):
    def main():
        model, other = network(), network()
        sampler = bf.ElasticSampler(42, 2, batches_per_step=2)
        first, second = (bf.DistributedOptimizer(sgd(each), each) for each in (model, other))
        with bf.CheckpointManager(tmp_path, model, first, background=True) as manager:
            for epoch in range(sampler.epoch, 6):
                for index, _ in enumerate(sampler):
                    model(batch(0)).sum().backward()
                    if index % 2:
                        first.step()
                        if first.steps_taken % 3 == 0:
                            second.step()
                assert sampler.epoch == epoch + 1
                manager.save(epoch)
        return first.steps_taken, bf.live_ranks(), manager.steps()

    results = bf.simulate(main, 3, faults=[returns_soon(1, after)])
    assert results == [(results[0][0], [0, 1, 2], [3, 4, 5])] * 3


def test_a_callback_that_communicates_gets_an_error():
    def main():
        model = network()
        bf.on_ranks_joined(lambda ranks: bf.barrier())
        run(model, bf.DistributedOptimizer(sgd(model), model))

    with pytest.raises(bf.BluefogError, match="callback cannot communicate"):
        bf.simulate(main, 3, faults=[joins(2)])


def test_local_parameters_stay_a_newcomers_own():
    def main():
        model = network(bf.rank())
        groups = [
            {"params": model[0].parameters()},
            {"params": model[2].parameters(), "gossip": False},
        ]
        own, optimizer = flat(model[2]), bf.DistributedOptimizer(torch.optim.Adam(groups), model)
        if bf.joined_late():
            same(flat(model[2]), own)
            assert [each in optimizer.state for each in model.parameters()] == [1, 1, 0, 0]
        run(model, optimizer)
        return bf.joined_late()

    assert bf.simulate(main, 3, faults=[joins(2)]) == [False, False, True]
