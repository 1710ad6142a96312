"""Requests that a peer answers without a matching call by its script, whatever their size.

A rank uses them to fetch a neighbor's model, or to hand over its own. A control message makes the
peer start its side of the operation, which receives the request and then sends the answer.
"""

from collections.abc import Callable

from bluefog_lite.compute.buffer import EMPTY, NOTHING, Buffer
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.task import Exchange, Place, Task
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.engine.wire.frames import REQUEST, OpKey
from bluefog_lite.engine.wire.messages import Message

Handler = Callable[[bytes], memoryview]


class Requests:
    """Sends this rank's requests and answers those of its peers. Any thread may call it."""

    def __init__(self, matcher: Matcher, progress: Progress) -> None:
        self._matcher = matcher
        self._progress = progress
        self._handlers: dict[str, Handler] = {}
        matcher.control.subscribe(REQUEST, self._on_request)

    def serve(self, subject: str, handler: Handler) -> None:
        """Answer the requests on a subject. The handler runs inside the engine, on any thread."""
        self._handlers[subject] = handler

    def ask(self, peer: int, subject: str, request: memoryview) -> bytes:
        """Return a peer's answer.

        It is empty if the peer is lost or does not know the subject, or if the request is empty.
        """
        matcher, inbox = self._matcher, [NOTHING]
        steps = [Exchange([(peer, self._pooled(request), 1.0)]), self._receive(peer, inbox)]
        with matcher.lock:
            matcher.policy.raise_if_stopped()
            matcher.control.send(peer, REQUEST, subject=subject)
            operation = matcher.start(self._key(matcher.rank, peer), Task(subject, steps))
        Handle(self._progress, operation).collect()
        return bytes(inbox[0].view)

    def _on_request(self, peer: int, fields: Fields) -> None:
        subject, inbox, answer = fields["subject"], [NOTHING], Exchange()

        def prepare() -> None:
            handler, request = self._handlers.get(subject), bytes(inbox[0].view)
            result = handler(request) if handler and request else EMPTY
            answer.sends = [(peer, self._pooled(result), 1.0)]

        # Until `prepare` has run, this placeholder marks the answer as still to come.
        answer.sends, answer.prepare = [(peer, NOTHING, 1.0)], prepare
        task = Task(subject, [self._receive(peer, inbox), answer])
        self._matcher.start(self._key(peer, self._matcher.rank), task)

    def _key(self, origin: int, target: int) -> OpKey:
        endpoint = self._matcher.router.endpoint
        return OpKey(name=f"{REQUEST} from {endpoint(origin)} to {endpoint(target)}")

    def _receive(self, peer: int, inbox: list[Buffer]) -> Exchange:
        def places(messages: list[Message]) -> list[Buffer]:
            inbox[0] = self._matcher.pool.take(messages[0].nbytes)
            return inbox

        return Exchange(sources=[peer], sink=Place(places), substitute=(NOTHING, 0))

    def _pooled(self, data: memoryview) -> Buffer:
        """Copy bytes to the pool, where a peer on the same host can read them in place."""
        buffer = self._matcher.pool.take(len(data))
        buffer.view[:] = data
        return buffer
