"""Seeded damage to good input, and the parsers' promises when they are given it."""

import io
import json
import mmap
import random
import re
import warnings

import networkx as nx
import numpy as np

from bluefog_lite import topology
from bluefog_lite.cli.arguments import read_host_file

_TOKENS = """0 1 -1 -0 1e308 1e999 1e-400 nan inf NaN Infinity 1/0 50% 0,5 18446744073709551616
    null true "" [] {} [[]] [null] "x" " ' , ; | : = @ # % < > & &x; </ { } [ ] ( ) \\ \\ud800
    ² ٣ ½ İ − weight source target id rounds format nodes edges links directed undirected matrix
    slots= string boolean int double"""
_WORDS = [
    *_TOKENS.split(),
    *("", " ", "\t", "\n", "\r", "\0", "\x1a", "\x0c", "\xa0", "\ufeff", "\u2028", ",,,\n"),
    *("9" * 400, "9" * 5000, "[" * 2000),
]


def mutate(data, dice):
    for _ in range(dice.choice([1, 1, 2, 4])):
        start = dice.randint(0, len(data))
        stop = start + dice.choice([0, 1, 1, 2, 8, 40])
        new, way = dice.choice(_WORDS).encode(), dice.randrange(10)
        units = (
            rb"[^\n]*\n" if way < 2 else rb'"[^"\n]*"|\{[^{}]*\}|[\w.]+' if way < 4 else rb"[\w.]+"
        )
        if way < 6 and (found := list(re.finditer(units, data))):
            start, stop = dice.choice(found).span()
            new = dice.choice([new, new, b"", dice.choice(found)[0]])
        elif way == 6:
            new = dice.randbytes(dice.randint(1, 3))
        elif way == 7:
            new, stop = b"", dice.choice([stop, len(data)])
        elif way == 8:
            new = data[start:stop] * dice.choice([2, 50])
        data = data[:start] + new + data[stop:]
    return data


def mutants(originals, seed, count):
    dice = random.Random(seed)
    return (mutate(dice.choice(originals), dice) for _ in range(count))


def topology_files():
    """Good files, by suffix."""
    matrix = np.array([[2, 2, 0], [0, 3, 1], [1, 1, 2]]) / 4
    graph = nx.from_numpy_array(matrix.T, create_using=nx.DiGraph)
    edges = [{"source": u, "target": v, "weight": w} for u, v, w in graph.edges(data="weight")]
    round = {"directed": True, "nodes": [{"id": node} for node in graph], "edges": edges}
    graphml = "\n".join(nx.generate_graphml(graph))
    default = 'attr.type="double"><default>1</default></key>'

    def npy(array):
        np.save(stream := io.BytesIO(), array)
        return stream.getvalue()

    texts = {
        ".csv": [
            "0.5,0.5,0\n0,0.75,0.25\n0.25,0.25,0.5\n",
            "Our network,,,\n,a,b,c\na,1/2,50%,0\nb,0,0.75,0.25\nc,0.25,0.25,0.5\n",
            "sep=;\nSource;Target;Weight\n1;2;0,5\n2;3;0,25\n3;1;0,5\n",
            "0\t1\t1\t0\n1\t0\t0\t1\n1\t0\t0\t1\n0\t1\t1\t0\n",
        ],
        ".edges": [
            "# undirected\nnode1 node2\nnode2 node10\n",
            "# directed\n# sender receiver weight\n0 1 0.5\n1 2 0.25\n2 0 0.5\n",
            "0 1 {'weight': 0.5}\n1 0 {'weight': np.float64(0.5)}\n",
        ],
        ".txt": ["3\n3 10\n10 42\n", "u,v,delay (ms)\na,b,5\nb,c,0\nc,a,12\n"],
        ".gml": ["\n".join(nx.generate_gml(graph))],
        ".dot": ['digraph { edge [weight=0.5]; a:n -> "b"; subgraph s { b -> a [dir=forward] } }'],
        ".mtx": [
            "%%MatrixMarket matrix coordinate pattern symmetric\n% a path\n3 3 2\n2 1\n3 2\n",
            "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 0.5\n2 1 5e-1\n",
            "%%MatrixMarket matrix array real symmetric\n2 2\n0.5\n0.5\n0.5\n",
        ],
        ".json": list(map(json.dumps, [round, {"format": 1, "rounds": [round]}, matrix.tolist()])),
        ".graphml": [graphml, graphml.replace('attr.type="double" />', default)],
    }
    files = {suffix: [text.encode() for text in each] for suffix, each in texts.items()}
    files[".csv"].append(texts[".csv"][0].encode("utf-16"))
    return files | {".npy": [npy(matrix), npy(np.stack([matrix, matrix.T]).astype("f4"))]}


