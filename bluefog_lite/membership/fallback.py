"""Lets a job go on when its store is lost with the host that ran it.

That is the case if `bfrun` or rank 0 has started the store. A rank that needs the store in vain,
and that reaches more than half of the ranks, offers one in its own memory. The others use it
through the control channel, and all restore the log there. The side that still has the old store
stops if it has fewer than half of the ranks, so only one side of a partition goes on.
"""

import itertools
from functools import partial
from typing import Any

from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.membership.log import History, MembershipLog
from bluefog_lite.net.memory_store import MemoryStore
from bluefog_lite.transport.threads import Doorbell

_OFFER, _CALL, _RESULT = "store offer", "store call", "store result"
_ANSWER_SECONDS = 3.0


class FallbackStore:
    """Follows the offers of stores, and serves this rank's own.

    Attributes:
        generation: How often the store has moved. Of equal offers, the lowest rank's counts.
        host: The rank that has the store, or -1 while it has not moved.
    """

    def __init__(self, engine: Engine, log: MembershipLog, history: History) -> None:
        self.generation, self.host = 0, -1
        self._engine, self._log, self._history = engine, log, history
        self._memory = MemoryStore[str]()
        self._numbers = itertools.count()
        self._answer: Fields = {}
        self._doorbell = Doorbell()
        engine.control.subscribe(_OFFER, lambda peer, offer: self._move(offer["generation"], peer))
        engine.control.subscribe(_CALL, self._on_call)
        engine.control.subscribe(_RESULT, self._on_result)

    def offer(self) -> None:
        """Move the store to this rank, unless it is here already."""
        rank, generation = self._engine.rank, self.generation + 1
        if self.host != rank:
            self._move(generation, rank)
            for peer in set(self._history.live) - {rank}:
                self._engine.control.send(peer, _OFFER, generation=generation)

    def call(self, host: int, *arguments: str) -> Any:
        """Run a method of the store on a rank. Only the thread that works on the log calls this."""
        if host == self._engine.rank:
            return self._run(*arguments)
        number, deadline = next(self._numbers), self._engine.clock() + _ANSWER_SECONDS
        self._engine.control.send(host, _CALL, number=number, arguments=arguments)
        while self._answer.get("number") != number:
            if self._engine.clock() > deadline or host != self.host:
                raise ConnectionError("it does not answer")
            self._doorbell.sleep(0.1)
        return self._answer["result"]

    def _move(self, generation: int, host: int) -> None:
        if (generation, -host) > (self.generation, -self.host):
            self.generation, self.host, self._memory = generation, host, MemoryStore()
            self._log.store = _StoreOnRank(self, host)
            self._log.record = None  # No newcomer can reach this store.

    def _run(self, method: str, *arguments: str) -> Any:
        if method == "keys":
            return list(self._memory.read_all(*arguments))
        return getattr(self._memory, method)(*arguments)

    def _on_call(self, peer: int, call: Fields) -> None:
        if self.host == self._engine.rank:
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
