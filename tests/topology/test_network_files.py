"""Files that describe a real network: other programs' formats, node ids, and measured links."""

import io
import json
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import bluefog_lite as bf
from bluefog_lite import topology
from bluefog_lite.cli.bluefog import main
from bluefog_lite.topology import plots

SAMPLES = Path(__file__).parent / "samples"
LABELS = {
    "backbone.gml": ("Zürich", "None", "New York", "None"),
    "backbone.dot": ("Zürich", "n1", "New York", "n10"),
    "backbone.mtx": None,
    "backbone.csv": ("Bern", "Graz", "Lyon", "Oslo"),
    "backbone_snap.txt": ("3", "10", "42", "100"),
    "backbone_count.txt": None,
}
BACKBONE = np.array([[3, 1, 0, 0], [1, 1, 1, 1], [0, 1, 3, 0], [0, 1, 0, 3]]) / 4
W = np.array([[2, 2, 0, 0], [0, 3, 1, 0], [0, 1, 2, 1], [2, 0, 0, 2]]) / 4
MARKET = "%%MatrixMarket matrix coordinate real general\n"
GML = "graph [ node [ id 0 ] node [ id 1 ] edge [ source 0 target 1 {} ] ]"


@pytest.fixture
def load(tmp_path):
    def load(content, name="graph", **options):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(data)
        return topology.load(tmp_path / name, **options)

    return load


def links(schedule):
    return {(u, v) for u, v, _ in schedule[0].edges() if u != v}


def metropolis(graph):
    return topology.weighted(graph).matrix()


@pytest.mark.parametrize("name", LABELS)
def test_a_sample_gives_its_graph_and_names_however_it_is_saved(load, name):
    text = (SAMPLES / name).read_text("utf-8")
    for data in (
        text,
        "\ufeff" + text.replace("\n", "\r\n") + "\x1a",
        text.replace("\n", "\r"),
        "\n" + text.replace("\n", " \n\n").rstrip(),
        text.encode("utf-16"),
        text.encode("latin-1"),
    ):
        for schedule in (load(data, name), load(data, "no_suffix")):
            assert (schedule.matrix() == BACKBONE).all() and schedule.labels == LABELS[name]


def test_set_topology_takes_every_sample():
    def run():
        for name, labels in LABELS.items():
            bf.set_topology(SAMPLES / name)
            assert (bf.load_schedule().matrix() == BACKBONE).all()
            assert bf.load_schedule().labels == labels

    bf.simulate(run, 4)


def test_weights_and_directions_that_networkx_and_scipy_write(tmp_path):
    graph = nx.empty_graph([2, 0, 3, 1], nx.DiGraph)  # so GML's ids differ from its labels
    graph.add_edges_from(nx.DiGraph(W.T).edges.data())
    writers = {
        "a.gml": lambda file: nx.write_gml(graph, file),
        "b.dot": lambda file: nx.nx_pydot.write_dot(graph, file),
        "c.mtx": lambda file: scipy.io.mmwrite(file, W),
        "d.mtx": lambda file: scipy.io.mmwrite(file, scipy.sparse.coo_array(W)),
    }
    for name, write in writers.items():
        write(tmp_path / name)
        assert (topology.load(tmp_path / name).matrix() == W).all(), name


def test_a_gml_number_with_an_exponent_and_no_point(load):
    assert load('Creator "igraph"\n' + GML.format("weight 25e-2")).matrix()[0, 1] == 0.25


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("0 -> 1 -> 2", {(0, 1), (1, 2)}),
        ("0 -> {1 -> 2}", {(0, 1), (0, 2), (1, 2)}),
        ("0 -> 1 [dir=back]; 1 -> 2 [dir=both]", {(1, 0), (1, 2), (2, 1)}),
        ("{edge [dir=none]; 0 -> 1} 1 -> 2", {(0, 1), (1, 0), (1, 2)}),
        ("0 -> 1 [weight=0]; 0 -> 1; 2", {(0, 1)}),
    ],
)
def test_dot_edges_go_where_their_arrows_point(load, body, expected):
    schedule = load(f"digraph {{ {body} }}")
    assert schedule.size == 3 and links(schedule) == expected


def test_a_title_does_not_make_a_table_another_format(load):
    for title in ("graph [draft]", "Graph {2}"):
        assert load(f"{title}\na,b\nb,c\nc,a\n").size == 3


def test_a_first_line_with_the_number_of_nodes(load):
    for text in ("4\n0 1\n1 2\n2 3", "Our path\n4,\n1,2\n2,3\n3,4", "4\n3\n0 1\n1 2\n2 3"):
        assert (load(text).matrix() == metropolis(nx.path_graph(4))).all()
    assert (load("3\n0 1\n1 2").matrix() == metropolis(nx.path_graph(3))).all()
    assert links(load("# to from\n3\n0 1\n1 2\n2 0")) == {(1, 0), (2, 1), (0, 2)}
    assert (load("4\n" + "\n".join(" ".join(map(str, row)) for row in W)).matrix() == W).all()


