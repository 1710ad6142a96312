import json
import runpy

import networkx as nx
import numpy as np
import pytest

import bluefog_lite as bf
from bluefog_lite import topology
from tests.support import jobs

pytestmark = pytest.mark.filterwarnings("ignore:.*does not say what its numbers are")

CATALOGUE = jobs.ROOT / "topology"
W = np.array([[2, 2, 0, 0], [0, 3, 1, 0], [0, 1, 2, 1], [2, 0, 0, 2]]) / 4
MATRIX = "0.5,0.5,0,0\n0,0.75,0.25,0\n0,0.25,0.5,0.25\n0.5,0,0,0.5\n"
EDGES = "1,0,0.5\n2,1,0.25\n1,2,0.25\n3,2,0.25\n0,3,0.5\n"


def labelled(corner, labels):
    rows = [f"{label},{row}" for label, row in zip(labels, MATRIX.splitlines(), strict=True)]
    return "\n".join([corner + ",".join(labels), *rows])


def renamed(names):
    rows = (line.split(",") for line in EDGES.splitlines())
    return "".join(f"{names[int(u)]},{names[int(v)]},{w}\n" for u, v, w in rows)


SAVED_AS = [
    lambda text: text,
    lambda text: text.replace(",", ";").replace(".", ","),
    lambda text: text.replace(",", "\t"),
    lambda text: text.replace(",", "\t").replace(".", ","),
    lambda text: text.replace(",", ", "),
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: "\ufeff\ufeff" + text,
    lambda text: text.replace("\n", "\r"),
    lambda text: text.encode("utf-16"),
    lambda text: text.encode("utf-16-be"),
    lambda text: ("Réseau du labo\n\n" + text).encode("cp1252"),
    lambda text: "Our network,,,\nMade on 2 May,,,\n,,,\n" + text.replace("\n", ",\n\n"),
    lambda text: "sep=;\n# a comment\n" + text.replace(",", ";"),
    lambda text: text.replace("0.25", "1/4").replace("0.5", "50%").replace("0.75", '"0,75"'),
]
CONTENTS = [
    MATRIX,
    "a,b,c,d\n" + MATRIX,
    "0,1,2,3\n" + MATRIX,
    labelled(",", "0123"),
    labelled("rank,", "1234"),
    labelled(",", "wzyx"),
    labelled("", "abcd"),
    EDGES,
    "Source,Target,Weight\n" + EDGES,
    "von,nach,Gewicht\n" + renamed("1234"),
    renamed(["node1", "node2", "node10", "node11"]),
    "Lab, May 2024, draft\nsource,target,w_ij\n" + renamed("abcd"),
    "from,to,prob\n" + "".join(f"r{i},{row}\n" for i, row in enumerate(EDGES.splitlines())),
    "# recv send weight\n0,1,0.5\n1,2,0.25\n2,1,0.25\n2,3,0.25\n3,0,0.5\n",
    "to,from,weight\n0,1,0.5\n1,2,0.25\n2,1,0.25\n2,3,0.25\n3,0,0.5\n",
]


def loaded(tmp_path, content, name="graph.csv", **options):
    (file := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return topology.load(file, **options).matrix()


@pytest.mark.parametrize("content", CONTENTS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, content):
    for saved_as in SAVED_AS:
        assert (loaded(tmp_path, saved_as(content)) == W).all(), saved_as(content)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_names_keep_their_order_in_every_encoding(tmp_path, encoding):
    text = "from,to,weight\n" + renamed(["Malmö", "Århus", "Évora", "Žatec"])
    assert (loaded(tmp_path, text.replace(",", "\xa0").encode(encoding)) == W).all()


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (("A→B", "Győr"), "utf-8"),
        (("é", "ü"), "utf-8"),
        (("ü", "Tromsø"), "cp1252"),
        (("€", "µs"), "cp1252"),
        (("大阪", "東京"), "utf-16-le"),
    ],
)
def test_the_names_of_a_table_too_short_for_statistics_are_read_exactly(tmp_path, names, encoding):
    first, second = names
    text = f"from,to\n{first},{second}\n{second},{first}\n"
    (file := tmp_path / "graph.csv").write_text(text, encoding)
    assert topology.load(file).labels == names


def test_other_programs_files(tmp_path):
    graph = nx.DiGraph(W.T)
    writers = {
        "a.txt": lambda file: np.savetxt(file, W),
        "b.txt": lambda file: nx.write_edgelist(graph, file),
        "c.txt": lambda file: nx.write_weighted_edgelist(graph, file),
        "d.txt": lambda file: np.savetxt(file, list(graph.edges(data="weight"))),
        "e.xml": lambda file: nx.write_graphml(graph, file),
        "f.json": lambda file: file.write_text(json.dumps(nx.node_link_data(graph))),
        "g.json": lambda file: file.write_text(json.dumps(W.tolist())),
        "h.npy": lambda file: np.save(file, W.astype("float32")),
    }
    for name, write in writers.items():
        write(tmp_path / name)
        assert (topology.load(tmp_path / name).matrix() == W).all(), name


