"""Injects faults into a simulation, and lets the simulated ranks detect them.

A fault strikes when its rank sends a certain message (`FaultyTransport`). `FaultInjector` records
which ranks are dead, frozen or cut off, and `SimulatedConnections` derives from that record which
heartbeats a rank would receive. The failure detector and the membership protocol are the real ones.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable

from bluefog_lite.arguments import whole_number
from bluefog_lite.compute.buffer import EMPTY
from bluefog_lite.errors import JoinError
from bluefog_lite.membership.detector import FailureDetector
from bluefog_lite.membership.log import FINISHED, HANDED_OVER, History, Loss, MembershipLog
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.newcomers import claim_rank
from bluefog_lite.membership.service import detect_failures
from bluefog_lite.net.memory_store import MemoryStore
from bluefog_lite.rendezvous.protocol import PeerInfo
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.simulation.faults import Fault
from bluefog_lite.simulation.in_process import Cancelled, InProcessTransport, Network, Scheduler


class FaultInjector:
    """Applies the faults of one simulation, and does the work of each rank's `MembershipService`.

    A *process* is the thread of one life of a rank, known by its endpoint. An initial rank's
    endpoint is its number.

    Attributes:
        founders: The ranks that are there from the start.
        start_late: Starts a new process for a rank. The simulation sets it.
        rank_of: The rank of each process.
        lost: The processes that were killed or declared lost. Their result is None.
        running: The processes that have neither ended nor been killed.
        stopped: The processes whose heartbeat has ended, as they were killed or have given up.
        frozen: The processes that are paused.
        partitions: For each cut, the processes on one side of it.
        counted: The processes whose function has begun, so that their messages count.
    """

    def __init__(self, faults: Iterable[Fault], size: int, scheduler: Scheduler) -> None:
        self._faults: dict[tuple[int, int], list[Fault]] = {}  # by rank and number of messages
        self._late: list[tuple[int, int]] = []  # a heap of ranks by the job's number of messages
        for fault in faults:
            if not isinstance(fault, Fault):
                raise TypeError(f"faults must be a list of bf.Fault, not of {type(fault).__name__}")
            for rank in (fault.rank, *fault.together_with):
                whole_number("a fault's rank", rank, 0, size - 1)
            if fault.kind == "join":
                heapq.heappush(self._late, (fault.after_messages, fault.rank))
            else:
                self._faults.setdefault((fault.rank, fault.after_messages), []).append(fault)
        self.founders = sorted(set(range(size)).difference(rank for _, rank in self._late))
        if not self.founders or len(self.founders) + len(self._late) > size:
            raise ValueError(
                "a rank can join only once, and some rank must be there from the start"
            )
        self.start_late: Callable[[int], None] = lambda rank: None
        self.rank_of = {rank: rank for rank in self.founders}
        self.lost: set[int] = set()
        self.running = set(self.founders)
        self.stopped: set[int] = set()
        self.frozen: set[int] = set()
        self.partitions: list[set[int]] = []
        self.counted: set[int] = set()
        self._messages_sent: Counter[int] = Counter()  # by rank, over all of its lives
        self._total_sent = 0
        self._restart_after: dict[int, int] = {}  # by process
        self._size = size
        self._founders = {rank: _info_of(rank) for rank in self.founders}
        self._scheduler = scheduler
        self._store = _AnnouncingStore(self._on_new_entry)
        self._detectors: dict[int, tuple[Membership, FailureDetector]] = {}
        scheduler.on_timer = self._tick_detectors

    def attach(self, runtime: Runtime, process: int, job: str) -> None:
        """Create a starting process's membership state and its failure detector."""
        log, history = MembershipLog(self._store, job), History(self._size, self._founders)
        if process >= self._size:
            self._claim(log, history, process)
        membership = Membership(runtime.engine, log, history, 1, DEFAULT_FAILURE_TIMEOUT)
        runtime.world.follow(membership)
        connections = SimulatedConnections(self, process)
        detector = FailureDetector(process, connections, membership.failure_timeout)
        self._detectors[process] = (membership, detector)

        def note_closed(peer: int) -> None:
            detector.note_closed(membership.history.endpoint(peer))
            detect_failures(membership, detector, 0.0)

        membership.on_closed, membership.on_loss = note_closed, self._note_loss
        membership.on_stop = lambda: self.stopped.add(process)
        # Work on the log sends messages, so it has to run in the rank's own turn.
        runtime.engine.control.on_tick.append(membership.work)

    def has_dropped_out(self, process: int) -> bool:
        """Return whether the others go on without a process, whatever it raises."""
        if process in self._detectors:
            membership, _ = self._detectors[process]
            others = (self._detectors.get(each) for each in self.running - self.stopped)
            goes_on = any(not each[0].is_alone for each in others if each)
            is_turned_away = not membership.is_member or (membership.is_alone and goes_on)
            if is_turned_away and membership.recovery.error:
                return True
        return process in self.lost

    def _claim(self, log: MembershipLog, history: History, process: int) -> None:
        try:
            own, rank = _info_of(process), self.rank_of[process]
            claim_rank(log, history, own, rank, any_answers=lambda peers: len(peers) > 0)
        except JoinError:  # The job has ended.
            self.lost.add(process)
            raise

    def count_message(self, process: int, network: Network) -> None:
        """Apply the faults that are due before a process's next message. This may never return."""
        if process not in self.counted:
            return
        rank = self.rank_of[process]
        sent = self._messages_sent[rank]
        self._messages_sent[rank] += 1
        self._total_sent += 1
        while self._late and self._late[0][0] < self._total_sent:
            self.start_late(heapq.heappop(self._late)[1])
        for fault in self._faults.get((rank, sent), ()):
            others = (each for each, r in self.rank_of.items() if r in fault.together_with)
            side = {process, *others}
            if fault.restart_after is not None:
                self._restart_after |= dict.fromkeys(side - self.lost, fault.restart_after)
            if fault.kind == "cut":
                self.partitions.append(side)
            elif fault.kind == "freeze":
                self._pause(process, fault.seconds)
            else:
                self._kill(process, network)

    def before_sleep(self) -> None:
        """Start the next late rank at once if the only running one has nobody to send to."""
        if self._late and len(self.running) == 1:
            self.start_late(heapq.heappop(self._late)[1])

    def _kill(self, process: int, network: Network) -> None:
        membership, _ = self._detectors[process]
        self.stopped.add(process)
        self.lost.add(process)
        self.running.discard(process)
        if not membership.is_member:  # No rank will declare it lost.
            self._schedule_restart(process)
        for peer in self.running:
            network.inboxes[peer].append((process, None))  # the connection has closed
            self._scheduler.wake(peer)
        # The thread ends only after all others, as peers may still read the rank's memory.
        self._pause(process, math.inf)

    def _schedule_restart(self, process: int) -> None:
        if (messages := self._restart_after.pop(process, None)) is not None:
            heapq.heappush(self._late, (self._total_sent + messages, self.rank_of[process]))

    def _on_new_entry(self) -> None:
        """Stand in for the ranks' polling of the store, since no time passes while they run."""
        for process in self.running.intersection(self._detectors):
            self._detectors[process][0].on_work()
            self._scheduler.wake(process)

    def _pause(self, process: int, seconds: float) -> None:
        """Let a process sleep for this long, or raise `Cancelled` once no rank is running."""
        scheduler = self._scheduler
        until = scheduler.now() + seconds
        self.frozen.add(process)
        while scheduler.now() < until:
            if not self.running:
                self.counted.discard(process)
                raise Cancelled
            if until < math.inf:
                scheduler.note_activity()
            scheduler.sleep(process, min(1.0, until - scheduler.now()))
        self.frozen.remove(process)

    def _tick_detectors(self, elapsed: float) -> float:
        """Run one tick of every rank's detector, and return the seconds until the next is due."""
        interval = 1.0
        for process, (membership, detector) in self._detectors.items():
            if process in self.running and membership.recovery.is_active():
                if process not in self.frozen:
                    detect_failures(membership, detector, elapsed)
                    if detector.is_suspicious or membership.is_paused():
                        self._scheduler.note_activity()  # waiting for a timeout is no deadlock
                interval = min(interval, detector.tick_interval())
        return interval

    def _note_loss(self, loss: Loss) -> None:
        if loss.cause not in (FINISHED, HANDED_OVER):  # such a rank keeps its result
            self.lost.add(loss.endpoint)
            self._schedule_restart(loss.endpoint)


