"""Asynchronous gossip, in which ranks write into each other's windows and never wait for a round.

The windows take the place of a codec on the usual gossip path.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from bluefog_lite.api.broadcasting import barrier
from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.backends.host.windows import WINDOWS, open_window
from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import AllOf, Handle
from bluefog_lite.engine.slots import Window
from bluefog_lite.engine.windows import ACCUMULATE
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.topology import Topology
from bluefog_lite.group.view import View
from bluefog_lite.optim.gossip.replaced import Replaced
from bluefog_lite.optim.gossip.round import Codec, GossipRound
from bluefog_lite.replica.inner import Closure

# An update moves X by 1/w times its size, so a rank keeps at least this much of its weight w.
_LEAST_WEIGHT = 0.5


@dataclass
class WindowMix:
    """A bucket's pending mix through windows. `release` runs however the mix ends."""

    finish: Callable[[], None]
    release: Callable[[], None] = lambda: None

    def wait(self) -> None:
        self.release()

    discard = cancel = wait


class Windows(Codec):
    """An unnamed window for each bucket of parameters. They are freed with the optimizer.

    Attributes:
        force_barrier: Whether the ranks wait for each other in every round after all.
        survives_losses: Whether the windows work in a job that goes on without lost ranks.
    """

    force_barrier = survives_losses = False

    def __init__(self, group: Group, replaced: Replaced) -> None:
        self._group = group
        self._server = group.engine.windows
        self._replaced = replaced
        self._windows: dict[tuple[torch.dtype, int], Window] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._windows)

    def open(self, topology: Topology, buckets: list[Bucket]) -> None:
        """Create the windows. All ranks must call this method together."""
        self._topology, orphans = topology, self._server.orphans
        while orphans:
            self._server.free(orphans.pop())
        for bucket in buckets:
            with Call(self._group, scope=WINDOWS) as call:
                description = f"{self.describe()} for {bucket.text}"
                read = reader_of(call.engine, bucket)
                options = {"zero_init": True, "survives_losses": self.survives_losses}
                window = open_window(call, description, topology, bucket.dtype, read, **options)
            self._windows[bucket.dtype, bucket.nbytes] = window
        # The garbage collector may run inside the engine, so it only lists the windows to close.
        weakref.finalize(self, orphans.extend, self._windows.values())

    def flush(self) -> None:
        """Wait until all that this rank has sent through these windows has arrived."""
        for window in self._windows.values():
            self._server.flush(window)

    def close(self) -> None:
        while self._windows:
            self._server.free(self._windows.popitem()[1])

    def _window(self, bucket: Bucket) -> Window:
        if (window := self._windows.get((bucket.dtype, bucket.nbytes))) is None:
            raise RuntimeError(
                "this optimizer has no window for its parameters: they have changed, or it has "
                "been unregistered. Make a new one on all ranks."
            )
        return window


