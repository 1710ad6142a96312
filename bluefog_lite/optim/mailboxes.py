"""The routes of asynchronous training. Ranks leave their values in each other's windows."""

import weakref
from collections.abc import Callable
from itertools import compress
from typing import Any

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.windows.requests import ACCUMULATE, NOTHING, PUT
from bluefog_lite.engine.windows.window import Window
from bluefog_lite.ops.snapshots import Bucket, Correction
from bluefog_lite.ops.windows.named import CREATING, Named, close_window, open_window
from bluefog_lite.ops.windows.transfers import AllOf
from bluefog_lite.optim.replacements import ReplacementDetector
from bluefog_lite.runtime.barrier import barrier
from bluefog_lite.runtime.context import Call, Context
from bluefog_lite.runtime.topologies import Topology

# A rank's step counts 1/w times in push-sum. So it keeps this much, however little it is sent.
_LEAST_WEIGHT = 0.5


class _Later:
    def __init__(self, apply: Callable[[], None], end: Callable[[], object] = bool) -> None:
        self.apply = apply
        self._end = end

    def wait(self) -> None:
        self._end()

    discard = cancel = wait


class Mailboxes:
    """A window for each type of parameter. They have no names, and go when the optimizer does."""

    def __init__(self, context: Context, topology: Topology, buckets: list[Bucket]) -> None:
        self._context = context
        self._topology = topology
        self._windows: dict[tuple[Any, ...], Window] = {}
        while context.orphaned_windows:
            close_window(context, context.orphaned_windows.pop())
        for bucket in buckets:
            with Call(among=CREATING) as call:
                description = f"{type(self).__name__} for {bucket.text}"
                read = _live(context, bucket)
                window = open_window(call, description, topology, bucket.dtype, read, True)
            self._windows[bucket.dtype, bucket.nbytes] = window
        # The garbage collector may run inside the engine, so it only makes a note.
        weakref.finalize(self, context.orphaned_windows.extend, self._windows.values())

    @property
    def is_open(self) -> bool:
        return bool(self._windows)

    def close(self) -> None:
        while self._windows:
            close_window(self._context, self._windows.popitem()[1])

    def _window(self, bucket: Bucket) -> Window:
        if (window := self._windows.get((bucket.dtype, bucket.nbytes))) is None:
            raise RuntimeError(
                "this optimizer has no window for its parameters: they have changed, or it has "
                "been unregistered. Make a new one on all ranks."
            )
        return window


class Copies(Mailboxes):
    """Each slot holds a neighbor's latest values, by its put or by this rank's get."""

    def start(self, bucket: Bucket, verb: str, given: Any, force_barrier: bool) -> Correction:
        context, window, snapshot = self._context, self._window(bucket), bucket.snapshot()
        argument = "dst_weights" if verb == PUT else "src_weights"
        named = Named(context, "of the optimizer", window, bucket.tensors[0])
        weights = named.weights(argument, given, outward=verb == PUT)
        with context.engine.lock:
            window.read = lambda: snapshot  # until the step has ended, so that no get sees half
            for slot in window.slots.values():
                if not slot.version:  # nothing has come yet
                    slot.put(snapshot)

        def request() -> Handle[bool]:
            payload = snapshot if verb == PUT else NOTHING
            with context.engine.lock:
                parts = [
                    context.requests.start(window, verb, r, payload, w) for r, w in weights.items()
                ]
            context.progress.hand_over()
            return AllOf(parts)

        early = None if force_barrier else request()

        def apply() -> None:
            if early is None:
                barrier()  # all have their snapshots, and are done with the last ones
            (early or request()).wait()
            if early is None:
                barrier()
            own, sources = self._topology.mean_weights(context.rank)
            with context.engine.lock:
                terms = [(snapshot.view, own - 1), *window.terms(sources).values()]
                bucket.add([view for view, _ in terms], tuple(weight for _, weight in terms))

        return _Later(apply, lambda: setattr(window, "read", _live(context, bucket)))


