"""Requests for another rank's state, which its script makes no call to answer.

The donor's engine answers, on whichever thread drives it.
"""

import io
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from bluefog_lite.engine.engine import Engine
from bluefog_lite.errors import JoinError
from bluefog_lite.group.group import Group

Message = dict[str, Any]

TRY_AGAIN: Message = {"try again": True}


def serve(engine: Engine, subject: str, method: Callable[[Message], Message]) -> None:
    """Answer requests with a method, for as long as its object exists."""
    reference = weakref.WeakMethod(method)

    def answer(request: bytes) -> memoryview:
        try:
            return _packed(method(_unpacked(request)) if (method := reference()) else {})
        except Exception as error:  # It concerns the rank that asks, and not this one's script.
            return _packed({"error": f"{type(error).__name__}: {error}"})

    engine.requests.serve(subject, answer)


def ask(engine: Engine, peer: int, subject: str, request: Message) -> Message:
    """Return a peer's answer, which is empty if the peer is lost or has nothing to give."""
    packed = _packed(request)
    while True:
        answer = _unpacked(engine.requests.ask(peer, subject, packed))
        if "try again" not in answer:
            return answer


def ask_as_newcomer(engine: Engine, donors: Iterable[int], subject: str, request: Message) -> Any:
    """Return the answer of the first donor that has one, or raise a `JoinError`."""
    for donor in donors:
        if answer := ask(engine, donor, subject, request):
            if "error" in answer:
                problem = f"rank {donor} cannot send its state: {answer['error']}"
                raise JoinError(f"rank {engine.rank} cannot join the job, as {problem}")
            return answer
    raise JoinError(f"rank {engine.rank} cannot join the job, as no live rank has {subject}")


def _packed(message: Message) -> memoryview:
    torch.save(message, stream := io.BytesIO())
    return stream.getbuffer()


def _unpacked(data: bytes) -> Message:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data else {}


def donors_for(group: Group, candidates: Iterable[int]) -> list[int]:
    """Return the group's other members among some job ranks, with this machine's first.

    The rest come in the order of a ring from this rank, so that different ranks ask different ones.
    """
    rank, near = group.engine.rank, group.full_view.local
    others = set(candidates).intersection(group.ranks) - {rank}
    return sorted(others, key=lambda each: (each not in near, (each - rank) % group.engine.size))
