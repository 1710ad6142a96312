"""Small collectives take one step, and on one host they may take the fast path or leave it."""

import contextlib
import ctypes
import mmap
import time

import torch

import bluefog_lite as bf
from tests.support.data import LARGE, SMALL, close, mine, mixed, my_row_of, of_all, of_rank, same
from tests.support.everywhere import everywhere, on_real_ranks, with_short_timers
from tests.support.internals import matcher


@everywhere
def test_results_do_not_depend_on_which_ranks_are_late_or_take_the_fast_path():
    rank, size = bf.rank(), bf.size()
    for turn in range(6):
        x, everyone = mine(size + 1, 3, seed=turn), of_all(size + 1, 3, seed=turn)
        if turn == 4 and rank == 0:  # No fast path takes a tensor that is not contiguous.
            x = x.T.contiguous().T
        root, sources = turn % size, bf.in_neighbor_ranks()
        calls = [
            (bf.allgather, everyone.flatten(0, 1)),
            (bf.neighbor_allgather, everyone[sources].flatten(0, 1)),
            (bf.reduce_scatter, everyone.mean(0).tensor_split(size)[rank]),
            (lambda x, root=root: bf.broadcast(x, root), everyone[root]),
            (lambda x, root=root: bf.broadcast_(x.clone(), root), everyone[root]),
        ]
        for call, expected in calls:
            if turn == 3 and rank == size - 1:
                time.sleep(0.01)
            close(call(x), expected)
            bf.barrier()
        same(x, everyone[rank])


@everywhere
def test_copies_keep_every_bit_and_gathers_take_unequal_rows():
    size = bf.size()
    for _ in range(3):
        own = torch.tensor([float("nan") if bf.rank() else -0.0])
        assert bf.broadcast(own, 0).view(torch.int32).item() == -(2**31)
        number = torch.tensor(2**60 + bf.rank())
        assert bf.allgather(number).tolist() == [2**60 + each for each in range(size)]
        pending = bf.allgather_nonblocking(rows := mine(bf.rank() + 1, 2))
        rows.zero_()
        same(pending.wait(), torch.cat([of_rank(each, each + 1, 2) for each in range(size)]))


@everywhere
def test_a_broadcast_never_writes_to_the_roots_tensor():
    memory = mmap.mmap(-1, 4096)
    read_only = torch.frombuffer(memory, dtype=torch.float32, count=5).fill_(7)
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(read_only.data_ptr()), 4096, mmap.PROT_READ
    )
    for _ in range(4):
        x = torch.zeros(5) if bf.rank() else read_only
        assert bf.broadcast_(x, 0) is x and x.tolist() == [7] * 5


@on_real_ranks
def test_a_repeated_call_follows_its_arguments_and_the_topology():
    x, everyone, partner = mine(SMALL), of_all(SMALL), bf.rank() ^ 1
    for topology in ("ring", "full", "one_peer_exponential") * 2:
        bf.set_topology(topology)
        for turn in range(4):
            expected = my_row_of(bf.load_schedule().matrix(turn), everyone)
            close(bf.neighbor_allreduce(x, round=turn), expected)
            same(bf.broadcast(x, turn), everyone[turn])
            close(bf.allreduce(x, average=turn % 2), everyone.sum(0) / (4 if turn % 2 else 1))
            close(bf.pair_gossip(x, partner, turn, 2), turn * x + 2 * everyone[partner])
    root = torch.tensor(0)
    for _ in range(3):
        same(bf.broadcast(x, root), everyone[root])
        root += 1


@on_real_ranks
def test_large_gathers_and_averages_in_place_do_not_depend_on_who_is_late():
    for turn in range(5):
        sources, x = bf.in_neighbor_ranks(), mine(LARGE)
        for call, expected in [
            (bf.allgather, of_all(LARGE).flatten()),
            (bf.neighbor_allgather, of_all(LARGE)[sources].flatten()),
            (bf.neighbor_allreduce_, mixed(LARGE)),
        ]:
            if turn == 3 and bf.rank() == 0:
                time.sleep(0.01)
            close(result := call(x), expected)
        assert result is x


@on_real_ranks
@with_short_timers
def test_an_average_in_place_starts_over_if_a_payload_may_have_been_revoked():
    """The peers ask the late rank a question, which the fast path cannot tell from a revocation."""
    for turn in range(5):
        x, expected = mine(LARGE), mixed(LARGE)
        bf.barrier()
        with matcher().lock if turn == 4 and bf.rank() == 0 else contextlib.nullcontext():
            time.sleep(0.25 if turn == 4 and bf.rank() == 0 else 0)
            close(bf.neighbor_allreduce_(x), expected)
