"""Topology files. An edge u, v means that u sends to v; a matrix's row i is what rank i takes."""

import io
import json
import os
import re
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from bluefog_lite.topology.schedule import Graph, Round, Schedule, WrongSizeError
from bluefog_lite.topology.tables import MOST_LINES, WEIGHT_NAMES, read_rows
from bluefog_lite.topology.text_files import (
    Found,
    are_weights,
    checked_weight,
    from_rows,
    number_nodes,
)
from bluefog_lite.topology.weight_rules import as_schedule, one_way_link, weighted_round

FORMAT_VERSION = 1
MOST_BYTES = 32_000_000
_ROUNDED_BY = 0.03  # what weights with two decimals may leave of a row's sum
_EDGE_LISTS = (".edges", ".edgelist")
_MATRICES = {".csv": ",", ".tsv": "\t", ".txt": " "}

PathLike = str | os.PathLike[str]


def load(path: PathLike, n: int | None = None, *, weights: str | None = None) -> Schedule:
    """Reads an edge list, a matrix (text or .npy), GraphML or node-link JSON.

    Args:
        path: The file, of at most 32 MB.
        n: The number of nodes that it must have.
        weights: A rule of `weighted` to use in place of the file's weights, or "given" to take
            them unchecked. Without weights in the file it is "metropolis", or for one-way links
            "uniform".
    """
    file = Path(path).expanduser()
    try:
        status = file.stat()
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no topology file {file}") from None
    if not file.is_file() or status.st_size > MOST_BYTES:
        raise ValueError(f"{file}: a topology must be a file of at most {MOST_BYTES // 10**6} MB")
    try:
        schedule = _parse(file.read_bytes(), file.suffix.lower(), file.name, weights)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    if n not in (None, schedule.size):
        raise WrongSizeError(f"{file} has {schedule.size} nodes, but {n} are needed")
    return schedule


def save(topology: Any, path: PathLike) -> None:
    """As .json or .npy; or if it has one round, also as .csv, .tsv, .txt, .edges or .graphml."""
    schedule, file = as_schedule(topology), Path(path).expanduser()
    suffix, stream = file.suffix.lower(), io.BytesIO()
    if suffix not in (".json", ".npy", ".graphml", *_EDGE_LISTS, *_MATRICES):
        raise ValueError(f"{file} must end in .json, .npy, .csv, .tsv, .txt, .edges or .graphml")
    if len(schedule) > 1 and suffix not in (".json", ".npy"):
        raise ValueError(f"only .json and .npy can hold a schedule of {len(schedule)} rounds")
    if suffix in (".npy", *_MATRICES) and 2 * len(schedule) * schedule.size**2 > MOST_BYTES:
        raise ValueError(f"the matrix of {schedule.size} nodes is too large: use .json or .edges")
    if suffix == ".json":
        rounds = list(map(_node_link, schedule))
        whole = rounds[0] if len(rounds) == 1 else {"format": FORMAT_VERSION, "rounds": rounds}
        stream.write(json.dumps(whole).replace("}, ", "},\n").encode() + b"\n")
    elif suffix == ".npy":
        matrices = [each.matrix() for each in schedule]
        np.save(stream, matrices[0] if len(matrices) == 1 else np.stack(matrices))
    elif suffix == ".graphml":
        nx.write_graphml(schedule.graph(0), stream)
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


@lru_cache(maxsize=2)  # simulated ranks all read the same one
def _parse(data: bytes, suffix: str, name: str, rule: str | None) -> Schedule:
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        found = _from_arrays(_read_npy(data))
    elif (text := _text_of(data)).lstrip().startswith("<"):
        found = [_from_graph(_read_graphml(text))]
    elif suffix == ".json" or text.lstrip().startswith(("{", "[")):
        found = _from_json(text)
    else:
        found = [_from_table(text, suffix)]
    return Schedule([_weighted(each, rule, len(found) > 1) for each in found], name)


def _text_of(data: bytes) -> str:
    from bs4 import UnicodeDammit

    # A fixed list, because statistical detectors misread short tables that are valid UTF-8.
    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    if "\0" in text:
        raise ValueError("it is not text. Save a spreadsheet as CSV, and unpack an archive")
    return text


def _from_table(text: str, suffix: str) -> Found:
    rows, notes = read_rows(text)
    kinds = [kind for kind in ("matrix", "edges") if kind in notes]
    found = from_rows(rows, next(iter(kinds), "edges" if suffix in _EDGE_LISTS else None))
    words = set(re.findall(r"(?<![a-z])(?:un)?directed", text.lower()))
    if len(words) > 1:
        raise ValueError("it says both 'directed' and 'undirected'")
    if "undirected" in words:
        both = {(u, v): weight for u, v, weight in found.edges}
        for u, v, weight in found.edges:
            if both.setdefault((v, u), weight) != weight:
                raise ValueError(f"it is undirected, but {u}→{v} and {v}→{u} differ in weight")
        found.edges = [(*link, weight) for link, weight in both.items()]
    elif not (found.is_matrix or words):
        graph = Round(found.size, found.edges).graph()
        if nx.is_weakly_connected(graph) and not nx.is_strongly_connected(graph):
            raise ValueError(
                "an edge goes from its first node to its second, and so some nodes never reach "
                "others. If the edges go both ways, add a first line '# undirected'; "
                "if not, '# directed'"
            )
    return found


