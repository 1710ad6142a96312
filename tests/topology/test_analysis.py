import math

import networkx as nx
import numpy as np
import pytest

from bluefog_lite import topology
from bluefog_lite.topology import build, properties, rounds_to_error, spectral_gap, weighted


def dense_error(schedule, rounds):
    product = np.eye(schedule.size)
    for t in range(rounds):
        product = schedule.matrix(t) @ product
    return np.linalg.norm(product - 1 / schedule.size, 2)


@pytest.mark.parametrize("name", topology.names())
def test_the_sparse_gap_and_rounds_agree_with_dense_products(name):
    schedule = build(name, 140)
    period, error = len(schedule), dense_error(schedule, len(schedule))
    assert 1 - (1 - spectral_gap(schedule)) ** period == pytest.approx(1 - error, rel=1e-6)
    assert topology.error_after(schedule, period) == pytest.approx(error, rel=1e-4, abs=1e-13)
    assert spectral_gap(schedule, round=period) == pytest.approx(
        1 - dense_error(schedule, 1), abs=1e-8
    )
    small = build(name, 9)
    rounds = rounds_to_error(small, 1e-3)
    assert dense_error(small, rounds) <= 1e-3
    assert rounds > len(small) > 1 or dense_error(small, rounds - 1) > 1e-3


@pytest.mark.parametrize("n", [8, 140])
def test_a_tiny_error_is_not_taken_for_none(n):
    schedule = build("equi_dynamic:1200", n)
    spectra = [abs(np.fft.fft(each.matrix()[0]))[1:] for each in schedule]
    expected = 1 - np.exp(np.log(spectra).mean(0).max())
    assert spectral_gap(schedule) == pytest.approx(expected, rel=1e-3)


def test_ten_thousand_nodes():
    ring_gap = 1 - (1 + 2 * math.cos(2 * math.pi / 10_000)) / 3
    assert spectral_gap(build("ring", 10_000)) == pytest.approx(ring_gap, rel=1e-5)
    assert spectral_gap(build("exponential", 10_000)) == pytest.approx(2 / 15)
    assert spectral_gap(build("base2", 10_000)) == 1


def test_equitopos_expected_contraction():
    n, schedule = 7, build("equi_dynamic", 7)
    rounds = {schedule.matrix(t).tobytes(): schedule.matrix(t) for t in range(len(schedule))}
    assert len(rounds) == n - 1
    halves = list(rounds.values())
    for matrices, rate in (
        (halves, (n - 1) / (2 * n)),
        ([2 * w - np.eye(n) for w in halves], (n - 2) / n),
    ):
        expectation = np.mean([w.T @ w for w in matrices], axis=0)
        assert np.linalg.norm(expectation - 1 / n, 2) == pytest.approx(rate)


@pytest.mark.parametrize("name", ["one_peer_ring", "random_matching", "equi_dynamic_undirected"])
@pytest.mark.parametrize("n", [2, 7, 12])
def test_one_peer_families_pair_the_ranks(name, n):
    facts = properties(build(name, n))
    assert facts.is_symmetric and facts.out_degree == 1 and facts.is_connected
    if name == "one_peer_ring":
        assert (sum(map(build(name, n).matrix, range(3))) > 0).tolist() == (
            build("ring", n).matrix() > 0
        ).tolist()


def test_seeds_and_parameters():
    for name in ("erdos_renyi", "geometric:0.4", "random_regular:3", "equi_static:2"):
        first, again, other = (build(name, 20, seed).matrix() for seed in (5, 5, 6))
        assert (first == again).all() and (first != other).any()
    assert np.count_nonzero(build("random_regular:3", 20).matrix(), axis=1).tolist() == [4] * 20
    for name, text in [
        ("ring:3", "no parameter"),
        ("random_regular:3", "degree 3"),
        ("erdos_renyi:2", "probability"),
        ("erdos_renyi:0.001", "connected"),
        ("two_level:4", "machines of 4"),
        ("base1", "unknown"),
    ]:
        with pytest.raises(ValueError, match=text):
            build(name, 21)


def test_weight_rules_against_their_formulas():
    graph = nx.lollipop_graph(4, 3)
    links = nx.to_numpy_array(graph)
    degrees, loops = links.sum(0), links + np.eye(7)
    metropolis = links / (1 + np.maximum.outer(degrees, degrees))
    expected = {
        "uniform": loops / loops.sum(1, keepdims=True),
        "column_stochastic": loops / loops.sum(0),
        "laplacian": np.eye(7) - (np.diag(degrees) - links) / 5,
        "metropolis": metropolis + np.diag(1 - metropolis.sum(1)),
    }
    for rule, matrix in expected.items():
        np.testing.assert_allclose(weighted(graph, rule).matrix(), matrix, atol=1e-15)
    directed = nx.DiGraph([(0, 1), (0, 2), (1, 2), (2, 0)])
    facts = properties(weighted(directed, "column_stochastic"))
    assert facts.is_column_stochastic and not facts.is_row_stochastic and not facts.is_symmetric
    assert facts.rounds_to_error == math.inf and (facts.in_degree, facts.out_degree) == (2, 2)
    with pytest.raises(ValueError, match="0→1 has no way back"):
        weighted(directed)
    with pytest.raises(ValueError, match="weighted"):
        spectral_gap(nx.karate_club_graph())
    assert spectral_gap(nx.cycle_graph(6)) == pytest.approx(spectral_gap(build("ring", 6)))


def test_two_levels_and_their_bytes():
    within, between = build("one_peer_ring", 4), build("base2", 3)
    product = topology.two_level(within, between)
    for t in range(7):
        assert (product.matrix(t) == np.kron(between.matrix(t), within.matrix(t))).all()
    facts = properties(build("ring", 12), model_bytes=10, ranks_per_machine=4)
    assert (facts.bytes_per_rank, facts.bytes_across_machines) == (20, 60)


def test_projections_follow_the_busiest_link():
    slow = topology.Projection(model_bytes=1e6, compute=0.1, bandwidth=8e6)
    times = [slow.gossip(build(name, 16)) for name in ("base2", "ring", "star")]
    assert [*times, slow.ring_allreduce(16) - 0.1] == pytest.approx([1, 2, 15, 30 / 16], rel=0.05)
    assert topology.Projection(1e6, 5, 8e6).gossip(build("ring", 16)) == pytest.approx(5, rel=0.01)


def test_the_error_of_a_matrix_that_moves_the_mean_does_not_vanish():
    matrix = np.array([[0.6, 0.4], [0.6, 0.4]])
    assert [topology.error_after(matrix, t) for t in (1, 2, 50)] == pytest.approx([0.2] * 3)
