"""Keeps signal handlers and finalizers from breaking a call that is in progress.

Python runs signal handlers and finalizers between any two instructions. Each thread therefore
records whether it is inside this library, and that record has two uses.

A call from a handler or a finalizer would find the engine halfway through a change, or would take
the place of the interrupted call's next exchange. `guarded` refuses such a call before it changes
anything. Calls also nest for good reasons: `optimizer.step` runs closures, hooks and update rules,
which may communicate. So a nested call inspects the stack, and is refused only if a handler or a
finalizer lies between the two calls. A call that is not nested never pays for this inspection.

Ctrl-C could raise KeyboardInterrupt with a lock half taken or a message half received.
`defer_interrupts` delays it until the thread sleeps in a wait or runs the user's code.
"""

import _thread
import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, Final, ParamSpec, TypeVar

from bluefog_lite import errors
from bluefog_lite.transport.threads import BackgroundThread

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Where a thread is. An enum would be too slow to look up in the fastest calls.
OUTSIDE: Final = "outside the library"
IN_CALL: Final = "in a call, which may run the user's code"
IN_USER_CODE: Final = "in a closure or an inner optimizer, which a call is running"
IN_ENGINE: Final = "in the engine, which runs none of the user's code"
ASLEEP: Final = "in the engine, sleeping until a frame arrives"

_MAY_NEST = (IN_CALL, IN_USER_CODE)
_RESEND_AFTER = 1e-3
_LONGEST_DELAY = 2.0
_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_DELETED = object()


class _State:
    __slots__ = ("place",)

    def __init__(self, place: str) -> None:
        self.place = place


class _PerThread(threading.local):
    """Gives each thread a `_State`, which is quicker to change than a thread-local attribute.

    Change `state.place` as the first statement of a `try`, and restore it as the first statement
    of the `finally`. Python runs no signal handler in between.
    """

    def __init__(self) -> None:
        is_background = isinstance(threading.current_thread(), BackgroundThread)
        self.state = _State(IN_ENGINE if is_background else OUTSIDE)


this_thread = _PerThread()


def guarded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function that communicates, so that it cannot interrupt a call or be interrupted."""
    return functools.wraps(function)(_guard(function))


def guarded_block(
    function: Callable[Arguments, Iterator[Result]],
) -> Callable[Arguments, contextlib.AbstractContextManager[Result]]:
    """Act like `contextmanager`, with entry and exit guarded. The user's block is not guarded."""
    new_manager = contextlib.contextmanager(function)

    @contextlib.contextmanager
    @functools.wraps(function)
    def block(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Result]:
        manager = new_manager(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            value = _guard(manager.__enter__)()
            stack.push(_guard(manager.__exit__))
            yield value

    return block


def run_user_code(function: Callable[[], Result]) -> Result:
    """Call a function of the user's that may take long, and let Ctrl-C interrupt it at once."""
    state = this_thread.state
    place = state.place
    try:
        state.place = IN_USER_CODE
        return function()
    finally:
        state.place = place


def _guard(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    def guard(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        state = this_thread.state
        place = state.place
        if place is not OUTSIDE and (place not in _MAY_NEST or _is_interrupting(sys._getframe(1))):
            raise errors.BluefogError(
                "a signal handler or a finalizer cannot communicate while another call of "
                "bluefog_lite is in progress on the same thread. Only set a flag there, and save "
                "or communicate in the training loop, at the same step on all ranks."
            )
        try:
            state.place = IN_CALL
            return function(*args, **kwargs)
        finally:
            state.place = place

    return guard


_GUARD_CODE = _guard(lambda: None).__code__  # All guards share this code object.


def _is_interrupting(frame: FrameType | None) -> bool:
    """Return whether a handler or a finalizer lies between this frame and the call in progress."""
    while frame is not None and (code := frame.f_code) is not _GUARD_CODE:
        if not code.co_filename.startswith(_PACKAGE) and _is_handler_or_finalizer(frame):
            return True
        frame = frame.f_back
    return False


def _is_handler_or_finalizer(frame: FrameType) -> bool:
    """Recognize such a frame by its arguments, so that handlers may be installed at any time.

    A signal handler gets a number and a frame. The callback of a weak reference gets a dead one.
    """
    if frame.f_code.co_name == "__del__":
        return True
    arguments = _positional_arguments(frame)
    if any(type(a) is int and type(b) is FrameType for a, b in pairwise(arguments)):
        return True
    if arguments and type(last := arguments[-1]) is weakref.ref and last() is None:
        return True
    # Some handlers begin with `del signum, frame`, so their arguments are gone.
    return any(each is _DELETED for each in arguments) and frame.f_code in _installed_handlers()


def _positional_arguments(frame: FrameType) -> list[Any]:
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name, _DELETED) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if isinstance(rest, tuple) else [_DELETED]
    return arguments


def _installed_handlers() -> Iterator[CodeType | None]:
    for number in signal.valid_signals():
        if callable(handler := signal.getsignal(number)):
            function: Any = inspect.unwrap(handler)
            if isinstance(function, functools.partial):
                function = function.func
            if not inspect.isroutine(function):
                function = function.__call__
            yield getattr(function, "__code__", None)


def defer_interrupts() -> None:
    """Wrap the SIGINT handler of the process, so that it runs only at a safe moment."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and callable(handler) and not isinstance(handler, _DeferringHandler):
        signal.signal(signal.SIGINT, _DeferringHandler(handler))


class _DeferringHandler:
    """Calls the original handler if that is safe, and otherwise sends the signal again soon."""

    def __init__(self, original: Callable[[int, FrameType | None], Any]) -> None:
        self.__wrapped__ = original
        self._deferred_since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since, self._deferred_since = self._deferred_since or time.monotonic(), None
        is_safe = this_thread.state.place in (OUTSIDE, ASLEEP, IN_USER_CODE)
        if is_safe or time.monotonic() - since > _LONGEST_DELAY:
            self.__wrapped__(number, frame)
            return
        self._deferred_since = since
        # A `threading.Timer` would wait for its start on a lock that the next signal can break,
        # and the deadlock detector would take it for a thread of the user's.
        _thread.start_new_thread(_send_again, (threading.get_ident(), number))


def _send_again(thread: int, number: int) -> None:
    time.sleep(_RESEND_AFTER)
    signal.pthread_kill(thread, number)
