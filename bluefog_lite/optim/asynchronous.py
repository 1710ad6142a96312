"""Asynchronous gossip, in which ranks write into each other's windows and never wait for a round.

The windows take the place of a codec on the usual gossip path. `PutGetWindows` serves Bluefog's put
and get optimizers, and `PushSumWindows` serves asynchronous push-sum. The synchronizers at the end
of this module add what differs outside a round: joining, checkpoints and local steps.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch

from bluefog_lite.api.broadcasting import barrier
from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.backends.host.windows import WINDOWS, NeighborWeights, open_window
from bluefog_lite.compute.buffer import NOTHING, Buffer
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import AllOf, Handle
from bluefog_lite.engine.windows import ACCUMULATE, GET, PUT, Window
from bluefog_lite.group.group import Call, Group
from bluefog_lite.group.topology import Topology
from bluefog_lite.group.view import View
from bluefog_lite.optim.gossip_round import Codec, GossipRound
from bluefog_lite.optim.inner import Closure
from bluefog_lite.optim.replacements import ReplacementDetector
from bluefog_lite.optim.synchronizer import Synchronizer

# An update moves X by 1/w times its size, so a rank keeps at least this much of its weight w.
_LEAST_WEIGHT = 0.5


@dataclass
class _WindowMix:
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
        gets: Whether a rank fetches its neighbors' values instead of sending its own values. Only
            `PutGetWindows` offers this choice.
        survives_losses: Whether the windows work in a job that goes on without lost ranks.
    """

    force_barrier = gets = survives_losses = False

    def __init__(self, group: Group, detector: ReplacementDetector) -> None:
        self._group = group
        self._server = group.engine.windows
        self._detector = detector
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
                read = _reader(call.engine, bucket)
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


class PutGetWindows(Windows):
    """Averages with the neighbors' latest values, each of which lies in a slot of the window.

    A rank either puts its values into its neighbors' slots, or gets their values into its own.
    """

    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        group, window, snapshot = self._group, self._window(bucket), bucket.snapshot()
        _, src_weights, dst_weights = round.matrix.weights
        checker = NeighborWeights(group, window, "of the optimizer")
        if not self.gets:
            verb, payload, weights = PUT, snapshot, checker.of_destinations(dst_weights)
        else:
            verb, payload, weights = GET, NOTHING, checker.of_sources("src_weights", src_weights)
        with self._server.paused():
            # Gets read the snapshot until the step ends, so that none sees half of an update.
            window.read = lambda: snapshot
            for slot in window.slots.values():
                if not slot.version:  # Nothing has arrived from this neighbor yet.
                    slot.put(snapshot)

        request = partial(self._server.request, window, verb, weights, payload)
        early = None if self.force_barrier else request()

        def finish() -> None:
            if early is None:
                barrier(group)  # Now all ranks have new snapshots, and have used the old ones.
            (early or request()).wait()
            if early is None:
                barrier(group)
            own, by_rank = self._topology.mean_weights(group.rank)
            sources = {group.ranks[rank]: weight for rank, weight in by_rank.items()}
            with self._server.paused():
                terms = [(snapshot.view, own - 1), *window.terms(sources).values()]
                bucket.add([view for view, _ in terms], tuple(weight for _, weight in terms))

        return _WindowMix(finish, lambda: setattr(window, "read", _reader(group.engine, bucket)))


class PushSumWindows(Windows):
    """Asynchronous push-sum, in which a rank's parameters are X = U/w.

    In each round a rank adds its update to U, adds whatever has arrived in its slots to U and w,
    and sends a fraction of both to its out-neighbors. Only X and w are stored, and w is the
    window's `p`.

    A rank sends nothing more to a neighbor until that neighbor has read the last message. So a slow
    or finished rank does not collect all the weight, and no rank ever waits.
    """

    survives_losses = True

    def __init__(self, group: Group, detector: ReplacementDetector) -> None:
        super().__init__(group, detector)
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

        return _WindowMix(finish)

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
        replaced = compress(bucket.tensors, self._detector.which_replaced(bucket.tensors, consume))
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


def _reader(engine: Engine, bucket: Bucket) -> Callable[[], Buffer]:
    """Return a function by which the progress thread reads the current parameters for a get.

    The function works on aliases of the tensors, which keep their memory whatever the script does.
    """

    def read() -> Buffer:
        now = Bucket(engine, [tensor.detach() for tensor in bucket.tensors])
        if (now.dtype, now.nbytes) != (bucket.dtype, bucket.nbytes):
            raise RuntimeError("the parameters have changed their size or type")
        return now.snapshot()

    return read


class WindowSynchronizer(Synchronizer):
    """The synchronizer of Bluefog's put and get optimizers, and the base of push-sum's."""

    is_asynchronous = True
    _windows_type: type[Windows] = PutGetWindows

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.windows = self.gossip.codec = self._windows_type(self.group, self._detector)

    def open_windows(self, topology: Topology) -> None:
        """Create the windows, which start from the current parameters. All ranks must call this."""
        self.windows.open(topology, self._buckets())

    def retire(self) -> None:
        """Also free the windows, whose contents would not fit what a newer optimizer trains."""
        super().retire()
        self.windows.close()

    def join(self) -> Iterator[None]:
        yield
        barrier(self.group)  # No rank needs the steps of another, so there are none to follow.

    def _run_rule(
        self, is_due: bool, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        if not self.windows.is_open and self.parameters():
            raise RuntimeError("this optimizer has been unregistered, or replaced by a newer one")
        if update is not None and not is_due:
            update = partial(self._update_locally, update)
        return super()._run_rule(is_due, update, errors, has_closure)

    def _update_locally(self, update: Closure) -> Any:
        """Run the inner optimizer in a step that does not communicate."""
        return update()

    def _buckets(self) -> list[Bucket]:
        return self.gossip.buckets(self.parameters())


class PushSumSynchronizer(WindowSynchronizer):
    """The synchronizer of asynchronous push-sum, which must account for every rank's weight w."""

    _windows_type = PushSumWindows
    windows: PushSumWindows

    def _run_rule(
        self, is_due: bool, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        if (membership := self.group.membership) is not None:
            membership.recovery.raise_if_stopped()
            self.group.announce(self.group.view_in(membership.recovery.epoch))
            self.windows.follow(self.group.view)
        return super()._run_rule(is_due, update, errors, has_closure)

    def finish_exchanges(self) -> None:
        self.windows.flush()

    def make_room_for_newcomers(self) -> None:
        """Take in all that is in transit. Every weight is then 1 again, as at the start."""
        with torch.no_grad(), self._inner.copies.following():
            self._detector.check()
            for bucket in self._buckets():
                self.windows.receive(bucket, None, consume=True)
        self._detector.after_step()
        self.windows.weights = []

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "weights": self.windows.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.windows.weights = state.get("weights", [])

    def before_checkpoint(self, is_loading: bool) -> None:
        if self.windows.is_open:
            with self._inner.copies.following():
                self.settle(consume=True)
            self._detector.after_step()
        super().before_checkpoint(is_loading)

    def weighted_parameters(self) -> list[torch.Tensor]:
        return self.parameters() if self.windows.is_open else []

    def settle(self, consume: bool) -> list[tuple[list[torch.Tensor], float]]:
        buckets = self._buckets()
        self._detector.check()
        self.windows.flush()
        barrier(self.group)
        settled = [(each.tensors, self.windows.receive(each, None, consume)) for each in buckets]
        barrier(self.group)
        return settled

    def _update_locally(self, update: Closure) -> Any:
        return self.windows.update_locally(self._buckets(), update)
