import itertools
import json
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from bluefog_lite import topology

# What Bluefog itself returned, keyed by the call.
REFERENCE = json.loads((Path(__file__).parents[1] / "bluefog_reference.json").read_text())


@pytest.mark.parametrize("call", REFERENCE["graphs"])
def test_graph_equals_bluefogs(call):
    graph = eval(call, vars(topology))
    expected = np.array(REFERENCE["graphs"][call])
    assert type(graph) is nx.DiGraph
    np.testing.assert_allclose(nx.to_numpy_array(graph), expected, atol=1e-14)
    assert graph.number_of_edges() == np.count_nonzero(expected)


@pytest.mark.parametrize("call", REFERENCE["generators"])
def test_generator_equals_bluefogs(call):
    for rank, expected in enumerate(REFERENCE["generators"][call]):
        rounds = itertools.islice(eval(call, {**vars(topology), "rank": rank}), len(expected))
        assert [list(peers) for peers in rounds] == expected


def test_powers_are_found_without_logarithms():
    assert sorted(topology.ExponentialGraph(250, base=3)[0]) == [0, 1, 3, 9, 27, 81, 243]


def test_weights_are_read_in_the_direction_of_the_edges():
    graph = nx.DiGraph()
    graph.add_weighted_edges_from([(0, 0, 0.1), (0, 1, 0.2), (2, 0, 0.3), (1, 2, 0.4)])
    assert topology.GetRecvWeights(graph, 0) == (0.1, {2: 0.3})
    assert topology.GetSendWeights(graph, 0) == (0.1, {1: 0.2})
    assert topology.GetRecvWeights(graph, np.int64(1)) == (0.0, {0: 0.2})


def test_equivalence_compares_weights():
    ring = topology.RingGraph(5)
    assert topology.IsTopologyEquivalent(ring, topology.RingGraph(5))
    assert not topology.IsTopologyEquivalent(ring, topology.RingGraph(6))
    assert not topology.IsTopologyEquivalent(ring, None)
    other = ring.copy()
    other[0][1]["weight"] = 0.5
    assert not topology.IsTopologyEquivalent(ring, other)


def test_regularity():
    assert topology.IsRegularGraph(topology.ExponentialGraph(6))
    assert not topology.IsRegularGraph(topology.StarGraph(4))


def test_generators_on_one_rank_have_no_peers():
    assert next(topology.GetDynamicOnePeerSendRecvRanks(topology.RingGraph(1), 0)) == ([], [])
    assert next(topology.GetExp2DynamicSendRecvMachineRanks(2, 2, 1, 1)) == ([], [])


@pytest.mark.parametrize(
    ("call", "error", "argument"),
    [
        ("RingGraph(0)", ValueError, "size"),
        ("RingGraph(2.5)", TypeError, "size"),
        ("RingGraph(4, connect_style=3)", ValueError, "connect_style"),
        ("ExponentialGraph(4, base=1)", ValueError, "base"),
        ("StarGraph(4, center_rank=4)", ValueError, "center_rank"),
        ("MeshGrid2DGraph(6, shape=(2, 2))", ValueError, "shape"),
        ("GetRecvWeights(RingGraph(3), 3)", ValueError, "rank"),
        ("GetInnerOuterRingDynamicSendRecvRanks(4, 2, 0)", ValueError, "local_size"),
        ("GetInnerOuterExpo2DynamicSendRecvRanks(10, 4, 0)", ValueError, "multiple"),
    ],
)
def test_bad_arguments_are_named(call, error, argument):
    with pytest.raises(error, match=argument):
        eval(call, vars(topology))


def test_a_graph_whose_matrix_would_not_fit_in_memory():
    size = 100_000
    ring = topology.RingGraph(size)
    assert topology.GetRecvWeights(ring, 0) == (1 / 3, {1: 1 / 3, size - 1: 1 / 3})
    assert topology.Schedule([ring])[0].destinations(5) == [4, 6]
