"""What all collectives on the host share, and two of them: broadcast and reduce-scatter."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import torch

from bluefog_lite.backends.algorithms import Blocks, halving, tree_broadcast
from bluefog_lite.backends.host import direct
from bluefog_lite.backends.layout import ALIGNMENT, even_cuts, layout_for
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import KERNEL_TYPES, Mixer, headroom
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Segment, Task
from bluefog_lite.errors import PeerLostError
from bluefog_lite.group.barrier import barrier_exchanges, run_collective
from bluefog_lite.group.group import Call
from bluefog_lite.group.view import View
from bluefog_lite.topology.families import powers_below


class Attempt(NamedTuple):
    """One attempt at a collective. It is repeated only after a rank is lost."""

    view: View
    # Whether the user's tensor stays unchanged, so that peers may read it in place.
    is_stable: bool
    in_place: bool  # Whether the task may write to the user's tensor.


def run_attempts(
    call: Call, operand: Operand, build: Callable[[Attempt], Task], local: bool = False
) -> Handle[Any]:
    """Run a collective on the user's tensors.

    If there may be a second attempt, the first must leave the input as it was. The attempts are
    then out of place, and only the final result is copied to the tensors.
    """
    if not call.may_be_retried:
        return call.run(build(Attempt(call.view, call.blocking, operand.in_place)))
    if not (call.blocking or operand.in_place):
        operand.keep()

    def build_out_of_place(view: View) -> Task:
        task = build(Attempt(view, is_stable=False, in_place=False))
        finish = task.finish

        def overwrite() -> Any:
            result = finish() if finish else None
            operand.overwrite_with([result] if isinstance(result, torch.Tensor) else result or [])
            return operand.given

        if operand.in_place:
            task.finish = overwrite
        return task

    return run_collective(call, build_out_of_place, local)


def broadcast(call: Call, operand: Operand, root: int) -> Handle[Any]:
    """Implement `Backend.broadcast` with two trees: between the machines, and then within each."""
    engine, nbytes = call.engine, operand.layout.nbytes
    rank, description = engine.rank, f"broadcast from rank {root} of {operand.layout.text}"
    if direct.applies_to(call, nbytes):
        return direct.broadcast(call, operand, root, description)

    def build(attempt: Attempt) -> Task:
        view, _, in_place = attempt
        if root not in view.job_ranks:
            call.require_peers()
            return Task(description, [Exchange()], partial(raise_for_a_lost_root, root))
        work = operand.staged() if rank == root else engine.pool.take(nbytes)

        def tree(ranks: Sequence[int], source: int, largest: int) -> list[Exchange]:
            """Return this rank's steps, padded to the length of a tree of `largest` ranks."""
            steps = []
            if rank in ranks:
                blocks = Blocks(work, even_cuts(nbytes, len(ranks)), ranks, rank)
                steps = blocks.exchanges(
                    tree_broadcast(blocks.index, len(ranks), ranks.index(source))
                )
            return steps + [Exchange() for _ in powers_below(largest, 2)[len(steps) :]]

        def finish() -> Any:
            return operand.given if rank == root and in_place else operand.deliver(work, in_place)

        leaders = [root if root in ranks else ranks[0] for ranks in view.machines]
        leader = leaders[view.machine_numbers.index(view.machine)]
        # The root of a tree hears from nobody, so a barrier compares the calls first.
        exchanges = barrier_exchanges(rank, view.job_ranks) + tree(leaders, root, len(leaders))
        exchanges += tree(view.local, leader, max(map(len, view.machines)))
        return Task(description, exchanges, finish)

    return run_attempts(call, operand, build)


def raise_for_a_lost_root(root: int) -> NoReturn:
    text = f"broadcast: its root, rank {root}, is lost. Take one of bf.live_ranks()."
    raise PeerLostError(text, [root])


def reduce_scatter(call: Call, operand: Operand, average: bool) -> Handle[Any]:
    """Implement `Backend.reduce_scatter`. Each rank's block holds its rows of all the tensors."""
    engine = call.engine
    description = f"reduce_scatter {operand.describe_sum(average)} {operand.layout.text}"
    can_be_mixed = all(dtype in KERNEL_TYPES for dtype, _ in operand.layout.segments)
    if can_be_mixed and direct.applies_to(call, operand.layout.nbytes):
        return direct.reduce_scatter(call, operand, average, description)

    def build(attempt: Attempt) -> Task:
        ranks = attempt.view.job_ranks
        index, size = ranks.index(engine.rank), len(ranks)
        splits = [each.detach().tensor_split(size) for each in operand.values()]
        parts = [[split[owner] for split in splits] for owner in range(size)]
        layouts = [layout_for(tuple((t.dtype, t.shape) for t in part)).widened for part in parts]
        padded_sizes = (each.nbytes + -each.nbytes % ALIGNMENT for each in layouts)
        cuts = list(accumulate(padded_sizes, initial=0))
        work, segments = engine.pool.take(cuts[-1]), []
        for owner, layout in enumerate(layouts):
            layout.pack(parts[owner], work.part(cuts[owner], cuts[owner + 1]), engine.mixer)
            stops = [cuts[owner] + stop for _, stop in layout.segments[:-1]] + [cuts[owner + 1]]
            segments += [(t, stop) for (t, _), stop in zip(layout.segments, stops, strict=False)]
        divisor = scale_for_mean(work, segments, size, engine.mixer) if average else 1
        blocks = Blocks(work, cuts, ranks, engine.rank, segments)
        pairs = zip(parts[index], operand.tensors, strict=True)
        results = [torch.empty(t.shape, dtype=t.dtype, device=like.device) for t, like in pairs]

        def finish() -> Any:
            layouts[index].unpack(work.part(cuts[index], cuts[index + 1]), results, engine.mixer)
            return results if operand.is_list else results[0]

        exchanges = blocks.exchanges(halving(index, size), divisor) or [Exchange()]
        return Task(description, exchanges, finish)

    return run_attempts(call, operand, build)


def scale_for_mean(work: Buffer, segments: Sequence[Segment], terms: int, mixer: Mixer) -> float:
    """Scale the values so that a sum of `terms` cannot overflow. Return the mean's divisor."""
    rescale(work, segments, headroom(terms), 1.0, mixer)
    return headroom(terms) * terms


def rescale(
    work: Buffer, segments: Sequence[Segment], factor: float, divisor: float, mixer: Mixer
) -> None:
    """Multiply all values in a buffer by `factor`, and divide them by `divisor`."""
    if factor == divisor:
        return
    start = 0
    for dtype, stop in segments:
        part = work.view[start:stop]
        mixer.mix(part, [part], ((factor,), divisor), dtype)
        start = stop
