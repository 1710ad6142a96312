"""How neighbors agree on a round, so that every NCCL send has its receive, whatever goes wrong.

First each rank sends each peer an *offer*, which says whether it will send and receive, and checks
the offers that it gets. If they fit, it sends a confirmation, which it cannot take back. A transfer
is made exactly if both of its ends have confirmed. A rank whose source has failed therefore still
serves its other peers, and only then raises its error.

In a hierarchical average, the ranks of a machine act as one *team*. They confirm only if the offers
fit on all of them, and afterwards tell each other whether all of their sources have confirmed.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.task import Exchange, Place, Task
from bluefog_lite.errors import BluefogError, MismatchError

_OFFER = struct.Struct("<??d")


class Offer(NamedTuple):
    sends: bool
    receives: bool
    weight: float
    extra: bytes


class Handshake:
    """One rank's side of a handshake.

    Args:
        rank: This rank.
        destinations: The peers to send to, each with its weight.
        sources: The peers to receive from.
        senders: Further peers that may offer to send, although their tensors are not wanted.
        extra: Bytes that go to every peer with the offer.

    Attributes:
        offers: The offer of each peer, once the first step is over.
    """

    def __init__(
        self,
        rank: int,
        destinations: Mapping[int, float],
        sources: Sequence[int],
        senders: Sequence[int] = (),
        extra: bytes = b"",
    ) -> None:
        self.offers: dict[int, Offer] = {}
        self._rank = rank
        self._sources = sources
        self._destinations = destinations
        self._own_offers = {
            peer: _OFFER.pack(peer in destinations, peer in sources, destinations.get(peer, 0))
            + extra
            for peer in sorted({*destinations, *sources, *senders})
        }
        self._unconfirmed: dict[int, Failure] = {}  # The peers that failed instead of confirming.
        self._team_problems: dict[int, bytes] = {}  # The text is empty for a rank that has none.
        self._advice = ""

    def task(self, description: str, advice: str, team: Sequence[int] | None = None) -> Task:
        """Return the handshake as a task for the engine.

        The task *commits* at the step with the confirmations. From then on, a peer's failure does
        not fail the task, and is only recorded in `_unconfirmed`. `advice` ends the error message
        for offers that do not fit.
        """
        self._advice, peers = advice, list(self._own_offers)
        offers = [(peer, Buffer(memoryview(each)), 1.0) for peer, each in self._own_offers.items()]
        offer, confirm = Exchange(offers, peers, _ReadAll(self._check_offers)), signal(peers)
        steps = [offer, confirm]
        if team is not None:
            mates = [rank for rank in team if rank != self._rank]
            report = signal(mates)

            def add_problem() -> None:
                text = Buffer(memoryview((self.problem() or "").encode()))
                report.sends = [(mate, text, 1.0) for mate in mates]

            report.prepare, report.sink = add_problem, _ReadAll(self._team_problems.update)
            steps = [offer, signal(mates), confirm, report]
        commits_at, left_out = len(steps) // 2, self._unconfirmed
        return Task(description, steps, advice=advice, commits_at=commits_at, left_out=left_out)

    def destinations(self) -> list[int]:
        """Return the peers that will receive from this rank."""
        confirmed = (peer for peer in self._destinations if peer not in self._unconfirmed)
        return [peer for peer in confirmed if self.offers[peer].receives]

    def sources(self) -> list[int]:
        """Return the peers that will send to this rank."""
        return [peer for peer in self._sources if peer not in self._unconfirmed]

    def problem(self) -> str | None:
        """Return why a source of this rank or of its team will send nothing, if that is so."""
        own = (self._unconfirmed[peer].text for peer in self._sources if peer in self._unconfirmed)
        of_the_team = (text.decode() for text in self._team_problems.values() if text)
        return next(own, None) or next(of_the_team, None)

    def require_all_sources(self, kind: str) -> None:
        """Raise an error if a source of this rank or of its team has not confirmed."""
        for peer in self._unconfirmed.keys() & self._sources:
            raise self._unconfirmed[peer].exception(kind)
        if problem := self.problem():
            raise MismatchError(f"{kind}: {problem}")

    def require_team(self, team: Sequence[int]) -> None:
        """Raise an error if a team mate did not confirm, as the team's collectives would hang."""
        for mate in self._unconfirmed.keys() & team:
            raise BluefogError(self._unconfirmed[mate].text)

    def _check_offers(self, messages: dict[int, bytes]) -> None:
        for peer, message in messages.items():
            self.offers[peer] = Offer._make((*_OFFER.unpack_from(message), message[_OFFER.size :]))
            if peer in self._sources and not self.offers[peer].sends:
                raise MismatchError(
                    f"rank {self._rank} expects data from rank {peer}, but rank {peer} does not "
                    f"send to it. {self._advice}"
                )


class _ReadAll(Place):
    """Receives the payloads of all sources, and passes them to a function as a dict by rank."""

    def __init__(self, use: Callable[[dict[int, bytes]], None]) -> None:
        self._use = use
        self._inboxes: dict[int, bytearray] = {}
        super().__init__(
            lambda messages: [
                Buffer(memoryview(self._inboxes.setdefault(each.peer, bytearray(each.nbytes))))
                for each in messages
            ]
        )

    def drain(self, mixer: Mixer) -> bool:
        if is_done := super().drain(mixer):
            self._use({peer: bytes(inbox) for peer, inbox in self._inboxes.items()})
        return is_done


def signal(peers: Sequence[int]) -> Exchange:
    """Return a step that sends an empty message to each peer, and receives one from each."""
    return Exchange([(peer, Buffer(EMPTY), 1.0) for peer in peers], peers)
