"""Corrects tensors by the mix of an earlier snapshot of them: X += WS − S.

Only the snapshot S is exchanged, so the tensors stay where they are, and stay the user's to edit.
Nothing touches them before `apply`. Then one pass reads the peers' snapshots, in place on the same
host, and writes X.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch

from bluefog_lite.compute.buffer import Buffer, as_tensor, bytes_of
from bluefog_lite.compute.mixing import KERNEL_TYPES, Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.compute.scattered import Scattered
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fusion import layout_for, type_name
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.messages import Message
from bluefog_lite.engine.sinks import ALL_WINDOWS_BYTES, PIECE_BYTES, Mix
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.ops.averaging import start_average
from bluefog_lite.ops.gpu import neighbors
from bluefog_lite.ops.gpu.calls import GpuCall, cuda_device_of
from bluefog_lite.ops.operand import Operand
from bluefog_lite.ops.weights import Mixing
from bluefog_lite.runtime.context import Call


class Bucket(Scattered):
    """Tensors of one type, which travel as one."""

    def __init__(self, engine: Engine, tensors: list[torch.Tensor]) -> None:
        super().__init__(tensors, engine.mixer)
        self._pool = engine.pool
        self.was_finite: bool | None = None  # at the latest snapshot

    @cached_property
    def text(self) -> str:
        return layout_for(tuple((each.dtype, each.shape) for each in self.tensors)).text

    def snapshot(self) -> Buffer:
        snapshot = self._pool.take(self.nbytes)
        self.was_finite = self.gather(snapshot.view)
        return snapshot


class Buckets:
    """Sorts tensors into buckets, and remembers the latest, as training brings the same again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: tuple[list[int], list[Bucket]] = ([], [])

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Bucket]:
        identities, buckets = list(map(id, tensors)), self._latest[1]
        if identities != self._latest[0] or any(bucket.has_moved() for bucket in buckets):
            Operand(self._engine, list(tensors), in_place=True)
            tensors = _each_byte_once(tensors)
            types = dict.fromkeys(each.dtype for each in tensors)
            for dtype in types.keys() - KERNEL_TYPES.keys():
                raise TypeError(f"cannot average a tensor of {type_name(dtype)}")
            buckets = [Bucket(self._engine, [t for t in tensors if t.dtype == d]) for d in types]
            self._latest = (identities, buckets)
        return buckets


