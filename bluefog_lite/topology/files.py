"""Topology files. An edge u, v means that u sends to v; a matrix's row i is what rank i takes.

`load` recognizes the format and calls its reader, which returns a `FileGraph` for each round.
"""

import io
import json
import os
import re
import threading
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from bluefog_lite.topology.dot_files import read_dot
from bluefog_lite.topology.file_graph import USE_THE_LINKS, FileGraph, mixing_round
from bluefog_lite.topology.graph_files import FORMAT_VERSION, read_gml, read_graphml, read_json
from bluefog_lite.topology.matrix_files import read_matrix_market, read_npy
from bluefog_lite.topology.schedule import Round, Schedule, WrongSizeError
from bluefog_lite.topology.tables import MOST_LINES
from bluefog_lite.topology.text_files import read_table
from bluefog_lite.topology.weight_rules import as_schedule

MOST_BYTES = 32_000_000
_LONGEST_MESSAGE = 600
_EDGE_LISTS = (".edges", ".edgelist")
_MATRICES = {".csv": ",", ".tsv": "\t", ".txt": " "}
# How the formats begin. Only the first characters of a file are searched for these.
_HEAD = 65_536
_COMMENTS = r"(?:\s|(?:#|//)[^\r\n]*|/\*.*?\*/)*+"
_MATRIX_MARKET = re.compile(r"%\s?MatrixMarket\s", re.IGNORECASE)
_GML = re.compile(rf'{_COMMENTS}(?:\w++\s++(?:"[^"]*+"|[\d.]++){_COMMENTS})*+graph\s*+\[')
_DOT = re.compile(
    rf'{_COMMENTS}(?:strict\s+)?(?:di)?graph\b{_COMMENTS}(?:"[^"]*+"|[\w.]++)?{_COMMENTS}\{{',
    re.IGNORECASE | re.DOTALL,
)
_PARSING = threading.RLock()  # simulated ranks load at once, and pydot is not thread-safe

PathLike = str | os.PathLike[str]


def load(
    path: PathLike,
    n: int | None = None,
    *,
    weights: str | None = None,
    directed: bool | None = None,
) -> Schedule:
    """Read a topology from a file.

    The file may be an edge list, a matrix (text, .npy or Matrix Market), GraphML, GML, DOT or
    node-link JSON. An edge ``u v`` means that u sends to v, and row i of a matrix holds the
    weights that rank i gives. Nodes become ranks in the natural order of their IDs, such as 3, 10,
    42, or node2, node10.

    A file without weights gets "metropolis" weights, or "uniform" weights if a link goes only one
    way. Numbers that the file calls a delay, a distance or a capacity are not used as weights.

    Args:
        path: The path of the file, which may be at most 32 MB long.
        n: The number of nodes that the file must have. By default, any number is accepted.
        weights: A rule of `weighted` to use in place of the file's numbers, or "given" to use
            those numbers without checking their sums.
        directed: If False, every link goes both ways. If True, each line of an edge list is read
            as one direction. By default, the file decides.

    Returns:
        A `Schedule`. Its ``labels`` are the names of the nodes in the file, or None if those
        names are just the ranks.

    Raises:
        FileNotFoundError: The file does not exist.
        ValueError: The file is malformed or too large, has invalid weights, or does not have
            ``n`` nodes.

    Example:
        >>> with open("lab.edges", "w") as file:
        ...     print("hub node1", "hub node2", "hub node10", sep="\\n", file=file)
        >>> schedule = bf.topology.load("lab.edges", directed=False)
        >>> schedule.labels
        ('hub', 'node1', 'node2', 'node10')
        >>> schedule[0].weights(1)
        (0.75, {0: 0.25})
    """
    file = Path(path).expanduser()
    try:
        status = file.stat()
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no topology file {file}") from None
    if not file.is_file() or status.st_size > MOST_BYTES:
        raise ValueError(f"{file}: a topology must be a file of at most {MOST_BYTES // 10**6} MB")
    try:
        with _PARSING:
            schedule, is_in_doubt = _parse(file.read_bytes(), file.name, weights, directed)
    except ValueError as error:
        raise ValueError(f"{file}: {_shortened(str(error))}") from None
    if n not in (None, schedule.size):
        raise WrongSizeError(f"{file} has {schedule.size} nodes, but {n} are needed")
    if is_in_doubt:
        warnings.warn(
            f"{file} does not say what its numbers are. They are taken as mixing weights, and each "
            f"rank keeps the rest of 1. To confirm that, add a line '# weights'. {USE_THE_LINKS}.",
            stacklevel=2,
        )
    return schedule


