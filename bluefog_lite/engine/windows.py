"""One-sided communication: a rank writes to or reads from a peer that makes no matching call.

A window has a *slot* for each in-neighbor, to which that neighbor can write at any time. A request,
such as a put, is an operation of two steps: the request itself, and the answer that it has taken
effect. The target's side of the operation starts when the request arrives.

The requests between two ranks for one window wait in a queue, and only the first one fetches its
payload. A target therefore holds at most one incoming payload for each slot.

Within a host, a write may instead be *posted*: it is one message, with no operation and no answer.
It counts as done once it is in the ring buffer, since the target polls before it reads a slot.

`p` is the scalar weight of the push-sum algorithm, which can travel with the values.
"""

import contextlib
import math
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch

from bluefog_lite.compute.buffer import NOTHING, Buffer
from bluefog_lite.engine.handle import AllOf, Handle
from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.slots import Request, Window, wake_first
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.engine.wire.frames import ONE_SIDED, OpKey, make_label
from bluefog_lite.engine.wire.link import PendingSend
from bluefog_lite.engine.wire.messages import Message
from bluefog_lite.errors import StallError

PUT, ACCUMULATE, GET, LOCK, UNLOCK = "win_put", "win_accumulate", "win_get", "win_mutex", "unlock"

_LONGEST_QUEUE = 8
_POSTED = "posted"  # This takes the place of the flag for the mutex, in a description.
_FREED, _READ = "window freed", "slot read"


