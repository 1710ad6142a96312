"""Windows on the user's tensors. `engine/windows.py` carries their requests and serves the peers.

Windows always use the host, even for CUDA tensors, so they are not part of `Backend`. Their methods
take the user's unchecked arguments, in which ranks are group ranks.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import NOTHING, Buffer, mark_changed
from bluefog_lite.compute.mixing import KERNEL_TYPES, factors
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.slots import Window
from bluefog_lite.engine.windows import GET
from bluefog_lite.engine.wire.frames import OpId, shorten
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.topology import Topology
from bluefog_lite.group.weights import checked_ranks, checked_weight, checked_weights

WINDOWS = "of the windows"  # Calls that create windows are numbered apart, under this scope.
_UNLOCKED = contextlib.nullcontext()


def open_window(
    call: Call,
    description: str,
    topology: Topology,
    dtype: torch.dtype,
    read: Callable[[], Buffer],
    zero_init: bool,
    survives_losses: bool = False,
) -> Window:
    """Create a window together with the other ranks. No rank returns before all can serve it.

    `read` returns a copy of the values that a neighbor's get receives. The window's id comes from
    the call's sequence number, so it is the same on all ranks.
    """
    group, engine = call.group, call.engine
    if group.membership is not None and not survives_losses:
        raise ValueError(
            "windows, and Bluefog's optimizers on them, cannot be used with "
            'on_failure="continue". Use DistributedOptimizer, whose "async_push_sum" can.'
        )
    sources = [group.ranks[rank] for rank in topology.sources(group.rank)]
    destinations = [group.ranks[rank] for rank in topology.destinations(group.rank)]
    window_id = str(OpId(call.key._replace(name="", epoch=0), engine.count(call.key) + 1))
    window = Window(window_id, dtype, sources, destinations, read, zero_init)
    engine.windows.add(window)
    try:
        agree(call, description)
    except BaseException:
        window.users.clear()  # No neighbor will free it, so it must be dropped at once.
        engine.windows.free(window)
        raise
    return window


class NeighborWeights:
    """Checks the ranks and weights that a call names for a window, and returns them by job rank.

    Weights are given as a dict, as a list that means 1 for each rank, or as None for all neighbors.
    """

    def __init__(self, group: Group, window: Window, name: str) -> None:
        self.group_rank = {peer: group.ranks.index(peer) for peer in window.neighbors}
        self._group = group
        self._window = window
        self._name = name

    def of_destinations(self, given: Any) -> dict[int, float]:
        return self._weights("dst_weights", given, self._window.destinations, "out-neighbors")

    def of_sources(self, argument: str, given: Any) -> dict[int, float]:
        return self._weights(argument, given, self._window.slots, "in-neighbors")

    def of_self(self, given: Any) -> float:
        return self._factor(checked_weight("self_weight", given))

    def peers(self, argument: str, given: Any, allowed: Collection[int], role: str) -> list[int]:
        """Check that the given group ranks are among the `allowed` peers, and return job ranks."""
        group = self._group
        ranks = checked_ranks(argument, given, group.size)
        if others := sorted(rank for rank in ranks if group.ranks[rank] not in allowed):
            raise ValueError(
                f"{argument} names {others}, but in the window {self._name!r} the {role} of rank "
                f"{group.rank} are {sorted(self.group_rank[peer] for peer in allowed)}"
            )
        return [group.ranks[rank] for rank in ranks]

    def _weights(
        self, argument: str, given: Any, allowed: Collection[int], role: str
    ) -> dict[int, float]:
        peers = allowed if given is None else self.peers(argument, given, allowed, role)
        if not isinstance(given, Mapping):
            return dict.fromkeys(peers, 1.0)
        weights = checked_weights(argument, given, self._group.size).values()
        return dict(zip(peers, map(self._factor, weights), strict=True))

    def _factor(self, weight: float) -> float:
        if self._window.dtype in KERNEL_TYPES:
            return weight
        if weight % 1:
            raise TypeError(
                f"the window {self._name!r} holds integers, so its weights must be whole"
            )
        return int(weight)


class TensorWindow:
    """The window that `win_create` makes. `with_p` says whether a call also applies to p."""

    def __init__(self, call: Call, name: str, tensor: torch.Tensor, zero_init: bool) -> None:
        self._group, self._engine, self._server = call.group, call.engine, call.engine.windows
        self._name, self._tensor = name, tensor
        self._shape, self._dtype = tensor.shape, tensor.dtype
        operand = Operand(call.engine, tensor, in_place=True)
        operand.describe_sum(average=False)  # This checks the dtype.
        description = f"win_create of {shorten(repr(name))}, {operand.layout.text}"
        self.window = open_window(
            call, description, call.group.topology, tensor.dtype, self._read, zero_init
        )
        self._server.tensors[self.window.id] = tensor
        self._checker = NeighborWeights(call.group, self.window, name)
        # The checked weights of the topology in force, for updates that give none.
        self._usual: dict[Topology, tuple[float, dict[int, float]]] = {}

    def free(self) -> None:
        """Give up this rank's part. A neighbor's later get reads the tensor as it is now."""
        del self._server.tensors[self.window.id]
        with contextlib.suppress(ValueError):  # If reading fails, a later get fails likewise.
            last = self._read()
            self.window.read = lambda: last
        self._server.free(self.window)

    def send(
        self, verb: str, tensor: Any, self_weight: Any, dst_weights: Any, mutex: bool, with_p: bool
    ) -> Handle[bool]:
        """Start a put or an accumulate, and scale `tensor` by `self_weight`."""
        window = self.window
        own = 1 if self_weight is None else self._checker.of_self(self_weight)
        weights = self._checker.of_destinations(dst_weights)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor must be a tensor, not {type(tensor).__name__}")
        operand = Operand(self._engine, tensor, in_place=own != 1)
        if (tensor.dtype, tensor.shape) != (self._dtype, self._shape):
            held, got = Operand(self._engine, self._tensor).layout.text, operand.layout.text
            raise ValueError(f"the window {self._name!r} holds {held}, but {verb} got {got}")
        self._server.wait_for_room(window, weights)
        with self._server.paused():  # No get may see the tensor half scaled.
            payload = operand.staged() if weights else NOTHING
            p = window.p if with_p else None
            rest = {
                peer: weight
                for peer, weight in weights.items()
                if mutex or not self._server.post(window, verb, peer, payload, weight, p)
            }
            handle = self._server.request(window, verb, rest, payload, p, bool(mutex))
            if own != 1:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().mul_(own)
                window.p *= own if with_p else 1
        return handle

    def get(self, src_weights: Any, mutex: bool, with_p: bool) -> Handle[bool]:
        weights = self._checker.of_sources("src_weights", src_weights)
        self._server.wait_for_room(self.window, weights)
        p = 1.0 if with_p else None
        return self._server.request(self.window, GET, weights, p=p, mutex=bool(mutex))

    def update(
        self, self_weight: Any, given: Any, reset: bool, clone: bool, mutex: bool, with_p: bool
    ) -> torch.Tensor:
        """Mix the slots into the tensor, as `win_update` describes. `given` are their weights.

        Without `self_weight`, all weights come from the topology.
        """
        window, timeline = self.window, self._engine.timeline
        if self_weight is None:
            own, weights = self._weights_of(self._group.topology)
        else:
            own, weights = self._checked(self_weight, given)
        self._engine.progress.poll_once()
        locked = self._server.holding_mutexes(window, weights, local=True) if mutex else _UNLOCKED
        with locked, self._server.paused():
            start = timeline.now() if timeline else 0
            result = self._mix(own, weights, clone)
            if timeline is not None:
                details = {"peers": sorted(weights), "bytes": len(weights) * result.nbytes}
                title = f"win_update {self._name!r}"
                timeline.span(
                    timeline.row_named("windows"), title, start, timeline.now(), **details
                )
            if with_p and not clone:
                window.p = own * window.p + sum(w * window.slots[r].p for r, w in weights.items())
            for source, slot in window.slots.items():
                slot.version = 0
                if reset and source in weights:
                    slot.put(None)
                    slot.p = 0.0 if with_p else slot.p
        return result

    def versions(self) -> dict[int, int]:
        self._engine.progress.poll_once()
        return {self._checker.group_rank[peer]: s.version for peer, s in self.window.slots.items()}

    def mutexes(self, ranks: Any, local: bool) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that holds the mutexes of the slots shared with these ranks.

        With `local`, those are their slots on this rank. Otherwise they are this rank's on them.
        """
        window = self.window
        peers = window.destinations
        if ranks is not None:
            peers = self._checker.peers("ranks", ranks, window.neighbors, "neighbors")
        return self._server.holding_mutexes(window, peers, local)

    def _checked(self, own: Any, given: Any) -> tuple[float, dict[int, float]]:
        return self._checker.of_self(own), self._checker.of_sources("neighbor_weights", given)

    def _weights_of(self, topology: Topology) -> tuple[float, dict[int, float]]:
        if topology not in self._usual:
            self._usual = {topology: self._checked(*topology.mean_weights(self._group.rank))}
        return self._usual[topology]

    def _operand(self) -> Operand:
        if (self._tensor.dtype, self._tensor.shape) != (self._dtype, self._shape):
            raise ValueError(
                f"the tensor of the window {self._name!r} has changed its shape or type"
            )
        return Operand(self._engine, self._tensor)

    def _read(self) -> Buffer:
        return self._operand().staged()

    def _mix(self, own: float, weights: dict[int, float], clone: bool) -> torch.Tensor:
        """Return own · tensor + Σ weight · slot, in place unless `clone` is set.

        A contiguous CPU tensor is read where it is. Any other is mixed in a copy, and copied back.
        """
        engine, operand = self._engine, self._operand()
        values = operand.own_bytes() if operand.is_plain else operand.staged()
        out = engine.pool.take(len(values.view)) if clone and operand.is_plain else values
        terms = self.window.terms(weights) | {engine.rank: (values.view, own)}
        inputs, scales = zip(*(terms[rank] for rank in sorted(terms)), strict=True)
        applied = factors(scales) if self._dtype in KERNEL_TYPES else (scales, 1.0)
        engine.mixer.mix(out.view, list(inputs), applied, self._dtype)
        if operand.is_plain and not clone:
            return mark_changed(self._tensor)
        result: torch.Tensor = operand.deliver(out, in_place=not clone)
        return result
