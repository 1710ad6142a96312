"""A blocking average between ranks of one host, in one native call.

It sends the very messages that the engine would, so a peer need not take it too. Then it expects
the usual: that the next frame in each ring is the one it needs, and comes soon. Such a frame is
checked by one comparison, and read where it lies. Whatever else happens, the engine takes the call
over from the point that it has reached.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from bluefog_lite.compute.buffer import Buffer, address_of, bytes_of
from bluefog_lite.compute.mixing import Factors
from bluefog_lite.compute.stores import StoreChoice
from bluefog_lite.engine import frames
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.link import MESSAGE_COST, Loan
from bluefog_lite.engine.operation import Operation
from bluefog_lite.transport.base import LONGEST_BODY, TICKET

try:
    from bluefog_lite.engine import _shortcut

    MOST_PEERS = _shortcut.MOST_PEERS
except ImportError:
    MOST_PEERS = -1

_NOT_SENT, _SENT, _MIXED, _DONE = range(4)


class Facts(NamedTuple):
    """What stays the same for calls under one key, with one shape and type."""

    description: str
    label: bytes
    nbytes: int
    kernel_type: int


@dataclass(slots=True)
class Unfinished:
    """A call whose messages have been sent. Its count is for the engine to take."""

    payload: Buffer
    loans: list[Loan]
    result: torch.Tensor | None = None  # set if only the loans are left to wait for


class Shortcut:
    """For one set of peers, all of them `can_serve`, and weights. Hold the engine's lock."""

    def __init__(
        self,
        engine: Engine,
        destinations: Sequence[int],
        sources: Sequence[int],
        position: int,
        factors: Factors,
        addressed: bool,
    ) -> None:
        self._engine = engine
        self._destinations = destinations
        self._out = [engine.link(peer) for peer in destinations]
        self._in = [engine.link(peer) for peer in sources]
        self._position = position
        self._factors = factors
        self._addressed = addressed
        self._route: _shortcut.Route | None = None
        self._stores = StoreChoice()

    @staticmethod
    def can_serve(engine: Engine, peers: Sequence[int]) -> bool:
        lanes = (engine.router.transport(peer).lane(peer) for peer in peers)
        return len(peers) <= MOST_PEERS and all(lanes)

    def average(
        self, key: str, facts: Facts, tensor: torch.Tensor
    ) -> torch.Tensor | Unfinished | None:
        """Of a contiguous CPU tensor that is not empty. None if nothing was sent."""
        engine = self._engine
        description, label, nbytes, kernel_type = facts
        count = engine.counts.get(key, 0) + 1
        if engine.make_operation is not Operation:  # a timeline is being written
            return None
        if engine.written_off and any(link.is_cut for link in self._out + self._in):
            return None
        route = self._route or self._find_route()
        if route is None or (key, count) in engine.early or engine.router.is_busy_locally():
            return None
        kind = frames.INLINE if nbytes <= LONGEST_BODY else frames.SHARED
        head = frames.HEADER.pack(kind, self._addressed, len(label), 0, count, nbytes, 0, 1.0)
        outcome: torch.Tensor | Unfinished | None
        if kind == frames.SHARED:
            outcome = self._shared(route, head + label, facts, tensor)
            if type(outcome) is not torch.Tensor:
                self._route = None  # a ring may have been missing
                return outcome
        else:
            cost = nbytes + MESSAGE_COST
            for link in self._out:
                if link.credit < cost:
                    return None
            outcome = torch.empty_like(tensor)
            own, out = tensor.data_ptr(), outcome.data_ptr()
            stage = _shortcut.average(
                route, head + label, b"", own, out, nbytes, kernel_type, 1, False
            )
            if stage == _NOT_SENT:
                return None
            for link in self._out:
                link.credit -= cost
                link.bytes_sent += nbytes
            if stage == _SENT:
                return Unfinished(Buffer(bytes_of(tensor), tensor), [])
            for link in self._in:
                link.repay(nbytes)
        engine.counts[key] = count
        engine.history.append(((key, count), description, self._destinations, None))
        return outcome

    def revoke(self, key: str, error: BaseException) -> None:
        """For a call that an interrupt has kept from reaching the engine. It may have lent."""
        engine = self._engine
        identity, failure = (key, engine.counts.get(key, 0) + 1), Failure.raised(engine.rank, error)
        for peer in self._destinations:
            engine.refuse(peer, identity, failure, revoked=True)

    def _shared(
        self, route: "_shortcut.Route", head: bytes, facts: Facts, tensor: torch.Tensor
    ) -> torch.Tensor | Unfinished | None:
        engine, nbytes = self._engine, facts.nbytes
        own, payload = tensor.data_ptr(), None
        extent = engine.pool.extent_at(own)
        if extent is None:
            payload = engine.pool.take(nbytes)
            if (extent := payload.extent) is None:
                return None
            engine.mixer.copy(payload.view, bytes_of(tensor))
            own = address_of(payload.view)
        result = engine.pool.tensor(tensor.shape, tensor.dtype, nbytes)
        number = next(engine.loan_numbers)
        start = time.perf_counter()
        released, stage = divmod(
            _shortcut.average(
                route,
                head,
                frames.LOAN.pack(number) + TICKET.pack(*extent),
                own,
                result.data_ptr(),
                nbytes,
                facts.kernel_type,
                engine.mixer.threads(),
                self._stores.bypass_cache(nbytes),
            ),
            4,
        )
        self._stores.record(nbytes, time.perf_counter() - start)
        if stage == _NOT_SENT:
            return None
        for link in self._out:
            link.bytes_sent += nbytes
        if stage == _DONE:
            return result
        payload = payload or Buffer(bytes_of(tensor), tensor, extent)
        loans = [link.lend(payload, number) for link in self._out[released:]]
        return Unfinished(payload, loans, result if stage == _MIXED else None)

    def _find_route(self) -> "_shortcut.Route | None":
        """None until the engine has connected the rings."""
        out = [link.transport.lane(link.peer) for link in self._out]
        into = [link.transport.lane(link.peer) for link in self._in]
        destinations = tuple(lane[:4] for lane in out if lane and lane.outgoing)
        sources = tuple(lane[:4] for lane in into if lane and lane.incoming)
        if len(destinations) == len(out) and len(sources) == len(into):
            seconds = max((lane.spin_seconds for lane in out + into if lane), default=0.0)
            self._route = (destinations, sources, self._position, *self._factors, seconds)
        return self._route
