"""The mean within each machine, and then a neighbor average between machines."""

from collections.abc import Iterable
from typing import Any, TypedDict, Unpack

from bluefog_lite.compute.mixing import factors
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.sinks import Mix
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.membership.view import View
from bluefog_lite.ops.everyone import Attempt, start_on_everyone
from bluefog_lite.ops.gpu import neighbors
from bluefog_lite.ops.gpu.calls import GpuCall, call_for
from bluefog_lite.ops.neighbor_allreduce import Weights
from bluefog_lite.ops.operand import Operand, Tensors
from bluefog_lite.ops.peers import one_spelling, round_of
from bluefog_lite.ops.sliced import Sliced
from bluefog_lite.ops.weights import Mixing, mixing_for
from bluefog_lite.runtime.context import Context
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
    """Average a tensor within each machine, and then between neighboring machines.

    All ranks must call this function. It blocks until this rank has its result. The means of the
    machines are combined as in `neighbor_allreduce`, over the machine topology (see
    `set_machine_topology`). All ranks of a machine get the same result, and each byte is sent to a
    neighboring machine only once.

    If the machines have different numbers of ranks, the topology's weights are adjusted to preserve
    the mean over all ranks. Weights that you pass are used unchanged, and must be the same on all
    ranks of a machine.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors. The shapes and dtypes
            must be the same on all ranks.
        name: An optional name that matches this call with the same call on the other ranks. Calls
            with different names may start in different orders on different ranks.
        self_weight: The weight of this machine's mean. Pass it together with `src_machine_weights`.
            By default, the weights come from the machine topology.
        src_machine_weights: A dict from each source machine to the weight of its mean. Without
            `dst_machine_weights`, the sources must be in-neighbors of this machine.
        dst_machine_weights: The machines to send to instead of the out-neighbors, as a dict from
            machine to weight, or as a list, which gives each machine the weight 1. It requires
            `self_weight` and `src_machine_weights`.
        round: The number of the current round, such as the training step. It is needed only if the
            machine topology changes from round to round.
        enable_topo_check: Accepted for compatibility with Bluefog, and ignored. Peers are always
            checked, at no extra cost.
        neighbor_machine_weights: The older name of `src_machine_weights`.
        send_neighbor_machines: The older name of `dst_machine_weights`.

    Returns:
        A new tensor with the shape, dtype and device of the input, or a list of such tensors if the
        input is a list.

    Raises:
        TypeError: The tensor is neither floating-point nor complex.
        ValueError: The weights are incomplete or invalid, or `round` is needed but missing.
        MismatchError: The ranks disagree on the shape or the dtype, or a source machine sent
            nothing to this machine.

    Example:
        The means of the two machines are 0.5 and 2.5.

        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     other = 1 - bf.machine_rank()
        ...     return bf.hierarchical_neighbor_allreduce(
        ...         x, self_weight=0.75, src_machine_weights={other: 0.25}
        ...     ).item()
        >>> bf.simulate(main, 4, ranks_per_machine=2)
        [1.0, 1.0, 2.0, 2.0]
    """
    handle: Handle[Tensors] = start_hierarchical(tensor, name, options, blocking=True)
    return handle.collect()


@guarded
def hierarchical_neighbor_allreduce_nonblocking(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Handle[Tensors]:
    """Start a `hierarchical_neighbor_allreduce` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result, and the input may be
    overwritten as soon as the call returns.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors.
        name: An optional name for the operation, as in `hierarchical_neighbor_allreduce`.
        **options: The weights and other keyword options of `hierarchical_neighbor_allreduce`.

    Returns:
        A `Handle`. Pass it to `wait` to get the result.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     handle = bf.hierarchical_neighbor_allreduce_nonblocking(x)
        ...     return bf.wait(handle).item()
        >>> bf.simulate(main, 4, ranks_per_machine=2)
        [1.5, 1.5, 1.5, 1.5]
    """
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
    members: View,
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
