"""The membership log and view changes, on engines with a fake clock and a store in memory."""

import pytest

import bluefog_lite as bf
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.group.group import Group
from bluefog_lite.group.view import Machines
from bluefog_lite.membership.fallback import FallbackStore
from bluefog_lite.membership.log import History, MembershipLog, StoreError
from bluefog_lite.membership.membership import Membership
from bluefog_lite.net.memory_store import MemoryStore
from tests.support.counting_store import CountingStore
from tests.support.engines import Cluster


def history_of(size):
    return History(size, {rank: {"endpoint": rank} for rank in range(size)})


def cluster_with_membership(size, min_ranks=1, store=None):
    cluster, store = Cluster(size), store or MemoryStore()
    members = [
        Membership(each, MembershipLog(store, "job"), history_of(size), min_ranks, 30)
        for each in cluster.engines
    ]
    for membership in members:
        membership.engine.control.on_tick.append(membership.work)
    return cluster, members


def test_a_view_can_remove_ranks_and_add_them():
    history = history_of(4)
    (loss,) = history.apply({"lost": [[2, "it was silent"]], "after": 1.5})
    assert str(loss) == "rank 2 was lost after 1.5 s: it was silent"
    assert history.live == (0, 1, 3) and len(history.views) == 1
    for ranks in ([0, 1, 3], [0, 1, 2, 3, 4]):
        assert history.apply({"view": ranks, "change": {}}) == []
    assert list(map(list, history.views)) == [[0, 1, 2, 3], [0, 1, 3], [0, 1, 2, 3, 4]]
    assert history.live == (0, 1, 2, 3, 4) and history.length == 4


def test_a_group_follows_the_views_that_concern_it_in_both_directions():
    cluster, (membership, *_) = cluster_with_membership(4)
    machines = Machines("aabb", ranks=[2, 0, 1])
    group, told = Group("group", (2, 0, 1), cluster.engines[0], machines, membership), []
    group.loss_callbacks.append(told.append)
    for ranks in ([0, 1, 2], [0, 1], [0, 1, 2, 3]):
        membership.history.apply({"view": ranks})
    views = [group.view_in(epoch) for epoch in range(4)]
    assert [group.announce(view) for view in views] == [False, False, True, True] and told == [[0]]
    assert [tuple(view.job_ranks) for view in views[1:]] == [(2, 0, 1), (0, 1), (2, 0, 1)]
    assert [tuple(view.machine_numbers) for view in views[1:]] == [(0, 1), (1,), (0, 1)]


def test_calls_that_any_survivor_has_started_keep_the_old_view():
    cluster, members = cluster_with_membership(3)
    ahead = [cluster.start(0, 10, to=[1], sources=[2]) for _ in range(2)]
    cluster.frozen.add(2)
    members[1].accuse({2: "it was silent"})
    cluster.run(1.0)
    assert [each.result() for each in ahead] == [20, 20]  # Rank 0's own value stands in.
    epochs = []
    for _ in range(3):
        epochs.append(members[1].recovery.epoch_of_next(OpKey()))
        cluster.start(1, sources=[0])
    assert epochs == [0, 0, 1] and members[0].recovery.epoch_of_next(OpKey()) == 1
    assert members[1].recovery.epoch_of_next(OpKey("another group")) == 1


def test_of_two_ranks_that_accuse_each_other_only_the_first_goes_on():
    cluster, members = cluster_with_membership(3)
    members[0].accuse({1: "it was silent"})
    members[1].accuse({0: "it was silent"})
    cluster.run(1.0)
    assert members[0].history.views[1:] == members[2].history.views[1:] == [(0, 2)]
    with pytest.raises(bf.PeerLostError, match="rank 1 cannot go on: it was declared lost"):
        cluster.start(1)


def test_a_second_loss_during_a_view_change_gives_one_new_view():
    cluster, members = cluster_with_membership(4)
    cluster.frozen = {2, 3}
    members[0].accuse({2: "it was silent"})
    cluster.run(5.0)
    assert members[1].recovery.is_changing_view  # The report of rank 3 is missing.
    members[1].accuse({3: "it was silent"})
    cluster.run(1.0)
    assert members[0].history.views[1:] == [(0, 1)] and not members[1].recovery.is_changing_view


def test_one_poll_by_each_rank_reads_a_few_values_for_each_rank():
    store, size = CountingStore(), 24
    cluster, members = cluster_with_membership(size, store=store)
    cluster.frozen = {size - 2, size - 1}
    members[0].accuse({size - 1: "it was silent"})
    cluster.run(1.0)
    assert members[1].recovery.is_changing_view  # All wait for one more report.
    store.reads = 0
    for membership in members[:-2]:
        membership.work()
    assert store.reads <= 3 * size


def test_a_view_change_that_never_ends_is_a_stall():
    cluster, members = cluster_with_membership(3)
    cluster.frozen, cluster.engines[0].timeout = {1, 2}, 7
    members[0].accuse({2: "it was silent"})
    cluster.run(1.0)
    with pytest.raises(bf.StallError, match="not agreed on the members in 7 s"):
        members[0].recovery.epoch_of_next(OpKey())
    assert 8 <= cluster.now < 9


def test_too_few_survivors_stop():
    cluster, members = cluster_with_membership(3, min_ranks=3)
    waiting = cluster.start(0, sources=[1])
    cluster.disconnect(2)
    cluster.run(1.0)
    with pytest.raises(bf.PeerLostError, match="fewer than min_ranks=3"):
        waiting.result()
    assert not any(membership.recovery.is_active() for membership in members[:2])


def lose_the_log(members):
    store = MemoryStore()
    for membership in members:
        membership.log.store = store


def test_no_entry_is_written_before_a_rank_that_knows_more_has_restored_the_log():
    cluster, members = cluster_with_membership(4)
    cluster.frozen = {0, 1, 3}
    members[2].accuse({3: "it was silent"})
    members[2].work()  # Only this rank has read that entry.
    lose_the_log(members)
    cluster.frozen = {2, 3}
    members[0].accuse({1: "it was silent"})
    members[0].work()
    assert members[0].history.length == 1
    cluster.frozen = {1, 3}
    cluster.run(2.0)
    for membership in (members[0], members[2]):
        assert [loss.rank for loss in membership.history.losses] == [3, 1]
        assert membership.history.views[1:] == [(0, 2)]


def test_a_rank_notices_that_the_log_was_restored_without_what_it_had_read():
    _, members = cluster_with_membership(3)
    members[2].accuse({1: "it was silent"})
    members[2].work()
    lose_the_log(members)
    members[0].accuse({2: "it was silent"})
    for rank in (1, 0):
        members[rank].work()
    assert members[0].history.live == (0, 1)
    with pytest.raises(StoreError, match="restored it without this rank"):
        members[2].work()


def test_the_host_of_the_store_cannot_lose_a_majority_one_rank_at_a_time():
    cluster, (host, *_) = cluster_with_membership(3)
    host.fallback = FallbackStore(host.engine, host.log, host.history, {"name": "job"}, MemoryStore)
    cluster.frozen = {1, 2}
    for rank in (1, 2):
        assert host.recovery.is_active()
        host.accuse({rank: "it was silent"})
        cluster.run(1.0)
    assert "cut off from the ranks [1, 2]" in str(host.recovery.error)
