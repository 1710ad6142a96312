"""The ways to carry out an allreduce, and the hierarchical average, which shares one of them.

The docstring of `bf.allreduce` says when each way is chosen.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bluefog_lite.backends import advice, algorithms
from bluefog_lite.backends.algorithms import Blocks, Step
from bluefog_lite.backends.host import direct
from bluefog_lite.backends.host.averaging import average_task, run_average
from bluefog_lite.backends.host.collectives import Attempt, rescale, run_attempts, scale_for_mean
from bluefog_lite.backends.host.gathering import allgather_bytes
from bluefog_lite.backends.layout import even_cuts, segments_within
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import as_tensor, mark_changed
from bluefog_lite.compute.mixing import KERNEL_TYPES, Factors, factors, headroom
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Mix, Place, Task
from bluefog_lite.group.barrier import barrier_exchanges
from bluefog_lite.group.group import Call
from bluefog_lite.group.view import View
from bluefog_lite.group.weights import Mixing
from bluefog_lite.transport.base import MAX_BODY_BYTES

_native_lock = threading.Lock()  # The collectives of MPI and Gloo have no names to tell them apart.


def allreduce(
    call: Call, operand: Operand, average: bool, local: bool, algorithm: str
) -> Handle[Any]:
    """Implement `Backend.allreduce`."""
    where = " within the machine" if local else ""
    how = "" if algorithm == "auto" else f" by {algorithm}"
    kind = f"allreduce{where}{how} {operand.describe_sum(average)}"
    view = call.view
    may_be_direct = algorithm == "auto" and not local and call.group.membership is None
    if may_be_direct and _is_one_average(operand, view.job_ranks, view.local):
        mixing = direct.with_all(call.engine.rank, tuple(view.job_ranks), average)
        return run_average(call, kind, operand, mixing)
    new_reduction = partial(_Reduction, call.engine, operand, kind, average, local)
    if algorithm == "native" and call.group.native_allreduce is not None:
        return new_reduction(Attempt(call.view, True, operand.in_place)).run_natively(call)

    def build(attempt: Attempt) -> Task:
        reduction = new_reduction(attempt)
        if algorithm == "ring":
            return reduction.by_steps(algorithms.ring_allreduce)
        if algorithm == "halving_doubling":
            return reduction.by_steps(_halving_doubling)
        return reduction.by_the_fastest()

    return run_attempts(call, operand, build, local)


def hierarchical_average(
    call: Call, operand: Operand, mixing_in: Callable[[View], Mixing]
) -> Handle[Any]:
    """Implement `Backend.hierarchical_average`.

    Each machine's mean is cut into slices, as `_Slices` describes. The rank that owns a slice
    averages it with the owners of the same slice on the neighboring machines.
    """
    engine = call.engine

    def build(attempt: Attempt) -> Task:
        view, mixing = attempt.view, mixing_in(attempt.view)
        machines = dict(zip(view.machine_numbers, view.machines, strict=True))
        slices, between = _Slices(engine, operand, attempt, view.machines), Exchange()
        if slices.bounds is not None:
            index, mean = view.local.index(engine.rank), engine.pool.take(len(slices.own.view))
            slices.local_sum = mean
            destinations = mixing.destinations.items()
            between.sends = [(machines[to][index], mean, weight) for to, weight in destinations]
            between.sources = [machines[source][index] for source in mixing.sources]
            between.sink = Mix(slices.own, mean, mixing.position, mixing.factors, slices.segments)
        uniform = factors([1 / len(view.local)] * len(view.local))
        description = f"hierarchical_neighbor_allreduce {operand.layout.text}"
        task = slices.task(description, uniform, [between])
        task.advice = advice.MACHINE_WEIGHTS
        return task

    return run_attempts(call, operand, build)


def _is_one_average(operand: Operand, ranks: Sequence[int], local: Sequence[int]) -> bool:
    """Return whether the fastest way is a neighbor average on the complete graph."""
    is_small = operand.layout.widened.nbytes <= MAX_BODY_BYTES
    are_few = len(ranks) == 2 or (is_small and (len(ranks) == 1 or direct.are_few(ranks, local)))
    return are_few and all(dtype in KERNEL_TYPES for dtype, _ in operand.layout.segments)


def _halving_doubling(index: int, size: int) -> list[Step]:
    return algorithms.halving(index, size) + algorithms.doubling(index, size)


class _Reduction:
    """Builds the task for one attempt at an allreduce, over this machine's ranks if `local`."""

    def __init__(
        self,
        engine: Engine,
        operand: Operand,
        kind: str,
        average: bool,
        local: bool,
        attempt: Attempt,
    ) -> None:
        self._engine, self._operand, self._attempt = engine, operand, attempt
        self._average = average
        self._description = f"{kind} {operand.layout.text}"
        self._ranks = attempt.view.local if local else attempt.view.job_ranks
        self._wide = operand.layout.widened

    def by_the_fastest(self) -> Task:
        """Choose a way by the size of the tensors, and by the numbers of ranks and machines."""
        view, size, layout = self._attempt.view, len(self._ranks), self._operand.layout
        if _is_one_average(self._operand, self._ranks, view.local):
            return self._by_all_to_all()
        if self._wide.nbytes <= MAX_BODY_BYTES:
            return self.by_steps(algorithms.doubling_sums)
        if len(view.local) == size:
            return self._by_slices([view.local])
        if len(view.machines) < size and self._wide.specs == layout.specs:
            return self._by_slices(view.machines)
        return self.by_steps(_halving_doubling)

    def by_steps(self, algorithm: Callable[[int, int], list[Step]]) -> Task:
        """Run one of the algorithms in `algorithms.py` on a copy of the tensors."""
        engine, wide, size = self._engine, self._wide, len(self._ranks)
        work = self._operand.staged(wide)
        divisor = scale_for_mean(work, wide.segments, size, engine.mixer) if self._average else 1
        blocks = Blocks(work, even_cuts(wide.nbytes, size), self._ranks, engine.rank, wide.segments)
        return Task(
            self._description,
            blocks.exchanges(algorithm(blocks.index, size), divisor) or [Exchange()],
            lambda: self._operand.deliver(work, self._attempt.in_place, wide),
        )

    def run_natively(self, call: Call) -> Handle[Any]:
        """Use the allreduce of MPI or Gloo. It checks nothing, so a barrier compares the calls."""
        group, wide, size = call.group, self._wide, len(self._ranks)
        mixer, work = self._engine.mixer, self._operand.staged(wide)
        allgather = partial(allgather_bytes, group, purpose="for an allreduce")

        def reduce() -> Any:
            assert group.native_allreduce is not None
            divisor = scale_for_mean(work, wide.segments, size, mixer) if self._average else 1
            start = 0
            for dtype, stop in wide.segments:
                group.native_allreduce(as_tensor(work.view[start:stop], dtype.to_real()), allgather)
                start = stop
            rescale(work, wide.segments, 1.0, divisor, mixer)
            return self._operand.deliver(work, self._attempt.in_place, wide)

        with _native_lock:
            barrier = barrier_exchanges(self._engine.rank, self._ranks)
            handle = call.start(Task(self._description, barrier, reduce))
            handle.finish()
        return handle

    def _by_all_to_all(self) -> Task:
        engine, (_, is_stable, in_place) = self._engine, self._attempt
        mixing = direct.with_all(engine.rank, tuple(self._ranks), self._average)
        return average_task(engine, self._description, mixing, self._operand, is_stable, in_place)

    def _by_slices(self, machines: Sequence[Sequence[int]]) -> Task:
        """Reduce within each machine, and then each slice between machines.

        For a mean, the terms are scaled by `headroom`, a power of two that prevents overflow.
        """
        rank, size, local = self._engine.rank, len(self._ranks), self._attempt.view.local
        slices = _Slices(self._engine, self._operand, self._attempt, machines)
        scale = headroom(size) if self._average else 1.0
        divisor = scale * size if self._average else 1.0
        weights: Factors = ((scale,) * len(local), divisor if len(machines) == 1 else 1.0)
        steps = _halving_doubling(machines.index(local), len(machines))
        if slices.bounds is None:
            return slices.task(self._description, weights, [Exchange() for _ in steps])
        owners = [ranks[local.index(rank)] for ranks in machines]
        cuts = even_cuts(len(slices.own.view), len(owners))
        blocks = Blocks(slices.own, cuts, owners, rank, slices.segments)
        return slices.task(self._description, weights, blocks.exchanges(steps, divisor))


