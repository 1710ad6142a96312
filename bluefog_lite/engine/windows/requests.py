"""Carries out the requests between windows, as their sender and as their target.

A request is an operation of two steps: the request, and the answer that it has taken effect. The
target's side is started by the request's arrival. Requests between two ranks for one window wait in
a line, and only the first fetches its payload. So a target holds at most one payload for each slot,
and a sender that has `_LONGEST_LINE` requests under way waits.
"""

import contextlib
import math
import struct
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.frames import ONE_SIDED
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.messages import Message
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.sinks import PIECE_BYTES
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.engine.windows.window import Window
from bluefog_lite.errors import BluefogError

PUT, ACCUMULATE, GET, LOCK, UNLOCK = "win_put", "win_accumulate", "win_get", "win_mutex", "unlock"
NOTHING = Buffer(EMPTY)

_LONGEST_LINE = 8
_FREED, _READ = "window freed", "slot read"


def _as_rows(p: float) -> int:
    """Push-sum's weight travels in the header, where a gather has its rows."""
    return int.from_bytes(struct.pack("<d", p), "little")


def _p_of(message: Message) -> float:
    p: float = struct.unpack("<d", message.rows.to_bytes(8, "little"))[0]
    return p


class _Turn:
    """A sink that takes a whole message once it is first in its line, and uses it when it `may`."""

    operation: Operation

    def __init__(
        self, line: "deque[_Turn]", may: Callable[[], bool], use: Callable[[Message], None]
    ) -> None:
        self.line = line
        self._may = may
        self._use = use
        self._is_fetching = False

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._message, self._pool = messages[0], pool

    def drain(self, mixer: Mixer) -> bool:
        message = self._message
        if self.line[0] is not self:
            return False
        if message.needs_window and not self._is_fetching:
            self._is_fetching = True
            message.fetch(self._pool.take(message.nbytes), PIECE_BYTES)
        if message.is_in_transit() or not self._may():
            return False
        self._use(message)
        return True

    def leave(self) -> None:
        self.line.remove(self)
        if self.line:
            self.line[0].operation.touch()


