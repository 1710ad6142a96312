"""The ways to carry out one allreduce."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from bluefog_lite.compute.buffer import as_tensor
from bluefog_lite.compute.mixing import KERNEL_TYPES, Factors, headroom
from bluefog_lite.engine.fusion import layout_for
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.algorithms import Step
from bluefog_lite.ops.algorithms.halving_doubling import doubling, doubling_sums, halving
from bluefog_lite.ops.averaging import average_task
from bluefog_lite.ops.blocks import Blocks, even_cuts
from bluefog_lite.ops.everyone import Attempt
from bluefog_lite.ops.host_gather import allgather_bytes
from bluefog_lite.ops.sliced import Sliced
from bluefog_lite.ops.summing import describe_sum, rescale, scale_for_mean, widened
from bluefog_lite.ops.weights import Mixing
from bluefog_lite.runtime.barrier import barrier_exchanges
from bluefog_lite.runtime.context import Call, Context
from bluefog_lite.runtime.job import Helpers
from bluefog_lite.transport.base import LONGEST_BODY

_ALL_TO_ALL_RANKS = 8


class Reduction:
    def __init__(
        self, context: Context, attempt: Attempt, average: bool, local: bool, how: str
    ) -> None:
        self._context = context
        self._everyone, self._operand, self._blocking, self._in_place = attempt
        self._wide = layout_for(widened(self._operand.layout.specs))
        self._average = average
        self._ranks = attempt.members.near if local else attempt.members.ranks
        self.member, self.members = self._ranks.index(context.rank), len(self._ranks)
        self._kind = f"allreduce{how} {describe_sum(self._operand, average)}"
        self._description = f"{self._kind} {self._operand.layout.text}"

    def by_the_fastest(self) -> Task:
        """docs/operations.md has these cases, and docs/performance.md the measurements."""
        machines, near = self._everyone.machines, self._everyone.near
        member, members, layout = self.member, self.members, self._operand.layout
        is_small, is_one_machine = self._wide.nbytes <= LONGEST_BODY, len(near) == members
        is_cheap_for_all = members == 2 or (
            is_small and is_one_machine and members <= _ALL_TO_ALL_RANKS
        )
        if is_cheap_for_all and all(dtype in KERNEL_TYPES for dtype, _ in layout.segments):
            return self._all_to_all()
        if is_small:
            return self.by(doubling_sums(member, members))
        if is_one_machine:
            return self._sliced([near])
        if len(machines) < members and self._wide.specs == layout.specs:
            return self._sliced(machines)
        return self.by(halving(member, members) + doubling(member, members))

    def by(self, steps: list[Step]) -> Task:
        engine, wide, members = self._context.engine, self._wide, len(self._ranks)
        work = self._operand.staged(wide)
        divisor = scale_for_mean(work, wide.segments, members, engine.mixer) if self._average else 1
        cuts = even_cuts(0, wide.nbytes, members)
        blocks = Blocks(work, cuts, self._ranks, engine.rank, wide.segments)
        return Task(
            self._description,
            blocks.exchanges(steps, divisor) or [Exchange()],
            lambda: self._operand.deliver(work, self._in_place, wide),
        )

    def natively(self, call: Call) -> Handle[Any]:
        """The library checks nothing, so the ranks compare their calls first."""
        context, wide, members = self._context, self._wide, len(self._ranks)
        mixer, work = context.engine.mixer, self._operand.staged(wide)

        helpers = Helpers(context.progress, partial(allgather_bytes, purpose="for an allreduce"))

        def reduce() -> Any:
            divisor = scale_for_mean(work, wide.segments, members, mixer) if self._average else 1
            start = 0
            for dtype, stop in wide.segments:
                flat: torch.Tensor = as_tensor(work.view[start:stop], dtype.to_real())
                context.job.allreduce(flat, helpers)
                start = stop
            rescale(work, wide.segments, 1.0, divisor, mixer)
            return self._operand.deliver(work, self._in_place, wide)

        with context.native_turn:
            comparing = barrier_exchanges(context.rank, self._ranks)
            handle = call.start(Task(self._description, comparing, reduce), True)
            handle.finish()
        return handle

    def _all_to_all(self) -> Task:
        """One neighbor average on the full graph."""
        rank, weight = self._context.rank, 1 / len(self._ranks) if self._average else 1.0
        others = [peer for peer in self._ranks if peer != rank]
        mixing = Mixing(
            rank, weight, dict.fromkeys(others, weight), dict.fromkeys(others, 1), False
        )
        engine = self._context.engine
        return average_task(
            engine, self._kind, self._operand, mixing, self._blocking, self._in_place
        )

    def _sliced(self, machines: Sequence[Sequence[int]]) -> Task:
        """Within each machine by shared memory, and between them by halving and doubling."""
        context, terms = self._context, len(self._ranks)
        near, lanes = self._everyone.near, min(map(len, machines))
        sliced = Sliced(context.engine, self._operand, near, lanes, self._blocking, self._in_place)
        scale = headroom(terms) if self._average else 1.0
        divisor = scale * terms if self._average else 1.0
        factors: Factors = ((scale,) * len(near), divisor if len(machines) == 1 else 1.0)
        machine = machines.index(near)
        steps = halving(machine, len(machines)) + doubling(machine, len(machines))
        if sliced.bounds is None:
            return sliced.task(self._description, factors, [Exchange() for _ in steps])
        owners = [ranks[near.index(context.rank)] for ranks in machines]
        cuts = even_cuts(0, len(sliced.lane.view), len(owners))
        blocks = Blocks(sliced.lane, cuts, owners, context.rank, sliced.segments)
        return sliced.task(self._description, factors, blocks.exchanges(steps, divisor))
