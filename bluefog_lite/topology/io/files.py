"""`load` and `save`, which read and write topology files."""

import io
import json
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from bluefog_lite.topology.io import matrix_formats, source
from bluefog_lite.topology.io.file_graph import LINKS_HINT, FileGraph, from_networkx, mixing_round
from bluefog_lite.topology.io.graph_formats import GRAPH_FORMATS, parse_graphs
from bluefog_lite.topology.io.source import MAX_BYTES, MAX_LINES, PathLike
from bluefog_lite.topology.io.table_graphs import read_table
from bluefog_lite.topology.schedule import Round, Schedule, WrongSizeError, as_schedule

_JSON_VERSION = 1  # Of the JSON format for several rounds.
_EDGE_LIST_SUFFIXES = (".edges", ".edgelist")
_MATRIX_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " "}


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
        >>> import pathlib
        >>> _ = pathlib.Path("lab.edges").write_text("hub node1\\nhub node2\\nhub node10")
        >>> schedule = bf.topology.load("lab.edges", directed=False)
        >>> schedule.labels
        ('hub', 'node1', 'node2', 'node10')
        >>> schedule[0].weights(1)
        (0.75, {0: 0.25})
    """
    with source.reading(path) as (file, data):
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
        >>> bf.topology.save(bf.topology.build("directed_ring", 3), "ring.csv")
        >>> bf.topology.load("ring.csv").matrix().tolist()
        [[0.5, 0.0, 0.5], [0.5, 0.5, 0.0], [0.0, 0.5, 0.5]]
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
        several = {"format": _JSON_VERSION, "rounds": rounds}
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
        return matrix_formats.read_npy(data), False
    text = source.decode(data)
    kind = source.format_of(text, suffix)
    if kind in GRAPH_FORMATS:
        graphs = parse_graphs(text, kind, _JSON_VERSION)
        return [from_networkx(each, rule) for each in graphs], False
    if kind == "json list":
        return matrix_formats.read_json(text), False
    if kind == "matrix market":
        graph = matrix_formats.read_matrix_market(text, rule)
    else:
        graph = read_table(text, "edges" if suffix in _EDGE_LIST_SUFFIXES else None, rule, directed)
    return [graph], "weight" not in text.lstrip()[: source.HEAD_LENGTH].lower()
