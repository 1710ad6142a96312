"""The readers of topology files with a formal syntax, which `files.load` calls.

In order, they read GraphML, GML, JSON, NumPy's .npy, Matrix Market and DOT. A `parse_` function
returns a networkx graph with the file's attributes, and a `read_` function returns a `FileGraph`,
or one for each round. `rule` is the `weights` argument of `load`. Errors are ValueErrors that call
the file "it", because `load` puts the path in front of the message.

The parsing libraries can spend many seconds and gigabytes on a huge file before they find an error.
So each reader first checks what it can learn by counting characters.
"""

import contextlib
import io
import json
import re
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any
from xml.parsers import expat

import networkx as nx
import numpy as np

from bluefog_lite.topology.file_graph import (
    LINKS_HINT,
    FileGraph,
    check_node_count,
    checked_weight,
    edge_weight,
    replaces_weights,
    sorted_names,
)
from bluefog_lite.topology.schedule import Graph
from bluefog_lite.topology.table_cells import MAX_LINES, WEIGHT_NAMES, parse_number, split_lines

JSON_VERSION = 1  # Of the JSON format for several rounds.
_LABEL_NAMES = ("label", "name")
_MAX_GML_CHARACTERS = 4_000_000  # networkx reads about a million a second.
# A real graph within the size limit of `load` stays below these two limits.
_MAX_XML_TAGS = 3_000_000
_MAX_JSON_BRACKETS = 2_000_000
_GML_REPAIRS = re.compile(
    r'(?P<string>"[^"]*")|(?P<comment>#.*)'
    r"|(?<![\w.])(?:(?P<graph>graph\s*+\[)|(?P<key>key\b)"
    r"|(?P<mantissa>\d++)(?=[eE][+-]?\d)|(?P<special>NaN|Inf)\b)"
)
_MAX_ROUNDS = 100_000
_MTX_BANNER = re.compile(
    r"%+ ?matrixmarket\s+matrix\s+(coordinate|array)\s+(real|double|integer|pattern)"
    r"\s+(general|symmetric|skew-symmetric)"
)
_MTX_INDEX = r"\d{1,18}"
_MTX_REAL = r"-?(?:\d++\.?\d*+|\.\d+)(?:e[+-]?\d+)?"
_MAX_DOT_CHARACTERS = 2_000_000
_MAX_DOT_WORDS = 30_000  # pydot reads about a thousand a second.
_DOT_STRING = r'"(?:[^"\\]|\\.)*+"?'
_DOT_STRING_OR_COMMENT = re.compile(rf"({_DOT_STRING})|/\*.*?(?:\*/|\Z)|(?://|#)[^\n]*", re.DOTALL)
_DOT_NODE_ID = re.compile(rf"{_DOT_STRING}|<.*>|[^:]*", re.DOTALL)


def from_networkx(graph: Graph, rule: str | None) -> FileGraph:
    """Convert a parsed graph. Nodes become ranks in the natural order of their IDs.

    Only an edge attribute with one of the `WEIGHT_NAMES` counts as a weight.
    """
    if not graph:
        raise ValueError("it has no nodes")
    check_node_count(len(graph))
    nodes, defaults = sorted_names(graph), graph.graph.get("edge_default", {})
    rank = {node: rank for rank, node in enumerate(nodes)}
    given = [
        (u, v, _attribute(defaults | data, WEIGHT_NAMES))
        for u, v, data in graph.to_directed(as_view=True).edges.data()
    ]
    is_weighted = any(weight is not None for _, _, weight in given)
    edges = [
        (rank[u], rank[v], edge_weight(f"the weight of {u}→{v}", w, rule) if is_weighted else 1.0)
        for u, v, w in given
    ]
    return FileGraph.from_edges(len(nodes), edges, [label_of(graph, node) for node in nodes])


