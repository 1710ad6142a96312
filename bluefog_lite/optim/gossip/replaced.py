"""Remembers which parameters the script has replaced, until each part has acted on that."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import torch

Reader = Literal["rule", "anchor", "momentum", "change", "codec"]
READERS: tuple[Reader, ...] = get_args(Reader)


class Replaced:
    """One set of parameters for each reader, because the readers look at different times."""

    def __init__(self) -> None:
        self._ids: dict[Reader, set[int]] = {reader: set() for reader in READERS}

    def add(self, parameters: Iterable[torch.Tensor], readers: Iterable[Reader] = READERS) -> None:
        ids = set(map(id, parameters))
        for reader in readers:
            self._ids[reader] |= ids

    def take(
        self, reader: Reader, tensors: Sequence[torch.Tensor], forget: bool = True
    ) -> list[bool]:
        """Return for each tensor whether it has been replaced since the reader last acted."""
        if not (ids := self._ids[reader]):
            return [False] * len(tensors)
        flags = [id(each) in ids for each in tensors]
        if forget:
            ids.difference_update(map(id, tensors))
        return flags

    def state_dict(self, by_position: Sequence[torch.Tensor]) -> dict[Reader, list[int]]:
        return {
            reader: [position for position, x in enumerate(by_position) if id(x) in ids]
            for reader, ids in self._ids.items()
            if ids
        }

    def load_state_dict(
        self, state: dict[Reader, list[int]], by_position: Sequence[torch.Tensor]
    ) -> None:
        for reader in READERS:
            self._ids[reader] = {id(by_position[position]) for position in state.get(reader, ())}
