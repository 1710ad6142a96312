"""`load_network`, which reads saved measurements, or links that have a speed or a delay.

The parsers are those of `files.load`. `link_tables` finds the links of a table, `link_figures`
reads the numbers of each, and this module merges those of each pair of hosts.
"""

import math
import statistics
import warnings
from collections import defaultdict
from typing import Any

from bluefog_lite.topology import file_formats
from bluefog_lite.topology.file_graph import number_nodes, sorted_names
from bluefog_lite.topology.files import PathLike, decode, format_of, reading
from bluefog_lite.topology.link_figures import (
    BANDWIDTH,
    LATENCY,
    Column,
    FigureReader,
    Link,
    attribute_names,
)
from bluefog_lite.topology.link_tables import COLUMNS_HINT, links_of, table_of_records
from bluefog_lite.topology.network import FORMAT_VERSION, Network, Pair
from bluefog_lite.topology.schedule import Graph
from bluefog_lite.topology.table_cells import parse_table

MAX_HOSTS = 1024

Figures = tuple[float | None, float | None]  # A bandwidth and a latency, either of them unknown.


def load_network(
    path: PathLike,
    *,
    source: str | None = None,
    target: str | None = None,
    bandwidth: str | None = None,
    latency: str | None = None,
    rtt: str | None = None,
    bandwidth_unit: str | None = None,
    latency_unit: str | None = None,
) -> Network:
    """Read a network from saved measurements, or from a table or graph with speeds or delays.

    The file may be a table of links with a header, a matrix whose rows and columns are named, a
    JSON list of records, node-link JSON, GraphML, GML or DOT. A link's bandwidth may be called its
    capacity, speed or throughput, and its latency may be called its delay, or be given as a round
    trip ("rtt"). The unit stands in the value, as in "10 Gbit/s", or in the name, as in
    "delay (ms)". Without one, Mbit/s or ms is assumed with a warning, if that is plausible.

    If a table has several samples of a link, their median counts, without the failed ones. Links go
    both ways, at the speed of the slower direction. If the file lists every pair of nodes, it is
    taken as measurements of a routed network. Otherwise, only its links exist.

    Args:
        path: The path of the file, which may have at most 1,024 nodes and 32 MB.
        source: The column of a table that names one end of each link. By default, this and the
            following columns are recognized by their usual names.
        target: The column that names the other end.
        bandwidth: The column or attribute that holds the bandwidth.
        latency: The column or attribute that holds the one-way latency.
        rtt: The one that holds the time of a round trip, in place of ``latency``.
        bandwidth_unit: The unit of bandwidths whose values have none, such as "bit/s".
        latency_unit: The unit of latencies and round trips whose values have none, such as "us".

    Returns:
        A `Network`. Nodes become ranks in the natural order of their names, as in `load`.

    Raises:
        FileNotFoundError: The file does not exist.
        ValueError: The file is malformed or too large, has no capacities or delays, needs one of
            the arguments above, or has nodes that cannot reach each other.

    Example:
        >>> import pathlib, tempfile
        >>> rows = "from,to,capacity,delay (ms)", "bern,graz,10 Gbit/s,4", "graz,oslo,1 Gbit/s,12"
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "links.csv")
        ...     _ = file.write_text("\\n".join(rows))
        ...     print(bf.topology.load_network(file))
        3 ranks on 3 hosts, with links of 1 Gbit/s to 10 Gbit/s and 4 ms to 12 ms
    """
    if latency and rtt:
        raise ValueError("give either the column of the latency or that of the rtt, but not both")
    chosen = {BANDWIDTH.title: Column(bandwidth)} if bandwidth else {}
    if name := latency or rtt:
        chosen[LATENCY.title] = Column(name, is_round_trip=bool(rtt))
    units = {BANDWIDTH.title: bandwidth_unit, LATENCY.title: latency_unit}
    reader = FigureReader(chosen, {title: unit for title, unit in units.items() if unit})
    with reading(path) as (file, data):
        text = decode(data)
        kind = format_of(text, file.suffix.lower())
        table = parse_table(text, has_header=True) if kind == "table" else table_of_records(text)
        if table:
            network = _from_table(links_of(table, (source, target), reader), reader)
        else:
            network = _from_graph(_parse_graph(text, kind), reader)
    if reader.notes:
        warnings.warn(f"{file}: {' '.join(reader.notes)}", stacklevel=2)
    return network


def _parse_graph(text: str, kind: str) -> Graph:
    match kind:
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
    raise ValueError(
        "it is a matrix, which cannot say what its numbers are. Use a list of links, or a table "
        "whose rows and columns are named"
    )


