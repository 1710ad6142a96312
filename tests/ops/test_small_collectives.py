"""Small collectives take one step, and on one host they may take the fast path or leave it."""

import ctypes
import mmap
import time

import torch

import bluefog_lite as bf
from tests.support.data import close, mine, of_all, of_rank, same
from tests.support.everywhere import everywhere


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