class Requests:
    """Hold the engine's lock, except for the methods that wait."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.engine = engine = progress.engine
        self._windows: dict[int, Window] = {}
        self._lines: defaultdict[int, defaultdict[tuple[int, bool], deque[_Turn]]]
        self._lines = defaultdict(lambda: defaultdict(deque))  # by window; peer, and whether ours
        engine.serve = self._serve
        engine.stalls.on_loss.append(self._forget)
        engine.stalls.listeners.update(dict.fromkeys((_FREED, _READ), self._hear))

    def add(self, window: Window) -> None:
        self._windows[window.number] = window
        self.engine.is_serving = True

    def free(self, window: Window) -> None:
        """It stays reachable until its neighbors have freed it too, after their last requests."""
        window.is_freed = True
        self._tell(window, window.neighbors, _FREED)
        self._drop_if_unused(window)

    def tell_of_reading(self, window: Window, sources: list[int]) -> None:
        self._tell(window, set(sources), _READ)

    def nudge(self, window: Window) -> None:
        """After a mutex has come free."""
        for line in self._lines[window.number].values():
            if line:
                line[0].operation.touch()
        self.engine.advance()

    def start(
        self,
        window: Window,
        verb: str,
        peer: int,
        payload: Buffer = NOTHING,
        weight: float = 1.0,
        p: float | None = None,
        mutex: bool = False,
    ) -> Handle[None]:
        """`p` is the sender's for a put or an accumulate; for a get, any number asks for it."""

        def may_fill_the_slot() -> bool:
            return not (verb == GET and mutex and peer in window.held_by_senders)

        def use_the_answer(answer: Message) -> None:
            if verb == GET:
                self._fill(window, answer, weight, None if p is None else _p_of(answer))

        turn = _Turn(self._lines[window.number][peer, True], may_fill_the_slot, use_the_answer)
        request = Exchange([(peer, payload, weight)], rows=_as_rows(math.nan if p is None else p))
        steps = [request, Exchange(sources=[peer], sink=turn)]
        key = f"{ONE_SIDED}{self.engine.rank} to rank {peer}"
        self._start(key, f"{verb} {window.number} {mutex:d}", steps, turn)
        return Handle(self.progress, turn.operation)

    def wait_for_room(self, window: Window, peer: int) -> None:
        while True:
            with self.engine.lock:
                line = self._lines[window.number][peer, True]
                if len(line) < _LONGEST_LINE:
                    return
                first = line[0].operation
            self.progress.wait(first)

    def wait_for_own(self, window: Window | None = None) -> None:
        """Until this rank's requests have taken effect or failed: for one window, or for all."""
        with self.engine.lock:
            numbers = list(self._lines) if window is None else [window.number]
            lines = [line for n in numbers for (_, ours), line in self._lines[n].items() if ours]
            operations = [turn.operation for line in lines for turn in line]
        for operation in operations:
            self.progress.wait(operation)

    def _start(self, key: str, description: str, steps: list[Exchange], turn: _Turn) -> None:
        turn.line.append(turn)
        task = Task(description, steps, gives_away=True, on_end=turn.leave)
        turn.operation = self.engine.start(key, task)

    def _serve(self, request: Message) -> None:
        (verb, number, mutex), peer = request.description.split(), request.peer
        if (window := self._windows.get(int(number))) is None:
            error = BluefogError("it has no such window")
            self.engine.forfeit(request.identity[0], Failure.raised(self.engine.rank, error))
            return
        answer = Exchange([(peer, NOTHING, 1.0)])

        def may() -> bool:
            if verb == GET:  # the slot is at the peer
                return mutex == "0" or not window.held_there[peer]
            return (mutex == "0" and verb != LOCK) or not window.held_here[peer]

        def carry_out(request: Message) -> None:
            p = None if math.isnan(_p_of(request)) else _p_of(request)
            if verb == PUT:
                self._fill(window, request, request.weight, p)
            elif verb == ACCUMULATE:
                values, release = request.keep()
                window.accumulate(self.engine, peer, values, request.weight, release)
                window.slots[peer].p += request.weight * (p or 0.0)
            elif verb == GET:
                answer.sends, answer.rows = [(peer, window.read(), 1.0)], _as_rows(window.p)
            elif verb == LOCK:
                window.held_by_senders.add(peer)
            else:
                self._let_go(window, peer)

        turn = _Turn(self._lines[window.number][peer, False], may, carry_out)
        steps = [Exchange(sources=[peer], sink=turn), answer]
        self._start(request.identity[0], request.description, steps, turn)

    def _fill(self, window: Window, message: Message, weight: float, p: float | None) -> None:
        slot, (values, release) = window.slots[message.peer], message.keep()
        slot.put(values, weight, release)
        slot.version += 1
        slot.p = slot.p if p is None else weight * p

    def _let_go(self, window: Window, peer: int) -> None:
        window.held_by_senders.discard(peer)
        if line := self._lines[window.number][peer, True]:
            line[0].operation.touch()

    def _tell(self, window: Window, peers: set[int], news: str) -> None:
        for peer in peers:
            self.engine.link(peer).notify({"type": news, "window": window.number})

    def _hear(self, peer: int, notice: dict[str, Any]) -> None:
        with contextlib.suppress(KeyError):
            window = self._windows[notice["window"]]
            (window.users if notice["type"] == _FREED else window.unread).discard(peer)
            self._drop_if_unused(window)

    def _forget(self, peer: int) -> None:
        for window in list(self._windows.values()):
            self._let_go(window, peer)
            window.users.discard(peer)
            self._drop_if_unused(window)

    def _drop_if_unused(self, window: Window) -> None:
        if window.is_freed and not window.users:
            for slot in window.slots.values():
                slot.put(None)
            self._windows.pop(window.number, None)
            self._lines.pop(window.number, None)
            self.engine.is_serving = bool(self._windows)
