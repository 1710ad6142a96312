import json
import math
import random
from itertools import combinations
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from bluefog_lite import topology
from bluefog_lite.topology.auto.timing import Timing

SAMPLES = Path(__file__).with_name("samples")
FAST, SLOW = (1e9, 0.0), (1e7, 0.0)


def sites(site_of, host_of_rank=None, noise=0.0):
    rng, links = random.Random(0), {}
    for u, v in combinations(range(len(site_of)), 2):
        rate, delay = FAST if site_of[u] == site_of[v] else SLOW
        links[u, v] = rate * (1 + noise * rng.random()), delay
    return topology.Network(range(len(site_of)), links, host_of_rank)


def crossings_to_error(schedule, site_of, error=1e-3):
    """Count the transfers between sites, until the dense product is that near the mean."""
    residual, count = np.eye(schedule.size) - 1 / schedule.size, 0
    for t in range(10_000):
        if np.linalg.norm(residual, 2) <= error:
            return count
        residual = schedule.matrix(t) @ residual
        count += sum(site_of[u] != site_of[v] for u, v in np.argwhere(schedule.matrix(t)))
    return math.inf


@pytest.mark.parametrize("size", [4, 8, 12, 16])
def test_two_shuffled_sites_need_at_most_half_the_slow_transfers_of_base2(size):
    for seed in range(5):
        site_of = random.Random(seed).sample([0, 1] * (size // 2), size)
        chosen = topology.choose(sites(site_of, noise=0.3)).schedule
        assert crossings_to_error(chosen, site_of) == size // 2
        assert crossings_to_error(topology.build("base2", size), site_of) >= size


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_an_even_network_keeps_base2_despite_noise(size):
    choice = topology.choose(sites([0] * size, noise=0.15))
    assert choice.name == choice.schedule.name == "base2"
    assert "Slow links" not in str(choice)


@pytest.mark.parametrize("seed", range(24))
def test_every_candidate_is_a_symmetric_average_over_links_that_exist(seed):
    rng = random.Random(seed)
    count, fixed = rng.randint(3, 12), seed % 4 == 0
    if seed % 3 == 0:
        graph = nx.connected_watts_strogatz_graph(count, 2, 0.3, seed=seed)
    else:
        graph = nx.complete_graph(count)
    links = {edge: (10 ** rng.uniform(6, 10), rng.uniform(0, 0.05)) for edge in graph.edges}
    network = topology.Network(range(count), links, routed=bool(seed % 3))
    if seed % 3 == 1:
        hosts = [*range(count), *rng.choices(range(count), k=count)]
        network = sites(rng.choices(range(4), k=count), hosts)
    choice = topology.choose(network, 10 ** rng.uniform(3, 9), fixed=fixed)
    assert choice.seconds[choice.name] <= 1.2 * min(choice.seconds.values())
    for schedule in choice.candidates.values():
        facts = topology.properties(schedule)
        assert facts.is_symmetric and facts.is_row_stochastic and facts.is_connected
        assert len(schedule) == 1 or not fixed
        used = [(u, v) for u, v in schedule.graph().edges if u != v]
        assert network.routed or all(graph.has_edge(*link) for link in used)


def test_unequal_sites_get_the_exact_mean_in_one_period():
    choice = topology.choose(sites([0, 1, 2, 0, 0, 1, 2, 0, 0, 1]))
    assert topology.error_after(choice.schedule, len(choice.schedule)) < 1e-12
    assert "3 sites: (0, 3, 4, 7, 8), (1, 5, 9), (2, 6)" in str(choice)


def test_a_slow_link_of_a_long_path_is_used_seldom_but_surely():
    links = {(i, i + 1): (1e3 if i == 20 else 1e10, 0.0) for i in range(39)}
    schedule = topology.choose(topology.Network(range(40), links, routed=False)).schedule
    uses = [sum(u + 1 in each.destinations(u) for each in schedule) for u in (10, 20)]
    assert uses[0] > 10 and uses[1] == 1


def test_transfers_share_a_slow_link_only_in_a_routed_network():
    across = topology.build("base2", 4)[1]  # The ranks 0 and 2 average, and so do 1 and 3.
    routed = sites([0, 0, 1, 1])
    cabled = topology.Network(range(4), routed.links, routed=False)
    assert Timing(routed, 10e6).seconds(across) == pytest.approx(16, rel=1e-3)
    assert Timing(cabled, 10e6).seconds(across) == pytest.approx(8, rel=1e-3)


def test_latency_decides_for_small_messages():
    links = dict.fromkeys(combinations(range(4), 2), (1e9, 0.05))
    names = [topology.choose(topology.Network("abcd", links), size).name for size in (1e3, 1e9)]
    assert names == ["base4", "base2"]


def test_unmeasured_pairs_take_the_widest_path_and_absent_hosts_the_slowest():
    network = topology.Network(
        "abcde", {(0, 1): (9.0, 1.0), (1, 2): (7.0, 2.0), (2, 3): (3.0, 5.0)}
    )
    assert network.bandwidth[0, 1:].tolist() == [9, 7, 3, 3]
    assert network.latency[:, 0].tolist() == [0, 1, 2, 5, 5]


@pytest.mark.parametrize("network", [sites([0, 1, 0], [2, 0, 1, 1]), topology.Network("a", {})])
def test_saved_measurements_load_unchanged(network, tmp_path):
    network.save(tmp_path / "new" / "links.json")
    loaded = topology.load_network(tmp_path / "new" / "links.json")
    for name in ("hosts", "links", "host_of_rank", "routed"):
        assert getattr(loaded, name) == getattr(network, name)


NODES = {"nodes": [{"id": "a"}, {"id": "b"}]}
ONE_LINK = {
    "units in the header.csv": "from,to,Capacity (Gbit/s),Delay (ms)\na,b,2,5\n",
    "units in the cells.txt": "src dst bandwidth latency\na b 2Gbps 5000us\n",
    "bytes and a round trip.csv": "site;peer;speed [MB/s];rtt_ms\r\na;b;250;10,0\r\n",
    "both directions.csv": "from,to,bw_mbps,delay_s\na,b,2000,0.001\nb,a,9000,0.005\n",
    "other figures.csv": "src,dst,jitter_ms,loss_rate,latency_ms,bw_mbps\na,b,1,0,5,2000\n",
    "camel case.csv": "src,dst,bandwidthGbps,latencyUs\na,b,2,5000\n",
    "snake case.csv": "src,dst,rate_MB_per_s,latency (microseconds)\na,b,250,5000\n",
    "iperf.csv": "src,dst,bitrate,ping (usec)\na,b,2000 Mbits/sec,10000\n",
    "column of units.csv": "src,dst,bandwidth,unit,delay_ms\na,b,2,Gbps,5\n",
    "parallel.dot": 'graph { a -- b [capacity="2 Gbit/s", delay="5ms"]; a -- b [bw="1 Gbit/s"] }',
    "caption.dot": 'graph { edge [delay="5 ms"]; a -- b [label="2 Gbit/s"] }',
    "zoo.gml": 'graph [ node [id 0 label "a"] node [id 1 label "b"] edge [source 0 target 1 '
    'LinkSpeed "2" LinkSpeedUnits "G" delay_ms 5] ]',
    "networkx.json": json.dumps(
        NODES | {"links": [{"source": "a", "target": "b", "capacity": "2G", "latency": "5 ms"}]}
    ),
    "networkx.graphml": "\n".join(
        nx.generate_graphml(nx.Graph([("a", "b", {"capacity_bps": 2e9, "delay_ms": 5})]))
    ),
}


@pytest.mark.filterwarnings("error", "ignore:.*lacks a figure")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ONE_LINK)
def test_every_way_to_write_a_link_gives_the_same_figures(name, encoding, tmp_path):
    (tmp_path / name).write_bytes(ONE_LINK[name].encode(encoding))
    network = topology.load_network(tmp_path / name)
    assert network.hosts == ("a", "b")
    assert network.links[0, 1] == pytest.approx((2e9, 0.005))


def test_what_a_file_leaves_unsaid_is_named_in_a_warning(tmp_path):
    (file := tmp_path / "links.csv").write_text("from,to,delay\n0,1,4\n1,2,\n")
    with pytest.warns(UserWarning, match="read as ms.*worst one"):
        network = topology.load_network(file)
    assert network.links == dict.fromkeys([(0, 1), (1, 2)], (math.inf, 0.004))
    assert topology.choose(network).schedule.is_connected()


def test_a_backbone_keeps_the_ranks_of_load_and_only_its_own_links():
    file = SAMPLES / "backbone.csv"
    schedule, plain = topology.choose(topology.load_network(file)).schedule, topology.load(file)
    assert schedule.labels == plain.labels
    assert set(schedule.graph().edges) == set(plain.graph().edges)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n1 2\n", "needs a header"),
        ("[[0, 1], [1, 0]]", "is a matrix"),
        ("graph { a -- b }", "none of its links has a capacity"),
        ("from,to,delay\na,b,soon\n", "from a to b has the latency 'soon'"),
        ("from,to,delay\na,b,-1\n", "no number of at least 0"),
        ("from,to,delay\na,b,3 miles\n", "unit is unknown"),
        ("from;to;capacity\na;b;1,000\n", "without a comma"),
        ("from,to,bw_gbps\na,b,1\nb,c,0\n", "no links lead from a to c"),
        ("from,to,delay\na,b,1\nc\nb,c,1\n", "line 3 does not name both ends"),
        ("source,type,delay\na,fibre,1\n", "needs a header"),
        ("from,to,delay\n" + "".join(f"{i},{i + 1},1\n" for i in range(1024)), "1,025 nodes"),
        ('{"format": 2, "nodes": []}', "upgrade"),
        (
            '{"nodes": [{"id": 0, "ranks": [1]}], "edges": [], "graph": {"routed": true}}',
            "each rank",
        ),
        ("from,to,bw_gbps\na,b,1\nb,a,0\n", "no links lead from a to b"),
        ("from,to,delay (ticks)\na,b,1\n", "unit is unknown"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_network_file_names_its_fault(text, message, tmp_path):
    (tmp_path / "links").write_text(text)
    with pytest.raises(ValueError, match=f"links: .*{message}"):
        topology.load_network(tmp_path / "links")


def test_auto_needs_a_job():
    with pytest.raises(ValueError, match="bluefog topology choose"):
        topology.build("auto", 4)