HOST_FILES = [
    b"a slots=2\nb-1.example slots=3 max_slots=8\n",
    b"\xef\xbb\xbf# ours\r\nme@a:2\r\n10.0.0.2\r\n",
    "a slots=2\r\nb:3\r\n".encode("utf-16"),
]


def check_topology_file(path, data):
    """Returns whether it loads. If it does, then to weights that an average can use."""
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", ".*does not say what its numbers are")
            schedule = topology.load(path)
    except ValueError as error:
        assert str(error).startswith(f"{path}: "), data
        assert not _is_pythons_own(str(error)), (error, data)
        return False
    for each in schedule:
        matrix = each.matrix()
        assert matrix.min() > -1e-9, data
        assert any(np.allclose(matrix.sum(axis), 1, atol=1e-5) for axis in (0, 1)), data
    return True


def check_host_file(path, data):
    path.write_bytes(data)
    try:
        hosts = read_host_file(str(path))
    except ValueError as error:
        assert re.match(r".*, line \d+: cannot read|no host is listed", str(error)), (error, data)
        return False
    assert hosts and min(hosts.values()) >= 1, data
    for host in hosts:  # each becomes an argument of ssh
        assert re.fullmatch(r"\w[\w.@-]*", host, re.ASCII), data
    return True


def _is_pythons_own(message):
    """Words that tell a user nothing, unless they only explain words of ours."""
    theirs = "invalid literal|could not convert|Exceeds the limit|arg is an|inhomogeneous|unpack"
    return re.search(f"^[^(]*({theirs}|cannot reshape|zero-size|codec|Cannot parse|EOF:)", message)


def damage(frame, dice):
    """For binary formats: a field at one of its limits, a flipped bit, or another length."""
    at, way = dice.randrange(min(len(frame), 96)), dice.randrange(4)
    if way == 0:
        return frame[: at + 1] if at % 2 else frame + dice.randbytes(1 + at)
    new = dice.choice([b"\0", b"\xff", b"\x7f", b"\n"]) * dice.choice([1, 2, 8])
    new = bytes([frame[at] ^ 1 << dice.randrange(8)]) if way == 1 else new
    return (frame[:at] + new + frame[at + len(new) :])[: len(frame)]


def check_damaged_rings(seed, count):
    """The reader stays within the ring and comes to an end. Returns how many it has refused."""
    from bluefog_lite.transport import _ring

    dice, refused = random.Random(seed), 0
    for _ in range(count):
        ring = mmap.mmap(-1, _ring.SIZE)
        counters = memoryview(ring).cast("Q")
        counters[0] = counters[16] = counters[48] = dice.choice([0, 2**19 - 128, 2**40])
        frames = [dice.randbytes(dice.randrange(1, 200)) for _ in range(4)]
        assert all(_ring.push(ring, frame, b"") for frame in frames)
        assert _ring.pop(ring) == frames[0]
        next_length = 64 + counters[16] % 2**19 // 8
        at = dice.choice([0, 16, next_length, 64])
        counters[at] = int.from_bytes(damage(counters[at].to_bytes(8), dice)[:8])
        try:
            assert any(_ring.pop(ring) is None for _ in range(2**19 // 64 + 1))
        except OSError as error:
            assert "ring is corrupt" in str(error)
            refused += 1
    return refused
