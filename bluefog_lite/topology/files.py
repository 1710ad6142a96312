"""`load` and `save`, which read and write topology files.

In all formats, the edge u→v means that u sends to v, and row i of a matrix holds the weights that
rank i gives. Loading takes three steps:

1. `format_of` recognizes the format, mainly from the content of the file.
2. A reader in `file_formats` or `table_graphs` returns a `FileGraph` for each round.
3. `file_graph.mixing_round` turns the numbers of each graph into valid weights.
"""

import contextlib
import io
import json
import os
import re
import threading
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from bluefog_lite.topology import file_formats
from bluefog_lite.topology.file_graph import LINKS_HINT, FileGraph, mixing_round
from bluefog_lite.topology.schedule import Round, Schedule, WrongSizeError, as_schedule
from bluefog_lite.topology.table_cells import MAX_LINES
from bluefog_lite.topology.table_graphs import read_table

MAX_BYTES = 32_000_000
_MAX_MESSAGE_LENGTH = 800
_EDGE_LIST_SUFFIXES = (".edges", ".edgelist")
_MATRIX_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " "}
# These patterns recognize a format by how it begins. Only the head of a file is searched.
_HEAD_LENGTH = 65_536
_COMMENTS = r"(?:\s|(?:#|//)[^\r\n]*|/\*.*?\*/)*+"
_MATRIX_MARKET = re.compile(r"%\s?MatrixMarket\s", re.IGNORECASE)
_GML = re.compile(rf'{_COMMENTS}(?:\w++\s++(?:"[^"]*+"|[\d.]++){_COMMENTS})*+graph\s*+\[')
_DOT = re.compile(
    rf'{_COMMENTS}(?:strict\s+)?(?:di)?graph\b{_COMMENTS}(?:"[^"]*+"|[\w.]++)?{_COMMENTS}\{{',
    re.IGNORECASE | re.DOTALL,
)
_PARSE_LOCK = threading.RLock()  # Simulated ranks load concurrently, and pydot is not thread-safe.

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
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "lab.edges")
        ...     _ = file.write_text("hub node1\\nhub node2\\nhub node10")
        ...     schedule = bf.topology.load(file, directed=False)
        >>> schedule.labels
        ('hub', 'node1', 'node2', 'node10')
        >>> schedule[0].weights(1)
        (0.75, {0: 0.25})
    """
    with reading(path) as (file, data):
        schedule, is_ambiguous = _parse(data, file.name, weights, directed)
    if n not in (None, schedule.size):
        raise WrongSizeError(f"{file} has {schedule.size} nodes, but {n} are needed")
    if is_ambiguous:
        warnings.warn(
            f"{file} does not say what its numbers are. They are taken as mixing weights, and each "
            f"rank keeps the rest of 1. To confirm that, add a line '# weights'. {LINKS_HINT}.",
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
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "ring.csv")
        ...     bf.topology.save(bf.topology.build("directed_ring", 3), file)
        ...     print(file.read_text(), end="")
        0.5,0.0,0.5
        0.5,0.5,0.0
        0.0,0.5,0.5
    """
    schedule, file = as_schedule(topology), Path(path).expanduser()
    suffix, stream = file.suffix.lower(), io.BytesIO()
    if suffix not in (".json", ".npy", ".graphml", *_EDGE_LIST_SUFFIXES, *_MATRIX_DELIMITERS):
        raise ValueError(f"{file} must end in .json, .npy, .csv, .tsv, .txt, .edges or .graphml")
    if len(schedule) > 1 and suffix not in (".json", ".npy"):
        raise ValueError(f"only .json and .npy can hold a schedule of {len(schedule)} rounds")
    if suffix in (".npy", *_MATRIX_DELIMITERS) and 2 * len(schedule) * schedule.size**2 > MAX_BYTES:
        raise ValueError(f"the matrix of {schedule.size} nodes is too large: use .json or .edges")
    if suffix == ".json":
        rounds = [_as_node_link(each, schedule.labels) for each in schedule]
        several = {"format": file_formats.JSON_VERSION, "rounds": rounds}
        text = json.dumps(rounds[0] if len(rounds) == 1 else several)
        stream.write(text.replace("}, ", "},\n").encode() + b"\n")
    elif suffix == ".npy":
        matrices = [each.matrix() for each in schedule]
        np.save(stream, matrices[0] if len(matrices) == 1 else np.stack(matrices))
    elif suffix == ".graphml":
        graph = schedule.graph(0)
        nx.set_node_attributes(graph, dict(enumerate(schedule.labels or ())), "label")
        nx.write_graphml(graph, stream)
    elif suffix in _EDGE_LIST_SUFFIXES:
        lines = [f"{u} {v} {weight!r}\n" for u, v, weight in sorted(schedule[0].edges())]
        if len(lines) > MAX_LINES - 2:
            raise ValueError(f"{file} would have too many lines for `load`: use .json")
        stream.write("".join(["# directed\n# sender receiver weight\n", *lines]).encode())
    else:
        rows = (
            _MATRIX_DELIMITERS[suffix].join(map(repr, row)) for row in schedule.matrix().tolist()
        )
        stream.write("\n".join([*rows, ""]).encode())
    if stream.tell() > MAX_BYTES:
        raise ValueError(
            f"{file} would be larger than the {MAX_BYTES // 10**6} MB that `load` reads"
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(stream.getvalue())


def _as_node_link(round: Round, labels: tuple[str, ...] | None) -> dict[str, Any]:
    """Return a round in networkx's node-link form, ready to be written as JSON."""
    edges = [{"source": u, "target": v, "weight": weight} for u, v, weight in round.edges()]
    nodes = [{"id": r} | ({"label": labels[r]} if labels else {}) for r in range(round.size)]
    return {"directed": True, "multigraph": False, "graph": {}, "nodes": nodes, "edges": edges}


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[tuple[Path, bytes]]:
    """Yield a file's path and its bytes. A ValueError in the block gets the path in front."""
    file = Path(path).expanduser()
    try:
        status = file.stat()
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no topology file {file}") from None
    if not file.is_file() or status.st_size > MAX_BYTES:
        raise ValueError(f"{file}: a topology must be a file of at most {MAX_BYTES // 10**6} MB")
    try:
        if not status.st_size:
            raise ValueError("it is empty, so it has no edges and no matrix")
        with _PARSE_LOCK:
            yield file, file.read_bytes()
    except ValueError as error:
        raise ValueError(f"{file}: {_shortened(str(error))}") from None


def _shortened(message: str) -> str:
    """Cut the middle out of a long error message, which may quote megabytes of a file."""
    half = _MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:half]}…{message[-half:]}"


