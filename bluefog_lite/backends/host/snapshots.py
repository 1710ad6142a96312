"""Mixes an optimizer's tensors X by applying X += (W − I)S, where S is a snapshot of each rank's X.

The snapshots of the peers are kept until the optimizer asks for the mix. One pass then reads all of
them, in place if the peers are on the same host, and writes X. No buffer for WS is needed.
"""

import time
from contextlib import nullcontext
from typing import Any

from bluefog_lite.backends import advice
from bluefog_lite.backends.buckets import (
    AroundChange,
    Bucket,
    BucketMix,
    PendingResult,
    start_mix_with,
)
from bluefog_lite.backends.host.averaging import average
from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import Mixer, minus_identity
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import PIECE_BYTES, STAGING_BYTES, Exchange, Mix, Task
from bluefog_lite.engine.wire.messages import Message
from bluefog_lite.group.group import Call
from bluefog_lite.group.weights import Mixing

_WORTH_A_WAIT = 5e-3  # In seconds.
_CACHED_BYTES = 2 << 20  # Whoever watches a part change finds it in the cache.


def start_mix(call: Call, bucket: Bucket, mixing: Mixing) -> BucketMix:
    """Implement `Backend.start_mix`."""
    if bucket.gpu:
        return start_mix_with(bucket, lambda flat: average(call, bucket.kind, flat, mixing))
    engine, snapshot = call.engine, bucket.snapshot()
    weights = minus_identity(mixing.factors, mixing.position)
    sends = [(peer, snapshot, weight) for peer, weight in mixing.destinations.items()]
    exchange = Exchange(sends, mixing.sources, substitute=(snapshot, 0))
    task = Task(bucket.description, [exchange], addressed=mixing.addressed, advice=advice.STEPS)
    remote = sum(not engine.router.is_local(peer) for peer in mixing.sources)
    if (remote - 1) * bucket.nbytes > STAGING_BYTES:
        # Keeping all the snapshots would take too much memory, so they are mixed as they arrive.
        change, segments = engine.pool.take(bucket.nbytes), [(bucket.dtype, bucket.nbytes)]
        exchange.sink = Mix(change, snapshot, mixing.position, (tuple(weights), 1.0), segments)
        return PendingResult(call.run(task), lambda _: bucket.add([change.view], (1.0,)))
    exchange.sink = sink = _HeldSink(bucket, snapshot, mixing.position, weights)
    task.is_held = True
    task.is_passive = not remote and all(map(engine.router.is_local, mixing.destinations))
    mix = _HeldMix(call.run(task), sink, bucket if remote else None)
    is_pulled = remote and not engine.is_pushed_to(mixing.sources)
    if is_pulled and engine.clock is time.monotonic:  # In the simulator, computing takes no time.
        mix.wait_until_flowing()
    return mix


class _HeldSink:
    """A sink that receives the payloads in whole, and adds them to the bucket once `is_due`."""

    def __init__(self, bucket: Bucket, own: Buffer, position: int, weights: list[float]) -> None:
        self.is_due = self.is_applied = False
        self.weights = weights
        self.around: AroundChange | None = None
        self.bucket = bucket
        self._own: Buffer | None = own
        self._position = position
        self._messages: list[Message] = []
        self._added = 0  # The bytes that have been added so far.

    def is_flowing(self) -> bool:
        """Return whether bytes have arrived from every source."""
        return bool(self._messages) and all(len(each.peek()) for each in self._messages)

    def open(self, messages: list[Message], pool: Pool) -> None:
        self._messages = messages
        for message in messages:
            if message.needs_fetch:
                message.fetch(pool.take(message.nbytes), PIECE_BYTES)

    def drain(self, mixer: Mixer) -> bool:
        messages = self._messages
        if not self.is_due:
            return False
        assert self._own is not None
        inputs, senders_weights = [m.peek() for m in messages], [m.weight for m in messages]
        inputs.insert(self._position, self._own.view)
        senders_weights.insert(self._position, 1.0)
        weights = tuple(a * b for a, b in zip(self.weights, senders_weights, strict=True))
        bucket, arrived = self.bucket, min(map(len, inputs))
        if any(message.is_in_transit() for message in messages):
            # The link would stand idle during the mix, so most of that is done in the meantime.
            if any(weights) and arrived > self._added and bucket.is_native():
                self._add_up_to(arrived, inputs, weights)
            return False
        if any(weights) and not (self._added or self.around):
            bucket.add(inputs, weights)
        elif any(weights) or self.around:  # That is told even of a change of zero.
            if not bucket.is_native():
                raise RuntimeError("a parameter has changed its layout in the middle of a mix")
            self._add_up_to(arrived, inputs, weights)
        self.is_applied, self._own, self._messages = True, None, []
        return True

    def _add_up_to(self, end: int, inputs: list[memoryview], weights: tuple[float, ...]) -> None:
        self.bucket.mark_changed()
        while (start := self._added) < end:
            stop = min(start + _CACHED_BYTES, end) if self.around else end
            part = self.bucket.part(start, stop)
            with self.around(part) if self.around else nullcontext():
                if any(weights):
                    self.bucket.add_part(part, [each[start:stop] for each in inputs], weights)
            self._added = stop


class _HeldMix:
    """The `BucketMix` of a `_HeldSink`. It is given the bucket if a source is on another host."""

    def __init__(self, handle: Handle[Any], sink: _HeldSink, bucket: Bucket | None) -> None:
        self._handle = handle
        self._sink = sink
        self._bucket = bucket

    def wait_until_flowing(self) -> None:
        """If the link sets the pace, get the transfer going before the model computes.

        The first messages of a transfer answer each other. A background thread is slow at that
        while the cores are busy, and the link stands idle meanwhile. The wait is limited to half of
        what the last mix has waited anyway.
        """
        assert self._bucket is not None
        start, limit = time.monotonic(), self._bucket.seconds_waited / 2
        if limit > _WORTH_A_WAIT:
            self._handle.drive(lambda: self._sink.is_flowing() or time.monotonic() > start + limit)
        self._bucket.seconds_waited = time.monotonic() - start

    def finish(self) -> None:
        start, self._sink.is_due = time.monotonic(), True
        self._handle.resume_until(lambda: self._sink.is_applied)
        if self._bucket is not None:
            self._bucket.seconds_waited += time.monotonic() - start

    def has_parts(self) -> bool:
        return self._sink.bucket.is_native()

    def finish_in_parts(self, around: AroundChange) -> None:
        self._sink.around = around
        self.finish()

    def wait(self) -> None:
        self._handle.wait()

    def discard(self) -> None:
        self.cancel()
        self.wait()

    def cancel(self) -> None:
        """Let the sink run with zero weights, which only releases the peers' snapshots."""
        self._sink.weights = [0.0] * len(self._sink.weights)
        self._sink.is_due, self._sink.around = True, None
        self._handle.resume_until(lambda: True)
