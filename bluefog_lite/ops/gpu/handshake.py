"""How neighbors agree on a round, so that each NCCL send has its receive, whatever goes wrong.

First all swap their terms, and check them. Then each that is content says "go", which binds it. A
transfer is made exactly if both ends have said that. So a rank whose source has failed still serves
its other peers, and then raises.

The ranks of a machine, its *team*, can act as one: they say "go" only if all are content, and tell
each other afterwards whether all their sources have come.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bluefog_lite.compute.buffer import EMPTY, Buffer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.sinks import Place
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.errors import BluefogError, MismatchError

_HEAD = struct.Struct("<??d")


class Terms(NamedTuple):
    sends: bool
    expects: bool
    weight: float
    note: bytes


class _Read(Place):
    """Hands over each source's whole message."""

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
        if is_all := super().drain(mixer):
            self._use({peer: bytes(inbox) for peer, inbox in self._inboxes.items()})
        return is_all


class Handshake:
    """`senders` may send although they are no sources. `note` goes to every peer."""

    def __init__(
        self,
        rank: int,
        destinations: Mapping[int, float],
        sources: Sequence[int],
        senders: Sequence[int] = (),
        note: bytes = b"",
    ) -> None:
        self.terms: dict[int, Terms] = {}
        self._rank = rank
        self._sources = sources
        self._mine = {
            peer: _HEAD.pack(peer in destinations, peer in sources, destinations.get(peer, 0))
            + note
            for peer in sorted({*destinations, *sources, *senders})
        }
        self._destinations = destinations
        self._left_out: dict[int, Failure] = {}
        self._verdicts: dict[int, bytes] = {}  # of the team: empty if all is well
        self._advice = ""

    def task(self, description: str, advice: str, team: Sequence[int] | None = None) -> Task:
        self._advice, peers = advice, list(self._mine)
        offers = [(peer, Buffer(memoryview(terms)), 1.0) for peer, terms in self._mine.items()]
        steps = [Exchange(offers, peers, _Read(self._check)), signal(peers)]
        if team is not None:
            mates = [rank for rank in team if rank != self._rank]
            verdict = Exchange(sources=mates, sink=_Read(self._verdicts.update))

            def tell_the_team() -> None:
                text = Buffer(memoryview((self._problem() or "").encode()))
                verdict.sends = [(mate, text, 1.0) for mate in mates]

            verdict.sends, verdict.prepare = signal(mates).sends, tell_the_team
            steps = [steps[0], signal(mates), steps[1], verdict]
        commits_at = len(steps) // 2
        return Task(
            description, steps, advice=advice, commits_at=commits_at, left_out=self._left_out
        )

    def require_team(self, team: Sequence[int]) -> None:
        """A rank that has given up after its signal has left its team's collectives hanging."""
        for mate in self._left_out.keys() & team:
            raise BluefogError(self._left_out[mate].text)

    def destinations(self) -> list[int]:
        agreed = (peer for peer in self._destinations if peer not in self._left_out)
        return [peer for peer in agreed if self.terms[peer].expects]

    def sources(self) -> list[int]:
        return [peer for peer in self._sources if peer not in self._left_out]

    def is_whole(self) -> bool:
        return self._problem() is None

    def require_whole(self, kind: str) -> None:
        for peer in self._left_out.keys() & self._sources:
            raise self._left_out[peer].exception(kind)
        if problem := self._problem():
            raise MismatchError(f"{kind}: {problem}")

    def _problem(self) -> str | None:
        own = (self._left_out[peer].text for peer in self._sources if peer in self._left_out)
        return next(own, None) or next((v.decode() for v in self._verdicts.values() if v), None)

    def _check(self, messages: dict[int, bytes]) -> None:
        for peer, message in messages.items():
            self.terms[peer] = Terms._make((*_HEAD.unpack_from(message), message[_HEAD.size :]))
            if peer in self._sources and not self.terms[peer].sends:
                raise MismatchError(
                    f"rank {self._rank} expects data from rank {peer}, but rank {peer} does not "
                    f"send to it. {self._advice}"
                )


def signal(peers: Sequence[int]) -> Exchange:
    """An empty message to each of them, and one from each."""
    return Exchange([(peer, Buffer(EMPTY), 1.0) for peer in peers], peers)
