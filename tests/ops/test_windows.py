import ctypes
import tempfile
import time
from pathlib import Path

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime.state import current
from tests.support.data import LARGE, LENGTHS, close, mine, mixed, of_rank, same
from tests.support.everywhere import everywhere, on_real_ranks
from tests.support.internals import matcher
from tests.support.windows import push_sum_with_random_delays


def slot(name, source):
    return bf.win_update(name, 0, {source: 1}, clone=True)


@everywhere
def test_put_get_and_update_give_the_neighbor_average():
    forms = [(0, torch.float32), (37, torch.bfloat16), (LARGE, torch.float64), (9, torch.complex64)]
    for length, dtype in forms:
        for fill in (
            bf.win_put,
            lambda x, name: bf.win_wait(bf.neighbor_win_get_nonblocking(name)),
        ):
            x = mine(length, 2, dtype=dtype)[:, 0] if length < LARGE else mine(length, 2).view(-1)
            expected = mixed(length, 2, dtype=dtype)
            expected = expected[:, 0] if length < LARGE else expected.view(-1)
            assert bf.win_create(x, "x")
            close(bf.win_update("x", clone=True), x)
            bf.barrier()
            assert fill(x, "x") is True and fill(x, "x")
            bf.barrier()
            assert bf.get_win_version("x") == dict.fromkeys(bf.in_neighbor_ranks(), 2)
            assert bf.win_update("x") is x
            close(x, expected)
            assert not any(bf.get_win_version("x").values()) and bf.win_free("x")
    assert bf.win_free() and bf.get_current_created_window_names() == []


@everywhere
def test_weights_resets_and_edits():
    rank, (first, second) = bf.rank(), [(bf.rank() - shift) % 4 for shift in (1, 2)]
    for length in LENGTHS:
        x, other = mine(length), mine(length, seed=1)
        bf.win_create(x, "x", zero_init=True)
        handle = bf.win_put_nonblocking(other, "x", 0.5, {(rank + 1) % 4: 3})
        same(other, mine(length, seed=1) / 2)
        other.fill_(torch.nan)
        while not bf.win_poll(handle):
            pass
        for weight in (0.25, 2):
            bf.win_accumulate(x, "x", dst_weights={(rank + 1) % 4: weight})
        bf.barrier()
        close(slot("x", first), 3 * of_rank(first, length, seed=1) + 2.25 * of_rank(first, length))
        assert not slot("x", second).any()
        x.fill_(rank)
        bf.barrier()
        bf.win_get("x", {second: 0.5})
        bf.barrier()
        bf.win_update("x", 2, {first: 0}, reset=True)
        assert bf.win_update_then_collect("x").eq(2 * rank + second / 2).all()
        assert bf.win_update_then_collect("x").eq(2 * rank + second / 2).all()
        bf.win_free("x")


@everywhere
def test_push_sum_keeps_its_sums_and_reaches_the_mean():
    push_sum_with_random_delays(9000)


@on_real_ranks
def test_a_target_takes_no_part_and_a_reader_sees_whole_writes():
    x = torch.zeros(LARGE)
    bf.win_create(x, "x")
    # Rank 0 makes no call until the others have finished theirs, which files tell it.
    done = [Path(tempfile.gettempdir(), f"bluefog-test-{bf.seed()}-{rank}") for rank in range(4)]
    if bf.rank() == 0:
        deadline = time.monotonic() + 30
        for file in done[1:]:
            while not file.exists():
                assert time.monotonic() < deadline, "a neighbor is waiting for its target"
                time.sleep(0.01)
            file.unlink()
        assert bf.get_win_version("x") == {2: 1, 3: 1} and slot("x", 3).eq(2).all()
    elif bf.rank() > 1:
        bf.win_put(x + 1, "x", dst_weights=[0])
        bf.win_accumulate(x + 1, "x", dst_weights=[0], require_mutex=True)
    else:
        bf.win_get("x", [0])
    if bf.rank() != 0:
        done[bf.rank()].touch()
    bf.barrier()
    for turn in range(25):
        bf.win_accumulate_nonblocking(torch.full_like(x, turn), "x")
        bf.win_get_nonblocking("x", [(bf.rank() - 1) % 4])
        assert bf.win_update("x").min() == x.max()
    for turn in range(6):
        handle = bf.allreduce_nonblocking_(x, average=False)
        while not bf.poll(handle):
            bf.win_get("x", [source := (bf.rank() - 1) % 4])
            assert (seen := slot("x", source)).min() == seen.max(), turn
    bf.win_free("x")


@on_real_ranks
def test_mutexes():
    rank, x = bf.rank(), torch.zeros(3)
    bf.win_create(x, "x", zero_init=True)
    if rank == 0:
        with bf.win_mutex("x", for_self=True, ranks=[3]), bf.win_mutex("x", True, [3]):
            bf.barrier()
            time.sleep(0.3)
            bf.pair_gossip(x, 2)  # which has not been held up
            assert bf.win_update_then_collect("x").eq(1).all()
    else:
        bf.barrier()
    if rank > 1:
        with bf.win_lock("x"):
            bf.win_accumulate(x + 1, "x", dst_weights=[0], require_mutex=True)
    if rank == 2:
        bf.pair_gossip(x, 0)
    bf.barrier()
    bf.win_update_then_collect("x").zero_()
    bf.barrier()

    with bf.win_mutex("x"), bf.win_mutex("x", ranks=bf.out_neighbor_ranks()[:1]):
        bf.barrier()
        if rank % 2:
            handle = bf.win_get_nonblocking("x", [rank - 1], require_mutex=True)
        x[0] = 7
        bf.win_put(x, "x", dst_weights=[(rank + 2) % 4], require_mutex=True)
        time.sleep(0.2)
        x.fill_(7)
        bf.win_put(x, "x", dst_weights=[(rank + 2) % 4])
    assert bf.win_update("x", 0, [(rank + 2) % 4], clone=True, require_mutex=True).eq(7).all()
    if rank % 2:
        assert bf.win_wait(handle) and slot("x", rank - 1).eq(7).all()
    bf.win_free()


