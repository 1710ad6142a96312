"""`Timing`, which divides a network into sites and predicts the time of a round on it.

A *site* is a set of hosts that are joined by links at least twice as fast as those that leave it.
Sites may lie within larger sites, as racks do within a datacenter.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bluefog_lite.topology.network import Network
from bluefog_lite.topology.projection import MIXING_BYTES_PER_SECOND
from bluefog_lite.topology.schedule import Round

_CALL_SECONDS = 20e-6  # The cost of a transfer of no bytes over a link of no latency.
_SITE_RATIO = 2


class Timing:
    """Predicts how long a round of gossip takes on a network, for messages of one size.

    Attributes:
        costs: The seconds of one transfer between each pair of hosts, or infinity for no link.
    """

    def __init__(self, network: Network, message_bytes: float) -> None:
        self.network, self.message_bytes = network, message_bytes
        self._hosts = np.array(network.host_of_rank)
        with np.errstate(divide="ignore"):
            self._sending = 8 * message_bytes / network.bandwidth
        self.costs = self._sending + network.latency + _CALL_SECONDS
        self._sites: dict[tuple[int, ...], list[list[int]]] = {}

    def sites(self, hosts: Sequence[int] | None = None) -> list[list[int]]:
        """Split two or more hosts, by default all, at the slowest links that they cannot avoid."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

        key = tuple(range(len(self.costs)) if hosts is None else hosts)
        if key not in self._sites:
            costs = np.nan_to_num(self.costs[np.ix_(key, key)], posinf=0)
            slowest = minimum_spanning_tree(csr_array(np.triu(costs, 1))).max()
            is_fast = (costs > 0) & (costs * _SITE_RATIO <= slowest)
            count, labels = connected_components(csr_array(is_fast), directed=False)
            self._sites[key] = [np.array(key)[labels == each].tolist() for each in range(count)]
        return self._sites[key]

    def levels(self) -> list[list[list[int]]]:
        """Return the sites, then the sites within those, and so on down to the single hosts."""
        levels = [self.sites()]
        while any(len(site) > 1 for site in levels[-1]):
            parts = ([site] if len(site) == 1 else self.sites(site) for site in levels[-1])
            levels.append([part for each in parts for part in each])
        return levels

    def seconds(self, round: Round) -> float:
        """Return the time until the last transfer of a round has arrived and has been mixed."""
        senders, receivers, _ = round.arrays()
        senders, receivers = senders[senders != receivers], receivers[senders != receivers]
        if not len(senders):
            return 0.0
        ends = self._hosts[senders], self._hosts[receivers]
        alone = busiest = self._sending[ends]
        for sites in self.levels() if self.network.routed else ():
            site_of = site_numbers(sites)
            crosses = site_of[ends[0]] != site_of[ends[1]]
            for site in (site_of[end] for end in ends):  # What leaves a site, and what enters it.
                load = np.bincount(site, np.where(crosses, alone, 0))
                busiest = np.maximum(busiest, np.where(crosses, load[site], 0))
        mixing = np.bincount(receivers).max() * self.message_bytes / MIXING_BYTES_PER_SECOND
        return float((busiest + self.network.latency[ends]).max() + mixing + _CALL_SECONDS)


def site_numbers(sites: list[list[int]]) -> NDArray[np.int64]:
    """Return the number of the site of each host."""
    numbers = np.zeros(sum(map(len, sites)), np.int64)
    for number, site in enumerate(sites):
        numbers[site] = number
    return numbers
