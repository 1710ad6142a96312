"""Making, finding and freeing windows."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.engine.frames import shorten
from bluefog_lite.engine.reentry import guarded, guarded_block
from bluefog_lite.engine.windows.mutexes import holding
from bluefog_lite.engine.windows.window import Window
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.peers import checked_ranks, checked_weights
from bluefog_lite.ops.summing import describe_sum
from bluefog_lite.runtime.barrier import meet
from bluefog_lite.runtime.context import Call, Context, current
from bluefog_lite.runtime.topologies import Topology

CREATING = "of the windows"


class Named:
    """A window of the user's, with its tensor."""

    def __init__(self, context: Context, name: str, window: Window, tensor: torch.Tensor) -> None:
        self.context = context
        self.name = name
        self.window = window
        self.tensor = tensor
        self.shape = tensor.shape

    def ranks(self, argument: str, given: Any, allowed: Collection[int], role: str) -> list[int]:
        ranks = checked_ranks(argument, given, self.context.size)
        if strangers := sorted(set(ranks) - set(allowed)):
            raise ValueError(
                f"{argument} names {strangers}, but in the window {self.name!r} the {role} of rank "
                f"{self.context.rank} are {sorted(allowed)}"
            )
        return ranks

    def weights(self, argument: str, given: Any, outward: bool) -> dict[int, float]:
        """From a dict, a list that means 1 each, or None for all."""
        allowed = self.window.destinations if outward else self.window.slots
        role = "out-neighbors" if outward else "in-neighbors"
        ranks = self.ranks(argument, allowed if given is None else given, allowed, role)
        if not isinstance(given, Mapping):
            return dict.fromkeys(ranks, 1.0)
        weights = checked_weights(argument, given, self.context.size)
        return {rank: self.factor(weight) for rank, weight in weights.items()}

    def factor(self, weight: float) -> float:
        if self.window.dtype in KERNEL_TYPES:
            return weight
        if weight % 1:
            raise TypeError(
                f"the window {self.name!r} holds integers, so its weights must be whole"
            )
        return int(weight)


def find(name: str) -> Named:
    windows: dict[str, Named] = current().windows
    if not isinstance(name, str):
        raise TypeError(f"a window's name must be a string, not {type(name).__name__}")
    if name not in windows:
        raise ValueError(f"there is no window {name!r}; win_create has made {sorted(windows)}")
    return windows[name]


def open_window(
    call: Call,
    description: str,
    topology: Topology,
    dtype: torch.dtype,
    read: Callable[[], Buffer],
    zero_init: bool,
) -> Window:
    """It is reachable before any rank has returned."""
    context, engine = call.context, call.context.engine
    if context.membership is not None:
        raise ValueError(
            "windows, and the asynchronous optimizers on them, cannot be used with "
            'on_failure="continue". Use a synchronous rule, such as "awc" or "push_sum".'
        )
    neighbors = topology.sources(context.rank, None), topology.destinations(context.rank, None)
    window = Window(engine.counts.get(call.key, 0), dtype, *neighbors, read, zero_init)
    with engine.lock:
        context.requests.add(window)
    try:
        meet(call, description)
    except BaseException:
        window.users.clear()
        close_window(context, window)
        raise
    return window


def close_window(context: Context, window: Window) -> None:
    context.requests.wait_for_own(window)
    with context.engine.lock:
        context.requests.free(window)
    context.progress.hand_over()


@guarded
def win_create(tensor: torch.Tensor, name: str, zero_init: bool = False) -> bool:
    """Create a window on a tensor, for one-sided communication with neighbors.

    A window consists of the tensor and a local buffer, called a slot, for each in-neighbor.
    `win_put`, `win_accumulate` and `win_get` write to the slots without a matching call on the
    other rank. `win_update` then combines the slots with the tensor.

    All ranks must call this function, and must create their windows in the same order. It blocks
    until all ranks have called it. The neighbors come from the current topology, and `set_topology`
    refuses a different graph while a window exists.

    Args:
        tensor: A floating-point, complex or integer tensor, with the same shape and dtype on all
            ranks. The window keeps a reference to this tensor, so modify it only in place.
        name: The name by which later calls refer to the window. It must be the same on all ranks.
        zero_init: If True, the slots start as zeros. If False, they start as copies of this rank's
            tensor.

    Returns:
        Always True.

    Raises:
        ValueError: A window with this name already exists, or the job runs with
            `on_failure="continue"`, which does not support windows.
        MismatchError: The ranks disagree on the name, the shape or the dtype.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     bf.win_create(x, "x")
        ...     bf.win_put(x, "x")
        ...     bf.barrier()  # Wait until the other rank has finished its put.
        ...     return bf.win_update("x").item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """
    with Call(among=CREATING) as call:
        context = call.context
        if not isinstance(tensor, torch.Tensor) or not isinstance(name, str):
            found = f"{type(tensor).__name__} and {type(name).__name__}"
            raise TypeError(f"win_create takes a tensor and a name, not {found}")
        if name in context.windows:
            raise ValueError(f"the window {name!r} exists already: win_free it first")
        operand = Operand(context.engine, tensor, in_place=True)
        describe_sum(operand, average=False)
        description = f"win_create of {shorten(repr(name))}, {operand.layout.text}"
        read = partial(_staged, context, name, tensor, operand.layout.specs)
        window = open_window(call, description, context.topology, tensor.dtype, read, zero_init)
    context.engine.windowed[name] = tensor
    context.windows[name] = Named(context, name, window, tensor)
    return True


