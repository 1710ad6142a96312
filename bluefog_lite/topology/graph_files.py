"""Reads the formats that declare nodes and edges: GraphML, GML and node-link JSON.

Their parsers take seconds and gigabytes for a huge file before they find a fault in it. So each
reader first checks what it can learn by counting.
"""

import json
import re
import warnings
from typing import Any
from xml.parsers import expat

import networkx as nx
import numpy as np

from bluefog_lite.topology.file_graph import FileGraph, check_node_count, edge_weight, sorted_names
from bluefog_lite.topology.matrix_files import check_round_count, from_array
from bluefog_lite.topology.schedule import Graph
from bluefog_lite.topology.tables import WEIGHT_NAMES

FORMAT_VERSION = 1
_LABEL_NAMES = ("label", "name")
_MOST_GML_CHARACTERS = 4_000_000  # networkx reads about a million a second
# A graph that fits the size limit cannot have more of these.
_MOST_XML_TAGS = 3_000_000
_MOST_JSON_BRACKETS = 2_000_000
_GML_REPAIRS = re.compile(
    r'(?P<string>"[^"]*")|(?P<comment>#.*)'
    r"|(?<![\w.])(?:(?P<graph>graph\s*+\[)|(?P<key>key\b)"
    r"|(?P<mantissa>\d++)(?=[eE][+-]?\d)|(?P<special>NaN|Inf)\b)"
)


def from_graph(graph: Graph, rule: str | None) -> FileGraph:
    """Number the nodes in the order of their ids. Only an attribute that says so is a weight."""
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
    return FileGraph.from_edges(len(nodes), edges, [_label(graph, node) for node in nodes])


def _attribute(data: dict[str, Any], names: tuple[str, ...]) -> Any:
    named = {str(key).lower(): value for key, value in data.items()}
    return next((named[name] for name in names if name in named), None)


def _label(graph: Graph, node: Any) -> str:
    label = _attribute(graph.nodes[node], _LABEL_NAMES)
    return " ".join(str(label).split() if isinstance(label, str | int) else ()) or str(node)


def read_graphml(text: str, rule: str | None) -> FileGraph:
    if "graphml" not in text:
        raise ValueError("it is XML or HTML, but not GraphML")
    if "<!ENTITY" in text:
        raise ValueError("it declares XML entities, which could expand to any size")
    if text.count("<") > _MOST_XML_TAGS:
        raise ValueError(f"it has more than {_MOST_XML_TAGS:,} XML tags")
    check_node_count(text.count("<node "))
    try:
        expat.ParserCreate().Parse(text := text.lstrip(), True)  # builds no tree, so it is quick
        with warnings.catch_warnings(action="ignore"):
            graph: Graph = nx.parse_graphml(text)
    except Exception as error:  # networkx checks little, and fails in whatever way follows
        raise ValueError(f"it is not GraphML ({error})") from None
    return from_graph(graph, rule)


def read_gml(text: str, rule: str | None) -> FileGraph:
    if len(text) > _MOST_GML_CHARACTERS:
        raise ValueError(
            f"a GML file may have at most {_MOST_GML_CHARACTERS // 10**6} MB. Use an edge list"
        )
    text = _GML_REPAIRS.sub(_repaired_gml, text.replace("\r\n", "\n").replace("\r", "\n"))
    unquoted = re.sub(r'"[^"]*"', "", text)
    if unquoted.count("[") != unquoted.count("]") or '"' in unquoted:
        raise ValueError("it is not GML: a bracket or a quotation mark has no partner")
    try:
        graph: Graph = nx.parse_gml(text.split("\n"), label="id")  # labels can repeat
    except RecursionError:
        raise ValueError("it is not GML: its lists are nested too deeply") from None
    except Exception as error:  # as for GraphML
        raise ValueError(f"it is not GML ({error})") from None
    graph.graph.clear()  # its attributes are the file's, and no defaults for the edges
    # networkx writes a node as its label, and makes up the id from the order of insertion.
    ids = {node: _label(graph, node) for node in graph}
    if not all(map(str.isdecimal, ids.values())) or len(set(ids.values())) < len(ids):
        ids = {node: str(node) for node in graph}
    return from_graph(nx.relabel_nodes(graph, ids), rule)


def _repaired_gml(match: re.Match[str]) -> str:
    """Rewrite what real files have, but networkx refuses or misreads. Line numbers are kept."""
    token = match[0]
    match match.lastgroup:
        case "string":
            return token.replace("\n", " ") + "\n" * token.count("\n")
        case "graph":  # links repeat in files that do not say so
            return f"{token} multigraph 1 "
        case "key":  # and so can their keys
            return "Key"
        case "mantissa":  # 1e-3 would be the number 1, and an attribute e of -3
            return f"{token}.0"
        case "special":
            return token.upper()
    return ""


def read_json(text: str, rule: str | None) -> list[FileGraph]:
    if text.count("[") + text.count("{") > _MOST_JSON_BRACKETS:
        raise ValueError(f"it has more than {_MOST_JSON_BRACKETS:,} JSON lists and objects")
    try:
        if text.lstrip().startswith("["):
            return from_array(_json_array(text))
        if text.lstrip().startswith("{") and '"nodes"' not in text and '"format"' not in text:
            raise ValueError('it is not node-link JSON: it has no "nodes"')
        data = json.loads(text, parse_int=_json_integer)
        if data.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError(f"it has the format {data['format']}: upgrade bluefog_lite to load it")
        check_round_count(len(rounds := data.get("rounds", [data])))
        return [from_graph(_node_link_graph(each), rule) for each in rounds]
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not node-link JSON ({type(error).__name__}: {error})") from None


def _json_integer(digits: str) -> float:
    """Python refuses to convert very long integers, and NumPy to hold them."""
    return float(digits) if digits[18:] else int(digits)


def _json_array(text: str) -> Any:
    if '"' in text:  # NumPy would make every entry as long as the longest string
        raise ValueError("a JSON list must be a matrix, and hold only real numbers")
    if text.count(",") > text.count("[") ** 2:
        raise ValueError("a matrix must be square, but this has too few rows")
    rows = json.loads(text, parse_int=_json_integer)
    try:
        return np.array(rows)
    except ValueError:
        raise ValueError("its rows differ in length, or in how deeply they are nested") from None


def _node_link_graph(data: dict[str, Any]) -> Graph:
    """networkx's own reader has changed its argument for "links" and "edges" between releases."""
    graph: Graph = nx.MultiDiGraph() if data.get("directed") else nx.MultiGraph()
    check_node_count(len(data["nodes"]))
    for node in data["nodes"]:
        graph.add_node(str(node["id"]), label=_attribute(node, _LABEL_NAMES))
    for edge in data["links"] if "links" in data else data["edges"]:
        ends = str(edge["source"]), str(edge["target"])
        if not all(map(graph.has_node, ends)):
            raise ValueError(f"the edge {ends[0]}→{ends[1]} has an end that is no node")
        graph.add_edge(*ends, **{k: v for k, v in edge.items() if k.lower() in WEIGHT_NAMES})
    return graph
