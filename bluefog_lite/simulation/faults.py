"""Injects faults into a simulation, and lets the simulated ranks detect them.

A fault strikes when its rank sends a certain message (`FaultyTransport`). `FaultInjector` records
which ranks are dead, frozen or cut off, and `SimulatedConnections` derives from that record which
heartbeats a rank would receive. The failure detector and the membership protocol are the real ones.
"""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from bluefog_lite.compute.buffer import EMPTY
from bluefog_lite.membership.detector import FailureDetector
from bluefog_lite.membership.log import FINISHED, Loss, MembershipLog
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.service import detect_failures
from bluefog_lite.rendezvous.stores import MemoryStore
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.simulation.in_process import Cancelled, InProcessTransport, Network, Scheduler
from bluefog_lite.topology.families import whole_number


@dataclass(frozen=True)
class Fault:
    """A failure that `simulate` injects into one rank.

    The fault interrupts whatever the rank is doing, even in the middle of an operation. A
    simulation with faults runs as under ``on_failure="continue"``, and is exactly reproducible.

    Args:
        kind: "kill" ends the rank. "freeze" pauses the rank, as SIGSTOP does. "cut" disconnects
            the rank from the other ranks permanently, as a network partition does.
        rank: The rank that fails.
        after_messages: The number of messages, of any kind, that the rank sends before it fails.
        seconds: How long a freeze lasts, in simulated time. The default is twice the default
            ``failure_timeout`` of `init`, so the other ranks declare the frozen rank lost.
        together_with: The other ranks that are on the same side of a cut as ``rank``.

    Example:
        >>> def main():
        ...     for _ in range(10):
        ...         mean = bf.allreduce(torch.tensor(float(bf.rank())))
        ...     return mean.item()
        >>> bf.simulate(main, 4, faults=[bf.Fault("kill", rank=0, after_messages=5)])
        [None, 2.0, 2.0, 2.0]
    """

    kind: Literal["kill", "freeze", "cut"]
    rank: int
    after_messages: int
    seconds: float = 2 * DEFAULT_FAILURE_TIMEOUT
    together_with: Sequence[int] = ()

    def __post_init__(self) -> None:
        if self.kind not in ("kill", "freeze", "cut"):
            raise ValueError(f"kind must be kill, freeze or cut, not {self.kind!r}")
        whole_number("after_messages", self.after_messages, 0)
        if not isinstance(self.seconds, numbers.Real) or not self.seconds > 0:
            raise ValueError(f"seconds must be a positive number, not {self.seconds!r}")


class FaultInjector:
    """Applies the faults of one simulation, and does the work of each rank's `MembershipService`.

    Attributes:
        lost: The ranks that were killed or declared lost. Their result is None.
        running: The ranks that have neither ended nor been killed.
        stopped: The ranks whose heartbeat has ended, because they were killed or have given up.
        frozen: The ranks that are paused.
        partitions: For each cut, the ranks on one side of it.
        messages_sent: The number of messages that each rank has sent since its function began.
    """

    def __init__(self, faults: Iterable[Fault], size: int, scheduler: Scheduler) -> None:
        self._faults: dict[tuple[int, int], list[Fault]] = {}  # by rank and number of messages
        for fault in faults:
            if not isinstance(fault, Fault):
                raise TypeError(f"faults must be a list of bf.Fault, not of {type(fault).__name__}")
            for rank in (fault.rank, *fault.together_with):
                whole_number("a fault's rank", rank, 0, size - 1)
            self._faults.setdefault((fault.rank, fault.after_messages), []).append(fault)
        self.lost: set[int] = set()
        self.running = set(range(size))
        self.stopped: set[int] = set()
        self.frozen: set[int] = set()
        self.partitions: list[set[int]] = []
        self.messages_sent: dict[int, int] = {}
        self._scheduler = scheduler
        self._store = MemoryStore()
        self._detectors: dict[int, tuple[Membership, FailureDetector]] = {}
        scheduler.on_timer = self._tick_detectors

    def attach(self, runtime: Runtime, job: str) -> None:
        """Give a rank that is joining a membership and a failure detector."""
        log, rank = MembershipLog(self._store, job), runtime.engine.rank
        membership = Membership(runtime.engine, log, 1, DEFAULT_FAILURE_TIMEOUT)
        runtime.world.membership = membership
        connections = SimulatedConnections(self, rank)
        detector = FailureDetector(rank, connections, membership.failure_timeout)
        self._detectors[rank] = (membership, detector)

        def note_closed(peer: int) -> None:
            detector.note_closed(peer)
            detect_failures(membership, detector, 0.0)

        membership.on_closed, membership.on_loss = note_closed, self._note_loss
        membership.on_stop = lambda: self.stopped.add(rank)
        # Work on the log sends messages, so it has to run in the rank's own turn.
        runtime.engine.control.on_tick.append(membership.work)

    def count_message(self, rank: int, network: Network) -> None:
        """Apply the faults that are due before the rank's next message. This may never return."""
        if (sent := self.messages_sent.get(rank)) is None:
            return
        self.messages_sent[rank] = sent + 1
        for fault in self._faults.get((rank, sent), ()):
            if fault.kind == "cut":
                self.partitions.append({rank, *fault.together_with})
            elif fault.kind == "freeze":
                self._pause(rank, fault.seconds)
            else:
                self.stopped.add(rank)
                self.lost.add(rank)
                self.running.discard(rank)
                for peer in self.running:
                    network.inboxes[peer].append((rank, None))  # the connection has closed
                    self._scheduler.wake(peer)
                # The thread ends only after all others, as peers may still read the rank's memory.
                self._pause(rank, math.inf)

    def _pause(self, rank: int, seconds: float) -> None:
        """Let the rank sleep for this long, or raise `Cancelled` once no rank is running."""
        scheduler = self._scheduler
        until = scheduler.now() + seconds
        self.frozen.add(rank)
        while scheduler.now() < until:
            if not self.running:
                del self.messages_sent[rank]
                raise Cancelled
            if until < math.inf:
                scheduler.note_activity()
            scheduler.sleep(rank, min(1.0, until - scheduler.now()))
        self.frozen.remove(rank)

    def _tick_detectors(self, elapsed: float) -> float:
        """Run one tick of every rank's detector, and return the seconds until the next is due."""
        interval = 1.0
        for rank, (membership, detector) in self._detectors.items():
            if rank in self.running and membership.recovery.is_active():
                if rank not in self.frozen:
                    detect_failures(membership, detector, elapsed)
                    if detector.is_suspicious:
                        self._scheduler.note_activity()  # waiting for a timeout is no deadlock
                interval = min(interval, detector.tick_interval())
        return interval

    def _note_loss(self, loss: Loss) -> None:
        if loss.cause != FINISHED:  # a rank that has finished early keeps its result
            self.lost.add(loss.rank)


class SimulatedConnections:
    """The failure detector's `Connections`: each peer that can be reached answers at once."""

    def __init__(self, injector: FaultInjector, rank: int) -> None:
        self._injector = injector
        self._rank = rank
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
            heard = heard & side if self._rank in side else heard - side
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
