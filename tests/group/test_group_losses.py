"""Groups in a job that goes on after ranks are lost."""

import os
import random
import signal

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support.forked import Ranks
from tests.support.groups import grid


def mix_in_rows_and_columns(rounds=40, length=3, before_round=lambda t: None):
    """Return, for each of this rank's two groups, what happened in each round."""
    groups, told, histories = grid(4), [[], []], [[], []]
    values = [torch.full((length,), float(bf.rank()) ** 2, dtype=torch.float64) for _ in groups]
    for group, lost in zip(groups, told, strict=True):
        bf.set_topology("ring", group=group)
        lost.extend(set(range(bf.size(group))).difference(bf.live_ranks(group)))
        bf.on_ranks_lost(lost.extend, group=group)
    for t in range(rounds):
        before_round(t)
        pairs = zip(values, groups, strict=True)
        handles = [bf.neighbor_allreduce_nonblocking(x, group=group) for x, group in pairs]
        for index, group in enumerate(groups):
            values[index] = bf.wait(handles[index])
            before = bf.live_ranks(group)
            took_part = bf.allgather(torch.tensor(bf.rank(group)), group=group).tolist()
            assert took_part == bf.live_ranks(group)
            assert sorted(took_part + told[index]) == list(range(bf.size(group)))
            histories[index].append((before, took_part, values[index][0].item()))
    bf.barrier()
    return {group.ranks: history for group, history in zip(groups, histories, strict=True)}


def check_survivors(results):
    """The members of each group saw each change in the same call, and then kept their mean."""
    for ranks in {ranks for result in results.values() for ranks in result}:
        histories = [results[rank][ranks] for rank in ranks if rank in results]
        views, *others = ([round[:2] for round in history] for history in histories)
        assert all(each == views for each in others)
        assert [ranks[index] for index in views[-1][1]] == [r for r in ranks if r in results]
        values = np.array([[x for *_, x in history] for history in histories])
        assert np.ptp(values.mean(axis=0)[views.index(views[-1]) :]) < 1e-9
        assert np.ptp(values[:, -1]) < 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_survivors_agree_within_each_group(seed, monkeypatch):
    monkeypatch.setenv("BLUEFOG_SHARED_MEMORY", str(seed % 2))
    draw, length = random.Random(seed), 9000 if seed % 4 > 1 else 3
    kinds, victims = ["kill", "kill", "freeze", "cut"], draw.sample(range(8), draw.randint(1, 2))
    faults = [bf.Fault(draw.choice(kinds), rank, draw.randrange(100)) for rank in victims]
    results = bf.simulate(lambda: mix_in_rows_and_columns(20, length), 8, faults=faults)
    assert [rank for rank, result in enumerate(results) if result is None] == sorted(victims)
    check_survivors({rank: result for rank, result in enumerate(results) if result})


def lose_a_process():
    def die_once(t):
        if (bf.rank(), t) == (5, 3):
            os.kill(os.getpid(), signal.SIGKILL)

    return mix_in_rows_and_columns(20, 20_000, die_once)


@pytest.mark.parametrize("shared", ["1", "0"], ids=["shared-memory", "tls"])
def test_groups_go_on_after_a_process_is_killed(tmp_path, shared):
    options = {"rendezvous": f"file://{tmp_path}", "on_failure": "continue"}
    with Ranks(lose_a_process, 8, variables={"BLUEFOG_SHARED_MEMORY": shared}, **options) as ranks:
        live = [0, 1, 2, 3, 4, 6, 7]
        check_survivors(dict(zip(live, ranks.outcomes(live), strict=True)))


def test_a_group_can_be_made_with_ranks_that_are_lost_already():
    def main():
        while len(bf.live_ranks()) == 5:
            bf.barrier()
        group, told = bf.new_group([1, 2, 4]), []
        if bf.rank(group) < 0:
            bf.barrier()
            return "outside"
        bf.on_ranks_lost(told.extend, group=group)
        assert bf.live_ranks(group) == [0, 2] and bf.in_neighbor_ranks(group=group) in ([0], [2])
        with pytest.raises(bf.PeerLostError, match="rank 2, is lost"):
            bf.broadcast(torch.ones(1), 1, group=group)
        mean = bf.neighbor_allreduce(torch.tensor(float(bf.rank())), group=group).item()
        bf.barrier()
        return mean, told

    results = bf.simulate(main, 5, faults=[bf.Fault("kill", 2, 5)])
    assert results == ["outside", (2.5, []), None, "outside", (2.5, [])]


def test_a_group_that_finishes_early_does_not_disturb_another():
    def main():
        row, _ = grid(2)
        for _ in range(2 if bf.rank() < 2 else 50):
            mean = bf.allreduce(torch.tensor(float(bf.rank())), group=row).item()
        return mean, bf.live_ranks(row)

    for faults in (None, []):
        assert bf.simulate(main, 4, faults=faults) == [(0.5, [0, 1])] * 2 + [(2.5, [0, 1])] * 2


@pytest.mark.parametrize("after", range(4, 12))
def test_an_allreduce_within_machines_shows_a_loss_in_the_same_call_on_all_machines(after):
    def main():
        views = []
        for _ in range(12):
            bf.allreduce(torch.ones(1), is_hierarchical_local=True)
            views.append(bf.live_ranks())
            bf.neighbor_allreduce(torch.ones(1))
        return views

    results = bf.simulate(main, 4, ranks_per_machine=2, faults=[bf.Fault("kill", 3, after)])
    assert results[0] == results[1] == results[2] and results[0][-1] == [0, 1, 2]