def _staged(context: Context, name: str, tensor: torch.Tensor, specs: object) -> Buffer:
    operand = Operand(context.engine, tensor)
    if operand.layout.specs != specs:
        raise ValueError(f"the tensor of the window {name!r} has changed its shape or type")
    return operand.staged()


@guarded
def win_free(name: str | None = None) -> bool:
    """Free one window, or all windows, on this rank.

    The call waits until this rank's pending operations on the window have finished, but does not
    wait for other ranks to free the window. Neighbors can still use the window until they free it
    too. A later `win_get` by a neighbor reads the values that the tensor had at this call.

    Args:
        name: The name of the window. If None, all windows are freed.

    Returns:
        Always True.

    Raises:
        ValueError: There is no window with this name.

    Example:
        >>> def main():
        ...     bf.win_create(torch.zeros(1), "x")
        ...     bf.win_create(torch.zeros(1), "y")
        ...     bf.win_free("x")
        ...     return bf.get_current_created_window_names()
        >>> bf.simulate(main, 2)
        [['y'], ['y']]
    """
    context = current()
    for named in list(context.windows.values()) if name is None else [find(name)]:
        del context.windows[named.name], context.engine.windowed[named.name]
        with contextlib.suppress(ValueError):  # then a late get is told of that
            _detach_from_the_tensor(named.window)
        close_window(context, named.window)
    return True


def _detach_from_the_tensor(window: Window) -> None:
    last = window.read()
    window.read = lambda: last


def get_current_created_window_names() -> list[str]:
    """Return the names of the windows that this rank has created and not yet freed.

    This function does not communicate.

    Returns:
        A sorted list of names.

    Example:
        >>> def main():
        ...     bf.win_create(torch.zeros(1), "weight")
        ...     bf.win_create(torch.zeros(1), "bias")
        ...     return bf.get_current_created_window_names()
        >>> bf.simulate(main, 2)
        [['bias', 'weight'], ['bias', 'weight']]
    """
    return sorted(current().windows)


@guarded
def get_win_version(name: str) -> dict[int, int]:
    """Return how often each slot of a window has been overwritten since the last update.

    Each `win_put` by an in-neighbor, and each `win_get` from it, adds 1 to the count of its slot.
    `win_accumulate` is not counted. Every `win_update` resets all counts to 0. This function does
    not wait for other ranks.

    Args:
        name: The name of the window.

    Returns:
        A dict from each in-neighbor to the count of its slot.

    Raises:
        ValueError: There is no window with this name.

    Example:
        >>> def main():
        ...     x = torch.zeros(1)
        ...     bf.win_create(x, "x")
        ...     if bf.rank() == 0:
        ...         bf.win_put(x, "x")
        ...         bf.win_put(x, "x")
        ...     bf.barrier()
        ...     return bf.get_win_version("x")
        >>> bf.simulate(main, 2)
        [{1: 0}, {0: 2}]
    """
    named = find(name)
    named.context.progress.look_in()
    return {source: slot.version for source, slot in named.window.slots.items()}


def win_mutex(
    name: str, for_self: bool = False, ranks: Iterable[int] | None = None
) -> AbstractContextManager[None]:
    """Hold the mutexes of a window's slots for the duration of a `with` block.

    Each slot has a reentrant mutex, which either the rank that owns the slot or the in-neighbor
    that sends to it can hold. Entering the block waits until the mutexes are free. The other ranks
    make no matching call.

    By default, this rank locks its slot on each of `ranks`. That delays their calls of `win_update`
    and `win_get` with `require_mutex=True`, so you can edit the window's tensor in several steps.
    With `for_self=True`, this rank locks its local slots for `ranks` instead. That delays their
    calls of `win_put` and `win_accumulate` with `require_mutex=True`, and their calls of
    `win_mutex`.

    Args:
        name: The name of the window.
        for_self: If True, lock local slots. If False, lock this rank's slots on other ranks.
        ranks: The neighbors whose slots to lock. The default is the out-neighbors, even with
            `for_self=True`. To lock all local slots on a directed graph, pass
            `in_neighbor_ranks()`.

    Returns:
        A context manager that acquires the mutexes on entry and releases them on exit.

    Raises:
        ValueError: There is no window with this name, or one of `ranks` is not a neighbor.
        StallError: A mutex was not released before the timeout, for example in a deadlock.

    Example:
        Rank 1 cannot read the tensor of rank 0 between the two edits.

        >>> def main():
        ...     x = torch.zeros(2)
        ...     bf.win_create(x, "x")
        ...     if bf.rank() == 0:
        ...         with bf.win_mutex("x"):
        ...             x[0] = 1.0
        ...             bf.barrier()
        ...             x[1] = 2.0
        ...     else:
        ...         bf.barrier()
        ...         bf.win_get("x", require_mutex=True)
        ...     return bf.win_update_then_collect("x").tolist()
        >>> bf.simulate(main, 2)
        [[1.0, 2.0], [1.0, 2.0]]
    """
    named = find(name)
    window = named.window
    given = window.destinations if ranks is None else ranks
    ranks = named.ranks("ranks", given, window.neighbors, "neighbors")
    return _mutex(named, ranks, for_self)


