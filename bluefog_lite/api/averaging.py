"""The weighted averages: with neighbors, between machines, and with one partner.

`neighbor_allreduce` and its nonblocking variant are the most common calls. Without options, they
try the fast path first, and do the work of `@guarded` by hand, as the decorator would add 5%.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack

from bluefog_lite.api.calls import begin
from bluefog_lite.backends.host.one_step import repeat
from bluefog_lite.backends.operand import Operand, Tensors
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import IN_ENGINE, OUTSIDE, guarded, this_thread
from bluefog_lite.group.group import Group
from bluefog_lite.group.weights import Mixing, Weights, checked_rank, checked_weight, machine_mixing
from bluefog_lite.runtime.state import resolve, slot

SourceWeights = Mapping[int, float] | None
DestinationWeights = Mapping[int, float] | Iterable[int] | None


class Options(TypedDict, total=False):
    self_weight: float | None
    src_weights: SourceWeights
    dst_weights: DestinationWeights
    enable_topo_check: bool
    round: int | None
    neighbor_weights: SourceWeights
    send_neighbors: DestinationWeights


class MachineOptions(TypedDict, total=False):
    self_weight: float | None
    src_machine_weights: SourceWeights
    dst_machine_weights: DestinationWeights
    enable_topo_check: bool
    round: int | None
    neighbor_machine_weights: SourceWeights
    send_neighbor_machines: DestinationWeights


_KIND = "neighbor_allreduce"
# The names of the source and the destination weights, each with its name in older Bluefog scripts.
_RANK_NAMES = {"src_weights": "neighbor_weights", "dst_weights": "send_neighbors"}
_MACHINE_NAMES = {
    "src_machine_weights": "neighbor_machine_weights",
    "dst_machine_weights": "send_neighbor_machines",
}


def neighbor_allreduce(
    tensor: Tensors,
    *,
    name: str | None = None,
    group: Group | None = None,
    **options: Unpack[Options],
) -> Tensors:
    """Return the weighted average of this rank's tensor and the tensors of its in-neighbors.

    All ranks must call this function, even a rank that has no neighbors in this round. It blocks
    until this rank has its result. On rank i, the result is::

        self_weight * x_i + Σ_j src_weights[j] * d_ji * x_j

    Here x_j is the tensor of rank j, and d_ji is `dst_weights[i]` on rank j, which is 1 by default.
    If you pass no weights, they come from the topology (see `set_topology`). Weights are never
    renormalized. A rank that names itself in both `src_weights` and `dst_weights` adds its own
    tensor times both weights.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors. The shapes and dtypes
            must match those of the neighbors. A list is sent as one message.
        self_weight: The weight of this rank's tensor. Pass it together with `src_weights`.
        src_weights: A dict from each source rank to the weight of its tensor. Without
            `dst_weights`, the sources may be any subset of the in-neighbors.
        dst_weights: The ranks to send to instead of the out-neighbors, as a dict from rank to
            weight, or as a list, which gives each rank the weight 1. It requires `self_weight` and
            `src_weights`, and allows any ranks as sources and destinations.
        round: The number of the current round, such as the training step. It is needed only if the
            topology changes from round to round.
        enable_topo_check: Accepted for compatibility with Bluefog, and ignored. Peers are always
            checked, at no extra cost.
        neighbor_weights: The older name of `src_weights`.
        send_neighbors: The older name of `dst_weights`.

    Returns:
        A new tensor with the shape, dtype and device of the input, or a list of such tensors if the
        input is a list.

    Raises:
        TypeError: The tensor is neither floating-point nor complex.
        ValueError: The weights are incomplete or invalid, or `round` is needed but missing.
        MismatchError: A source called another operation, sent another shape or dtype, or sent
            nothing to this rank.

    Example:
        On a ring, each rank takes the mean of its own value and those of its two neighbors.

        >>> def main():
        ...     bf.set_topology("ring")
        ...     return bf.neighbor_allreduce(torch.tensor(3.0 * bf.rank())).item()
        >>> bf.simulate(main, 4)
        [4.0, 3.0, 6.0, 5.0]

        With explicit weights, each rank can instead average with only the rank before it.

        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     source, destination = (bf.rank() - 1) % 4, (bf.rank() + 1) % 4
        ...     return bf.neighbor_allreduce(
        ...         x, self_weight=0.5, src_weights={source: 0.5}, dst_weights=[destination]
        ...     ).item()
        >>> bf.simulate(main, 4)
        [1.5, 0.5, 1.5, 2.5]
    """
    is_bare = name is None and group is None and not options
    if is_bare and (state := this_thread.state).place is OUTSIDE:
        try:
            state.place = IN_ENGINE
            runtime = slot.get().runtime
            if runtime and (handle := _repeat_bare(runtime.world, tensor, True)):
                return handle.collect()  # type: ignore[no-any-return]
        finally:
            state.place = OUTSIDE
    return _average_and_wait(tensor, name, group, options)


def neighbor_allreduce_nonblocking(
    tensor: Tensors,
    *,
    name: str | None = None,
    group: Group | None = None,
    **options: Unpack[Options],
) -> Handle[Tensors]:
    """Start a `neighbor_allreduce`, and return a `Handle` for its result.

    This nonblocking variant of `neighbor_allreduce` lets you overwrite the input at once.
    """
    is_bare = name is None and group is None and not options
    if is_bare and (state := this_thread.state).place is OUTSIDE:
        try:
            state.place = IN_ENGINE
            runtime = slot.get().runtime
            if runtime and (handle := _repeat_bare(runtime.world, tensor, False)):
                return handle
        finally:
            state.place = OUTSIDE
    return _start_average(tensor, name, group, options, blocking=False)


@guarded
def neighbor_allreduce_(
    tensor: Tensors,
    *,
    name: str | None = None,
    group: Group | None = None,
    **options: Unpack[Options],
) -> Tensors:
    """Overwrite a tensor with the weighted average over the neighbors, and return it.

    If this in-place variant of `neighbor_allreduce` raises an error, the tensor is unchanged.
    """
    return _average(tensor, name, group, options, blocking=True, in_place=True).collect()


@guarded
def neighbor_allreduce_nonblocking_(
    tensor: Tensors,
    *,
    name: str | None = None,
    group: Group | None = None,
    **options: Unpack[Options],
) -> Handle[Tensors]:
    """Start a `neighbor_allreduce_`, and return a `Handle` whose result is `tensor`.

    This is the nonblocking, in-place variant of `neighbor_allreduce`. Do not use the tensor until
    the operation has finished.
    """
    return _average(tensor, name, group, options, blocking=False, in_place=True)


def _repeat_bare(world: Group, tensor: Any, blocking: bool) -> Handle[Any] | None:
    return repeat(world, (_KIND, None, world.topology, None, False), tensor, blocking)


def _average(
    tensor: Tensors,
    name: str | None,
    group: Group | None,
    options: Options,
    blocking: bool,
    in_place: bool = False,
) -> Handle[Tensors]:
    topology, signature = (group := resolve(group)).topology, None
    if not options or options.keys() == {"round"}:
        signature = _KIND, name, topology, topology.phase_of(options.get("round")), in_place
        if handle := repeat(group, signature, tensor, blocking):
            return handle
    backend, call = begin(group, tensor, name, blocking, signature=signature)
    with call:
        mixing = call.mixing(*_parse(_KIND, options, _RANK_NAMES))
        return backend.average(call, _KIND, tensor, mixing, in_place)


_start_average = guarded(_average)


@guarded
def _average_and_wait(
    tensor: Tensors, name: str | None, group: Group | None, options: Options
) -> Tensors:
    return _average(tensor, name, group, options, True).collect()


@guarded
def hierarchical_neighbor_allreduce(
    tensor: Tensors,
    *,
    name: str | None = None,
    group: Group | None = None,
    **options: Unpack[MachineOptions],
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
        self_weight: The weight of this machine's mean. Pass it together with `src_machine_weights`.
            By default, the weights come from the machine topology.
        src_machine_weights: A dict from each source machine to the weight of its mean. Without
            `dst_machine_weights`, the sources must be in-neighbors of this machine.
        dst_machine_weights: The machines to send to instead of the out-neighbors, as a dict from
            machine to weight, or as a list, which gives each machine the weight 1. It requires
            `self_weight` and `src_machine_weights`.
        round, enable_topo_check: As in `neighbor_allreduce`.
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
    return _hierarchical(tensor, name, group, options, blocking=True).collect()


@guarded
def hierarchical_neighbor_allreduce_nonblocking(
    tensor: Tensors,
    *,
    name: str | None = None,
    group: Group | None = None,
    **options: Unpack[MachineOptions],
) -> Handle[Tensors]:
    """Start a `hierarchical_neighbor_allreduce`, and return a `Handle` for its result.

    This nonblocking variant of `hierarchical_neighbor_allreduce` lets you overwrite the input at
    once.
    """
    return _hierarchical(tensor, name, group, options, blocking=False)


def _hierarchical(
    tensor: Tensors, name: str | None, group: Group | None, options: MachineOptions, blocking: bool
) -> Handle[Tensors]:
    backend, call = begin(group, tensor, name, blocking)
    with call:
        round, weights = _parse("hierarchical_neighbor_allreduce", options, _MACHINE_NAMES)
        operand = Operand(call.engine, tensor)
        operand.require_averageable()
        mixing_in = partial(machine_mixing, call.group.machine_topology, round, weights)
        return backend.hierarchical_average(call, operand, mixing_in)


def _parse(
    function: str, options: Mapping[str, Any], names: dict[str, str]
) -> tuple[int | None, Weights]:
    """Return the round and the weights that are among a call's keyword options."""
    rest = dict(options)
    round, weights = rest.pop("round", None), [rest.pop("self_weight", None)]
    rest.pop("enable_topo_check", None)
    for new_name, old_name in names.items():
        new, old = rest.pop(new_name, None), rest.pop(old_name, None)
        if old is not None and new is not None:
            raise TypeError(f"{old_name} is the old name of {new_name}: give only one of them")
        weights.append(new if old is None else old)
    if rest:
        raise TypeError(f"{function} got an unexpected keyword argument {next(iter(rest))!r}")
    return round, Weights(*weights)