class Shares(Mailboxes):
    """The parameters are X = U/w. A rank adds its step to U, takes in its slots, and sends shares.

    It sends a neighbor nothing more until that has read the last share. So a slow or finished rank
    does not soak up the weight, and no rank ever waits.
    """

    def __init__(
        self,
        context: Context,
        topology: Topology,
        buckets: list[Bucket],
        detector: ReplacementDetector,
    ) -> None:
        super().__init__(context, topology, buckets)
        self._detector = detector
        self._sent: list[Handle[None]] = []

    @property
    def weights(self) -> list[float]:
        return [window.p for window in self._windows.values()]

    @weights.setter
    def weights(self, values: list[float]) -> None:
        for index, window in enumerate(self._windows.values()):
            window.p = values[index] if index < len(values) else 1.0

    def __call__(self, name: str, bucket: Bucket) -> Correction:
        window, before = self._window(bucket), bucket.snapshot()

        def apply() -> None:
            self._context.progress.look_in()
            done = [handle for handle in self._sent if handle.poll()]
            self._sent = [handle for handle in self._sent if handle not in done]
            self._take_in(window, bucket, before, consume=True)
            self._send(window, bucket)
            AllOf(done).wait()

        return _Later(apply)

    def step_locally(self, buckets: list[Bucket], adapt: Callable[[], Any]) -> Any:
        """Between communications too, a step must move U, and so X by 1/w times as much."""
        before = [bucket.snapshot() for bucket in buckets]
        try:
            return adapt()
        finally:
            for bucket, old in zip(buckets, before, strict=True):
                more, new = 1 / self._window(bucket).p - 1, bucket.snapshot()
                bucket.add([new.view, old.view], (more, -more))

    def settle(self, buckets: list[Bucket], consume: bool) -> list[float]:
        """All ranks call it. X takes in all that is in flight, and the new weights are returned."""
        self._context.requests.wait_for_own()
        barrier()
        weights = [self._take_in(self._window(each), each, None, consume) for each in buckets]
        barrier()
        return weights

    def _take_in(
        self, window: Window, bucket: Bucket, before: Buffer | None, consume: bool
    ) -> float:
        """U = wS + (X − S) + the slots, where S is X from before this rank's step."""
        now = bucket.snapshot()
        # A parameter that the script has replaced must not take in shares of its old values.
        replaced = compress(bucket.tensors, self._detector.which_replaced(bucket.tensors, consume))
        kept = [(each.detach(), each.detach().clone()) for each in replaced]
        with self._context.engine.lock:
            slots = window.terms(dict.fromkeys(window.slots, 1.0))
            weight = window.p + sum(slot.p for slot in window.slots.values())
            terms = [((before or now).view, window.p - 1), (now.view, 1 - weight), *slots.values()]
            bucket.add([view for view, _ in terms], tuple(factor / weight for _, factor in terms))
            if consume:
                window.p = weight
                for slot in window.slots.values():
                    slot.put(None)
                    slot.p = 0.0
                self._context.requests.tell_of_reading(window, list(slots))
        for parameter, values in kept:
            parameter.copy_(values)
        return weight

    def _send(self, window: Window, bucket: Bucket) -> None:
        context = self._context
        ready = [peer for peer in window.destinations if peer not in window.unread]
        if ready and window.p > _LEAST_WEIGHT:
            spare = (window.p - _LEAST_WEIGHT) / len(ready)
            share, payload = min(window.p / (len(ready) + 1), spare), bucket.snapshot()
            with context.engine.lock:
                window.unread.update(ready)
                window.p -= share * len(ready)
                start = context.requests.start
                self._sent += [
                    start(window, ACCUMULATE, peer, payload, share, 1.0) for peer in ready
                ]
        context.progress.hand_over()


def _live(context: Context, bucket: Bucket) -> Callable[[], Buffer]:
    """For the progress thread, so on aliases that keep their memory whatever the user does."""

    def read() -> Buffer:
        now = Bucket(context.engine, [tensor.detach() for tensor in bucket.tensors])
        if (now.dtype, now.nbytes) != (bucket.dtype, bucket.nbytes):
            raise RuntimeError("the parameters have changed their size or type")
        return now.snapshot()

    return read
