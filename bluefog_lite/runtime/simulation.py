"""Runs many ranks in one process, on the same engine as real ones."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.progress import Progress
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.context import Context, Slot, slot
from bluefog_lite.runtime.gpus import Gpus
from bluefog_lite.runtime.job import Job
from bluefog_lite.runtime.lifecycle import join, shutdown
from bluefog_lite.runtime.machines import Machines
from bluefog_lite.runtime.options import Options
from bluefog_lite.topology.families import whole_number
from bluefog_lite.transport.in_process import Cancelled, Hub, InProcessTransport, Scheduler
from bluefog_lite.transport.router import Router

Result = TypeVar("Result")


def simulate(fn: Callable[[], Result], n: int) -> list[Result]:
    """Runs `fn()` on n ranks in this process, and returns the results by rank.

    The ranks are initialized already; `fn` may call `init` all the same. They take turns, so they
    must not wait for each other by any means but this library's operations. The first exception
    on any rank stops the others, and is raised here with a note of its rank.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    return _Simulation(fn, whole_number("n", n, 1)).run()


class _Simulation(Generic[Result]):
    def __init__(self, fn: Callable[[], Result], size: int) -> None:
        self._fn = fn
        self._size = size
        self._scheduler = Scheduler(size)
        self._machines = Machines([0] * size, settings.integer("BLUEFOG_NODES_PER_MACHINE", 1))
        self._share_memory = settings.switch("BLUEFOG_SHARED_MEMORY", default=True)
        self._hubs: list[Hub] = []  # ranks may shut down and join again
        self._joins = [0] * size
        self._results: dict[int, Result] = {}
        self._error: BaseException | None = None

    def run(self) -> list[Result]:
        threads = []
        try:
            for rank in range(self._size):
                thread = threading.Thread(target=self._run_rank, args=[rank], daemon=True)
                thread.start()
                threads.append(thread)
        except BaseException:
            self._scheduler.cancel()
            raise
        finally:
            self._scheduler.pass_turn()
        try:
            for thread in threads:
                thread.join()
        finally:
            self._scheduler.cancel()  # after Ctrl-C
        if self._error is not None:
            raise self._error
        return [self._results[rank] for rank in range(self._size)]

    def _run_rank(self, rank: int) -> None:
        slot.set(Slot(lambda: self._join(rank)))
        try:
            self._scheduler.begin(rank)
            join(slot.get(), Options())
            self._results[rank] = self._fn()
            shutdown()
        except Cancelled:
            pass
        except BaseException as error:
            if self._error is None:
                error.add_note(f"Raised on simulated rank {rank} of {self._size}.")
                self._error = error
            self._scheduler.cancel()
        finally:
            self._scheduler.pass_turn()

    def _join(self, rank: int) -> Context:
        if self._joins[rank] == len(self._hubs):
            self._hubs.append(Hub(self._scheduler, self._size))
        hub = self._hubs[self._joins[rank]]
        self._joins[rank] += 1
        router = Router(InProcessTransport(hub, rank, self._share_memory))
        engine = Engine(rank, self._size, router, Pool(), Mixer(), self._scheduler.now)
        gpus = Gpus(rank, "the ranks are simulated")
        return Context(Job(), engine, Progress(engine, threaded=False), self._machines, gpus)
