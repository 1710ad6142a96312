"""Averages between ranks of one host, in native calls.

The shortcut sends the very messages that the engine would, so a peer need not take it too. Then it
expects the usual: that the next frame in each ring is the one it needs, and comes soon. Such a
frame is checked by one comparison, and read where it lies. Whatever else happens, the engine takes
the call over from the point that it has reached.

A large average takes it only if it blocks. A small one is sent at once, and then waits in
`engine.sent` until someone asks for it, or its frames come.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from bluefog_lite.compute.buffer import Buffer, address_of, bytes_of
from bluefog_lite.compute.mixing import CacheBypassTuner, Factors
from bluefog_lite.engine import frames
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.link import PendingSend
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.reentry import IN_ENGINE, OUTSIDE, this_thread
from bluefog_lite.engine.task import Task
from bluefog_lite.transport.base import TICKET

try:
    from bluefog_lite.engine import _fast_path

    MOST_PEERS = _fast_path.MOST_PEERS
except ImportError:
    MOST_PEERS = -1

_NOT_SENT, _SENT, _MIXED, _DONE = range(4)
_empty_like = torch.empty_like


@dataclass(frozen=True, slots=True)  # a named tuple is slower to read
class HeaderTemplate:
    """What stays the same for calls under one key, with one shape and type."""

    key: str
    head: bytes  # of its messages, but for the count
    nbytes: int
    kernel_type: int
    like: torch.Tensor | None  # of that shape and type, if its messages are inline
    description: str


@dataclass(slots=True)
class Unfinished:
    """A call whose messages have been sent."""

    payload: Buffer
    loans: list[PendingSend]
    result: torch.Tensor | None = None  # set if only the loans are left to wait for


class FastPath:
    """For one set of peers, all of them `can_serve`, and weights."""

    def __init__(
        self,
        progress: Progress,
        destinations: Sequence[int],
        sources: Sequence[int],
        position: int,
        factors: Factors,
        task_for: Callable[[HeaderTemplate, Unfinished], Task],
    ) -> None:
        """`task_for` describes a small average for the engine."""
        self.progress = progress
        self.engine = engine = progress.engine
        self.task_for = task_for
        self.route: _fast_path.Route | None = None
        self._destinations = destinations
        self._out = [engine.link(peer) for peer in destinations]
        self._in = [engine.link(peer) for peer in sources]
        self._weights = (position, *factors)
        self._backlog = engine.router.local_backlog()
        self._stores = CacheBypassTuner()

    @staticmethod
    def can_serve(progress: Progress, peers: Sequence[int]) -> bool:
        lanes = (progress.engine.router.transport(peer).lane(peer) for peer in peers)
        return len(peers) <= MOST_PEERS and all(lanes)

    def send(self, facts: HeaderTemplate, address: int) -> "Sent | None":
        """Starts a small average of the bytes at this address, unless the engine must."""
        engine, key = self.engine, facts.key
        with engine.lock:
            identity = key, (count := engine.counts.get(key, 0) + 1)
            is_usual = not (engine.early or engine.written_off or self._backlog or engine.error)
            route = (is_usual and self.route) or self._route_for(identity)
            if route is None or engine.make_operation is not Operation:  # for a timeline
                return None
            own = _fast_path.send_inline(
                route, facts.head, count, facts.nbytes, facts.kernel_type, address
            )
            if own is None:
                return None
            engine.counts[key] = count
            engine.history.append((identity, facts.description, self._destinations, None))
            sent = engine.sent[identity] = Sent(self, route, facts, identity, own)
        return sent

    def average(
        self, facts: HeaderTemplate, tensor: torch.Tensor
    ) -> torch.Tensor | Unfinished | None:
        """A large one, under the engine's lock. Unless it is done, its count is yet to be taken."""
        engine = self.engine
        key, head, nbytes, kernel_type = facts.key, facts.head, facts.nbytes, facts.kernel_type
        count = engine.counts.get(key, 0) + 1
        route = self._route_for((key, count))
        if route is None or engine.make_operation is not Operation:
            return None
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
        loan = frames.LOAN.pack(number) + TICKET.pack(*extent)
        threads, bypass_cache = engine.mixer.threads(), self._stores.bypass_cache(nbytes)
        out, start = result.data_ptr(), time.perf_counter()
        outcome = _fast_path.average_shared(
            route, head, count, nbytes, kernel_type, own, out, loan, threads, bypass_cache
        )
        self._stores.record(nbytes, time.perf_counter() - start)
        released, stage = divmod(outcome, 4)
        if stage == _DONE:
            engine.counts[key] = count
            engine.history.append(((key, count), facts.description, self._destinations, None))
            return result
        self.route = None  # a ring may have been missing
        if stage == _NOT_SENT:
            return None
        payload = payload or Buffer(bytes_of(tensor), tensor, extent)
        loans = [link.lend(payload, number) for link in self._out[released:]]
        return Unfinished(payload, loans, result if stage == _MIXED else None)

    def revoke(self, key: str, error: BaseException) -> None:
        """For a call that an interrupt has kept from reaching the engine. It may have lent."""
        engine = self.engine
        if engine.recovery is not None:
            engine.recovery.mind_interrupt()
        identity, failure = (key, engine.counts.get(key, 0) + 1), Failure.raised(engine.rank, error)
        for peer in self._destinations:
            engine.refuse(peer, identity, failure, revoked=True)

    def _route_for(self, identity: frames.Identity) -> "_fast_path.Route | None":
        """None if the call must go to the engine, as before that has connected the rings."""
        engine = self.engine
        if identity in engine.early or self._backlog or engine.error:
            return None
        if engine.written_off and any(link.is_cut for link in self._out + self._in):
            return None
        if self.route is None:
            out, into = (
                [(lane, link.account) for link in links if (lane := link.transport.lane(link.peer))]
                for links in (self._out, self._in)
            )
            destinations = tuple((*lane[:4], account) for lane, account in out if lane.outgoing)
            sources = tuple((*lane[:4], account) for lane, account in into if lane.incoming)
            if (len(destinations), len(sources)) == (len(self._out), len(self._in)):
                seconds = max((lane.spin_seconds for lane, _ in out + into), default=0.0)
                self.route = _fast_path.new_route(destinations, sources, *self._weights, seconds)
        return self.route


