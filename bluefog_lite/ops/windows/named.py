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
    """Makes the tensor a window, with a slot for each in-neighbor. All ranks call it.

    The slots start as copies of this rank's tensor, or as zeros.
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
    """Frees one window, or all. It waits for no other rank: neighbors may still use it."""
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
    """Sorted."""
    return sorted(current().windows)


@guarded
def get_win_version(name: str) -> dict[int, int]:
    """For each in-neighbor, the puts and gets into its slot since the last update."""
    named = find(name)
    named.context.progress.look_in()
    return {source: slot.version for source, slot in named.window.slots.items()}


def win_mutex(
    name: str, for_self: bool = False, ranks: Iterable[int] | None = None
) -> AbstractContextManager[None]:
    """Holds this rank's slot at each of `ranks`; or with `for_self`, their slots here.

    By default `ranks` are the out-neighbors. A rank may hold a mutex several times over.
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
    """Holds nothing. Kept for Bluefog's scripts: every change to a window is whole by itself."""
    return win_mutex(name, ranks=[])


def turn_on_win_ops_with_associated_p() -> None:
    """From now on each window's p, push-sum's weight, goes along as one more element."""
    current().windows_carry_p = True


def turn_off_win_ops_with_associated_p() -> None:
    """From now on this rank's operations leave every p alone."""
    current().windows_carry_p = False


def win_associated_p(name: str) -> float:
    """The window's p, which starts at 1."""
    return find(name).window.p
