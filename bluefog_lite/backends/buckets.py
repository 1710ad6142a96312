"""The tensors that an optimizer mixes, and the mix that is pending for them.

An optimizer sends a snapshot S of its tensors X, goes on training, and later applies X += (W − I)S.
Only the snapshot is exchanged. The tensors keep their storage, and nothing but the user's own code
changes them until the pending mix is finished.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol, cast, runtime_checkable

import torch

from bluefog_lite.backends.layout import layout_for, type_name
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import Buffer, as_tensor, bytes_of
from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.compute.scattered import Part, Scattered
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle

AroundChange = Callable[[Part], AbstractContextManager[None]]


class Bucket(Scattered):
    """Tensors of one dtype, whose snapshot travels as one message."""

    def __init__(self, engine: Engine, tensors: list[torch.Tensor]) -> None:
        super().__init__(tensors, engine.mixer)
        self._pool = engine.pool
        # Whether the latest snapshot had no NaN or infinity. It is None before the first.
        self.was_finite: bool | None = None
        self.seconds_waited = 0.0  # How long the latest mix has waited for the network.

    @cached_property
    def text(self) -> str:
        """The dtypes and shapes of the tensors, on which all ranks must agree."""
        return layout_for(tuple((each.dtype, each.shape) for each in self.tensors)).text

    @cached_property
    def kind(self) -> str:
        """The start of `description`, which is the text that peers compare for a mix."""
        return f"optimizer.step for {self.text}, as"

    @cached_property
    def description(self) -> str:
        return f"{self.kind} {type_name(self.dtype)}[{self.length}]"

    def snapshot(self) -> Buffer:
        """Copy the tensors into one new buffer, and set `was_finite` on the way."""
        snapshot = self._pool.take(self.nbytes)
        self.was_finite = self.gather(snapshot.view)
        return snapshot


class Buckets:
    """Sorts tensors into buckets, and reuses the result while it is given the same tensors."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: tuple[list[int], list[Bucket]] = ([], [])

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Bucket]:
        identities, buckets = list(map(id, tensors)), self._latest[1]
        if identities != self._latest[0] or any(bucket.has_moved() for bucket in buckets):
            Operand(self._engine, list(tensors), in_place=True)  # This checks the tensors.
            tensors = _each_byte_once(tensors)
            types = dict.fromkeys(each.dtype for each in tensors)
            if unsupported := types.keys() - KERNEL_TYPES.keys():
                raise TypeError(f"cannot average a tensor of {type_name(unsupported.pop())}")
            buckets = [Bucket(self._engine, [t for t in tensors if t.dtype == d]) for d in types]
            self._latest = (identities, buckets)
        return buckets


def _each_byte_once(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Leave out tensors that lie within others. Tied weights must be changed only once."""
    kept: list[torch.Tensor] = []
    for each in sorted(tensors, key=lambda t: (str(t.device), t.data_ptr(), -t.nbytes)):
        last = kept[-1] if kept else None
        if last is not None and last.device == each.device and each.nbytes:
            offset = each.data_ptr() - last.data_ptr()
            if offset == 0 and (each.shape, each.stride()) == (last.shape, last.stride()):
                continue
            if _span(last) == last.nbytes and offset < last.nbytes:
                if offset + _span(each) > last.nbytes:
                    shapes = f"{list(last.shape)} and {list(each.shape)}"
                    raise ValueError(f"two parameters, of the shapes {shapes}, partly overlap")
                continue
        if each.nbytes:
            kept.append(each)
    wanted = set(map(id, kept))
    return list({id(t): t for t in tensors if id(t) in wanted or not t.nbytes}.values())


def _span(tensor: torch.Tensor) -> int:
    """Return the number of bytes from the first element of a tensor to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize


class BucketMix(Protocol):
    """The pending mix of one bucket: its exchange has started, and its tensors are unchanged."""

    def finish(self) -> None:
        """Wait for the snapshots of all sources, and then change the tensors."""

    def wait(self) -> None:
        """After `finish`, wait until the peers need nothing more from this rank."""

    def discard(self) -> None:
        """Complete the exchange without changing the tensors, in place of `finish` and `wait`."""

    def cancel(self) -> None:
        """Act like `discard`, but do not wait. After an error, this may be called at any stage."""


@runtime_checkable
class MixInParts(Protocol):
    """A `BucketMix` that can change the tensors in small parts, as the bytes for each arrive."""

    def has_parts(self) -> bool:
        """Return whether `finish_in_parts` can be used, as the tensors are plain host memory."""

    def finish_in_parts(self, around: AroundChange) -> None:
        """Do the work of `finish`, and make each change inside a block of `around(part)`."""


class Pending(Protocol):
    """An operation that has been started, such as the one behind a `Handle`."""

    def wait(self) -> Any: ...


class Polled(Pending, Protocol):
    def is_done(self) -> bool: ...


class PendingResult:
    """A pending mix that waits for an ordinary operation, and passes its result to `apply`."""

    def __init__(self, handle: Pending, apply: Callable[[Any], None]) -> None:
        self._pending = [(handle, apply)]  # Emptying this list frees the buffers.

    def is_ready(self) -> bool:
        return all(cast(Polled, handle).is_done() for handle, _ in self._pending)

    def finish(self) -> None:
        handle, apply = self._pending.pop()
        apply(handle.wait())

    def wait(self) -> None:
        pass

    def discard(self) -> None:
        self._pending.pop()[0].wait()

    def cancel(self) -> None:
        self._pending.clear()


def start_mix_with(bucket: Bucket, average: Callable[[torch.Tensor], Handle[Any]]) -> BucketMix:
    """Start a mix in which `average`, any nonblocking operation, computes WS from a flat S."""
    if device := bucket.gpu:
        flat = bucket.flat_on(device)
        return PendingResult(
            average(flat), lambda mean: bucket.add_flats([mean, flat], (1.0, -1.0))
        )
    snapshot = bucket.snapshot()
    handle = average(as_tensor(snapshot.view, bucket.dtype))
    return PendingResult(
        handle, lambda mean: bucket.add([bytes_of(mean), snapshot.view], (1.0, -1.0))
    )


def cuda_device_of(given: Any) -> torch.device | None:
    """Return the device of a CUDA tensor, or of the first one in a list, and otherwise None."""
    tensors = given if isinstance(given, list | tuple) else [given]
    return next((t.device for t in tensors if isinstance(t, torch.Tensor) and t.is_cuda), None)