class Sent(Handle[torch.Tensor]):
    """A small average whose messages have gone. It gets an operation only if it needs one."""

    __slots__ = ("_call",)

    def __init__(
        self,
        shortcut: FastPath,
        route: "_fast_path.Route",
        facts: HeaderTemplate,
        identity: frames.Identity,
        own: bytes,
    ) -> None:
        self._call: tuple[FastPath, _fast_path.Route, HeaderTemplate, frames.Identity, bytes] | None
        self._call = shortcut, route, facts, identity, own
        self._result = None

    def receive(self, spin: bool) -> bool:
        """Finishes it, if its frames are next. Hold the engine's lock, as for `hand_over`."""
        assert self._call is not None
        shortcut, route, facts, identity, own = self._call
        head, nbytes, kernel_type = facts.head, facts.nbytes, facts.kernel_type
        engine, result = shortcut.engine, _empty_like(facts.like)  # type: ignore[arg-type]
        count, out = identity[1], result.data_ptr()
        if not _fast_path.receive_inline(route, head, count, nbytes, kernel_type, own, out, spin):
            return False
        self._result, self._operation, self._error, self._call = result, None, None, None
        del engine.sent[identity]
        return True

    def hand_over(self) -> Operation:
        assert self._call is not None
        shortcut, _, facts, identity, own = self._call
        engine, shortcut.route = shortcut.engine, None  # a ring may have been missing
        task = shortcut.task_for(facts, Unfinished(Buffer(memoryview(bytearray(own))), []))
        del engine.sent[identity]
        operation = engine.launch(engine.make_operation(engine, identity, task), lent=())
        super().__init__(shortcut.progress, operation)
        self._call = None
        return operation

    def is_done(self) -> bool:
        self._settle(spin=False)
        return super().is_done()

    def finish(self) -> None:
        self._settle(spin=True)
        super().finish()

    def wait(self) -> torch.Tensor:
        """It guards itself, since the decorator would add a twentieth to a small average."""
        state = this_thread.state
        if state.place is not OUTSIDE:
            return super().wait()
        try:
            state.place = IN_ENGINE
            return self.collect()
        finally:
            state.place = OUTSIDE

    def collect(self) -> torch.Tensor:
        if (call := self._call) is not None:
            with call[0].engine.lock:
                if self._call is not None:
                    self.receive(True)
        return super().collect() if self._result is None else self._result

    def _settle(self, spin: bool) -> None:
        """Those that were sent before it come first, as their frames do."""
        if (call := self._call) is not None:
            engine = call[0].engine
            with engine.lock:
                while self._call is not None:
                    first = next(iter(engine.sent.values()))
                    if not first.receive(spin and first is not self):
                        self.hand_over()
