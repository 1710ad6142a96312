"""The engine as the layers above see it: the entry point of this package."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.fast.path import MOST_PEERS, FastPath, Peers
from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.recovery import Listener, Recovery
from bluefog_lite.engine.requests import Requests
from bluefog_lite.engine.roll_call import RollCall
from bluefog_lite.engine.task import Task
from bluefog_lite.engine.timeline import Timeline, TracedOperation
from bluefog_lite.engine.visits import Visits
from bluefog_lite.engine.windows import WindowServer
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.engine.wire.frames import OpId, OpKey
from bluefog_lite.engine.wire.link import BYTES_SENT, PendingSend
from bluefog_lite.net.timing import LinkTiming
from bluefog_lite.transport.base import MAX_BODY_BYTES, PushTransport, Router


class Traffic(NamedTuple):
    """The totals of one `Link`."""

    route: str
    bytes_sent: int = 0
    seconds_waited: float = 0.0
    share_of_waiting: float = 0.0
    timing: LinkTiming | None = None


class Engine:
    """Runs the operations of one rank, for all of its groups. Any thread may call its methods.

    With `threaded=False`, as in a simulation, only the calls themselves drive the engine.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        router: Router,
        pool: Pool,
        mixer: Mixer,
        clock: Callable[[], float] = time.monotonic,
        threaded: bool = True,
    ) -> None:
        self.rank = rank
        self.size = size
        self.router = router
        self.pool = pool
        self.mixer = mixer
        self.clock = clock
        self._matcher = matcher = Matcher(rank, size, router, pool, mixer, clock)
        self.progress = Progress(matcher, threaded)
        self.control = matcher.control
        self.windows = WindowServer(matcher, self.progress)
        self.requests = Requests(matcher, self.progress)
        self.visits = Visits(matcher)
        self.roll_call = RollCall(matcher, self.progress)
        self.timeline: Timeline | None = None

    @property
    def timeout(self) -> float:
        """How many seconds an operation may make no progress before it fails."""
        return self.progress.stalls.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.progress.stalls.timeout = seconds

    def start(self, key: OpKey, task: Task, sent: Sequence[PendingSend] | None = None) -> Operation:
        """Start a task. If the fast path has sent its first messages, `sent` holds those sends."""
        matcher = self._matcher
        with matcher.lock:
            matcher.policy.raise_if_stopped()
            return matcher.start(key, task, sent)

    def count(self, key: OpKey) -> int:
        """Return how many operations have started under a key."""
        return self._matcher.counts.get(key, 0)

    def fail_call(self, key: OpKey, error: BaseException, has_started: bool) -> None:
        """Record that a call raised an exception, so that peers get an error and do not hang.

        `has_started` says whether the call got as far as `start`. If not, it is counted here, so
        that later calls still match those of the peers.
        """
        matcher, failure = self._matcher, Failure.raised(self.rank, error)
        with matcher.lock:
            matcher.policy.on_abort()
            if not has_started:
                matcher.skip(key, failure)
            elif operation := matcher.active.get(OpId(key, self.count(key))):
                operation.abort(failure)  # An interrupt came between the start and the wait.

    def can_send_in_place(self, buffer: Buffer, peers: Sequence[int]) -> bool:
        """Return True if a copy is needless: the buffer is shared or small, or no peer is local.

        What is pushed cannot be revoked, so it is always copied.
        """
        if len(buffer.view) <= MAX_BODY_BYTES:
            return True
        if self.is_pushed_to(peers):
            return False
        is_shared = buffer.extent is not None and self._matcher.policy.can_revoke
        return is_shared or not any(map(self.router.is_local, peers))

    def is_pushed_to(self, peers: Sequence[int]) -> bool:
        """Return whether large payloads leave for any of these peers without waiting for a pull."""
        return any(isinstance(self.router.transport(peer), PushTransport) for peer in peers)

    def fast_path(self, peers: Peers) -> FastPath | None:
        """Return a `FastPath`, or None if there are too many peers or any lacks a ring buffer."""
        matcher, router, ranks = self._matcher, self.router, {*peers.destinations, *peers.sources}
        with matcher.lock:
            has_rings = all(router.transport(peer).rings(router.endpoint(peer)) for peer in ranks)
            if len(ranks) > MOST_PEERS or not has_rings:
                return None
            return FastPath(matcher, self.progress, peers)

    def enable_recovery(self, listener: Listener) -> Recovery:
        """Go on after a peer is lost, instead of failing the operations that need it."""
        self._matcher.policy = recovery = Recovery(self._matcher, self.progress, listener)
        return recovery

    def record_to(self, timeline: Timeline | None) -> None:
        """Trace all later operations in this timeline, or in none."""
        self.timeline = self._matcher.timeline = timeline
        self._matcher.make_operation = partial(TracedOperation, timeline) if timeline else Operation

    def traffic(self) -> dict[int, Traffic]:
        """Return the totals of each link so far, by the peer's rank."""
        with self._matcher.lock:
            return {
                peer: Traffic(
                    self.router.route(peer),
                    link.counters[BYTES_SENT],
                    link.seconds_waited,
                    link.share_of_waiting,
                    self.router.timing(peer),
                )
                for peer, link in sorted(self._matcher.links.items())
            }

    def add_bytes_sent(self, peer: int, nbytes: int) -> None:
        """Count bytes that went to a peer outside the engine, as through NCCL.

        This takes no lock, since a thread that is launching work for NCCL must not wait for the
        engine. At worst, a race makes the statistics miss a message.
        """
        self._matcher.links[peer].counters[BYTES_SENT] += nbytes

    def leave(self) -> None:
        """Tell the peers that this rank will start nothing more. It finishes what it started."""
        with self._matcher.lock:
            self._matcher.leave()
