"""The weighted average with neighbors."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import IN_ENGINE, OUTSIDE, guarded, this_thread
from bluefog_lite.ops.averaging import NEIGHBOR_ALLREDUCE as _KIND
from bluefog_lite.ops.averaging import average, send_small, start_average
from bluefog_lite.ops.gpu.calls import call_for
from bluefog_lite.ops.operand import Tensors
from bluefog_lite.ops.peers import one_spelling
from bluefog_lite.ops.weights import Mixing, mixing_for
from bluefog_lite.runtime.context import Call

Weights = Mapping[int, float]


class Options(TypedDict, total=False):
    self_weight: float | None
    src_weights: Weights | None
    dst_weights: Weights | Iterable[int] | None
    enable_topo_check: bool
    round: int | None
    neighbor_weights: Weights | None
    send_neighbors: Weights | Iterable[int] | None


def neighbor_allreduce(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Tensors:
    """Return the weighted average of this rank's tensor and the tensors of its in-neighbors.

    All ranks must call this function, even a rank that has no neighbors in this round. It blocks
    until this rank has its result. On rank i, the result is::

        self_weight * x_i + Σ_j src_weights[j] * d_ji * x_j

    Here x_j is the tensor of rank j, and d_ji is `dst_weights[i]` on rank j, which is 1 by default.
    If you pass no weights, they come from the topology (see `set_topology`). Weights are never
    renormalized.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors. The shapes and dtypes
            must match those of the neighbors. A list is sent as one message.
        name: An optional name that matches this call with the same call on the other ranks. Calls
            with different names may start in different orders on different ranks.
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
    # The usual small call guards itself, since the decorator would add a twentieth to its time.
    if name is None and not options and (state := this_thread.state).place is OUTSIDE:
        try:
            state.place = IN_ENGINE
            if sent := send_small(tensor):
                return sent.collect()  # type: ignore[return-value]
        finally:
            state.place = OUTSIDE
    return _average(tensor, name, options)


@guarded
def _average(tensor: Tensors, name: str | None, options: Options) -> Tensors:
    with call_for(tensor, name, True) as call:
        # The common call skips straight to what the first one has prepared.
        is_usual = not options and not call.members.epoch
        mixing = (is_usual and call.context.topology.fixed_mixing) or _mixing(call, **options)
        result: Tensors = average(call, _KIND, tensor, mixing, blocking=True)
        return result


def neighbor_allreduce_nonblocking(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Handle[Tensors]:
    """Start a `neighbor_allreduce` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result, and the input may be
    overwritten as soon as the call returns.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors.
        name: An optional name for the operation, as in `neighbor_allreduce`.
        **options: The weights and other keyword options of `neighbor_allreduce`.

    Returns:
        A `Handle`. Pass it to `wait` to get the result.

    Example:
        >>> def main():
        ...     bf.set_topology("ring")
        ...     x = torch.tensor(3.0 * bf.rank())
        ...     handle = bf.neighbor_allreduce_nonblocking(x)
        ...     x.zero_()  # This does not affect the result.
        ...     return bf.wait(handle).item()
        >>> bf.simulate(main, 4)
        [4.0, 3.0, 6.0, 5.0]
    """
    if name is None and not options and (state := this_thread.state).place is OUTSIDE:
        try:
            state.place = IN_ENGINE
            if sent := send_small(tensor):
                return sent  # type: ignore[return-value]
        finally:
            state.place = OUTSIDE
    return _start(tensor, name, options)


@guarded
def _start(tensor: Tensors, name: str | None, options: Options) -> Handle[Tensors]:
    with call_for(tensor, name, False) as call:
        handle: Handle[Tensors] = average(call, _KIND, tensor, _mixing(call, **options), False)
        return handle


@guarded
def neighbor_allreduce_(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Tensors:
    """Overwrite a tensor with the weighted average over this rank and its in-neighbors.

    This is the in-place variant of `neighbor_allreduce`. All ranks must call this function. It
    blocks until this rank has its result. If the call raises an error, the tensor is unchanged.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors.
        name: An optional name for the operation, as in `neighbor_allreduce`.
        **options: The weights and other keyword options of `neighbor_allreduce`.

    Returns:
        `tensor`, which now holds the result.

    Example:
        >>> def main():
        ...     bf.set_topology("ring")
        ...     x = torch.tensor(3.0 * bf.rank())
        ...     bf.neighbor_allreduce_(x)
        ...     return x.item()
        >>> bf.simulate(main, 4)
        [4.0, 3.0, 6.0, 5.0]
    """
    with call_for(tensor, name, True) as call:
        mixing = _mixing(call, **options)
        handle: Handle[Tensors] = start_average(call, _KIND, tensor, mixing, True, in_place=True)
        return handle.collect()


@guarded
def neighbor_allreduce_nonblocking_(
    tensor: Tensors, *, name: str | None = None, **options: Unpack[Options]
) -> Handle[Tensors]:
    """Start an in-place `neighbor_allreduce_` and return a handle to it.

    All ranks must start the operation. The call does not wait for the result. Do not read or change
    the tensor until the operation has finished.

    Args:
        tensor: A floating-point or complex tensor, or a list of such tensors.
        name: An optional name for the operation, as in `neighbor_allreduce`.
        **options: The weights and other keyword options of `neighbor_allreduce`.

    Returns:
        A `Handle`. Pass it to `wait` to get `tensor`, which then holds the result.

    Example:
        >>> def main():
        ...     bf.set_topology("ring")
        ...     x = torch.tensor(3.0 * bf.rank())
        ...     handle = bf.neighbor_allreduce_nonblocking_(x)
        ...     bf.wait(handle)
        ...     return x.item()
        >>> bf.simulate(main, 4)
        [4.0, 3.0, 6.0, 5.0]
    """
    with call_for(tensor, name, False) as call:
        return start_average(call, _KIND, tensor, _mixing(call, **options), False, in_place=True)


def _mixing(
    call: Call,
    self_weight: Any = None,
    src_weights: Any = None,
    dst_weights: Any = None,
    enable_topo_check: bool = True,
    round: int | None = None,
    neighbor_weights: Any = None,
    send_neighbors: Any = None,
    **unknown: Any,
) -> Mixing:
    if unknown:
        raise TypeError(f"{_KIND} got an unexpected keyword argument {next(iter(unknown))!r}")
    if neighbor_weights is not None or send_neighbors is not None:
        src_weights = one_spelling("src_weights", src_weights, "neighbor_weights", neighbor_weights)
        dst_weights = one_spelling("dst_weights", dst_weights, "send_neighbors", send_neighbors)
    topology = call.context.topology.over(call.members.ranks)
    return mixing_for(topology, call.context.rank, round, self_weight, src_weights, dst_weights)
