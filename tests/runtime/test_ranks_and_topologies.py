import networkx as nx
import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support.data import next_operation_works, raises_soon
from tests.support.everywhere import everywhere


@everywhere
def test_the_default_topology():
    rank = bf.rank()
    assert (bf.size(), bf.local_size(), bf.local_rank()) == (4, 4, rank)
    assert (bf.machine_size(), bf.machine_rank(), bf.is_homogeneous()) == (1, 0, True)
    assert bf.IsTopologyEquivalent(bf.load_topology(), bf.ExponentialGraph(4))
    assert bf.in_neighbor_ranks() == sorted([(rank - 1) % 4, (rank - 2) % 4])
    assert bf.out_neighbor_ranks() == sorted([(rank + 1) % 4, (rank + 2) % 4])
    assert not bf.is_topo_weighted()


@everywhere
def test_unlike_topologies_fail_on_all_ranks_and_change_nothing():
    with raises_soon(bf.MismatchError, "set_topology"):
        bf.set_topology("ring" if bf.rank() == 2 else "exponential")
    assert bf.IsTopologyEquivalent(bf.load_topology(), bf.ExponentialGraph(4))
    next_operation_works()


def test_weights_are_used_only_if_asked_for_and_flaws_are_told_once():
    def main():
        star, results = bf.StarGraph(4), []
        for given, is_weighted in [(star, False), (star, True), (star, False), ("star", False)]:
            assert bf.set_topology(given, is_weighted) is True
            assert given == "star" or bf.load_topology() is star
            mean = bf.neighbor_allreduce(torch.tensor(float(bf.rank()))).item()
            results.append((bf.is_topo_weighted(), mean))
        bf.set_topology(nx.Graph([("a", "b"), ("c", "d")]))
        return results, bf.in_neighbor_ranks()

    with pytest.warns(UserWarning) as caught:
        results = bf.simulate(main, 4)
    assert results[2] == ([(False, 1.0), (True, 1.5), (False, 1.0), (True, 1.5)], [3])
    assert len(caught) == 2 and caught[0].filename == __file__
    assert "keep the mean" in str(caught[0].message) and "not connected" in str(caught[1].message)


def test_a_schedule_brings_its_weights_and_rounds():
    def main():
        bf.init(lambda size: bf.topology.build("one_peer_exponential", size))
        assert bf.is_topo_weighted() and len(bf.load_schedule()) == 3
        return bf.out_neighbor_ranks(), [bf.in_neighbor_ranks(t) for t in range(4)]

    assert bf.simulate(main, 8)[0] == ([1, 2, 4], [[7], [6], [4], [7]])


def test_init_again_sets_the_topology_again_and_needs_no_others_if_it_is_the_same():
    def main():
        bf.init(bf.RingGraph, is_weighted=True)
        assert bf.IsTopologyEquivalent(bf.load_topology(), bf.RingGraph(5))
        bf.init()
        if bf.rank() == 0:
            bf.init()
        assert bf.IsTopologyEquivalent(bf.load_topology(), bf.ExponentialGraph(5))
        bf.shutdown()
        with pytest.raises(bf.BluefogError, match=r"bf\.init"):
            bf.rank()
        bf.init()
        next_operation_works()

    bf.simulate(main, 5)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: bf.set_topology(bf.RingGraph(3)), TypeError, "3 nodes.*2 ranks"),
        (lambda: bf.set_topology(bf.topology.build("ring", 3)), TypeError, "3 nodes"),
        (lambda: bf.set_topology(np.eye(2)), TypeError, "ndarray"),
        (lambda: bf.set_topology("meshh"), ValueError, "'mesh'"),
        (lambda: bf.set_machine_topology(bf.RingGraph(2)), TypeError, "1 machines"),
        (lambda: bf.init(timeout=0), ValueError, "timeout"),
        (lambda: bf.init(timeout="1"), TypeError, "timeout"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        bf.simulate(call, 2)


def test_machines(monkeypatch):
    def main():
        bf.set_machine_topology(bf.RingGraph(3, connect_style=2))
        assert bf.load_machine_topology().has_edge(0, 1) and not bf.is_machine_topo_weighted()
        assert bf.machine_size() == 3 and not bf.is_homogeneous()
        place = bf.machine_rank(), bf.local_rank(), bf.local_size()
        return *place, bf.in_neighbor_machine_ranks(), bf.out_neighbor_machine_ranks()

    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "2")
    assert bf.simulate(main, 5)[3:] == [(1, 1, 2, [0], [2]), (2, 0, 1, [1], [0])]
    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "two")
    with pytest.raises(ValueError, match="BLUEFOG_NODES_PER_MACHINE"):
        bf.simulate(main, 5)
