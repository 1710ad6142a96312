"""Runs many ranks in one process, on the same engine as real ones."""

import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar, cast

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.frames import NOTICE
from bluefog_lite.engine.progress import Progress
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.runtime import generators, settings
from bluefog_lite.runtime.context import Context, Slot, slot
from bluefog_lite.runtime.gpus import Gpus
from bluefog_lite.runtime.job import NetworkBackend
from bluefog_lite.runtime.lifecycle import join, shutdown
from bluefog_lite.runtime.machines import Machines
from bluefog_lite.runtime.settings import Options
from bluefog_lite.simulation.faults import Fault, FaultyTransport, Saboteur
from bluefog_lite.simulation.in_process import Cancelled, Hub, InProcessTransport, Scheduler
from bluefog_lite.topology.families import whole_number
from bluefog_lite.transport.router import Router

_MOST_LINES = 64

Result = TypeVar("Result")


def simulate(
    fn: Callable[[], Result],
    n: int,
    *,
    ranks_per_machine: int | None = None,
    seed: int | None = None,
    faults: Iterable[Fault] | None = None,
) -> list[Result]:
    """Run a function on ``n`` simulated ranks in this process.

    Simulated ranks run the same engine as real ranks, and need no launcher. They start
    initialized, although ``fn`` may still call `init`. Each rank has its own torch, NumPy and
    Python random number generators, but all ranks share global variables.

    The ranks are threads that take turns, so they must wait for each other only through this
    library's operations. The first exception on any rank stops the other ranks, and is raised
    here with a note that names the rank.

    Args:
        fn: The function that each rank calls, without arguments.
        n: The number of ranks.
        ranks_per_machine: The number of consecutive ranks that count as one machine. By default,
            all ranks are on one machine, unless ``BLUEFOG_NODES_PER_MACHINE`` is set.
        seed: The seed of the job, from which the generators of each rank are seeded. By default,
            it is ``BLUEFOG_SEED`` if that is set, or else is derived from the state of torch's
            generator, which the simulation leaves unchanged.
        faults: The `Fault` objects to inject. With a list, even an empty one, the job runs as
            under ``on_failure="continue"``.

    Returns:
        The return values of ``fn``, ordered by rank. The value for a lost rank is None.

    Raises:
        MismatchError: The ranks are deadlocked. The error says what each rank is waiting for.

    Example:
        >>> def main():
        ...     return bf.allreduce(torch.tensor(float(bf.rank()))).item()
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    if ranks_per_machine is None:
        ranks_per_machine = settings.integer("BLUEFOG_NODES_PER_MACHINE", 1)
    else:
        ranks_per_machine = whole_number("ranks_per_machine", ranks_per_machine, 1)
    machines = Machines([0] * whole_number("n", n, 1), ranks_per_machine)
    callers = generators.get_state()
    if (seed := Options(seed=seed).seed) is None:
        seed = zlib.crc32(callers["torch"].numpy())
    try:
        return _Simulation(fn, machines, seed, faults).run()
    finally:
        generators.set_state(callers)


class _Simulation(Generic[Result]):
    def __init__(
        self,
        fn: Callable[[], Result],
        machines: Machines,
        seed: int,
        faults: Iterable[Fault] | None,
    ) -> None:
        self._fn = fn
        self._size = size = len(machines.of_rank)
        self._machines = machines
        self._seed = seed
        self._saboteur = None if faults is None else Saboteur(faults, size)
        self._scheduler = scheduler = Scheduler(size)
        scheduler.on_turn, scheduler.on_pause = self._restore_generators, self._keep_generators
        scheduler.on_standstill = self._report_standstill
        self._generators: dict[int, generators.RankGenerators] = {}
        self._contexts: dict[int, Context] = {}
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
        lost = self._saboteur.lost if self._saboteur else ()
        results = [None if rank in lost else self._results[rank] for rank in range(self._size)]
        return cast(list[Result], results)

    def _run_rank(self, rank: int) -> None:
        slot.set(Slot(lambda: self._join(rank)))
        try:
            self._scheduler.begin(rank)
            join(slot.get(), Options())
            self._generators[rank] = generators.RankGenerators(self._seed, rank)
            if self._saboteur is not None:
                self._saboteur.messages[rank] = 0
            self._results[rank] = self._fn()
            del self._generators[rank]
            shutdown()
        except Cancelled:
            pass
        except BaseException as error:
            if self._saboteur and rank in self._saboteur.lost:
                return
            if self._error is None:
                error.add_note(f"Raised on simulated rank {rank} of {self._size}.")
                if isinstance(error, BluefogError) and "wait for each other" in str(error):
                    error.add_note(self._who_waits(but=rank))
                self._error = error
            self._scheduler.cancel()
        finally:
            if self._saboteur is not None:
                self._saboteur.running.discard(rank)
            self._scheduler.pass_turn()

    def _keep_generators(self, rank: int) -> None:
        if rank in self._generators:
            self._generators[rank].save()

    def _restore_generators(self, rank: int) -> None:
        if rank in self._generators:
            self._generators[rank].restore()

    def _report_standstill(self) -> None:
        if self._error is None:
            self._error = MismatchError(f"the ranks wait for each other.\n{self._who_waits()}")
        self._scheduler.cancel()

    def _who_waits(self, but: int | None = None) -> str:
        lines = [
            f"rank {rank} "
            + ("has finished" if rank in self._results else f"waits {context.progress.waits_for()}")
            for rank, context in sorted(self._contexts.items())
            if rank != but
        ]
        return "\n".join(lines[:_MOST_LINES] + ["and so on"] * (len(lines) > _MOST_LINES))

    def _join(self, rank: int) -> Context:
        if self._joins[rank] == len(self._hubs):
            self._hubs.append(Hub(self._scheduler, self._size))
            self._hubs[-1].is_chatter = lambda head: head[0] == NOTICE
        hub = self._hubs[self._joins[rank]]
        self._joins[rank] += 1
        place = (hub, rank, self._share_memory)
        saboteur = self._saboteur
        router = Router(
            FaultyTransport(*place, saboteur) if saboteur else InProcessTransport(*place)
        )
        engine = Engine(rank, self._size, router, Pool(), Mixer(), self._scheduler.now)
        gpus = Gpus(rank, "the ranks are simulated")
        context = Context(
            NetworkBackend(), engine, Progress(engine, threaded=False), self._machines, gpus
        )
        context.seed = self._seed
        if saboteur is not None:
            saboteur.attach(context, hub, job=str(self._joins[rank]))
        self._contexts[rank] = context
        return context
