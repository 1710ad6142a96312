"""Questions from a *visitor*, a process that has claimed a rank but has not been admitted yet.

A visitor has no link and takes part in no operation. It knows the members only by their endpoints,
and its frames bypass the matcher. So nothing that it does, or fails to do, can hold up the job. It
must limit how much it asks for at once, and must itself give up on a member that does not answer.
"""

import itertools
import json
import logging
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.transport.base import MAX_BODY_BYTES, VISIT

logger = logging.getLogger(__name__)

_HEAD = struct.Struct("<B?QQ")  # VISIT, whether it is an answer, the question's number, all bytes.

Handler = Callable[[int, Any], bytes | memoryview]


@dataclass(eq=False)
class Answer:
    """The bytes that have arrived so far. A whole answer without any is a refusal."""

    data: bytearray = field(default_factory=bytearray)
    is_whole: bool = False


class Visits:
    """Sends this process's questions, and answers those of visitors."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher, self._numbers = matcher, itertools.count()
        self._handlers: dict[str, WeakMethod[Handler]] = {}
        self._awaited: WeakValueDictionary[int, Answer] = WeakValueDictionary()
        matcher.router.on_visit = self._receive

    def serve(self, subject: str, method: Handler) -> None:
        """Let a method answer. It gets the visitor's endpoint, and runs inside the engine."""
        self._handlers[subject] = WeakMethod(method)

    def ask(self, endpoint: int, subject: str, question: Any) -> Answer:
        """Send a short question as JSON. The answer is filled in for as long as it is kept."""
        number, answer = next(self._numbers), Answer()
        with self._matcher.lock:
            self._awaited[number] = answer
            self._send(endpoint, False, number, json.dumps([subject, question]).encode())
        return answer

    def _receive(self, endpoint: int, frame: bytes | bytearray) -> None:
        _, is_answer, number, nbytes = _HEAD.unpack_from(frame)
        if not is_answer:
            self._send(endpoint, True, number, self._answer(endpoint, frame[_HEAD.size :]))
        elif (answer := self._awaited.get(number)) is not None:
            answer.data += frame[_HEAD.size :]
            answer.is_whole = len(answer.data) == nbytes

    def _answer(self, endpoint: int, text: bytes | bytearray) -> bytes | memoryview:
        subject, question = json.loads(text)
        method = self._handlers[subject]() if subject in self._handlers else None
        try:
            return b"" if method is None else method(endpoint, question)
        except Exception as error:  # The script may be changing what the method reads.
            logger.info("a newcomer's question has been refused: %r", error)
            return b""

    def _send(self, endpoint: int, is_answer: bool, number: int, data: bytes | memoryview) -> None:
        if (transport := self._matcher.router.transport_to(endpoint)) is not None:
            head, view = _HEAD.pack(VISIT, is_answer, number, len(data)), memoryview(data)
            for start in range(0, len(view) or 1, MAX_BODY_BYTES):
                transport.send(endpoint, head, view[start : start + MAX_BODY_BYTES])
