"""The windows of Bluefog's put and get optimizers."""

from functools import partial

from bluefog_lite.api.broadcasting import barrier
from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.backends.host.windows import NeighborWeights
from bluefog_lite.compute.buffer import NOTHING
from bluefog_lite.engine.windows import GET, PUT
from bluefog_lite.optim.asynchronous import WindowSynchronizer
from bluefog_lite.optim.gossip.round import GossipRound
from bluefog_lite.optim.gossip.windows import WindowMix, Windows, reader_of


class PutGetWindows(Windows):
    """Averages with the neighbors' latest values, each of which lies in a slot of the window.

    A rank either puts its values into its neighbors' slots, or `gets` their values into its own.
    """

    gets = False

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

        return WindowMix(finish, lambda: setattr(window, "read", reader_of(group.engine, bucket)))


class PutGetSynchronizer(WindowSynchronizer):
    windows_type = PutGetWindows
    windows: PutGetWindows
