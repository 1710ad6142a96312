"""`simulate`, which runs a function on many ranks in one process.

Each rank is a thread with its own engine and random number generators. The ranks take turns and
exchange messages through `in_process.py`, and `faults.py` injects failures.
"""

import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar, cast

from bluefog_lite.api.lifecycle import shutdown, start_rank
from bluefog_lite.arguments import whole_number
from bluefog_lite.backends.nccl.setup import Gpus
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.group.view import Machines
from bluefog_lite.runtime import generators, settings
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.state import Runtime, Slot, slot
from bluefog_lite.simulation.faults import Fault
from bluefog_lite.simulation.in_process import Cancelled, InProcessTransport, Network, Scheduler
from bluefog_lite.simulation.injector import FaultInjector, FaultyTransport
from bluefog_lite.transport.base import Router

_MAX_RANKS_DESCRIBED = 64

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
    Python random number generators, but all ranks share global variables, and torch's
    default dtype. Only a rank's own thread may call this library.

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
        The return values of ``fn``, ordered by rank. The value for a lost rank is None, unless it
        has returned.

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
    caller_state = generators.get_state()
    if (seed := Options(seed=seed).seed) is None:
        seed = zlib.crc32(caller_state["torch"].numpy())
    try:
        return _Simulation(fn, machines, seed, faults).run()
    finally:
        generators.set_state(caller_state)


class _Simulation(Generic[Result]):
    """One call of `simulate`: the threads of the ranks, their results and the first error."""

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
        self._scheduler = scheduler = Scheduler(size)
        self._injector = None if faults is None else FaultInjector(faults, size, scheduler)
        if self._injector is not None:
            self._injector.start_late = self._start_late
        scheduler.on_turn, scheduler.on_pause = self._restore_generators, self._save_generators
        scheduler.on_deadlock = self._report_deadlock
        self._generators: dict[int, generators.RankGenerators] = {}
        self._runtimes: dict[int, Runtime] = {}
        self._share_memory = settings.switch("BLUEFOG_SHARED_MEMORY", default=True)
        # Ranks may shut down and join again. The n-th join of every rank uses the n-th network.
        self._networks: list[Network] = []
        self._join_counts = dict.fromkeys(range(size), 0)
        self._threads: list[threading.Thread] = []
        self._results: dict[int, Result] = {}
        self._error: BaseException | None = None
        self._turned_away: BaseException | None = None  # It counts only if no rank finishes.

    def run(self) -> list[Result]:
        """Run all ranks to their end. Return their results, or raise the first error."""
        try:
            for rank in range(self._size):
                self._start(rank, rank)
        except BaseException:
            self._scheduler.cancel()
            raise
        finally:
            self._scheduler.pass_turn()
        try:
            for thread in self._threads:  # The list grows when a rank joins late.
                thread.join()
        finally:
            self._scheduler.cancel()  # after Ctrl-C, the ranks must not keep running
        if error := self._error or (None if self._results else self._turned_away):
            raise error
        results: list[Result | None] = [None] * self._size
        for process, result in self._results.items():
            if not (self._injector and process in self._injector.lost):
                results[self._runtimes[process].engine.rank] = result
        return cast(list[Result], results)

    def _start(self, rank: int, process: int) -> None:
        """Start a thread for a rank. `process` is the rank itself, unless it joins late."""
        thread = threading.Thread(target=self._run_rank, args=[rank, process], daemon=True)
        thread.start()
        self._threads.append(thread)

    def _start_late(self, rank: int) -> None:
        assert self._injector is not None
        process = self._scheduler.add()
        self._injector.rank_of[process] = rank
        self._injector.running.add(process)
        self._join_counts[process] = len(self._networks) - 1
        self._start(rank, process)

    def _run_rank(self, rank: int, process: int) -> None:
        """Join, call the user's function and shut down, on the rank's own thread."""
        slot.set(Slot(lambda: self._join(rank, process)))
        try:
            self._scheduler.wait_for_turn(process)
            if self._injector is not None and process not in self._injector.rank_of:
                return  # This rank is absent at first.
            start_rank(Options())
            self._generators[process] = generators.RankGenerators(self._seed, rank)
            if self._injector is not None:
                self._injector.counted.add(process)
            self._results[process] = self._fn()
            del self._generators[process]
            shutdown()
        except Cancelled:
            pass
        except BaseException as error:
            if self._injector and self._injector.has_dropped_out(process):
                if process not in self._injector.lost:
                    self._turned_away = error
                return
            if self._error is None:
                error.add_note(f"Raised on simulated rank {rank} of {self._size}.")
                if isinstance(error, BluefogError) and "wait for each other" in str(error):
                    error.add_note(self._describe_waits(omit=process))
                self._error = error
            self._scheduler.cancel()
        finally:
            if self._injector is not None:
                self._injector.running.discard(process)
            self._scheduler.pass_turn()

    def _save_generators(self, rank: int) -> None:
        if rank in self._generators:
            self._generators[rank].save()

    def _restore_generators(self, rank: int) -> None:
        if rank in self._generators:
            self._generators[rank].restore()

    def _report_deadlock(self) -> None:
        if self._error is None:
            self._error = MismatchError(f"the ranks wait for each other.\n{self._describe_waits()}")
        self._scheduler.cancel()

    def _describe_waits(self, omit: int | None = None) -> str:
        """Return one line for each rank but `omit`, which says what the rank is waiting for."""
        lines = []
        for process, runtime in sorted(self._runtimes.items()):
            if process != omit:
                waits = f"waits {runtime.engine.progress.describe_wait()}"
                state = "has finished" if process in self._results else waits
                lines.append(f"rank {runtime.engine.rank} {state}")
        if len(lines) > _MAX_RANKS_DESCRIBED:
            lines[_MAX_RANKS_DESCRIBED:] = ["and so on"]
        return "\n".join(lines)

    def _join(self, rank: int, process: int) -> Runtime:
        """Build a rank's engine and runtime. This replaces the rendezvous of a real job."""
        if self._join_counts[process] == len(self._networks):
            self._networks.append(Network(self._scheduler))
        network = self._networks[self._join_counts[process]]
        self._join_counts[process] += 1
        if self._injector is None:
            router = Router(InProcessTransport(network, process, self._share_memory))
        else:
            router = Router(FaultyTransport(network, process, self._share_memory, self._injector))
        engine = Engine(rank, self._size, router, Pool(), Mixer(), self._scheduler.now, False)
        gpus = Gpus(rank, "the ranks are simulated")
        runtime = Runtime(engine, NetworkBackend(), self._machines, gpus)
        runtime.seed = self._seed
        if self._injector is not None:
            self._injector.attach(runtime, process, job=str(self._join_counts[process]))
        self._runtimes[process] = runtime
        return runtime
