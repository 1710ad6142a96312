"""The control channel, which carries small JSON messages between ranks, outside any operation.

Stall diagnosis, windows, recovery and the optimizer all use it. A control message travels behind
all frames that were sent to the same peer before it.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.engine.wire.frames import CONTROL, OpId
from bluefog_lite.engine.wire.link import Links

Fields = dict[str, Any]

REJECTION, SKIP = "rejection", "skip"


class ControlChannel:
    """Sends control messages, and passes those that arrive to their handlers.

    Any thread may call its methods. Handlers and callbacks run one at a time, on whichever thread
    drives the engine, and must not block.

    Attributes:
        on_tick: Callbacks that run about four times a second.
        on_disconnect: Callbacks that get the rank of a peer that has died. They do not run if the
            job goes on without that peer.
        on_loss: Callbacks that get the rank of a peer that the job goes on without.
        on_view_change: Callbacks that run when the members of such a job begin to change.
    """

    def __init__(self, links: Links, lock: threading.RLock) -> None:
        self.on_tick: list[Callable[[], None]] = []
        self.on_disconnect: list[Callable[[int], None]] = []
        self.on_loss: list[Callable[[int], None]] = []
        self.on_view_change: list[Callable[[], None]] = []
        self._links = links
        self._lock = lock
        self._handlers: dict[str, Callable[[int, Fields], None]] = {}

    def subscribe(self, kind: str, handler: Callable[[int, Fields], None]) -> None:
        """Call `handler(peer, fields)` for each message of this kind. Other kinds are dropped."""
        self._handlers[kind] = handler

    def send(self, peer: int, kind: str, **fields: Any) -> None:
        body = memoryview(json.dumps([kind, fields]).encode())
        with self._lock:
            link = self._links[peer]
            link.transport.send(link.endpoint, bytes([CONTROL]), body)

    def reject(self, peer: int, op_id: OpId, failure: Failure, revoked: bool = False) -> None:
        """Tell a peer that this rank will send nothing more for an operation.

        With `revoked`, the payloads that this rank has already offered are invalid too.
        """
        self.send(peer, REJECTION, op_id=op_id, failure=asdict(failure), revoked=revoked)

    def connected_peers(self) -> list[int]:
        """Return the peers that this rank has communicated with so far."""
        with self._lock:
            return list(self._links)

    def dispatch(self, peer: int, frame: bytes | bytearray) -> None:
        """Pass a control frame that has arrived to the handler of its kind."""
        kind, fields = json.loads(frame[1:])
        if handler := self._handlers.get(kind):
            handler(peer, fields)