@guarded
def pair_gossip(
    tensor: Tensors,
    target_rank: int,
    self_weight: float | None = None,
    pair_weight: float | None = None,
    name: str | None = None,
    *,
    group: Group | None = None,
) -> Tensors:
    """Return the weighted average of this rank's tensor and the tensor of one other rank.

    Only the two ranks call this function, and each names the other. They need not be neighbors in
    the topology. The call blocks until this rank has its result, which is::

        self_weight * tensor + pair_weight * (the target's tensor)

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors. The shapes and dtypes
            must be the same on both ranks.
        target_rank: The rank to average with. If a rank names itself, both weights apply to its own
            tensor.
        self_weight: The weight of this rank's tensor. Pass both weights or neither. By default,
            both are 0.5.
        pair_weight: The weight of the target's tensor.

    Returns:
        A new tensor with the shape, dtype and device of the input, or a list of such tensors if the
        input is a list.

    Raises:
        TypeError: The tensor is neither floating-point nor complex.
        ValueError: Only one of the weights is given, or `target_rank` does not exist.
        MismatchError: The two ranks disagree on the shape or the dtype.

    Example:
        >>> def main():
        ...     partner = [1, 0, 3, 2][bf.rank()]
        ...     return bf.pair_gossip(torch.tensor(float(bf.rank())), partner).item()
        >>> bf.simulate(main, 4)
        [0.5, 0.5, 2.5, 2.5]
    """
    return _pair_gossip(tensor, target_rank, self_weight, pair_weight, name, group, True).collect()


