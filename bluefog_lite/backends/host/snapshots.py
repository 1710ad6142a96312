"""Mixes an optimizer's tensors X by applying X += (W − I)S, where S is a snapshot of each rank's X.

The snapshots of the peers are kept until the optimizer asks for the mix. One pass then reads all of
them, in place if the peers are on the same host, and writes X. No buffer for WS is needed.

W is the mixing matrix and I is the identity. A *bucket* holds the tensors of one dtype. A *sink*
consumes the payloads that an exchange receives: the engine calls `open` when the headers have
arrived, and then `drain` until that returns True.
"""

from typing import Any

from bluefog_lite.backends.buckets import (
    Bucket,
    BucketMix,
    PendingResult,
    cuda_device_of,
    start_mix_with,
)
from bluefog_lite.backends.host.averaging import average
from bluefog_lite.backends.layout import type_name
from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.messages import Message
from bluefog_lite.engine.task import PIECE_BYTES, STAGING_BYTES, Exchange, Mix, Task
from bluefog_lite.group.group import Call
from bluefog_lite.group.weights import Mixing


def start_mix(call: Call, bucket: Bucket, mixing: Mixing) -> BucketMix:
    """Implement `Backend.start_mix`.

    `weights` is this rank's row of W − I, with its own entry at `mixing.position`. `mixing.factors`
    holds the row of W as (numerators, divisor). A *held* task waits for the optimizer before it
    mixes. A *passive* one needs no background work, as all its peers read the snapshot in place.
    """
    if cuda_device_of(bucket.tensors):
        return start_mix_with(bucket, lambda flat: average(call, bucket.kind, flat, mixing))
    engine, snapshot = call.engine, bucket.snapshot()
    weights = [weight / mixing.factors[1] for weight in mixing.factors[0]]
    weights[mixing.position] -= 1
    sends = [(peer, snapshot, weight) for peer, weight in mixing.destinations.items()]
    exchange = Exchange(sends, mixing.sources, substitute=(snapshot, 0))
    flat = f"{type_name(bucket.dtype)}[{bucket.nbytes // bucket.dtype.itemsize}]"
    task = Task(f"{bucket.kind} {flat}", [exchange], addressed=mixing.addressed)
    task.advice = "All ranks must take the same steps, on the same topology."
    remote = sum(not engine.router.is_local(peer) for peer in mixing.sources)
    if (remote - 1) * bucket.nbytes > STAGING_BYTES:
        # Keeping all the snapshots would take too much memory, so they are mixed as they arrive.
        change, segments = engine.pool.take(bucket.nbytes), [(bucket.dtype, bucket.nbytes)]
        exchange.sink = Mix(change, snapshot, mixing.position, (tuple(weights), 1.0), segments)
        return PendingResult(call.run(task), lambda _: bucket.add([change.view], (1.0,)))
    exchange.sink = sink = _HeldSink(bucket, snapshot, mixing.position, weights)
    task.is_held = True
    task.is_passive = not remote and all(map(engine.router.is_local, mixing.destinations))
    return _HeldMix(call.run(task), sink)


class _HeldSink:
    """A sink that receives the payloads in whole, and adds them to the bucket once `is_due`."""

    def __init__(self, bucket: Bucket, own: Buffer, position: int, weights: list[float]) -> None:
        self.is_due = self.is_applied = False
        self.weights = weights
        self._bucket = bucket
        self._own: Buffer | None = own
        self._position = position
        self._messages: list[Message] = []

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._messages = messages
        for message in messages:
            if message.needs_fetch:
                message.fetch(pool.take(message.nbytes), PIECE_BYTES)

    def drain(self, mixer: Mixer) -> bool:
        messages = self._messages
        if not self.is_due or any(message.is_in_transit() for message in messages):
            return False
        assert self._own is not None
        inputs, senders_weights = [m.peek() for m in messages], [m.weight for m in messages]
        inputs.insert(self._position, self._own.view)
        senders_weights.insert(self._position, 1.0)
        weights = tuple(a * b for a, b in zip(self.weights, senders_weights, strict=True))
        if any(weights):
            self._bucket.add(inputs, weights)
        self.is_applied, self._own, self._messages = True, None, []
        return True


class _HeldMix:
    """The `BucketMix` of a `_HeldSink`."""

    def __init__(self, handle: Handle[Any], sink: _HeldSink) -> None:
        self._handle = handle
        self._sink = sink

    def finish(self) -> None:
        self._sink.is_due = True
        self._handle.resume_until(lambda: self._sink.is_applied)

    def wait(self) -> None:
        self._handle.wait()

    def discard(self) -> None:
        self.cancel()
        self.wait()

    def cancel(self) -> None:
        """Let the sink run with zero weights, which only releases the peers' snapshots."""
        self._sink.weights = [0.0] * len(self._sink.weights)
        self._sink.is_due = True
        self._handle.resume_until(lambda: True)
