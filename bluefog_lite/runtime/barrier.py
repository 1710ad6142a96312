"""The dissemination barrier: in step k, signal the rank 2^k above and hear from the one below.

Each rank's last step depends on every other's first. So if its description is the same on all
ranks they all pass, and if not they all fail. That is also how ranks check that they agree.
"""

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.engine.sinks import Place
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.runtime.context import Call, Context
from bluefog_lite.topology.families import powers_below


def barrier() -> None:
    """Returns when all ranks have called it."""
    with Call() as call:
        meet(call, "barrier")


def meet(call: Call, description: str, word: bytes = b"") -> bytes:
    """Returns rank 0's `word`, which is short and equally long on all ranks."""
    buffer = Buffer(memoryview(bytearray(word)))
    call.start(Task(description, barrier_exchanges(call.context, buffer)), blocking=True).wait()
    return bytes(buffer.view)


def barrier_exchanges(context: Context, word: Buffer | None = None) -> list[Exchange]:
    rank, size, word = context.rank, context.size, word or Buffer(EMPTY)
    exchanges = []
    for distance in powers_below(size, 2):
        exchange = Exchange([((rank + distance) % size, word, 1.0)], [(rank - distance) % size])
        if word.view and distance <= rank < 2 * distance:  # that source has rank 0's by now
            exchange.sink = Place(lambda parcels: [word])
        exchanges.append(exchange)
    return exchanges or [Exchange()]
