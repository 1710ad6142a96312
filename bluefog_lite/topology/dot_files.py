"""Reads Graphviz's DOT with pydot, the parser that networkx uses.

networkx's own conversion of pydot's result drops the edges inside subgraphs, and takes a port such
as `a:north` for another node. So the statements are collected here.
"""

import re
import warnings
from itertools import product
from typing import Any

import networkx as nx

from bluefog_lite.topology.file_graph import FileGraph
from bluefog_lite.topology.graph_files import from_graph
from bluefog_lite.topology.schedule import Graph
from bluefog_lite.topology.tables import MOST_LINES, number

_MOST_CHARACTERS = 2_000_000
_MOST_WORDS = 30_000  # pydot reads about a thousand a second
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|/\*.*?(?:\*/|\Z)|(?://|#)[^\n]*", re.DOTALL)
_WITHOUT_PORT = re.compile(rf"{_STRING}|<.*>|[^:]*", re.DOTALL)


def read_dot(text: str, rule: str | None) -> FileGraph:
    parsed = _parse(text.replace("\r\n", "\n").replace("\r", "\n"))
    graph: Graph = nx.MultiDiGraph()
    _add_statements(graph, parsed, {}, "forward" if parsed["type"] == "digraph" else None)
    if parsed["strict"]:
        graph = nx.DiGraph(graph)
    weights = [number(weight) for _, _, weight in graph.edges(data="weight", default="1")]
    if all(weight is not None and weight.is_integer() for weight in weights):
        for _, _, data in graph.edges.data():
            data.pop("weight", None)  # whole numbers are Graphviz's hints for the layout
    return from_graph(graph, rule)


def _parse(text: str) -> Any:
    too_large = "it is too large or too deeply nested for the DOT parser. Use an edge list"
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(too_large)
    code = _STRING_OR_COMMENT.sub(lambda match: " string " if match[1] else " ", text)
    depth, words = 0, 0
    for token in re.finditer(r"[\w.]+|[{}\[]", code):
        depth += (token[0] == "{") - (token[0] == "}")
        words += 2 ** max(depth - 1, 0)  # pydot parses each level of braces twice
        if words > _MOST_WORDS:
            raise ValueError(too_large)
    if depth:
        raise ValueError("it is not DOT: a brace or a quotation mark has no partner")
    try:
        with warnings.catch_warnings(action="ignore"):
            from pydot.dot_parser import graphparser

            # pydot's own wrapper prints its errors, and ignores whatever follows the graph.
            graphs = graphparser.parse_string(text, parse_all=True)
    except Exception as error:  # pydot checks little, and fails in whatever way follows
        raise ValueError(f"it is not DOT ({error})") from None
    if len(graphs) > 1:
        raise ValueError(f"it has {len(graphs)} graphs, and a topology is one")
    parsed = graphs[0].obj_dict
    operator = "--" if parsed["type"] == "digraph" else "->"
    if operator in re.sub(r"\[[^\]]*\]?", "", code):  # pydot takes either operator for the other
        raise ValueError(f"it is not DOT: a {parsed['type']} cannot have edges with {operator}")
    return parsed


def _add_statements(
    graph: Graph, block: Any, inherited: dict[str, str], direction: str | None
) -> set[str]:
    """Add a graph's or a subgraph's nodes and edges, and return the nodes that it names."""

    def add_end(end: Any) -> set[str]:
        if not isinstance(end, str):
            return _add_statements(graph, end, defaults, direction)
        graph.add_node(node := _node(end))
        return {node}

    defaults, named = dict(inherited), set[str]()
    kinds = (block[kind].values() for kind in ("nodes", "edges", "subgraphs"))
    statements = [each for kind in kinds for repeats in kind for each in repeats]
    for statement in sorted(statements, key=lambda each: each["sequence"]):
        given = {_unquoted(k): _unquoted(v or "") for k, v in statement["attributes"].items()}
        if statement["type"] == "edge":
            tails, heads = map(add_end, statement["points"])
            named |= tails | heads
            _add_edges(graph, tails, heads, defaults | given, direction)
        elif statement["type"] != "node":
            named |= add_end(statement)
        elif statement["name"] == "edge":
            defaults |= given
        elif statement["name"] not in ("node", "graph"):
            named |= add_end(statement["name"])
            label = re.sub(r"\\[nlr]", " ", given.get("label", ""))
            if label and not label.startswith(("<", "\\N")):
                graph.nodes[_node(statement["name"])]["label"] = label
    return named


def _add_edges(
    graph: Graph, tails: set[str], heads: set[str], data: dict[str, str], direction: str | None
) -> None:
    """In a digraph, the edges go where their arrows point."""
    graph.graph["edges"] = graph.graph.get("edges", 0) + len(tails) * len(heads)
    if graph.graph["edges"] > MOST_LINES:
        raise ValueError(f"it has more than {MOST_LINES:,} edges")
    direction = direction and data.get("dir", direction)
    weight = {"weight": data["weight"]} if "weight" in data else {}
    for tail, head in product(tails, heads):
        ways = {"forward": {(tail, head)}, "back": {(head, tail)}}
        graph.add_edges_from(ways.get(direction or "", {(tail, head), (head, tail)}), **weight)


def _node(name: str) -> str:
    match = _WITHOUT_PORT.match(name)
    return _unquoted(match[0] if match else name)


def _unquoted(text: str) -> str:
    return text[1:-1].replace('\\"', '"') if text.startswith('"') else text
