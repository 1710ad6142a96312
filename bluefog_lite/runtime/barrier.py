"""The dissemination barrier: in step k, signal the rank 2^k above and hear from the one below.

Each rank's last step depends on every other's first. So if its description is the same on all
ranks they all pass, and if not they all fail. That is also how ranks check that they agree, and
how a global operation commits in a job that survives losses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.sinks import Place
from bluefog_lite.engine.task import Exchange, Redo, Task
from bluefog_lite.membership.view import View
from bluefog_lite.runtime.context import Call, Context
from bluefog_lite.topology.families import powers_below

Build = Callable[[View], Task]  # its tasks have equally many steps on all ranks


@guarded
def barrier() -> None:
    """Block until all ranks have called this function.

    With ``on_failure="continue"``, the barrier does not wait for ranks that have been lost.

    Raises:
        MismatchError: Another rank called a different operation at this point.
        PeerLostError: A rank that the barrier needs has left the job or died.
        StallError: A rank did not arrive before the timeout.

    Example:
        >>> arrived = []  # Simulated ranks share global variables.
        >>> def main():
        ...     arrived.append(bf.rank())
        ...     bf.barrier()
        ...     return len(arrived)
        >>> bf.simulate(main, 4)
        [4, 4, 4, 4]
    """
    with Call() as call:
        meet(call, "barrier")


def meet(call: Call, description: str, word: bytes = b"") -> bytes:
    """Returns the first rank's `word`, which is short and equally long on all ranks."""

    def build(members: View) -> Task:
        buffer = Buffer(memoryview(bytearray(word)))
        exchanges = barrier_exchanges(call.context.rank, members.ranks, buffer)
        return Task(description, exchanges, lambda: bytes(buffer.view))

    first: bytes = start_global(call, build, blocking=True).collect()
    return first


def barrier_exchanges(
    rank: int, ranks: Sequence[int], word: Buffer | None = None
) -> list[Exchange]:
    place, size, word = ranks.index(rank), len(ranks), word or Buffer(EMPTY)
    exchanges = []
    for distance in powers_below(size, 2):
        above, below = ranks[(place + distance) % size], ranks[place - distance]
        exchange = Exchange([(above, word, 1.0)], [below])
        if word.view and distance <= place < 2 * distance:  # that source has the first's by now
            exchange.sink = Place(lambda messages: [word])
        exchanges.append(exchange)
    return exchanges or [Exchange()]


def start_global(call: Call, build: Build, blocking: bool, local: bool = False) -> Handle[Any]:
    """Over all ranks, or the `local` ones. After a loss it may be built again, on any thread."""
    context = call.context
    if context.membership is None:
        return call.start(build(call.members), blocking)
    operation = launch_global(context, call.key, build, local)
    call.started = True
    if not blocking:
        context.progress.hand_over()
    return Handle(context.progress, operation)


def launch_global(context: Context, key: str, build: Build, local: bool = False) -> Operation:
    membership = context.membership
    assert membership is not None

    while True:
        membership.wait_until_settled()
        with context.engine.lock:
            if membership.is_settled():
                return membership.recovery.start_global(key, _attempt(context, build, local))


def _attempt(context: Context, build: Build, local: bool) -> Task:
    """The task for the latest members, followed by the barrier that commits it."""
    assert context.membership is not None
    members = context.membership.epochs[-1]
    task, ranks = build(members), members.near if local else members.ranks
    finish = task.finish

    def finish_and_tell() -> Any:
        try:
            return finish() if finish else None
        finally:
            context.tell_of(members)

    for exchange in task.exchanges:
        exchange.stand_in = None
    task.redo = Redo(partial(_attempt, context, build, local), ranks, len(task.exchanges))
    task.finish = finish_and_tell
    task.exchanges = [*task.exchanges, *barrier_exchanges(context.rank, ranks)]
    return task