@guarded
def pair_gossip_nonblocking(
    tensor: Tensors,
    target_rank: int,
    self_weight: float | None = None,
    pair_weight: float | None = None,
    name: str | None = None,
    *,
    group: Group | None = None,
) -> Handle[Tensors]:
    """Start a `pair_gossip`, and return a `Handle` for its result.

    This nonblocking variant of `pair_gossip` lets you overwrite the input at once.
    """
    return _pair_gossip(tensor, target_rank, self_weight, pair_weight, name, group, False)


def _pair_gossip(
    tensor: Tensors,
    target_rank: Any,
    self_weight: Any,
    pair_weight: Any,
    name: str | None,
    group: Group | None,
    blocking: bool,
) -> Handle[Tensors]:
    group, signature = resolve(group), ("pair_gossip", name, target_rank, self_weight, pair_weight)
    if handle := repeat(group, signature, tensor, blocking):
        return handle
    rank, target = group.rank, checked_rank("target_rank", target_rank, group.size)
    # Each pair counts its own calls, so that no other rank has to take part.
    pair = f"of ranks {sorted([group.ranks[rank], group.ranks[target]])}"
    backend, call = begin(group, tensor, name, blocking, pair, signature)
    with call:
        call.require_peers()
        if (self_weight is None) != (pair_weight is None):
            raise ValueError("self_weight and pair_weight must be given together")
        own = 0.5 if self_weight is None else checked_weight("self_weight", self_weight)
        other = 0.5 if pair_weight is None else checked_weight("pair_weight", pair_weight)
        if target == rank:
            mixing = Mixing(rank, own + other, {}, {}, True)
        else:
            mixing = Mixing(rank, own, {target: other}, {target: 1.0}, True, group.ranks)
        return backend.average(call, "pair_gossip", tensor, mixing)