class _Slices:
    """Reduces within a machine in two steps, however many ranks it has.

    The buffer is cut into as many slices as the smallest machine has ranks, and the first ranks of
    each machine own one slice each. In the first step, every rank sends each slice to its owner,
    which sums them in one pass. In the last step, every rank copies each slice from its owner. In
    between, an owner may exchange its slice with the owners of that slice on other machines.

    Attributes:
        bounds: The byte range of this rank's slice, or None if it owns none.
        segments: The dtypes of this rank's slice.
        local_sum: Where the first step puts the machine's sum of this rank's slice.
        own: Where the last step expects the result for this rank's slice. It is `local_sum` unless
            the caller replaces that.
    """

    def __init__(
        self, engine: Engine, operand: Operand, attempt: Attempt, machines: Sequence[Sequence[int]]
    ) -> None:
        self._engine = engine
        self._operand = operand
        self._ranks = ranks = attempt.view.local
        self._in_place = attempt.in_place
        nbytes, count = operand.layout.nbytes, min(map(len, machines))
        cuts = even_cuts(nbytes, count)
        self._others = {ranks[index]: (cuts[index], cuts[index + 1]) for index in range(count)}
        self.bounds = self._others.pop(engine.rank, None)
        start, stop = self.bounds or (0, 0)
        self.segments = segments_within(operand.layout.segments, start, stop)
        if operand.is_plain and (attempt.is_stable or attempt.in_place):
            # Peers read from the pool. This rank's own slice has no readers, so it is not copied.
            self._input, self._work = operand.own_bytes(), engine.pool.take(nbytes)
            for rest in (slice(0, start), slice(stop, nbytes)):
                engine.mixer.copy(self._work.view[rest], self._input.view[rest])
        else:
            self._input = self._work = operand.staged()
        self.own = self.local_sum = self._work.part(start, stop)

    def task(self, description: str, weights: Factors, between: Sequence[Exchange]) -> Task:
        """Return the task, in which `weights` are those of this machine's ranks."""
        rank, operand, work = self._engine.rank, self._operand, self._work
        peers = [peer for peer in self._ranks if peer != rank]
        first = Exchange([(owner, work.part(*span), 1.0) for owner, span in self._others.items()])
        last = Exchange(sources=list(self._others))
        if self.bounds is not None:
            own = self.own if self._input is work else self._input.part(*self.bounds)
            first.sources = peers
            first.sink = Mix(self.local_sum, own, self._ranks.index(rank), weights, self.segments)
            last.sends = [(peer, self.own, 1.0) for peer in peers]
        task = Task(description, [first, *between, last])
        out = self._input if self._in_place else work
        places = [out.part(*span) for span in self._others.values()]
        last.sink = Place(lambda messages: places, is_user_memory=out is not work)
        if out is work:
            task.finish = lambda: operand.deliver(work, self._in_place)
        else:
            task.finish, task.undo = self._finish_in_place, self._undo_in_place
        return task

    def _finish_in_place(self) -> Any:
        """Copy this rank's slice of the result into the user's tensor, which has the others."""
        start, stop = self.bounds or (0, 0)
        self._engine.mixer.copy(self._input.view[start:stop], self.own.view)
        return mark_changed(self._operand.given)

    def _undo_in_place(self) -> None:
        """After a failure, restore the user's tensor from the copy that was made for sending."""
        for start, stop in self._others.values():
            self._engine.mixer.copy(self._input.view[start:stop], self._work.view[start:stop])
