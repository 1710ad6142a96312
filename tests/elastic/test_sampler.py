"""`ElasticSampler` leaves out no sample when simulated ranks are lost, leave or join."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

import bluefog_lite as bf
from tests.support.data import prefetched
from tests.support.internals import sleep

LENGTH, BATCH = 203, 2


class Job:
    """Trains on simulated ranks, and notes the samples of each step that has ended."""

    def __init__(self, epochs=1, depths=(3,), group_size=None, options=None, **sampling):
        self.epochs, self.depths, self.group_size = epochs, depths, group_size
        self.options, self.sampling = options or {}, sampling
        self.seen, self.states = Counter(), {}
        self.after_step = lambda step, sampler: False

    def run(self, size, faults=(), state=None):
        return bf.simulate(lambda: self.main(state), size, faults=faults, seed=0)

    def make_sampler(self, group):
        return bf.ElasticSampler(LENGTH, BATCH, group=group, **self.sampling)

    def main(self, state):
        rank, group, first = bf.rank(), None, 0
        if self.group_size:
            first = rank - rank % self.group_size
            group = bf.new_group(list(range(first, first + self.group_size)))
        sampler = self.make_sampler(group)
        if state:
            sampler.load_state_dict(state)
        model = torch.nn.Linear(1, 1)
        inner = torch.optim.SGD(model.parameters())
        optimizer = bf.DistributedOptimizer(inner, model, group=group, **self.options)
        for _ in range(sampler.epoch, self.epochs):
            batches = []
            for indices in prefetched(sampler, self.depths[rank % len(self.depths)]):
                assert len(indices) == BATCH
                model(torch.ones(1)).backward()
                batches.append(indices)
                if len(batches) == self.sampling.get("batches_per_step", 1):
                    optimizer.step()
                    self.seen.update((first, index) for each in batches for index in each)
                    batches, step = [], optimizer.steps_taken
                    self.states.setdefault(rank, {})[step] = copy.deepcopy(sampler.state_dict())
                    if self.after_step(step, sampler):
                        return step
            assert not batches
        return optimizer.steps_taken

    def check(self, steps, most_repeats, ranks=None):
        """Each sample is seen in each epoch, and the survivors agree at each step."""
        survivors = [rank for rank in ranks or range(len(steps)) if steps[rank] is not None]
        counts = [self.seen[ranks[0] if ranks else 0, index] for index in range(LENGTH)]
        assert [index for index, count in enumerate(counts) if count < self.epochs] == []
        assert sum(counts) - self.epochs * LENGTH <= most_repeats
        assert len({steps[rank] for rank in survivors}) == 1
        first, *others = (self.states[rank] for rank in survivors)
        for states in others:
            assert all(states[step] == first[step] for step in states.keys() & first.keys())


def kill(rank, after, **options):
    return bf.Fault("kill", rank, after, **options)


@pytest.mark.parametrize("depths", [(0,), (5,), (0, 6, 2, 4)])
@pytest.mark.parametrize(
    "faults",
    [
        [kill(1, 20)],
        [kill(0, 9), kill(2, 31)],
        [kill(0, 22), kill(1, 22), kill(2, 22)],
        [bf.Fault("freeze", 3, 25)],
    ],
    ids=["one", "two", "all but one", "frozen"],
)
def test_the_survivors_train_on_the_batches_of_lost_ranks(faults, depths):
    job = Job(depths=depths)
    steps = job.run(4, faults)
    assert steps.count(None) == len(faults)
    job.check(steps, most_repeats=BATCH * (3 + 3 * len(faults)))


@pytest.mark.parametrize("depths", [(0,), (4, 0, 2)])
@pytest.mark.parametrize("last_step", [29, 32, 33, 34, 35])  # The first epoch has 34 steps.
def test_a_rank_leaves_near_the_end_of_an_epoch(last_step, depths):
    job = Job(epochs=2, depths=depths)
    job.after_step = lambda step, _: (bf.rank(), step) == (1, last_step) and not bf.leave()
    steps = job.run(3)
    job.check(steps, most_repeats=BATCH * 7, ranks=[0, 2])


@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "gradient_allreduce"}, {"local_steps": 4}], ids=str
)
def test_a_loss_while_gradients_accumulate(options):
    job = Job(epochs=2, depths=(1, 4), options=options, batches_per_step=3)
    steps = job.run(4, [kill(2, 12)])
    assert steps[2] is None
    job.check(steps, most_repeats=BATCH * 3 * 9)


def test_a_rank_that_was_far_behind_in_an_asynchronous_job():
    job = Job(options={"algorithm": "async_push_sum"})

    def fall_behind(step, _):
        if (bf.rank(), step) == (0, 15):
            bf.barrier()  # This returns only when rank 1 has left.
        elif (bf.rank(), step) == (1, 2):
            sleep(5)
            return not bf.leave()

    job.after_step = fall_behind
    job.run(2)
    assert len(job.seen) == LENGTH and job.seen.total() <= LENGTH + 2 * BATCH


@pytest.mark.parametrize("last_step", [5, 22])  # Without a loss, the epoch would have 26 steps.
def test_an_endless_sampler_finishes_an_epoch_only_with_the_lost_batches(last_step):
    def after_step(step, sampler):
        return not bf.leave() if (bf.rank(), step) == (3, last_step) else sampler.epoch == 1

    job = Job(depths=(2, 6), endless=True, shuffle=False)
    job.after_step = after_step
    # What was prefetched from the next epoch comes before the lost batches.
    job.check(job.run(4), most_repeats=BATCH * (5 if last_step == 5 else 20), ranks=[0, 1, 2])


def test_each_group_makes_up_for_its_own_losses():
    job = Job(epochs=2, depths=(1, 4), group_size=3)
    steps = job.run(6, [kill(1, 30), kill(3, 40, restart_after=20)])
    assert steps[1] is None and steps[3] is not None
    job.check(steps, most_repeats=BATCH * 8, ranks=[0, 1, 2])
    job.check(steps, most_repeats=BATCH * 10, ranks=[3, 4, 5])


@pytest.mark.parametrize("delay", [0, 2, 7])
def test_a_state_from_after_a_loss_has_the_lost_batches(delay):
    job, since = Job(depths=(5, 3)), Counter()

    def stop_after_the_loss(step, _):
        since[bf.rank()] += len(bf.live_ranks()) < 4
        return since[bf.rank()] > delay

    job.after_step = stop_after_the_loss
    stop = job.run(4, [kill(1, 20)])[0]
    state, job.states, job.after_step = job.states[0][stop], {}, lambda *_: False
    job.check(job.run(2, state=state), most_repeats=BATCH * 5)


def test_a_state_of_version_0_1_still_loads():
    job = Job(epochs=2, shuffle=False)
    job.run(2, state={"starts": [LENGTH + 191, LENGTH + 197], "seed": 0, "length": LENGTH})
    assert job.seen == Counter((0, index) for index in range(191, LENGTH))


@pytest.mark.parametrize("depths", [(0,), (6, 2, 4)])
def test_a_newcomer_repeats_no_sample(depths):
    job = Job(depths=depths)
    steps = job.run(4, [bf.Fault("join", 3, 30)])
    assert steps[3] is not None
    job.check(steps, most_repeats=BATCH * 4 - 1)  # Only the last step is filled up.


@pytest.mark.parametrize("again", [4, 12, 30])
def test_a_rank_returns_and_is_lost_again(again):
    job = Job(epochs=2, depths=(5, 3))
    steps = job.run(3, [kill(1, 20, restart_after=5), kill(1, 30 + again)])
    job.check(steps, most_repeats=BATCH * 10, ranks=[0, 2])


def test_a_look_at_the_loader_before_training_counts_for_nothing():
    class Looking(Job):
        def make_sampler(self, group):
            sampler = super().make_sampler(group)
            next(prefetched(sampler, 8))
            return sampler

    job = Looking(depths=(0,))
    job.check(job.run(3, [kill(1, 12)]), most_repeats=BATCH * 5)


def test_a_pass_that_began_before_a_load_is_refused():
    def main():
        sampler = bf.ElasticSampler(8, 2)
        batches = iter(DataLoader(range(8), batch_sampler=sampler))
        next(batches)
        sampler.load_state_dict(sampler.state_dict())
        next(batches)

    with pytest.raises(RuntimeError, match="began before its state was loaded"):
        bf.simulate(main, 1)


def test_a_late_ranks_set_up_sees_the_length_that_the_first_ranks_saw():
    def main():
        model = torch.nn.Linear(1, 1)
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        length = len(bf.ElasticSampler(60, 1))
        for _ in range(optimizer.steps_taken, 40):
            optimizer.step()
        return bf.joined_late(), length

    faults = [bf.Fault("join", rank=2, after_messages=30)]
    assert bf.simulate(main, 3, faults=faults) == [(False, 30), (False, 30), (True, 30)]


def test_a_newcomer_is_told_if_its_own_checkpoint_is_later_than_the_job(tmp_path):
    (tmp_path / "2" / "step-900").mkdir(parents=True)

    def main():
        model = torch.nn.Linear(1, 1)
        optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        bf.CheckpointManager(tmp_path / str(bf.rank()), model, optimizer)
        for _ in range(optimizer.steps_taken, 40):
            optimizer.step()

    with pytest.warns(match="this host has step 900"):
        bf.simulate(main, 3, faults=[bf.Fault("join", rank=2, after_messages=30)])
