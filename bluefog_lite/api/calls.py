"""The two ends of an operation: choosing its backend, and waiting for its handle."""

import functools
import logging
from typing import Any

import torch

from bluefog_lite.backends import Backend, host, nccl
from bluefog_lite.backends.buckets import cuda_device_of
from bluefog_lite.engine.handle import Handle, Result
from bluefog_lite.group.group import Call, Group, Signature
from bluefog_lite.runtime.state import current, resolve

logger = logging.getLogger(__name__)


def begin(
    group: Group | None,
    tensor: Any,
    name: str | None,
    blocking: bool,
    pair: str = "",
    signature: Signature | None = None,
) -> tuple[Backend, Call]:
    """Begin a call, and choose the backend for its tensor or list of tensors.

    Use the call as a `with` block at once. `pair` names the two ranks if only they make the call.

    The backend is NCCL for CUDA tensors if the group can use it, and otherwise the host.
    """
    runtime = current()
    group, gpus = runtime.world if group is None else resolve(group), runtime.gpus
    device = cuda_device_of(tensor) if gpus.are_present else None
    if device is not None and (on_gpu := gpus.begin(group, device, name, pair, blocking)):
        return nccl, on_gpu
    call = Call(group, name, pair, blocking)
    call.signature = signature
    if call.key.epoch:
        _warn_of_being_alone(runtime.engine.rank)
    return host, call


@functools.cache
def _warn_of_being_alone(rank: int) -> None:
    logger.warning(
        "rank %d has joined late, so its operations cover no other rank until its first training "
        "pass. Skip them if bf.joined_late(), and pass on values with bf.register_state.",
        rank,
    )


def poll(handle: Handle[Result]) -> bool:
    """Return whether a nonblocking operation has finished.

    This function does not block. If the operation has failed, `wait` raises the error. `win_poll`
    is another name for this function.

    Args:
        handle: The `Handle` that a nonblocking call returned.

    Returns:
        True if the operation has succeeded or failed, so that `wait` will not block.

    Raises:
        TypeError: `handle` is not a `Handle`.

    Example:
        >>> def main():
        ...     handle = bf.allreduce_nonblocking(torch.tensor(float(bf.rank())))
        ...     while not bf.poll(handle):
        ...         pass  # Do other work here.
        ...     return bf.poll(handle), bf.wait(handle).item()
        >>> bf.simulate(main, 2)
        [(True, 0.5), (True, 0.5)]
    """
    return _checked(handle).poll()


def wait(handle: Handle[Result]) -> Result:
    """Wait for a nonblocking operation to finish, and return its result.

    If the operation has failed, this function raises its error. Waiting for the same handle again
    gives the same result or error. `synchronize` and `win_wait` are other names for this function.

    Args:
        handle: The `Handle` that a nonblocking call returned.

    Returns:
        The value that the blocking variant of the operation would return.

    Raises:
        TypeError: `handle` is not a `Handle`.
        BluefogError: The operation failed, for example with a `MismatchError`, a `PeerLostError` or
            a `StallError`.

    Example:
        >>> def main():
        ...     handle = bf.allreduce_nonblocking(torch.tensor(float(bf.rank())))
        ...     return bf.wait(handle).item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """
    return (handle if isinstance(handle, Handle) else _checked(handle)).wait()


synchronize = win_wait = wait
win_poll = poll


def _checked(handle: Handle[Result]) -> Handle[Result]:
    if not isinstance(handle, Handle):
        raise TypeError(f"expected the handle of a nonblocking call, not {type(handle).__name__}")
    return handle


def before_making_equal(group: Group | None, tensors: Any) -> None:
    """Tell the optimizers that a global operation is about to overwrite some tensors.

    If those are parameters, an exchange from before the operation must not move them apart again.
    """
    runtime = current()
    if runtime.optimizers and not runtime.averaged_blocks:
        listed = tensors if isinstance(tensors, list | tuple) else [tensors]
        plain = [x for x in listed if isinstance(x, torch.Tensor) and x.layout is torch.strided]
        for optimizer in list(runtime.optimizers.values()):
            optimizer.before_making_equal(resolve(group), plain)