class PushSumWindows(Windows):
    """Asynchronous push-sum, in which a rank's parameters are X = U/w.

    In each round a rank adds its update to U, adds whatever has arrived in its slots to U and w,
    and sends a fraction of both to its out-neighbors. Only X and w are stored, and w is the
    window's `p`.

    A rank sends nothing more to a neighbor until that neighbor has read the last message. So a slow
    or finished rank does not collect all the weight, and no rank ever waits.
    """

    survives_losses = True

    def __init__(self, group: Group, replaced: Replaced) -> None:
        super().__init__(group, replaced)
        self._sent: list[Handle[bool]] = []
        self._view: View | None = None

    def follow(self, view: View) -> None:
        """Send to the neighbors in a view from now on. The ranks need not do this together."""
        if view is self._view:
            return
        group, is_first, self._view = self._group, self._view is None, view
        neighbors = self._topology.over(view.ranks).destinations(group.rank)
        with self._server.paused():
            for window in self._windows.values():
                window.destinations = [group.ranks[rank] for rank in neighbors]
                window.neighbors = set(view.job_ranks) - {group.engine.rank}
                window.users = set(window.neighbors)
                window.unread.clear()  # A rank that returns never reads what went to the lost one.
                if not is_first:  # A lost rank may have had all the weight that could be sent.
                    window.p = max(window.p, (1 + _LEAST_WEIGHT) / 2)

    @property
    def weights(self) -> list[float]:
        """This rank's weight w for each bucket."""
        return [window.p for window in self._windows.values()]

    @weights.setter
    def weights(self, values: list[float]) -> None:
        for index, window in enumerate(self._windows.values()):
            window.p = values[index] if index < len(values) else 1.0

    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        if self.force_barrier:
            self.flush()
            barrier(self._group)
        window, before = self._window(bucket), bucket.snapshot()

        def finish() -> None:
            self._group.engine.progress.poll_once()
            done = [handle for handle in self._sent if handle.poll()]
            self._sent = [handle for handle in self._sent if handle not in done]
            self.receive(bucket, before, consume=True)
            self._send(window, bucket)
            AllOf(done).wait()  # This only raises the errors of earlier sends.

        return WindowMix(finish)

    def update_locally(self, buckets: list[Bucket], update: Closure) -> Any:
        """Run an update between rounds. It must move U, and so it moves X by 1/w times as much."""
        before = [bucket.snapshot() for bucket in buckets]
        try:
            return update()
        finally:
            for bucket, old in zip(buckets, before, strict=True):
                more, new = 1 / self._window(bucket).p - 1, bucket.snapshot()
                bucket.add([new.view, old.view], (more, -more))

    def receive(self, bucket: Bucket, before: Buffer | None, consume: bool) -> float:
        """Add the slots to U and w, and return the new w. With `consume`, also empty the slots.

        The new U is wS + (X − S) + the slots. S is `before`, which holds X from before this rank's
        update, or else the current X.
        """
        window, now = self._window(bucket), bucket.snapshot()
        # A parameter that the script has replaced must not be mixed with its older values.
        replaced = compress(bucket.tensors, self._replaced.take("codec", bucket.tensors, consume))
        kept = [(each.detach(), each.detach().clone()) for each in replaced]
        with self._server.paused():
            slots = window.terms(dict.fromkeys(window.slots, 1.0))
            weight = window.p + sum(slot.p for slot in window.slots.values())
            terms = [((before or now).view, window.p - 1), (now.view, 1 - weight), *slots.values()]
            bucket.add([view for view, _ in terms], tuple(factor / weight for _, factor in terms))
            if consume:
                window.p = weight
                for slot in window.slots.values():
                    slot.put(None)
                    slot.p = 0.0
                self._server.report_read(window, list(slots))
        for parameter, values in kept:
            parameter.copy_(values)
        return weight

    def _send(self, window: Window, bucket: Bucket) -> None:
        """Send a fraction of U and w to each out-neighbor that has read the last message."""
        ready = [peer for peer in window.destinations if peer not in window.unread]
        if ready and window.p > _LEAST_WEIGHT:
            spare = (window.p - _LEAST_WEIGHT) / len(ready)
            weight, payload = min(window.p / (len(ready) + 1), spare), bucket.snapshot()
            with self._server.paused():
                window.unread.update(ready)
                window.p -= weight * len(ready)
                weights = dict.fromkeys(ready, weight)
                self._sent.append(self._server.request(window, ACCUMULATE, weights, payload, 1.0))
        self._group.engine.progress.continue_in_background()


def reader_of(engine: Engine, bucket: Bucket) -> Callable[[], Buffer]:
    """Return a function by which the progress thread reads the current parameters for a get.

    The function works on aliases of the tensors, which keep their memory whatever the script does.
    """

    def read() -> Buffer:
        now = Bucket(engine, [tensor.detach() for tensor in bucket.tensors])
        if (now.dtype, now.nbytes) != (bucket.dtype, bucket.nbytes):
            raise RuntimeError("the parameters have changed their size or type")
        return now.snapshot()

    return read
