"""Checks the ranks and weights that a call names, and works out one rank's row of the mixing.

A *node* is a vertex of a topology, so it is a group rank or the number of a machine. The *self
weight* is the one on the diagonal of W.
"""

import math
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from bluefog_lite.compute.mixing import factors
from bluefog_lite.engine.fast.path import Peers
from bluefog_lite.group.topology import Topology
from bluefog_lite.group.view import View


class Weights(NamedTuple):
    """The weight arguments of a call, still unchecked. If all are None, the topology decides."""

    own: Any = None
    sources: Any = None
    destinations: Any = None


NO_WEIGHTS = Weights()


class Mixing:
    """What one node sends and receives in one round, and how it weights what it has received.

    Args:
        sources: The weight of the tensor of each node to receive from.
        destinations: The nodes to send to, each with a factor by which it scales this tensor.
        addressed: Whether the user named the destinations, so that each should expect the data.
        job_ranks: The job rank of each node. If given, the attributes hold job ranks.

    Attributes:
        sources: The peers to receive from, in the order in which their tensors are summed.
        senders: The sources, and any other peers that send although their tensors are not wanted.
        position: The place of this node's own tensor in the sum.
        factors: The weights of all terms of the sum, and its divisor.
    """

    def __init__(
        self,
        node: int,
        self_weight: float,
        sources: Mapping[int, float],
        destinations: Mapping[int, float],
        addressed: bool,
        job_ranks: Sequence[int] | None = None,
    ) -> None:
        weights = {**sources, node: self_weight}
        order = sorted(weights)
        peer_of = int if job_ranks is None else job_ranks.__getitem__
        self.position = order.index(node)
        self.sources = self.senders = [peer_of(each) for each in order if each != node]
        self.factors = factors([weights[each] for each in order])
        self.destinations = {peer_of(each): weight for each, weight in destinations.items()}
        self.addressed = addressed
        self._node, self._weights = node, weights

    @cached_property
    def peers(self) -> Peers | None:
        """This mixing in the fast path's form, or None if any destination has a factor."""
        if any(weight != 1 for weight in self.destinations.values()):
            return None
        return Peers(tuple(self.destinations), tuple(self.sources), self.position, self.factors)

    def among(self, live: Container[int]) -> "Mixing":
        """Leave out the machines that are lost, and add their weights to the self weight."""
        sources = {peer: self._weights[peer] for peer in self.sources if peer in live}
        own = sum(weight for peer, weight in self._weights.items() if peer not in sources)
        destinations = {peer: w for peer, w in self.destinations.items() if peer in live}
        return Mixing(self._node, own, sources, destinations, self.addressed)


def mixing_for(
    topology: Topology,
    node: int,
    round: int | None,
    weights: Weights,
    job_ranks: Sequence[int] | None,
    argument_names: tuple[str, str] = ("src_weights", "dst_weights"),
) -> Mixing:
    """Return a node's mixing, from the user's weights if there are any, or from the topology."""
    if weights.own is None and weights.sources is None and weights.destinations is None:
        return _from_topology(topology, node, round, job_ranks)
    src_name, dst_name = argument_names
    if weights.own is None or weights.sources is None:
        text = f"self_weight and {src_name} must be given together"
        raise ValueError(text if weights.destinations is None else f"with {dst_name}, {text}")
    size = topology.schedule.size
    own = checked_weight("self_weight", weights.own)
    sources = checked_weights(src_name, weights.sources, size)

    if weights.destinations is None:
        edges = topology.schedule[topology.index_of(round)]
        neighbors = edges.weights(node)[1]
        others = sorted(sources.keys() - neighbors.keys())
        if topology.is_healed:  # The script's weights may still name ranks that were lost.
            own += sum(sources.pop(other) for other in others)
        elif others:
            raise ValueError(
                f"{src_name} names {others}, but the in-neighbors of {node} are "
                f"{sorted(neighbors)}. To average with others, give {dst_name} too."
            )
        destinations = dict.fromkeys(edges.destinations(node), 1.0)
        mixing = Mixing(node, own, sources, destinations, False, job_ranks)
        mixing.senders = _from_topology(topology, node, round, job_ranks).sources
        return mixing

    if isinstance(weights.destinations, Mapping):
        destinations = checked_weights(dst_name, weights.destinations, size)
    else:
        destinations = dict.fromkeys(checked_ranks(dst_name, weights.destinations, size), 1.0)
    if (node in sources) != (node in destinations):
        raise ValueError(f"{node} may name itself in both {src_name} and {dst_name}, or in neither")
    own += sources.pop(node, 0.0) * destinations.pop(node, 0.0)
    return Mixing(node, own, sources, destinations, True, job_ranks)


def machine_mixing(topology: Topology, round: int | None, weights: Weights, view: View) -> Mixing:
    """Return the mixing of this rank's machine with the other machines of a view."""
    topology = topology.over(view.machine_numbers)
    # A machine of n ranks counts n times in the mean over the ranks, so it must move 1/n as far.
    # W becomes I + (smallest / n)(W − I), which keeps that mean if W keeps the mean over machines.
    scale = min(map(len, view.machines)) / len(view.local)
    if scale < 1 and all(each is None for each in weights):
        own, sources = topology.schedule[topology.index_of(round)].weights(view.machine)
        weights = Weights(1 + scale * (own - 1), {each: scale * w for each, w in sources.items()})
    names = "src_machine_weights", "dst_machine_weights"
    mixing = mixing_for(topology, view.machine, round, weights, None, names)
    return mixing.among(view.machine_numbers) if topology.is_healed else mixing


def _from_topology(
    topology: Topology, node: int, round: int | None, job_ranks: Sequence[int] | None
) -> Mixing:
    index = topology.index_of(round)
    mixing: Mixing | None = topology.mixings.get(index)
    if mixing is None:
        edges = topology.schedule[index]
        destinations = dict.fromkeys(edges.destinations(node), 1.0)
        mixing = Mixing(node, *edges.weights(node), destinations, False, job_ranks)
        topology.mixings[index] = mixing
    return mixing


def checked_rank(argument: str, value: Any, size: int) -> int:
    try:
        rank = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} has {value!r} where a rank must be an integer") from None
    if not 0 <= rank < size:
        raise ValueError(f"{argument} names {rank}, but only 0 to {size - 1} exist")
    return rank


def checked_ranks(argument: str, values: Any, size: int) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise TypeError(f"{argument} must list ranks, not be a {type(values).__name__}")
    ranks = [checked_rank(argument, value, size) for value in values]
    if len(set(ranks)) < len(ranks):
        twice = next(rank for rank in ranks if ranks.count(rank) > 1)
        raise ValueError(f"{argument} names {twice} more than once")
    return ranks


def checked_weight(argument: str, value: Any) -> float:
    try:
        finite = math.isfinite(value)
    except (TypeError, ValueError):
        raise TypeError(f"{argument} has {value!r} where a weight must be a real number") from None
    if not finite:
        raise ValueError(f"{argument} has the weight {value}; it must be finite")
    return float(value)


def checked_weights(argument: str, weights: Any, size: int) -> dict[int, float]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"{argument} must map ranks to weights, not be a {type(weights).__name__}")
    ranks = checked_ranks(argument, weights, size)
    values = [checked_weight(argument, value) for value in weights.values()]
    return dict(zip(ranks, values, strict=True))
