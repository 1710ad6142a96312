"""The dissemination barrier, and the two things that are built on it.

In step k, a rank signals the rank 2^k places above it, and hears from the one 2^k places below. The
last step of each rank then depends on the first step of every other rank. So all ranks pass if
they describe the call in the same way, and all fail if any does not.

`agree` uses this to check that the ranks make the same call. `run_collective` uses it to commit a
collective in a job that goes on after a loss: no rank returns before all have the result, so the
survivors can retry together.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bluefog_lite.compute.buffer import NOTHING, Buffer
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Place, Retry, Task
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.view import View
from bluefog_lite.topology.families import powers_below

Build = Callable[[View], Task]  # The task must have equally many steps on all ranks.


def barrier_exchanges(
    rank: int, ranks: Sequence[int], value: Buffer | None = None
) -> list[Exchange]:
    """Return one rank's steps of a barrier. They also broadcast the first rank's `value`."""
    index, size, value = ranks.index(rank), len(ranks), value or NOTHING
    exchanges = []
    for distance in powers_below(size, 2):
        above, below = ranks[(index + distance) % size], ranks[index - distance]
        exchange = Exchange([(above, value, 1.0)], [below])
        if value.view and distance <= index < 2 * distance:  # That source has the value by now.
            exchange.sink = Place(lambda messages: [value])
        exchanges.append(exchange)
    return exchanges or [Exchange()]


def agree(call: Call, description: str, value: bytes = b"") -> bytes:
    """Wait for all ranks, and raise a `MismatchError` on all of them if their descriptions differ.

    Returns:
        The `value` of the first rank. It must be short, and equally long on all ranks.
    """

    def build(view: View) -> Task:
        buffer = Buffer(memoryview(bytearray(value)))
        exchanges = barrier_exchanges(call.engine.rank, view.job_ranks, buffer)
        return Task(description, exchanges, lambda: bytes(buffer.view))

    first: bytes = run_collective(call, build).collect()
    return first


def run_collective(call: Call, build: Build, local: bool = False) -> Handle[Any]:
    """Run a task among all live ranks of the group, or with `local` among those of this machine.

    After a rank is lost, `build` may be called again with the new view, on any thread.
    """
    group = call.group
    if not call.may_be_retried:
        return call.run(build(call.view))
    return call.proceed(call.start_attempts(partial(attempt_in_epoch, group, build, local)))


def attempt_in_epoch(group: Group, build: Build, local: bool, epoch: int) -> Task:
    """Return the task for the view of an epoch, followed by the barrier that commits it."""
    view = group.view_in(epoch)
    task, ranks = build(view), view.local if local else view.job_ranks
    finish = task.finish

    def finish_and_announce() -> Any:
        try:
            return finish() if finish else None
        finally:
            group.announce(view)

    for exchange in task.exchanges:
        exchange.substitute = None  # Nothing stands in for a lost rank: the collective restarts.
    task.retry = Retry(partial(attempt_in_epoch, group, build, local), ranks, len(task.exchanges))
    if not local:  # Other machines may not have had to retry, and would learn of the view later.
        task.finish = finish_and_announce
    task.exchanges = [*task.exchanges, *barrier_exchanges(group.engine.rank, ranks)]
    return task
