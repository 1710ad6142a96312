"""The mean within each machine, and then a neighbor average between machines."""

from collections.abc import Iterable
from typing import Any, TypedDict, Unpack

from bluefog_lite.compute.mixing import factors
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.sinks import Mix
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.everyone import Attempt, start_on_everyone
from bluefog_lite.ops.gpu import neighbors
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.neighbor_allreduce import Weights
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.peers import one_spelling, round_of
from bluefog_lite.ops.sliced import Sliced
from bluefog_lite.ops.weights import Mixing, mixing_for
from bluefog_lite.runtime.context import Context
from bluefog_lite.runtime.membership.members import Members
from bluefog_lite.runtime.neighbors import machine_topology
from bluefog_lite.runtime.topologies import Topology

_KIND = "hierarchical_neighbor_allreduce"
_ARGUMENTS = ("src_machine_weights", "dst_machine_weights")


class Options(TypedDict, total=False):
    self_weight: float | None
    src_machine_weights: Weights | None
    dst_machine_weights: Weights | Iterable[int] | None
    enable_topo_check: bool
    round: int | None
    neighbor_machine_weights: Weights | None
    send_neighbor_machines: Weights | Iterable[int] | None


@guarded
def hierarchical_neighbor_allreduce(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Tensors:
    """As `neighbor_allreduce`, between the machines' means. All ranks of a machine get the result.

    Each byte crosses from one machine to another once. If the machines differ in size, the
    topology's weights are adjusted so that the mean over all ranks is kept. Weights that are given
    here are used as they are, and must be the same on all ranks of a machine.

    Args:
        tensor: A floating-point or complex tensor, or a list of them.
        name: Operations with different names may start in different orders on different ranks.
        self_weight: This machine's own weight. It comes together with `src_machine_weights`.
        src_machine_weights: `{machine: weight}`. Formerly `neighbor_machine_weights`.
        dst_machine_weights: `{machine: weight}` or a list. Formerly `send_neighbor_machines`.
        round: Which round of the machine topology this is. Needed only if that changes.
        enable_topo_check: Has no effect: peers are always checked.
    """
    handle: Handle[Tensors] = start_hierarchical(tensor, name, options, blocking=True)
    return handle.collect()


@guarded
def hierarchical_neighbor_allreduce_nonblocking(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Handle[Tensors]:
    """Starts `hierarchical_neighbor_allreduce`. The tensor may be overwritten at once."""
    return start_hierarchical(tensor, name, options, blocking=False)


def start_hierarchical(
    tensor: Any,
    name: str | None,
    options: Options,
    blocking: bool,
    topology: Topology | None = None,
) -> Handle[Any]:
    with call_for(tensor, name, blocking) as call:
        context, engine = call.context, call.context.engine
        between_machines = topology or machine_topology(context)
        if isinstance(call, GpuCall):
            mixing = _mixing(context, call.members, between_machines, **options)
            operand = Operand(engine, tensor)
            operand.require_averageable()
            return neighbors.start_hierarchical(call, _KIND, operand, mixing)

        def build(attempt: Attempt) -> Task:
            mixing = _mixing(context, attempt.members, between_machines, **options)
            return _task(engine, attempt, mixing)

        return start_on_everyone(call, tensor, build, blocking)


def _task(engine: Engine, attempt: Attempt, mixing: Mixing) -> Task:
    members, operand, blocking, _ = attempt
    operand.require_averageable()
    near, machines = members.near, dict(zip(members.machine_numbers, members.machines, strict=True))
    sliced = Sliced(engine, operand, near, min(map(len, members.machines)), blocking, False)
    between = Exchange()
    if sliced.bounds is not None:  # it deals with the owners of the same lane elsewhere
        lane, mean = near.index(engine.rank), engine.pool.take(len(sliced.lane.view))
        sliced.reduced = mean
        between.sends = [(machines[to][lane], mean, w) for to, w in mixing.destinations.items()]
        between.sources = [machines[source][lane] for source in mixing.sources]
        between.sink = Mix(sliced.lane, mean, mixing.position, mixing.factors, sliced.segments)
    uniform = factors([1 / len(near)] * len(near))
    task = sliced.task(f"{_KIND} {operand.layout.text}", uniform, [between])
    task.advice = "src_machine_weights here must mirror dst_machine_weights there."
    return task


def _mixing(
    context: Context,
    members: Members,
    topology: Topology,
    /,
    self_weight: Any = None,
    src_machine_weights: Any = None,
    dst_machine_weights: Any = None,
    enable_topo_check: bool = False,
    round: int | None = None,
    neighbor_machine_weights: Any = None,
    send_neighbor_machines: Any = None,
    **unknown: Any,
) -> Mixing:
    if unknown:
        raise TypeError(f"{_KIND} got an unexpected keyword argument {next(iter(unknown))!r}")
    sources = one_spelling(
        _ARGUMENTS[0], src_machine_weights, "neighbor_machine_weights", neighbor_machine_weights
    )
    destinations = one_spelling(
        _ARGUMENTS[1], dst_machine_weights, "send_neighbor_machines", send_neighbor_machines
    )
    machine, topology = (
        context.machines.of_rank[context.rank],
        topology.over(members.machine_numbers),
    )
    if self_weight is None and sources is None and destinations is None:
        # A machine of n ranks counts n times in the mean, so it moves 1/n as far: W becomes
        # I + (smallest / n)(W − I), which keeps the sum over ranks whenever W keeps the mean.
        share = min(map(len, members.machines)) / len(members.near)
        if share < 1:
            own, weights = topology.schedule[round_of(topology, round)].weights(machine)
            self_weight = 1 + share * (own - 1)
            sources = {source: share * weight for source, weight in weights.items()}
    mixing = mixing_for(topology, machine, round, self_weight, sources, destinations, _ARGUMENTS)
    return mixing.among(members.machine_numbers) if topology.is_healed else mixing