def test_links_alone_get_weights_and_rounded_rows_are_mended(tmp_path):
    star = topology.build("star", 4).matrix()
    for content in ("# undirected\n0 1\n0 2\n0 3", "0 1 1 1\n1 0 0 0\n1 0 0 0\n1 0 0 0"):
        assert (loaded(tmp_path, content) == star).all()
    assert (loaded(tmp_path, "a b\nb c\nc a") == topology.build("directed_ring", 3).matrix()).all()
    gephi = "Source,Target,Type\n" + "".join(f"0,{leaf},Undirected\n" for leaf in "123")
    for content in (gephi, "An undirected graph\n\n0\t\t1\n0\t\t2\n0\t\t3\n"):
        assert (loaded(tmp_path, content) == star).all()
    assert loaded(tmp_path, "a b 0,5\nb c 0,5\nc a 0,5").trace() == 1.5
    hollow = "".join(" ".join("0" if i == j else ".334" for j in range(4)) + "\n" for i in range(4))
    np.testing.assert_allclose(loaded(tmp_path, hollow), (1 - np.eye(4)) / 3)
    assert loaded(tmp_path, "0.505 0.5\n0.495 0.5").tolist() == [[0.505, 0.5], [0.495, 0.5]]
    rounded = loaded(tmp_path, "0.33 0.33 0.33\n" * 3)
    np.testing.assert_allclose([rounded.sum(0), rounded.sum(1)], 1, atol=1e-15)
    assert loaded(tmp_path, "2 0\n0.5 3", weights="given").tolist() == [[2, 0], [0.5, 3]]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", "no edges"),
        (MATRIX.replace("0.75", "-0.75"), "line 2, column 2: the weight -0.75 is negative"),
        (MATRIX.replace("0.75", "NaN"), "line 2, column 2.*NaN"),
        (MATRIX.replace("0.75", "0.7x"), "line 2, column 2: '0.7x' is not a number"),
        ("#DIV/0!" + MATRIX[3:], "line 1, column 1: '#DIV/0!'"),
        (MATRIX.replace("0.75", ""), "line 2, column 2 is empty"),
        (MATRIX.replace("0.75,", ""), "line 2 has 3 entries, but the matrix has 4 rows"),
        (MATRIX.replace("0.75", "0.5"), "line 2: the weights that it takes sum to 0.75"),
        (EDGES + "1,2\n", "line 6 has 2 cells"),
        (EDGES + "1,2,0.1\n", "line 6 repeats the edge of line 3"),
        (EDGES + "1,x,0.1\n", "line 6: 'x' is not a node"),
        ("0 1\n1 2\n2 3\n", "# undirected"),
        ("0 2 1\n2 0 1\n1 1 0\n", "matrix or an edge list"),
        ("4 4\n0 1\n1 2\n2 3\n3 0\n", "line 1 are in no other edge"),
        ("Ring 3\na b\nb c\nc a\n", "line 1 are in no other edge"),
        ("# undirected\n" + EDGES + "0,1,0.1\n", "differ in weight"),
        ("0 1\n" * 500_001, "500,000 lines"),
        ("0 1\n1 0\n", "lines 1 to 2 can be a matrix or an edge list"),
        (b"PK\x03\x04\x00\x00", "not text"),
        ('{"nodes": [\n{"id": 0},]}', "line 2 is not JSON"),
        ('{"format": 2, "rounds": []}', "upgrade"),
        ("<graphml><graph", "not GraphML"),
    ],
    ids=lambda each: repr(each)[:30],
)
def test_faults_are_named(tmp_path, content, text):
    with pytest.raises(ValueError, match=f"graph.csv: .*{text}"):
        loaded(tmp_path, content)


def test_sizes(tmp_path):
    with pytest.raises(ValueError, match="has 4 nodes, but 5"):
        loaded(tmp_path, MATRIX, n=5)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(ValueError, match="at most 32 MB"):
        topology.load(tmp_path / "huge.csv")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "npy", "edges", "graphml", "json"])
def test_what_is_saved_loads_bit_for_bit(tmp_path, suffix):
    for name in ("exponential", "geometric", "star", "base2"):
        for n in (1, 2, 3, 11):
            schedule, file = topology.build(name, n), tmp_path / "new" / f"saved.{suffix}"
            if len(schedule) > 1 and suffix not in ("npy", "json"):
                with pytest.raises(ValueError, match="rounds"):
                    topology.save(schedule, file)
                continue
            topology.save(schedule, file)
            assert [list(each.edges()) for each in topology.load(file)] == [
                list(each.edges()) for each in schedule
            ]


def test_a_path_works_wherever_a_name_does():
    def main():
        for file in sorted((CATALOGUE / "samples").iterdir()):
            bf.set_topology(file if bf.rank() % 2 else str(file))
            expected = topology.build(file.stem.partition("_")[0], 6)
            np.testing.assert_allclose(bf.load_schedule().matrix(1), expected.matrix(1), atol=1e-15)
        with pytest.raises(FileNotFoundError, match="absent"):
            bf.set_topology("absent.csv")

    bf.simulate(main, 6)


def test_the_catalogues_text_is_up_to_date():
    readme = runpy.run_path(str(CATALOGUE / "regenerate.py"))["readme"]()
    assert (CATALOGUE / "README.md").read_text() == readme