def _each_byte_once(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tied weights may be several tensors on one memory, which must be corrected only once."""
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
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize


class Correction(Protocol):
    def apply(self) -> None:
        """Waits for all inputs, and then changes the tensors."""

    def wait(self) -> None:
        """Returns when the peers need nothing more of this rank."""

    def discard(self) -> None:
        """In place of both: it ends the exchange, and changes nothing."""

    def cancel(self) -> None:
        """Like `discard`, but it does not wait. It may be called at any stage, after an error."""


class Void:
    """A correction whose snapshot no longer counts."""

    def __init__(self, correction: Correction) -> None:
        self.apply = self.discard = correction.discard
        self.cancel = correction.cancel

    def wait(self) -> None:
        pass


def start_correction(call: Call, bucket: Bucket, mixing: Mixing) -> Correction:
    """With W from a neighbor average."""
    engine = call.context.engine
    kind = f"optimizer.step for {bucket.text}, as"
    if cuda_device_of(bucket.tensors):

        def average(flat: torch.Tensor) -> Handle[Any]:
            if isinstance(call, GpuCall):  # it may read the snapshot where it lies
                return neighbors.start_average(
                    call, kind, Operand(engine, flat), mixing, True, False
                )
            return start_average(call, kind, flat, mixing, blocking=False)

        return start_correction_by(bucket, average)
    weights = [weight / mixing.factors[1] for weight in mixing.factors[0]]
    weights[mixing.position] -= 1
    snapshot = bucket.snapshot()
    exchange = Exchange(
        [(peer, snapshot, w) for peer, w in mixing.destinations.items()], mixing.sources
    )
    if engine.recovery is not None:
        exchange.stand_in = snapshot, 0
    flat = f"{type_name(bucket.dtype)}[{bucket.nbytes // bucket.dtype.itemsize}]"
    task = Task(f"{kind} {flat}", [exchange], addressed=mixing.addressed)
    task.advice = "All ranks must take the same steps, on the same topology."
    remote = sum(not engine.router.is_local(peer) for peer in mixing.sources)
    if (remote - 1) * bucket.nbytes > ALL_WINDOWS_BYTES:  # too many to keep: mix them as they come
        change = engine.pool.take(bucket.nbytes)
        segments = [(bucket.dtype, bucket.nbytes)]
        exchange.sink = Mix(change, snapshot, mixing.position, (tuple(weights), 1.0), segments)
        return Finished(call.start(task, False), lambda _: bucket.add([change.view], (1.0,)))
    exchange.sink = sink = _Held(bucket, snapshot, mixing.position, weights)
    task.is_held = True
    task.is_passive = not remote and all(map(engine.router.is_local, mixing.destinations))
    return _Pending(call.start(task, False), sink)


def start_correction_by(bucket: Bucket, average: Callable[[Any], Handle[Any]]) -> Correction:
    """With W from any nonblocking average."""
    if device := cuda_device_of(bucket.tensors):
        flat = bucket.flat_on(device)

        def replace(mean: torch.Tensor) -> None:
            bucket.add_flat(flat, -1.0)  # first, so that an unchanged X is rounded only once
            bucket.add_flat(mean, 1.0)

        return Finished(average(flat), replace)
    snapshot = bucket.snapshot()
    handle = average(as_tensor(snapshot.view, bucket.dtype))
    return Finished(handle, lambda mean: bucket.add([bytes_of(mean), snapshot.view], (1.0, -1.0)))


class Finished:
    """A correction that `use` makes from the result of an ordinary operation."""

    def __init__(self, handle: Handle[Any], use: Callable[[Any], None]) -> None:
        self._pending = [(handle, use)]

    def apply(self) -> None:
        handle, use = self._pending.pop()
        use(handle.wait())

    def wait(self) -> None:
        pass

    def discard(self) -> None:
        self._pending.pop()[0].wait()

    def cancel(self) -> None:
        self._pending.clear()


class _Held:
    """A sink that takes the payloads in whole, and uses them only once it `is_due`."""

    def __init__(self, bucket: Bucket, own: Buffer, position: int, weights: list[float]) -> None:
        self.is_due = self.is_applied = False
        self._bucket = bucket
        self._own: Buffer | None = own
        self._position = position
        self.weights = weights
        self._messages: list[Message] = []

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._messages = messages
        for message in messages:
            if message.needs_window:
                message.fetch(pool.take(message.nbytes), PIECE_BYTES)

    def drain(self, mixer: Mixer) -> bool:
        if not self.is_due or any(message.is_in_transit() for message in self._messages):
            return False
        assert self._own is not None
        inputs, theirs = [p.peek() for p in self._messages], [p.weight for p in self._messages]
        inputs.insert(self._position, self._own.view)
        theirs.insert(self._position, 1.0)
        if any(weights := tuple(a * b for a, b in zip(self.weights, theirs, strict=True))):
            self._bucket.add(inputs, weights)
        self.is_applied, self._own, self._messages = True, None, []
        return True


class _Pending:
    def __init__(self, handle: Handle[Any], sink: _Held) -> None:
        self._handle = handle
        self._sink = sink

    def apply(self) -> None:
        self._sink.is_due = True
        self._handle.resume_until(lambda: self._sink.is_applied)

    def wait(self) -> None:
        self._handle.wait()

    def discard(self) -> None:
        self.cancel()
        self.wait()

    def cancel(self) -> None:
        self._sink.weights = [0.0] * len(self._sink.weights)
        self._sink.is_due = True
        self._handle.resume_until(lambda: True)
