"""Faults for a simulation to inject, and what stands in for pulses and the store there."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from bluefog_lite.compute.buffer import EMPTY
from bluefog_lite.membership.log import MembershipLog
from bluefog_lite.membership.membership import CLOSED, FINISHED, Loss, Membership
from bluefog_lite.rendezvous.stores import MemoryStore
from bluefog_lite.runtime.context import Context
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT, Options
from bluefog_lite.simulation.in_process import Cancelled, Hub, InProcessTransport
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


class Saboteur:
    """One simulated job's faults, and its knowledge of who can hear whom."""

    def __init__(self, faults: Iterable[Fault], size: int) -> None:
        self.pending = list(faults)
        for fault in self.pending:
            if not isinstance(fault, Fault):
                raise TypeError(f"faults must be a list of bf.Fault, not of {type(fault).__name__}")
            for rank in (fault.rank, *fault.together_with):
                whole_number("a fault's rank", rank, 0, size - 1)
        self.running = set(range(size))  # that have neither ended nor been killed
        self.lost: set[int] = set()
        self.messages: dict[int, int] = {}  # sent by each rank, once it runs the user's function
        self.closed: set[int] = set()
        self.frozen: dict[int, float] = {}  # since when
        self.cuts: list[tuple[set[int], float]] = []
        self._board = MemoryStore()

    def attach(self, context: Context, hub: Hub, job: str) -> None:
        ledger, rank = MembershipLog(self._board, job), context.rank
        membership = Membership(context.progress, context.members, ledger, Options())
        membership.on_loss = self._note_loss
        membership.on_stop = lambda: self.closed.add(rank)
        context.membership = membership

        def check() -> None:
            if causes := self._verdicts(membership, hub):
                membership.accuse(causes)
            membership.work()

        context.engine.stalls.on_check.append(check)

    def _note_loss(self, loss: Loss) -> None:
        if loss.cause != FINISHED:  # a rank that has finished early keeps its result
            self.lost.add(loss.rank)

    def are_parted(self, rank: int, peer: int) -> float | None:
        """Since when."""
        return next((at for side, at in self.cuts if (rank in side) != (peer in side)), None)

    def _verdicts(self, membership: Membership, hub: Hub) -> dict[int, str]:
        rank, live, timeout = membership.engine.rank, membership.live, membership.failure_timeout
        if closed := [peer for peer in self.closed if peer in live and peer != rank]:
            return dict.fromkeys(closed, CLOSED)
        if not (self.frozen or self.cuts):
            return {}
        times = {peer: self.frozen.get(peer, self.are_parted(rank, peer)) for peer in live}
        silent = {peer: hub.scheduler.now() - at for peer, at in times.items() if at is not None}
        if silent:
            hub.scheduler.note_activity()  # this wait is no deadlock
        patience = timeout * (1.5 if 2 * len(silent) > len(live) else 1)
        cause = f"it was silent for {timeout:g} s"
        return {peer: cause for peer, seconds in silent.items() if seconds > patience}


class FaultyTransport(InProcessTransport):
    def __init__(self, hub: Hub, rank: int, share_memory: bool, saboteur: Saboteur) -> None:
        super().__init__(hub, rank, share_memory)
        self._saboteur = saboteur

    def send(self, peer: int, head: bytes, body: memoryview = EMPTY) -> None:
        saboteur, rank = self._saboteur, self._rank
        if (sent := saboteur.messages.get(rank)) is not None:
            saboteur.messages[rank] += 1
            for fault in [
                f for f in saboteur.pending if (f.rank, f.after_messages) == (rank, sent)
            ]:
                self._suffer(fault)
        if saboteur.are_parted(rank, peer) is None:
            super().send(peer, head, body)

    def _suffer(self, fault: Fault) -> None:
        saboteur, rank, scheduler = self._saboteur, self._rank, self._hub.scheduler
        if fault.kind == "cut":
            saboteur.cuts.append(({rank, *fault.together_with}, scheduler.now()))
        elif fault.kind == "freeze":
            saboteur.frozen[rank] = scheduler.now()
            self._lie_still(scheduler.now() + fault.seconds)
            del saboteur.frozen[rank]
        else:
            saboteur.closed.add(rank)
            saboteur.lost.add(rank)
            saboteur.running.discard(rank)
            for peer in saboteur.running:
                self._hub.inboxes[peer].append((rank, None))
                scheduler.wake(peer)
            self._lie_still(math.inf)

    def _lie_still(self, until: float) -> None:
        """A killed rank unwinds only at the end, since peers may still read its memory."""
        saboteur, scheduler = self._saboteur, self._hub.scheduler
        while scheduler.now() < until:
            if not saboteur.running:
                del saboteur.messages[self._rank]
                raise Cancelled
            if until < math.inf:
                scheduler.note_activity()
            scheduler.sleep(self._rank, min(1.0, until - scheduler.now()))
