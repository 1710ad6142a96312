"""The functions that create, inspect, lock and free windows."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch

from bluefog_lite.backends.host.windows import WINDOWS, TensorWindow
from bluefog_lite.engine.reentry import guarded, guarded_block
from bluefog_lite.group.group import Call, Group
from bluefog_lite.runtime.state import current, resolve


def find_window(name: str, group: Group | None) -> TensorWindow:
    """Return the user's window with this name in this group."""
    windows, group = current().windows, resolve(group)
    if not isinstance(name, str):
        raise TypeError(f"a window's name must be a string, not {type(name).__name__}")
    if (group, name) not in windows:
        names = get_current_created_window_names(group)
        text = f"there is no window {name!r}; win_create has made {names}"
        if any(name == other for _, other in windows):
            text += ". Another group has that window: pass the same group= as to win_create."
        raise ValueError(text)
    return windows[group, name]


@guarded
def win_create(
    tensor: torch.Tensor, name: str, zero_init: bool = False, *, group: Group | None = None
) -> bool:
    """Create a window on a tensor, for one-sided communication with neighbors.

    A window consists of the tensor and a local buffer, called a slot, for each in-neighbor.
    `win_put`, `win_accumulate` and `win_get` write to the slots without a matching call on the
    other rank. `win_update` then combines the slots with the tensor.

    All ranks must call this function, and must create their windows in the same order. It blocks
    until all ranks have called it. The neighbors come from the current topology, and `set_topology`
    refuses a different graph while a window exists.

    A reader never sees half of a write, and no accumulation is lost, even without a mutex. Between
    two ranks, the requests for one window take effect in order, and a sender waits once eight are
    under way. A thread of the target serves them, so only a long call that holds Python's GIL
    delays them. Within a host, most writes need nothing of the target. On MPI, an idle target may
    take 25 ms to notice a request.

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
    windows = current().windows
    with Call(group := resolve(group), scope=WINDOWS) as call:
        if not isinstance(tensor, torch.Tensor) or not isinstance(name, str):
            found = f"{type(tensor).__name__} and {type(name).__name__}"
            raise TypeError(f"win_create takes a tensor and a name, not {found}")
        if (group, name) in windows:
            raise ValueError(f"the window {name!r} exists already: win_free it first")
        windows[group, name] = TensorWindow(call, name, tensor, zero_init)
    return True


@guarded
def win_free(name: str | None = None, *, group: Group | None = None) -> bool:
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
    for each in get_current_created_window_names(group) if name is None else [name]:
        window = find_window(each, group)
        del current().windows[resolve(group), each]
        window.free()
    return True


def get_current_created_window_names(group: Group | None = None) -> list[str]:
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
    group = resolve(group)
    return sorted(name for owner, name in current().windows if owner is group)


@guarded
def get_win_version(name: str, *, group: Group | None = None) -> dict[int, int]:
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
    return find_window(name, group).versions()


def win_mutex(
    name: str,
    for_self: bool = False,
    ranks: Iterable[int] | None = None,
    *,
    group: Group | None = None,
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
    return _hold(find_window(name, group).mutexes(ranks, local=for_self))


@guarded_block
def _hold(mutexes: AbstractContextManager[None]) -> Iterator[None]:
    with mutexes:
        yield


def win_lock(name: str, *, group: Group | None = None) -> AbstractContextManager[None]:
    """Return a context manager that locks nothing, for compatibility with Bluefog.

    This variant of `win_mutex` holds no mutex and does not block. A single window operation needs
    no lock, because it changes a slot or a tensor atomically.
    """
    return win_mutex(name, ranks=[], group=group)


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

    This variant of `turn_on_win_ops_with_associated_p` undoes it. Every window keeps its current p.
    """
    current().windows_carry_p = False


def win_associated_p(name: str, *, group: Group | None = None) -> float:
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
    return find_window(name, group).window.p
