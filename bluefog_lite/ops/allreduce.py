"""The mean or the sum over all ranks."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch

from bluefog_lite.compute.buffer import as_tensor
from bluefog_lite.compute.mixing import Factors, headroom
from bluefog_lite.engine.fusion import layout_for
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.algorithms import Step
from bluefog_lite.ops.algorithms.halving_doubling import doubling, doubling_sums, halving
from bluefog_lite.ops.algorithms.ring import ring_allgather, ring_reduce_scatter
from bluefog_lite.ops.allgather import start_allgather
from bluefog_lite.ops.blocks import Blocks, even_cuts
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.sliced import Sliced
from bluefog_lite.ops.summing import describe_sum, rescale, scale_for_mean, widened
from bluefog_lite.runtime.barrier import barrier_exchanges
from bluefog_lite.runtime.context import Call, Context
from bluefog_lite.runtime.job import Helpers
from bluefog_lite.transport.base import LONGEST_BODY

Algorithm = Literal["auto", "halving_doubling", "ring", "native"]


def allreduce(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Tensors:
    """The mean over all ranks, or the sum. Every rank gets the same bits.

    Args:
        tensor: A tensor or a list of them. Integers can be summed, but not averaged.
        average: The mean, or else the sum.
        is_hierarchical_local: Over the ranks of this machine only.
        name: Operations with different names may start in different orders on different ranks.
        algorithm: "native" is MPI's or gloo's own. Such calls must come in one order on all ranks,
            and block even in the nonblocking twins.
    """
    handle: Handle[Tensors] = _start(tensor, average, is_hierarchical_local, name, algorithm, True)
    return handle.wait()


def allreduce_(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Tensors:
    """`allreduce` in place. If it raises, the tensor is as it was."""
    local = is_hierarchical_local
    handle: Handle[Tensors] = _start(tensor, average, local, name, algorithm, True, in_place=True)
    return handle.wait()


def allreduce_nonblocking(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Handle[Tensors]:
    """Starts `allreduce`. The tensor may be overwritten at once."""
    return _start(tensor, average, is_hierarchical_local, name, algorithm, False)


def allreduce_nonblocking_(
    tensor: Tensors,
    average: bool = True,
    is_hierarchical_local: bool = False,
    name: str | None = None,
    *,
    algorithm: Algorithm = "auto",
) -> Handle[Tensors]:
    """Starts `allreduce_`. Leave the tensor alone until the handle is done."""
    return _start(tensor, average, is_hierarchical_local, name, algorithm, False, in_place=True)


def _start(
    tensor: Any,
    average: bool,
    local: bool,
    name: str | None,
    algorithm: str,
    blocking: bool,
    in_place: bool = False,
) -> Handle[Any]:
    with Call(name) as call:
        context = call.context
        if algorithm not in get_args(Algorithm):
            raise ValueError(f"algorithm must be one of {get_args(Algorithm)}, not {algorithm!r}")
        if algorithm == "native" and local:
            raise ValueError('algorithm="native" is over all ranks: use "auto" within a machine')
        ranks = context.machines.ranks_beside(context.rank) if local else range(context.size)
        reduction = _Reduction(context, tensor, average, ranks, in_place)
        reduction.description += " within the machine" * local
        reduction.description += f" by {algorithm}" * (algorithm != "auto")
        if algorithm == "native" and context.job.has_allreduce:
            return reduction.natively(call)
        member, members = ranks.index(context.rank), len(ranks)
        if algorithm == "ring":
            steps = ring_reduce_scatter(member, members) + ring_allgather(member, members)
            task = reduction.by(steps)
        elif algorithm == "halving_doubling":
            task = reduction.by(halving(member, members) + doubling(member, members))
        else:
            task = reduction.by_the_fastest(blocking)
        return call.start(task, blocking)


class _Reduction:
    def __init__(
        self, context: Context, tensor: Any, average: bool, ranks: Sequence[int], in_place: bool
    ) -> None:
        self._context = context
        self._operand = Operand(context.engine, tensor, in_place)
        self._wide = layout_for(widened(self._operand.layout.specs))
        self._average = average
        self._ranks = ranks
        self._in_place = in_place
        self.description = f"allreduce {describe_sum(self._operand, average)}"

    def by_the_fastest(self, blocking: bool) -> Task:
        context, ranks = self._context, self._ranks
        member, members = ranks.index(context.rank), len(ranks)
        if self._wide.nbytes <= LONGEST_BODY:
            return self.by(doubling_sums(member, members))
        machines = context.machines
        near = machines.ranks_beside(context.rank)
        if len(near) == members:
            return self._sliced([near], blocking)
        if len(machines.members) < members and self._wide is self._operand.layout:
            return self._sliced(machines.members, blocking)
        return self.by(halving(member, members) + doubling(member, members))

    def by(self, steps: list[Step]) -> Task:
        engine, wide, members = self._context.engine, self._wide, len(self._ranks)
        work = self._operand.staged(wide)
        divisor = scale_for_mean(work, wide.segments, members, engine.mixer) if self._average else 1
        cuts = even_cuts(0, wide.nbytes, members)
        blocks = Blocks(work, cuts, self._ranks, engine.rank, wide.segments)
        return Task(
            self.description,
            blocks.exchanges(steps, divisor) or [Exchange()],
            lambda: self._operand.deliver(work, self._in_place, wide),
        )

    def natively(self, call: Call) -> Handle[Any]:
        """The library checks nothing, so the ranks compare their calls first."""
        context, wide, members = self._context, self._wide, len(self._ranks)
        mixer, work = context.engine.mixer, self._operand.staged(wide)

        def reduce() -> Any:
            divisor = scale_for_mean(work, wide.segments, members, mixer) if self._average else 1
            start = 0
            for dtype, stop in wide.segments:
                flat: torch.Tensor = as_tensor(work.view[start:stop], dtype.to_real())
                context.job.allreduce(flat, Helpers(context.progress, _allgather_bytes))
                start = stop
            rescale(work, wide.segments, 1.0, divisor, mixer)
            return self._operand.deliver(work, self._in_place, wide)

        with context.native_turn:
            handle = call.start(Task(self.description, barrier_exchanges(context), reduce), True)
            handle.finish()
        return handle

    def _sliced(self, machines: Sequence[Sequence[int]], blocking: bool) -> Task:
        """Within each machine by shared memory, and between them by halving and doubling."""
        context, terms = self._context, len(self._ranks)
        near, lanes = context.machines.ranks_beside(context.rank), min(map(len, machines))
        sliced = Sliced(context.engine, self._operand, near, lanes, blocking, self._in_place)
        scale = headroom(terms) if self._average else 1.0
        divisor = scale * terms if self._average else 1.0
        factors: Factors = ((scale,) * len(near), divisor if len(machines) == 1 else 1.0)
        machine = machines.index(near)
        steps = halving(machine, len(machines)) + doubling(machine, len(machines))
        if sliced.bounds is None:
            return sliced.task(self.description, factors, [Exchange() for _ in steps])
        owners = [ranks[near.index(context.rank)] for ranks in machines]
        cuts = even_cuts(0, len(sliced.lane.view), len(owners))
        blocks = Blocks(sliced.lane, cuts, owners, context.rank, sliced.segments)
        return sliced.task(self.description, factors, blocks.exchanges(steps, divisor))


def _allgather_bytes(mine: bytes) -> list[bytes]:
    with Call(among="for a native allreduce") as call:
        tensors = [torch.tensor(each, device="cpu") for each in ([len(mine)], list(mine))]
        lengths, joined = start_allgather(call, "allgather", tensors, blocking=True).wait()
    return [bytes(part.tolist()) for part in joined.split(lengths.tolist())]