def save(topology: Any, path: PathLike) -> None:
    """Write a topology to a file that `load` can read.

    The suffix of the path selects the format. Any schedule can be saved as .json or .npy. A
    schedule of one round can also be saved as a matrix (.csv, .tsv or .txt), as an edge list
    (.edges) or as .graphml. Only .json and .graphml keep the labels of the nodes.

    Args:
        topology: A `Schedule`, a networkx graph or a matrix W. For a name, call `build` first.
        path: The path to write to. Missing folders are created, and an existing file is replaced.

    Raises:
        ValueError: The suffix is unknown, the format cannot hold several rounds, or the file
            would be too large for `load`.

    Example:
        >>> from pathlib import Path
        >>> bf.topology.save(bf.topology.build("directed_ring", 3), "ring.csv")
        >>> print(Path("ring.csv").read_text(), end="")
        0.5,0.0,0.5
        0.5,0.5,0.0
        0.0,0.5,0.5
    """
    schedule, file = as_schedule(topology), Path(path).expanduser()
    suffix, stream = file.suffix.lower(), io.BytesIO()
    if suffix not in (".json", ".npy", ".graphml", *_EDGE_LISTS, *_MATRICES):
        raise ValueError(f"{file} must end in .json, .npy, .csv, .tsv, .txt, .edges or .graphml")
    if len(schedule) > 1 and suffix not in (".json", ".npy"):
        raise ValueError(f"only .json and .npy can hold a schedule of {len(schedule)} rounds")
    if suffix in (".npy", *_MATRICES) and 2 * len(schedule) * schedule.size**2 > MOST_BYTES:
        raise ValueError(f"the matrix of {schedule.size} nodes is too large: use .json or .edges")
    if suffix == ".json":
        rounds = [_node_link(each, schedule.labels) for each in schedule]
        whole = rounds[0] if len(rounds) == 1 else {"format": FORMAT_VERSION, "rounds": rounds}
        stream.write(json.dumps(whole).replace("}, ", "},\n").encode() + b"\n")
    elif suffix == ".npy":
        matrices = [each.matrix() for each in schedule]
        np.save(stream, matrices[0] if len(matrices) == 1 else np.stack(matrices))
    elif suffix == ".graphml":
        graph = schedule.graph(0)
        nx.set_node_attributes(graph, dict(enumerate(schedule.labels or ())), "label")
        nx.write_graphml(graph, stream)
    elif suffix in _EDGE_LISTS:
        lines = [f"{u} {v} {weight!r}\n" for u, v, weight in sorted(schedule[0].edges())]
        if len(lines) > MOST_LINES - 2:
            raise ValueError(f"{file} would have too many lines for `load`: use .json")
        stream.write("".join(["# directed\n# sender receiver weight\n", *lines]).encode())
    else:
        rows = (_MATRICES[suffix].join(map(repr, row)) for row in schedule.matrix().tolist())
        stream.write("\n".join([*rows, ""]).encode())
    if stream.tell() > MOST_BYTES:
        raise ValueError(
            f"{file} would be larger than the {MOST_BYTES // 10**6} MB that `load` reads"
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(stream.getvalue())


def _node_link(round: Round, labels: tuple[str, ...] | None) -> dict[str, Any]:
    edges = [{"source": u, "target": v, "weight": weight} for u, v, weight in round.edges()]
    nodes = [{"id": r} | ({"label": labels[r]} if labels else {}) for r in range(round.size)]
    return {"directed": True, "multigraph": False, "graph": {}, "nodes": nodes, "edges": edges}


def _shortened(message: str) -> str:
    """Messages quote cells and names, which can be megabytes long."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]}…{message[-half:]}"


@lru_cache(maxsize=2)  # simulated ranks all read the same one
def _parse(
    data: bytes, name: str, rule: str | None, directed: bool | None
) -> tuple[Schedule, bool]:
    """Return the schedule, and whether its weights might as well be delays or distances."""
    graphs, has_unnamed_numbers = _read(data, Path(name).suffix.lower(), rule, directed)
    if directed is False:
        graphs = [each.both_ways(rule) for each in graphs]
    rounds = [mixing_round(each, rule, len(graphs) > 1) for each in graphs]
    labels = graphs[0].labels if graphs else ()
    has_names = any(label != str(rank) for rank, label in enumerate(labels))
    schedule = Schedule(rounds, name, labels if has_names else None)
    return schedule, rule is None and has_unnamed_numbers and graphs[0].leaves_out_own_weights()


def _read(
    data: bytes, suffix: str, rule: str | None, directed: bool | None
) -> tuple[list[FileGraph], bool]:
    """Return the graph of each round, and whether the file leaves open what its numbers are."""
    if not data:
        raise ValueError("it is empty, so it has no edges and no matrix")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(data), False
    text = _text_of(data).rstrip("\x1a")  # DOS ends a file with Ctrl-Z
    head = text.lstrip()[:_HEAD]
    if head.startswith("<"):
        return [read_graphml(text, rule)], False
    if suffix == ".json" or head.startswith(("{", "[")):
        return read_json(text, rule), False
    # A table can have a title such as "graph [draft]", and any suffix.
    if (_GML.match(head) and re.search(r"node\s*\[", head)) or (suffix == ".gml" and "[" in head):
        return [read_gml(text, rule)], False
    if (_DOT.match(head) and re.search("-[->]", text)) or (
        suffix in (".dot", ".gv") and "{" in head
    ):
        return [read_dot(text, rule)], False
    if _MATRIX_MARKET.search(head[:1000]):
        graph = read_matrix_market(text, rule)
    else:
        graph = read_table(text, "edges" if suffix in _EDGE_LISTS else None, rule, directed)
    return [graph], "weight" not in head.lower()


def _text_of(data: bytes) -> str:
    from bs4 import UnicodeDammit

    # A fixed list, because statistical detectors misread short tables that are valid UTF-8.
    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    if "\0" in text:
        raise ValueError("it is not text. Save a spreadsheet as CSV, and extract an archive")
    return text
