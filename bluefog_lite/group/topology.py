"""Turns what the user gave as a topology into the schedule of weights that a group mixes with."""

import operator
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import networkx as nx

from bluefog_lite.topology import Round, Schedule, build
from bluefog_lite.topology.healing import healed
from bluefog_lite.topology.named import is_path
from bluefog_lite.topology.schedule import DiGraph, Graph, WrongSizeError, fingerprint

if TYPE_CHECKING:
    TopologyLike = str | os.PathLike[str] | Schedule | Graph | None
else:
    TopologyLike = Any

_HEALED_KEPT = 64  # Ranks that come and go make ever more sets of live ranks.


def is_automatic(topology: object) -> bool:
    return isinstance(topology, str) and topology == "auto"


class Topology:
    """A schedule whose nodes are the ranks of one group, or the machines of that group.

    `given` and `is_weighted` are the arguments of `set_topology`, and `size` is the number of
    nodes. Error messages call those the `nodes` ("ranks" or "machines") of the `owner` ("job" or
    "group").

    Attributes:
        is_chosen: Whether the user chose this topology, and did not just get the default.
        is_full: Whether this is the named topology in which all nodes are neighbors.
        is_healed: Whether this is a repaired version of a topology that has lost nodes.
        is_measured: Whether the group's ranks chose this topology by measuring their links.
        mixings: This rank's `Mixing` for each round that has been used. `weights.py` fills it.
    """

    is_healed = is_measured = False

    def __init__(
        self, given: TopologyLike, is_weighted: bool, size: int, nodes: str, owner: str = "job"
    ) -> None:
        self._graph: DiGraph | None = None
        self._nodes = nodes
        name = "exponential" if given is None else given
        self._name = name if isinstance(name, str) and not is_path(name) else None
        self._healed: dict[Sequence[int], Topology] = {}
        self._all_sources: dict[int, list[int]] = {}
        self._mean_weights: dict[int, tuple[float, dict[int, float]]] = {}
        self.is_chosen = given is not None
        self.is_full = isinstance(given, str) and given == "full"
        self.is_weighted = bool(is_weighted) or isinstance(given, str | os.PathLike | Schedule)
        if given is None or isinstance(given, str | os.PathLike):
            self.schedule = build("exponential" if given is None else given, size)
        elif isinstance(given, Schedule):
            self.schedule = given
        elif isinstance(given, nx.Graph):
            self.schedule = Schedule([Round.from_graph(given, self.is_weighted)])
            if type(given) is nx.DiGraph and set(given) == set(range(size)):
                self._graph = given
        else:
            raise TypeError(
                "topology must be a name, a path, a Schedule or a networkx graph, "
                f"not {type(given).__name__}"
            )
        if self.schedule.size != size:
            raise WrongSizeError(
                f"the topology has {self.schedule.size} nodes, but the {owner} has {size} {nodes}"
            )
        self.mixings: dict[int, Any] = {}

    def over(self, live: Sequence[int]) -> "Topology":
        """Return this topology, repaired if only the `live` nodes are left."""
        size = self.schedule.size
        if len(live) == size:
            return self
        if live not in self._healed:
            if len(self._healed) == _HEALED_KEPT:
                self._healed.clear()
            schedule = healed(self.schedule, live, self._name)
            self._healed[live] = Topology(schedule, True, size, self._nodes)
            self._healed[live].is_healed = True
        return self._healed[live]

    def graph(self) -> DiGraph:
        if self._graph is None:
            self._graph = self.schedule.graph()
        return self._graph

    def summary(self) -> str:
        """Return a text that is the same on all ranks that have the same edges and weights."""
        return f"the topology {fingerprint(self.schedule)} of period {len(self.schedule)}"

    def index_of(self, round: int | None) -> int:
        """Return the index in the schedule of the round with this number."""
        period, round = len(self.schedule), _checked_round(round)
        if round is None and period > 1:
            raise ValueError(
                f"the topology changes from round to round (its period is {period}), "
                "so say which round this is: pass round=t"
            )
        return (round or 0) % period

    def phase_of(self, round: object) -> object:
        """Act like `index_of` for an int, and return anything else unchecked."""
        return round % len(self.schedule) if type(round) is int else round

    def sources(self, node: int, round: int | None = None) -> list[int]:
        """Return the nodes that send to `node` in one round, or by default in any round."""
        return sorted({peer for each in self._rounds(round) for peer in each.weights(node)[1]})

    def all_sources(self, node: int) -> list[int]:
        """Return `sources(node)`, which is computed only once."""
        if node not in self._all_sources:
            self._all_sources[node] = self.sources(node)
        return self._all_sources[node]

    def destinations(self, node: int, round: int | None = None) -> list[int]:
        """Return the nodes that `node` sends to in one round, or by default in any round."""
        return sorted({peer for each in self._rounds(round) for peer in each.destinations(node)})

    def mean_weights(self, node: int) -> tuple[float, dict[int, float]]:
        """Return a node's self weight and source weights, averaged over all rounds."""
        if node not in self._mean_weights:
            rounds, peers = [each.weights(node) for each in self.schedule], self.sources(node)
            means = {peer: sum(x.get(peer, 0) for _, x in rounds) / len(rounds) for peer in peers}
            self._mean_weights[node] = sum(own for own, _ in rounds) / len(rounds), means
        own, means = self._mean_weights[node]
        return own, dict(means)

    def warn_of_flaws(self, stacklevel: int) -> None:
        """Warn if repeated mixing would not bring all nodes to their mean."""
        if not self.schedule.keeps_mean():
            advice = (
                "Make the weights that leave each rank sum to 1."
                if self.is_weighted
                else "Without is_weighted=True each rank takes the plain mean of its neighbors: "
                "pass that with suitable weights, or use a topology's name."
            )
            message = f"the weights in force do not keep the mean over the ranks. {advice}"
            warnings.warn(message, stacklevel=stacklevel)
        if not self.schedule.is_connected():
            warnings.warn(
                "the topology is not connected: some ranks' values never reach others.",
                stacklevel=stacklevel,
            )

    def _rounds(self, round: int | None) -> list[Round]:
        return list(self.schedule) if round is None else [self.schedule[self.index_of(round)]]


def _checked_round(round: int | None) -> int | None:
    try:
        return None if round is None else operator.index(round)
    except TypeError:
        raise TypeError(f"round must be an integer, not {round!r}") from None
