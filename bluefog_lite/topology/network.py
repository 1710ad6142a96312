"""`Network`, the bandwidth and the latency between hosts."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from bluefog_lite.topology.projection import MIXING_BYTES_PER_SECOND

FORMAT_VERSION = 1
LOCAL_BANDWIDTH = 8 * MIXING_BYTES_PER_SECOND  # Between two ranks of one host, in bits per second.

Pair = tuple[int, int]


class Network:
    """The bandwidth and the latency between the hosts of a job.

    `measure_links` and `load_network` return one, and `choose` builds a topology for it. Printing
    it gives a summary.

    Args:
        hosts: The name of each host.
        links: For pairs of host numbers, the bandwidth in bits per second and the one-way latency
            in seconds. A link goes both ways.
        host_of_rank: The number of the host of each rank. By default, each host has one rank.
        routed: If True, any two hosts can reach each other, and all traffic that leaves a site
            shares one link. A pair that is not listed is as fast as the best path between its
            hosts. If False, only the listed links exist, and each has a cable of its own.

    Attributes:
        hosts, links, host_of_rank, routed: The arguments of these names.
        bandwidth: A matrix of bits per second between the hosts, with 0 where there is no link.
        latency: A matrix of seconds between the hosts.

    Raises:
        ValueError: A link or a rank names no host, a figure is out of range, or the network is
            not routed and some hosts cannot reach others.

    Example:
        >>> links = {(0, 1): (10e9, 0.0001), (1, 2): (100e6, 0.02)}
        >>> network = bf.topology.Network(["bern1", "bern2", "oslo"], links)
        >>> print(network)
        3 ranks on 3 hosts, with links of 100 Mbit/s to 10 Gbit/s and 0.1 ms to 20 ms
        >>> float(network.bandwidth[0, 2])
        100000000.0
    """

    def __init__(
        self,
        hosts: Sequence[str],
        links: Mapping[Pair, tuple[float, float]],
        host_of_rank: Sequence[int] | None = None,
        *,
        routed: bool = True,
    ) -> None:
        self.hosts, self.links, self.routed = tuple(map(str, hosts)), dict(links), routed
        count = len(self.hosts)
        self.host_of_rank = tuple(range(count) if host_of_rank is None else host_of_rank)
        if not count or set(self.host_of_rank) != set(range(count)):
            raise ValueError("a network needs a host for each rank, and a rank on each host")
        self.bandwidth, self.latency = np.zeros((2, count, count))
        for (u, v), (bandwidth, latency) in self.links.items():
            if u == v or not (0 <= u < count and 0 <= v < count):
                raise ValueError(f"the link {u, v} must join two of the hosts 0 to {count - 1}")
            if not (bandwidth > 0 and 0 <= latency < math.inf):
                raise ValueError(
                    f"the link from {self.hosts[u]} to {self.hosts[v]} needs a positive bandwidth "
                    f"and a latency of at least 0, but has {bandwidth} and {latency}"
                )
            self.bandwidth[[u, v], [v, u]], self.latency[[u, v], [v, u]] = bandwidth, latency
        if routed:
            self._estimate_missing_links()
        else:
            self._require_connected()
        np.fill_diagonal(self.bandwidth, max(LOCAL_BANDWIDTH, 4 * self.bandwidth.max()))

    def __str__(self) -> str:
        ranks, hosts = len(self.host_of_rank), len(self.hosts)
        text = f"{ranks} rank{'s' * (ranks > 1)} on {hosts} host{'s' * (hosts > 1)}"
        if not self.links:
            return text
        rates, delays = (sorted(each) for each in zip(*self.links.values(), strict=True))
        spans = [
            dict.fromkeys(map(format_rate, (rates[0], rates[-1]))),
            dict.fromkeys(map(format_seconds, (delays[0], delays[-1]))),
        ]
        return f"{text}, with links of {' and '.join(map(' to '.join, spans))}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network as node-link JSON, which `load_network` and networkx can read.

        Missing folders are created, and an existing file is replaced.
        """
        ranks = self.ranks_by_host()
        nodes = [{"id": i, "label": name, "ranks": ranks[i]} for i, name in enumerate(self.hosts)]
        edges = [
            {"source": u, "target": v, "latency_s": latency}
            | ({"bandwidth_bps": bandwidth} if bandwidth < math.inf else {})
            for (u, v), (bandwidth, latency) in self.links.items()
        ]
        head = {"format": FORMAT_VERSION, "directed": False, "graph": {"routed": self.routed}}
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(head | {"nodes": nodes, "edges": edges})
        file.write_text(text.replace("}, ", "},\n") + "\n")

    def ranks_by_host(self) -> list[list[int]]:
        """Return the list of the ranks of each host."""
        ranks: list[list[int]] = [[] for _ in self.hosts]
        for rank, host in enumerate(self.host_of_rank):
            ranks[host].append(rank)
        return ranks

    def _estimate_missing_links(self) -> None:
        """Give each pair without a link the figures of the slowest link on its widest path."""

        def fill(cells: Any, bandwidth: float, latency: float) -> None:
            is_missing = self.bandwidth[cells] == 0
            self.latency[cells] = np.where(is_missing, latency, self.latency[cells])
            self.bandwidth[cells] = np.where(is_missing, bandwidth, self.bandwidth[cells])

        part, slowest = np.arange(len(self.hosts)), (LOCAL_BANDWIDTH, 0.0)
        for (u, v), slowest in sorted(self.links.items(), key=lambda x: (-x[1][0], x[1][1])):
            if part[u] != part[v]:
                here, there = part == part[u], part == part[v]
                fill(np.ix_(here, there), *slowest)
                fill(np.ix_(there, here), *slowest)
                part[there] = part[u]
        fill(..., *slowest)  # Nothing is known of a host that is absent from the job.
        np.fill_diagonal(self.latency, 0)

    def _require_connected(self) -> None:
        if len(self.host_of_rank) > len(self.hosts):
            raise ValueError("a network that is not routed must have one rank on each host")
        reached = nx.node_connected_component(nx.from_numpy_array(self.bandwidth), 0)
        if cut_off := set(range(len(self.hosts))) - reached:
            raise ValueError(f"no links lead from {self.hosts[0]} to {self.hosts[min(cut_off)]}")


def format_rate(bits_per_second: float) -> str:
    if bits_per_second == math.inf:
        return "unknown bandwidth"
    rounded = float(f"{bits_per_second:.3g}")
    factor, prefix = (1e9, "G") if rounded >= 1e9 else (1e6, "M") if rounded >= 1e6 else (1e3, "k")
    return f"{rounded / factor:g} {prefix}bit/s"


def format_seconds(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    return f"{rounded:g} s" if rounded >= 1 else f"{rounded * 1e3:g} ms"
