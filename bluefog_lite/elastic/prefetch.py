"""Lets a newcomer download most of the job's state before it is admitted, while the others train.

It asks several members at once for the pieces of `pieces.py`, and asks another for whatever one
fails to send. It then catches up: it fetches how the parameters have changed since, in 4 bits, and
again in 2. The members pause only for the rest of the state, which is small.
"""

import json
import logging
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch

from bluefog_lite.elastic.pieces import PARAMETER, Entry, apply_change, pieces_of
from bluefog_lite.engine.visits import Answer
from bluefog_lite.group.group import Group
from bluefog_lite.replica.requests import donors_for
from bluefog_lite.replica.values import is_finite

logger = logging.getLogger(__name__)

SHORT_PAUSE = 0.5  # In seconds. A state that arrives this quickly is fetched again, and exactly.
_MOST_DONORS, _QUESTIONS_AT_ONCE = 4, 2  # More would delay the donors' own messages.
_CATCHING_UP = (4, 2)
_GREET_EVERY, _REPORT_EVERY = 0.5, 2.0

Prefetched = dict[tuple[int, str], torch.Tensor]  # Flat tensors, by their position and key.


@dataclass
class _Source:
    """One member, with the open questions to it. The piece None stands for its list of tensors."""

    endpoint: int
    heard_at: float
    is_ready: bool = False
    asked: deque[tuple[int | None, Answer]] = field(default_factory=deque)
    bytes_seen: int = 0
    greeted_at: float = -math.inf