def _read_npy(data: bytes) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # its header is Python, and parsing that can raise anything
        raise ValueError(f"it is damaged ({error})") from None


def _from_arrays(array: Any) -> list[Found]:
    """One matrix, or one for each round."""
    if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2] or not array.size:
        raise ValueError(f"a matrix must be square, but this has the shape {array.shape}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"a matrix must hold real numbers, not {array.dtype}")
    found = []
    for matrix in array.astype(float).reshape(-1, *array.shape[-2:]):
        for row, column in np.argwhere(~((matrix >= 0) & np.isfinite(matrix)))[:1]:
            checked_weight(f"row {row}, column {column}", matrix[row, column])
        edges = list(Round.from_matrix(matrix).edges())
        found.append(Found(len(matrix), edges, are_weights(edges), is_matrix=True))
    return found


def _read_graphml(text: str) -> Graph:
    try:
        with warnings.catch_warnings(action="ignore"):
            graph: Graph = nx.parse_graphml(text.lstrip())
    except Exception as error:  # networkx checks little, and fails in whatever way follows
        raise ValueError(f"it is not GraphML ({error})") from None
    return graph


def _from_json(text: str) -> list[Found]:
    try:
        data = json.loads(text, parse_int=lambda digits: (float if digits[18:] else int)(digits))
        if isinstance(data, list):
            return _from_arrays(_array_of(data))
        if data.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError(f"it has the format {data['format']}: upgrade bluefog_lite to load it")
        return [_from_graph(_graph_of(each)) for each in data.get("rounds", [data])]
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not node-link JSON ({type(error).__name__}: {error})") from None


def _array_of(rows: list[Any]) -> Any:
    try:
        return np.array(rows)
    except ValueError:
        raise ValueError("its rows differ in length, or in how deeply they are nested") from None


def _graph_of(data: dict[str, Any]) -> Graph:
    """networkx's own reader has changed its argument for "links" and "edges" between releases."""
    graph: Graph = nx.MultiDiGraph() if data.get("directed") else nx.MultiGraph()
    graph.add_nodes_from(str(node["id"]) for node in data["nodes"])
    for edge in data["links"] if "links" in data else data["edges"]:
        ends = str(edge["source"]), str(edge["target"])
        if not all(map(graph.has_node, ends)):
            raise ValueError(f"the edge {ends[0]}→{ends[1]} has an end that is no node")
        graph.add_edge(*ends, **{k: v for k, v in edge.items() if k.lower() in WEIGHT_NAMES})
    return graph


def _node_link(round: Round) -> dict[str, Any]:
    edges = [{"source": u, "target": v, "weight": weight} for u, v, weight in round.edges()]
    nodes = [{"id": rank} for rank in range(round.size)]
    return {"directed": True, "multigraph": False, "graph": {}, "nodes": nodes, "edges": edges}


def _from_graph(graph: Graph) -> Found:
    if not graph:
        raise ValueError("it has no nodes")
    rank, defaults = number_nodes(graph, are_declared=True), graph.graph.get("edge_default", {})

    def weight_in(data: dict[str, Any]) -> Any:
        named = {str(key).lower(): value for key, value in (defaults | data).items()}
        return next((named[name] for name in WEIGHT_NAMES if name in named), None)

    given = [(u, v, weight_in(data)) for u, v, data in graph.to_directed(as_view=True).edges.data()]
    is_weighted = any(weight is not None for _, _, weight in given)
    edges = [
        (rank[u], rank[v], checked_weight(f"the weight of {u}→{v}", w) if is_weighted else 1.0)
        for u, v, w in given
    ]
    return Found(len(rank), edges, are_weights(edges))


def _weighted(found: Found, rule: str | None, is_one_of_many: bool) -> Round:
    given = Round(found.size, found.edges)
    senders, receivers, weights = given.arrays()
    lack = 1 - np.bincount(receivers, weights, found.size)
    has_diagonal = bool(weights[senders == receivers].any())
    if rule == "given" or (rule is None and is_one_of_many and not lack.any()):
        return given
    if rule is not None or not found.has_weights:
        links = {(u, v) for u, v, weight in found.edges if u != v and weight}
        default = "uniform" if one_way_link(links) else "metropolis"
        return weighted_round(found.size, links, rule or default)
    is_exact = abs(1 - np.bincount(senders, weights, found.size)).max() < 1e-9 and has_diagonal
    if (
        abs(lack).max() < 1e-12
        or is_exact
        or (given.keeps_mean() and abs(lack).max() > _ROUNDED_BY)
    ):
        return given
    own = np.bincount(receivers, weights * (senders == receivers), found.size)
    is_rounded, can_take_it = abs(lack).max() <= _ROUNDED_BY, (own + lack).min() > -1e-12
    if can_take_it and (is_rounded or not has_diagonal):  # the rest is the rank's own weight
        rests = [(rank, rank, rest) for rank, rest in enumerate(lack.tolist()) if abs(rest) > 1e-12]
        return Round(found.size, [*found.edges, *rests])
    if is_rounded:
        return Round(found.size, ((u, v, weight / (1 - lack[v])) for u, v, weight in found.edges))
    rank = int(abs(lack).argmax())
    raise ValueError(
        f"{found.places.get(rank, f'rank {rank}')}: the weights that it takes sum to "
        f"{1 - lack[rank]:g}, not 1. To have weights worked out, load it with "
        "weights='metropolis' or 'uniform'"
    )