def _attribute(data: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Return the first of the attributes `names` that `data` has, ignoring case, or None."""
    named = {str(key).lower(): value for key, value in data.items()}
    return next((named[name] for name in names if name in named), None)


def label_of(graph: Graph, node: Any) -> str:
    """Return the label of a node on one line, or the node's ID if it has no label."""
    label = _attribute(graph.nodes[node], _LABEL_NAMES)
    return " ".join(str(label).split() if isinstance(label, str | int) else ()) or str(node)


def parse_graphml(text: str) -> Graph:
    """Read GraphML with networkx."""
    if "graphml" not in text:
        raise ValueError("it is XML or HTML, but not GraphML")
    if "<!ENTITY" in text:
        raise ValueError("it declares XML entities, which could expand to any size")
    if text.count("<") > _MAX_XML_TAGS:
        raise ValueError(f"it has more than {_MAX_XML_TAGS:,} XML tags")
    check_node_count(text.count("<node "))
    try:
        expat.ParserCreate().Parse(text := text.lstrip(), True)  # A quick check of the syntax.
        with warnings.catch_warnings(action="ignore"):
            graph: Graph = nx.parse_graphml(text)
    except Exception as error:  # networkx may raise any kind of error for a bad file.
        raise ValueError(f"it is not GraphML ({error})") from None
    return graph


def parse_gml(text: str) -> Graph:
    """Read GML with networkx, after repairing what networkx would reject or misread."""
    if len(text) > _MAX_GML_CHARACTERS:
        raise ValueError(
            f"a GML file may have at most {_MAX_GML_CHARACTERS // 10**6} MB. Use an edge list"
        )
    text = _GML_REPAIRS.sub(_repaired_gml, text.replace("\r\n", "\n").replace("\r", "\n"))
    unquoted = re.sub(r'"[^"]*"', "", text)
    if unquoted.count("[") != unquoted.count("]") or '"' in unquoted:
        raise ValueError("it is not GML: a bracket or a quotation mark has no partner")
    try:
        graph: Graph = nx.parse_gml(text.split("\n"), label="id")  # Labels need not be unique.
    except RecursionError:
        raise ValueError("it is not GML: its lists are nested too deeply") from None
    except Exception as error:  # networkx may raise any kind of error for a bad file.
        raise ValueError(f"it is not GML ({error})") from None
    graph.graph.clear()  # An attribute of the whole graph must not pass for edge defaults.
    # networkx saves a node's number as its label, and invents the ID. So prefer numeric labels.
    ids = {node: label_of(graph, node) for node in graph}
    if not all(map(str.isdecimal, ids.values())) or len(set(ids.values())) < len(ids):
        ids = {node: str(node) for node in graph}
    return nx.relabel_nodes(graph, ids)


def _repaired_gml(match: re.Match[str]) -> str:
    """Return the replacement for a match of `_GML_REPAIRS`. Line numbers do not change."""
    token = match[0]
    match match.lastgroup:
        case "string":  # networkx needs a string to be on one line.
            return token.replace("\n", " ") + "\n" * token.count("\n")
        case "graph":  # Files repeat links without declaring a multigraph.
            return f"{token} multigraph 1 "
        case "key":  # networkx would require the keys of repeated links to differ.
            return "Key"
        case "mantissa":  # networkx would read 1e-3 as 1, followed by an attribute e of -3.
            return f"{token}.0"
        case "special":  # networkx knows only NAN and INF.
            return token.upper()
    return ""  # A comment.


def read_json(text: str, rule: str | None) -> list[FileGraph]:
    """Read JSON, and return the graph of each round.

    The text holds a matrix, a list of matrices, a node-link graph, or an object with a list of such
    graphs under "rounds", as `save` writes it.
    """
    if text.lstrip().startswith("["):
        with reading_json(text):
            return _from_array(_json_array(text))
    return [from_networkx(each, rule) for each in parse_node_link(text, JSON_VERSION)]


def parse_node_link(text: str, newest_format: int) -> list[Graph]:
    """Return the one graph of node-link JSON, or the graph of each of its "rounds"."""
    with reading_json(text):
        if text.lstrip().startswith("{") and '"nodes"' not in text and '"format"' not in text:
            raise ValueError('it is not node-link JSON: it has no "nodes"')
        data = json.loads(text, parse_int=_json_integer)
        if data.get("format", newest_format) > newest_format:
            raise ValueError(f"it has the format {data['format']}: upgrade bluefog_lite to load it")
        _check_round_count(len(rounds := data.get("rounds", [data])))
        return list(map(_node_link_graph, rounds))


@contextlib.contextmanager
def reading_json(text: str) -> Iterator[None]:
    """Refuse a huge text, and turn what a malformed one raises in the block into a ValueError."""
    if text.count("[") + text.count("{") > _MAX_JSON_BRACKETS:
        raise ValueError(f"it has more than {_MAX_JSON_BRACKETS:,} JSON lists and objects")
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not node-link JSON ({type(error).__name__}: {error})") from None


def _json_integer(digits: str) -> float:
    """Parse a JSON integer. A very long one becomes a float, as Python or NumPy would reject it."""
    return float(digits) if len(digits) > 18 else int(digits)


def _json_array(text: str) -> Any:
    """Parse nested JSON lists into a NumPy array."""
    if '"' in text:  # NumPy would make every entry as long as the longest string.
        raise ValueError("a JSON list must be a matrix, and hold only real numbers")
    if text.count(",") > text.count("[") ** 2:
        raise ValueError("a matrix must be square, but this has too few rows")
    rows = json.loads(text, parse_int=_json_integer)
    try:
        return np.array(rows)
    except ValueError:
        raise ValueError("its rows differ in length, or in how deeply they are nested") from None


def _node_link_graph(data: dict[str, Any]) -> Graph:
    """Build a graph from node-link data. networkx's reader for it differs between releases."""
    graph: Graph = nx.MultiDiGraph() if data.get("directed") else nx.MultiGraph()
    check_node_count(len(data["nodes"]))
    for node in data["nodes"]:
        graph.add_node(
            str(node["id"]), label=_attribute(node, _LABEL_NAMES), ranks=node.get("ranks")
        )
    for edge in data["links"] if "links" in data else data["edges"]:
        ends = str(edge["source"]), str(edge["target"])
        if not all(map(graph.has_node, ends)):
            raise ValueError(f"the edge {ends[0]}→{ends[1]} has an end that is no node")
        graph.add_edges_from([(*ends, edge)])
    if isinstance(data.get("graph"), dict):
        graph.graph["routed"] = data["graph"].get("routed")  # `Network.save` writes it.
    return graph


def read_npy(data: bytes) -> list[FileGraph]:
    """Read a NumPy file that holds one matrix, or a stack with one matrix for each round."""
    try:
        with warnings.catch_warnings(action="ignore"):
            array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # The header is Python code, so parsing it can raise any error.
        raise ValueError(f"it is damaged ({error})") from None
    return _from_array(array)


def _from_array(array: Any) -> list[FileGraph]:
    """Return the graph of each round, from one matrix or a stack of matrices."""
    if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2] or not array.size:
        raise ValueError(f"a matrix must be square, but this has the shape {array.shape}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"a matrix must hold real numbers, not {array.dtype}")
    matrices = array.reshape(-1, *array.shape[-2:])
    _check_round_count(len(matrices))
    if not (is_valid := (matrices >= 0) & np.isfinite(matrices)).all():
        first = np.unravel_index(is_valid.argmin(), matrices.shape)
        # This raises the error that describes the first invalid entry.
        checked_weight(f"row {first[1]}, column {first[2]}", float(matrices[first]))
    return list(map(FileGraph.from_matrix, matrices))


def _check_round_count(count: int) -> None:
    if count > _MAX_ROUNDS:
        raise ValueError(f"it has more than {_MAX_ROUNDS:,} rounds")


def read_matrix_market(text: str, rule: str | None) -> FileGraph:
    """Read Matrix Market with SciPy."""
    from scipy.io import mmread
    from scipy.sparse import coo_array

    clean, is_pattern = _checked_matrix_market(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            matrix = coo_array(mmread(io.BytesIO(clean.encode())))
    except (ValueError, IndexError, OverflowError) as error:
        raise ValueError(f"it is not Matrix Market ({error})") from None
    edges: dict[tuple[int, int], float] = {}
    has_only_links = is_pattern or replaces_weights(rule)
    entries = zip(matrix.row.tolist(), matrix.col.tolist(), matrix.data.tolist(), strict=True)
    for row, column, value in entries:
        if has_only_links:
            edges[column, row] = float(bool(value or edges.get((column, row))))
        elif not 0 <= value < np.inf or edges.setdefault((column, row), value) != value:
            problem = "given twice" if 0 <= value < np.inf else f"{value}, which is no weight"
            raise ValueError(f"row {row + 1}, column {column + 1} is {problem}. {LINKS_HINT}")
    return FileGraph.from_edges(matrix.shape[0], [(*link, w) for link, w in edges.items() if w])


def _checked_matrix_market(text: str) -> tuple[str, bool]:
    """Check every line. Return a clean copy of the text, and True if it has links but no values.

    SciPy's reader trusts its input. It reads 0,5 as 0, allocates what the header promises, and can
    crash the process on a line with a cell too many.
    """
    lines = [(number, line.strip()) for number, line in enumerate(split_lines(text.lower()), 1)]
    banner = next(filter(None, (_MTX_BANNER.fullmatch(line) for _, line in lines[:20])), None)
    if banner is None or banner.group(1, 2) == ("array", "pattern"):
        raise ValueError(
            "its first line must be like '%%MatrixMarket matrix coordinate real general', "
            "for a real, integer or pattern matrix"
        )
    layout, field, symmetry = banner.groups()
    is_sparse, is_pattern = layout == "coordinate", field == "pattern"
    content = [(number, line) for number, line in lines if line and line[0] not in "%#"]
    (number, size_line), *rows = content or [(len(lines), "")]
    size, count = _read_size_line(number, size_line, is_sparse, symmetry)
    if count != len(rows):
        raise ValueError(f"line {number} promises {count:,} entries, but {len(rows):,} follow")
    cells = {"row": f"({_MTX_INDEX})", "column": f"({_MTX_INDEX})"} if is_sparse else {}
    cells |= {} if is_pattern else {"value": rf"\+?({_MTX_REAL})"}
    pattern = re.compile(r"\s+".join(cells.values()), re.ASCII)
    clean = [
        f"%%MatrixMarket matrix {layout} {'pattern' if is_pattern else 'real'} {symmetry}",
        " ".join(size_line.split()),
    ]
    for number, line in rows:
        if (entry := pattern.fullmatch(line)) is None:
            raise ValueError(f"line {number} must be '{' '.join(cells)}', but is {line[:80]!r}")
        if is_sparse and not (0 < int(entry[1]) <= size and 0 < int(entry[2]) <= size):
            raise ValueError(f"line {number}: rows and columns must count from 1 to {size}")
        clean.append(" ".join(entry.groups()))
    return "\n".join([*clean, ""]), is_pattern


def _read_size_line(number: int, line: str, is_sparse: bool, symmetry: str) -> tuple[int, int]:
    """Return the number of nodes and the number of entries that the size line promises."""
    names = ["rows", "columns", "entries"] if is_sparse else ["rows", "columns"]
    if not re.fullmatch(r"\s+".join([_MTX_INDEX] * len(names)), line, re.ASCII):
        raise ValueError(f"line {number} must be '{' '.join(names)}', but is {line[:80]!r}")
    size, columns, *entries = map(int, line.split())
    if size != columns or not size:
        raise ValueError(f"a matrix must be square, but this has the shape {(size, columns)}")
    check_node_count(size)
    below = size * (size - 1) // 2
    dense = {"general": size * size, "symmetric": below + size, "skew-symmetric": below}
    return size, entries[0] if is_sparse else dense[symmetry]


def parse_dot(text: str) -> Graph:
    """Read Graphviz's DOT with pydot.

    networkx's own conversion of pydot's result drops the edges inside subgraphs, and takes a port
    such as `a:north` for another node. So the statements are collected here.
    """
    parsed = _pydot_graph(text.replace("\r\n", "\n").replace("\r", "\n"))
    graph: Graph = nx.MultiDiGraph()
    _add_dot_statements(graph, parsed, {}, "forward" if parsed["type"] == "digraph" else None)
    if parsed["strict"]:
        graph = nx.DiGraph(graph)
    weights = [parse_number(weight) for _, _, weight in graph.edges(data="weight", default="1")]
    if all(weight is not None and weight.is_integer() for weight in weights):
        for _, _, data in graph.edges.data():
            data.pop("weight", None)  # Whole numbers are only Graphviz's hints for the layout.
    return graph


def _pydot_graph(text: str) -> Any:
    """Return pydot's dictionary for the one graph in `text`, unless parsing would take too long."""
    too_large = "it is too large or too deeply nested for the DOT parser. Use an edge list"
    if len(text) > _MAX_DOT_CHARACTERS:
        raise ValueError(too_large)
    code = _DOT_STRING_OR_COMMENT.sub(lambda match: " string " if match[1] else " ", text)
    depth, words = 0, 0
    for token in re.finditer(r"[\w.]+|[{}\[]", code):
        depth += (token[0] == "{") - (token[0] == "}")
        words += 2 ** max(depth - 1, 0)  # pydot parses each level of braces twice.
        if words > _MAX_DOT_WORDS:
            raise ValueError(too_large)
    if depth:
        raise ValueError("it is not DOT: a brace or a quotation mark has no partner")
    try:
        with warnings.catch_warnings(action="ignore"):
            from pydot.dot_parser import graphparser

            # pydot's own wrapper prints its errors, and ignores whatever follows the graph.
            graphs = graphparser.parse_string(text, parse_all=True)
    except Exception as error:  # pydot may raise any kind of error for a bad file.
        raise ValueError(f"it is not DOT ({error})") from None
    if len(graphs) > 1:
        raise ValueError(f"it has {len(graphs)} graphs, and a topology is one")
    parsed = graphs[0].obj_dict
    operator = "--" if parsed["type"] == "digraph" else "->"
    if operator in re.sub(r"\[[^\]]*\]?", "", code):  # pydot would accept the wrong operator.
        raise ValueError(f"it is not DOT: a {parsed['type']} cannot have edges with {operator}")
    return parsed


def _add_dot_statements(
    graph: Graph, block: Any, inherited: dict[str, str], direction: str | None
) -> set[str]:
    """Add the nodes and edges of a DOT graph or subgraph to `graph`, and return those nodes.

    `inherited` holds the default edge attributes of the enclosing blocks. `direction` is "forward"
    in a digraph, and None in an undirected graph.
    """

    def add_end(end: Any) -> set[str]:
        """Add a node or a whole subgraph, and return its nodes."""
        if not isinstance(end, str):
            return _add_dot_statements(graph, end, defaults, direction)
        graph.add_node(node := _dot_node_id(end))
        return {node}

    defaults, mentioned = dict(inherited), set[str]()
    kinds = (block[kind].values() for kind in ("nodes", "edges", "subgraphs"))
    statements = [each for kind in kinds for repeats in kind for each in repeats]
    for statement in sorted(statements, key=lambda each: each["sequence"]):
        attributes = {_unquoted(k): _unquoted(v or "") for k, v in statement["attributes"].items()}
        if statement["type"] == "edge":
            tails, heads = map(add_end, statement["points"])
            mentioned |= tails | heads
            _add_dot_edges(graph, tails, heads, defaults | attributes, direction)
        elif statement["type"] != "node":  # A subgraph.
            mentioned |= add_end(statement)
        elif statement["name"] == "edge":  # pydot treats `edge [...]` as a node.
            defaults |= attributes
        elif statement["name"] not in ("node", "graph"):
            mentioned |= add_end(statement["name"])
            label = re.sub(r"\\[nlr]", " ", attributes.get("label", ""))
            if label and not label.startswith(("<", "\\N")):
                graph.nodes[_dot_node_id(statement["name"])]["label"] = label
    return mentioned


def _add_dot_edges(
    graph: Graph, tails: set[str], heads: set[str], data: dict[str, str], direction: str | None
) -> None:
    """Add an edge from each tail to each head. In a digraph, `dir` can reverse or double it."""
    graph.graph["edges"] = graph.graph.get("edges", 0) + len(tails) * len(heads)
    if graph.graph["edges"] > MAX_LINES:
        raise ValueError(f"it has more than {MAX_LINES:,} edges")
    direction = direction and data.get("dir", direction)
    # Graphviz knows only "weight", so `load` takes no other attribute for one.
    kept = {k: v for k, v in data.items() if k == "weight" or k.lower() not in WEIGHT_NAMES}
    for tail, head in product(tails, heads):
        ways = {"forward": {(tail, head)}, "back": {(head, tail)}}
        ends = ways.get(direction or "", {(tail, head), (head, tail)})
        graph.add_edges_from((u, v, kept) for u, v in ends)


def _dot_node_id(name: str) -> str:
    """Return a node's ID without quotes, and without a port such as `:north`."""
    match = _DOT_NODE_ID.match(name)
    return _unquoted(match[0] if match else name)


def _unquoted(text: str) -> str:
    return text[1:-1].replace('\\"', '"') if text.startswith('"') else text