class Download:
    """Fetches the large tensors of one optimizer.

    Args:
        subject: The name under which the members serve them.
        facts: A checksum of the optimizer's settings. Members with another one list no tensors.
    """

    def __init__(self, group: Group, subject: str, facts: int) -> None:
        assert group.membership is not None
        self._group, self._engine, self._membership = group, group.engine, group.membership
        self._subject, self._facts = subject, facts
        self._sources: dict[int, _Source] = {}  # By job rank.
        self._tried: set[int] = set()
        self._entries: list[Entry] | None = None
        self._tensors: Prefetched = {}
        self._owner: dict[int, int] = {}  # The member that has sent each piece, and kept a copy.
        self._wanted: deque[int] = deque()
        self._reported_at = self._began = self._engine.clock()
        self._received = 0

    def run(self) -> Prefetched:
        """Return the tensors that are worth keeping. Whatever is missing comes during the pause."""
        if not self._fetch(0) or self._engine.clock() - self._began < SHORT_PAUSE:
            return {}
        for bits in _CATCHING_UP:
            pieces = enumerate(self._pieces)
            self._wanted.extend(at for at, each in pieces if each[0][0][1] == PARAMETER)
            self._fetch(bits)
        seconds, megabytes = self._engine.clock() - self._began, self._received / 1e6
        logger.warning(
            "rank %d has fetched %.0f MB in %.0f s", self._engine.rank, megabytes, seconds
        )
        return {key: x for key, x in self._tensors.items() if is_finite(x)}

    def _fetch(self, bits: int) -> bool:
        """Get the wanted pieces, or their changes in so many bits. Return whether all have come."""
        engine = self._engine
        while self._entries is None or self._wanted or self._is_awaiting_pieces():
            self._choose_sources()
            if not (self._sources and self._membership.recovery.is_active()):
                return False
            for rank, source in self._sources.items():
                self._ask(rank, source, bits)
            until = engine.clock() + _GREET_EVERY
            engine.progress.wait_until(partial(self._has_news, until))
            for rank, source in list(self._sources.items()):
                self._take_answers(rank, source, bits)
            self._report(bits)
        return True

    def _is_awaiting_pieces(self) -> bool:
        return any(each.is_ready and each.asked for each in self._sources.values())

    def _has_news(self, until: float) -> bool:
        answers = (answer for each in self._sources.values() for _, answer in each.asked)
        return any(each.is_whole for each in answers) or self._engine.clock() > until

    def _choose_sources(self) -> None:
        """Drop the members that are lost or silent, and take others in their place."""
        history, now = self._membership.history, self._engine.clock()
        for rank, source in list(self._sources.items()):
            arrived = sum(len(answer.data) for _, answer in source.asked)
            if arrived != source.bytes_seen or (source.is_ready and not source.asked):
                source.bytes_seen, source.heard_at = arrived, now
            is_lost = rank not in history.live or history.endpoint(rank) != source.endpoint
            if is_lost or now > source.heard_at + self._membership.failure_timeout:
                self._drop(rank)
        for rank in donors_for(self._group, history.live):
            endpoint = history.endpoint(rank)
            if len(self._sources) < _MOST_DONORS and endpoint not in self._tried:
                self._tried.add(endpoint)
                self._sources[rank] = _Source(endpoint, now)

    def _drop(self, rank: int) -> None:
        self._wanted.extendleft(at for at, _ in self._sources.pop(rank).asked if at is not None)
        self._owner = {at: each for at, each in self._owner.items() if each != rank}

    def _ask(self, rank: int, source: _Source, bits: int) -> None:
        def ask(piece: int | None, question: dict[str, Any]) -> None:
            answer = self._engine.visits.ask(source.endpoint, self._subject, question)
            source.asked.append((piece, answer))

        if not source.is_ready:
            # A member ignores a process until it has read of its claim, so this is repeated.
            if (now := self._engine.clock()) >= source.greeted_at + _GREET_EVERY:
                source.greeted_at = now
                ask(None, {"facts": self._facts})
            return
        suitable = (at for at in self._wanted if self._owner.get(at, rank) == rank)
        for at in list(islice(suitable, _QUESTIONS_AT_ONCE - len(source.asked))):
            self._wanted.remove(at)
            ask(at, {"piece": at, "bits": bits if at in self._owner else 0})

    def _take_answers(self, rank: int, source: _Source, bits: int) -> None:
        for at, answer in [each for each in source.asked if each[1].is_whole]:
            if not answer.data:
                return self._drop(rank)
            source.asked.remove((at, answer))
            source.heard_at = self._engine.clock()
            self._received += len(answer.data)
            if at is not None:
                self._take_piece(at, torch.frombuffer(answer.data, dtype=torch.uint8), bits)
                self._owner[at] = rank
            elif self._take_list([tuple(each) for each in json.loads(answer.data)]):
                source.is_ready = True
                return source.asked.clear()
            else:
                return self._drop(rank)

    def _take_list(self, entries: list[Any]) -> bool:
        """Return whether a member has the same tensors as the first that has answered."""
        if self._entries is None and entries:
            self._entries, self._pieces = entries, pieces_of(entries)
            self._began = self._engine.clock()
            self._wanted.extend(range(len(self._pieces)))
            for at, key, name, length in entries:
                dtype = getattr(torch, name.removeprefix("torch."))
                self._tensors[at, key] = torch.empty(length, dtype=dtype, device="cpu")
        return entries == self._entries

    def _take_piece(self, at: int, data: torch.Tensor, bits: int) -> None:
        parts = [self._tensors[entry[:2]][start:stop] for entry, start, stop in self._pieces[at]]
        if bits and at in self._owner:
            apply_change(values := torch.cat(parts), data, bits)
        else:
            values = data.view(parts[0].dtype)
        torch._foreach_copy_(parts, list(torch.split(values, list(map(len, parts)))))

    def _report(self, bits: int) -> None:
        now, total = self._engine.clock(), sum(each.nbytes for each in self._tensors.values())
        if now > self._reported_at + _REPORT_EVERY and total and not bits:
            self._reported_at, megabytes = now, (self._received / 1e6, total / 1e6)
            text = "rank %d has fetched %.0f of %.0f MB from the ranks %s"
            logger.warning(text, self._engine.rank, *megabytes, sorted(self._sources))
