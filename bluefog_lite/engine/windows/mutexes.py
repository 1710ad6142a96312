"""Holds slots' mutexes. All ranks take them in one order, by target and then by sender."""

import contextlib
from collections.abc import Iterable, Iterator

from bluefog_lite.engine.windows.requests import LOCK, UNLOCK, Requests
from bluefog_lite.engine.windows.window import Window
from bluefog_lite.errors import StallError


@contextlib.contextmanager
def holding(requests: Requests, window: Window, ranks: Iterable[int], here: bool) -> Iterator[None]:
    """The local slots of these ranks if `here`; or else this rank's slot at each of them."""
    with contextlib.ExitStack() as held:
        for rank in sorted(ranks):
            held.enter_context((_here if here else _there)(requests, window, rank))
        yield


@contextlib.contextmanager
def _here(requests: Requests, window: Window, sender: int) -> Iterator[None]:
    engine, is_held = requests.engine, False
    deadline = engine.clock() + engine.stalls.timeout

    def take() -> bool:  # it runs under the engine's lock, so the sender cannot come between
        nonlocal is_held
        if not is_held and sender not in window.held_by_senders:
            window.held_here[sender] += 1
            is_held = True
        return is_held or engine.clock() > deadline

    try:
        requests.progress.wait_until(take)
        if not is_held:
            text = f"rank {sender} has held its mutex at rank {engine.rank} until the timeout"
            raise StallError(text, [sender])
        yield
    finally:
        with engine.lock:
            window.held_here[sender] -= is_held
            requests.nudge(window)
        requests.progress.hand_over()


@contextlib.contextmanager
def _there(requests: Requests, window: Window, target: int) -> Iterator[None]:
    engine, is_held = requests.engine, False
    with engine.lock:
        window.wanted_there[target] += 1
        granted = None if window.held_there[target] else requests.start(window, LOCK, target)
    try:
        if granted is not None:
            granted.wait()
        with engine.lock:
            window.held_there[target] += 1
            is_held = True
        yield
    finally:
        with engine.lock:
            window.held_there[target] -= is_held
            window.wanted_there[target] -= 1
            if not window.wanted_there[target]:  # also after a failure: it may yet be granted
                requests.start(window, UNLOCK, target)
            requests.nudge(window)
        requests.progress.hand_over()