@guarded_block
def _mutex(named: Named, ranks: list[int], for_self: bool) -> Iterator[None]:
    with holding(named.context.requests, named.window, ranks, here=for_self):
        yield


def win_lock(name: str) -> AbstractContextManager[None]:
    """Return a context manager that locks nothing, for compatibility with Bluefog.

    No lock is needed, because every window operation changes a slot or a tensor atomically. To
    protect a sequence of changes, use `win_mutex`.

    Args:
        name: The name of the window.

    Returns:
        A context manager that has no effect and does not block.

    Raises:
        ValueError: There is no window with this name.

    Example:
        >>> def main():
        ...     x = torch.tensor(float(bf.rank()))
        ...     bf.win_create(x, "x")
        ...     with bf.win_lock("x"):
        ...         bf.win_put(x, "x")
        ...     bf.barrier()
        ...     return bf.win_update("x").item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """
    return win_mutex(name, ranks=[])


def turn_on_win_ops_with_associated_p() -> None:
    """Make this rank's window operations also apply to the push-sum weight p.

    Each window has a scalar p, which starts at 1, and each slot has one that starts at 0. While
    this setting is on, window operations send, scale and add p as if it were one more element of
    the tensor. Read p with `win_associated_p`.

    The setting is off at first. It applies to all windows, but only on the calling rank, so turn it
    on on every rank. This function does not communicate.

    Example:
        Rank 0 sends half of its tensor, and so half of its p, to rank 1.

        >>> def main():
        ...     bf.turn_on_win_ops_with_associated_p()
        ...     x = torch.ones(1)
        ...     bf.win_create(x, "x", zero_init=True)
        ...     if bf.rank() == 0:
        ...         bf.win_accumulate(x, "x", self_weight=0.5, dst_weights={1: 0.5})
        ...     bf.barrier()
        ...     bf.win_update_then_collect("x")
        ...     return bf.win_associated_p("x")
        >>> bf.simulate(main, 2)
        [0.5, 1.5]
    """
    current().windows_carry_p = True


def turn_off_win_ops_with_associated_p() -> None:
    """Stop this rank's window operations from sending or changing the push-sum weight p.

    This function undoes `turn_on_win_ops_with_associated_p` on the calling rank. Every window keeps
    its current p. This function does not communicate.

    Example:
        Both puts halve the tensor, but only the first one halves p.

        >>> def main():
        ...     x = torch.ones(1)
        ...     bf.win_create(x, "x")
        ...     bf.turn_on_win_ops_with_associated_p()
        ...     bf.win_put(x, "x", self_weight=0.5)
        ...     bf.turn_off_win_ops_with_associated_p()
        ...     bf.win_put(x, "x", self_weight=0.5)
        ...     return x.item(), bf.win_associated_p("x")
        >>> bf.simulate(main, 2)
        [(0.25, 0.5), (0.25, 0.5)]
    """
    current().windows_carry_p = False


def win_associated_p(name: str) -> float:
    """Return the push-sum weight p of a window on this rank.

    The weight starts at 1, and changes only while `turn_on_win_ops_with_associated_p` is in effect.
    In push-sum, the window's tensor divided by p estimates the mean over all ranks. This function
    does not communicate.

    Args:
        name: The name of the window.

    Returns:
        The current value of p.

    Raises:
        ValueError: There is no window with this name.

    Example:
        >>> def main():
        ...     bf.turn_on_win_ops_with_associated_p()
        ...     x = torch.tensor(6.0 * bf.rank())
        ...     bf.win_create(x, "x", zero_init=True)
        ...     if bf.rank() == 0:
        ...         bf.win_accumulate(x, "x", self_weight=0.5, dst_weights={1: 0.5})
        ...     bf.barrier()
        ...     bf.win_update_then_collect("x")
        ...     p = bf.win_associated_p("x")
        ...     return p, x.item() / p
        >>> bf.simulate(main, 2)
        [(0.5, 0.0), (1.5, 4.0)]
    """
    return find(name).window.p
