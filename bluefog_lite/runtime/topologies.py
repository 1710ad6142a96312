"""What the user gave as a topology, turned into a schedule that all ranks have agreed on."""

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


class Topology:
    """A schedule in force, over ranks or over machines."""

    is_healed = False

    def __init__(self, given: TopologyLike, is_weighted: bool, size: int, nodes: str) -> None:
        self._graph: DiGraph | None = None
        self._nodes = nodes
        name = "exponential" if given is None else given
        self._name = name if isinstance(name, str) and not is_path(name) else None
        self._healed: dict[Sequence[int], Topology] = {}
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
                f"the topology has {self.schedule.size} nodes, but the job has {size} {nodes}"
            )
        self.mixings: dict[int, Any] = {}  # what `ops` has prepared, by round
        self.fixed_mixing: Any = None  # the same, if there is only one round

    def over(self, live: Sequence[int]) -> "Topology":
        """Healed, if only these nodes are left."""
        size = self.schedule.size
        if len(live) == size:
            return self
        if live not in self._healed:
            schedule = healed(self.schedule, live, self._name)
            self._healed[live] = Topology(schedule, True, size, self._nodes)
            self._healed[live].is_healed = True
        return self._healed[live]

    def graph(self) -> DiGraph:
        if self._graph is None:
            self._graph = self.schedule.graph()
        return self._graph

    def summary(self) -> str:
        """The same text on ranks that have the same edges and weights."""
        return f"the topology {fingerprint(self.schedule)} of period {len(self.schedule)}"

    def sources(self, node: int, round: int | None) -> list[int]:
        return sorted({peer for each in self._rounds(round) for peer in each.weights(node)[1]})

    def destinations(self, node: int, round: int | None) -> list[int]:
        return sorted({peer for each in self._rounds(round) for peer in each.destinations(node)})

    def mean_weights(self, node: int) -> tuple[float, dict[int, float]]:
        """Its own weight and its sources', over a period. Windows know no rounds."""
        rounds = [each.weights(node) for each in self.schedule]
        total = {
            peer: sum(each.get(peer, 0) for _, each in rounds) for peer in self.sources(node, None)
        }
        own = sum(own for own, _ in rounds) / len(rounds)
        return own, {peer: weight / len(rounds) for peer, weight in total.items()}

    def warn_of_flaws(self, stacklevel: int) -> None:
        if not self.schedule.keeps_mean():
            cure = (
                "Make the weights that leave each rank sum to 1."
                if self.is_weighted
                else "Without is_weighted=True each rank takes the plain mean of its neighbors: "
                "pass that with suitable weights, or use a topology's name."
            )
            message = f"the weights in force do not keep the mean over the ranks. {cure}"
            warnings.warn(message, stacklevel=stacklevel)
        if not self.schedule.is_connected():
            warnings.warn(
                "the topology is not connected: some ranks' values never reach others.",
                stacklevel=stacklevel,
            )

    def _rounds(self, round: int | None) -> list[Round]:
        return list(self.schedule) if round is None else [self.schedule[round % len(self.schedule)]]
