"""How the layers above describe an operation to the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.sinks import Sink

Send = tuple[int, Buffer, float]  # a peer, the payload, and the weight that the peer applies


@dataclass(slots=True)
class Exchange:
    """One step. It ends when the sink has had everything, and every payload is free again."""

    sends: Sequence[Send] = ()
    sources: Sequence[int] = ()
    sink: Sink | None = None
    rows: int = 0  # for the receiver, if the length may differ between ranks
    prepare: Callable[[], None] | None = None  # fills in what only earlier steps could tell


@dataclass(slots=True)
class Task:
    """Exchanges to run in order. A message goes from a step to the same step at its receiver."""

    description: str  # the kind of operation, a space, and all else that the ranks must agree on
    exchanges: Sequence[Exchange]
    finish: Callable[[], Any] | None = None  # makes the result, on the thread that asks for it
    undo: Callable[[], None] | None = None  # runs in its place after a failure
    lends_user_memory: bool = False  # a payload is not ours to keep once the call has returned
    gives_away: bool = False  # no step waits for its payloads to be free: the peer may keep them
    addressed: bool = False  # the user named the destinations, so each should want its message
    is_held: bool = False  # its sink waits for the user, until `Handle.resume_until`
    is_passive: bool = False  # peers need no background work of this rank for it
    advice: str = ""  # what to do when a source does not send
    on_end: Callable[[], None] | None = None  # runs under the engine's lock, whatever the outcome
    # From this step on, a peer that has failed is only left out, and noted with its Failure.
    commits_at: int | None = None
    left_out: dict[int, Any] | None = None
