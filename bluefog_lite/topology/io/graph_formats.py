"""Parses GraphML, GML, node-link JSON and DOT into networkx graphs with the file's attributes.

The parsing libraries can spend many seconds and gigabytes on a huge file before they find an error.
So each function first checks what it can learn by counting characters.
"""

import re
from itertools import product
from typing import Any
from xml.parsers import expat

import networkx as nx

from bluefog_lite.topology.io import source
from bluefog_lite.topology.io.source import check_limit, library_errors
from bluefog_lite.topology.io.table_cells import WEIGHT_NAMES, parse_number
from bluefog_lite.topology.schedule import Graph

GRAPH_FORMATS = ("graphml", "gml", "dot", "node-link")
_LABEL_NAMES = ("label", "name")
_MAX_XML_TAGS = 3_000_000  # A real graph of `MAX_BYTES` has fewer.
_MAX_GML_MEGABYTES = 4  # networkx reads about one a second.
_GML_REPAIRS = re.compile(
    r'(?P<string>"[^"]*")|(?P<comment>#.*)'
    r"|(?<![\w.])(?:(?P<graph>graph\s*+\[)|(?P<key>key\b)"
    r"|(?P<mantissa>\d++)(?=[eE][+-]?\d)|(?P<special>NaN|Inf)\b)"
)
_MAX_DOT_CHARACTERS = 2_000_000
_MAX_DOT_WORDS = 30_000  # pydot reads about a thousand a second.
_DOT_STRING = r'"(?:[^"\\]|\\.)*+"?'
_DOT_STRING_OR_COMMENT = re.compile(rf"({_DOT_STRING})|/\*.*?(?:\*/|\Z)|(?://|#)[^\n]*", re.DOTALL)
_DOT_NODE_ID = re.compile(rf"{_DOT_STRING}|<.*>|[^:]*", re.DOTALL)


def parse_graphs(text: str, kind: str, newest_json: int) -> list[Graph]:
    """Return the graph in a text of one of the `GRAPH_FORMATS`, or the graph of each of its rounds.

    JSON is refused if its "format" is above `newest_json`.
    """
    if kind == "node-link":
        return _parse_node_link(text, newest_json)
    parse = {"graphml": _parse_graphml, "gml": _parse_gml, "dot": _parse_dot}[kind]
    return [parse(text)]


def attribute(data: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Return the first of the attributes `names` that `data` has, ignoring case, or None."""
    named = {str(key).lower(): value for key, value in data.items()}
    return next((named[name] for name in names if name in named), None)


def label_of(graph: Graph, node: Any) -> str:
    """Return the label of a node on one line, or the node's ID if it has no label."""
    label = attribute(graph.nodes[node], _LABEL_NAMES)
    return " ".join(str(label).split() if isinstance(label, str | int) else ()) or str(node)


def _parse_graphml(text: str) -> Graph:
    if "graphml" not in text:
        raise ValueError("it is XML or HTML, but not GraphML")
    if "<!ENTITY" in text:
        raise ValueError("it declares XML entities, which could expand to any size")
    check_limit(text.count("<"), _MAX_XML_TAGS, "XML tags")
    check_limit(text.count("<node "), source.MAX_NODES, "nodes")
    with library_errors("it is not GraphML"):
        expat.ParserCreate().Parse(text := text.lstrip(), True)  # A quick check of the syntax.
        graph: Graph = nx.parse_graphml(text)
    return graph


def _parse_gml(text: str) -> Graph:
    """Read GML with networkx, after repairing what networkx would reject or misread."""
    if len(text) > _MAX_GML_MEGABYTES * 10**6:
        raise ValueError(f"a GML file may have at most {_MAX_GML_MEGABYTES} MB. Use an edge list")
    text = _GML_REPAIRS.sub(_repaired_gml, source.with_newlines(text))
    unquoted = re.sub(r'"[^"]*"', "", text)
    if unquoted.count("[") != unquoted.count("]") or '"' in unquoted:
        raise ValueError("it is not GML: a bracket or a quotation mark has no partner")
    with library_errors("it is not GML"):
        graph: Graph = nx.parse_gml(text.split("\n"), label="id")  # Labels need not be unique.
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


def _parse_node_link(text: str, newest_format: int) -> list[Graph]:
    """Return the one graph of node-link JSON, or the graph of each of its "rounds"."""
    if text.lstrip().startswith("{") and '"nodes"' not in text and '"format"' not in text:
        raise ValueError('it is not node-link JSON: it has no "nodes"')
    data = source.parse_json(text)
    try:
        if data.get("format", newest_format) > newest_format:
            raise ValueError(f"it has the format {data['format']}: upgrade bluefog_lite to load it")
        check_limit(len(rounds := data.get("rounds", [data])), source.MAX_ROUNDS, "rounds")
        return list(map(_node_link_graph, rounds))
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not node-link JSON ({type(error).__name__}: {error})") from None


def _node_link_graph(data: dict[str, Any]) -> Graph:
    """Build a graph from node-link data. networkx's reader for it differs between releases."""
    graph: Graph = nx.MultiDiGraph() if data.get("directed") else nx.MultiGraph()
    check_limit(len(data["nodes"]), source.MAX_NODES, "nodes")
    for node in data["nodes"]:
        label = attribute(node, _LABEL_NAMES)
        graph.add_node(str(node["id"]), label=label, ranks=node.get("ranks"))
    for edge in data["links"] if "links" in data else data["edges"]:
        ends = str(edge["source"]), str(edge["target"])
        if not all(map(graph.has_node, ends)):
            raise ValueError(f"the edge {ends[0]}→{ends[1]} has an end that is no node")
        graph.add_edges_from([(*ends, edge)])
    if isinstance(data.get("graph"), dict):
        graph.graph["routed"] = data["graph"].get("routed")  # `Network.save` writes it.
    return graph


def _parse_dot(text: str) -> Graph:
    """Read Graphviz's DOT with pydot.

    networkx's own conversion of pydot's result drops the edges inside subgraphs, and takes a port
    such as `a:north` for another node. So the statements are collected here.
    """
    parsed = _pydot_graph(source.with_newlines(text))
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
    with library_errors("it is not DOT"):
        from pydot.dot_parser import graphparser

        # pydot's own wrapper prints its errors, and ignores whatever follows the graph.
        graphs = graphparser.parse_string(text, parse_all=True)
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
    check_limit(graph.graph["edges"], source.MAX_LINES, "edges")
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