@pytest.mark.parametrize("shared", ["0", "1"])
def test_a_fast_sender_waits_and_does_not_fill_its_target(monkeypatch, shared):
    monkeypatch.setenv("BLUEFOG_SHARED_MEMORY", shared)
    sent = []

    def main():
        x, engine = torch.ones(LARGE), current().engine
        bf.win_create(x, "x", zero_init=True)
        if bf.rank() == 0:
            with bf.win_mutex("x", for_self=True):
                bf.barrier()
                for _ in range(50):
                    bf.get_win_version("x")
                assert len(sent) == 8 and len(engine.pool._lent) <= 1
        else:
            bf.barrier()
            for _ in range(30):
                sent.append(bf.win_accumulate_nonblocking(x, "x", require_mutex=True))
            bf.win_wait(sent[-1])
        bf.barrier()
        return slot("x", 1 - bf.rank())[-1].item()

    assert bf.simulate(main, 2) == [30, 0]


def test_a_rank_that_has_freed_a_window_or_finished_stays_reachable():
    def main():
        x, y = mine(5), mine(5, dtype=torch.int64)
        bf.win_create(x, "x")
        bf.win_create(y, "y")
        if bf.rank() == 0:
            bf.win_free("x")
            x.zero_()
            return bf.win_put_nonblocking(y, "y", dst_weights={1: 2})
        for _ in range(5):
            bf.win_put(x, "x")
            bf.win_get("x")
        same(slot("x", 0), of_rank(0, 5))
        same(bf.win_update_then_collect("y"), mine(5).long() + 2 * of_rank(0, 5).long())

    bf.simulate(main, 2)


def test_p_goes_along_only_while_it_is_on():
    def main():
        rank, x = bf.rank(), torch.ones(1)
        bf.win_create(x, "x", zero_init=True)
        bf.win_put(x, "x", self_weight=0.5)
        bf.barrier()
        bf.win_update("x", 3, {1 - rank: 1}, reset=True)
        assert bf.win_associated_p("x") == 1
        x.fill_(1)
        bf.turn_on_win_ops_with_associated_p()
        for call in (
            lambda: bf.win_put(x, "x", 0.25 + rank, {1 - rank: 3}),
            lambda: bf.win_accumulate(x, "x", 2, {1 - rank: rank}),
            lambda: bf.win_get("x", {1 - rank: 0.5}),
        ):
            bf.barrier()
            call()
            bf.barrier()
            assert bf.win_update("x").item() == bf.win_associated_p("x") != 1

    bf.simulate(main, 2)


def test_mistakes_are_explained():
    def main():
        x, stranger = torch.ones(3), (bf.rank() + 3) % 6
        bf.win_create(x, "x")
        bf.win_create(x.long(), "counts")
        for error, text, call in [
            (ValueError, "exists already", lambda: bf.win_create(x, "x")),
            (TypeError, "a tensor and a name", lambda: bf.win_create("y", x)),
            (
                bf.MismatchError,
                r"\[4\]",
                lambda: bf.win_create(torch.ones(3 + (bf.rank() == 1)), "y"),
            ),
            (ValueError, r"no window 'y'.*\['counts', 'x'\]", lambda: bf.win_update("y")),
            (ValueError, "no window", lambda: bf.win_free("y")),
            (ValueError, r"float32\[3\].*float32\[2\]", lambda: bf.win_put(x[:2], "x")),
            (ValueError, "float64", lambda: bf.win_accumulate(x.double(), "x")),
            (ValueError, "out-neighbors", lambda: bf.win_put(x, "x", 0, [stranger])),
            (ValueError, "in-neighbors", lambda: bf.win_get("x", {stranger: 1})),
            (ValueError, "neighbors", lambda: bf.win_mutex("x", ranks=[stranger])),
            (ValueError, "together", lambda: bf.win_update("x", 1)),
            (ValueError, "finite", lambda: bf.win_put(x, "x", torch.nan)),
            (TypeError, "whole", lambda: bf.win_update("counts")),
        ]:
            with pytest.raises(error, match=text):
                call()
        assert x.eq(1).all() and bf.get_current_created_window_names() == ["counts", "x"]
        assert not bf.set_topology("ring") and bf.set_topology(bf.ExponentialGraph(6), True)
        bf.init()
        assert bf.win_put(x, "x") and bf.win_free() and bf.set_topology("ring")
        bf.barrier()
        return matcher().serve is not None

    assert bf.simulate(main, 6) == [False] * 6


@on_real_ranks
def test_no_write_is_lost_or_overtaken_when_the_target_falls_behind():
    """Within a host, the first writes are posted, until the ring or the limit is full."""
    for length, count in (4000, 40), (20_000, 12):
        x = torch.zeros(length, dtype=torch.float64)
        bf.win_create(x, "x", zero_init=True)
        bf.win_put(x, "x")
        bf.barrier()
        if bf.rank() == 0:
            ctypes.PyDLL(None).usleep(30_000)  # It keeps the GIL.
        for number in range(count):
            bf.win_put_nonblocking(x + number, "x", require_mutex=number == 5)
            bf.win_accumulate(x + 1, "x", dst_weights=dict.fromkeys(bf.out_neighbor_ranks(), 0.5))
        bf.barrier()
        assert set(bf.get_win_version("x").values()) == {1 + count}
        for source in bf.in_neighbor_ranks():
            same(slot("x", source), x + count - 0.5)
        bf.win_free()