def test_the_direction_can_be_an_argument(load):
    path = "0 1\n1 2\n2 3\n"
    assert (load(path, directed=False).matrix() == metropolis(nx.path_graph(4))).all()
    assert links(load("4\n" + path, directed=True)) == {(0, 1), (1, 2), (2, 3)}
    assert links(load("digraph { 0 -> 1 }", directed=False)) == {(0, 1), (1, 0)}


@pytest.mark.parametrize(
    "ids",
    [
        ("3", "10", "42"),
        ("1", "2", "3"),
        tuple(str(10**20 + i) for i in range(3)),
        ("node2", "node10", "node11"),
        ("Rome", "Paris", "Berlin"),
        ("a01", "a1", "a2"),
        ("10.0.0.9", "10.0.0.10", "10.0.1.1"),
    ],
)
def test_the_order_of_the_nodes(load, ids):
    a, b, c = ids
    schedule = load(f"{c} {a}\n{b} {c}\n{a} {b}\n")
    assert schedule.labels == ids and links(schedule) == {(0, 1), (1, 2), (2, 0)}


def test_a_quoted_name_may_hold_a_line_break_or_a_number_sign(load):
    schedule = load('from,to,km\nA,"B\nEast",5\n"B\nEast","B #2 West",7\n"B #2 West",A,9\n')
    assert schedule.size == 3 and set(schedule.labels) == {"A", "B East", "B #2 West"}


def test_ids_with_gaps_and_tiny_matrices_are_told_apart(load):
    assert load("# undirected\n3 10\n10 42\n").labels == ("3", "10", "42")
    for header in ("", "a b c\n", "0 1 2\n"):
        distances = load(header + "0 5 3\n5 0 2\n3 2 0\n", weights="metropolis")
        assert (distances.matrix() == metropolis(nx.complete_graph(3))).all()


def test_names_survive_new_weights_and_saving(tmp_path):
    schedule = topology.weighted(topology.load(SAMPLES / "backbone.gml"), "uniform")
    for name in ("a.json", "a.graphml"):
        topology.save(schedule, tmp_path / name)
        again = topology.load(tmp_path / name)
        assert again.labels == LABELS["backbone.gml"]
        assert (again.matrix() == schedule.matrix()).all()


@pytest.mark.parametrize(
    "header",
    [
        "source target delay",
        "from to distance_km",
        "u v RTT",
        "site peer LinkSpeed",
        "# from to latency (s)",
        "# node1 node2 capacity",
    ],
)
def test_a_measurement_is_no_weight(load, header):
    schedule = load(f"# undirected\n{header}\n0 1 0.002\n1 2 0\n1 3 0.4\n")
    assert (schedule.matrix() == BACKBONE).all()


def test_a_weight_beside_a_measurement_is_taken(load):
    assert load("from,to,delay,weight\n0,1,30,0.25\n1,0,30,0.25\n").matrix()[0, 1] == 0.25
    assert load("from,to,delay\n0,1,30\n1,0,30\n", weights="given").matrix()[0, 1] == 30


@pytest.mark.parametrize(
    "text",
    [
        "# undirected\n0 1 12\n1 2 30\n1 3 7\n2 1 31\n",
        "# undirected\n0 1 12\n0 1 15\n1 2 30\n1 3 7\n",
        "# undirected\n0 1 12ms\n1 2 30ms\n1 3 7ms\n",
        "# undirected\nfrom,to,x,y\n0,1,2,3\n1,2,4,5\n1,3,6,7\n",
        "0 9 0 0\n9 0 4 7\n0 4 0 0\n0 7 0 0\n",
        MARKET.replace("general", "symmetric") + "4 4 5\n1 1 1\n2 1 -1\n3 2 -1\n4 2 -1\n4 3 0\n",
        "graph { 0 -- 1 [weight=2.5]; 1 -- {2 3} }",
        "\n".join(nx.generate_gml(nx.Graph(BACKBONE * 40))),
    ],
)
def test_numbers_that_are_no_weights_name_the_argument_that_settles_it(load, text):
    with pytest.raises(ValueError, match="weights='metropolis'"):
        load(text)
    assert (load(text, weights="metropolis").matrix() == BACKBONE).all()


