"""The dissemination barrier: in step k, signal the rank 2^k above and hear from the one below.

Each rank's last step depends on every other's first. So when its description is the same on all
ranks they all pass, and when it is not they all fail: this is also how ranks check that they agree.
"""

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.runtime.context import Call
from bluefog_lite.topology.families import powers_below


def meet(call: Call, description: str) -> None:
    rank, size = call.context.rank, call.context.size
    exchanges = [
        Exchange([((rank + distance) % size, Buffer(EMPTY), 1.0)], [(rank - distance) % size])
        for distance in powers_below(size, 2)
    ]
    call.start(Task(description, exchanges or [Exchange()]), blocking=True).wait()
