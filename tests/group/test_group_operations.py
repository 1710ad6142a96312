"""Every operation within a group, against the dense equation on the members' inputs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support.data import LARGE, SMALL, close, mine, of_rank, raises_soon, same
from tests.support.everywhere import everywhere, everywhere_with_a_compiler, on_real_ranks
from tests.support.groups import grid, group_in_order, inputs_of, row_of

LENGTHS = (SMALL, 20_000)  # The longer tensor is too large to be sent inline.


def check_every_operation(group, length):
    ranks, rank, size = list(group.ranks), bf.rank(group), bf.size(group)
    x, inputs = mine(length), inputs_of(group, length)
    before, after, last = (rank - 1) % size, (rank + 1) % size, size - 1
    assert ranks[rank] == bf.rank() and size == len(ranks)

    for name in ("directed_ring", "base2"):
        bf.set_topology(name, group=group)
        schedule = bf.topology.build(name, size)
        for t in range(len(schedule)):
            expected = row_of(schedule.matrix(t), group, inputs)
            close(bf.neighbor_allreduce(x, round=t, group=group), expected)
            close(bf.neighbor_allreduce_(x.clone(), round=t, group=group), expected)
            sources = [j for j in np.flatnonzero(schedule.matrix(t)[rank]) if j != rank]
            assert bf.in_neighbor_ranks(t, group=group) == sources
            same(bf.neighbor_allgather(x, round=t, group=group), inputs[sources].flatten())
    weights = {"self_weight": 0.25, "src_weights": {before: 3.0}, "dst_weights": {after: 0.5}}
    close(bf.neighbor_allreduce(x, group=group, **weights), 0.25 * x + 1.5 * inputs[before])
    same(
        bf.neighbor_allgather(x, src_ranks=[before], dst_ranks=[after], group=group), inputs[before]
    )
    assert size == 1 or bf.InferSourceFromDestinationRanks([after], group=group) == [before]
    assert size == 1 or bf.InferDestinationFromSourceRanks([before], group=group) == [after]
    partner = last - rank
    close(bf.pair_gossip(x, partner, 0.75, 0.25, group=group), 0.75 * x + 0.25 * inputs[partner])

    for algorithm in ("auto", "ring", "halving_doubling", "native"):
        close(bf.allreduce(x, algorithm=algorithm, group=group), inputs.mean(0))
    close(bf.allreduce_(x.clone(), average=False, group=group), inputs.sum(0))
    close(bf.reduce_scatter(x, group=group), inputs.mean(0).tensor_split(size)[rank])
    close(bf.allreduce_replicas_([x.clone(), x.clone()], group=group)[1], inputs.mean(0))
    same(bf.broadcast(x, last, group=group), inputs[last])
    same(bf.broadcast_(x.clone(), 0, group=group), inputs[0])
    same(bf.allgather(x[:rank], group=group), torch.cat([inputs[j, :j] for j in range(size)]))
    bf.barrier(group)

    state = {"float": x.clone(), "integer": torch.tensor(10 * bf.rank())}
    bf.allreduce_parameters(state, group=group)
    close(state["float"], inputs.mean(0))
    assert state["integer"] == 10 * sum(ranks) // size
    bf.broadcast_parameters([copy := x.clone()], last, group=group)
    same(copy, inputs[last])
    optimizer = torch.optim.SGD([copy], lr=1.0 + bf.rank())
    bf.broadcast_optimizer_state(optimizer, last, group=group)
    assert optimizer.param_groups[0]["lr"] == 1.0 + ranks[last]


@everywhere_with_a_compiler
def test_every_operation_in_disjoint_groups():
    group = bf.new_group([1] if bf.rank() == 1 else [3, 0, 2])
    assert group.ranks == ((1,) if bf.rank() == 1 else (0, 2, 3))
    for length in LENGTHS:
        check_every_operation(group, length)
    assert bf.load_schedule().size == 4  # The topology of the world is still its own.


@pytest.mark.parametrize("faults", [None, []], ids=["stop", "continue"])
@pytest.mark.parametrize("ranks", [[4, 1, 6, 2, 5], [6, 5], [5, 4, 3, 2, 1, 0, 6]])
def test_every_operation_in_a_group_with_an_order_of_its_own(ranks, faults):
    def main():
        group = group_in_order(ranks)
        for length in LENGTHS if bf.rank() in ranks else ():
            check_every_operation(group, length)
        bf.barrier()
        return bf.rank(group), bf.size(group)

    expected = [(ranks.index(r), len(ranks)) if r in ranks else (-1, -1) for r in range(7)]
    assert bf.simulate(main, 7, ranks_per_machine=3, faults=faults) == expected


@everywhere_with_a_compiler
def test_two_overlapping_groups_and_the_world_are_in_flight_at_once():
    groups = [bf.new_group([0, 1, 2]), bf.new_group([1, 2, 3]), bf.new_group(range(4)), None]
    names = ["directed_ring", "star", "ring", "exponential"]
    own = [(seed, group) for seed, group in enumerate(groups) if bf.rank(group) >= 0]
    for seed, group in own:
        bf.set_topology(names[seed], group=group)
    for length in LENGTHS * 2:  # The second time, the fast path is ready.
        started = []
        # The calls have no names and equal shapes, and neighbors start them in opposite orders.
        for seed, group in own[:: (-1) ** bf.rank()]:
            x, inputs = mine(length, seed=seed), inputs_of(group, length, seed=seed)
            matrix = bf.topology.build(names[seed], len(inputs)).matrix()
            started += [
                (bf.neighbor_allreduce_nonblocking(x, group=group), row_of(matrix, group, inputs)),
                (bf.allreduce_nonblocking(x, group=group), inputs.mean(0)),
                (bf.broadcast_nonblocking(x, 1, group=group), inputs[1]),
            ]
        for handle, expected in reversed(started):
            close(bf.wait(handle), expected)


@everywhere
def test_a_group_does_not_wait_for_traffic_that_is_stuck_in_another():
    stuck, free = bf.new_group([0, 1, 2]), bf.new_group([0, 1, 3])
    # This is more than a link has credit for, and none of it can finish before rank 2 calls.
    lengths = [6000] * 60 + [LARGE] * 2

    def start_all():
        return [bf.neighbor_allreduce_nonblocking(mine(n), group=stuck) for n in lengths]

    handles = start_all() if bf.rank() == 0 else []
    for length in LENGTHS if bf.rank() != 2 else ():
        close(bf.neighbor_allreduce(mine(length), group=free), inputs_of(free, length).mean(0))
    assert not any(map(bf.poll, handles))
    bf.barrier()
    for handle in handles or (start_all() if bf.rank() != 3 else []):
        result = bf.wait(handle)
        close(result, inputs_of(stuck, len(result)).mean(0))


@on_real_ranks
def test_each_group_can_have_a_thread_of_its_own():
    ready = threading.Barrier(2)

    def work(group):
        expected = [(mine(n), inputs_of(group, n).mean(0)) for n in LENGTHS]
        ready.wait(30)
        for x, mean in expected * 5:
            assert torch.allclose(bf.neighbor_allreduce(x, group=group), mean)
            assert torch.allclose(bf.allreduce(x, group=group), mean)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, grid(2)))


@everywhere_with_a_compiler
def test_windows_of_one_name_in_overlapping_groups():
    groups = [bf.new_group([1, 2, 3]), bf.new_group([0, 1, 3])]
    for seed, group in enumerate(groups):
        if bf.rank(group) >= 0:
            bf.set_topology("directed_ring", group=group)
            bf.win_create(mine(5, seed=seed), "x", zero_init=True, group=group)
    assert bf.get_current_created_window_names() == [] and bf.set_topology("ring")
    for seed, group in enumerate(groups):
        if (rank := bf.rank(group)) < 0:
            continue
        before, after, x = (rank - 1) % 3, (rank + 1) % 3, mine(5, seed=seed)
        theirs = inputs_of(group, 5, seed=seed)[before]
        assert not bf.set_topology("ring", group=group)
        with pytest.raises(ValueError, match="same group="):
            bf.win_put(x, "x")
        with pytest.raises(ValueError, match=rf"out-neighbors of rank {rank} are \[{after}\]"):
            bf.win_put(x, "x", dst_weights=[before], group=group)
        with bf.win_mutex("x", ranks=[after], group=group):
            bf.win_put(x, "x", dst_weights={after: 2.0}, group=group)
        bf.win_accumulate(x, "x", group=group)
        bf.barrier(group)
        assert bf.get_win_version("x", group=group) == {before: 1}
        close(bf.win_update("x", 1.0, {before: 1.0}, clone=True, group=group), x + 3 * theirs)
        bf.win_get("x", {before: 5.0}, group=group)
        bf.barrier(group)
        close(bf.win_update("x", group=group), (x + 5 * theirs) / 2)
        bf.win_free(group=group)
        assert bf.get_current_created_window_names(group) == []


def test_machines_are_those_of_the_members():
    ranks, machines = [7, 2, 0, 6, 8, 5], [[7, 6, 8], [2, 0], [5]]

    def main():
        group = group_in_order(ranks)
        if bf.rank() not in ranks:
            return
        machine = next(index for index, each in enumerate(machines) if bf.rank() in each)
        local = machines[machine]
        assert (bf.machine_rank(group), bf.machine_size(group)) == (machine, 3)
        assert (bf.local_rank(group), bf.local_size(group)) == (local.index(bf.rank()), len(local))
        assert bf.is_homogeneous() and not bf.is_homogeneous(group)
        bf.set_machine_topology("directed_ring", group=group)
        assert bf.in_neighbor_machine_ranks(group=group) == [(machine - 1) % 3]
        for length in (5, 20_000):
            means = [torch.stack([of_rank(r, length) for r in each]).mean(0) for each in machines]
            x, own = mine(length), means[machine]
            close(bf.allreduce(x, is_hierarchical_local=True, group=group), own)
            expected = own + (means[machine - 1] - own) / 2 / len(local)
            close(bf.hierarchical_neighbor_allreduce(x, group=group), expected)

    bf.simulate(main, 9, ranks_per_machine=3)


def test_an_error_names_the_group_and_stays_within_it():
    def main():
        row, column = grid(2)
        text = r"in group 1 \(ranks 2, 3\) #1: rank . called .* but rank . called"
        with raises_soon(bf.MismatchError, text, ranks=[2, 3]):
            bf.allreduce(mine(3 + (bf.rank() == 3)), group=row)
        for group in (row, column):
            with pytest.raises(ValueError, match="only 0 to 1 exist"):
                bf.broadcast(mine(3), 2, group=group)
            with pytest.raises(ValueError, match="the group has 2 ranks"):
                bf.set_topology(bf.RingGraph(4), group=group)
            close(bf.allreduce(mine(3), group=group), inputs_of(group, 3).mean(0))

    bf.simulate(main, 4)


def test_blocking_calls_in_opposite_orders_are_a_diagnosed_deadlock():
    def main():
        groups = [bf.new_group([0, 1]), bf.new_group([0, 1])]
        bf.barrier(groups[bf.rank()])

    with pytest.raises(bf.MismatchError, match=r"wait for each other.*group 1.*"):
        bf.simulate(main, 2)