@pytest.mark.filterwarnings("error")
def test_small_unnamed_numbers_are_weights_with_a_warning(load):
    text = "# undirected\n0 1 0.25\n1 2 0.25\n1 3 0.25\n"
    with pytest.warns(UserWarning, match="'# weights'.*weights='metropolis'"):
        assert (load(text).matrix() == BACKBONE).all()
    assert (load("# weights\n" + text).matrix() == BACKBONE).all()


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("5\n0 1\n1 2\n2 3\n", "line 1 says that there are 5 nodes, but 4"),
        ("4\n9\n0 1\n1 2\n2 3\n", "line 2 says that there are 9 edges"),
        ("# undirected\n3 6\n0 1\n1 0\n1 3\n3 1\n0 3\n3 0\n", "numbers of nodes and edges"),
        ('from,to\n1,2\n2,"1,000"\n"1,000",1\n', "line 4: write '1,000' without a separator"),
        (GML.format("")[:-1], "not GML: a bracket"),
        (GML.format("").replace("target 1", "target 7"), "undefined target 7"),
        (MARKET + "2 2 1\n1 2 0,5\n", "line 3 must be 'row column value'"),
        (MARKET + "2 2 1\n1 2 0.5 7", "line 3 must be"),
        (MARKET + "2 2 1\n0 1 0.5\n", "line 3: .* count from 1 to 2"),
        (MARKET + "2 2 2\n1 2 0.5\n1 2 0.25\n", "row 1, column 2 is given twice"),
        (MARKET + "2 3 0\n", "must be square"),
        (MARKET.replace("real", "complex") + "1 1 1\n1 1 1 0\n", "real, integer or pattern"),
        ("graph { a -- b;\n b -- }", "not DOT .*line:2"),
        ("graph { a -- b } c -- d", "not DOT"),
        ("graph { a -> b }", "cannot have edges with ->"),
        ("graph { a -- b } graph { c -- d }", "2 graphs"),
    ],
    ids=lambda each: each[-30:],
)
def test_faults_are_named(load, capsys, content, text):
    with pytest.raises(ValueError, match=f"graph: .*{text}"):
        load(content)
    assert not capsys.readouterr().out


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


HUGE = {
    "line 1 has more than 500,000 characters": lambda: "0,1," * 200_000,
    "line 1 has 20,000 cells": lambda: "0,1," * 10_000,
    "9,000 lines of 6 cells": lambda: "step 1 loss 0.5 rank 0\n" * 9_000,
    "line 2 has more than": lambda: MARKET + "1 " * 300_000,
    "promises 99,999,999,999 entries": lambda: MARKET + "9 9 99999999999\n1 1 1\n",
    "promises 8,100,000,000": lambda: MARKET.replace("coordinate", "array") + "90000 90000\n1\n",
    "more than 100,000 nodes": lambda: MARKET + "999999999 999999999 1\n1 1 1\n",
    "100,000 nodes": lambda: "<graphml>" + '<node id="0"/>' * 100_001,
    "100,000 rounds": lambda: npy(np.ones((100_001, 1, 1), "u1")),
    "damaged": lambda: npy(W).replace(b"(4, 4), }" + b" " * 12, b"(9999999, 9999999), }"),
    "JSON lists and objects": lambda: "[" + "[]," * 2_000_000,
    "too few rows": lambda: "[" + "0," * 1_000,
    "only real numbers": lambda: json.dumps(["a" * 100_000, *"b" * 100_000]),
    "XML tags": lambda: "<graphml>" + "<a>" * 3_000_000,
    "XML entities": lambda: '<!DOCTYPE g [<!ENTITY a "b">]><graphml>&a;</graphml>',
    "at most 4 MB": lambda: "graph [ " + "node [ id 1 ] " * 300_000,
    "nested too deeply": lambda: GML.format("a [ " * 5_000 + "]" * 5_000),
    "cannot tokenize": lambda: GML.format("?" * 100_000),
    "too large": lambda: "graph {" + "a -- b;" * 20_000 + "}",
    "too deeply nested": lambda: "graph" + "{" * 40 + "a -- b" + "}" * 40,
}


@pytest.mark.parametrize("text", HUGE)
def test_a_huge_file_is_refused_by_a_cheap_check_and_in_a_short_message(load, text):
    with pytest.raises(ValueError, match=text) as caught:
        load(HUGE[text]())
    assert len(str(caught.value)) < 1000


def test_a_long_list_with_many_columns_is_not_refused(load):
    rows = "".join(f"{i},{(i + 1) % 200},5,10\n" for i in range(200))
    for header in ("source,target,delay,capacity", "# u v delay capacity", "here,there,km,Gbps"):
        assert load(f"{header}\n{rows}").size == 200


def test_the_command_shows_and_plots_the_names(tmp_path, monkeypatch, capsys):
    def show(*words):
        monkeypatch.setattr("sys.argv", ["bluefog", "topology", "show", *map(str, words)])
        assert main() == 0
        return capsys.readouterr().out

    figures = []
    monkeypatch.setattr(plots, "_save", lambda figure, *_: figures.append(figure))
    assert "0: Zürich, 1: None, 2: New York" in show(SAMPLES / "backbone.gml", "--plot")
    assert {"Zürich", "New York", "3"} <= {text.get_text() for text in figures[0].axes[0].texts}
    (file := tmp_path / "links.txt").write_text("3 10 80\n10 42 95\n42 100 12\n42 7 12\n7 3 1\n")
    facts = json.loads(show(file, "--undirected", "--weights", "metropolis", "--json"))
    assert facts["labels"] == ["3", "7", "10", "42", "100"] and facts["is_symmetric"]
