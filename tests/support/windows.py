"""A check of windows that runs both on one host and across two."""

import random
import time
import warnings

import networkx as nx
import pytest
import torch

import bluefog_lite as bf
from tests.support.data import close, mine, of_all


def push_sum_with_random_delays(length, turns=150):
    edges = [(0, 1), (0, 2), (0, 3), (1, 2), (2, 3), (3, 0)]
    warnings.filterwarnings("ignore", "the weights")
    bf.set_topology(nx.DiGraph(edges))
    x, share = mine(length), 1 / (len(bf.out_neighbor_ranks()) + 1)
    bf.turn_on_win_ops_with_associated_p()
    bf.win_create(x, "x", zero_init=True)
    delays = random.Random(bf.rank())
    for turn in range(turns):
        time.sleep(delays.choice([0, 0, 1e-3]))
        weights = dict.fromkeys(bf.out_neighbor_ranks(), share)
        handle = bf.win_accumulate_nonblocking(x, "x", share, weights, require_mutex=turn % 3 == 0)
        bf.win_update_then_collect("x", require_mutex=turn % 2 == 0)
        if turn % 5 == 4:  # or a rank could finish before the others have begun
            bf.win_wait(handle)
            bf.barrier()
    bf.win_update_then_collect("x")
    p = bf.win_associated_p("x")
    close(bf.allreduce(x), of_all(length).mean(0))
    assert bf.allreduce(torch.tensor(p, dtype=torch.float64)).item() == pytest.approx(1, abs=1e-13)
    torch.testing.assert_close(x / p, of_all(length).mean(0), rtol=0, atol=1e-3)
    bf.turn_off_win_ops_with_associated_p()
    bf.win_free()
