"""Finishing nonblocking operations."""

from bluefog_lite.engine.handle import Handle, Result


def poll(handle: Handle[Result]) -> bool:
    """Whether the operation is done, so that `wait` will not block."""
    return _checked(handle).poll()


def wait(handle: Handle[Result]) -> Result:
    """Waits for the operation, and returns its result or raises its error."""
    return (handle if isinstance(handle, Handle) else _checked(handle)).wait()


synchronize = wait


def _checked(handle: Handle[Result]) -> Handle[Result]:
    if not isinstance(handle, Handle):
        raise TypeError(f"expected the handle of a nonblocking call, not {type(handle).__name__}")
    return handle