def _from_table(links: list[Link], reader: FigureReader) -> Network:
    """Build a network from rows, of which those for one direction are samples of one link."""
    rank, hosts = number_nodes({end for link in links for end in (link.sender, link.receiver)})
    _check_host_count(len(hosts))
    links = [link for link in links if rank[link.sender] != rank[link.receiver]]
    rates: dict[Pair, list[float]] = defaultdict(list)
    delays: dict[Pair, list[float]] = defaultdict(list)
    for link, rate, delay in reader.read(links):
        pair = rank[link.sender], rank[link.receiver]
        rates[pair] += rate
        delays[pair] += delay
    # A list of cables may round a delay down to 0, but no probe returns in no time.
    has_probes = len(rates) < len(links) or any(link.is_measured for link in links)
    directed: dict[Pair, Figures] = {
        pair: (_median(rates[pair], keeps_zero=True), _median(delays[pair], not has_probes))
        for pair in rates
    }
    if all(figures == (None, None) for figures in directed.values()):
        raise _no_figures(links, reader)
    merged = _both_ways(directed, reader)
    return Network(hosts, merged, routed=len(merged) == math.comb(len(hosts), 2))


def _from_graph(graph: Graph, reader: FigureReader) -> Network:
    _check_host_count(len(graph))
    nodes, defaults = sorted_names(graph), graph.graph.get("edge_default", {})
    number = {node: index for index, node in enumerate(nodes)}
    hosts = [file_formats.label_of(graph, node) for node in nodes]
    links = []
    for u, v, data in graph.edges.data():
        values = {str(name)[:200]: str(value).strip() for name, value in (defaults | data).items()}
        if raw := values.get("LinkSpeedRaw"):  # The Topology Zoo gives the speed in several forms.
            values = {name: x for name, x in values.items() if not name.startswith("LinkSpeed")}
            values["speed (bit/s)"] = raw
        place = f"the link from {hosts[number[u]]} to {hosts[number[v]]}"
        links += [Link(place, number[u], number[v], values)] if u != v else []
    parallel: dict[Pair, list[Figures]] = defaultdict(list)
    for link, rates, delays in reader.read(links):
        ends = link.sender, link.receiver
        pair = ends if graph.is_directed() else (min(ends), max(ends))
        parallel[pair].append((_median(rates, keeps_zero=True), _median(delays, keeps_zero=True)))
    is_saved = isinstance(graph.graph.get("routed"), bool)
    if not is_saved and all(x == (None, None) for each in parallel.values() for x in each):
        raise _no_figures(links, reader)
    # One connection takes the best of several parallel links.
    merged = _both_ways({pair: max(each, key=_merit) for pair, each in parallel.items()}, reader)
    routed = graph.graph["routed"] if is_saved else len(merged) == math.comb(len(nodes), 2)
    ranks = [graph.nodes[node].get("ranks") for node in nodes]
    return Network(
        hosts, merged, _host_of_rank(ranks) if is_saved and any(ranks) else None, routed=routed
    )


def _check_host_count(count: int) -> None:
    if not 0 < count <= MAX_HOSTS:
        raise ValueError(f"it has {count:,} nodes, but a network has from 1 to {MAX_HOSTS:,}")


def _no_figures(links: list[Link], reader: FigureReader) -> ValueError:
    if reader.failures:
        problem = f"{reader.failures[0]}, which is a failed probe or no number of at least 0"
        return ValueError(f"{problem}, and no other link has a figure")
    names = attribute_names(links)
    hint = f". They have {names}. {COLUMNS_HINT}" if names else ""
    return ValueError(f"none of its links has a capacity, a bandwidth, a delay or a latency{hint}")


def _median(samples: list[float], keeps_zero: bool) -> float | None:
    """Return the median without the zeros. With `keeps_zero`, only zeros give 0 and not None."""
    if positive := [each for each in samples if each]:
        return statistics.median(positive)
    return 0.0 if samples and keeps_zero else None


def _merit(figures: Figures) -> tuple[float, float]:
    rate, delay = figures
    # An unknown bandwidth is better only than that of a link which is down.
    return math.ulp(0) if rate is None else rate, -math.inf if delay is None else -delay


def _both_ways(
    directed: dict[Pair, Figures], reader: FigureReader
) -> dict[Pair, tuple[float, float]]:
    """Give each pair the figures of its slower direction, or else the worst ones in the file."""
    rates = {pair: rate for pair, (rate, _) in directed.items() if rate is not None}
    delays = {pair: delay for pair, (_, delay) in directed.items() if delay is not None}
    worst_rate = min(filter(None, rates.values()), default=math.inf)
    worst_delay = max(delays.values(), default=0.0)
    links = {}
    for u, v in sorted({(min(pair), max(pair)) for pair in directed}):
        own_rates = [rates[way] for way in ((u, v), (v, u)) if way in rates]
        own_delays = [delays[way] for way in ((u, v), (v, u)) if way in delays]
        if (rates and not own_rates) or (delays and not own_delays):
            reader.notes["A link that lacks a figure gets the worst one in the file."] = None
        if rate := min(own_rates, default=worst_rate):  # A link of no capacity is down.
            links[u, v] = rate, max(own_delays, default=worst_delay)
    return links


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
