"""How the layers above describe an operation to the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    stand_in: tuple[Buffer, int] | None = None  # the payload and the rows of a source that is lost


class Redo(NamedTuple):
    """For a task that starts again if a rank is lost before all others have their result."""

    build: Callable[[], "Task"]
    ranks: Sequence[int]  # that take part
    result_at: int  # the step from which this rank has its result, and only waits for theirs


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
    redo: Redo | None = None
