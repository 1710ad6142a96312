"""From a call's weights, or the topology's, to this rank's part in one round of mixing."""

from collections.abc import Container, Mapping
from typing import Any, Literal

from bluefog_lite.compute.mixing import factors
from bluefog_lite.engine.fast_path import FastPath
from bluefog_lite.ops.peers import checked_ranks, checked_weight, checked_weights, round_of
from bluefog_lite.runtime.topologies import Topology

ARGUMENTS = ("src_weights", "dst_weights")


class Mixing:
    """Who gets this node's tensor, and the weights that it gives itself and its sources."""

    def __init__(
        self,
        node: int,
        self_weight: float,
        sources: Mapping[int, float],
        destinations: Mapping[int, float],
        addressed: bool,
    ) -> None:
        """`addressed` says that the call named the destinations, so each should want the data."""
        weights = {**sources, node: self_weight}
        order = sorted(weights)
        self.position = order.index(node)
        self.sources = [peer for peer in order if peer != node]
        self.senders = self.sources  # with those whose tensors are not wanted
        self.factors = factors([weights[peer] for peer in order])
        self.destinations = dict(destinations)
        self.addressed = addressed
        self.shortcut: FastPath | Literal[False] | None = None  # False if there can be none
        self._node, self._weights = node, weights

    def among(self, live: Container[int]) -> "Mixing":
        """With the weight of each other source on this node."""
        sources = {peer: self._weights[peer] for peer in self.sources if peer in live}
        own = sum(weight for peer, weight in self._weights.items() if peer not in sources)
        destinations = {peer: w for peer, w in self.destinations.items() if peer in live}
        return Mixing(self._node, own, sources, destinations, self.addressed)


def mixing_for(
    topology: Topology,
    node: int,
    round: int | None,
    self_weight: Any,
    src_weights: Any,
    dst_weights: Any,
    arguments: tuple[str, str] = ARGUMENTS,
) -> Mixing:
    """`arguments` are the caller's names for the last two, to use in errors."""
    if self_weight is None and src_weights is None and dst_weights is None:
        return _static(topology, node, round_of(topology, round))
    src_name, dst_name = arguments
    if self_weight is None or src_weights is None:
        together = f"self_weight and {src_name} must be given together"
        raise ValueError(together if dst_weights is None else f"with {dst_name}, {together}")
    size = topology.schedule.size
    own = checked_weight("self_weight", self_weight)
    sources = checked_weights(src_name, src_weights, size)

    if dst_weights is None:
        static = _static(topology, node, round_of(topology, round))
        strangers = sorted(set(sources) - set(static.sources))
        if topology.is_healed:  # the weights may be from before
            own += sum(sources.pop(stranger) for stranger in strangers)
        elif strangers:
            raise ValueError(
                f"{src_name} names {strangers}, but the in-neighbors of {node} are "
                f"{static.sources}. To average with others, give {dst_name} too."
            )
        mixing = Mixing(node, own, sources, static.destinations, addressed=False)
        mixing.senders = static.sources
        return mixing

    if isinstance(dst_weights, Mapping):
        destinations = checked_weights(dst_name, dst_weights, size)
    else:
        destinations = dict.fromkeys(checked_ranks(dst_name, dst_weights, size), 1.0)
    if (node in sources) != (node in destinations):
        raise ValueError(f"{node} may name itself in both {src_name} and {dst_name}, or in neither")
    own += sources.pop(node, 0.0) * destinations.pop(node, 0.0)
    return Mixing(node, own, sources, destinations, addressed=True)


def _static(topology: Topology, node: int, index: int) -> Mixing:
    mixing: Mixing | None = topology.mixings.get(index)
    if mixing is None:
        round = topology.schedule[index]
        destinations = dict.fromkeys(round.destinations(node), 1.0)
        mixing = Mixing(node, *round.weights(node), destinations, addressed=False)
        topology.mixings[index] = mixing
        if len(topology.schedule) == 1:
            topology.fixed_mixing = mixing
    return mixing