@lru_cache(maxsize=2)  # Simulated ranks all read the same file.
def _parse(
    data: bytes, name: str, rule: str | None, directed: bool | None
) -> tuple[Schedule, bool]:
    """Return the schedule in a file's bytes, and whether the meaning of its numbers is ambiguous.

    It is ambiguous if the numbers were taken as weights, but could also be delays or distances.
    """
    graphs, has_unnamed_numbers = _read_graphs(data, Path(name).suffix.lower(), rule, directed)
    if directed is False:
        graphs = [each.undirected(rule) for each in graphs]
    rounds = [mixing_round(each, rule, len(graphs) > 1) for each in graphs]
    labels = graphs[0].labels if graphs else ()
    has_names = any(label != str(rank) for rank, label in enumerate(labels))
    schedule = Schedule(rounds, name, labels if has_names else None)
    return schedule, rule is None and has_unnamed_numbers and graphs[0].omits_self_weights()


def _read_graphs(
    data: bytes, suffix: str, rule: str | None, directed: bool | None
) -> tuple[list[FileGraph], bool]:
    """Return the graph of each round, and True if the file does not say what its numbers are."""
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return file_formats.read_npy(data), False
    text = decode(data)
    match format_of(text, suffix):
        case "graphml":
            return [file_formats.from_networkx(file_formats.parse_graphml(text), rule)], False
        case "json":
            return file_formats.read_json(text, rule), False
        case "gml":
            return [file_formats.from_networkx(file_formats.parse_gml(text), rule)], False
        case "dot":
            return [file_formats.from_networkx(file_formats.parse_dot(text), rule)], False
        case "matrix market":
            graph = file_formats.read_matrix_market(text, rule)
        case _:
            kind = "edges" if suffix in _EDGE_LIST_SUFFIXES else None
            graph = read_table(text, kind, rule, directed)
    return [graph], "weight" not in text.lstrip()[:_HEAD_LENGTH].lower()


def format_of(text: str, suffix: str) -> str:
    """Return the name of a text's format, which its beginning says more surely than its suffix."""
    head = text.lstrip()[:_HEAD_LENGTH]
    if head.startswith("<"):
        return "graphml"
    if suffix == ".json" or head.startswith(("{", "[")):
        return "json"
    # A table may have any suffix, and a title such as "graph [draft]", so look for a second sign.
    if (_GML.match(head) and re.search(r"node\s*\[", head)) or (suffix == ".gml" and "[" in head):
        return "gml"
    looks_like_dot = _DOT.match(head) and re.search("-[->]", text)
    if looks_like_dot or (suffix in (".dot", ".gv") and "{" in head):
        return "dot"
    return "matrix market" if _MATRIX_MARKET.search(head[:1000]) else "table"


def decode(data: bytes) -> str:
    """Return the text of a file in UTF-8, UTF-16, UTF-32 or a Western single-byte encoding."""
    from bs4 import UnicodeDammit

    # The list is fixed, because statistical detectors misread short tables that are valid UTF-8.
    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    if "\0" in text:
        raise ValueError("it is not text. Save a spreadsheet as CSV, and extract an archive")
    return text.rstrip("\x1a")  # DOS ends a file with Ctrl-Z.
