"""Lets a job go on when its store is lost with the host that ran it.

That is the case if `bfrun` or rank 0 has started the store. A rank that needs the store in vain,
and that reaches more than half of the ranks, offers one in its own memory. The others use it
through the control channel, and all restore the log there. The side that still has the old store
stops if it has fewer than half of the ranks, so only one side of a partition goes on.

Newcomers know only the first store. So when that answers again, the log moves back there. It takes
a new name, since the other side may have added to the old one.
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.errors import BluefogError
from bluefog_lite.membership.log import JOBS, Entry, History, MembershipLog
from bluefog_lite.net.memory_store import MemoryStore
from bluefog_lite.rendezvous.stores import Store
from bluefog_lite.transport.threads import BackgroundThread, Doorbell

_OFFER, _CALL, _RESULT = "store offer", "store call", "store result"
_ANSWER_SECONDS = 3.0
_PROBE_PAUSE = 1.0


class Offer(NamedTuple):
    """A place for the log: the memory of the rank that offers it, or the first store."""

    generation: int
    rank: int
    is_first_store: bool

    def beats(self, other: "Offer") -> bool:
        return (self.generation, -self.rank) > (other.generation, -other.rank)


class FallbackStore:
    """Follows the offers of stores, and serves this rank's own.

    Args:
        open_first_store: Makes another connection to the store that the job has begun with.

    Attributes:
        latest: The offer that counts. The log moves there at the next `follow`.
    """

    def __init__(
        self,
        engine: Engine,
        log: MembershipLog,
        history: History,
        job: Entry,
        open_first_store: Callable[[], Store],
    ) -> None:
        self.latest = self._followed = Offer(job.get("generation", 0), -1, is_first_store=True)
        self._engine, self._log, self._history = engine, log, history
        self._name, self._first_store = job["name"].partition(":")[0], log.store
        self._open_first_store = open_first_store
        self._memory = MemoryStore[str]()
        self._numbers = itertools.count()
        self._answer: Fields = {}
        self._doorbell = Doorbell()
        self.is_closed = False
        engine.control.subscribe(_OFFER, lambda _, fields: self._consider(Offer(**fields)))
        engine.control.subscribe(_CALL, self._on_call)
        engine.control.subscribe(_RESULT, self._on_result)

    def offer_own_store(self) -> None:
        """Move the log to this rank, unless it is here already."""
        if not self._is_host():
            offer = self._offer(is_first_store=False)
            report = self._engine.progress.report_error
            BackgroundThread("membership", partial(self._await_first_store, offer), report).start()

    def follow(self) -> bool:
        """Move the log to the latest offer, and return whether that is a change."""
        if (offer := self.latest) == self._followed:
            return False
        self._followed, name = offer, f"{self._name}:{offer.generation}.{offer.rank}"
        store = self._first_store if offer.is_first_store else _StoreOnRank(self, offer.rank)
        self._log.move(store, name, generation=offer.generation)
        return True

    def _offer(self, is_first_store: bool) -> Offer:
        self._consider(
            offer := Offer(self.latest.generation + 1, self._engine.rank, is_first_store)
        )
        for peer in set(self._history.live) - {offer.rank}:
            self._engine.control.send(peer, _OFFER, **offer._asdict())
        return offer

    def _consider(self, offer: Offer) -> None:
        if offer.beats(self.latest):
            self.latest, self._memory = offer, MemoryStore()

    def _is_host(self) -> bool:
        return self.latest.rank == self._engine.rank and not self.latest.is_first_store

    def _await_first_store(self, own: Offer) -> None:
        with contextlib.closing(self._open_first_store()) as store:
            while self.latest == own and not self.is_closed:
                time.sleep(_PROBE_PAUSE)
                with contextlib.suppress(ConnectionError, BluefogError):
                    store.get("bluefog", "anything")
                    if self.latest == own and not self.is_closed:
                        self._offer(is_first_store=True)

    def call(self, host: int, *arguments: str) -> Any:
        """Run a method of the store on a rank. Only the thread that works on the log calls this."""
        if host == self._engine.rank:
            return self._run(*arguments)
        number, deadline = next(self._numbers), self._engine.clock() + _ANSWER_SECONDS
        self._engine.control.send(host, _CALL, number=number, arguments=arguments)
        while self._answer.get("number") != number:
            if self._engine.clock() > deadline or self.latest != self._followed:
                raise ConnectionError("it does not answer")
            self._doorbell.sleep(0.1)
        return self._answer["result"]

    def _run(self, method: str, *arguments: str) -> Any:
        if method == "keys":
            return list(self._memory.read_all(*arguments))
        return getattr(self._memory, method)(*arguments)

    def _on_call(self, peer: int, call: Fields) -> None:
        if self._is_host():
            result = self._run(*call["arguments"])
            self._engine.control.send(peer, _RESULT, number=call["number"], result=result)

    def _on_result(self, peer: int, answer: Fields) -> None:
        self._answer = answer
        self._doorbell.ring()


class _StoreOnRank:
    """The `Store` that a rank has offered."""

    def __init__(self, fallback: FallbackStore, host: int) -> None:
        self.place = f"on rank {host}"
        self._call = partial(fallback.call, host)

    def put(self, topic: str, key: str, value: bytes) -> None:
        if topic != JOBS:  # No newcomer can reach this store, and the record may not fit a frame.
            self._call("put", topic, key, value.decode())

    def claim(self, topic: str, key: str, value: bytes) -> None:
        self._call("claim", topic, key, value.decode())

    def get(self, topic: str, key: str) -> bytes | None:
        value: str | None = self._call("get", topic, key)
        return None if value is None else value.encode()

    def read_all(self, topic: str) -> dict[str, bytes]:
        """Read the values one by one, because a control message must fit in one frame."""
        values = {key: self.get(topic, key) for key in self._call("keys", topic)}
        return {key: value for key, value in values.items() if value}

    def delete(self, topic: str, key: str) -> None:
        self._call("delete", topic, key)

    def close(self) -> None:
        pass
