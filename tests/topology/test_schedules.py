import math

import networkx as nx
import numpy as np
import pytest

from bluefog_lite import topology
from bluefog_lite.topology import Round, Schedule


def distance_from_mean(schedule):
    product = np.eye(schedule.size)
    for t in range(len(schedule)):
        product = schedule.matrix(t) @ product
    return np.linalg.norm(product - 1 / schedule.size, 2)


@pytest.mark.parametrize("name", topology.names())
def test_every_name_is_doubly_stochastic_and_converges(name):
    for n in [*range(1, 14), 17, 32, 33]:
        schedule = topology.build(name, n)
        for t in range(len(schedule)):
            matrix = schedule.matrix(t)
            assert (matrix >= 0).all()
            np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1, atol=1e-14)
        assert schedule.keeps_mean() and schedule.is_connected()
        assert distance_from_mean(schedule) < 1 - 1e-4


@pytest.mark.parametrize("n", [4, 7, 16])
def test_ring_contracts_at_its_known_rate(n):
    rate = (1 + 2 * math.cos(2 * math.pi / n)) / 3
    assert distance_from_mean(topology.build("ring", n)) == pytest.approx(rate)


@pytest.mark.parametrize("n", [6, 8, 20])
def test_exponential_has_its_known_gap(n):
    gap = 2 / (1 + math.ceil(math.log2(n)))
    assert 1 - distance_from_mean(topology.build("exponential", n)) == pytest.approx(gap)


@pytest.mark.parametrize(("n", "distance"), [(3, 0.25), (6, 0.2165), (8, 0), (16, 0)])
def test_one_peer_exponential_is_exact_only_for_powers_of_two(n, distance):
    schedule = topology.build("one_peer_exponential", n)
    assert distance_from_mean(schedule) == pytest.approx(distance, abs=1e-4)


@pytest.mark.parametrize(
    ("k", "periods"),
    [(1, [3, 5, 4, 5, 3, 5, 9, 9]), (2, [1, 3, 2, 4, 3, 3, 5, 6]), (4, None), (6, None)],
)
def test_base_k_is_exact_sparse_and_as_short_as_its_authors(k, periods):
    name = f"base{k + 1}"
    assert (
        not periods
        or [len(topology.build(name, n)) for n in (3, 5, 6, 7, 8, 12, 17, 25)] == periods
    )
    for n in range(1, 70):
        schedule = topology.build(name, n)
        assert distance_from_mean(schedule) < 1e-13
        assert len(schedule) <= 2 * math.log(n, k + 1) + 2
        for t in range(len(schedule)):
            matrix = schedule.matrix(t)
            assert (matrix == matrix.T).all()
            assert np.count_nonzero(matrix, axis=1).max() <= k + 1


@pytest.mark.parametrize(
    ("name", "n", "expected"),
    [
        ("mesh", 12, nx.grid_2d_graph(3, 4)),
        ("torus", 12, nx.grid_2d_graph(3, 4, periodic=True)),
        ("hypercube", 8, nx.hypercube_graph(3)),
        ("directed_ring", 5, nx.cycle_graph(5, create_using=nx.DiGraph)),
    ],
)
def test_links_equal_networkxs(name, n, expected):
    links = topology.build(name, n).matrix().T * (1 - np.eye(n)) > 0
    assert (links == nx.to_numpy_array(expected, nodelist=sorted(expected))).all()


def test_matrix_is_the_transpose_of_the_graphs_and_wraps_round():
    graph = topology.ExponentialGraph(6)
    schedule = Schedule([graph, np.eye(6)])
    assert len(schedule) == 2 and len(list(schedule)) == 2
    np.testing.assert_array_equal(schedule.matrix(4), nx.to_numpy_array(graph).T)
    np.testing.assert_array_equal(schedule.matrix(7), np.eye(6))
    assert topology.IsTopologyEquivalent(schedule.graph(0), graph)
    assert schedule.graph()[0][0]["weight"] == (0.25 + 1) / 2


def test_any_kind_of_graph_becomes_a_round():
    named = nx.Graph([("b", "c"), ("a", "b")])
    uniform = [[1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3], [0, 1 / 2, 1 / 2]]
    np.testing.assert_array_equal(Round.from_graph(named, weighted=False).matrix(), uniform)
    parallel = nx.MultiDiGraph([(0, 1, {"weight": 0.25}), (0, 1, {"weight": 0.5})])
    np.testing.assert_array_equal(Round.from_graph(parallel).matrix(), [[0, 0], [0.75, 0]])
    loop = nx.Graph([(0, 0, {"weight": 0.5}), (0, 1, {"weight": 0.5})])
    np.testing.assert_array_equal(Round.from_graph(loop).matrix(), [[0.5, 0.5], [0.5, 0]])


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: topology.build("rnig", 4), ValueError, "Did you mean 'ring'"),
        (lambda: topology.build("ring", 0), ValueError, "at least 1"),
        (lambda: Schedule([]), ValueError, "at least one round"),
        (lambda: Schedule(nx.path_graph(2)), TypeError, "list of rounds"),
        (lambda: Schedule([np.eye(2), np.eye(3)]), ValueError, r"\[2, 3\]"),
        (lambda: Schedule([np.ones((2, 3))]), ValueError, "square"),
        (lambda: Schedule([[[1, math.nan], [0, 1]]]), ValueError, "1→0 has weight nan"),
        (lambda: Schedule([nx.Graph([(0, 1, {"weight": "x"})])]), TypeError, "0→1"),
        (lambda: Round(2, [(0, 2, 1.0)]), ValueError, "outside"),
    ],
)
def test_bad_input_is_explained(make, error, text):
    with pytest.raises(error, match=text):
        make()