class WindowServer:
    """Sends this rank's window requests and serves those of its peers. Any thread may call it.

    Attributes:
        tensors: The user's tensors that peers may read at any time, by window id.
        orphans: The windows of garbage-collected optimizers, which are yet to be freed.
    """

    def __init__(self, matcher: Matcher, progress: Progress) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.orphans: list[Window] = []
        self._matcher = matcher
        self._progress = progress
        self._windows: dict[str, Window] = {}
        matcher.control.on_disconnect.append(self._on_disconnect)
        matcher.control.on_loss.append(self._on_disconnect)
        matcher.control.subscribe(_FREED, self._on_freed)
        matcher.control.subscribe(_READ, self._on_read)

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Serve no request during a `with` block, so that peers never see a change half made."""
        return self._matcher.lock

    def add(self, window: Window) -> None:
        with self._matcher.lock:
            self._windows[window.id] = window
            self._matcher.serve = self._serve

    def free(self, window: Window) -> None:
        """Finish this rank's requests. The window is served until the neighbors free it too."""
        self.flush(window)
        with self._matcher.lock:
            window.is_freed = True
            for peer in window.neighbors:
                self._matcher.control.send(peer, _FREED, window=window.id)
            self._drop_if_unused(window)
        self._progress.continue_in_background()

    def report_read(self, window: Window, sources: Iterable[int]) -> None:
        """Tell these sources that their slots were read, which updates their `Window.unread`."""
        for peer in sources:
            self._matcher.control.send(peer, _READ, window=window.id)

    def request(
        self,
        window: Window,
        verb: str,
        weights: Mapping[int, float],
        payload: Buffer = NOTHING,
        p: float | None = None,
        mutex: bool = False,
    ) -> AllOf:
        """Start a request to each peer in `weights`, with that peer's weight.

        For a put or an accumulate, `p` is the push-sum weight to send. For a get, its value is
        ignored, and the peer's push-sum weight is stored too unless `p` is None. With `mutex`,
        each request waits for its slot's mutex.
        """
        with self._matcher.lock:
            parts = [
                self._send(window, verb, peer, payload, weight, p, mutex)
                for peer, weight in weights.items()
            ]
        self._progress.continue_in_background()
        return AllOf(parts)

    def post(
        self, window: Window, verb: str, peer: int, payload: Buffer, weight: float, p: float | None
    ) -> bool:
        """Post a put or an accumulate, or return False if it must be a request. Hold the lock.

        A peer that has answered before is known to read this rank's ring buffer.
        """
        matcher, unread = self._matcher, window.posted.get(peer)
        is_unusual = peer in matcher.dead or matcher.timeline or matcher.error
        if unread is None or window.outgoing[peer] or is_unusual:
            return False
        while unread and not unread[0].is_wanted:
            unread.popleft()
        if len(unread) >= _LONGEST_QUEUE:
            return False
        key = self._key_for(peer)
        label, count = make_label(key, f"{verb} {_POSTED} {window.id}"), matcher.counts[key] + 1
        sent = matcher.links[peer].post(label, count, _encode_p(p), payload, weight)
        matcher.counts[key] += bool(sent)
        if isinstance(sent, PendingSend):
            unread.append(sent)
        return bool(sent)

    def wait_for_room(self, window: Window, peers: Iterable[int]) -> None:
        """Wait until fewer than `_LONGEST_QUEUE` requests to each of these peers are pending."""
        for peer in peers:
            while True:
                with self._matcher.lock:
                    if len(window.outgoing[peer]) < _LONGEST_QUEUE:
                        break
                    first = window.outgoing[peer][0].operation
                self._progress.wait(first)

    def flush(self, window: Window | None = None) -> None:
        """Wait until this rank's requests have ended, for one window or for all."""
        with self._matcher.lock:
            windows = self._windows.values() if window is None else [window]
            queues = [queue for each in windows for queue in each.outgoing.values()]
            operations = [request.operation for queue in queues for request in queue]
        for operation in operations:
            self._progress.wait(operation)

    @contextlib.contextmanager
    def holding_mutexes(self, window: Window, peers: Iterable[int], local: bool) -> Iterator[None]:
        """Hold the local slots of these peers if `local`, or else this rank's slot on each peer.

        All ranks take mutexes in ascending order, which prevents deadlocks.
        """
        hold = self._hold_local if local else self._hold_remote
        with contextlib.ExitStack() as held:
            for peer in sorted(peers):
                held.enter_context(hold(window, peer))
            yield

    @contextlib.contextmanager
    def _hold_local(self, window: Window, sender: int) -> Iterator[None]:
        """Hold the mutex of the slot that this rank keeps for `sender`."""
        matcher, is_held = self._matcher, False
        deadline = matcher.clock() + self._progress.stalls.timeout

        def try_to_take() -> bool:  # This runs under the lock, so the sender cannot come between.
            nonlocal is_held
            if not is_held and sender not in window.held_by_senders:
                window.held_here[sender] += 1
                is_held = True
            return is_held or matcher.clock() > deadline

        try:
            self._progress.wait_until(try_to_take)
            if not is_held:
                text = f"rank {sender} has held its mutex at rank {matcher.rank} until the timeout"
                raise StallError(text, [sender])
            yield
        finally:
            with matcher.lock:
                window.held_here[sender] -= is_held
                self._retry_requests(window)

    @contextlib.contextmanager
    def _hold_remote(self, window: Window, owner: int) -> Iterator[None]:
        """Hold the mutex of the slot that `owner` keeps for this rank."""
        lock, is_held = self._matcher.lock, False
        with lock:
            window.wanted_there[owner] += 1
            granted = None if window.held_there[owner] else self._send(window, LOCK, owner)
        try:
            if granted is not None:
                granted.wait()
            with lock:
                window.held_there[owner] += 1
                is_held = True
            yield
        finally:
            with lock:
                window.held_there[owner] -= is_held
                window.wanted_there[owner] -= 1
                if not window.wanted_there[owner]:  # A LOCK that failed may still take effect.
                    self._send(window, UNLOCK, owner)
                self._retry_requests(window)

    def _retry_requests(self, window: Window) -> None:
        """Let the requests go on that were waiting for a mutex."""
        for queue in [*window.incoming.values(), *window.outgoing.values()]:
            wake_first(queue)
        self._matcher.advance()
        self._progress.continue_in_background()

    def _send(
        self,
        window: Window,
        verb: str,
        peer: int,
        payload: Buffer = NOTHING,
        weight: float = 1.0,
        p: float | None = None,
        mutex: bool = False,
    ) -> Handle[None]:
        """Start one request to one peer.

        A get with `mutex` fills a local slot, so its answer waits while the peer holds that slot.
        The header has no field for `p`, which travels in the otherwise unused `rows`.
        """

        def is_allowed() -> bool:
            return not (verb == GET and mutex and peer in window.held_by_senders)

        def use_answer(answer: Message) -> None:
            window.posted.setdefault(peer, deque())
            if verb == GET:
                window.fill_slot(answer, weight, None if p is None else _decode_p(answer))

        request = Request(window.outgoing[peer], is_allowed, use_answer)
        steps = [
            Exchange([(peer, payload, weight)], rows=_encode_p(p)),
            Exchange(sources=[peer], sink=request, substitute=(NOTHING, 0)),
        ]
        self._start(self._key_for(peer), f"{verb} {mutex:d} {window.id}", steps, request)
        return Handle(self._progress, request.operation)

    def _key_for(self, peer: int) -> OpKey:
        endpoint = self._matcher.router.endpoint
        return OpKey("", f"{ONE_SIDED}{endpoint(self._matcher.rank)} to rank {endpoint(peer)}")

    def _serve(self, message: Message) -> None:
        """Start the target's side of a request that has arrived.

        A LOCK, or a write with the mutex, waits while this rank holds the peer's slot here. A get
        with the mutex waits while this rank holds its slot on the peer.
        """
        verb, flag, window_id = message.description.split(" ", 2)
        peer, mutex = message.peer, flag == "1"
        if (window := self._windows.get(window_id)) is None:
            self._matcher.refuse_window_request(message)
            return
        if flag == _POSTED:
            self._write(window, verb, message)
            self._matcher.skip(message.op_id.key, None)
            return

        def is_allowed() -> bool:
            if verb == GET:  # The slot that a get fills is on the peer.
                return not (mutex and window.held_there[peer])
            return not ((mutex or verb == LOCK) and window.held_here[peer])

        answer = Exchange([(peer, NOTHING, 1.0)])
        carry_out = partial(self._carry_out, window, verb, answer)
        request = Request(window.incoming[peer], is_allowed, carry_out)
        steps = [Exchange(sources=[peer], sink=request, substitute=(NOTHING, 0)), answer]
        self._start(message.op_id.key, message.description, steps, request)

    def _start(self, key: OpKey, description: str, steps: list[Exchange], sink: Request) -> None:
        """Queue and start a request. No step waits for its payload, which may become a slot."""
        sink.queue.append(sink)
        task = Task(description, steps, peers_keep_payloads=True, on_end=sink.leave_queue)
        sink.operation = self._matcher.start(key, task)

    def _carry_out(self, window: Window, verb: str, answer: Exchange, message: Message) -> None:
        """Apply a request that has arrived. For a get, put this rank's values into the answer."""
        peer = message.peer
        if verb in (PUT, ACCUMULATE):
            self._write(window, verb, message)
        elif verb == GET:
            answer.sends, answer.rows = [(peer, window.read(), 1.0)], _encode_p(window.p)
        elif verb == LOCK:
            window.held_by_senders.add(peer)
        else:
            _release_sender_mutex(window, peer)

    def _write(self, window: Window, verb: str, message: Message) -> None:
        if verb == PUT:
            window.fill_slot(message, message.weight, _decode_p(message))
        else:
            window.accumulate(message, _decode_p(message), self._matcher.pool, self._matcher.mixer)

    def _on_read(self, peer: int, fields: Fields) -> None:
        if window := self._windows.get(fields["window"]):
            window.unread.discard(peer)

    def _on_freed(self, peer: int, fields: Fields) -> None:
        if window := self._windows.get(fields["window"]):
            window.users.discard(peer)
            self._drop_if_unused(window)

    def _on_disconnect(self, peer: int) -> None:
        for window in list(self._windows.values()):
            _release_sender_mutex(window, peer)
            window.users.discard(peer)
            window.unread.discard(peer)
            self._drop_if_unused(window)

    def _drop_if_unused(self, window: Window) -> None:
        if window.is_freed and not window.users:
            for slot in window.slots.values():
                slot.put(None)
            self._windows.pop(window.id, None)
            if not self._windows:
                self._matcher.serve = None


def _release_sender_mutex(window: Window, peer: int) -> None:
    window.held_by_senders.discard(peer)
    wake_first(window.outgoing[peer])


def _encode_p(p: float | None) -> int:
    """Pack the push-sum weight into the header's `rows` field. NaN stands for no weight."""
    return int.from_bytes(struct.pack("<d", math.nan if p is None else p), "little")


def _decode_p(message: Message) -> float | None:
    p: float = struct.unpack("<d", message.rows.to_bytes(8, "little"))[0]
    return None if math.isnan(p) else p
