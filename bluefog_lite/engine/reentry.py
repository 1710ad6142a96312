"""Refuses a call that interrupts another call on the same thread.

Python runs signal handlers and finalizers between any two instructions. A call from one would find
the engine half way through a change, or would take the place of the interrupted call's next
exchange. So it is refused before it has changed anything.

Calls also nest for good reasons: `optimizer.step` runs closures, hooks and update rules, and these
may communicate. So each thread notes whether it is in a call, and only a nested call pays for a
look at the stack. If a signal handler or a finalizer lies between the two calls, the inner one is
an interruption. Handlers are recognised by their frames, and so may be installed at any time.
"""

import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, Final, ParamSpec, TypeVar

from bluefog_lite import errors
from bluefog_lite.transport.threads import BackgroundThread

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Where a thread is. These are no enum, as the fastest calls could not afford to look one up.
OUTSIDE: Final = "outside the library"
IN_CALL: Final = "in a call, which may run the user's code"
IN_ENGINE: Final = "in the engine, which runs none of the user's code"

_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_DELETED = object()


class _State:
    __slots__ = ("place",)

    def __init__(self, place: str) -> None:
        self.place = place


class _PerThread(threading.local):
    """A thread-local attribute is slow, so a call reads only one, and then changes that object.

    Change `state.place` as the first statement of a `try`, and restore it as the first statement
    of the `finally`. Python runs no signal handler in between.
    """

    def __init__(self) -> None:
        is_ours = isinstance(threading.current_thread(), BackgroundThread)
        self.state = _State(IN_ENGINE if is_ours else OUTSIDE)


this_thread = _PerThread()


def guarded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a function that communicates. It can neither interrupt a call nor be interrupted."""
    return functools.wraps(function)(_guard(function))


def guarded_block(
    function: Callable[Arguments, Iterator[Result]],
) -> Callable[Arguments, contextlib.AbstractContextManager[Result]]:
    """Like `contextmanager`. Entering and leaving are guarded, and the user's block is not."""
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


def _guard(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    def guard(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        state = this_thread.state
        place = state.place
        if place is not OUTSIDE and (place is IN_ENGINE or _is_interrupting(sys._getframe(1))):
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


_GUARD_CODE = _guard(bool).__code__  # all guards share it


def _is_interrupting(frame: FrameType | None) -> bool:
    """Whether a handler or a finalizer lies between this frame and the call in progress."""
    while frame is not None and (code := frame.f_code) is not _GUARD_CODE:
        if not code.co_filename.startswith(_PACKAGE) and _is_handler_or_finalizer(frame):
            return True
        frame = frame.f_back
    return False


def _is_handler_or_finalizer(frame: FrameType) -> bool:
    """Python gives a handler a number and a frame, and a weak reference's callback a dead one."""
    if frame.f_code.co_name == "__del__":
        return True
    arguments = _positional_arguments(frame)
    if any(type(a) is int and type(b) is FrameType for a, b in pairwise(arguments)):
        return True
    if arguments and type(last := arguments[-1]) is weakref.ref and last() is None:
        return True
    # Some styles begin a handler with `del signum, frame`.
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
