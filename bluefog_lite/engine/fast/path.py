"""Starts calls of one step on the fast path, and hands those that it cannot finish to the engine.

A *small* tensor, of up to 64 KiB, is sent inline at once. The call then stays in
`Matcher.fast_calls` until its frames arrive or somebody waits for it. A *large* tensor takes the
fast path only if the call blocks, and peers read it from this rank's pool.

A call's id is a plain tuple here, which equals the `OpId` and is quicker to make.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from bluefog_lite.compute.buffer import Buffer, address_of, bytes_of
from bluefog_lite.compute.mixing import CacheBypassTuner, Factors
from bluefog_lite.engine.fast.header import HeaderTemplate
from bluefog_lite.engine.fast.tracing import Trace, Tracer
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.reentry import IN_ENGINE, OUTSIDE, this_thread
from bluefog_lite.engine.task import Task
from bluefog_lite.engine.timeline import Timeline
from bluefog_lite.engine.wire import frames
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.engine.wire.frames import OpId, OpKey
from bluefog_lite.engine.wire.link import Link, PendingSend
from bluefog_lite.transport.base import TICKET, RingPair

try:
    from bluefog_lite.engine.fast import _fast_path

    MOST_PEERS = _fast_path.MOST_PEERS
except ImportError:
    MOST_PEERS = -1  # Every call has more peers than this, so none takes the fast path.

# How far `_fast_path.average_shared` has come.
_NOT_SENT, _SENT, _SPOILED, _MIXED, _DONE, _STAGES = range(6)
_empty_like = torch.empty_like


@dataclass(slots=True)
class Unfinished:
    """A call whose messages the fast path has sent, and which the engine must finish."""

    payload: Buffer
    pending_sends: list[PendingSend]
    result: torch.Tensor | None = None  # Set if only the pending sends are left to wait for.


MakeTask = Callable[[Buffer], Task]  # It gets the payload that a small call has sent.


class Peers(NamedTuple):
    """Whom a call sends to and receives from, and what it does with the payloads.

    Attributes:
        position: This rank's index among the terms of the sum.
        factors: The weights of the sum, and its divisor. With a divisor of 0, each term is instead
            copied to the place in the result that its weight gives, or dropped for -1.
    """

    destinations: tuple[int, ...]
    sources: tuple[int, ...]
    position: int
    factors: Factors


class FastPath:
    """Runs the calls that have one set of same-host peers. Any thread may call its methods."""

    def __init__(self, matcher: Matcher, progress: Progress, peers: Peers) -> None:
        destinations, sources, position, factors = peers
        self.matcher = matcher
        self.progress = progress
        self.route: _fast_path.Route | None = None  # The ring buffers and weights, for C.
        self._destinations = destinations
        self._out = [matcher.links[peer] for peer in destinations]
        self._in = [matcher.links[peer] for peer in sources]
        self._weights = (position, *factors)
        self._backlog = matcher.router.local_backlog()  # The peers whose ring is full right now.
        self._tuner = CacheBypassTuner()  # Decides whether results are written past the CPU cache.
        self._timeline: Timeline | None = None  # The one that the route was made for.
        self._tracer: Tracer | None = None

    def start_small(
        self, template: HeaderTemplate, address: int, blocks: bool, make_task: MakeTask
    ) -> "SmallCall | None":
        """Start a call with the bytes at an address. Return None if the engine must do it.

        The cached route is used unchecked unless something is unusual: a message has come before
        its call, a rank is lost, a ring buffer is full, or a thread has failed. Then `_route_for`
        decides. `blocks` says that the caller will wait for the result at once. `make_task`
        returns the task with which the engine can finish the call.
        """
        matcher, key = self.matcher, template.key
        with matcher.lock:
            op_id = key, (count := matcher.counts.get(key, 0) + 1)
            is_unusual = (
                matcher.unexpected or matcher.links.have_changed or self._backlog or matcher.error
            )
            is_current = matcher.timeline is self._timeline and not is_unusual
            route = (is_current and self.route) or self._route_for(op_id)
            if route is None:
                return None
            own_copy = _fast_path.send_inline(
                route, template.head, count, template.nbytes, template.kernel_type, address
            )
            if own_copy is None:
                return None
            matcher.counts[key] = count
            matcher.history.append((op_id, template.description, self._destinations, None))
            trace = Trace(self._tracer, template, count, blocks) if self._tracer else None
            call = SmallCall(self, route, template, op_id, own_copy, trace, make_task)
            matcher.fast_calls[op_id] = call
        return call

    def run_large(
        self,
        template: HeaderTemplate,
        tensor: torch.Tensor,
        in_place: bool,
        start_in_engine: Callable[[Unfinished | None], Handle[torch.Tensor]],
    ) -> torch.Tensor | Handle[torch.Tensor]:
        """Return the result, or the handle from `start_in_engine` if it cannot be finished.

        After an exception such as Ctrl-C, the user may overwrite the tensor while peers still read
        it. The payload is therefore revoked.
        """
        matcher, key = self.matcher, template.key
        with matcher.lock:
            count = matcher.counts.get(key, 0) + 1
            try:
                outcome = self._try_large(template, count, tensor, in_place)
                return outcome if isinstance(outcome, torch.Tensor) else start_in_engine(outcome)
            except BaseException as error:
                if not matcher.has_started(op_id := OpId(key, count)):
                    # Peers may be reading the tensor, and no operation exists to revoke it.
                    matcher.policy.on_abort()
                    failure = Failure.raised(matcher.rank, error)
                    for peer in self._destinations:
                        matcher.control.reject(peer, op_id, failure, revoked=True)
                raise

    def _try_large(
        self, template: HeaderTemplate, count: int, tensor: torch.Tensor, in_place: bool
    ) -> torch.Tensor | Unfinished | None:
        """Send, mix, and wait for the destinations to finish reading, as far as possible.

        Returns:
            The result if all is done, None if nothing was sent, and otherwise what is left to do.
                Only in the first case is the count recorded here. Otherwise the engine records it.
        """
        matcher, pool = self.matcher, self.matcher.pool
        key, nbytes = template.key, template.nbytes
        route = self._route_for((key, count))
        if route is None:
            return None
        trace = Trace(self._tracer, template, count, blocks=True) if self._tracer else None
        address, payload = tensor.data_ptr(), None
        extent = pool.extent_at(address) if matcher.policy.can_revoke and not in_place else None
        if extent is None:  # Peers can read only the pool, so the tensor is copied there.
            payload = pool.take(nbytes)
            if (extent := payload.extent) is None:
                return None
            matcher.mixer.copy(payload.view, bytes_of(tensor))
            address = address_of(payload.view)
        like = template.like
        result = tensor if in_place else pool.tensor(like.shape, like.dtype, like.nbytes)
        number = next(matcher.links.send_numbers)
        body = frames.SEND_NUMBER.pack(number) + TICKET.pack(*extent)
        threads, bypass_cache = matcher.mixer.threads(), self._tuner.bypass_cache(nbytes)
        head, kernel, out = template.head, template.kernel_type, result.data_ptr()
        start = time.perf_counter()
        outcome = _fast_path.average_shared(
            route, head, count, nbytes, kernel, address, out, body, threads, bypass_cache
        )
        self._tuner.record(nbytes, time.perf_counter() - start)
        released, stage = divmod(outcome, _STAGES)  # So many destinations have read it.
        if stage == _DONE:
            matcher.counts[key] = count
            matcher.history.append(((key, count), template.description, self._destinations, None))
            if trace is not None:
                trace.write_end()
            return result
        self.route = None  # Make it anew, since it may lack a newer ring buffer.
        if stage == _NOT_SENT:
            return None
        payload = payload or Buffer(bytes_of(tensor), tensor, extent)
        if in_place and stage == _SPOILED:
            matcher.mixer.copy(bytes_of(tensor), payload.view)
        pending = [link.add_pending(payload, number) for link in self._out[released:]]
        return Unfinished(payload, pending, result if stage == _MIXED else None)

    def _route_for(self, op_id: tuple[OpKey, int]) -> "_fast_path.Route | None":
        """Return the route, building it if needed, or None if the engine must take this call.

        Ring buffers are made on first use, so the engine takes the first call to a new peer.
        """
        matcher = self.matcher
        if op_id in matcher.unexpected or self._backlog or matcher.error:
            return None
        if matcher.links.have_changed and any(link.is_closed for link in self._out + self._in):
            return None
        if self._timeline is not (timeline := matcher.timeline):
            self.route, self._timeline = None, timeline
            self._tracer = Tracer(timeline, [each.peer for each in self._in]) if timeline else None
        if self.route is None:
            out, into = list(map(_rings_of, self._out)), list(map(_rings_of, self._in))
            if all(rings.outgoing for rings in out) and all(rings.incoming for rings in into):
                destinations = tuple(map(_native_peer, self._out))
                sources = tuple(map(_native_peer, self._in))
                seconds = max((rings.spin_seconds for rings in out + into), default=0.0)
                times = self._tracer.times if self._tracer else None
                self.route = _fast_path.new_route(
                    destinations, sources, *self._weights, seconds, times
                )
        return self.route


def _rings_of(link: Link) -> RingPair:
    rings = link.transport.rings(link.endpoint)
    assert rings is not None
    return rings


def _native_peer(link: Link) -> "_fast_path.Peer":
    """Return the outgoing ring, wake-up socket, incoming ring, ticket addresses and counters."""
    return *_rings_of(link)[:4], link.counters


_Arguments = tuple[
    FastPath, "_fast_path.Route", HeaderTemplate, tuple[OpKey, int], bytes, Trace | None, MakeTask
]


class SmallCall(Handle[torch.Tensor]):
    """The handle of a small call that has been sent. It gets an operation only if needed.

    `_call` holds the constructor's arguments, since one tuple is quicker to store than seven
    attributes. It becomes None once the call is done or the engine has taken it over. `own_copy`
    is this rank's bytes as they were sent.
    """

    __slots__ = ("_call",)

    def __init__(
        self,
        fast_path: FastPath,
        route: "_fast_path.Route",
        template: HeaderTemplate,
        op_id: tuple[OpKey, int],
        own_copy: bytes,
        trace: Trace | None,
        make_task: MakeTask,
    ) -> None:
        self._call: _Arguments | None = (
            fast_path,
            route,
            template,
            op_id,
            own_copy,
            trace,
            make_task,
        )
        self._result = None

    def receive(self, spin: bool, result: torch.Tensor | None = None) -> bool:
        """Finish the call if its frames are next in the ring buffers, and return whether it did.

        With `spin`, busy-wait briefly for the frames. If `result` is given, it gets the result.
        The caller must hold the engine's lock.
        """
        assert self._call is not None
        fast_path, route, template, op_id, own, trace, _ = self._call
        head, nbytes, kernel_type = template.head, template.nbytes, template.kernel_type
        if result is None:
            result = _empty_like(template.like)
        count, out = op_id[1], result.data_ptr()
        if not _fast_path.receive_inline(
            route, head, count, nbytes, kernel_type, own, out, spin, template.start, template.stop
        ):
            return False
        self._result, self._operation, self._error, self._call = result, None, None, None
        del fast_path.matcher.fast_calls[op_id]
        if trace is not None:
            trace.write_end()
        return True

    def to_operation(self) -> Operation:
        """Let the engine finish the call. Hold the engine's lock."""
        assert self._call is not None
        fast_path, _, _, op_id, own, trace, make_task = self._call
        matcher = fast_path.matcher
        fast_path.route = None  # Make it anew, since it may lack a newer ring buffer.
        task = make_task(Buffer(memoryview(bytearray(own))))
        del matcher.fast_calls[op_id]
        make_operation = matcher.make_operation if trace is None else trace.continued_in
        operation = matcher.launch(make_operation(matcher, OpId(*op_id), task), sent=())
        super().__init__(fast_path.progress, operation)
        self._call = None
        return operation

    def overwrite(self, tensor: torch.Tensor) -> None:
        """Wait for the result, and write it to a contiguous tensor, unless it fails."""
        if (call := self._call) is not None:
            with call[0].matcher.lock:
                if self._call is not None and self.receive(True, tensor):
                    return
        self._finish_or_hand_to_engine(spin=True)
        result, self._result = self.collect(), tensor
        bytes_of(tensor)[:] = bytes_of(result)

    def is_done(self) -> bool:
        self._finish_or_hand_to_engine(spin=False)
        return super().is_done()

    def finish(self) -> None:
        self._finish_or_hand_to_engine(spin=True)
        super().finish()

    def wait(self) -> torch.Tensor:
        # This is `@guarded` written out, since the decorator would add 5% to a small average.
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
            with call[0].matcher.lock:
                if self._call is not None:
                    self.receive(True)  # True is `spin`.
        return super().collect() if self._result is None else self._result

    def _finish_or_hand_to_engine(self, spin: bool) -> None:
        """Receive the earlier calls first, because their frames are ahead in the ring buffers.

        `spin` applies only to those earlier calls. If this call's own frames are late, the engine
        does the waiting.
        """
        if (call := self._call) is not None:
            matcher = call[0].matcher
            with matcher.lock:
                while self._call is not None:
                    first = next(iter(matcher.fast_calls.values()))
                    if not first.receive(spin and first is not self):
                        self.to_operation()
