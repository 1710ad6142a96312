"""The failure detector, which decides from heartbeats which ranks to declare lost.

The detector has no sockets, threads or clock of its own, so real ranks (`service.py`) and simulated
ranks run the same code. Its owner calls `tick` at short intervals with the time that has passed.

A rank normally watches only the peers that it exchanges data with, and the next live rank, so that
every rank is watched by some other. When one of them seems to have failed, the rank watches all
ranks, because the cause may be a network partition. If most ranks are out of reach, this rank is on
the smaller side, and waits longer. The larger side is then the first to declare the other side
lost in the shared membership log, and only the side that writes there first goes on.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from bluefog_lite.membership.log import CLOSED

_SUSPECT_AFTER_HEARTBEATS = 3
_SURVEY_SECONDS = 0.1
_SMALLER_SIDE_SECONDS = 1.0
_QUIET_TICK_SECONDS = 0.1
_BUSY_TICK_SECONDS = 0.02


def heartbeat_interval(failure_timeout: float) -> float:
    return min(max(failure_timeout / 20, 0.001), 0.5)


class Connections(Protocol):
    """One rank's connections to the heartbeats of other ranks. No method blocks."""

    def peers(self) -> set[int]:
        """Return a fresh set of the peers to which a connection is open or being opened."""

    def connect(self, peer: int) -> None:
        """Begin to connect to the peer. Do nothing if this process lacks the resources."""

    def disconnect(self, peer: int) -> None:
        """Close the connection to the peer, if there is one."""

    def receive(self) -> tuple[set[int], set[int]]:
        """Return the peers whose heartbeat has arrived, and those that have closed or refused."""


class FailureDetector:
    """Tracks which peers have closed their connection, and how long the others have been silent."""

    def __init__(self, rank: int, connections: Connections, timeout: float) -> None:
        self.timeout = timeout  # The seconds of silence after which a peer is lost.
        self.is_suspicious = False  # Whether some peer seemed to have failed at the last tick.
        self._rank = rank
        self._connections = connections
        self._watched: set[int] = set()
        self._silence: dict[int, float] = {}  # in seconds, for the peers that are silent
        self._closed: set[int] = set()
        # A closed connection starts a survey: a fresh connection to every peer, to find out
        # whether others are gone too.
        self._survey_age: float | None = None
        self._yet_to_answer: set[int] = set()

    def note_closed(self, peer: int) -> None:
        """Record that a data connection to the peer has closed. Any thread may call this."""
        self._closed.add(peer)

    def tick_interval(self) -> float:
        longest = _BUSY_TICK_SECONDS if self._closed else _QUIET_TICK_SECONDS
        return min(longest, heartbeat_interval(self.timeout))

    def without_pauses(self, elapsed: float) -> float:
        """Return how much of the time between two ticks counts.

        A much longer gap than usual means that this process was paused, which is no peer's fault.
        """
        return min(elapsed, 3 * _QUIET_TICK_SECONDS, 3 * heartbeat_interval(self.timeout))

    def tick(self, elapsed: float, live: Sequence[int], in_use: Iterable[int]) -> dict[int, str]:
        """Read the heartbeats, and return the ranks to declare lost, each with the cause.

        `live` has the endpoints that have not been declared lost, in ascending order. `in_use` has
        those with which this rank exchanges data.
        """
        elapsed = self.without_pauses(elapsed)
        others = set(live) - {self._rank}
        self._forget_all_but(others)
        self._count_silence(elapsed)
        self._update_survey(elapsed, others)

        suspect_after = _SUSPECT_AFTER_HEARTBEATS * heartbeat_interval(self.timeout)
        longest_silence = max(self._silence.values(), default=0.0)
        self.is_suspicious = bool(self._closed) or longest_silence > suspect_after
        if self.is_suspicious:
            self._watch(others)
        else:
            next_rank = next((rank for rank in live if rank > self._rank), live[0])
            self._watch(others & {next_rank, *in_use})
        return self._lost_by_closing(len(live)) or self._lost_by_silence(len(live), longest_silence)

    def _forget_all_but(self, others: set[int]) -> None:
        for peer in self._watched - others:
            self._connections.disconnect(peer)
            self._silence.pop(peer, None)
        self._watched &= others
        self._closed &= others

    def _receive(self) -> set[int]:
        """Take in what has arrived, and return the peers whose heartbeat was among it."""
        heard, closed = self._connections.receive()
        self._closed |= closed
        self._yet_to_answer -= heard
        for peer in heard.intersection(self._silence):
            del self._silence[peer]
        return heard

    def _count_silence(self, elapsed: float) -> None:
        # A peer to which this rank could not even begin to connect does not count as silent.
        connected = self._connections.peers()
        reconnect_every = self.timeout / 4
        for peer in connected - self._receive():
            before = self._silence.get(peer, 0.0)
            self._silence[peer] = after = before + elapsed
            if after // reconnect_every > before // reconnect_every:
                # Connecting anew keeps the search for a route going, however long the timeout is.
                self._connections.disconnect(peer)

    def _update_survey(self, elapsed: float, others: set[int]) -> None:
        if not self._closed:
            self._survey_age = None
        elif self._survey_age is not None:
            self._survey_age += elapsed
        else:
            self._survey_age, self._yet_to_answer = 0.0, set(others)
            for peer in self._connections.peers():
                self._connections.disconnect(peer)

    def _watch(self, peers: set[int]) -> None:
        """Add these peers to the watched ones, and open every connection that is missing."""
        self._watched |= peers
        if missing := self._watched - self._closed - self._connections.peers():
            for peer in missing:
                self._connections.connect(peer)
            self._receive()

    def _lost_by_closing(self, live_count: int) -> dict[int, str]:
        """Return the peers whose connections have closed, once the survey has had its time.

        If they are the majority, this rank waits longer, as it may be on the smaller side.
        """
        if self._survey_age is None:
            return {}
        closed = sorted(self._closed)
        if 2 * len(closed) > live_count:
            is_due = self._survey_age > _SMALLER_SIDE_SECONDS
        else:
            is_due = self._survey_age > _SURVEY_SECONDS or self._yet_to_answer.issubset(closed)
        return dict.fromkeys(closed, CLOSED) if is_due else {}

    def _lost_by_silence(self, live_count: int, longest_silence: float) -> dict[int, str]:
        """Return the peers that were silent until the timeout. A majority gets extra time."""
        # The margin lets the peers that were first watched on suspicion reach the timeout too.
        margin = (_SUSPECT_AFTER_HEARTBEATS + 2) * heartbeat_interval(self.timeout)
        overdue = longest_silence - self.timeout - margin
        if overdue <= 0:
            return {}
        silent = sorted(peer for peer, seconds in self._silence.items() if seconds >= self.timeout)
        if 2 * len(silent) > live_count and overdue <= max(self.timeout / 2, _SMALLER_SIDE_SECONDS):
            return {}
        return dict.fromkeys(silent, f"it was silent for {self.timeout:g} s")