def _info_of(process: int) -> PeerInfo:
    return {"endpoint": process, "machine": 0, "host": "", "index": 0}


class _AnnouncingStore(MemoryStore[bytes]):
    def __init__(self, on_claim: Callable[[], None]) -> None:
        super().__init__()
        self._on_claim = on_claim

    def claim(self, topic: str, key: str, value: bytes) -> None:
        super().claim(topic, key, value)
        self._on_claim()


class SimulatedConnections:
    """The failure detector's `Connections`: each peer that can be reached answers at once."""

    def __init__(self, injector: FaultInjector, endpoint: int) -> None:
        self._injector = injector
        self._endpoint = endpoint
        self._peers: set[int] = set()

    def peers(self) -> set[int]:
        return set(self._peers)

    def connect(self, peer: int) -> None:
        self._peers.add(peer)

    def disconnect(self, peer: int) -> None:
        self._peers.discard(peer)

    def receive(self) -> tuple[set[int], set[int]]:
        closed = self._peers & self._injector.stopped
        self._peers -= closed
        heard = self._peers - self._injector.frozen
        for side in self._injector.partitions:
            heard = heard & side if self._endpoint in side else heard - side
        return heard, closed


class FaultyTransport(InProcessTransport):
    """An in-process transport that triggers the faults, and drops messages that cross a cut."""

    def __init__(
        self, network: Network, rank: int, share_memory: bool, injector: FaultInjector
    ) -> None:
        super().__init__(network, rank, share_memory)
        self._injector = injector

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        self._injector.count_message(self._rank, self._network)
        for side in self._injector.partitions:
            if (self._rank in side) != (peer in side):
                return
        super().send(peer, head, body)

    def sleep(self, seconds: float, idle: float) -> None:
        self._injector.before_sleep()
        super().sleep(seconds, idle)
