"""`load_network`, which reads saved measurements, or a graph whose links have a speed or a delay.

The parsers are those of `files.load`, and `link_figures` reads the attributes of each link.
"""

import math
import warnings
from typing import Any

import networkx as nx

from bluefog_lite.topology import file_formats
from bluefog_lite.topology.file_graph import number_nodes, sorted_names
from bluefog_lite.topology.files import PathLike, decode, format_of, reading
from bluefog_lite.topology.link_figures import figures_of, is_figure
from bluefog_lite.topology.network import FORMAT_VERSION, Network, Pair
from bluefog_lite.topology.schedule import Graph
from bluefog_lite.topology.table_cells import edge_columns, parse_table

MAX_HOSTS = 1024


def load_network(path: PathLike) -> Network:
    """Read a network from saved measurements, or from a graph with capacities or delays.

    The file may be node-link JSON, GraphML, GML, DOT, or an edge list with a header. A link's
    bandwidth may be called its capacity, speed or throughput, and its latency may be called its
    delay, or be given as a round trip ("rtt"). The unit stands in the value, as in "10 Gbit/s", or
    in the name, as in "delay (ms)". Without one, Mbit/s or ms is assumed, with a warning.

    Links go both ways, at the speed of the slower direction. If the file links every pair of nodes,
    it is taken as measurements of a routed network. Otherwise, only its links exist.

    Args:
        path: The path of the file, which may have at most 1,024 nodes and 32 MB.

    Returns:
        A `Network`. Nodes become ranks in the same order as in `load`.

    Raises:
        FileNotFoundError: The file does not exist.
        ValueError: The file is malformed or too large, has no capacities or delays, or has nodes
            that cannot reach each other.

    Example:
        >>> with open("links.csv", "w") as file:
        ...     print("from,to,capacity,delay (ms)", file=file)
        ...     print("bern,graz,10 Gbit/s,4", "graz,oslo,1 Gbit/s,12", sep="\\n", file=file)
        >>> print(bf.topology.load_network("links.csv"))
        3 ranks on 3 hosts, with links of 1 Gbit/s to 10 Gbit/s and 4 ms to 12 ms
    """
    assumptions: dict[str, None] = {}
    with reading(path) as (file, data):
        network = _from_graph(_parse(decode(data), file.suffix.lower()), assumptions)
    if assumptions:
        warnings.warn(f"{file}: {' '.join(assumptions)}", stacklevel=2)
    return network


def _parse(text: str, suffix: str) -> Graph:
    match format_of(text, suffix):
        case "graphml":
            return file_formats.parse_graphml(text)
        case "gml":
            return file_formats.parse_gml(text)
        case "dot":
            return file_formats.parse_dot(text)
        case "json" if not text.lstrip().startswith("["):
            graphs = file_formats.parse_node_link(text, FORMAT_VERSION)
            if len(graphs) != 1:
                raise ValueError("it holds the rounds of a schedule, and not a network")
            return graphs[0]
        case "table":
            return _parse_edge_list(text)
    raise ValueError("it is a matrix, which cannot say what its numbers are. Use an edge list")


def _parse_edge_list(text: str) -> Graph:
    header, *body = parse_table(text).rows
    names = header.cells
    columns = [i for i, name in enumerate(names) if is_figure(name)]
    named = edge_columns(header.cells, body)
    ends = (named or [0, 1])[:2]
    # Without the usual names, the ends are certain only if no other column could hold them.
    could_be_ends = all(name.lower() not in ("", "id", "type") for name in names[:2])
    is_certain = named or (could_be_ends and columns == list(range(2, len(names))))
    if not (body and columns and is_certain):
        raise ValueError(
            "it needs a header such as 'source,target,capacity (Mbit/s),delay (ms)', and a line "
            "for each link"
        )
    for line, cells in body:
        if len(cells) > len(names):
            raise ValueError(f"line {line} has more cells than the header of line {header.line}")
        if len(cells) <= max(ends) or not all(cells[end] for end in ends):
            raise ValueError(f"line {line} does not name both ends of a link")
    rank, labels = number_nodes({cells[end] for _, cells in body for end in ends})
    _check_host_count(len(labels))
    graph: Graph = nx.MultiDiGraph()
    for _, cells in body:
        data = {names[i]: cell for i, cell in enumerate(cells) if i not in ends}
        u, v = (labels[rank[cells[end]]] for end in ends)
        graph.add_edges_from([(u, v, data)])
    return graph


def _check_host_count(count: int) -> None:
    if not 0 < count <= MAX_HOSTS:
        raise ValueError(f"it has {count:,} nodes, but a network has from 1 to {MAX_HOSTS:,}")


def _from_graph(graph: Graph, assumptions: dict[str, None]) -> Network:
    _check_host_count(len(graph))
    nodes, defaults = sorted_names(graph), graph.graph.get("edge_default", {})
    number = {node: index for index, node in enumerate(nodes)}
    hosts = [file_formats.label_of(graph, node) for node in nodes]
    given: list[tuple[int, int, float | None, float | None]] = []
    for u, v, data in graph.edges.data():
        try:
            figures = figures_of(defaults | data, assumptions)
        except ValueError as error:
            ends = hosts[number[u]], hosts[number[v]]
            raise ValueError(f"the link from {ends[0]} to {ends[1]} has {error}") from None
        if u != v:
            given.append((number[u], number[v], *figures))
    rates = [rate for _, _, rate, _ in given if rate is not None]
    delays = [delay for _, _, _, delay in given if delay is not None]
    is_saved = isinstance(graph.graph.get("routed"), bool)
    if not (rates or delays or is_saved):
        raise ValueError("none of its links has a capacity, a bandwidth, a delay or a latency")
    if any(0 < len(each) < len(given) for each in (rates, delays)):
        assumptions["A link that lacks a figure gets the worst one in the file."] = None
    worst = min(filter(None, rates), default=math.inf), max(delays, default=0.0)
    directed: dict[Pair, tuple[float, float]] = {}
    for u, v, rate, delay in given:  # One connection takes the best of several parallel links.
        pair = (u, v) if graph.is_directed() else (min(u, v), max(u, v))
        link = worst[0] if rate is None else rate, worst[1] if delay is None else delay
        directed[pair] = max(link, directed.get(pair, link), key=lambda x: (x[0], -x[1]))
    links = {}
    for (u, v), link in sorted(directed.items()):
        back = directed.get((v, u), link)
        if link[0] and back[0]:  # A link of no capacity is down.
            links[min(u, v), max(u, v)] = min(link[0], back[0]), max(link[1], back[1])
    routed = graph.graph["routed"] if is_saved else len(links) == math.comb(len(nodes), 2)
    ranks = [graph.nodes[node].get("ranks") for node in nodes]
    return Network(
        hosts, links, _host_of_rank(ranks) if is_saved and any(ranks) else None, routed=routed
    )


def _host_of_rank(ranks_by_host: list[Any]) -> list[int]:
    """Invert the lists of ranks that `Network.save` has written."""
    problem = ValueError('the "ranks" of its nodes must list each rank from 0 on exactly once')
    try:
        pairs = sorted((rank, host) for host, ranks in enumerate(ranks_by_host) for rank in ranks)
    except TypeError:
        raise problem from None
    if [rank for rank, _ in pairs] != list(range(len(pairs))):
        raise problem
    return [host for _, host in pairs]
